"""One run's steps and parts in memory, with the bookkeeping that keeps them and the index equal."""

from collections.abc import Iterator, Sequence

from exporter.index.records import File, Part, RunRecord, Stamp, Step
from exporter.index.store import Index
from exporter.layouts.places import SPLITS, Split
from exporter.samples.step import StepSamples
from exporter.samples.table import SampleTable

Address = tuple[Split, int]


class Run:
    def __init__(self, record: RunRecord, index: Index) -> None:
        self.record = record
        self.index = index
        self.files: dict[int, File] = {}
        self.roots: set[str] = set()
        """The watched PATHs that it has files under. With none it is kept but not shown."""
        self.steps: dict[Split, dict[int, Step]] = {split: {} for split in SPLITS}
        self.parts: dict[Address, list[Part]] = {}
        self.waiting: dict[int, Part] = {}
        self.unfinished: dict[int, Step] = {}
        """The steps that are unsettled or stale."""
        self.refused_labels: dict[tuple[str, str], int] = {}
        self.finished_at: float | None = None
        self.unreadable_files = 0
        self.notes: list[str] = []
        """What was assumed where the run's files could not decide."""
        self.changed = True
        self._lowest_change: dict[Split, int] = dict.fromkeys(SPLITS, 0)
        self._latest_gains: dict[Split, list[tuple[int, Stamp]]] = {split: [] for split in SPLITS}

    def all_steps(self) -> Iterator[Step]:
        for steps in self.steps.values():
            yield from steps.values()

    def known_steps(self, split: Split) -> list[Step]:
        """Those that have a summary, in ascending order."""
        return [step for _, step in sorted(self.steps[split].items()) if step.version]

    def current_steps(self, split: Split) -> Sequence[Step]:
        """The known steps that are not superseded, in ascending order."""
        return [step for step in self.known_steps(split) if not step.superseded]

    def take_lowest_change(self, split: Split) -> int | None:
        """The lowest step that was added, changed, settled or superseded since the last call."""
        return self._lowest_change.pop(split, None)

    def last_dump_at(self, split: Split) -> float:
        return max((step.dumped_at for step in self.known_steps(split)), default=0.0)

    def parts_at(self, at: Part | Step) -> list[Part]:
        return self.parts.get((at.split, at.step), [])

    def live_parts(self, step: Step) -> list[Part]:
        """In the order of the step's sample list."""
        live = [part for part in self.parts_at(step) if part.state == "live"]
        return sorted(live, key=lambda part: self.files[part.file].key)

    def samples(self, step: Step, previews: bool = False) -> StepSamples:
        tables = [self.index.rows(part, previews) for part in self.live_parts(step) if part.count]
        return StepSamples(SampleTable.joined(tables))

    def add_step(self, step: Step) -> None:
        self.steps[step.split][step.step] = step
        if step.stale or not step.settled:
            self.unfinished[step.id] = step

    def add_part(self, part: Part) -> None:
        self.parts.setdefault((part.split, part.step), []).append(part)
        if part.state == "waiting":
            self.waiting[part.id] = part

    def drop(self, part: Part) -> None:
        self.parts_at(part).remove(part)
        self.waiting.pop(part.id, None)
        self.index.delete(part)

    def set_state(self, part: Part, state: str) -> None:
        part.state = state
        self.waiting.pop(part.id, None)
        self.index.save(part)
        if state == "beaten":
            self.index.delete_rows(part)

    def save(self, record: RunRecord | Step) -> None:
        self.changed = True
        if isinstance(record, Step):
            lowest = self._lowest_change.get(record.split, record.step)
            self._lowest_change[record.split] = min(lowest, record.step)
        self.index.save(record)

    def mark_stale(self, step: Step) -> None:
        step.stale = True
        self.unfinished[step.id] = step
        self.save(step)

    def note_gain(self, part: Part) -> None:
        if not self.is_overtaken(part.split, part):
            gains = self._latest_gains[part.split]
            gains[:] = [
                (step, stamp) for step, stamp in gains if step > part.step or stamp > part.stamp
            ]
            gains.append((part.step, part.stamp))

    def is_overtaken(self, split: Split, part: Part) -> bool:
        """Whether a later step of `split` has gained rows since `part` last did."""
        return any(
            step > part.step and stamp >= part.stamp for step, stamp in self._latest_gains[split]
        )
