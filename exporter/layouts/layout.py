"""How one trainer lays out its dumps: where the files are, and which field means what."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.layouts.places import Place, usual_place

Source = str | Callable[[Row], Any]
"""A dotted path into a row, or a function of the row."""

Sources = tuple[Source, ...]
"""The first of these that gives a usable value wins."""

ADD_A_STOP_REASON = (
    "write a `stop_reason` field, or name another with --stop-reason.fallback (such as `status`)"
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    """Stored in the index, so it never changes."""
    trainer: str
    recognises: Callable[[Row], bool]
    locate: Callable[[PurePath], Place | None] = usual_place
    """None for a path that this trainer does not write."""
    shares_steps: bool = False
    """Whether several files add up to one step."""
    leaves: Callable[[Row], list[Row]] | None = None
    """The samples in a row, where that is not the row itself."""
    also_reads: tuple[str, ...] = ()
    """The top-level keys that the functions here look at. Other keys are never decoded."""
    stop_reason_advice: str = ADD_A_STOP_REASON

    step: Sources = ()
    split: Sources = ()
    index: Sources = ()
    group: Sources = ()
    stop_reason: Sources = ()
    """The trainer's own field, which comes after the ones that any trainer may set."""
    status: Sources = ("status",)
    turns: Sources = ()
    """Likewise."""
    reward: Sources = ("reward",)
    response_length: Sources = ("response_length",)
    dataset: Sources = ("dataset", "data_source", "metadata.dataset", "metadata.data_source")
    prompt: Sources = ("prompt",)
    response: Sources = ("response",)
    messages: Sources = ("metadata.messages", "messages")

    def samples_in(self, row: Row) -> list[Row]:
        return self.leaves(row) if self.leaves else [row]


def child(value: Any, key: str) -> Any:
    """One step along a dotted path: a dict's entry or a list's item, or None."""
    if isinstance(value, dict):
        return value.get(key)
    if isinstance(value, list | tuple) and key.removeprefix("-").isdecimal():
        return value[int(key)] if -len(value) <= int(key) < len(value) else None
    return None


def lookup(row: Row, source: Source) -> Any:
    if not isinstance(source, str):
        return source(row)
    if source in row:
        return row[source]
    value: Any = row
    for key in source.split("."):
        value = child(value, key)
    return value


def first_present(row: Row, sources: Sources) -> Any:
    return next((value for s in sources if (value := lookup(row, s)) is not None), None)
