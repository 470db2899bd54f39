"""AReaL: `{rollout,eval-rollout}/<weight version>/<task_id>.jsonl`, one group to a file."""

from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Candidate, Layout, Redo, child, items_of
from exporter.trainers.places import locate_by, stem_of

_ROLES = {"prompt": "user", "gen": "assistant"}


def _index(row: Row) -> int | None:
    """Sample 3 of task 41 is 41003, so that no address moves while a step gains files."""
    task, number = row.get("task_id"), row.get("sample_idx")
    return task * 1000 + number if type(task) is int and type(number) is int else None


def _completion_tokens(row: Row) -> int | None:
    total, prompt = row.get("seqlen"), row.get("prompt_len")
    return total - prompt if type(total) is int and type(prompt) is int else None


def _turns(row: Row) -> int:
    """`segments` is written only for two generations or more."""
    return sum(child(part, "role") == "gen" for part in items_of(row.get("segments"))) or 1


def _conversation(row: Row) -> list[Any] | None:
    return [
        {
            "role": _ROLES.get(str(child(part, "role")), "environment"),
            "content": child(part, "text"),
        }
        for part in items_of(row.get("segments"))
    ] or None


def _misplaced(file: Candidate) -> str | None:
    if any(str(row.get("task_id")) != stem_of(file.path.name) for row in file.rows):
        return None
    return (
        "it is a file of AReaL, whose number is a task and no step; it is read in a folder named "
        "`rollout/<version>` or `eval-rollout/<version>`"
    )


AREAL = Layout(
    name="areal",
    trainer="areal",
    redo=Redo.ADDS_FILES,
    recognises=lambda row: {"task_id", "sample_idx", "seqlen"} <= row.keys(),
    locate=locate_by(
        r"(?P<run>.*)/((?P<split>eval)-)?rollout/(?P<step>[0-9]{1,15})/[0-9]+\.jsonl[^/]*"
    ),
    misplaced=_misplaced,
    known_by_path=True,
    shares_steps=True,
    also_reads=("sample_idx", "seqlen", "prompt_len", "segments"),
    stop_reason_advice="AReaL records none; shifts of reward and length are found without it",
    index=(_index,),
    group=("task_id",),
    # `task_id` counts draws of prompts, so it names no task across steps.
    task=(),
    turns=(_turns,),
    reward=("original_reward", "reward"),
    response_length=(_completion_tokens,),
    response=("completion",),
    messages=(_conversation,),
)
