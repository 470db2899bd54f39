"""JSONL: one object on each line. A row's location is its range of bytes in the plain text."""

import ctypes
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from exporter.formats.format import (
    FIRST_ROWS,
    LOCATION,
    LONGEST_ROW,
    OVERLONG,
    Chunk,
    Empty,
    Progress,
    Row,
    RowFile,
    Unfinished,
    Wanted,
    WrongForm,
)
from exporter.formats.json_text import BadLine, RowDecoder, content_of, misformat, spellings
from exporter.formats.lines import BUFFER_SIZE, Cursor, LineReader, Lines, open_lines

FETCHED_AT_ONCE = 256 << 10
HOLE_PATIENCE_SECONDS = 300
MOST_HOLES = 1000

_NULS = re.compile(rb"\0\0+")
_HOLE = "it has a stretch of NUL bytes"
# It goes through text three times as fast as `in` does.
_memmem = ctypes.CDLL(None).memmem
_memmem.argtypes, _memmem.restype = [ctypes.c_char_p, ctypes.c_size_t] * 2, ctypes.c_void_p


class Hole(NamedTuple):
    """NUL bytes inside a line. NFS shows them where another host's write has not arrived yet."""

    offset: int
    length: int
    line: int
    is_reported: bool = False


class Bookmark(Cursor, frozen=True):
    """The cursor, and the holes before it."""

    holes: tuple[Hole, ...] = ()
    unsure: bool = False
    """The file is looked at again and again until its holes are filled, so spot checks must do."""


class JsonlFile(RowFile):
    """An open JSONL file, plain or compressed."""

    unit = "line"

    def __init__(self, path: str, progress: Progress) -> None:
        super().__init__(path, progress)
        self._stream = open_lines(self.source, progress)
        self._reader = LineReader(self._stream, progress)
        self._holes: list[Hole] = []

    def close(self) -> None:
        self._stream.close()

    def bookmark(self) -> dict[str, Any]:
        cursor = msgspec.structs.asdict(self._reader.cursor)
        return cursor | {"holes": self._holes, "unsure": self.unsure}

    def resume(self, bookmark: bytes) -> bool:
        known = msgspec.msgpack.decode(bookmark, type=Bookmark)
        if any(self._reader.text_at(h.offset, h.length).strip(b"\0") for h in known.holes):
            return False
        if not known.offset or not self._reader.resume(known, hurried=known.unsure):
            return False
        self._holes = list(known.holes)
        return True

    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        head = self._reader.text_at(0, BUFFER_SIZE)
        if len(head) < BUFFER_SIZE and not content_of(head):
            raise Empty("it is empty")
        if cause := misformat(head, self.path):
            raise WrongForm(cause, head)
        self._stream.seek(0)
        decoder, first_fault, has_rows = RowDecoder(), None, False
        lines = iter(lambda: self._stream.readline(LONGEST_ROW), b"")
        for line in islice(filter(content_of, lines), FIRST_ROWS):
            try:
                row = decoder.row(line)
            except BadLine as fault:
                if line.endswith(b"\n"):
                    first_fault = first_fault or str(fault)
                elif len(line) == LONGEST_ROW:
                    first_fault = first_fault or OVERLONG
            else:
                has_rows = True
                yield row
        if not has_rows and first_fault:
            raise WrongForm(f"no line is a row; the first is {first_fault}")
        if not has_rows:
            raise Unfinished("its first line is not finished")

    def rows_backwards(self) -> Iterator[Row]:
        decoder = RowDecoder()
        for line in self._reader.lines_backwards():
            with suppress(BadLine):
                yield decoder.row(line)

    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        decoder, self.is_sound_so_far = RowDecoder(wanted.keys), self._stream.raw is self.source
        for lines in self._reader.batches(decoder.is_row):
            yield self._chunk(lines, decoder)
            del lines  # A line can be huge, and would stay while the next is read.
        self.torn = self._reader.torn
        waiting = {hole.line for hole in self._holes if not hole.is_reported}
        if not at_rest and (waiting or _NULS.search(self._reader.unfinished)):
            age = time.time() - self.source.signature.mtime
            self.unsure = abs(age) < HOLE_PATIENCE_SECONDS
        if waiting and not self.unsure:
            self._holes = [hole._replace(is_reported=True) for hole in self._holes]
            faults = [(line, _HOLE) for line in waiting]
            yield Chunk([], np.zeros(0, np.int64), np.zeros(0, LOCATION), faults)

    def fetch(
        self, locations: NDArray[np.void], bookmark: bytes, containing: str | None
    ) -> Iterator[tuple[int, Row | None]]:
        decoder, parts = RowDecoder(), spellings(containing or "")
        starts = np.ascontiguousarray(locations["offset"])
        first = 0
        while first < len(starts):
            stop = int(np.searchsorted(starts, starts[first] + FETCHED_AT_ONCE))
            stretch = _Stretch(self._reader, locations[first:stop])
            for at in stretch.candidates(parts):
                line = stretch.line(at)
                yield first + at, None if line is None else decoder.row(line)
            first = stop

    def _chunk(self, batch: Lines, decoder: RowDecoder) -> Chunk:
        """Whole batches go the quick way. Only a batch with an odd line is decoded line by line."""
        lines = batch.lines
        numbers = np.arange(batch.first_number, batch.first_number + len(lines))
        locations = np.zeros(len(lines), LOCATION)
        if batch.overlong:
            return Chunk([], numbers, locations, [(batch.first_number, OVERLONG)])
        locations["length"] = lengths = np.fromiter(map(len, lines), np.int64, len(lines))
        locations["offset"] = batch.offset + lengths.cumsum() - lengths
        rows = decoder.all_or_none(lines)
        contents = map(content_of if rows is None else bytes.strip, lines)
        locations["digest"] = np.fromiter(map(xxh3_64_intdigest, contents), np.uint64, len(lines))
        if rows is not None:
            return Chunk(rows, numbers, locations)
        rows, kept, faults = [], [], []
        for at, line in enumerate(lines):
            try:
                if b"\0\0" in line:
                    self._note_holes(line, int(locations["offset"][at]), batch.first_number + at)
                elif content_of(line):
                    rows.append(decoder.row(line))
                    kept.append(at)
            except BadLine as fault:
                faults.append((batch.first_number + at, str(fault)))
        return Chunk(rows, numbers[kept], locations[kept], faults)

    def _note_holes(self, line: bytes, offset: int, number: int) -> None:
        room = MOST_HOLES - len(self._holes)
        found = list(islice(_NULS.finditer(line), room + 1))
        if len(found) > room:
            raise BadLine(_HOLE)
        self._holes += [Hole(offset + nuls.start(), len(nuls[0]), number) for nuls in found]


