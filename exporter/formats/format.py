"""What every file format provides. A new format is one new file, and a line in the registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from exporter import storage
from exporter.errors import Incomplete, NotADump, Unreadable

Row = dict[str, Any]
Progress = Callable[[], None]
"""Called now and then during long work, as a sign of life."""

LONGEST_ROW = 64 << 20
OVERLONG = f"longer than {LONGEST_ROW >> 20} MiB, which is the limit"
FIRST_ROWS = 100
# Above the 1,032 times that deflate can reach, so no gzip file is refused for it.
MOST_EXPANSION = 2000
FREE_EXPANSION = 1 << 30

LOCATION = np.dtype(
    [("offset", "<i8"), ("length", "<i8"), ("digest", "<u8"), ("bulk_digest", "<u4")]
)
"""Where a row lies, in units of its format's choice, and hashes of what stood there."""


class Empty(Incomplete):
    """Every dump is empty for a moment, so only one that stays empty is an empty step."""


class Unfinished(Incomplete):
    """Not even the first row is whole, so nothing shows yet whether the file is a dump."""


class WrongForm(Unreadable):
    """The file is not in the format that its name says. `head` is how it starts."""

    def __init__(self, cause: str, head: bytes = b"") -> None:
        super().__init__(cause)
        self.head = head


class NoRows(NotADump):
    """The file is sound in its format, but what it holds is not rows."""


class Wanted(NamedTuple):
    """What the caller will look at. A format may leave out the rest, to save time or memory."""

    keys: frozenset[str] | None = None
    """Top-level keys, or None for all."""


class Chunk(NamedTuple):
    """Consecutive rows of a file."""

    rows: list[Row]
    numbers: NDArray[np.int64]
    """Of each row in the file, from 1, for messages."""
    locations: NDArray[np.void]
    """A LOCATION for each row."""
    faults: Sequence[tuple[int, str]] = ()
    """The number of each item that is no row, and why."""


class RowFile(ABC):
    """One open file. Any call may raise a DumpError or an OSError."""

    unit = "row"
    """What messages call an item of the file."""
    header: Row
    """What the file holds beside its rows. It is complete once `read` has ended."""
    is_sound_so_far = False
    """No fault further on, such as a wrong checksum, can take back the rows that were read."""
    torn = False
    """After `read`: the file ends in the middle of a row."""
    unsure = False
    """After `read`: look again later, even if the file seems unchanged."""

    def __init__(self, path: str, progress: Progress) -> None:
        self.path, self.progress, self.header = path, progress, {}
        self.source = storage.open_file(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.source.close()

    @abstractmethod
    def resume(self, bookmark: bytes) -> bool:
        """Makes `read` go on from the bookmark, if what was read before it is still there."""

    @abstractmethod
    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        """About FIRST_ROWS rows with all their keys, to be taken before `read` is called."""

    def rows_backwards(self) -> Iterator[Row]:
        """From the last row, with all their keys. None for a format that cannot be a log."""
        return iter(())

    @abstractmethod
    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        """`at_rest` says that nothing more will be written, so nothing is worth waiting for."""

    @abstractmethod
    def bookmark(self) -> dict[str, Any]:
        """The place after the last chunk that was read. `resume` gets it as MessagePack."""

    @abstractmethod
    def fetch(
        self, locations: NDArray[np.void], bookmark: bytes, containing: str | None
    ) -> Iterator[tuple[int, Row | None]]:
        """Whole rows with their position in `locations`, which are in the order of the file.

        None stands for a row that is no longer there. Rows that cannot contain the text may be
        left out.
        """


@dataclass(frozen=True)
class Format:
    """How rows are stored in a file."""

    name: str
    extensions: tuple[str, ...]
    open: Callable[[str, Progress], RowFile]
    can_grow: bool
    """Rows may be appended, so a file that reads well need not be finished."""
    priority: int = 0
    """Where files of two formats hold the same step, the higher one is used."""
    is_one_step: bool = False
    """Every row is a sample of one step, which the header may name."""


def check_expansion(expanded: int, stored: int) -> None:
    """Keeps a small file from occupying a worker for hours."""
    if expanded > max(FREE_EXPANSION, MOST_EXPANSION * stored):
        raise Unreadable(
            f"it expands to more than {MOST_EXPANSION:,} times its size, which is the limit"
        )
