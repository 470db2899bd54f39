"""Signals on the pages. Of a run's charts, those with something to say are large and come first."""

import re
from collections.abc import Callable
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

from exporter.colours import Palette
from exporter.detect.shift import CORE_SIGNALS, STEP_TIME
from exporter.ledger.records import step_times
from exporter.queries import runs, wording
from exporter.queries.context import QueryContext
from exporter.queries.parameters import FilterQuery, StepsQuery
from exporter.queries.rows import SampleRow
from exporter.queries.signals import description, mean_of, progress
from exporter.signals.registry import Signals
from exporter.signals.signal import Signal
from exporter.signals.summary import Spread, Summary
from exporter.web.charts import AMBER, BLUE, LINE_COLOURS, PURPLE, TEAL, Chart, Series, StepAxis
from exporter.web.pages.common import incidents, palette_of
from exporter.web.pages.timeline import Timeline, in_columns

HIGH_SHARE = 0.2
LATEST_COLUMNS = 5
MOST_LARGE, MOST_SMALL = 9, 48
LARGE_HEIGHT, SMALL_HEIGHT = 110, 48
_QUANTILE_COLOURS = {"p50": BLUE, "p90": TEAL, "p95": PURPLE, "p99": AMBER}
_RANKS = {"critical": 0, "warning": 1}
_HIGH, _QUIET = 2, 3


class Plan(NamedTuple):
    """A chart that can be drawn, given its columns and its height."""

    name: str
    hint: str
    filters: dict[str, str]
    """They choose or sort the samples that a click opens."""
    draw: Callable[[StepAxis, int], Chart | None]
    rank: int = _QUIET


class SignalChart(NamedTuple):
    """One signal over the steps shown."""

    name: str
    hint: str
    chart: Chart
    url: str | None


def signal_charts(
    context: QueryContext, timeline: Timeline, asked: StepsQuery, enlarge: str | None
) -> dict[str, Any]:
    view = context.snapshot(asked.run or "")
    declared, total = (view or context).config.declared, timeline.total
    levels = view.splits[asked.split].verdict.levels if view and asked.split in view.splits else ()
    shifts = runs.shifts_of(context, asked.run or "", asked.split)
    shifted = {shift.signal for shift in shifts}
    leading = {own[0].signal for own in incidents(shifts, asked.dataset)}

    def ranked(plan: Plan) -> Plan:
        kinds = [mark.kind for mark in timeline.marks(plan.name)] if plan.name in shifted else []
        kinds += [level.severity for level in levels if level.signal == plan.name]
        worst = min([plan.rank, *(_RANKS[kind] for kind in kinds if kind in _RANKS)])
        return plan._replace(rank=-1 if plan.name == enlarge else worst)

    plans, never = list(map(ranked, _core_plans(context, timeline, asked))), []
    for name in sorted(set(declared.among(total.sums)) - set(CORE_SIGNALS), key=declared.order):
        signal = declared[name].as_recorded(total.sums.get(name, ()))
        plan = ranked(_plan(declared, timeline, name, signal))
        if plan.rank > _HIGH and signal.source == "built_in" and _is_always_zero(total, name):
            never.append(name)
        else:
            plans.append(plan)
    plans.sort(key=lambda plan: (plan.rank, plan.name not in leading))
    large = [plan for plan in plans[:MOST_LARGE] if plan.rank <= _HIGH]
    rest = plans[len(large) :]

    def drawn(chosen: list[Plan], height: int) -> list[SignalChart]:
        charts = (_chart(context, timeline, asked, plan, height) for plan in chosen)
        return list(filter(None, charts))

    small = drawn(rest[:MOST_SMALL], SMALL_HEIGHT)
    waiting, steps = progress(context, asked)
    return {
        "loud": drawn(large, LARGE_HEIGHT),
        "quiet": [each for each in small if not each.chart.is_constant],
        "constant": [each for each in small if each.chart.is_constant],
        "not_drawn": len(rest[MOST_SMALL:]),
        "never": never,
        "unrecorded": [
            signal.name
            for signal in declared
            if (signal.read or signal.fill) and not (signal.family or signal.sparse)
            if signal.name not in (*total.sums, *CORE_SIGNALS)
        ],
        "waiting": waiting,
        "all_steps": steps,
    }


def endings_chart(
    context: QueryContext, timeline: Timeline, asked: StepsQuery, signal: str, height: int = 140
) -> Chart | None:
    if not timeline.total.recorded[signal]:
        return None
    return timeline.axis.stacked(
        timeline.each(attrgetter("statuses" if signal == "status" else "stop_reasons")),
        lambda span, name: timeline.link(span, **{signal.removeprefix("stop_"): name}),
        palette_of(context, asked.run),
        runs.normal_endings(context, asked.run),
        timeline.marks(signal),
        height,
    )


