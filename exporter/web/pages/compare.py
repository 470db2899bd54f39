"""Several runs, overlaid by step."""

from collections.abc import Callable, Container
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from exporter.ledger.records import Step
from exporter.queries import runs, wording
from exporter.queries.context import QueryContext
from exporter.queries.parameters import BadParameter, CompareQuery, StepsQuery
from exporter.signals.summary import Spread, Summary, pool
from exporter.status.snapshots import RunSnapshot
from exporter.web.charts import LINE_COLOURS, Chart, Series, Span, StepAxis
from exporter.web.pages import timeline
from exporter.web.pages.navigation import changed


class ComparePageQuery(CompareQuery, frozen=True):
    """A run that is named alone is compared with the one that is most like it."""

    reason: str | None = None
    """A stop reason whose share gets a chart of its own."""


class Curve(NamedTuple):
    """One run, by the number of the column that its steps fall in."""

    name: str
    normal: Container[str]
    steps: dict[int, list[Step]]
    whole: dict[int, Summary]


class Comparison(NamedTuple):
    """One measure: its chart, and each run's mean."""

    title: str
    chart: Chart | None
    means: list[str]
    field: str | None
    """What a sample must record to count in it."""


def compare_page(context: QueryContext, asked: ComparePageQuery) -> dict[str, Any]:
    views = sorted(context.snapshots.runs.values(), key=attrgetter("name"))
    if asked.run and (view := context.snapshot(asked.run[0])) and "train" not in view.splits:
        asked = replace(asked, split="eval")
    choices = [view for view in views if asked.split in view.splits]
    names = _names(asked, choices)
    curves, size = _curves(context, asked, names)
    columns = sorted({nth for curve in curves for nth in curve.steps})
    shared = [nth for nth in columns if all(nth in curve.steps for curve in curves)]
    spans = {nth: _span(context, asked, curves, nth) for nth in columns}
    axis = StepAxis(list(spans.values()))
    colours = {curve.name: colour for curve, colour in zip(curves, LINE_COLOURS, strict=False)}
    wholes = [pool([c.whole[nth] for nth in shared or c.whole]) for c in curves]

    def compared(
        title: str,
        field: str | None,
        measure: Callable[[Summary, Curve], float | None],
        as_percent: bool = False,
    ) -> Comparison:
        def value(whole: Summary, curve: Curve) -> float | None:
            return measure(timeline.of_dataset(whole, asked.dataset), curve)

        series = [
            Series(c.name, colours[c.name], [value(c.whole.get(n, Summary()), c) for n in columns])
            for c in curves
        ]
        means = map(wording.percent if as_percent else wording.number, map(value, wholes, curves))
        chart = axis.lines(series, as_percent=as_percent, join_gaps=True)
        return Comparison(title, chart, list(means), field)

    unit = "tokens" if all(whole.response_tokens for whole in wholes) else "characters"
    comparisons = [
        compared("Mean reward", "reward", lambda stats, _: stats.reward_mean),
        compared(
            "Abnormal endings", None, lambda stats, c: runs.abnormal_ratio(stats, c.normal), True
        ),
        compared("Mean turns", "turns", lambda stats, _: _mean(timeline.turns_of(stats))),
        compared(f"Mean {unit}", None, lambda stats, _: _mean(getattr(stats, f"response_{unit}"))),
        compared("Flat groups", None, lambda stats, _: stats.flat_group_ratio, True),
    ]
    if reason := asked.reason:
        comparisons.insert(
            0, compared(reason, "stop_reason", lambda stats, _: _share(stats, reason), True)
        )
    return {
        # The page belongs to the first run.
        "asked": StepsQuery(next(iter(names), None), asked.split, dataset=asked.dataset),
        "query": asked,
        "choices": [view.name for view in choices],
        "run_colours": colours,
        "size": size,
        "recorded": {
            name: timeline.of_dataset(whole, asked.dataset).recorded
            for name, whole in zip(names, wholes, strict=True)
        },
        "comparisons": comparisons if columns else [],
        "shared": shared and (spans[shared[0]].first, spans[shared[-1]].last),
        "reasons": sorted({name for whole in wholes for name in whole.stop_reasons}),
        "datasets": sorted({name for whole in wholes for name in whole.datasets}),
    }


def _names(asked: ComparePageQuery, choices: list[RunSnapshot]) -> list[str]:
    names = list(dict.fromkeys(asked.run)) or [view.name for view in choices[:1]]
    if len(names) > len(LINE_COLOURS):
        raise BadParameter(f"at most {len(LINE_COLOURS)} runs can be compared at once")
    own = next((view for view in choices if [view.name] == names), None)
    if own is None:
        return names

    def likeness(other: RunSnapshot) -> tuple[int, bool, int]:
        ours, theirs = (view.splits[asked.split].datasets.keys() for view in (own, other))
        return len(ours & theirs), other.layout == own.layout, other.id

    others = sorted((view for view in choices if view is not own), key=likeness)
    return names + [view.name for view in others[-1:]]


def _curves(
    context: QueryContext, asked: ComparePageQuery, names: list[str]
) -> tuple[list[Curve], int]:
    """Also returns how many step numbers a column covers."""
    steps = [
        context.steps(name, asked.split, asked.from_step, asked.to_step, superseded=False)
        for name in names
    ]
    size, curves = timeline.column_size(step.step for step in chain(*steps)), []
    for name, own in zip(names, steps, strict=True):
        columns = timeline.in_columns(own, attrgetter("step"), size)
        every = timeline.reading_interval(own)
        stats = {nth: timeline.read_pooled(context, some, every) for nth, some in columns.items()}
        curves.append(Curve(name, runs.normal_endings(context, name), columns, stats))
    return curves, size


def _span(context: QueryContext, asked: ComparePageQuery, curves: list[Curve], nth: int) -> Span:
    """A single step opens in the first run that has it."""
    present = [curve for curve in curves if nth in curve.steps]
    steps = [step for curve in present for step in curve.steps[nth]]
    first, last = min(step.step for step in steps), max(step.step for step in steps)
    if first < last:
        url = changed(context.links, "compare", asked, from_step=first, to_step=last)
    else:
        place = {"run": present[0].name, "split": asked.split, "step": first}
        url = context.links.to("step", **place, dataset=asked.dataset)
    return Span(first, last, url, not all(step.settled for step in steps))


def _mean(spread: Spread | None) -> float | None:
    return spread.mean if spread else None


def _share(stats: Summary, reason: str) -> float | None:
    is_recorded = stats.recorded.get("stop_reason")
    return stats.stop_reasons.get(reason, 0) / stats.samples if is_recorded else None
