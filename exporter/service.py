"""Puts the index, the catalog and the watchers together."""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from exporter.config import Config
from exporter.errors import StartupError
from exporter.ingest.dump import read_dumps
from exporter.ingest.intake import Reader
from exporter.ingest.loop import WatchLoop
from exporter.ingest.pool import WorkerPool
from exporter.ingest.scanner import Claims
from exporter.ingest.watcher import Watcher
from exporter.ledger.catalog import Catalog
from exporter.ledger.database import Database, is_damage
from exporter.ledger.roots import Root
from exporter.queries.context import QueryContext
from exporter.queries.filling import Filler, check_function
from exporter.queries.links import Links
from exporter.queries.lookout import Lookout
from exporter.status.snapshots import SnapshotStore

SECONDS_TO_STOP = 2.0
MOST_WORKERS_BY_DEFAULT = 4


class Service:
    """Does nothing by itself until `start`. Until then, its watchers can be stepped by hand."""

    def __init__(
        self,
        roots: Sequence[Root],
        config: Config,
        state_folder: Path,
        clock: Callable[[], float] = time.time,
        reader: Reader | None = None,
    ) -> None:
        for signal in config.declared:
            check_function(signal)
        self._database = Database(state_folder)
        try:
            self.catalog, self.snapshots = _load(self._database, config, roots, clock)
        except sqlite3.Error as error:
            self._database.close()
            raise StartupError(f"cannot use the index {self._database.path}: {error}") from None
        workers = config.workers or min(len(os.sched_getaffinity(0)), MOST_WORKERS_BY_DEFAULT)
        self.pool = WorkerPool(config.read_timeout, workers)
        self.request_pool = WorkerPool(config.read_timeout, niceness=0)
        reader = reader or Reader(partial(self.pool.stream, read_dumps), self.pool.has_room)
        claims = Claims()
        self.watchers = [
            Watcher(root, self.catalog, self.snapshots, reader, claims) for root in roots
        ]
        self.lookout = Lookout(QueryContext(self.catalog, self.snapshots, self.pool, Links(None)))
        self._loops: list[WatchLoop] = []
        # They read dumps through workers of their own, and so hold up no request.
        self._fill_pool = WorkerPool(config.read_timeout, 1)
        context = QueryContext(self.catalog, self.snapshots, self._fill_pool, Links(None))
        self.fillers = [Filler(context, signal) for signal in config.declared if signal.fill]

    def queries(self, url: str | None) -> QueryContext:
        """`url` is where links lead; without one the answers have none."""
        return QueryContext(self.catalog, self.snapshots, self.request_pool, Links(url))

    def start(self) -> None:
        self.pool.warm_up()
        self._loops = [
            WatchLoop(watcher, self.catalog, self.snapshots) for watcher in self.watchers
        ]
        for loop in self._loops:
            loop.start()
        for filler in self.fillers:
            filler.start()
        self.lookout.start()

    def fill_everything(self) -> bool:
        """Says whether there was anything to fill in."""
        return sum(sum(iter(filler.turn, False)) for filler in self.fillers) > 0

    def read_everything(
        self, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> None:
        """Once, taking every step as settled."""
        for watcher in self.watchers:
            watcher.changes.scan(self.catalog.clock())
        total = self._unread()
        for watcher in self.watchers:
            while watcher.turn(scan=False, final=True):
                progress(max(total - self._unread(), 0), total)
            watcher.turn(scan=False, final=True)  # Gives up on what the last one left pending.
        if self.fill_everything():
            for watcher in self.watchers:
                watcher.turn(scan=False, final=True)

    def close(self, must_free_index: bool = False) -> None:
        self.lookout.stop()
        for loop in self._loops:
            loop.stop()
        for filler in self.fillers:
            filler.close()
        self._fill_pool.close()
        self.pool.close()
        self.request_pool.close()
        deadline = time.monotonic() + SECONDS_TO_STOP
        for loop in self._loops:
            loop.join(max(deadline - time.monotonic(), 0))
        # Without the lock the index stays open, which is as safe as a crash is.
        if self.catalog.lock.acquire(timeout=-1 if must_free_index else 1):
            self._database.close()
            self.catalog.lock.release()

    def _unread(self) -> int:
        return sum(len(watcher.queue.tasks) for watcher in self.watchers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _load(
    database: Database, config: Config, roots: Sequence[Root], clock: Callable[[], float]
) -> tuple[Catalog, SnapshotStore]:
    def load() -> tuple[Catalog, SnapshotStore]:
        catalog = Catalog(database, config, roots, clock)
        return catalog, SnapshotStore(catalog, clock)

    try:
        return load()
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        database.start_afresh(error)
    return load()
