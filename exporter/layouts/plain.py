"""Anyone's own logger: a JSONL file per step, or one file whose rows carry their step."""

from exporter.formats.format import Row
from exporter.layouts.layout import Layout
from exporter.layouts.miles import generation_calls, was_trained

_SAMPLE_FIELDS = frozenset(
    {"sample_index", "group_index", "stop_reason", "rollout_stop_reason", "rollout_turns"}
    | {"agent_turns", "exit_status", "abort_reason", "round_number"}
)

AMBIGUOUS_FIELDS = frozenset(("reward", "response", "response_length", "status"))
"""Samples have these, but so do metrics logs and data sets."""


def is_surely_a_sample(row: Row) -> bool:
    metadata = row.get("metadata")
    return not _SAMPLE_FIELDS.isdisjoint(row) or (
        isinstance(metadata, dict) and not _SAMPLE_FIELDS.isdisjoint(metadata)
    )


PLAIN = Layout(
    name="jsonl",
    trainer="jsonl",
    recognises=is_surely_a_sample,
    also_reads=("weight_versions", "remove_sample", "loss_mask"),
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
