"""Signals on the pages. Of a run's charts, those with something to say are large and come first."""

import re
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from exporter.colours import Palette
from exporter.detect.shift import CORE_SIGNALS, STEP_TIME
from exporter.queries import runs, wording
from exporter.queries.context import QueryContext
from exporter.queries.parameters import FilterQuery, StepsQuery
from exporter.queries.rows import SampleRow
from exporter.queries.signals import description, mean_of, progress
from exporter.signals.registry import Signals
from exporter.signals.signal import Signal
from exporter.signals.summary import Summary
from exporter.web.charts import BLUE, LINE_COLOURS, Chart, Series, StepAxis
from exporter.web.pages.timeline import Timeline, in_columns

HIGH_SHARE = 0.2
LATEST_COLUMNS = 5
MOST_LARGE, MOST_SMALL = 8, 48
SMALL_HEIGHT = 56


class SignalChart(NamedTuple):
    """One signal over the steps shown."""

    name: str
    hint: str
    latest: str
    chart: Chart
    url: str | None


def signal_charts(context: QueryContext, timeline: Timeline, asked: StepsQuery) -> dict[str, Any]:
    declared, total = context.config.declared, timeline.total
    view = context.snapshot(asked.run or "")
    levels = view.splits[asked.split].verdict.levels if view and asked.split in view.splits else ()
    leading = {shift.signal for shift in runs.shifts_of(context, asked.run or "", asked.split)}
    ranked: list[tuple[int, str, Signal]] = []
    never = []
    for name in sorted(set(declared.among(total.sums)) - set(CORE_SIGNALS), key=declared.order):
        signal = declared[name].as_recorded(total.sums.get(name, ()))
        marks = {mark.kind for mark in timeline.marks(name)} if name in leading else set()
        marks |= {level.severity for level in levels if level.signal == name}
        is_bad_flag = signal.kind == "flag" and signal.bad == "up"
        if marks & {"critical", "warning"}:
            ranked.append((0 if "critical" in marks else 1, name, signal))
        elif is_bad_flag and (_latest(timeline, name, signal) or 0) >= HIGH_SHARE:
            ranked.append((2, name, signal))
        elif signal.source == "built_in" and _is_always_zero(total, name):
            never.append(name)
        else:
            ranked.append((3 if signal.source != "built_in" else 4 + ("." in name), name, signal))
    ranked.sort(key=lambda each: each[0])
    large = [each for each in ranked[:MOST_LARGE] if each[0] <= 2]
    small = ranked[len(large) :]

    def drawn(chosen: list[tuple[int, str, Signal]], height: int) -> list[SignalChart]:
        charts = (_chart(context, timeline, asked, *each[1:], height) for each in chosen)
        return list(filter(None, charts))

    waiting, steps = progress(context, asked)
    return {
        "loud": drawn(large, 160),
        "quiet": drawn(small[:MOST_SMALL], SMALL_HEIGHT),
        "not_drawn": len(small[MOST_SMALL:]),
        "never": never,
        "unrecorded": [
            signal.name
            for signal in declared
            if (signal.read or signal.fill) and not (signal.family or signal.sparse)
            if signal.name not in total.sums
        ],
        "waiting": waiting,
        "all_steps": steps,
        "step_time": _step_time(timeline),
    }


def _is_always_zero(total: Summary, name: str) -> bool:
    sums = total.of(name)
    return not (sums.total or sums.low or sums.high) if sums else name not in total.sums


def _latest(timeline: Timeline, name: str, signal: Signal) -> float | None:
    each = timeline.each(lambda stats: mean_of(signal, name, stats))
    means = [mean for mean in each if mean is not None]
    return fmean(means[-LATEST_COLUMNS:]) if means else None


def _chart(
    context: QueryContext,
    timeline: Timeline,
    asked: StepsQuery,
    name: str,
    signal: Signal,
    height: int,
) -> SignalChart | None:
    is_flag, marks, total = signal.kind == "flag", timeline.marks(name), timeline.total
    order = {"sort": name if signal.bad == "down" else f"-{name}"}
    filters = {"where": name} if is_flag or signal.kind == "category" else order
    hint = description(context.config.declared, name, signal).removeprefix("the ")
    hint += f", in {signal.unit}" * bool(signal.unit)
    if signal.is_estimate and total.recording(name) < total.samples:
        hint += f"; estimated from {wording.percent(total.recording(name) / total.samples)}"
        hint += " of samples"
    spans = [span._replace(url=timeline.link(span, **filters)) for span in timeline.axis.spans]
    axis, latest = StepAxis(spans), ""
    chart: Chart | None
    if signal.kind == "category":
        colours = Palette()
        colours.update(zip(sorted(total.sums[name]), LINE_COLOURS, strict=False))
        chart = axis.stacked(
            timeline.each(lambda stats: stats.counts(name)),
            lambda span, value: timeline.link(span, where=f"{name}={value}" if value else name),
            colours,
            marks=marks,
            height=height,
        )
    else:
        means = timeline.each(lambda stats: mean_of(signal, name, stats))
        chart = axis.lines([Series(name, BLUE, means)], marks, as_percent=is_flag, height=height)
        last = next((mean for mean in reversed(means) if mean is not None), None)
        latest = wording.percent(last) if is_flag else wording.number(last)
    if chart is None:
        return None
    if signal.kind != "category":
        chart.legend = {}
    if height == SMALL_HEIGHT:
        chart.y_ticks, chart.dots = [chart.y_ticks[0], chart.y_ticks[-1]], []
        chart.x_ticks = chart.x_ticks[:: max(len(chart.x_ticks) // 3, 1)]
        chart.x_ticks = [tick._replace(minor=False) for tick in chart.x_ticks]
        # A link for each column of dozens of charts would be most of the page.
        chart.boxes = [box for box in chart.boxes if box.kind != "column"]
    url = context.links.to(
        "step",
        run=asked.run,
        split=asked.split,
        step=spans[-1].last,
        dataset=asked.dataset,
        **filters,
    )
    return SignalChart(name, hint, latest, chart, url and f"{url}#samples")


def _step_time(timeline: Timeline) -> Chart | None:
    """The gap across a resume is downtime, not a step."""
    gaps = {
        later.step: later.dumped_at - earlier.dumped_at
        for earlier, later in pairwise(timeline.steps)
        if later.attempt == earlier.attempt and later.dumped_at > earlier.dumped_at
    }
    columns = in_columns(list(gaps), lambda step: step, timeline.size)
    seconds = [
        fmean(map(gaps.__getitem__, own))
        if (own := columns.get(s.first // timeline.size))
        else None
        for s in timeline.axis.spans
    ]
    # Under a second, the files' times are those of a copy.
    if max(gaps.values(), default=0) < 1:
        return None
    return timeline.axis.lines([Series("seconds", BLUE, seconds)], timeline.marks(STEP_TIME))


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
