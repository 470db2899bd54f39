"""Tells a change from chance, by shuffling whole groups between the two sides, like with like."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.phrases.tokens import Corpus, Mask, Places, is_first
from exporter.signals.table import Coded, codes_of

Floats = NDArray[np.float64]

SHUFFLES = 200
FALSE_FINDING_RATE = 0.01
"""The chance that any phrase is named, if the sides differ only by chance."""
LEAST_UNITS = 4
# A rarer gram could not pass, and there are very many of them.
LEAST_SHARE_OF_UNITS = 0.015
_LEAST_SCORE = 3.3
_SEEDS_OF_A_SLICE = 400
_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Samples:
    """Each array has one value for each sample."""

    is_now: Mask
    """False on the side of the baseline."""
    steps: Places
    groups: Places
    """No two steps share a code."""
    tasks: Places
    """A group of an unknown task has a code of its own."""
    datasets: Places
    rewards: Floats

    @classmethod
    def of(
        cls,
        later: int,
        steps: Places,
        groups: NDArray[np.integer],
        tasks: Coded,
        datasets: Coded,
        rewards: Floats | None = None,
    ) -> "Samples":
        """The first so many are the later side. A group's first sample speaks for its task."""
        _, firsts, codes = np.unique(groups, return_index=True, return_inverse=True)
        named = np.where(tasks.is_none, len(tasks.names) + codes, tasks.codes)
        return cls(
            is_now=np.arange(len(steps)) < later,
            steps=steps,
            groups=codes,
            tasks=named[firsts][codes],
            datasets=datasets.codes[firsts][codes].astype(np.intp),
            rewards=np.full(len(steps), np.nan) if rewards is None else rewards,
        )


class Seed(NamedTuple):
    """A gram whose change may be more than chance."""

    score: float
    gram: int
    samples: Places


