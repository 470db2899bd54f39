"""Finds the values of a field among whose samples hits are commoner than chance would make them.

A hit is a sample that shows what is being explained, such as an ending. See docs/quality.md.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.queries.filters import Mask

FALSE_LEAD_RATE = 0.05
"""The chance of any lead at all is at most this, if hits are independent of every field."""
MOST_ROUNDS = 6

Codes = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Sampling:
    """Which samples are hits, and which samples belong together. Each array has one per sample."""

    hits: Mask
    steps: Codes
    groups: Codes
    """No two steps share a code."""
    tasks: Codes
    """A group's samples share a code, and so do the groups of one task."""


class Field(NamedTuple):
    """One column of the samples."""

    codes: Codes
    eligible: Mask
    """For each code, whether that value may be a lead."""
    may_be_effect: Mask
    """For each code, whether it may only say in other words that a sample is a hit."""
    is_task: bool = False


class Leads(NamedTuple):
    """The values of one field that passed the test, the strongest first."""

    codes: list[int]
    strength: float


def find_leads(sampling: Sampling, fields: Mapping[str, Field]) -> dict[str, list[int]]:
    """The strongest field first. Each further one must tell more than those before it."""
    found: dict[str, list[int]] = {}
    strata, remaining = sampling.steps, list(fields)
    while remaining:
        tested = {name: _leads(sampling, strata, fields[name], len(fields)) for name in remaining}
        remaining = [name for name in remaining if tested[name].codes]
        if remaining:
            best = max(remaining, key=lambda name: tested[name].strength)
            remaining.remove(best)
            found[best] = tested[best].codes
            causes = [code for code in found[best] if not fields[best].may_be_effect[code]]
            strata = _cells(strata, np.isin(fields[best].codes, causes))[0]
    return found


def _leads(sampling: Sampling, strata: Codes, field: Field, field_count: int) -> Leads:
    """Leads are taken out and the rest is tested again, since strong ones hide weaker ones."""
    tried = max(int((np.bincount(field.codes) > 1).sum()), 1)
    price = needed = math.log(tried * field_count / FALSE_LEAD_RATE)
    codes: list[int] = []
    left = np.arange(len(strata))
    for _ in range(MOST_ROUNDS):
        evidence = _evidence(sampling, strata, field, left, needed)
        passed = np.flatnonzero(evidence >= needed)
        if not passed.size:
            break
        codes += passed[np.argsort(-evidence[passed], kind="stable")].tolist()
        left = left[~np.isin(field.codes[left], passed)]
        # The field is now known to matter, so it is enough that few of its leads are false.
        needed = math.log(tried / (len(codes) + 1) / FALSE_LEAD_RATE)
    if not codes:
        return Leads([], 0)
    # Naming each value has a price, so that one dataset is preferred to all of its tasks.
    sides = _cells(strata, np.isin(field.codes, codes))[0]
    gain = _log_likelihood(sampling.hits, sides) - _log_likelihood(sampling.hits, strata)
    return Leads(codes, gain - price * len(codes))


def _evidence(
    sampling: Sampling, strata: Codes, field: Field, rows: NDArray[np.intp], needed: float
) -> Floats:
    """For each value, minus the logarithm of the Chernoff bound on the chance of so many hits."""
    size = len(field.eligible)
    rates = _rates(sampling.hits[rows], strata[rows])
    # Where all samples are hits, or none is, no value can differ from another.
    varies = (rates > 0) & (rates < 1)
    rows, rates = rows[varies], rates[varies]
    hits, codes, strata = sampling.hits[rows], field.codes[rows], strata[rows]
    counts, variances = np.bincount(codes, minlength=size), rates * (1 - rates)
    with np.errstate(all="ignore"):
        seen, expected = (np.bincount(codes, each, size) / counts for each in (hits, rates))
        # A value that is much of its step has set the step's rate itself, and cannot stray as far.
        rest = 1 - _cells(strata, codes)[1] / np.bincount(strata)[strata]
        room = np.bincount(codes, variances * rest, size) / np.bincount(codes, variances, size)
        evidence = counts * _divergence(seen, expected) / room
    evidence[~(field.eligible & (seen > expected) & (room > 0))] = 0
    if not (evidence >= needed).any():
        return evidence

    # Samples of one group, and of one task, tend to fail together, and so count for less.
    groups, tasks = sampling.groups[rows], sampling.tasks[rows]
    residuals, deviations = hits - rates, np.sqrt(variances)
    in_group, in_task = (_cells(each, codes)[1] - 1 for each in (groups, tasks))
    of_group, of_task = (
        (_products(residuals, each), _products(deviations, each)) for each in (groups, tasks)
    )
    shared = in_group * _correlation(*of_group)
    if not field.is_task:
        across = _correlation(of_task[0] - of_group[0], of_task[1] - of_group[1])
        shared = shared + (in_task - in_group) * across
    evidence /= 1 + np.bincount(codes, shared, size) / np.maximum(counts, 1)
    # What only one group has cannot be told from that group's prompt.
    evidence[np.bincount(codes, in_group, size) == counts * (counts - 1)] = 0
    return evidence


def _cells(first: Codes, second: Codes | Mask) -> tuple[Codes, Codes]:
    """For each sample, a code for its pair of values, and how many samples have that pair."""
    pairs = first.astype(np.int64) * (int(second.max(initial=0)) + 1) + second
    if pairs.max(initial=0) > 4 * len(pairs):
        pairs = np.unique(pairs, return_inverse=True)[1]
    return pairs, np.bincount(pairs)[pairs]


def _rates(hits: Mask, strata: Codes) -> Floats:
    """For each sample, the share of hits in its stratum."""
    rates: Floats = np.bincount(strata, hits)[strata] / np.bincount(strata)[strata]
    return rates


def _log_likelihood(hits: Mask, strata: Codes) -> float:
    rates = _rates(hits, strata)
    return float(np.log(np.where(hits, rates, 1 - rates)).sum())


def _divergence(seen: Floats, expected: Floats) -> Floats:
    """The Kullback-Leibler divergence of two rates."""
    of_misses = np.where(seen < 1, (1 - seen) * np.log((1 - seen) / (1 - expected)), 0)
    divergence: Floats = seen * np.log(seen / expected) + of_misses
    return divergence


def _products(values: Floats, clusters: Codes) -> float:
    """The sum of the products of all pairs of values that share a cluster."""
    return float((np.bincount(clusters, values) ** 2).sum() - (values**2).sum())


def _correlation(covariance: float, most: float) -> float:
    return min(max(covariance / most, 0), 1) if most > 1e-6 else 0
