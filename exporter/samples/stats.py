"""The numbers of one step."""

import math
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.samples.step import StepSamples
from exporter.samples.table import MISSING

MOST_DATASETS = 256


class Spread(msgspec.Struct, frozen=True, gc=False):
    """How a whole number, such as turns, is spread over some samples."""

    min: int
    mean: float
    max: int
    p50: float
    p90: float
    p95: float
    p99: float


class Stats(msgspec.Struct, frozen=True):
    """The numbers of a step, or of one dataset in it."""

    samples: int = 0
    stop_reasons: dict[str, int] = {}
    statuses: dict[str, int] = {}
    turns: Spread | None = None
    turns_sum: float = 0
    response_tokens: Spread | None = None
    response_tokens_sum: float = 0
    response_tokens_count: int = 0
    reward_mean: float | None = None
    flat_group_ratio: float | None = None
    recorded: dict[str, float] = {}
    """The share of samples that recorded each of stop_reason, status, turns and reward."""
    response_characters: Spread | None = None
    episodes: int | None = None
    episode_stop_reasons: dict[str, int] = {}
    """An episode's last leaf decides."""
    masked: int | None = None
    """How many samples were not trained on; None if the trainer does not say."""
    datasets: dict[str, "Stats"] = {}
    """The same numbers for each named dataset, or for the largest `MOST_DATASETS`."""


class Groups(NamedTuple):
    """Arrays with an entry for each of `StepSamples.groups.names`."""

    samples: NDArray[np.int64]
    scored: NDArray[np.int64]
    reward_mean: NDArray[np.float64]
    reward_std: NDArray[np.float64]
    flat: NDArray[np.bool_]
    """At least two rewards, all equal: the group teaches nothing."""


def stats_of(step: StepSamples) -> Stats:
    whole, datasets = _stats_of(step), step.table.column("dataset")
    sizes = {name: size for name, size in datasets.counts().items() if name is not None}
    by_dataset = {
        name: whole
        if size == len(step)
        else _stats_of(step.take(np.flatnonzero(datasets.is_in({name}))))
        for name, size in islice(_commonest_first(sizes).items(), MOST_DATASETS)
    }
    return msgspec.structs.replace(whole, datasets=by_dataset)


def _stats_of(step: StepSamples) -> Stats:
    if not len(step):
        return Stats()
    table = step.table
    lengths = table.numbers["response_length"]
    lengths = lengths[lengths != MISSING]
    rewards = step.rewards[~np.isnan(step.rewards)]
    recorded = {
        "stop_reason": len(step) - table.column("stop_reason").counts().get(None, 0),
        "status": len(step) - table.column("status").counts().get(None, 0),
        "turns": int(np.count_nonzero(table.numbers["turns"] != MISSING)),
        "reward": len(rewards),
    }
    characters, trained = table.numbers["characters"], table.column("trained").counts()
    last_leaves = np.flatnonzero(step.episodes == np.arange(len(step)))
    return Stats(
        response_characters=spread_of(characters[characters != MISSING]),
        episodes=len(last_leaves),
        episode_stop_reasons=_commonest_first(step.stop_reasons.take(last_leaves).counts()),
        masked=trained.get(False, 0) if trained.keys() - {None} else None,
        samples=len(step),
        stop_reasons=_commonest_first(step.stop_reasons.counts()),
        statuses=_commonest_first(step.statuses.counts()),
        turns=spread_of(step.turns),
        turns_sum=float(step.turns.sum(dtype=np.float64)),
        response_tokens=spread_of(lengths),
        response_tokens_sum=float(lengths.sum(dtype=np.float64)),
        response_tokens_count=len(lengths),
        reward_mean=mean_of(rewards),
        flat_group_ratio=_flat_group_ratio(step),
        recorded={field: number / len(step) for field, number in recorded.items()},
    )


def spread_of(values: NDArray[np.int64]) -> Spread | None:
    if not len(values):
        return None
    p50, p90, p95, p99 = np.percentile(values, (50, 90, 95, 99)).tolist()
    return Spread(int(values.min()), float(values.mean()), int(values.max()), p50, p90, p95, p99)


def groups_of(step: StepSamples) -> Groups:
    size = len(step.groups.names)
    has_reward = ~np.isnan(step.rewards)
    codes, rewards = step.groups.codes[has_reward], step.rewards[has_reward]
    scored = np.bincount(codes, minlength=size)
    any_reward = np.zeros(size)
    any_reward[codes] = rewards
    flat = (scored > 1) & (np.bincount(codes, rewards != any_reward[codes], size) == 0)
    with np.errstate(all="ignore"):
        mean = np.where(flat, any_reward, np.bincount(codes, rewards, size) / scored)
        std = np.sqrt(np.bincount(codes, (rewards - mean[codes]) ** 2, size) / scored)
    return Groups(np.bincount(step.groups.codes, minlength=size), scored, mean, std, flat)


def _flat_group_ratio(step: StepSamples) -> float | None:
    groups = groups_of(step)
    comparable = (groups.scored > 1) & [name is not None for name in step.groups.names]
    return float(groups.flat[comparable].mean()) if comparable.any() else None


def mean_of(values: NDArray[np.float64]) -> float | None:
    with np.errstate(all="ignore"):
        mean = float(values.sum() / len(values))
    return mean if math.isfinite(mean) else None


def _commonest_first(counts: dict[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
