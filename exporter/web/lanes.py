"""Runs blocking work off the event loop, in lanes, so that one kind cannot starve another."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

from exporter.queries.context import QueryContext
from exporter.queries.parameters import (
    ExportQuery,
    FilterQuery,
    Query,
    SpanQuery,
    TaskQuery,
    TasksQuery,
)

T = TypeVar("T")


class Lane:
    """Runs up to `width` calls at a time, and gives each `timeout` seconds, its wait included.

    Its threads are daemons, since one that hangs on a dead mount must not keep the process alive.
    """

    def __init__(self, width: int, timeout: float) -> None:
        self._places = asyncio.Semaphore(width)
        self._timeout = timeout

    async def run(self, work: Callable[[], T]) -> T:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def in_thread() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        async with asyncio.timeout(self._timeout):
            await self._places.acquire()
            outcome = asyncio.wrap_future(result)
            outcome.add_done_callback(lambda _: self._places.release())
            threading.Thread(target=in_thread, daemon=True).start()
            return await asyncio.shield(outcome)


class Lanes:
    """Chooses the lane of a request. A PATH has lanes of its own, since its storage may hang."""

    def __init__(self, context: QueryContext, timeout: float) -> None:
        self._snapshots = context.snapshots
        self.scrapes, self.queries = Lane(2, timeout), Lane(4, timeout)
        self._many_steps = Lane(2, timeout)
        paths = [root.path for root in context.roots]
        self._transcripts = {path: Lane(4, timeout) for path in paths}
        # One scan at a time leaves the other worker free for transcripts.
        self._scans = {path: Lane(1, timeout) for path in paths}

    def choose(self, shape: type[Query], given: Mapping[str, str], reads_dumps: bool) -> Lane:
        view = self._snapshots.named(given.get("run", ""))
        filters_dumps = issubclass(shape, FilterQuery) and (given.get("q") or given.get("meta"))
        if view and (filters_dumps or shape is ExportQuery):
            return self._scans[view.root]
        if issubclass(shape, SpanQuery | TaskQuery | TasksQuery):
            return self._many_steps
        return self._transcripts[view.root] if view and reads_dumps else self.queries
