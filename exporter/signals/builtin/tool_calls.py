"""How many calls the model made, in all and of each tool."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporter.signals.signal import Rows, Signal
from exporter.signals.table import NUMBER, Values

MOST_TOOLS = 16
_TOOL_NAME = re.compile(r"[\w.:/-]{1,64}")


def by_tool(
    family: str, samples: Sequence[Mapping[str | None, float]], kind: Any
) -> dict[str, Values]:
    """A column for each of the commonest tools, which is null where a sample did not use it."""
    if not any(samples):
        return {}
    used = Counter(tool for sample in samples for tool in sample)
    tools = [tool for tool, _ in used.most_common() if tool and _TOOL_NAME.fullmatch(tool)]
    return {
        f"{family}.{tool}": np.array([sample.get(tool) for sample in samples], kind)
        for tool in tools[:MOST_TOOLS]
    }


def _read(rows: Rows) -> dict[str, Values]:
    if not rows.written:
        return {}
    calls = [each.tool_calls if each else None for each in rows.written]
    counts = [Counter([call.name for call in own]) if own else {} for own in calls]
    totals = np.array([None if own is None else len(own) for own in calls], NUMBER)
    return {"tool_calls": totals, **by_tool("tool_calls", counts, NUMBER)}


TOOL_CALLS = Signal(
    name="tool_calls",
    kind="number",
    subject="mean tool calls",
    read=_read,
    scale="size",
    least_shift=0.3,
    floor=1,
    bad="both",
    grows_with_reward=True,
)

CALLS_OF_TOOL = Signal(
    name="tool_calls.*", kind="number", subject="mean calls of {}", scale="relative", bad="never"
)
