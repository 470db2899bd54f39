"""Applies the filters that /samples, /search and /export share, as far as the index can."""

from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.errors import Gone
from exporter.ledger.labels import OTHER
from exporter.queries.causes import causes_of, error_texts
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.parameters import FilterQuery, NotFound, StepQuery
from exporter.signals.extract import left_out_keys
from exporter.signals.groups import groups_of
from exporter.signals.step import StepSamples
from exporter.signals.table import Coded
from exporter.trainers.places import Split

Positions = NDArray[np.intp]
Mask = NDArray[np.bool_]


class DumpFilters(NamedTuple):
    """The filters that only the dump can decide."""

    text: str | None
    metadata: tuple[tuple[str, str], ...]
    """Keys whose values the step's index does not hold, each with the value that it must have."""

    def __bool__(self) -> bool:
        return bool(self.text or self.metadata)


def open_if_kept(context: QueryContext, run: str, split: Split, number: int) -> OpenStep | None:
    """None if `retention` has dropped the step's samples, or if it has only just vanished."""
    try:
        return context.step(StepQuery(run, split, number))
    except (Gone, NotFound):
        return None


def candidates(step: OpenStep, asked: FilterQuery) -> tuple[Positions, DumpFilters]:
    """The samples that pass the filters of the index, and the filters that are left."""
    samples, table = step.samples, step.samples.table
    wanted = np.ones(len(samples), bool)
    for signal, name in (("stop_reason", asked.reason), ("status", asked.status)):
        if name is not None:
            wanted &= has_ending(step, signal, name)
    if asked.group is not None:
        wanted &= samples.groups.is_in({asked.group})
    for column in ("dataset", "task", "trained"):
        if (value := getattr(asked, column)) is not None:
            wanted &= table.column(column).is_in({value})
    if asked.reward_min is not None:
        wanted &= samples.rewards >= asked.reward_min
    if asked.reward_max is not None:
        wanted &= samples.rewards <= asked.reward_max
    if asked.scored is not None:
        wanted &= np.isnan(samples.rewards) != asked.scored
    if asked.flat is not None:
        wanted &= in_flat_group(samples) == asked.flat
    if (detail := asked.detail) is not None:
        in_detail, in_error = (
            _where(table.column(column), lambda text: detail in text)
            for column in ("stop_detail", "error")
        )
        wanted &= in_detail | in_error

    not_indexed = []
    for pair in asked.meta:
        key, value = _key_and_value(pair, table.coded)
        values = table.coded.get(f"metadata.{key}")
        if values is None or key in left_out_keys(table):
            not_indexed.append((key, value))
        else:
            wanted &= values.is_in({name for name in values.names if is_value(name, value)})

    positions = np.flatnonzero(wanted)
    if asked.cause is not None:
        positions = positions[causes_of(error_texts(table, positions)).is_in({asked.cause})]
    return positions, DumpFilters(asked.q, tuple(not_indexed))


def _key_and_value(pair: str, columns: Container[str]) -> tuple[str, str]:
    """Split at the first `=`, unless a later one ends the name of a column."""
    pair = pair.strip().removeprefix("metadata.")
    ends = (at for at, character in enumerate(pair) if character == "=")
    at = next((at for at in ends if f"metadata.{pair[:at].strip()}" in columns), None)
    key, _, value = pair.partition("=") if at is None else (pair[:at], "=", pair[at + 1 :])
    return key.strip(), value.strip()


def is_value(found: object, typed: str) -> bool:
    """The index spells booleans as Python does, and people type them as JSON does."""
    text = str(found).strip()
    return found is not None and typed in (text, {"True": "true", "False": "false"}.get(text))


def has_ending(step: OpenStep, signal: str, name: str) -> Mask:
    """`__other__` stands for all endings that have no label in the metrics."""
    endings, names = step.samples.endings(signal), {name}
    if name == OTHER:
        names |= set(endings.names) - step.summary.labelled[signal].keys()
    return endings.is_in(names)


def in_flat_group(samples: StepSamples) -> Mask:
    flat: Mask = groups_of(samples).flat[samples.groups.codes]
    return flat & (samples.group_codes >= 0)


def _where(column: Coded, test: Callable[[str], bool]) -> Mask:
    return column.is_in({name for name in column.names if name is not None and test(name)})
