"""The numbers of one step."""

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.signals.step import UNKNOWN, StepSamples
from exporter.signals.table import MISSING, Coded, tally_of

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
    """Most steps are small, so this makes few numpy calls, each for all datasets at once."""
    if not len(step):
        return Stats()
    datasets, groups = step.table.column("dataset"), groups_of(step)
    everyone = np.zeros(len(step), np.int32)
    whole, *by_code = _stats_by(step, groups, [everyone, datasets.codes + 1][: len(datasets.names)])
    named = [
        (name, stats)
        for name, stats in zip(datasets.names, by_code or [whole], strict=True)
        if name is not None
    ]
    named.sort(key=lambda item: (-item[1].samples, item[0]))
    return msgspec.structs.replace(whole, datasets=dict(named[:MOST_DATASETS]))


def _stats_by(step: StepSamples, groups: Groups, parts: list[NDArray[np.int32]]) -> list[Stats]:
    """Each of `parts` has a number for each sample. The result has the stats of each number."""
    table, numbers, part_of = step.table, step.table.numbers, np.array(parts, np.int64)
    count = int(part_of.max()) + 1

    def among(chosen: NDArray[np.bool_], values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        return part_of[:, chosen].ravel(), np.concatenate([values[chosen]] * len(parts))

    def number_of(chosen: NDArray[np.bool_]) -> list[int]:
        totals: list[int] = np.bincount(part_of[:, chosen].ravel(), minlength=count).tolist()
        return totals

    def counts_of(column: Coded, chosen: NDArray[np.bool_] | slice) -> list[dict[Any, int]]:
        cells = (part_of * len(column.names) + column.codes)[:, chosen].ravel()
        counts: list[dict[Any, int]] = [{} for _ in range(count)]
        for cell, total in tally_of(cells):
            counts[cell // len(column.names)][column.names[cell % len(column.names)]] = total
        return counts

    def spreads_of(values: NDArray[np.int64]) -> list[tuple[Spread | None, float, int]]:
        part, known = among(values != MISSING, values)
        if not len(known):
            return [(None, 0.0, 0)] * count
        ascending, sizes = known[np.lexsort((known, part))], np.bincount(part, minlength=count)
        totals, ends = np.bincount(part, known, count).tolist(), np.cumsum(sizes).tolist()
        return [
            (_spread(ascending[end - size : end], total), total, size)
            for size, total, end in zip(sizes.tolist(), totals, ends, strict=True)
        ]

    everyone, is_scored = slice(None), ~np.isnan(step.rewards)
    reasons, statuses, trained = (
        counts_of(table.column(name), everyone) for name in ("stop_reason", "status", "trained")
    )
    last_leaves = counts_of(step.stop_reasons, step.episodes == np.arange(len(step)))
    turns, tokens, characters = (
        spreads_of(each) for each in (step.turns, numbers["response_length"], numbers["characters"])
    )
    with_turns, scored = number_of(numbers["turns"] != MISSING), number_of(is_scored)
    reward_sums = np.bincount(*among(is_scored, step.rewards), count).tolist()
    # One sample stands for each group that can be flat, and a group lies within one dataset.
    stands_for = np.zeros(len(groups.flat), np.intp)
    stands_for[step.groups.codes] = np.arange(len(step))
    comparable = np.zeros(len(step), bool)
    comparable[stands_for] = (groups.scored > 1) & [name is not None for name in step.groups.names]
    compared, flat = number_of(comparable), number_of(comparable & groups.flat[step.groups.codes])

    result = []
    for n in range(count):
        samples, mean = turns[n][2], reward_sums[n] / scored[n] if scored[n] else math.nan
        recorded = {
            "stop_reason": samples - reasons[n].get(None, 0),
            "status": samples - statuses[n].get(None, 0),
            "turns": with_turns[n],
            "reward": scored[n],
        }
        stats = Stats(
            samples=samples,
            stop_reasons=_commonest_first(reasons[n]),
            statuses=_commonest_first(statuses[n]),
            turns=turns[n][0],
            turns_sum=turns[n][1],
            response_tokens=tokens[n][0],
            response_tokens_sum=tokens[n][1],
            response_tokens_count=tokens[n][2],
            reward_mean=mean if math.isfinite(mean) else None,
            flat_group_ratio=flat[n] / compared[n] if compared[n] else None,
            recorded={field: number / samples for field, number in recorded.items()},
            response_characters=characters[n][0],
            episodes=sum(last_leaves[n].values()),
            episode_stop_reasons=_commonest_first(last_leaves[n]),
            masked=trained[n].get(False, 0) if trained[n].keys() - {None} else None,
        )
        result.append(stats)
    return result


def _spread(ascending: NDArray[np.int64], total: float) -> Spread | None:
    if not (size := len(ascending)):
        return None

    def quantile(share: float) -> float:
        """To the last bit what `numpy.percentile` gives, in a fiftieth of its time."""
        at = (size - 1) * share
        low, high = ascending.item(int(at)), ascending.item(min(int(at) + 1, size - 1))
        weight, gap = at - int(at), high - low
        return float(low + gap * weight if weight < 0.5 else high - gap * (1 - weight))

    quantiles = map(quantile, (0.5, 0.9, 0.95, 0.99))
    return Spread(ascending.item(0), total / size, ascending.item(-1), *quantiles)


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


def mean_of(values: NDArray[np.float64]) -> float | None:
    with np.errstate(all="ignore"):
        mean = float(values.sum() / len(values))
    return mean if math.isfinite(mean) else None


def _commonest_first(counts: dict[Any, int]) -> dict[str, int]:
    if None in counts:
        counts = {name: total for name, total in counts.items() if name is not None} | {
            UNKNOWN: counts[None] + counts.get(UNKNOWN, 0)
        }
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
