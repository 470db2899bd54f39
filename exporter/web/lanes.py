"""Runs blocking work off the event loop, in lanes, so that one kind cannot starve another."""

import asyncio
import ctypes
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from exporter.queries.context import QueryContext
from exporter.queries.parameters import (
    ChangesQuery,
    CompareQuery,
    ExportQuery,
    FilterQuery,
    Query,
    RatiosQuery,
    SpanQuery,
    StepQuery,
    StepsQuery,
    TaskQuery,
    TasksQuery,
)
from exporter.status.snapshots import RunSnapshot

T = TypeVar("T")

LARGE_STEP = 25_000
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


class Lane:
    """Runs up to `width` calls at a time, and gives each `timeout` seconds, its wait included.

    Its threads are daemons, since one that hangs on a dead mount must not keep the process alive.
    """

    def __init__(self, width: int, timeout: float) -> None:
        self._places = asyncio.Semaphore(width)
        self._timeout = timeout
        self._running: dict[str, asyncio.Task[Any]] = {}

    async def run_shared(self, key: str, work: Callable[[], T]) -> T:
        """Calls that overlap and have one key share one result, as a dashboard's panels may."""
        if key not in self._running:
            self._running[key] = asyncio.create_task(self.run(work))
            self._running[key].add_done_callback(lambda _: self._running.pop(key))
        result: T = await asyncio.shield(self._running[key])
        return result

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
        # Each such request takes tens of megabytes, and threads would not make them faster.
        self._large_steps = Lane(1, timeout)
        paths = [root.path for root in context.roots]
        self._transcripts = {path: Lane(4, timeout) for path in paths}
        # One scan at a time leaves the other worker free for transcripts.
        self._scans = {path: Lane(1, timeout) for path in paths}

    def choose(self, shape: type[Query], given: Mapping[str, str], reads_dumps: bool) -> Lane:
        view = self._snapshots.named(given.get("run", ""))
        filters_dumps = issubclass(shape, FilterQuery) and (given.get("q") or given.get("meta"))
        if view and (filters_dumps or shape in (ExportQuery, ChangesQuery)):
            return self._scans[view.root]
        if view and reads_dumps:
            return self._transcripts[view.root]
        opens_many = issubclass(shape, SpanQuery | TaskQuery | TasksQuery)
        if view and (opens_many or issubclass(shape, StepQuery)) and _has_large_steps(view):
            return self._large_steps
        is_curve = shape in (StepsQuery, RatiosQuery, CompareQuery)
        lists_many = is_curve and not (given.get("step") or given.get("last"))
        return self._many_steps if opens_many or lists_many else self.queries


def _has_large_steps(run: RunSnapshot) -> bool:
    steps = (step for split in run.splits.values() for step in split.window)
    return any(step.stats.samples > LARGE_STEP for step in steps)


def share_memory_between_threads() -> None:
    """Call before any thread starts.

    By default glibc keeps what a thread has freed for that thread, which nearly doubles the peak.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
