"""The tables of the index: records, rows and summaries."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from exporter.ledger.packing import Chunk, Packed, as_damage, compressed, decompressed, pack
from exporter.ledger.records import Counts, File, Part, Record, RunRecord, Step, StoredSummary
from exporter.signals.table import SampleTable

R = TypeVar("R", RunRecord, File, Part, Step)

_TABLES: dict[type, str] = {RunRecord: "runs", File: "files", Part: "parts", Step: "steps"}
_PACKED = "columns BLOB NOT NULL, previews BLOB NOT NULL, version INTEGER, written_at REAL"
SCHEMA = (
    *(f"TABLE {name} (id INTEGER PRIMARY KEY, record BLOB NOT NULL)" for name in _TABLES.values()),
    "TABLE bookmarks (file INTEGER PRIMARY KEY, bookmark BLOB NOT NULL)",
    "TABLE part_rows (part INTEGER PRIMARY KEY, rows BLOB NOT NULL)",
    # Between them, these two hold each row of a step once. Which holds it is derived.
    "TABLE samples (step INTEGER NOT NULL, first_row INTEGER NOT NULL, min_index INTEGER, "
    f"max_index INTEGER, min_group INTEGER, max_group INTEGER, {_PACKED})",
    f"TABLE other_rows (step INTEGER PRIMARY KEY, {_PACKED})",
    "INDEX samples_of_step ON samples "
    "(step, first_row, min_index, max_index, min_group, max_group)",
    "TABLE summaries (step INTEGER PRIMARY KEY, summary BLOB NOT NULL)",
    "TABLE kept (run INTEGER, key TEXT, data BLOB NOT NULL, PRIMARY KEY (run, key))",
    "TABLE reading (name TEXT NOT NULL, since REAL NOT NULL)",
)

SUMMARIES_AT_ONCE = 500
_SUMMARY = msgspec.msgpack.Decoder(StoredSummary)


class Index:
    """The tables of the database. Records that are saved are written when the transaction ends."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.lock = threading.RLock()
        """Held for each transaction, and by whoever looks at records that one could change."""
        self._connection = connection
        self._unsaved: dict[tuple[type, int], Record] = {}
        self._unsaved_parts: dict[int, bytes] = {}
        self._unsaved_kept: dict[tuple[int, str], bytes] = {}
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
                self._unsaved_kept.clear()
                if self._connection.in_transaction:
                    self._sql("ROLLBACK")

    def flush(self) -> None:
        for kind, table in _TABLES.items() if self._unsaved else ():
            rows = [(n, _encode(each)) for (of, n), each in self._unsaved.items() if of is kind]
            self._connection.executemany(f"REPLACE INTO {table} VALUES (?, ?)", rows)
        while self._unsaved_kept:
            key, data = self._unsaved_kept.popitem()
            self._sql("REPLACE INTO kept VALUES (?, ?, ?)", *key, data)
        for part in self._unsaved_parts.items():
            self._sql("INSERT INTO part_rows VALUES (?, ?)", *part)
        self._unsaved.clear()
        self._unsaved_parts.clear()

    def records(self, kind: type[R]) -> list[R]:
        decoder = msgspec.msgpack.Decoder(kind)
        with as_damage():
            found: list[R] = [
                msgspec.convert(json.loads(data), kind)
                if type(data) is str
                else decoder.decode(data)
                for (data,) in self._sql(f"SELECT record FROM {_TABLES[kind]} ORDER BY id")
            ]
        self._last_ids[kind] = max([self._last_ids.get(kind, 0), *(r.id for r in found[-1:])])
        return found

    def new_id(self, kind: type[R]) -> int:
        self._last_ids[kind] = self._last_ids.get(kind, 0) + 1
        return self._last_ids[kind]

    def save(self, record: Record) -> None:
        self._unsaved[type(record), record.id] = record

    def delete(self, record: File | Part) -> None:
        self._unsaved.pop((type(record), record.id), None)
        # Most parts are admitted in the transaction that made them, and so are never written.
        if isinstance(record, Part) and self._unsaved_parts.pop(record.id, None) is not None:
            return
        self._sql(f"DELETE FROM {_TABLES[type(record)]} WHERE id = ?", record.id)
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
        return decode_summary(self.packed_summaries([step])[0])

    def summaries(self, steps: Sequence[Step]) -> Iterator[StoredSummary]:
        for start in range(0, len(steps), SUMMARIES_AT_ONCE):
            some = steps[start : start + SUMMARIES_AT_ONCE]
            yield from map(decode_summary, self.packed_summaries(some))

    def packed_summaries(self, steps: Sequence[Step]) -> list[bytes | None]:
        """Still encoded, so that decoding them needs no lock."""
        numbers = [step.id for step in steps]
        marks = ",".join("?" * len(numbers))
        found = dict(self._sql(f"SELECT * FROM summaries WHERE step IN ({marks})", *numbers))
        return list(map(found.get, numbers))

    def set_summary(self, step: Step, summary: bytes, labelled: Counts) -> None:
        stored = compressed((msgspec.Raw(summary), labelled))
        self._sql("REPLACE INTO summaries VALUES (?, ?)", step.id, stored)

    def kept(self, run: RunRecord, key: str) -> bytes | None:
        found = self._sql("SELECT data FROM kept WHERE run = ? AND key = ?", run.id, key)
        return self._unsaved_kept.get((run.id, key), found[0][0] if found else None)

    def keep(self, run: RunRecord, key: str, data: bytes) -> None:
        """It is written with the next transaction."""
        self._unsaved_kept[run.id, key] = data

    def add_part(self, part: Part, rows: bytes) -> None:
        self.save(part)
        self._unsaved_parts[part.id] = rows

    def part_rows(self, part: Part) -> bytes:
        if (rows := self._unsaved_parts.get(part.id)) is not None:
            return rows
        with as_damage():
            ((rows,),) = self._sql("SELECT rows FROM part_rows WHERE part = ?", part.id)
        return bytes(rows)

    def chunks(self, step: Step) -> list[Packed]:
        return self._packed("samples WHERE step = ? ORDER BY first_row", step.id)

    def chunks_around(self, step: Step, index: int, group: int | None) -> list[Packed]:
        """Those that can hold a sample with this index, or one of this group."""
        return self._packed(
            "samples WHERE step = ? AND (? BETWEEN min_index AND max_index "
            "OR ? BETWEEN min_group AND max_group) ORDER BY first_row",
            *(step.id, index, group),
        )

    def set_chunks(self, step: Step, chunks: Sequence[Chunk], start: int = 0) -> None:
        """In the place of those from the row `start` on."""
        if step.version:
            self._sql("DELETE FROM samples WHERE step = ? AND first_row >= ?", step.id, start)
        rows = [(step.id, *chunk[:-1], *chunk.packed) for chunk in chunks]
        self._connection.executemany("INSERT INTO samples VALUES (?,?,?,?,?,?,?,?,?,?)", rows)

    def other_rows(self, step: Step) -> list[Packed]:
        """Those that were replaced or withdrawn, and are no samples of the step now."""
        return self._packed("other_rows WHERE step = ?", step.id)

    def set_other_rows(self, step: Step, rows: SampleTable) -> None:
        if len(rows):
            self._sql("REPLACE INTO other_rows VALUES (?, ?, ?, ?, ?)", step.id, *pack(rows))
        else:
            self._sql("DELETE FROM other_rows WHERE step = ?", step.id)

    def _packed(self, where: str, *parameters: object) -> list[Packed]:
        query = f"SELECT columns, previews, version, written_at FROM {where}"
        return [Packed(*row) for row in self._sql(query, *parameters)]

    def _sql(self, statement: str, *parameters: object) -> list[Any]:
        with self.lock:
            return self._connection.execute(statement, parameters).fetchall()


def decode_summary(packed: bytes | None) -> StoredSummary:
    with as_damage():
        return _SUMMARY.decode(decompressed(packed)) if packed else StoredSummary()


def _encode(record: Record) -> bytes | str:
    try:
        return msgspec.msgpack.encode(record)
    except UnicodeEncodeError:
        # Unlike msgspec, json can write the surrogates of a path that is not UTF-8.
        return json.dumps(msgspec.to_builtins(record))
