"""Reads and writes records, summaries and samples."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from exporter.ledger.records import File, Part, Record, RunRecord, Step, StoredSummary
from exporter.signals.old_summaries import converted
from exporter.signals.step import StepSamples
from exporter.signals.table import (
    MISSING,
    NUMBERS,
    Coded,
    SampleTable,
    StoredPreviews,
    blank_numbers,
)

R = TypeVar("R", RunRecord, File, Part, Step)

CHUNK_ROWS = 512

_TABLES: dict[type, str] = {RunRecord: "runs", File: "files", Part: "parts", Step: "steps"}
_FIELDS = [(name, NUMBERS[name].str) for name in NUMBERS.names or ()]
# What it takes to know a row again when its file is read once more.
_IDENTITY = ("index", "offset", "leaf", "digest", "bulk_digest", "file", "generation")
_FORMER_ID = np.dtype([("index", "<i8"), ("occurrence", "<i8"), ("id", "S40")])
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class _Columns(msgspec.Struct, array_like=True):
    fields: list[tuple[str, str]]
    numbers: bytes
    coded: dict[str, tuple[bytes, list[Any]]]
    addresses: bytes = b""
    """So that a chunk can be used without the rest of its step."""
    signals: dict[str, tuple[str, bytes]] = {}


class Packed(NamedTuple):
    """Samples as they are stored. Unpacking them needs no lock."""

    columns: bytes
    previews: bytes


class Index:
    """The tables of the database. Records that are saved are written when the transaction ends."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.lock = threading.RLock()
        """Held for each transaction, and by whoever looks at records that one could change."""
        self._connection = connection
        self._unsaved: dict[tuple[type, int], Record] = {}
        self._unsaved_parts: dict[int, SampleTable] = {}
        self._last_ids: dict[type, int] = {}

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.lock:
            self._sql("BEGIN")
            try:
                yield
                self.flush()
                self._sql("COMMIT")
            finally:
                self._unsaved.clear()
                self._unsaved_parts.clear()
                if self._connection.in_transaction:
                    self._sql("ROLLBACK")

    def flush(self) -> None:
        for (kind, number), record in self._unsaved.items():
            # Unlike msgspec, json can write the surrogates of a path that is not UTF-8.
            text = _ENCODER.encode(msgspec.to_builtins(record))
            self._sql(f"REPLACE INTO {_TABLES[kind]} VALUES (?, ?)", number, text)
        for number, table in self._unsaved_parts.items():
            self._sql("INSERT INTO part_rows VALUES (?, ?, ?)", number, *_pack(table))
        self._unsaved.clear()
        self._unsaved_parts.clear()

    def records(self, kind: type[R]) -> Iterator[R]:
        for (text,) in self._connection.execute(f"SELECT record FROM {_TABLES[kind]} ORDER BY id"):
            with as_damage():
                record = msgspec.convert(json.loads(text), kind)
            self._last_ids[kind] = max(self._last_ids.get(kind, 0), record.id)
            yield record

    def new_id(self, kind: type[R]) -> int:
        self._last_ids[kind] = self._last_ids.get(kind, 0) + 1
        return self._last_ids[kind]

    def save(self, record: Record) -> None:
        self._unsaved[type(record), record.id] = record

    def delete(self, record: File | Part | Step) -> None:
        self._unsaved.pop((type(record), record.id), None)
        # Most parts are merged in the transaction that made them, and so are never written.
        if isinstance(record, Part) and self._unsaved_parts.pop(record.id, None) is not None:
            return
        self._sql(f"DELETE FROM {_TABLES[type(record)]} WHERE id = ?", record.id)
        if not isinstance(record, Step):
            owned = "bookmarks WHERE file" if isinstance(record, File) else "part_rows WHERE part"
            self._sql(f"DELETE FROM {owned} = ?", record.id)

    def note_reading(self, name: str, now: float) -> float:
        """Returns when this reading took over from another, or 0 if it is the index's first."""
        stored = self._sql("SELECT name, since FROM reading")
        if stored and stored[0][0] == name:
            return float(stored[0][1])
        since = now if stored else 0.0
        self._sql("REPLACE INTO reading (rowid, name, since) VALUES (1, ?, ?)", name, since)
        return since

    def bookmark(self, file: File) -> bytes | None:
        found = self._sql("SELECT bookmark FROM bookmarks WHERE file = ?", file.id)
        return found[0][0] if found else None

    def set_bookmark(self, file: File, bookmark: bytes) -> None:
        self._sql("REPLACE INTO bookmarks VALUES (?, ?)", file.id, bookmark)

    def summary(self, step: Step) -> StoredSummary:
        return decode_summary(self.summaries([step])[0])

    def summaries(self, steps: Sequence[Step]) -> list[bytes | None]:
        """Still encoded, so that decoding them needs no lock."""
        numbers = [step.id for step in steps]
        marks = ",".join("?" * len(numbers))
        found = dict(self._sql(f"SELECT * FROM summaries WHERE step IN ({marks})", *numbers))
        return list(map(found.get, numbers))

    def set_summary(self, step: Step, summary: StoredSummary) -> None:
        self._sql("REPLACE INTO summaries VALUES (?, ?)", step.id, msgspec.msgpack.encode(summary))

    def add_part(self, part: Part, table: SampleTable) -> None:
        self.save(part)
        self._unsaved_parts[part.id] = table

    def part_rows(self, part: Part) -> SampleTable:
        if (table := self._unsaved_parts.get(part.id)) is not None:
            return table
        return unpack(self._packed("part_rows WHERE part = ?", part.id))

    def chunks(self, step: Step) -> list[Packed]:
        return self._packed("samples WHERE step = ? ORDER BY first_row", step.id)

    def chunks_around(self, step: Step, index: int, group: int | None) -> list[Packed]:
        """Those that can hold a sample with this index, or one of this group."""
        return self._packed(
            "samples WHERE step = ? AND (? BETWEEN min_index AND max_index "
            "OR ? BETWEEN min_group AND max_group) ORDER BY first_row",
            *(step.id, index, group),
        )

    def set_samples(self, step: Step, samples: StepSamples, unchanged: int = 0) -> None:
        """The first `unchanged` samples are stored already."""
        table = _identities(samples.table) if step.dropped else samples.table
        addresses, start = addresses_of(samples), unchanged - unchanged % CHUNK_ROWS
        self._sql("DELETE FROM samples WHERE step = ? AND first_row >= ?", step.id, start)
        for first in range(start, len(table), CHUNK_ROWS):
            rows = slice(first, first + CHUNK_ROWS)
            indices, _, groups = addresses[:, rows].tolist()
            groups = [group for group in groups if group != MISSING] or [None]
            self._sql(
                "INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                *(step.id, first, min(indices), max(indices), min(groups), max(groups)),
                *_pack(table.take(rows), b"" if step.dropped else addresses[:, rows].tobytes()),
            )

    def replaced(self, step: Step) -> SampleTable:
        """Every sample that a rewrite has taken out of the step."""
        return unpack(self._packed("replaced WHERE step = ?", step.id))

    def add_replaced(self, step: Step, attempt: int, table: SampleTable) -> None:
        if len(table):
            packed = _pack(_identities(table) if step.dropped else table)
            self._sql("INSERT INTO replaced VALUES (?, ?, ?, ?)", step.id, attempt, *packed)

    def take_replaced(self, step: Step, attempt: int) -> SampleTable:
        """Removes and returns the samples that this attempt replaced."""
        chosen = ("replaced WHERE step = ? AND attempt = ?", step.id, attempt)
        table = unpack(self._packed(*chosen))
        self._sql(f"DELETE FROM {chosen[0]}", *chosen[1:])
        return table

    def keep_ids(self, step: Step, samples: StepSamples) -> None:
        """Call before the revision rises, so that links without an id can outlive it."""
        ids = np.zeros(len(samples), _FORMER_ID)
        ids["index"], ids["occurrence"] = samples.indices, samples.occurrences
        ids["id"] = [samples.id_of(row) for row in range(len(samples))]
        # Without a digest of their arrays, different samples can have one id.
        _, same, counts = np.unique(ids["id"], return_inverse=True, return_counts=True)
        packed = zstandard.compress(ids[counts[same] == 1].tobytes(), 1)
        self._sql("REPLACE INTO former_ids VALUES (?, ?, ?)", step.id, step.revision, packed)

    def former_id(self, step: Step, revision: int, index: int, occurrence: int) -> str | None:
        """Of the sample that had this address in a revision which a new reading ended."""
        query = "SELECT ids FROM former_ids WHERE step = ? AND revision = ?"
        for (packed,) in self._sql(query, step.id, revision):
            with as_damage():
                ids = np.frombuffer(zstandard.decompress(packed), _FORMER_ID)
            for found in ids["id"][(ids["index"] == index) & (ids["occurrence"] == occurrence)]:
                return str(found.decode())
        return None

    def forget_ids(self, step: Step) -> None:
        self._sql("DELETE FROM former_ids WHERE step = ?", step.id)

    def drop_samples(self, step: Step) -> None:
        self.forget_ids(step)
        step.dropped = True
        self.save(step)
        self.set_samples(step, StepSamples(unpack(self.chunks(step))))
        replaced = self.replaced(step)
        self._sql("DELETE FROM replaced WHERE step = ?", step.id)
        self.add_replaced(step, 0, replaced)

    def clear(self, step: Step) -> None:
        """Deletes all that is stored with the step's record."""
        for table in ("samples", "replaced", "summaries", "former_ids"):
            self._sql(f"DELETE FROM {table} WHERE step = ?", step.id)

    def _packed(self, where: str, *parameters: object) -> list[Packed]:
        rows = self._sql(f"SELECT columns, previews FROM {where}", *parameters)
        return [Packed(*row) for row in rows]

    def _sql(self, statement: str, *parameters: object) -> list[Any]:
        with self.lock:
            return self._connection.execute(statement, parameters).fetchall()


