"""Finds where in the latest steps a shift began, if one did."""

from functools import partial
from typing import NamedTuple

from exporter.shifts.measures import Measure
from exporter.shifts.readings import Pool, Readings, level

BASELINE_STEPS = 30
MOST_POOLED_STEPS = 10

# In least shifts. An alert names the first and the last step, so each must show the move by itself.
LEAST_EDGE_SIZE = 0.5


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
    """Try the last 1 to 10 steps against those before them, and keep the clearest split."""
    longest = min(MOST_POOLED_STEPS, len(readings) - criteria.least_baseline_steps)
    if longest < 1:
        return None
    latest = criteria.size(1, level(readings[:-1][-BASELINE_STEPS:]), readings[-1:])
    sign = -1 if criteria.watches_falls and latest < 0 else 1
    if sign * latest < LEAST_EDGE_SIZE / 2:
        return None  # The usual, quiet step: a slightly earlier baseline will not change that.

    best, best_score = None, criteria.least_score
    for length in range(1, longest + 1):
        before, after = readings[:-length][-BASELINE_STEPS:], readings[-length:]
        if not_before is not None and after[0].step < not_before:
            break
        size = partial(criteria.size, sign, level(before))
        if size(after) < 1 or min(size(after[:1]), size(after[-1:])) < LEAST_EDGE_SIZE:
            continue
        score = criteria.score(sign, before, after)
        if score >= best_score:
            best, best_score = Onset(sign, before, after), score
    return best
