"""Finds where in the latest steps a shift began, if one did."""

from typing import NamedTuple

from exporter.shifts.measures import Measure
from exporter.shifts.readings import Pool, Readings, level

BASELINE_STEPS = 30
MOST_POOLED_STEPS = 5


class Onset(NamedTuple):
    sign: int
    baseline: Readings
    shifted: Readings


class Criteria(NamedTuple):
    """What counts as a shift of one signal in one split."""

    measure: Measure
    watches_falls: bool
    least_score: float
    least_baseline_steps: int
    least_recovery_steps: int
    new_normal_after: int

    def score(self, sign: int, before: Readings, after: Readings) -> float:
        return sign * self.measure.score(Pool(before), Pool(after))

    def size(self, sign: int, baseline: float, readings: Readings) -> float:
        return sign * self.measure.size(baseline, level(readings))

    def holds(self, sign: int, before: Readings, after: Readings) -> bool:
        large = self.size(sign, level(before), after) >= 1
        return large and self.score(sign, before, after) >= self.least_score


def find_onset(readings: Readings, criteria: Criteria, not_before: int | None) -> Onset | None:
    """Try the last 1 to 5 steps against those before them, and keep the clearest split."""
    best, best_score = None, criteria.least_score
    longest = min(MOST_POOLED_STEPS, len(readings) - criteria.least_baseline_steps)
    for length in range(1, longest + 1):
        before, after = readings[:-length][-BASELINE_STEPS:], readings[-length:]
        if not_before is not None and after[0].step < not_before:
            break
        baseline = level(before)
        sign = -1 if criteria.watches_falls and level(after) < baseline else 1
        # An alert names the first and the last step, so each must show the move by itself.
        if criteria.size(sign, baseline, after[-1:]) < 0.5:
            if length == 1 and criteria.size(sign, baseline, after) < 0.25:
                break  # The usual, quiet step: a slightly earlier baseline will not change that.
            continue
        if criteria.size(sign, baseline, after[:1]) < 0.5:
            continue
        if criteria.size(sign, baseline, after) < 1:
            continue
        score = criteria.score(sign, before, after)
        if score >= best_score:
            best, best_score = Onset(sign, before, after), score
    return best
