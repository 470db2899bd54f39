"""What every kind of storage provides. It speaks as `os` does, errors included."""

import io
import time
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class Status(Protocol):
    """The part of an `os.stat_result` that is used."""

    @property
    def st_mode(self) -> int: ...
    @property
    def st_size(self) -> int: ...
    @property
    def st_mtime_ns(self) -> int: ...
    @property
    def st_ctime_ns(self) -> int: ...


class Entry(Protocol):
    """The part of an `os.DirEntry` that is used."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...
    def is_dir(self) -> bool: ...
    def is_symlink(self) -> bool: ...
    def stat(self) -> Status: ...


class Signature(NamedTuple):
    """Changes whenever the file may have."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: Status) -> "Signature":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def mtime(self) -> float:
        return self.mtime_ns / 1e9


def is_recent(ctime_ns: int) -> bool:
    """File times are coarse: a second write within the same tick would leave them as they are."""
    tick_ns = 20_000_000 if ctime_ns % 1_000_000_000 else 2_000_000_000
    return abs(time.time_ns() - ctime_ns) < tick_ns


class OpenFile(io.RawIOBase):
    """A file that is open for reading."""

    name: str
    signature: Signature
    """As it was when it was opened."""

    @abstractmethod
    def read_at(self, offset: int, size: int) -> bytes:
        """It may give fewer bytes, and gives none at the end."""

    def require_unchanged(self) -> None:
        """Raises Incomplete if what was read may be a mix of two versions."""


class Listing(Protocol):
    """A view of files and folders."""

    def stat(self, path: str, /) -> Status: ...
    def scandir(self, folder: str, /) -> AbstractContextManager[Iterable[Entry]]: ...


class Store(Listing, Protocol):
    """A file system or a bucket."""

    is_remote: bool
    """Each look at it costs money, and nothing says when it has changed."""

    def open(self, path: str) -> OpenFile: ...

    def real(self, path: str) -> str:
        """The same for all ways to write a path."""

    def survey(self, path: str) -> tuple[Listing, int]:
        """What one scan is to see at and below a path, and how many requests that took."""
