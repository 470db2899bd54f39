"""Runs, and what is known of each step by step."""

from collections import Counter

from exporter.index.records import Step, Summary
from exporter.layouts.places import Split
from exporter.queries.context import QueryContext
from exporter.queries.links import Links
from exporter.queries.parameters import Query, RatiosQuery, RunQuery, StepsQuery
from exporter.queries.rows import RatioRow, Rows, RunRow, ShiftRow, StepRow, all_of
from exporter.queries.wording import recorded_shares
from exporter.runs.snapshots import RunSnapshot
from exporter.shifts import Shift

# Reasons can be free text, and a row of 0 for each in every step would swamp a chart.
MOST_NAMES_WITH_ZEROS = 32
# Only for the badge, so that a stalled run is not shown in green. The rules decide when to page.
SILENT_SECONDS, SILENT_STEPS = 3600, 4


def runs(context: QueryContext, _: Query) -> Rows[RunRow]:
    now = context.snapshots.clock()
    return all_of(
        [
            RunRow(
                run=view.name,
                split=name,
                trainer=view.trainer,
                current_step=split.current_step,
                attempt=view.attempt,
                last_dump_at=split.last_dump_at,
                state=_state(view, name, now),
                url=context.links.to("run", run=view.name, split=name),
            )
            for view in sorted(context.snapshots.runs.values(), key=lambda view: view.name)
            for name, split in view.splits.items()
        ]
    )


def steps(context: QueryContext, asked: StepsQuery) -> Rows[StepRow]:
    if asked.run is None:
        return all_of([])
    known = context.steps(asked.run, asked.split, asked.step, asked.step)
    pairs = zip(known, context.summaries(known), strict=True)
    return all_of([step_row(context.links, asked.run, *pair) for pair in pairs])


def step_row(links: Links, run: str, step: Step, summary: Summary) -> StepRow:
    stats = summary.stats
    return StepRow(
        step=step.step,
        attempt=step.attempt,
        revision=step.revision,
        settled=step.settled,
        superseded=step.superseded,
        samples=stats.samples,
        stop_reasons=stats.stop_reasons,
        statuses=stats.statuses,
        turns=stats.turns,
        reward_mean=stats.reward_mean,
        response_tokens=stats.response_tokens,
        flat_group_ratio=stats.flat_group_ratio,
        recorded=stats.recorded,
        dumped_at=step.dumped_at,
        url=links.to("step", run=run, split=step.split, step=step.step),
    )


def ratios(context: QueryContext, asked: RatiosQuery) -> Rows[RatioRow]:
    current = [step for step in steps(context, asked).rows if step.samples]
    if asked.step is None:
        current = [step for step in current if not step.superseded]
    counts = [step.statuses if asked.signal == "status" else step.stop_reasons for step in current]
    totals: Counter[str] = Counter()
    for counted in counts:
        totals.update(counted)
    zeros = {name: 0 for name, _ in totals.most_common(MOST_NAMES_WITH_ZEROS)}
    return all_of(
        [
            RatioRow(step.step, name, count, count / step.samples)
            for step, counted in zip(current, counts, strict=True)
            for name, count in (zeros | counted).items()
        ]
    )


def shifts(context: QueryContext, asked: RunQuery) -> Rows[ShiftRow]:
    if asked.run is None:
        return all_of([])
    return all_of(
        [
            ShiftRow(
                signal=shift.signal,
                name=shift.name,
                direction=shift.direction,
                start_step=shift.start_step,
                detected_step=shift.detected_step,
                end_step=shift.end_step,
                baseline=shift.baseline,
                current=shift.current,
                outcome=shift.outcome,
                url=context.links.shift(asked.run, asked.split, shift),
            )
            for shift in shifts_of(context, asked.run, asked.split)
        ]
    )


def shifts_of(context: QueryContext, run: str, split: Split) -> tuple[Shift, ...]:
    view = context.snapshot(run)
    return view.splits[split].shifts if view and split in view.splits else ()


def stop_reason_advice(
    context: QueryContext, view: RunSnapshot, steps: list[StepRow]
) -> str | None:
    """What would supply a stop reason, if these steps have samples and none records one."""
    if recorded_shares(steps).get("stop_reason") != 0:
        return None
    return context.layouts.named(view.layout).stop_reason_advice


def covers(shift: Shift | ShiftRow, step: int) -> bool:
    return shift.start_step <= step and (shift.end_step is None or step < shift.end_step)


def _state(view: RunSnapshot, split: Split, now: float) -> str:
    if view.is_retired(now):
        return "retired" if view.retires_at else "finished"
    usual = view.splits[split].pace.usual or 0
    if split == "train" and now - view.splits[split].last_dump_at > max(
        SILENT_SECONDS, SILENT_STEPS * usual
    ):
        return "silent"
    return "shifted" if view.firing(split, now) else "active"
