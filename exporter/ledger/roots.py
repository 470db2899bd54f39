"""The watched PATHs, and the names of the runs under them."""

import logging
import os
from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePath

from exporter import storage
from exporter.config import JoinedFolder
from exporter.errors import UsageError
from exporter.formats.registry import plain_name
from exporter.text import encodable
from exporter.trainers.places import Split

log = logging.getLogger(__name__)


class PathFault(StrEnum):
    """Why nothing under a PATH can be seen."""

    MISSING = "missing"
    EMPTIED = "emptied"
    """It had dumps and now holds nothing at all, as when a mount has gone."""
    UNREADABLE = "unreadable"


@dataclass(frozen=True)
class Root:
    """A watched PATH."""

    path: str
    name: str | None = None
    joined: bool = False
    """Everything under it belongs to the run `name`."""
    split: Split | None = None

    @property
    def scope(self) -> str:
        return f"{self.name}:{self.split or ''}:" if self.joined else ""

    def contains(self, path: str) -> bool:
        return path.startswith(self.path.rstrip("/") + "/") or self.is_file(path)

    def is_file(self, path: str) -> bool:
        """Whether the PATH is this very file, which may since have been compressed."""
        return self.path in (path, plain_name(path))


@dataclass(frozen=True, slots=True)
class PathHealth:
    """How the watching of one PATH is going."""

    last_scan_at: float
    """When it was last scanned without a storage fault."""
    ready: bool = False
    """The dumps that were there at the start have been read and settled."""
    fault: PathFault | None = None
    pending_files: int = 0
    unreadable_files: int = 0
    bad_rows: int = 0
    reads: int = 0
    read_seconds: float = 0.0
    listings: int = 0
    """The requests that scans have made, if it is in a bucket."""


def parse_roots(arguments: Iterable[str], joined: Iterable[JoinedFolder] = ()) -> list[Root]:
    roots = {
        storage.absolute(f.path): Root(storage.absolute(f.path), f.name, True, f.split)
        for f in joined
    }
    for argument in arguments:
        name, path = _split_name(argument)
        if not path:
            raise UsageError(f"`{argument}` names no path")
        if "://" in path and not storage.store_of(path).is_remote:
            raise UsageError(f"`{path}` is no folder, and no s3://, gs:// or az:// URL of a bucket")
        path = storage.absolute(path)
        roots.setdefault(path, Root(path, name))
    if not roots:
        raise UsageError("name a PATH with dumps, or list `runs` in the config file")
    return list(roots.values())


def _split_name(argument: str) -> tuple[str | None, str]:
    """Folders such as `lr=1e-6` are common, so what looks like a path or exists is one."""
    name, equals, path = argument.partition("=")
    if (
        not equals
        or not name
        or name.startswith(("/", ".", "~"))
        or "://" in name
        or os.path.lexists(argument)
    ):
        return None, argument
    return name, path


def name_run(root: Root, folder: str, policy: str, taken: Container[str]) -> str:
    path = PurePath(folder)
    if root.joined or folder == root.path or not root.contains(folder):
        wanted, above = root.name or path.name or "/", path.parent
    else:
        below = path.relative_to(root.path).as_posix()
        wanted, above = f"{root.name}/{below}" if root.name else below, PurePath(root.path)
    name = wanted = encodable(f"{wanted}/{policy}" if policy else wanted)
    for parent in reversed(above.parts[1:]):
        if name in taken:
            name = encodable(f"{parent}/{name}")
    while name in taken:
        name += "+"
    if name != wanted:
        log.warning(
            "another run is called `%s`, so the one in %s is called `%s`", wanted, folder, name
        )
    return name
