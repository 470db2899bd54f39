"""The numbers of a step, for charts, metrics and the detector alike, and how steps add up.

A `Summary` is stored in the index. A field may be added at the end, with a default.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec

from exporter.signals.registry import BUILT_IN
from exporter.signals.step import DEFAULT_TURNS

T = TypeVar("T")

MEAN, SHARE, MISSING_SHARE = "mean", "share", "missing"
"""What a summary holds of a number, of a flag, and of the samples that lack a reward component."""

# Larger numbers are cut to this, so that sums of squares stay finite. Their mean is not shown.
LARGEST = 1e100


class Spread(msgspec.Struct, frozen=True, gc=False):
    """How a whole number, such as turns, is spread over some samples."""

    min: int
    mean: float
    max: int
    p50: float
    p90: float
    p95: float
    p99: float


class Sums(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A flag, a number or one value of a category, over the samples that recorded it."""

    samples: int
    total: float
    variance: float | None = None
    """Of the total, or of `logs`, had other prompts been drawn. None if it cannot be judged."""
    groups: int = 0
    """How many groups have a total above 0."""
    low: float = 0.0
    high: float = 0.0
    logs: float | None = None
    """For turns and length, the sum of log(1 + size), which one runaway episode hardly moves."""

    @property
    def mean(self) -> float:
        return self.total / self.samples


