"""The files that are looked at on every turn, and not just on every scan.

Appends through a handle that stays open raise no event that we listen to, and a step must not
settle on the word of an old look.
"""

import time

from exporter.index.records import File
from exporter.runs.catalog import Catalog
from exporter.runs.roots import Root

WARM_SECONDS = 60
WARM_SECONDS_OF_MANY_STEPS = 3600
MOST_RECENT_FILES = 16


class WarmFiles:
    def __init__(self, catalog: Catalog, root: Root) -> None:
        self._catalog, self._root = catalog, root
        self._until: dict[str, float] = {}

    def note_read(self, key: str, now: float) -> None:
        file = self._catalog.files.get(key)
        if file is None or file.signature is None:
            return
        may_grow = not file.is_torch and (file.run is not None or not file.signature.size)
        warm_for = WARM_SECONDS_OF_MANY_STEPS if file.has_many_steps else WARM_SECONDS
        if (may_grow or file.recheck) and time.time() - file.signature.ctime_ns / 1e9 < warm_for:
            self._until[key] = now + warm_for
            if len(self._until) > MOST_RECENT_FILES:
                del self._until[min(self._until, key=self._until.__getitem__)]

    def at(self, now: float, pending: set[str]) -> list[File]:
        catalog = self._catalog
        self._until = {key: until for key, until in self._until.items() if until > now}
        with catalog.lock:
            files = [catalog.files.get(key) for key in (*self._until, *pending)]
            for run in catalog.runs_under(self._root):
                parts = [part for step in run.unfinished.values() for part in run.parts_at(step)]
                files += [run.files[part.file] for part in (*parts, *run.waiting.values())]
        return [f for f in files if f and f.root == self._root.path and f.condition != "gone"]
