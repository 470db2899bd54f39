"""verl: `<step>.jsonl` in `trainer.rollout_data_dir` and `trainer.validation_data_dir`."""

import re
from pathlib import PurePath

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo
from exporter.trainers.places import Place, mentions_eval, usual_place

_UID = re.compile(r"(?P<episode>(?P<prompt>.+)_\d+)_\d+")


def _locate(path: PurePath) -> Place:
    place = usual_place(path)
    return place._replace(split="eval") if mentions_eval(path.parent.name) else place


def _without_padding(row: Row) -> list[Row]:
    return [] if str(row.get("uid")).startswith("pad") else [row]


def _part_of_uid(row: Row, part: str) -> str | None:
    match = _UID.fullmatch(str(row.get("uid")))
    return match[part] if match else None


VERL = Layout(
    name="verl",
    trainer="verl",
    redo=Redo.OVERWRITES,
    recognises=lambda row: {"input", "output", "score"} <= row.keys(),
    locate=_locate,
    leaves=_without_padding,
    stop_reason_advice=(
        "verl's default trainer writes none into its train dumps; with trainer.use_v1=false, and "
        "in validation, it writes a `stop_reason` that the reward function returns. Shifts of "
        "reward, length and text are found without it"
    ),
    shared_folder_advice=(
        "verl names its train and validation dumps alike, so in one folder they overwrite each "
        "other; set trainer.rollout_data_dir and trainer.validation_data_dir to different "
        "folders, such as rollout_data and validation_data"
    ),
    step=("step",),
    sample_id=("uid",),
    group_id=(lambda row: _part_of_uid(row, "prompt"), "uid"),
    index=(lambda row: _part_of_uid(row, "episode"),),
    group=(lambda row: _part_of_uid(row, "prompt"), "uid", "input"),
    turns=("num_turns", "__num_turns__"),
    reward=("score",),
    prompt=("input",),
    response=("output",),
)
