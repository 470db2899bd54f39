"""Follows a shift from its detection to its end, against a baseline that holds still."""

from itertools import groupby, takewhile
from math import isclose
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from exporter.detect.breakdown import Breakdown
from exporter.detect.criteria import Criteria
from exporter.detect.measures import Baseline, Reading, Readings, level
from exporter.detect.shift import Shift
from exporter.signals.signal import Severity

CURRENT_STEPS = 3
MOST_RECOVERY_STEPS = 10

# The run drifts on during a shift, so afterwards the old baseline must not outweigh newer steps.
OLD_BASELINE_STEPS = 8

# Ending a shift takes less proof than starting one, but enough that a noisy run does not flap.
RETURN_SCORE = 3.5
STILL_SHIFTED_SCORE = 2.0

# A spike is news again if it is clearly this many times as high as the earlier ones.
HIGHER_SPIKE, HIGHER_SPIKE_SCORE = 1.5, 3.0
REMEMBERED_SPIKES = 10

# A lasting shift has gone away when so many steps have less than this much of it left.
LASTING_STEPS, STILL_LASTING = 10, 1 / 3
SUDDEN_STEPS = 2
# As shares of the move: how far the baseline's last steps lie out, and its halves apart.
STILL, PLATEAU = 0.15, 0.5


class Spikes(NamedTuple):
    """The high steps of brief shifts that were reported once, and may recur."""

    readings: Readings
    longest: int
    """The most high steps in a row."""


