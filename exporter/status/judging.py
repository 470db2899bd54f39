"""Decides which steps the detector sees, and keeps its verdicts without replaying the run."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import msgspec
import numpy as np
import zstandard
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from exporter import __version__
from exporter.config import Config
from exporter.detect.detector import Detector
from exporter.detect.levels import Level
from exporter.detect.shift import FAILURE_SIGNALS, STEP_TIME, Shift
from exporter.ledger.records import Step
from exporter.ledger.run import Run
from exporter.signals.step import StepSamples
from exporter.signals.summarise import summarise
from exporter.signals.summary import MEAN, Summary, Sums
from exporter.status.reported import Reported, Told, known_before_format_3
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
# The latest of the rarest kind is stored, and a restart goes on from it.
CHECKPOINTS = ((1, 2), (8, 3), (256, 2))
# Those that lie further back are seldom needed, and are packed.
NEAR_STEPS = CHECKPOINTS[0][1]
# Reading old steps again gives no news, so a long replay for that waits until the reading pauses.
LONG_REPLAY, REREAD_PAUSE = 500, 30

# The time of a step is a median, which a checkpoint or an eval does not move. Under a second, file
# times are more likely those of a copy.
TIMED_STEPS, LEAST_SECONDS = 3, 1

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
    lasting: tuple[Shift, ...] = ()
    """The harmful shifts that became the new normal, and have not gone away."""
    levels: tuple[Level, ...] = ()
    unconfirmed: frozenset[str] = frozenset()
    """The keys of the levels that only a new reading of old steps has found."""

    @property
    def judged(self) -> bool:
        return not self.steps_needed

    def firing(self, now: float) -> list[Shift]:
        """Active shifts, and those found in the last five minutes, but no retroactive ones."""
        return [shift for shift, until in self.recent if now < until]


class Checkpoint(NamedTuple):
    """The detector after `step`, which is the split's `number`th."""

    step: int
    number: int
    state: Detector | bytes
    has_adopted: bool

    def packed(self) -> "Checkpoint":
        """A twentieth of the size."""
        if isinstance(self.state, Detector):
            # A copy, since the library's result keeps the room that the worst case would take.
            packed = memoryview(zstandard.compress(self.state.dump(), 1)).tobytes()
            return self._replace(state=packed)
        return self


_STORED = msgspec.msgpack.Decoder(tuple[str, tuple[int, int, bytes, bool]])
"""A checkpoint, after a hash of all that it follows from."""


