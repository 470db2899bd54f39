"""The runs and incidents of the quality benchmark, with their targets."""

from dataclasses import dataclass, replace

from bench.shift_model import Model
from exporter.shifts.detector import TURNS_STATISTIC

MOST_FALSE_SHIFTS = 1
"""In 10,000 steps of each of `HEALTHY`, all signals together."""

HEALTHY = {
    f"{groups} groups, {share:.0%}": Model(groups=groups, prompt_bound=share)
    for groups in (8, 32, 128)
    for share in (0.05, 0.15, 0.3)
}

_MIDDLE = Model(prompt_bound=0.15)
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


def _prompt_bound(before: Model, share: float, within: int = 3, ramp: int = 1) -> Incident:
    return Incident("max_turns", before, replace(before, prompt_bound=share), within, ramp=ramp)


def _independent(before: Model, share: float, within: int) -> Incident:
    return Incident("env_error", before, replace(before, independent=share), within)


def _turns(median: float, within: int) -> Incident:
    return Incident(TURNS_STATISTIC, Model(), Model(turns=median), within)


INCIDENTS = {
    "prompt-bound 5% to 20%": replace(_prompt_bound(Model(), 0.2), target=0.95),
    "independent 1% to 15%": replace(_independent(Model(), 0.15, within=1), target=0.99),
    "independent 1% to 8%": replace(_independent(Model(), 0.08, within=3), target=0.95),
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
