"""What counts as a shift of one signal in one split."""

from typing import NamedTuple

from exporter.shifts.measures import Measure
from exporter.shifts.readings import Pool, Readings, level


class Spans(NamedTuple):
    """Lengths in steps."""

    least_baseline: int
    baseline: int
    most_pooled: int
    least_recovery: int

    @property
    def compared(self) -> int:
        return self.baseline + self.most_pooled


TRAIN_SPANS = Spans(least_baseline=5, baseline=30, most_pooled=10, least_recovery=3)
# Eval steps are few and far apart: over a longer span, ordinary learning would be a shift.
EVAL_SPANS = Spans(least_baseline=2, baseline=4, most_pooled=2, least_recovery=1)


class Criteria(NamedTuple):
    measure: Measure
    least_score: float
    spans: Spans
    new_normal_after: int

    def baseline(self, readings: Readings, pooled: int) -> Readings:
        """The steps that the last `pooled` ones are compared with."""
        return readings[:-pooled][-self.spans.baseline :]

    def score(self, sign: int, before: Readings, after: Readings) -> float:
        return sign * self.measure.score(Pool(before), Pool(after))

    def size(self, sign: int, baseline: float, readings: Readings) -> float:
        return sign * self.measure.size(baseline, level(readings))

    def holds(self, sign: int, before: Readings, after: Readings) -> bool:
        large = self.size(sign, level(before), after) >= 1
        return large and self.score(sign, before, after) >= self.least_score
