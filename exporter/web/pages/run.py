"""A run: its endings and turns, step by step."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from exporter.queries import runs
from exporter.queries.context import QueryContext
from exporter.queries.parameters import Natural, RunQuery, StepsQuery
from exporter.queries.rows import StepRow
from exporter.queries.wording import recorded_shares
from exporter.web import charts

SPANS = (100, 300, 1000)
WIDE, NARROW = 1120, 540
_QUANTILE_COLOURS = {"p50": "#3b82d6", "p90": "#8a6fe0", "p95": "#c75fd1", "p99": "#e0803a"}


class RunPageQuery(RunQuery, frozen=True):
    until: Natural | None = None
    span: Annotated[int, Meta(ge=1, le=SPANS[-1])] = SPANS[0]


def run_page(context: QueryContext, asked: RunPageQuery) -> dict[str, Any] | None:
    if asked.run is None:
        return None
    everything, shifts = (
        runs.steps(context, StepsQuery(asked.run, asked.split)).rows,
        runs.shifts(context, asked).rows,
    )
    current = [step for step in everything if not step.superseded]
    end = sum(asked.until is None or step.step <= asked.until for step in current)
    start = max(end - asked.span, 0)
    steps, view = current[start:end], context.snapshots.named(asked.run)
    states = {
        row.split: row.state for row in runs.runs(context, asked).rows if row.run == asked.run
    }
    return {
        "view": view,
        "split": view and view.splits.get(asked.split),
        "state": states.get(asked.split),
        "steps": steps,
        "step_count": len(current),
        "superseded": [step for step in everything if step.superseded],
        "earlier": current[start - 1].step if start else None,
        "later": current[min(end + asked.span, len(current)) - 1].step
        if end < len(current)
        else None,
        "spans": SPANS,
        "shifts": sorted(shifts, key=lambda shift: -shift.detected_step),
        "recorded": recorded_shares(steps),
        "advice": view and runs.stop_reason_advice(context, view, steps),
        "charts": _charts(context, asked, steps, shifts) if steps else {},
    }


def _charts(
    context: QueryContext, asked: RunQuery, steps: list[StepRow], shifts: list[Any]
) -> dict[str, charts.Chart | None]:
    normal = context.catalog.config.normal_endings

    def shifted(signal: str) -> set[int]:
        own = [shift for shift in shifts if shift.signal == signal]
        return {step.step for step in steps if any(runs.covers(shift, step.step) for shift in own)}

    def narrowed(parameter: str) -> Callable[[StepRow, str | None], str | None]:
        return lambda step, name: context.links.to(
            "step", run=asked.run, split=asked.split, step=step.step, **{parameter: name}
        )

    def quantiles(spread_of: Callable[[StepRow], object]) -> dict[str, Any]:
        return {
            name: (colour, lambda step, name=name: getattr(spread_of(step), name, None))
            for name, colour in _QUANTILE_COLOURS.items()
        }

    turns = quantiles(lambda step: step.turns if step.recorded.get("turns") else None)
    reward = {"mean": (_QUANTILE_COLOURS["p50"], lambda step: step.reward_mean)}
    return {
        "reasons": charts.stacked(
            steps,
            lambda s: s.stop_reasons,
            narrowed("reason"),
            normal,
            shifted("stop_reason"),
            WIDE,
        ),
        "statuses": charts.stacked(
            steps, lambda s: s.statuses, narrowed("status"), normal, shifted("status"), NARROW
        ),
        "turns": charts.lines(steps, turns, shifted("turns"), NARROW),
        "tokens": charts.lines(steps, quantiles(lambda step: step.response_tokens), (), NARROW),
        "reward": charts.lines(steps, reward, (), NARROW),
    }
