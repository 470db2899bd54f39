"""What a new shift means: how severe it is, and which incident it belongs to."""

from collections.abc import Callable, Container, Sequence

from exporter.shifts.breakdown import Breakdown, Key
from exporter.shifts.measures import Measure, Pool
from exporter.shifts.shift import (
    CRITICAL_SIGNALS,
    ENDING_SIGNALS,
    FAILURE_SIGNALS,
    Severity,
    Shift,
)
from exporter.shifts.tracker import ShiftTracker

# Something explains a move if less than this much of the move is left without it.
MOST_LEFT = 0.5
# An ending "only replaces" others if normal endings lost less than this much of what it gained.
MOST_TAKEN_FROM_NORMAL = 0.25
REWARD_RISE_SCORE = 2.0


def severity_of(
    new: ShiftTracker, after: Breakdown, rewards: Measure, normal_endings: Container[str]
) -> Severity:
    """`after` holds the shifted steps."""
    shift, before = new.shift, new.before
    if shift.signal in ENDING_SIGNALS and shift.name in normal_endings:
        return "info"
    if _is_change_of_mix(new, after):
        return "info"
    reward_rose = (
        bool(before.rewards and after.rewards)
        and rewards.score(Pool(before.rewards), Pool(after.rewards)) >= REWARD_RISE_SCORE
    )
    if shift.signal not in CRITICAL_SIGNALS:
        return "info" if reward_rose else "warning"
    if reward_rose and shift.signal in ENDING_SIGNALS:

        def is_normal(key: Key) -> bool:
            return getattr(key, shift.signal) in normal_endings

        lost = before.share(is_normal) - after.share(is_normal)
        if lost < MOST_TAKEN_FROM_NORMAL * (shift.current - shift.baseline):
            return "info"
    return "critical" if shift.kind == "jump" else "warning"


def _is_change_of_mix(new: ShiftTracker, after: Breakdown) -> bool:
    """Whether the run moved while its datasets stayed as they were."""
    shift, names = new.shift, after.datasets()
    was, now = new.before.part(shift), after.part(shift)
    if was is None or now is None or len(names | new.before.datasets()) < 2:
        return False
    within = 0.0
    for name in names:
        if part := after.part(shift, _of_dataset(name)):
            # A new dataset may be harder or longer than the rest, but it should not fail.
            if_new = was if shift.signal in FAILURE_SIGNALS else part
            earlier = new.before.part(shift, _of_dataset(name)) or if_new
            within += part.samples / now.samples * (part.level - earlier.level)
    sign = new.baseline.sign
    return sign * within < MOST_LEFT * sign * (now.level - was.level)


def is_run_wide(shift: Shift, whole: ShiftTracker, after: Breakdown) -> bool:
    """Whether a dataset has moved no more than the others have in the run's shift."""

    def move(is_selected: Callable[[Key], bool]) -> float:
        was, now = (each.part(whole.shift, is_selected) for each in (whole.before, after))
        baseline = was.level if was else whole.shift.baseline
        return whole.baseline.sign * (now.level - baseline) if now else 0.0

    others = move(lambda key: key.dataset != shift.dataset)
    return others >= MOST_LEFT * move(_of_dataset(shift.dataset))


def same_incident(
    new: ShiftTracker,
    active: Sequence[ShiftTracker],
    after: Breakdown,
    began_together: Callable[[Shift], bool],
) -> ShiftTracker | None:
    """The active shift that is most nearly of the same samples, if any is largely so."""
    shift = new.shift
    left: list[tuple[float, ShiftTracker]] = []
    for other in active:
        together = began_together(other.shift)
        fellows = [t.shift for t in active if t.shift.incident == other.shift.incident]
        if not _is_apart(shift, other.shift, fellows, together):
            left.append((_left_by(new, other, fellows, after, together), other))
    if not left:
        return None
    least, closest = min(left, key=lambda pair: pair[0])
    if least < MOST_LEFT:
        return closest
    # Several failures may together account for a fall of reward that none explains alone.
    causes = [t.shift for _, t in left if _is_failure(t.shift)]
    shared = shift.signal not in FAILURE_SIGNALS and _left(new, causes, after) < MOST_LEFT
    return closest if shared else None


def _is_apart(shift: Shift, other: Shift, fellows: Sequence[Shift], together: bool) -> bool:
    """Whether the shift's samples cannot be those of the incident that `other` is in."""
    if not together and (
        other.severity == "info" or any(not _may_overlap(shift, each) for each in fellows)
    ):
        return True
    if not _may_overlap(shift, other):
        return (shift.signal, shift.name) != (other.signal, other.name)
    # A sample has one reason and one status, though one reason may come with several statuses.
    if shift.signal == "stop_reason" or (
        shift.signal == "status" and other.signal != "stop_reason"
    ):
        rivals = [each for each in fellows if each.signal == shift.signal and _is_failure(each)]
        return any(each.name != shift.name and _may_overlap(shift, each) for each in rivals)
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
    if not after.cells or not _may_overlap(ours, theirs):
        return by_timing
    forward, backward = _left(new, [theirs], after), _left(other, [ours], after)
    if _is_failure(ours):
        if _is_failure(theirs):
            # A later failure within a broad one is still news.
            return min(forward, backward) if together else max(forward, backward)
        # Turns, length and flat groups move with any failure.
        only_symptoms = all(each.signal not in CRITICAL_SIGNALS for each in fellows)
        return by_timing if only_symptoms or not together else backward
    if _is_failure(theirs):
        is_symptom = ours.signal not in CRITICAL_SIGNALS or ours.severity == "info"
        return min(forward, by_timing) if is_symptom else forward
    if ours.signal == theirs.signal and ours.dataset is None and theirs.dataset is not None:
        return min(forward, by_timing)
    if ours.signal == theirs.signal and ours.dataset == theirs.dataset:
        return by_timing
    is_new_harm = ours.signal in CRITICAL_SIGNALS and ours.signal != theirs.signal
    return 1.0 if is_new_harm and any(map(_is_failure, fellows)) else by_timing


def _left(tracker: ShiftTracker, causes: Sequence[Shift], after: Breakdown) -> float:
    """How much of a shift's move shows in the samples that none of `causes` has."""
    shift = tracker.shift

    def is_outside(key: Key) -> bool:
        return not any(map(key.is_in, causes))

    everything, outside = after.part(shift), after.part(shift, is_outside)
    if everything is None or outside is None:
        return 0.0 if everything else 1.0
    was, was_outside = tracker.before.part(shift), tracker.before.part(shift, is_outside)
    move = everything.level - (was.level if was else shift.baseline)
    if tracker.baseline.sign * move <= 0:
        return 1.0
    # The few samples outside a broad cause are noisy, so they count for less.
    weight = min(2 * outside.samples / everything.samples, 1)
    return weight * (outside.level - (was_outside.level if was_outside else shift.baseline)) / move


def _is_failure(shift: Shift) -> bool:
    return shift.signal in FAILURE_SIGNALS and shift.severity != "info"


def _may_overlap(one: Shift, other: Shift) -> bool:
    return one.dataset is None or other.dataset in (None, one.dataset)


def _of_dataset(name: str | None) -> Callable[[Key], bool]:
    return lambda key: key.dataset == name
