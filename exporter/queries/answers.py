"""Keeps answers that took reading the dumps, so that pages, alerts and reloads share them."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The values that were used last. A key holds the versions of the steps that it is about."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def keep(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)


class Answers:
    """Works in threads of its own, so that each caller decides how long to wait."""

    def __init__(self, size: int = 64, most_waiting: int = 8) -> None:
        self._futures, self._lock = Recent[Future[Any]](size), threading.Lock()
        self.task_visits, self.task_prompts = Recent[Any](2), Recent[str](5000)
        self.causes = Recent[str](5000)
        """Of incidents, for the digest. Empty where none was found."""
        # One at a time for each PATH, whose storage may hang.
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._room: dict[str, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(most_waiting)
        )

    def get(
        self, key: Hashable, path: str, work: Callable[[], T], keeps: Callable[[T], bool]
    ) -> Future[T]:
        """Work that failed, or whose answer `keeps` refuses, is done again for the next caller."""
        with self._lock:
            known = self._futures.get(key)
            if known and (not known.done() or (not known.exception() and keeps(known.result()))):
                return known
            turn, room = self._turns[path], self._room[path]
            if not room.acquire(blocking=False):
                raise TimeoutError("too many comparisons are waiting for the storage")
            self._futures.keep(key, future := Future[T]())

        def in_thread() -> None:
            try:
                with turn:
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            finally:
                room.release()

        threading.Thread(target=in_thread, daemon=True).start()
        return future
