"""What the detector reports, and its settings."""

from typing import Annotated, Literal

import msgspec

Signal = Literal["stop_reason", "status", "turns", "reward", "unscored", "flat_groups", "length"]
Kind = Literal["jump", "creep"]
Direction = Literal["up", "down"]
Severity = Literal["critical", "warning", "info"]
Outcome = Literal["recovered", "new_normal"]
Unit = Literal["ratio", "turns", "reward", "tokens", "characters"]

SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")
"""The worst comes first."""

ENDING_SIGNALS: tuple[Signal, ...] = ("stop_reason", "status")
BASIC_SIGNALS: tuple[Signal, ...] = (*ENDING_SIGNALS, "turns")
FAILURE_SIGNALS: tuple[Signal, ...] = (*ENDING_SIGNALS, "unscored")
"""Those that single out samples: each sample has the ending, or lacks a reward, or does not."""
CRITICAL_SIGNALS: tuple[Signal, ...] = (*FAILURE_SIGNALS, "reward")

MEAN, SHARE = "mean", "share"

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

    least_flat_shift: Share = 0.2
    """The smallest rise of flat groups, as a share of all groups."""

    least_score: Annotated[float, msgspec.Meta(ge=2, le=50)] = 4.5
    """How many standard errors a move must span. Higher is quieter and slower."""

    new_normal_after: Steps = 100
    """After this many train steps, a shift that has not gone away becomes the baseline."""

    eval_new_normal_after: Steps = 10
    """The same for eval steps, which are far fewer."""


class Shift(msgspec.Struct, frozen=True, kw_only=True):
    """One change in one signal. Only its end and its current level change as it goes on."""

    signal: Signal
    name: str
    """The stop reason or status; `mean` for turns and reward; `share` for unscored and flat_groups;
    `tokens` or `characters` for length."""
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
    announced_as: tuple[int, int] | None = None
    """Its `start_step` and `detected_step` before a resume, by which its alert is still known."""

    @property
    def unit(self) -> Unit:
        """Of `baseline` and `current`. A ratio is of samples, but for flat_groups of groups."""
        if self.signal == "length":
            return "characters" if self.name == "characters" else "tokens"
        if self.signal == "turns" or self.signal == "reward":
            return self.signal
        return "ratio"

    @property
    def is_basic(self) -> bool:
        """A whole-run jump of an ending or of turns."""
        return self.kind == "jump" and self.dataset is None and self.signal in BASIC_SIGNALS
