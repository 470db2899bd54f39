"""miles: `rollout_data/<step>.pt`. Also any torch dump that no other trainer claims."""

from typing import Any

from exporter.containers.torch import LazyArray, LazyList
from exporter.formats.format import Row
from exporter.layouts.layout import Layout, child


def generation_calls(row: Row) -> int | None:
    """A partial rollout also gains a weight version each time it is resumed, which is no turn."""
    versions = row.get("weight_versions")
    if not isinstance(versions, list | tuple | LazyList):
        return None
    was_resumed = child(row.get("metadata"), "start_rollout_id") is not None
    return None if was_resumed else len(versions) or None


def was_trained(row: Row) -> bool | None:
    """The dump is written before the mask of a removed sample is zeroed, so both are checked."""
    removed, mask = row.get("remove_sample"), row.get("loss_mask")
    if removed is True:
        return False
    if isinstance(mask, list):
        return 1 in mask or any(type(weight) in (int, float) and weight for weight in mask)
    if isinstance(mask, LazyArray):
        return bool(mask.load().any())
    return True if removed is False or isinstance(mask, LazyList) else None


def _status(row: Row) -> Any:
    """slime's agents call every leaf completed, and note truncation in the metadata."""
    status = row.get("status")
    if child(row.get("metadata"), "truncated") is True and str(status).lower() == "completed":
        return "truncated"
    return status


def _exit_status(row: Row) -> Any:
    """OpenEnv agents exit as `completed` whatever ended the episode, and say why elsewhere."""
    metadata = row.get("metadata")
    status = child(metadata, "exit_status")
    if status is None or status == "completed":
        return child(child(metadata, "agent_metrics"), "end_reason") or status
    return status


def _exit_code(row: Row) -> str | None:
    """Of slime's coding agent, whose older dumps cannot be told from those of miles."""
    metadata = row.get("metadata")
    code = child(metadata, "agent_exit_code")
    if type(code) is not int or code.bit_length() > 32:
        return None
    if code == 0:
        return "truncated" if child(metadata, "truncated") is True else "completed"
    return f"{'timeout' if code == -1 else 'agent_error'}: exit code {code}"


MILES = Layout(
    name="miles",
    trainer="miles",
    recognises=lambda row: True,
    has_companions=True,
    also_reads=(
        *("status", "weight_versions", "remove_sample", "loss_mask"),
        *("metadata.exit_status", "metadata.agent_exit_code"),
    ),
    normal_endings=("task_complete", "no_tools_called", "has_final_env_response", "user_closed"),
    stop_reason_advice=(
        "set metadata['stop_reason'] or metadata['exit_status'] in the generate function, "
        "or pass --stop-reason.fallback status"
    ),
    index=("index", "sample_index"),
    sample_id=("index", "sample_index"),
    group=("group_index",),
    group_id=("group_index",),
    task=("metadata.verifiers.task_index", *Layout.task),
    stop_reason=(
        _exit_status,
        "metadata.abort_reason",
        "metadata.verifiers.stop_condition",
        _exit_code,
    ),
    status=(_status,),
    error=(*Layout.error, "metadata.verifiers.error"),
    trained=(was_trained,),
    turns=("metadata.round_number", generation_calls, "metadata.agent_metrics.turns"),
    dataset=(*Layout.dataset, "source", "metadata.source_name", "metadata.rm_type"),
)
