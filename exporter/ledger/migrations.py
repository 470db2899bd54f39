"""The formats of the index. Each function takes an index from the format before it to its own."""

import json
import logging
import sqlite3
from collections import defaultdict
from typing import Any

import msgspec

from exporter.ledger.records import Cause, File, Part, RunRecord, Source, Stamp, Step
from exporter.ledger.store import Index, as_damage, decode_table
from exporter.signals.step import StepSamples
from exporter.signals.table import SampleTable

log = logging.getLogger(__name__)

Old = dict[str, Any]


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """In one transaction, so that a kill leaves the index as it was."""
    if 0 < version < FORMAT_VERSION:
        log.info("upgrading the index from format %d to %d", version, FORMAT_VERSION)
    index = Index(connection)
    with index.transaction():
        for number in range(version, FORMAT_VERSION):
            _MIGRATIONS[number](connection, index)
            index.flush()
            connection.execute(f"PRAGMA user_version = {number + 1}")
        if version == 1:
            # Format 1 named no reading, but it had one, and the next one is a change.
            index.note_reading("", 0.0)


def _create(connection: sqlite3.Connection, *tables: str) -> None:
    for table in tables:
        connection.execute(f"CREATE TABLE {table}")


def _to_format_1(connection: sqlite3.Connection, index: Index) -> None:
    records = ("runs", "files", "parts", "steps")
    _create(
        connection,
        *(f"{name} (id INTEGER PRIMARY KEY, record TEXT NOT NULL)" for name in records),
        "bookmarks (file INTEGER PRIMARY KEY, bookmark BLOB NOT NULL)",
        "summaries (step INTEGER PRIMARY KEY, summary BLOB NOT NULL)",
        "chunks (part INTEGER, first_row INTEGER, columns BLOB, previews BLOB)",
    )


def _to_format_2(connection: sqlite3.Connection, index: Index) -> None:
    """Format 1 kept a step's samples apart, in a part for each file. Format 2 has one list."""
    packed = "columns BLOB NOT NULL, previews BLOB NOT NULL"
    _create(
        connection,
        "samples (step INTEGER NOT NULL, first_row INTEGER NOT NULL, min_index INTEGER, "
        f"max_index INTEGER, min_group INTEGER, max_group INTEGER, {packed})",
        f"replaced (step INTEGER NOT NULL, attempt INTEGER NOT NULL, {packed})",
        f"part_rows (part INTEGER PRIMARY KEY, {packed})",
        "former_ids (step INTEGER, revision INTEGER, ids BLOB NOT NULL, "
        "PRIMARY KEY (step, revision))",
        "reading (name TEXT NOT NULL, since REAL NOT NULL)",
    )
    connection.execute(
        "CREATE INDEX samples_by_step ON samples "
        "(step, first_row, min_index, max_index, min_group, max_group)"
    )
    connection.execute("CREATE INDEX replaced_by_step ON replaced (step)")
    try:
        with as_damage():
            _Format1(connection, index).convert()
    except KeyError as error:
        raise sqlite3.DatabaseError(f"a record names the missing record {error}") from None
    connection.execute("DROP TABLE chunks")


