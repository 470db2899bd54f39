"""One run's steps and parts in memory, kept equal to the index, and its history."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from exporter.config import RepeatedRows
from exporter.ledger.history import History, derive, is_suspect, place
from exporter.ledger.packing import unpack
from exporter.ledger.records import Condition, File, Part, Resume, RunRecord, Source, Stamp, Step
from exporter.ledger.restarts import Mask
from exporter.ledger.store import Index
from exporter.signals.step import StepSamples
from exporter.signals.table import SampleTable
from exporter.trainers.places import SPLITS, Split

log = logging.getLogger(__name__)

Address = tuple[Split, int]

# Only a run that is copied in from its newest step down has more than one or two.
MOST_GAINS = 8
NEWEST_STEPS, TOO_MANY_SKIPPED = 5, 0.05

_NUMBER = attrgetter("step")


class Run:
    """A run with its files and steps. Whatever changes a step passes it to `save`."""

    def __init__(self, record: RunRecord, index: Index, files: Mapping[int, File]) -> None:
        self.record, self.index = record, index
        self.files = files
        """Those of all runs, since a new reading can give a file to another one."""
        self.own_files: dict[int, File] = {}
        self.troubled: dict[int, File] = {}
        """Those of them that are unfinished or unreadable, or have something else to report."""
        self.unreadable_nearby: dict[str, int] = {}
        """By PATH, the files in its folder that were never read, and the unlistable folders."""
        self.roots: set[str] = set()
        """The watched PATHs that it has files under. With none it is kept but not shown."""
        self.steps: dict[Split, dict[int, Step]] = {split: {} for split in SPLITS}
        self.superseded: dict[Split, dict[int, Step]] = {split: {} for split in SPLITS}
        self.waiting: dict[Address, list[Part]] = {}
        """The parts that have not been admitted yet."""
        self.awaited_rewrites: set[Address] = set()
        """Where those parts are known to be a rewrite, which waits until it is whole."""
        self.unsettled: dict[int, Step] = {}
        self.refused_labels: dict[tuple[str, str], int] = {}
        self.finished_at: float | None = None
        self.missing_since: float | None = None
        """When its folder was found to have gone."""
        self.changed = True
        self.history = History()
        self._is_underived = False
        self._placed_for: History | None = self.history
        self._suspects: dict[int, Step] = {}
        self._withdrawn: dict[Address, Step] = {}
        self._all: dict[Split, list[Step]] = {split: [] for split in SPLITS}
        self._current: dict[Split, list[Step]] = {split: [] for split in SPLITS}
        self._last_dump_at = dict.fromkeys(SPLITS, 0.0)
        self._lowest_change: dict[Split, int] = dict.fromkeys(SPLITS, 0)
        self._gains: dict[Split, list[tuple[int, Stamp]]] = {split: [] for split in SPLITS}

    def load(self, steps: list[Step], setting: RepeatedRows) -> None:
        for step in sorted(steps, key=_NUMBER):
            self._file(step)
        for own in self._all.values():
            pairs = zip(own, [*own[1:], None], strict=False)
            self._suspects |= {step.id: step for step, above in pairs if is_suspect(step, above)}
        self.history = derive(self._all, self._suspects.values(), setting)
        # The setting may have changed, or a kill have come before the steps were placed.
        self._is_underived = True
        self._placed_for = None if self._suspects else self.history

    @property
    def attempt(self) -> int:
        return self.record.opening.attempt + len(self.history.attempts)

    @property
    def resumes(self) -> list[Resume]:
        return self.record.opening.resumes + self.history.resumes(self.record.opening.attempt)

    @property
    def notes(self) -> list[str]:
        """What was assumed where the run's files could not decide."""
        return [*self.record.notes, *self.history.notes]

    @property
    def unreadable_files(self) -> int:
        own = sum(file.condition == Condition.UNREADABLE for file in self.troubled.values())
        return own + sum(self.unreadable_nearby.values())

    @property
    def skipped_rows(self) -> int:
        """The bad rows of the newest dumps, if they are too many to trust the others."""
        newest = (self._current["train"] or self._current["eval"])[-NEWEST_STEPS:]
        since = min((step.stamp.mtime_ns / 1e9 for step in newest), default=0)
        files = [f for f in self.troubled.values() if f.bad_rows_lately and f.written_at >= since]
        lately = sum(file.bad_rows_lately for file in files)
        is_many = lately > TOO_MANY_SKIPPED * (lately + sum(step.samples for step in newest))
        return sum(file.bad_rows_now for file in files) * is_many

    @property
    def has_steps(self) -> bool:
        return any(self._all.values())

    @property
    def is_emptied(self) -> bool:
        """A new reading has left it nothing to show."""
        return bool(self.record.withdrawn_at) and not self.has_steps

    @property
    def is_abandoned(self) -> bool:
        """A new reading has left it only steps whose dumps are gone, so no more will come."""
        absent = (Condition.GONE, Condition.IGNORED)
        return self.record.withdrawn_at >= max(self._last_dump_at.values()) > 0 and all(
            file.condition in absent for file in reversed(self.own_files.values())
        )

    def recorded(self, address: Address) -> Step | None:
        """A step, even if it is withdrawn."""
        return self.steps[address[0]].get(address[1]) or self._withdrawn.get(address)

    def all_steps(self) -> Iterator[Step]:
        for steps in self._all.values():
            yield from steps

    def known_steps(self, split: Split) -> Sequence[Step]:
        """In ascending order."""
        return self._all[split]

    def current_steps(self, split: Split) -> Sequence[Step]:
        """Those that are not superseded, in ascending order."""
        return self._current[split]

    def last_dump_at(self, split: Split) -> float:
        return self._last_dump_at[split] if self._all[split] else 0.0

    def samples(self, step: Step) -> StepSamples:
        return StepSamples(unpack(self.index.chunks(step)))

    def kept(self, key: str) -> bytes | None:
        """What a later layer has put by for the next start."""
        return self.index.kept(self.record, key)

    def keep(self, key: str, data: bytes) -> None:
        self.index.keep(self.record, key, data)

    def is_lost(self, source: Source) -> bool:
        """Whether these rows are no longer where they were read."""
        file = self.files[source.file]
        return file.condition == Condition.GONE or file.generation != source.generation

    def are_lost(self, rows: SampleTable) -> Mask:
        numbers, file_of_row = np.unique(rows.numbers["file"], return_inverse=True)
        files = map(self.files.__getitem__, numbers.tolist())
        latest = [-1 if file.condition == Condition.GONE else file.generation for file in files]
        lost: Mask = rows.numbers["generation"] != np.array(latest, np.int64)[file_of_row]
        return lost

    def sketched(self, step: Step) -> None:
        """The step has a new sketch. It is placed in the history as that stands so far."""
        attempts_before = self.record.opening.attempt
        step.attempt, step.superseded, step.cuts = place(step, self.history, attempts_before)
        self._file(step)
        steps = self._all[step.split]
        at = bisect_left(steps, step.step, key=_NUMBER)
        self._suspects.pop(step.id, None)
        for near in range(max(at - 1, 0), min(at + 1, len(steps))):
            if is_suspect(steps[near], steps[near + 1] if near + 1 < len(steps) else None):
                self._suspects[steps[near].id] = steps[near]
            else:
                self._suspects.pop(steps[near].id, None)
        self._is_underived = True

    def rederive(self, setting: RepeatedRows) -> list[Step]:
        """Brings the history up to date, and returns the steps whose samples it changes."""
        if not self._is_underived:
            return []
        was, now = self.history, derive(self._all, self._suspects.values(), setting)
        for resume in now.resumes(self.record.opening.attempt)[len(was.attempts) :]:
            name = self.record.name
            log.info("run %s resumed at step %d: attempt %d", name, resume.step, resume.attempt)
        for text in set(now.notes).difference(was.notes):
            log.warning("run %s: %s", self.record.name, text)
        lowest = 0 if self._placed_for is None else now.lowest_difference(self._placed_for)
        self.history, self._placed_for, self._is_underived = now, now, False
        self.changed |= now != was
        recut = []
        for steps in self._all.values() if lowest < math.inf else ():
            for step in steps[bisect_left(steps, lowest, key=_NUMBER) :]:
                placed = place(step, now, self.record.opening.attempt)
                if placed != (step.attempt, step.superseded, step.cuts):
                    recut += [step] * (placed.cuts != step.cuts)
                    step.attempt, step.superseded, step.cuts = placed
                    self.save(step)
        return recut

    def save(self, record: RunRecord | Step) -> None:
        self.changed = True
        self.index.save(record)
        if isinstance(record, Step):
            self._file(record)
            lowest = self._lowest_change
            lowest[record.split] = min(lowest.get(record.split, record.step), record.step)

    def save_file(self, file: File) -> None:
        self.index.save(file)
        if file.run == self.record.id:
            self.add_file(file)

    def add_file(self, file: File) -> None:
        self.own_files[file.id] = file
        if file.is_troubled:
            self.troubled[file.id] = file
        else:
            self.troubled.pop(file.id, None)

    def reread_copies_of(self, file: File) -> None:
        """The file may have lost rows that other files were passed over for."""
        for other in self.troubled.values():
            if file.id in other.yields_to:
                other.recheck = True
                self.index.set_bookmark(other, b"")
                self.index.save(other)

    def take_lowest_change(self, split: Split) -> int | None:
        """The lowest step that was added, changed, settled or superseded since the last call."""
        return self._lowest_change.pop(split, None)

    def add_part(self, part: Part) -> None:
        self.waiting.setdefault((part.split, part.step), []).append(part)
        self.awaited_rewrites.discard((part.split, part.step))
        if not self.is_overtaken(part.split, part.step, part.stamp):
            gains = self._gains[part.split]
            kept = [(step, at) for step, at in gains if step > part.step or at > part.stamp]
            gains[:] = sorted([*kept, (part.step, part.stamp)])[-MOST_GAINS:]

    def parts_of(self, file: File) -> list[Part]:
        waiting = self.waiting.values() if file.generation else ()
        return [part for parts in waiting for part in parts if part.file == file.id]

    def drop_parts(self, address: Address, parts: Sequence[Part]) -> None:
        for part in parts:
            self.index.delete(part)
        dropped = {part.id for part in parts}
        self.awaited_rewrites.discard(address)
        if rest := [part for part in self.waiting.pop(address) if part.id not in dropped]:
            self.waiting[address] = rest

    def is_overtaken(self, split: Split, number: int, stamp: Stamp) -> bool:
        """Whether a later step has gained rows since this one did."""
        return any(step > number and at >= stamp for step, at in self._gains[split])

    def _file(self, step: Step) -> None:
        """Puts a step into the lists that it belongs in, and takes it out of the others."""
        split, is_shown = step.split, not step.withdrawn
        self._last_dump_at[split] = max(self._last_dump_at[split], step.dumped_at)
        by_keys: tuple[tuple[dict[Any, Step], object, bool], ...] = (
            (self.steps[split], step.step, is_shown),
            (self.superseded[split], step.step, is_shown and step.superseded),
            (self.unsettled, step.id, not step.settled),
            (self._withdrawn, (split, step.step), step.withdrawn),
        )
        for by_key, key, belongs in by_keys:
            if belongs:
                by_key[key] = step
            else:
                by_key.pop(key, None)
        for steps, belongs in (
            (self._all[split], True),
            (self._current[split], not step.superseded),
        ):
            at = bisect_left(steps, step.step, key=_NUMBER)
            steps[at : at + (at < len(steps) and steps[at] is step)] = [step] * (
                belongs and is_shown
            )


def between(steps: Sequence[Step], first: int | None, last: int | None) -> range:
    """The positions of the steps from `first` to `last`, among steps in ascending order."""
    end = len(steps) if last is None else bisect_right(steps, last, key=_NUMBER)
    return range(bisect_left(steps, first or 0, key=_NUMBER), end)
