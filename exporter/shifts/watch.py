"""Watches every name of one signal: opens episodes, follows them and keeps their baselines."""

import copy
from collections.abc import Iterable
from typing import Self

import msgspec

from exporter.shifts.criteria import Criteria
from exporter.shifts.episode import Episode
from exporter.shifts.onset import Onset, find_onset
from exporter.shifts.readings import Frame, Readings
from exporter.shifts.shift import Shift, Signal

MOST_ACTIVE = 8  # Each active shift is three series and an alert.


class Aftermath(msgspec.Struct, frozen=True):
    """An ended shift, for as long as its steps would be among the compared ones."""

    shift: Shift
    readings: Readings
    """Its name's history, without the steps of a shift that went away."""
    steps_left: int

    def after(self, frame: Frame) -> "Aftermath":
        readings = (*self.readings, frame.of(self.shift.name))
        return Aftermath(self.shift, readings, self.steps_left - 1)


class Watch:
    def __init__(self, signal: Signal, criteria: Criteria) -> None:
        self._signal = signal
        self._criteria = criteria
        self._spans = criteria.spans
        self._frames: tuple[Frame, ...] = ()
        self._active: dict[str, Episode] = {}
        self._aftermaths: dict[str, Aftermath] = {}

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._active = dict(self._active)
        twin._aftermaths = dict(self._aftermaths)
        return twin

    def active(self) -> list[Shift]:
        return [episode.shift for episode in self._active.values()]

    def disturbances(self) -> list[Shift]:
        """The shifts that are active or lately went away, and so may distort other baselines."""
        ended = [aftermath.shift for aftermath in self._aftermaths.values()]
        return self.active() + [shift for shift in ended if shift.outcome == "recovered"]

    def advance(self, step: int, frame: Frame | None) -> list[Shift]:
        """Take a step, and return the shifts that ended with it."""
        if frame is not None:
            self._remember(frame)
        ended = []
        for name, episode in list(self._active.items()):
            reading = None if frame is None else frame.of(name)
            self._active[name] = episode = episode.after(step, reading, self._criteria)
            if episode.shift.end_step is not None:
                ended.append(self._active.pop(name).shift)
                self._aftermaths[name] = Aftermath(
                    episode.shift, episode.next_baseline(), self._spans.compared
                )
        return ended

    def examine(self, name: str, disturbances: Iterable[Shift], *, novel: bool = False) -> None:
        """Open an episode if the latest steps show a shift. A `novel` name needs no more proof."""
        if name in self._active or len(self._active) >= MOST_ACTIVE:
            return
        if aftermath := self._aftermaths.get(name):
            readings, not_before = aftermath.readings, aftermath.shift.end_step
        else:
            frames = self._frames[-self._spans.compared :]
            readings, not_before = [frame.of(name) for frame in frames], None
        onset = find_onset(readings, self._criteria, not_before)
        if onset is None and novel and len(readings) > self._spans.least_baseline:
            onset = Onset(1, self._criteria.baseline(readings, 1), readings[-1:])
        if onset is None:
            return
        if novel or not any(self._is_rebound(name, onset, other) for other in disturbances):
            self._active[name] = Episode.begin(self._signal, name, onset)

    def _remember(self, frame: Frame) -> None:
        # Enough for the baseline of the oldest disturbance.
        kept = self._criteria.new_normal_after + 2 * self._spans.compared
        self._frames = (*self._frames[-kept:], frame)
        self._aftermaths = {
            name: old.after(frame) for name, old in self._aftermaths.items() if old.steps_left > 0
        }

    def _is_rebound(self, name: str, onset: Onset, other: Shift) -> bool:
        """Whether this only undoes a side effect: what an incident crowded out comes back."""
        own = (other.signal, other.name) == (self._signal, name)
        if own or other.start_step >= onset.shifted[0].step:
            return False
        earlier = [frame for frame in self._frames if frame.step < other.start_step]
        calm = [frame.of(name) for frame in earlier[-self._spans.baseline :]]
        return bool(calm) and not self._criteria.holds(onset.sign, calm, onset.shifted)
