"""How bad a new shift is."""

from collections.abc import Container, Sequence
from statistics import median

from msgspec.structs import replace

from exporter.detect.breakdown import Breakdown, Key
from exporter.detect.incidents import MOST_LEFT, may_overlap, move_within_datasets
from exporter.detect.measures import MeanMeasure, Measure, Pool, Readings, level
from exporter.detect.shift import (
    CORE_SIGNALS,
    ENDING_SIGNALS,
    FAILURE_SIGNALS,
    STEP_TIME,
    Shift,
    ShiftSettings,
)
from exporter.detect.tracker import ShiftTracker
from exporter.signals.registry import Signals
from exporter.signals.signal import Severity
from exporter.signals.summary import MEAN

# An ending "only replaces" others if normal endings lost less than this much of what it gained.
MOST_TAKEN_FROM_NORMAL = 0.25
REWARD_RISE_SCORE = 2.0
LEAST_NEWLY_SCORED = 0.1
MOST_BEYOND_REGAINED = 1 / 3
# With less of the samples in datasets that the baseline has, they show nothing of the run.
LEAST_KNOWN = 0.2
# A component whose range is less than this much of the reward's, such as a small penalty, is minor.
LEAST_COMPONENT_RANGE = 0.1


def judged(
    new: ShiftTracker,
    after: Breakdown,
    usual: Breakdown,
    others: Sequence[Shift],
    settings: ShiftSettings,
    signals: Signals,
    normal_endings: Container[str],
) -> ShiftTracker:
    """With its severity.

    `after` holds the shifted steps, `usual` what is known of each dataset from before, and `others`
    every shift so far.
    """
    shift, declared = new.shift, signals[new.shift.signal]
    rewards = MeanMeasure(settings.least_reward_shift, (-1,))
    gain, is_ending = _reward_gain(new.before, after, rewards), shift.signal in ENDING_SIGNALS
    rises = shift.is_reward_rise or (declared.role == "symptom" and gain >= REWARD_RISE_SCORE)
    fellows = [other for other in others if may_overlap(shift, other) and _is_harm(other)]

    def betrays_hack(other: Shift) -> bool:
        is_since = other.end_step is None and other.start_step > shift.baseline_from
        return signals[other.signal].betrays_hack and other.direction == "up" and is_since

    severity: Severity = declared.severity
    if (
        (is_ending and shift.name in normal_endings)
        or _is_change_of_mix(new, after, usual)
        or (is_ending and _only_replaces_failures(new, after, gain, rewards, normal_endings))
        or (rises and _is_recovery(new, after, fellows))
        or (rises and declared.grows_with_reward and not new.is_sudden())
        or (shift.signal == STEP_TIME and _follows_length(new, after))
        or (declared.family == "reward" and _is_minor(new, after))
    ):
        severity = "info"
    elif shift.is_reward_rise:
        severity = "critical" if any(map(betrays_hack, fellows)) else "warning"
    elif declared.betrays_hack and any(s.is_reward_rise and s.end_step is None for s in fellows):
        severity, rises = "critical", True
    elif shift.kind == "creep" and severity == "critical":
        severity = "warning"
    return new.with_shift(severity=severity, with_rising_reward=rises)


def stays_bad(shift: Shift, signals: Signals) -> bool:
    """Whether its level is harmful in itself, however long it has lasted."""
    declared = signals[shift.signal]
    if shift.is_reward_rise or declared.grows_with_reward or shift.signal == STEP_TIME:
        return shift.severity == "critical"
    return declared.bad != "both"


def _is_harm(shift: Shift) -> bool:
    return shift.severity != "info" or shift.retroactive


def _is_recovery(new: ShiftTracker, after: Breakdown, fellows: Sequence[Shift]) -> bool:
    """Whether reward only regains what it had lost, or samples that failed no longer do."""
    shift = new.shift
    if new.before.rewards and after.rewards:
        before, now = level(new.before.rewards), level(after.rewards)
        falls = (s for s in fellows if (s.signal, s.direction) == ("reward", "down"))
        if any(now - fall.baseline < (now - before) * MOST_BEYOND_REGAINED for fall in falls):
            return True
    if shift.signal not in CORE_SIGNALS or not after.cells:
        return False
    was, cells = new.before.by_cell(shift), after.by_cell(shift)
    within = sum(
        part.total - part.samples * was[key].level for key, part in cells.items() if key in was
    )
    moved = (shift.current - shift.baseline) * sum(part.samples for part in cells.values())
    return not moved or within / moved < MOST_LEFT


def _follows_length(new: ShiftTracker, after: Breakdown) -> bool:
    """Longer answers take longer."""
    length = replace(new.shift, signal="length")
    was, now = new.before.whole(length), after.whole(length)
    if not (was and now and was.level and new.shift.baseline > 0):
        return False
    return now.level / was.level - 1 >= MOST_LEFT * (new.shift.current / new.shift.baseline - 1)


def _is_minor(new: ShiftTracker, after: Breakdown) -> bool:
    def extent(readings: Readings) -> float:
        return max(r.high for r in readings) - min(r.low for r in readings) if readings else 0

    own = extent([*new.baseline.readings, *new.readings])
    whole = extent(new.before.rewards + after.rewards)
    return new.shift.name == MEAN and own < LEAST_COMPONENT_RANGE * whole


def _only_replaces_failures(
    new: ShiftTracker, after: Breakdown, gain: float, rewards: Measure, normal: Container[str]
) -> bool:
    shift, before = new.shift, new.before
    if not (known := before.rewards or after.rewards) or gain <= -REWARD_RISE_SCORE:
        return False

    def is_abnormal(key: Key) -> bool:
        return getattr(key, shift.signal) not in normal

    # One step's mean reward is noisy. That this ending earns more than those that it replaces
    # shows much sooner.
    reward = replace(shift, signal="reward")
    ours = after.whole(reward, lambda key: key.is_in(shift))
    theirs = before.whole(reward, lambda key: is_abnormal(key) and not key.is_in(shift))
    to_beat = theirs.level if theirs else median(reading.low for reading in known)
    earns_more = ours is not None and ours.level >= to_beat + rewards.least(known)
    added = after.share(is_abnormal) - before.share(is_abnormal)
    only_replaces = added < MOST_TAKEN_FROM_NORMAL * (shift.current - shift.baseline)
    return only_replaces and (earns_more or gain >= REWARD_RISE_SCORE)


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
    in_known = after.whole(shift, lambda key: key.dataset in known)
    if in_known is None or in_known.samples < LEAST_KNOWN * now.samples:
        return shift.signal not in FAILURE_SIGNALS and _is_next_stage(new, after)
    # A new dataset may be harder or longer than the rest, but it should not fail.
    if_new = was.level if shift.signal in FAILURE_SIGNALS else None
    within = move_within_datasets(shift, usual, after, bool, if_new)
    return sign * within < MOST_LEFT * sign * (now.level - was.level)


def _is_next_stage(new: ShiftTracker, after: Breakdown) -> bool:
    """Whether datasets that had lasted have given way to others, whose grader is alive."""
    was, now = new.before.datasets(), after.datasets()
    have_lasted = 2 * len(was) <= len(new.baseline.readings)
    is_alive = not after.rewards or any(each.low < each.high for each in after.rewards)
    return have_lasted and is_alive and None not in was | now
