"""Links that keep what the user has chosen: the steps shown, the filters, the sort and the page."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar
from urllib.parse import parse_qsl, quote

import numpy as np
from msgspec import Meta
from msgspec.structs import fields, replace

from exporter.queries.context import QueryContext
from exporter.queries.links import Links
from exporter.queries.parameters import (
    FILTERS,
    LARGEST_PAGE,
    FilterQuery,
    Query,
    SamplesQuery,
    SearchQuery,
    parse,
)
from exporter.queries.rows import SampleRow
from exporter.queries.samples import sample_rows, selection
from exporter.queries.search import cursor_at, search

PAGE_SIZE = 100
Limit = Annotated[int, Meta(ge=1, le=LARGEST_PAGE)]


class StepPageQuery(SamplesQuery, frozen=True):
    """Chooses one page of a step's table of samples, by default the newest step's."""

    NEEDS: ClassVar[tuple[str, ...]] = ("run",)

    limit: Limit = PAGE_SIZE


class SearchPageQuery(SearchQuery, frozen=True):
    """Chooses one page of a search's hits."""

    limit: Limit = PAGE_SIZE


ListQuery = StepPageQuery | SearchPageQuery


def chosen(asked: Query) -> dict[str, Any]:
    """The parameters that a link to the same view needs."""
    return {
        field.name: getattr(asked, field.name)
        for field in fields(asked)
        if getattr(asked, field.name) != field.default or field.name == "split"
    }


def filters_in(asked: FilterQuery) -> dict[str, Any]:
    return {name: value for name, value in chosen(asked).items() if name in FILTERS}


def changed(links: Links, page: str, asked: Query, /, **changes: object) -> str | None:
    """The same view with other parameters, from its first row."""
    start = dict.fromkeys(("offset", "cursor", "revision"))
    return links.to(page, **chosen(asked) | start | changes)


def in_list(
    rows: Iterable[SampleRow], asked: ListQuery, first: int | None = None, total: int | None = None
) -> None:
    """Makes each row's link name the list, and its place in it if the first row's is given."""
    page, implied = ("search", ()) if isinstance(asked, SearchPageQuery) else ("step", ("step",))
    own = chosen(asked) | dict.fromkeys(("run", "split", "revision", *implied))
    listed = quote(f"{Links('').to(page, **own)}".removeprefix("/"), safe="")
    for n, row in enumerate(rows):
        place = "" if first is None else f"&nth={first + n}&of={total}"
        row.url = f"{row.url}&list={listed}{place}"


def list_of(listed: str | None, run: str, split: str, step: int) -> ListQuery | None:
    """The list that `in_list` has named in the link to a sample of this step."""
    page, _, query = (listed or "").partition("?")
    pairs = [*parse_qsl(query), ("run", run), ("split", split)]
    if page == "step":
        return parse([*pairs, ("step", str(step))], StepPageQuery)
    return parse(pairs, SearchPageQuery) if page == "search" else None


def row_in(links: Links, listed: ListQuery, sample: SampleRow) -> str:
    """The link back to a sample's row in its list."""
    page = "search" if isinstance(listed, SearchPageQuery) else "step"
    row = f"{sample.step}-{sample.sample_index}-{sample.sample_occurrence}"
    return f"{links.to(page, **chosen(listed))}#row-{row}"


def beside(context: QueryContext, listed: ListQuery, sample: SampleRow, by: int) -> str:
    """The link to the next or previous sample of a list. Where there is none, to the list."""
    shared = {name: getattr(listed, name) for name in ("run", "split", *FILTERS)}
    in_step = (
        listed if isinstance(listed, StepPageQuery) else StepPageQuery(step=sample.step, **shared)
    )
    step = context.step(in_step)
    assert step
    position = step.samples.row_of(sample.sample_index, sample.sample_occurrence) or 0
    rows: Sequence[SampleRow] = []
    if isinstance(listed, SearchPageQuery) and by > 0:
        rest = search(context, replace(listed, cursor=cursor_at(step, position + 1), limit=1))
        in_list(rows := rest.rows, listed)
        if not rows and rest.next:
            return f"{changed(context.links, 'search', listed, cursor=rest.next)}"
    else:
        positions = selection(context, step, in_step)
        nths = np.flatnonzero(positions == position) + by
        for nth in nths[(nths >= 0) & (nths < len(positions))].tolist():
            rows = sample_rows(context.links, step, [positions[nth]])
            if isinstance(listed, SearchPageQuery):
                in_list(rows, listed)
            else:
                # The way back leads to the page of the list that has this sample.
                offset = max(nth - (nth - listed.offset) % listed.limit, 0)
                in_list(rows, replace(listed, offset=offset), nth + 1, len(positions))
    return f"{rows[0].url}" if rows else row_in(context.links, listed, sample)
