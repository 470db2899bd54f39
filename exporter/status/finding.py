"""One thing to say about a run, and the names by which alerts know it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import msgspec
from xxhash import xxh3_64_hexdigest

from exporter.detect.levels import Level as BadLevel
from exporter.detect.shift import ENDING_SIGNALS, Shift
from exporter.ledger.roots import PathFault
from exporter.status.looks import Learned
from exporter.status.notebook import Acknowledgement
from exporter.text import encodable
from exporter.trainers.places import Split

Level = Literal["critical", "warning", "info", "ok"]
LEVELS: tuple[Level, ...] = ("critical", "warning", "info", "ok")
"""The severities of shifts, and `ok`, which is the only one to be shown in green."""

_RUIN = -1
"""Stands for the incident of a run that is broken with no shift to speak for it."""

# Any other signal's is RolloutSignalShift.
_ALERT_OF_JUMP = {
    "stop_reason": "RolloutStopReasonShift",
    "status": "RolloutStatusShift",
    "unscored": "RolloutUnscoredShift",
    "reward": "RolloutRewardShift",
    "turns": "RolloutTurnsShift",
    "length": "RolloutLengthShift",
    "flat_groups": "RolloutFlatGroupsShift",
}


class State(StrEnum):
    """One word for how a run is doing. Among findings of one severity, the first here wins."""

    FINISHED = "finished"
    """Its folder has a FINISHED file that is newer than its last dump."""
    RETIRED = "retired"
    """It has been silent for so long that nobody is waiting for it."""
    UNREACHABLE = "unreachable"
    """Its folder or PATH is missing, emptied or unreadable, or does not answer."""
    STALE = "stale"
    """The numbers are of the past: the index cannot be written, or eval has stopped."""
    SILENT = "silent"
    """Train dumps have stopped."""
    UNREAD = "unread"
    """A backlog of its dumps is still being read."""
    BROKEN = "broken"
    """Nothing can be learned from its newest steps."""
    SHIFTED = "shifted"
    DEGRADED = "degraded"
    """Something is at a bad level, whether or not it ever moved there."""
    SLOWED = "slowed"
    UNREADABLE = "unreadable"
    """Some of its dumps, or many rows of the newest, cannot be read."""
    RECOVERED = "recovered"
    """A shift is over, but its alert is still firing."""
    UNRECORDED = "unrecorded"
    """Its dumps have no stop reason, status or reward to judge."""
    UNJUDGED = "unjudged"
    """It has too few steps for the detector's silence to mean anything."""
    ACTIVE = "active"
    """It is being read and judged, and nothing is wrong."""


