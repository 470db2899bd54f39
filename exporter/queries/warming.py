"""Pools the steps of long runs and explains new incidents, so that the first look is quick."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

from exporter.queries.context import QueryContext
from exporter.queries.digest import DigestQuery, digest
from exporter.queries.parameters import NotFound
from exporter.queries.pools import MOST_BYTES

BLOCK_STEPS = 100
# Fewer new steps than this are pooled quickly enough when a page asks for them.
LEAST_STEPS = 300
LOOK_SECONDS = 2.0


class Warmer:
    """Takes the runs that dumped last first, and spends at most half of a core."""

    def __init__(self, context: QueryContext) -> None:
        self._context = context
        self._warmed: dict[tuple[int, str], tuple[int, int]] = {}

    def warm(self, pause: Callable[[float], object] = lambda seconds: None) -> None:
        """It stops when `pause` returns true."""
        context = self._context
        for view in sorted(context.snapshots.runs.values(), key=lambda view: -view.last_dump_at):
            # An old run must not push out the blocks of one that people are looking at.
            has_room = context.pools.size < MOST_BYTES * 0.8
            is_wanted = has_room or not view.is_retired(context.snapshots.clock())
            for split in view.splits if view.caught_up and is_wanted else ():
                count = context.step_count(view.name, split)
                attempt, done = self._warmed.get((view.id, split), (view.attempt, 0))
                if count - (done if attempt == view.attempt else 0) < LEAST_STEPS:
                    continue
                self._warmed[view.id, split] = view.attempt, count
                steps = context.steps(view.name, split, superseded=False)
                for _, block in groupby(steps, lambda step: step.step // BLOCK_STEPS):
                    began = time.monotonic()
                    context.pools.of(list(block))
                    if pause(time.monotonic() - began):
                        return


@contextmanager
def warming(context: QueryContext) -> Iterator[None]:
    warmer, stopped = Warmer(context), threading.Event()

    def work() -> None:
        while not stopped.wait(LOOK_SECONDS):
            # A page that needs those steps will say what is wrong.
            with suppress(NotFound, sqlite3.Error):
                warmer.warm(stopped.wait)
                digest(context, DigestQuery(since="1d", wait=1))

    thread = threading.Thread(target=work, name="warming", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(LOOK_SECONDS)
