"""Finds, among all rows that one step has ever had, where it may have been begun again.

Everything here is a pure function of that step's rows. `history` weighs what is found against the
neighbouring steps.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.ledger.records import Moment, Repeats, Restart, Sign, Sketch, file_of, version_of
from exporter.signals.table import MISSING, SampleTable, are_distinct, codes_of, occurrences_of
from exporter.trainers.layout import Redo

Mask = NDArray[np.bool_]
Positions = NDArray[np.intp]

SHORTEST_RESTART_SECONDS = 10
# A trainer that redoes a step does not write so much of it again to the letter.
KEPT_BY_AN_EDIT = 0.75
# A step is begun again once this share of its slots is taken anew, and never by a single row.
RETAKEN, FEWEST_RETAKEN = 0.25, 2
# With more repeats than this between the restarts, slots tell nothing: writers share them.
TANGLED = 0.2
MOST_RESTARTS = 32
PAUSES_TRIED = 4

_ROTATED = re.compile(r"(?<=\.jsonl).+|(?<=\.ndjson).+")
_RANK = re.compile(r"(rank|worker|proc|node|gpu|dp)[_-]?[0-9]{1,5}(?![0-9])", re.IGNORECASE)


class FileFacts(NamedTuple):
    """How a file is written."""

    path: str
    is_log: bool
    """It holds many steps."""
    can_grow: bool
    redo: Redo
    slot_is_task: bool
    shares_steps: bool = False

    @property
    def rank(self) -> str:
        """Longer numbers in a name are process ids and times."""
        match = _RANK.search(self.path.rpartition("/")[2])
        return match[0] if match else ""


class Overwrite(NamedTuple):
    """A version of a file has other rows in the place of some that the file has lost."""

    lost: Mask
    kept: Mask
    new: Mask
    is_edit: bool


class Written:
    """The rows of a step, each with the moment at which it was written."""

    def __init__(self, rows: SampleTable, files: Mapping[int, FileFacts], is_train: bool) -> None:
        numbers = rows.numbers
        self.rows, self._files, self._is_train = rows, files, is_train
        self.times, self.versions = numbers["written_at"].copy(), numbers["first_version"].copy()
        self.offsets = numbers["first_offset"].copy()
        self.standing: Mask = ~numbers["withdrawn"]
        """The rows that neither an overwrite nor a new reading has taken away."""
        self.overwrites: list[Overwrite] = []
        self._restarts: list[Restart] = []
        self._distinct: list[int] = sorted(set(self.versions.tolist()))
        for earlier, version in pairwise(self._distinct):
            if file_of(earlier) == file_of(version):
                self._note_overwrite(version)

    def sketch(self) -> Sketch:
        counted = np.flatnonzero(~self.rows.numbers["withdrawn"])
        if not len(counted):
            return Sketch()
        order = counted[np.lexsort([c[counted] for c in (self.offsets, self.versions, self.times)])]
        facts, standing = self._facts(order[-1]), order[self.standing[order]]
        restarts, repeats, size = list(self._restarts), Repeats.NONE, 0
        for writer, own in self._writers(standing).items():
            size = max(size, len(own))
            if facts.redo != Redo.OVERWRITES and (self._is_train or facts.is_log):
                cuts, tangle = self._repetitions(own, facts)
                repeats = max(repeats, tangle)
                restarts += (self._restart(Sign.REPEATED_INDICES, writer, own, c) for c in cuts)
                restarts += self._returns(writer, own, cuts, facts)
        versions = self.versions[order].tolist()
        firsts = dict(zip(reversed(versions), reversed(order.tolist()), strict=True))
        lasts = dict(zip(versions, order.tolist(), strict=True))
        # Sorted so that each file is left with its earliest version.
        by_file = {file_of(v): self.times.item(firsts[v]) for v in sorted(firsts, reverse=True)}
        is_whole_file = not facts.is_log and facts.redo != Redo.ADDS_FILES
        return Sketch(
            first=self._moment(order[0]),
            lasts=[self._moment(row) for row in lasts.values()],
            restarts=[each for each in restarts if each.at.time >= 0],
            size=size,
            repeats=repeats,
            first_whole_at=max(by_file.values()) if is_whole_file else 0.0,
        )

    def _moment(self, row: int) -> Moment:
        return Moment(self.times.item(row), self.versions.item(row), self.offsets.item(row))

    def _facts(self, row: int) -> FileFacts:
        return self._files[file_of(self.versions.item(row))]

    def _note_overwrite(self, version: int) -> None:
        numbers, file = self.rows.numbers, file_of(version)
        facts, new = self._files[file], self.standing & (self.versions == version)
        earlier = self.standing & (self.versions < version) & (file_of(self.versions) == file)
        is_there = (numbers["file"] != file) | (
            numbers["generation"] >= version - version_of(file, 0)
        )
        lost, kept = earlier & ~is_there, earlier & is_there
        if not (lost.any() and new.any()):
            return
        places = places_of(self.rows)
        is_taken = places is not None and overlap(places[new], places[lost])
        # Rows without text are often equal in a redone step too, and prove no edit.
        with_text = sum(bool(self.rows.previews[row]) for row in np.flatnonzero(kept).tolist())
        is_edit = with_text > KEPT_BY_AN_EDIT * earlier.sum()
        if facts.is_log:
            # A log loses its rows to rotation, and `_repetitions` finds where it began again.
            is_taken &= is_edit
        else:
            ends_otherwise = lost[earlier][-1] and (numbers["index"][lost] == MISSING).any()
            is_taken |= not (facts.can_grow and kept.any()) or bool(ends_otherwise)
        if not is_taken:
            return
        self.standing &= ~lost
        self.overwrites.append(Overwrite(lost, kept, new, is_edit))
        if self._is_train and not is_edit:
            last, first = (self._moment(np.flatnonzero(m)[at]) for m, at in ((lost, -1), (new, 0)))
            at = first._replace(offset=0)
            self.times[kept], self.versions[kept] = at.time, version
            since = self._start_of_launch(last, at)
            self._restarts.append(Restart(Sign.REWRITE, facts.rank, last, at, since))

    def _start_of_launch(self, before: Moment, at: Moment) -> float:
        """Other writers of the new launch may have been a little quicker than this one."""
        times = np.unique(self.times[(self.times >= before.time) & (self.times <= at.time)])
        pauses = np.flatnonzero(np.diff(times) >= SHORTEST_RESTART_SECONDS)
        return float(times[pauses[-1] + 1]) if len(pauses) else at.time

    def _writers(self, order: Positions) -> dict[str, Positions]:
        """A writer is a rank with all its files, rotated ones included."""
        if len(self._distinct) == 1:
            return {self._facts(order[0]).rank: order}
        files: dict[int, list[int]] = defaultdict(list)
        for at, file in enumerate(file_of(self.versions[order]).tolist()):
            files[file].append(at)
        names = {file: self._files[file].rank for file in files}
        if not any(names.values()):
            # Files that each begin the step again stand side by side, whatever their names.
            slots = self._slots(order, self._facts(order[0]))
            paths = {file: _ROTATED.sub("", self._files[file].path) for file in files}
            repeating = (
                file
                for file, own in files.items()
                # Rows of several reads are in the order of time already, unless they are a log's.
                if self._files[file].is_log or np.ptp(self.times[order[own]]) == 0
                if len(set(slots[own])) < len(own)
            )
            if len({paths[file] for file in repeating if _cuts(slots[files[file]], None)}) > 1:
                names = {file: path.rpartition("/")[2] for file, path in paths.items()}
        writers: dict[str, list[int]] = defaultdict(list)
        for file, own in files.items():
            writers[names[file]] += own
        return {name: order[sorted(own)] for name, own in writers.items()}

    def _breaks(self, own: Positions, facts: FileFacts) -> Mask:
        """The rows that did not simply follow the one before."""
        breaks: Mask = self.rows.numbers["steps_back"][own] > 0
        breaks[1:] |= np.diff(self.times[own]) >= SHORTEST_RESTART_SECONDS
        if facts.redo != Redo.ADDS_FILES:
            breaks[1:] |= np.diff(self.versions[own]) != 0
        breaks[0] = False
        return breaks

    def _slots(self, own: Positions, facts: FileFacts) -> NDArray[np.integer[Any]]:
        """A number for the slot of each row; a negative one for a row that takes none."""
        numbers = self.rows.numbers
        if facts.slot_is_task:
            tasks = self.rows.column("task")
            opens = occurrences_of(self.rows.column("group").codes[own]) == 0
            return np.where(opens & ~tasks.is_none[own], tasks.codes[own], -1)
        # An eval numbers each dataset anew. A redone train step can draw other datasets.
        datasets = [] if self._is_train else [self.rows.column("dataset").codes[own]]
        slots = codes_of(numbers["index"][own], *datasets)
        is_later_leaf = np.zeros(len(own), bool)
        is_later_leaf[1:] = slots[1:] == slots[:-1]
        return np.where(is_numbered(self.rows)[own] & ~is_later_leaf, slots, -1)

    def _repetitions(self, own: Positions, facts: FileFacts) -> tuple[list[int], Repeats]:
        if are_distinct(self.rows.numbers["index"][own]) and not facts.slot_is_task:
            return [], Repeats.NONE
        slots, breaks = self._slots(own, facts), self._breaks(own, facts)
        cuts = [cut for cut in _cuts(slots, breaks) if facts.can_grow or breaks[cut]]
        takes = np.searchsorted(cuts, np.arange(len(own)), side="right")
        taken = slots >= 0
        for scope, files in (
            (Repeats.IN_A_FILE, self.versions[own]),
            (Repeats.ACROSS_FILES, takes),
        ):
            again = occurrences_of(codes_of(takes, files, slots))[taken] > 0
            if again.sum() >= max(TANGLED * len(again), FEWEST_RETAKEN):
                return [], scope
        return cuts, Repeats.NONE

    def _returns(
        self, writer: str, own: Positions, cuts: list[int], facts: FileFacts
    ) -> Iterator[Restart]:
        """Where the writer came back and wrote many rows in one go, whatever their slots."""
        numbers = self.rows.numbers
        is_in_one_go = len(self._distinct) == 1 and self.times[own[0]] == self.times[own[-1]]
        if is_in_one_go and not numbers["steps_back"][own[1:]].any():
            return
        if not self._is_train and is_numbered(self.rows).any():
            return
        if facts.is_log:
            next_file = np.diff(self.versions[own]) != 0
            turns = np.flatnonzero(next_file | (numbers["steps_back"][own[1:]] > 0)) + 1
            lengths = numbers["length"][own]
            gaps = np.where(next_file, np.inf, np.diff(self.offsets[own]) - lengths[:-1])
            gaps[[cut - 1 for cut in cuts]] = np.inf
            for row in turns[:MOST_RESTARTS].tolist():
                # It has turned to other steps once it writes half a step's worth of theirs.
                ends = np.flatnonzero(gaps[row:] > lengths[:row].sum() / 2)
                rows = int(ends[0]) + 1 if len(ends) else len(own) - row
                if rows >= max(FEWEST_RETAKEN, row / MOST_RESTARTS):
                    yield self._restart(Sign.RETURN, writer, own, row, rows)
            return
        pauses, indices = np.diff(self.times[own]), numbers["index"][own]
        longest = np.argsort(-pauses, kind="stable")[:PAUSES_TRIED]
        for row in (longest[pauses[longest] >= SHORTEST_RESTART_SECONDS] + 1).tolist():
            counts_anew = np.median(indices[row : 2 * row]) < indices[:row].min()
            if counts_anew and is_numbered(self.rows)[own].all():
                yield self._restart(Sign.COUNTED_ANEW, writer, own, row, len(own) - row)
            elif facts.redo == Redo.ADDS_FILES and row == longest[0] + 1:
                yield self._restart(Sign.ADDED_FILES, writer, own, row, len(own) - row)

    def _restart(self, sign: Sign, writer: str, own: Positions, row: int, rows: int = 0) -> Restart:
        before, at = self._moment(own[row - 1]), self._moment(own[row])
        return Restart(
            sign=sign,
            writer=writer,
            before=before,
            at=at,
            since=self._start_of_launch(before, at),
            position=row,
            rows=rows,
            steps_back=int(self.rows.numbers["steps_back"][own[row]]),
            in_log=self._facts(own[row]).is_log,
        )


def sketch_of_one_read(rows: SampleTable, facts: FileFacts, is_train: bool) -> Sketch | None:
    """For rows that know no version or time yet. None if they may hold a restart."""
    numbers = rows.numbers
    offsets, could_return = numbers["offset"], np.count_nonzero(numbers["steps_back"][1:])
    if are_distinct(numbers["index"]) and not (facts.slot_is_task or could_return):
        first, last = (Moment(offset=offsets.item(at)) for at in (0, -1))
        return Sketch(first, [last], size=len(rows))
    numbers["first_offset"] = offsets
    sketch = Written(rows, {0: facts}, is_train).sketch()
    numbers["first_offset"] = 0
    return None if sketch.restarts else sketch


def _cuts(slots: NDArray[np.integer[Any]], breaks: Mask | None) -> list[int]:
    """The rows from which on the slots before them are taken again."""
    rows = np.flatnonzero(slots >= 0)
    count, order = len(rows), np.argsort(slots[rows], kind="stable")
    same = np.diff(slots[rows][order]) == 0
    previous, following = np.full(count, -1), np.full(count, count)
    previous[order[1:][same]], following[order[:-1][same]] = order[:-1][same], order[1:][same]
    # A take that begins at a row lasts until one of its own slots comes again.
    ends, starts = np.minimum.accumulate(following[::-1])[::-1], np.arange(count)
    at_break = np.zeros(count, bool) if breaks is None else breaks[rows]
    cuts = [0]
    while len(cuts) <= MOST_RESTARTS:
        is_again = previous >= cuts[-1]
        repeated = np.concatenate([[0], np.cumsum(is_again)])
        occupied, retaken = starts - cuts[-1] - repeated[:-1], repeated[ends] - repeated[:-1]
        least = np.maximum(np.minimum(occupied, FEWEST_RETAKEN), RETAKEN * occupied)
        is_mostly = 2 * retaken >= np.minimum(occupied, ends - starts)
        found = np.flatnonzero(
            (is_again | at_break) & (occupied > 0) & (retaken >= least) & is_mostly
        )
        if not len(found):
            break
        # A take may begin after a few stragglers, but not after so many that they are a take.
        passed = repeated[found] - repeated[found[0]]
        found = found[(found < ends[found[0]]) & (passed < least[found[0]])]
        if len(broken := found[at_break[found]]):
            # What follows a break can be late rows, up to the first repeat.
            first_repeats = repeated.searchsorted(repeated[broken] + 1) - 1
            found = np.intersect1d(found, [found[0], *broken, *first_repeats])
        # The longest take, from its first repeat or else from the last break before that.
        merits = (found, at_break[found], -repeated[found], retaken[found])
        cuts.append(int(found[np.lexsort(merits)[-1]]))
    return [rows.item(cut) for cut in cuts[1:]]


def places_of(rows: SampleTable, by_task: bool = False) -> NDArray[np.int32] | None:
    """A number for each row's index or, if that is no number, its group. None without either."""
    numbered, groups, tasks = is_numbered(rows), rows.column("group"), rows.column("task")
    by_task = by_task and None not in tasks.names
    if not (numbered.any() or groups.names != [None] or by_task):
        return None
    keys = [np.where(numbered, rows.numbers["index"], ~groups.codes), rows.column("dataset").codes]
    return codes_of(*keys, *[tasks.codes] * by_task)


def overlap(some: NDArray[np.int32], others: NDArray[np.int32]) -> bool:
    """Whether half of the smaller set of places is in the other set too."""
    ours, theirs = set(some.tolist()), set(others.tolist())
    return bool(ours & theirs) and 2 * len(ours & theirs) >= min(len(ours), len(theirs))


def is_numbered(rows: SampleTable) -> Mask:
    """An id that is text, such as a UUID, is a new one in each attempt."""
    numbered: Mask = (rows.numbers["index"] != MISSING) & ~rows.numbers["index_is_hash"]
    return numbered
