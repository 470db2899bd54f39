"""Keeps the detector's verdicts on one split up to date, without replaying the run at each step."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from exporter.config import Config
from exporter.index.records import Step
from exporter.layouts.places import Split
from exporter.runs.run import Run
from exporter.samples.step import StepSamples
from exporter.samples.table import MISSING
from exporter.shifts import Detector, Evidence, Shift, gather_evidence

# The newest steps can still grow, so the kept detector stays this far behind and a copy takes them.
LAG = 4
SIZE_HISTORY = 20


def evidence_of(samples: StepSamples) -> Evidence:
    turns = samples.table.numbers["turns"]
    return gather_evidence(
        groups=samples.group_codes,
        indices=samples.indices,
        stop_reasons=(samples.stop_reasons.codes, samples.stop_reasons.names),
        statuses=(samples.statuses.codes, samples.statuses.names),
        turns=np.where(turns == MISSING, -1, turns),
    )


class Verdicts:
    def __init__(self, config: Config, split: Split) -> None:
        self._new_detector = partial(Detector, config.shifts, split, config.normal_endings)
        self._kept = self._new_detector()
        self._observed = 0
        self._versions: list[tuple[int, int]] = []
        self.shifts: list[Shift] = []

    def update(self, run: Run, steps: Sequence[Step]) -> None:
        versions = [(step.id, step.version) for step in steps]
        if versions == self._versions:
            return
        if versions[: self._observed] != self._versions[: self._observed]:
            self._kept, self._observed = self._new_detector(), 0
        for step in steps[self._observed : -LAG]:
            self._kept.observe(step.step, run.index.summary(step).evidence)
            self._observed += 1
        detector = self._kept.copy()
        for step in steps[self._observed :]:
            detector.observe(step.step, run.index.summary(step).evidence)
        self._versions, self.shifts = versions, detector.shifts()


def ripe_at(run: Run, steps: Sequence[Step], usual_wait: float) -> float:
    """When the newest of these steps may be judged. A short JSONL step is probably only paused."""
    newest = steps[-1]
    sizes = sorted(step.samples for step in steps[-SIZE_HISTORY - 1 : -1] if step.samples)
    if not newest.can_grow or not sizes or newest.samples >= sizes[len(sizes) // 4]:
        return 0.0
    return newest.gained_at + usual_wait