class Verdicts:
    """One split's verdict, kept up to date at a cost that follows what has changed."""

    def __init__(self, config: Config, split: Split, reading: str = "") -> None:
        self._config, self._split, self._reading = config, split, reading
        self._layouts = Layouts(config.layouts)
        self._normal_endings: frozenset[str] = frozenset()
        self._signals = config.declared
        self._definitions = xxh3_64_hexdigest(repr((reading, self._signals.definitions)).encode())
        self._told: Told | None = None
        self._reported: Reported | None = None
        self._stored: Checkpoint | None = None
        self._checkpoints: list[Checkpoint] = []
        self._changed_from: float = -math.inf
        self._postponed: tuple[float, float] = (math.inf, math.inf)
        """The lowest old step that was read again, and when to replay from it."""
        self._exceptions: set[int] = set()
        """The open steps that count although they have not settled, or the reverse."""
        self._shifts: tuple[Shift, ...] = ()
        self._judged = self._new_detector()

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
        if self._told is None:
            self._recall(run, steps, now)
        if judge and self._changed_from < math.inf:
            known = set(map(self._key, self._shifts))
            is_first = not self._judged.has_steps
            self._judge(run, steps)
            if is_first and self._checkpoints and now - steps[-1].dumped_at >= LIVE_SECONDS:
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
        levels, reported = self._judged.levels(), self._reported
        unconfirmed = {level.key for level in levels} if is_quiet else set()
        if reported and latest and reported.covers(latest):
            unconfirmed |= {level.key for level in levels}.difference(reported.levels)
        if judge and steps:
            self._tell(run, [level.key for level in levels if level.key not in unconfirmed])
        return Verdict(
            shifts=shifts,
            recent=tuple((shift, until) for shift, until in recent if now < until),
            steps_needed=self._judged.steps_needed(),
            latest=latest,
            due_at=min(due_at, self._postponed[1]) if judge else now,
            normal_endings=self._normal_endings,
            is_quiet=is_quiet,
            lasting=tuple(self._judged.lasting()),
            levels=levels,
            unconfirmed=frozenset(unconfirmed),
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

    def _recall(self, run: Run, steps: Sequence[Step], now: float) -> None:
        """At a start: what was said before it, and the checkpoint to go on from."""
        kept = run.kept(f"{self._split} told")
        told = self._told = Told("", "", [], [], None)
        if kept:
            told = self._told = msgspec.msgpack.decode(kept, type=Told)
        elif any(step.reading != self._reading for step in steps):
            self._reported = msgspec.convert(run.record.verdicts.get(self._split), Reported | None)
            told = replace(told, shifts=known_before_format_3(self._replay(run, steps).shifts()))
            self._checkpoints = []
        else:
            return
        self._reported = told.reported
        if (told.version, told.definitions) != (__version__, self._definitions):
            self._reported = Reported(
                through=max((step.step for step in steps if self._counts(step)), default=-1),
                attempt=run.attempt,
                at=now,
                shifts=told.shifts,
                levels=told.levels,
                is_upgrade=told.version != __version__,
            )
            self._tell(run, told.levels, told.shifts)
        elif stored := run.kept(self._split):
            origin, fields = _STORED.decode(stored)
            checkpoint = Checkpoint(*fields)
            if origin == self._origin(steps[: checkpoint.number]):
                self._checkpoints, self._stored = [checkpoint], checkpoint
                self._changed_from, self._postponed = checkpoint.step + 1, (math.inf, math.inf)

    def _tell(self, run: Run, levels: list[str], shifts: list[Shift] | None = None) -> None:
        shifts = list(self._shifts) if shifts is None else shifts
        told = Told(__version__, self._definitions, shifts, levels, self._reported)
        if told != self._told:
            run.keep(f"{self._split} told", msgspec.msgpack.encode(told))
            self._told = told

    def _store(self, run: Run, steps: Sequence[Step]) -> None:
        rarest = (
            each for each in reversed(self._checkpoints) if not each.number % CHECKPOINTS[-1][0]
        )
        if (checkpoint := next(rarest, None)) and checkpoint is not self._stored:
            place = self._checkpoints.index(checkpoint)
            self._stored = self._checkpoints[place] = checkpoint.packed()
            stored = self._origin(steps[: checkpoint.number]), self._stored
            run.keep(self._split, msgspec.msgpack.encode(stored))

    def _origin(self, steps: Sequence[Step]) -> str:
        seen = [(s.id, s.step, s.version, s.attempt, s.dumped_at, self._counts(s)) for s in steps]
        settings = __version__, self._definitions, self._config.shifts, sorted(self._normal_endings)
        return xxh3_64_hexdigest(msgspec.msgpack.encode((settings, self._reported, seen)))

    def _judge(self, run: Run, steps: Sequence[Step]) -> None:
        detector = self._judged = self._replay(run, steps)
        self._changed_from = math.inf
        self._store(run, steps)
        self._shifts = tuple(detector.shifts())
        if self._split == "eval" and len(steps) == 1 and self._was_seen_to_grow(steps[0]):
            self._shifts = _outages(
                run.samples(steps[0]), steps[0].step, self._config, self._normal_endings
            )

    def _replay(self, run: Run, steps: Sequence[Step]) -> Detector:
        """From the latest checkpoint below the lowest change."""
        checkpoints = [each for each in self._checkpoints if each.step < self._changed_from]
        last = checkpoints[-1] if checkpoints else Checkpoint(-1, 0, self._new_detector(), False)
        detector, has_adopted, previous = self._restored(last), last.has_adopted, last.step
        first = bisect_right(steps, last.step, key=lambda step: step.step) if checkpoints else 0
        reported, attempt = self._reported, run.attempt
        covered = filter(reported.covers, reversed(steps)) if reported and not has_adopted else ()
        through = next((step.step for step in covered), -1)

        replayed = zip(steps[first:], run.index.summaries(steps[first:]), strict=True)
        for number, (step, stored) in enumerate(replayed, first + 1):
            is_new = reported and (step.step > through or step.attempt > reported.attempt)
            if reported and is_new and not has_adopted:
                detector.adopt(reported.as_of(previous, attempt), confirm=reported.is_upgrade)
                has_adopted = True
            if self._counts(step):
                summary = stored.stats
                if self._split == "train":
                    summary = timed(summary, steps[max(number - TIMED_STEPS - 1, 0) : number])
                detector.observe(step.step, summary, step.reading or self._reading)
            previous = step.step
            if _is_kept(number, len(steps)):
                checkpoints.append(Checkpoint(step.step, number, detector.copy(), has_adopted))
        if reported and not has_adopted:
            detector.adopt(reported.as_of(previous, attempt), confirm=reported.is_upgrade)
        self._checkpoints = [
            each if len(steps) - each.number < NEAR_STEPS else each.packed()
            for each in checkpoints
            if _is_kept(each.number, len(steps))
        ]
        return detector

    def _restored(self, checkpoint: Checkpoint) -> Detector:
        if isinstance(checkpoint.state, Detector):
            return checkpoint.state.copy()
        return self._new_detector().load(zstandard.decompress(checkpoint.state))

    def _counts(self, step: Step) -> bool:
        return step.settled != (step.step in self._exceptions)

    def _was_seen_to_grow(self, step: Step) -> bool:
        """Only then are its rows known to be in order of time."""
        return 0 < step.started_at < step.gained_at - self._config.settle

    def _new_detector(self) -> Detector:
        return Detector(self._config.shifts, self._split, self._normal_endings, self._signals)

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
        is_plain = shift.kind == "jump" and shift.dataset is None
        return key if is_plain else f"{shift.kind} {shift.dataset!r} {key}"


def timed(summary: Summary, steps: Sequence[Step]) -> Summary:
    """With the time of the last of these steps. The gap across a resume is downtime, not a step."""
    if len(steps) <= TIMED_STEPS or steps[0].attempt != steps[-1].attempt:
        return summary
    if steps[-1].dumped_at - steps[0].dumped_at < LEAST_SECONDS:
        return summary
    seconds = median(later.dumped_at - earlier.dumped_at for earlier, later in pairwise(steps))
    own = {MEAN: Sums(1, seconds, 0.0, 0, seconds, seconds)}
    return replace(summary, sums=summary.sums | {STEP_TIME: own})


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
