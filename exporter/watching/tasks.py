"""The files that are still to be read, and in which order."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from exporter.index.records import File
from exporter.layouts.places import usual_place
from exporter.reading.job import is_torch
from exporter.watching.scanner import Found

# After each run's newest step. One step of each run in turn would have all of them published anew
# after every spell of reading.
STEPS_IN_A_ROW = 100


@dataclass(slots=True)
class Task:
    key: str
    found: Found
    scan: int
    folder: str
    """Its run's folder, as far as the path tells."""
    order: tuple[int, ...] = ()
    failures: int = 0
    storage_failed: bool = False
    not_before: float = 0.0


class Tasks:
    """Changes to known dumps come first, ascending. Then history, newest first, run by run."""

    def __init__(self) -> None:
        self.by_key: dict[str, Task] = {}

    def add(self, changed: list[tuple[str, Found, File | None]], scan: int) -> None:
        unseen = defaultdict(list)
        for key, found, file in changed:
            if queued := self.by_key.get(key):
                queued.found = found
                continue
            place = usual_place(PurePath(found.path))
            task = self.by_key[key] = Task(key, found, scan, str(place.folder))
            if file and file.origin:
                task.order = (0, file.origin.step or 0, not file.is_torch)
            else:
                # A JSONL is of no use if its step has a .pt, so the .pt files go first.
                unseen[task.folder].append(
                    ((not is_torch(found.path), -(place.step or 0), key), task)
                )
        for run, tasks in enumerate(unseen.values()):
            for rank, (_, task) in enumerate(sorted(tasks, key=lambda pair: pair[0])):
                task.order = (1, -scan, math.ceil(rank / STEPS_IN_A_ROW), run, rank)

    def due(self, now: float) -> list[Task]:
        return sorted(
            (t for t in self.by_key.values() if t.not_before <= now), key=lambda t: t.order
        )

    def untried(self) -> list[Task]:
        return [task for task in self.by_key.values() if not task.failures]

    def unfinished_scan(self) -> float:
        return min((task.scan for task in self.untried()), default=math.inf)
