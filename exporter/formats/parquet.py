"""Parquet, through pyarrow. A row's offset is its number in the file, from 0."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from exporter.errors import Incomplete, Unreadable
from exporter.formats.format import (
    FIRST_ROWS,
    LOCATION,
    LONGEST_ROW,
    OVERLONG,
    Chunk,
    Empty,
    Format,
    Progress,
    Row,
    RowFile,
    Wanted,
    WrongForm,
    check_expansion,
)
from exporter.formats.json_text import BadLine, decode

MAGIC = b"PAR1"
MOST_ROWS_AT_ONCE = 256
BYTES_AT_ONCE = 1 << 20
NEEDS_PYARROW = (
    "reading Parquet needs pyarrow; install the exporter with its `parquet` extra, "
    "as in: pip install '.[parquet]'"
)

_encode = msgspec.msgpack.Encoder(enc_hook=str).encode


class Bookmark(msgspec.Struct, frozen=True):
    """A Parquet file is never appended to, so any change makes it a new file."""

    fingerprint: int
    rows: int


class ParquetFile(RowFile):
    """An open Parquet file. It is decoded a few rows at a time, whatever its row groups hold."""

    def __init__(self, path: str, progress: Progress) -> None:
        super().__init__(path, progress)
        self._file, self._rows_read = io.BufferedReader(self.source), 0

    def bookmark(self) -> dict[str, Any]:
        return msgspec.structs.asdict(Bookmark(self._fingerprint, self._rows_read))

    def resume(self, bookmark: bytes) -> bool:
        known = msgspec.msgpack.decode(bookmark, type=Bookmark)
        if is_unchanged := known.fingerprint == self._fingerprint:
            self._rows_read = known.rows
        return is_unchanged

    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        with self._explained():
            if not self._parquet.metadata.num_rows:
                raise Empty("it is empty")
            rows = (row for _, batch in self._batches(0) for row in _rows_of(batch))
            first = list(islice(rows, FIRST_ROWS))
            # Or its pages would stay in memory beside those of `read`.
            rows.close()
        yield from first

    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        with self._explained():
            for first, batch in self._batches(self._rows_read):
                rows = _rows_of(batch)
                self._rows_read = first + len(rows)
                locations = np.zeros(len(rows), LOCATION)
                locations["offset"], locations["length"] = np.arange(first, self._rows_read), 1
                locations["digest"] = np.array([_digest(row) for row in rows], np.uint64)
                yield Chunk(rows, locations["offset"] + 1, locations)

    def fetch(
        self, locations: NDArray[np.void], bookmark: bytes, containing: str | None
    ) -> Iterator[tuple[int, Row | None]]:
        offsets, done = np.ascontiguousarray(locations["offset"]), 0
        with self._explained():
            for first, batch in self._batches(int(offsets[0])):
                stop = int(offsets.searchsorted(first + len(batch)))
                for at, row in enumerate(_rows_of(batch.take(offsets[done:stop] - first)), done):
                    yield at, row if _digest(row) == int(locations["digest"][at]) else None
                if (done := stop) == len(offsets):
                    return
        yield from ((at, None) for at in range(done, len(offsets)))

    def _read_at(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    @cached_property
    def _fingerprint(self) -> int:
        hashed = xxh3_64()
        for offset in range(0, self.source.signature.size, BYTES_AT_ONCE):
            self.progress()
            hashed.update(self._read_at(offset, BYTES_AT_ONCE))
        return hashed.intdigest()

    @cached_property
    def _parquet(self) -> Any:
        size = self.source.signature.size
        head, end = (self._read_at(at, 4) for at in (0, max(size - 4, 4)))
        if not MAGIC.startswith(head):
            raise WrongForm("not a Parquet file")
        if end != MAGIC:
            raise Incomplete("the Parquet file has no footer yet")
        try:
            from pyarrow import parquet
        except ImportError:
            raise Unreadable(NEEDS_PYARROW) from None
        return parquet.ParquetFile(
            self._file,
            buffer_size=BYTES_AT_ONCE,
            pre_buffer=False,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )

    def _batches(self, start: int) -> Iterator[tuple[int, Any]]:
        """Arrow's batches from row `start` on, each with the number of its first row."""
        metadata, first, expanded = self._parquet.metadata, 0, 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if not group.num_rows or first + group.num_rows <= start:
                first += group.num_rows
                continue
            check_expansion(group.total_byte_size, self.source.signature.size)
            row_size = _checked_row_size(group.total_byte_size, group.num_rows)
            at_once = min(BYTES_AT_ONCE // row_size + 1, MOST_ROWS_AT_ONCE)
            for batch in self._parquet.iter_batches(at_once, [number], use_threads=False):
                self.progress()
                _checked_row_size(batch.nbytes, len(batch))
                check_expansion(expanded := expanded + batch.nbytes, self.source.signature.size)
                if first + len(batch) > start:
                    yield max(first, start), batch.slice(max(start - first, 0))
                first += len(batch)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Tells damage from failing storage, and both from a file that is being rewritten."""
        try:
            yield
        except (ValueError, TypeError, NotImplementedError, OverflowError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            self.source.require_unchanged()
            raise Unreadable(f"damaged Parquet data: {' '.join(str(error).split())}") from None
        self.source.require_unchanged()


def _checked_row_size(size: int, rows: int) -> int:
    if size > LONGEST_ROW * rows:
        raise Unreadable(f"its rows are {OVERLONG}")
    return max(size // max(rows, 1), 1)


def _digest(row: Row) -> int:
    return xxh3_64_intdigest(_encode(row))


def _rows_of(batch: Any) -> list[Row]:
    columns = [_values_of(column) for column in batch.columns]
    names = batch.schema.names
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _values_of(column: Any) -> list[Any]:
    """As JSON would hold them: times and decimals as text, maps as dicts, and JSON text decoded."""
    from pyarrow import types

    kind = column.type
    if types.is_temporal(kind) or types.is_decimal(kind):
        column = column.cast("string")
    has_maps = "map<" in str(kind)
    # Of a key that a map repeats the last value counts, as in JSON. pyarrow warns of each.
    with warnings.catch_warnings(action="ignore"):
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy" if has_maps else None)
    return [_decoded(value, kind) for value in values] if "arrow.json" in str(kind) else values


def _decoded(value: Any, kind: Any) -> Any:
    """Hugging Face's writer stores objects whose keys differ from row to row as JSON text."""
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        types = {field.name: field.type for field in getattr(kind, "fields", ())}
        return {k: _decoded(item, types.get(k) or kind.item_type) for k, item in value.items()}
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        try:
            return decode(value.encode())
        except BadLine:
            pass
    return value


PARQUET = Format("parquet", (".parquet",), ParquetFile, can_grow=False)