_SUMMARY = msgspec.msgpack.Decoder(StoredSummary)
_COLUMNS = msgspec.msgpack.Decoder(_Columns)


def decode_summary(packed: bytes | None) -> StoredSummary:
    with as_damage():
        if (
            packed
            and b"\xa8evidence" in packed
            and "evidence" in (old := msgspec.msgpack.decode(packed))
        ):
            return StoredSummary(converted(old), old["labelled"])
        return _SUMMARY.decode(packed) if packed else StoredSummary()


def addresses_of(samples: StepSamples) -> NDArray[np.int64]:
    """Three rows: each sample's index, occurrence and group number."""
    numbers = [MISSING if name is None else name for name in samples.groups.names]
    groups = np.array(numbers, np.int64)[samples.groups.codes]
    return np.array([samples.indices, samples.occurrences, groups])


def unpack(chunks: Sequence[Packed]) -> SampleTable:
    return SampleTable.joined([_unpack(chunk)[0] for chunk in chunks])


def unpack_some(chunks: Sequence[Packed]) -> StepSamples:
    """Some chunks of a step, whose samples keep the addresses that they have in the whole."""
    unpacked = [_unpack(chunk) for chunk in chunks]
    samples = StepSamples(SampleTable.joined([table for table, _ in unpacked]))
    if unpacked:
        stored = np.hstack([np.frombuffer(each, np.int64).reshape(3, -1) for _, each in unpacked])
        samples.indices, samples.occurrences = stored[0], stored[1]
        numbers = np.zeros(len(samples.groups.names), np.int64)
        numbers[samples.groups.codes] = stored[2]
        names = [None if number == MISSING else number for number in numbers.tolist()]
        samples.groups = Coded(samples.groups.codes, names)
    return samples


