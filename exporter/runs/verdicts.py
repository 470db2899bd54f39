"""Keeps the detector's verdicts on one split up to date, without replaying the run at each step."""

from collections.abc import Sequence
from functools import partial

from exporter.config import Config
from exporter.index.records import Step
from exporter.layouts.places import Split
from exporter.runs.run import Run
from exporter.shifts import Detector, Shift

# The newest steps can still grow, so the kept detector stays this far behind and a copy takes them.
LAG = 4
SIZE_HISTORY = 20


class Verdicts:
    def __init__(self, config: Config, split: Split) -> None:
        self._new_detector = partial(Detector, config.shifts, split, config.normal_endings)
        self._kept = self._new_detector()
        self._observed = 0
        self._editions: list[tuple[int, int]] = []
        self.shifts: list[Shift] = []

    def update(self, run: Run, steps: Sequence[Step]) -> None:
        editions = [(step.id, step.edition) for step in steps]
        if editions == self._editions:
            return
        if editions[: self._observed] != self._editions[: self._observed]:
            self._kept, self._observed = self._new_detector(), 0
        for step in steps[self._observed : -LAG]:
            self._kept.observe(step.step, run.index.summary(step).evidence)
            self._observed += 1
        detector = self._kept.copy()
        for step in steps[self._observed :]:
            detector.observe(step.step, run.index.summary(step).evidence)
        self._editions, self.shifts = editions, detector.shifts()


def ripe_at(run: Run, steps: Sequence[Step], usual_wait: float) -> float:
    """When the newest of these steps may be judged. A short JSONL step is probably only paused."""
    newest = steps[-1]
    parts = run.live_parts(newest)
    sizes = sorted(step.samples for step in steps[-SIZE_HISTORY - 1 : -1] if step.samples)
    if run.files[parts[0].file].is_torch or not sizes or newest.samples >= sizes[len(sizes) // 4]:
        return 0.0
    return max(part.gained_at for part in parts) + usual_wait
