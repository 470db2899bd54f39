"""What queries read the index through.

Each call holds the index's lock only to copy what it needs, and decodes that afterwards.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exporter.errors import Gone, Replaced
from exporter.ingest.pool import WorkerPool
from exporter.ledger.catalog import Catalog
from exporter.ledger.packing import Packed, unpack, unpack_some
from exporter.ledger.records import Condition, File, Resume, Step, StoredSummary
from exporter.ledger.run import Run, between
from exporter.ledger.store import decode_summary
from exporter.queries.answers import Answers, Recent
from exporter.queries.links import Links, label_of
from exporter.queries.parameters import NotFound, SampleQuery, StepQuery
from exporter.queries.pools import Pools
from exporter.signals.registry import Signals
from exporter.signals.step import StepSamples
from exporter.signals.table import Coded, Values
from exporter.status.snapshots import RunSnapshot, SnapshotStore
from exporter.text import kind_of
from exporter.trainers.layout import Layout
from exporter.trainers.places import Split
from exporter.trainers.registry import Layouts
from exporter.transcripts.leaf import Leaf, Leaves

Positions = NDArray[np.intp]

# Requests for a step of more samples than this share one decoded copy of it.
LARGE_STEP = 10_000


@dataclass(frozen=True)
class OpenStep:
    """A step with its samples."""

    run: str
    record: Step
    summary: StoredSummary
    samples: StepSamples
    whole: Callable[[int], tuple[StepSamples, int]]
    """All samples of the step, and a position among them, where `samples` holds only some."""
    file: Callable[[int], tuple[str, Layout, bytes]]
    """The path, layout and bookmark of one of its files."""
    signals: Signals

    @cached_property
    def columns(self) -> dict[str, Values | Coded]:
        """Of each signal that the step records."""
        names = self.signals.among(self.summary.stats.sums)
        return {name: self.signals.values(name, self.samples) for name in names}

    def only(self, positions: Sequence[int] | Positions) -> "OpenStep":
        """Some of its samples, which do not keep the others in memory."""
        some = self.samples.take(np.asarray(positions))
        some.table = replace_field(some.table, previews=[""] * len(some))
        return replace_field(self, samples=some, whole=lambda at: (some, at))

    def leaf(self, position: int) -> Leaf:
        """Where the sample at a position lies in its dump."""
        numbers = self.samples.table.numbers[position]
        place = (int(numbers[key]) for key in ("offset", "length", "leaf", "digest", "bulk_digest"))
        return Leaf(*self.file(int(numbers["file"])), *place)

    def leaves(self, positions: Positions) -> Iterator[tuple[Positions, Leaves]]:
        """These samples, file by file."""
        numbers = self.samples.table.numbers
        positions = np.sort(positions)
        by_file = positions[np.argsort(numbers["file"][positions], kind="stable")]
        for own in np.split(by_file, np.flatnonzero(np.diff(numbers["file"][by_file])) + 1):
            if len(own):
                yield own, Leaves(*self.file(int(numbers["file"][own[0]])), numbers.take(own))


class OpenSample(NamedTuple):
    """One sample. Its step may hold no more than its group and the samples with its index."""

    step: OpenStep
    position: int


class Problem(NamedTuple):
    """A file that was not read, or not all of it, or about which something was assumed."""

    file: str
    condition: str
    """read, pending, unreadable, ignored or gone; or replaced, for the index."""
    bad_rows: int
    cause: str
    run: str | None


def by_kind(problems: Iterable[Problem]) -> list[list[Problem]]:
    kinds: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        kinds.setdefault((problem.condition, kind_of(problem.cause)), []).append(problem)
    return list(kinds.values())


class _LargeStep:
    """The last large step that was decoded."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunks: list[Packed] = []
        self._samples = StepSamples(unpack([]))

    def decode(self, chunks: list[Packed]) -> StepSamples:
        with self._lock:
            if chunks != self._chunks:
                self._chunks, self._samples = [], StepSamples(unpack([]))
                self._samples = StepSamples(unpack(chunks))
                self._chunks = chunks
            return self._samples


