"""Crude tests that take a few microseconds, and spare nearly all steps the full one."""

from collections.abc import Container
from itertools import accumulate
from math import inf, sqrt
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


class Screen(msgspec.Struct, array_like=True, gc=False):
    """Scores each step against one mean and deviation."""

    mean: float = 0.0
    deviation: float = 0.0
    scores: list[float] = []
    """Of each of the latest steps by itself, newest first."""
    readings: list[Reading] = []
    """Those of a baseline, so that a review need not read them again."""
    bounds: list[float] = msgspec.field(default_factory=lambda: [inf, inf])
    """No pool falls, or rises, by more than the root of these. By the Cauchy-Schwarz inequality a
    step adds at most its own squared score, so most steps need no pool worked out."""

    def copy(self) -> "Screen":
        return Screen(self.mean, self.deviation, self.scores[:], self.readings[:], self.bounds[:])

    def take(self, reading: Reading, pooled: int, kept: int) -> None:
        samples, scores, readings = reading.samples, self.scores, self.readings
        score = (reading.tested - self.mean * samples) / sqrt(samples) / self.deviation
        self.bounds[score > 0] += score * score
        scores.insert(0, score)
        readings.append(reading)
        del scores[pooled:], readings[:-kept]

    def pools(self, signs: Container[int], least_score: float) -> list[int]:
        """The numbers of latest steps that are worth testing."""
        sign = 1 if (rises := self.scores[0] > 0) else -1
        if self.bounds[rises] < least_score * least_score or sign not in signs:
            return []
        scores = [sign * score for score in map(truediv, accumulate(self.scores), _ROOTS)]
        self.bounds[rises] = max(scores) * max(scores) * (1 + 1e-9)
        return [steps for steps, score in enumerate(scores, 1) if score >= least_score]


class Novelty(msgspec.Struct, frozen=True):
    """Tells a category's value that the run has never shown from its usual one-off texts."""

    seen: dict[str, None] = {}
    """The least recently seen name comes first."""
    largest_new_shares: tuple[float, ...] = ()

    def sift(self, values: dict[str, Sums], least_shift: float) -> dict[str, bool]:
        """The names worth testing, and whether each is news as it stands."""
        suspects, seen = {}, self.seen
        for name, sums in values.items():
            least = least_shift * sums.samples
            if name in seen:
                if sums.total >= least / 2:
                    suspects[name] = False
            # Where texts carry a step number or a host name, every step brings a large new one.
            elif (
                sums.total >= least / 2 + 2 * median(self.largest_new_shares or [0]) * sums.samples
            ):
                is_large = sums.total >= max(LEAST_SAMPLES, LEAST_SHIFTS * least)
                suspects[name] = is_large and sums.groups >= LEAST_GROUPS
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
