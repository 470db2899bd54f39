"""miles: `rollout_data/<step>.pt`. Also any torch dump that no other trainer claims."""

from typing import Any

from exporter.containers.torch import LazyList
from exporter.formats.format import Row
from exporter.layouts.layout import Layout, child


def generation_calls(row: Row) -> int | None:
    versions = row.get("weight_versions")
    return len(versions) or None if isinstance(versions, list | tuple | LazyList) else None


def status_of(row: Row) -> Any:
    """slime's agents call every leaf completed, and note truncation in the metadata."""
    status = row.get("status")
    if child(row.get("metadata"), "truncated") is True and str(status).lower() == "completed":
        return "truncated"
    return status


MILES = Layout(
    name="miles",
    trainer="miles",
    recognises=lambda row: True,
    also_reads=("status", "weight_versions"),
    stop_reason_advice=(
        "set metadata['stop_reason'] or metadata['exit_status'] in the generate function, "
        "or pass --stop-reason.fallback status"
    ),
    index=("index", "sample_index"),
    group=("group_index",),
    stop_reason=("metadata.exit_status", "metadata.abort_reason"),
    status=(status_of,),
    turns=("metadata.round_number", generation_calls),
)
