"""Finds where in the latest steps a shift began, if one did."""

from functools import partial
from typing import NamedTuple

from exporter.shifts.criteria import Criteria
from exporter.shifts.readings import Readings, level

# In least shifts. An alert names the first and the last step, so each must show the move by itself.
LEAST_EDGE_SIZE = 0.5


class Onset(NamedTuple):
    sign: int
    baseline: Readings
    shifted: Readings


def find_onset(readings: Readings, criteria: Criteria, not_before: int | None) -> Onset | None:
    """Try the last step, the last two and so on against those before them; keep the clearest."""
    longest = min(criteria.spans.most_pooled, len(readings) - criteria.spans.least_baseline)
    if longest < 1:
        return None
    latest = criteria.size(1, level(criteria.baseline(readings, 1)), readings[-1:])
    sign = -1 if criteria.measure.watches_falls and latest < 0 else 1
    if sign * latest < LEAST_EDGE_SIZE / 2:
        return None  # The usual, quiet step: a slightly earlier baseline will not change that.

    best, best_score = None, criteria.least_score
    for length in range(1, longest + 1):
        before, after = criteria.baseline(readings, length), readings[-length:]
        if not_before is not None and after[0].step < not_before:
            break
        size = partial(criteria.size, sign, level(before))
        if size(after) < 1 or min(size(after[:1]), size(after[-1:])) < LEAST_EDGE_SIZE:
            continue
        score = criteria.score(sign, before, after)
        if score >= best_score:
            best, best_score = Onset(sign, before, after), score
    return best
