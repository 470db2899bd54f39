"""Worker processes, so that a slow disk or a poisonous file costs one attempt at one file."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from multiprocessing.connection import Pipe

from exporter.reading.job import Job, Slice

USUAL_WORKERS = 2
STUCK_AFTER_SECONDS = 2.0
STARTUP_SECONDS = 30.0

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc would give each read buffer back to the kernel, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}


class WorkerCrashed(Exception):
    pass


class Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        package_parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        start = (
            "import runpy, sys; sys.path.append(sys.argv.pop());"
            "runpy.run_module('exporter.reading.worker', run_name='__main__')"
        )
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps the current folder, which may be the dump folder, off the import path.
                [sys.executable, "-P", "-c", start, str(theirs.fileno()), package_parent],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ENVIRONMENT},
                start_new_session=True,
            )
        self.heard_at = time.monotonic()
        self._has_answered = False

    def send(self, job: Job) -> None:
        self.heard_at = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` says what became of it.
            self._connection.send(job)

    def receive(self, timeout: float) -> Slice | Exception | None:
        if not self._connection.poll(
            timeout if self._has_answered else max(timeout, STARTUP_SECONDS)
        ):
            raise TimeoutError(f"reading made no progress for {timeout:g} s")
        try:
            message: Slice | Exception | None = self._connection.recv()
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
    """Lends workers to the watchers. More are started only while all the others are stuck."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._changed = threading.Condition()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._closed = False

    def read(self, job: Job) -> Generator[Slice, None, None]:
        """Like `read_dump`, and raises WorkerCrashed or TimeoutError too."""
        worker, finished = self._borrow(), False
        try:
            worker.send(job)
            while not finished:
                message = worker.receive(self._timeout)
                if isinstance(message, Exception):
                    finished = True
                    raise message
                if message is not None:
                    finished = message.is_last
                    yield message
        finally:
            self._take_back(worker, reusable=finished)

    def warm_up(self) -> None:
        """Start a worker now, so that the first dump need not wait for one."""
        self._take_back(self._borrow(), reusable=True)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for worker in self._busy:
                worker.process.kill()
            while self._idle:
                self._idle.pop().stop()
            self._changed.notify_all()

    def _borrow(self) -> Worker:
        with self._changed:
            while not (self._closed or self._idle or self._may_start_another()):
                self._changed.wait(STUCK_AFTER_SECONDS / 4)
            if self._closed:
                raise WorkerCrashed("the exporter is stopping")
            if self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().stop()
            worker = self._idle.pop() if self._idle else Worker()
            worker.heard_at = time.monotonic()
            self._busy.add(worker)
            return worker

    def _may_start_another(self) -> bool:
        silent_since = time.monotonic() - STUCK_AFTER_SECONDS
        return sum(worker.heard_at > silent_since for worker in self._busy) < USUAL_WORKERS

    def _take_back(self, worker: Worker, reusable: bool) -> None:
        with self._changed:
            self._busy.remove(worker)
            keep = reusable and not self._closed and len(self._idle) < USUAL_WORKERS
            if keep:
                self._idle.append(worker)
            self._changed.notify()
        if not keep:
            worker.stop()
