"""Each component of the reward, which can collapse while the sum holds."""

from typing import Any

import numpy as np

from exporter.signals import values
from exporter.signals.columns import Columns
from exporter.signals.signal import Rows, Signal, is_name
from exporter.signals.table import NUMBER, Values
from exporter.text import encodable
from exporter.trainers.layout import Source

MOST_COMPONENTS = 16
_PLACES = ("metadata.reward_components", "reward_components", "rewards")


def _score(value: Any) -> float | None:
    """verifiers gives each component with its weight."""
    return values.number(value.get("score") if isinstance(value, dict) else value)


def _read(rows: Rows) -> dict[str, Values]:
    columns, layout = rows.columns, rows.layout
    own = [layout.reward_parts] if layout.reward_parts else []
    places: list[Source] = [
        *own,
        *(path for path in layout.reward if isinstance(path, str)),
        *_PLACES,
    ]
    places = [place for place in places if dict in columns.types(place)]
    written = columns.each(places, lambda value: value if type(value) is dict else None)
    found: dict[str, list[Any]] = {}
    if places:
        parts = Columns([each or {} for each in written])
        names = sorted(key for key in parts.keys if is_name(key))
        found = {name: parts.raw(name) or [] for name in names if name not in rows.reward_keys}
    for path in rows.reward_columns:
        found[path.rpartition(".")[2]] = columns.raw(path) or []
    # A lone term of the sum would only repeat the reward.
    if len(found) == 1 and (own or rows.reward_columns):
        return {}
    scores: dict[str, Values] = {}
    for name, column in found.items():
        if len(scores) == MOST_COMPONENTS:
            break
        # A component that is NaN in every row is kept, since that is news.
        if any(type(value) is float or _score(value) is not None for value in column):
            scores[f"reward.{encodable(name)}"] = np.array(list(map(_score, column)), NUMBER)
    return scores


COMPONENTS = Signal(
    name="reward.*",
    kind="number",
    subject="reward component {}",
    read=_read,
    reads=lambda layout: _PLACES,
    expected=True,
    scale="range",
    least_shift=0.2,
    bad="down",
    severity="critical",
    role="outcome",
)
