"""Watches one signal of the run or of one dataset: keeps its baselines and finds its shifts."""

import copy
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import accumulate
from math import inf, sqrt
from operator import truediv
from statistics import median
from typing import NamedTuple, Self

import msgspec

from exporter.detect.breakdown import Breakdown, Observed
from exporter.detect.measures import Baseline, Measure, Pool, Reading, Readings, level, read
from exporter.detect.shift import (
    BASIC_SIGNALS,
    CRITICAL_SIGNALS,
    ENDING_SIGNALS,
    SHARE,
    Kind,
    Shift,
    Signal,
)
from exporter.detect.tracker import ShiftTracker, Spikes
from exporter.signals.summary import Summary, Sums

MOST_ACTIVE = 8  # Each active shift is several series and an alert.

# In least shifts. An alert names the first and the last step, so each must show the move by itself.
LEAST_EDGE_SIZE = 0.5
LEAST_CREEP_SIZE = 2
# How many steps of a jump it takes to be the baseline of a further one.
LEAST_LEVEL_STEPS = 2

# Steps of fewer groups than this say too little, and are pooled over up to three times the spans.
ENOUGH_GROUPS = 4
MOST_STRETCH = 3

# How many steps a spike is remembered for: when it is the first, and once it has recurred.
SPIKE_MEMORY, PATTERN_MEMORY = 50, 200

# The share of the least score that a pool must reach by a crude test, to be given the full one.
SCREEN = 0.7
LEAST_SCREEN_STEPS = 10
_ROOTS = [sqrt(steps) for steps in range(1, 100)]

UNKNOWN = "unknown"


class Spans(NamedTuple):
    """Lengths in steps. The last four turn a part of the detector off at their defaults."""

    least_baseline: int
    baseline: int
    most_pooled: int
    least_recovery: int
    new_normal_after: int
    earliest_baseline: int | None = None
    """Enough to show an overwhelming break."""
    review: int = 0
    """From one look for a creep to the next."""
    longest_spike: int = 0
    most_stretch: int = 1


class Criteria(NamedTuple):
    """What counts as a shift of one signal."""

    measure: Measure
    spans: Spans
    least_shift: float
    normal_endings: Container[str]


class Aftermath(NamedTuple):
    """An ended jump, for as long as its steps would be among the compared ones."""

    tracker: ShiftTracker
    readings: Readings
    """Its name's history, without the steps of a shift that went away."""
    steps_left: int


class Best(NamedTuple):
    """The best level that one name has held, which a creep moves away from."""

    baseline: Baseline
    samples: Breakdown
    left_at: int | None = None


class Screen(msgspec.Struct, frozen=True, gc=False):
    """A crude test that takes a few microseconds, and spares nearly all steps the full one."""

    mean: float
    deviation: float
    scores: tuple[float, ...] = ()
    """Of each of the latest steps by itself, newest first."""

    def after(self, reading: Reading, most: int) -> "Screen":
        score = (reading.tested - self.mean * reading.samples) / sqrt(reading.samples)
        scores = (score / self.deviation, *self.scores[: most - 1])
        return Screen(self.mean, self.deviation, scores)

    def pools(self, signs: Container[int], least_score: float) -> list[int]:
        """The numbers of latest steps that are worth testing."""
        sign = 1 if self.scores[0] > 0 else -1
        if sign not in signs:
            return []
        scores = list(map(truediv, accumulate(self.scores), _ROOTS))
        if (max(scores) if sign > 0 else -min(scores)) < least_score:
            return []
        return [steps for steps, score in enumerate(scores, 1) if sign * score >= least_score]