class QueryContext:
    """The runs, their snapshots, and the address that links start with."""

    def __init__(
        self, catalog: Catalog, snapshots: SnapshotStore, workers: WorkerPool, links: Links
    ) -> None:
        self.catalog, self.snapshots, self.links = catalog, snapshots, links
        self.workers = workers
        """They read the dumps for requests, which the server process never does itself."""
        self.config, self.roots, self.database = catalog.config, catalog.roots, catalog.database
        self.layouts = Layouts(catalog.config.layouts)
        self._large_step = _LargeStep()
        self.answers = Answers()
        self.hit_counts = Recent[dict[tuple[int, int], int]](16)
        """For each of the latest searches, its hits by a step's id and version."""
        self.pools = Pools(
            lambda steps: [summary.stats for summary in catalog.index.summaries(steps)]
        )

    def with_links(self, links: Links) -> "QueryContext":
        other = copy.copy(self)
        other.links = links
        return other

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
            chosen = between(steps, first, last)[-highest if highest else 0 : lowest]
            return [copy.copy(steps[at]) for at in chosen]

    def superseded_steps(self, run: str, split: Split) -> list[int]:
        with self.catalog.lock:
            return sorted(self._run(run).superseded[split])

    def step_count(self, run: str, split: Split) -> int:
        """Without the superseded steps."""
        with self.catalog.lock:
            return len(self._run(run).current_steps(split))

    def resumes(self, run: str) -> list[Resume]:
        with self.catalog.lock:
            return self._run(run).resumes

    def problems(self) -> list[Problem]:
        path, loss = str(self.database.path), self.database.loss
        with self.catalog.lock:
            return ([Problem(path, "replaced", 0, loss, None)] if loss else []) + [
                Problem(
                    file.path,
                    "pending" if file.condition.is_pending else file.condition.value,
                    file.bad_rows,
                    cause,
                    self._name_of_run(file),
                )
                for file in self.catalog.troubled_files()
                if file.root and file.condition != Condition.GONE
                if (cause := file.note or self._loss(file) or next(iter(file.first_bad_rows), None))
            ]

    def step(self, asked: StepQuery) -> OpenStep | None:
        """Raises NotFound, Replaced for another revision, and Gone for rows that were dropped."""
        if asked.run is None or asked.step is None:
            return None
        with self.catalog.lock:
            step = self._step(asked.run, asked.split, asked.step, asked.revision)
            chunks, summary = (
                self.catalog.index.chunks(step),
                self.catalog.index.packed_summaries([step]),
            )
        is_large = step.samples > LARGE_STEP
        samples = self._large_step.decode(chunks) if is_large else StepSamples(unpack(chunks))
        return self._open(asked.run, step, summary[0], samples, lambda at: (samples, at))

    def sample(self, asked: SampleQuery) -> OpenSample | None:
        """With an `id`, the sample is looked for at its address first, then in the whole step."""
        if (
            asked.run is None
            or asked.step is None
            or (asked.sample_index, asked.id) == (None, None)
        ):
            return None
        if asked.id is None and asked.revision is not None:
            # Revisions start over in a new index, so one may now stand for other samples.
            raise Replaced(
                "this link cannot be verified, since it has a revision and no id; "
                f"without `revision` it opens the sample that step {asked.step} has there now"
            )
        whole_step = StepQuery(asked.run, asked.split, asked.step)
        try:
            found = self._at_address(asked, whole_step)
            if asked.id is None or (
                found and found.position in found.step.samples.rows_with_id(asked.id)
            ):
                if found is None:
                    label = label_of(asked.sample_index or 0, asked.occurrence)
                    raise NotFound(f"step {asked.step} has no sample {label}")
                return found
            step = self.step(whole_step)
        except NotFound:
            if asked.id is None or self.catalog.run_named(asked.run or "") is None:
                raise
            step = None
        if step is None or not len(rows := step.samples.rows_with_id(asked.id)):
            raise Replaced(f"this sample of step {asked.step} has been replaced")
        return OpenSample(step, int(rows[0]))

    def _at_address(self, asked: SampleQuery, whole_step: StepQuery) -> OpenSample | None:
        """Decodes only the chunks that hold the sample's index and its group."""
        assert asked.run is not None
        assert asked.step is not None
        index, wanted, group = self.catalog.index, asked.sample_index, None
        while wanted is not None:
            with self.catalog.lock:
                step = self._step(asked.run, asked.split, asked.step, None)
                chunks, summary = (
                    index.chunks_around(step, wanted, group),
                    index.packed_summaries([step]),
                )
            some = unpack_some(chunks)
            if (position := some.row_of(wanted, asked.occurrence)) is None:
                break
            if some.groups[position] == group or len(some) == step.samples:

                def whole(
                    at: int, some: StepSamples = some, step: Step = step
                ) -> tuple[StepSamples, int]:
                    opened = self.step(replace(whole_step, revision=step.revision))
                    assert opened
                    row = opened.samples.row_of(int(some.indices[at]), int(some.occurrences[at]))
                    return opened.samples, row or 0

                return OpenSample(self._open(asked.run, step, summary[0], some, whole), position)
            group = some.groups[position]
        return None

    def _open(
        self,
        run: str,
        step: Step,
        summary: bytes | None,
        samples: StepSamples,
        whole: Callable[[int], tuple[StepSamples, int]],
    ) -> OpenStep:
        def file(number: int) -> tuple[str, Layout, bytes]:
            with self.catalog.lock:
                found = self.catalog.runs[step.run].files[number]
                assert found.origin
                layout = self.layouts.named(found.origin.layout)
                return found.path, layout, self.catalog.index.bookmark(found) or b""

        return OpenStep(
            run, step, decode_summary(summary), samples, whole, file, self.config.declared
        )

    def _loss(self, file: File) -> str | None:
        """A file that is being rewritten has not lost its rows, but is about to replace them."""
        run = self.catalog.runs.get(file.run or 0)
        return None if file.loss and run and run.parts_of(file) else file.loss

    def _name_of_run(self, file: File) -> str | None:
        run = self.catalog.runs[file.run] if file.run else self.catalog.run_around(file.path)
        return run.record.name if run else None

    def _step(self, run: str, split: Split, number: int, revision: int | None) -> Step:
        step = self._run(run).steps[split].get(number)
        if step is None:
            raise NotFound(f"the run `{run}` has no {split} step {number}")
        if revision is not None and revision > step.revision:
            raise Replaced(
                f"step {number} has no revision {revision}, so the link is from "
                "an index that has been replaced"
            )
        if revision is not None and revision != step.revision:
            raise Replaced(
                f"revision {revision} of step {number} has been replaced; "
                f"it is now at revision {step.revision}"
            )
        if step.dropped:
            raise Gone(
                f"the samples of step {number} were dropped from the index, as `retention` asks; "
                "its numbers are kept"
            )
        return copy.copy(step)

    def _run(self, name: str) -> Run:
        if (run := self.catalog.run_named(name)) is None:
            raise NotFound(f"there is no run `{name}`")
        return run
