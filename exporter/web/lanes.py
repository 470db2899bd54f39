"""Runs blocking work off the event loop, in lanes, so that one kind cannot starve another."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Lane:
    """Its threads are daemons: one that hangs on a dead mount must not keep the process alive."""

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
