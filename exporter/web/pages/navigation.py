"""Links that keep what the user has chosen: the steps shown, the filters, the sort and the page."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import fields

from exporter.queries.links import Links
from exporter.queries.parameters import (
    FILTERS,
    LARGEST_PAGE,
    FilterQuery,
    Query,
    SamplesQuery,
    SearchQuery,
)
from exporter.queries.rows import SampleRow

PAGE_SIZE = 100
Limit = Annotated[int, Meta(ge=1, le=LARGEST_PAGE)]


class StepPageQuery(SamplesQuery, frozen=True):
    """Chooses one page of a step's table of samples."""

    limit: Limit = PAGE_SIZE


class SearchPageQuery(SearchQuery, frozen=True):
    """Chooses one page of a search's hits."""

    limit: Limit = PAGE_SIZE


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


def with_way_back(rows: Iterable[SampleRow], asked: StepPageQuery | SearchPageQuery) -> None:
    """Makes the link of each row name the list that it was opened from."""
    is_search = isinstance(asked, SearchPageQuery)
    implied = dict.fromkeys(("run", "split", "revision", "step" if not is_search else "run"))
    relative = Links("")
    listed = relative.to("search" if is_search else "step", **chosen(asked) | implied) or ""
    parameter = (relative.to("", list=listed.removeprefix("/")) or "").removeprefix("/?")
    for row in rows:
        row.url = f"{row.url}&{parameter}"
