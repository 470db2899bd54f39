"""Reduces a step's samples to the few sums that the detector needs.

`Evidence` is stored in the index. A field may be added with a default that means "not recorded".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from exporter.signals.step import StepSamples

Integers = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]
Column = tuple[Integers, Sequence[str]]

# A name outside a step's commonest 64 covers under 1.6% of it, and is taken as absent.
MOST_NAMES = 64
MOST_DATASETS = 256

# Trainers number the episodes of a prompt consecutively. So where group ids are missing, blocks of
# neighbouring indices catch most of the correlation, and cost little if there is none.
STAND_IN_GROUP_SIZE = 8

# How many (sample, name) pairs are compared at once, which bounds the memory for a huge step.
MOST_FLAGS = 2**18

# Sums of squares must stay finite.
LARGEST_REWARD = 1e100

BASIC, FULL = 1, 2
"""Versions of `Evidence`. An index of format 1 holds only whole-run endings and turns."""


class Tally(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The samples of a step that ended in one way, or that have no reward."""

    count: int
    groups: int
    """How many groups they are in."""
    variance: float
    """Of `count`, had other prompts been drawn; estimated from the spread between groups."""


NOBODY = Tally(0, 0, 0.0)


class SizeSums(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Turns or lengths, over the samples that recorded them."""

    samples: int
    total: float
    log_total: float
    """The sum of log(1 + size), which one runaway episode hardly moves."""
    log_variance: float
    """Of `log_total`, estimated like `Tally.variance`; 0 with a single group."""


class RewardSums(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Over the samples that have a reward."""

    samples: int
    total: float
    variance: float
    low: float
    high: float
    groups: int
    """How many groups have two rewards or more,"""
    flat_groups: int
    """and how many of those have only equal ones."""


class Cell(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The samples that ended alike. Cells tell whether two shifts are of the same samples."""

    stop_reason: str
    status: str
    scored: bool
    samples: int
    in_flat_groups: int
    turns: int
    length: int
    reward: float


class Evidence(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One step, or one dataset's part of it. None stands for what was not recorded."""

    samples: int = 0
    group_size: float = 0.0
    """The size of the group that the average sample is in."""
    stop_reasons: dict[str, Tally] = {}
    statuses: dict[str, Tally] = {}
    turns: SizeSums | None = None
    tokens: SizeSums | None = None
    characters: SizeSums | None = None
    """Only where no sample has its length in tokens."""
    reward: RewardSums | None = None
    unscored: Tally | None = None
    cells: tuple[Cell, ...] = ()
    """Of the samples that are in none of `datasets`."""
    dataset: str | None = None
    """The dataset of all samples, if they have the same one. `datasets` is then empty."""
    datasets: "dict[str, Evidence] | None" = None
    version: int = BASIC

    def by_dataset(self) -> "dict[str, Evidence]":
        return self.datasets or ({} if self.dataset is None else {self.dataset: self})


def gather_evidence(
    *,
    groups: Integers,
    indices: Integers,
    stop_reasons: Column,
    statuses: Column,
    turns: Integers,
    rewards: Floats | None = None,
    tokens: Integers | None = None,
    characters: Integers | None = None,
    datasets: tuple[Integers, Sequence[str | None]] | None = None,
) -> Evidence:
    """All arrays have one entry per sample, in any order.

    `groups` holds dense codes. Where nothing was recorded, integers are negative and rewards NaN.
    A column is the samples' codes and the distinct names that they stand for.
    """
    if len(groups) == 0:
        return Evidence()
    parts, names = _parts(datasets, len(groups))
    rows = _Rows.of(groups, indices, parts)
    in_tokens = tokens is not None and tokens.max() >= 0
    lengths = tokens if in_tokens else characters
    reasons, statuses = _commonest(stop_reasons, rows.order), _commonest(statuses, rows.order)
    turns, lengths = turns[rows.order], None if lengths is None else lengths[rows.order]
    if rewards is not None:
        rewards = np.maximum(np.minimum(rewards[rows.order], LARGEST_REWARD), -LARGEST_REWARD)
    scored = np.zeros(len(groups), bool) if rewards is None else ~np.isnan(rewards)
    reward_sums, in_flat_group = _sum_rewards(rewards, scored, groups[rows.order] >= 0, rows)

    by_reason, by_status = rows.tally(*reasons), rows.tally(*statuses)
    turn_sums, length_sums = _sum_sizes(turns, rows), _sum_sizes(lengths, rows)
    unscored = [None] * len(rows.samples) if rewards is None else _tally_unscored(scored, rows)
    cells = _cells(reasons, statuses, scored, (in_flat_group, turns, lengths), rewards, rows)

    def evidence(scope: int, own_cells: Sequence[Cell], **fields: Any) -> Evidence:
        return Evidence(
            samples=rows.samples[scope],
            group_size=rows.size_squares[scope] / rows.samples[scope],
            stop_reasons=by_reason[scope],
            statuses=by_status[scope],
            turns=turn_sums[scope],
            tokens=length_sums[scope] if in_tokens else None,
            characters=None if in_tokens else length_sums[scope],
            reward=reward_sums[scope],
            unscored=unscored[scope],
            cells=tuple(own_cells),
            **fields,
        )

    if len(names) == 1:
        return evidence(0, cells[0], dataset=names[0], version=FULL)
    named = {name: evidence(n, cells[n]) for n, name in enumerate(names) if name is not None}
    rest = cells[names.index(None)] if None in names else ()
    return evidence(-1, rest, datasets=named, version=FULL)


def _parts(
    datasets: tuple[Integers, Sequence[str | None]] | None, samples: int
) -> tuple[Integers, list[str | None]]:
    """Dense codes of the largest datasets. All other samples are in the part named None."""
    if datasets is None or len(datasets[1]) == 1:
        return np.zeros(samples, np.int64), [datasets[1][0] if datasets else None]
    codes, names = datasets
    kept = [code for code in _largest(codes, MOST_DATASETS) if names[code] is not None]
    parts = _recoded(codes, kept, len(names))
    return parts, [*(names[code] for code in kept), *[None] * bool(parts.max() == len(kept))]


def _commonest(column: Column, order: Integers) -> Column:
    """The other names share one code past the end."""
    codes, names = column[0][order], column[1]
    if len(names) <= MOST_NAMES:
        return codes, names
    kept = _largest(codes, MOST_NAMES)
    return _recoded(codes, kept, len(names)), [names[code] for code in kept]


def _largest(codes: Integers, most: int) -> list[int]:
    # Names tied at the cut all go, so that the result does not depend on how they were numbered.
    counts = np.bincount(codes)
    cut = np.partition(counts, -most - 1)[-most - 1] if len(counts) > most else 0
    return [int(code) for code in np.flatnonzero(counts > cut)]


def _recoded(codes: Integers, kept: list[int], names: int) -> Integers:
    new_codes = np.full(names, len(kept))
    new_codes[kept] = np.arange(len(kept))
    return new_codes[codes]


def _starts(ascending: Integers) -> Integers:
    """Where each run of equal values begins."""
    is_first = np.ones(len(ascending), bool)
    is_first[1:] = ascending[1:] != ascending[:-1]
    return is_first.nonzero()[0]


class _Rows(NamedTuple):
    """The samples in order of dataset and group, so that all datasets are summed in one pass.

    A list by scope has an entry for each part and, if there are several, a last one for the step.
    """

    order: Integers
    parts: Integers
    group_starts: Integers
    group_sizes: Integers
    part_starts: Integers
    """The first group of each part."""
    samples: list[int]
    size_squares: list[int]

    @classmethod
    def of(cls, groups: Integers, indices: Integers, parts: Integers) -> "_Rows":
        keys = groups.astype(np.int64)
        if (missing := groups < 0).any():
            _, blocks = np.unique(indices[missing] // STAND_IN_GROUP_SIZE, return_inverse=True)
            keys[missing] = keys.max() + 1 + blocks
        keys += parts * (keys.max() + 1)
        order = keys.argsort(kind="stable")
        starts, parts = _starts(keys[order]), parts[order]
        sizes = np.add.reduceat(np.ones(len(order), np.int64), starts)
        rows = cls(order, parts, starts, sizes, _starts(parts[starts]), [], [])
        samples, size_squares = zip(*rows.by_scope([sizes, sizes * sizes]), strict=True)
        return rows._replace(samples=list(samples), size_squares=list(size_squares))

    def by_group(self, columns: ArrayLike) -> Floats:
        return np.add.reduceat(np.asarray(columns, np.float64), self.group_starts, axis=1)

    def by_scope(self, columns: ArrayLike, add: np.ufunc = np.add) -> list[list[Any]]:
        """Sums of columns that have an entry for each group."""
        sums = add.reduceat(np.asarray(columns), self.part_starts, axis=1)
        whole = [add.reduce(sums, axis=1).tolist()] if len(self.part_starts) > 1 else []
        return [*sums.T.tolist(), *whole]

    def tally(self, codes: Integers, names: Sequence[str]) -> list[dict[str, Tally]]:
        """By scope, of the names that occur in it."""
        tallies: list[dict[str, Tally]] = [{} for _ in self.samples]
        at_once = max(MOST_FLAGS // len(codes), 1)
        for first in range(0, len(names), at_once):
            some = names[first : first + at_once]
            hits = self.by_group(codes == np.arange(first, first + len(some))[:, None])
            columns = np.concatenate([hits, hits > 0, hits * hits, hits * self.group_sizes])
            for scope, sums in enumerate(self.by_scope(columns)):
                for place, name in enumerate(some):
                    if sums[place]:
                        tallies[scope][name] = self._tally(scope, *sums[place :: len(some)])
        return tallies

    def _tally(
        self, scope: int, count: float, groups: float, squares: float, by_size: float
    ) -> Tally:
        samples, size_squares = self.samples[scope], self.size_squares[scope]
        variance = _variance(samples, size_squares, count, squares, by_size)
        if variance is None:  # One group shows no spread, so assume that it ends as one.
            variance = count * (samples - count)
        return Tally(int(count), int(groups), variance)


def _variance(
    samples: float, size_squares: float, total: float, squares: float, by_size: float
) -> float | None:
    """Of a total, from sums over groups: of size², of subtotal², and of subtotal times size."""
    mean, freedom = total / samples, 1 - size_squares / samples**2
    scatter = squares - 2 * mean * by_size + mean * mean * size_squares
    return max(scatter, 0.0) / freedom if freedom > 0 else None


def _tally_unscored(scored: NDArray[np.bool_], rows: _Rows) -> Sequence[Tally | None]:
    if scored.all():
        return [NOBODY] * len(rows.samples)
    return [each.get("", NOBODY) for each in rows.tally(scored.astype(np.int64), [""])]


def _sum_sizes(sizes: Integers | None, rows: _Rows) -> Sequence[SizeSums | None]:
    if sizes is None or not (recorded := sizes >= 0).any():
        return [None] * len(rows.samples)
    sizes = np.maximum(sizes, 0)
    counts, logs, totals = rows.by_group([recorded, np.log1p(sizes), sizes])
    sums = rows.by_scope([totals, counts, counts * counts, logs, logs * logs, logs * counts])
    return [
        SizeSums(int(spread[0]), total, spread[2], _variance(*spread) or 0.0) if spread[0] else None
        for total, *spread in sums
    ]


def _sum_rewards(
    rewards: Floats | None, scored: NDArray[np.bool_], has_group: NDArray[np.bool_], rows: _Rows
) -> tuple[Sequence[RewardSums | None], NDArray[np.bool_] | None]:
    """Also tells which samples are in flat groups."""
    if rewards is None or not scored.any():
        return [None] * len(rows.samples), None
    lows = np.fmin.reduceat(rewards, rows.group_starts)
    highs = np.fmax.reduceat(rewards, rows.group_starts)
    # Measured from one of them, rewards that lie close together keep their spread when squared.
    origin = float(rewards[scored.argmax()])
    counts, totals = rows.by_group([scored, np.where(scored, rewards - origin, 0)])
    comparable = (counts > 1) & has_group[rows.group_starts]
    flat = comparable & (lows == highs)
    sums = rows.by_scope(
        [comparable, flat, counts, counts * counts, totals, totals * totals, totals * counts]
    )
    ranges = rows.by_scope([-lows, highs], np.fmax)
    return [
        RewardSums(
            samples=int(spread[0]),
            total=spread[2] + origin * spread[0],
            variance=_variance(*spread) or 0.0,
            low=-depth,
            high=high,
            groups=int(groups),
            flat_groups=int(flat_groups),
        )
        if spread[0]
        else None
        for (groups, flat_groups, *spread), (depth, high) in zip(sums, ranges, strict=True)
    ], flat.repeat(rows.group_sizes)


def _cells(
    reasons: Column,
    statuses: Column,
    scored: NDArray[np.bool_],
    sizes: Sequence[NDArray[Any] | None],
    rewards: Floats | None,
    rows: _Rows,
) -> list[list[Cell]]:
    """By part. `sizes` are whether each sample is in a flat group, its turns and its length."""
    reason_names, status_names = [*reasons[1], ""], [*statuses[1], ""]
    shape = len(rows.part_starts), len(reason_names), len(status_names), 2
    keys = np.ravel_multi_index((rows.parts, reasons[0], statuses[0], scored), shape)
    values = np.zeros((5, len(keys)))
    values[0] = 1
    for row, column in enumerate(sizes, 1):
        if column is not None:
            np.maximum(column, 0, out=values[row])
    if rewards is not None:
        np.copyto(values[4], rewards, where=scored)
    order = keys.argsort(kind="stable")
    starts = _starts(keys[order])
    sums = np.add.reduceat(values[:, order], starts, axis=1)
    counts = np.minimum(sums[:4], 2**62).astype(np.int64)
    table = np.concatenate([np.unravel_index(keys[order[starts]], shape), counts]).T.tolist()

    cells: list[list[Cell]] = [[] for _ in rows.part_starts]
    for row, reward in zip(table, sums[4].tolist(), strict=True):
        part, reason, status, has_reward, samples, flat, turns, length = row
        kind = reason_names[reason], status_names[status], has_reward > 0
        cells[part].append(Cell(*kind, samples, flat, turns, length, reward))
    return cells


def evidence_of(samples: StepSamples) -> Evidence:
    numbers, datasets = samples.table.numbers, samples.table.column("dataset")
    return gather_evidence(
        groups=samples.group_codes,
        indices=samples.indices,
        stop_reasons=(samples.stop_reasons.codes, samples.stop_reasons.names),
        statuses=(samples.statuses.codes, samples.statuses.names),
        turns=numbers["turns"],
        rewards=samples.rewards,
        tokens=numbers["response_length"],
        characters=numbers["characters"],
        datasets=(datasets.codes, datasets.names),
    )
