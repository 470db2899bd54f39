"""Summaries of made-up steps, from an array for each thing that their samples record."""

from collections.abc import Mapping, Sequence

import numpy as np

from exporter.signals.step import StepSamples
from exporter.signals.summarise import Floats, Integers, summarise
from exporter.signals.summary import Summary
from exporter.signals.table import MISSING, Coded, SampleTable, Values, blank_numbers

Column = tuple[Integers, Sequence[str | None]]
"""Each sample's code, and the names that the codes stand for."""


def summary_of(
    *,
    groups: Integers,
    indices: Integers,
    stop_reasons: Column,
    statuses: Column,
    turns: Integers,
    rewards: Floats | None = None,
    tokens: Integers | None = None,
    datasets: Column | None = None,
    signals: Mapping[str, Values] | None = None,
) -> Summary:
    """Where nothing was recorded, integers are negative and other numbers NaN."""
    numbers = blank_numbers(len(groups))
    numbers["index"] = indices
    for name, sizes in (("turns", turns), ("response_length", tokens)):
        numbers[name] = MISSING if sizes is None else np.where(sizes < 0, MISSING, sizes)
    numbers["reward"] = np.nan if rewards is None else rewards
    columns = {"stop_reason": stop_reasons, "status": statuses, "dataset": datasets}
    coded = {
        name: Coded(column[0].astype(np.int32), list(column[1])).take(slice(None))
        for name, column in columns.items()
        if column
    }
    step = StepSamples(SampleTable(numbers, coded, [], dict(signals or {})))
    step.groups = Coded.of([None if group < 0 else group for group in groups.tolist()])
    return summarise(step)
