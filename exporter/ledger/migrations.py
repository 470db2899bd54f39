"""Opens an index of an older format. Each is read by a class here, and written as today's."""

import json
import logging
import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import zstandard

from exporter.ledger.batch import EVERYTHING
from exporter.ledger.packing import CodedColumns, as_damage, chunks_of, decode_coded
from exporter.ledger.pieces import loose_rows
from exporter.ledger.records import (
    MIGRATED,
    WAS_CURRENT,
    WAS_REPLACED,
    WAS_SUPERSEDED,
    File,
    Moment,
    Part,
    RunRecord,
    Sketch,
    Step,
    version_of,
)
from exporter.ledger.store import SCHEMA, Index
from exporter.signals.old_summaries import converted
from exporter.signals.step import StepSamples
from exporter.signals.table import NO_SAMPLES, SampleTable, blank_numbers

log = logging.getLogger(__name__)

FORMAT_VERSION = 3

Old = dict[str, Any]


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """In one transaction, so that a kill leaves the index as it was. Version 0 is a new index."""
    index = Index(connection)
    with index.transaction():
        found = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        tables = [name for (name,) in found]
        for table in tables:
            connection.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
        for definition in SCHEMA:
            connection.execute(f"CREATE {definition}")
        if version:
            log.info("upgrading the index from format %d to %d", version, FORMAT_VERSION)
            try:
                with as_damage():
                    (_Format1, _Format2)[version - 1](connection, index).convert()
            except KeyError as error:
                raise sqlite3.DatabaseError(f"a record names the missing record {error}") from None
        for table in tables:
            connection.execute(f"DROP TABLE old_{table}")
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


class _Format:
    """Writes what the older formats have in common."""

    def __init__(self, connection: sqlite3.Connection, index: Index) -> None:
        self._sql, self._index = connection.execute, index
        self._waiting_since: dict[int | None, float] = defaultdict(lambda: math.inf)
        self._sql("INSERT INTO bookmarks SELECT * FROM old_bookmarks")

    def _records(self, table: str) -> Iterator[Old]:
        return (json.loads(text) for (text,) in self._sql(f"SELECT record FROM old_{table}"))

    def _save_run(self, old: Old) -> None:
        opening = {"attempt": old["attempt"], "resumes": old["resumes"]}
        self._index.save(msgspec.convert(old | {"opening": opening}, RunRecord))

    def _save_step(self, old: Old, samples: SampleTable, replaced: SampleTable) -> None:
        shown = WAS_SUPERSEDED if old.get("superseded") else WAS_CURRENT
        if shown == WAS_CURRENT and old.get("dumped_at", 0) >= self._waiting_since[old["run"]]:
            shown = old["dumped_at"]  # It may belong to a resume that is yet to be carried out.
        for rows, time in ((samples, shown), (replaced, WAS_REPLACED)):
            numbers = rows.numbers
            place = (numbers[column].astype(np.int64) for column in ("file", "generation"))
            numbers["first_version"], numbers["written_at"] = version_of(*place), time
            numbers["first_offset"] = numbers["offset"]
        added = {"migrated_attempt": old["attempt"], "sources": [s[:3] for s in old["sources"]]}
        step = msgspec.convert(old | added, Step)
        first = Moment(WAS_REPLACED if len(replaced) else shown)
        step.sketch = Sketch(first, [Moment(shown)], size=step.samples)
        step.cuts = [cut for cut in MIGRATED if first.time < cut.time <= shown]
        self._index.set_chunks(step, chunks_of(StepSamples(samples)))
        self._index.set_other_rows(step, replaced)
        for (packed,) in self._sql("SELECT summary FROM old_summaries WHERE step = ?", (step.id,)):
            summary = msgspec.msgpack.decode(packed)
            stats = msgspec.msgpack.encode(converted(summary))
            self._index.set_summary(step, stats, summary["labelled"])
        self._index.save(step)

    def _save_part(self, old: Old, file: File, rows: SampleTable, is_old_work: bool) -> None:
        added = {
            "run": file.run,
            "generation": file.generation,
            "count": len(rows),
            "written_at": old["stamp"][1] / 1e9,
            "known_to": EVERYTHING * is_old_work,
        }
        part = msgspec.convert(old | added, Part)
        self._index.add_part(part, loose_rows(rows))
        if not is_old_work:
            self._waiting_since[file.run] = min(self._waiting_since[file.run], part.written_at)

    @staticmethod
    def _table(
        fields: Sequence[Any], columns: tuple[bytes, CodedColumns], previews: bytes
    ) -> SampleTable:
        stored = np.frombuffer(columns[0], list(map(tuple, fields)))
        known = blank_numbers(len(stored))
        known[[name for name, _ in fields]] = stored
        return SampleTable(known, decode_coded(columns[1]), msgspec.msgpack.decode(previews))


