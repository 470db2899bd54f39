"""Immutable snapshots of the runs, which scrapes and requests read without waiting for ingest.

A snapshot is built from a run's newest steps only, so its cost does not grow with the run.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import median
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from exporter.config import Config
from exporter.detect.shift import Shift
from exporter.ledger.catalog import Catalog
from exporter.ledger.labels import OTHER, folded
from exporter.ledger.records import Counts, Step, step_times
from exporter.ledger.roots import PathHealth
from exporter.ledger.run import Run
from exporter.signals.summary import Summary, pool
from exporter.status.judging import Verdict, Verdicts
from exporter.status.looks import Looks, with_looks
from exporter.status.notebook import Notebook
from exporter.status.resumes import through_resumes
from exporter.trainers.places import SPLITS, Split
from exporter.trainers.registry import Layouts

log = logging.getLogger(__name__)

RECENT_PACE_STEPS = 3
USUAL_PACE_STEPS = 50
# A small dataset has too few samples in one step for a ratio to mean much.
RECENT_STEPS = 10
SILENT_STEPS_TO_RETIRE = 20
_LOOKS = "train looks"

_Version = tuple[int, int, int]
_VERSION = attrgetter("id", "version", "attempt")


class Pace(NamedTuple):
    """Seconds from one dump to the next: the last such time, and two medians."""

    last: float | None = None
    recent: float | None = None
    usual: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class StepSnapshot:
    """One step's numbers, with the endings that have no label of their own added together.

    They are of the whole step only, since its datasets would take several times the memory.
    """

    step: int
    attempt: int
    stats: Summary
    stop_reason_counters: dict[str, int]


@dataclass(frozen=True, slots=True, eq=False)
class SplitSnapshot:
    """The train or eval steps of a run."""

    window: tuple[StepSnapshot, ...]
    latest: StepSnapshot | None
    """The newest step that has settled, or that is still growing but is overdue."""
    counters: Counts
    dataset_counters: dict[str, Counts]
    recent: tuple[Summary, ...]
    """Of the `RECENT_STEPS` steps up to the latest, with their datasets."""
    datasets: dict[str, Summary]
    """Each one's samples in those steps, pooled."""
    current_step: int | None
    last_dump_at: float
    pace: Pace
    verdict: Verdict
    looks: Looks = dataclasses.field(default_factory=Looks)

    @property
    def shifts(self) -> tuple[Shift, ...]:
        return self.verdict.shifts

    @property
    def summaries(self) -> list[Summary]:
        """Of the steps in the window that have samples."""
        return [step.stats for step in self.window if step.stats.samples]

    def lacks(self, field: str) -> bool:
        """Whether the window has samples, and none of them records this."""
        return bool(self.summaries) and not any(each.recorded[field] for each in self.summaries)


@dataclass(frozen=True, slots=True, eq=False)
class RunSnapshot:
    """A run as it was when it last changed. `status.state` says how it is doing now."""

    id: int
    name: str
    trainer: str
    layout: str
    roots: tuple[str, ...]
    folder: str
    attempt: int
    splits: dict[Split, SplitSnapshot]
    first_seen_at: float
    last_dump_at: float
    retires_at: float
    """0 for a run that is marked as finished."""
    caught_up: bool
    """False while a backlog of its dumps is being read, and so its shifts are not up to date."""
    unreadable_files: int
    skipped_rows: int
    """The bad rows of its newest dumps, if they are many."""
    missing_since: float | None
    """When its folder was found to have gone."""
    notes: tuple[str, ...]
    config: Config
    """With the run's overrides."""
    signal_faults: tuple[tuple[str, str], ...] = ()
    """Each function that failed in the newest step that it was given, with the cause."""

    @property
    def root(self) -> str:
        return self.roots[0]

    @property
    def is_finished(self) -> bool:
        return not self.retires_at

    def is_retired(self, now: float) -> bool:
        return now >= self.retires_at


