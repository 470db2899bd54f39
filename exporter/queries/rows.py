"""The rows of the JSON API. Their keys are a contract: add, never rename."""

from typing import Generic, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from exporter.queries.parameters import Trend
from exporter.signals.conversation import Part
from exporter.signals.signal import Bad, Kind, Severity
from exporter.signals.summary import Spread
from exporter.trainers.places import Split

T = TypeVar("T")


class Rows(msgspec.Struct, Generic[T]):
    """The answer of every route but /export."""

    rows: list[T]
    total: int
    ignored: list[str] | UnsetType = UNSET
    """The unknown parameters of the request, if it had any."""


def all_of(rows: list[T]) -> Rows[T]:
    return Rows(rows, len(rows))


class Filters(msgspec.Struct, frozen=True, kw_only=True):
    """Parameters of /samples that select the samples which a row is about, as they go in a URL."""

    reason: str | None = None
    status: str | None = None
    dataset: str | None = None
    task: str | None = None
    meta: str | None = None
    cause: str | None = None
    reward_max: str | None = None
    scored: str | None = None
    flat: str | None = None
    where: str | None = None
    sort: str | None = None
    q: str | None = None
    in_: str | None = msgspec.field(default=None, name="in")
    regex: str | None = None


class RunRow(msgspec.Struct, kw_only=True):
    """One split of a run."""

    run: str
    split: Split
    trainer: str
    current_step: int | None
    attempt: int
    last_dump_at: float
    state: str
    """One word for the verdict on the run, as `runs.state.State` defines it."""
    url: str | None
    severity: str
    summary: str
    """The worst finding in words."""
    summary_url: str | None
    shift: "ShiftRow | None"
    """The worst shift whose alert is firing."""


class ResumeRow(msgspec.Struct, kw_only=True):
    """The start of an attempt, and the first train step that it wrote."""

    attempt: int
    step: int
    url: str | None


class SignalRow(msgspec.Struct, kw_only=True):
    """One signal of a run."""

    name: str
    kind: Kind
    source: str
    """`built_in`, `path`, `pattern` or `python`."""
    description: str
    unit: str | None
    bad: Bad
    severity: Severity
    above: float | None
    below: float | None
    samples: int
    """How many have a value,"""
    recorded: float
    """and their share of all."""
    mean: float | None
    is_estimate: bool
    """Only some samples of a step were looked at."""
    steps: int
    pending_steps: int
    """Those that it is still to be filled in for."""
    fault: str | None
    """Why its function gave no value."""


class SignalInStep(msgspec.Struct, omit_defaults=True, gc=False):
    """A flag's share or a number's mean, or else how often a category has each value."""

    samples: int
    mean: float | UnsetType | None = UNSET
    counts: dict[str, int] | UnsetType = UNSET


class StepRow(msgspec.Struct, kw_only=True):
    """The numbers of one step, or of one dataset in it."""

    step: int
    attempt: int
    revision: int
    settled: bool
    superseded: bool
    samples: int
    stop_reasons: dict[str, int]
    statuses: dict[str, int]
    turns: Spread | None
    reward_mean: float | None
    response_tokens: Spread | None
    flat_group_ratio: float | None
    recorded: dict[str, float]
    dumped_at: float
    url: str | None
    response_characters: Spread | None = None
    abnormal_ratio: float | None = None
    unscored_ratio: float | None = None
    episodes: int | None = None
    episode_stop_reasons: dict[str, int] = {}
    masked: int | None = None
    datasets: dict[str, int] = {}
    """How many samples each dataset has."""
    signals: dict[str, SignalInStep] = {}


class DatasetRow(msgspec.Struct, kw_only=True, gc=False):
    """One dataset in one step."""

    step: int
    dataset: str
    samples: int
    share: float
    """Of the step's samples."""
    abnormal_ratio: float | None
    reward_mean: float | None
    unscored_ratio: float | None
    flat_group_ratio: float | None
    turns_mean: float | None
    length_mean: float | None
    masked: int | None
    url: str | None


class CurveRow(msgspec.Struct, kw_only=True, gc=False):
    """One step of one of several runs."""

    run: str
    step: int
    reward_mean: float | None
    abnormal_ratio: float | None
    unscored_ratio: float | None
    turns_mean: float | None
    length_mean: float | None
    """In tokens, or in characters if no sample has a token count."""


class RatioRow(msgspec.Struct, gc=False):
    """One ending in one step."""

    step: int
    name: str
    count: int
    ratio: float


class ShiftRow(msgspec.Struct, kw_only=True):
    """One shift, ended or active."""

    signal: str
    name: str
    direction: str
    start_step: int
    detected_step: int
    end_step: int | None
    baseline: float
    current: float
    outcome: str | None
    url: str | None
    kind: str = "jump"
    dataset: str | None = None
    severity: str = "critical"
    incident: int = 1
    leads: bool = True
    """It speaks for its incident."""
    unit: str = "ratio"
    """Of `baseline` and `current`."""
    retroactive: bool = False
    summary: str = ""
    filters: Filters = Filters()
    current_steps: tuple[int, ...] = ()
    """The steps that `current` is taken over, unless they are all of the shift's."""


