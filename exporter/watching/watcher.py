"""Watches one PATH. Events, the timed rescan, `report` and the tests all come through `turn`."""

import logging
import time
from collections import Counter
from collections.abc import Iterable

from exporter.errors import Unreadable
from exporter.index.records import File
from exporter.reading.pool import WorkerCrashed
from exporter.runs.board import Board
from exporter.runs.catalog import FIRST_SCAN, Catalog
from exporter.runs.roots import Root
from exporter.runs.run import Run
from exporter.runs.settling import Look, settle
from exporter.watching.intake import EMPTY, TORN, Intake, Read
from exporter.watching.scanner import Claims, Found
from exporter.watching.survey import Survey
from exporter.watching.tasks import Task, Tasks

log = logging.getLogger(__name__)

# A backlog is read in spells, between which new steps are noticed and the metrics updated.
READING_SPELL = 0.5
MOST_CRASHES = 3
MOST_STORAGE_FAILURES = 8
# Appends through a handle that stays open raise no event that we listen to, so a file that changed
# this recently is looked at on every turn.
WARM_SECONDS = 60
WARM_SECONDS_OF_MANY_STEPS = 3600
MOST_WARM_FILES = 16


class Watcher:
    def __init__(
        self, root: Root, catalog: Catalog, board: Board, read: Read, claims: Claims
    ) -> None:
        self.root, self.tasks = root, Tasks()
        self.survey = Survey(catalog, root, claims, self.tasks)
        self._catalog, self._board, self._clock = catalog, board, board.clock
        self._intake = Intake(catalog, root, read, board.clock)
        self._warm: dict[str, float] = {}
        self._pending: set[str] = set()
        self._conditions: Counter[str] = Counter()
        self._backlog_read_at: float | None = None

    def turn(self, *, scan: bool = True, hints: Iterable[str] = (), final: bool = False) -> bool:
        """Look, read for a while, settle and publish. True if there is more to read right away."""
        now = self._clock()
        scan = (
            scan
            or not self.survey.has_scanned
            or not self.survey.glance(self._warm_files(now), hints)
        )
        changed = self.survey.scan() if scan else False
        changed |= self._review_pending(now, final)
        changed |= self._read(final)
        if scan or changed:
            self.survey.note_finished()
        if changed or self._backlog_read_at is None:
            self._count_files()
        more = bool(self.tasks.due(self._clock()))
        self._settle_and_publish(now, final and not more)
        if scan and self._storage_is_well():
            self._board.report_health(self.root.path, last_scan_at=now)
        return more

    def _warm_files(self, now: float) -> list[File]:
        catalog = self._catalog
        self._warm = {key: until for key, until in self._warm.items() if until > now}
        with catalog.lock:
            files = [catalog.files.get(key) for key in (*self._warm, *self._pending)]
            for run in catalog.runs_under(self.root):
                parts = [part for step in run.unfinished.values() for part in run.parts_at(step)]
                files += [run.files[part.file] for part in (*parts, *run.waiting.values())]
        return [
            file
            for file in files
            if file and file.root == self.root.path and file.condition != "gone"
            if not self.survey.missing
        ]

    def _review_pending(self, now: float, final: bool) -> bool:
        catalog, config = self._catalog, self._catalog.config
        files = [
            f for key in self._pending if (f := catalog.files.get(key)) and f.condition == "pending"
        ]
        changed = False
        for file in files:
            if (
                file.signature is None
                or file.key in self.tasks.by_key
                or self.survey.cannot_see(file)
            ):
                continue
            if self._intake.has_stayed_empty(file):
                again = Found(file.path, file.signature)
                self.tasks.add([(file.key, again, file)], next(catalog.later_scans))
            elif file.note != EMPTY and (final or now - file.changed_at >= config.incomplete_after):
                with catalog.change():
                    self._intake.give_up_waiting(file)
                changed = True
        return changed

    def _read(self, final: bool) -> bool:
        due, began = self.tasks.due(self._clock()), time.monotonic()
        reads = 0
        self._report_pending()
        for task in due:
            self._attempt(task, final)
            reads += 1
            if time.monotonic() - began > READING_SPELL:
                break
        if reads:
            health = self._board.health[self.root.path]
            seconds = health.read_seconds + time.monotonic() - began
            self._board.report_health(
                self.root.path, reads=health.reads + reads, read_seconds=seconds
            )
        return bool(reads)

    def _attempt(self, task: Task, final: bool) -> None:
        try:
            self._intake.take(task, final)
        except FileNotFoundError:
            pass  # The next scan tells whether it is gone for good.
        except (OSError, WorkerCrashed) as error:
            if self._try_later(task, error, final):
                return
        del self.tasks.by_key[task.key]
        if (file := self._catalog.files.get(task.key)) and (not file.is_torch or file.recheck):
            self._keep_warm(file, task)

    def _try_later(self, task: Task, error: OSError | WorkerCrashed, final: bool) -> bool:
        crashed = isinstance(error, WorkerCrashed)
        cause = str(getattr(error, "strerror", None) or error)
        task.failures += 1
        hopeless = task.failures >= (MOST_CRASHES if crashed or final else MOST_STORAGE_FAILURES)
        task.storage_failed = not crashed and not hopeless
        if hopeless:
            self._intake.refuse(task, Unreadable(cause), final)
        elif task.failures == 1:
            log.warning("%s: %s; trying again", task.found.path, cause)
        if not final:
            task.back_off(self._clock())
        # Storage can mend without the file changing; a file that kills workers cannot.
        return not (hopeless and (crashed or final))

    def _keep_warm(self, file: File, task: Task) -> None:
        age = time.time() - task.found.signature[2] / 1e9
        warm_for = WARM_SECONDS_OF_MANY_STEPS if file.has_many_steps else WARM_SECONDS
        if age < warm_for and (file.run is not None or file.recheck or not task.found.signature[0]):
            self._warm.pop(file.key, None)
            self._warm[file.key] = self._clock() + warm_for
            if len(self._warm) > MOST_WARM_FILES:
                del self._warm[min(self._warm, key=self._warm.__getitem__)]

    def _count_files(self) -> None:
        with self._catalog.lock:
            files = [file for file in self._catalog.files.values() if file.root == self.root.path]
        self._pending = {file.key for file in files if file.condition == "pending"}
        self._conditions = Counter(file.condition for file in files)
        bad_rows = sum(file.bad_rows for file in files)
        self._board.report_health(self.root.path, bad_rows=bad_rows)

    def _settle_and_publish(self, now: float, final: bool) -> None:
        catalog, tasks, survey = self._catalog, self.tasks, self.survey

        def is_read(file: File) -> bool:
            return (
                file.root == self.root.path
                and file.key not in tasks.by_key
                and not survey.cannot_see(file)
                and (file.condition != "pending" or file.note == TORN)
            )

        look = Look(now, is_read, tasks.unfinished_scan(), final)
        with catalog.change():
            runs = catalog.runs_under(self.root)
            for run in runs:
                settle(run, look, catalog.config)
        ready = (
            final or self._board.health[self.root.path].ready or self._has_read_backlog(runs, now)
        )
        unread = {task.folder for task in tasks.untried()}

        def may_judge(run: Run) -> bool:
            others_ready = all(
                self._board.health[p].ready for p in run.roots if p != self.root.path
            )
            inside = run.record.folder + "/"
            return (
                ready
                and (others_ready or final)
                and not any(f"{f}/".startswith(inside) for f in unread)
            )

        with catalog.change():
            published = self._board.publish(catalog.runs_under(self.root), may_judge, final)
        if published:
            self._board.on_change()
        denied = sum(isinstance(error, PermissionError) for error in survey.failures.values())
        self._board.report_health(
            self.root.path,
            ready=ready,
            unreadable_files=self._conditions["unreadable"] + denied,
        )
        self._report_pending()

    def _report_pending(self) -> None:
        pending = len(self._pending | self.tasks.by_key.keys())
        self._board.report_health(self.root.path, pending_files=pending)

    def _has_read_backlog(self, runs: list[Run], now: float) -> bool:
        backlog = (t for t in self.tasks.by_key.values() if t.scan == FIRST_SCAN)
        if not self.survey.has_scanned or any(t.failures <= MOST_CRASHES for t in backlog):
            return False
        if self._backlog_read_at is None:
            self._backlog_read_at = self._clock()
        # A step that is still being written must not keep the exporter unready.
        if now - self._backlog_read_at >= self._catalog.config.settle:
            return True
        empty = any(self._catalog.files[key].note == EMPTY for key in self._pending)
        rewriting = (
            p for run in runs for p in run.waiting.values() if p.step in run.steps[p.split]
        )
        return not (empty or any(run.unfinished for run in runs) or any(rewriting))

    def _storage_is_well(self) -> bool:
        survey = self.survey
        if survey.missing:
            # It need not exist yet, and may be cleared away once its runs are over.
            views = self._board.runs.values()
            return all(
                view.is_retired(self._clock()) for view in views if view.root == self.root.path
            )
        if any(task.storage_failed for task in self.tasks.by_key.values()):
            return False
        return all(
            isinstance(e, PermissionError) and p != self.root.path
            for p, e in survey.failures.items()
        )
