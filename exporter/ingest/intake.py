"""Has the queued files read, and stores what comes of each: rows, or why there are none."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from exporter import storage
from exporter.errors import DumpError, Fault, Incomplete, NotADump, RepeatedBatch, Unreadable
from exporter.formats.format import Empty
from exporter.formats.registry import format_of
from exporter.ingest.changes import ReadQueue, Task
from exporter.ingest.pool import WorkerCrashed
from exporter.ledger.batch import EVERYTHING, Batch, Job, Origin
from exporter.ledger.catalog import MOST_RUNS, Catalog
from exporter.ledger.records import Condition, File, Stamp
from exporter.ledger.roots import Root
from exporter.ledger.run import Address, Run
from exporter.ledger.waiting import Gatekeeper, ScanState, add_part, discard_parts, withdraw
from exporter.storage.store import Signature, is_recent
from exporter.text import kind_of
from exporter.trainers.layout import LooksLikeADump

log = logging.getLogger(__name__)

Batches = Generator[Batch, None, None]

TORN = "its last line is not finished"
BAD_ROWS_LOGGED = 10
SECONDS_BETWEEN_LIKE_WARNINGS = 3600
FEW_FAILURES = 3
MOST_STORAGE_FAILURES = 8
LONGEST_BACK_OFF = 300
LATELY_ROWS = 1000
# Small files go to a worker together, since the way there and back costs more than reading one.
FILES_IN_A_BUNDLE = 64
BYTES_IN_A_BUNDLE = 2 << 20
# Small files share a transaction. Queries wait for it, so it stays short.
BATCHES_IN_A_COMMIT = 64
ROWS_IN_A_COMMIT = 8192


class Reader(NamedTuple):
    """Reads files, usually in worker processes."""

    start: Callable[[Sequence[Job]], Batches]
    """The batches of one file after another, up to the first error."""
    has_room: Callable[[], bool] = lambda: False
    """Whether more files can be started while the earlier ones are being read."""


@dataclass
class _Read:
    task: Task
    job: Job
    only_settings_changed: bool
    unsure: bool
    reported: tuple[Condition, str | None] | None
    """What was known of the file before, and is no news."""
    is_refused: bool = False


class _Bundle(NamedTuple):
    reads: deque[_Read]
    batches: Batches


class Intake:
    """Reads several files at once, but stores them in the order of the queue."""

    def __init__(self, catalog: Catalog, root: Root, queue: ReadQueue, reader: Reader) -> None:
        self._catalog, self._root, self._queue, self._reader = catalog, root, queue, reader
        self._clock, self.gatekeeper = catalog.clock, Gatekeeper(catalog.config)
        self._results: list[tuple[_Read, Batch | DumpError]] = []
        self._rows = 0
        self._finished: list[Task] = []
        self._warned: dict[str, tuple[int, float]] = {}

    def read_for(self, seconds: float, scan: ScanState) -> list[Task]:
        """Works on the queue for about so long, and returns the tasks that were tried."""
        until, bundles = time.monotonic() + seconds, _bundled(self._queue.due(self._clock()))
        started: deque[_Bundle] = deque()
        tried: list[Task] = []
        self._results, self._finished = [], []
        try:
            while True:
                while (not started or self._reader.has_room()) and time.monotonic() < until:
                    if (tasks := next(bundles, None)) is None:
                        break
                    started.append(self._start(deque(self._plan(t, scan.final) for t in tasks)))
                if not started:
                    break
                # Only now, so that no worker is idle meanwhile.
                self._commit_if_full(scan)
                (reads, batches), is_whole = started[0], True
                while reads and is_whole:
                    tried.append(reads[0].task)
                    is_whole = self._take(reads, batches, scan)
                started.popleft().batches.close()
                started.extendleft([self._start(reads)] if reads else [])
            self._commit(scan)
        finally:
            for bundle in started:
                bundle.batches.close()
        return tried

    def has_stayed_empty(self, file: File) -> bool:
        waited = self._clock() - file.changed_at
        return file.condition == Condition.EMPTY and waited >= self._catalog.config.settle

    def give_up_waiting(self, file: File) -> None:
        """For an unfinished file that has stopped changing."""
        if file.condition == Condition.TORN:
            self._warn(file, f"{file.note}")
            file.condition, file.bad_rows = (
                Condition.READ,
                max(file.bad_rows, file.bad_rows_now + 1),
            )
        else:
            self._warn(file, f"not read: {file.note}")
            file.condition = Condition.UNREADABLE
        self._catalog.save_file(file)

    def _warn(self, file: File, cause: str) -> None:
        """Thousands of files can have one fault. The first speaks for them, and pages list them."""
        kind, now = kind_of(cause), self._clock()
        speaker, since = self._warned.get(kind, (file.id, now))
        if speaker == file.id or now - since > SECONDS_BETWEEN_LIKE_WARNINGS:
            self._warned[kind] = file.id, now
            log.warning("%s: %s", file.path, cause)

    def _start(self, reads: deque[_Read]) -> _Bundle:
        return _Bundle(reads, self._reader.start([read.job for read in reads]))

    def _plan(self, task: Task, final: bool) -> _Read:
        catalog = self._catalog
        job = Job(task.found.path, catalog.config.reading, self._root.split, at_rest=final)
        unchanged = was_read = settings_changed = False
        reported = None
        with catalog.lock:
            if file := catalog.files.get(task.key):
                unchanged = file.signature == task.found.signature
                reported = file.condition, file.note
                settings_changed = file.generation > 0 and file.reading != catalog.reading
                was_read = file.condition == Condition.READ and not file.recheck
                # Rows that still wait are no old work yet, so the new reading comes after them.
                if settings_changed and file.run and catalog.runs[file.run].parts_of(file):
                    settings_changed = False
                # An empty step would otherwise keep the place that the old reading gave it.
                is_empty = not (task.found.signature[0] or file.indexed_rows)
                job = replace(
                    job,
                    origin=None if settings_changed and is_empty else file.origin,
                    bookmark=catalog.index.bookmark(file) or None,
                    anew=settings_changed,
                    at_rest=final or (unchanged and self.has_stayed_empty(file)),
                )
        unsure = is_recent(task.found.signature[2]) and not final
        only_settings = settings_changed and unchanged and was_read
        return _Read(task, job, only_settings, unsure, reported)

    def _take(self, reads: deque[_Read], batches: Batches, scan: ScanState) -> bool:
        """Takes the first file's batches. False if it broke off, so that no other's can follow."""
        read, is_whole = reads.popleft(), False
        try:
            for batch in batches:
                self._keep(read, batch, scan)
                is_whole = batch.is_last
                # After its last file the bundle runs out, which frees the worker.
                if (is_whole and reads) or (read.is_refused and not is_whole):
                    break
        except FileNotFoundError:
            pass  # The next scan tells whether it is gone for good.
        except (DumpError, OSError, WorkerCrashed) as error:
            if reads and isinstance(error, Fault | TimeoutError | WorkerCrashed):
                # A worker reads ahead, so any of these files may be the cause.
                for each in (read, *reads):
                    each.task.is_read_alone = True
                reads.clear()
                return False
            if isinstance(error, DumpError):
                self._results = [result for result in self._results if result[0] is not read]
                self._results.append((read, error))
            elif not self._gives_up(read, error, scan.final):
                return False
        self._finished.append(read.task)
        return is_whole

    def _keep(self, read: _Read, batch: Batch, scan: ScanState) -> None:
        file = self._catalog.files.get(read.task.key)
        is_new = file is None or file.run is None
        if is_new and not self._catalog.known_run(self._root, read.task.found.path, batch.origin):
            self._commit(scan)
            self._follow_move(read.task, batch)
            self._results.append((read, batch))
            self._commit(scan)
            return
        self._results.append((read, batch))
        self._rows += sum(piece.rows for piece in batch.pieces)
        if not batch.is_last:
            self._commit_if_full(scan)

    def _commit_if_full(self, scan: ScanState) -> None:
        if len(self._results) >= BATCHES_IN_A_COMMIT or self._rows >= ROWS_IN_A_COMMIT:
            self._commit(scan)

    def _gives_up(self, read: _Read, error: OSError | WorkerCrashed, final: bool) -> bool:
        """For a read that failed through no fault in the file's content."""
        task, crashed = read.task, isinstance(error, WorkerCrashed)
        cause = str(getattr(error, "strerror", None) or error)
        self._queue.note_failure(task)
        hopeless = task.failures >= (FEW_FAILURES if crashed or final else MOST_STORAGE_FAILURES)
        task.storage_failed = not crashed and not hopeless
        if hopeless:
            read.unsure = False
            self._results.append((read, Unreadable(cause)))
        elif task.failures == 1:
            log.warning("%s: %s; trying again", task.found.path, cause)
        if not final:
            task.not_before = self._clock() + min(2 ** (task.failures - 1), LONGEST_BACK_OFF)
        # Storage can mend without the file changing; a file that kills workers cannot.
        return hopeless and (crashed or final)

    def _commit(self, scan: ScanState) -> None:
        results, self._results, self._rows = self._results, [], 0
        touched: dict[tuple[Run, Address], None] = {}
        if results:
            with self._catalog.change():
                for read, result in results:
                    if isinstance(result, Batch) and not read.is_refused:
                        try:
                            run = self._add(read, result)
                            touched |= {(run, (p.split, p.step)): None for p in result.pieces}
                        except Unreadable as error:
                            self._refuse(read, error, scan.final)
                    elif isinstance(result, DumpError):
                        self._refuse(read, result, scan.final)
                for run, address in touched:
                    self.gatekeeper.admit_if_new(run, address, scan)
        while self._finished:
            self._queue.remove(self._finished.pop())

    def _add(self, read: _Read, batch: Batch) -> Run:
        catalog, now = self._catalog, self._clock()
        file = catalog.file_at(self._root, read.task.key, read.task.found.path)
        catalog.note_new_place(self._root, file, batch.origin)
        is_known = file.run is not None or catalog.known_run(self._root, file.path, batch.origin)
        if not (is_known or catalog.has_room()):
            raise Unreadable(f"the index holds {MOST_RUNS:,} runs, which is the limit")
        run = catalog.run_of(self._root, file, batch.origin)
        if file.yields_to and not batch.from_start and not catalog.index.bookmark(file):
            return run  # Since this read began, it was found that the file must be read anew.
        # A step that has stayed empty has waited its time already.
        rows = sum(piece.rows for piece in batch.pieces)
        read_at = file.changed_at if file.condition == Condition.EMPTY and not rows else now
        stamp, note_before = Stamp(read.task.found_at, batch.signature.mtime_ns), file.note
        if batch.from_start or file.condition != Condition.READ or file.note == TORN:
            file.note = None
        if batch.from_start:
            earlier = (part.stamp.found_at for part in discard_parts(run, file))
            stamp = stamp._replace(found_at=min(earlier, default=stamp.found_at))
            self._begin(read, run, file, batch)
        file.note, file.condition, file.half_read = file.note or batch.note, Condition.READ, True
        file.written_at = max(file.written_at, stamp.mtime_ns / 1e9)
        run.record.written_at = max(run.record.written_at, file.written_at)
        _note_trainer(run, file, batch.origin, bool(rows))
        hidden = run.superseded[batch.origin.split or "train"]
        if not (batch.pieces or file.is_log) and (step := hidden.get(batch.origin.step or 0)):
            step.seen_at = file.written_at  # It has been written again, with the same rows.
            run.sketched(step)
            run.save(step)
        for piece in batch.pieces:
            add_part(run, file, piece, stamp, read_at).is_sound = batch.is_sound
        catalog.index.set_bookmark(file, batch.bookmark)
        _note_bad_rows(
            file, batch.bad_rows, rows, None if read.only_settings_changed else self._warn
        )
        if file.signature != batch.signature:
            file.changed_at = now
        file.signature, file.recheck = batch.signature, batch.unsure or not batch.is_last
        if batch.is_last:
            if file.known_to:
                withdraw(run, file, now, file.known_to)
            file.known_to, file.half_read = 0, False
        if batch.torn:
            file.condition, file.note = Condition.TORN, TORN
        elif file.note and file.note != note_before:
            self._warn(file, f"{file.note}")
        catalog.save_file(file)
        return run

    def _begin(self, read: _Read, run: Run, file: File, batch: Batch) -> None:
        """The file is read from its start."""
        changed_at, last_dump_at = run.record.reading_changed
        mtime, ctime = batch.signature.mtime_ns / 1e9, batch.signature.ctime_ns / 1e9
        # If only the new reading takes it for a dump, it is old work too.
        was_passed_over = not file.generation and ctime < changed_at and mtime < last_dump_at
        is_old_work = read.only_settings_changed or was_passed_over
        file.known_to = EVERYTHING if is_old_work else batch.known_to
        if not (file.known_to and file.generation):
            if file.generation and mtime <= file.written_at:
                # Its time has been set back, but it was seen to change after all else.
                file.written_at = math.nextafter(
                    max(file.written_at, run.record.written_at), math.inf
                )
            file.generation, file.held_rows = file.generation + 1, 0
            run.reread_copies_of(file)
        file.reading = file.tried_with = self._catalog.reading
        file.bad_rows_now, file.bad_rows_lately = 0, 0

    def _refuse(self, read: _Read, error: DumpError, final: bool) -> None:
        catalog, found = self._catalog, read.task.found
        file = catalog.file_at(self._root, read.task.key, found.path)
        read.is_refused = True
        if file.half_read and file.run is not None:
            # What came before the fault cannot be trusted: a checksum stands at the end.
            discard_parts(catalog.runs[file.run], file)
            catalog.index.set_bookmark(file, b"")
        if not found.signature[0]:
            self._note_emptied_log(file)
        if isinstance(error, RepeatedBatch):
            file.repeated_at = found.signature[1] / 1e9
        was_withdrawn = self._withdraw_if_no_dump(file, error, found.signature[0])
        if file.signature != found.signature:
            file.changed_at = self._clock()
        file.signature, file.recheck = Signature(*found.signature), read.unsure
        file.tried_with, file.half_read, file.note = catalog.reading, False, str(error)
        was_no_dump = file.run is None or not found.signature[0] or read.only_settings_changed
        was_no_dump |= was_withdrawn
        if isinstance(error, Empty):
            file.condition = Condition.EMPTY
        elif isinstance(error, Incomplete) and not final:
            file.condition = Condition.INCOMPLETE
        elif isinstance(error, NotADump) and was_no_dump:
            file.condition = Condition.IGNORED
            file.note = file.note if isinstance(error, LooksLikeADump) else None
            log.debug("%s: no dump: %s", file.path, error)
        else:
            file.condition = Condition.UNREADABLE
        is_news = (file.condition, file.note) != read.reported
        if is_news and file.note and not file.condition.is_pending:
            self._warn(file, f"not read: {file.note}")
        catalog.save_file(file)

    def _note_emptied_log(self, file: File) -> None:
        """Its rows may be in a rotated copy now, and it may never gain another to show that."""
        run = self._catalog.runs.get(file.run or 0)
        if run and file.is_log and file.held_rows and not run.parts_of(file):
            file.generation, file.held_rows = file.generation + 1, 0
            run.index.set_bookmark(file, b"")
            run.reread_copies_of(file)

    def _withdraw_if_no_dump(self, file: File, error: DumpError, size: int) -> bool:
        """Only if the file is known to be none. One that is emptied or in doubt keeps its rows."""
        catalog = self._catalog
        is_sure = isinstance(error, NotADump) and not isinstance(error, LooksLikeADump)
        if file.run is None or not (is_sure and size):
            return False
        has_its_rows = file.condition in (Condition.READ, Condition.TORN) and (
            file.signature is not None and size >= file.signature.size
        )
        if file.reading != catalog.reading and has_its_rows:
            catalog.withdraw(file)
        elif not file.is_log:
            if catalog.withdraw(file, by_new_reading=False):
                log.warning("%s: no longer a dump, so its rows leave the run: %s", file.path, error)
        elif file.held_rows:
            return False  # A log that was rotated can begin with lines that are no samples.
        return True

    def _follow_move(self, task: Task, batch: Batch) -> None:
        """A run has moved if its old folder has lost a dump that the new folder has."""
        catalog, path = self._catalog, task.found.path
        with catalog.lock:
            candidates = list(catalog.runs_that_had(os.path.basename(task.key), batch))
        for run, old_path in candidates:
            # Outside the lock, since the old folder may be on storage that hangs.
            is_left = not storage.is_file(old_path) or storage.real(old_path) == storage.real(path)
            is_renamed = not run.roots and self._root.name in (run.record.name, run.record.alias)
            if is_left or (self._root.name and is_renamed):
                with catalog.change():
                    catalog.move(catalog.runs[run.record.id], self._root, path, batch.origin)
                return


