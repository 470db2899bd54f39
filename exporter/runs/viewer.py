"""Makes the views of one run, reusing whatever has not changed since the last."""

import logging
import math
from collections.abc import Sequence

from msgspec.structs import replace

from exporter.config import Config
from exporter.index.records import Step
from exporter.layouts.places import SPLITS, Split
from exporter.runs.labels import folded
from exporter.runs.pace import Pace, pace_of, retires_at
from exporter.runs.run import Run
from exporter.runs.verdicts import Verdicts, ripe_at
from exporter.runs.views import RunView, SplitView, StepView
from exporter.shifts import Shift

log = logging.getLogger(__name__)

HOLD_SECONDS = 300
# A step whose dump was older than this when it was read is history, and its shifts are not held.
LIVE_SECONDS = 900
# Where the pace is unknown or absurdly quick, as in a run that was copied in.
LEAST_WAIT_IN_SETTLES = 6


class Viewer:
    def __init__(self, config: Config, settings: str) -> None:
        self._config, self._settings = config, settings
        self._verdicts = {split: Verdicts(config, split) for split in SPLITS}
        self._step_views: dict[tuple[int, int, int], StepView] = {}
        self.due_at = math.inf
        """When a view would differ even though no file has changed."""

    def view(self, run: Run, now: float, *, judge: bool, live: bool, final: bool) -> RunView:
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
        return RunView(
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
        comparable = [
            s
            for s in steps
            if all(p.settings == self._settings for p in run.parts_at(s) if p.state == "live")
        ]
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
        earlier_views: dict[tuple[int, int, int], StepView],
    ) -> SplitView:
        def view_of(step: Step) -> StepView:
            key = (step.id, step.edition, step.attempt)
            if key not in self._step_views:
                self._step_views[key] = earlier_views.get(key) or _step_view(run, step)
            return self._step_views[key]

        shifts = tuple(self._verdicts[split].shifts)
        counters = run.record.counters.get(split, {})
        return SplitView(
            window=tuple(map(view_of, steps[-self._config.steps_window :])),
            latest_settled=view_of(settled[-1]) if settled else None,
            counters={signal: dict(counts) for signal, counts in counters.items()},
            current_step=steps[-1].step if steps else None,
            last_dump_at=max(step.dumped_at for step in everything),
            pace=pace,
            shifts=shifts,
            held_until=tuple(run.record.held_shifts.get(_key(split, shift), 0) for shift in shifts),
        )


def _step_view(run: Run, step: Step) -> StepView:
    summary = run.index.summary(step)
    stats, labelled = summary.stats, summary.labelled
    stats = replace(
        stats,
        stop_reasons=folded(stats.stop_reasons, labelled["stop_reason"]),
        statuses=folded(stats.statuses, labelled["status"]),
    )
    return StepView(step.step, step.attempt, stats, labelled["stop_reason"])


def _key(split: Split, shift: Shift) -> str:
    steps = f"{shift.start_step} {shift.detected_step}"
    return f"{split} {shift.signal} {shift.direction} {steps} {shift.name}"
