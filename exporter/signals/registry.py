"""Finds a signal's declaration by its name."""

import pkgutil
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import get_args

from exporter.signals import builtin
from exporter.signals.signal import Role, Rows, Signal
from exporter.signals.table import CATEGORY, Coded


class Signals:
    """Some declarations, causes first. A later one replaces an earlier one of the same name."""

    def __init__(self, declared: Iterable[Signal]) -> None:
        named = {signal.name: signal for signal in declared}
        self._named = {signal.name: signal for signal in sorted(named.values(), key=_order)}

    def __iter__(self) -> Iterator[Signal]:
        return iter(self._named.values())

    def get(self, name: str) -> Signal | None:
        """Its own declaration, or else that of its family."""
        return self._named.get(name) or self._named.get(f"{name.partition('.')[0]}.*")

    def order(self, name: str) -> tuple[int, int, bool, str]:
        """Sorts names so that the most telling comes first."""
        signal = self.get(name) or Signal(name=name, kind="flag", subject=name)
        return (*_order(signal)[:3], name)

    def subject(self, name: str) -> str:
        signal = self.get(name)
        return signal.subject.replace("{}", name.partition(".")[2]) if signal else name

    def read(self, rows: Rows) -> None:
        """Adds the columns to `rows.table`."""
        for read in dict.fromkeys(signal.read for signal in self if signal.read):
            for name, column in read(rows).items():
                if isinstance(column, Coded):
                    rows.table.coded[CATEGORY + name] = column
                else:
                    rows.table.signals[name] = column


def _order(signal: Signal) -> tuple[int, int, bool, str]:
    return get_args(Role).index(signal.role), signal.rank, bool(signal.family), signal.name


BUILT_IN = Signals(
    declared
    for module in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}.")
    for declared in vars(import_module(module.name)).values()
    if isinstance(declared, Signal)
)