class ShiftTracker(msgspec.Struct, frozen=True, kw_only=True):
    """A shift, and the readings that decide when it ends."""

    shift: Shift
    baseline: Baseline
    readings: Readings
    """Of every step since the start of a jump; of the latest steps of a creep."""
    before: Breakdown
    """The samples of the baseline."""
    least_recovery: int
    lifetime: int
    """The age after which the level is the new normal."""
    age: int
    worst: float = 0.0
    """The size of a creep when it last grew."""
    level_since: int = 0
    """The step at which a jump last became worse, for the same cause."""
    repeats: Spikes | None = None
    """Set while this only repeats earlier spikes. It is then not reported."""
    found_as: Severity | None = None
    """The severity that a retroactive shift would have had,"""
    is_pending: bool = False
    """and whether it gets that once a new step shows it too."""

    @classmethod
    def resumed(cls, shift: Shift, criteria: Criteria) -> Self:
        """For a shift of which only the report is left, not the steps that showed it."""
        measure, spans = criteria.measure, criteria.spans

        def reading(step: int, value: float) -> Reading:
            samples, (low, high) = 1000, sorted((shift.baseline, shift.current))
            total, tested = samples * value, samples * measure.tested(value)
            return Reading(step, samples, 1, total, tested, 0, low, high)

        sign = 1 if shift.direction == "up" else -1
        return cls(
            shift=shift,
            baseline=Baseline.of(measure, sign, [reading(shift.baseline_to, shift.baseline)]),
            readings=[reading(shift.detected_step, shift.current)] * MOST_RECOVERY_STEPS,
            before=Breakdown(),
            least_recovery=spans.least_recovery,
            lifetime=spans.new_normal_after,
            age=1,
        )

    def with_shift(self, **changes: object) -> Self:
        return replace(self, shift=replace(self.shift, **changes))

    def with_level(self, latest: Readings) -> Self:
        is_whole = (
            self.shift.kind == "jump"
            and not self.shift.outcome
            and isclose(level(latest), level(self.readings))
        )
        steps = () if is_whole else tuple(dict.fromkeys(reading.step for reading in latest))
        return self.with_shift(current=level(latest), current_steps=steps)

    def after(self, step: int, reading: Reading | None) -> Self:
        """One step later. A step without a reading only ages it, so that it ends some day."""
        tracker = replace(self, age=self.age + 1)
        if reading is not None:
            is_creep = self.shift.kind == "creep"
            tracker = replace(tracker, readings=(*self.readings[is_creep:], reading))
            tracker = tracker._follow_creep() if is_creep else tracker._follow_jump()
            if (
                self.is_pending
                and tracker.shift.outcome is None
                and self.baseline.size([reading]) >= 1
            ):
                news = {"severity": self.found_as, "retroactive": False, "detected_step": step}
                tracker = replace(tracker.with_shift(**news), is_pending=False)
        if tracker.shift.outcome is None and tracker.age > self.lifetime:
            return tracker.with_shift(end_step=step, outcome="new_normal")
        return tracker

    def lasting(self) -> Self:
        """Once it is the new normal, it is followed only to learn when it goes away."""
        readings = self.readings[-LASTING_STEPS:]
        return replace(
            self, readings=readings, before=Breakdown(), age=0, worst=self.baseline.size(readings)
        )

    def still_lasting(self, reading: Reading | None) -> Self | None:
        """One step later. None if it has gone away, or has long not been recorded."""
        if reading is None:
            return replace(self, age=self.age + 1) if self.age < self.lifetime else None
        readings = (*self.readings[1 - LASTING_STEPS :], reading)
        if self.baseline.size(readings) < max(self.worst * STILL_LASTING, 1):
            return None
        return replace(self, readings=readings, age=0).with_level(readings)

    def is_sudden(self) -> bool:
        """Whether it came within two steps, out of a baseline that showed nothing of it."""
        size, earlier = self.baseline.size, self.baseline.readings[-CURRENT_STEPS:]
        return len(self.readings) <= SUDDEN_STEPS and size(earlier) < size(self.readings) * STILL

    def follows_plateau(self) -> bool:
        readings, size = self.baseline.readings, self.baseline.size
        half = len(readings) // 2
        return abs(size(readings[half:]) - size(readings[:half])) < size(self.readings) * PLATEAU

    def first_sign(self) -> int:
        """Its start, or an earlier step if it was found so late that its baseline ends shifted."""
        size, first = self.baseline.size, self.shift.start_step
        half = size(self.readings) / 2
        for reading in reversed(self.baseline.readings) if self.shift.kind == "jump" else ():
            if size([reading]) < half:
                break
            first = reading.step
        return first

    def is_receding(self) -> bool:
        return self.baseline.size(self.readings[-1:]) < self.baseline.size(self.readings) / 2

    def next_baseline(self) -> Readings:
        """What an ended jump leaves to judge the following steps by."""
        end = self.shift.end_step
        if self.shift.outcome == "recovered" and end is not None:
            since = [r for r in self.readings if r.step >= end]
            return (*self.baseline.readings[-OLD_BASELINE_STEPS:], *since)
        return self.readings

    def spikes(self) -> Spikes:
        """Its own high steps, after those that it repeats."""
        sizes = [self.baseline.size([r]) for r in self.readings]
        half = max(sizes) / 2
        high = [r for r, size in zip(self.readings, sizes, strict=True) if size >= half]
        runs = [len(list(run)) for is_high, run in groupby(s >= half for s in sizes) if is_high]
        earlier = self.repeats or Spikes((), max(runs, default=0))
        return Spikes((*earlier.readings, *high)[-REMEMBERED_SPIKES:], earlier.longest)

    def exceeds(self, spikes: Spikes) -> bool:
        """Whether this has lasted longer, or gone higher, than those spikes did."""
        size, latest = self.baseline.size, self.readings[-1:]
        usual = size(spikes.readings)
        high = list(takewhile(lambda r: size([r]) >= usual / 2, reversed(self.readings)))
        return len(high) > spikes.longest + 1 or (
            size(latest) > HIGHER_SPIKE * usual
            and self.baseline.score(latest, spikes.readings) >= HIGHER_SPIKE_SCORE
        )

    def _follow_creep(self) -> Self:
        size = self.baseline.size(self.readings)
        if size < 1:
            return self.with_shift(end_step=self.readings[-1].step, outcome="recovered")
        # A level that is still moving is no new normal.
        tracker = replace(self, worst=size, age=0) if size >= self.worst + 1 else self
        return tracker.with_level(self.readings)

    def _follow_jump(self) -> Self:
        if returned := self._steps_since_return():
            end_step, during = self.readings[-returned].step, self.readings[:-returned]
            return self.with_shift(
                end_step=end_step, outcome="recovered", current=level(during), current_steps=()
            )
        # Steps that look normal are left out, or the alert would read "rose from 5% to 5%".
        shifted = [r for r in self.readings[-CURRENT_STEPS:] if self.baseline.size([r]) >= 1]
        return self.with_level(shifted) if shifted else self

    def _steps_since_return(self) -> int:
        """How many of the latest steps are back at the baseline; 0 while that is unproven."""
        baseline, latest = self.baseline, self.readings[-MOST_RECOVERY_STEPS:]
        longest = sum(r.step > self.shift.detected_step for r in latest)
        best, best_score = 0, 0.0
        for length in range(self.least_recovery, longest + 1):
            during, since = self.readings[:-length], self.readings[-length:]
            halfway = baseline.size(during) / 2
            if any(baseline.size(steps) >= halfway for steps in (since[-1:], since[:1], since)):
                continue
            if baseline.is_left(since, STILL_SHIFTED_SCORE):
                continue
            score = baseline.score(during, (*baseline.readings, *since))
            drop = baseline.score(during, since)
            if (drop >= RETURN_SCORE or length == MOST_RECOVERY_STEPS) and score > best_score:
                best, best_score = length, score
        return best
