"""Reads and writes the index. One thread at a time: the catalog holds the lock."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import numpy as np

from exporter.index.database import Database
from exporter.index.records import File, Part, Record, RunRecord, Step, Summary
from exporter.samples.table import NUMBERS, Coded, SampleTable, blank_numbers

R = TypeVar("R", RunRecord, File, Part, Step)

# A file that grows a line at a time would otherwise leave a chunk for each.
SMALL_CHUNK = 256

_TABLES: dict[type, str] = {RunRecord: "runs", File: "files", Part: "parts", Step: "steps"}
_PackedColumns = tuple[bytes | list[bytes], dict[str, tuple[bytes, list[Any]]]]


class Index:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._unsaved: dict[tuple[type, int], Record] = {}
        self._last_ids: dict[type, int] = {}

    @property
    def _sql(self) -> sqlite3.Connection:
        return self.database.connection

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._sql.execute("BEGIN")
        try:
            yield
            for (kind, number), record in self._unsaved.items():
                # Unlike msgspec, json can write the surrogates of a path that is not UTF-8.
                text = json.dumps(msgspec.to_builtins(record), separators=(",", ":"))
                self._sql.execute(f"REPLACE INTO {_TABLES[kind]} VALUES (?, ?)", (number, text))
            self._sql.execute("COMMIT")
        finally:
            self._unsaved.clear()
            if self._sql.in_transaction:
                self._sql.execute("ROLLBACK")

    def records(self, kind: type[R]) -> Iterator[R]:
        for (text,) in self._sql.execute(f"SELECT record FROM {_TABLES[kind]} ORDER BY id"):
            with _as_damage():
                record = msgspec.convert(json.loads(text), kind)
            self._last_ids[kind] = max(self._last_ids.get(kind, 0), record.id)
            yield record

    def new_id(self, kind: type[R]) -> int:
        self._last_ids[kind] = self._last_ids.get(kind, 0) + 1
        return self._last_ids[kind]

    def save(self, record: Record) -> None:
        """It is written as it stands when the transaction ends."""
        self._unsaved[type(record), record.id] = record

    def delete(self, record: File | Part) -> None:
        self._unsaved.pop((type(record), record.id), None)
        self._sql.execute(f"DELETE FROM {_TABLES[type(record)]} WHERE id = ?", (record.id,))
        if isinstance(record, Part):
            self.delete_rows(record)

    def bookmark(self, file: File) -> bytes | None:
        found = self._sql.execute(
            "SELECT bookmark FROM bookmarks WHERE file = ?", (file.id,)
        ).fetchone()
        return found[0] if found else None

    def set_bookmark(self, file: File, bookmark: bytes) -> None:
        self._sql.execute("REPLACE INTO bookmarks VALUES (?, ?)", (file.id, bookmark))

    def summary(self, step: Step) -> Summary:
        found = self._sql.execute(
            "SELECT summary FROM summaries WHERE step = ?", (step.id,)
        ).fetchone()
        with _as_damage():
            return msgspec.msgpack.decode(found[0], type=Summary) if found else Summary()

    def set_summary(self, step: Step, summary: Summary) -> None:
        self._sql.execute(
            "REPLACE INTO summaries VALUES (?, ?)", (step.id, msgspec.msgpack.encode(summary))
        )

    def rows(self, part: Part, previews: bool = False) -> SampleTable:
        wanted = "columns, previews" if previews else "columns"
        chunks = self._sql.execute(
            f"SELECT {wanted} FROM chunks WHERE part = ? ORDER BY first_row", (part.id,)
        )
        tables = [_unpack(*chunk) for chunk in chunks]
        return SampleTable.joined(tables)

    def append_rows(self, part: Part, table: SampleTable) -> None:
        first_row = part.count
        part.count += len(table)
        self.save(part)
        if first_row and len(table) < SMALL_CHUNK:
            small = self._sql.execute(
                "SELECT first_row, columns, previews FROM chunks WHERE part = ? AND first_row > ? "
                "ORDER BY first_row DESC LIMIT 1",
                (part.id, first_row - SMALL_CHUNK),
            ).fetchone()
            if small:
                first_row, table = small[0], SampleTable.joined([_unpack(*small[1:]), table])
        if len(table):
            self._sql.execute(
                "REPLACE INTO chunks VALUES (?, ?, ?, ?)", (part.id, first_row, *_pack(table))
            )

    def delete_rows(self, part: Part) -> None:
        self._sql.execute("DELETE FROM chunks WHERE part = ?", (part.id,))


def _pack(table: SampleTable) -> tuple[bytes, bytes]:
    coded = {
        name: (column.codes.astype(_code_type(column.names)).tobytes(), column.names)
        for name, column in table.coded.items()
        if column.names != [None]
    }
    return msgspec.msgpack.encode(([table.numbers.tobytes()], coded)), msgspec.msgpack.encode(
        table.previews
    )


def _unpack(columns: bytes, previews: bytes | None = None) -> SampleTable:
    with _as_damage():
        numbers, coded = msgspec.msgpack.decode(columns, type=_PackedColumns)
        return SampleTable(
            _numbers(numbers),
            {
                name: Coded(np.frombuffer(codes, _code_type(names)).astype(np.int32), names)
                for name, (codes, names) in coded.items()
            },
            msgspec.msgpack.decode(previews) if previews else [],
        )


def _numbers(packed: bytes | list[bytes]) -> np.ndarray:
    """Format 1 has fewer columns, and no list around them."""
    if isinstance(packed, list):
        return np.frombuffer(packed[0], NUMBERS)
    old = [name for name in NUMBERS.names or () if name not in ("characters", "bulk_digest")]
    stored = np.frombuffer(packed, [(name, NUMBERS[name]) for name in old])
    numbers = blank_numbers(len(stored))
    numbers[old] = stored
    return numbers


def _code_type(names: list[Any]) -> str:
    return "u1" if len(names) <= 256 else "<i4"


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError) as error:
        raise sqlite3.DatabaseError(f"a stored record is malformed: {error}") from None
