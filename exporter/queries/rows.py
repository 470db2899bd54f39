"""The rows of the JSON API. Their keys are a contract: add, never rename."""

from typing import Generic, TypeVar

import msgspec

from exporter.layouts.places import Split
from exporter.samples.stats import Spread

T = TypeVar("T")


class Rows(msgspec.Struct, Generic[T]):
    rows: list[T]
    total: int


def all_of(rows: list[T]) -> Rows[T]:
    return Rows(rows, len(rows))


class RunRow(msgspec.Struct, kw_only=True):
    run: str
    split: Split
    trainer: str
    current_step: int | None
    attempt: int
    last_dump_at: float
    state: str
    """active, shifted, silent, finished or retired."""
    url: str | None


class StepRow(msgspec.Struct, kw_only=True):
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


class RatioRow(msgspec.Struct, gc=False):
    step: int
    name: str
    count: int
    ratio: float


class ShiftRow(msgspec.Struct, kw_only=True):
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


class SampleRow(msgspec.Struct, kw_only=True):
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


class GroupRow(msgspec.Struct, gc=False):
    group_index: int | None
    samples: int
    reward_mean: float | None
    reward_std: float | None
    flat: bool


class ExplanationRow(msgspec.Struct, kw_only=True):
    signal: str
    name: str
    field: str
    value: str
    count: int
    rate: float
    baseline_rate: float | None