class Novelty:
    """Tells an ending that the run has never shown from its usual supply of one-off texts."""

    REMEMBERED_NAMES, REMEMBERED_STEPS = 512, 30
    # A name is new only once, so it can be held to a lower standard of proof than the others.
    # It must still be more than one awkward prompt or a handful of samples.
    LEAST_GROUPS, LEAST_SAMPLES, LEAST_SHIFTS = 2, 5, 2

    def __init__(self) -> None:
        self._seen: dict[str, None] = {}  # The least recently seen name comes first.
        self._largest_new_shares: tuple[float, ...] = ()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._seen = dict(self._seen)
        return twin

    def sift(self, tallies: dict[str, Sums], samples: int, least_shift: float) -> dict[str, bool]:
        """The names worth testing, commonest first, and whether each is news as it stands."""
        new = {name: tally for name, tally in tallies.items() if name not in self._seen}
        # Where texts carry a step number or a host name, every step brings a large new one.
        routine = 2 * median(self._largest_new_shares) if new and self._largest_new_shares else 0
        self._remember(tallies, max([t.total for t in new.values()]) / samples if new else 0.0)

        least = least_shift * samples
        suspects = sorted(
            (-tally.total, name)
            for name, tally in tallies.items()
            if tally.total >= least / 2 + (routine * samples if name in new else 0)
        )
        substantial = max(self.LEAST_SAMPLES, self.LEAST_SHIFTS * least)
        return {
            name: name in new and new[name].groups >= self.LEAST_GROUPS and -count >= substantial
            for count, name in suspects
        }

    def _remember(self, tallies: dict[str, Sums], largest_new_share: float) -> None:
        if self._seen:  # In the first step every name is new.
            earlier = self._largest_new_shares[1 - self.REMEMBERED_STEPS :]
            self._largest_new_shares = (*earlier, largest_new_share)
        for name in sorted(tallies):
            self._seen.pop(name, None)
            self._seen[name] = None
        if len(self._seen) > 2 * self.REMEMBERED_NAMES:
            self._seen = dict.fromkeys(list(self._seen)[-self.REMEMBERED_NAMES :])


