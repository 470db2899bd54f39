"""How many steps lie between the oldest weights that wrote a sample and its own step."""

from typing import Any

import numpy as np

from exporter.signals import values
from exporter.signals.signal import Rows, Signal
from exporter.signals.table import NUMBER, Values

_PLACES = ("weight_versions", "head_version", "run.work.policy.start", "sampling_client_step")
# These count pushes of weights, and the first push comes before step 0.
_COUNT_FROM_ONE = ("miles", "slime", "relax")


def _oldest(value: Any) -> int | None:
    """Versions never fall within an episode, so it is the first that is a number."""
    if type(value) is str and value.isdecimal() and len(value) < 16:
        return int(value)
    for _ in ("calls", "stretches of a call"):
        value = next(filter(None, value), 0) if isinstance(value, list | tuple) and value else value
    return values.step(value.get("version") if isinstance(value, dict) else value)


def _read(rows: Rows) -> dict[str, Values]:
    versions = rows.columns.first([(place, _oldest) for place in _PLACES])
    if not versions or versions.count(None) == len(versions):
        return {}
    return {"staleness": np.array(versions, NUMBER) - (rows.layout.trainer in _COUNT_FROM_ONE)}


STALENESS = Signal(
    name="staleness",
    kind="number",
    subject="mean staleness",
    unit="steps",
    read=_read,
    reads=lambda layout: _PLACES,
    at_step=lambda versions, step: np.maximum(step - versions, 0),
    scale="relative",
    least_shift=1,
    floor=2,
    role="cause",
)
