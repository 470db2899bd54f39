"""verifiers: `outputs/evals/<env>--<model>/<id>/results.jsonl`, read as eval step 0."""

from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.layouts.layout import Layout, child
from exporter.layouts.places import Place, stem_of


def _locate(path: PurePath) -> Place | None:
    return Place(path.parent, "eval", 0) if stem_of(path.name).lower() == "results" else None


def _status(row: Row) -> str | None:
    if row.get("error"):
        return "failed"
    if row.get("is_truncated") is True:
        return "truncated"
    # Old files have neither field, and so cannot say that nothing went wrong.
    return "completed" if "is_truncated" in row or "error" in row else None


def _assistant_messages(row: Row) -> int | None:
    completion = row.get("completion")
    if not isinstance(completion, list):
        return None
    return sum(child(message, "role") == "assistant" for message in completion)


def _conversation(row: Row) -> list[Any] | None:
    prompt, completion = row.get("prompt"), row.get("completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return None
    return _as_messages(prompt, "user") + _as_messages(completion, "assistant")


def _as_messages(value: Any, role: str) -> list[Any]:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": value}] if value else []


VERIFIERS = Layout(
    name="verifiers",
    trainer="verifiers",
    recognises=lambda row: {"completion", "reward"} <= row.keys() and "step" not in row,
    locate=_locate,
    also_reads=("error", "is_truncated", "completion"),
    stop_reason_advice="newer versions of verifiers record `stop_condition`; upgrade it",
    normal_endings=("no_tools_called", "has_final_env_response"),
    group=("group_id", "example_id", "id"),
    group_id=("group_id", "example_id"),
    stop_reason=("stop_condition",),
    status=(_status,),
    turns=("num_turns", "metrics.num_turns", _assistant_messages),
    dataset=("env_name", "task"),
    response=("completion",),
    messages=(_conversation,),
)
