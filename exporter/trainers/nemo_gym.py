"""NeMo Gym: a JSONL file of any name, and `<stem>_failures.jsonl` beside it."""

from itertools import groupby
from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo, child, first_present, items_of, lookup
from exporter.trainers.places import locate_eval

_FAILURE = "_ng_failure_class"


def _recognises(row: Row) -> bool:
    return _FAILURE in row or {"responses_create_params", "response", "reward"} <= row.keys()


def _is_written_by_model(item: Any) -> bool:
    kind = str(child(item, "type"))
    return child(item, "role") in (None, "assistant") and not kind.endswith("_output")


def _rollout(row: Row) -> list[Row]:
    given, output = (
        lookup(row, "responses_create_params.input"),
        items_of(lookup(row, "response.output")),
    )
    prompt = [{"role": "user", "content": given}] if isinstance(given, str) else items_of(given)
    failure = first_present(row, (_FAILURE, "failure_kind"))
    cut = lookup(row, "response.incomplete_details")
    ending = (
        failure or child(cut, "reason") or lookup(row, "response.metadata.ng_termination_reason")
    )
    detail = first_present(row, ("_ng_failure_message", "failure_reason", "error"))
    task, number = row.get("_ng_task_index"), row.get("_ng_rollout_index")
    latency = lookup(row, "ng_perf.total_latency_ms")
    extras = {
        k: v
        for k, v in row.items()
        if type(v) in (int, float, bool) and k[0] != "_" and k != "reward"
    }
    return [
        row
        | {
            "name": None if number is None else f"{task}:{number}",
            "prompt": prompt,
            "messages": prompt + output,
            "ending": ending or ("incomplete" if cut else "completed"),
            "status": "failed" if failure else "truncated" if cut else "completed",
            "error": detail and f"{row.get('_ng_failure_type') or failure or 'Error'}: {detail}",
            "reward": None if row.get("mask_sample") or row.get(_FAILURE) else row.get("reward"),
            "turns": sum(own for own, _ in groupby(output, _is_written_by_model)) or None,
            "duration": latency / 1000 if type(latency) in (int, float) else None,
            "metadata": extras | (own if isinstance(own := row.get("metadata"), dict) else {}),
        }
    ]


NEMO_GYM = Layout(
    name="nemo-gym",
    trainer="nemo-gym",
    # A retry repeats the indices of its failed attempt, and begins nothing again.
    redo=Redo.OVERWRITES,
    recognises=_recognises,
    locate=locate_eval(r"(?P<run>.*)/(?P<name>[^/]*?)(_failures)?\.(jsonl|ndjson|json)[^/]*"),
    shares_steps=True,
    other_files=r".*_(materialized_inputs\.jsonl|aggregate_metrics\.json)",
    leaves=_rollout,
    reads_every_key=True,
    also_reads=(_FAILURE, "responses_create_params"),
    index=("name",),
    sample_id=("name",),
    group=("_ng_task_index", "prompt"),
    task=("_ng_task_index",),
    stop_reason=("ending",),
    turns=("ng_perf.num_turns", "turns"),
    response_length=("response.usage.output_tokens",),
    dataset=("agent_ref.name",),
    response=(),
    messages=("messages",),
)
