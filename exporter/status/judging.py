"""Decides which steps the detector sees, and keeps its verdicts without replaying the run."""

import logging
import math
import pickle
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import msgspec
import numpy as np
from msgspec.structs import replace

from exporter.config import Config
from exporter.detect.detector import Detector
from exporter.detect.shift import FAILURE_SIGNALS, Shift
from exporter.ledger.records import Step
from exporter.ledger.run import Run
from exporter.signals.step import StepSamples
from exporter.signals.summarise import summarise
from exporter.trainers.places import Split
from exporter.trainers.registry import Layouts

log = logging.getLogger(__name__)

HOLD_SECONDS = 300
# A step whose dump was older than this when it was read is history, and its shifts are not held.
LIVE_SECONDS = 900

# Only the newest few steps are taken to be still in progress.
OPEN_STEPS = 8
SIZE_HISTORY = 20
# A step in progress counts at this many times the usual size, or the usual time.
OVERSIZE, OVERTIME = 1.5, 2
# Where the pace is unknown or absurdly quick, as in a run that was copied in.
LEAST_WAIT_IN_SETTLES = 6

# A checkpoint is made every so many steps, and the latest so many of each kind are kept.
CHECKPOINTS = ((1, 2), (8, 3), (256, 2))
# Those that lie further back are seldom needed, and are packed.
NEAR_STEPS = 24
# Reading old steps again gives no news, so a long replay for that waits until the reading pauses.
LONG_REPLAY, REREAD_PAUSE = 500, 30

# An eval's only step is cut into slices, and the later ones are compared with the earlier ones.
LEAST_SLICE, MOST_SLICES = 32, 64
OUTAGE_SHARE, OUTAGE_SLICES = 0.8, 2


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the detector says of one split at one time."""

    shifts: tuple[Shift, ...] = ()
    """Ended or active, in order of detection."""
    recent: tuple[tuple[Shift, float], ...] = ()
    """The shifts that may be firing, and until when."""
    steps_needed: int = 1
    """How many more steps the detector needs before its silence means anything."""
    latest: Step | None = None
    """The newest step that has settled, or that is still growing but counts already."""
    due_at: float = math.inf
    """When to decide again, even if no file changes."""
    normal_endings: frozenset[str] = frozenset()
    """Those of the config and those of the run's trainer."""
    is_quiet: bool = False
    """Only a new reading has found the run, and no step has been dumped since."""

    @property
    def judged(self) -> bool:
        return not self.steps_needed

    def firing(self, now: float) -> list[Shift]:
        """Active shifts, and those found in the last five minutes, but no retroactive ones."""
        return [shift for shift, until in self.recent if now < until]


class Reported(msgspec.Struct, frozen=True):
    """The shifts as they stood just before an upgrade or new settings had the dumps read again."""

    cause: tuple[str, int]
    """The new reading, and the run's `reread_through`."""
    through: int
    attempt: int
    shifts: list[Shift]
    at: float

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


class Checkpoint(NamedTuple):
    """The detector after `step`, which is the split's `number`th."""

    step: int
    number: int
    state: Detector | bytes
    has_adopted: bool

    def restored(self) -> Detector:
        if isinstance(self.state, Detector):
            return self.state.copy()
        return cast(Detector, pickle.loads(zlib.decompress(self.state)))

    def packed(self) -> "Checkpoint":
        """A twentieth of the size. The bytes never leave this process."""
        if isinstance(self.state, Detector):
            return self._replace(state=zlib.compress(pickle.dumps(self.state), 1))
        return self


