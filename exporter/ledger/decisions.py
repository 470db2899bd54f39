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

from exporter.ledger.records import Cause
from exporter.signals.table import MISSING, NO_SAMPLES, SampleTable, codes_of, occurrences_of

Mask = NDArray[np.bool_]

SHORTEST_RESTART_SECONDS = 10
# A trainer that redoes a step does not write so much of it again to the letter.
KEPT_BY_AN_EDIT = 0.75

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
    numbered = is_numbered(both)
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


def rank_in(name: str) -> str:
    """What names a rank in a file's name. Longer numbers are process ids and times."""
    match = _RANK.search(name.rpartition("/")[2])
    return match[0] if match else ""


def is_numbered(rows: SampleTable) -> Mask:
    """An id that is text, such as a UUID, is a new one in each attempt."""
    numbered: Mask = (rows.numbers["index"] != MISSING) & ~rows.numbers["index_is_hash"]
    return numbered
