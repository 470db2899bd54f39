"""The rules that one would write first, judged per step, on every stop reason."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from exporter.signals.summary import Summary

WINDOW = 20

Floats = NDArray[np.float64]
Margin = Callable[[Floats, Floats], Floats]
"""From each step's preceding shares and its size: how far above their mean it may lie."""


def _ten_points(before: Floats, samples: Floats) -> Floats:
    return np.full(len(samples), 0.1)


def _three_sigma(before: Floats, samples: Floats) -> Floats:
    return np.asarray(3 * before.std(axis=1, ddof=1))


def _binomial_z(before: Floats, samples: Floats) -> Floats:
    mean = before.mean(axis=1)
    return np.asarray(3 * np.sqrt(mean * (1 - mean) / samples))


BASELINES: dict[str, Margin] = {
    "10 points": _ten_points,
    "3 sigma": _three_sigma,
    "binomial z": _binomial_z,
}


def firing_steps(margin: Margin, steps: Sequence[Summary], reason: str) -> set[int]:
    samples = np.array([step.samples for step in steps], dtype=np.float64)
    shares = np.array([step.stop_reasons.get(reason, 0) for step in steps]) / samples
    before = sliding_window_view(shares[:-1], WINDOW)
    firing = shares[WINDOW:] - before.mean(axis=1) > margin(before, samples[WINDOW:])
    return {WINDOW + int(step) for step in np.flatnonzero(firing)}
