"""gzip, also while it is being written, at the cost of only what was appended.

The standard library can neither read a stream that is still open nor resume one in another
process. Both are possible at the end of a member, and where the writer has flushed: there the
data is aligned to a byte, and depends on no more than the last 32 KiB of text.
"""

import zlib
from collections import deque
from collections.abc import Generator, Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from exporter.errors import Incomplete, Unreadable
from exporter.formats.checksums import Checksums
from exporter.formats.compressed import Decompressed
from exporter.formats.format import Progress

MAGIC = b"\x1f\x8b\x08"
READ_SIZE = 32 << 10
WINDOW = 32 << 10
MOST_HELD_BACK = 8 << 20

_FLUSH = b"\0\0\xff\xff"
_STORED_BLOCK = b"\0\4\0\xfb\xffping"
_HEADER_CRC, _EXTRA, _NAME, _COMMENT = 2, 4, 8, 16


class Point(NamedTuple):
    """A place where decompression can start."""

    position: int
    """In the file."""
    offset: int
    """In the text."""
    window: bytes | None = None
    """The text before it. None between members."""
    crc: int = 0
    length: int = 0
    """Like `crc`, of the member's text so far."""


class Bookmark(NamedTuple):
    """A point, and checksums of the file up to there or further."""

    point: Point
    length: int
    hashes: bytes


class GzipText(Decompressed):
    """The text up to the last point. What follows it may be unfinished, but also damaged."""

    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        super().__init__(file, progress)
        self._points: deque[Point] = deque(maxlen=256)
        self._checksums = Checksums()

    def entry_before(self, offset: int) -> tuple[int, Iterator[bytes]]:
        point = self._point_before(offset)
        return point.offset, self._text_from(point)

    def bookmark(self, offset: int) -> bytes:
        point, checksums = self._point_before(offset), self._checksums
        return msgspec.msgpack.encode(Bookmark(point, checksums.length, checksums.hashes))

    def resume(self, bookmark: bytes) -> bool:
        point, length, hashes = msgspec.msgpack.decode(bookmark, type=Bookmark)
        checksums = Checksums.verified(hashes, length, self._stored_at, self._stored > length)
        if checksums is None:
            return False
        self._checksums = max(self._checksums, checksums, key=lambda each: each.length)
        self._points.append(point)
        return True

    def _point_before(self, offset: int) -> Point:
        return next((p for p in reversed(self._points) if p.offset <= offset), Point(0, 0))

    def _text_from(self, point: Point) -> Iterator[bytes]:
        """Holds text back until a point follows it, or until there is too much to hold."""
        held: list[bytes] = []
        since_point = 0
        for piece in self._members(point):
            if isinstance(piece, Point):
                point, since_point = piece, 0
                self._points.append(point)
            else:
                held.append(piece)
                since_point += len(piece)
            if not 0 < since_point <= MOST_HELD_BACK:
                yield b"".join(held)
                held.clear()
        self.torn = point.position < self._stored
        if self.torn and (not point.offset or since_point > MOST_HELD_BACK):
            raise Incomplete("the gzip stream is cut off")

    def _members(self, point: Point | None) -> Iterator[bytes | Point]:
        while point and (head := self._read(point.position)):
            # After a flush, a header is the work of a writer that was killed and started again.
            if point.window is not None and not head.startswith(MAGIC):
                point = yield from self._inflate(point)
            elif padding := len(head) - len(head.lstrip(b"\0")):
                point = Point(point.position + padding, point.offset)
                yield point
            elif size := _header_size(head):
                point = yield from self._inflate(Point(point.position + size, point.offset, b""))
            else:
                return

    def _inflate(self, point: Point) -> Generator[bytes | Point, None, Point | None]:
        """Returns the point where the next member would start, or None at the end of the file."""
        position, offset, window, crc, length = point
        window = window or b""
        inflater = zlib.decompressobj(-zlib.MAX_WBITS, window)
        while not inflater.eof:
            if not (data := self._read(position)):
                if position > point.position:
                    self._check_is_open(length)
                return None
            if position == point.position and data.startswith(MAGIC):
                return point
            data = _up_to_a_flush(data)
            try:
                text = inflater.decompress(data)
            except zlib.error as error:
                raise _damage(str(error).rpartition(": ")[2]) from None
            position += len(data) - len(inflater.unused_data)
            offset, length, crc = offset + len(text), length + len(text), zlib.crc32(text, crc)
            window = (window + text[-WINDOW:])[-WINDOW:]
            yield text
            if data.endswith(_FLUSH) and _is_between_blocks(inflater):
                point = Point(position, offset, window, crc, length)
                yield point
        trailer = self._read(position)[:8]
        if not (crc | length % 2**32 << 32).to_bytes(8, "little").startswith(trailer):
            raise _damage("the checksum does not match")
        if len(trailer) < 8:
            return None
        yield (point := Point(position + 8, offset))
        return point

    def _check_is_open(self, length: int) -> None:
        """Damage can make a decoder run past the end of a member, as if the file were cut off.

        The file then still ends in a flush, or in about the length of the member's text.
        """
        end = self._stored_at(self._stored - 4, 4)
        stated = int.from_bytes(end, "little")
        if end == _FLUSH or abs(stated - length) < min(length // 2, 1 << 20):
            raise _damage("the data goes on past its end")

    def _read(self, position: int) -> bytes:
        data = self._stored_at(position, READ_SIZE)
        self._checksums.add(data[self._checksums.length - position :])
        return data


def _up_to_a_flush(data: bytes) -> bytes:
    """Without a flush, leaves the last bytes for the next read, since one may start there."""
    if MAGIC in data and (restart := data.find(_FLUSH + MAGIC)) >= 0:
        return data[: restart + len(_FLUSH)]
    if (flush := data.rfind(_FLUSH)) >= 0:
        return data[: flush + len(_FLUSH)]
    return data[: 1 - len(_FLUSH)] if len(data) == READ_SIZE else data


def _is_between_blocks(inflater: "zlib._Decompress") -> bool:
    """The bytes of a flush can also occur by chance. Only after a real one can a block start."""
    try:
        return inflater.copy().decompress(_STORED_BLOCK) == _STORED_BLOCK[-4:]
    except zlib.error:
        return False


def _header_size(data: bytes) -> int | None:
    """None if the header is not whole."""
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise _damage("it has no gzip header")
    size = 10
    flags = data[3] if len(data) >= size else 0
    if flags & _EXTRA:
        size += 2 + int.from_bytes(data[size : size + 2], "little")
    for flag in (_NAME, _COMMENT):
        if flags & flag:
            size = data.find(b"\0", size) + 1 or len(data) + 1
    size += flags & _HEADER_CRC
    return size if size <= len(data) else None


def _damage(cause: str) -> Unreadable:
    return Unreadable(f"damaged gzip data: {cause}")
