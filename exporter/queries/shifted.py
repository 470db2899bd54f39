"""The samples of a shift's steps, or of its baseline's, as one table."""

from functools import cached_property

import numpy as np

from exporter.detect.shift import Shift
from exporter.phrases.chance import Samples
from exporter.queries.causes import error_texts
from exporter.queries.context import OpenStep
from exporter.queries.filters import Mask, Positions, has_ending
from exporter.queries.leads import Codes, Floats
from exporter.signals.summary import MISSING_SHARE
from exporter.signals.table import CATEGORY, MISSING, Coded, Values


def _measure(step: OpenStep, shift: Shift) -> Floats:
    """For each sample, 0 or 1 if the signal is a share, or else its number. NaN if it has none."""
    samples = step.samples
    match shift.signal:
        case "stop_reason" | "status":
            return has_ending(step, shift.signal, shift.name).astype(float)
        case "length":
            numbers = samples.table.numbers[
                "response_length" if shift.unit == "tokens" else shift.unit
            ]
            return np.where(numbers == MISSING, np.nan, numbers)
    values = samples.table.coded.get(CATEGORY + shift.signal) or step.signals.values(
        shift.signal, samples
    )
    if isinstance(values, Coded):
        return np.where(values.is_none, np.nan, values.is_in({shift.name}))
    return (np.isnan(values) if shift.name == MISSING_SHARE else values).astype(float)


class Pool:
    """The samples of several steps that have the signal and are in the shift's dataset."""

    def __init__(self, shift: Shift, steps: list[OpenStep]) -> None:
        self.parts: list[tuple[OpenStep, Positions]] = []
        values = [np.zeros(0)]
        for step in steps:
            measured = _measure(step, shift)
            wanted = ~np.isnan(measured)
            if shift.dataset is not None:
                wanted &= step.samples.table.column("dataset").is_in({shift.dataset})
            at = np.flatnonzero(wanted)
            self.parts.append((step, at))
            values.append(measured[at])
        self.values = np.concatenate(values)
        self.steps = np.repeat(np.arange(len(steps)), [len(at) for _, at in self.parts])

    def column(self, name: str) -> Coded:
        """It may have names that none of these samples has."""
        whole = ((step.samples.table.column(name), at) for step, at in self.parts)
        columns = [Coded(column.codes[at], column.names) for column, at in whole]
        return columns[0] if len(columns) == 1 else Coded.joined(columns)

    def signal(self, name: str) -> Floats:
        """A flag or a number, with NaN where it is not known."""
        columns: list[Values] = [np.zeros(0)]
        for step, at in self.parts:
            own = step.columns.get(name)
            columns.append(own[at] if isinstance(own, np.ndarray) else np.full(len(at), np.nan))
        return np.concatenate(columns)

    def error_texts(self, chosen: Mask) -> Coded:
        return Coded.joined(
            [
                error_texts(step.samples.table, at[chosen[self.steps == nth]])
                for nth, (step, at) in enumerate(self.parts)
            ]
        )

    def place_of(self, row: int) -> tuple[OpenStep, int]:
        nth = int(self.steps[row])
        step, at = self.parts[nth]
        return step, int(at[row - np.searchsorted(self.steps, nth)])

    @cached_property
    def groups(self) -> Codes:
        codes, used = [np.zeros(0, np.int64)], 0
        for step, at in self.parts:
            own = step.samples.groups_or_episodes[at]
            codes.append(used + own)
            used += int(own.max(initial=-1)) + 1
        return np.concatenate(codes)

    def tasks(self) -> Codes:
        tasks = self.column("task")
        own = np.where(tasks.is_none, len(tasks.names) + self.groups, tasks.codes)
        of_group = np.zeros(int(self.groups.max()) + 1, np.int64)
        of_group[self.groups] = own
        return of_group[self.groups]


def side_by_side(now: Pool, before: Pool) -> Samples:
    pools = now, before
    groups = np.concatenate([now.groups, before.groups + now.groups.max(initial=0) + 1])
    tasks, datasets = (
        Coded.joined([p.column(name) for p in pools]) for name in ("task", "dataset")
    )
    numbers = [np.array([s.record.step for s, _ in p.parts], np.intp)[p.steps] for p in pools]
    return Samples.of(len(now.values), np.concatenate(numbers), groups, tasks, datasets)