def _bundled(tasks: Iterator[Task]) -> Iterator[list[Task]]:
    bundle: list[Task] = []
    size = 0.0
    for task in tasks:
        size += (own := math.inf if task.is_read_alone else task.found.signature[0])
        if bundle and (len(bundle) == FILES_IN_A_BUNDLE or size > BYTES_IN_A_BUNDLE):
            yield bundle
            bundle, size = [], own
        bundle.append(task)
    if bundle:
        yield bundle


def _note_trainer(run: Run, file: File, origin: Origin, has_rows: bool) -> None:
    record, priority = run.record, format_of(file.path).priority
    if has_rows and priority >= record.priority and record.layout != origin.layout:
        record.layout, record.trainer = origin.layout, origin.trainer
        run.save(record)
    if priority > record.priority:
        record.priority = priority
        run.save(record)


def _note_bad_rows(
    file: File, bad_rows: list[str], good: int, warn: Callable[[File, str], None] | None
) -> None:
    """A file that is read again has its bad rows again, and they are no news."""
    known = max(file.bad_rows - file.bad_rows_now, 0)
    file.bad_rows_now += len(bad_rows)
    weight = LATELY_ROWS / (LATELY_ROWS + good)
    file.bad_rows_lately = (file.bad_rows_lately + len(bad_rows)) * weight
    if not warn or not (news := bad_rows[known:]):
        return
    shown = news[: BAD_ROWS_LOGGED - len(file.first_bad_rows)]
    for bad_row in shown:
        warn(file, f"skipped {bad_row}")
    if len(news) > len(shown) and file.bad_rows <= BAD_ROWS_LOGGED:
        warn(file, "further bad rows are counted but not logged")
    file.first_bad_rows += shown
    file.bad_rows += len(news)
