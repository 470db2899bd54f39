"""A step: how its samples ended, where a shift is concentrated, and the samples themselves."""

from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec.structs import replace

from exporter.colours import Palette
from exporter.detect.shift import Shift
from exporter.queries import runs
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.explain import STILL_COMPARING, explain
from exporter.queries.filters import Positions, candidates
from exporter.queries.parameters import ExplainQuery, FilterQuery
from exporter.queries.rows import ExplanationRow
from exporter.queries.samples import group_rows, sample_rows, selection
from exporter.web import charts
from exporter.web.pages.common import incidents, palette_of
from exporter.web.pages.navigation import StepPageQuery, in_list

MOST_DOTS = 1000
MOST_GROUPS = 256
# The comparison goes on, and the page has it when it is next refreshed.
TEXT_SECONDS = 2.5


def step_page(context: QueryContext, asked: StepPageQuery) -> dict[str, Any] | None:
    if asked.run and asked.step is None:
        newest = context.steps(asked.run, asked.split, superseded=False, highest=1)
        asked = replace(asked, step=newest[0].step) if newest else asked
    if (step := context.step(asked)) is None:
        return None
    run, number, stats = (
        step.run,
        step.record.step,
        step.summary.stats.of_dataset(asked.one_dataset),
    )
    before = context.steps(run, asked.split, last=number - 1, highest=1) if number else []
    after = context.steps(run, asked.split, first=number + 1, lowest=1)
    normal = runs.normal_endings(context, run)
    colours = palette_of(context, run)

    shifts = [
        shift
        for shift in runs.shifts_of(context, run, asked.split)
        if runs.covers(shift, number) and not step.record.superseded
    ]
    by_incident = incidents(shifts, asked.one_dataset)
    chosen, matches = selection(context, step, asked)
    listed = sample_rows(context.links, step, chosen[asked.offset :][: asked.limit], asked, matches)
    in_list(listed, asked, asked.offset + 1, len(chosen))
    explanation = explain(context, _subject(asked), TEXT_SECONDS)
    datasets = [
        (name, own, runs.abnormal_ratio(own, normal))
        for name, own in step.summary.stats.datasets.items()
    ]
    grouped = step.samples
    if asked.dataset:
        grouped = grouped.take(candidates(context, step, FilterQuery(dataset=asked.dataset))[0])
    return {
        "asked": asked,
        "colours": colours,
        "step": step.record,
        "stats": stats,
        "whole": step.summary.stats,
        "datasets": sorted(datasets, key=lambda row: -(row[2] or 0)),
        "previous": before[0].step if before else None,
        "following": after[0].step if after else None,
        "incidents": [(own[0], own[1:]) for own in by_incident],
        "explanations": _explanations(explanation.rows, [own[0] for own in by_incident]),
        "left_out": explanation.left_out or [],
        "is_comparing": any(each.why == STILL_COMPARING for each in explanation.left_out or ()),
        "total": len(chosen),
        "samples": listed,
        "groups": group_rows(grouped, MOST_GROUPS),
        "group_count": sum(name is not None for name in grouped.groups.names),
        **_scatter(context, step, asked, chosen, colours),
    }


def _subject(asked: StepPageQuery) -> ExplainQuery:
    """The ending that the table is narrowed to, or else every shift that covers the step."""
    of_step = ExplainQuery(asked.run, asked.split, asked.step, dataset=asked.one_dataset)
    if len(asked.reason) == 1:
        return replace(of_step, signal="stop_reason", name=asked.reason[0])
    if len(asked.status) == 1:
        return replace(of_step, signal="status", name=asked.status[0])
    return of_step


def _explanations(
    explanation: list[ExplanationRow], leads: list[Shift]
) -> tuple[list[list[ExplanationRow]], list[list[ExplanationRow]]]:
    """Those of the shifts that lead an incident, and the others, which are a click away."""
    subject = attrgetter("signal", "name", "dataset")
    rank = {subject(shift): n for n, shift in enumerate(leads)}
    ranked = sorted(explanation, key=lambda row: rank.get(subject(row), len(rank)))
    # A reason and the status that goes with it often have the very same explanation.
    by_findings: dict[tuple[object, ...], list[ExplanationRow]] = {}
    for _, group in groupby(ranked, subject):
        rows = list(group)
        by_findings.setdefault(tuple((row.field, row.value, row.count) for row in rows), rows)
    distinct = list(by_findings.values())
    leading = max(sum(subject(rows[0]) in rank for rows in distinct), 1)
    return distinct[:leading], distinct[leading:]


def _scatter(
    context: QueryContext, step: OpenStep, asked: StepPageQuery, chosen: Positions, colours: Palette
) -> dict[str, Any]:
    numbers = step.samples.table.numbers
    # Several trainers record no token counts, and a failed sample may have no text either.
    if (numbers["response_length"] >= 0).any():
        unit, lengths = "tokens", numbers["response_length"]
    elif (numbers["characters"] >= 0).all():
        unit, lengths = "characters", numbers["characters"]
    else:
        unit, lengths = "bytes", numbers["length"]
    with_length = chosen[lengths[chosen] >= 0]
    plotted = _rare_endings_first(step, with_length)[:MOST_DOTS]
    rows = sample_rows(context.links, step, plotted, asked)
    in_list(rows, asked)
    measured = list(zip(rows, lengths[plotted].tolist(), strict=True))
    return {
        "scatter": charts.scatter(measured, unit, colours),
        "unit": unit,
        "measured": len(with_length),
    }


def _rare_endings_first(step: OpenStep, positions: Positions) -> Positions:
    """One sample of each ending in turn, so that thinning takes from the commonest endings only."""
    # Trainers write the samples of a dataset together, so the first ones are no fair sample.
    shuffled = np.random.default_rng(0).permutation(positions)
    endings = step.samples.stop_reasons.codes[shuffled]
    order = np.argsort(endings, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(endings[order], endings[order])
    return shuffled[order[np.argsort(turn, kind="stable")]]
