"""Where each sample lies in the pickle, and which memo ids it defines."""

import zlib
from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple, Self

import numpy as np

from exporter.errors import Unreadable


class Span(NamedTuple):
    """A stretch of the pickle, and the id that the first memo entry made in it gets."""

    start: int
    stop: int
    first_id: int


class Directory:
    def __init__(self) -> None:
        self._starts = array("q")
        self._stops = array("q")
        self._first_ids = array("q")

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, sample: Span) -> None:
        self._starts.append(sample.start)
        self._stops.append(sample.stop)
        self._first_ids.append(sample.first_id)

    def sample_at(self, offset: int) -> Span:
        row = bisect_left(self._starts, offset)
        if row == len(self._starts) or self._starts[row] != offset:
            raise Unreadable(f"no sample starts at byte {offset:,}")
        return self._span(row)

    def span_defining(self, memo_id: int) -> Span:
        """The sample that made a memo entry, or else all that comes before the samples."""
        if not self._starts:
            raise Unreadable(f"the pickle refers to memo entry {memo_id}, which it never made")
        row = bisect_right(self._first_ids, memo_id) - 1
        return self._span(row) if row >= 0 else Span(0, self._starts[0], 0)

    def to_bytes(self) -> bytes:
        starts, stops, first_ids = np.array([self._starts, self._stops, self._first_ids], "<i8")
        gaps = starts - np.append(0, stops)[:-1]
        table = np.array([gaps, stops - starts, np.diff(first_ids, prepend=0)], "<i8")
        return zlib.compress(table.tobytes())

    @classmethod
    def from_bytes(cls, packed: bytes) -> Self:
        try:
            table = np.frombuffer(zlib.decompress(packed), "<i8").reshape(3, -1)
        except (zlib.error, ValueError):
            raise Unreadable("the stored directory of samples is damaged") from None
        gaps, lengths, id_steps = table
        stops = np.cumsum(gaps + lengths)
        directory = cls()
        directory._starts.frombytes((stops - lengths).tobytes())
        directory._stops.frombytes(stops.tobytes())
        directory._first_ids.frombytes(np.cumsum(id_steps).tobytes())
        return directory

    def _span(self, row: int) -> Span:
        return Span(self._starts[row], self._stops[row], self._first_ids[row])
