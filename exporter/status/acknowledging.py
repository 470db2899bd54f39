"""Which findings an acknowledgement covers: those of one incident, until it gets worse or ends."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from exporter.detect.shift import Shift
from exporter.status.finding import LEVELS, Finding, State
from exporter.status.notebook import Acknowledgement, Mark
from exporter.status.snapshots import RunSnapshot

WORSE_BY = 2
"""A finding that is this many times as far from its baseline is news again."""
STEPS_TO_FORGET = 10
"""One that comes back sooner has only flickered, and is still the same."""


def marks_for(finding: Finding, findings: Sequence[Finding]) -> tuple[Mark, ...]:
    incident = finding.incident_among(findings)
    return tuple(
        Mark(_subject(each), each.severity, _size(each))
        for each in findings
        if each == finding or (incident and each.incident_among(findings) == incident)
    )


def with_acknowledgements(
    run: RunSnapshot, findings: list[Finding], acknowledgements: Sequence[Acknowledgement]
) -> list[Finding]:
    known: dict[int, Acknowledgement] = {}
    for each in acknowledgements:
        if not is_outgrown(each, members := covered(each, run, findings)):
            known |= {id(member): each for member in members}
    muted = {(f.split, f.shift.incident) for f in findings if f.shift and id(f) in known}
    # What is new cannot leave the paging to an incident that no longer pages.
    return [
        replace(f, acknowledgement=known[id(f)])
        if id(f) in known
        else replace(f, follows=None)
        if (f.split, f.follows) in muted
        else f
        for f in findings
    ]


def covered(
    acknowledgement: Acknowledgement, run: RunSnapshot, findings: Sequence[Finding]
) -> list[Finding]:
    """Shifts that join a known incident are covered. A run that breaks afterwards is not."""
    marks = acknowledgement.subjects
    # Found through their shifts, since a rebuilt index may number incidents differently.
    incidents = {
        (name, shift.incident)
        for name, split in run.splits.items()
        for shift in split.shifts
        if _subject_of_shift(name, shift) in marks
    }
    return [
        each
        for each in findings
        if _subject(each) in marks
        or (each.follows is None and each.incident_among(findings) in incidents)
    ]


def is_outgrown(acknowledgement: Acknowledgement, members: Sequence[Finding]) -> bool:
    marks = acknowledgement.subjects
    worst = min(LEVELS.index(mark.severity) for mark in marks.values())
    for member in members:
        rank, mark = LEVELS.index(member.severity), marks.get(_subject(member))
        has_grown = mark and mark.size and (_size(member) or 0) > WORSE_BY * mark.size
        if rank < worst or (rank == worst and has_grown and member.state is not State.RECOVERED):
            return True
    return False


def reviewed(
    acknowledgement: Acknowledgement, run: RunSnapshot, findings: Sequence[Finding]
) -> Acknowledgement | None:
    """None once it is spent, so that it cannot silence a later incident of the same kind."""
    members = covered(acknowledgement, run, findings)
    step = max(split.current_step or 0 for split in run.splits.values())
    gone_at = step if acknowledgement.gone_at_step is None else acknowledgement.gone_at_step
    if is_outgrown(acknowledgement, members) or (
        not members and abs(step - gone_at) >= STEPS_TO_FORGET
    ):
        return None
    return msgspec.structs.replace(acknowledgement, gone_at_step=None if members else gone_at)


def _subject(finding: Finding) -> str:
    """Unlike its key, this stays as a finding changes its role, its severity or its alert."""
    if finding.shift:
        return _subject_of_shift(finding.split, finding.shift)
    level = finding.levels[0].key if finding.levels else None
    stall = int(finding.since or 0) if finding.state is State.SILENT else None
    phrase = finding.phrase and finding.phrase.first_step
    named = finding.split, finding.state, finding.signal, finding.name, finding.dataset
    return msgspec.json.encode((*named, level, stall, phrase)).decode()


def _subject_of_shift(split: str | None, shift: Shift) -> str:
    start = shift.announced_as[0] if shift.announced_as else shift.start_step
    named = split, shift.signal, shift.name, shift.dataset, shift.direction, start
    return msgspec.json.encode(named).decode()


def _size(finding: Finding) -> float | None:
    """A level has no baseline to be far from."""
    if finding.current is None or (finding.baseline is None and finding.state != State.UNREADABLE):
        return None
    return abs(finding.current - (finding.baseline or 0))
