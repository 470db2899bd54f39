"""`where` and `sort`, by the value of any signal."""

import difflib
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.queries.context import OpenStep
from exporter.queries.parameters import BadParameter
from exporter.signals import values
from exporter.signals.registry import Signals
from exporter.signals.table import Coded
from exporter.text import shortened

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_CONDITION = re.compile(rf"(.*?)\s*(?:({'|'.join(_COMPARISONS)})=?\s*(.*))?", re.DOTALL)


class Condition(NamedTuple):
    """`name`, `name>4` or `name=value`."""

    name: str
    comparison: str | None
    value: str | None


def conditions(signals: Signals, written: Iterable[str]) -> list[Condition]:
    """Raises BadParameter."""
    found = []
    for text in written:
        match = _CONDITION.fullmatch(text)
        assert match
        found.append(condition := Condition(*match.groups()))
        require_signal(signals, condition.name, f"where={shortened(text, 80)}")
        signal = signals[condition.name]
        may_be_text = signal.kind == "category" or signal.takes_any_kind
        needs_number = condition.comparison not in ((None, "=", "!=") if may_be_text else (None,))
        if needs_number and values.number(condition.value) is None:
            raise BadParameter(f"where={shortened(text, 80)}: expected a number, true or false")
    return found


def require_signal(signals: Signals, name: str, asked: str, others: Sequence[str] = ()) -> None:
    if signals.get(name) is None:
        similar = difflib.get_close_matches(name[:80], [*(s.name for s in signals), *others], 1)
        columns = f"one of {', '.join(others)}, or " if others else ""
        hint = f"; did you mean `{similar[0]}`?" if similar else ""
        raise BadParameter(f"{asked}: expected {columns}the name of a signal{hint}")


def meeting(step: OpenStep, written: Iterable[str]) -> NDArray[np.bool_]:
    """All conditions must hold, but of several `=` for one signal, any."""
    met: dict[object, NDArray[np.bool_]] = {}
    for condition in conditions(step.signals, written):
        key = condition.name if condition.comparison == "=" else condition
        met[key] = _meeting(step, condition) | met.get(key, False)
    return np.logical_and.reduce([np.ones(len(step.samples), bool), *met.values()])  # type: ignore[no-any-return]


def _meeting(step: OpenStep, condition: Condition) -> NDArray[np.bool_]:
    """A sample without a value meets none."""
    column, (_, comparison, value) = step.signals.values(condition.name, step.samples), condition
    if isinstance(column, Coded):
        names = {name for name in column.names if name is not None}
        chosen = {None: names, "=": names & {value}, "!=": names - {value}}
        return column.is_in(chosen.get(comparison, set()))
    number = values.number(value) if comparison else 0.0
    compare = _COMPARISONS[comparison or "!="]
    met: NDArray[np.bool_] = compare(column.astype(float), np.nan if number is None else number)
    return met & ~np.isnan(column)
