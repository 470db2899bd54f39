"""Keeps an incident one incident when a resume replaces the steps that showed it.

Its shifts go on firing until the new attempt has had time to show them again. One that is there
from the attempt's first step is known by the steps and the number that it was first announced with.
"""

import dataclasses
import math
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from exporter.detect.incidents import renumbered
from exporter.detect.shift import Shift
from exporter.ledger.records import Step
from exporter.ledger.run import Run
from exporter.status.judging import Verdict
from exporter.trainers.places import Split

MOST_STEPS_TO_WAIT = 10


class Announced(msgspec.Struct, frozen=True):
    """A shift as it was last shown, and the attempt that it was found in."""

    shift: Shift
    attempt: int


def through_resumes(run: Run, split: Split, verdict: Verdict, keep: bool) -> Verdict:
    """With `keep`, what is shown is stored, since a resume may come while the exporter is down."""
    key = f"{split} announced"
    before = msgspec.json.decode(run.kept(key) or b"[]", type=list[Announced])
    verdict, after = _carried_on(verdict, before, run.current_steps(split), run.attempt)
    if keep and after != before:
        run.keep(key, msgspec.json.encode(after))
    return verdict


def _carried_on(
    verdict: Verdict, announced: Sequence[Announced], steps: Sequence[Step], attempt: int
) -> tuple[Verdict, list[Announced]]:
    before: dict[Shift, Shift] = {}
    waiting = []
    for entry in announced:
        old = entry.shift
        alike = [s for s in verdict.shifts if _subject(s) == _subject(old) and not s.retroactive]
        heirs = [s for s in alike if _course(s) == _course(old)]
        if not heirs and old.end_step is None and attempt > entry.attempt:
            judged = verdict.latest.step if verdict.latest else -1
            redone = [s.step for s in steps if s.attempt > entry.attempt and s.step <= judged]
            heirs = [s for s in alike if redone and s.start_step <= redone[0] <= s.detected_step]
            patience = min(2 * (old.detected_step - old.start_step), MOST_STEPS_TO_WAIT)
            if not heirs and (not redone or redone[-1] - redone[0] < patience):
                waiting.append(entry)
        before |= dict.fromkeys(heirs, old)

    numbers = _incident_numbers(verdict.shifts, before, waiting)
    shown = {}
    for shift in verdict.shifts:
        old = before.get(shift, shift)
        first = old.announced_as or (_course(old) if _course(old) != _course(shift) else None)
        shown[shift] = replace(shift, incident=numbers[shift.incident], announced_as=first)
    recent = [(shown[shift], until) for shift, until in verdict.recent]
    recent += [(entry.shift, math.inf) for entry in waiting]
    kept = [
        Announced(new, attempt)
        for shift, new in shown.items()
        if new != shift or (shift.end_step is None and not shift.retroactive)
    ]
    verdict = dataclasses.replace(verdict, shifts=tuple(shown.values()), recent=tuple(recent))
    return verdict, kept + waiting


def _incident_numbers(
    shifts: Sequence[Shift], before: dict[Shift, Shift], waiting: Sequence[Announced]
) -> dict[int, int]:
    """An incident that goes on keeps its number, and any other that would have it moves up."""
    numbers: dict[int, int] = {}
    for shift, old in before.items():
        if old.incident not in numbers.values():
            numbers.setdefault(shift.incident, old.incident)
    return renumbered(shifts, numbers, {entry.shift.incident for entry in waiting})


def _subject(shift: Shift) -> tuple[object, ...]:
    return shift.signal, shift.name, shift.dataset, shift.direction, shift.kind


def _course(shift: Shift) -> tuple[int, int]:
    return shift.start_step, shift.detected_step
