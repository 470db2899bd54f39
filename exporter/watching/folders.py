"""The folders under one PATH, as last listed, and which of them a scan may pass over.

There can be thousands of checkpoint folders. One that holds no dump goes cold, and the cold ones
take turns at being looked at.
"""

import os
from dataclasses import dataclass, field
from itertools import islice

from exporter.layouts import discovery

COLD_FOLDERS_PER_SCAN = 4
# A checkpoint-like folder that appears while we watch may be about to receive a dump.
PROBATION_SCANS = 30
DEEPEST = 40


@dataclass(slots=True, eq=False)
class Folder:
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
