"""A step: how its samples ended, where a rise is concentrated, and the samples themselves."""

import math
from itertools import groupby, islice
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from exporter.queries import runs
from exporter.queries.context import QueryContext
from exporter.queries.explain import explain_step
from exporter.queries.parameters import LARGEST_PAGE, SamplesQuery
from exporter.queries.rows import ExplanationRow
from exporter.queries.samples import group_rows, sample_rows, select
from exporter.web import charts

PAGE_SIZE = 100
MOST_DOTS = 2000
MOST_GROUPS = 1024
MOST_ENDINGS = 12


class StepPageQuery(SamplesQuery, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=LARGEST_PAGE)] = PAGE_SIZE


def step_page(context: QueryContext, asked: StepPageQuery) -> dict[str, Any] | None:
    if (step := context.step(asked)) is None:
        return None
    links, number = context.links, step.record.step
    before = context.steps(step.run, asked.split, last=number - 1, highest=1)
    after = context.steps(step.run, asked.split, first=number + 1, lowest=1)
    previous, following = (found[0].step if found else None for found in (before, after))

    def changed(**changes: object) -> str | None:
        """This page with other filters, from its first row."""
        limit = None if asked.limit == PAGE_SIZE else asked.limit
        return links.to(
            "step", **{**asdict(asked), "offset": None, "revision": None, "limit": limit, **changes}
        )

    chosen, row = select(step, asked), runs.step_row(links, step.run, step.record, step.summary)
    # Several trainers record no token counts. The size of a sample's row is the next best length.
    unit = "tokens" if row.response_tokens else "bytes"
    lengths = step.samples.table.numbers["response_length" if row.response_tokens else "length"]
    plotted = chosen[lengths[chosen] >= 0]
    every = max(math.ceil(len(plotted) / MOST_DOTS), 1)
    measured = zip(
        sample_rows(links, step, plotted[::every]), lengths[plotted[::every]].tolist(), strict=True
    )
    normal = context.catalog.config.normal_endings
    shifts = [
        s for s in runs.shifts(context, asked).rows if runs.covers(s, number) and not row.superseded
    ]
    subject = (
        ("stop_reason", asked.reason)
        if asked.reason
        else ("status", asked.status)
        if asked.status
        else (None, None)
    )
    groups = group_rows(step.samples)
    return {
        "step": row,
        "previous": previous,
        "following": following,
        "changed": changed,
        "shifts": shifts,
        "reasons": dict(islice(row.stop_reasons.items(), MOST_ENDINGS)),
        "statuses": dict(islice(row.statuses.items(), MOST_ENDINGS)),
        "explanation": _said_once(explain_step(context, step, *subject)),
        "total": len(chosen),
        "samples": sample_rows(links, step, chosen[asked.offset :][: asked.limit]),
        "scatter": charts.scatter(list(measured), unit, normal, 1120),
        "unit": unit,
        "unmeasured": len(chosen) - len(plotted),
        "every": every,
        "groups": groups[:MOST_GROUPS],
        "group_count": len(groups),
    }


def _said_once(explanation: list[ExplanationRow]) -> list[ExplanationRow]:
    """A reason and the status that goes with it often have the very same explanation."""
    by_findings: dict[tuple[object, ...], list[ExplanationRow]] = {}
    for _, group in groupby(explanation, key=attrgetter("signal", "name")):
        rows = list(group)
        by_findings.setdefault(tuple((row.field, row.value, row.count) for row in rows), rows)
    return [row for rows in by_findings.values() for row in rows]
