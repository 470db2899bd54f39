"""Newer verifiers: `<run>/traces.jsonl`, a trace or an episode a row, read as eval step 0."""

from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.layouts.layout import Layout, child, lookup
from exporter.layouts.places import Place, stem_of

_LIMITS = (
    "max_turns",
    "max_input_tokens",
    "max_output_tokens",
    "max_total_tokens",
    "compaction_failed",
)


def is_trace_or_episode(row: Row) -> bool:
    return {"nodes", "rewards"} <= row.keys() or {"traces", "ok"} <= row.keys()


def _locate(path: PurePath) -> Place | None:
    # Below `all` and `effective` lie a trainer's steps, which must not pass for an eval.
    if stem_of(path.name).lower() != "traces" or path.parent.name in ("all", "effective"):
        return None
    return Place(path.parent, "eval", 0)


def _traces(row: Row) -> list[Row]:
    """An episode's trainable traces, or the episode itself if it failed before it left one."""
    if "traces" not in row:
        return [row]
    episode = {key: value for key, value in row.items() if key != "traces"}
    traces = row["traces"] if isinstance(row["traces"], list) else []
    return [
        {**episode, **trace, "episode_id": row.get("id")}
        for trace in traces
        if isinstance(trace, dict) and lookup(trace, "agent.trainable") is not False
    ] or [episode]


def _nodes(row: Row) -> list[Any]:
    nodes = row.get("nodes")
    return nodes if isinstance(nodes, list) else []


def _sampled(row: Row) -> list[Any]:
    return [child(node, "message") for node in _nodes(row) if child(node, "sampled") is True]


def _prompt(row: Row) -> list[Any]:
    messages = []
    for node in _nodes(row):
        if child(node, "sampled") is True:
            break
        messages.append(child(node, "message"))
    return messages


def _was_cut_short(row: Row) -> bool:
    """verifiers works this out when asked, and does not write it down."""
    calls = row["calls"] if isinstance(row.get("calls"), list) else []
    endings = [child(call, "finish_reason") for call in calls if child(call, "error") is None]
    return row.get("stop_condition") in _LIMITS or endings[-1:] == ["length"]


def _status(row: Row) -> str | None:
    if row.get("ok") is False or ("ok" not in row and row.get("errors")):
        return "failed"
    if row.get("is_truncated") is True or _was_cut_short(row):
        return "truncated"
    return "completed" if "ok" in row or "errors" in row else None


def _reward(row: Row) -> float | None:
    rewards = row.get("rewards")
    parts = list(rewards.values()) if isinstance(rewards, dict) else rewards
    if not isinstance(parts, list):
        return None
    scored = [part if isinstance(part, dict) else {"score": part} for part in parts]
    try:
        terms = [
            float(p["score"]) * float(p.get("weight", 1)) for p in scored if p["score"] is not None
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return sum(terms) if terms else None


VERIFIERS_TRACES = Layout(
    name="verifiers-traces",
    trainer="verifiers",
    recognises=lambda row: is_trace_or_episode(row) and lookup(row, "run.type") != "train",
    locate=_locate,
    leaves=_traces,
    also_reads=(
        "id",
        "traces",
        "nodes",
        "calls",
        "rewards",
        "ok",
        "errors",
        "is_truncated",
        "num_output_tokens",
    ),
    index=("episode_id",),
    group=("group.id", "task.key", "task.hash", "task.data.idx"),
    stop_reason=("stop_condition",),
    status=(_status,),
    turns=(lambda row: len(_sampled(row)) if "nodes" in row else None,),
    reward=(_reward,),
    # It is 0 where the model's server reports no usage.
    response_length=(lambda row: row.get("num_output_tokens") or None,),
    dataset=("env.name", "env.id"),
    prompt=(_prompt,),
    response=(lambda row: _sampled(row)[-1:],),
    messages=(lambda row: [child(node, "message") for node in _nodes(row)],),
)
