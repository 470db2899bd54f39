"""Reads the config again while serving.

All that depends on it is built anew behind the open port, just as at a start. So any key can
change, and no part of the exporter needs to know of reloads.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Self

from starlette.types import ASGIApp, Receive, Scope, Send

from exporter.config import Config
from exporter.errors import StartupError, UsageError
from exporter.ledger.roots import Root
from exporter.metrics.series import LastReload
from exporter.queries.filling import check_function

log = logging.getLogger(__name__)

SECONDS_FOR_REQUESTS = 5
NAP_SECONDS = 0.02
# These need no index, so the old application answers them until there is a new one.
_NEVER_HELD = ("/metrics", "/-/healthy", "/-/reload")


class Setup(NamedTuple):
    """What the config file and the flags come to."""

    config: Config
    roots: Sequence[Root]


class Reloader:
    """The application in use, within a `with` block. Requests wait while it is being replaced."""

    def __init__(
        self,
        setup: Setup,
        read: Callable[[], Setup],
        build: Callable[[Setup, "Reloader"], AbstractContextManager[ASGIApp]],
    ) -> None:
        self._setup, self._read, self._build = setup, read, build
        self.last = LastReload(time.time())
        self.is_replacing = False
        self.on_failure: Callable[[], object] = lambda: None
        """Called if not even the old config can be started again."""
        self._failure: Exception | None = None
        self._lock, self._stack, self._requests = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> Self:
        self._start(self._setup)
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.acquire()  # For good: no reload may follow.
        self._stack.close()
        if self._failure:
            raise self._failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        needs_index = not scope["path"].endswith(_NEVER_HELD)
        while needs_index and self.is_replacing:
            await asyncio.sleep(NAP_SECONDS)
        self._requests += needs_index
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests -= needs_index

    def reload(self) -> str | None:
        """Returns why the old config stays, if it does."""
        with self._lock:
            try:
                if (setup := self._read()) != self._setup:
                    for signal in setup.config.declared:
                        check_function(signal)
                    self._replace(setup)
            except Exception as error:
                self.last.is_successful = False
                is_fault = not isinstance(error, UsageError | StartupError)
                log.error("%s; the previous config stays in use", error, exc_info=is_fault)
                return str(error)
            self.last.is_successful, self.last.succeeded_at = True, time.time()
            log.info("reloaded the config")
            return None

    def follow(self, asked: threading.Event) -> None:
        while asked.wait():
            asked.clear()
            self.reload()

    def _replace(self, setup: Setup) -> None:
        self.is_replacing, deadline = True, time.monotonic() + SECONDS_FOR_REQUESTS
        try:
            while self._requests and time.monotonic() < deadline:
                time.sleep(NAP_SECONDS)
            self._stack.close()
            self._start(setup)
        except Exception:
            try:
                self._start(self._setup)
            except Exception as error:
                self._failure = error
                self.on_failure()
            raise
        finally:
            self.is_replacing = False

    def _start(self, setup: Setup) -> None:
        self._app = self._stack.enter_context(self._build(setup, self))
        self._setup = setup