class SnapshotStore:
    """The newest snapshot of each run, and the health of each PATH."""

    def __init__(self, catalog: Catalog, clock: Callable[[], float]) -> None:
        self.clock, self.config = clock, catalog.config
        self.runs: dict[int, RunSnapshot] = {}
        """Replaced as a whole, never changed."""
        self.health = {root.path: PathHealth(last_scan_at=clock()) for root in catalog.roots}
        self.index_writable = True
        self.notebook = Notebook(catalog.database.path.parent)
        self.on_change: Callable[[], object] = lambda: None
        self._catalog = catalog
        self._builders: dict[int, _RunBuilder] = {}
        self._looks: dict[int, Looks] = {}
        self._advised: set[int] = set()
        with catalog.change():
            self.publish([run for run in catalog.runs.values() if run.roots], lambda run: False)

    @property
    def ready(self) -> bool:
        return all(health.ready for health in self.health.values())

    def named(self, name: str) -> RunSnapshot | None:
        return next((run for run in self.runs.values() if run.name == name), None)

    def publish(self, runs: list[Run], judge: Callable[[Run], bool], final: bool = False) -> bool:
        """Renews the snapshots that are out of date, and says whether there were any.

        Call it with the catalog's `writing` lock, once what it will show has been committed.
        `judge` says whether a run has no backlog, and `final` that no more rows will come.
        """
        now, renewed = self.clock(), {}
        for run in runs:
            run_id, caught_up = run.record.id, judge(run)
            if run_id not in self._builders:
                config = self.config.of_run(run.record.name)
                self._builders[run_id] = _RunBuilder(config, self._catalog.reading)
            builder = self._builders[run_id]
            if not builder.is_due(run, now, caught_up):
                continue
            live = all(self.health[root].ready for root in run.roots)
            snapshot = builder.build(run, now, judge=caught_up, live=live, final=final)
            run.changed = False
            if snapshot.splits:
                if run_id not in self._looks:
                    self._looks[run_id] = msgspec.json.decode(run.kept(_LOOKS) or b"{}", type=Looks)
                renewed[run_id] = _with_looks(snapshot, self._looks[run_id])
                self._advise_once(snapshot)
        if renewed:
            self.runs = self.runs | renewed
        return bool(renewed)

    def keep_looks(self, run_id: int, looks: Looks) -> None:
        """They are stored before they are shown, so that a restart takes no alert back."""
        with self._catalog.writing:
            with self._catalog.change():
                self._catalog.runs[run_id].keep(_LOOKS, msgspec.json.encode(looks))
            self._looks[run_id] = looks
            self.runs = self.runs | {run_id: _with_looks(self.runs[run_id], looks)}
        self.on_change()

    def _advise_once(self, run: RunSnapshot) -> None:
        """Logs what would supply a stop reason, if the run's newest steps record none."""
        splits = run.splits.values()
        if run.id in self._advised or not any(split.latest for split in splits):
            return
        if {split.lacks("stop_reason") for split in splits if split.summaries} == {True}:
            self._advised.add(run.id)
            advice = Layouts(self.config.layouts).named(run.layout).stop_reason_advice
            log.warning("run %s records no stop reason: %s", run.name, advice)


