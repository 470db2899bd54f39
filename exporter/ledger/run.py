"""One run's steps and parts in memory, kept equal to the index."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter

from exporter.ledger.records import Condition, File, Part, RunRecord, Source, Stamp, Step
from exporter.ledger.store import Index, unpack
from exporter.signals.step import StepSamples
from exporter.trainers.places import SPLITS, Split

Address = tuple[Split, int]

# Only a run that is copied in from its newest step down has more than one or two.
MOST_GAINS = 8

_NUMBER = attrgetter("step")


class Run:
    """A run with its files and steps. Whatever changes a step passes it to `save`."""

    def __init__(self, record: RunRecord, index: Index) -> None:
        self.record, self.index = record, index
        self.files: dict[int, File] = {}
        self.troubled: dict[int, File] = {}
        """Those of them that are unfinished or unreadable, or have something else to report."""
        self.unreadable_nearby: dict[str, int] = {}
        """By PATH, the files in its folder that were never read, and the unlistable folders."""
        self.roots: set[str] = set()
        """The watched PATHs that it has files under. With none it is kept but not shown."""
        self.steps: dict[Split, dict[int, Step]] = {split: {} for split in SPLITS}
        self.superseded: dict[Split, dict[int, Step]] = {split: {} for split in SPLITS}
        self.withdrawn: dict[Address, Step] = {}
        self.waiting: dict[Address, list[Part]] = {}
        """The parts that are not merged into their steps yet."""
        self.awaited_rewrites: set[Address] = set()
        """Where those parts are known to be a rewrite, which waits until it is whole."""
        self.unsettled: dict[int, Step] = {}
        self.maybe_redone: dict[int, Step] = {}
        self.refused_labels: dict[tuple[str, str], int] = {}
        self.finished_at: float | None = None
        self.changed = True
        self._all: dict[Split, list[Step]] = {split: [] for split in SPLITS}
        self._current: dict[Split, list[Step]] = {split: [] for split in SPLITS}
        self._last_dump_at = dict.fromkeys(SPLITS, 0.0)
        self._lowest_change: dict[Split, int] = dict.fromkeys(SPLITS, 0)
        self._gains: dict[Split, list[tuple[int, Stamp]]] = {split: [] for split in SPLITS}

    @property
    def notes(self) -> list[str]:
        return self.record.notes

    @property
    def unreadable_files(self) -> int:
        own = sum(file.condition == Condition.UNREADABLE for file in self.troubled.values())
        return own + sum(self.unreadable_nearby.values())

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
            file.condition in absent for file in reversed(self.files.values())
        )

    def all_steps(self) -> Iterator[Step]:
        for steps in self._all.values():
            yield from steps

    def known_steps(self, split: Split) -> Sequence[Step]:
        """In ascending order."""
        return self._all[split]

    def current_steps(self, split: Split) -> Sequence[Step]:
        """Those that are not superseded, in ascending order."""
        return self._current[split]

    def steps_from(self, split: Split, first: int) -> list[Step]:
        return self._all[split][bisect_left(self._all[split], first, key=_NUMBER) :]

    def steps_before(self, split: Split, number: int, most: int) -> list[Step]:
        end = bisect_left(self._current[split], number, key=_NUMBER)
        return self._current[split][max(end - most, 0) : end]

    def last_dump_at(self, split: Split) -> float:
        return self._last_dump_at[split] if self._all[split] else 0.0

    def samples(self, step: Step) -> StepSamples:
        return StepSamples(unpack(self.index.chunks(step)))

    def is_lost(self, source: Source) -> bool:
        """Whether these rows are no longer where they were read."""
        file = self.files[source.file]
        return file.condition == Condition.GONE or file.generation != source.generation

    def save(self, record: RunRecord | Step) -> None:
        self.changed = True
        self.index.save(record)
        if isinstance(record, Step):
            self.add_step(record)
            lowest = self._lowest_change
            lowest[record.split] = min(lowest.get(record.split, record.step), record.step)

    def save_file(self, file: File) -> None:
        self.add_file(file)
        self.index.save(file)

    def add_file(self, file: File) -> None:
        self.files[file.id] = file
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

    def add_step(self, step: Step) -> None:
        self._place(step)
        self._last_dump_at[step.split] = max(self._last_dump_at[step.split], step.dumped_at)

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

    def _place(self, step: Step) -> None:
        if step.withdrawn:
            self.withdrawn[step.split, step.step] = step
        for by_key, key, belongs in (
            (self.steps[step.split], step.step, True),
            (self.superseded[step.split], step.step, step.superseded),
            (self.unsettled, step.id, not step.settled),
            (self.maybe_redone, step.id, step.may_be_redone),
        ):
            if belongs and not step.withdrawn:
                by_key[key] = step
            else:
                by_key.pop(key, None)
        for steps, belongs in (
            (self._all[step.split], True),
            (self._current[step.split], not step.superseded),
        ):
            at = bisect_left(steps, step.step, key=_NUMBER)
            placed = [step] if belongs and not step.withdrawn else []
            steps[at : at + (at < len(steps) and steps[at] is step)] = placed


def between(steps: Sequence[Step], first: int | None, last: int | None) -> range:
    """The positions of the steps from `first` to `last`, among steps in ascending order."""
    end = len(steps) if last is None else bisect_right(steps, last, key=_NUMBER)
    return range(bisect_left(steps, first or 0, key=_NUMBER), end)