class Shuffles:
    """A task that keeps recurring on both sides is compared with itself, group by group.

    Any other task counts once on each side that has it, and is compared with those of its kind.
    What has nothing to be compared with has no weight.
    """

    def __init__(self, samples: Samples, kinds: Places) -> None:
        tasks = codes_of(kinds, samples.tasks)
        visits = np.bincount(
            tasks[np.unique(samples.groups, return_index=True)[1]], minlength=len(tasks)
        )
        recurs = _on_both_sides(tasks, samples.is_now) & (visits[tasks] >= LEAST_UNITS)
        strata = codes_of(kinds, np.where(recurs, tasks, -1))
        units = codes_of(strata, tasks, samples.is_now, np.where(recurs, samples.groups, -1))
        self.compared: Mask = _on_both_sides(strata, samples.is_now)
        # In the order of their strata.
        keys = strata.astype(np.int64) * len(units) + units
        _, members, own = np.unique(keys[self.compared], return_index=True, return_inverse=True)
        self._units = np.zeros(len(units), np.intp)
        self._units[self.compared] = own
        self._shares = np.zeros(len(units))
        self._shares[self.compared] = 1 / np.bincount(own)[own]
        stratum, is_now = strata[self.compared][members], samples.is_now[self.compared][members]
        self.is_enough = min(is_now.sum(), (~is_now).sum()) >= LEAST_UNITS
        self._starts = np.flatnonzero(is_first(stratum))
        stratum = np.cumsum(is_first(stratum)) - 1
        self._sizes, later = np.bincount(stratum), np.bincount(stratum, is_now)
        self._spreads = later * (self._sizes - later) / (self._sizes * (self._sizes - 1))
        self._sides = is_now - (later / self._sizes)[stratum]
        self._strata = stratum

    @cached_property
    def _shuffled(self) -> NDArray[np.float32]:
        """The sides as they are, and then a column for each shuffle."""
        chance = np.random.default_rng(0).random((SHUFFLES, len(self._strata)))
        order = np.argsort(self._strata + chance)
        return np.vstack([self._sides, self._sides[order]]).T.astype(np.float32)

    def excess(self, has: Mask | Floats) -> float:
        """How much more of it the later side has than its share. It adds up over samples."""
        return float(self._by_unit(has) @ self._sides)

    def score(self, has: Mask | Floats) -> float:
        """The excess in standard deviations."""
        return self.excess(has) / float(self._deviations(self._by_unit(has)[None])[0])

    def search(self, corpus: Corpus) -> tuple[list[Seed], Floats]:
        """The grams that changed most, and the largest score of any gram in each shuffle."""
        seeds, largest = [], np.zeros(SHUFFLES)
        for grams, samples, rows in self._common(corpus):
            width = len(self._sides)
            cells = rows * width + self._units[samples]
            sums = np.bincount(cells, self._shares[samples], len(grams) * width)
            shares = sums.astype(np.float32).reshape(len(grams), width)
            is_common = np.count_nonzero(shares, axis=1) >= self._least_units
            shares *= (is_common / self._deviations(shares)).astype(np.float32)[:, None]
            scores = shares @ self._shuffled
            largest = np.max([largest, scores.max(axis=0)[1:], -scores.min(axis=0)[1:]], axis=0)
            strengths = np.abs(scores[:, 0])
            # The grams of one long wording have one score, and one of them is enough.
            best = np.unique(scores[:, 0], return_index=True)[1]
            best = best[np.argsort(-strengths[best])[:_SEEDS_OF_A_SLICE]]
            for row in best[strengths[best] > np.median(largest)].tolist():
                own = samples[slice(*np.searchsorted(rows, [row, row + 1]))].copy()
                seeds.append(Seed(float(scores[row, 0]), int(grams[row]), own))
        return sorted(seeds, key=lambda seed: -abs(seed.score)), largest

    @property
    def _least_units(self) -> float:
        """In fewer units a gram could hardly pass, even if all were on the smaller side."""
        units, later = len(self._sides), int(np.count_nonzero(self._sides > 0))
        odds = max(later, units - later) / min(later, units - later)
        needed = _LEAST_SCORE**2 * units / (odds * units + _LEAST_SCORE**2)
        return max(LEAST_UNITS, LEAST_SHARE_OF_UNITS * units, needed)

    def _common(self, corpus: Corpus) -> Iterable[tuple[NDArray[np.uint32], Places, Places]]:
        """Some grams at a time, with the samples that have one, and which one that is."""
        most = _CELLS_AT_ONCE // max(len(self._sides), SHUFFLES)
        for grams, samples in corpus.grams():
            rows = np.cumsum(first := is_first(grams)) - 1
            is_common = (
                np.bincount(rows, first | is_first(self._units[samples])) >= self._least_units
            )
            kept = is_common[rows]
            grams, samples, rows = (
                grams[first][is_common],
                samples[kept],
                np.cumsum(first[kept]) - 1,
            )
            for start in range(0, len(grams), most):
                own = slice(*np.searchsorted(rows, [start, start + most]))
                yield grams[start : start + most], samples[own], rows[own] - start

    def _by_unit(self, has: Mask | Floats) -> Floats:
        return np.bincount(self._units, has * self._shares, len(self._sides)).astype(float)

    def _deviations(self, shares: NDArray[np.floating]) -> Floats:
        """Of each row's excess over all possible shuffles."""
        sums, squares = (np.add.reduceat(x, self._starts, axis=1) for x in (shares, shares**2))
        variances = (squares - sums**2 / self._sizes) @ self._spreads
        # Rounding alone must not give a score to what all samples have.
        deviations: Floats = np.sqrt(np.maximum(variances, 1e-3))
        return deviations


def threshold(largest: Floats) -> float:
    """The score that chance exceeds no more often than `FALSE_FINDING_RATE`."""
    return float(np.sort(largest)[-int(FALSE_FINDING_RATE * (SHUFFLES + 1))]) * (1 + 1e-4)


def _on_both_sides(codes: NDArray[np.integer], is_now: Mask) -> Mask:
    later = np.bincount(codes, is_now)
    both: Mask = ((later > 0) & (later < np.bincount(codes)))[codes]
    return both
