"""Reduces a step's samples to its `Summary`.

Most steps are small, so this makes few numpy calls, each for all signals and datasets at once.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.signals.registry import BUILT_IN
from exporter.signals.step import DEFAULT_TURNS, UNKNOWN, StepSamples
from exporter.signals.summary import (
    LARGEST,
    MEAN,
    MISSING_SHARE,
    SHARE,
    Cell,
    Spread,
    Summary,
    Sums,
)
from exporter.signals.table import CATEGORY, FLAG, MISSING, Coded, tally_of

Integers = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]

# A value outside a step's commonest 64 covers under 1.6% of it, and is taken as absent.
MOST_VALUES = 64
MOST_DATASETS = 256

# Trainers number the episodes of a prompt consecutively. So where group ids are missing, blocks of
# neighbouring indices catch most of the correlation, and cost little if there is none.
STAND_IN_GROUP_SIZE = 8

# How many numbers are summed at once, which bounds the memory for a huge step.
MOST_AT_ONCE = 2**18

_DERIVED = [(signal, signal.derive) for signal in BUILT_IN if signal.read and signal.derive]


class _Column(NamedTuple):
    signal: str
    name: str
    kind: Literal["share", "value", "number", "size"]
    """A `value` is a share that is left out where no sample has it."""
    values: NDArray[Any]


def summarise(step: StepSamples) -> Summary:
    """It depends on the rows alone, and on no setting."""
    if not len(step):
        return Summary()
    table, rows = step.table, _Rows(step)
    turns, tokens, characters = (
        table.numbers[name] for name in ("turns", "response_length", "characters")
    )
    sizes = {("turns", MEAN): turns, ("length", "tokens"): tokens}
    sizes["length", "characters"] = characters
    sizes = {key: values for key, values in sizes.items() if values.max() >= 0}
    rewards = _clipped(step.rewards)
    endings = _commonest(step.stop_reasons), _commonest(step.statuses)
    sums = rows.sums(_columns(step, endings, rewards, sizes))
    in_flat_group = rows.add_flat_groups(sums, rewards)
    lengths = tokens if ("length", "tokens") in sizes else characters
    cells = rows.cells(endings, rewards, (in_flat_group, turns, lengths))

    reasons, statuses = (rows.counts(table.column(name)) for name in ("stop_reason", "status"))
    trained = rows.counts(table.coded["trained"]) if "trained" in table.coded else None
    last_leaves = reasons
    if len(set(step.indices.tolist())) < len(step):
        last_leaves = rows.counts(step.stop_reasons, step.episodes == np.arange(len(step)))
    spreads = {key[1]: rows.spreads(values) for key, values in sizes.items() if key[1] != MEAN}
    turn_spreads = rows.spreads(np.where(turns == MISSING, DEFAULT_TURNS, turns))

    def summary(scope: int, own_cells: list[Cell], **fields: Any) -> Summary:
        samples = rows.samples[scope]
        return Summary(
            samples=samples,
            sums=sums[scope],
            group_size=rows.size_squares[scope] / samples,
            cells=tuple(own_cells),
            stop_reasons=_commonest_first(reasons[scope]),
            statuses=_commonest_first(statuses[scope]),
            with_stop_reason=samples - reasons[scope].get(None, 0),
            with_status=samples - statuses[scope].get(None, 0),
            turns=turn_spreads[scope],
            response_tokens=spreads["tokens"][scope] if "tokens" in spreads else None,
            response_characters=spreads["characters"][scope] if "characters" in spreads else None,
            episodes=sum(last_leaves[scope].values()),
            episode_stop_reasons=_commonest_first(last_leaves[scope]),
            masked=trained[scope].get(False, 0)
            if trained and trained[scope].keys() - {None}
            else None,
            **fields,
        )

    if len(rows.names) == 1:
        return summary(0, cells[0], dataset=rows.names[0])
    parts = {name: summary(n, cells[n]) for n, name in enumerate(rows.names) if name is not None}
    return summary(-1, cells[-1] if rows.names[-1] is None else [], parts=parts)


def _columns(
    step: StepSamples,
    endings: tuple[Coded, Coded],
    rewards: Floats,
    sizes: dict[tuple[str, str], Integers],
) -> Iterator[_Column]:
    categories = dict(zip(("stop_reason", "status"), endings, strict=True))
    for key, column in step.table.coded.items():
        if key.startswith(CATEGORY):
            categories[key.removeprefix(CATEGORY)] = _commonest(column)
    for signal, column in categories.items():
        unknown = np.where(column.is_in({None}), np.nan, 0) if None in column.names else None
        for code, name in enumerate(column.names):
            if name:
                has_it = column.codes == code
                yield _Column(
                    signal, name, "value", has_it if unknown is None else has_it + unknown
                )
    yield _Column("reward", MEAN, "number", rewards)
    yield _Column("unscored", SHARE, "share", np.isnan(rewards))
    for (signal, name), counts in sizes.items():
        yield _Column(signal, name, "size", np.where(counts < 0, np.nan, counts))
    derived: dict[str, Any] = {signal.name: derive(step) for signal, derive in _DERIVED}
    for signal, values in (step.table.signals | derived).items():
        declared = BUILT_IN.get(signal)
        if values.dtype == FLAG:
            is_sparse = declared and declared.sparse
            yield _Column(signal, SHARE, "share", values == 1 if is_sparse else values)
        elif declared and declared.scale == "size":
            yield _Column(signal, MEAN, "size", _clipped(values, 0))
        else:
            yield _Column(signal, MEAN, "number", _clipped(values))
        if declared and declared.expected:
            yield _Column(signal, MISSING_SHARE, "value", np.isnan(values))


def _clipped(values: NDArray[Any], least: float = -LARGEST) -> Floats:
    return np.maximum(np.minimum(values, LARGEST), least)  # type: ignore[no-any-return]


def _commonest(column: Coded) -> Coded:
    """The other values become "". Those tied at the cut all go, whatever their order."""
    if len(column.names) <= MOST_VALUES:
        return column
    counts = column.counts()
    cut = sorted(counts.values())[-MOST_VALUES - 1]
    return column.renamed([name and (name if n > cut else "") for name, n in counts.items()])


def _commonest_first(counts: dict[Any, int]) -> dict[str, int]:
    if None in counts:
        counts = {name: total for name, total in counts.items() if name is not None} | {
            UNKNOWN: counts[None] + counts.get(UNKNOWN, 0)
        }
    if len(counts) == 1:
        return counts
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _starts(ascending: Integers) -> Integers:
    """Where each run of equal values begins."""
    is_first = np.ones(len(ascending), bool)
    is_first[1:] = ascending[1:] != ascending[:-1]
    return is_first.nonzero()[0]


class _Rows:
    """The samples in order of dataset and group, so that all datasets are summed in one pass.

    A part is one of the largest datasets, or all other samples. A list by scope has an entry for
    each part and, if there are several, a last one for the step.
    """

    def __init__(self, step: StepSamples) -> None:
        datasets = step.table.column("dataset")
        self.names: list[str | None] = datasets.names
        self.parts: Integers = datasets.codes
        if len(datasets.names) > 1:
            named = sorted((-n, name) for name, n in datasets.counts().items() if name is not None)
            code_of = {name: code for code, (_, name) in enumerate(named[:MOST_DATASETS])}
            self.names = [*code_of, *[None] * (len(code_of) < len(datasets.names))]
            recoded = np.array([code_of.get(name, len(code_of)) for name in datasets.names])
            self.parts = recoded[datasets.codes]

        groups = keys = step.groups.codes
        if None in step.groups.names:
            groups = step.group_codes
            blocks = np.unique(step.indices // STAND_IN_GROUP_SIZE, return_inverse=True)[1]
            keys = np.where(groups < 0, len(step) + blocks, groups)
        if len(self.names) > 1:
            keys = keys + self.parts * np.int64(2 * len(step))
        self.order = keys.argsort(kind="stable")
        self.group_starts = _starts(keys[self.order])
        firsts = self.order[self.group_starts]
        self.has_id, self.part_starts = groups[firsts] >= 0, _starts(self.parts[firsts])
        self.sizes = np.add.reduceat(np.ones(len(step), np.int64), self.group_starts)
        self.samples, self.size_squares = self._by_scope([self.sizes, self.sizes**2]).tolist()

    def _by_scope(self, by_group: Any, add: np.ufunc = np.add) -> NDArray[Any]:
        """Along the last axis."""
        sums: NDArray[Any] = add.reduceat(by_group, self.part_starts, axis=-1)
        if len(self.names) == 1:
            return sums
        return np.concatenate([sums, add.reduce(sums, axis=-1, keepdims=True)], axis=-1)

    def sums(self, columns: Iterator[_Column]) -> list[dict[str, dict[str, Sums]]]:
        by_scope: list[dict[str, dict[str, Sums]]] = [{} for _ in self.samples]
        while some := list(islice(columns, max(MOST_AT_ONCE // len(self.order), 1))):
            for (signal, name, kind, _), moments in zip(some, self._moments(some), strict=True):
                for scope, own in zip(by_scope, moments, strict=True):
                    if own[0] and (own[1] or kind != "value"):
                        scope.setdefault(signal, {})[name] = _sums(kind, *own)
        return by_scope

    def _moments(self, columns: list[_Column]) -> list[list[list[float]]]:
        """By column and scope, the arguments of `_sums`."""
        values = np.array([column.values for column in columns], np.float64).take(self.order, 1)
        lows = self._by_scope(np.fmin.reduceat(values, self.group_starts, axis=1), np.fmin)
        highs = self._by_scope(np.fmax.reduceat(values, self.group_starts, axis=1), np.fmax)
        # Measured from one of them, numbers that lie close together keep their spread when squared.
        tested = values - lows[:, -1:]
        for row, column in enumerate(columns):
            if column.kind == "size":
                np.log1p(values[row], out=tested[row])
        unknown = np.isnan(values)
        values[unknown] = tested[unknown] = 0
        counts, totals, tested = np.add.reduceat([~unknown, values, tested], self.group_starts, 2)
        squares = [counts * counts, tested * tested, tested * counts]
        sums = self._by_scope([counts, totals, totals > 0, tested, *squares])
        return np.concatenate([sums, [lows, highs]]).transpose(1, 2, 0).tolist()  # type: ignore[no-any-return]

    def add_flat_groups(
        self, sums: list[dict[str, dict[str, Sums]]], rewards: Floats
    ) -> NDArray[np.bool_]:
        """Also tells which samples are in one."""
        rewards, starts = rewards[self.order], self.group_starts
        comparable = (np.add.reduceat(~np.isnan(rewards), starts) > 1) & self.has_id
        flat = comparable & (np.fmin.reduceat(rewards, starts) == np.fmax.reduceat(rewards, starts))
        for scope, (groups, n) in zip(
            sums, self._by_scope([comparable, flat]).T.tolist(), strict=True
        ):
            if groups:
                scope["flat_groups"] = {SHARE: Sums(groups, n, n * (1 - n / groups), n)}
        in_flat_group = np.empty(len(rewards), bool)
        in_flat_group[self.order] = flat.repeat(self.sizes)
        return in_flat_group

    def counts(
        self, column: Coded, chosen: NDArray[np.bool_] | slice = slice(None)
    ) -> list[dict[Any, int]]:
        names = column.names
        if len(names) == 1 and isinstance(chosen, slice):
            return [{names[0]: samples} for samples in self.samples]
        counts: list[dict[Any, int]] = [{} for _ in self.samples]
        for pair, total in tally_of((self.parts * np.int64(len(names)) + column.codes)[chosen]):
            part, name = pair // len(names), names[pair % len(names)]
            counts[-1][name] = counts[-1].get(name, 0) + total
            counts[part][name] = total
        return counts

    def spreads(self, sizes: Integers) -> list[Spread | None]:
        scopes = [sizes]
        if len(self.names) > 1:
            scopes[:0] = np.split(sizes[self.order], self.group_starts[self.part_starts[1:]])
        return [_spread(np.sort(some)) for some in scopes]

    def cells(
        self, endings: tuple[Coded, Coded], rewards: Floats, sizes: tuple[NDArray[Any], ...]
    ) -> list[list[Cell]]:
        """By part. `sizes` are whether each sample is in a flat group, its turns and its length."""
        (reasons, statuses), scored = endings, ~np.isnan(rewards)
        shape = len(self.names), len(reasons.names), len(statuses.names), 2
        keys = np.ravel_multi_index((self.parts, reasons.codes, statuses.codes, scored), shape)
        values = np.array([np.ones(len(keys)), *sizes, np.where(scored, rewards, 0)], np.float64)
        np.maximum(values[:4], 0, out=values[:4])
        order = keys.argsort(kind="stable")
        starts = _starts(keys[order])
        sums = np.add.reduceat(values.take(order, 1), starts, axis=1).T.tolist()
        cells: list[list[Cell]] = [[] for _ in self.names]
        for row, (*counts, reward) in zip(order[starts].tolist(), sums, strict=True):
            samples, flat, turns, length = (int(min(count, 2**62)) for count in counts)
            kind = reasons[row], statuses[row], bool(scored[row])
            cells[self.parts[row]].append(Cell(*kind, samples, flat, turns, length, reward))
        return cells


def _sums(
    kind: str,
    samples: float,
    total: float,
    groups: float,
    tested: float,
    size_squares: float,
    squares: float,
    by_size: float,
    low: float,
    high: float,
) -> Sums:
    """The variance comes from sums over groups: of size², of subtotal², and of their product."""
    mean, freedom = tested / samples, 1 - size_squares / samples**2
    scatter = squares - 2 * mean * by_size + mean * mean * size_squares
    variance = max(scatter, 0.0) / freedom if freedom > 0 else 0.0
    if kind in ("number", "size"):
        logs = tested if kind == "size" else None
        return Sums(int(samples), total, variance, int(groups), low, high, logs)
    # One group shows no spread, so assume that it ends as one.
    variance = variance if freedom > 0 else total * (samples - total)
    return Sums(int(samples), int(total), variance, int(groups))


def _spread(sizes: Integers) -> Spread | None:
    """From sizes in ascending order, of which the negative ones were not recorded."""
    ascending = sizes[sizes.searchsorted(0) :] if sizes.item(0) < 0 else sizes
    if (last := len(ascending) - 1) < 0:
        return None
    quantiles = []
    for share in (0.5, 0.9, 0.95, 0.99):
        # To the last bit what `numpy.percentile` gives, in a fiftieth of its time.
        at, weight = divmod(last * share, 1)
        low, high = ascending.item(int(at)), ascending.item(min(int(at) + 1, last))
        gap = high - low
        quantiles.append(low + gap * weight if weight < 0.5 else high - gap * (1 - weight))
    mean = float(np.add.reduce(ascending, dtype=np.float64)) / len(ascending)
    return Spread(ascending.item(0), mean, ascending.item(-1), *quantiles)