class Watch:
    """Takes each step in `advance`, and then offers the shifts that it shows in `onsets`."""

    def __init__(self, signal: Signal, dataset: str | None, criteria: Criteria) -> None:
        self.signal, self.dataset, self.criteria = signal, dataset, criteria
        self.active: dict[tuple[str, Kind], ShiftTracker] = {}
        self.forget()

    def forget(self) -> None:
        """Start again with no baseline. Active shifts go on."""
        self.history: tuple[Observed, ...] = ()
        self._steps, self._first_step, self._stretch = 0, 0, 1
        self._calm_steps = 0
        self._suspects: dict[str, bool] = {}
        self._novelty = Novelty() if self.signal in ENDING_SIGNALS else None
        self._screens: dict[str, Screen] = {}
        self.best: dict[str, Best] = {}
        self.aftermaths: dict[str, Aftermath] = {}
        self._spikes: dict[str, tuple[Spikes, int]] = {}

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update({k: dict(v) if type(v) is dict else v for k, v in vars(self).items()})
        twin._novelty = self._novelty and self._novelty.copy()
        return twin

    def copy_for(self, dataset: str) -> Self:
        """For the dataset that was the whole run until now. Its shifts stay the run's."""
        twin = self.copy()
        twin.dataset, twin.active = dataset, {}
        return twin

    def shifted_at(self, name: str, step: int) -> list[ShiftTracker]:
        """The shifts of this name that are active, or that ended lately but not before `step`."""
        trackers = [tracker for key, tracker in self.active.items() if key[0] == name]
        ended = self.aftermaths.get(name)
        if ended and step <= (ended.tracker.shift.end_step or 0):
            trackers.append(ended.tracker)
        return trackers

    def disturbances(self) -> list[ShiftTracker]:
        """The jumps that are active or lately went away, and so may distort other baselines."""
        ended = [aftermath.tracker for aftermath in self.aftermaths.values()]
        return [
            tracker
            for tracker in (*self.active.values(), *ended)
            if tracker.shift.kind == "jump"
            and tracker.shift.outcome != "new_normal"
            # Undoing an improvement is a relapse, and must not pass for a rebound.
            and (tracker.shift.severity != "info" or tracker.shift.retroactive)
            and tracker.repeats is None
        ]

    def begins_recording(self, summary: Summary) -> bool:
        """Whether this step's endings only give names to what was `unknown` until now."""
        if not self.history or UNKNOWN not in self._tallies(self.history[-1][1]):
            return False
        normal = self.criteria.normal_endings

        def is_recorded(each: Summary) -> bool:
            tallies = self._tallies(each)
            # Some trainers name only failures, so a failure alone shows no change of habit.
            return any(name != UNKNOWN and name in normal for name in tallies) or (
                UNKNOWN not in tallies and UNKNOWN not in normal
            )

        return is_recorded(summary) and not any(is_recorded(each) for _, each in self.history)

    def advance(
        self, step: int, summary: Summary | None, disturbances: Sequence[ShiftTracker]
    ) -> list[ShiftTracker]:
        """Take a step, or None for one that lacks the dataset. Returns the shifts that it ends."""
        self._suspects = {}
        if summary is not None and (names := self._names(summary)) is not None:
            self._suspects = names
            self._remember(step, summary, disturbances)
        ended = []
        for key, tracker in list(self.active.items()) if self.active else ():
            reading = None if summary is None else read(self.signal, key[0], step, summary)
            self.active[key] = tracker = tracker.after(step, reading)
            if tracker.shift.end_step is not None:
                ended.append(self.active.pop(key))
                self._close(tracker)
        return ended

    def onsets(self, step: int, least_score: float) -> Iterator[ShiftTracker]:
        """The shifts that this step shows. The caller puts those that it accepts in `active`."""
        for name, is_novel in self._suspects.items():
            if tracker := self.find_jump(name, least_score, is_novel):
                yield tracker
        review = self.criteria.spans.review * self._stretch
        if review and self.history and self.history[-1][0] == step and not self._steps % review:
            yield from self._review(least_score)

    def is_rebound(
        self, new: ShiftTracker, disturbances: Iterable[ShiftTracker], least_score: float
    ) -> bool:
        """Whether this only undoes a side effect: what an incident crowded out comes back."""
        name = new.shift.name
        if new.shift.kind == "creep" or self._suspects.get(name):
            return False
        for tracker in disturbances:
            other = tracker.shift
            own = (other.signal, other.name) == (self.signal, name)
            if own or other.start_step >= new.shift.start_step:
                continue
            # Reward goes on rising through a long incident, and losing that gain is no rebound.
            if self.signal not in BASIC_SIGNALS and not tracker.is_receding():
                continue
            earlier = [each for each in self.history if each[0] < other.start_step]
            if calm := self._read(name, earlier[-self.criteria.spans.baseline :]):
                baseline = Baseline(self.criteria.measure, new.baseline.sign, calm)
                if not baseline.is_left(new.readings, least_score):
                    return True
            elif tracker.is_receding() and new.shift.start_step <= (other.end_step or inf):
                return True  # The calm steps were read in another way, so timing must decide.
        return False

    def breakdown(self, readings: Readings) -> Breakdown:
        """Of the steps of these readings, as far as they are still known."""
        steps = {reading.step for reading in readings}
        return Breakdown((each for each in self.history if each[0] in steps), self.dataset)

    def _tallies(self, summary: Summary) -> dict[str, Sums]:
        return summary.sums.get(self.signal, {})

    def _names(self, summary: Summary) -> dict[str, bool] | None:
        """What may have moved, and whether each is news as it stands; None if not recorded."""
        least_shift = self.criteria.least_shift
        if self._novelty:
            names = self._novelty.sift(self._tallies(summary), summary.samples, least_shift)
            if self.dataset is None:
                return names
            # A small dataset meets each of the run's rarer endings for the first time some day.
            return {name: False for name in names if name not in self.criteria.normal_endings}
        known = {name: s for name, s in self._tallies(summary).items() if s.variance is not None}
        if self.signal == "unscored" and known:
            return {SHARE: False} if known[SHARE].mean >= least_shift / 2 else {}
        return {next(iter(known)): False} if known else None

    def _remember(self, step: int, summary: Summary, disturbances: Sequence[ShiftTracker]) -> None:
        spans = self.criteria.spans
        kept = self._compared()
        self._calm_steps += 1
        if disturbances:
            kept = spans.new_normal_after + 2 * kept  # Enough for the oldest one's baseline.
            shifts = [tracker.shift for tracker in disturbances]
            if any(s.end_step is None and s.signal in CRITICAL_SIGNALS for s in shifts):
                self._calm_steps = 0
        self.history = (*self.history[-kept:], (step, summary))
        if not self._steps:
            self._first_step = step
        if self._steps % spans.baseline == 0:
            groups = median(each.samples / each.group_size for _, each in self.history)
            self._stretch = min(max(round(ENOUGH_GROUPS / groups), 1), spans.most_stretch)
        self._steps += 1

        for name, screen in self._screens.items():
            if reading := read(self.signal, name, step, summary):
                self._screens[name] = screen.after(reading, spans.most_pooled * self._stretch)
        for name, old in list(self.aftermaths.items()) if self.aftermaths else ():
            if old.steps_left:
                readings = (*old.readings, *self._read(name, self.history[-1:]))
                self.aftermaths[name] = Aftermath(old.tracker, readings, old.steps_left - 1)
            else:
                del self.aftermaths[name]
                self._screens.pop(name, None)

    def _close(self, tracker: ShiftTracker) -> None:
        name = tracker.shift.name
        if tracker.shift.outcome == "new_normal":
            self.best.pop(name, None)
        if tracker.shift.kind == "creep" or not self.history:
            return
        readings = [r for r in tracker.next_baseline() if r.step >= self._first_step]
        self.aftermaths[name] = Aftermath(tracker, readings, self._compared())
        self._spikes = {n: old for n, old in self._spikes.items() if old[1] >= self._steps}
        spikes = tracker.spikes()
        # Without cells, nothing shows that a later spike is of the same samples.
        if tracker.before.cells and 0 < spikes.longest <= self.criteria.spans.longest_spike:
            memory = PATTERN_MEMORY if tracker.repeats else SPIKE_MEMORY
            self._spikes[name] = spikes, self._steps + memory

    def _compared(self) -> int:
        return (self.criteria.spans.baseline + self.criteria.spans.most_pooled) * self._stretch

    def _read(self, name: str, steps: Sequence[Observed]) -> list[Reading]:
        signal = self.signal
        return [r for step, summary in steps if (r := read(signal, name, step, summary))]

    def _readings(self, name: str, steps: int) -> Readings:
        """The latest ones, without those of a shift that went away."""
        if aftermath := self.aftermaths.get(name):
            return aftermath.readings[-steps:]
        return self._read(name, self.history[-steps:])

    def find_jump(
        self, name: str, least_score: float, is_novel: bool = False
    ) -> ShiftTracker | None:
        """Try the last step, the last two and so on against those before; keep the clearest."""
        if (name, "jump") in self.active or len(self.active) >= MOST_ACTIVE:
            return None
        measure, spans = self.criteria.measure, self.criteria.spans
        aftermath = self.aftermaths.get(name)
        screen = None if aftermath or is_novel else self._screens.get(name) or self._screen(name)
        pools: Sequence[int] = range(1, spans.most_pooled * self._stretch + 1)
        if screen and not (pools := screen.pools(measure.signs, SCREEN * least_score)):
            return None
        readings = self._readings(name, self._compared())
        earliest = spans.earliest_baseline or spans.least_baseline
        if aftermath and (not_before := aftermath.tracker.shift.end_step):
            pools = [pooled for pooled in pools if readings[-pooled:][0].step >= not_before]
        best = self._clearest(readings, pools, least_score, earliest, spans.least_baseline)
        if best is None and is_novel and len(readings) > spans.least_baseline:
            best = self._baseline(readings[:-1], 1), readings[-1:]
        if best is None:
            return None
        before, after = best
        tracker = self._track(name, "jump", before, self.breakdown(before.readings), after)
        spikes, until = self._spikes.get(name, (None, 0))
        if spikes and self._steps <= until and not tracker.exceeds(spikes):
            return msgspec.structs.replace(tracker, repeats=spikes)
        return tracker

    def find_worsening(self, jump: ShiftTracker, least_score: float) -> ShiftTracker | None:
        """A further jump, from the level that an active one has held."""
        readings = [r for r in jump.readings[-self._compared() :] if r.step >= jump.level_since]
        if not self.history or not readings or readings[-1].step != self.history[-1][0]:
            return None
        pools = range(1, self.criteria.spans.most_pooled * self._stretch + 1)
        if not (best := self._clearest(readings, pools, least_score, LEAST_LEVEL_STEPS)):
            return None
        before, after = best
        return self._track(jump.shift.name, "jump", before, self.breakdown(before.readings), after)

    def _clearest(
        self,
        readings: Readings,
        pools: Sequence[int],
        least_score: float,
        earliest: int,
        enough: int = 0,
    ) -> tuple[Baseline, Readings] | None:
        """It takes `earliest` steps of baseline, and `enough` unless the move is overwhelming."""
        if len(readings) <= earliest:
            return None
        measure = self.criteria.measure
        latest = self._baseline(readings[:-1], 1).size(readings[-1:])
        sign = measure.signs[-1] if latest < 0 else measure.signs[0]
        best, best_score = None, least_score
        # A slightly earlier baseline will not turn a quiet latest step into a shift.
        for pooled in pools if sign * latest >= LEAST_EDGE_SIZE / 2 else ():
            if len(readings) - pooled < earliest:
                break
            before, after = self._baseline(readings[:-pooled], sign), readings[-pooled:]
            least = max(measure.overwhelming, 1) if len(before.readings) < enough else 1
            edges = min(before.size(after[:1]), before.size(after[-1:]))
            is_large = before.size(after) >= least and edges >= LEAST_EDGE_SIZE
            if is_large and (score := before.score(after)) >= best_score:
                best, best_score = (before, after), score
        return best

    def _baseline(self, readings: Readings, sign: int) -> Baseline:
        span = self.criteria.spans.baseline * self._stretch
        return Baseline(self.criteria.measure, sign, readings[-span:])

    def _screen(self, name: str) -> Screen | None:
        spans = self.criteria.spans
        if not spans.review or len(self.history) <= LEAST_SCREEN_STEPS:
            return None
        readings = self._readings(name, spans.baseline * self._stretch + 1)
        if len(readings) <= LEAST_SCREEN_STEPS:
            return None
        screen, most = self._fitted(readings[:-1]), spans.most_pooled * self._stretch
        for reading in readings[-most:]:
            screen = screen.after(reading, most)
        if self._novelty is None or screen.mean:  # Most new texts never come again.
            self._screens[name] = screen
        return screen

    def _fitted(self, readings: Readings, scores: tuple[float, ...] = ()) -> Screen:
        pool = Pool(readings)
        variance = max(pool.variance_between_steps(), self.criteria.measure.least_variance)
        return Screen(pool.mean, sqrt(variance), scores)

    def _review(self, least_score: float) -> Iterator[ShiftTracker]:
        """Every few steps: bring the screens up to date, and look for creeps."""
        span = self.criteria.spans.baseline * self._stretch
        for name in dict.fromkeys((*self._screens, *self._suspects, *self.best)):
            if (name, "jump") in self.active or not (latest := self._readings(name, span)):
                continue
            if self._novelty and sum(r.total > 0 for r in latest) < 2:
                self._screens.pop(name, None)
                self.best.pop(name, None)
                continue
            if screen := self._screens.get(name):
                self._screens[name] = self._fitted(latest, screen.scores)
            is_normal = self._novelty and name in self.criteria.normal_endings
            # A jump is no creep, and what it crowds out is not at its best.
            is_calm = len(latest) == span <= self._calm_steps
            can_creep = self.signal in CRITICAL_SIGNALS and not is_normal and is_calm
            if can_creep and (creep := self._find_creep(name, latest, least_score)):
                yield creep

    def _find_creep(self, name: str, latest: Readings, least_score: float) -> ShiftTracker | None:
        measure, best = self.criteria.measure, self.best.get(name)
        if best is None or best.baseline.size(latest) < 0:
            baseline = Baseline(measure, measure.signs[0], latest)
            self.best[name] = Best(baseline, self.breakdown(latest))
            return None
        baseline, newest = best.baseline, latest[-self.criteria.spans.review * self._stretch :]
        has_left = baseline.size(newest) >= 1 and newest[0].step > baseline.readings[-1].step
        left_at = (best.left_at or newest[0].step) if has_left else None
        self.best[name] = best._replace(left_at=left_at)
        if (
            left_at is None
            or (name, "creep") in self.active
            or len(self.active) >= MOST_ACTIVE
            or latest[0].step <= baseline.readings[-1].step
            or min(baseline.size(latest), baseline.size(newest)) < LEAST_CREEP_SIZE
            or baseline.score(latest) < least_score
        ):
            return None
        tracker = self._track(name, "creep", baseline, best.samples, latest)
        return tracker.with_shift(start_step=left_at).with_level(latest)

    def _track(
        self, name: str, kind: Kind, baseline: Baseline, before: Breakdown, shifted: Readings
    ) -> ShiftTracker:
        spans = self.criteria.spans
        return ShiftTracker(
            shift=Shift(
                signal=self.signal,
                name=name,
                kind=kind,
                dataset=self.dataset,
                direction="up" if baseline.sign > 0 else "down",
                start_step=shifted[0].step,
                detected_step=shifted[-1].step,
                baseline=baseline.level,
                current=level(shifted),
                baseline_from=baseline.readings[0].step,
                baseline_to=baseline.readings[-1].step,
            ),
            baseline=baseline,
            readings=shifted,
            before=before,
            least_recovery=spans.least_recovery,
            lifetime=spans.new_normal_after,
            age=len(shifted) if kind == "jump" else 0,
            worst=baseline.size(shifted),
        )
