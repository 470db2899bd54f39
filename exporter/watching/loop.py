"""A thread for each PATH, so that one dead mount holds up no other."""

import logging
import sqlite3
import threading
import time

from exporter.runs.catalog import Catalog
from exporter.runs.snapshots import SnapshotStore
from exporter.watching.events import Hints
from exporter.watching.watcher import Watcher

log = logging.getLogger(__name__)

LONGEST_NAP = 1.0
# Long enough for a file's times to be reliable, and for a burst of events to be seen as one.
GATHERING_SECONDS = 0.05
# However many events come, the turns that they cause take at most a fifth of the time.
REST_PER_SECOND_OF_WORK = 4
PAUSE_AFTER_FAULT = 5.0


class WatchLoop(threading.Thread):
    def __init__(self, watcher: Watcher, catalog: Catalog, snapshots: SnapshotStore) -> None:
        # A daemon, because a thread that is blocked on a mount cannot be stopped.
        super().__init__(name=f"watch {watcher.root.path}", daemon=True)
        self._watcher, self._catalog, self._snapshots = watcher, catalog, snapshots
        self._hints = Hints(watcher.survey.scanner.is_candidate)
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
        paths, scan = self._hints.take()
        if scan or time.monotonic() >= self._next_scan:
            scan = True
            self._next_scan = time.monotonic() + self._catalog.config.rescan_interval
            self._hints.follow(self._watcher.root.path)
        for path in paths:
            self._watcher.survey.scanner.wake(path)
        more = self._watcher.turn(scan=scan, hints=paths)
        if self._last_fault:
            log.info("%s: ingest works again", self._watcher.root.path)
            self._last_fault, self._snapshots.index_writable = None, True
        return more

    def _report(self, error: Exception) -> None:
        is_new, self._last_fault = repr(error) != self._last_fault, repr(error)
        database = self._catalog.index.database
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