def decode_table(
    fields: list[tuple[str, str]], numbers: bytes, coded: dict[str, tuple[bytes, list[Any]]]
) -> tuple[NDArray[np.void], dict[str, Coded]]:
    """Columns that were not stored are not recorded."""
    known = stored = np.frombuffer(numbers, NUMBERS if fields == _FIELDS else fields)
    if fields != _FIELDS:
        known = blank_numbers(len(stored))
        known[[name for name, _ in fields]] = stored
    return known, {
        name: Coded(np.frombuffer(codes, _code_type(names)).astype(np.int32), names)
        for name, (codes, names) in coded.items()
    }


def _identities(table: SampleTable) -> SampleTable:
    numbers = blank_numbers(len(table))
    numbers[list(_IDENTITY)] = table.numbers[list(_IDENTITY)]
    return SampleTable(numbers, {}, [""] * len(table))


def _pack(table: SampleTable, addresses: bytes = b"") -> Packed:
    coded = {
        name: (column.codes.astype(_code_type(column.names)).tobytes(), column.names)
        for name, column in table.coded.items()
        if column.names != [None]
    }
    signals = {name: (column.dtype.str, column.tobytes()) for name, column in table.signals.items()}
    columns = _Columns(_FIELDS, table.numbers.tobytes(), coded, addresses, signals)
    parts = (columns, table.previews[:])
    return Packed(*(zstandard.compress(msgspec.msgpack.encode(part), 1) for part in parts))


def _unpack(chunk: Packed) -> tuple[SampleTable, bytes]:
    with as_damage():
        stored = _COLUMNS.decode(zstandard.decompress(chunk.columns))
        numbers, coded = decode_table(stored.fields, stored.numbers, stored.coded)
        signals = {name: np.frombuffer(data, kind) for name, (kind, data) in stored.signals.items()}
    previews = StoredPreviews.of(partial(_unpack_previews, chunk.previews), len(numbers))
    return SampleTable(numbers, coded, previews, signals), stored.addresses


def _unpack_previews(packed: bytes) -> list[str]:
    with as_damage():
        return msgspec.msgpack.decode(zstandard.decompress(packed), type=list[str])


def _code_type(names: list[Any]) -> str:
    return "u1" if len(names) <= 256 else "<i4"


@contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, zstandard.ZstdError, ValueError) as error:
        raise sqlite3.DatabaseError(f"a stored record is malformed: {error}") from None
