"""ms-swift: `completions.jsonl`, with a line of columns for each log call, or a line a sample."""

from dataclasses import replace
from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Logged, Redo, rows_of_columns
from exporter.trainers.places import Split, locate_by

_NO_REWARDS = frozenset(("advantages", "entropy", "num_turns", "solution"))


def _is_table(row: Row, step: str) -> bool:
    return all(isinstance(row.get(key), list) for key in (step, "prompt", "completion"))


def _samples(line: Row) -> list[Row]:
    rows = rows_of_columns(line, "completion")
    return [row | {"metadata": {"logged_entropy": row.get("entropy")}} for row in rows]


def _rewards(row: Row) -> dict[str, Any]:
    """Each reward function has a column of floats, under its own name."""
    return {key: v for key, v in row.items() if type(v) is float and key not in _NO_REWARDS}


def _splits(line: Logged, before: Logged | None, path: PurePath) -> list[Split | None]:
    """Each line has the newest rows of one buffer. An eval is logged at the step of the last."""
    if before is None or before.step != line.step:
        return [None if before and before.samples == line.samples else "train"] * len(line.tasks)
    known = set(before.samples)
    return [None if sample in known else "eval" for sample in line.samples]


SWIFT = Layout(
    name="ms-swift",
    trainer="ms-swift",
    redo=Redo.APPENDS,
    recognises=lambda row: _is_table(row, "step"),
    locate=locate_by(r"(?P<run>.*)/[^/]*"),
    leaves=_samples,
    splits_of=_splits,
    reads_every_key=True,
    adjacent_groups=True,
    stop_reason_advice="ms-swift records none; shifts of reward and length are found without it",
    step=("step", "gen_step"),
    index=("position",),
    group=("prompt",),
    turns=("num_turns",),
    reward_parts=_rewards,
    response=("completion",),
)

SWIFT_MEGATRON = replace(
    SWIFT,
    name="ms-swift-megatron",
    recognises=lambda row: _is_table(row, "gen_step"),
    splits_of=None,
)

SWIFT_RAY = replace(
    SWIFT_MEGATRON,
    name="ms-swift-ray",
    recognises=lambda row: {"gen_step", "prompt", "completion"} <= row.keys(),
    leaves=None,
    reward_parts=None,
)
