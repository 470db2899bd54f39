"""Compares what is on disk under one PATH with the catalog, and queues the files that differ."""

import errno
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath

from exporter import storage
from exporter.formats.registry import format_of
from exporter.ingest.scanner import Claims, Found, Scan, Scanner, found_as
from exporter.ledger.catalog import Catalog
from exporter.ledger.records import Condition, File
from exporter.ledger.roots import PathFault, Root
from exporter.trainers.places import usual_place

log = logging.getLogger(__name__)

# After each run's newest step. One step of each run in turn would have all of them published anew
# after every spell of reading.
STEPS_IN_A_ROW = 100

_CHANGED, _MAY_HAVE_MOVED, _NEW, _BACKGROUND = range(4)


@dataclass(slots=True)
class Task:
    """A file that is to be read."""

    key: str
    found: Found
    found_at: float
    folder: str
    """Its run's folder, as far as the path tells."""
    order: tuple[float, ...]
    failures: int = 0
    storage_failed: bool = False
    not_before: float = 0.0
    is_read_alone: bool = False

    @property
    def is_background(self) -> bool:
        """The file is unchanged, and is only read again in a new way. Nothing waits for that."""
        return self.order[0] == _BACKGROUND


class ReadQueue:
    """Changes to known dumps come first, ascending. Then history, newest first, run by run."""

    def __init__(self) -> None:
        self.tasks: dict[str, Task] = {}
        self.failing: dict[str, Task] = {}
        self.puts_off_background = False
        """While rows that have been read still wait to be admitted."""
        self._untried: Counter[tuple[float, str]] = Counter()
        self._last_first: list[Task] = []

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if replaced := self.tasks.get(task.key):
                self.remove(replaced)
            self.tasks[task.key] = task
            self._last_first.append(task)
            self._tally(task, 1)
        self._last_first.sort(key=lambda task: task.order, reverse=True)

    def remove(self, task: Task) -> None:
        del self.tasks[task.key]
        self._tally(task, -1)

    def note_failure(self, task: Task) -> None:
        self._tally(task, -1)
        task.failures += 1
        self._tally(task, 1)

    def due(self, now: float) -> Iterator[Task]:
        """Tasks stay in the queue until they are removed."""
        order = self._last_first
        while order and self.tasks.get(order[-1].key) is not order[-1]:
            order.pop()
        due = (t for t in reversed(order) if self.tasks.get(t.key) is t and t.not_before <= now)
        return takewhile(lambda task: not (task.is_background and self.puts_off_background), due)

    def awaits(self, key: str) -> bool:
        return key in self.tasks and not self.tasks[key].is_background

    def unread_since(self) -> float:
        """When the oldest change was found that has not been tried yet."""
        return min((found_at for found_at, _ in self._untried), default=math.inf)

    def unread_folders(self) -> set[str]:
        return {folder for _, folder in self._untried}

    def _tally(self, task: Task, change: int) -> None:
        if task.failures and change > 0:
            self.failing[task.key] = task
        elif task.failures:
            del self.failing[task.key]
        elif not task.is_background:
            self._untried[task.found_at, task.folder] += change
            if not self._untried[task.found_at, task.folder]:
                del self._untried[task.found_at, task.folder]


