"""What every file format provides."""

from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """How rows are stored in a file."""

    name: str
    can_grow: bool
    """Rows may be appended, so a file that reads well need not be finished."""
    priority: int = 0
    """Where files of two formats hold the same step, the higher one is used."""
