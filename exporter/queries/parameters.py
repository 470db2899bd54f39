"""What can be asked. A missing run, step or index selects nothing."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from exporter.layouts.places import Split

LARGEST_PAGE = 10_000
SORTABLE = (
    *("sample_index", "sample_occurrence", "group_index", "stop_reason", "stop_detail", "status"),
    *("turns", "reward", "response_length", "dataset", "preview"),
)

Integer = Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Sort = Annotated[str, Meta(pattern=f"^-?({'|'.join(SORTABLE)})$")]
Ending = Literal["stop_reason", "status"]


class BadParameter(Exception):
    pass


class NotFound(Exception):
    pass


class Nothing(msgspec.Struct, frozen=True):
    pass


class OfRun(Nothing, frozen=True):
    run: str | None = None
    split: Split = "train"


class OfSteps(OfRun, frozen=True):
    step: Natural | None = None
    """Only this one."""


class OfRatios(OfSteps, frozen=True):
    signal: Ending = "stop_reason"


class OfStep(OfRun, frozen=True):
    step: Natural | None = None
    revision: Natural | None = None


class OfShift(OfStep, frozen=True):
    signal: Literal["stop_reason", "status", "turns"] | None = None
    name: str | None = None


class OfSamples(OfStep, frozen=True):
    reason: str | None = None
    status: str | None = None
    group: Integer | None = None
    sort: Sort | None = None
    limit: Annotated[int, Meta(ge=0, le=LARGEST_PAGE)] = 500
    offset: Natural = 0


class OfSample(OfStep, frozen=True):
    sample_index: Integer | None = None
    occurrence: Natural = 0


class OfText(OfSample, frozen=True):
    max_chars: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None


class OfTokens(OfSample, frozen=True):
    start: Natural | None = None
    end: Natural | None = None


P = TypeVar("P", bound=Nothing)


def parse(pairs: Iterable[tuple[str, str]], shape: type[P]) -> P:
    """An empty parameter is an absent one, as a dashboard with blank variables needs."""
    given = {name: value for name, value in pairs if value}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        cause, _, name = str(error).removesuffix("`").rpartition(" - at `$.")
        raise BadParameter(f"{name}={given.get(name, '')[:80]}: {_expected(name, cause)}") from None


def _expected(name: str, cause: str) -> str:
    choices = {"split": ("train", "eval"), "signal": ("stop_reason", "status"), "sort": SORTABLE}
    if name in choices:
        return f"expected one of {', '.join(choices[name])}" + (
            ", with - to descend" * (name == "sort")
        )
    bound = cause.partition("`int` ")[2]
    return f"expected a whole number {bound}".rstrip()
