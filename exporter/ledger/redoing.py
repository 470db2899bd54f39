"""Finds, among rows that were merged as growth, where a step was begun again.

Everything here is a pure function of rows. docs/concepts.md states the rules.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.ledger.decisions import Mask, is_numbered
from exporter.signals.table import MISSING, SampleTable, codes_of, occurrences_of

# A restart is among the longest pauses between the files of a step.
PAUSES_TRIED = 4


class Redo(NamedTuple):
    """Where a log began a step again."""

    row: int
    is_sure: bool


def find_redo(
    rows: SampleTable, usual: Sequence[SampleTable], *, eager: bool = False, is_eval: bool = False
) -> Redo | None:
    """The first of a step's rows, in the order of writing, with which the step was begun again.

    Leaves, stragglers and several writers repeat indices too. So a step counts as redone only if
    it is unlike the `usual` steps. With `eager`, it need not be.
    """
    if len(rows) < 2:
        return None
    numbered = bool(is_numbered(rows).any())
    row = _repetition(rows, usual, eager, is_eval) if numbered else None
    if row is None and not (numbered and (is_eval or not usual)):
        row = _second_helping(rows, usual, eager)
    if row is None:
        return None
    # With no step to compare with, a writer that lags by a step would look the same.
    went_far_back = int(rows.numbers["steps_back"][row]) > 1 and (numbered or not is_eval)
    earlier = find_redo(rows.take(slice(row)), usual, is_eval=is_eval)
    is_sure = eager or bool(usual) or went_far_back
    return earlier if earlier and earlier.is_sure else Redo(row, is_sure)


def _repetition(
    rows: SampleTable, usual: Sequence[SampleTable], eager: bool, is_eval: bool
) -> int | None:
    """The row from which the indices before it are repeated."""
    places, went_back = _indices(rows, is_eval), rows.numbers["steps_back"] > 0
    # For each row, how many of the rows before it have a counterpart from that row on.
    seen, left = occurrences_of(places), occurrences_of(places[::-1])[::-1]
    change = np.minimum(seen + 1, left) - np.minimum(seen, left + 1)
    shared = np.concatenate([[0], np.cumsum(change)[:-1]])
    row = len(shared) - 1 - int(np.argmax(shared[::-1]))
    # A redo need not begin with an index that the step had reached.
    returns = np.flatnonzero(went_back[: row + 1] & (shared[: row + 1] == shared[row])).tolist()
    if returns and returns[-1] + _rows_in_one_go(rows, returns[-1]) > row:
        row = returns[-1]
    if not shared[row] or 2 * shared[row] < min(row, len(rows) - row):
        return None
    if eager:
        return row if went_back[row] or shared[row] > 1 else None

    usual_places = [_indices(each, is_eval) for each in usual]
    if not went_back[row] and (not usual or any(map(_has_scattered_repeats, usual_places))):
        return None
    repeats = max(len(each) / (each.max() + 1) for each in usual_places or [places[:row]])
    surplus = len(rows) - repeats * (places.max() + 1)
    least = max(min(row, 2), row / (4 if repeats == 1 else 2))
    return row if min(surplus, shared[row]) >= least else None


def _second_helping(rows: SampleTable, usual: Sequence[SampleTable], eager: bool) -> int | None:
    """Where a log came back to a complete step, and wrote half as many rows again in one go."""
    if not (eager or all(map(_has_few_late_rows, usual))):
        return None
    size = max(map(len, usual), default=0)
    for row in filter(None, np.flatnonzero(rows.numbers["steps_back"]).tolist()):
        if not _has_few_late_rows(rows.take(slice(row))):
            break
        surplus = len(rows) - max(size, row)
        if min(_rows_in_one_go(rows, row), surplus) >= max(row / 2, 2):
            return row
    return None


def _has_few_late_rows(rows: SampleTable) -> bool:
    returns = np.flatnonzero(rows.numbers["steps_back"][1:]) + 1
    return not len(returns) or returns[0] >= 0.9 * len(rows)


def _rows_in_one_go(rows: SampleTable, first: int) -> int:
    """How many rows follow from this one on, before the log turns to another step for long."""
    offsets, lengths = rows.numbers["offset"][first:], rows.numbers["length"][first:]
    gaps = offsets[1:] - offsets[:-1] - lengths[:-1]
    breaks = np.flatnonzero(2 * gaps > rows.numbers["length"][:first].sum())
    return int(breaks[0]) + 1 if len(breaks) else len(offsets)


def _has_scattered_repeats(indices: NDArray[Any]) -> bool:
    """The leaves of an episode usually follow one another, and are not meant."""
    starts = indices[1:][indices[1:] != indices[:-1]].tolist()
    return len({*starts, *indices[:1].tolist()}) <= len(starts)


class Relaunch(NamedTuple):
    """The rows of a step of many files that a later launch has written."""

    rows: Mask
    is_sure: bool


class ManyFiles:
    """The rows of a step of many files. The files' times order them, and their content decides."""

    def __init__(self, rows: SampleTable, times: NDArray[np.float64]) -> None:
        """`times` says for each row when its file last gained any."""
        self._rows = rows
        self._repeated, is_earlier = _repeats_within_files(rows)
        self._times = np.where(is_earlier, -np.inf, times)

    def written_since(self, time: float) -> Mask:
        return self._times >= time

    def find_relaunch(
        self,
        usual: Sequence[SampleTable],
        first: SampleTable,
        overtaken_at: float,
        eager: bool = False,
    ) -> Relaunch | None:
        """Stragglers add files too, so the later rows must repeat what the `usual` steps do not.

        `first` is the step with which the step's attempt began, if the usual steps follow it.
        `overtaken_at` is when the run was too far ahead for many stragglers.
        """
        one_writer = not any(_repeats_within_files(each)[0].any() for each in usual)
        size = max(map(len, usual), default=0)
        surplus = len(self._rows) - size
        helpings = [self.written_since(time) for time in self._ends_of_pauses()]

        def evidence(late: Mask) -> tuple[int, bool]:
            repeats = self._repeated & (one_writer or eager)
            if one_writer and usual:
                repeats |= self._counts_anew(late, usual, first)
                repeats |= self._draws_tasks_again(late, usual) & (4 * surplus >= size)
            count = int(repeats[late].sum())
            return count, bool(2 * count >= late.sum())

        best = max(helpings, key=evidence, default=None)
        if best is not None and evidence(best)[0] >= max(_quarter(~best), best.sum() / 4):
            return Relaunch(best, eager or bool(usual))
        for late in helpings:
            is_large = min(int(late.sum()), surplus) >= max((~late).sum() / 2, 2)
            if usual and is_large and self._times[late].min() > overtaken_at:
                return Relaunch(late, eager)
        return None

    def _ends_of_pauses(self) -> list[float]:
        """The longest first, and then the first file that was added to."""
        times = np.unique(self._times[self._times > -np.inf])
        longest = np.argsort(-np.diff(times), kind="stable")[:PAUSES_TRIED]
        added_to = np.sort(self._times[self._repeated & (self._times > -np.inf)])[:1]
        return [*times[longest + 1].tolist(), *added_to.tolist()]

    def _counts_anew(self, late: Mask, usual: Sequence[SampleTable], first: SampleTable) -> Mask:
        """Where indices count up through a launch, the next launch takes the first ones again."""
        if not all(len(t) and is_numbered(t).all() for t in (self._rows, first, *usual)):
            return np.zeros_like(late)
        indices, taken = self._rows.numbers["index"], first.numbers["index"]
        counts_up = not _repeats_within_files(first)[0].any() and all(
            np.median(indices[~late]) > np.median(before) and not np.isin(before, taken).any()
            for before in (each.numbers["index"] for each in usual)
        )
        return np.isin(indices, taken) & counts_up

    def _draws_tasks_again(self, late: Mask, usual: Sequence[SampleTable]) -> Mask:
        """Where ids are new in each launch, a redone step has its tasks in new groups."""
        tasks, groups = self._rows.column("task"), self._rows.column("group")
        if (
            is_numbered(self._rows).any()
            or None in (*tasks.names, *groups.names)
            or not all(map(_has_a_task_for_each_group, usual))
        ):
            return np.zeros_like(late)
        return np.isin(tasks.codes, tasks.codes[~late]) & ~np.isin(
            groups.codes, groups.codes[~late]
        )


