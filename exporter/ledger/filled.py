"""Values that are added to a step's rows after they were read, and that no reading gives again."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.ledger.packing import chunks_of
from exporter.ledger.records import Step
from exporter.ledger.run import Run
from exporter.signals.step import StepSamples
from exporter.signals.summarise import summarise
from exporter.signals.table import CATEGORY, Coded, SampleTable, Values

ASKED = "asked."
"""Before a signal's name: the column that has its definition where a row was given a value."""


def was_asked(table: SampleTable, name: str, definition: str) -> NDArray[np.bool_]:
    return table.column(ASKED + name).is_in({definition})


def known_values(table: SampleTable, name: str, definition: str) -> dict[int, object]:
    """By row."""
    rows = np.flatnonzero(was_asked(table, name, definition)).tolist()
    if (numbers := table.signals.get(name)) is None:
        return {row: table.column(CATEGORY + name)[row] for row in rows}
    kind = float if numbers.dtype == np.float64 else bool
    return {row: None if np.isnan(numbers[row]) else kind(numbers[row]) for row in rows}


def store(
    run: Run,
    step: Step,
    table: SampleTable,
    name: str,
    column: Values | Coded | None,
    asked: Mapping[int, str],
) -> None:
    """`table` has the step's samples. No address and no counter changes."""
    signals = {key: each for key, each in table.signals.items() if key != name}
    coded = {key: each for key, each in table.coded.items() if key != CATEGORY + name}
    coded[ASKED + name] = Coded.of([asked.get(row) for row in range(len(table))])
    if isinstance(column, Coded):
        coded[CATEGORY + name] = column
    elif column is not None:
        signals[name] = column
    samples = StepSamples(replace(table, coded=coded, signals=signals))
    run.index.set_chunks(step, chunks_of(samples))
    labelled = run.index.summary(step).labelled
    run.index.set_summary(step, msgspec.msgpack.encode(summarise(samples)), labelled)
    step.version += 1


def carried(table: SampleTable, old: NDArray[np.intp], new: NDArray[np.intp]) -> SampleTable:
    """The rows `new` are the rows `old` once more, and get their values."""
    names = [key.removeprefix(ASKED) for key in table.coded if key.startswith(ASKED)]
    if not names:
        return table
    rows = np.arange(len(table))
    rows[new] = old
    keys = {prefix + name for name in names for prefix in (ASKED, CATEGORY)}
    return replace(
        table,
        coded={key: each.take(rows) if key in keys else each for key, each in table.coded.items()},
        signals={key: each[rows] if key in names else each for key, each in table.signals.items()},
    )