class SampleRow(msgspec.Struct, kw_only=True):
    """What the index knows of one sample."""

    sample_index: int
    sample_occurrence: int
    label: str
    group_index: int | None
    stop_reason: str
    stop_detail: str | None
    status: str
    turns: int
    turns_recorded: bool
    reward: float | None
    response_length: int | None
    dataset: str | None
    preview: str
    revision: int
    url: str | None
    id: str
    step: int
    task: str | None
    error: str | None
    detail: str | None
    """The error, or else the stop detail."""
    trained: bool | None
    characters: int | None
    sample_id: str | None
    """The trainer's own ids as it wrote them, where they are not the two indices above."""
    group_id: str | None
    signals: dict[str, bool | float | str | None] = {}
    """Each that its step records."""
    match: str | None = None
    """The text around the first occurrence of `q`."""
    match_range: tuple[int, int] | None = None
    """Where in `match` that occurrence starts and stops."""


class GroupRow(msgspec.Struct, gc=False):
    """The samples of one step that share a prompt."""

    group_index: int | None
    samples: int
    reward_mean: float | None
    reward_std: float | None
    flat: bool
    group_id: str | None
    dataset: str | None
    task: str | None


class ExplanationRow(msgspec.Struct, kw_only=True):
    """A cause of an ending, or a lead: a value among whose samples a signal is concentrated."""

    signal: str
    name: str
    field: str
    value: str
    count: int
    rate: float
    baseline_rate: float | None
    rest_rate: float | None = None
    """The rate among the samples of the same steps that lack this value."""
    samples: int = 0
    """How many samples `rate` is taken over."""
    groups: int = 0
    """How many groups the `count` samples are in."""
    unit: str = "ratio"
    """Of the three rates, which are means where the signal is reward, turns or length."""
    dataset: str | None = None
    """That of the shift, or the one that was asked for."""
    from_step: int = 0
    to_step: int = 0
    comparison: str = ""
    """The three rates in words."""
    example: str | None = None
    """The whole text of one sample with this cause."""
    example_url: str | None = None
    filters: Filters = Filters()
    url: str | None = None


class LeftOut(msgspec.Struct, frozen=True):
    """A field that an explanation could not test."""

    field: str
    why: str


class Explanation(Rows[ExplanationRow], kw_only=True):
    """The causes and leads, and the fields that were not tested."""

    left_out: list[LeftOut] | UnsetType = UNSET


class ChangeRow(msgspec.Struct, kw_only=True):
    """A phrase that became more or less common."""

    phrase: str
    in_: Part = msgspec.field(name="in")
    rate: float
    baseline_rate: float
    advantage: float | None
    """The mean reward of the samples that have it, minus that of their siblings that do not."""
    rewarded: bool
    """Whether it became commoner, and its advantage is above 0 by more than chance."""
    first_step: int
    score: float
    """The size of the change, in standard deviations of chance."""
    example: str
    example_url: str | None
    filters: Filters
    url: str | None


class Side(msgspec.Struct):
    """One of the two ranges of a comparison."""

    run: str
    from_step: int
    to_step: int
    samples: int
    """How many were compared."""
    total: int


class Changes(Rows[ChangeRow], kw_only=True):
    """The phrases, the strongest first, and what they were found in."""

    steps: Side | None = None
    baseline: Side | None = None
    notes: list[str] = []
    """What was sampled or left out."""


class HitRow(SampleRow, kw_only=True):
    """A sample that a search found."""

    run: str


class StepHits(msgspec.Struct, gc=False):
    """How many samples a search found in one step."""

    step: int
    hits: int
    samples: int
    searched: int
    """Fewer than `samples` if this answer began or ended inside the step."""


class UnreadDump(msgspec.Struct, frozen=True):
    """A dump whose samples could not be searched or exported."""

    file: str | None
    cause: str
    from_step: int
    to_step: int
    samples: int


class RunHits(msgspec.Struct):
    """What a search of every run found in one of them."""

    run: str
    hits: int
    searched: int
    """How many of its samples, from the newest down."""
    complete: bool
    url: str | None


class SearchResult(Rows[HitRow], kw_only=True):
    """One page of a search. `total` is the sum of `hits`."""

    next: str | None = None
    hits: list[StepHits] = []
    """For every step that this answer searched, newest first."""
    unread: list[UnreadDump] = []
    caught_up: bool = True
    """False while the run has dumps that are yet to be indexed, and so were not searched."""
    runs: list[RunHits] | UnsetType = UNSET
    """In place of `hits` and `next`, if no run was named."""


class TaskRow(msgspec.Struct, kw_only=True):
    """One task over all the steps in which it was sampled."""

    task: str
    dataset: str | None
    prompt: str | None
    """The start of what it asks, if the dumps gave it in time."""
    steps: int
    samples: int
    reward_mean: float | None
    abnormal_ratio: float | None
    first_step: int
    last_step: int
    reward_change: float | None
    """The mean reward from `change_step` on, or else in its latest third, minus that before."""
    change_step: int | None
    """Where it regressed, or was newly solved."""
    trend: Trend | None
    url: str | None


class TaskStepRow(msgspec.Struct, kw_only=True):
    """One task in one step."""

    step: int
    dataset: str | None
    samples: int
    scored: int
    reward_mean: float | None
    abnormal_ratio: float | None
    stop_reasons: dict[str, int]
    url: str | None


class TaskRows(Rows[T], Generic[T], kw_only=True):
    """Rows that were gathered from the newest steps of a range."""

    from_step: int | None = None
    to_step: int | None = None
    complete: bool = True
    """False if the range has too many steps for one answer, or steps whose samples were dropped."""
    reading: bool = False
    """The time ran out, and asking again gets further."""
