"""What queries read the index through. Whatever it returns is a copy, and needs no lock."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from exporter.errors import Replaced
from exporter.index.records import Resume, Step, Summary
from exporter.layouts.places import Split
from exporter.layouts.registry import Layouts
from exporter.queries.links import Links, label_of
from exporter.queries.parameters import NotFound, SampleQuery, StepQuery
from exporter.reading.pool import WorkerPool
from exporter.runs.catalog import Catalog
from exporter.runs.run import Run
from exporter.runs.snapshots import RunSnapshot, SnapshotStore
from exporter.samples.step import StepSamples
from exporter.transcripts.leaf import Leaf


@dataclass(frozen=True)
class OpenStep:
    """A step with its samples."""

    run: str
    record: Step
    summary: Summary
    samples: StepSamples
    leaf: Callable[[int], Leaf]
    """Where the sample at a position lies in its dump."""
    whole: Callable[[int], tuple[StepSamples, int]]
    """All samples of the step, and a position among them, where `samples` holds only some."""


class OpenSample(NamedTuple):
    """One sample. Its step may hold no more than its group and the samples with its index."""

    step: OpenStep
    position: int


class Problem(NamedTuple):
    """A file that was not read, or not all of it, or about which something was assumed."""

    file: str
    condition: str
    """read, pending, unreadable, ignored or gone."""
    bad_rows: int
    cause: str
    run: str | None


class QueryContext:
    """The runs, their snapshots, and the address that links start with."""

    def __init__(
        self, catalog: Catalog, snapshots: SnapshotStore, workers: WorkerPool, links: Links
    ) -> None:
        self.catalog, self.snapshots, self.links = catalog, snapshots, links
        self.workers = workers
        """They read the dumps for requests, which the server process never does itself."""
        self.config = catalog.config
        self.layouts = Layouts(catalog.config.layouts)

    def with_links(self, links: Links) -> "QueryContext":
        return QueryContext(self.catalog, self.snapshots, self.workers, links)

    def snapshot(self, run: str) -> RunSnapshot | None:
        """Raises NotFound for an unknown run. None if it has no step yet."""
        return self.snapshots.runs.get(self._run(run).record.id)

    def steps(
        self,
        run: str,
        split: Split,
        first: int | None = None,
        last: int | None = None,
        *,
        superseded: bool = True,
        lowest: int | None = None,
        highest: int | None = None,
    ) -> list[Step]:
        """In ascending order, from `first` to `last`; of those, only so many lowest or highest."""
        with self.catalog.lock:
            found = self._run(run)
            steps = found.known_steps(split) if superseded else found.current_steps(split)
            steps = [
                s for s in steps if (first or 0) <= s.step and (last is None or s.step <= last)
            ]
            return [copy.copy(step) for step in steps[-highest if highest else 0 : lowest]]

    def superseded_steps(self, run: str, split: Split) -> list[int]:
        return [step.step for step in self.steps(run, split) if step.superseded]

    def step_count(self, run: str, split: Split) -> int:
        """Without the superseded steps."""
        with self.catalog.lock:
            return len(self._run(run).current_steps(split))

    def summaries(self, steps: Sequence[Step]) -> list[Summary]:
        with self.catalog.lock:
            return [self.catalog.index.summary(step) for step in steps]

    def resumes(self, run: str) -> list[Resume]:
        with self.catalog.lock:
            return list(self._run(run).record.resumes)

    def problems(self) -> list[Problem]:
        with self.catalog.lock:
            return [
                Problem(
                    file.path,
                    file.condition,
                    file.bad_rows,
                    file.note or file.first_bad_rows[0],
                    None if file.run is None else self.catalog.runs[file.run].record.name,
                )
                for file in self.catalog.files.values()
                if file.root and (file.note or file.first_bad_rows)
            ]

    def step(self, asked: StepQuery) -> OpenStep | None:
        """Raises NotFound, or Gone for a replaced revision and for rows that were dropped."""
        if asked.run is None or asked.step is None:
            return None
        with self.catalog.lock:
            run = self._run(asked.run)
            step = run.steps[asked.split].get(asked.step)
            if step is None or not step.version:
                raise NotFound(f"the run `{asked.run}` has no {asked.split} step {asked.step}")
            if asked.revision is not None and asked.revision > step.revision:
                raise Replaced(
                    f"step {step.step} has no revision {asked.revision}, so the link is from "
                    "an index that has been replaced"
                )
            if asked.revision is not None and asked.revision != step.revision:
                raise Replaced(
                    f"revision {asked.revision} of step {step.step} has been replaced; "
                    f"it is now at revision {step.revision}"
                )
            samples, parts = run.samples(step, previews=True), run.live_parts(step)
            ends = np.cumsum([part.count for part in parts])
            files = [copy.copy(run.files[part.file]) for part in parts]
            bookmarks = [run.index.bookmark(file) or b"" for file in files]

            def leaf(position: int) -> Leaf:
                nth = int(np.searchsorted(ends, position, side="right"))
                file, numbers = files[nth], samples.table.numbers[position]
                assert file.origin
                place = (int(numbers[key]) for key in ("offset", "length", "leaf", "digest"))
                layout = self.layouts.named(file.origin.layout)
                return Leaf(file.path, layout, bookmarks[nth], *place)

            summary = run.index.summary(step)
            return OpenStep(
                asked.run, copy.copy(step), summary, samples, leaf, lambda at: (samples, at)
            )

    def sample(self, asked: SampleQuery) -> OpenSample | None:
        if asked.sample_index is None and asked.id is None:
            return None
        step = self.step(replace(asked, revision=None) if asked.id else asked)
        return OpenSample(step, _position_of(step, asked)) if step else None

    def _run(self, name: str) -> Run:
        if (run := self.catalog.run_named(name)) is None:
            raise NotFound(f"there is no run `{name}`")
        return run


def _position_of(step: OpenStep, asked: SampleQuery) -> int:
    if asked.id is not None:
        rows = step.samples.rows_with_id(asked.id).tolist()
        if not rows:
            raise Replaced(f"this sample of step {asked.step} has been replaced")
        addressed = step.samples.row_of(asked.sample_index or 0, asked.occurrence)
        return int(next((row for row in rows if row == addressed), rows[0]))
    assert asked.sample_index is not None
    position = step.samples.row_of(asked.sample_index, asked.occurrence)
    if position is None:
        raise NotFound(
            f"step {asked.step} has no sample {label_of(asked.sample_index, asked.occurrence)}"
        )
    return position
