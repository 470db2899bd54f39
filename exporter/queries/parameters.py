"""The parameters of each query. A query without its run, step or index selects nothing."""

import keyword
import math
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, inspect

from exporter.signals.conversation import Part
from exporter.text import shortened
from exporter.trainers.places import Split
from exporter.transcripts.matching import Wanted

LARGEST_PAGE = 10_000
LATEST = "latest"
"""As the value of `step`, it stands for the run's current step."""

Integer = Annotated[int, Meta(ge=1 - 2**63, le=2**63 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
PageSize = Annotated[int, Meta(ge=0, le=LARGEST_PAGE)]
KeyValue = Annotated[str, Meta(pattern="^[^=]+=", description="key=value")]
Cursor = Annotated[
    str,
    Meta(
        pattern=r"^[0-9]{1,19}\.[0-9]{1,18}\.[0-9]{1,18}$",
        description="the `next` of an earlier answer",
    ),
]
Sort = Annotated[str, Meta(description="a column or a signal, after a `-` for the highest first")]
TaskSort = Literal[
    "task", "-task",
    "dataset", "-dataset",
    "steps", "-steps",
    "samples", "-samples",
    "reward_mean", "-reward_mean",
    "reward_change", "-reward_change",
    "abnormal_ratio", "-abnormal_ratio",
    "last_step", "-last_step",
    "change_step", "-change_step",
]  # fmt: skip
Trend = Literal["never_succeeded", "regressed", "always_solved", "newly_solved", "broken"]


class BadParameter(Exception):
    """A parameter has a value that the query does not accept."""


class NotFound(Exception):
    """There is no such run, step or sample."""


class Query(msgspec.Struct, frozen=True):
    """A query without parameters, and the base of all others."""


class RunQuery(Query, frozen=True):
    """Names one split of a run."""

    run: str | None = None
    split: Split = "train"


class StepsQuery(RunQuery, frozen=True):
    """Names a range of steps. Both ends are included."""

    step: Natural | None = None
    """Only this one."""
    from_step: Natural | None = None
    to_step: Natural | None = None
    last: Positive | None = None
    """Only this many of the highest steps in the range."""
    dataset: str | None = None


class RatiosQuery(StepsQuery, frozen=True):
    """Chooses which ending is counted in a range of steps."""

    signal: Literal["stop_reason", "status", "episode_stop_reason"] = "stop_reason"


class CompareQuery(Query, frozen=True):
    """Names one split of several runs, and a range of steps."""

    run: tuple[str, ...] = ()
    split: Split = "train"
    from_step: Natural | None = None
    to_step: Natural | None = None
    dataset: str | None = None


class TaskQuery(StepsQuery, frozen=True):
    """Names one task in a range of steps."""

    task: str | None = None


class TasksQuery(StepsQuery, frozen=True):
    """Chooses and orders the tasks of a range of steps."""

    trend: Trend | None = None
    success: Finite | None = None
    """The lowest reward that counts as a success, if not the middle of the dataset's range."""
    sort: TaskSort = "reward_mean"
    limit: PageSize = 500
    offset: Natural = 0


class StepQuery(RunQuery, frozen=True):
    """Names one step, and optionally the revision that it must still have."""

    step: Natural | None = None
    revision: Natural | None = None


class ExplainQuery(StepQuery, frozen=True):
    """Names what to explain in a step. By default that is every shift that covers the step."""

    signal: str | None = None
    name: str | None = None
    dataset: str | None = None


class ChangesQuery(RunQuery, frozen=True):
    """Names the two ranges whose text is compared: by default the latest steps, and the rest."""

    dataset: str | None = None
    from_step: Natural | None = None
    to_step: Natural | None = None
    baseline_from: Natural | None = None
    baseline_to: Natural | None = None
    baseline_run: str | None = None
    in_: tuple[Part, ...] = msgspec.field(default=(), name="in")
    """By default every part but the prompt."""


class FilterQuery(StepQuery, frozen=True):
    """The filters of /samples, /search and /export. A sample must pass each, by any value."""

    NEEDS: ClassVar[tuple[str, ...]] = ("run",)
    """With a filter and without these, an empty answer would read as "no sample matches"."""

    reason: tuple[str, ...] = ()
    status: tuple[str, ...] = ()
    abnormal: bool | None = None
    """Whether its stop reason, or its status if it has none, is not a normal ending."""
    group: tuple[Integer, ...] = ()
    dataset: tuple[str, ...] = ()
    task: tuple[str, ...] = ()
    meta: tuple[KeyValue, ...] = ()
    """Each key is a filter of its own."""
    detail: tuple[str, ...] = ()
    """Text in the stop detail or the error."""
    cause: tuple[str, ...] = ()
    """A folded error text, exactly as /explain gives it."""
    reward_min: Finite | None = None
    reward_max: Finite | None = None
    scored: bool | None = None
    trained: bool | None = None
    flat: bool | None = None
    """Whether the sample's group is flat."""
    where: tuple[str, ...] = ()
    """A signal's name, or a comparison such as `tool_calls>4`. Each must hold."""
    q: tuple[str, ...] = ()
    """Text anywhere in the sample, or in the parts that `in` names."""
    in_: tuple[Part, ...] = msgspec.field(default=(), name="in")
    regex: bool = False
    case: bool = True

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.q, self.in_, self.regex, self.case) if self.q else Wanted()

    @property
    def one_dataset(self) -> str | None:
        return self.dataset[0] if len(self.dataset) == 1 else None


FILTERS = FilterQuery.__struct_fields__[len(StepQuery.__struct_fields__) :]


class SamplesQuery(FilterQuery, frozen=True):
    """Chooses one page of a step's samples."""

    NEEDS: ClassVar[tuple[str, ...]] = ("run", "step")

    sort: Sort | None = None
    limit: PageSize = 500
    offset: Natural = 0


class SpanQuery(FilterQuery, frozen=True):
    """Applies the filters to a range of steps."""

    from_step: Natural | None = None
    to_step: Natural | None = None
    cursor: Cursor | None = None


class SearchQuery(SpanQuery, frozen=True):
    """Chooses one page of the samples of many steps, or without a run the newest of each run."""

    NEEDS: ClassVar[tuple[str, ...]] = ()

    limit: PageSize = 100


class ExportQuery(SpanQuery, frozen=True):
    """Chooses the samples of many steps, by default all that pass the filters."""

    sort: Sort | None = None
    """Of the samples of each step."""
    limit: Natural | None = None


class SampleQuery(StepQuery, frozen=True):
    """Names one sample."""

    sample_index: Integer | None = None
    occurrence: Natural = 0
    id: str | None = None
    """If given, it alone decides which sample of the step is meant."""


class TextQuery(SampleQuery, frozen=True):
    """Names one sample, and how much of each of its texts is wanted."""

    max_chars: Positive | None = None


class TokensQuery(SampleQuery, frozen=True):
    """Names a window of one sample's tokens."""

    start: Natural | None = None
    end: Natural | None = None


P = TypeVar("P", bound=Query)
Pairs = Iterable[tuple[str, str]]

# People write 007 and .5, but msgspec reads numbers as JSON does.
_NUMBER_START = re.compile(r"^(-?)(?:0+(?=[0-9])|(\.))")
_RANGES = (("from_step", "to_step"), ("reward_min", "reward_max"), ("baseline_from", "baseline_to"))


def parameters_of(answer: Callable[..., object]) -> type[Query]:
    """The type of a query's second argument, which follows the context."""
    shape: type[Query] = list(get_type_hints(answer).values())[1]
    return shape


def parse(pairs: Pairs, shape: type[P]) -> P:
    """Values are trimmed, and an empty one is absent, as a dashboard with blank variables needs."""
    kinds, values = _kinds(shape), dict[str, Any]()
    for name, given in pairs:
        # A run is named after its folder, whose name may really end in a space.
        text = given if name in ("run", "baseline_run") else given.strip()
        if text and name in kinds:
            value, name = _converted(shape, name, text), _attribute(name)
            if isinstance(value, tuple):
                value = tuple(dict.fromkeys(values.get(name, ()) + value))
            elif name in FilterQuery.__struct_fields__ and values.get(name, value) != value:
                raise BadParameter(f"{name}={shortened(text, 80)}: only one is accepted here")
            values[name] = value
    for low, high in _RANGES:
        if values.get(low, -math.inf) > values.get(high, math.inf):
            raise BadParameter(f"{low}={values[low]} is above the range's end, {values[high]}")
    if issubclass(shape, FilterQuery) and not values.keys().isdisjoint((*FILTERS, *_RANGES[0])):
        for name in (name for name in shape.NEEDS if name not in values):
            raise BadParameter(f"`{name}` is missing, so there are no samples to filter")
    asked = shape(**values)
    if (wanted := getattr(asked, "wanted", None)) and wanted.texts:
        try:
            wanted.check()
        except ValueError as error:
            raise BadParameter(f"q={shortened(wanted.texts[0], 80)}: {error}") from None
    return asked


def unknown_names(pairs: Pairs, shape: type[Query]) -> list[str]:
    """The parameters that have a value, and that the query ignores."""
    return sorted({name for name, text in pairs if text.strip() and name not in _kinds(shape)})


def step_range(asked: StepsQuery | SpanQuery) -> tuple[int, int | None]:
    """The first and the last step that `step`, `from_step` and `to_step` all allow."""
    ends = [end for end in (asked.step, asked.to_step) if end is not None]
    return max(asked.step or 0, asked.from_step or 0), min(ends, default=None)


def _attribute(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


@cache
def _kinds(shape: type) -> dict[str, inspect.Type]:
    """The type of each parameter, without the None that stands for its absence."""
    described = inspect.type_info(shape)
    assert isinstance(described, inspect.StructType)
    return {
        field.encode_name: field.type.types[0]
        if isinstance(field.type, inspect.UnionType)
        else field.type
        for field in described.fields
    }


def _converted(shape: type[Query], name: str, text: str) -> Any:
    kind = _kinds(shape)[name]
    is_repeatable = False
    if isinstance(kind, inspect.VarTupleType):
        kind, is_repeatable = kind.item_type, True
    given = text
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        given = _NUMBER_START.sub(lambda start: start[1] + ("0." if start[2] else ""), text)
    try:
        one = msgspec.convert({name: [given] if is_repeatable else given}, shape, strict=False)
        value = getattr(one, _attribute(name))
    except msgspec.ValidationError as error:
        expected = _expected(kind, str(error))
    else:
        if value is not None:
            return value
        expected = _expected(kind, "")  # msgspec takes the word "null" for None.
    raise BadParameter(f"{name}={shortened(text, 80)}: expected {expected}")


def _expected(kind: inspect.Type, complaint: str) -> str:
    """What a parameter accepts. msgspec's own complaint speaks of Python's types."""
    match kind:
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case inspect.IntType():
            bound = re.search(r" [<>]= -?[0-9]+", complaint)
            return f"a whole number{bound[0] if bound else ''}"
        case inspect.FloatType():
            return "a number"
        case inspect.BoolType():
            return "true or false"
        case inspect.Metadata(extra_json_schema={"description": description}):
            return str(description)
    return "text"
