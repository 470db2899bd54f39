"""What can be asked. A missing run, step or index selects nothing."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Annotated, Literal, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, inspect

from exporter.layouts.places import Split

LARGEST_PAGE = 10_000
_WHOLE_NUMBER = re.compile("-?[0-9]{1,30}")

Integer = Annotated[int, Meta(ge=1 - 2**63, le=2**63 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Sort = Literal[
    "sample_index", "-sample_index",
    "sample_occurrence", "-sample_occurrence",
    "group_index", "-group_index",
    "stop_reason", "-stop_reason",
    "stop_detail", "-stop_detail",
    "status", "-status",
    "turns", "-turns",
    "reward", "-reward",
    "response_length", "-response_length",
    "dataset", "-dataset",
    "preview", "-preview",
]  # fmt: skip
Ending = Literal["stop_reason", "status"]


class BadParameter(Exception):
    pass


class NotFound(Exception):
    pass


class Query(msgspec.Struct, frozen=True):
    pass


class RunQuery(Query, frozen=True):
    run: str | None = None
    split: Split = "train"


class StepsQuery(RunQuery, frozen=True):
    step: Natural | None = None
    """Only this one."""


class RatiosQuery(StepsQuery, frozen=True):
    signal: Ending = "stop_reason"


class StepQuery(RunQuery, frozen=True):
    step: Natural | None = None
    revision: Natural | None = None


class ExplainQuery(StepQuery, frozen=True):
    signal: Literal["stop_reason", "status", "turns"] | None = None
    name: str | None = None


class SamplesQuery(StepQuery, frozen=True):
    reason: str | None = None
    status: str | None = None
    group: Integer | None = None
    sort: Sort | None = None
    limit: Annotated[int, Meta(ge=0, le=LARGEST_PAGE)] = 500
    offset: Natural = 0


class SampleQuery(StepQuery, frozen=True):
    sample_index: Integer | None = None
    occurrence: Natural = 0
    id: str | None = None
    """If given, it alone decides which sample of the step is meant."""


class TextQuery(SampleQuery, frozen=True):
    max_chars: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None


class TokensQuery(SampleQuery, frozen=True):
    start: Natural | None = None
    end: Natural | None = None


P = TypeVar("P", bound=Query)


def parameters_of(answer: Callable[..., object]) -> type[Query]:
    """The type of a query's second argument, which follows the context."""
    shape: type[Query] = list(get_type_hints(answer).values())[1]
    return shape


def parse(pairs: Iterable[tuple[str, str]], shape: type[P]) -> P:
    """An empty parameter is an absent one, as a dashboard with blank variables needs."""
    expected = _kinds(shape)
    given = {name: text for name, text in pairs if text and name in expected}
    return shape(**{name: _parsed(name, text, expected[name]) for name, text in given.items()})


@cache
def _kinds(shape: type) -> dict[str, inspect.Type]:
    described = inspect.type_info(shape)
    assert isinstance(described, inspect.StructType)
    return {field.name: field.type for field in described.fields}


def _parsed(name: str, text: str, kind: inspect.Type) -> int | str:
    if isinstance(kind, inspect.UnionType):
        kind = next(each for each in kind.types if not isinstance(each, inspect.NoneType))
    if isinstance(kind, inspect.LiteralType) and text not in kind.values:
        raise BadParameter(
            f"{name}={text[:80]}: expected one of {', '.join(map(str, kind.values))}"
        )
    if not isinstance(kind, inspect.IntType):
        return text
    if not _WHOLE_NUMBER.fullmatch(text):
        raise BadParameter(f"{name}={text[:80]}: expected a whole number")
    assert kind.ge is not None
    assert kind.le is not None
    if not kind.ge <= (number := int(text)) <= kind.le:
        bound = f">= {kind.ge}" if number < kind.ge else f"<= {kind.le}"
        raise BadParameter(f"{name}={text}: expected a whole number {bound}")
    return number
