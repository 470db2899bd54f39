"""Which incident a new shift belongs to, and which dataset it comes from."""

from collections.abc import Iterable, Sequence, Set
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from exporter.detect.breakdown import Breakdown, Key, Selector
from exporter.detect.shift import CORE_SIGNALS, CRITICAL_SIGNALS, FAILURE_SIGNALS, STEP_TIME, Shift
from exporter.detect.tracker import ShiftTracker

# Something explains a move if less than this much of the move is left without it.
MOST_LEFT = 0.5
# What is left of a fall of reward is noisy, and a failure in the same steps is its likely cause.
DOUBT_WHEN_TOGETHER = 2 / 3
# A dataset is not named if the others have moved by this much of its own move.
RUN_WIDE = 1 / 3


class Timing(NamedTuple):
    """The earliest steps at which another shift can have been found."""

    together: int
    """To have begun together with the new one."""
    following: int
    """To be taken for its cause, where cells cannot tell."""


def renumbered(shifts: Iterable[Shift], kept: dict[int, int], taken: Set[int]) -> dict[int, int]:
    """A number for each incident: the one that it keeps, or else the next that is free."""
    numbers, used = dict(kept), {*kept.values(), *taken}
    for shift in shifts:
        if shift.incident not in numbers:
            numbers[shift.incident] = next(n for n in count(shift.incident) if n not in used)
            used.add(numbers[shift.incident])
    return numbers


def is_run_wide(shift: Shift, before: Breakdown, after: Breakdown, named: Set[str | None]) -> bool:
    """Whether the other datasets have moved much as this shift's has, but for those `named`."""
    sign, of_run = 1 if shift.direction == "up" else -1, replace(shift, dataset=None)
    others = move_within_datasets(
        of_run, before, after, lambda key: key.dataset not in {shift.dataset, *named}
    )
    own = max(
        sign * move_within_datasets(shift, before, after), abs(shift.current - shift.baseline)
    )
    return sign * others >= RUN_WIDE * own


def sole_dataset(new: ShiftTracker, after: Breakdown) -> str | None:
    """The one dataset of several that a shift of the whole run comes from, if there is one."""
    shift, was, now = new.shift, new.before.parts(new.shift), after.parts(new.shift)
    excess = {
        name: new.baseline.sign * (part.total - part.samples * was[name].level)
        for name, part in now.items()
        if name is not None and name in was
    }
    name = max(excess, key=excess.__getitem__, default=None)
    if name is None:
        return None
    others = move_within_datasets(shift, new.before, after, lambda key: key.dataset != name)
    return name if others / (shift.current - shift.baseline) < MOST_LEFT else None


def same_incident(
    new: ShiftTracker,
    active: Sequence[ShiftTracker],
    after: Breakdown,
    timing: Timing,
) -> ShiftTracker | None:
    """The active shift that is most nearly of the same samples, if any is largely so."""
    shift = new.shift
    left: list[tuple[float, ShiftTracker]] = []
    for other in active:
        together = other.shift.detected_step >= timing.together
        if not (_is_in_cells(shift) and _is_in_cells(other.shift)):
            if _follows(shift, other.shift, timing):
                left.append((0.95 * MOST_LEFT, other))
            continue
        fellows = [t.shift for t in active if t.shift.incident == other.shift.incident]
        if not _is_apart(shift, other.shift, fellows, together):
            left.append((_left_by(new, other, fellows, after, together), other))
    if not left:
        return None
    least, closest = min(left, key=lambda pair: pair[0])
    if least < MOST_LEFT:
        return closest
    # Several failures may together account for a fall of reward that none explains alone.
    causes = [t.shift for _, t in left if is_failure(t.shift)]
    shared = shift.signal not in FAILURE_SIGNALS and is_explained(new, causes, after)
    return closest if shared else None


def _is_in_cells(shift: Shift) -> bool:
    return shift.signal in CORE_SIGNALS and not shift.is_reward_rise


def _follows(shift: Shift, other: Shift, timing: Timing) -> bool:
    """Whether timing alone makes the two one incident."""
    if STEP_TIME in (shift.signal, other.signal):
        return False
    is_alike = (shift.signal, shift.name) == (other.signal, other.name)
    if is_alike and shift.direction != other.direction:
        return False
    is_close = other.severity != "info" and (
        is_alike or shift.severity != "critical" or other.severity != "critical"
    )
    since = timing.following if is_close else timing.together
    return other.detected_step >= since and (is_alike or may_overlap(shift, other))


