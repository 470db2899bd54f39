"""Inspect: `<time>_<task>_<id>.eval`, or the same log as one JSON document."""

from dataclasses import replace
from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo, assistant_messages, child, items_of, lookup
from exporter.trainers.places import locate_eval

_TIME = "[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}-[0-9]{2}-[0-9]{2}"
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "no": 0.0}
_ATTACHED = "attachment://"
_DEEPEST_ATTACHMENT = 8


def _resolved(value: Any, attachments: Any, depth: int = _DEEPEST_ATTACHMENT) -> Any:
    if isinstance(value, str) and value.startswith(_ATTACHED):
        return child(attachments, value.removeprefix(_ATTACHED)) or value
    if isinstance(value, list) and depth:
        return [_resolved(item, attachments, depth - 1) for item in value]
    if isinstance(value, dict) and depth:
        return {key: _resolved(item, attachments, depth - 1) for key, item in value.items()}
    return value


def _message(message: Any) -> Any:
    """A failed call has its text in `error`, and thoughts are parts of the content."""
    if not isinstance(message, dict):
        return message
    content = message.get("content") or child(message.get("error"), "message") or ""
    if isinstance(content, list):
        content = [
            {"thinking": part.get("summary" if part.get("redacted") else "reasoning") or " "}
            if child(part, "type") == "reasoning"
            else part
            for part in content
        ]
    marked = {"is_error": bool(message.get("error"))} if message.get("role") == "tool" else {}
    return message | marked | {"content": content}


def _scores(scores: Any) -> dict[str, Any]:
    """A scorer can give several values by name."""
    found = {}
    for scorer, score in scores.items() if isinstance(scores, dict) else ():
        value = child(score, "value")
        named = value if isinstance(value, dict) else {"": value}
        for name, each in named.items():
            grade = _GRADES.get(each.lower(), each) if isinstance(each, str) else each
            found[f"{scorer}_{name}" if name else scorer] = grade
    return found


def _sample(row: Row) -> Row:
    messages = list(map(_message, items_of(_resolved(row.get("messages"), row.get("attachments")))))
    error, scores = child(row.get("error"), "message"), _scores(row.get("scores"))
    limit, stop = lookup(row, "limit.type"), lookup(row, "output.choices.0.stop_reason")
    is_cut = limit or stop in ("max_tokens", "model_length")
    ending = f"{limit}_limit" if limit else "completed" if stop in (None, "tool_calls") else stop
    usage = row["model_usage"] if isinstance(row.get("model_usage"), dict) else {}
    # Other models are graders.
    tokens = child(usage.get(lookup(row, "eval.model")), "output_tokens")
    return {key: value for key, value in row.items() if key not in ("events", "attachments")} | {
        "name": f"{row.get('id')}:{row.get('epoch')}",
        "messages": messages,
        "ending": "error" if error else "completed" if ending == "stop" else ending,
        "status": "failed" if error else "truncated" if is_cut else "completed",
        "error": error,
        "reward": next(iter(scores.values()), None),
        "reward_components": scores if len(scores) > 1 else None,
        "turns": assistant_messages(messages or None),
        "response_length": tokens,
        "duration": row.get("total_time"),
    }


INSPECT = Layout(
    name="inspect",
    trainer="inspect",
    redo=Redo.OVERWRITES,
    recognises=lambda row: {"id", "epoch", "eval"} <= row.keys(),
    locate=locate_eval(r"(?P<run>.*)/(?P<name>[^/]*)\.eval"),
    known_by_path=True,
    dump_files=r".*\.eval",
    leaves=lambda row: [_sample(row)],
    also_reads=(
        *("id", "epoch", "attachments", "scores", "limit", "output", "model_usage", "eval"),
        "total_time",
    ),
    index=("name",),
    sample_id=("name",),
    group=("id",),
    group_id=("id",),
    task=("id",),
    stop_reason=("ending",),
    turns=("turn_count", "turns"),
    dataset=("eval.task",),
    messages=("messages",),
)


def _samples_of_log(log: Row) -> list[Row]:
    about = {"eval": {key: lookup(log, f"eval.{key}") for key in ("task", "model")}}
    return [_sample(row | about) for row in items_of(log.get("samples")) if isinstance(row, dict)]


INSPECT_JSON = replace(
    INSPECT,
    name="inspect-json",
    recognises=lambda row: {"version", "status", "eval"} <= row.keys(),
    locate=locate_eval(r"(?P<run>.*)/(?P<name>[^/]*)\.json"),
    known_by_path=False,
    dump_files=rf".*/{_TIME}.*_.*_.*\.json",
    leaves=_samples_of_log,
    also_reads=("samples", "eval"),
)