def _quarter(rows: Mask) -> float:
    """One row is too few, unless there is no other."""
    count = int(rows.sum())
    return max(min(count, 2), count / 4)


def _has_a_task_for_each_group(rows: SampleTable) -> bool:
    """But for a few that were drawn twice by chance."""
    tasks, groups = (len(np.unique(rows.column(name).codes)) for name in ("task", "group"))
    return tasks >= 0.9 * groups


def _repeats_within_files(rows: SampleTable) -> tuple[Mask, Mask]:
    """The rows that repeat an index of their file, and those before the file last began again."""
    numbers = rows.numbers
    if not len(rows):
        return np.zeros(0, bool), np.zeros(0, bool)
    files = codes_of(numbers["file"], numbers["generation"])
    places = codes_of(files, numbers["index"])
    counts = (numbers["leaf"] == 0) & (numbers["index"] != MISSING)
    # Neighbours with one index are leaves, unless the file holds nothing else.
    has_others = np.bincount(files[occurrences_of(places) == 0]) > 1
    counts[1:] &= (places[1:] != places[:-1]) | ~has_others[files[1:]]
    turns = np.zeros(len(rows), np.int64)
    turns[counts] = occurrences_of(places[counts])
    last_turns, starts = np.zeros(len(has_others), np.int64), np.full(len(has_others), np.inf)
    np.maximum.at(last_turns, files, turns)
    is_last = turns == last_turns[files]
    np.minimum.at(starts, files[is_last], numbers["offset"][is_last])
    return turns > 0, numbers["offset"] < starts[files]


def may_be_redone(rows: SampleTable) -> bool:
    """A cheap look, which spares most steps `find_redo`."""
    numbers = rows.numbers
    return bool(len(rows)) and bool(
        numbers["steps_back"].any()
        or numbers["file"][0] != numbers["file"][-1]
        or _has_scattered_repeats(numbers["index"])
    )


def _indices(rows: SampleTable, is_eval: bool) -> NDArray[np.int32]:
    """An eval numbers each dataset anew. A redone train step can draw other datasets."""
    numbered = is_numbered(rows)
    datasets = rows.column("dataset").codes * (numbered & is_eval)
    # A row without a number repeats no other.
    apart = np.where(numbered, -1, np.arange(len(rows)))
    return codes_of(rows.numbers["index"] * numbered, datasets, apart)
