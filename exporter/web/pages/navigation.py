"""Links that keep what the user has chosen: the steps shown, the filters, the sort and the page."""

import time
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar
from urllib.parse import parse_qsl, quote

import numpy as np
from msgspec import Meta
from msgspec.structs import fields, replace

from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import Positions
from exporter.queries.links import Links
from exporter.queries.parameters import (
    FILTERS,
    LARGEST_PAGE,
    FilterQuery,
    Query,
    SamplesQuery,
    SearchQuery,
    StepQuery,
    parse,
)
from exporter.queries.rows import SampleRow
from exporter.queries.samples import sample_rows, selection
from exporter.queries.search import count_hits, cursor_at, search

PAGE_SIZE = 100
COUNTING_SECONDS = 0.5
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
        place = "" if first is None else f"&nth={first + n}" + (f"&of={total}" if total else "")
        row.url = with_more(row.url, f"list={listed}{place}")


def with_more(url: str | None, parameters: str) -> str:
    address, mark, fragment = (url or "").partition("#")
    return f"{address}&{parameters}{mark}{fragment}"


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
    """The link to the next or previous sample of a list. Where there is none, to the list.

    The way back from there leads to the page of the list that has that sample.
    """
    if isinstance(listed, SearchPageQuery):
        return _beside_in_search(context, listed, sample, by)
    step, positions = _selected(context, listed, sample.step)
    nths = np.flatnonzero(positions == _position(step, sample)) + by
    for nth in nths[(nths >= 0) & (nths < len(positions))].tolist():
        rows = sample_rows(context.links, step, [positions[nth]], listed)
        offset = max(nth - (nth - listed.offset) % listed.limit, 0)
        in_list(rows, replace(listed, offset=offset), nth + 1, len(positions))
        return f"{rows[0].url}"
    return row_in(context.links, listed, sample)


class Hits:
    """The hits of a search as one numbered list, as far down as they have been counted."""

    def __init__(self, context: QueryContext, asked: SearchPageQuery, seconds: float) -> None:
        self._context, self._asked = context, asked
        self.counted = count_hits(context, asked, time.monotonic() + seconds)

    def rank(self, number: int, position: int) -> int | None:
        """How many hits come before this place. None if they have not all been counted."""
        steps = self.counted.hits
        if not steps or (self.counted.next and steps[-1].step > number):
            return None
        earlier = sum(step.hits for step in steps if step.step > number)
        if position and any(step.step == number and step.hits for step in steps):
            positions = _selected(self._context, self._asked, number)[1]
            earlier += int(np.searchsorted(positions, position))
        return earlier

    def place(self, rank: int) -> tuple[OpenStep, int] | None:
        for counted in self.counted.hits if rank >= 0 else ():
            if rank < counted.hits:
                step, positions = _selected(self._context, self._asked, counted.step)
                return (step, int(positions[rank])) if rank < len(positions) else None
            rank -= counted.hits
        return None

    def cursor(self, rank: int) -> str | None:
        """Of the page that starts with this hit."""
        return cursor_at(*place) if rank > 0 and (place := self.place(rank)) else None


def _beside_in_search(
    context: QueryContext, listed: SearchPageQuery, sample: SampleRow, by: int
) -> str:
    step = context.step(StepQuery(listed.run, listed.split, sample.step))
    assert step
    position = _position(step, sample)
    hits = Hits(context, listed, COUNTING_SECONDS)
    rank = hits.rank(sample.step, position)
    if rank is not None and (place := hits.place(rank := rank + by)):
        rows = sample_rows(context.links, place[0], [place[1]], listed)
        page = replace(listed, cursor=hits.cursor(rank - rank % listed.limit))
        in_list(rows, page, rank + 1, None if hits.counted.next else hits.counted.total)
        return f"{rows[0].url}"
    if by > 0 and hits.counted.next:
        # Beyond what has been counted, the list goes on from this sample.
        rest = replace(listed, cursor=cursor_at(step, position + 1))
        found = search(context, replace(rest, limit=1))
        in_list(found.rows, rest)
        if found.rows or found.next:
            older = changed(context.links, "search", listed, cursor=found.next)
            return f"{found.rows[0].url if found.rows else older}"
    return row_in(context.links, listed, sample)


def _selected(context: QueryContext, listed: ListQuery, number: int) -> tuple[OpenStep, Positions]:
    if isinstance(listed, SearchPageQuery):
        shared = {name: getattr(listed, name) for name in ("run", "split", *FILTERS)}
        listed = StepPageQuery(step=number, **shared)
    step = context.step(listed)
    assert step
    return step, selection(context, step, listed, skips_unread=True)[0]


def _position(step: OpenStep, sample: SampleRow) -> int:
    return step.samples.row_of(sample.sample_index, sample.sample_occurrence) or 0
