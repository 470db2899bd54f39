"""Splits a file, plain or compressed, into lines, and resumes where an earlier read stopped."""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from exporter.formats.checksums import BLOCK, Checksums
from exporter.formats.compressed import Decompressed
from exporter.formats.format import LONGEST_ROW, Progress
from exporter.formats.gzip import GzipText
from exporter.formats.zstd import ZstdText
from exporter.storage.store import OpenFile

COMPRESSIONS: dict[str, Callable[[BinaryIO, Progress], Decompressed]] = {
    ".gz": GzipText,
    ".zst": ZstdText,
    ".zstd": ZstdText,
}
READ_SIZE = 4 << 20
BUFFER_SIZE = 64 << 10
SHORT_LINE = 4096


class Cursor(msgspec.Struct, frozen=True):
    """How far a file has been read. Offsets count uncompressed bytes."""

    offset: int = 0
    newlines: int = 0
    hashes: bytes = b""
    """The checksums of the text before `offset`. Empty if some of it was never decompressed."""
    shortcut: bytes = b""
    """The bookmark of the compression."""


class Lines(NamedTuple):
    """Consecutive lines, as they stand in the file."""

    lines: list[bytes]
    offset: int
    first_number: int
    overlong: bool = False
    """True for a line beyond the limit, which was stepped over; `lines` is then empty."""


def open_lines(source: OpenFile, progress: Progress = lambda: None) -> io.BufferedReader:
    """The text of a file, decompressed if its name says so. Closing it closes the source."""
    file: io.BufferedReader = io.BufferedReader(source, BUFFER_SIZE)
    if (compression := COMPRESSIONS.get(source.name[source.name.rfind(".") :].lower())) is None:
        return file
    try:
        return io.BufferedReader(compression(file, progress), BUFFER_SIZE)
    except BaseException:
        file.close()
        raise


class LineReader:
    """Reads a stream from `open_lines`, and keeps the cursor."""

    def __init__(self, stream: io.BufferedReader, progress: Progress) -> None:
        self._stream, self._progress = stream, progress
        self._compressed = stream.raw if isinstance(stream.raw, Decompressed) else None
        self._size = self._compressed.size if self._compressed else stream.seek(0, io.SEEK_END)
        self._offset = self._newlines = 0
        self._checksums: Checksums | None = Checksums()
        self.unfinished = b""
        """The last line, if it was left for later."""

    @property
    def cursor(self) -> Cursor:
        hashes = self._checksums.hashes if self._checksums else b""
        shortcut = self._compressed.bookmark(self._offset) if self._compressed else b""
        return Cursor(self._offset, self._newlines, hashes, shortcut)

    @property
    def torn(self) -> bool:
        """Whether the file ends in an unfinished line."""
        return bool(self.unfinished or (self._compressed and self._compressed.torn))

    def resume(self, cursor: Cursor, hurried: bool = False) -> bool:
        """Goes on from `cursor` if what was read is still there, and else stays at the start."""
        if self._compressed and cursor.shortcut and self._compressed.resume(cursor.shortcut):
            self._checksums = None
        else:
            spot_check = self._size is not None and (hurried or self._size > cursor.offset)
            checksums = Checksums.verified(cursor.hashes, cursor.offset, self.text_at, spot_check)
            if checksums is None:
                return False
            self._checksums = checksums
        self._offset, self._newlines = cursor.offset, cursor.newlines
        return True

    def text_at(self, offset: int, size: int) -> bytes:
        self._progress()
        self._stream.seek(offset)
        return self._stream.read(size)

    def lines_backwards(self) -> Iterator[bytes]:
        """From the end. Only a compression that cannot seek has to go through the whole text."""
        end = self._stream.seek(1 << 62) if self._size is None else self._size
        size, rest = BLOCK, b""
        while end:
            start = max(end - size, 0)
            rest, *lines = (self.text_at(start, end - start) + rest).split(b"\n")
            yield from reversed(lines)
            end, size, rest = start, min(4 * size, LONGEST_ROW), rest[:LONGEST_ROW]
        yield rest

    def batches(self, is_whole: Callable[[bytes], bool], most: int = 4096) -> Iterator[Lines]:
        """A last line without a newline is taken if `is_whole` says so, and else left for later."""
        self._stream.seek(self._offset)
        # Stopping at the size seen on opening keeps a fast writer from holding the reader for ever.
        while self._compressed or self._offset < (self._size or 0):
            if not (lines := self._next_lines()):
                return
            self._progress()
            unended = b"" if lines[-1].endswith(b"\n") else lines.pop()
            for start in range(0, len(lines), most):
                yield self._consume(lines[start : start + most])
            del lines
            if len(unended) > LONGEST_ROW:
                if skipped := self._step_over(unended):
                    yield skipped
                    continue
            elif unended and is_whole(unended):
                yield self._consume([unended])
                return
            if unended:
                self.unfinished = unended.strip()
                return

    def _next_lines(self) -> list[bytes]:
        lines: list[bytes] = []
        size = 0
        while size < READ_SIZE:
            # Small enough to stay in the processor's cache while it is split.
            data = self._stream.read(min(READ_SIZE, BLOCK))
            if not data:
                break
            lines += io.BytesIO(data).readlines()
            size += len(data)
            if not data.endswith(b"\n"):
                rest = self._stream.readline(max(LONGEST_ROW + 1 - len(lines[-1]), 0))
                lines[-1] += rest
                size += len(rest)
                if not rest.endswith(b"\n"):
                    break
        return lines

    def _consume(self, lines: list[bytes]) -> Lines:
        batch = Lines(lines, self._offset, self._newlines + 1)
        are_short = sum(map(len, lines)) < SHORT_LINE * len(lines)
        for data in [b"".join(lines)] if are_short else lines:
            self._advance(data)
        self._newlines += len(lines) - (not lines[-1].endswith(b"\n"))
        return batch

    def _step_over(self, piece: bytes) -> Lines | None:
        skipped = Lines([], self._offset, self._newlines + 1, overlong=True)
        before = self._offset, self._checksums and self._checksums.copy()
        while piece:
            self._advance(piece)
            if piece.endswith(b"\n"):
                self._newlines += 1
                return skipped
            self._progress()
            piece = self._stream.readline(READ_SIZE)
        self._offset, self._checksums = before
        return None

    def _advance(self, data: bytes) -> None:
        self._offset += len(data)
        if self._checksums:
            self._checksums.add(data)