class _Format1:
    """Reads the records of format 1, and saves them as they are today."""

    NUMBERS = (
        *(("index", "<i8"), ("index_is_hash", "|b1"), ("turns", "<i8")),
        *(("response_length", "<i8"), ("reward", "<f8"), ("offset", "<i8")),
        *(("length", "<i8"), ("leaf", "<i4"), ("digest", "<u8")),
    )

    def __init__(self, connection: sqlite3.Connection, index: Index) -> None:
        self._connection, self._index = connection, index
        self._files = {old["id"]: self._file(old) for old in self._records("files")}

    def convert(self) -> None:
        parts: dict[tuple[object, ...], list[Old]] = defaultdict(list)
        for part in self._records("parts"):
            parts[self._files[part["file"]].run, part["split"], part["step"]].append(part)
        self._connection.execute("DELETE FROM parts")
        starts: dict[int, dict[int, int]] = defaultdict(dict)
        for old in self._records("steps"):
            self._step(old, parts[old["run"], old["split"], old["step"]])
            if old["split"] == "train" and old["attempt"] > 1:
                lowest = starts[old["run"]].setdefault(old["attempt"], old["step"])
                starts[old["run"]][old["attempt"]] = min(lowest, old["step"])
        for part in (part for same_step in parts.values() for part in same_step):
            self._keep_unmerged(part)
        for old in self._records("runs"):
            resumes = [
                {"attempt": a, "step": step} for a, step in sorted(starts[old["id"]].items())
            ]
            added = {"priority": int(old["has_torch"]), "resumes": resumes}
            self._index.save(msgspec.convert(old | added, RunRecord))
        for file in self._files.values():
            self._index.save(file)

    def _records(self, table: str) -> list[Old]:
        rows = self._connection.execute(f"SELECT record FROM {table} ORDER BY id")
        return [json.loads(text) for (text,) in rows]

    @staticmethod
    def _file(old: Old) -> File:
        pending = {"it is empty": "empty", "its last line is not finished": "torn"}
        if old["condition"] == "pending":
            old["condition"] = pending.get(old["note"], "incomplete")
        added = {"reading": old["settings"], "bad_rows_now": old["bad_rows"]}
        return msgspec.convert(old | added, File)

    def _step(self, old: Old, parts: list[Old]) -> None:
        if not old["edition"]:
            self._connection.execute("DELETE FROM steps WHERE id = ?", (old["id"],))
            return
        live = [part for part in parts if part["state"] == "live"]
        live.sort(key=lambda part: self._files[part["file"]].key)
        is_torch = self._files[live[0]["file"]].path.lower().endswith((".pt", ".pth"))
        added = {
            "version": old["edition"],
            "uncounted": {"": old["uncounted"]} if old["uncounted"] else {},
            "reading": live[0]["settings"],
            "priority": int(is_torch),
            "can_grow": not is_torch,
            "found_at": min(part["gained_at"] for part in live),
            "started_at": min(part["gained_at"] for part in live),
            "gained_at": max(part["gained_at"] for part in live),
        }
        step = msgspec.convert(old | added, Step)
        # Rows beyond `counted` were read but not summarised yet, and become a part again.
        tables = [self._rows(part).take(slice(part["counted"])) for part in live]
        for part, table in zip(live, tables, strict=True):
            file, offsets = self._files[part["file"]], table.numbers["offset"].tolist()
            file.dumped_at = max(file.dumped_at, part["dumped_at"])
            file.indexed_rows += len(table)
            file.held_rows += len(table) * (part["generation"] == file.generation)
            if offsets:
                place = (len(offsets), offsets[0], offsets[-1])
                step.sources.append(Source(file.id, part["generation"], *place))
        self._index.set_samples(step, StepSamples(SampleTable.joined(tables)))
        self._index.save(step)

    def _keep_unmerged(self, old: Old) -> None:
        is_live = old["state"] == "live"
        first = old["counted"] if is_live else 0
        if old["state"] == "beaten" or (is_live and old["count"] == first and old["labelled"]):
            return
        table = self._rows(old).take(slice(first, None))
        part = Part(
            id=old["id"],
            file=old["file"],
            split=old["split"],
            step=old["step"],
            count=len(table),
            cause=Cause.APPENDED if is_live else Cause.REREAD if old["refresh"] else Cause.CHANGED,
            stamp=Stamp(old["gained_at"], int(old["dumped_at"] * 1e9)),
            read_at=old["gained_at"],
        )
        self._index.add_part(part, table)

    def _rows(self, part: Old) -> SampleTable:
        tables = []
        for columns, previews in self._connection.execute(
            "SELECT columns, previews FROM chunks WHERE part = ? ORDER BY first_row", (part["id"],)
        ):
            numbers, coded = decode_table(list(self.NUMBERS), *msgspec.msgpack.decode(columns))
            numbers["file"], numbers["generation"] = part["file"], part["generation"]
            tables.append(SampleTable(numbers, coded, msgspec.msgpack.decode(previews)))
        return SampleTable.joined(tables)


_MIGRATIONS = (_to_format_1, _to_format_2)
FORMAT_VERSION = len(_MIGRATIONS)
