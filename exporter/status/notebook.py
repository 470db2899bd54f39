"""What users write: notes and acknowledgements.

They cannot be read again from the dumps, so they have a file of their own beside the index, and
name their run by its name, which outlives an index.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from exporter.errors import StartupError
from exporter.trainers.places import Split

log = logging.getLogger(__name__)


class Note(msgspec.Struct, frozen=True, kw_only=True):
    """What someone has written at a step."""

    id: str
    run: str
    split: Split
    step: int
    text: str
    created_at: float


class Mark(msgspec.Struct, frozen=True):
    """How bad a finding was when it was acknowledged."""

    subject: str
    severity: Literal["critical", "warning", "info", "ok"]
    size: float | None


class Acknowledgement(msgspec.Struct, frozen=True, kw_only=True):
    """Someone knows of a finding, and of the others of its incident."""

    run: str
    key: str
    summary: str
    until: float | None
    created_at: float
    marks: tuple[Mark, ...]
    gone_at_step: int | None = None
    """The step since which none of them has been found."""

    @property
    def subjects(self) -> dict[str, Mark]:
        return {mark.subject: mark for mark in self.marks}


class Contents(msgspec.Struct):
    """The content of the file."""

    notes: tuple[Note, ...] = ()
    acknowledgements: tuple[Acknowledgement, ...] = ()


class Notebook:
    """Reading never waits, and a change is on disk before anyone sees it."""

    def __init__(self, state_folder: Path) -> None:
        self.path, self._lock = state_folder / "notes.json", threading.Lock()
        self._contents = _load(self.path)

    def notes(self, run: str | None = None) -> list[Note]:
        """By run and step."""
        found = (note for note in self._contents.notes if run in (None, note.run))
        return sorted(found, key=lambda note: (note.run, note.step))

    def acknowledgements(self, run: str | None, now: float) -> list[Acknowledgement]:
        """Those whose time has not run out."""
        return [
            each
            for each in self._contents.acknowledgements
            if run in (None, each.run) and (each.until is None or now < each.until)
        ]

    @contextmanager
    def changing(self) -> Iterator[Contents]:
        with self._lock:
            draft = msgspec.structs.replace(self._contents)
            yield draft
            if draft == self._contents:
                return
            unfinished = self.path.with_suffix(".tmp")
            with open(unfinished, "wb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.write(msgspec.json.encode(draft))
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.path)
            self._contents = draft


def _load(path: Path) -> Contents:
    try:
        try:
            return msgspec.json.decode(path.read_bytes(), type=Contents)
        except FileNotFoundError:
            pass
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            aside = path.rename(f"{path}.damaged-{time.time_ns()}")
            log.error("the notes are damaged (%s); starting without them, kept as %s", error, aside)
    except OSError as error:
        raise StartupError(f"cannot use {path}: {error.strerror}") from None
    return Contents()
