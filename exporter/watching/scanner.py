"""Lists the files under one PATH that may be dumps, at a cost that ignores checkpoints.

A folder with candidates is listed on every scan. Any other is listed again only when its time has
changed, or now and then in case the file system keeps no such times. Checkpoint folders, of which
there can be thousands, take turns.
"""

import errno
import os
import stat
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from exporter.layouts.custom import CustomLayout
from exporter.reading.job import is_recent
from exporter.runs.roots import Root
from exporter.watching import names

RELIST_EVERY = 60
COLD_FOLDERS_PER_SCAN = 4
# A checkpoint-like folder that appears while we watch may be about to receive a dump.
PROBATION_SCANS = 30
DEEPEST = 40


class Found(NamedTuple):
    path: str
    signature: tuple[int, int, int]


@dataclass
class Scan:
    files: dict[str, Found] = field(default_factory=dict)
    """By key."""
    failures: dict[str, OSError] = field(default_factory=dict)
    """Paths that could not be looked at. Nothing is known about what is under them."""
    missing: bool = False


class Claims:
    """Which watcher has each real folder, so that links and nested PATHs count nothing twice."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}
        self._lock = threading.Lock()

    def claim(self, real: str, root: Root) -> bool:
        with self._lock:
            return self._owners.setdefault(real, root.path) == root.path


@dataclass(slots=True, eq=False)
class _Folder:
    path: str
    real: str
    depth: int
    linked: bool = False
    checkpoint_like: bool = False
    warm_until: int = 0
    mtime_ns: int | None = None
    keys: dict[str, str | None] = field(default_factory=dict)
    """The key of each candidate in it, by name, and None for its other files."""
    has_candidates: bool = False
    children: dict[str, "_Folder"] = field(default_factory=dict)
    warm_children: dict["_Folder", None] = field(default_factory=dict)
    parent: "_Folder | None" = None
    cold: bool = False


class Scanner:
    def __init__(
        self, root: Root, others: Sequence[Root], custom: Sequence[CustomLayout], claims: Claims
    ) -> None:
        self._root, self._custom, self._claims = root, custom, claims
        self._nested = {other.path for other in others if other is not root}
        self._top: _Folder | None = None
        self._cold: dict[_Folder, None] = {}
        self._with_candidates: dict[str, _Folder] = {}
        self._number = 0

    def scan(self) -> Scan:
        self._number += 1
        scan, path = Scan(), self._root.path
        try:
            if not os.path.lexists(path) and os.path.lexists(f"{path}.gz"):
                path += ".gz"
            status = os.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                folder, name = os.path.split(path)
                scan.files[self._key(os.path.realpath(folder), name)] = _found(path, status)
                return scan
            real = os.path.realpath(path)
        except (FileNotFoundError, NotADirectoryError):
            scan.missing = True
            return scan
        except OSError as error:
            scan.failures[path] = error
            return scan
        if self._top is None or self._top.real != real:
            self._top = _Folder(path, real, 0)
            self._cold.clear()
        self._wake_some_cold_folders()
        self._walk(self._top, scan)
        return scan

    def key_of(self, path: str) -> str | None:
        """For a plain new file beside known candidates; anything else takes a scan."""
        parent, name = os.path.split(path)
        folder = self._with_candidates.get(parent)
        if folder is None or names.without_gz(name) != name or os.path.islink(path):
            return None
        return self._key(folder.real, name) if self.is_candidate(path) else None

    def is_candidate(self, path: str) -> bool:
        parent, name = os.path.split(path)
        if names.is_temporary(name) or path in self._nested:
            return False
        return names.may_be_dump(name, os.path.basename(parent)) or any(
            layout.matches(path) for layout in self._custom
        )

    def _key(self, real_folder: str, name: str) -> str:
        return f"{self._root.scope}{real_folder}/{names.without_gz(name)}"

    def _walk(self, top: _Folder, scan: Scan) -> None:
        # Links come last, so that a run is named after its own folder and not after `latest`.
        folders, links, seen = [top], deque[_Folder](), set()
        linked_files: dict[str, str] = {}
        self._with_candidates = {}
        while folders or links:
            folder = folders.pop() if folders else links.popleft()
            if folder.real in seen or not self._claims.claim(
                self._root.scope + folder.real, self._root
            ):
                continue
            seen.add(folder.real)
            try:
                self._visit(folder, scan, linked_files)
            except (FileNotFoundError, NotADirectoryError):
                scan.missing = scan.missing or folder is top
                continue
            except OSError as error:
                folder.mtime_ns = None
                scan.failures[folder.path] = error
                continue
            for child in folder.warm_children:
                (links if child.linked else folders).append(child)
            if folder.checkpoint_like and not folder.warm_children:
                self._cool(folder)
        for key, target in linked_files.items():
            if target != key and target in scan.files:
                del scan.files[key]

    def _visit(self, folder: _Folder, scan: Scan, linked_files: dict[str, str]) -> None:
        if not folder.has_candidates:
            status = os.stat(folder.path)
            # The top is where new runs appear.
            due = folder.depth == 0 or (self._number + hash(folder.path)) % RELIST_EVERY == 0
            if status.st_mtime_ns == folder.mtime_ns and not due:
                return
            folder.mtime_ns = None if is_recent(status.st_ctime_ns) else status.st_mtime_ns
        known, keys, subfolders = folder.keys, {}, {}
        with os.scandir(folder.path) as entries:
            for entry in entries:
                name = entry.name
                try:
                    if entry.is_dir():
                        subfolders[name] = entry.is_symlink()
                        continue
                    if name in known:
                        key = known[name]
                    else:
                        key = (
                            self._key(folder.real, name) if self.is_candidate(entry.path) else None
                        )
                    keys[name] = key
                    if key is not None:
                        self._add(entry, key, scan, linked_files)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ELOOP):
                        scan.failures[entry.path] = error
        folder.has_candidates = any(keys.values())
        folder.keys = keys if folder.has_candidates else {}
        if folder.has_candidates:
            folder.mtime_ns = None
            self._with_candidates[folder.path] = folder
        if subfolders or folder.children:
            self._adopt(folder, subfolders)

    def _add(
        self, entry: os.DirEntry[str], key: str, scan: Scan, linked_files: dict[str, str]
    ) -> None:
        status = entry.stat()
        # While gzip works there are two files, and the plain one is the whole one.
        if stat.S_ISREG(status.st_mode) and (key not in scan.files or key.endswith(entry.name)):
            scan.files[key] = _found(entry.path, status)
            if entry.is_symlink():
                linked_files[key] = self._key(*os.path.split(os.path.realpath(entry.path)))

    def _adopt(self, folder: _Folder, subfolders: dict[str, bool]) -> None:
        own_name, children = os.path.basename(folder.path), {}
        for name, linked in sorted(subfolders.items()):
            child = folder.children.get(name)
            if child is None or linked or child.linked:
                path = os.path.join(folder.path, name)
                real = os.path.realpath(path) if linked else os.path.join(folder.real, name)
                if child is None or child.real != real:
                    child = self._new_folder(folder, name, real, linked)
            skipped = (
                names.is_skipped_folder(name, own_name, subfolders) or child.path in self._nested
            )
            # A link to a folder above would bring in everything beside the PATH too.
            leads_up = linked and (folder.real + "/").startswith(child.real.rstrip("/") + "/")
            if not (skipped or leads_up or child.depth > DEEPEST):
                children[name] = child
        folder.children = children
        folder.warm_children = {child: None for child in children.values() if not child.cold}

    def _new_folder(self, parent: _Folder, name: str, real: str, linked: bool) -> _Folder:
        checkpoint_like = names.is_checkpoint_folder(name, os.path.basename(parent.path))
        return _Folder(
            path=os.path.join(parent.path, name),
            real=real,
            depth=parent.depth + 1,
            linked=linked,
            checkpoint_like=parent.checkpoint_like or checkpoint_like,
            warm_until=self._number + PROBATION_SCANS if self._number > 1 else 0,
            parent=parent,
        )

    def _cool(self, folder: _Folder) -> None:
        while folder.checkpoint_like and folder.parent and not folder.cold:
            if folder.has_candidates or folder.warm_children or self._number < folder.warm_until:
                return
            folder.cold = True
            self._cold[folder] = None
            folder.parent.warm_children.pop(folder, None)
            folder = folder.parent

    def _wake_some_cold_folders(self) -> None:
        for folder in list(islice(self._cold, COLD_FOLDERS_PER_SCAN)):
            self._wake(folder)

    def wake(self, path: str) -> None:
        """An event says that something has happened there."""
        folder = self._top
        for name in os.path.relpath(path, self._root.path).split("/"):
            folder = folder.children.get(name) if folder else None
            if folder and folder.cold:
                self._wake(folder)

    def _wake(self, folder: _Folder) -> None:
        while folder.cold and (parent := folder.parent):
            self._cold.pop(folder, None)
            if parent.children.get(os.path.basename(folder.path)) is not folder:
                return
            folder.cold = False
            parent.warm_children[folder] = None
            folder = parent


def _found(path: str, status: os.stat_result) -> Found:
    return Found(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
