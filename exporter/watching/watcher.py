"""Watches one PATH. Events, the timed rescan, `report` and the tests all come through `turn`."""

import time
from collections.abc import Iterable

from exporter.index.records import File
from exporter.runs.catalog import Catalog
from exporter.runs.roots import Root
from exporter.runs.run import Run
from exporter.runs.settling import Look, settle
from exporter.runs.snapshots import SnapshotStore
from exporter.watching.health import HealthKeeper
from exporter.watching.intake import EMPTY, TORN, Intake, Read
from exporter.watching.retries import attempt
from exporter.watching.scanner import Claims, Found
from exporter.watching.survey import Survey
from exporter.watching.tasks import Tasks
from exporter.watching.warm import WarmFiles

# A backlog is read in spells, between which new steps are noticed and the metrics updated.
READING_SPELL = 0.5


class Watcher:
    def __init__(
        self, root: Root, catalog: Catalog, snapshots: SnapshotStore, read: Read, claims: Claims
    ) -> None:
        self.root, self.tasks = root, Tasks()
        self.survey = Survey(catalog, root, claims, self.tasks)
        self._catalog, self._snapshots, self._clock = catalog, snapshots, snapshots.clock
        self._intake = Intake(catalog, root, read, snapshots.clock)
        self._warm = WarmFiles(catalog, root)
        self._health = HealthKeeper(root, catalog, snapshots, self.survey, self.tasks)

    def turn(self, *, scan: bool = True, hints: Iterable[str] = (), final: bool = False) -> bool:
        """Look, read for a while, settle and publish. True if there is more to read right away."""
        now = self._clock()
        scan = scan or not self._glance_is_enough(now, hints)
        changed = scan and self.survey.scan()
        changed |= self._review_pending(now, final)
        changed |= self._read(final)
        if scan or changed:
            self.survey.note_finished()
        if changed:
            self._health.recount()
        more = bool(self.tasks.due(self._clock()))
        final = final and not more
        self._settle(Look(now, self._is_read, self.tasks.unfinished_scan(), final))
        ready = final or self._health.is_ready(now)
        self._publish(ready, final)
        self._health.report(ready=ready)
        if scan:
            self._health.note_scan(now)
        return more

    def _glance_is_enough(self, now: float, hints: Iterable[str]) -> bool:
        warm = [] if self.survey.missing else self._warm.at(now, self._health.pending)
        return self.survey.has_scanned and self.survey.glance(warm, hints)

    def _review_pending(self, now: float, final: bool) -> bool:
        """Deals with the unfinished files that have stopped changing."""
        catalog, changed = self._catalog, False
        for key in self._health.pending - self.tasks.by_key.keys():
            file = catalog.files.get(key)
            if not (file and file.signature and file.condition == "pending"):
                continue
            if self.survey.cannot_see(file):
                continue
            if self._intake.has_stayed_empty(file):
                again = Found(file.path, file.signature)
                self.tasks.add([(key, again, file)], next(catalog.later_scans))
            elif file.note != EMPTY and (
                final or now - file.changed_at >= catalog.config.incomplete_after
            ):
                with catalog.change():
                    self._intake.give_up_waiting(file)
                changed = True
        return changed

    def _read(self, final: bool) -> bool:
        began, reads = time.monotonic(), 0
        self._health.report()
        for task in self.tasks.due(self._clock()):
            if attempt(self._intake, task, final):
                del self.tasks.by_key[task.key]
                self._warm.note_read(task.key, self._clock())
            reads += 1
            if time.monotonic() - began > READING_SPELL:
                break
        if reads:
            self._health.note_reads(reads, time.monotonic() - began)
        return bool(reads)

    def _is_read(self, file: File) -> bool:
        return (
            file.root == self.root.path
            and file.key not in self.tasks.by_key
            and not self.survey.cannot_see(file)
            and (file.condition != "pending" or file.note == TORN)
        )

    def _settle(self, look: Look) -> None:
        with self._catalog.change():
            for run in self._catalog.runs_under(self.root):
                settle(run, look, self._catalog.config)

    def _publish(self, ready: bool, final: bool) -> None:
        unread = {task.folder + "/" for task in self.tasks.untried()}

        def has_no_backlog(run: Run) -> bool:
            others = (self._snapshots.health[path] for path in run.roots - {self.root.path})
            if not ready or not (final or all(health.ready for health in others)):
                return False
            return not any(folder.startswith(run.record.folder + "/") for folder in unread)

        with self._catalog.change():
            published = self._snapshots.publish(
                self._catalog.runs_under(self.root), has_no_backlog, final
            )
        if published:
            self._snapshots.on_change()