def _core_plans(context: QueryContext, timeline: Timeline, asked: StepsQuery) -> list[Plan]:
    """Reward and stop reasons are not among them, since they have their place on every page."""

    def lines(
        name: str, hint: str, filters: dict[str, str], *series: Series, is_share: bool = False
    ) -> Plan:
        def draw(axis: StepAxis, height: int) -> Chart | None:
            shown = series[:1] if height == SMALL_HEIGHT else series
            return axis.lines(shown, timeline.marks(name), as_percent=is_share, height=height)

        return Plan(name, hint, filters, draw)

    def share(name: str, hint: str, filters: dict[str, str], values: list[float | None]) -> Plan:
        return lines(name, hint, filters, Series(name, BLUE, values), is_share=True)

    def quantiles(spreads: list[Spread | None]) -> list[Series]:
        return [
            Series(name, colour, [getattr(spread, name, None) for spread in spreads])
            for name, colour in _QUANTILE_COLOURS.items()
        ]

    def statuses(_: StepAxis, height: int) -> Chart | None:
        return endings_chart(context, timeline, asked, "status", height)

    unit = "tokens" if timeline.total.response_tokens else "characters"
    turns, lengths = timeline.each(runs.turns_of), timeline.each(attrgetter(f"response_{unit}"))
    unscored = timeline.each(runs.unscored_ratio)
    flat = timeline.each(attrgetter("flat_group_ratio"))
    longest_first = {"sort": "-response_length"}
    seconds = Series(STEP_TIME, BLUE, _step_times(timeline))
    return [
        Plan("status", "share of each step", {}, statuses),
        share("unscored", "share of samples without a reward", {"scored": "false"}, unscored),
        share("flat_groups", "share of groups with equal rewards", {"flat": "true"}, flat),
        lines("turns", "median turns of a sample", {"sort": "-turns"}, *quantiles(turns)),
        lines("length", f"median {unit} of a response", longest_first, *quantiles(lengths)),
        lines(STEP_TIME, "seconds from one dump to the next", {}, seconds),
    ]


def _is_always_zero(total: Summary, name: str) -> bool:
    sums = total.of(name)
    return not (sums.total or sums.low or sums.high) if sums else name not in total.sums


def _latest(timeline: Timeline, name: str, signal: Signal) -> float | None:
    each = timeline.each(lambda stats: mean_of(signal, name, stats))
    means = [mean for mean in each if mean is not None]
    return fmean(means[-LATEST_COLUMNS:]) if means else None


def _plan(declared: Signals, timeline: Timeline, name: str, signal: Signal) -> Plan:
    is_flag, total = signal.kind == "flag", timeline.total
    order = {"sort": name if signal.bad == "down" else f"-{name}"}
    hint = description(declared, name, signal).removeprefix("the ")
    hint += f", in {signal.unit}" * bool(signal.unit)
    if signal.is_estimate and total.recording(name) < total.samples:
        hint += f"; estimated from {wording.percent(total.recording(name) / total.samples)}"
        hint += " of samples"

    def draw(axis: StepAxis, height: int) -> Chart | None:
        if signal.kind != "category":
            means = Series(name, BLUE, timeline.each(lambda stats: mean_of(signal, name, stats)))
            return axis.lines([means], timeline.marks(name), as_percent=is_flag, height=height)
        colours = Palette()
        colours.update(zip(sorted(total.sums[name]), LINE_COLOURS, strict=False))
        return axis.stacked(
            timeline.each(lambda stats: stats.counts(name)),
            lambda span, value: timeline.link(span, where=f"{name}={value}" if value else name),
            colours,
            marks=timeline.marks(name),
            height=height,
        )

    if is_flag and signal.bad == "up" and (_latest(timeline, name, signal) or 0) >= HIGH_SHARE:
        rank = _HIGH
    else:
        rank = _QUIET + (signal.source == "built_in") * (1 + ("." in name))
    filters = {"where": name} if is_flag or signal.kind == "category" else order
    return Plan(name, hint, filters, draw, rank)


def _chart(
    context: QueryContext, timeline: Timeline, asked: StepsQuery, plan: Plan, height: int
) -> SignalChart | None:
    spans = timeline.axis.spans
    if height > SMALL_HEIGHT:
        spans = [span._replace(url=timeline.link(span, **plan.filters)) for span in spans]
    if (chart := plan.draw(StepAxis(spans), height)) is None:
        return None
    chart.legend.pop(plan.name, None)
    if height == SMALL_HEIGHT:
        chart.shrink()
    newest = {"step": spans[-1].last, "dataset": asked.dataset, **plan.filters}
    url = context.links.to("step", run=asked.run, split=asked.split, **newest)
    return SignalChart(plan.name, plan.hint, chart, url and f"{url}#samples")


def _step_times(timeline: Timeline) -> list[float | None]:
    gaps = {later.step: seconds for _, later, seconds in step_times(timeline.steps)}
    columns = in_columns(list(gaps), lambda step: step, timeline.size)
    seconds = [
        fmean(map(gaps.__getitem__, own))
        if (own := columns.get(s.first // timeline.size))
        else None
        for s in timeline.axis.spans
    ]
    # Under a second, the files' times are those of a copy.
    return seconds if max(gaps.values(), default=0) >= 1 else [None] * len(seconds)


def raised(declared: Signals, sample: SampleRow) -> list[str]:
    """The flags that are worth pointing out. The page shows an error by its text."""
    names = (name for name, value in sample.signals.items() if value is True)
    own = (name for name in names if name not in (*CORE_SIGNALS, "error") and "." not in name)
    return sorted((n for n in own if declared[n].bad in ("up", "never")), key=declared.order)


def signal_columns(asked: FilterQuery, samples: list[SampleRow]) -> list[str]:
    """The signals that a table is sorted or filtered by, unless their badge says it all."""
    compared = (
        re.split("[<>=!]", each)[0].strip() for each in asked.where if re.search("[<>]", each)
    )
    names = dict.fromkeys([(getattr(asked, "sort", None) or "").removeprefix("-"), *compared])
    recorded = {name for sample in samples[:1] for name in sample.signals}
    return [name for name in names if name in recorded - {*CORE_SIGNALS, "error"}]


def signal_value(value: bool | float | str | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else wording.number(value)