def is_explained(new: ShiftTracker, causes: Sequence[Shift], after: Breakdown) -> bool:
    return _left(new, causes, after) < MOST_LEFT


def _is_apart(shift: Shift, other: Shift, fellows: Sequence[Shift], together: bool) -> bool:
    """Whether the shift's samples cannot be those of the incident that `other` is in."""
    if not together and (
        other.severity == "info" or any(not may_overlap(shift, each) for each in fellows)
    ):
        return True
    if not may_overlap(shift, other):
        return (shift.signal, shift.name) != (other.signal, other.name)
    # A sample has one reason and one status, though one reason may come with several statuses.
    if shift.signal == "stop_reason" or (
        shift.signal == "status" and other.signal != "stop_reason"
    ):
        rivals = [each for each in fellows if each.signal == shift.signal and is_failure(each)]
        return any(each.name != shift.name and may_overlap(shift, each) for each in rivals)
    return False


def _left_by(
    new: ShiftTracker,
    other: ShiftTracker,
    fellows: Sequence[Shift],
    after: Breakdown,
    together: bool,
) -> float:
    """How much of one shift is left without the samples of the other; 1 if they are unrelated."""
    ours, theirs = new.shift, other.shift
    by_timing = 0.9 * MOST_LEFT if together else 1.0
    if not after.cells or not may_overlap(ours, theirs):
        return by_timing
    forward, backward = _left(new, [theirs], after), _left(other, [ours], after)
    if is_failure(ours):
        if is_failure(theirs):
            # A later failure within a broad one is still news.
            return min(forward, backward) if together else max(forward, backward)
        # Turns, length and flat groups move with any failure.
        only_symptoms = all(each.signal not in CRITICAL_SIGNALS for each in fellows)
        return by_timing if only_symptoms or not together else backward
    if is_failure(theirs):
        is_symptom = ours.signal not in CRITICAL_SIGNALS or ours.severity == "info"
        if is_symptom:
            return min(forward, by_timing)
        return forward * (DOUBT_WHEN_TOGETHER if together else 1)
    if ours.signal == theirs.signal and ours.dataset is None and theirs.dataset is not None:
        return min(forward, by_timing)
    if ours.signal == theirs.signal and ours.dataset == theirs.dataset:
        return by_timing
    is_new_harm = ours.signal in CRITICAL_SIGNALS and ours.signal != theirs.signal
    return 1.0 if is_new_harm and any(map(is_failure, fellows)) else by_timing


def _left(tracker: ShiftTracker, causes: Sequence[Shift], after: Breakdown) -> float:
    """How much of a shift's move shows in the samples that none of `causes` has."""
    shift = tracker.shift

    def is_outside(key: Key) -> bool:
        return not any(map(key.is_in, causes))

    everything, outside = after.whole(shift), after.whole(shift, is_outside)
    if everything is None or outside is None:
        return 0.0 if everything else 1.0
    move = move_within_datasets(shift, tracker.before, after, bool, shift.baseline)
    if tracker.baseline.sign * move <= 0:
        return 1.0
    # The few samples outside a broad cause are noisy, so they count for less.
    weight = min(2 * outside.samples / everything.samples, 1)
    return (
        weight
        * move_within_datasets(shift, tracker.before, after, is_outside, shift.baseline)
        / move
    )


def move_within_datasets(
    shift: Shift,
    before: Breakdown,
    after: Breakdown,
    is_selected: Selector = bool,
    if_new: float | None = None,
) -> float:
    """The mean move within datasets, in which their mix plays no part.

    A dataset that `before` lacks has moved from `if_new`, or else is left out.
    """
    was, now = before.parts(shift, is_selected), after.parts(shift, is_selected)
    samples = excess = 0.0
    for name, part in now.items():
        earlier = was[name].level if name in was else if_new
        if earlier is not None:
            samples, excess = samples + part.samples, excess + part.total - part.samples * earlier
    return excess / max(samples, 1)


def is_failure(shift: Shift) -> bool:
    return shift.signal in FAILURE_SIGNALS and shift.severity != "info"


def may_overlap(one: Shift, other: Shift) -> bool:
    return one.dataset is None or other.dataset in (None, one.dataset)