class _Format2(_Format):
    """Stored its guesses about resumes by moving rows from `samples` to `replaced`."""

    def convert(self) -> None:
        self._sql("INSERT INTO reading SELECT * FROM old_reading")
        files = {old["id"]: msgspec.convert(old, File) for old in self._records("files")}
        for file in files.values():
            self._index.save(file)
        for old in self._records("runs"):
            self._save_run(old)
        for old in self._records("parts"):
            rows = self._rows("part_rows WHERE part = ?", old["id"])
            self._save_part(old, files[old["file"]], rows, old["cause"] == "reread")
        for old in self._records("steps"):
            samples = self._rows("samples WHERE step = ? ORDER BY first_row", old["id"])
            replaced = self._rows("replaced WHERE step = ?", old["id"])
            self._save_step({"sources": []} | old, samples, replaced)

    def _rows(self, where: str, number: int) -> SampleTable:
        tables = []
        for packed in self._sql(f"SELECT columns, previews FROM old_{where}", (number,)):
            columns, previews = map(zstandard.decompress, packed)
            fields, numbers, coded = msgspec.msgpack.decode(columns)[:3]
            tables.append(self._table(fields, (numbers, coded), previews))
        return SampleTable.joined(tables)


class _Format1(_Format):
    """Kept a step's samples apart, in a part for each file."""

    FIELDS = (
        *(("index", "<i8"), ("index_is_hash", "|b1"), ("turns", "<i8")),
        *(("response_length", "<i8"), ("reward", "<f8"), ("offset", "<i8")),
        *(("length", "<i8"), ("leaf", "<i4"), ("digest", "<u8")),
    )

    def convert(self) -> None:
        # It named no reading, but it had one, and the next one is a change.
        self._index.note_reading("", 0.0)
        self._files = {old["id"]: self._file(old) for old in self._records("files")}
        parts: dict[tuple[object, ...], list[Old]] = defaultdict(list)
        for part in self._records("parts"):
            parts[self._files[part["file"]].run, part["split"], part["step"]].append(part)
            self._keep_unmerged(part)
        starts: dict[int, dict[int, int]] = defaultdict(dict)
        for old in self._records("steps"):
            if old["edition"]:
                self._step(old, parts[old["run"], old["split"], old["step"]])
            if old["split"] == "train" and old["attempt"] > 1:
                lowest = starts[old["run"]].setdefault(old["attempt"], old["step"])
                starts[old["run"]][old["attempt"]] = min(lowest, old["step"])
        for old in self._records("runs"):
            resumes = [
                {"attempt": a, "step": step} for a, step in sorted(starts[old["id"]].items())
            ]
            self._save_run(old | {"priority": int(old["has_torch"]), "resumes": resumes})
        for file in self._files.values():
            self._index.save(file)

    @staticmethod
    def _file(old: Old) -> File:
        pending = {"it is empty": "empty", "its last line is not finished": "torn"}
        if old["condition"] == "pending":
            old["condition"] = pending.get(old["note"], "incomplete")
        added = {"reading": old["settings"], "bad_rows_now": old["bad_rows"]}
        return msgspec.convert(old | added, File)

    def _step(self, old: Old, parts: list[Old]) -> None:
        live = [part for part in parts if part["state"] == "live"]
        live.sort(key=lambda part: self._files[part["file"]].key)
        is_torch = self._files[live[0]["file"]].path.lower().endswith((".pt", ".pth"))
        # Rows beyond `counted` were read but not summarised yet, and become a part again.
        tables = [self._rows(part).take(slice(part["counted"])) for part in live]
        for part in live:
            file = self._files[part["file"]]
            file.indexed_rows += part["counted"]
            file.held_rows += part["counted"] * (part["generation"] == file.generation)
        added = {
            "version": old["edition"],
            "uncounted": {"": old["uncounted"]} if old["uncounted"] else {},
            "reading": live[0]["settings"],
            "priority": int(is_torch),
            "can_grow": not is_torch,
            "found_at": min(part["gained_at"] for part in live),
            "started_at": min(part["gained_at"] for part in live),
            "gained_at": max(part["gained_at"] for part in live),
            "sources": [(p["file"], p["generation"], p["counted"]) for p in live if p["counted"]],
        }
        self._save_step(old | added, SampleTable.joined(tables), NO_SAMPLES)

    def _keep_unmerged(self, old: Old) -> None:
        is_live = old["state"] == "live"
        first = old["counted"] if is_live else 0
        if old["state"] == "beaten" or (is_live and old["count"] == first and old["labelled"]):
            return
        added = {
            "stamp": (old["gained_at"], int(old["dumped_at"] * 1e9), 0),
            "read_at": old["gained_at"],
        }
        rows = self._rows(old).take(slice(first, None))
        self._save_part(old | added, self._files[old["file"]], rows, old["refresh"] and not is_live)

    def _rows(self, part: Old) -> SampleTable:
        query = "SELECT columns, previews FROM old_chunks WHERE part = ? ORDER BY first_row"
        tables = [
            self._table(self.FIELDS, msgspec.msgpack.decode(columns), previews)
            for columns, previews in self._sql(query, (part["id"],))
        ]
        for table in tables:
            table.numbers["file"], table.numbers["generation"] = part["file"], part["generation"]
        return SampleTable.joined(tables)
