"""The answer of /api/v1/digest. `report --url` reads it, and so this imports nothing slow."""

import re
import time
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

TROUBLES = ("critical", "warning")
PERIOD = r"^([0-9]{1,9}[smhdw])+$"
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def seconds_of(period: str) -> int:
    return sum(int(count) * SECONDS[unit] for count, unit in re.findall(r"(\d+)(\w)", period))


def clock_time(
    moment: float, near: float, zone: Callable[[float], time.struct_time] = time.localtime
) -> str:
    """With its date, unless that is the one of `near`."""
    then = zone(moment)
    return time.strftime("%H:%M" if then[:3] == zone(near)[:3] else "%d %b %H:%M", then)


class FindingRow(msgspec.Struct, frozen=True):
    """One thing that holds now."""

    state: str
    severity: str
    summary: str
    key: str | None
    """What /acknowledgements takes. Null if it cannot be acknowledged."""
    acknowledged: bool


class Event(msgspec.Struct, frozen=True, kw_only=True):
    """One line of a run's history."""

    kind: Literal["incident", "finding", "resume", "note"]
    """An incident is made of shifts, and a finding is any other trouble."""
    at: float
    """When its first step was dumped, or the note written."""
    step: int | None
    summary: str
    url: str | None
    severity: str = "info"
    ended_at: float | None = None
    end_step: int | None = None
    cause: str | None = None
    acknowledged: bool = False

    @property
    def is_past(self) -> bool:
        return self.ended_at is not None or self.kind in ("resume", "note")

    @property
    def order(self) -> tuple[float, int]:
        """Within a minute by step, since the files of a copy have their times in any order."""
        return self.at // 60, self.step or 0

    @property
    def label(self) -> str:
        label = {"note": f"note at step {self.step}", "resume": "resume"}.get(self.kind)
        label = label or self.severity + ", ended" * self.is_past
        return label + ", acknowledged" * self.acknowledged


class DigestRow(msgspec.Struct, kw_only=True):
    """One split of a run."""

    run: str
    split: str
    trainer: str
    current_step: int | None
    last_dump_at: float
    state: str
    severity: str
    findings: list[FindingRow]
    """The reason for the state, and then every other trouble."""
    last_good_step: int | None
    """The last before its worst trouble began, or else the newest. Null if none is known."""
    fails_on: list[str]
    """The severities at which a gate fails."""
    doubt: str | None
    """Why a gate cannot pass it, though nothing may be wrong."""
    history: list[Event]
    """The oldest first."""
    advice: str | None
    """What would supply a stop reason, if none is recorded."""
    notes: list[str]
    """What was assumed where the run's files could not decide."""
    url: str | None

    @property
    def trouble(self) -> str | None:
        """A run that has stopped raises no alert, but what was wrong with it then still is."""
        severities = {finding.severity for finding in self.findings}
        return next((each for each in TROUBLES if each in severities), None)

    @property
    def is_over(self) -> bool:
        return self.state in ("finished", "retired")


class ProblemRow(msgspec.Struct):
    """A file that was not read, or not all of it."""

    file: str
    condition: str
    bad_rows: int
    cause: str


class Digest(msgspec.Struct, kw_only=True):
    """The worst run first."""

    rows: list[DigestRow]
    total: int
    at: float
    doubts: list[str]
    """Why runs may be missing from the rows."""
    problems: list[ProblemRow]
    causes_pending: bool
    """Some causes are still being looked for, so asking again gives more."""
    ignored: list[str] | UnsetType = UNSET

    @property
    def troubled(self) -> int:
        """How many runs need attention."""
        return len({row.run for row in self.rows if row.trouble and not row.is_over})
