"""The detector's verdict."""

from typing import Literal

import msgspec

Signal = Literal["stop_reason", "status", "turns"]
Direction = Literal["up", "down"]
Outcome = Literal["recovered", "new_normal"]


class Shift(msgspec.Struct, frozen=True, kw_only=True):
    """One episode of change. The first five fields are metric labels, and never change."""

    signal: Signal
    name: str
    direction: Direction
    start_step: int
    detected_step: int
    end_step: int | None = None
    """The first step back at the baseline, or the step at which the level became normal."""
    baseline: float
    current: float
    """The level of its latest shifted steps; once recovered, the level over the whole shift."""
    outcome: Outcome | None = None
    baseline_from: int
    baseline_to: int
    """The first and last step of the baseline, both included."""