class Cell(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The samples that ended alike. Cells tell whether two shifts are of the same samples."""

    stop_reason: str
    status: str
    scored: bool
    samples: int
    in_flat_groups: int
    turns: int
    length: int
    reward: float


class Summary(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A step, one dataset's part of it, or several steps that are pooled."""

    samples: int = 0
    sums: dict[str, dict[str, Sums]] = {}
    """By signal, if it is recorded, and then by `mean`, `share`, `missing`, the unit of length, or
    the commonest values of a category. Those of `flat_groups` count groups, not samples."""
    group_size: float = 0.0
    """The size of the group that the average sample is in."""
    cells: tuple[Cell, ...] = ()
    """Of the samples that are in none of `parts`."""
    stop_reasons: dict[str, int] = {}
    statuses: dict[str, int] = {}
    with_stop_reason: int = 0
    with_status: int = 0
    turns: Spread | None = None
    response_tokens: Spread | None = None
    response_characters: Spread | None = None
    episodes: int | None = None
    episode_stop_reasons: dict[str, int] = {}
    """An episode's last leaf decides."""
    masked: int | None = None
    """How many samples were not trained on; None if the trainer does not say."""
    dataset: str | None = None
    """The dataset of all samples, if they have the same one. `parts` is then empty."""
    parts: "dict[str, Summary]" = {}

    @property
    def datasets(self) -> "dict[str, Summary]":
        """The same numbers for each named dataset, or for the largest ones."""
        return self.parts or ({} if self.dataset is None else {self.dataset: self})

    def of_dataset(self, name: str | None) -> "Summary":
        """Without a name, of all samples."""
        return self if name is None else self.datasets.get(name, Summary())

    def of(self, signal: str, name: str | None = None) -> Sums | None:
        """Without a name, the sums of a flag or a number."""
        found = self.sums.get(signal, {})
        return found.get(name) if name else found.get(MEAN) or found.get(SHARE)

    def mean(self, signal: str) -> float | None:
        """Of a number, or the share of a flag. None if it is not recorded."""
        sums = self.of(signal)
        return sums.mean if sums and max(sums.high, -sums.low) < LARGEST else None

    def count(self, signal: str, name: str | None = None) -> int:
        """How many samples recorded it."""
        return sums.samples if (sums := self.of(signal, name)) else 0

    def recording(self, signal: str) -> int:
        """How many samples have a value of a signal of any kind."""
        sums = self.of(signal) or next(iter(self.sums.get(signal, {}).values()), None)
        return sums.samples if sums and sums is not self.of(signal, MISSING_SHARE) else 0

    def counts(self, signal: str) -> dict[str, int]:
        """Of the commonest values of a category."""
        return {name: int(sums.total) for name, sums in self.sums.get(signal, {}).items()}

    @property
    def reward_mean(self) -> float | None:
        return self.mean("reward")

    @property
    def flat_group_ratio(self) -> float | None:
        return self.mean("flat_groups")

    @property
    def turns_sum(self) -> float:
        sums = self.of("turns") or Sums(0, 0)
        return sums.total + DEFAULT_TURNS * (self.samples - sums.samples)

    @property
    def recorded(self) -> dict[str, float]:
        """The share of samples that recorded each of stop_reason, status, turns and reward."""
        counts = {
            "stop_reason": self.with_stop_reason,
            "status": self.with_status,
            "turns": self.count("turns"),
            "reward": self.count("reward"),
        }
        return {field: count / self.samples for field, count in counts.items() if self.samples}


def pool(summaries: Iterable[Summary], *, by_dataset: bool = True) -> Summary:
    """Counts and means are exact. A quantile is the mean of the steps' quantiles."""
    steps = [step for step in summaries if step.samples]
    if len(steps) <= 1:
        return steps[0] if steps else Summary()
    samples = sum(step.samples for step in steps)
    datasets = _gathered(step.datasets for step in steps) if by_dataset else {}
    return Summary(
        samples=samples,
        sums={
            signal: _pooled_sums(signal, own, samples)
            for signal, own in _gathered(step.sums for step in steps).items()
        },
        stop_reasons=added(step.stop_reasons for step in steps),
        statuses=added(step.statuses for step in steps),
        with_stop_reason=sum(step.with_stop_reason for step in steps),
        with_status=sum(step.with_status for step in steps),
        # Where no sample records its turns, the default of one turn says nothing.
        turns=_spread((s.turns, s.samples) for s in steps if "turns" in s.sums),
        response_tokens=_spread((s.response_tokens, s.count("length", "tokens")) for s in steps),
        response_characters=_spread(
            (s.response_characters, s.count("length", "characters")) for s in steps
        ),
        episodes=_sum(step.episodes for step in steps),
        episode_stop_reasons=added(step.episode_stop_reasons for step in steps),
        masked=_sum(step.masked for step in steps),
        parts={name: pool(own, by_dataset=False) for name, own in datasets.items()},
    )


def added(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """The commonest first."""
    total: Counter[str] = Counter()
    for each in counts:
        for name, count in each.items():
            total[name] += count
    return dict(total.most_common())


def _gathered(mappings: Iterable[Mapping[str, T]]) -> dict[str, list[T]]:
    gathered = defaultdict(list)
    for mapping in mappings:
        for name, value in mapping.items():
            gathered[name].append(value)
    return gathered


def _pooled_sums(signal: str, steps: Sequence[dict[str, Sums]], samples: int) -> dict[str, Sums]:
    """A step that lacks one value of a category, or a sparse flag, had no sample with it."""
    declared, by_name = BUILT_IN.get(signal), _gathered(steps)
    if declared and declared.sparse:
        among = dict.fromkeys(by_name, samples)
    elif declared.kind == "category" if declared else by_name.keys() - {MEAN, SHARE}:
        recorded = sum(next(iter(step.values())).samples for step in steps)
        among = dict.fromkeys(by_name, recorded)
    else:
        among = {MISSING_SHARE: samples}
    return {
        name: Sums(
            among.get(name) or sum([sums.samples for sums in own]),
            sum([sums.total for sums in own]),
            low=min([sums.low for sums in own]),
            high=max([sums.high for sums in own]),
        )
        for name, own in by_name.items()
    }


def _sum(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _spread(weighted: Iterable[tuple[Spread | None, int]]) -> Spread | None:
    known = [(spread, weight) for spread, weight in weighted if spread and weight]
    if not known:
        return None
    total = sum(weight for _, weight in known)
    means = {
        name: sum(getattr(spread, name) * weight for spread, weight in known) / total
        for name in ("mean", "p50", "p90", "p95", "p99")
    }
    return Spread(min=min(s.min for s, _ in known), max=max(s.max for s, _ in known), **means)
