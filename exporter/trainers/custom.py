"""A layout described in the config file."""

import re
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath
from typing import Annotated, Any

import msgspec

from exporter.errors import Unreadable
from exporter.formats.registry import plain_name
from exporter.trainers.layout import Candidate, Layout, Redo, first_present
from exporter.trainers.places import Place, last_number_in_name, split_named
from exporter.trainers.plain import PLAIN

Name = Annotated[str, msgspec.Meta(min_length=1)]
Paths = Name | tuple[Name, ...] | None

_WILDCARDS = {
    "{run}": "(?P<run>[^/]+)",
    "{split}": "(?P<split>[^/]+?)",
    "{step}": "(?P<step>[0-9]{1,15})",
    "**/": "(?:[^/]+/)*",
    "*": "[^/]*",
}
_WILDCARD = re.compile(r"(\{[^{}]*\}|\*\*/|\*)")


class CustomLayout(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, omit_defaults=True
):
    """An entry of `layouts`. Its keys are those of `Layout`, but for `path`."""

    name: Name
    path: Name
    step: Paths = None
    split: Paths = None
    index: Paths = None
    group: Paths = None
    stop_reason: Paths = None
    status: Paths = None
    turns: Paths = None
    reward: Paths = None
    response_length: Paths = None
    dataset: Paths = None
    prompt: Paths = None
    response: Paths = None
    messages: Paths = None
    task: Paths = None
    error: Paths = None
    trained: Paths = None
    sample_id: Paths = None
    group_id: Paths = None
    normal_endings: Paths = None

    def __post_init__(self) -> None:
        _compile(self.path)

    def matches(self, path: str) -> bool:
        return _compile(self.path).search(path) is not None

    def layout(self) -> Layout:
        """Fields that are not named keep the names of plain JSONL."""
        named: dict[str, Any] = {
            field: (paths,) if isinstance(paths, str) else paths
            for field, paths in msgspec.structs.asdict(self).items()
            if paths is not None and field not in ("name", "path")
        }
        for own_id, field in (("sample_id", "index"), ("group_id", "group")):
            if field in named:
                named.setdefault(own_id, named[field])
        return replace(
            PLAIN,
            name=f"custom:{self.name}",
            trainer=self.name,
            described=self,
            recognises=lambda row: True,
            locate=partial(_locate, self.path),
            refine=_as_only_step if self.step is None else None,
            known_by_path=True,
            has_companions=True,
            shares_steps="*" in self.path,
            redo=Redo.ADDS_FILES if "*" in self.path else Redo.UNKNOWN,
            stop_reason_advice=f"set `stop_reason` of the layout `{self.name}` in the config",
            **named,
        )


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    pieces = _WILDCARD.split(plain_name(pattern.removeprefix("/")))
    for wildcard in pieces[1::2]:
        if wildcard not in _WILDCARDS:
            raise ValueError(
                f"`path` has {wildcard}, which is none of {{run}}, {{split}}, {{step}}"
            )
        if wildcard.startswith("{") and pieces.count(wildcard) > 1:
            raise ValueError(f"`path` has {wildcard} twice; write * for one of them")
    body = "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces)
    return re.compile(rf"/{body}(?:\.gz|\.zstd?)?\Z", re.IGNORECASE)


def _locate(pattern: str, path: PurePath) -> Place | None:
    match = _compile(pattern).search(str(path))
    if match is None:
        return None
    found = match.groupdict()
    split = split_named(found["split"]) if "split" in found else None
    if "split" in found and split is None:
        raise Unreadable(f"{{split}} matches `{found['split']}`, which is neither train nor eval")
    folder = str(path)[: match.end("run") if "run" in found else match.start()]
    return Place(PurePath(folder or "/"), split, int(found["step"]) if "step" in found else None)


def _as_only_step(place: Place, file: Candidate) -> Place:
    """A file that nothing gives a step, such as the result of one eval, is step 0."""
    if place.step is not None or last_number_in_name(file.path.name) is not None:
        return place
    rows = [file.header] if file.format.is_one_step else file.rows
    has_step = any(first_present(row, PLAIN.step) is not None for row in rows)
    return place if has_step else place._replace(step=0)
