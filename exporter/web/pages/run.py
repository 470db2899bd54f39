"""A run, step by step: its overview, and the page about what it was trained on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from exporter.colours import Palette
from exporter.detect.shift import Shift
from exporter.queries import runs
from exporter.queries.context import QueryContext
from exporter.queries.parameters import StepsQuery
from exporter.signals.summary import Summary
from exporter.status.finding import Finding
from exporter.status.state import precedence, state_of
from exporter.web.charts import AMBER, BLUE, LINE_COLOURS, Chart, Series
from exporter.web.pages.common import happened, incidents, palette_of
from exporter.web.pages.signals import endings_chart, signal_charts
from exporter.web.pages.timeline import Timeline

HEAT_ROWS_OF_OVERVIEW, MOST_HEAT_ROWS = 12, 48
NO_DATASET = "no dataset"
MOST_REWARD_CHARTS = 8


class RunPageQuery(StepsQuery, frozen=True):
    """Also chooses what the heat map shows, and a quiet signal to draw large."""

    heat: Literal["endings", "reward", "unscored"] | None = None
    enlarge: str | None = None


class Event(NamedTuple):
    """An entry of a run's history: the shifts of one incident, or else a resume."""

    step: int
    shifts: list[Shift]
    attempt: int | None = None


def run_page(context: QueryContext, asked: RunPageQuery) -> dict[str, Any] | None:
    if asked.run is None:
        return None
    timeline, view = Timeline(context, "run", asked), context.snapshot(asked.run)
    everything = happened(state_of(context.snapshots, view)) if view else []
    shifts = runs.shifts_of(context, asked.run, asked.split)
    findings = [
        _with_whole_incident(finding, shifts) if finding.split == asked.split else finding
        for finding in everything
        if _has_notice(finding, asked.split)
    ]
    shown = {
        "timeline": timeline,
        "colours": palette_of(context, asked.run),
        "findings": findings,
        "history": _history(context, asked, findings),
        "superseded": context.superseded_steps(asked.run, asked.split),
    }
    if not timeline.total.samples:
        return shown

    mean = Series("mean", BLUE, timeline.each(attrgetter("reward_mean")))
    return shown | {
        "reward": timeline.axis.lines([mean], timeline.marks("reward"), height=120),
        "rewards": {} if asked.dataset or len(timeline.datasets) < 2 else _rewards(timeline),
        "reasons": endings_chart(context, timeline, asked, "stop_reason"),
        "signals": signal_charts(context, timeline, asked, asked.enlarge),
        **_heat_map(context, timeline, asked, HEAT_ROWS_OF_OVERVIEW),
    }


def datasets_page(context: QueryContext, asked: RunPageQuery) -> dict[str, Any] | None:
    if asked.run is None:
        return None
    timeline, normal = Timeline(context, "datasets", asked), runs.normal_endings(context, asked.run)
    shown: dict[str, Any] = {"timeline": timeline}
    if not timeline.total.samples:
        return shown
    mixes = [
        {name: own.samples for name, own in column.whole.datasets.items()}
        for column in timeline.columns
    ]
    for mix, column in zip(mixes, timeline.columns, strict=True):
        mix[NO_DATASET] = column.whole.samples - sum(mix.values())
    mix_colours = Palette()
    mix_colours.update(zip(sorted(timeline.datasets), LINE_COLOURS, strict=False))
    mix_chart = timeline.axis.stacked(
        mixes,
        lambda span, name: timeline.link(span, dataset=None if name == NO_DATASET else name),
        mix_colours,
        marks=timeline.marks(),
    )
    masked = Series("masked samples", AMBER, timeline.each(masked_ratio))
    largest_first = sorted(timeline.datasets.items(), key=lambda item: -item[1].samples)
    return shown | {
        "mix": mix_chart if timeline.datasets else None,
        "masked": timeline.axis.lines([masked], timeline.marks(), as_percent=True),
        "table": [
            (name, stats, runs.abnormal_ratio(stats, normal), masked_ratio(stats))
            for name, stats in largest_first
            if asked.dataset in (None, name)
        ],
        "all_samples": timeline.whole.samples,
        **_heat_map(context, timeline, asked, MOST_HEAT_ROWS),
    }


def masked_ratio(stats: Summary) -> float | None:
    return None if stats.masked is None else stats.masked / stats.samples


