"""Lists the files under one PATH that may be dumps, at a cost that ignores checkpoints.

A folder with candidates is listed on every scan. Any other is listed again only when its time has
changed, or now and then in case the file system keeps no such times. There can be thousands of
checkpoint folders: one that holds no dump goes cold, and each scan looks at a few cold ones.
"""

import errno
import os
import stat
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import PurePath
from typing import NamedTuple

from exporter import storage
from exporter.formats.lines import COMPRESSIONS
from exporter.formats.registry import plain_name
from exporter.ledger.roots import Root
from exporter.storage.store import Entry, Listing, Status, is_recent
from exporter.trainers import discovery
from exporter.trainers.custom import CustomLayout

RELIST_EVERY = 60
COLD_FOLDERS_PER_SCAN = 4
# A checkpoint-like folder that appears while we watch may be about to receive a dump.
PROBATION_SCANS = 30
DEEPEST = 40


@dataclass(slots=True, eq=False)
class Folder:
    """A folder as it was last listed."""

    path: str
    real: str
    depth: int = 0
    parent: "Folder | None" = None
    linked: bool = False
    checkpoint_like: bool = False
    warm_until: int = 0
    cold: bool = False
    mtime_ns: int | None = None
    keys: dict[str, str | None] = field(default_factory=dict)
    """By name, the key of each candidate and None for other files. Empty without candidates."""
    children: dict[str, "Folder"] = field(default_factory=dict)
    warm_children: dict["Folder", None] = field(default_factory=dict)


class FolderTree:
    """The folders under one PATH, and which of them a scan may pass over."""

    def __init__(self, path: str, real: str, excluded: set[str]) -> None:
        self.top = Folder(path, real)
        self.scans = 0
        self._excluded = excluded
        self._cold: dict[Folder, None] = {}

    def begin_scan(self) -> None:
        self.scans += 1
        for folder in list(islice(self._cold, COLD_FOLDERS_PER_SCAN)):
            self._wake(folder)

    def set_children(self, folder: Folder, subfolders: dict[str, bool]) -> None:
        """`subfolders` says of each name whether it is a link."""
        own_name, children = os.path.basename(folder.path), {}
        for name, linked in sorted(subfolders.items()):
            child = folder.children.get(name)
            if child is None or linked or child.linked:
                path = os.path.join(folder.path, name)
                real = os.path.realpath(path) if linked else os.path.join(folder.real, name)
                if child is None or child.real != real:
                    child = self._new_folder(folder, name, real, linked)
            skipped = discovery.is_skipped_folder(name, own_name, subfolders)
            # A link to a folder above would bring in everything beside the PATH too.
            leads_up = linked and (folder.real + "/").startswith(child.real.rstrip("/") + "/")
            if not (skipped or leads_up or child.depth > DEEPEST or child.path in self._excluded):
                children[name] = child
        folder.children = children
        folder.warm_children = {child: None for child in children.values() if not child.cold}

    def cool(self, folder: Folder) -> None:
        while folder.checkpoint_like and folder.parent and not folder.cold:
            if folder.keys or folder.warm_children or self.scans < folder.warm_until:
                return
            folder.cold = True
            self._cold[folder] = None
            folder.parent.warm_children.pop(folder, None)
            folder = folder.parent

    def wake(self, path: str) -> None:
        """Have the next scan look at every folder on the way to `path`."""
        folder: Folder | None = self.top
        for name in os.path.relpath(path, self.top.path).split("/"):
            if folder and (folder := folder.children.get(name)):
                self._wake(folder)

    def _wake(self, folder: Folder) -> None:
        while folder.cold and (parent := folder.parent):
            self._cold.pop(folder, None)
            if parent.children.get(os.path.basename(folder.path)) is not folder:
                return
            folder.cold = False
            parent.warm_children[folder] = None
            folder = parent

    def _new_folder(self, parent: Folder, name: str, real: str, linked: bool) -> Folder:
        checkpoint_like = discovery.is_checkpoint_folder(name, os.path.basename(parent.path))
        return Folder(
            path=os.path.join(parent.path, name),
            real=real,
            depth=parent.depth + 1,
            parent=parent,
            linked=linked,
            checkpoint_like=parent.checkpoint_like or checkpoint_like,
            warm_until=self.scans + PROBATION_SCANS if self.scans > 1 else 0,
        )


class Found(NamedTuple):
    """A file that may be a dump."""

    path: str
    signature: tuple[int, int, int]
    """Equal to a `Signature`, and quicker to make for each file of each scan."""


@dataclass
class Scan:
    """What one scan saw."""

    files: dict[str, Found] = field(default_factory=dict)
    """By key."""
    failures: dict[str, OSError] = field(default_factory=dict)
    """Paths that could not be looked at. Nothing is known about what is under them."""
    missing: bool = False
    empty: bool = False
    """The PATH is a folder with nothing in it."""
    requests: int = 0


