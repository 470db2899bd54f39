"""miles: `rollout_data/<step>.pt`. Also any torch dump that no other trainer claims."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

from exporter import storage
from exporter.errors import DumpError
from exporter.formats.format import Row
from exporter.formats.torch.values import LazyArray, LazyList
from exporter.trainers.layout import (
    Candidate,
    Folders,
    Layout,
    LooksLikeADump,
    Redo,
    child,
    derived_from,
)
from exporter.trainers.places import Place, Split, last_number_in_name
from exporter.trainers.verifiers import NORMAL_ENDINGS

_CONVERSATION_FIELDS = frozenset(
    {"sample_index", "group_index", "status", "reward", "prompt", "messages"}
)
_DUMP_OF_POLICY = re.compile(r"(?:eval_)?(?!eval_)(.+)_[0-9]+\.pt")


@derived_from("weight_versions")
def generation_calls(row: Row) -> int | None:
    """A partial rollout also gains a weight version each time it is resumed, which is no turn."""
    versions = row.get("weight_versions")
    if not isinstance(versions, list | tuple | LazyList):
        return None
    was_resumed = child(row.get("metadata"), "start_rollout_id") is not None
    return None if was_resumed else len(versions) or None


@derived_from("remove_sample", "loss_mask")
def was_trained(row: Row) -> bool | None:
    """The dump is written before the mask of a removed sample is zeroed, so both are checked."""
    removed, mask = row.get("remove_sample"), row.get("loss_mask")
    if removed is True:
        return False
    if isinstance(mask, list):
        return 1 in mask or any(type(weight) in (int, float) and weight for weight in mask)
    if isinstance(mask, LazyArray):
        return bool(mask.load().any())
    if isinstance(mask, LazyList):
        return mask.any()
    return True if removed is False else None


def _is_companion(path: PurePath, row: Row) -> bool:
    """These are written before the first dump, so no `rollout_data` beside them gives them away."""
    if {"ts", "kind", "sample_index", "weight_version"} <= row.keys():
        return True  # An event for miles's own dashboard.
    if not row.keys() - {"sample_occurrence"} <= _CONVERSATION_FIELDS:
        return False
    if path.parent.name == "trajectory" and (not row or "messages" in row):
        return True
    if not row.keys() >= _CONVERSATION_FIELDS:
        return False
    if "sample_occurrence" in row:
        return True
    if path.parent.name != "trajectories":
        return False
    if "rollout_data" not in storage.folders_in(path.parent.parent):
        raise LooksLikeADump(
            "it is taken for the conversations of a miles dump, by its folder and fields; "
            "if it is a dump itself, describe it under `layouts` in the config file"
        )
    return True


def _with_policy(place: Place, file: Candidate) -> Place:
    """With several policies, a dump's name is `[eval_]<trainer_model_id>_<step>.pt`."""
    if (named := _DUMP_OF_POLICY.fullmatch(file.path.name)) is None:
        return place
    rows = [file.first_row] if file.first_row else _rows_of_neighbours(file, named[1])
    if not any(row.get("trainer_model_id") == named[1] for row in rows):
        return place
    # The id itself may contain `eval` or `step`.
    split: Split = "eval" if file.path.name.startswith("eval_") else "train"
    return Place(place.folder, split, last_number_in_name(file.path.name), named[1])


def _rows_of_neighbours(file: Candidate, policy: str) -> Iterator[Row]:
    """An empty dump has no sample to say whether its name holds a policy."""
    names = (entry.name for entry in storage.entries(file.path.parent))
    own = (name for name in names if name.startswith(f"{policy}_") and name.endswith(".pt"))
    for path in map(file.path.with_name, islice(own, 10)):
        with suppress(DumpError):
            yield from file.rows_of(path)[:1]


def _status(row: Row) -> Any:
    """slime's agents call every leaf completed, and note truncation in the metadata."""
    status = row.get("status")
    if child(row.get("metadata"), "truncated") is True and str(status).lower() == "completed":
        return "truncated"
    return status


@derived_from("metadata.exit_status", "metadata.agent_metrics")
def _exit_status(row: Row) -> Any:
    """OpenEnv agents exit as `completed` whatever ended the episode, and say why elsewhere."""
    metadata = row.get("metadata")
    status = child(metadata, "exit_status")
    if status is None or status == "completed":
        return child(child(metadata, "agent_metrics"), "end_reason") or status
    return status


@derived_from("metadata.agent_exit_code")
def _exit_code(row: Row) -> str | None:
    """Of slime's coding agent, whose older dumps cannot be told from those of miles."""
    metadata = row.get("metadata")
    code = child(metadata, "agent_exit_code")
    if type(code) is not int or code.bit_length() > 32:
        return None
    if code == 0:
        return "truncated" if child(metadata, "truncated") is True else "completed"
    return f"{'timeout' if code < 0 else 'agent_error'}: exit code {code}"


MILES = Layout(
    name="miles",
    trainer="miles",
    redo=Redo.OVERWRITES,
    recognises=lambda row: True,
    refine=_with_policy,
    other_files=r"train_data/.*\.pth?|dashboard_columns/.*",
    other_folders=(
        Folders(".*/(trajectory|train_data|dashboard|dashboard_columns|events)", "rollout_data"),
    ),
    is_companion=_is_companion,
    has_companions=True,
    also_reads=("status", "trainer_model_id"),
    normal_endings=("task_complete", *NORMAL_ENDINGS),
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
