"""Decides what rows that have arrived mean for a step. docs/concepts.md states the rules.

Everything here is a pure function of rows and of facts about their files.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.index.records import Cause
from exporter.samples.table import MISSING, NO_SAMPLES, SampleTable, codes_of, occurrences_of

Mask = NDArray[np.bool_]

SHORTEST_RESTART_SECONDS = 10
# A trainer that redoes a step does not write so much of it again to the letter.
KEPT_BY_AN_EDIT = 0.75
# A restart is among the longest pauses between the files of a step.
PAUSES_TRIED = 4

_WORD = re.compile(r"[^\W\d_]+")
_RANK = re.compile(r"(rank|worker|proc|node|gpu|dp)[_-]?[0-9]{1,5}(?![0-9])", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")


class Outcome(Enum):
    """What has happened to a step."""

    NOTHING = auto()
    """No row is new: the file was copied, cut short, rotated or read again."""
    GROWTH = auto()
    EDIT = auto()
    """A few rows were replaced, by hand or by a tool."""
    REWRITE = auto()
    """Other rows have taken the place of indexed ones, but the run has not gone back."""
    RESUME = auto()
    """A rewrite of a train step that is not superseded."""
    OTHER_SPLIT = auto()
    """Train and eval dumps seem to share one file name, so the indexed rows are kept."""


@dataclass(frozen=True, kw_only=True)
class FileFacts:
    """A file that holds, or has held, rows of the step."""

    name: str
    generation: int = 1
    gone: bool = False
    has_many_steps: bool = False
    can_grow: bool = True
    shares_steps: bool = False
    """Its layout says that several files make up a step."""
    may_be_other_split: bool = False
    yields_to: Sequence[int] = ()
    """The files that have been used in its place."""
    dumped_at: float = 0.0
    """Its time when it last brought new samples."""
    cause: Cause | None = None
    """Why its rows have arrived; None if none have."""
    modified_at: float = 0.0

    @cached_property
    def pattern(self) -> str:
        """The same for the files of several ranks, or of several shards."""
        return "" if self.shares_steps else _NUMBER.sub("#", self.name)

    @cached_property
    def family(self) -> str:
        """The same for those, and also for a log and its rotated or dated copies."""
        return "" if self.shares_steps else " ".join(_WORD.findall(self.name.lower()))


class StepFacts(NamedTuple):
    """The step that rows have arrived for."""

    is_train: bool = True
    superseded: bool = False


@dataclass
class Decision:
    """An outcome, and what becomes of each row."""

    outcome: Outcome
    same_as: NDArray[np.int64]
    """For each arrived row, the indexed row that it is; -1 for none."""
    new: Mask
    """The arrived rows that join the step and are counted."""
    reread: Mask
    """Those that join it uncounted, since only the way of reading has changed."""
    dropped: Mask
    """The indexed rows that leave the step."""
    earlier: Mask
    """The arrived rows that an earlier attempt wrote, and that the index did not remember."""
    yielded: dict[int, int] = field(default_factory=dict)
    """For each file with rows that were left out, the file that is used in its place."""
    added: dict[int, int] = field(default_factory=dict)
    """Likewise for each file that is added to one with an unrelated name."""


def decide(
    known: SampleTable,
    arrived: SampleTable,
    files: Mapping[int, FileFacts],
    step: StepFacts = StepFacts(),  # noqa: B008
    replaced: SampleTable = NO_SAMPLES,
) -> Decision:
    """Growth, rewrite, resume or none of these. `replaced` is what earlier rewrites took out."""
    decision = Decision(
        outcome=Outcome.NOTHING,
        same_as=np.full(len(arrived), -1),
        new=np.ones(len(arrived), bool),
        reread=np.zeros(len(arrived), bool),
        dropped=np.zeros(len(known), bool),
        earlier=np.zeros(len(arrived), bool),
    )
    cause = next(iter(files.values())).cause if len(files) == 1 else None
    generations = known.numbers["generation"]
    is_first = cause not in (None, Cause.REREAD) and not len(known)
    is_appended = cause == Cause.APPENDED and not step.superseded
    if is_first or (is_appended and (generations == arrived.numbers["generation"][:1]).all()):
        decision.outcome = Outcome.GROWTH
        return decision
    rows = _Rows(known, arrived, files, decision)
    rows.recognise_lost_rows()
    rows.leave_out_replaced_rows(replaced)
    rows.leave_out_copies()
    rows.leave_out_rivals()
    rows.allow_for_new_reading()
    if not decision.new.any():
        return decision

    overwritten = list(rows.overwritten_files())
    if step.superseded and any(files[n].has_many_steps for n in rows.growing_files):
        # A log cannot add to a step of an attempt that it has itself gone back on.
        decision.dropped[:] = True
    elif not overwritten:
        decision.outcome = Outcome.GROWTH
        return decision
    elif rows.are_of_other_split(overwritten):
        decision.outcome, decision.new[:] = Outcome.OTHER_SPLIT, False
        return decision
    elif rows.are_mostly_kept(overwritten):
        decision.outcome = Outcome.EDIT
        rows.drop_earlier_attempt(overwritten, is_train=False)
        return decision
    else:
        rows.drop_earlier_attempt(overwritten, step.is_train)
    decision.outcome = Outcome.RESUME if step.is_train and not step.superseded else Outcome.REWRITE
    return decision


class _Rows:
    """The indexed and the arrived rows side by side. Each method fills in more of the decision."""

    def __init__(
        self,
        known: SampleTable,
        arrived: SampleTable,
        files: Mapping[int, FileFacts],
        decision: Decision,
    ) -> None:
        self.known, self.arrived, self.files, self.decision = known, arrived, files, decision
        self.old_files, self.new_files = known.numbers["file"], arrived.numbers["file"]
        # Rows from an index of format 1 have no digest of their arrays.
        self._with_bulk = bool(known.numbers["bulk_digest"].any()) or not len(known)
        self.old_content, self.new_content = self._content(known), self._content(arrived)
        generations = self._each(self.old_files, lambda f: -1 if f.gone else f.generation)
        self.lost: Mask = known.numbers["generation"] != generations
        """Indexed rows that are no longer where they were, and have not turned up."""

    @property
    def growing_files(self) -> set[int]:
        return set(self.new_files[self.decision.new].tolist())

    def recognise_lost_rows(self) -> None:
        lost = np.flatnonzero(self.lost)
        found = _pair_up(self.new_content, self.old_content[lost])
        same = lost[found[found >= 0]]
        self.decision.same_as[found >= 0], self.decision.new[found >= 0] = same, False
        self.lost[same] = False

    def leave_out_replaced_rows(self, replaced: SampleTable) -> None:
        """A file that is read again can still hold the rows of an earlier attempt."""
        if not len(replaced):
            return
        new = self.decision.new
        again = new & self._each(self.new_files, lambda f: f.cause != Cause.APPENDED)
        again[again] = _pair_up(self.new_content[again], self._content(replaced)) >= 0
        for number in set(self.new_files[again].tolist()):
            own = self.new_files == number
            # A file that was added to has them before the rows that took their place.
            kept = np.flatnonzero(own & (self.decision.same_as >= 0))
            is_left_over = not (again & own)[kept[0] :].any() if len(kept) else again[own].all()
            is_left_over &= number not in self.old_files[self.lost]
            if self.files[number].has_many_steps or is_left_over:
                new[again & own] = False

    def leave_out_copies(self) -> None:
        """Rows that another file holds too. Rows without text can be equal by chance."""
        present, rows = np.flatnonzero(~self.lost), np.flatnonzero(self.decision.new)
        files = np.concatenate([self._files_now()[present], self.new_files[rows]])
        content = np.concatenate([self.old_content[present], self.new_content[rows]])
        _, first, same = np.unique(content, return_index=True, return_inverse=True)
        holders = files[first[same]][len(present) :]
        is_held = holders != self.new_files[rows]
        is_held &= ~self._each(holders, lambda f: f.shares_steps)
        if not is_held.any():
            return
        sizes = np.bincount(files)
        held = np.bincount(self.new_files[rows[is_held]], minlength=len(sizes))
        has_index = self.arrived.numbers["index"] != MISSING
        for row, holder in zip(rows[is_held].tolist(), holders[is_held].tolist(), strict=True):
            own = int(self.new_files[row])
            is_whole_copy = held[own] == sizes[own] == sizes[holder]
            is_other_rank = self.files[own].pattern == self.files[holder].pattern
            if self.arrived.previews[row] or (
                not is_other_rank and (has_index[row] or is_whole_copy)
            ):
                self.decision.new[row], self.decision.yielded[own] = False, holder

    def leave_out_rivals(self) -> None:
        """A file with an unrelated name that holds the same samples in another form."""
        # A rival stays one when the other file is deleted, or that would look like a rewrite.
        preferred = [n for number in self.growing_files for n in self.files[number].yields_to]
        present, new = ~self.lost | np.isin(self.old_files, preferred), self.decision.new
        holders = np.concatenate([self._files_now()[present], self.new_files[new]])
        if not len(holders):
            return
        holder = int(holders[0])
        family = self.files[holder].family
        strangers = {n for n in self.growing_files if self.files[n].family != family}
        if not (strangers := strangers - set(self.old_files.tolist())):
            return
        places = _places(self.known, self.arrived, by_task=True)
        related = self._each(self.new_files, lambda f: f.family == family) & new
        held = np.concatenate([places.old[present], places.new[related]])
        for number in sorted(strangers):
            own = new & (self.new_files == number)
            can_tell = places.are_recorded or not self.files[number].has_many_steps
            if can_tell and _overlap(places.new[own], held):
                new[own], self.decision.yielded[number] = False, holder
            else:
                self.decision.added[number] = holder

    def allow_for_new_reading(self) -> None:
        """Other settings can find other samples in the same lines, and none of them is new work."""
        causes = (Cause.REREAD, Cause.CHANGED_AND_REREAD)
        if not any(file.cause in causes for file in self.files.values()):
            return
        decision, old, now = self.decision, self.known.numbers, self.arrived.numbers
        reread = self._each(self.new_files, lambda f: f.cause == Cause.REREAD)
        reread |= self._each(self.new_files, lambda f: f.cause in causes) & np.isin(
            now["digest"], old["digest"]
        )
        decision.dropped |= self.lost & (
            self._each(self.old_files, lambda f: f.cause == Cause.REREAD and not f.has_many_steps)
            | np.isin(old["digest"], now["digest"][reread])
        )
        self.lost &= ~decision.dropped
        for number, file in self.files.items():
            own = self.new_files == number if file.has_many_steps and file.cause in causes else None
            if own is not None and (offsets := now["offset"][own & (decision.same_as >= 0)]).size:
                decision.earlier |= own & decision.new & (now["offset"] < offsets.min())
        decision.new &= ~decision.earlier
        decision.reread = reread & decision.new
        decision.new &= ~reread

    def overwritten_files(self) -> Iterator[int]:
        """The files whose new rows stand in the place of lost ones."""
        if not self.lost.any():
            return
        growing, places = self.growing_files, _places(self.known, self.arrived)
        vanished = self.files[int(self.old_files[0])]
        all_vanished = self._each(self.old_files, lambda f: f.gone).all()
        for number in sorted(growing if all_vanished else growing & set(self.old_files.tolist())):
            file = self.files[number]
            own = np.ones(len(self.known), bool) if all_vanished else self.old_files == number
            lost, new = own & self.lost, self.decision.new & (self.new_files == number)
            if all_vanished and file.pattern == vanished.pattern:
                # The next shard or another rank, unless it is the file of the next launch.
                is_rank = file.shares_steps or rank_in(file.name)
                if not is_rank and _overlap(places.new[new], places.old) and places.are_recorded:
                    yield number
            elif lost.any() and self._takes_their_place(file, own, lost, new, places):
                yield number

    def _takes_their_place(
        self, file: FileFacts, own: Mask, lost: Mask, new: Mask, places: "_Places"
    ) -> bool:
        same_places = places.are_recorded and _overlap(places.new[new], places.old[lost])
        if file.has_many_steps:
            # A log that was rotated in the middle of a step goes on with that step.
            went_back = self.arrived.numbers["steps_back"][new].any()
            indices = self.known.numbers["index"][own]
            one_writer = len(set(indices.tolist())) == len(indices)
            return bool((same_places and one_writer) or (went_back and 2 * new.sum() >= lost.sum()))
        if same_places or not file.can_grow or lost[own].all():
            return True
        has_indices = (self.known.numbers["index"][lost] != MISSING).all()
        return not has_indices and bool(lost[own][-1])

    def are_mostly_kept(self, overwritten: list[int]) -> bool:
        """Rows without text are often equal in a redone step too, and do not count."""
        own = np.flatnonzero(np.isin(self.new_files, overwritten) & (self.decision.same_as >= 0))
        kept = sum(bool(self.arrived.previews[row]) for row in own.tolist())
        return bool(kept > KEPT_BY_AN_EDIT * np.isin(self.old_files, overwritten).sum())

    def are_of_other_split(self, overwritten: list[int]) -> bool:
        """A trainer that redoes a step draws the same prompts again."""
        if not all(self.files[number].may_be_other_split for number in overwritten):
            return False
        old, new = (set(table.column("task").names) for table in (self.known, self.arrived))
        return None not in old | new and old.isdisjoint(new)

    def drop_earlier_attempt(self, overwritten: list[int], is_train: bool) -> None:
        is_rewritten = np.isin(self.old_files, overwritten)
        if not is_train:
            gone = self._each(self.old_files, lambda f: f.gone)
            self.decision.dropped |= self.lost & (is_rewritten | gone.all())
            return
        # A trainer that resumes on fewer ranks leaves the files of the other ranks behind. One
        # that resumes on more ranks may have written the new ranks' files first.
        before = max(self.files[number].dumped_at for number in overwritten)
        after = min(self.files[number].modified_at for number in overwritten)
        boundary = before + max((after - before) / 2, SHORTEST_RESTART_SECONDS)
        is_old = self._each(self._files_now(), lambda f: f.dumped_at <= boundary)
        is_old &= ~np.isin(self._files_now(), [*self.growing_files])
        self.decision.dropped |= self.lost | is_old

    def _files_now(self) -> NDArray[np.int32]:
        """For each indexed row, the file that holds it."""
        files, same_as = self.old_files.copy(), self.decision.same_as
        files[same_as[same_as >= 0]] = self.new_files[same_as >= 0]
        return files

    def _each(self, files: NDArray[np.int32], fact: Callable[[FileFacts], object]) -> NDArray[Any]:
        """A fact about the file of each row."""
        numbers, rows = np.unique(files, return_inverse=True)
        return np.array([fact(self.files[n]) for n in numbers.tolist()] or [False])[rows]

    def _content(self, table: SampleTable) -> NDArray[np.uint64]:
        numbers = table.numbers
        bulk = numbers["bulk_digest"].astype(np.uint64) * np.uint64(self._with_bulk)
        content: NDArray[np.uint64] = numbers["digest"] + (bulk << np.uint64(32))
        return content + numbers["leaf"].astype(np.uint64)


class _Places(NamedTuple):
    """A number for the place of each indexed and each arrived row."""

    old: NDArray[np.int32]
    new: NDArray[np.int32]
    are_recorded: bool


def _places(known: SampleTable, arrived: SampleTable, by_task: bool = False) -> _Places:
    """A row's place is its index or, if that is not a number, its group."""
    both = SampleTable.joined([known, arrived])
    numbered = _is_numbered(both)
    groups, tasks = both.column("group"), both.column("task")
    keys = [np.where(numbered, both.numbers["index"], ~groups.codes), both.column("dataset").codes]
    # Rows from an index of format 1 have no task.
    by_task = by_task and None not in tasks.names
    codes = codes_of(*keys, *([tasks.codes] if by_task else []))
    are_recorded = bool(numbered.any()) or groups.names != [None] or by_task
    return _Places(codes[: len(known)], codes[len(known) :], are_recorded)


