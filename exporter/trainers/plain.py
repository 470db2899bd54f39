"""Anyone's own logger: a JSONL file per step, or one file whose rows carry their step."""

from exporter.formats.format import Row
from exporter.formats.parquet import PARQUET
from exporter.formats.whole import JSONL
from exporter.trainers.layout import Candidate, Layout, first_present
from exporter.trainers.miles import generation_calls, was_trained
from exporter.trainers.places import (
    Place,
    is_numbered_like_a_shard,
    last_number_in_name,
    mentions_rollouts,
    step_in_name,
    usual_place,
    words_of,
)

_SAMPLE_FIELDS = frozenset(
    {"sample_index", "group_index", "stop_reason", "rollout_stop_reason", "rollout_turns"}
    | {"agent_turns", "exit_status", "abort_reason", "round_number"}
)
# Samples have these, but so do metrics logs and data sets.
_AMBIGUOUS_FIELDS = frozenset(("reward", "response", "response_length", "status"))
_METRICS = frozenset(("loss", "lr", "learning_rate", "grad_norm"))
_EVENT_FIELDS = frozenset(
    {
        "ts",
        "time",
        "timestamp",
        "asctime",
        "level",
        "levelname",
        "logger",
        "msg",
        "message",
        "event",
    }
)
# No sign of a dump by themselves, but neither a metrics log nor a program's log has them.
_EPISODE_FIELDS = frozenset(
    {"prompt", "response", "completion", "messages", "tokens", "index", "task_id", "task"}
)


def _is_surely_a_sample(row: Row) -> bool:
    metadata = row.get("metadata")
    return not _SAMPLE_FIELDS.isdisjoint(row) or (
        isinstance(metadata, dict) and not _SAMPLE_FIELDS.isdisjoint(metadata)
    )


def has_ambiguous_fields(row: Row) -> bool:
    return not _AMBIGUOUS_FIELDS.isdisjoint(row)


def has_scored_text(row: Row) -> bool:
    return "response" in row and "reward" in row


def is_metrics_log(file: Candidate) -> bool:
    """Even with a step in its path, as in a checkpoint. But a sample can have a `loss` too."""
    rows = list(filter(has_ambiguous_fields, file.rows))
    keys, name = {key for row in rows for key in row}, file.path.name
    if not keys.isdisjoint(_EPISODE_FIELDS) or not any(map(_is_metric, keys)):
        return False
    if "metrics" in words_of(name):
        return True
    steps = {str(first_present(row, PLAIN.step)) for row in rows}
    named_as_dump = step_in_name(name) is not None or mentions_rollouts(name)
    return not keys.isdisjoint(_METRICS) and not (named_as_dump and 2 * len(steps) <= len(rows))


def _is_metric(key: str) -> bool:
    return key in _METRICS or "/" in key


def _is_event(row: Row) -> bool:
    """A line of a program's log, whose `status` is that of a job or a request."""
    return (
        _AMBIGUOUS_FIELDS.intersection(row) == {"status"}
        and _EPISODE_FIELDS.isdisjoint(row)
        and not _EVENT_FIELDS.isdisjoint(row)
    )


def is_plain_dump(file: Candidate) -> bool:
    """Weighs the signs in a file none of whose rows is surely a sample."""
    name, rows = file.path.name, list(filter(has_ambiguous_fields, file.rows))
    if all(map(_is_event, rows)) or is_metrics_log(file):
        return False
    scored_text = any(map(has_scored_text, rows))
    if file.format is not JSONL and not scored_text and len(rows) < 2:
        return False  # One object with a reward is a summary.
    # Data sets are often shards of prompts and responses, named like `train_0.jsonl`.
    only_text = all(_AMBIGUOUS_FIELDS.intersection(row) == {"response"} for row in rows)
    named_as_data = file.format is PARQUET or name.lower().startswith(("train", "data", "val"))
    if usual_place(file.path).step is not None and not (only_text and named_as_data):
        return True
    steps = [str(step) for row in rows if (step := first_present(row, PLAIN.step)) is not None]
    logs_metrics = any(_is_metric(key) for row in rows for key in row)
    several_a_step = 2 * len(set(steps)) <= len(steps) and not logs_metrics
    if steps and (several_a_step or any("response" in row for row in rows)):
        return True
    return scored_text and last_number_in_name(name) is not None


def _leave_steps_of_shards_to_rows(place: Place, file: Candidate) -> Place:
    if is_numbered_like_a_shard(file.path.name) and file.first_row.get("step") is not None:
        return place._replace(step=usual_place(file.path.with_name("shard.jsonl")).step)
    return place


PLAIN = Layout(
    name="jsonl",
    trainer="jsonl",
    recognises=_is_surely_a_sample,
    refine=_leave_steps_of_shards_to_rows,
    step=("step", "rollout_id"),
    split=("split",),
    index=("sample_index", "index"),
    sample_id=("sample_index", "index"),
    group=("group_index",),
    group_id=("group_index",),
    task=(*Layout.task, "task"),
    trained=("trained", was_trained),
    stop_reason=("metadata.exit_status", "metadata.abort_reason"),
    turns=("agent_turns", "metadata.round_number", generation_calls),
)
