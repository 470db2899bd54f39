"""Crude tests that take a few microseconds, and spare nearly all steps the full one."""

from collections.abc import Container
from itertools import accumulate
from math import sqrt
from operator import truediv
from statistics import median

import msgspec

from exporter.detect.measures import Reading
from exporter.signals.summary import Sums

_ROOTS = [sqrt(steps) for steps in range(1, 100)]

REMEMBERED_NAMES, REMEMBERED_STEPS = 512, 30
# A name is new only once, so it can be held to a lower standard of proof than the others.
# It must still be more than one awkward prompt or a handful of samples.
LEAST_GROUPS, LEAST_SAMPLES, LEAST_SHIFTS = 2, 5, 2
_NOTHING_NEW = (0.0,) * REMEMBERED_STEPS


class Screen(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Scores each step against one mean and deviation."""

    mean: float
    deviation: float
    scores: tuple[float, ...] = ()
    """Of each of the latest steps by itself, newest first."""
    readings: tuple[Reading, ...] = ()
    """Those of a baseline, so that a review need not read them again."""

    def after(self, reading: Reading, pooled: int, kept: int) -> "Screen":
        score = (reading.tested - self.mean * reading.samples) / sqrt(reading.samples)
        scores = (score / self.deviation, *self.scores[: pooled - 1])
        return Screen(self.mean, self.deviation, scores, (*self.readings[1 - kept :], reading))

    def pools(self, signs: Container[int], least_score: float) -> list[int]:
        """The numbers of latest steps that are worth testing."""
        sign = 1 if self.scores[0] > 0 else -1
        if sign not in signs:
            return []
        scores = list(map(truediv, accumulate(self.scores), _ROOTS))
        if (max(scores) if sign > 0 else -min(scores)) < least_score:
            return []
        return [steps for steps, score in enumerate(scores, 1) if sign * score >= least_score]


class Novelty(msgspec.Struct, frozen=True):
    """Tells a category's value that the run has never shown from its usual one-off texts."""

    seen: dict[str, None] = {}
    """The least recently seen name comes first."""
    largest_new_shares: tuple[float, ...] = ()

    def sift(self, values: dict[str, Sums], least_shift: float) -> dict[str, bool]:
        """The names worth testing, commonest first, and whether each is news as it stands."""
        suspects = {}
        for name, sums in sorted(values.items(), key=lambda item: (-item[1].total, item[0])):
            is_new, least = name not in self.seen, least_shift * sums.samples
            # Where texts carry a step number or a host name, every step brings a large new one.
            routine = 2 * median(self.largest_new_shares or [0]) if is_new else 0
            if sums.total >= least / 2 + routine * sums.samples:
                is_large = sums.total >= max(LEAST_SAMPLES, LEAST_SHIFTS * least)
                suspects[name] = is_new and is_large and sums.groups >= LEAST_GROUPS
        return suspects

    def after(self, values: dict[str, Sums]) -> "Novelty":
        is_routine = values.keys() <= self.seen.keys() and len(self.seen) <= REMEMBERED_NAMES
        if is_routine and self.largest_new_shares == _NOTHING_NEW:
            return self
        new = [sums.mean for name, sums in values.items() if name not in self.seen]
        shares = (*self.largest_new_shares[1 - REMEMBERED_STEPS :], max(new, default=0.0))
        seen = self.seen
        if not is_routine:
            older = [name for name in seen if name not in values]
            seen = dict.fromkeys([*older, *sorted(values)][-2 * REMEMBERED_NAMES :])
        # In the first step every name is new.
        return Novelty(seen, shares if self.seen else ())
