"""A reward or an advantage is NaN or infinite. One such advantage can spoil a whole update."""

import math
from typing import Any

import numpy as np

from exporter.signals.signal import Rows, Signal
from exporter.signals.table import FLAG, Values
from exporter.trainers.layout import Sources, lookup

_ADVANTAGES = ("advantage", "advantages")


def _is_not_finite(value: Any) -> bool:
    """Of a list, which has a value for each token, the last decides."""
    for _ in ("a batch of one", "tokens"):
        value = value[-1] if isinstance(value, list) and value else value
    return type(value) is float and not math.isfinite(value)


def _flags(name: str, flags: list[bool]) -> dict[str, Values]:
    return {name: np.array(flags, FLAG)} if any(flags) else {}


def _advantages(rows: Rows) -> dict[str, Values]:
    written = rows.columns.first([(key, lambda value: value) for key in _ADVANTAGES])
    return _flags("nan_advantage", list(map(_is_not_finite, written or ())))


def _rewards(rows: Rows) -> dict[str, Values]:
    unscored, layout = np.isnan(rows.table.numbers["reward"]), rows.layout
    if not np.count_nonzero(unscored):
        return {}
    sources: Sources = (*layout.reward, *rows.reward_columns, *filter(None, [layout.reward_parts]))

    def is_written_so(row: dict[Any, Any]) -> bool:
        found = (lookup(row, source) for source in sources)
        parts = (each.values() if isinstance(each, dict) else [each] for each in found)
        return any(_is_not_finite(value) for each in parts for value in each)

    pairs = zip(unscored.tolist(), rows.columns.rows, strict=True)
    return _flags("nan_reward", [lacks_one and is_written_so(row) for lacks_one, row in pairs])


NAN_ADVANTAGE = Signal(
    name="nan_advantage",
    kind="flag",
    subject="the share of samples whose advantage is NaN",
    read=_advantages,
    reads=lambda layout: _ADVANTAGES,
    sparse=True,
    severity="critical",
    role="cause",
    ruins=True,
)

# A run may well write no reward, while NaN is never meant.
NAN_REWARD = Signal(
    name="nan_reward",
    kind="flag",
    subject="the share of samples whose reward is NaN",
    read=_rewards,
    sparse=True,
    role="cause",
    ruins=True,
)
