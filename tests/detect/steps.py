"""Steps with exact shares, for telling the detector a story."""

import numpy as np

from bench.shift_steps import summary_of
from exporter.detect.detector import Detector
from exporter.detect.shift import ShiftSettings
from exporter.signals.table import Coded


def column(values):
    coded = Coded.of(list(values))
    return coded.codes, list(map(str, coded.names))


def summary(reasons, *, groups, indices=None, statuses=None, turns=-1):
    """From one value per sample. `turns` may be one number for all."""
    return summary_of(
        groups=np.array(groups, dtype=int),
        indices=np.array(range(len(reasons)) if indices is None else indices, dtype=int),
        stop_reasons=column(reasons),
        statuses=column(statuses or ["completed"] * len(reasons)),
        turns=np.broadcast_to(turns, len(reasons)),
    )


def step(*, samples=200, turns=-1, truncated=0, **percentages):
    """Groups of 8, with these reasons spread evenly over them and `env_done` for the rest."""

    def fill(percentages, rest):
        named = [name for name, n in percentages.items() for _ in range(round(n * samples / 100))]
        return named + [rest] * (samples - len(named))

    return summary(
        fill(percentages, "env_done"),
        groups=np.arange(samples) % max(samples // 8, 1),
        statuses=fill({"truncated": truncated}, "completed"),
        turns=turns,
    )


def replay(steps, split="train", **settings):
    detector = Detector(ShiftSettings(**settings), split)
    for number, each in enumerate(steps):
        detector.observe(number, each)
    return detector.shifts()


def spans(steps, split="train", **settings):
    """Each shift as (name, start, detection, end)."""
    shifts = replay(steps, split, **settings)
    return [(s.name, s.start_step, s.detected_step, s.end_step) for s in shifts]
