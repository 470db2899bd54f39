"""TRL: `completions/completions_<step>.parquet`, or the same rows converted to JSONL."""

from pathlib import PurePath
from typing import Any

from exporter import storage
from exporter.errors import DumpError, RepeatedBatch
from exporter.formats.format import Row
from exporter.trainers.layout import (
    Candidate,
    Layout,
    Redo,
    assistant_messages,
    prompt_and_completion,
)
from exporter.trainers.places import Place, locate_by, stem_of

_COLUMNS = frozenset(("step", "prompt", "completion"))
_NO_REWARDS = frozenset(("step", "advantage", "rollout_turns", "response_length"))
# How far back the file before this one is looked for. `logging_steps` is the distance.
_LONGEST_GAP = 1000


def _recognises(row: Row) -> bool:
    """The distillation trainer writes no rewards and no advantage."""
    return row.keys() >= _COLUMNS and ("advantage" in row or len(row) == len(_COLUMNS))


def _rewards(row: Row) -> dict[str, Any]:
    """Each reward function has a column of floats, under its own name."""
    return {k: value for k, value in row.items() if type(value) is float and k not in _NO_REWARDS}


def _refuse_repeat(place: Place, file: Candidate) -> Place:
    """TRL logs its last generation batch, which can serve several optimizer steps."""
    if place.step is None or (earlier := _file_before(file.path, place.step)) is None:
        return place
    try:
        before = _texts(file.rows_of(earlier))
    except (DumpError, FileNotFoundError, PermissionError):
        return place
    if before and before == _texts(file.rows_of(file.path)):
        raise RepeatedBatch(f"it repeats the generation batch of {earlier.name}")
    return place


def _file_before(path: PurePath, step: int) -> PurePath | None:
    """Listing the folder for each file would take time quadratic in the length of the run."""
    start, extension = f"{path.parent}/completions_", path.name[len(stem_of(path.name)) :]
    names = (f"{start}{n:05}{extension}" for n in range(step - 1, -1, -1)[:_LONGEST_GAP])
    return next(map(PurePath, filter(storage.is_file, names)), None)


def _texts(rows: list[Row]) -> list[tuple[Any, Any]]:
    return [(row.get("prompt"), row.get("completion")) for row in rows]


TRL = Layout(
    name="trl",
    trainer="trl",
    redo=Redo.OVERWRITES,
    recognises=_recognises,
    locate=locate_by(r"(?P<run>.*?)(/completions)?/completions(_(?P<step>[0-9]{5,15}))?\.[^/]*"),
    refine=_refuse_repeat,
    # For when the file before is not there to compare with.
    repeats_batches=True,
    known_by_path=True,
    # Renamed files are opened too, so that they are named. The shards of a data set are not.
    dump_files=(
        r".*/completions_[0-9]+\.(parquet|json)|completions/.*\.parquet"
        r"|.*/(.*[_-])?(gens?|completions?)[_-]?[0-9]+\.parquet|logs?/.*_[0-9]{5,}\.parquet"
    ),
    also_reads=("completion",),
    reads_every_key=True,
    adjacent_groups=True,
    stop_reason_advice=(
        "TRL records none; call log_extra('stop_reason', reasons) in a reward function"
    ),
    step=("step",),
    group=("prompt",),
    turns=(lambda row: assistant_messages(row.get("completion")),),
    reward_parts=_rewards,
    response=("completion",),
    messages=(prompt_and_completion,),
)
