"""zstd. With a seek table, reaching an offset costs one frame, and not all that come before it."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import zstandard

from exporter.errors import Incomplete, Unreadable
from exporter.formats.compressed import Decompressed
from exporter.formats.format import Progress, check_expansion

MAGIC = zstandard.FRAME_HEADER
LARGEST_WINDOW = 128 << 20
MOST_FRAMES = 1 << 20

# The library's output has no bound but its input, of which 4 bytes can stand for 128 KiB.
_FED_AT_ONCE = 2 << 10
_READ_SIZE = 128 << 10
_FOOTER = struct.Struct("<IBI")
_SEEKABLE_MAGIC = 0x8F92EAB1
_HAS_CHECKSUMS = 0x80
_SKIPPABLE_HEADER = 8


class ZstdText(Decompressed):
    """The text of one frame or of several."""

    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        super().__init__(file, progress)
        self._frames = np.zeros((1, 2), np.int64)
        """Where each frame starts, in the file and in the text."""
        self._read_seek_table()

    def entry_before(self, offset: int) -> tuple[int, Iterator[bytes]]:
        frame = np.searchsorted(self._frames[:, 1], offset, side="right") - 1
        position, start = self._frames[frame].tolist()
        return start, self._text_from(position, start)

    def _read_seek_table(self) -> None:
        """A file whose table does not fit it, such as two files joined, is read from the start."""
        if (footer_at := self._stored - _FOOTER.size) < 0:
            return
        footer = self._stored_at(footer_at, _FOOTER.size).rjust(_FOOTER.size, b"\0")
        count, flags, magic = _FOOTER.unpack(footer)
        width = 3 if flags & _HAS_CHECKSUMS else 2
        table_at = footer_at - 4 * width * count
        if magic != _SEEKABLE_MAGIC or count > MOST_FRAMES or table_at < 0:
            return
        table = np.frombuffer(self._stored_at(table_at, footer_at - table_at), "<u4")
        frames = np.vstack([self._frames, table.reshape(-1, width)[:, :2]]).cumsum(axis=0)
        if frames[-1, 0] == table_at - _SKIPPABLE_HEADER:
            self._frames, self.size = np.asfortranarray(frames), int(frames[-1, 1])
            check_expansion(self.size, self._stored)

    def _text_from(self, position: int, offset: int) -> Iterator[bytes]:
        context = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW)
        frame = None
        while data := self._stored_at(position, _READ_SIZE):
            position += len(data)
            for start in range(0, len(data), _FED_AT_ONCE):
                rest = data[start : start + _FED_AT_ONCE]
                while rest:
                    frame = frame or context.decompressobj()
                    try:
                        text = frame.decompress(rest)
                    except zstandard.ZstdError as error:
                        raise _refusal(str(error).rpartition(": ")[2].lower()) from None
                    offset += len(text)
                    yield text
                    rest, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise Incomplete("the zstd stream is cut off")
        if self.size not in (None, offset):
            raise _refusal("the seek table does not match the frames")


def _refusal(cause: str) -> Unreadable:
    if "too much memory" in cause:
        return Unreadable(
            f"its zstd window is larger than {LARGEST_WINDOW >> 20} MiB, which is the limit; "
            "compress it without --long"
        )
    return Unreadable(f"damaged zstd data: {cause}")
