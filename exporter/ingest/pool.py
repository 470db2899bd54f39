"""Worker processes, so that a slow disk or a poisonous file costs one attempt at one file."""

import contextlib
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Pipe
from typing import Any, TypeVar

T = TypeVar("T")

STUCK_AFTER_SECONDS = 2.0
STARTUP_SECONDS = 30.0

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc would give each read buffer back to the kernel, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}


class WorkerCrashed(Exception):
    """A worker process ended before it had answered."""


class Worker:
    """One worker process."""

    def __init__(self, niceness: int) -> None:
        self._connection, theirs = Pipe()
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)
        package_parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        start = (
            "import runpy, sys; sys.path.append(sys.argv.pop());"
            "runpy.run_module('exporter.ingest.worker', run_name='__main__')"
        )
        arguments = [str(theirs.fileno()), str(niceness)]
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps the current folder, which may be the dump folder, off the import path.
                [sys.executable, "-P", "-c", start, *arguments, package_parent],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ENVIRONMENT},
                start_new_session=True,
            )
        self.heard_at = time.monotonic()
        self._has_answered = False

    def send(self, call: object) -> None:
        self.heard_at = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` says what became of it.
            self._connection.send(call)

    def receive(self, timeout: float) -> tuple[Any, ...] | Exception | None:
        """A tuple of one result, an empty one at the end, an error, or None as a sign of life."""
        patience = timeout if self._has_answered else max(timeout, STARTUP_SECONDS)
        if not self._poll.poll(1000 * patience):
            raise TimeoutError(f"reading made no progress for {timeout:g} s")
        try:
            message: tuple[Any, ...] | Exception | None = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerCrashed(
                f"the worker process ended with status {self.process.wait()}"
            ) from None
        self.heard_at, self._has_answered = time.monotonic(), True
        return message

    def stop(self) -> None:
        self.process.kill()
        self._connection.close()
        assert self.process.stdin
        self.process.stdin.close()
        # One that is blocked on a dead mount cannot die yet; subprocess reaps it when it does.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)


class WorkerPool:
    """Lends up to `size` workers at a time. More are started only while those are stuck."""

    def __init__(self, timeout: float, size: int = 2, niceness: int = 10) -> None:
        self.size, self._timeout, self._niceness = size, timeout, niceness
        self._changed = threading.Condition()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._borrowers = 0
        self._closed = False

    def stream(
        self, function: Callable[..., Iterator[T]], *arguments: Any
    ) -> Generator[T, None, None]:
        """What `function(*arguments, progress=...)` yields in a worker, which starts on it now.

        The function must be importable, and call `progress()` now and then while it works. Its
        DumpError or OSError is raised here, and so are WorkerCrashed and TimeoutError.
        """
        results = self._results(function, arguments)
        next(results)
        return results

    def has_room(self) -> bool:
        """Whether `stream` would start without waiting for a worker."""
        with self._changed:
            return len(self._busy) < self.size and not self._borrowers

    def warm_up(self) -> None:
        """Start a worker now, so that the first call need not wait for one."""
        self._take_back(self._borrow(), reusable=True)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for worker in self._busy:
                worker.process.kill()
            while self._idle:
                self._idle.pop().stop()
            self._changed.notify_all()

    def _results(self, function: object, arguments: tuple[Any, ...]) -> Generator[Any, None, None]:
        worker, finished = self._borrow(), False
        try:
            worker.send((function, arguments))
            yield None
            while not finished:
                message = worker.receive(self._timeout)
                finished = isinstance(message, Exception) or (message is not None and not message)
                if isinstance(message, Exception):
                    raise message
                yield from message or ()
        finally:
            self._take_back(worker, reusable=finished)

    def _borrow(self) -> Worker:
        with self._changed:
            self._borrowers += 1
            while not (self._closed or self._idle or self._may_start_another()):
                self._changed.wait(STUCK_AFTER_SECONDS / 4)
            self._borrowers -= 1
            if self._closed:
                raise WorkerCrashed("the exporter is stopping")
            if self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().stop()
            worker = self._idle.pop() if self._idle else Worker(self._niceness)
            worker.heard_at = time.monotonic()
            self._busy.add(worker)
            return worker

    def _may_start_another(self) -> bool:
        silent_since = time.monotonic() - STUCK_AFTER_SECONDS
        return sum(worker.heard_at > silent_since for worker in self._busy) < self.size

    def _take_back(self, worker: Worker, reusable: bool) -> None:
        with self._changed:
            self._busy.remove(worker)
            keep = reusable and not self._closed and len(self._idle) < self.size
            if keep:
                self._idle.append(worker)
            self._changed.notify()
        if not keep:
            worker.stop()
