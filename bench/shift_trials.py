"""Plays made-up and real runs to the detector and the baselines, and counts what they say."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from bench.shift_baselines import BASELINES, firing_steps
from bench.shift_cases import AddedIncident, Incident
from bench.shift_curves import Curve
from bench.shift_model import DRIFT_PERIOD, REASONS, SMALL_SHARE, Model, Run
from exporter.detect.detector import Detector
from exporter.detect.levels import Level
from exporter.detect.shift import SEVERITIES, Shift, ShiftSettings
from exporter.signals.summary import Summary

DETECTOR = "detector"
METHODS = (DETECTOR, *BASELINES)

RUN_STEPS = 1000
CALM_STEPS = 40
INCIDENT_STEPS = 50
RECOVERY_STEPS = 10
LEVEL_STEPS = 30
# Drawing the calm steps is most of the work, so several trials go on from the same ones.
TRIALS_PER_RUN = 5
SMALL_DATASET_CALM_STEPS = 100


def replayed(steps: Iterable[Summary], split: str = "train") -> Detector:
    detector = Detector(ShiftSettings(), split)
    for step, summary in enumerate(steps):
        detector.observe(step, summary)
    return detector


def told(steps: Iterable[Summary], split: str) -> tuple[list[Shift], list[Level]]:
    detector = replayed((), split)
    levels: dict[tuple[str, int], Level] = {}
    for step, summary in enumerate(steps):
        detector.observe(step, summary)
        levels |= {(level.key, level.start_step): level for level in detector.levels()}
    return detector.shifts(), list(levels.values())


def notifications(shifts: Sequence[Shift], levels: Sequence[Level]) -> Counter[str]:
    """Each incident and bad level once, as "critical", "warning" or "creep"; and "shifts"."""
    worst: dict[int, Shift] = {}
    news = [shift for shift in shifts if shift.severity != "info"]
    for shift in sorted(news, key=lambda s: (SEVERITIES.index(s.severity), s.kind == "creep")):
        worst.setdefault(shift.incident, shift)
    kinds = ("creep" if shift.kind == "creep" else shift.severity for shift in worst.values())
    return Counter(kinds) + Counter(level.severity for level in levels) + Counter(shifts=len(news))


def false_alarms(model: Model, runs: int, random: np.random.Generator) -> Counter[str]:
    """The detector's notifications, and each baseline's. Every run starts afresh."""
    counts: Counter[str] = Counter()
    for _ in range(runs * model.stride):
        run = Run(model, random, level_at=int(random.integers(DRIFT_PERIOD)))
        steps = list(run.steps(RUN_STEPS // model.stride))
        counts += notifications(*told(steps, model.split))
        for (method, margin), reason in product(BASELINES.items(), REASONS):
            firing = firing_steps(margin, steps, reason)
            counts[method] += sum(step - 1 not in firing for step in firing)
    return counts


def detections(incident: Incident, trials: int, random: np.random.Generator) -> Counter[str]:
    """By method, the trials in which it raised the alarm in time. Baselines watch only reasons."""
    counts: Counter[str] = Counter()
    for calm, detector, run in _calm_runs(incident, trials, random):
        steps = list(_incident_steps(incident, run, incident.within))
        counts[DETECTOR] += _finds(detector, incident.calm, steps, incident.is_shown_by)
        if incident.name in REASONS:
            for method, margin in BASELINES.items():
                firing = firing_steps(margin, calm + steps, incident.name)
                counts[method] += max(firing, default=0) >= incident.calm
    return counts


def lasting(incident: Incident, trials: int, random: np.random.Generator) -> Counter[str]:
    """How well an incident that lasts 50 steps and then clears is told, by virtue."""
    counts: Counter[str] = Counter()
    for _, detector, run in _calm_runs(incident, trials, random):
        steps = list(_incident_steps(incident, run, INCIDENT_STEPS))
        run.model = incident.before
        for step, summary in enumerate([*steps, *run.steps(RECOVERY_STEPS)], CALM_STEPS):
            detector.observe(step, summary)
        shifts, cleared = detector.shifts(), CALM_STEPS + INCIDENT_STEPS
        own = list(filter(incident.is_shown_by, shifts))
        start, end = (own[0].start_step, own[-1].end_step) if own else (None, None)
        counts["one incident"] += len({s.incident for s in shifts if s.severity != "info"}) == 1
        counts["start within a step"] += _near(start, CALM_STEPS)
        counts["end within a step"] += _near(end, cleared)
        counts["quiet on recovery"] += all(
            shift.detected_step < cleared or shift.severity == "info" for shift in shifts
        )
    return counts


def real_run(
    curve: Curve, incidents: dict[str, AddedIncident], random: np.random.Generator
) -> tuple[list[Shift], list[Level], dict[str, list[bool]]]:
    """The run's own shifts and bad levels, and whether each trial found each added incident."""
    detector = Detector(ShiftSettings(), "train")
    found: dict[str, list[bool]] = {case: [] for case in incidents}
    levels: dict[tuple[str, int], Level] = {}
    trial_random = random.spawn(1)[0]
    for place, summary in enumerate(curve.draw(curve.steps, random)):
        for case, incident in incidents.items():
            if place < CALM_STEPS or (place - CALM_STEPS) % incident.spacing:
                continue
            own = curve.steps[place : place + incident.within]
            before = curve.steps[place - LEVEL_STEPS : place]
            if len(own) == incident.within and incident.suits(before, own):
                changed = [incident.change(means, n) for n, means in enumerate(own, 1)]
                steps = curve.draw(changed, trial_random)
                found[case].append(_finds(detector.copy(), place, steps, incident.is_shown_by))
        detector.observe(place, summary)
        levels |= {(level.key, level.start_step): level for level in detector.levels()}
    return detector.shifts(), list(levels.values()), found


