"""What a worker is asked, and what it answers."""

from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple

import msgspec

from exporter import storage
from exporter.signals.extract import ReadingSettings
from exporter.signals.table import NO_SAMPLES, SampleTable
from exporter.storage.store import Signature
from exporter.trainers.layout import Layout
from exporter.trainers.places import Place, Split, usual_place

MOST_SAMPLES = 1_000_000
EVERYTHING = 1 << 62
"""An offset beyond the end of any file."""
TOO_MANY_SAMPLES = f"a step has more than {MOST_SAMPLES:,} samples, which is the limit"

Real = Callable[[PurePath], str]
"""Gives a folder's real path."""


class Origin(msgspec.Struct, frozen=True, gc=False):
    """What a file was found to be."""

    layout: str
    trainer: str
    folder: str
    real_folder: str
    split: Split | None
    step: int | None
    home: str
    """The real path of what would be the run's folder by the usual rules; empty if none apply."""
    policy: str = ""
    """Where one folder holds the dumps of several models, each is a run of its own."""

    @classmethod
    def of(cls, job: "Job", layout: Layout, place: Place, real: Real) -> "Origin":
        usual = usual_place(PurePath(job.path)).folder
        real_folder = real(place.folder)
        home = real_folder if usual == place.folder else real(usual)
        return cls(
            layout=layout.name,
            trainer=layout.trainer,
            folder=storage.absolute(place.folder),
            real_folder=real_folder,
            split=job.split or place.split,
            step=place.step,
            home="" if layout.name.startswith("custom:") else home,
            policy=place.policy,
        )


class Job(msgspec.Struct, frozen=True):
    """A file to read."""

    path: str
    settings: ReadingSettings
    split: Split | None = None
    """Set by the config, against whatever the file says."""
    origin: Origin | None = None
    bookmark: bytes | None = None
    """From the last read of this file. Without them it is read from the start."""
    anew: bool = False
    """It was last read in another way, so it is read from the start in any case."""
    at_rest: bool = False
    """The file has stopped changing, so if it is empty it is an empty step."""


class Segment(NamedTuple):
    """Consecutive rows of a table that belong to one step."""

    split: Split
    step: int
    start: int
    stop: int


class Piece(NamedTuple):
    """The rows of a batch that belong to one step, packed."""

    split: Split
    step: int
    rows: int
    end: int
    """The offset after the last one."""
    packed: bytes


class Batch(msgspec.Struct):
    """Some samples of a file, and how to go on after them. It is stored as a whole."""

    origin: Origin
    signature: Signature
    bookmark: bytes
    from_start: bool
    """The file is new, no longer holds what was read from it, or is read anew."""
    table: SampleTable = NO_SAMPLES
    segments: list[Segment] = []
    pieces: list[Piece] = []
    """They take the place of `table` and `segments` before the batch leaves its worker."""
    known_to: int = 0
    """For a job that reads anew: how far the file still holds what the last reading read."""
    bad_rows: list[str] = []
    """Where each is, and why it is bad."""
    note: str | None = None
    """What is ambiguous about the file."""
    is_sound: bool = False
    """Its rows stand, however the rest of the file turns out."""
    is_last: bool = False
    torn: bool = False
    unsure: bool = False
    """The signature is too recent to rely on."""