def _overlap(some: NDArray[np.int32], others: NDArray[np.int32]) -> bool:
    """Whether half of the smaller set of places is in the other set too."""
    ours, theirs = set(some.tolist()), set(others.tolist())
    return bool(ours & theirs) and 2 * len(ours & theirs) >= min(len(ours), len(theirs))


def _pair_up(wanted: NDArray[np.uint64], offered: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each wanted value, where an equal one is offered, or -1. None is given out twice."""
    order = np.argsort(offered, kind="stable")
    at = np.searchsorted(offered[order], wanted) + occurrences_of(wanted)
    is_offered = at < np.searchsorted(offered[order], wanted, side="right")
    return np.where(is_offered, np.append(order, -1)[np.minimum(at, len(order))], -1)


def is_same_batch(some: SampleTable, others: SampleTable) -> bool:
    """Whether two steps hold the same samples. Their digests differ if the rows name the step."""
    if not any(some.previews) or list(some.previews) != list(others.previews):
        return False
    tasks = SampleTable.joined([some, others]).column("task").codes
    same_tasks = np.array_equal(tasks[: len(some)], tasks[len(some) :])
    return same_tasks and np.array_equal(some.numbers["characters"], others.numbers["characters"])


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
    numbered = bool(_is_numbered(rows).any())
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
        if not all(len(t) and _is_numbered(t).all() for t in (self._rows, first, *usual)):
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
            _is_numbered(self._rows).any()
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


def rank_in(name: str) -> str:
    """What names a rank in a file's name. Longer numbers are process ids and times."""
    match = _RANK.search(name.rpartition("/")[2])
    return match[0] if match else ""


def _indices(rows: SampleTable, is_eval: bool) -> NDArray[np.int32]:
    """An eval numbers each dataset anew. A redone train step can draw other datasets."""
    numbered = _is_numbered(rows)
    datasets = rows.column("dataset").codes * (numbered & is_eval)
    # A row without a number repeats no other.
    apart = np.where(numbered, -1, np.arange(len(rows)))
    return codes_of(rows.numbers["index"] * numbered, datasets, apart)


def _is_numbered(rows: SampleTable) -> Mask:
    """An id that is text, such as a UUID, is a new one in each attempt."""
    numbered: Mask = (rows.numbers["index"] != MISSING) & ~rows.numbers["index_is_hash"]
    return numbered
