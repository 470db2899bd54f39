"""What the exporter found when it looked at a run's text by itself, and what that changes.

Phrases are transcript text. Pages, `report` and notifications quote them, and metrics never do.
"""

import dataclasses
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from exporter.detect.shift import Shift
from exporter.signals.conversation import Part
from exporter.signals.summary import Summary, pool
from exporter.status.judging import Verdict


class Learned(msgspec.Struct, frozen=True, kw_only=True):
    """A phrase of the model's that became commoner."""

    text: str
    part: Part
    example: str
    rate: float
    baseline_rate: float
    """Before `first_step`."""
    advantage: float | None
    first_step: int
    steps: tuple[int, int]
    baseline: tuple[int, int]
    """The first and last step of each side of the comparison."""
    is_rewarded: bool
    has_taken_over: bool


class Jump(msgspec.Struct, frozen=True):
    """How often a jump of reward has been looked at, and the new phrase that is paid for in it."""

    looks: int = 0
    phrase: Learned | None = None


class Looks(msgspec.Struct, frozen=True):
    """All that is kept of a run's train steps."""

    until: tuple[int, int] = (0, 0)
    """The attempt, and the step below which the latest steps were compared with the earlier."""
    learned: tuple[Learned, ...] = ()
    jumps: dict[str, Jump] = {}

    def phrase_of(self, shift: Shift) -> Learned | None:
        return self.jumps.get(key_of(shift), Jump()).phrase if shift.is_reward_rise else None


def key_of(shift: Shift) -> str:
    start, detected = shift.announced_as or (shift.start_step, shift.detected_step)
    return f"{start} {detected} {shift.dataset or ''}"


def with_looks(verdict: Verdict, looks: Looks, steps: Sequence[Summary]) -> Verdict:
    """A jump of reward that pays for a new phrase is critical, and stays bad while it lasts."""

    def judged(shift: Shift) -> Shift:
        is_paid = shift.severity == "warning" and looks.phrase_of(shift)
        return replace(shift, severity="critical") if is_paid else shift

    def lasts(shift: Shift) -> bool:
        if not looks.phrase_of(shift) or shift.outcome != "new_normal":
            return False
        recent = pool(steps)
        own = recent if shift.dataset is None else recent.datasets.get(shift.dataset)
        level = own.reward_mean if own else None
        return level is not None and level > shift.baseline / 2 + shift.current / 2

    shifts, known = tuple(map(judged, verdict.shifts)), set(map(key_of, verdict.lasting))
    return dataclasses.replace(
        verdict,
        shifts=shifts,
        recent=tuple((judged(shift), until) for shift, until in verdict.recent),
        lasting=(*verdict.lasting, *(s for s in shifts if key_of(s) not in known and lasts(s))),
    )
