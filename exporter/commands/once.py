"""Reads the dumps once into a temporary index, for the commands that need no server."""

import signal
import sqlite3
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from exporter.config import Config
from exporter.errors import StartupError
from exporter.ledger.roots import Root
from exporter.service import Service


@contextmanager
def read_once(roots: Sequence[Root], config: Config) -> Iterator[Service]:
    # Exiting by an exception removes the index, which the default action of SIGTERM would not.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    with (
        tempfile.TemporaryDirectory(prefix="rollout-exporter-") as state,
        Service(roots, config, Path(state)) as service,
    ):
        try:
            with progress:
                bar = progress.add_task("Reading dumps", total=None)
                service.read_everything(
                    lambda done, total: progress.update(bar, completed=done, total=total)
                )
        except sqlite3.Error as error:
            raise StartupError(
                f"cannot write a temporary index: {error}; set TMPDIR to a folder with room"
            ) from None
        yield service
