"""prime-rl, whose rows are those of verifiers.

To v0.8 they lie in `rollouts/step_<step>/`. Later they are appended to one stream, in chunks.
"""

from dataclasses import replace
from pathlib import PurePath
from typing import Any

from exporter import storage
from exporter.formats.format import Row
from exporter.formats.lines import COMPRESSIONS
from exporter.trainers.layout import Folders, Redo, first_present, lookup
from exporter.trainers.places import locate_by
from exporter.trainers.verifiers import (
    VERIFIERS,
    VERIFIERS_TRACES,
    is_trainable,
    question_of,
    traces_in,
)

_STEP = r"(?P<run>.*?)(/rollouts)?/step_(?P<step>[0-9]{1,15})/(?P<split>train|eval)"


def _group_in_environment(row: Row) -> Any:
    """Example ids start over in each environment."""
    example = first_present(row, ("example_id", question_of, "id"))
    return example if example is None or "env_name" not in row else [row["env_name"], example]


PRIME_RL_ROLLOUTS = replace(
    VERIFIERS,
    name="prime-rl-rollouts",
    trainer="prime-rl",
    redo=Redo.OVERWRITES,
    recognises=lambda row: {"completion", "reward"} <= row.keys(),
    locate=locate_by(_STEP + r"_rollouts[^/]*"),
    known_by_path=True,
    shares_steps=True,
    also_reads=(*VERIFIERS.also_reads, "example_id", "id"),
    group=("group_id", _group_in_environment),
)


def _is_trace(row: Row) -> bool:
    has_ending = not row.keys().isdisjoint(("ok", "errors", "rewards", "stop_condition"))
    return has_ending and ("nodes" in row or "traces" in row)


PRIME_RL_TRACES = replace(
    VERIFIERS_TRACES,
    name="prime-rl-traces",
    trainer="prime-rl",
    redo=Redo.APPENDS,
    recognises=_is_trace,
    locate=locate_by(_STEP + r"/all/traces\.[^/]*"),
    known_by_path=True,
    # It repeats the clean part of `all`.
    other_folders=(Folders("(train|eval)/effective"),),
    leaves=lambda row: traces_in(row) if is_trainable(row) else [],
    index=("episode_id", "info.episode_id"),
    sample_id=("episode_id", "info.episode_id", "id"),
    group=("group_id", "info.group_id", "group.id"),
    group_id=("group_id", "info.group_id", "group.id"),
    dataset=("env.name", "env_name", "info.env_name", "env.id"),
)


def _traces_with_step(row: Row) -> list[Row]:
    """A train episode belongs to the step at which it arrived, not that of its dispatch."""
    if first_present(row, PRIME_RL_STREAM.split) == "eval":
        step = lookup(row, "run.work.step") or 0
    else:
        step = lookup(row, "traces.0.info.arrival.step")
    return [leaf | {"step": step} for leaf in traces_in(row)]


def _chunk_before(path: PurePath) -> PurePath | None:
    number = path.name.partition(".")[0]
    if not number.isdecimal():
        return None
    plain = f"{path.parent}/{int(number) - 1:0{len(number)}}.jsonl"
    names = (plain + extension for extension in ("", *COMPRESSIONS))
    return next(map(PurePath, filter(storage.is_file, names)), None)


PRIME_RL_STREAM = replace(
    PRIME_RL_TRACES,
    name="prime-rl-stream",
    locate=locate_by(r"(?P<run>.*?)(/monitors/file)?/traces/stream(/[0-9]+)?\.jsonl[^/]*"),
    other_files=r"traces/stream\.index\.jsonl.*|file/metrics\.jsonl",
    other_folders=(Folders("traces/(live|annotations)"),),
    leaves=_traces_with_step,
    step=("step",),
    step_fallback=("run.work.step",),
    file_before=_chunk_before,
    # `run.type` is `train` also for the evals of a training run.
    split=("run.work.type", "run.type"),
)