def _has_notice(finding: Finding, split: str) -> bool:
    """Of the other split, only trouble has one."""
    is_news = finding.level != "ok" or bool(finding.shift or finding.acknowledgement)
    return (is_news and finding.split in (None, split)) or finding.level in ("critical", "warning")


def _with_whole_incident(finding: Finding, shifts: Sequence[Shift]) -> Finding:
    """The history leaves out an incident that has a notice, so its ended shifts belong here."""
    if not (finding.leads and (lead := finding.shift)):
        return finding
    others = (s for s in shifts if s.incident == lead.incident and s != lead)
    return replace(finding, followers=tuple(sorted(others, key=precedence)))


def _rewards(timeline: Timeline) -> dict[str, Chart]:
    """A chart for each dataset, on one scale. Of too many, those that shifted and the largest."""
    marks = {name: timeline.marks("reward", dataset=name) for name in timeline.datasets}
    ranked = sorted(marks, key=lambda name: (-len(marks[name]), -timeline.datasets[name].samples))
    means = {
        name: [column.whole.of_dataset(name).reward_mean for column in timeline.columns]
        for name in sorted(ranked[:MOST_REWARD_CHARTS])
    }
    reach = [mean for own in means.values() for mean in own if mean is not None]
    charts = {}
    for name, own in means.items():
        series = [Series(name, BLUE, own)]
        if chart := timeline.axis.lines(series, marks[name], height=72, reach=reach):
            chart.shrink()
            charts[name] = chart
    return charts


def _heat_map(
    context: QueryContext, timeline: Timeline, asked: RunPageQuery, most: int
) -> dict[str, Any]:
    """Where there are too many datasets, the worst ones are shown."""
    normal = runs.normal_endings(context, asked.run)
    has_endings = runs.abnormal_ratio(timeline.total, normal) is not None
    heat = (
        asked.heat or _telling_measure(context, asked) or ("endings" if has_endings else "reward")
    )
    measures: dict[str, tuple[Callable[[Summary], float | None], tuple[str, ...]]] = {
        "endings": (lambda stats: runs.abnormal_ratio(stats, normal), ("stop_reason", "status")),
        "reward": (attrgetter("reward_mean"), ("reward",)),
        "unscored": (runs.unscored_ratio, ("unscored",)),
    }
    (value_of, signals), is_share = measures[heat], heat != "reward"

    def cell(stats: Summary) -> tuple[float | None, int]:
        return value_of(stats), stats.samples

    rows = {
        name: [cell(column.whole.of_dataset(name)) for column in timeline.columns]
        for name in timeline.datasets
        if asked.dataset in (None, name)
    }

    def badness(name: str) -> float:
        """Over its worst few columns, so that an incident counts as much as a lasting level."""
        values = sorted(v if is_share else -v for v, _ in rows[name] if v is not None)[-5:]
        return sum(values) / len(values) if values else float("-inf")

    worst = sorted(rows, key=badness, reverse=True)[:most]
    return {
        "heat_of": heat,
        "heat_map": timeline.axis.heat_map(
            {name: rows[name] for name in sorted(worst)},
            lambda span, name: timeline.link(span, dataset=name),
            is_share,
            timeline.marks(*signals),
        ),
    }


def _telling_measure(context: QueryContext, asked: RunPageQuery) -> str | None:
    """A dataset that has lost its rewards may end all its samples normally."""
    shifts = runs.shifts_of(context, asked.run or "", asked.split)
    active = [shift for shift in shifts if shift.dataset and shift.end_step is None]
    signals = [own[0].signal for own in incidents(active, asked.dataset)]
    return next((signal for signal in signals if signal in ("reward", "unscored")), None)


def _history(context: QueryContext, asked: RunPageQuery, said: list[Finding]) -> list[Event]:
    """Newest first, without the incidents that have a notice at the top of the page."""
    run = asked.run or ""
    above = {f.shift.incident for f in said if f.shift and f.leads and f.split == asked.split}
    shifts = [s for s in runs.shifts_of(context, run, asked.split) if s.incident not in above]
    events = [Event(resume.step, [], resume.attempt) for resume in context.resumes(run)]
    events += [Event(own[0].start_step, own) for own in incidents(shifts, asked.dataset)]
    return sorted(events, key=lambda event: -event.step)