class Claims:
    """Which watcher has each real folder, so that links and nested PATHs count nothing twice."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}
        self._lock = threading.Lock()

    def claim(self, real: str, root: Root) -> bool:
        with self._lock:
            return self._owners.setdefault(real, root.path) == root.path

    def keep_only(self, reals: set[str], root: Root) -> None:
        """When a link is removed, its folder must be free for the PATH that it lies under."""
        with self._lock:
            lost = [r for r, owner in self._owners.items() if owner == root.path and r not in reals]
            for real in lost:
                del self._owners[real]


class Scanner:
    """Scans one PATH."""

    def __init__(
        self, root: Root, others: Sequence[Root], custom: Sequence[CustomLayout], claims: Claims
    ) -> None:
        self._root, self._custom, self._claims = root, custom, claims
        self._nested = {other.path for other in others if other is not root}
        self.store = storage.store_of(root.path)
        self.listing: Listing = self.store
        """As of the last scan."""
        self._tree: FolderTree | None = None
        self._with_candidates: dict[str, Folder] = {}

    def scan(self) -> Scan:
        scan, path = Scan(), self._root.path
        try:
            scan.requests = int(self.store.is_remote)
            self.listing, scan.requests = self.store.survey(path)
            path = next(filter(self.exists, (path + end for end in ("", *COMPRESSIONS))), path)
            status = self.listing.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                folder, name = os.path.split(path)
                scan.files[self._key(self.store.real(folder), name)] = found_as(path, status)
                return scan
            real = self.store.real(path)
        except (FileNotFoundError, NotADirectoryError):
            scan.missing = True
            self._claims.keep_only(set(), self._root)
            return scan
        except OSError as error:
            scan.failures[path] = error
            return scan
        if self._tree is None or self._tree.top.real != real:
            self._tree = FolderTree(path, real, self._nested)
        self._tree.begin_scan()
        self._walk(self._tree, scan)
        return scan

    def exists(self, path: str) -> bool:
        """Storage that fails says nothing, and is reported by the scan."""
        try:
            self.listing.stat(path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def key_of(self, path: str) -> str | None:
        """For a plain new file beside known candidates; anything else takes a scan."""
        parent, name = os.path.split(path)
        folder = self._with_candidates.get(parent)
        if folder is None or plain_name(name) != name or os.path.islink(path):
            return None
        return self._key(folder.real, name) if self.is_candidate(path) else None

    def is_candidate(self, path: str) -> bool:
        parent, name = os.path.split(path)
        if discovery.is_temporary(name) or path in self._nested:
            return False
        return discovery.may_be_dump(name, os.path.basename(parent)) or any(
            layout.matches(path) for layout in self._custom
        )

    def passes_over(self, path: str) -> bool:
        """Whether the name of this file, or of a folder around it, keeps it out of every scan."""
        below = takewhile(
            lambda folder: self._root.contains(storage.absolute(folder)), PurePath(path).parents
        )
        return not self.is_candidate(path) or any(
            discovery.is_skipped_folder(
                folder.name, folder.parent.name, storage.folders_in(folder.parent)
            )
            for folder in below
            if storage.absolute(folder) != self._root.path
        )

    def _key(self, real_folder: str, name: str) -> str:
        return f"{self._root.scope}{real_folder}/{plain_name(name)}"

    def _walk(self, tree: FolderTree, scan: Scan) -> None:
        # Links come last, so that a run is named after its own folder and not after `latest`.
        folders, links, seen = [tree.top], deque[Folder](), set()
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
                self._visit(tree, folder, scan, linked_files)
            except (FileNotFoundError, NotADirectoryError):
                scan.missing = scan.missing or folder is tree.top
                continue
            except OSError as error:
                folder.mtime_ns = None
                scan.failures[folder.path] = error
                continue
            for child in folder.warm_children:
                (links if child.linked else folders).append(child)
            if not self.store.is_remote:  # A bucket's listing has been paid for already.
                tree.cool(folder)
        self._claims.keep_only({self._root.scope + real for real in seen}, self._root)
        for key, target in linked_files.items():
            if target != key and target in scan.files:
                del scan.files[key]

    def _visit(
        self, tree: FolderTree, folder: Folder, scan: Scan, linked_files: dict[str, str]
    ) -> None:
        if not folder.keys:
            status = self.listing.stat(folder.path)
            # The top is where new runs appear.
            due = folder.depth == 0 or (tree.scans + hash(folder.path)) % RELIST_EVERY == 0
            if status.st_mtime_ns == folder.mtime_ns and not due:
                return
            folder.mtime_ns = None if is_recent(status.st_ctime_ns) else status.st_mtime_ns
        known, keys, subfolders = folder.keys, {}, {}
        with self.listing.scandir(folder.path) as entries:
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
        scan.empty |= folder is tree.top and not (keys or subfolders)
        folder.keys = keys if any(keys.values()) else {}
        if folder.keys:
            folder.mtime_ns = None
            self._with_candidates[folder.path] = folder
        if subfolders or folder.children:
            tree.set_children(folder, subfolders)

    def _add(self, entry: Entry, key: str, scan: Scan, linked_files: dict[str, str]) -> None:
        status = entry.stat()
        # While a file is being compressed there are two files, and the plain one is the whole one.
        if stat.S_ISREG(status.st_mode) and (key not in scan.files or key.endswith(entry.name)):
            scan.files[key] = found_as(entry.path, status)
            if entry.is_symlink():
                linked_files[key] = self._key(*os.path.split(os.path.realpath(entry.path)))

    def wake(self, path: str) -> None:
        """An event says that something has happened there."""
        if self._tree:
            self._tree.wake(path)


def found_as(path: str, status: Status) -> Found:
    return Found(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
