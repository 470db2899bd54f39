"""Several runs, overlaid by step."""

from bisect import bisect_right
from collections.abc import Callable, Container
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from exporter.ledger.records import Step
from exporter.queries import runs, wording
from exporter.queries.context import QueryContext
from exporter.queries.parameters import CompareQuery, StepsQuery
from exporter.signals.step import UNKNOWN
from exporter.signals.summary import Summary
from exporter.status.snapshots import RunSnapshot
from exporter.web.charts import LINE_COLOURS, Chart, Series, Span, StepAxis
from exporter.web.pages import timeline
from exporter.web.pages.navigation import changed

Measure = Callable[[Summary, Container[str]], float | None]
"""Of some samples, given the normal endings of their run."""


class ComparePageQuery(CompareQuery, frozen=True):
    """A run that is named alone is compared with the one that is most like it."""

    reason: tuple[str, ...] = ()
    status: tuple[str, ...] = ()
    """Each of these endings gets a chart of its own."""


class Curve(NamedTuple):
    """One run. Columns are known by the lowest step number that they may hold."""

    name: str
    normal: Container[str]
    steps: dict[int, list[Step]]
    columns: dict[int, Summary]
    whole: Summary
    """Of the steps that all runs have, or else of its own. It has all datasets."""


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
    wanted = _names(asked, choices)
    colours = dict(zip(wanted, LINE_COLOURS, strict=False))
    steps = {
        name: context.steps(name, asked.split, asked.from_step, asked.to_step, superseded=False)
        for name in colours
    }
    numbers = [{step.step for step in own} for own in steps.values()]
    shared, drawn = set.intersection(*numbers or [set()]), set[int]().union(*numbers)
    ends = (min(shared), max(shared)) if shared else None
    everything = len(drawn)
    if ends and asked.from_step is None and asked.to_step is None:
        drawn = {number for number in drawn if ends[0] <= number <= ends[1]}
        steps = {name: [step for step in own if step.step in drawn] for name, own in steps.items()}
    size = timeline.column_size(drawn)
    curves = _curves(context, steps, size, shared, asked.dataset)
    columns = sorted({start for curve in curves for start in curve.steps})
    axis = StepAxis([_span(context, asked, curves, start) for start in columns])
    totals = [curve.whole.of_dataset(asked.dataset) for curve in curves]

    def compared(title: str, field: str | None, measure: Measure, is_share: bool) -> Comparison:
        series = [
            Series(
                c.name,
                colours[c.name],
                [measure(c.columns.get(n, Summary()), c.normal) for n in columns],
            )
            for c in curves
        ]
        means = map(measure, totals, [curve.normal for curve in curves])
        shown = list(map(wording.percent if is_share else wording.number, means))
        return Comparison(
            title, axis.lines(series, as_percent=is_share, join_gaps=True), shown, field
        )

    return {
        # The page belongs to the first run.
        "asked": StepsQuery(next(iter(colours), None), asked.split, dataset=asked.dataset),
        "query": asked,
        "choices": [view.name for view in choices],
        "run_colours": colours,
        "left_out": wanted[len(colours) :],
        "being_read": [view.name for view in views if view.name in colours and not view.caught_up],
        "size": size,
        "recorded": {name: total.recorded for name, total in zip(colours, totals, strict=True)},
        "comparisons": [compared(*each) for each in _measures(asked, totals)] if columns else [],
        "shared": ends and (*ends, len(shared)),
        "all_steps": len(drawn) < everything
        and changed(context.links, "compare", asked, from_step=0),
        "reasons": sorted({name for total in totals for name in total.stop_reasons} - {UNKNOWN}),
        "statuses": sorted({name for total in totals for name in total.statuses} - {UNKNOWN}),
        "datasets": sorted({name for curve in curves for name in curve.whole.datasets}),
    }


def _measures(
    asked: ComparePageQuery, totals: list[Summary]
) -> list[tuple[str, str | None, Measure, bool]]:
    """Each has its title, the field that it needs, and whether it is a share."""
    endings = [("stop_reason", name) for name in asked.reason]
    endings += [("status", name) for name in asked.status]
    # Like is compared with like: statuses stand in for reasons in all runs, or in none.
    with_reasons = sum(total.with_stop_reason > 0 for total in totals)
    by_status = sum(total.with_status > 0 for total in totals) > with_reasons
    ending = "status" if by_status else "stop_reason"
    units = [u for u in ("tokens", "characters") if any(t.of("length", u) for t in totals)]
    return [
        *(
            (
                f"status {name}" if field == "status" else name,
                field,
                partial(_share, field, name),
                True,
            )
            for field, name in endings
        ),
        ("Mean reward", "reward", lambda stats, _: stats.reward_mean, False),
        (
            f"Abnormal {'statuses' if by_status else 'endings'}",
            ending,
            partial(_share, ending, None),
            True,
        ),
        ("Mean turns", "turns", lambda stats, _: stats.mean("turns"), False),
        *((f"Mean {unit}", None, partial(_length, unit), False) for unit in units),
        ("Flat groups", None, lambda stats, _: stats.flat_group_ratio, True),
    ]


def _names(asked: ComparePageQuery, choices: list[RunSnapshot]) -> list[str]:
    names = list(dict.fromkeys(asked.run)) or [view.name for view in choices[:1]]
    own = next((view for view in choices if [view.name] == names), None)
    if own is None:
        return names

    def likeness(other: RunSnapshot) -> tuple[int, bool, int]:
        ours, theirs = (view.splits[asked.split].datasets.keys() for view in (own, other))
        return len(ours & theirs), other.layout == own.layout, other.id

    others = sorted((view for view in choices if view is not own), key=likeness)
    return names + [view.name for view in others[-1:]]


def _curves(
    context: QueryContext,
    steps: dict[str, list[Step]],
    size: int,
    shared: set[int],
    dataset: str | None,
) -> list[Curve]:
    """A column also ends where a run begins or ends, so that its points are of the same steps."""
    edges = sorted(
        {0, *(n for own in steps.values() if own for n in (own[0].step, own[-1].step + 1))}
    )

    def column_of(step: Step) -> int:
        return max(step.step - step.step % size, edges[bisect_right(edges, step.step) - 1])

    curves = []
    for name, own in steps.items():
        columns = {start: list(some) for start, some in groupby(own, column_of)}
        pooled = {n: context.pools.of(some).of_dataset(dataset) for n, some in columns.items()}
        whole = context.pools.of([step for step in own if step.step in shared] or own)
        curves.append(Curve(name, runs.normal_endings(context, name), columns, pooled, whole))
    return curves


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


def _length(unit: str, stats: Summary, _: Container[str]) -> float | None:
    return sums.mean if (sums := stats.of("length", unit)) else None


def _share(field: str, name: str | None, stats: Summary, normal: Container[str]) -> float | None:
    """Of one ending, or of all abnormal ones, among the samples that record the field."""
    counts = stats.statuses if field == "status" else stats.stop_reasons
    abnormal = (each for each in counts if each != UNKNOWN and each not in normal)
    return runs.share_of([name] if name else abnormal, counts, normal)
