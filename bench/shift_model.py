"""Made-up runs whose truth is known, for judging the shift detector."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import log, pi, sin, sqrt
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bench.shift_steps import summary_of
from exporter.signals.summarise import Floats, Integers
from exporter.signals.summary import Summary
from exporter.signals.table import Values

NORMAL, PROMPT_BOUND, INDEPENDENT = range(3)
REASONS = ("env_done", "max_turns", "env_error")
STATUSES = ("completed", "truncated", "failed")

DRIFT_PERIOD = 1000
TURN_LIMIT = 24
# Standard deviations of log(turns), and the amplitude of its drift.
TURNS_BY_PROMPT, TURNS_BY_EPISODE, TURNS_BY_STEP, TURNS_DRIFT = 0.4, 0.3, 0.03, 0.3
TOKENS_PER_TURN, TOKENS_BY_EPISODE = 150, 0.3
REWARD_CORRELATION = 0.5
# How far datasets lie apart: on the logit of `prompt_bound` and of `solved`, and in log(turns).
DATASET_SPREAD = (0.7, 0.7, 0.3)
SMALL_DATASET, SMALL_SHARE = "0", 0.03

FLAG = "repetition"
FLAGS = (
    *(FLAG, "error", "empty", "mixed_scripts", "unclosed", "duplicate", "tool_error"),
    *("tool_error.bash", "tool_error.search", "bad_tool_call", "tool_loop", "tampering"),
)
FLAG_SHARES = (0.001, 0.005, 0.02, 0.05, 0.2)
NUMBERS = {"tool_calls": 6, "staleness": 1, "logprob_gap": 0.01, "entropy": 0.4, "duration": 60}
# What moves the logit of a share by 1 moves the logarithm of a number by this much.
NUMBER_MOVES = 0.3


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
    solved: float = 0.5
    """The share of the episodes that end normally that get a reward of 1. The rest get 0."""
    datasets: int = 1
    """Each prompt is drawn from them: 3% from the first, and from the others as 1 : 1/2 : 1/3..."""
    small_dataset: Literal["healthy", "errors", "no reward"] = "healthy"
    """Whether every episode of the first dataset ends in `env_error`, or just gets a 0."""
    stride: int = 1
    """Train steps from one dump to the next. Above 1, the dumps are eval steps."""
    even_mix: bool = False
    """Whether every dataset has the same number of groups in each step."""
    first_solved: float | None = None
    """`solved` for the first dataset, in place of the one that it has drawn."""
    text: bool = False
    """Whether the samples have every built-in signal that is read from transcripts."""
    flag: float = 0.02
    """The share of `FLAG`. Each run draws those of the other flags."""
    accuracy: float = 1.0
    """How much is left of one reward component. The other makes up for it."""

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
        self._offsets = random.normal(0, DATASET_SPREAD, (model.datasets, 3)) * (model.datasets > 1)
        others = 1 / np.arange(1, model.datasets)
        if model.text:
            self._shares = random.choice(FLAG_SHARES, len(FLAGS))
            self._signs = random.choice((-1, 1), len(FLAGS) + len(NUMBERS))
        self._mix = (
            [SMALL_SHARE, *others / others.sum() * (1 - SMALL_SHARE)] if len(others) else [1]
        )

    def steps(self, count: int) -> Iterator[Summary]:
        return (self._step() for _ in range(count))

    def _step(self) -> Summary:
        model, random = self.model, self._random
        wave = self._drift_sign * sin(2 * pi * self._since_level / DRIFT_PERIOD)
        self._since_level += model.stride
        batch = round(model.groups * (1 + model.batch_spread * random.uniform(-1, 1)))
        groups = np.repeat(np.arange(batch), model.group_size)
        datasets = random.choice(model.datasets, batch, p=self._mix)
        if model.even_mix:
            datasets = np.arange(batch) % model.datasets
        hardness, ease, slowness = self._offsets[datasets].T
        endings = self._endings(groups, wave, hardness)
        if model.first_solved is not None:
            ease = np.where(datasets == 0, _logit(model.first_solved) - _logit(model.solved), ease)
        is_solved = self._coins(_logit(model.solved) + ease, REWARD_CORRELATION, groups)
        if model.small_dataset != "healthy":
            is_solved[datasets[groups] == 0] = False
        if model.small_dataset == "errors":
            endings[datasets[groups] == 0] = INDEPENDENT
        turns = np.where(endings == PROMPT_BOUND, TURN_LIMIT, self._turns(groups, wave, slowness))
        tokens = turns * TOKENS_PER_TURN * random.lognormal(0, TOKENS_BY_EPISODE, len(groups))

        episodes = np.arange(len(groups))
        leaves = np.repeat(episodes, random.geometric(1 / model.mean_leaves, len(groups)))
        indices = random.permutation(episodes) if model.identity == "none" else episodes
        rewards = (is_solved & (endings == NORMAL)).astype(np.float64)
        signals = self._signals(groups, wave, hardness, rewards) if model.text else {}
        return summary_of(
            groups=groups[leaves] if model.identity == "groups" else np.full(len(leaves), -1),
            indices=indices[leaves],
            stop_reasons=(endings[leaves], REASONS),
            statuses=(endings[leaves], STATUSES),
            turns=turns[leaves],
            rewards=rewards[leaves],
            tokens=tokens.astype(np.int64)[leaves],
            datasets=(datasets[groups][leaves], list(map(str, range(model.datasets)))),
            signals={name: column[leaves] for name, column in signals.items()},
        )

    def _signals(
        self, groups: Integers, wave: float, offsets: Floats, rewards: Floats
    ) -> dict[str, Values]:
        """Each varies by prompt, by dataset and by step, and drifts, as the endings do."""
        model, random = self.model, self._random
        moves = self._signs * model.drift * wave + random.normal(
            0, self._noise_size, len(self._signs)
        )
        found: dict[str, Values] = {}
        for name, share, move in zip(FLAGS, self._shares, moves, strict=False):
            logits = _logit(model.flag if name == FLAG else share) + move + offsets
            found[name] = self._coins(logits, model.correlation, groups).astype(np.float16)
        for (name, usual), move in zip(NUMBERS.items(), moves[len(FLAGS) :], strict=True):
            by_prompt = random.normal((move + offsets) * NUMBER_MOVES, TURNS_BY_PROMPT)
            found[name] = usual * random.lognormal(by_prompt[groups], TURNS_BY_EPISODE)
        accuracy = rewards * (random.random(len(groups)) < model.accuracy)
        found["reward.accuracy"] = accuracy
        found["reward.format"] = rewards - accuracy + (random.random(len(groups)) < 0.9)
        return found

    def _endings(self, groups: Integers, wave: float, offsets: Floats) -> Integers:
        model, random = self.model, self._random
        memory = model.noise_memory
        self._noise = memory * self._noise + sqrt(1 - memory**2) * random.normal()
        logit = _logit(model.prompt_bound) + model.drift * wave + self._noise_size * self._noise
        is_bound = self._coins(logit + offsets, model.correlation, groups)
        endings = np.where(is_bound, PROMPT_BOUND, NORMAL)
        return np.where(random.random(len(groups)) < model.independent, INDEPENDENT, endings)

    def _coins(self, logits: Floats, correlation: float, groups: Integers) -> NDArray[np.bool_]:
        """A coin for each episode, from a logit for each prompt."""
        shares, weight = 1 / (1 + np.exp(-logits)), 1 / correlation - 1
        by_prompt = self._random.beta(shares * weight, (1 - shares) * weight)
        return np.asarray(self._random.random(len(groups)) < by_prompt[groups])

    def _turns(self, groups: Integers, wave: float, offsets: Floats) -> Integers:
        random = self._random
        logs = (
            random.normal(log(self.model.turns) + TURNS_DRIFT * wave, TURNS_BY_STEP)
            + random.normal(offsets, TURNS_BY_PROMPT)[groups]
            + random.normal(0, TURNS_BY_EPISODE, len(groups))
        )
        return np.asarray(np.rint(np.exp(logs)).clip(1, TURN_LIMIT), dtype=np.int64)


def _logit(share: float) -> float:
    return log(share / (1 - share))
