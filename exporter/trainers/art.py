"""ART: `.art/<project>/models/<model>/trajectories/<split>/<step>.parquet`, or older JSONL."""

import re
from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo, before_first_reply, child, from_json, items_of
from exporter.trainers.places import Place

_PATH = re.compile(
    r"(?P<run>.*/models/[^/]+)/trajectories/(?P<split>[^/]+)/(?P<step>[0-9]{4,15})\.(parquet|jsonl)"
)


def _locate(path: PurePath) -> Place | None:
    """A split can have any name, and all but `train` are evals."""
    if (found := _PATH.fullmatch(str(path))) is None:
        return None
    folder, step = PurePath(found["run"]), int(found["step"])
    return Place(folder, "train" if found["split"] == "train" else "eval", step)


def _conversation(trajectory: Any) -> list[Any]:
    """Of recorded exchanges, the last has the whole conversation."""
    written = items_of(child(trajectory, "messages_and_choices"))
    for exchanges in (child(trajectory, "exchanges") or {}).values():
        for last in () if written else items_of(exchanges)[-1:]:
            request, response = child(last, "request"), child(last, "response")
            given = (
                child(request, "messages") or child(request, "input") or child(request, "prompt")
            )
            written = (
                [{"role": "user", "content": given}] if isinstance(given, str) else items_of(given)
            )
            replies = child(response, "choices") or child(response, "output")
            written = written + (items_of(replies) or [response] * bool(response))
    return written


def _message(item: Any) -> Any:
    """A choice is a message that the model wrote."""
    if child(item, "finish_reason"):
        return child(item, "message") or {"role": "assistant", "content": child(item, "text")}
    return (
        item | {"tool_calls": from_json(item.get("tool_calls"))} if isinstance(item, dict) else item
    )


def _sample(row: Row, trajectory: Any) -> Row:
    written = _conversation(trajectory)
    endings = list(filter(None, (child(item, "finish_reason") for item in written)))
    flat = items_of(row.get("messages"))
    messages = list(map(_message, flat or written))
    metrics = found if isinstance(found := from_json(row.get("metrics")), dict) else {}
    metadata = found if isinstance(found := from_json(row.get("metadata")), dict) else {}
    trained = sum(child(message, "trainable") is True for message in flat) or len(endings)
    return row | {
        "messages": messages,
        "prompt": before_first_reply(messages),
        "turns": trained or None,
        "ending": "completed"
        if endings[-1:] in (["stop"], ["tool_calls"])
        else child(endings, "-1"),
        "status": ("truncated" if endings[-1] == "length" else "completed") if endings else None,
        "duration": metrics.get("duration"),
        "reward_components": {
            name: value for name, value in metrics.items() if re.search("reward|score", name)
        },
        "metadata": metadata | metrics,
        "trajectory_json": None,
    }


def _samples(row: Row) -> list[Row]:
    if "trajectories" in row:
        group = [each for each in items_of(row["trajectories"]) if isinstance(each, dict)]
        return [
            _sample(each, each) | {"group": group[:1], "name": [group[0], n]}
            for n, each in enumerate(group)
        ]
    if row.get("reward") is None and row.get("trajectory_index") is None:
        return []  # It stands for an empty group.
    return [_sample(row, from_json(row.get("trajectory_json")))]


def _with_split(path: PurePath, sample: Row) -> Row:
    """Several evals can be logged at one step."""
    is_usual = path.parent.name in ("train", "val")
    return sample if is_usual else sample | {"dataset": path.parent.name}


ART = Layout(
    name="art",
    trainer="art",
    redo=Redo.OVERWRITES,
    recognises=lambda row: "trajectories" in row or {"reward", "messages"} <= row.keys(),
    locate=_locate,
    known_by_path=True,
    shares_steps=True,
    hidden_folder=".art",
    leaves=_samples,
    beside=_with_split,
    reads_every_key=True,
    also_reads=("trajectories",),
    stop_reason_advice="put a `stop_reason` into each trajectory's `metadata`",
    index=("name",),
    group=("group_index", "group"),
    stop_reason=("ending",),
    turns=("turns",),
    messages=("messages",),
)