class Verdicts:
    """One split's verdict, kept up to date at a cost that follows what has changed."""

    def __init__(self, config: Config, split: Split, reading: str = "") -> None:
        self._config, self._split, self._reading = config, split, reading
        self._layouts = Layouts(config.layouts)
        self._normal_endings: frozenset[str] = frozenset()
        self._reported: Reported | None = None
        self._checkpoints: list[Checkpoint] = []
        self._changed_from: float = -math.inf
        self._postponed: tuple[float, float] = (math.inf, math.inf)
        """The lowest old step that was read again, and when to replay from it."""
        self._exceptions: set[int] = set()
        """The open steps that count although they have not settled, or the reverse."""
        self._shifts: tuple[Shift, ...] = ()
        self._steps_needed = self._new_detector().steps_needed()

    def decide(
        self,
        run: Run,
        now: float,
        *,
        lowest_change: int | None,
        usual_seconds: float | None,
        judge: bool = True,
        live: bool = True,
        final: bool = False,
    ) -> Verdict:
        """Without `judge` the shifts stay as they are. `live` says that the backlog was read.

        The first call must come before any dump is read with new settings.
        """
        steps = run.current_steps(self._split)
        exceptions, due_at = (set(), math.inf) if final else self._open(steps, usual_seconds, now)
        self._note_changes(run, steps, exceptions, lowest_change, now, final)
        self._keep_reported(run, steps)
        if judge and self._changed_from < math.inf:
            known = set(map(self._key, self._shifts))
            is_first = not self._checkpoints
            self._judge(run, steps)
            if is_first and steps and now - steps[-1].dumped_at >= LIVE_SECONDS:
                # Most runs that are found at a start are over, and will never need them.
                far = [each for each in self._checkpoints[:-1] if isinstance(each.state, bytes)]
                self._checkpoints = [*far, self._checkpoints[-1].packed()]
            for shift in self._shifts if live else ():
                if not shift.retroactive and self._key(shift) not in known:
                    self._hold(run, shift, now)

        latest = next((s for s in reversed(steps) if s.settled or s.step in exceptions), None)
        is_quiet = latest is not None and latest.dumped_at < run.record.quiet_before
        shifts, held = self._shifts, run.record.held_shifts
        if is_quiet:
            # Nobody has heard of this run's incidents, so the next step must still report them.
            shifts = tuple(replace(shift, severity="info", retroactive=True) for shift in shifts)
        recent = (
            (shift, math.inf if shift.end_step is None else held.get(self._key(shift), 0))
            for shift in shifts
            if not shift.retroactive
        )
        return Verdict(
            shifts=shifts,
            recent=tuple((shift, until) for shift, until in recent if now < until),
            steps_needed=self._steps_needed,
            latest=latest,
            due_at=min(due_at, self._postponed[1]) if judge else now,
            normal_endings=self._normal_endings,
            is_quiet=is_quiet,
        )

    def _open(
        self, steps: Sequence[Step], usual_seconds: float | None, now: float
    ) -> tuple[set[int], float]:
        """Which steps are exceptions to "settled steps count", and when that changes by itself."""
        wait = max(usual_seconds or 0, LEAST_WAIT_IN_SETTLES * self._config.settle)
        latest = steps[-OPEN_STEPS - SIZE_HISTORY :]
        exceptions, due_at = set(), math.inf
        for place, step in list(enumerate(latest))[-OPEN_STEPS:]:
            if step.settled and not (step is latest[-1] and step.can_grow):
                continue
            earlier = latest[:place][-SIZE_HISTORY:]
            sizes = sorted(each.samples for each in earlier if each.samples and each.settled)
            overdue_at = (step.started_at or step.gained_at) + OVERTIME * wait
            if not sizes:
                is_only_eval = self._split == "eval" and len(steps) == 1
                counts_at = 0.0 if step.settled or is_only_eval else math.inf
            elif step.settled:
                # Short episodes finish first, so a short step that has only paused would mislead.
                is_short = step.samples < sizes[len(sizes) // 4]
                counts_at = min(step.gained_at + wait, overdue_at) if is_short else 0.0
            else:
                is_oversize = step.samples >= OVERSIZE * sizes[len(sizes) * 3 // 4]
                counts_at = 0.0 if is_oversize else overdue_at
            if counts_at > now:
                due_at = min(due_at, counts_at)
            if step.settled != (counts_at <= now):
                exceptions.add(step.step)
        return exceptions, due_at

    def _note_changes(
        self,
        run: Run,
        steps: Sequence[Step],
        exceptions: set[int],
        lowest: int | None,
        now: float,
        final: bool,
    ) -> None:
        changes: list[float] = [self._changed_from, *(exceptions ^ self._exceptions)]
        self._exceptions = exceptions
        own = self._layouts.named(run.record.layout).normal_endings
        if (normal := frozenset((*self._config.normal_endings, *own))) != self._normal_endings:
            self._normal_endings = normal
            changes.append(-math.inf)
        if lowest is not None:
            reported = self._reported
            is_deep = len(steps) > LONG_REPLAY and lowest < steps[-LONG_REPLAY].step
            if is_deep and reported and lowest <= reported.through:
                self._postponed = min(self._postponed[0], lowest), now + REREAD_PAUSE
                lowest = steps[-OPEN_STEPS].step
            changes.append(lowest)
        if final or now >= self._postponed[1]:
            changes.append(self._postponed[0])
            self._postponed = math.inf, math.inf
        self._changed_from = min(changes)

    def _keep_reported(self, run: Run, steps: Sequence[Step]) -> None:
        record = run.record
        if self._split not in record.reread_through:
            return
        cause, stored = (self._reading, record.reread_through[self._split]), record.verdicts
        if self._reported and self._reported.cause == cause and self._split in stored:
            return
        self._changed_from = -math.inf
        self._reported = msgspec.convert(stored.get(self._split), Reported | None)
        if self._reported is None or self._reported.cause != cause:
            shifts = self._replay(run, steps).shifts()
            through = max((step.step for step in steps if self._counts(step)), default=-1)
            at = record.reading_changed[0]
            self._reported = Reported(cause, through, run.attempt, shifts, at)
            record.verdicts = {**stored, self._split: msgspec.to_builtins(self._reported)}
            run.index.save(record)

    def _judge(self, run: Run, steps: Sequence[Step]) -> None:
        detector = self._replay(run, steps)
        self._changed_from, self._steps_needed = math.inf, detector.steps_needed()
        self._shifts = tuple(detector.shifts())
        if self._split == "eval" and len(steps) == 1 and self._was_seen_to_grow(steps[0]):
            self._shifts = _outages(
                run.samples(steps[0]), steps[0].step, self._config, self._normal_endings
            )

    def _replay(self, run: Run, steps: Sequence[Step]) -> Detector:
        """From the latest checkpoint below the lowest change."""
        checkpoints = [each for each in self._checkpoints if each.step < self._changed_from]
        last = checkpoints[-1] if checkpoints else Checkpoint(-1, 0, self._new_detector(), False)
        detector, has_adopted, previous = last.restored(), last.has_adopted, last.step
        first = bisect_right(steps, last.step, key=lambda step: step.step) if checkpoints else 0
        reported, attempt = self._reported, run.attempt
        covered = filter(reported.covers, reversed(steps)) if reported and not has_adopted else ()
        through = next((step.step for step in covered), -1)

        for number, step in enumerate(steps[first:], first + 1):
            is_new = reported and (step.step > through or step.attempt > reported.attempt)
            if reported and is_new and not has_adopted:
                detector.adopt(reported.as_of(previous, attempt))
                has_adopted = True
            if self._counts(step):
                summary = run.index.summary(step).stats
                detector.observe(step.step, summary, step.reading or self._reading)
            previous = step.step
            if _is_kept(number, len(steps)):
                checkpoints.append(Checkpoint(step.step, number, detector.copy(), has_adopted))
        if reported and not has_adopted:
            detector.adopt(reported.as_of(previous, attempt))
        self._checkpoints = [
            each if len(steps) - each.number < NEAR_STEPS else each.packed()
            for each in checkpoints
            if _is_kept(each.number, len(steps))
        ]
        return detector

    def _counts(self, step: Step) -> bool:
        return step.settled != (step.step in self._exceptions)

    def _was_seen_to_grow(self, step: Step) -> bool:
        """Only then are its rows known to be in order of time."""
        return 0 < step.started_at < step.gained_at - self._config.settle

    def _new_detector(self) -> Detector:
        return Detector(self._config.shifts, self._split, self._normal_endings)

    def _hold(self, run: Run, shift: Shift, now: float) -> None:
        """A shift that is over between two scrapes must still reach Prometheus."""
        record, step = run.record, run.steps[self._split].get(shift.detected_step)
        if step is None or now - step.dumped_at >= LIVE_SECONDS:
            return
        if step.dumped_at < record.quiet_before or (self._reported and self._reported.covers(step)):
            return
        held = {key: until for key, until in record.held_shifts.items() if until > now}
        record.held_shifts = {**held, self._key(shift): now + HOLD_SECONDS}
        run.index.save(record)
        log.info(
            "run %s, %s%s: %s %s went %s from %.3g to %.3g at step %d (%s %s)",
            *(record.name, self._split, f", dataset {shift.dataset}" if shift.dataset else ""),
            *(shift.signal, shift.name, shift.direction, shift.baseline, shift.current),
            *(shift.start_step, shift.severity, shift.kind),
        )

    def _key(self, shift: Shift) -> str:
        """Stored in `RunRecord.held_shifts`."""
        steps = f"{shift.start_step} {shift.detected_step}"
        key = f"{self._split} {shift.signal} {shift.direction} {steps} {shift.name}"
        return key if shift.is_basic else f"{shift.kind} {shift.dataset!r} {key}"


def _is_kept(number: int, steps: int) -> bool:
    return any(not number % every and steps - number < every * kept for every, kept in CHECKPOINTS)


def _outages(
    samples: StepSamples, step: int, config: Config, normal_endings: frozenset[str]
) -> tuple[Shift, ...]:
    """The stretches of one long step in which nearly all rows failed, after rows that did not."""
    size = LEAST_SLICE
    while len(samples) > size * MOST_SLICES:
        size *= 2
    detector, slices = Detector(config.shifts, "train", normal_endings), len(samples) // size
    for number in range(slices):
        rows = np.arange(number * size, (number + 1) * size)
        detector.observe(number, summarise(samples.take(rows)))
    shifts = detector.shifts()
    # The longest episodes finish last, so every eval ends in a stretch of truncated ones.
    expected = {s.incident for s in shifts if (s.signal, s.name) == ("status", "truncated")}
    outages = [
        shift
        for shift in shifts
        if shift.signal in FAILURE_SIGNALS
        and shift.severity == "critical"
        and shift.incident not in expected
        and shift.current >= OUTAGE_SHARE
        and (shift.end_step or slices) - shift.start_step >= OUTAGE_SLICES
    ]
    incidents = list(dict.fromkeys(shift.incident for shift in outages))
    return tuple(
        replace(
            shift,
            **dict.fromkeys(("start_step", "detected_step", "baseline_from", "baseline_to"), step),
            end_step=None if shift.end_step is None else step + 1,
            incident=step + incidents.index(shift.incident),
        )
        for shift in outages
    )
