"""prime-rl: `rollouts/step_<step>/`, with verifiers' rows or, from v0.7, traces or episodes."""

import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from exporter.containers.jsonl import Row
from exporter.layouts.layout import Layout, child, first_present, lookup
from exporter.layouts.places import Place
from exporter.layouts.verifiers import VERIFIERS

_STEP = r"(?P<run>.*?)(/rollouts)?/step_(?P<step>[0-9]{1,15})/(?P<split>train|eval)"
_ROLLOUTS = re.compile(_STEP + r"_rollouts[^/]*", re.IGNORECASE | re.DOTALL)
_TRACES = re.compile(_STEP + r"/all/traces\.[^/]*", re.IGNORECASE | re.DOTALL)


def _place(pattern: re.Pattern[str], path: PurePath) -> Place | None:
    if match := pattern.fullmatch(str(path)):
        split = match["split"].lower()
        return Place(
            PurePath(match["run"] or "/"),
            "eval" if split == "eval" else "train",
            int(match["step"]),
        )
    return None


def _group_in_environment(row: Row) -> Any:
    """Example ids start over in each environment."""
    example = first_present(row, ("example_id", "id"))
    return example if example is None or "env_name" not in row else f"{row['env_name']}/{example}"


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


def _status(row: Row) -> str | None:
    if row.get("ok") is False or ("ok" not in row and row.get("errors")):
        return "failed"
    if row.get("is_truncated") is True:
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


PRIME_RL_ROLLOUTS = replace(
    VERIFIERS,
    name="prime-rl-rollouts",
    trainer="prime-rl",
    recognises=lambda row: {"completion", "reward"} <= row.keys(),
    locate=lambda path: _place(_ROLLOUTS, path),
    shares_steps=True,
    also_reads=(*VERIFIERS.also_reads, "example_id", "id"),
    group=("group_id", _group_in_environment),
)

PRIME_RL_TRACES = Layout(
    name="prime-rl-traces",
    trainer="prime-rl",
    recognises=lambda row: "nodes" in row or "traces" in row,
    locate=lambda path: _place(_TRACES, path),
    leaves=_traces,
    also_reads=("id", "traces", "nodes", "rewards", "ok", "errors", "is_truncated"),
    index=("episode_id",),
    group=("group_id", "info.group_id", "group.id"),
    stop_reason=("stop_condition",),
    status=(_status,),
    turns=(lambda row: len(_sampled(row)) if "nodes" in row else None,),
    reward=(_reward,),
    dataset=("env.name", "env_name", "info.env_name"),
    prompt=(_prompt,),
    response=(lambda row: _sampled(row)[-1:],),
    messages=(lambda row: [child(node, "message") for node in _nodes(row)],),
)
