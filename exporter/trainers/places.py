"""What a file's path says about its run, split and step."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import Literal, NamedTuple

Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")
HIGHEST_STEP = 10**15
ROTATED = r"[._-][0-9][0-9_.T-]*(?<=[0-9])"
"""What log rotation appends to a name: `.1`, `-20261225` or `.2026-12-25_10`."""

_EVAL_WORDS = frozenset(("eval", "evals", "evaluation", "val", "valid", "validation"))
_STEP_WORDS = frozenset(("step", "iter", "iteration"))
_DUMP_WORDS = frozenset(("rollout", "rollouts", "generation", "generations"))
_FILLER_WORDS = frozenset(
    {"train", "training", "global", "debug", "data", "dir", "dump", "dumps", "log", "logs"}
    | {"result", "results", "sample", "samples", "episodes", "batch", "output", "outputs"}
)
_USUAL_WORDS = _EVAL_WORDS | _STEP_WORDS | _DUMP_WORDS | _FILLER_WORDS
_WORD = re.compile(r"[0-9]+|[^\W0-9_]+")
_EXTENSION = re.compile(
    rf"\.([a-z]+|(jsonl|ndjson){ROTATED})(\.(gz|zstd?|bz2|xz|lz4|zip))?$", re.IGNORECASE
)
# The numbers in a name that are no steps: those of writers and of shards, and dates.
_NO_STEP = re.compile(
    r"(?<![a-z])(rank|dp|tp|worker|node|gpu|proc|pid|shard|part|chunk)[_-]?[0-9]+([_-]of[_-][0-9]+)?"
    r"|(?<![0-9])20[0-9]{2}-[01][0-9]-[0-3][0-9]([T_-][0-9_:.-]+)?",
    re.IGNORECASE,
)
_SHARD_NUMBER = re.compile(r"((?<![0-9])0[0-9]{4,}|[a-z]\.[0-9]+)\Z", re.IGNORECASE)
_STEP_FOLDER = re.compile(r"(?:global_)?step[_-]?([0-9]{1,15})", re.IGNORECASE)


class Place(NamedTuple):
    """Where a file's samples belong."""

    folder: PurePath
    """The run's folder."""
    split: Split | None = None
    step: int | None = None
    """None leaves it to the rows, as does a split of None."""
    policy: str = ""
    """Where one folder holds several runs: which model wrote the file, or which eval it is."""


def split_named(word: str) -> Split | None:
    word = word.strip().lower()
    if word in ("train", "training"):
        return "train"
    return "eval" if word in _EVAL_WORDS or word == "test" else None


def words_of(name: str) -> list[str]:
    return _WORD.findall(name.lower())


def mentions_eval(name: str) -> bool:
    return not _EVAL_WORDS.isdisjoint(words_of(name))


def mentions_rollouts(name: str) -> bool:
    return not (_DUMP_WORDS | {"samples", "episodes"}).isdisjoint(words_of(name))


def stem_of(name: str) -> str:
    return _EXTENSION.sub("", name)


def step_in_name(name: str) -> int | None:
    """The 12 of `12.jsonl`, `eval_012.pt`, `12_rank3.pt` or `qwen3-step12.jsonl`."""
    words = _words_that_may_be_steps(name)
    for before, word in pairwise(words):
        if before in _STEP_WORDS and _is_step(word):
            return int(word)
    unusual = [word for word in words if word not in _USUAL_WORDS]
    return int(unusual[0]) if len(unusual) == 1 and _is_step(unusual[0]) else None


def last_number_in_name(name: str) -> int | None:
    """The step of a file named by some other template, if its content names none."""
    words = _words_that_may_be_steps(name)
    return int(words[-1]) if words and _is_step(words[-1]) else None


def is_numbered_like_a_shard(name: str) -> bool:
    """`rollouts_000003.jsonl` and `log.3.jsonl`, whose number may count files and not steps."""
    stem = stem_of(name)
    return _SHARD_NUMBER.search(stem) is not None and _STEP_WORDS.isdisjoint(words_of(stem))


def locate_by(pattern: str) -> Callable[[PurePath], Place | None]:
    """From a regular expression for a whole path, with the groups `run`, `split` and `step`."""
    compiled = re.compile(pattern, re.IGNORECASE | re.DOTALL)

    def locate(path: PurePath) -> Place | None:
        if (match := compiled.fullmatch(str(path))) is None:
            return None
        found = match.groupdict()
        step = int(found["step"]) if found.get("step") else None
        return Place(PurePath(found["run"] or "/"), split_named(found.get("split") or ""), step)

    return locate


def locate_eval(pattern: str) -> Callable[[PurePath], Place | None]:
    """For tools that have no steps. With a group `name`, a folder holds a run for each name."""
    compiled = re.compile(pattern, re.IGNORECASE | re.DOTALL)

    def locate(path: PurePath) -> Place | None:
        found = compiled.fullmatch(str(path))
        return found and Place(
            PurePath(found["run"] or "/"), "eval", 0, found.groupdict().get("name", "")
        )

    return locate


@lru_cache(maxsize=64)
def usual_place(path: PurePath) -> Place:
    """Reads `<run>/[<dump folder>/][<split>/][step_<n>/]<file>`, with the last two in any order."""
    step, is_eval = step_in_name(path.name), mentions_eval(stem_of(path.name))
    place = _place_of_folder(os.path.dirname(path), is_eval, step is None)
    return place if step is None else Place(place.folder, place.split, step)


@lru_cache(maxsize=64)
def _place_of_folder(path: str, is_eval: bool, may_name_step: bool) -> Place:
    folder, step = PurePath(path), None
    split: Split | None = "eval" if is_eval else None
    for _ in range(2):
        if may_name_step and step is None and (numbered := _STEP_FOLDER.fullmatch(folder.name)):
            folder, step = folder.parent, int(numbered[1])
        elif folder.name.lower() != "test" and (named := split_named(folder.name)):
            folder, split = folder.parent, split or named
    if _is_dump_folder(folder.name):
        folder, split = folder.parent, "eval" if mentions_eval(folder.name) else split
    return Place(folder, split, step)


def _words_that_may_be_steps(name: str) -> list[str]:
    return words_of(_NO_STEP.sub("_", stem_of(name)))


def _is_step(word: str) -> bool:
    # Longer numbers in names are dates and Unix times.
    return word.isascii() and word.isdigit() and len(word.lstrip("0")) <= 7


def _is_dump_folder(name: str) -> bool:
    words = set(words_of(name))
    of_training = "train" in words and words.isdisjoint(("debug", "log", "logs"))
    return words <= _USUAL_WORDS and (
        of_training or not words.isdisjoint(_DUMP_WORDS | _EVAL_WORDS)
    )
