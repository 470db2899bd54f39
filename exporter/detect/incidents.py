"""What a new shift means: how severe it is, and which incident it belongs to."""

from collections.abc import Callable, Container, Sequence, Set
from statistics import median

from msgspec.structs import replace

from exporter.detect.breakdown import Breakdown, Key, Selector
from exporter.detect.measures import Measure, Pool, level
from exporter.detect.shift import (
    CRITICAL_SIGNALS,
    ENDING_SIGNALS,
    FAILURE_SIGNALS,
    Severity,
    Shift,
)
from exporter.detect.tracker import ShiftTracker

# Something explains a move if less than this much of the move is left without it.
MOST_LEFT = 0.5
# What is left of a fall of reward is noisy, and a failure in the same steps is its likely cause.
DOUBT_WHEN_TOGETHER = 2 / 3
# An ending "only replaces" others if normal endings lost less than this much of what it gained.
MOST_TAKEN_FROM_NORMAL = 0.25
REWARD_RISE_SCORE = 2.0
LEAST_NEWLY_SCORED = 0.1
# A dataset is not named if the others have moved by this much of its own move.
RUN_WIDE = 1 / 3
# With less of the samples in datasets that the baseline has, they show nothing of the run.
LEAST_KNOWN = 0.2


def severity_of(
    new: ShiftTracker,
    after: Breakdown,
    usual: Breakdown,
    rewards: Measure,
    normal_endings: Container[str],
) -> Severity:
    """`after` holds the shifted steps, and `usual` what is known of each dataset from before."""
    shift, before = new.shift, new.before
    is_ending = shift.signal in ENDING_SIGNALS
    if (is_ending and shift.name in normal_endings) or _is_change_of_mix(new, after, usual):
        return "info"
    gain = _reward_gain(before, after, rewards)
    if shift.signal not in CRITICAL_SIGNALS:
        return "info" if gain >= REWARD_RISE_SCORE else "warning"
    if is_ending and (known := before.rewards or after.rewards) and gain > -REWARD_RISE_SCORE:

        def is_abnormal(key: Key) -> bool:
            return getattr(key, shift.signal) not in normal_endings

        # One step's mean reward is noisy. That this ending earns more than those that it
        # replaces shows much sooner.
        reward = replace(shift, signal="reward")
        ours = after.whole(reward, lambda key: key.is_in(shift))
        theirs = before.whole(reward, lambda key: is_abnormal(key) and not key.is_in(shift))
        least = rewards.least(known)
        low = median(reading.low for reading in known)
        earns_more = ours is not None and ours.level >= (theirs.level if theirs else low) + least
        added = after.share(is_abnormal) - before.share(is_abnormal)
        only_replaces = added < MOST_TAKEN_FROM_NORMAL * (shift.current - shift.baseline)
        if only_replaces and (earns_more or gain >= REWARD_RISE_SCORE):
            return "info"
    return "critical" if shift.kind == "jump" else "warning"


def _reward_gain(before: Breakdown, after: Breakdown, rewards: Measure) -> float:
    """In standard errors. Samples that had no reward, and now earn one, are a rise too."""
    if not after.rewards:
        return 0.0
    was, now = (each.share(lambda key: key.scored) for each in (before, after))
    if now - was >= LEAST_NEWLY_SCORED:
        low = min(reading.low for reading in after.rewards)
        earned = was * max(level(before.rewards) - low, 0) if before.rewards else 0
        if now * (level(after.rewards) - low) - earned >= rewards.least(after.rewards):
            return REWARD_RISE_SCORE
    return rewards.score(Pool(before.rewards), Pool(after.rewards)) if before.rewards else 0.0


def _is_change_of_mix(new: ShiftTracker, after: Breakdown, usual: Breakdown) -> bool:
    """Whether the run moved while its datasets stayed as they were."""
    shift, sign = new.shift, new.baseline.sign
    was, now = new.before.whole(shift), after.whole(shift)
    if was is None or now is None or sign * now.level <= sign * was.level:
        return False
    known = usual.parts(shift)
    if after.share(lambda key: key.dataset in known) < LEAST_KNOWN:
        return shift.signal not in FAILURE_SIGNALS and _is_next_stage(new, after)
    # A new dataset may be harder or longer than the rest, but it should not fail.
    if_new = was.level if shift.signal in FAILURE_SIGNALS else None
    within = _move(shift, usual, after, bool, if_new)
    return sign * within < MOST_LEFT * sign * (now.level - was.level)


def _is_next_stage(new: ShiftTracker, after: Breakdown) -> bool:
    """Whether datasets that had lasted have given way to others, whose grader is alive."""
    was, now = new.before.datasets(), after.datasets()
    have_lasted = 2 * len(was) <= len(new.baseline.readings)
    is_alive = not after.rewards or any(each.low < each.high for each in after.rewards)
    return have_lasted and is_alive and None not in was | now


def is_run_wide(shift: Shift, before: Breakdown, after: Breakdown, named: Set[str | None]) -> bool:
    """Whether the other datasets have moved much as this shift's has, but for those `named`."""
    sign, of_run = 1 if shift.direction == "up" else -1, replace(shift, dataset=None)
    others = _move(of_run, before, after, lambda key: key.dataset not in {shift.dataset, *named})
    own = max(sign * _move(shift, before, after), abs(shift.current - shift.baseline))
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
    others = _move(shift, new.before, after, lambda key: key.dataset != name)
    return name if others / (shift.current - shift.baseline) < MOST_LEFT else None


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
    causes = [t.shift for _, t in left if is_failure(t.shift)]
    shared = shift.signal not in FAILURE_SIGNALS and is_explained(new, causes, after)
    return closest if shared else None


def is_explained(new: ShiftTracker, causes: Sequence[Shift], after: Breakdown) -> bool:
    return _left(new, causes, after) < MOST_LEFT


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
        rivals = [each for each in fellows if each.signal == shift.signal and is_failure(each)]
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
    move = _move(shift, tracker.before, after, bool, shift.baseline)
    if tracker.baseline.sign * move <= 0:
        return 1.0
    # The few samples outside a broad cause are noisy, so they count for less.
    weight = min(2 * outside.samples / everything.samples, 1)
    return weight * _move(shift, tracker.before, after, is_outside, shift.baseline) / move


def _move(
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


def _may_overlap(one: Shift, other: Shift) -> bool:
    return one.dataset is None or other.dataset in (None, one.dataset)
