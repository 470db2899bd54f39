"""What the detector reports, and its settings."""

from typing import Annotated, Literal

import msgspec

from exporter.signals.signal import Severity, Signal
from exporter.signals.summary import MEAN

Kind = Literal["jump", "creep"]
Direction = Literal["up", "down"]
Outcome = Literal["recovered", "new_normal"]
Unit = Literal["ratio", "turns", "reward", "tokens", "characters", "number"]

SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")
"""The worst comes first."""

ENDING_SIGNALS = ("stop_reason", "status")
FAILURE_SIGNALS = (*ENDING_SIGNALS, "unscored")
"""Those that single out samples: each sample has the ending, or lacks a reward, or does not."""
CRITICAL_SIGNALS = (*FAILURE_SIGNALS, "reward")
CORE_SIGNALS = (*CRITICAL_SIGNALS, "turns", "length", "flat_groups")
"""Those that a summary's cells hold, so that it is known which of their shifts share samples."""
STEP_TIME = "step_time"

NORMAL_ENDINGS = ("env_done", "completed", "stop", "Submitted", "agent_completed")

Share = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Steps = Annotated[int, msgspec.Meta(ge=5, le=1000)]


class ShiftSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The `shifts:` section of the config file."""

    least_shift: Share = 0.05
    """The smallest rise of a reason, a status or unscored samples, as a share of all samples."""

    least_turns_shift: Share = 0.2
    """The smallest move of mean turns that counts, relative to the baseline."""

    least_length_shift: Share = 0.5
    """The same for mean length."""

    least_reward_shift: Share = 0.1
    """The smallest fall of mean reward, relative to the range of the rewards in a step."""

    least_reward_rise: Share = 0.27
    """The same for a rise after a plateau."""

    least_flat_shift: Share = 0.2
    """The smallest rise of flat groups, as a share of all groups."""

    least_score: Annotated[float, msgspec.Meta(ge=2, le=50)] = 4.5
    """How many standard errors a move must span. Higher is quieter and slower."""

    new_normal_after: Steps = 100
    """After this many train steps, a shift that has not gone away becomes the baseline."""

    eval_new_normal_after: Steps = 10
    """The same for eval steps, which are far fewer."""

    def least_shift_of(self, signal: Signal) -> float:
        """The declaration's own, unless a setting has been changed."""
        key = _SETTINGS.get(signal.name)
        is_set = key and getattr(self, key) != getattr(ShiftSettings(), key)
        return float(getattr(self, key)) if key and is_set else signal.least_shift


_SETTINGS = dict.fromkeys(FAILURE_SIGNALS, "least_shift") | {
    "turns": "least_turns_shift",
    "length": "least_length_shift",
    "reward": "least_reward_shift",
    "flat_groups": "least_flat_shift",
}


class Shift(msgspec.Struct, frozen=True, kw_only=True):
    """One change in one signal. Only its end and its current level change as it goes on."""

    signal: str
    name: str
    """A category's value; `mean` for a number; `share` for a flag; `missing` for the samples that
    lack a reward component; `tokens` or `characters` for length."""
    direction: Direction
    start_step: int
    detected_step: int
    end_step: int | None = None
    """The first step back at the baseline, or the step at which the level became normal."""
    baseline: float
    """In `unit`, and within `dataset` if there is one. For a creep, the best level held."""
    current: float
    """The level of its latest shifted steps; once recovered, the level over the whole shift."""
    current_steps: tuple[int, ...] = ()
    """The steps that `current` is taken over, unless they are all of the shift's."""
    outcome: Outcome | None = None
    baseline_from: int
    baseline_to: int
    """The first and last step of the baseline, both included."""
    kind: Kind = "jump"
    dataset: str | None = None
    """None for the whole run."""
    severity: Severity = "critical"
    incident: int = 1
    """Shared by the shifts of one event, and by no others in the run and split."""
    retroactive: bool = False
    """Found by an upgrade or by new settings in steps that were judged before, so it is no news."""
    with_rising_reward: bool = False
    announced_as: tuple[int, int] | None = None
    """Its `start_step` and `detected_step` before a resume, by which its alert is still known."""

    @property
    def unit(self) -> Unit:
        """Of `baseline` and `current`. A ratio is of samples, but for flat_groups of groups."""
        if self.signal == "length":
            return "characters" if self.name == "characters" else "tokens"
        if self.name != MEAN or self.signal in ENDING_SIGNALS:
            return "ratio"
        family = self.signal.partition(".")[0]
        return "turns" if self.signal == "turns" else "reward" if family == "reward" else "number"

    @property
    def is_reward_rise(self) -> bool:
        return self.signal == "reward" and self.direction == "up"
