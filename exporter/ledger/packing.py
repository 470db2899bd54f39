"""Rows as the bytes that the index stores. Workers pack them, and requests unpack them."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from exporter.ledger.records import file_of, version_of
from exporter.signals.step import StepSamples
from exporter.signals.table import (
    MISSING,
    NUMBERS,
    Coded,
    SampleTable,
    StoredPreviews,
    blank_numbers,
)

CHUNK_ROWS = 2048

CodedColumns = dict[str, tuple[bytes, list[Any]]]

# What it takes to know a row again when its file is read once more, and to place it in time.
_IDENTITY = (
    *("index", "index_is_hash", "offset", "length", "leaf", "bulk_digest", "digest", "file"),
    *("generation", "first_version", "first_offset", "written_at", "steps_back", "withdrawn"),
)


class _Columns(msgspec.Struct, array_like=True):
    numbers: bytes
    """Each byte of all rows together, which compresses far better than row after row."""
    coded: CodedColumns
    signals: dict[str, tuple[str, bytes]]
    addresses: bytes
    """So that a chunk can be used without the rest of its step. Empty if it is the whole step."""


class Packed(NamedTuple):
    """Rows as they are stored. Unpacking them needs no lock."""

    columns: bytes
    previews: bytes
    version: int | None = None
    """Of the file that all rows come from, if they were packed by a worker, which knows none."""
    written_at: float | None = None


class Chunk(NamedTuple):
    """Some samples of a step, with what it takes to find one of them."""

    first_row: int
    min_index: int
    max_index: int
    min_group: int | None
    max_group: int | None
    packed: Packed


def chunks_of(samples: StepSamples, start: int = 0) -> list[Chunk]:
    """Of the samples from `start` on, which is a multiple of CHUNK_ROWS."""
    if len(samples) <= CHUNK_ROWS:
        widest = (MISSING, -(MISSING + 1))
        return [Chunk(0, *widest, None, None, pack(samples.table))] if len(samples) > start else []
    addresses, chunks = addresses_of(samples), []
    for first in range(start, len(samples), CHUNK_ROWS):
        own = addresses[:, first : first + CHUNK_ROWS]
        groups = own[2][own[2] != MISSING]
        low, high = (int(groups.min()), int(groups.max())) if len(groups) else (None, None)
        packed = pack(samples.table.take(slice(first, first + CHUNK_ROWS)), own.T.copy())
        chunks.append(Chunk(first, int(own[0].min()), int(own[0].max()), low, high, packed))
    return chunks


def addresses_of(samples: StepSamples) -> NDArray[np.int64]:
    """Three rows: each sample's index, occurrence and group number."""
    numbers = [MISSING if name is None else name for name in samples.groups.names]
    groups = np.array(numbers, np.int64)[samples.groups.codes]
    return np.array([samples.indices, samples.occurrences, groups])


def pack(table: SampleTable, addresses: NDArray[np.int64] | None = None) -> Packed:
    columns = _Columns(
        _by_byte(table.numbers),
        {
            name: (column.codes.astype(_code_type(column.names)).tobytes(), column.names)
            for name, column in table.coded.items()
            if column.names != [None]
        },
        {name: (column.dtype.str, column.tobytes()) for name, column in table.signals.items()},
        b"" if addresses is None else _by_byte(addresses),
    )
    return Packed(compressed(columns), compressed(table.previews[:]))


def unpack(chunks: Sequence[Packed]) -> SampleTable:
    return SampleTable.joined([_unpack(chunk)[0] for chunk in chunks])


def unpack_some(chunks: Sequence[Packed]) -> StepSamples:
    """Some chunks of a step, whose samples keep the addresses that they have in the whole."""
    unpacked = [_unpack(chunk) for chunk in chunks]
    samples = StepSamples(SampleTable.joined([table for table, _ in unpacked]))
    if unpacked and unpacked[0][1]:
        rows = np.vstack([_by_row(each, 24).view(np.int64) for _, each in unpacked])
        samples.indices, samples.occurrences, groups = rows.T
        numbers = np.zeros(len(samples.groups.names), np.int64)
        numbers[samples.groups.codes] = groups
        names = [None if number == MISSING else number for number in numbers.tolist()]
        samples.groups = Coded(samples.groups.codes, names)
    return samples


def identities(table: SampleTable) -> SampleTable:
    """What retention leaves of some rows."""
    numbers = blank_numbers(len(table))
    numbers[list(_IDENTITY)] = table.numbers[list(_IDENTITY)]
    return SampleTable(numbers, {}, [""] * len(table))


def first_seen(numbers: NDArray[np.void], version: int, written_at: float) -> None:
    """Notes that the rows have turned up in this version of a file, where they lie."""
    numbers["file"] = file_of(version)
    numbers["generation"] = version - version_of(file_of(version), 0)
    numbers["first_version"], numbers["written_at"] = version, written_at
    numbers["first_offset"] = numbers["offset"]


def decode_coded(coded: CodedColumns) -> dict[str, Coded]:
    return {
        name: Coded(np.frombuffer(codes, _code_type(names)).astype(np.int32), names)
        for name, (codes, names) in coded.items()
    }


@contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, zstandard.ZstdError, ValueError) as error:
        raise sqlite3.DatabaseError(f"a stored record is malformed: {error}") from None


class _Zstd(threading.local):
    """Making these costs more than packing a small step, and each serves one thread only."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_ZSTD = _Zstd()
_COLUMNS = msgspec.msgpack.Decoder(_Columns)


def _unpack(chunk: Packed) -> tuple[SampleTable, bytes]:
    with as_damage():
        stored = _COLUMNS.decode(decompressed(chunk.columns))
        numbers = _by_row(stored.numbers, NUMBERS.itemsize).view(NUMBERS).ravel()
        coded = decode_coded(stored.coded)
        signals = {name: np.frombuffer(data, kind) for name, (kind, data) in stored.signals.items()}
    if chunk.version is not None:
        first_seen(numbers, chunk.version, chunk.written_at or 0.0)
    previews = StoredPreviews.of(partial(_unpack_previews, chunk.previews), len(numbers))
    return SampleTable(numbers, coded, previews, signals), stored.addresses


def _unpack_previews(packed: bytes) -> list[str]:
    with as_damage():
        return msgspec.msgpack.decode(decompressed(packed), type=list[str])


def _by_byte(rows: NDArray[Any]) -> bytes:
    return np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows) or 1, -1).T.tobytes()


def _by_row(data: bytes, width: int) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8).reshape(width, -1).T.copy()


def compressed(value: object) -> bytes:
    return _ZSTD.compressor.compress(msgspec.msgpack.encode(value))


def decompressed(data: bytes) -> bytes:
    return _ZSTD.decompressor.decompress(data)


def _code_type(names: list[Any]) -> str:
    return "u1" if len(names) <= 256 else "<i4"
