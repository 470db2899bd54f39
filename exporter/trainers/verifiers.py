"""verifiers: an eval's `results.jsonl` or, from 0.4, its `traces.jsonl`. Both are eval step 0."""

from itertools import takewhile
from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import (
    Layout,
    assistant_messages,
    child,
    derived_from,
    items_of,
    lookup,
    prompt_and_completion,
)
from exporter.trainers.places import Place, stem_of

NORMAL_ENDINGS = (
    *("agent_completed", "user_closed", "no_tools_called", "mcp_no_tool_calls"),
    *("has_final_env_response", "answer_ready", "is_done", "openenv_done"),
)
_LIMITS = (
    *("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens"),
    *("context_length", "compaction_failed"),
)


def _locate_results(path: PurePath) -> Place | None:
    return Place(path.parent, "eval", 0) if stem_of(path.name).lower() == "results" else None


def _result_status(row: Row) -> str | None:
    if row.get("error"):
        return "failed"
    if row.get("is_truncated") is True:
        return "truncated"
    # Old files have neither field, and so cannot say that nothing went wrong.
    return "completed" if "is_truncated" in row or "error" in row else None


def question_of(row: Row) -> list[Any] | None:
    """Stands in for `example_id` in old files, whose `id` can count rows while prompts cycle.

    The answer belongs to it because a game gives every task the same prompt.
    """
    return [row["prompt"], row.get("answer")] if row.get("prompt") else None


@derived_from("is_filtered")
def _is_unfiltered(row: Row) -> bool | None:
    """prime-rl adds this field."""
    return not row["is_filtered"] if isinstance(row.get("is_filtered"), bool) else None


VERIFIERS = Layout(
    name="verifiers",
    trainer="verifiers",
    recognises=lambda row: {"completion", "reward"} <= row.keys() and "step" not in row,
    locate=_locate_results,
    also_reads=("error", "is_truncated", "completion", "answer"),
    normal_endings=NORMAL_ENDINGS,
    stop_reason_advice="newer versions of verifiers record `stop_condition`; upgrade it",
    group=("group_id", "example_id", question_of, "id"),
    group_id=("group_id", "example_id"),
    task=("example_id", question_of),
    stop_reason=("stop_condition", "error.error", "error"),
    status=(_result_status,),
    trained=(_is_unfiltered,),
    turns=("num_turns", "metrics.num_turns", lambda row: assistant_messages(row.get("completion"))),
    response_length=("response_length", "token_usage.output_tokens"),
    dataset=("env_name", "task"),
    response=("completion",),
    messages=(prompt_and_completion,),
)


def is_trace_or_episode(row: Row) -> bool:
    return {"nodes", "rewards"} <= row.keys() or {"traces", "ok"} <= row.keys()


def is_trainable(trace: Any) -> bool:
    """Judges and simulated users leave traces too."""
    return isinstance(trace, dict) and lookup(trace, "agent.trainable") is not False


def traces_in(row: Row) -> list[Row]:
    """An episode's trainable traces, or the episode itself if it failed before it left one."""
    if "traces" not in row:
        return [row]
    episode = {key: value for key, value in row.items() if key != "traces"}
    episode["episode_id"] = row.get("id")
    leaves = [episode | trace for trace in items_of(row["traces"]) if is_trainable(trace)]
    if row.get("ok") is False:
        # The environment or a judge can fail after the agent's own trace has ended well.
        others = (child(trace, "errors") for trace in items_of(row["traces"]))
        errors = row.get("errors") or next(filter(None, others), None)
        return [
            leaf | {"ok": False, "errors": leaf.get("errors") or errors}
            for leaf in leaves or [episode]
        ]
    return leaves or [episode]


def _locate_traces(path: PurePath) -> Place | None:
    # Below `all` and `effective` lie a trainer's steps, which must not pass for an eval.
    if stem_of(path.name).lower() != "traces" or path.parent.name in ("all", "effective"):
        return None
    return Place(path.parent, "eval", 0)


def _sampled(row: Row) -> list[Any]:
    return [node for node in items_of(row.get("nodes")) if child(node, "sampled") is True]


def _messages(nodes: Any) -> list[Any]:
    return [child(node, "message") for node in nodes]


def _prompt(row: Row) -> list[Any]:
    nodes = items_of(row.get("nodes"))
    return _messages(takewhile(lambda node: child(node, "sampled") is not True, nodes))


def _model_calls(row: Row) -> list[Any]:
    """Before there were `calls`, a sampled node held the finish reason and the usage."""
    calls = items_of(row.get("calls")) or _sampled(row)
    return [call for call in calls if child(call, "error") is None]


def _was_cut_short(row: Row) -> bool:
    """verifiers works this out when asked, and does not write it down."""
    condition, last_call = row.get("stop_condition"), child(_model_calls(row), "-1")
    timed_out = isinstance(condition, str) and condition.endswith("_timeout")
    return timed_out or condition in _LIMITS or child(last_call, "finish_reason") == "length"


def _trace_status(row: Row) -> str | None:
    if row.get("ok") is False or ("ok" not in row and row.get("errors")):
        return "failed"
    if row.get("is_truncated") is True or row.get("is_timeout") is True or _was_cut_short(row):
        return "truncated"
    return "completed" if "ok" in row or "errors" in row else None


def _output_tokens(row: Row) -> Any:
    """A count of 0 means that the model's server reports no usage."""
    if row.get("num_output_tokens"):
        return row["num_output_tokens"]
    counts = [child(child(call, "usage"), "completion_tokens") for call in _model_calls(row)]
    return sum(count for count in counts if type(count) is int) or None


def _reward(row: Row) -> float | None:
    rewards = row.get("rewards")
    parts = list(rewards.values()) if isinstance(rewards, dict) else items_of(rewards)
    scored = [part if isinstance(part, dict) else {"score": part} for part in parts]
    try:
        terms = [
            float(p["score"]) * float(p.get("weight", 1)) for p in scored if p["score"] is not None
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return sum(terms) if terms else None


_TASK = ("task.key", "task.hash", "task.data.idx")

VERIFIERS_TRACES = Layout(
    name="verifiers-traces",
    trainer="verifiers",
    recognises=lambda row: is_trace_or_episode(row) and lookup(row, "run.type") != "train",
    locate=_locate_traces,
    leaves=traces_in,
    also_reads=(
        *("id", "traces", "agent", "nodes", "calls", "rewards", "ok", "errors"),
        *("is_truncated", "is_timeout", "num_output_tokens"),
    ),
    normal_endings=NORMAL_ENDINGS,
    index=("episode_id",),
    sample_id=("episode_id", "id"),
    group=("group.id", *_TASK),
    group_id=("group.id",),
    task=_TASK,
    stop_reason=("stop_condition", "errors.-1.type"),
    status=(_trace_status,),
    error=("errors",),
    trained=(_is_unfiltered,),
    turns=(lambda row: len(_sampled(row)) if "nodes" in row else None,),
    reward=(_reward,),
    response_length=(_output_tokens,),
    dataset=("env.name", "env.id"),
    prompt=(_prompt,),
    response=(lambda row: _messages(_sampled(row)[-1:]),),
    messages=(lambda row: _messages(items_of(row.get("nodes"))),),
)
