"""How many seconds an episode took."""

from collections.abc import Callable
from typing import Any

import numpy as np

from exporter.signals import values
from exporter.signals.signal import Rows, Signal
from exporter.signals.table import NUMBER, Values
from exporter.trainers.layout import child, items_of, lookup


def _sum(parts: list[Any]) -> float | None:
    known = [part for part in map(values.number, parts) if part is not None]
    return sum(known) if known else None


def _span(times: list[Any]) -> float | None:
    known = [time for time in map(values.number, times) if time]
    return max(known) - min(known) if len(known) > 1 else None


def _times(records: Any, *keys: str) -> list[Any]:
    return [child(record, key) for record in items_of(records) or [records] for key in keys]


def _milliseconds(value: Any) -> float | None:
    return (number := values.number(value)) and number / 1000


def _of_phases(timing: Any) -> float | None:
    phases = list(timing.values()) if isinstance(timing, dict) else []
    parts = ("agent.model.duration", "agent.harness.duration") if phases else ()
    return _span(_times(phases, "start", "end")) or _sum([lookup(timing, p) for p in parts])


_PLACES: dict[str, Callable[[Any], float | None]] = {
    "duration": values.number,
    # verifiers and prime-rl
    "total_ms": _milliseconds,
    "timing.total_ms": _milliseconds,
    "timing.total": values.number,
    "timing": _of_phases,
    # miles, slime and Relax
    "metadata.lifecycle": lambda turns: _span(_times(turns, "t0", "t1")),
    "trace.events": lambda events: _span(_times(events, "ts")),
    "metadata.agentic_trace.turns": lambda turns: _sum(_times(turns, "wall_elapsed_s")),
    "metadata._timing.generate": values.number,
}


def _read(rows: Rows) -> dict[str, Values]:
    seconds = rows.columns.first(_PLACES.items())
    return {"duration": np.array(seconds, NUMBER)} if seconds and any(seconds) else {}


DURATION = Signal(
    name="duration",
    kind="number",
    subject="mean episode duration",
    unit="seconds",
    read=_read,
    reads=lambda layout: _PLACES,
    scale="size",
    least_shift=1,
    floor=1,
    grows_with_reward=True,
)
