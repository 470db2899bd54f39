"""Has one file read, and commits what comes of it: rows, or the reason why there are none."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from exporter.errors import DumpError, Incomplete, NotADump, Unreadable
from exporter.index.records import File
from exporter.layouts.registry import LooksLikeADump
from exporter.reading.identify import Empty
from exporter.reading.job import Batch, Job, Signature, is_recent
from exporter.runs.arrival import Arrival
from exporter.runs.catalog import MOST_RUNS, Catalog
from exporter.runs.roots import Root
from exporter.runs.run import Run
from exporter.watching.tasks import Task

log = logging.getLogger(__name__)

Read = Callable[[Job], Generator[Batch, None, None]]

BAD_ROWS_LOGGED = 10
EMPTY = "it is empty"
TORN = "its last line is not finished"


class Intake:
    def __init__(
        self, catalog: Catalog, root: Root, read: Read, clock: Callable[[], float]
    ) -> None:
        self._catalog, self._root, self._read, self.clock = catalog, root, read, clock

    def take(self, task: Task, final: bool) -> None:
        """Raises what is worth another try: an OSError, or WorkerCrashed."""
        unsure = is_recent(task.found.signature[2])
        job, refreshing = self._job(task, final)
        try:
            with closing(self._read(job)) as pieces:
                for piece in pieces:
                    self._commit(task, piece, refreshing)
        except DumpError as error:
            self.refuse(task, error, final, unsure)

    def refuse(self, task: Task, error: DumpError, final: bool, unsure: bool = False) -> None:
        with self._catalog.change():
            file = self._file(task)
            before = file.condition, file.note
            if file.signature != task.found.signature:
                file.changed_at = self.clock()
            file.signature, file.recheck = Signature(*task.found.signature), unsure and not final
            file.tried_with = self._catalog.settings
            if isinstance(error, Empty):
                file.condition, file.note = "pending", EMPTY
            elif isinstance(error, Incomplete):
                file.condition, file.note = "unreadable" if final else "pending", str(error)
            elif isinstance(error, NotADump) and (file.run is None or not task.found.signature[0]):
                file.condition = "ignored"
                file.note = str(error) if isinstance(error, LooksLikeADump) else None
                log.debug("%s: no dump: %s", file.path, error)
            else:
                file.condition, file.note = "unreadable", str(error)
            if (file.condition, file.note) != before and file.note and file.condition != "pending":
                log.warning("%s: not read: %s", file.path, file.note)

    def has_stayed_empty(self, file: File) -> bool:
        return file.note == EMPTY and self.clock() - file.changed_at >= self._catalog.config.settle

    def give_up_waiting(self, file: File) -> None:
        """For a pending file that has stopped changing."""
        torn = file.note == TORN
        file.condition = "read" if torn else "unreadable"
        file.bad_rows += torn
        self._catalog.index.save(file)
        log.warning("%s: %s%s", file.path, "" if torn else "not read: ", file.note)

    def _file(self, task: Task) -> File:
        return self._catalog.file_at(self._root, task.key, task.found.path)

    def _job(self, task: Task, final: bool) -> tuple[Job, bool]:
        """Also says whether new settings are the only reason to read the file."""
        catalog = self._catalog
        job = Job(task.found.path, catalog.config.reading, self._root.split, at_rest=final)
        with catalog.lock:
            if (file := catalog.files.get(task.key)) is None:
                return job, False
            unchanged = file.signature == task.found.signature
            resumable = file.settings == catalog.settings
            job = replace(
                job,
                origin=file.origin,
                bookmark=catalog.index.bookmark(file) if resumable else None,
                at_rest=final or (unchanged and self.has_stayed_empty(file)),
            )
            was_read = file.condition == "read" and not file.recheck
            return job, unchanged and was_read and not resumable

    def _commit(self, task: Task, piece: Batch, refreshing: bool) -> None:
        catalog = self._catalog
        if not catalog.has_room_for(piece.origin):
            raise Unreadable(f"the index holds {MOST_RUNS:,} runs, which is the limit")
        with catalog.change():
            file = self._file(task)
            run = catalog.run_of(self._root, file, piece.origin)
            note_before, now = file.note, self.clock()
            # A step that has stayed empty has waited its time already.
            seen_at = file.changed_at if note_before == EMPTY and not len(piece.table) else now
            if piece.from_start or file.condition != "read" or note_before == TORN:
                file.note = None
            if piece.from_start:
                file.settings = file.tried_with = catalog.settings
            file.note, file.refreshing = file.note or piece.note, refreshing
            self._note_trainer(run, file, piece)
            Arrival(run, file, piece, task.scan, seen_at).apply()
            catalog.index.set_bookmark(file, piece.bookmark)
            if not refreshing:
                self._note_bad_rows(file, piece.bad_rows)
            if file.signature != piece.signature:
                file.changed_at = now
            file.signature, file.recheck = piece.signature, piece.unsure or not piece.is_last
            file.condition = "read"
            if piece.torn:
                file.condition, file.note = "pending", TORN
            elif file.note and file.note != note_before:
                log.warning("%s: %s", file.path, file.note)

    @staticmethod
    def _note_trainer(run: Run, file: File, piece: Batch) -> None:
        record, origin = run.record, piece.origin
        telling = len(piece.table) > 0 and (file.is_torch or not record.has_torch)
        if telling and record.layout != origin.layout:
            record.layout, record.trainer = origin.layout, origin.trainer
            run.save(record)
        if file.is_torch and not record.has_torch:
            record.has_torch = True
            run.save(record)

    @staticmethod
    def _note_bad_rows(file: File, bad_rows: list[str]) -> None:
        # A file that is copied over is read again, and its bad rows are no news.
        bad_rows = [bad_row for bad_row in bad_rows if bad_row not in file.first_bad_rows]
        shown = bad_rows[: BAD_ROWS_LOGGED - len(file.first_bad_rows)]
        for bad_row in shown:
            log.warning("%s: skipped %s", file.path, bad_row)
        if len(bad_rows) > len(shown) and file.bad_rows <= BAD_ROWS_LOGGED:
            log.warning("%s: further bad rows are counted but not logged", file.path)
        file.first_bad_rows += shown
        file.bad_rows += len(bad_rows)
