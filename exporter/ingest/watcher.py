"""Watches one PATH. Events, the timed rescan, `report` and the tests all come through `turn`."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from exporter.formats.registry import format_of
from exporter.ingest.changes import ChangeFinder, Task
from exporter.ingest.intake import FEW_FAILURES, Intake, Reader
from exporter.ingest.scanner import Claims
from exporter.ledger.catalog import Catalog
from exporter.ledger.records import Condition, File
from exporter.ledger.roots import PathFault, Root
from exporter.ledger.run import Run
from exporter.ledger.waiting import ScanState, has_new_rows_waiting
from exporter.status.snapshots import SnapshotStore
from exporter.status.state import review_acknowledgements
from exporter.trainers.discovery import FINISHED

log = logging.getLogger(__name__)

# A backlog is read in spells, between which new steps are noticed and the metrics updated.
READING_SPELL = 0.5
ADMITTING_SPELL = 0.1
# Appends through a handle that stays open raise no event that we listen to, so a file that has
# changed is checked on every turn for this long.
WARM_SECONDS = 60
WARM_SECONDS_OF_A_LOG = 3600
MOST_WARM_FILES = 16


class Watcher:
    """Takes what happens under one PATH to the index and on to the snapshots."""

    def __init__(
        self, root: Root, catalog: Catalog, snapshots: SnapshotStore, reader: Reader, claims: Claims
    ) -> None:
        self.root, self._catalog, self._snapshots = root, catalog, snapshots
        self._clock = catalog.clock
        self.changes = ChangeFinder(catalog, root, claims)
        self.queue = self.changes.queue
        self.intake = Intake(catalog, root, self.queue, reader)
        self._warm_until: dict[str, float] = {}
        self._backlog_read_at: float | None = None
        self._told_of_loss: set[tuple[int, int]] = set()
        self._report()

    def turn(self, *, scan: bool = True, hints: Iterable[str] = (), final: bool = False) -> bool:
        """Look, read for a while, admit, settle and publish. True if there is more to do now."""
        now, changes = self._clock(), self.changes
        has_backlog = self._has_due_task()
        scan = scan or not (changes.first_scan_at or changes.requests)
        scan = scan or not changes.check(self._warm_files(now, has_backlog), hints, now)
        if scan:
            changes.scan(now)
            self._report(
                listings=self._snapshots.health[self.root.path].listings + changes.requests
            )
        gave_up = self._review_troubled_files(now, final)
        tried = self._read(now, final)
        if scan or tried or gave_up:
            self._note_finished_runs(now)
            self._note_unreadable_files()
        more = self._has_due_task()
        final = final and not more
        behind = self._admit(self._scan_state(now, final))
        self.queue.puts_off_background = bool(behind)
        backlog = list(filter(has_new_rows_waiting, behind))
        more |= bool(behind)
        ready = (final and not more) or self._is_ready(now, bool(backlog))
        self._publish(ready, final, backlog)
        self._report(ready=ready)
        if scan and self._storage_is_well(now):
            self._report(last_scan_at=now)
            self._apply_retention(now, ready and not more)
        return more

    def _has_due_task(self) -> bool:
        return next(self.queue.due(self._clock()), None) is not None

    def _scan_state(self, now: float, final: bool) -> ScanState:
        def is_read(file: File) -> bool:
            return (
                file.root == self.root.path
                and not self.queue.awaits(file.key)
                and not self.changes.cannot_see(file)
                and file.condition not in (Condition.EMPTY, Condition.INCOMPLETE)
            )

        # A bucket is looked at only by scans, so only one of those can show that a step is over.
        at = self.changes.last_scan_at if self.changes.scanner.store.is_remote else now
        return ScanState(at, is_read, self.queue.unread_since(), final)

    def _warm_files(self, now: float, has_backlog: bool) -> list[File]:
        """A step must not settle before its files' sizes have been checked again."""
        catalog = self._catalog
        self._warm_until = {key: until for key, until in self._warm_until.items() if until > now}
        if self.changes.fault:
            return []
        with catalog.lock:
            files = [catalog.files.get(key) for key in self._warm_until]
            files += [f for f in catalog.troubled_files() if f.condition.is_pending or f.recheck]
            for run in catalog.runs_under(self.root):
                held = (source.file for step in run.unsettled.values() for source in step.sources)
                waiting = (part.file for parts in run.waiting.values() for part in parts)
                # A backlog's files have only just been looked at, and there can be thousands.
                numbers = islice(chain(held, waiting), 256 if has_backlog else None)
                files += [run.files[number] for number in numbers]
        return [
            f for f in files if f and f.root == self.root.path and f.condition != Condition.GONE
        ]

    def _own_troubled_files(self) -> list[File]:
        return [file for file in self._catalog.troubled_files() if file.root == self.root.path]

    def _review_troubled_files(self, now: float, final: bool) -> bool:
        """Deals with the files that have stopped changing. True if it gave up waiting for one."""
        catalog, gave_up = self._catalog, False
        for file in self._own_troubled_files():
            if file.key in self.queue.tasks or self.changes.cannot_see(file):
                continue
            waited = now - file.changed_at
            if self.intake.has_stayed_empty(file):
                self.changes.read_again(file, now)
            elif file.condition in (Condition.TORN, Condition.INCOMPLETE):
                if final or waited >= catalog.config.incomplete_after:
                    with catalog.change():
                        self.intake.give_up_waiting(catalog.files[file.key])
                    gave_up = True
            elif (loss := file.loss) and waited >= catalog.config.incomplete_after:
                if (file.id, file.generation) not in self._told_of_loss:
                    log.warning("%s: %s", file.path, loss)
                self._told_of_loss.add((file.id, file.generation))
        return gave_up

    def _read(self, now: float, final: bool) -> list[Task]:
        if not self.queue.tasks:
            return []
        began = time.monotonic()
        self._report()
        tried = self.intake.read_for(READING_SPELL, self._scan_state(now, final))
        for task in tried:
            self._keep_warm(task)
        if tried:
            before, seconds = self._snapshots.health[self.root.path], time.monotonic() - began
            self._report(
                reads=before.reads + len(tried), read_seconds=before.read_seconds + seconds
            )
        return tried

    def _keep_warm(self, task: Task) -> None:
        file = self._catalog.files.get(task.key)
        if file is None or file.signature is None:
            return
        may_grow = format_of(file.path).can_grow and (file.run or not file.signature.size)
        warm_for = WARM_SECONDS_OF_A_LOG if file.is_log else WARM_SECONDS
        if (may_grow or file.recheck) and time.time() - file.signature.ctime_ns / 1e9 < warm_for:
            self._warm_until[file.key] = self._clock() + warm_for
            if len(self._warm_until) > MOST_WARM_FILES:
                del self._warm_until[min(self._warm_until, key=self._warm_until.__getitem__)]

    def _note_finished_runs(self, now: float) -> None:
        listing = self.changes.scanner.listing
        for run in self._catalog.runs_under(self.root):
            finished_at: float | None
            try:
                finished_at = listing.stat(f"{run.record.folder}/{FINISHED}").st_mtime_ns / 1e9
            except OSError:
                finished_at = run.record.withdrawn_at if run.is_abandoned else None
            is_missing = not (self.changes.fault or self.changes.scanner.exists(run.record.folder))
            missing_since = (run.missing_since or now) if is_missing else None
            if is_missing and not run.missing_since:
                log.warning("run %s: its folder %s has gone", run.record.name, run.record.folder)
            if (finished_at, missing_since) != (run.finished_at, run.missing_since):
                run.finished_at, run.missing_since, run.changed = finished_at, missing_since, True

    def _note_unreadable_files(self) -> None:
        """A dump that could never be read is of no run, but its run must not look healthy."""
        strays = (f for f in self._own_troubled_files() if f.run is None)
        paths = [file.path for file in strays if file.condition == Condition.UNREADABLE]
        with self._catalog.lock:
            counts = Counter(map(self._catalog.run_around, (*paths, *self.changes.failures)))
            for run in self._catalog.runs_under(self.root):
                run.unreadable_nearby[self.root.path] = counts[run]

    def _admit(self, scan: ScanState) -> list[Run]:
        """In short transactions, so that queries get their turn. Returns the unfinished runs."""
        until, advance = time.monotonic() + READING_SPELL, self.intake.gatekeeper.advance
        while True:
            with self._catalog.change():
                spell, runs = (
                    time.monotonic() + ADMITTING_SPELL,
                    self._catalog.runs_under(self.root),
                )
                behind = [run for run in runs if advance(run, scan, spell)]
            if not behind or time.monotonic() > until:
                return behind

    def _is_ready(self, now: float, has_backlog: bool) -> bool:
        """Whether what was on disk at the start has been read and settled."""
        if self._snapshots.health[self.root.path].ready:
            return True
        first_scan_at = self.changes.first_scan_at
        if first_scan_at is None or self.queue.unread_since() <= first_scan_at:
            return False
        retried = (t for t in self.queue.failing.values() if t.found_at == first_scan_at)
        if any(task.failures <= FEW_FAILURES for task in retried) or has_backlog:
            return False
        self._backlog_read_at = self._backlog_read_at or self._clock()
        # A step that is still being written must not keep the exporter unready.
        return now - self._backlog_read_at >= self._catalog.config.settle or not (
            any(file.condition == Condition.EMPTY for file in self._own_troubled_files())
            or any(r.unsettled or r.awaited_rewrites for r in self._catalog.runs_under(self.root))
        )

    def _publish(self, ready: bool, final: bool, behind: list[Run]) -> None:
        catalog, unread = self._catalog, {folder + "/" for folder in self.queue.unread_folders()}

        def has_no_backlog(run: Run) -> bool:
            others = (self._snapshots.health[path] for path in run.roots - {self.root.path})
            if not ready or run in behind or not (final or all(health.ready for health in others)):
                return False
            return not any(folder.startswith(run.record.folder + "/") for folder in unread)

        # Judging a long run takes seconds, and changes nothing that a query looks at.
        with catalog.writing:
            published = self._snapshots.publish(
                catalog.runs_under(self.root), has_no_backlog, final
            )
            published |= self._hide_runs_without_steps()
            if published:
                with catalog.change():
                    pass  # Commits what the verdicts have saved.
        if published:
            review_acknowledgements(self._snapshots)
            self._snapshots.on_change()

    def _hide_runs_without_steps(self) -> bool:
        """A run that has lost all its steps gets no new snapshot. True if there was one."""
        before, runs = self._snapshots.runs, self._catalog.runs
        kept = {number: each for number, each in before.items() if runs[number].has_steps}
        if len(kept) < len(before):
            self._snapshots.runs = kept
        return len(kept) < len(before)

    def _report(self, **changes: Any) -> None:
        files, failures = self._own_troubled_files(), self.changes.failures.values()
        waiting = [f for f in files if f.condition.is_pending and f.key not in self.queue.tasks]
        unreadable = sum(file.condition == Condition.UNREADABLE for file in files)
        self._snapshots.health[self.root.path] = replace(
            self._snapshots.health[self.root.path],
            fault=self.changes.fault,
            pending_files=len(waiting) + len(self.queue.tasks),
            unreadable_files=unreadable + sum(isinstance(e, PermissionError) for e in failures),
            bad_rows=sum(file.bad_rows for file in files),
            **changes,
        )

    def _storage_is_well(self, now: float) -> bool:
        if self.changes.fault in (PathFault.MISSING, PathFault.EMPTIED):
            # It need not exist yet, and may be cleared away once its runs are over.
            runs = self._snapshots.runs.values()
            return all(run.is_retired(now) for run in runs if run.root == self.root.path)
        if self.changes.fault or any(task.storage_failed for task in self.queue.failing.values()):
            return False
        return all(isinstance(error, PermissionError) for error in self.changes.failures.values())

    def _apply_retention(self, now: float, is_idle: bool) -> None:
        retention, snapshots = self._catalog.config.retention, self._snapshots.runs
        if retention is None or not is_idle:
            return

        def is_long_retired(run: Run) -> bool:
            if not run.roots:
                last_dump_at = max(run.last_dump_at("train"), run.last_dump_at("eval"))
                return now - last_dump_at > self._catalog.config.retire_after + retention
            seen = snapshots.get(run.record.id)
            return bool(seen and now - (seen.retires_at or run.finished_at or now) > retention)

        self._catalog.drop_old_samples(is_long_retired)