def small_dataset_trials(
    curve: Curve, within: int, spacing: int, random: np.random.Generator
) -> Iterator[bool]:
    """Whether a dataset of 3% of a real run's groups is named when all of its rows fail."""
    calm = SMALL_DATASET_CALM_STEPS
    if curve.steps[0].truncated is None:
        return
    for first in range(0, len(curve.steps) - calm - within, spacing):
        steps = [
            replace(m, small_dataset=SMALL_SHARE) for m in curve.steps[first:][: calm + within]
        ]
        detector = replayed(curve.draw(steps[:calm], random))
        failing = [replace(means, small_fails=True) for means in steps[calm:]]
        for _ in range(TRIALS_PER_RUN):
            yield _finds(
                detector.copy(),
                calm,
                curve.draw(failing, random),
                lambda shift: (shift.dataset, shift.severity) == ("small", "critical"),
            )


def _finds(
    detector: Detector, first: int, steps: Iterable[Summary], is_wanted: Callable[[Shift], bool]
) -> bool:
    for step, summary in enumerate(steps, first):
        detector.observe(step, summary)
        if any(shift.detected_step == step and is_wanted(shift) for shift in detector.shifts()):
            return True
    return False


def _near(step: int | None, truth: int) -> bool:
    return step is not None and abs(step - truth) <= 1


def _calm_runs(
    incident: Incident, trials: int, random: np.random.Generator
) -> Iterator[tuple[list[Summary], Detector, Run]]:
    model = incident.before
    for _ in range(trials // TRIALS_PER_RUN):
        run = Run(model, random, level_at=incident.calm * model.stride)
        calm = list(run.steps(incident.calm))
        detector = replayed(calm, model.split)
        for _ in range(TRIALS_PER_RUN):
            yield calm, detector.copy(), copy.copy(run)


def _incident_steps(incident: Incident, run: Run, length: int) -> Iterator[Summary]:
    ends = incident.before.prompt_bound, incident.after.prompt_bound
    for step in range(1, length + 1):
        share = float(np.interp(step, (0, incident.ramp), ends))
        run.model = replace(incident.after, prompt_bound=share)
        yield from run.steps(1)
