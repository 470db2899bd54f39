"""TRL: `completions/completions_<step>.parquet`, or the same rows converted to JSONL."""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import PurePath
from typing import Any

from exporter import storage
from exporter.errors import DumpError, RepeatedBatch
from exporter.formats.format import Row
from exporter.trainers.layout import (
    Candidate,
    Layout,
    Logged,
    Redo,
    assistant_messages,
    child,
    from_json,
    items_of,
    prompt_and_completion,
)
from exporter.trainers.places import Place, Split, locate_by, stem_of

_COLUMNS = frozenset(("step", "prompt", "completion"))
_NO_REWARDS = frozenset(("step", "advantage", "rollout_turns", "response_length"))
# How far the next file is looked for. `logging_steps` is the distance.
_LONGEST_GAP = 1000


def _recognises(row: Row) -> bool:
    """The distillation trainer writes no rewards and no advantage."""
    return row.keys() >= _COLUMNS and ("advantage" in row or len(row) == len(_COLUMNS))


def _rewards(row: Row) -> dict[str, Any]:
    """Each reward function has a column of floats, under its own name."""
    return {k: value for k, value in row.items() if type(value) is float and k not in _NO_REWARDS}


def _refuse_repeat(place: Place, file: Candidate) -> Place:
    """TRL logs its last generation batch, which can serve several optimizer steps."""
    if (
        place.step is None
        or (earlier := _neighbour(file.path, range(place.step - 1, -1, -1))) is None
    ):
        return place
    try:
        before = _texts(file.rows_of(earlier))
    except (DumpError, FileNotFoundError, PermissionError):
        return place
    if before and before == _texts(file.rows_of(file.path)):
        raise RepeatedBatch(f"it repeats the generation batch of {earlier.name}")
    return place


def _neighbour(path: PurePath, steps: range) -> PurePath | None:
    """Listing the folder for each file would take time quadratic in the length of the run."""
    start, extension = f"{path.parent}/completions_", path.name[len(stem_of(path.name)) :]
    names = (f"{start}{n:05}{extension}" for n in steps[:_LONGEST_GAP])
    return next(map(PurePath, filter(storage.is_file, names)), None)


def _splits(file: Logged, before: Logged | None, path: PurePath) -> list[Split | None]:
    """An eval adds its rows to the buffer, and overwrites the file of its step."""
    if before and before.samples == file.samples and "eval" in before.splits:
        return before.splits
    if (prompts := _prompts_of_evals(path).get(file.step)) is not None:
        sizes = [len(list(group)) for _, group in groupby(file.tasks)]
        trained = sum(sizes[: max(len(sizes) - prompts, 0)])
        return ["train" if row < trained else "eval" for row in range(len(file.tasks))]
    # No checkpoint knows of it yet. A resume would draw the same prompts again, or an older step.
    if before and not _neighbour(path, range(file.step + 1, file.step + _LONGEST_GAP)):
        known = {
            t for t, split in zip(before.tasks, before.splits, strict=True) if split == "train"
        }
        return ["train" if task in known else "eval" for task in file.tasks]
    return ["train"] * len(file.tasks)


def _prompts_of_evals(path: PurePath) -> dict[int, int]:
    """By step, as the newest checkpoint has them."""
    run = path.parent.parent
    names = (name for name in storage.folders_in(run) if re.fullmatch("checkpoint-[0-9]+", name))
    for name in sorted(names, key=lambda name: -int(name.rpartition("-")[2])):
        if version := storage.signature(state := run / name / "trainer_state.json"):
            return _evals_in(state, version)
    return {}


@lru_cache(maxsize=4)
def _evals_in(state: PurePath, version: object) -> dict[int, int]:
    with storage.open_file(state) as file:
        history = items_of(child(from_json(file.readall().decode(errors="replace")), "log_history"))
    prompts: dict[int, int] = {}
    for entry in filter(lambda entry: isinstance(entry, dict), history):
        for key in filter(re.compile("eval_(.*_)?runtime").fullmatch, entry):
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                count = round(entry[key] * entry[key.replace("runtime", "samples_per_second")])
                prompts[entry["step"]] = prompts.get(entry["step"], 0) + max(count, 1)
    return prompts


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
    splits_of=_splits,
    step=("step",),
    split=("split",),
    group=("prompt",),
    turns=(lambda row: assistant_messages(row.get("completion")),),
    reward_parts=_rewards,
    response=("completion",),
    messages=(prompt_and_completion,),
)
