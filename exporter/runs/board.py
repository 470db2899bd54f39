"""The latest views of all runs and PATHs, for whoever asks. Asking never waits for ingest."""

import logging
from collections.abc import Callable
from dataclasses import replace

from exporter.layouts.registry import Layouts
from exporter.runs.catalog import Catalog
from exporter.runs.run import Run
from exporter.runs.viewer import Viewer
from exporter.runs.views import Health, RunView

log = logging.getLogger(__name__)


class Board:
    def __init__(self, catalog: Catalog, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.runs: dict[int, RunView] = {}
        """Replaced as a whole, never changed."""
        self.health = {root.path: Health(last_scan_at=clock()) for root in catalog.roots}
        self.index_writable = True
        self.on_change: Callable[[], object] = lambda: None
        self._catalog = catalog
        self._layouts = Layouts(catalog.config.layouts)
        self._viewers: dict[int, Viewer] = {}
        self._advised: set[int] = set()
        with catalog.change():
            self.publish(
                [run for run in catalog.runs.values() if run.roots], judge=lambda run: False
            )

    @property
    def ready(self) -> bool:
        return all(health.ready for health in self.health.values())

    def named(self, name: str) -> RunView | None:
        return next((view for view in self.runs.values() if view.name == name), None)

    def report_health(self, path: str, **changes: float) -> None:
        self.health[path] = replace(self.health[path], **changes)  # type: ignore[arg-type]

    def publish(self, runs: list[Run], judge: Callable[[Run], bool], final: bool = False) -> bool:
        """Call within a change of the catalog, after whatever is shown here has been committed."""
        now, views = self.clock(), {}
        for run in runs:
            number = run.record.id
            if number not in self._viewers:
                self._viewers[number] = Viewer(self._catalog.config, self._catalog.settings)
            viewer, judged = self._viewers[number], judge(run)
            if run.changed or (judged and viewer.due_at <= now):
                live = all(self.health[root].ready for root in run.roots)
                view = viewer.view(run, now, judge=judged, live=live, final=final)
                run.changed = False
                if view.splits:
                    views[number] = view
                    self._advise(view)
        if views:
            self.runs = self.runs | views
        return bool(views)

    def advice(self, view: RunView) -> str | None:
        """What would supply a stop reason, if the run's latest steps record none."""
        steps = [
            step for split in view.splits.values() for step in split.window if step.stats.samples
        ]
        if not steps or any(step.stats.recorded["stop_reason"] for step in steps):
            return None
        return self._layouts.named(view.layout).stop_reason_advice

    def _advise(self, view: RunView) -> None:
        has_settled = any(split.latest_settled for split in view.splits.values())
        if has_settled and view.id not in self._advised and (advice := self.advice(view)):
            self._advised.add(view.id)
            log.warning("run %s records no stop reason: %s", view.name, advice)
