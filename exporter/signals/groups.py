"""The rewards of each group of a step."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.signals.step import StepSamples
from exporter.signals.table import FLAG, Values


class Groups(NamedTuple):
    """Arrays with an entry for each of `StepSamples.groups.names`."""

    samples: NDArray[np.int64]
    scored: NDArray[np.int64]
    reward_mean: NDArray[np.float64]
    reward_std: NDArray[np.float64]
    flat: NDArray[np.bool_]
    """At least two rewards, all equal: the group teaches nothing."""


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


def in_flat_group(step: StepSamples) -> Values:
    """NaN outside the groups that have two rewards to compare."""
    groups, codes = groups_of(step), step.groups.codes
    comparable = (groups.scored[codes] > 1) & (step.group_codes >= 0)
    return np.where(comparable, groups.flat[codes], np.nan).astype(FLAG)


def mean_of(values: NDArray[np.float64]) -> float | None:
    with np.errstate(all="ignore"):
        mean = float(values.sum() / len(values))
    return mean if math.isfinite(mean) else None
