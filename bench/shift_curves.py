"""Real training curves, and rows that are drawn to have their means.

The curves hold only each step's means, so the rows are made up: what is real is how the means move.
"""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.shift_steps import summary_of
from exporter.signals.summarise import Floats
from exporter.signals.summary import Summary

CURVES = Path(__file__).resolve().parents[2] / "shared" / "curves"

# Every third healthy run is kept out of work on the detector, and reported apart as a check.
HELD_BACK_EVERY = 3

# Of the hidden scores that decide which rows are truncated and which are rewarded. This gives
# the 0/1 outcomes a within-group correlation of about 0.65, as the real runs' scatter implies.
SCORE_CORRELATION = 0.86
# Standard deviations of log(length) and log(turns).
SIZE_BY_PROMPT, SIZE_BY_EPISODE = 0.5, 0.35

REASONS, STATUSES = ("env_done", "max_tokens", "env_error"), ("completed", "truncated", "failed")
DATASETS = ("large", "small")


@dataclass(frozen=True)
class Means:
    """One step of a curve. None where the run did not log it."""

    step: int
    reward: float | None
    truncated: float | None
    length: float | None
    turns: float | None
    flat: float | None
    small_dataset: float = 0.0
    """The chance that a group is from a second, small dataset,"""
    small_fails: bool = False
    """and whether all of its rows end in an error."""


@dataclass(frozen=True)
class Curve:
    """One published run."""

    name: str
    label: str
    groups: int
    group_size: int
    steps: list[Means]
    incidents: list[dict[str, str | float]]
    held_back: bool = False

    def draw(self, steps: list[Means], random: np.random.Generator) -> Iterator[Summary]:
        rewards = [means.reward for means in self.steps if means.reward is not None]
        # The worst and best reward of a row are not published: take the least that fit the means.
        low, high = min(np.floor(min(rewards)), 0), max(np.ceil(max(rewards) * 4) / 4, 1)
        return (self._draw(means, low, high, random) for means in steps)

    def _draw(self, means: Means, low: float, high: float, random: np.random.Generator) -> Summary:
        samples = self.groups * self.group_size
        groups = np.arange(samples) // self.group_size

        def noise(by_prompt: float, by_episode: float) -> Floats:
            shared = random.normal(0, by_prompt, self.groups)[groups]
            return shared + random.normal(0, by_episode, samples)

        def sizes(mean: float | None) -> NDArray[np.int64]:
            if mean is None:
                return np.full(samples, -1)
            weights = np.exp(noise(SIZE_BY_PROMPT, SIZE_BY_EPISODE))
            edges = np.rint(np.cumsum(weights) / weights.sum() * mean * samples)
            return np.asarray(np.diff(edges, prepend=0), np.int64)

        # The hardest rows are the truncated ones, and the easiest are rewarded.
        hardness = noise(SCORE_CORRELATION**0.5, (1 - SCORE_CORRELATION) ** 0.5)
        ranks = hardness.argsort().argsort()
        endings = (ranks >= samples - round((means.truncated or 0) * samples)).astype(np.int64)
        is_small = (random.random(self.groups) < means.small_dataset)[groups]
        failed = is_small & means.small_fails
        endings[failed] = REASONS.index("env_error")
        unknown = (np.zeros(samples, np.int64), ["unknown"])
        return summary_of(
            groups=groups,
            indices=np.arange(samples),
            stop_reasons=unknown if means.truncated is None else (endings, REASONS),
            statuses=unknown if means.truncated is None else (endings, STATUSES),
            turns=sizes(means.turns),
            rewards=np.where(failed, low, self._rewards(means, ranks, low, high)),
            tokens=sizes(means.length),
            datasets=(is_small.astype(np.int64), DATASETS) if means.small_dataset else None,
        )

    def _rewards(self, means: Means, ranks: NDArray[np.intp], low: float, high: float) -> Floats:
        if means.reward is None:
            return np.full(len(ranks), np.nan)
        if means.reward == 0 or (self.groups == 1 and means.flat):
            return np.full(len(ranks), means.reward)
        rewarded = (means.reward - low) / (high - low) * len(ranks)
        return np.asarray(low + (high - low) * np.clip(rewarded - ranks, 0, 1))


def _means(row: dict[str, str]) -> Means:
    keys = ("reward", "truncated", "length", "turns", "flat")
    reward, truncated, length, turns, flat = (float(row[k]) if row[k] else None for k in keys)
    return Means(int(row["step"]), reward, truncated, length, turns, flat)


def load_curves() -> list[Curve]:
    curves = []
    for entry in json.loads((CURVES / "index.json").read_text()):
        with (CURVES / f"{entry['name']}.csv").open(newline="") as file:
            steps = list(map(_means, csv.DictReader(file)))
        shape = entry["groups"], entry["group_size"]
        curves.append(Curve(entry["name"], entry["label"], *shape, steps, entry["incidents"]))
    held_back = [c.name for c in curves if c.label == "healthy"][
        HELD_BACK_EVERY - 1 :: HELD_BACK_EVERY
    ]
    return [replace(curve, held_back=curve.name in held_back) for curve in curves]
