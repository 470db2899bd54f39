"""SkyRL: `dumped_evals/global_step_<step>_evals/<dataset>.jsonl`."""

from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo
from exporter.trainers.places import Place, locate_by

_locate_step = locate_by(
    r"(?P<run>.*?)(/dumped_evals)?/global_step_(?P<step>[0-9]{1,15})_(?P<split>evals)/[^/]*"
)
_ROWS_MAY_BE_TURNS = (
    "with generator.step_wise_trajectories SkyRL writes a row for each turn and does not mark the "
    "last; if that is on, the samples here are turns, and their mean reward is not SkyRL's"
)


def _locate(path: PurePath) -> Place | None:
    """An eval outside training is a run of its own, since it is not of the model at step 0."""
    return Place(path.parent, "eval", 0) if path.parent.name == "eval_only" else _locate_step(path)


def _scored_tokens(row: Row) -> int | None:
    return len(row["score"]) if isinstance(row.get("score"), list) else None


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
    redo=Redo.OVERWRITES,
    recognises=lambda row: "output_response" in row,
    locate=_locate,
    known_by_path=True,
    other_files=r".*/aggregated_results\.jsonl.*",
    shares_steps=True,
    also_reads=("score",),
    stop_reason_advice="have the generator return `stop_reasons`",
    note=lambda row: _ROWS_MAY_BE_TURNS if _scored_tokens(row) else None,
    reward=(_score,),
    response_length=("response_length", _scored_tokens),
    prompt=("input_prompt",),
    response=("output_response",),
)
