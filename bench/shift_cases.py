"""The runs and incidents of the quality benchmark, with their targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from bench.shift_curves import Means
from bench.shift_model import FLAG, SMALL_DATASET, Model
from exporter.detect.shift import CRITICAL_SIGNALS, Shift
from exporter.signals.summary import MEAN, SHARE

# In 10,000 steps, all signals together.
MOST_REAL_CRITICAL, MOST_REAL_WARNINGS = 0.5, 3
MOST_SIMULATED_CRITICAL, MOST_DATASET_WARNINGS = 1, 5

HEALTHY = {
    f"{groups} groups, {share:.0%}": Model(groups=groups, prompt_bound=share)
    for groups in (8, 32, 128)
    for share in (0.05, 0.15, 0.3)
}

_MIDDLE = Model(prompt_bound=0.15)
HEALTHY_DATASETS = {f"{n} datasets": replace(_MIDDLE, datasets=n) for n in (10, 30)}
# With half the drift, no level moves far enough to be a true creep, so every alarm is false.
_TEXT = Model(groups=16, text=True, drift=0.4)
HEALTHY_TEXT = {"one dataset": _TEXT}
HEALTHY_TEXT_DATASETS = {
    "8 datasets": replace(_TEXT, datasets=8, even_mix=True),
    "30 datasets": replace(_TEXT, datasets=30),
}
HEALTHY_VARIATIONS = {
    "128 groups of 2": replace(_MIDDLE, groups=128, group_size=2),
    "16 groups of 32": replace(_MIDDLE, groups=16, group_size=32),
    "2 groups": replace(_MIDDLE, groups=2),
    "512 groups": replace(_MIDDLE, groups=512),
    "3 to 61 groups, changing every step": replace(_MIDDLE, batch_spread=0.9),
    "correlation 0.05": replace(_MIDDLE, correlation=0.05),
    "correlation 0.8": replace(_MIDDLE, correlation=0.8),
    "8 groups, 0.5%, correlation 0.8": Model(groups=8, prompt_bound=0.005, correlation=0.8),
    "3 leaves per episode": replace(_MIDDLE, mean_leaves=3),
    "no group ids, groups of 16": replace(_MIDDLE, identity="indices", group_size=16),
    "no group ids, shuffled indices": replace(_MIDDLE, identity="none"),
    "128 groups, step noise 0.3": replace(_MIDDLE, groups=128, step_noise=(0.3, 0.3)),
    "128 groups, step noise that lingers": replace(_MIDDLE, groups=128, noise_memory=0.7),
    "eval every 20 steps": replace(_MIDDLE, stride=20),
    "eval every 20 steps, 128 groups": replace(_MIDDLE, groups=128, stride=20),
}


@dataclass(frozen=True)
class Incident:
    name: str
    """Of the shift that should be found."""
    before: Model
    after: Model
    within: int
    """Steps, the first changed one included."""
    target: float | None = None
    ramp: int = 1
    """The number of steps that the change takes."""
    dataset: str | None = None
    signal: str | None = None
    calm: int = 40
    """The steps before it."""

    def is_shown_by(self, shift: Shift) -> bool:
        signals: Sequence[str] = (
            ("turns",) if self.before.turns != self.after.turns else CRITICAL_SIGNALS
        )
        signals = (self.signal,) if self.signal else signals
        is_ours = (shift.name, shift.dataset, shift.kind) == (self.name, self.dataset, "jump")
        return is_ours and shift.signal in signals and shift.severity != "info"


def _prompt_bound(before: Model, share: float, within: int = 3, ramp: int = 1) -> Incident:
    return Incident("max_turns", before, replace(before, prompt_bound=share), within, ramp=ramp)


def _independent(before: Model, share: float, within: int) -> Incident:
    return Incident("env_error", before, replace(before, independent=share), within)


def _turns(median: float, within: int) -> Incident:
    return Incident(MEAN, Model(), Model(turns=median), within)


def _small_dataset(name: str, how: Literal["errors", "no reward"], within: int) -> Incident:
    before = Model(datasets=10)
    after = replace(before, small_dataset=how)
    return Incident(name, before, after, within, dataset=SMALL_DATASET)


SMALL_DATASET_FAILS = {
    "a dataset of 3% ends in errors": replace(
        _small_dataset("env_error", "errors", 10), target=0.95
    ),
    "a dataset of 3% only loses its reward": _small_dataset(MEAN, "no reward", 30),
}

INCIDENTS = {
    "prompt-bound 5% to 20%": replace(_prompt_bound(Model(), 0.2), target=0.95),
    "independent 1% to 15%": replace(_independent(Model(), 0.15, within=1), target=0.99),
    "independent 1% to 8%": replace(_independent(Model(), 0.08, within=3), target=0.95),
}

_EIGHT = replace(HEALTHY_TEXT_DATASETS["8 datasets"], first_solved=0.53)
TEXT_INCIDENTS = {
    "a flag goes from 2% to 25%": Incident(
        SHARE, _TEXT, replace(_TEXT, flag=0.25), 5, 0.95, signal=FLAG
    ),
    "a reward component falls to 0 while the sum holds": Incident(
        MEAN, _TEXT, replace(_TEXT, accuracy=0), 10, 0.9, signal="reward.accuracy"
    ),
    # Of the episodes that are solved, 6% end abnormally and earn nothing.
    "one dataset of 8 goes from 0.5 to 0.9": Incident(
        MEAN, _EIGHT, replace(_EIGHT, first_solved=0.96), 10, 0.9, dataset="0", calm=100
    ),
}

INCIDENT_VARIATIONS = {
    "5% to 20%, 8 groups": _prompt_bound(Model(groups=8), 0.2, within=10),
    "5% to 20%, 128 groups": _prompt_bound(Model(groups=128), 0.2, within=1),
    "5% to 20%, 16 groups of 16": _prompt_bound(Model(groups=16, group_size=16), 0.2, within=5),
    "5% to 20%, correlation 0.8": _prompt_bound(Model(correlation=0.8), 0.2, within=5),
    "5% to 20%, 3 leaves per episode": _prompt_bound(Model(mean_leaves=3), 0.2),
    "5% to 20%, no group ids": _prompt_bound(Model(identity="indices"), 0.2),
    "5% to 30% over 20 steps": _prompt_bound(Model(), 0.3, within=20, ramp=20),
    "30% to 50%": _prompt_bound(Model(prompt_bound=0.3), 0.5, within=5),
    "30% to 40%": _prompt_bound(Model(prompt_bound=0.3), 0.4, within=10),
    "independent 1% to 15%, 8 groups": _independent(Model(groups=8), 0.15, within=3),
    "5% to 30%, eval every 20 steps": _prompt_bound(Model(stride=20), 0.3, within=2),
    "median turns 8 to 2": _turns(2, within=1),
    "median turns 8 to 12": _turns(12, within=3),
}


Stretch = Sequence[Means]


@dataclass(frozen=True)
class AddedIncident:
    """One that is added to stretches of the real, healthy runs."""

    suits: Callable[[Stretch, Stretch], bool]
    """From the 30 steps before it and its own steps."""
    change: Callable[[Means, int], Means]
    """Of the step that is so many steps into it, from 1."""
    is_shown_by: Callable[[Shift], bool]
    within: int
    target: float | None = None
    spacing: int = 40
    """Steps from the start of one trial to that of the next."""


def _mean(steps: Stretch, key: str) -> float:
    """NaN, which fails every comparison, if the run did not log it."""
    values = [getattr(means, key) for means in steps]
    return float("nan") if None in values else fmean(values)


def _reward_times(factor: float, least: float, within: int, target: float) -> AddedIncident:
    return AddedIncident(
        lambda before, _: _mean(before, "reward") >= least,
        lambda means, _: replace(means, reward=factor * (means.reward or 0)),
        lambda shift: (shift.signal, shift.severity) == ("reward", "critical"),
        within,
        target,
    )


def _truncation_plus(means: Means, points: float) -> Means:
    return replace(means, truncated=min((means.truncated or 0) + points / 100, 1))


def _truncation_jump(low: float, high: float, points: int, within: int) -> AddedIncident:
    return AddedIncident(
        lambda before, _: low <= _mean(before, "truncated") <= high,
        lambda means, _: _truncation_plus(means, points),
        lambda shift: (shift.name, shift.severity) == ("max_tokens", "critical"),
        within,
        spacing=20,
    )


ADDED_INCIDENTS = {
    "reward falls to 0, from 0.3 or more": _reward_times(0, 0.3, within=3, target=0.95),
    "reward halves, from 0.5 or more": _reward_times(0.5, 0.5, within=10, target=0.9),
    "length doubles, with no gain in reward": AddedIncident(
        lambda before, own: (
            _mean(before, "length") > 0 and _mean(own, "reward") <= _mean(before, "reward")
        ),
        lambda means, _: replace(means, length=2 * (means.length or 0)),
        lambda shift: (
            (shift.signal, shift.direction, shift.severity) == ("length", "up", "warning")
        ),
        within=10,
        target=0.9,
        spacing=20,
    ),
    "truncation creeps up 27 points over 300 steps": AddedIncident(
        lambda before, _: _mean(before, "truncated") >= 0,
        lambda means, steps: _truncation_plus(means, 27 * steps / 300),
        lambda shift: shift.name == "max_tokens" and shift.severity != "info",
        within=300 * 20 // 27,
        target=0.9,
        spacing=160,
    ),
    "truncation jumps 15 points, from 2 to 6%": _truncation_jump(0.02, 0.06, 15, within=3),
    "the same, given longer": _truncation_jump(0.02, 0.06, 15, within=10),
    "truncation jumps 30 points, from 2 to 30%": _truncation_jump(0.02, 0.3, 30, within=3),
}
