"""Positioned reads from a file that its writer may truncate or rewrite at any moment."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from exporter.errors import Incomplete, NotADump, Unreadable

CHUNK_BYTES = 256 * 1024


class Source:
    """An open file. It is never mapped: truncation under a mapping kills the process."""

    def __init__(self, path: str | os.PathLike[str], progress: Callable[[], None] | None) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._progress = progress
        try:
            self._opened_as = self._version()
        except OSError:
            self.close()
            raise
        self.size = self._opened_as[0]

    def close(self) -> None:
        self._file.close()

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size:
            raise Unreadable("the zip directory points outside the file")
        if self._progress is not None:
            self._progress()
        data = os.pread(self._file.fileno(), size, offset)
        while len(data) < size:  # Network file systems may answer in parts.
            more = os.pread(self._file.fileno(), size - len(data), offset + len(data))
            if not more:
                raise Incomplete("the file shrank while it was read")
            data += more
        return data

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Trusts neither a result nor a complaint that may stem from two versions of the file."""
        try:
            yield
        except (Unreadable, NotADump):
            self._check_version()
            raise
        self._check_version()

    def _check_version(self) -> None:
        if self._version() != self._opened_as:
            raise Incomplete("the file changed while it was read")

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, slots=True)
class Entry:
    """One member of the zip. Offsets count from its first byte."""

    source: Source
    name: str
    start: int
    size: int
    crc: int

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise Unreadable(f"{self.name} ends in the middle of a value")
        return self.source.read(self.start + offset, size)

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, stop - offset))


class Window:
    """The part of an entry that is in memory: `data`, which begins at offset `base`."""

    __slots__ = ("base", "data", "entry", "stop")

    def __init__(self, entry: Entry, stop: int) -> None:
        self.entry = entry
        self.stop = stop
        self.base = 0
        self.data = b""

    def cover(self, offset: int, size: int) -> int:
        """Brings in `size` bytes from `offset`, or all up to `stop`. Returns where they begin."""
        at = offset - self.base
        held = len(self.data)
        if at >= 0 and (at + size <= held or self.base + held == self.stop):
            return at
        self.data = self.entry.read(offset, max(0, min(max(size, CHUNK_BYTES), self.stop - offset)))
        self.base = offset
        return 0

    def take(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        at = self.cover(offset, size)
        return self.data[at : at + size]

    def require(self, end: int) -> None:
        if end > self.stop:
            raise Unreadable(f"{self.entry.name} ends in the middle of a value")
