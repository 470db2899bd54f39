"""Reduces each step's samples to its `Summary`.

Most steps are small, and a numpy call costs as much as hundreds of samples. So each call here
serves all datasets of many steps. No sum reaches across steps, so a step gets the same summary
whichever others it comes with.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter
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
Mask = NDArray[np.bool_]

# A value outside a step's commonest 64 covers under 1.6% of it, and is taken as absent.
MOST_VALUES = 64
MOST_DATASETS = 256

# How many numbers are summed at once, which bounds the memory for a huge step.
MOST_AT_ONCE = 2**18

_QUANTILES = np.array([[0.5], [0.9], [0.95], [0.99]])
_DERIVED = [(signal.name, signal.derive) for signal in BUILT_IN if signal.read and signal.derive]


class _Column(NamedTuple):
    signal: str
    name: str
    kind: Literal["share", "value", "number", "size"]
    """A `value` is a share that is left out where no sample has it."""
    values: NDArray[Any]


def summarise(step: StepSamples) -> Summary:
    """It depends on the rows alone, and on no setting."""
    return next(summarise_each([step]))


def summarise_each(steps: Iterable[StepSamples]) -> Iterator[Summary]:
    for signals, alike in groupby(steps, _signals_in):
        some = list(alike)
        yield from [Summary()] * len(some) if signals is None else _summaries(some)


def _signals_in(step: StepSamples) -> list[object] | None:
    categories = [key for key in step.table.coded if key.startswith(CATEGORY)]
    others = [(name, column.dtype) for name, column in step.table.signals.items()]
    return [*categories, *others] if len(step) else None


def _summaries(steps: list[StepSamples]) -> Iterator[Summary]:
    rows, tables = _Rows(steps), [step.table for step in steps]
    turns, tokens, characters, rewards = (
        np.concatenate([table.numbers[name] for table in tables])
        for name in ("turns", "response_length", "characters", "reward")
    )
    rewards = _clipped(rewards)
    sizes = {("turns", MEAN): turns, ("length", "tokens"): tokens}
    sizes["length", "characters"] = characters
    sizes = {key: values for key, values in sizes.items() if values.max() >= 0}

    endings = {
        signal: [_commonest(step.endings(signal)) for step in steps]
        for signal in ("stop_reason", "status")
    }
    for signal, columns in endings.items():
        rows.add_category(signal, columns)
    for key in tables[0].coded:
        if key.startswith(CATEGORY):
            rows.add_category(key[len(CATEGORY) :], [_commonest(t.coded[key]) for t in tables])
    rows.add_columns(_columns(steps, rewards, sizes))
    in_flat_group = rows.add_flat_groups(rewards)
    lengths = np.where(rows.of_step(np.maximum, tokens) >= 0, tokens, characters)
    cells = rows.cells(
        endings["stop_reason"], endings["status"], rewards, (in_flat_group, turns, lengths)
    )

    reasons, statuses = (rows.counts([t.column(signal) for t in tables]) for signal in endings)
    trained: list[dict[Any, int]] = [{}] * len(reasons)
    if any("trained" in table.coded for table in tables):
        trained = rows.counts([table.column("trained") for table in tables])
    last_leaves = reasons
    if not (is_last := np.concatenate([step.is_last_leaf for step in steps])).all():
        last_leaves = rows.counts([step.stop_reasons for step in steps], is_last)
    turn_spreads, token_spreads, character_spreads = map(
        rows.spreads, (np.where(turns == MISSING, DEFAULT_TURNS, turns), tokens, characters)
    )

    def summary(scope: int, own_cells: Sequence[Cell], **fields: Any) -> Summary:
        samples, stop_reasons = rows.samples[scope], _commonest_first(reasons[scope])
        episodes = stop_reasons if last_leaves is reasons else _commonest_first(last_leaves[scope])
        return Summary(
            samples=samples,
            sums=rows.sums[scope],
            group_size=rows.size_squares[scope] / samples,
            cells=tuple(own_cells),
            stop_reasons=stop_reasons,
            statuses=_commonest_first(statuses[scope]),
            with_stop_reason=samples - reasons[scope].get(None, 0),
            with_status=samples - statuses[scope].get(None, 0),
            turns=turn_spreads[scope],
            response_tokens=token_spreads[scope],
            response_characters=character_spreads[scope],
            episodes=sum(episodes.values()),
            episode_stop_reasons=episodes,
            masked=trained[scope].get(False, 0) if trained[scope].keys() - {None} else None,
            **fields,
        )

    for names, first, whole in zip(rows.names, rows.first_parts, rows.wholes, strict=True):
        if len(names) == 1:
            yield summary(first, cells[first], dataset=names[0])
        else:
            own = dict(zip(names, range(first, first + len(names)), strict=True))
            rest = cells[own.pop(None)] if None in own else ()
            yield summary(whole, rest, parts={n: summary(at, cells[at]) for n, at in own.items()})


def _columns(
    steps: list[StepSamples], rewards: Floats, sizes: dict[tuple[str, str], Integers]
) -> Iterator[_Column]:
    yield _Column("reward", MEAN, "number", rewards)
    yield _Column("unscored", SHARE, "share", np.isnan(rewards))
    for (signal, name), counts in sizes.items():
        yield _Column(signal, name, "size", np.where(counts < 0, np.nan, counts))
    by_step: dict[str, Any] = {
        signal: [step.table.signals[signal] for step in steps] for signal in steps[0].table.signals
    }
    by_step |= {signal: list(map(derive, steps)) for signal, derive in _DERIVED}
    for signal, own in by_step.items():
        declared, values = BUILT_IN.get(signal), np.concatenate(own)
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
    return dict(sorted(sorted(counts.items()), key=itemgetter(1), reverse=True))


def _largest_datasets(step: StepSamples) -> Coded:
    """The largest comes first, and None stands last for all other samples."""
    datasets = step.table.column("dataset")
    if len(datasets.names) == 1:
        return datasets
    named = sorted((-n, name) for name, n in datasets.counts().items() if name is not None)
    code_of = {name: code for code, (_, name) in enumerate(named[:MOST_DATASETS])}
    recoded = np.array([code_of.get(name, len(code_of)) for name in datasets.names], np.int32)
    return Coded(recoded[datasets.codes], [*code_of, *[None] * (len(code_of) < len(recoded))])


def _starts(ascending: Integers) -> Integers:
    """Where each run of equal values begins."""
    is_first = np.ones(len(ascending), bool)
    is_first[1:] = ascending[1:] != ascending[:-1]
    return is_first.nonzero()[0]


class _Rows:
    """The samples of some steps in order of step, part and group.

    A part is one of a step's largest datasets, or all its other samples. A list by scope has an
    entry for each part, and then one for each step of several parts.
    """

    def __init__(self, steps: list[StepSamples]) -> None:
        datasets, self._lengths = list(map(_largest_datasets, steps)), list(map(len, steps))
        self.names = [each.names for each in datasets]
        counts = np.array(list(map(len, self.names)))
        self._step_starts, self._is_divided = counts.cumsum() - counts, counts > 1
        self.first_parts: list[int] = self._step_starts.tolist()
        wholes = counts.sum() + self._is_divided.cumsum() - 1
        self.wholes: list[int] = np.where(self._is_divided, wholes, self._step_starts).tolist()
        """For each step, the scope of all its samples."""
        self._step_of = np.arange(len(steps)).repeat(counts).tolist()
        self._step_of += self._is_divided.nonzero()[0].tolist()
        self._parts = _codes(datasets) + self._step_starts.repeat(self._lengths)

        groups = np.concatenate([step.groups_or_neighbours for step in steps])
        keys = groups + self._parts * (2 * len(groups))
        self._order = keys.argsort(kind="stable")
        self._group_starts = _starts(keys[self._order])
        self._sizes = np.diff(self._group_starts, append=len(keys))
        firsts = self._order[self._group_starts]
        self._has_id, self._group_parts = groups[firsts] >= 0, self._parts[firsts]
        self._part_starts = _starts(self._group_parts)
        self.samples, self.size_squares = self._by_scope([self._sizes, self._sizes**2]).tolist()
        self.sums: list[dict[str, dict[str, Sums]]] = [{} for _ in self.samples]

    def of_step(self, add: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """For each sample, what the values of its step come to."""
        starts = np.cumsum(self._lengths) - self._lengths
        return add.reduceat(values, starts).repeat(self._lengths)

    def _by_scope(self, by_group: Any) -> NDArray[Any]:
        return self._with_steps(np.add.reduceat(by_group, self._part_starts, axis=-1))

    def _with_steps(self, by_part: NDArray[Any], add: np.ufunc = np.add) -> NDArray[Any]:
        by_step = add.reduceat(by_part, self._step_starts, axis=-1)
        return np.concatenate([by_part, by_step[..., self._is_divided]], axis=-1)

    def add_columns(self, columns: Iterator[_Column]) -> None:
        while some := list(islice(columns, max(MOST_AT_ONCE // len(self._order), 1))):
            for (signal, name, kind, _), fields in zip(some, self._fields(some), strict=True):
                for scope, sums in zip(self.sums, map(Sums, *fields), strict=True):
                    if sums.samples and (sums.total or kind != "value"):
                        scope.setdefault(signal, {})[name] = sums

    def _fields(self, columns: list[_Column]) -> Iterator[list[Iterable[Any]]]:
        """For each column, the fields of `Sums` by scope."""
        values = np.array([column.values for column in columns], np.float64).take(self._order, 1)
        starts = self._group_starts[self._part_starts]
        lows, highs = (
            self._with_steps(f.reduceat(values, starts, axis=1), f) for f in (np.fmin, np.fmax)
        )
        # Measured from one of them, numbers that lie close together keep their spread when squared.
        tested = values - lows[:, self.wholes].repeat(self._lengths, axis=1)
        for row, column in enumerate(columns):
            if column.kind == "size":
                np.log1p(values[row], out=tested[row])
        unknown = np.isnan(values)
        values[unknown] = tested[unknown] = 0
        sizes, totals, tested = np.add.reduceat([~unknown, values, tested], self._group_starts, 2)
        squares = [sizes * sizes, tested * tested, tested * sizes]
        samples, total, groups, logs, *sums = self._by_scope(
            [sizes, totals, totals > 0, tested, *squares]
        )
        is_share = np.array([[column.kind in ("share", "value")] for column in columns])
        variance = _variance(samples, logs, sums, np.where(is_share, total * (samples - total), 0))
        for at, column in enumerate(columns):
            own = samples[at].astype(int), total[at], variance[at], groups[at].astype(int)
            if is_share[at]:
                own = own[0], own[1].astype(int), *own[2:]
            ranges = () if is_share[at] else (lows[at], highs[at])
            yield [each.tolist() for each in (*own, *ranges, *[logs[at]] * (column.kind == "size"))]

    def add_category(self, signal: str, columns: list[Coded]) -> None:
        """Takes each step's column. Few of a category's values occur in any one group."""
        width, starts = max(len(column.names) for column in columns), self._group_starts
        sizes = self._sizes
        if any(None in column.names for column in columns):
            is_known = ~np.concatenate([column.is_none for column in columns])
            sizes = np.add.reduceat(is_known[self._order], starts)
        groups = np.arange(len(starts)).repeat(self._sizes)
        pairs, totals = np.unique(groups * width + _codes(columns)[self._order], return_counts=True)
        groups, codes = np.divmod(pairs, width)
        slots, shape = codes * len(self._part_starts) + self._group_parts[groups], (width, -1)
        total, with_it, *sums = (
            self._with_steps(
                np.bincount(slots, each, width * len(self._part_starts)).reshape(shape)
            )
            for each in (totals, None, totals**2, totals * sizes[groups])
        )
        samples, size_squares = self._by_scope([sizes, sizes**2]).astype(float)
        variance = _variance(samples, total, [size_squares, *sums], total * (samples - total))
        scopes, codes = total.T.nonzero()
        fields = [each[codes, scopes] for each in (total.astype(int), variance, with_it)]
        found = map(Sums, *(each.tolist() for each in (samples.astype(int)[scopes], *fields)))
        names = [columns[step].names for step in self._step_of]
        for scope, code, own in zip(scopes.tolist(), codes.tolist(), found, strict=True):
            if name := names[scope][code]:
                self.sums[scope].setdefault(signal, {})[name] = own

    def add_flat_groups(self, rewards: Floats) -> Mask:
        """Also tells which samples are in one."""
        rewards, starts = rewards[self._order], self._group_starts
        comparable = (np.add.reduceat(~np.isnan(rewards), starts) > 1) & self._has_id
        flat = comparable & (np.fmin.reduceat(rewards, starts) == np.fmax.reduceat(rewards, starts))
        by_scope = self._by_scope([comparable, flat]).tolist()
        for scope, groups, n in zip(self.sums, *by_scope, strict=True):
            if groups:
                scope["flat_groups"] = {SHARE: Sums(groups, n, n * (1 - n / groups), n)}
        in_flat_group = np.empty(len(rewards), bool)
        in_flat_group[self._order] = flat.repeat(self._sizes)
        return in_flat_group

    def counts(
        self, columns: list[Coded], chosen: Mask | slice = slice(None)
    ) -> list[dict[Any, int]]:
        width = max(len(column.names) for column in columns)
        counts: list[dict[Any, int]] = [{} for _ in self.samples]
        for pair, total in tally_of((self._parts * width + _codes(columns))[chosen]):
            step = self._step_of[part := pair // width]
            name, whole = columns[step].names[pair % width], counts[self.wholes[step]]
            whole[name] = whole.get(name, 0) + total
            counts[part][name] = total
        return counts

    def spreads(self, sizes: Integers) -> list[Spread | None]:
        """Negative sizes were not recorded."""
        found: list[Spread | None] = [None] * len(self.samples)
        rows = np.flatnonzero(sizes >= 0)
        rows = rows[sizes[rows].argsort()]
        parts = self._parts[rows].astype(np.min_scalar_type(len(found)))
        wholes = np.array(self.wholes, parts.dtype)[self._step_of][parts]
        for scopes in (parts, wholes)[: 1 + self._is_divided.any()] if len(rows) else ():
            order = scopes.argsort(kind="stable")
            ascending, starts = sizes[rows[order]], _starts(scopes[order])
            lasts = np.diff(starts, append=len(order)) - 1
            # To the last bit what `numpy.percentile` gives.
            at, weight = np.divmod(lasts * _QUANTILES, 1)
            low, high = (ascending[starts + np.minimum(at + n, lasts).astype(int)] for n in (0, 1))
            gap = high - low
            quantiles = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
            means = np.add.reduceat(ascending, starts, dtype=np.float64) / (lasts + 1)
            fields = ascending[starts], means, ascending[starts + lasts], *quantiles
            spreads = map(Spread, *(each.tolist() for each in fields))
            for scope, spread in zip(scopes[order[starts]].tolist(), spreads, strict=True):
                found[scope] = spread
        return found

    def cells(
        self,
        reasons: list[Coded],
        statuses: list[Coded],
        rewards: Floats,
        sizes: tuple[NDArray[Any], ...],
    ) -> list[list[Cell]]:
        """By part. `sizes` are whether each sample is in a flat group, its turns and its length."""
        scored, width = ~np.isnan(rewards), MOST_VALUES + 2
        kinds = self._parts, _codes(reasons), _codes(statuses), scored
        keys = np.ravel_multi_index(kinds, (len(self._part_starts), width, width, 2))
        values = np.array([np.ones(len(keys)), *sizes, np.where(scored, rewards, 0)], np.float64)
        np.maximum(values[:4], 0, out=values[:4])
        order = keys.argsort(kind="stable")
        starts = _starts(keys[order])
        sums = np.add.reduceat(values.take(order, 1), starts, axis=1)
        counts = np.minimum(sums[:4], 2**62).astype(np.int64).tolist()
        fields = zip(*counts, sums[4].tolist(), strict=True)
        cells: list[list[Cell]] = [[] for _ in self._part_starts]
        for part, reason, status, is_scored, own in zip(
            *(kind[order[starts]].tolist() for kind in kinds), fields, strict=True
        ):
            step = self._step_of[part]
            names = reasons[step].names[reason], statuses[step].names[status]
            cells[part].append(Cell(*names, is_scored, *own))
        return cells


def _codes(columns: list[Coded]) -> NDArray[np.int64]:
    return np.concatenate([column.codes for column in columns], dtype=np.int64)


def _variance(samples: Floats, total: Floats, sums: list[Floats], of_one_group: Floats) -> Floats:
    """From sums over groups: of size², of subtotal², and of their product.

    One group shows no spread, so a share is then assumed to vary as if the group ended as one.
    """
    size_squares, squares, by_size = sums
    with np.errstate(all="ignore"):
        mean, freedom = total / samples, 1 - size_squares / samples**2
        scatter = squares - 2 * mean * by_size + mean * mean * size_squares
        return np.where(freedom > 0, np.maximum(scatter, 0) / freedom, of_one_group)
