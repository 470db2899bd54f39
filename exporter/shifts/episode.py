"""Follows a shift from its detection to its end, against a baseline that holds still."""

from typing import Self

import msgspec
from msgspec.structs import replace

from exporter.shifts.criteria import Criteria
from exporter.shifts.onset import Onset
from exporter.shifts.readings import Reading, Readings, level
from exporter.shifts.shift import Shift, Signal

CURRENT_STEPS = 3
MOST_RECOVERY_STEPS = 10

# The run drifts on during a shift, so afterwards the old baseline must not outweigh newer steps.
OLD_BASELINE_STEPS = 8

# Ending a shift takes less proof than starting one, but enough that a noisy run does not flap.
RETURN_SCORE = 3.5
STILL_SHIFTED_SCORE = 2.0


class Episode(msgspec.Struct, frozen=True):
    shift: Shift
    sign: int
    baseline: Readings
    readings: Readings
    """Of every step since the start."""
    age: int

    @classmethod
    def begin(cls, signal: Signal, name: str, onset: Onset) -> Self:
        shift = Shift(
            signal=signal,
            name=name,
            direction="up" if onset.sign > 0 else "down",
            start_step=onset.shifted[0].step,
            detected_step=onset.shifted[-1].step,
            baseline=level(onset.baseline),
            current=level(onset.shifted),
            baseline_from=onset.baseline[0].step,
            baseline_to=onset.baseline[-1].step,
        )
        return cls(shift, onset.sign, onset.baseline, onset.shifted, len(onset.shifted))

    def after(self, step: int, reading: Reading | None, criteria: Criteria) -> Self:
        """One step later. A step without a reading only ages it, so that it ends some day."""
        episode = replace(self, age=self.age + 1)
        if reading is not None:
            episode = replace(episode, readings=(*self.readings, reading))
            episode = replace(episode, shift=episode._judge(criteria))
        if episode.shift.outcome is None and episode.age > criteria.new_normal_after:
            shift = replace(episode.shift, end_step=step, outcome="new_normal")
            return replace(episode, shift=shift)
        return episode

    def next_baseline(self) -> Readings:
        """What an ended episode leaves to judge the following steps by."""
        end = self.shift.end_step
        if self.shift.outcome == "recovered" and end is not None:
            since = [r for r in self.readings if r.step >= end]
            return (*self.baseline[-OLD_BASELINE_STEPS:], *since)
        return self.readings

    def _judge(self, criteria: Criteria) -> Shift:
        if returned := self._steps_since_return(criteria):
            end_step, during = self.readings[-returned].step, self.readings[:-returned]
            return replace(
                self.shift, end_step=end_step, outcome="recovered", current=level(during)
            )
        # Steps that look normal are left out, or the alert would read "rose from 5% to 5%".
        shifted = [r for r in self.readings[-CURRENT_STEPS:] if self._size([r], criteria) >= 1]
        return replace(self.shift, current=level(shifted)) if shifted else self.shift

    def _steps_since_return(self, criteria: Criteria) -> int:
        """How many of the latest steps are back at the baseline; 0 while that is unproven."""
        latest = self.readings[-MOST_RECOVERY_STEPS:]
        longest = sum(r.step > self.shift.detected_step for r in latest)
        best, best_score = 0, 0.0
        for length in range(criteria.spans.least_recovery, longest + 1):
            during, since = self.readings[:-length], self.readings[-length:]
            if self._still_shifted(since, criteria):
                continue
            halfway = self._size(during, criteria) / 2
            edges = (since, since[:1], since[-1:])
            if any(self._size(steps, criteria) >= halfway for steps in edges):
                continue
            score = criteria.score(self.sign, (*self.baseline, *since), during)
            drop = criteria.score(self.sign, since, during)
            if (drop >= RETURN_SCORE or length == MOST_RECOVERY_STEPS) and score > best_score:
                best, best_score = length, score
        return best

    def _still_shifted(self, readings: Readings, criteria: Criteria) -> bool:
        return (
            self._size(readings, criteria) >= 1
            and criteria.score(self.sign, self.baseline, readings) >= STILL_SHIFTED_SCORE
        )

    def _size(self, readings: Readings, criteria: Criteria) -> float:
        return criteria.size(self.sign, self.shift.baseline, readings)