class ChangeFinder:
    """Fills the queue of one PATH, and notes the files that have gone."""

    def __init__(self, catalog: Catalog, root: Root, claims: Claims) -> None:
        self._catalog, self._root = catalog, root
        self.scanner = Scanner(root, catalog.roots, catalog.config.layouts, claims)
        self.queue = ReadQueue()
        self.failures: dict[str, OSError] = {}
        self.fault: PathFault | None = None
        self.first_scan_at: float | None = None
        self.last_scan_at, self.requests = 0.0, 0
        self._unseen: set[str] = set()
        """Files that the last look could say nothing about."""
        with catalog.lock:
            files = [file for file in catalog.files.values() if file.root == root.path]
        self._listed = {file.key for file in files if file.condition != Condition.GONE}
        # What kept a file from being read, such as a missing extra, may have been mended.
        refused = (Condition.UNREADABLE, Condition.IGNORED)
        self._retried = {file.key for file in files if file.note and file.condition in refused}

    def scan(self, now: float) -> None:
        scan = self.scanner.scan()
        self._note_faults(scan)
        self.last_scan_at, self.requests = now, scan.requests
        if failure := scan.failures.get(self._root.path):
            # Unlike failing storage, these do not pass by themselves, so there is no use waiting.
            if failure.errno in (errno.EACCES, errno.EPERM, errno.ELOOP):
                self.first_scan_at = self.first_scan_at or now
            return
        if not self.fault:
            self._note_absent(scan.files.keys())
        self._queue_changed(scan.files.items(), now)
        self.first_scan_at = self.first_scan_at or now

    def check(self, known: Iterable[File], hinted: Iterable[str], now: float) -> bool:
        """Looks at a few files only. False if what it saw calls for a whole scan."""
        if self.scanner.store.is_remote:
            return True
        paths = {file.key: file.path for file in known}
        for path in hinted:
            if (key := self.scanner.key_of(path)) is None:
                return False
            paths[key] = path
        found = []
        self._unseen -= paths.keys()
        for key, path in paths.items():
            try:
                status = os.stat(path)
            except FileNotFoundError:
                return False
            except OSError:
                self._unseen.add(key)
            else:
                found.append((key, found_as(path, status)))
        self._listed.update(key for key, _ in found)
        self._queue_changed(found, now)
        return True

    def read_again(self, file: File, now: float) -> None:
        assert file.signature
        self._retried.add(file.key)
        self._queue_changed([(file.key, Found(file.path, file.signature))], now)

    def cannot_see(self, file: File) -> bool:
        if self.fault or file.key in self._unseen:
            return True
        return any(file.path == path or file.path.startswith(path + "/") for path in self.failures)

    def _queue_changed(self, found: Iterable[tuple[str, Found]], now: float) -> None:
        root, retried = self._root.path, self._retried
        files, reading = self._catalog.files, self._catalog.reading
        tasks, new = [], []
        for key, seen in found:
            file = files.get(key)
            is_same = (
                file is not None
                and file.signature == seen.signature
                and not file.recheck
                and file.root == root
                and file.path == seen.path
            )
            if is_same and file and file.tried_with == reading and key not in retried:
                continue
            retried.discard(key)
            if (queued := self.queue.tasks.get(key)) and (is_same or not queued.is_background):
                queued.found = seen
            elif file and file.origin:
                step, priority = file.origin.step or 0, format_of(file.path).priority
                only_reread = is_same and file.condition == Condition.READ
                only_reread &= file.tried_with != reading
                order = (_BACKGROUND, -step) if only_reread else (_CHANGED, step, -priority)
                tasks.append(Task(key, seen, now, file.origin.folder, order))
            else:
                new.append((key, seen))
        if tasks or new:
            self.queue.add([*tasks, *self._new_tasks(new, now)])

    def _new_tasks(self, new: list[tuple[str, Found]], now: float) -> Iterator[Task]:
        by_folder = defaultdict(list)
        for key, seen in new:
            place = usual_place(PurePath(seen.path))
            # A JSONL is of no use if its step has a .pt, so the .pt files go first.
            urgency = (-format_of(seen.path).priority, -(place.step or 0))
            by_folder[place.folder].append((urgency, key, seen))
        folders = list(map(storage.absolute, by_folder))
        elsewhere = self._files_of_other_folders(set(folders)) if folders else set()
        for run, (folder, files) in enumerate(zip(folders, by_folder.values(), strict=True)):
            files.sort()
            # The first file of a folder decides whether it is a new run or one that has moved.
            marks = ((os.path.basename(key), seen.signature[0]) for _, key, seen in files)
            first = next((n for n, mark in enumerate(marks) if mark in elsewhere), None)
            for rank, (_, key, seen) in enumerate(files):
                turn = (math.ceil(rank / STEPS_IN_A_ROW), run, rank)
                order = (_MAY_HAVE_MOVED, run) if rank == first else (_NEW, -now, *turn)
                yield Task(key, seen, now, folder, order)

    def _files_of_other_folders(self, folders: set[str]) -> set[tuple[str, int]]:
        """The name and size of each other run's newest dump, if one of these folders is new."""
        real_folders = set(map(storage.real, folders))
        with self._catalog.lock:
            runs = self._catalog.runs.values()
            if not real_folders - {run.record.key for run in runs}:
                return set()
            newest = (
                run.files[source.file]
                for run in runs
                for step in run.current_steps("train")[-2:] or run.current_steps("eval")[-2:]
                for source in step.sources[:16]
            )
            return {(os.path.basename(f.key), f.signature[0]) for f in newest if f.signature}

    def _note_absent(self, present: Iterable[str]) -> None:
        catalog = self._catalog
        self._unseen.clear()
        absent = self._listed.difference(present)
        self._listed.update(present)
        if not absent:
            return
        noted, no_dumps = set(), set(filter(self._is_no_longer_a_dump, absent))
        with catalog.change():
            for key in absent:
                file = catalog.files.get(key)
                is_ours = file and file.root == self._root.path
                if file and is_ours and self.cannot_see(file):
                    continue
                noted.add(key)
                if task := self.queue.tasks.get(key):
                    self.queue.remove(task)
                if file and is_ours and file.run is None:
                    catalog.forget(file)
                elif file and is_ours:
                    if key in no_dumps:
                        catalog.withdraw(file)
                    file.condition, file.note, file.half_read = Condition.GONE, None, False
                    file.recheck = True
                    catalog.index.set_bookmark(file, b"")
                    catalog.save_file(file)
                    catalog.runs[file.run or 0].reread_copies_of(file)
        self._listed -= noted

    def _is_no_longer_a_dump(self, key: str) -> bool:
        """Whether a file is missing from the scan only because a new reading passes it over."""
        file = self._catalog.files.get(key)
        if file is None or file.reading == self._catalog.reading or self._root.is_file(file.path):
            return False
        return self.scanner.passes_over(file.path) and storage.is_file(file.path)

    def _note_faults(self, scan: Scan) -> None:
        root = self._root.path
        for path, error in scan.failures.items():
            if path not in self.failures:
                log.warning("%s: cannot be listed: %s", path, error.strerror or error)
        fault = None
        if scan.missing:
            fault = PathFault.MISSING
        elif root in scan.failures:
            fault = PathFault.UNREADABLE
        elif scan.empty and self._listed:
            fault = PathFault.EMPTIED
        if fault != self.fault and fault == PathFault.MISSING:
            log.warning("%s does not exist", root)
        elif fault != self.fault and fault == PathFault.EMPTIED:
            log.warning("%s is empty, although it had dumps; is its storage mounted?", root)
        self.failures, self.fault = scan.failures, fault