class _RunBuilder:
    """Builds the snapshots of one run, reusing the steps that have not changed."""

    def __init__(self, config: Config, reading: str) -> None:
        self._config = config
        self._verdicts = {split: Verdicts(config, split, reading) for split in SPLITS}
        self._steps: dict[Split, dict[_Version, StepSnapshot]] = {split: {} for split in SPLITS}
        self._recent: dict[Split, dict[_Version, Summary]] = {split: {} for split in SPLITS}
        self._last: RunSnapshot | None = None
        self._due_at = math.inf

    def is_due(self, run: Run, now: float, judge: bool) -> bool:
        last = self._last
        return (
            run.changed
            or last is None
            or (judge and (self._due_at <= now or not last.caught_up))
            or (last.unreadable_files, last.notes) != (run.unreadable_files, tuple(run.notes))
            or last.skipped_rows != run.skipped_rows
        )

    def build(self, run: Run, now: float, *, judge: bool, live: bool, final: bool) -> RunSnapshot:
        splits, self._due_at = {}, math.inf
        for split in SPLITS:
            steps = run.current_steps(split)
            pace = _pace_of(steps)
            verdict = self._verdicts[split].decide(
                run,
                now,
                lowest_change=run.take_lowest_change(split),
                usual_seconds=pace.usual,
                judge=judge,
                live=live,
                final=final,
            )
            verdict = through_resumes(run, split, verdict, keep=judge)
            self._due_at = min(self._due_at, verdict.due_at)
            # A split whose steps were all superseded still has its counters.
            if steps or run.last_dump_at(split):
                splits[split] = self._build_split(run, split, steps, pace, verdict)
        record = run.record
        last_dump_at = max((split.last_dump_at for split in splits.values()), default=now)
        usual = splits["train"].pace.usual if "train" in splits else None
        patience = max(self._config.retire_after, SILENT_STEPS_TO_RETIRE * (usual or 0))
        finished = run.finished_at is not None and run.finished_at >= last_dump_at
        self._last = RunSnapshot(
            id=record.id,
            name=record.name,
            trainer=record.trainer,
            layout=record.layout,
            roots=tuple(sorted(run.roots)),
            folder=record.folder,
            attempt=run.attempt,
            splits=splits,
            first_seen_at=record.first_seen_at,
            last_dump_at=last_dump_at,
            retires_at=0.0 if finished else last_dump_at + patience,
            caught_up=judge,
            unreadable_files=run.unreadable_files,
            skipped_rows=run.skipped_rows,
            missing_since=run.missing_since,
            notes=tuple(run.notes),
            config=self._config,
            signal_faults=tuple(_signal_faults(run, self._config)),
        )
        return self._last

    def _build_split(
        self, run: Run, split: Split, steps: Sequence[Step], pace: Pace, verdict: Verdict
    ) -> SplitSnapshot:
        before = self._steps[split]
        kept = self._steps[split] = {}

        def snapshot_of(step: Step) -> StepSnapshot:
            key = _VERSION(step)
            kept[key] = kept.get(key) or before.get(key) or _step_snapshot(run, step)
            return kept[key]

        latest, record = verdict.latest, run.record
        judged = [s for s in steps[-2 * RECENT_STEPS :] if latest and s.step <= latest.step]
        recent = self._recent[split] = {
            _VERSION(step): self._recent[split].get(_VERSION(step)) or run.index.summary(step).stats
            for step in judged[-RECENT_STEPS:]
        }
        return SplitSnapshot(
            window=tuple(map(snapshot_of, steps[-self._config.steps_window :])),
            latest=snapshot_of(latest) if latest else None,
            counters=_copy(record.counters.get(split, {})),
            dataset_counters={
                name: _copy(counts)
                for name, counts in record.dataset_counters.get(split, {}).items()
            },
            recent=tuple(recent.values()),
            datasets=_pool_datasets(recent.values(), record.labels),
            current_step=steps[-1].step if steps else None,
            last_dump_at=run.last_dump_at(split),
            pace=pace,
            verdict=verdict,
        )


def _with_looks(run: RunSnapshot, looks: Looks) -> RunSnapshot:
    if (train := run.splits.get("train")) is None:
        return run
    verdict = with_looks(train.verdict, looks, train.recent)
    train = dataclasses.replace(train, verdict=verdict, looks=looks)
    return dataclasses.replace(run, splits=run.splits | {"train": train})


def endings_of(stats: Summary) -> Counts:
    return {"stop_reason": stats.stop_reasons, "status": stats.statuses}


def _signal_faults(run: Run, config: Config) -> Iterable[tuple[str, str]]:
    newest = (run.current_steps("train") or run.current_steps("eval"))[-config.steps_window :]
    for name in (entry.name for entry in config.signals if entry.python):
        filled = next((step.filled[name] for step in reversed(newest) if name in step.filled), None)
        if filled and filled.fault:
            yield name, filled.fault


def _pace_of(steps: Sequence[Step]) -> Pace:
    settled = [step for step in steps[-2 * USUAL_PACE_STEPS :] if step.settled]
    durations = [seconds for *_, seconds in step_times(settled[-USUAL_PACE_STEPS - 1 :])]
    if not durations:
        return Pace()
    return Pace(durations[-1], median(durations[-RECENT_PACE_STEPS:]), median(durations))


def _step_snapshot(run: Run, step: Step) -> StepSnapshot:
    stored = run.index.summary(step)
    stats = replace(_folded(stored.stats, stored.labelled), parts={}, cells=())
    return StepSnapshot(step.step, step.attempt, stats, stored.labelled["stop_reason"])


def _folded(summary: Summary, labels: Mapping[str, Collection[str]]) -> Summary:
    return replace(
        summary,
        stop_reasons=folded(summary.stop_reasons, labels["stop_reason"]),
        statuses=folded(summary.statuses, labels["status"]),
    )


def _pool_datasets(
    steps: Iterable[Summary], labels: Mapping[str, Collection[str]]
) -> dict[str, Summary]:
    named = set(labels.get("dataset", ()))
    by_label: dict[str, list[Summary]] = {}
    for step in steps:
        for name, own in step.datasets.items():
            by_label.setdefault(name if name in named else OTHER, []).append(own)
    return {
        name: _folded(pool(by_label[name], by_dataset=False), labels) for name in sorted(by_label)
    }


def _copy(counts: Counts) -> Counts:
    return {signal: dict(by_label) for signal, by_label in counts.items()}
