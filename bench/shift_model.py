"""Made-up runs whose truth is known, for judging the shift detector."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, log, pi, sin, sqrt
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from exporter.shifts import Evidence, gather_evidence

NORMAL, PROMPT_BOUND, INDEPENDENT = range(3)
REASONS = ("env_done", "max_turns", "env_error")
STATUSES = ("completed", "truncated", "failed")

DRIFT_PERIOD = 1000
TURN_LIMIT = 24
# Standard deviations of log(turns), and the amplitude of its drift.
TURNS_BY_PROMPT, TURNS_BY_EPISODE, TURNS_BY_STEP, TURNS_DRIFT = 0.4, 0.3, 0.03, 0.3


@dataclass(frozen=True)
class Model:
    groups: int = 32
    group_size: int = 8
    prompt_bound: float = 0.05
    """The share of `max_turns`, which the episodes of a hard prompt tend to hit together."""
    independent: float = 0.01
    """The share of `env_error`, which strikes any episode alike."""
    turns: float = 8
    """The median, of episodes that stay under the limit."""
    correlation: float = 0.3
    step_noise: tuple[float, float] = (0.1, 0.15)
    """On the logit of `prompt_bound`. Each run draws its standard deviation from this range."""
    noise_memory: float = 0.0
    """The correlation between the noise of one step and the next."""
    drift: float = 0.8
    batch_spread: float = 0.0
    """A step has up to this much fewer or more groups, relative to `groups`."""
    mean_leaves: float = 1.0
    identity: Literal["groups", "indices", "none"] = "groups"
    """What the dump tells of prompts: group ids, only consecutive indices, or nothing."""
    stride: int = 1
    """Train steps from one dump to the next. Above 1, the dumps are eval steps."""

    @property
    def split(self) -> str:
        return "train" if self.stride == 1 else "eval"


class Run:
    """Draws steps. The drift crosses zero, where it is steepest, at step `level_at`."""

    def __init__(self, model: Model, random: np.random.Generator, level_at: int = 0) -> None:
        self.model = model
        self._random = random
        self._since_level = -level_at
        self._drift_sign = random.choice((-1, 1))
        self._noise_size = random.uniform(*model.step_noise)
        self._noise = random.normal()

    def steps(self, count: int) -> Iterator[Evidence]:
        return (self._step() for _ in range(count))

    def _step(self) -> Evidence:
        model, random = self.model, self._random
        wave = self._drift_sign * sin(2 * pi * self._since_level / DRIFT_PERIOD)
        self._since_level += model.stride
        batch = round(model.groups * (1 + model.batch_spread * random.uniform(-1, 1)))
        groups = np.repeat(np.arange(batch), model.group_size)
        endings = self._endings(groups, wave)
        turns = np.where(endings == PROMPT_BOUND, TURN_LIMIT, self._turns(groups, wave))

        episodes = np.arange(len(groups))
        leaves = np.repeat(episodes, random.geometric(1 / model.mean_leaves, len(groups)))
        indices = random.permutation(episodes) if model.identity == "none" else episodes
        return gather_evidence(
            groups=groups[leaves] if model.identity == "groups" else np.full(len(leaves), -1),
            indices=indices[leaves],
            stop_reasons=(endings[leaves], REASONS),
            statuses=(endings[leaves], STATUSES),
            turns=turns[leaves],
        )

    def _endings(self, groups: NDArray[np.int64], wave: float) -> NDArray[np.int64]:
        model, random = self.model, self._random
        memory = model.noise_memory
        self._noise = memory * self._noise + sqrt(1 - memory**2) * random.normal()
        logit = log(model.prompt_bound / (1 - model.prompt_bound))
        share = 1 / (1 + exp(-logit - model.drift * wave - self._noise_size * self._noise))
        weight = 1 / model.correlation - 1
        by_prompt = random.beta(share * weight, (1 - share) * weight, groups[-1] + 1)
        endings = np.where(random.random(len(groups)) < by_prompt[groups], PROMPT_BOUND, NORMAL)
        return np.where(random.random(len(groups)) < model.independent, INDEPENDENT, endings)

    def _turns(self, groups: NDArray[np.int64], wave: float) -> NDArray[np.int64]:
        random = self._random
        logs = (
            random.normal(log(self.model.turns) + TURNS_DRIFT * wave, TURNS_BY_STEP)
            + random.normal(0, TURNS_BY_PROMPT, groups[-1] + 1)[groups]
            + random.normal(0, TURNS_BY_EPISODE, len(groups))
        )
        return np.asarray(np.rint(np.exp(logs)).clip(1, TURN_LIMIT), dtype=np.int64)