class _Stretch:
    """The text that some neighbouring rows lie in, from one read."""

    def __init__(self, reader: LineReader, locations: NDArray[np.void]) -> None:
        base = int(locations["offset"][0])
        self._starts = locations["offset"] - base
        self._ends = self._starts + locations["length"]
        self._digests = locations["digest"]
        self._text = reader.text_at(base, int(self._ends[-1]))

    def line(self, at: int) -> bytes | None:
        line = self._text[self._starts[at] : self._ends[at]]
        return line if xxh3_64_intdigest(content_of(line)) == int(self._digests[at]) else None

    def candidates(self, parts: list[set[bytes]]) -> list[int]:
        """The rows with a spelling of every part. All rows, if the text seems to have changed."""
        if not parts or self.line(0) is None or self.line(-1) is None:
            return list(range(len(self._starts)))
        text, found = self._text, set[int]()
        if not all(any(_memmem(text, len(text), s, len(s)) for s in part) for part in parts):
            return []
        for spelling in parts[0]:
            hit = text.find(spelling)
            while hit >= 0:
                stop = int(self._starts.searchsorted(hit, "right"))
                start, end = int(self._starts[stop - 1]), int(self._ends[stop - 1])
                if all(any(text.find(s, start, end) >= 0 for s in part) for part in parts):
                    # The samples of one line share its offset.
                    found.update(range(self._starts.searchsorted(start), stop))
                following = self._starts[stop] if stop < len(self._starts) else len(text)
                hit = text.find(spelling, following)
        return sorted(found)
