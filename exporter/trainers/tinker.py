"""Tinker cookbook: `iteration_<step>/{train,eval_<label>}_rollout_summaries.jsonl`."""

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo, child, items_of, lookup
from exporter.trainers.places import locate_by

_STATUS_OF_REASON = {
    **dict.fromkeys(("completed", "tool_stopped"), "completed"),
    **dict.fromkeys(("max_turns", "max_tokens", "max_sampled_tokens"), "truncated"),
    **dict.fromkeys(("max_tool_calls", "context_overflow"), "truncated"),
    **dict.fromkeys(("parse_error", "rollout_timeout"), "failed"),
}


def _stop_reason(row: Row) -> str | None:
    metrics = lookup(row, "steps.-1.metrics")
    flags = metrics.items() if isinstance(metrics, dict) else ()
    return next((key[5:] for key, is_set in flags if key.startswith("stop/") and is_set), None)


def _sampled_tokens(row: Row) -> int | None:
    lengths = [child(step, "ac_len") for step in items_of(row.get("steps"))]
    return sum(lengths) if lengths and all(type(n) is int for n in lengths) else None


def _dataset(row: Row) -> str:
    """The label of an eval, or else the tags of the environment."""
    _, _, label = str(row.get("split")).partition("/")
    return label or "/".join(map(str, items_of(row.get("tags"))))


TINKER = Layout(
    name="tinker",
    trainer="tinker",
    redo=Redo.OVERWRITES,
    recognises=lambda row: {"traj_idx", "total_reward"} <= row.keys(),
    locate=locate_by(
        r"(?P<run>.*?)(/iteration_(?P<step>[0-9]{1,15}))?"
        r"/(?P<split>train|eval)_([^/]*_)?rollout_summaries\.[^/]*"
    ),
    known_by_path=True,
    shares_steps=True,
    also_reads=("steps", "split", "tags", "traj_idx"),
    normal_endings=("tool_stopped",),
    stop_reason_advice="have the environment set the metric `stop/<reason>` in its last step",
    step=("iteration",),
    sample_id=(lambda row: f"{row.get('group_idx')}/{row.get('traj_idx')}",),
    group=("group_idx",),
    stop_reason=(_stop_reason,),
    status=(lambda row: _STATUS_OF_REASON.get(_stop_reason(row) or ""),),
    turns=(lambda row: len(row["steps"]) if isinstance(row.get("steps"), list) else None,),
    reward=("total_reward",),
    response_length=(_sampled_tokens,),
    dataset=(_dataset,),
)
