"""Compares what is on disk under one PATH with the catalog, and queues what differs."""

import errno
import logging
import os
from collections.abc import Iterable

from exporter.index.records import File
from exporter.layouts.discovery import FINISHED
from exporter.runs.catalog import FIRST_SCAN, Catalog
from exporter.runs.roots import Root
from exporter.watching.scanner import Claims, Found, Scanner, found_as
from exporter.watching.tasks import Tasks

log = logging.getLogger(__name__)


class Survey:
    def __init__(self, catalog: Catalog, root: Root, claims: Claims, tasks: Tasks) -> None:
        self._catalog, self._root, self._tasks = catalog, root, tasks
        self.scanner = Scanner(root, catalog.roots, catalog.config.layouts, claims)
        self.failures: dict[str, OSError] = {}
        self.missing = False
        self.has_scanned = False
        self.unseen: set[str] = set()
        """Files that the last look could say nothing about."""
        self._listed: set[str] | None = None

    def scan(self) -> bool:
        """Look at everything. True if anything is different."""
        scan = self.scanner.scan()
        self._report(scan.failures, scan.missing)
        if failure := scan.failures.get(self._root.path):
            # Unlike failing storage, these do not pass by themselves, so there is no use waiting.
            self.has_scanned |= failure.errno in (errno.EACCES, errno.EPERM, errno.ELOOP)
            return False
        changed = self._queue(scan.files.items())
        self.has_scanned = True
        if not scan.missing:
            changed |= self._note_absent(scan.files.keys())
        return changed

    def glance(self, known: Iterable[File], hinted: Iterable[str]) -> bool:
        """Look at a few files only. False if what it saw calls for a whole scan."""
        paths = {file.key: file.path for file in known}
        for path in hinted:
            if (key := self.scanner.key_of(path)) is None:
                return False
            paths[key] = path
        found = []
        self.unseen -= paths.keys()
        for key, path in paths.items():
            try:
                status = os.stat(path)
            except FileNotFoundError:
                return False
            except OSError:
                self.unseen.add(key)
            else:
                found.append((key, found_as(path, status)))
        if self._listed is not None:
            self._listed.update(key for key, _ in found)
        self._queue(found)
        return True

    def cannot_see(self, file: File) -> bool:
        if self.missing or file.key in self.unseen:
            return True
        return any(file.path == path or file.path.startswith(path + "/") for path in self.failures)

    def _queue(self, found: Iterable[tuple[str, Found]]) -> bool:
        catalog, root = self._catalog, self._root.path
        files, settings, changed = catalog.files, catalog.settings, []
        for key, now in found:
            file = files.get(key)
            if (
                file is None
                or file.signature != now.signature
                or file.recheck
                or file.tried_with != settings
                or file.root != root
                or file.path != now.path
            ):
                changed.append((key, now, file))
        if changed:
            self._tasks.add(changed, next(catalog.later_scans) if self.has_scanned else FIRST_SCAN)
        return bool(changed)

    def _note_absent(self, present: Iterable[str]) -> bool:
        catalog = self._catalog
        if self._listed is None:
            with catalog.lock:
                self._listed = {
                    key for key, f in catalog.files.items() if f.root == self._root.path
                }
        self.unseen.clear()
        absent = self._listed.difference(present)
        self._listed.update(present)
        if not absent:
            return False
        with catalog.change():
            for key in absent:
                file = catalog.files.get(key)
                if file and file.root != self._root.path:
                    self._listed.discard(key)
                    continue
                if file and self.cannot_see(file):
                    continue
                self._tasks.by_key.pop(key, None)
                if file and file.run is None:
                    catalog.forget(file)
                elif file and file.condition != "gone":
                    file.condition, file.note, file.signature = "gone", None, None
                    catalog.index.save(file)
        self._listed -= {
            k for k in absent if k not in catalog.files or catalog.files[k].condition == "gone"
        }
        return True

    def note_finished(self) -> None:
        with self._catalog.lock:
            runs = self._catalog.runs_under(self._root)
        for run in runs:
            try:
                finished_at = os.stat(f"{run.record.folder}/{FINISHED}").st_mtime
            except OSError:
                finished_at = None
            if finished_at != run.finished_at:
                run.finished_at, run.changed = finished_at, True

    def _report(self, failures: dict[str, OSError], missing: bool) -> None:
        for path, error in failures.items():
            if path not in self.failures:
                log.warning("%s: cannot be listed: %s", path, error.strerror or error)
        if missing and not self.missing:
            log.warning("%s does not exist", self._root.path)
        self.failures, self.missing = failures, missing
