"""Tells the snapshots how one PATH is doing."""

from collections import Counter
from dataclasses import replace
from typing import Any

from exporter.runs.catalog import FIRST_SCAN, Catalog
from exporter.runs.roots import PathFault, Root
from exporter.runs.snapshots import SnapshotStore
from exporter.watching.intake import EMPTY
from exporter.watching.retries import FEW_FAILURES
from exporter.watching.survey import Survey
from exporter.watching.tasks import Tasks


class HealthKeeper:
    def __init__(
        self, root: Root, catalog: Catalog, snapshots: SnapshotStore, survey: Survey, tasks: Tasks
    ) -> None:
        self._root, self._catalog, self._snapshots = root, catalog, snapshots
        self._survey, self._tasks = survey, tasks
        self._conditions: Counter[str] = Counter()
        self._backlog_read_at: float | None = None
        self.pending: set[str] = set()
        """The keys of the files that are unfinished."""
        self.recount()

    def recount(self) -> None:
        with self._catalog.lock:
            files = [file for file in self._catalog.files.values() if file.root == self._root.path]
        self.pending = {file.key for file in files if file.condition == "pending"}
        for run in self._catalog.runs_under(self._root):
            run.unreadable_files = sum(f.condition == "unreadable" for f in run.files.values())
        self._conditions = Counter(file.condition for file in files)
        self.report(bad_rows=sum(file.bad_rows for file in files))

    def note_reads(self, reads: int, seconds: float) -> None:
        before = self._snapshots.health[self._root.path]
        self.report(reads=before.reads + reads, read_seconds=before.read_seconds + seconds)

    def note_scan(self, at: float) -> None:
        if self._storage_is_well(at):
            self.report(last_scan_at=at)

    def report(self, **changes: Any) -> None:
        denied = sum(isinstance(error, PermissionError) for error in self._survey.failures.values())
        path, survey = self._root.path, self._survey
        self._snapshots.health[path] = replace(
            self._snapshots.health[path],
            fault=PathFault.MISSING
            if survey.missing
            else PathFault.UNREADABLE
            if path in survey.failures
            else None,
            pending_files=len(self.pending | self._tasks.by_key.keys()),
            unreadable_files=self._conditions["unreadable"] + denied,
            **changes,
        )

    def is_ready(self, now: float) -> bool:
        """Whether what was on disk at the start has been read and settled."""
        if self._snapshots.health[self._root.path].ready:
            return True
        backlog = (task for task in self._tasks.by_key.values() if task.scan == FIRST_SCAN)
        if not self._survey.has_scanned or any(task.failures <= FEW_FAILURES for task in backlog):
            return False
        if self._backlog_read_at is None:
            self._backlog_read_at = self._snapshots.clock()
        # A step that is still being written must not keep the exporter unready.
        return now - self._backlog_read_at >= self._catalog.config.settle or self._has_settled()

    def _has_settled(self) -> bool:
        with self._catalog.lock:
            runs = self._catalog.runs_under(self._root)
            return not (
                any(self._catalog.files[key].note == EMPTY for key in self.pending)
                or any(run.unfinished for run in runs)
                or any(p.step in run.steps[p.split] for run in runs for p in run.waiting.values())
            )

    def _storage_is_well(self, now: float) -> bool:
        path, failures = self._root.path, self._survey.failures
        if self._survey.missing:
            # It need not exist yet, and may be cleared away once its runs are over.
            return all(
                view.is_retired(now) for view in self._snapshots.runs.values() if view.root == path
            )
        if path in failures or any(task.storage_failed for task in self._tasks.by_key.values()):
            return False
        return all(isinstance(error, PermissionError) for error in failures.values())
