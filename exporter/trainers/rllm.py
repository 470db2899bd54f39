"""rllm: `episodes/{train,val}_step_<step>_epoch_<epoch>/episode_*.json`, one episode to a file."""

from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo, before_first_reply, child, items_of, lookup
from exporter.trainers.places import locate_by

_STEP_FOLDER = r"(?P<split>train|val)_step_(?P<step>[0-9]{1,15})_epoch_[0-9]+"
# Each step of a trajectory repeats the conversation so far.
_CONVERSATION = "steps.-1.chat_completions"


def _trajectories(row: Row) -> list[Row]:
    """An episode's trajectories, or the episode itself if it failed before it left one."""
    episode = {key: value for key, value in row.items() if key != "trajectories"}
    found = [each for each in items_of(row.get("trajectories")) if isinstance(each, dict)]
    return [episode | trajectory for trajectory in found] or [episode]


def _group(row: Row) -> str:
    """An episode's id is `<group>:<number>`."""
    return str(row.get("episode_id")).rpartition(":")[0]


def _stop_reason(row: Row) -> str | None:
    reason = row.get("termination_reason")
    return reason if isinstance(reason, str) and reason != "unknown" else None


def _status(row: Row) -> str | None:
    reason = _stop_reason(row) or ""
    if reason in ("error", "timeout"):
        return "failed"
    if reason.startswith("max_"):
        return "truncated"
    return "completed" if reason == "env_done" else None


def _replies(row: Row) -> list[Any]:
    return [m for m in items_of(lookup(row, _CONVERSATION)) if child(m, "role") == "assistant"]


RLLM = Layout(
    name="rllm",
    trainer="rllm",
    redo=Redo.ADDS_FILES,
    slot="task",
    recognises=lambda row: {"episode_id", "trajectories"} <= row.keys(),
    locate=locate_by(rf"(?P<run>.*?)(/episodes)?/{_STEP_FOLDER}/episode_[^/]*"),
    known_by_path=True,
    shares_steps=True,
    dump_files=r"(.*_epoch_[0-9]+/episode_|.*/episode_hash).*\.json(\.gz|\.zstd?)?",
    leaves=_trajectories,
    also_reads=("trajectories", "termination_reason"),
    stop_reason_advice="have the workflow set the episode's `termination_reason`",
    index=("episode_id",),
    sample_id=("episode_id",),
    group=(_group,),
    group_id=(_group,),
    task=("task_hash",),
    stop_reason=(_stop_reason,),
    status=(_status,),
    turns=("num_steps",),
    dataset=("task.data_source", *Layout.dataset),
    prompt=(lambda row: before_first_reply(lookup(row, _CONVERSATION)),),
    response=(lambda row: _replies(row)[-1:] or None, "steps.-1.model_response"),
    messages=(_CONVERSATION,),
)