_LEVEL_OF_STATE: dict[State, Level] = {State.RECOVERED: "info", State.ACTIVE: "ok"}
_ALERT_OF_STATE: dict[tuple[State, Level], str] = {
    (State.UNREACHABLE, "critical"): "RolloutStorageUnreachable",
    (State.UNREACHABLE, "warning"): "RolloutPathFault",
    (State.STALE, "critical"): "RolloutIndexUnwritable",
    (State.SILENT, "critical"): "RolloutRunStalled",
    (State.BROKEN, "critical"): "RolloutRunBroken",
    (State.DEGRADED, "warning"): "RolloutAbnormalEndingHigh",
    (State.SLOWED, "warning"): "RolloutRunSlowed",
    (State.UNREADABLE, "warning"): "RolloutDumpUnreadable",
}


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing to say about a run or a PATH. `queries.wording` puts it in a sentence."""

    state: State
    severity: Level
    """That of its alert."""
    split: Split | None = None
    """None if it is about the whole run, or a PATH."""
    step: int | None = None
    """The step to look at."""
    signal: str | None = None
    name: str | None = None
    dataset: str | None = None
    baseline: float | None = None
    """A shift's baseline, or the usual seconds of a step."""
    current: float | None = None
    """A shift's or an ending's level, the seconds of a slow step, or a count of files or steps."""
    since: float | None = None
    """When the last dump or the last good scan was."""
    path: str | None = None
    fault: PathFault | None = None
    cause: str | None = None
    """Why a function of the user's gave no value."""
    unrecorded: tuple[str, ...] = ()
    """The fields that the newest steps lack."""
    shift: Shift | None = None
    leads: bool = False
    """Its shift speaks for its incident, and the incident's other shifts are muted."""
    followers: tuple[Shift, ...] = ()
    """The other active shifts of the incident that it leads."""
    levels: tuple[BadLevel, ...] = ()
    """The ways in which the run is broken, or one other bad level."""
    follows: int | None = None
    """The incident that has paged already for a broken run."""
    is_quiet: bool = False
    """It is shown, but raises no alert."""
    phrase: Learned | None = None
    """The wording that its jump of reward pays for, or else that has taken over the answers."""
    history: tuple[Shift, ...] = ()
    """For the finding that nothing is wrong: all the shifts that the split has had."""
    run: str | None = None
    acknowledgement: Acknowledgement | None = None
    """With one it is still shown, but notifies nobody."""

    @property
    def level(self) -> Level:
        """How it is shown: neither a shift that is over nor an improvement is trouble.

        Nor is a lasting level that someone has accepted, short of a critical one.
        """
        if self.acknowledgement and (self.state, self.severity) == (State.DEGRADED, "warning"):
            return "ok"
        return _LEVEL_OF_STATE.get(self.state, self.severity)

    @property
    def alert(self) -> str | None:
        """The alert that it raises, which is also the heading of its section in the runbook."""
        if self.is_quiet:
            return None
        if self.shift:
            return alert_of(self.shift)
        if self.phrase:
            return "RolloutSignalShift"
        if self.levels and self.state is State.DEGRADED:
            is_saturated = self.levels[0].kind == "saturated"
            return "RolloutRewardSaturated" if is_saturated else "RolloutSignalShift"
        return _ALERT_OF_STATE.get((self.state, self.severity))

    @property
    def is_lone_ruin(self) -> bool:
        return self.state is State.BROKEN and self.follows is None

    @property
    def can_be_acknowledged(self) -> bool:
        """A fault of the storage or the index is about all runs, and leaves them unwatched."""
        is_the_runs = self.path is None and self.state is not State.STALE
        return is_the_runs and self.severity in ("critical", "warning")

    @property
    def identity(self) -> dict[str, str | None]:
        """The labels of its alert."""
        labels = {
            "path": self.path and encodable(self.path),
            "split": self.split,
            "signal": self.signal,
            "name": self.name,
            "dataset": self.dataset,
            "severity": self.severity,
            "alert": self.alert,
        }
        if shift := self.shift:
            start, detected = shift.announced_as or (shift.start_step, shift.detected_step)
            labels |= {
                "direction": shift.direction,
                "start_step": str(start),
                "detected_step": str(detected),
                "kind": shift.kind,
                "incident": str(shift.incident),
                "role": "lead" if self.leads else "follower",
            }
        elif self.follows is not None:
            labels |= {"incident": str(self.follows), "role": "follower"}
        return labels

    @property
    def key(self) -> str:
        """A shift keeps its key when it recovers, so that its alert does not start anew."""
        owner = {"run": self.run} if self.run else {}
        unique = (owner, self.identity, None if self.shift else self.state.value)
        return xxh3_64_hexdigest(msgspec.json.encode(unique))

    def incident_among(self, findings: Sequence["Finding"]) -> tuple[Split | None, int] | None:
        """An ending that is high belongs to the incident in which it shifted, or broke the run."""
        if self.shift:
            return self.split, self.shift.incident
        if self.follows is not None:
            return self.split, self.follows
        if self.is_lone_ruin:
            return self.split, _RUIN
        is_high = self.name and self.state is State.DEGRADED
        for other in findings if is_high else ():
            is_same = (other.split, other.signal, other.name) == (
                self.split,
                self.signal,
                self.name,
            )
            if is_same and other.shift and other.severity != "info":
                return self.split, other.shift.incident
        ruins = (f for f in findings if is_high and f.is_lone_ruin and f.split == self.split)
        return (self.split, _RUIN) if any(ruins) else None


def alert_of(shift: Shift) -> str:
    if shift.severity == "info":
        is_ending = shift.signal in ENDING_SIGNALS and not shift.retroactive
        return "RolloutNormalEndingShift" if is_ending else "RolloutHarmlessShift"
    if shift.signal not in _ALERT_OF_JUMP:
        return "RolloutSignalShift"
    return "RolloutCreep" if shift.kind == "creep" else _ALERT_OF_JUMP[shift.signal]
