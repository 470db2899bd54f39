"""Relax: `rollout_data/<step>.pt`, and `rollout_result/{train,eval}/<step>.jsonl`."""

from fnmatch import fnmatch
from pathlib import PurePath

from exporter import storage
from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo
from exporter.trainers.miles import was_trained
from exporter.trainers.places import SPLITS, Place, usual_place


def _locate_result(path: PurePath) -> Place:
    """The result folder can have any name. But several of them side by side are several runs."""
    place = usual_place(path)
    results = path.parent.parent
    if path.parent.name not in SPLITS or place.folder != results:
        return place
    beside = storage.folders_in(results.parent)
    neighbours = (
        entry
        for name in beside
        for split in SPLITS
        if name != results.name
        for entry in storage.entries(results.parent / name / split)
        if fnmatch(entry.name, "*[0-9].jsonl*")
    )
    if "rollout_data" not in beside and any(neighbours):
        return place
    return place._replace(folder=results.parent)


def _is_observation(path: PurePath, row: Row) -> bool:
    """`--dump-agentic-obs` writes shards of conversations, and the stages of each group."""
    is_stage = path.parent.name == "stages" and {"stage", "group_id"} <= row.keys()
    return is_stage or "sample_export_id" in row


RELAX = Layout(
    name="relax",
    redo=Redo.OVERWRITES,
    trainer="relax",
    recognises=lambda row: "abort_count" in row or "decoded_tokens" in row,
    is_companion=_is_observation,
    has_companions=True,
    stop_reason_advice=(
        "set metadata['rollout_stop_reason'] in the agent, or pass --stop-reason.fallback status"
    ),
    index=("index", "sample_index"),
    group=("group_index",),
    trained=(was_trained,),
    dataset=(*Layout.dataset, "metadata.rm_type"),
)

RELAX_RESULTS = Layout(
    name="relax-results",
    redo=Redo.OVERWRITES,
    trainer="relax",
    recognises=lambda row: {"agent_turns", "rollout_id"} <= row.keys() and "metadata" not in row,
    locate=_locate_result,
    stop_reason_advice=(
        "Relax's result files have none; start the trainer with --dump-details DIR for .pt dumps, "
        "or pass --stop-reason.fallback status"
    ),
    step=("step", "rollout_id"),
    index=("sample_index",),
    group=("group_index",),
    turns=("agent_turns",),
)
