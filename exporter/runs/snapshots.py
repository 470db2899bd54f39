"""Immutable snapshots of the runs, which scrapes and requests read without waiting for ingest."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from exporter.config import Config
from exporter.index.records import Counts, Step
from exporter.layouts.places import SPLITS, Split
from exporter.layouts.registry import Layouts
from exporter.runs.catalog import Catalog
from exporter.runs.labels import folded
from exporter.runs.roots import PathHealth
from exporter.runs.run import Run
from exporter.runs.verdicts import Verdicts, ripe_at
from exporter.samples.stats import Stats
from exporter.shifts import Shift

log = logging.getLogger(__name__)

RECENT_STEPS = 3
USUAL_STEPS = 50
SILENT_STEPS_TO_RETIRE = 20


class Pace(NamedTuple):
    last: float | None = None
    recent: float | None = None
    usual: float | None = None


def pace_of(settled: Sequence[Step]) -> Pace:
    """From the times between dumps. The gap across a resume is downtime, not a step."""
    durations = [
        later.dumped_at - earlier.dumped_at
        for earlier, later in pairwise(settled[-USUAL_STEPS - 1 :])
        if later.attempt == earlier.attempt and later.dumped_at > earlier.dumped_at
    ]
    if not durations:
        return Pace()
    return Pace(durations[-1], median(durations[-RECENT_STEPS:]), median(durations))


def retires_at(
    last_dump_at: float, finished_at: float | None, usual: float | None, after: float
) -> float:
    if finished_at is not None and finished_at >= last_dump_at:
        return 0.0
    return last_dump_at + max(after, SILENT_STEPS_TO_RETIRE * (usual or 0))


@dataclass(frozen=True, slots=True, eq=False)
class StepSnapshot:
    step: int
    attempt: int
    stats: Stats
    """With the reasons and statuses that have no label folded into one."""
    stop_reason_counters: dict[str, int]


@dataclass(frozen=True, slots=True, eq=False)
class SplitSnapshot:
    window: tuple[StepSnapshot, ...]
    latest_settled: StepSnapshot | None
    counters: Counts
    current_step: int | None
    last_dump_at: float
    pace: Pace
    shifts: tuple[Shift, ...]
    held_until: tuple[float, ...]
    """For each shift, until when it is exported even if it has ended."""

    def firing(self, now: float) -> list[Shift]:
        held = zip(self.shifts, self.held_until, strict=True)
        return [shift for shift, until in held if shift.end_step is None or now < until]


@dataclass(frozen=True, slots=True, eq=False)
class RunSnapshot:
    id: int
    name: str
    trainer: str
    layout: str
    root: str
    folder: str
    attempt: int
    splits: dict[Split, SplitSnapshot]
    last_dump_at: float
    retires_at: float
    """0 for a run that is marked as finished."""

    def is_retired(self, now: float) -> bool:
        return now >= self.retires_at

    def firing(self, split: Split, now: float) -> list[Shift]:
        return [] if self.is_retired(now) else self.splits[split].firing(now)


HOLD_SECONDS = 300
# A step whose dump was older than this when it was read is history, and its shifts are not held.
LIVE_SECONDS = 900
# Where the pace is unknown or absurdly quick, as in a run that was copied in.
LEAST_WAIT_IN_SETTLES = 6


class SnapshotBuilder:
    def __init__(self, config: Config, settings: str) -> None:
        self._config, self._settings = config, settings
        self._verdicts = {split: Verdicts(config, split) for split in SPLITS}
        self._step_views: dict[tuple[int, int, int], StepSnapshot] = {}
        self.due_at = math.inf
        """When a view would differ even though no file has changed."""

    def view(self, run: Run, now: float, *, judge: bool, live: bool, final: bool) -> RunSnapshot:
        """Without `judge` the verdicts stay as they are. `live` says that the backlog was read."""
        self.due_at = math.inf if judge else now
        earlier_views, self._step_views = self._step_views, {}
        splits = {}
        for split in SPLITS:
            everything = run.known_steps(split)
            steps = [step for step in everything if not step.superseded]
            settled = [step for step in steps if step.settled]
            pace = pace_of(settled)
            if judge:
                judged = settled if final else self._ripe(run, steps, settled, pace, now)
                self._judge(run, split, judged, now if live else None)
            if everything:
                splits[split] = self._split_view(
                    run, split, everything, steps, settled, pace, earlier_views
                )
        last_dump_at = max((split.last_dump_at for split in splits.values()), default=now)
        usual = splits["train"].pace.usual if "train" in splits else None
        record = run.record
        return RunSnapshot(
            id=record.id,
            name=record.name,
            trainer=record.trainer,
            layout=record.layout,
            root=min(run.roots),
            folder=record.folder,
            attempt=record.attempt,
            splits=splits,
            last_dump_at=last_dump_at,
            retires_at=retires_at(last_dump_at, run.finished_at, usual, self._config.retire_after),
        )

    def _ripe(
        self, run: Run, steps: list[Step], settled: list[Step], pace: Pace, now: float
    ) -> list[Step]:
        if not settled or settled[-1] is not steps[-1]:
            return settled
        due_at = ripe_at(
            run, settled, max(pace.usual or 0, LEAST_WAIT_IN_SETTLES * self._config.settle)
        )
        if due_at <= now:
            return settled
        self.due_at = min(self.due_at, due_at)
        return settled[:-1]

    def _judge(self, run: Run, split: Split, steps: list[Step], live_at: float | None) -> None:
        # A deleted dump cannot be read with new settings, and its old reasons would seem a shift.
        comparable = [step for step in steps if step.reading in ("", self._settings)]
        verdicts = self._verdicts[split]
        known = {_key(split, shift) for shift in verdicts.shifts}
        verdicts.update(run, comparable)
        if live_at is None:
            return
        for shift in verdicts.shifts:
            dumped_at = run.steps[split][shift.detected_step].dumped_at
            if _key(split, shift) not in known and live_at - dumped_at < LIVE_SECONDS:
                held = {
                    key: until for key, until in run.record.held_shifts.items() if until > live_at
                }
                run.record.held_shifts = {**held, _key(split, shift): live_at + HOLD_SECONDS}
                run.index.save(run.record)
                log.info(
                    "run %s, %s: %s %s went %s from %.3g to %.3g at step %d",
                    *(run.record.name, split, shift.signal, shift.name, shift.direction),
                    *(shift.baseline, shift.current, shift.start_step),
                )

    def _split_view(
        self,
        run: Run,
        split: Split,
        everything: Sequence[Step],
        steps: Sequence[Step],
        settled: Sequence[Step],
        pace: Pace,
        earlier_views: dict[tuple[int, int, int], StepSnapshot],
    ) -> SplitSnapshot:
        def view_of(step: Step) -> StepSnapshot:
            key = (step.id, step.version, step.attempt)
            if key not in self._step_views:
                self._step_views[key] = earlier_views.get(key) or _step_view(run, step)
            return self._step_views[key]

        shifts = tuple(self._verdicts[split].shifts)
        counters = run.record.counters.get(split, {})
        return SplitSnapshot(
            window=tuple(map(view_of, steps[-self._config.steps_window :])),
            latest_settled=view_of(settled[-1]) if settled else None,
            counters={signal: dict(counts) for signal, counts in counters.items()},
            current_step=steps[-1].step if steps else None,
            last_dump_at=max(step.dumped_at for step in everything),
            pace=pace,
            shifts=shifts,
            held_until=tuple(run.record.held_shifts.get(_key(split, shift), 0) for shift in shifts),
        )


def _step_view(run: Run, step: Step) -> StepSnapshot:
    summary = run.index.summary(step)
    stats, labelled = summary.stats, summary.labelled
    stats = replace(
        stats,
        stop_reasons=folded(stats.stop_reasons, labelled["stop_reason"]),
        statuses=folded(stats.statuses, labelled["status"]),
    )
    return StepSnapshot(step.step, step.attempt, stats, labelled["stop_reason"])


def _key(split: Split, shift: Shift) -> str:
    steps = f"{shift.start_step} {shift.detected_step}"
    return f"{split} {shift.signal} {shift.direction} {steps} {shift.name}"


class SnapshotStore:
    def __init__(self, catalog: Catalog, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.runs: dict[int, RunSnapshot] = {}
        """Replaced as a whole, never changed."""
        self.health = {root.path: PathHealth(last_scan_at=clock()) for root in catalog.roots}
        self.index_writable = True
        self.on_change: Callable[[], object] = lambda: None
        self._catalog = catalog
        self._layouts = Layouts(catalog.config.layouts)
        self._viewers: dict[int, SnapshotBuilder] = {}
        self._advised: set[int] = set()
        with catalog.change():
            self.publish(
                [run for run in catalog.runs.values() if run.roots], judge=lambda run: False
            )

    @property
    def ready(self) -> bool:
        return all(health.ready for health in self.health.values())

    def named(self, name: str) -> RunSnapshot | None:
        return next((view for view in self.runs.values() if view.name == name), None)

    def publish(self, runs: list[Run], judge: Callable[[Run], bool], final: bool = False) -> bool:
        """Call within a change of the catalog, after whatever is shown here has been committed."""
        now, views = self.clock(), {}
        for run in runs:
            number = run.record.id
            if number not in self._viewers:
                self._viewers[number] = SnapshotBuilder(
                    self._catalog.config, self._catalog.settings
                )
            viewer, judged = self._viewers[number], judge(run)
            if run.changed or (judged and viewer.due_at <= now):
                live = all(self.health[root].ready for root in run.roots)
                view = viewer.view(run, now, judge=judged, live=live, final=final)
                run.changed = False
                if view.splits:
                    views[number] = view
                    self._advise(view)
        if views:
            self.runs = self.runs | views
        return bool(views)

    def advice(self, view: RunSnapshot) -> str | None:
        """What would supply a stop reason, if the run's latest steps record none."""
        steps = [
            step for split in view.splits.values() for step in split.window if step.stats.samples
        ]
        if not steps or any(step.stats.recorded["stop_reason"] for step in steps):
            return None
        return self._layouts.named(view.layout).stop_reason_advice

    def _advise(self, view: RunSnapshot) -> None:
        has_settled = any(split.latest_settled for split in view.splits.values())
        if has_settled and view.id not in self._advised and (advice := self.advice(view)):
            self._advised.add(view.id)
            log.warning("run %s records no stop reason: %s", view.name, advice)
