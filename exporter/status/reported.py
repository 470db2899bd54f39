"""What was said of a run before it was read or judged in a new way, so that that pages nobody."""

import msgspec
from msgspec.structs import replace

from exporter.detect.shift import STEP_TIME, Shift
from exporter.ledger.records import Step


class Reported(msgspec.Struct, frozen=True, kw_only=True):
    """The verdict as it stood just before an upgrade or new settings."""

    through: int
    attempt: int
    at: float
    shifts: list[Shift]
    levels: list[str] = []
    is_upgrade: bool = False
    """What a new version finds in old steps is news once a new step shows it too."""

    def covers(self, step: Step) -> bool:
        """The new reading can number the old steps otherwise, and so leave room for new ones."""
        was_there = step.step <= self.through and step.found_at <= self.at
        return (was_there or step.is_history) and step.attempt <= self.attempt

    def as_of(self, step: int, attempt: int) -> list[Shift]:
        """A resume takes back whatever was found in the steps that it replaces."""
        if attempt <= self.attempt:
            return self.shifts
        return [
            replace(shift, end_step=None, outcome=None) if (shift.end_step or 0) > step else shift
            for shift in self.shifts
            if shift.detected_step <= step
        ]


class Told(msgspec.Struct, frozen=True):
    """The latest verdict, which the index keeps."""

    version: str
    """Of the exporter,"""
    definitions: str
    """and a hash of how it read the dumps and of the signals."""
    shifts: list[Shift]
    levels: list[str]
    """The keys of those that alert."""
    reported: Reported | None


def known_before_format_3(shifts: list[Shift]) -> list[Shift]:
    """Older indexes kept no verdict. Their summaries give it again, but for these findings."""
    return [
        shift
        for shift in shifts
        if shift.signal != STEP_TIME and not (shift.with_rising_reward and shift.severity != "info")
    ]
