"""Applies the filters that /samples, /search and /export share, as far as the index can."""

from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.errors import Gone
from exporter.ledger.labels import OTHER
from exporter.queries.causes import causes_of, error_texts
from exporter.queries.conditions import meeting
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.parameters import FilterQuery, NotFound, StepQuery
from exporter.queries.runs import normal_endings
from exporter.signals.extract import left_out_keys
from exporter.signals.groups import in_flat_group
from exporter.signals.step import UNKNOWN, StepSamples
from exporter.signals.table import Coded
from exporter.trainers.places import Split
from exporter.transcripts.matching import Wanted

Positions = NDArray[np.intp]
Mask = NDArray[np.bool_]


class DumpFilters(NamedTuple):
    """The filters that only the dump can decide."""

    wanted: Wanted = Wanted()
    metadata: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Keys whose values the step's index does not hold, each with the values that it may have."""

    def __bool__(self) -> bool:
        return bool(self.wanted.texts or self.metadata)


def open_if_kept(context: QueryContext, run: str, split: Split, number: int) -> OpenStep | None:
    """None if `retention` has dropped the step's samples, or if it has only just vanished."""
    try:
        return context.step(StepQuery(run, split, number))
    except (Gone, NotFound):
        return None


def candidates(
    context: QueryContext, step: OpenStep, asked: FilterQuery
) -> tuple[Positions, DumpFilters]:
    """The samples that pass the filters of the index, and the filters that are left."""
    samples, table = step.samples, step.samples.table
    wanted = np.ones(len(samples), bool)
    for signal, names in (("stop_reason", asked.reason), ("status", asked.status)):
        if names:
            wanted &= has_ending(step, signal, *names)
    if asked.abnormal is not None:
        wanted &= ends_abnormally(samples, normal_endings(context, step.run)) == asked.abnormal
    if asked.group:
        wanted &= samples.groups.is_in(set(asked.group))
    for column in ("dataset", "task"):
        if names := getattr(asked, column):
            wanted &= table.column(column).is_in(set(names))
    if asked.trained is not None:
        wanted &= table.column("trained").is_in({asked.trained})
    if asked.reward_min is not None:
        wanted &= samples.rewards >= asked.reward_min
    if asked.reward_max is not None:
        wanted &= samples.rewards <= asked.reward_max
    if asked.scored is not None:
        wanted &= np.isnan(samples.rewards) != asked.scored
    if asked.flat is not None:
        wanted &= (in_flat_group(samples) == 1) == asked.flat
    if asked.where:
        wanted &= meeting(step, asked.where)
    if asked.detail:
        in_detail, in_error = (
            _where(table.column(column), lambda text: any(part in text for part in asked.detail))
            for column in ("stop_detail", "error")
        )
        wanted &= in_detail | in_error

    by_key: dict[str, tuple[str, ...]] = {}
    for key, value in (_key_and_value(pair, table.coded) for pair in asked.meta):
        by_key[key] = (*by_key.get(key, ()), value)
    not_indexed = []
    for key, typed in by_key.items():
        values = table.coded.get(f"metadata.{key}")
        if values is None or key in left_out_keys(table):
            not_indexed.append((key, typed))
        else:
            wanted &= values.is_in({name for name in values.names if is_value(name, typed)})

    positions = np.flatnonzero(wanted)
    if asked.cause:
        positions = positions[causes_of(error_texts(table, positions)).is_in(set(asked.cause))]
    return positions, DumpFilters(asked.wanted, tuple(not_indexed))


def _key_and_value(pair: str, columns: Container[str]) -> tuple[str, str]:
    """Split at the first `=`, unless a later one ends the name of a column."""
    pair = pair.strip().removeprefix("metadata.")
    ends = (at for at, character in enumerate(pair) if character == "=")
    at = next((at for at in ends if f"metadata.{pair[:at].strip()}" in columns), None)
    key, _, value = pair.partition("=") if at is None else (pair[:at], "=", pair[at + 1 :])
    return key.strip(), value.strip()


def is_value(found: object, typed: Container[str]) -> bool:
    """The index spells booleans as Python does, and people type them as JSON does."""
    text = str(found).strip()
    return found is not None and (
        text in typed or (text in ("True", "False") and text.lower() in typed)
    )


def has_ending(step: OpenStep, signal: str, *wanted: str) -> Mask:
    """`__other__` stands for all endings that have no label in the metrics."""
    endings, names = step.samples.endings(signal), set(wanted)
    if OTHER in names:
        names |= set(endings.names) - step.summary.labelled[signal].keys()
    return endings.is_in(names)


def ends_abnormally(samples: StepSamples, normal: Container[str]) -> Mask:
    """By the stop reason, or by the status of a sample that has none."""
    by_reason, by_status = (
        _where(endings, lambda name: name != UNKNOWN and name not in normal)
        for endings in (samples.stop_reasons, samples.statuses)
    )
    return by_reason | (by_status & samples.stop_reasons.is_in({UNKNOWN}))


def _where(column: Coded, test: Callable[[str], bool]) -> Mask:
    return column.is_in({name for name in column.names if name is not None and test(name)})
