"""Keeps the detector's verdicts on one split up to date, without replaying the run at each step."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from exporter.config import Config
from exporter.index.records import Step
from exporter.layouts.places import Split
from exporter.layouts.registry import Layouts
from exporter.runs.run import Run
from exporter.samples.step import StepSamples
from exporter.samples.table import MISSING
from exporter.shifts import Detector, Evidence, Shift, gather_evidence

# The newest steps can still grow, so the kept detector stays this far behind and a copy takes them.
LAG = 4
SIZE_HISTORY = 20
HOLD_SECONDS = 300
LIVE_SECONDS = 900
LEAST_WAIT_IN_SETTLES = 6

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the detector says of one split at one time."""

    shifts: tuple[Shift, ...] = ()
    """Ended or active, in order of detection."""
    recent: tuple[tuple[Shift, float], ...] = ()
    """The shifts that may be firing, and until when."""
    steps_needed: int = 1
    """How many more steps the detector needs before its silence means anything."""
    latest: Step | None = None
    """The newest step that has settled, or that is still growing but counts already."""
    due_at: float = math.inf
    """When to decide again, even if no file changes."""
    normal_endings: frozenset[str] = frozenset()
    """Those of the config and those of the run's trainer."""

    @property
    def judged(self) -> bool:
        return not self.steps_needed

    def firing(self, now: float) -> list[Shift]:
        """Active shifts, and those found in the last five minutes, but no retroactive ones."""
        return [shift for shift, until in self.recent if now < until]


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
    def __init__(self, config: Config, split: Split, reading: str = "") -> None:
        self._config, self._split, self._reading = config, split, reading
        self._layouts = Layouts(config.layouts)
        self._new_detector = partial(Detector, config.shifts, split, config.normal_endings)
        self._kept = self._new_detector()
        self._observed = 0
        self._versions: list[tuple[int, int]] = []
        self.shifts: list[Shift] = []

    def decide(
        self,
        run: Run,
        now: float,
        *,
        lowest_change: int | None,
        usual_seconds: float | None,
        judge: bool = True,
        live: bool = True,
        final: bool = False,
    ) -> Verdict:
        """Without `judge` the shifts stay as they are. `live` says that the backlog was read."""
        steps = run.current_steps(self._split)
        ripe = settled = [step for step in steps if step.settled]
        due_at = math.inf if judge else now
        if settled and settled[-1] is steps[-1] and not final:
            wait = max(usual_seconds or 0, LEAST_WAIT_IN_SETTLES * self._config.settle)
            if (at := ripe_at(run, settled, wait)) > now:
                ripe, due_at = settled[:-1], min(at, due_at)
        record = run.record
        if judge:
            known = set(map(self._key, self.shifts))
            self.update(run, [step for step in ripe if step.reading in ("", self._reading)])
            for shift in self.shifts if live else ():
                dumped_at = run.steps[self._split][shift.detected_step].dumped_at
                if self._key(shift) not in known and now - dumped_at < LIVE_SECONDS:
                    held = {key: at for key, at in record.held_shifts.items() if at > now}
                    record.held_shifts = {**held, self._key(shift): now + HOLD_SECONDS}
                    run.index.save(record)
        trainers = getattr(self._layouts.named(record.layout), "normal_endings", ())
        return Verdict(
            shifts=tuple(self.shifts),
            recent=tuple(
                (s, math.inf if s.end_step is None else record.held_shifts.get(self._key(s), 0))
                for s in self.shifts
            ),
            steps_needed=max((6 if self._split == "train" else 3) - len(self._versions), 0),
            latest=settled[-1] if settled else None,
            due_at=due_at,
            normal_endings=frozenset((*self._config.normal_endings, *trainers)),
        )

    def _key(self, shift: Shift) -> str:
        steps = f"{shift.start_step} {shift.detected_step}"
        return f"{self._split} {shift.signal} {shift.direction} {steps} {shift.name}"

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
