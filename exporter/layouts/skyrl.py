"""SkyRL: `dumped_evals/global_step_<step>_evals/<dataset>.jsonl`."""

import re
from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.layouts.layout import Layout
from exporter.layouts.places import Place

_STEP_FOLDER = re.compile(r"global_step_([0-9]{1,15})_evals|eval_only")


def _locate(path: PurePath) -> Place | None:
    match = _STEP_FOLDER.fullmatch(path.parent.name)
    if match is None:
        return None
    folder = path.parent.parent
    return Place(
        folder.parent if folder.name == "dumped_evals" else folder, "eval", int(match[1] or 0)
    )


def _score(row: Row) -> Any:
    score = row.get("score")
    if not isinstance(score, list):
        return score
    try:
        return sum(map(float, score)) if score else None
    except (TypeError, ValueError, OverflowError):
        return None


SKYRL = Layout(
    name="skyrl",
    trainer="skyrl",
    recognises=lambda row: "output_response" in row,
    locate=_locate,
    shares_steps=True,
    also_reads=("score",),
    stop_reason_advice="have the generator return `stop_reasons`",
    reward=(_score,),
    prompt=("input_prompt",),
    response=("output_response",),
)
