"""Reduces a step's samples to the few sums that the detector needs.

`Evidence` is stored in the index, so a change to its fields is a change of the index format.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]
Column = tuple[Integers, Sequence[str]]

# A name outside a step's commonest 64 covers under 1.6% of it, and is taken as absent.
MOST_NAMES = 64

# Trainers number the episodes of a prompt consecutively. So where group ids are missing, blocks of
# neighbouring indices catch most of the correlation, and cost little if there is none.
STAND_IN_GROUP_SIZE = 8


class Tally(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The samples of a step that ended in one way."""

    count: int
    groups: int
    """How many groups they are in."""
    variance: float
    """Of `count`, had other prompts been drawn; estimated from the spread between groups."""


class TurnSums(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Over the samples that recorded their turns."""

    samples: int
    total: float
    log_total: float
    """The sum of log(1 + turns), which one runaway episode hardly moves."""
    log_variance: float
    """Of `log_total`, estimated like `Tally.variance`; 0 with a single group."""


class Evidence(msgspec.Struct, frozen=True):
    samples: int = 0
    group_size: float = 0.0
    """The size of the group that the average sample is in."""
    stop_reasons: dict[str, Tally] = {}
    statuses: dict[str, Tally] = {}
    turns: TurnSums | None = None


def gather_evidence(
    *, groups: Integers, indices: Integers, stop_reasons: Column, statuses: Column, turns: Integers
) -> Evidence:
    """All arrays have one entry per sample, in any order.

    `groups` holds dense codes, and like `turns` -1 where nothing was recorded. A column is the
    samples' codes and the distinct names that they stand for.
    """
    if len(groups) == 0:
        return Evidence()
    groups = _fill_missing_groups(groups, indices)
    sizes = np.bincount(groups).astype(np.float64)
    return Evidence(
        samples=len(groups),
        group_size=float(sizes @ sizes) / len(groups),
        stop_reasons=_tally(stop_reasons, groups, sizes),
        statuses=_tally(statuses, groups, sizes),
        turns=_sum_turns(turns, groups),
    )


def _fill_missing_groups(groups: Integers, indices: Integers) -> NDArray[np.int64]:
    filled = groups.astype(np.int64)
    missing = groups < 0
    if missing.any():
        _, blocks = np.unique(indices[missing] // STAND_IN_GROUP_SIZE, return_inverse=True)
        filled[missing] = filled.max() + 1 + blocks
    return filled


def _tally(
    column: Column, groups: NDArray[np.int64], sizes: NDArray[np.float64]
) -> dict[str, Tally]:
    codes, names = column
    samples, size_squares = len(codes), float(sizes @ sizes)
    # Only occupied (name, group) cells are formed: the full table could have billions.
    cells, hits = np.unique(codes.astype(np.int64) * len(sizes) + groups, return_counts=True)
    cell_codes, cell_groups = np.divmod(cells, len(sizes))
    counts = np.bincount(cell_codes, hits)
    groups_hit = np.bincount(cell_codes)
    hit_squares = np.bincount(cell_codes, hits * hits)
    hits_by_size = np.bincount(cell_codes, hits * sizes[cell_groups])

    freedom = 1 - size_squares / samples**2
    tallies = {}
    for code in _commonest(counts):
        share = counts[code] / samples
        if freedom > 0:
            scatter = hit_squares[code] - 2 * share * hits_by_size[code] + share**2 * size_squares
            variance = max(scatter, 0) / freedom
        else:  # One group shows no spread, so assume that it ends as one.
            variance = size_squares * share * (1 - share)
        tallies[names[code]] = Tally(int(counts[code]), int(groups_hit[code]), float(variance))
    return tallies


def _commonest(counts: NDArray[Any]) -> list[int]:
    # Names tied at the cut all go, so that the result does not depend on how they were numbered.
    cut = np.partition(counts, -MOST_NAMES - 1)[-MOST_NAMES - 1] if len(counts) > MOST_NAMES else 0
    return [int(code) for code in np.flatnonzero(counts > cut)]


def _sum_turns(turns: Integers, groups: NDArray[np.int64]) -> TurnSums | None:
    recorded = turns >= 0
    values, groups = turns[recorded].astype(np.float64), groups[recorded]
    if len(values) == 0:
        return None
    logs = np.log1p(values)
    log_total = float(logs.sum())
    sizes = np.bincount(groups)
    residuals = np.bincount(groups, logs) - sizes * (log_total / len(values))
    freedom = 1 - int(sizes @ sizes) / len(values) ** 2
    variance = float(residuals @ residuals) / freedom if freedom > 0 else 0.0
    return TurnSums(len(values), float(values.sum()), log_total, variance)
