"""Finds a signal's declaration by its name."""

import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import get_args

import numpy as np

from exporter.signals import builtin
from exporter.signals.signal import Role, Rows, Signal
from exporter.signals.step import StepSamples
from exporter.signals.table import CATEGORY, Coded, SampleTable, Values


class Signals:
    """Some declarations, causes first. A later one replaces an earlier one of the same name."""

    def __init__(self, declared: Iterable[Signal]) -> None:
        named = {signal.name: signal for signal in declared}
        self._named = {signal.name: signal for signal in sorted(named.values(), key=_order)}
        self.with_levels = [s for s in self if s.above is not None or s.below is not None]
        self._reads = list(dict.fromkeys(s.read for s in self if s.read))
        self._sparse = [s.name for s in self if s.sparse]
        self.ruining = [s.name for s in self if s.ruins and s.bad != "never"]

    def __iter__(self) -> Iterator[Signal]:
        return iter(self._named.values())

    @property
    def definitions(self) -> list[list[object]]:
        """What changes if any declaration does, and is the same in every process."""
        return [[each for each in vars(signal).values() if not callable(each)] for signal in self]

    def __getitem__(self, name: str) -> Signal:
        """A name that is no longer declared is taken for a flag that is not judged."""
        return self.get(name) or Signal(name=name, kind="flag", subject=name, bad="never")

    def get(self, name: str) -> Signal | None:
        """Its own declaration, or else that of its family."""
        return self._named.get(name) or self._named.get(f"{name.partition('.')[0]}.*")

    def among(self, names: Iterable[str]) -> list[str]:
        """Those that a summary with these names speaks for.

        It may hold a signal that is no longer declared, and leaves out a sparse flag that is 0.
        """
        return list(dict.fromkeys([*filter(self.get, names), *self._sparse]))

    def order(self, name: str) -> tuple[int, int, bool, str]:
        """Sorts names so that the most telling comes first."""
        return (*_order(self[name])[:3], name)

    def subject(self, name: str) -> str:
        return self[name].subject.replace("{}", name.partition(".")[2])

    def values(self, name: str, step: StepSamples) -> Values | Coded:
        """Each sample's, whether the signal is stored or derived."""
        signal, table = self[name], step.table
        if signal.derive:
            return signal.derive(step)
        if signal.kind == "category" or CATEGORY + name in table.coded:
            return table.column(CATEGORY + name)
        return np.nan_to_num(table.signal(name)) if signal.sparse else table.signal(name)

    def read(self, rows: Rows) -> None:
        """Adds the columns to `rows.table`."""
        for read in self._reads:
            for name, column in read(rows).items():
                if isinstance(column, Coded):
                    rows.table.coded[CATEGORY + name] = column
                else:
                    rows.table.signals[name] = column

    def at_step(self, table: SampleTable, step: int) -> SampleTable:
        finished = {
            name: finish(column, step)
            for name, column in table.signals.items()
            if name in self._named and (finish := self._named[name].at_step)
        }
        return replace(table, signals=table.signals | finished) if finished else table


def _order(signal: Signal) -> tuple[int, int, bool, str]:
    return get_args(Role).index(signal.role), signal.rank, bool(signal.family), signal.name


BUILT_IN = Signals(
    declared
    for module in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}.")
    for declared in vars(import_module(module.name)).values()
    if isinstance(declared, Signal)
)
