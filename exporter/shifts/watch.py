"""Watches every name of one signal: opens episodes, follows them and keeps their baselines."""

import copy
from collections.abc import Iterable
from typing import Self

import msgspec

from exporter.shifts.episode import Episode
from exporter.shifts.onset import BASELINE_STEPS, MOST_POOLED_STEPS, Criteria, Onset, find_onset
from exporter.shifts.readings import Reading, Readings
from exporter.shifts.shift import Shift, Signal

KEPT_STEPS = BASELINE_STEPS + MOST_POOLED_STEPS
MOST_ACTIVE = 8


class Frame(msgspec.Struct, frozen=True, gc=False):
    """One signal at one step."""

    readings: dict[str, Reading]
    absent: Reading
    """The reading of every other name."""


class Aftermath(msgspec.Struct, frozen=True):
    """An ended episode, for as long as its steps are among the kept ones."""

    end_step: int
    readings: Readings
    """Its name's history, without the steps of a shift that went away."""
    frames_before: tuple[Frame, ...]
    steps_left: int


def readings_of(name: str, frames: Iterable[Frame]) -> list[Reading]:
    return [frame.readings.get(name, frame.absent) for frame in frames]


class Watch:
    def __init__(self, signal: Signal, criteria: Criteria) -> None:
        self._signal = signal
        self._criteria = criteria
        self._frames: tuple[Frame, ...] = ()
        self._active: dict[str, Episode] = {}
        self._frames_before: dict[str, tuple[Frame, ...]] = {}
        self._aftermaths: dict[str, Aftermath] = {}

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._active = dict(self._active)
        twin._frames_before = dict(self._frames_before)
        twin._aftermaths = dict(self._aftermaths)
        return twin

    def active(self) -> list[Shift]:
        return [episode.shift for episode in self._active.values()]

    def observe(
        self, step: int, frame: Frame | None, suspects: Iterable[str], novel: Iterable[str] = ()
    ) -> list[Shift]:
        """Take a step, and return the shifts that ended with it.

        Only `suspects` can begin a shift. Those that are also `novel` need no further proof.
        """
        if frame is not None:
            self._remember(frame)
        ended = self._follow(step, frame)
        for name in suspects:
            if name not in self._active and len(self._active) < MOST_ACTIVE:
                self._examine(name, name in novel)
        return ended

    def _remember(self, frame: Frame) -> None:
        self._frames = (*self._frames[1 - KEPT_STEPS :], frame)
        self._aftermaths = {
            name: msgspec.structs.replace(
                old,
                readings=(*old.readings[1 - KEPT_STEPS :], *readings_of(name, [frame])),
                steps_left=old.steps_left - 1,
            )
            for name, old in self._aftermaths.items()
            if old.steps_left > 0
        }

    def _follow(self, step: int, frame: Frame | None) -> list[Shift]:
        ended = []
        for name, episode in list(self._active.items()):
            reading = None if frame is None else frame.readings.get(name, frame.absent)
            self._active[name] = episode = episode.after(step, reading, self._criteria)
            shift = episode.shift
            if shift.end_step is not None:
                ended.append(shift)
                del self._active[name]
                before = self._frames_before.pop(name)
                self._aftermaths[name] = Aftermath(
                    end_step=shift.end_step,
                    readings=episode.next_baseline()[-KEPT_STEPS:],
                    frames_before=before if shift.outcome == "recovered" else (),
                    steps_left=KEPT_STEPS,
                )
        return ended

    def _examine(self, name: str, novel: bool) -> None:
        if aftermath := self._aftermaths.get(name):
            readings, not_before = aftermath.readings, aftermath.end_step
        else:
            readings, not_before = readings_of(name, self._frames), None
        onset = find_onset(readings, self._criteria, not_before)
        if onset is not None and self._is_rebound(name, onset):
            return
        if onset is None and novel and len(readings) > self._criteria.least_baseline_steps:
            onset = Onset(1, readings[:-1][-BASELINE_STEPS:], readings[-1:])
        if onset is not None:
            self._active[name] = Episode.begin(self._signal, name, onset)
            self._frames_before[name] = self._frames[: -len(onset.shifted)]

    def _is_rebound(self, name: str, onset: Onset) -> bool:
        """Shares sum to 1: an ending that an incident crowded out comes back when it is over."""
        calm = {other: old.frames_before for other, old in self._aftermaths.items()}
        return any(
            not self._criteria.holds(onset.sign, readings_of(name, frames), onset.shifted)
            for other, frames in (calm | self._frames_before).items()
            if other != name and frames
        )
