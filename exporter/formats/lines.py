"""Splits a JSONL file, plain or gzipped, into lines, and resumes where an earlier read stopped."""

import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from xxhash import xxh3_64, xxh3_64_digest

from exporter.errors import Incomplete, Unreadable

LONGEST_LINE = 64 << 20
OVERLONG = f"longer than {LONGEST_LINE >> 20} MiB, which is the limit"
READ_SIZE = 4 << 20
HASHED_BLOCK = 256 << 10
HASH_SIZE = 8
SHORT_LINE = 4096

# A file that has grown is probably being appended to, many times a minute. Past this many blocks,
# only so many of them, evenly spread, are compared.
MOST_BLOCKS_COMPARED = 16


class Cursor(msgspec.Struct, frozen=True):
    """How far a file has been read. Offsets count uncompressed bytes."""

    offset: int = 0
    newlines: int = 0
    hashes: bytes = b""
    """Of each block before `offset`, the last one perhaps partial."""


@dataclass(frozen=True, slots=True)
class Lines:
    """Consecutive lines, as they stand in the file."""

    lines: list[bytes]
    offset: int
    first_number: int
    overlong: bool = False
    """True for a line beyond the limit, which was stepped over; `lines` is then empty."""


@contextmanager
def open_lines(path: str) -> Iterator[io.BufferedIOBase]:
    try:
        with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as stream:
            yield stream
    except EOFError:
        raise Incomplete("the gzip stream is cut off") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise Unreadable(f"damaged gzip data: {error}") from None


class LineReader:
    def __init__(self, stream: io.BufferedIOBase, progress: Callable[[], None]) -> None:
        self._stream = stream
        self._progress = progress
        self._compressed = isinstance(stream, gzip.GzipFile)
        self._size = os.fstat(stream.fileno()).st_size
        self._offset = self._newlines = 0
        self._hashes = bytearray()
        self._open_block = xxh3_64()
        self.torn = False
        """Whether the file ends in an unfinished line."""

    @property
    def cursor(self) -> Cursor:
        partial = self._open_block.digest() if self._offset % HASHED_BLOCK else b""
        return Cursor(self._offset, self._newlines, bytes(self._hashes) + partial)

    def resume(self, cursor: Cursor) -> bool:
        """Go on from `cursor` if what was read is still there; else stay at the start."""
        block = b""
        for number in self._blocks_to_compare(cursor):
            start = number * HASHED_BLOCK
            self._stream.seek(start)
            block = self._stream.read(min(HASHED_BLOCK, cursor.offset - start))
            if xxh3_64_digest(block) != cursor.hashes[number * HASH_SIZE :][:HASH_SIZE]:
                self._stream.seek(0)
                return False
            self._progress()
        self._offset, self._newlines = cursor.offset, cursor.newlines
        self._hashes = bytearray(cursor.hashes[: cursor.offset // HASHED_BLOCK * HASH_SIZE])
        if len(block) < HASHED_BLOCK:
            self._open_block.update(block)
        return True

    def batches(self, is_whole: Callable[[bytes], bool]) -> Iterator[Lines]:
        """A last line without a newline is taken if `is_whole` says so, and else left for later."""
        # Stopping at the size seen on opening keeps a fast writer from holding the reader for ever.
        while self._compressed or self._offset < self._size:
            if not (lines := self._next_lines()):
                return
            self._progress()
            unended = b"" if lines[-1].endswith(b"\n") else lines.pop()
            if lines:
                yield self._consume(lines)
            if len(unended) > LONGEST_LINE:
                if skipped := self._step_over(unended):
                    yield skipped
                    continue
            elif unended and is_whole(unended):
                yield self._consume([unended])
                return
            if unended:
                self.torn = bool(unended.strip())
                return

    def _next_lines(self) -> list[bytes]:
        lines: list[bytes] = []
        size = 0
        while size < READ_SIZE:
            # Small enough to stay in the processor's cache while it is split.
            data = self._stream.read(min(READ_SIZE, HASHED_BLOCK))
            if not data:
                break
            lines += io.BytesIO(data).readlines()
            size += len(data)
            if not data.endswith(b"\n"):
                rest = self._stream.readline(max(LONGEST_LINE + 1 - len(lines[-1]), 0))
                lines[-1] += rest
                size += len(rest)
                if not rest.endswith(b"\n"):
                    break
        return lines

    def _blocks_to_compare(self, cursor: Cursor) -> list[int]:
        blocks = len(cursor.hashes) // HASH_SIZE
        if self._compressed or self._size <= cursor.offset or blocks <= MOST_BLOCKS_COMPARED:
            return list(range(blocks))
        last = MOST_BLOCKS_COMPARED - 1
        return [(blocks - 1) * nth // last for nth in range(MOST_BLOCKS_COMPARED)]

    def _consume(self, lines: list[bytes]) -> Lines:
        batch = Lines(lines, self._offset, self._newlines + 1)
        are_short = sum(map(len, lines)) < SHORT_LINE * len(lines)
        for data in [b"".join(lines)] if are_short else lines:
            self._advance(data)
        self._newlines += len(lines) - (not lines[-1].endswith(b"\n"))
        return batch

    def _step_over(self, piece: bytes) -> Lines | None:
        skipped = Lines([], self._offset, self._newlines + 1, overlong=True)
        before = self._offset, self._hashes.copy(), self._open_block.copy()
        while piece:
            self._advance(piece)
            if piece.endswith(b"\n"):
                self._newlines += 1
                return skipped
            self._progress()
            piece = self._stream.readline(READ_SIZE)
        self._offset, self._hashes, self._open_block = before
        return None

    def _advance(self, data: bytes) -> None:
        if self._offset % HASHED_BLOCK + len(data) < HASHED_BLOCK:
            self._open_block.update(data)
            self._offset += len(data)
            return
        rest = memoryview(data)
        while rest:
            piece = rest[: HASHED_BLOCK - self._offset % HASHED_BLOCK]
            self._open_block.update(piece)
            self._offset += len(piece)
            rest = rest[len(piece) :]
            if self._offset % HASHED_BLOCK == 0:
                self._hashes += self._open_block.digest()
                self._open_block.reset()
