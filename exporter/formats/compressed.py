"""The text inside a compressed file, as a stream that can seek."""

import io
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO

from exporter.formats.format import Progress, check_expansion


class Decompressed(io.RawIOBase):
    """What a kind of compression provides. Offsets count the bytes of the text."""

    size: int | None = None
    """Of the text, if the file says so and any part of it can be reached quickly."""
    torn = False
    """The file goes on after the text, with data that cannot be trusted yet."""

    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        self._file, self._progress = file, progress
        self._stored = file.seek(0, io.SEEK_END)
        self._offset = self._piece_start = 0
        self._piece = memoryview(b"")
        self._pieces: Iterator[bytes] | None = None

    @abstractmethod
    def entry_before(self, offset: int) -> tuple[int, Iterator[bytes]]:
        """The last offset up to this one where decompression can start, and the text from there."""

    def bookmark(self, offset: int) -> bytes:
        """What lets a later read reach `offset` quickly, for a file that does not say so itself."""
        return b""

    def resume(self, bookmark: bytes) -> bool:
        """Takes up the bookmark, if the file still holds the text that came before it."""
        return False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += self._offset if whence == io.SEEK_CUR else 0
        start, pieces = self.entry_before(offset)
        piece_end = self._piece_start + len(self._piece)
        if start > piece_end or offset < self._piece_start:
            self._piece_start = piece_end = start
            self._piece, self._pieces = memoryview(b""), pieces
        self._offset = min(offset, piece_end)
        while self._offset < offset and self._take(offset - self._offset):
            pass
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._pieces = None
        self._file.close()
        super().close()

    def _take(self, most: int) -> memoryview:
        if self._offset == self._piece_start + len(self._piece):
            self._pieces = self._pieces or self.entry_before(0)[1]
            if piece := next(filter(None, self._pieces), None):
                self._piece_start, self._piece = self._offset, memoryview(piece)
            check_expansion(self._offset, self._stored)
        data = self._piece[self._offset - self._piece_start :][:most]
        self._offset += len(data)
        return data

    def _stored_at(self, position: int, size: int) -> bytes:
        """Stops at the size seen on opening, so that a fast writer cannot hold the reader."""
        self._progress()
        self._file.seek(position)
        return self._file.read(max(0, min(size, self._stored - position)))
