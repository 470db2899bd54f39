"""Runs each watcher in a thread of its own, so that one dead mount holds up no other.

File events only shorten the wait for the next scan. Nothing depends on them.
"""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from exporter.ingest.watcher import Watcher
from exporter.ledger.catalog import Catalog
from exporter.status.snapshots import SnapshotStore
from exporter.trainers.discovery import FINISHED

log = logging.getLogger(__name__)

LONGEST_NAP = 1.0
# Long enough for a file's times to be reliable, and for a burst of events to be seen as one.
GATHERING_SECONDS = 0.05
# However many events come, the turns that they cause take at most a fifth of the time.
REST_PER_SECOND_OF_WORK = 4
PAUSE_AFTER_FAULT = 5.0
MOST_HINTS = 1000
# A bucket that takes more requests to list is listed less often, since each costs money.
REQUESTS_IN_AN_INTERVAL = 5

# Not modifications, which come once per line, nor opens, which our own reads would raise.
_FILE_HINTS = (events.FileCreatedEvent, events.FileClosedEvent)
_SCAN_HINTS = (
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
)


class _Once(logging.Filter):
    """Once the watches are used up, watchdog would warn about every new folder."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.msg not in self._seen
        self._seen.add(record.msg)
        return is_new


logging.getLogger("watchdog.observers.inotify").addFilter(_Once())


class Hints(events.FileSystemEventHandler):
    """Gathers the paths where file events have happened."""

    def __init__(self, is_candidate: Callable[[str], bool]) -> None:
        self.arrived = threading.Event()
        self._is_candidate = is_candidate
        self._lock = threading.Lock()
        self._paths: set[str] = set()
        self._scan = False
        self._observer: BaseObserver | None = None
        self._watched: tuple[int, int] | None = None
        self._folder = self._real_folder = ""
        self._unavailable = False

    def take(self) -> tuple[set[str], bool]:
        """The paths where something happened, and whether only a whole scan can tell what."""
        with self._lock:
            self.arrived.clear()
            taken = self._paths, self._scan
            self._paths, self._scan = set(), False
        return taken

    def follow(self, path: str) -> None:
        """Call before each scan: a folder that was made again raises no events until then."""
        folder = os.path.dirname(path) if os.path.isfile(path) else path
        try:
            status = os.stat(folder)
        except OSError:
            self.stop()
            return
        if self._unavailable or self._watched == (status.st_dev, status.st_ino):
            return
        self.stop()
        # inotify would watch a link itself, and not what it leads to.
        self._folder, self._real_folder = folder, os.path.realpath(folder)
        wanted = [*_FILE_HINTS, *_SCAN_HINTS]
        try:
            observer = Observer()
            observer.schedule(
                self, self._real_folder, recursive=folder == path, event_filter=wanted
            )
            observer.start()
        except FileNotFoundError:
            return
        except OSError as error:
            self._unavailable = True
            log.warning(
                "%s: no file events (%s); relying on the timed rescan",
                path,
                error.strerror or error,
            )
            return
        self._observer, self._watched = observer, (status.st_dev, status.st_ino)

    def stop(self) -> None:
        observer, self._observer, self._watched = self._observer, None, None
        if observer:
            observer.stop()
            observer.join(1)

    def dispatch(self, event: events.FileSystemEvent) -> None:
        real = [os.fsdecode(path) for path in (event.src_path, event.dest_path) if path]
        paths = [self._folder + path.removeprefix(self._real_folder) for path in real]
        scan = isinstance(event, _SCAN_HINTS)
        if event.is_directory and isinstance(event, _SCAN_HINTS) and self._folder in paths:
            self._watched = None  # Its successor can have the same inode.
        elif not event.is_directory and not isinstance(event, events.EventsLostEvent):
            if any(os.path.basename(path) == FINISHED for path in paths):
                scan = True
            elif not (paths := [path for path in paths if self._is_candidate(path)]):
                return
        with self._lock:
            self._scan = self._scan or scan or len(self._paths) >= MOST_HINTS
            if len(self._paths) < MOST_HINTS:
                self._paths.update(paths)
            self.arrived.set()


class WatchLoop(threading.Thread):
    """Has a watcher take a turn whenever there is an event, and at least once a second."""

    def __init__(self, watcher: Watcher, catalog: Catalog, snapshots: SnapshotStore) -> None:
        # A daemon, because a thread that is blocked on a mount cannot be stopped.
        super().__init__(name=f"watch {watcher.root.path}", daemon=True)
        self._watcher, self._catalog, self._snapshots = watcher, catalog, snapshots
        self._hints = Hints(watcher.changes.scanner.is_candidate)
        self._stopping = threading.Event()
        self._next_scan = 0.0
        self._last_fault: str | None = None

    def stop(self) -> None:
        self._stopping.set()
        self._hints.arrived.set()

    def run(self) -> None:
        config = self._catalog.config
        nap = min(LONGEST_NAP, config.rescan_interval, max(config.settle / 2, GATHERING_SECONDS))
        while not self._stopping.is_set():
            began = time.thread_time()
            try:
                more = self._turn()
            except Exception as error:
                if not self._stopping.is_set():
                    self._report(error)
                    self._stopping.wait(min(PAUSE_AFTER_FAULT, config.rescan_interval))
                self._next_scan = 0.0
                continue
            rest = min((time.thread_time() - began) * REST_PER_SECOND_OF_WORK, LONGEST_NAP)
            if not more and self._hints.arrived.wait(nap):
                self._stopping.wait(max(GATHERING_SECONDS, rest))
        self._hints.stop()

    def _turn(self) -> bool:
        (paths, scan), changes = self._hints.take(), self._watcher.changes
        if scan or time.monotonic() >= self._next_scan:
            scan = True
            stretch = max(changes.requests / REQUESTS_IN_AN_INTERVAL, 1)
            self._next_scan = time.monotonic() + stretch * self._catalog.config.rescan_interval
            if not changes.scanner.store.is_remote:
                self._hints.follow(self._watcher.root.path)
        for path in paths:
            changes.scanner.wake(path)
        more = self._watcher.turn(scan=scan, hints=paths)
        if self._last_fault:
            log.info("%s: ingest works again", self._watcher.root.path)
            self._last_fault, self._snapshots.index_writable = None, True
        return more

    def _report(self, error: Exception) -> None:
        is_new, self._last_fault = repr(error) != self._last_fault, repr(error)
        database = self._catalog.database
        if not isinstance(error, sqlite3.DatabaseError):
            if is_new:
                log.exception(
                    "%s: a fault in the exporter, please report it", self._watcher.root.path
                )
            return
        self._snapshots.index_writable = False
        remedy = database.remedy_for(error)
        if is_new:
            log.error("cannot write the index %s: %s; %s", database.path, error, remedy)
