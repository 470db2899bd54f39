"""Plays made-up runs to the detector and the baselines, and counts what they say."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from bench.shift_baselines import BASELINES, firing_steps
from bench.shift_cases import Incident
from bench.shift_model import DRIFT_PERIOD, REASONS, Model, Run
from exporter.shifts import Detector, Evidence, Shift, ShiftSettings

DETECTOR = "detector"
METHODS = (DETECTOR, *BASELINES)

RUN_STEPS = 1000
CALM_STEPS = 40
INCIDENT_STEPS = 50
RECOVERY_STEPS = 10


def false_alarms(model: Model, runs: int, random: np.random.Generator) -> Counter[str]:
    """By method. Every run starts afresh, so short baselines are judged too."""
    counts: Counter[str] = Counter()
    for _ in range(runs * model.stride):
        run = Run(model, random, level_at=int(random.integers(DRIFT_PERIOD)))
        steps = list(run.steps(RUN_STEPS // model.stride))
        counts[DETECTOR] += len(_replay(steps, model.split))
        for (method, margin), reason in product(BASELINES.items(), REASONS):
            firing = firing_steps(margin, steps, reason)
            counts[method] += sum(step - 1 not in firing for step in firing)
    return counts


def detections(incident: Incident, trials: int, random: np.random.Generator) -> Counter[str]:
    """By method, the trials in which it raised the alarm in time. Baselines do not watch turns."""
    counts: Counter[str] = Counter()
    for _ in range(trials):
        _, steps = _stage(incident, incident.within, random)
        shifts = _replay(steps, incident.before.split)
        detected = [s.detected_step for s in shifts if s.name == incident.name]
        counts[DETECTOR] += max(detected, default=0) >= CALM_STEPS
        if incident.name in REASONS:
            for method, margin in BASELINES.items():
                firing = firing_steps(margin, steps, incident.name)
                counts[method] += max(firing, default=0) >= CALM_STEPS
    return counts


def episodes(incident: Incident, trials: int, random: np.random.Generator) -> Counter[str]:
    """How well an incident that lasts 50 steps and then clears is told, by virtue."""
    counts: Counter[str] = Counter()
    for _ in range(trials):
        run, steps = _stage(incident, INCIDENT_STEPS, random)
        run.model = incident.before
        shifts = _replay([*steps, *run.steps(RECOVERY_STEPS)], incident.before.split)
        own = [shift for shift in shifts if shift.name == incident.name]
        start, end = (own[0].start_step, own[-1].end_step) if own else (None, None)
        counts["one shift"] += len(own) == 1
        counts["start within a step"] += _near(start, CALM_STEPS)
        counts["end within a step"] += _near(end, len(steps))
        counts["no shift on recovery"] += all(s.detected_step < len(steps) for s in shifts)
    return counts


def _near(step: int | None, truth: int) -> bool:
    return step is not None and abs(step - truth) <= 1


def _stage(
    incident: Incident, length: int, random: np.random.Generator
) -> tuple[Run, list[Evidence]]:
    run = Run(incident.before, random, level_at=CALM_STEPS * incident.before.stride)
    steps = list(run.steps(CALM_STEPS))
    ends = incident.before.prompt_bound, incident.after.prompt_bound
    for step in range(1, length + 1):
        share = float(np.interp(step, (0, incident.ramp), ends))
        run.model = replace(incident.after, prompt_bound=share)
        steps += run.steps(1)
    return run, steps


def _replay(steps: Sequence[Evidence], split: str) -> list[Shift]:
    detector = Detector(ShiftSettings(), split)
    for step, evidence in enumerate(steps):
        detector.observe(step, evidence)
    return detector.shifts()
