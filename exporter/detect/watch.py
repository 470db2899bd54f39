"""Watches one signal of the run or of one dataset: keeps its baselines and finds its shifts."""

import copy
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from math import inf, sqrt
from operator import attrgetter, itemgetter
from statistics import median
from typing import NamedTuple, Self

import msgspec

from exporter.detect.breakdown import Breakdown, Observed
from exporter.detect.criteria import Criteria, Spans, key_of
from exporter.detect.measures import Baseline, Pool, Readings, ShareMeasure, level
from exporter.detect.screens import Novelty, Screen
from exporter.detect.shift import CRITICAL_SIGNALS, ENDING_SIGNALS, Kind, Shift
from exporter.detect.tracker import ShiftTracker, Spikes
from exporter.signals.step import UNKNOWN
from exporter.signals.summary import Summary

MOST_ACTIVE = 8  # Each active shift is several series and an alert.

# In least shifts. An alert names the first and the last step, so each must show the move by itself.
LEAST_EDGE_SIZE = 0.5
LEAST_CREEP_SIZE = 2
# Of many signals some are always drifting, so one beyond the core must grow so many times over.
CREEP_FACTOR = 3
# How many steps of a jump it takes to be the baseline of a further one.
LEAST_LEVEL_STEPS = 2

# Steps of fewer groups than this say too little, and are pooled over longer spans.
ENOUGH_GROUPS = 4

# How many steps a spike is remembered for: when it is the first, and once it has recurred.
SPIKE_MEMORY, PATTERN_MEMORY = 50, 200

# The share of the least score that a pool must reach by a crude test, to be given the full one.
SCREEN = 0.7
LEAST_SCREEN_STEPS = 10

_STEP = attrgetter("step")


class Past(msgspec.Struct, frozen=True):
    """The latest steps of the run or of one dataset, which all its watches share."""

    steps: tuple[Observed, ...] = ()
    count: int = 0
    """Of all steps so far,"""
    calm: int = 0
    """and of those since a failure or a fall of reward was active."""
    stretch: int = 1
    horizon: int = 0
    """The oldest step with which a signal that drifts is compared."""

    def after(
        self, step: Observed, spans: Spans, disturbances: Sequence[ShiftTracker], horizon: int
    ) -> "Past":
        kept, calm, stretch = self.compared(spans), self.calm + 1, self.stretch
        if disturbances:
            kept = spans.new_normal_after + 2 * kept  # Enough for the oldest one's baseline.
            shifts = [tracker.shift for tracker in disturbances]
            if any(s.end_step is None and s.signal in CRITICAL_SIGNALS for s in shifts):
                calm = 0
        steps = (*self.steps[-kept:], step)
        if self.count % spans.baseline == 0:
            groups = median(each.samples / each.group_size for _, each in steps)
            stretch = min(max(round(ENOUGH_GROUPS / groups), 1), spans.most_stretch)
        return Past(steps, self.count + 1, calm, stretch, horizon)

    def compared(self, spans: Spans) -> int:
        return (spans.baseline + spans.most_pooled) * self.stretch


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


class Watch(msgspec.Struct):
    """Takes each step in `advance`, and then offers the shifts that it shows in `onsets`."""

    criteria: Criteria
    dataset: str | None
    past: Past = Past()
    first_step: int = 0
    """Earlier steps are no baseline."""
    active: dict[tuple[str, Kind], ShiftTracker] = {}
    best: dict[str, Best] = {}
    aftermaths: dict[str, Aftermath] = {}
    suspects: dict[str, bool] = {}
    """What may have moved in the latest step, and whether each is news as it stands."""
    novelty: Novelty = Novelty()
    screens: dict[str, Screen] = {}
    spikes: dict[str, tuple[Spikes, int]] = {}

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.active, twin.best = {**self.active}, {**self.best}
        twin.screens = {name: screen.copy() for name, screen in self.screens.items()}
        twin.aftermaths, twin.spikes = {**self.aftermaths}, {**self.spikes}
        return twin

    @property
    def history(self) -> Sequence[Observed]:
        steps = self.past.steps
        first = max(self.first_step, self.past.horizon if self.criteria.drifts else 0)
        return steps[bisect_left(steps, first, key=itemgetter(0)) :]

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
            and not tracker.shift.is_reward_rise
            and tracker.repeats is None
        ]

    def begins_recording(self, summary: Summary) -> bool:
        """Whether this step's endings only give names to what was `unknown` until now."""
        signal, normal, steps = self.criteria.signal, self.criteria.normal_endings, self.past.steps
        if not steps or UNKNOWN not in steps[-1][1].sums.get(signal, ()):
            return False

        def is_recorded(each: Summary) -> bool:
            names = each.sums.get(signal, {})
            # Some trainers name only failures, so a failure alone shows no change of habit.
            return any(name != UNKNOWN and name in normal for name in names) or (
                UNKNOWN not in names and UNKNOWN not in normal
            )

        return is_recorded(summary) and not any(is_recorded(each) for _, each in self.history)

    def advance(self, step: int, past: Past | None) -> list[ShiftTracker]:
        """Take a step, with no `past` if it lacks the dataset. Returns the shifts that it ends."""
        criteria, summary = self.criteria, past.steps[-1][1] if past else None
        self.suspects = suspects = self._suspects(summary) if summary else {}
        if past and summary:
            self.past = past
            if self.screens:
                self._screen_out(step, summary)
            if len(suspects) > 1:
                totals = summary.counts(criteria.signal)
                self.suspects = {
                    n: suspects[n] for n in sorted(suspects, key=lambda n: (-totals[n], n))
                }
            for name, old in list(self.aftermaths.items()) if self.aftermaths else ():
                readings = (*old.readings, *self._read(name, past.steps[-1:]))
                self.aftermaths[name] = Aftermath(old.tracker, readings, old.steps_left - 1)
                if not old.steps_left:
                    del self.aftermaths[name]
                    self.screens.pop(name, None)
        ended = []
        for key, tracker in list(self.active.items()) if self.active else ():
            reading = criteria.read(key[0], step, summary) if summary else None
            self.active[key] = tracker = tracker.after(step, reading)
            if tracker.shift.end_step is not None:
                ended.append(self.active.pop(key))
                self._close(tracker)
        return ended

    def onsets(self, least_score: float) -> Iterator[ShiftTracker]:
        """The shifts that this step shows. The caller puts those that it accepts in `active`."""
        for name, is_novel in self.suspects.items():
            if tracker := self.find_jump(name, least_score, is_novel):
                yield tracker
        if not self.past.count % (self.criteria.spans.review * self.past.stretch):
            yield from self._review(least_score)

    def is_rebound(
        self, new: ShiftTracker, disturbances: Iterable[ShiftTracker], least_score: float
    ) -> bool:
        """Whether this only undoes a side effect: what an incident crowded out comes back."""
        shift = new.shift
        if shift.kind == "creep" or self.suspects.get(shift.name):
            return False
        for tracker in disturbances:
            other = tracker.shift
            own = (key_of(other), other.name) == (key_of(shift), shift.name)
            if own or other.start_step >= shift.start_step:
                continue
            # Reward goes on rising through a long incident, and losing that gain is no rebound.
            is_crowded_out = shift.signal in (*ENDING_SIGNALS, "turns") or shift.is_reward_rise
            if not is_crowded_out and not tracker.is_receding():
                continue
            earlier = [each for each in self.history if each[0] < other.start_step]
            if calm := self._read(shift.name, earlier[-self.criteria.spans.baseline :]):
                baseline = Baseline.of(self.criteria.measure, new.baseline.sign, calm)
                if not baseline.is_left(new.readings, least_score):
                    return True
            elif tracker.is_receding() and shift.start_step <= (other.end_step or inf):
                return True  # The calm steps were read in another way, so timing must decide.
        return False

    def breakdown(self, name: str, readings: Readings) -> Breakdown:
        """Of the steps of these readings, as far as they are still known."""
        steps = {reading.step for reading in readings}
        known = (each for each in self.past.steps if each[0] in steps)
        return Breakdown.of(known, self.dataset, self.criteria, name)

    def _screen_out(self, step: int, summary: Summary) -> None:
        criteria, suspects, stretch = self.criteria, self.suspects, self.past.stretch
        pooled, kept = criteria.spans.most_pooled * stretch, criteria.spans.baseline * stretch
        signs, least_score = criteria.measure.signs, SCREEN * criteria.least_score
        for name, screen in self.screens.items():
            if reading := criteria.read(name, step, summary):
                screen.take(reading, pooled, kept)
            is_screened = suspects.get(name) is False and name not in self.aftermaths
            if is_screened and not screen.pools(signs, least_score):
                del suspects[name]

    def _suspects(self, summary: Summary) -> dict[str, bool]:
        criteria, by_name = self.criteria, summary.sums.get(self.criteria.signal, {})
        measure = criteria.measure
        if criteria.is_category:
            names = self.novelty.sift(by_name, measure.least_shift)
            self.novelty = self.novelty.after(by_name)
            if self.dataset is None and criteria.signal in ENDING_SIGNALS:
                return names
            # A small dataset meets each of the run's rarer endings for the first time some day.
            return {name: False for name in names if name not in criteria.normal_endings}
        name = criteria.name or next(iter(by_name), "")
        if (sums := by_name.get(name)) is None or sums.variance is None:
            return {}
        only_rises = isinstance(measure, ShareMeasure) and measure.signs == (1,)
        return {} if only_rises and sums.mean < measure.least_shift / 2 else {name: False}

    def _close(self, tracker: ShiftTracker) -> None:
        name, past, spans = tracker.shift.name, self.past, self.criteria.spans
        if tracker.shift.outcome == "new_normal":
            self.best.pop(name, None)
        if tracker.shift.kind == "creep" or not past.steps:
            return
        readings = [r for r in tracker.next_baseline() if r.step >= self.first_step]
        self.aftermaths[name] = Aftermath(tracker, readings, past.compared(spans))
        self.spikes = {n: old for n, old in self.spikes.items() if old[1] >= past.count}
        spikes = tracker.spikes()
        # Without cells, nothing shows that a later spike is of the same samples.
        if tracker.before.cells and 0 < spikes.longest <= spans.longest_spike:
            memory = PATTERN_MEMORY if tracker.repeats else SPIKE_MEMORY
            self.spikes[name] = spikes, past.count + memory

    def _read(self, name: str, steps: Sequence[Observed]) -> Readings:
        read = self.criteria.read
        return [r for step, summary in steps if (r := read(name, step, summary))]

    def _readings(self, name: str, steps: int) -> Readings:
        """The latest ones, without those of a shift that went away."""
        if aftermath := self.aftermaths.get(name):
            return aftermath.readings[-steps:]
        history, screen = self.history[-steps:], self.screens.get(name)
        if screen and history and screen.readings and screen.readings[0].step <= history[0][0]:
            return screen.readings[bisect_left(screen.readings, history[0][0], key=_STEP) :]
        return self._read(name, history)

    def find_jump(
        self, name: str, least_score: float, is_novel: bool = False
    ) -> ShiftTracker | None:
        """Try the last step, the last two and so on against those before; keep the clearest."""
        if (name, "jump") in self.active or len(self.active) >= MOST_ACTIVE:
            return None
        measure, spans = self.criteria.measure, self.criteria.spans
        aftermath = self.aftermaths.get(name)
        screen = None if aftermath or is_novel else self.screens.get(name) or self._screen(name)
        pools: Sequence[int] = range(1, spans.most_pooled * self.past.stretch + 1)
        if screen and not (pools := screen.pools(measure.signs, SCREEN * least_score)):
            return None
        readings = self._readings(name, self.past.compared(spans))
        if readings and aftermath and (not_before := aftermath.tracker.shift.end_step):
            pools = [pooled for pooled in pools if readings[-pooled:][0].step >= not_before]
        earliest, enough = spans.earliest_baseline, spans.least_baseline
        best = self._clearest(readings, pools, least_score, earliest, enough)
        if best is None and is_novel and len(readings) > enough:
            best = self._baseline(readings[:-1], 1), readings[-1:]
        if best is None:
            return None
        tracker = self._track(name, "jump", *best)
        spikes, until = self.spikes.get(name, (None, 0))
        if spikes and self.past.count <= until and not tracker.exceeds(spikes):
            return msgspec.structs.replace(tracker, repeats=spikes)
        return tracker

    def find_worsening(self, jump: ShiftTracker, least_score: float) -> ShiftTracker | None:
        """A further jump, from the level that an active one has held."""
        past, spans = self.past, self.criteria.spans
        readings = [r for r in jump.readings[-past.compared(spans) :] if r.step >= jump.level_since]
        if not past.steps or not readings or readings[-1].step != past.steps[-1][0]:
            return None
        pools = range(1, spans.most_pooled * past.stretch + 1)
        best = self._clearest(readings, pools, least_score, LEAST_LEVEL_STEPS)
        return best and self._track(jump.shift.name, "jump", *best)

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
        span = self.criteria.spans.baseline * self.past.stretch
        return Baseline.of(self.criteria.measure, sign, readings[-span:])

    def _screen(self, name: str) -> Screen | None:
        spans, stretch = self.criteria.spans, self.past.stretch
        readings = self._readings(name, spans.baseline * stretch + 1)
        if len(readings) <= LEAST_SCREEN_STEPS:
            return None
        self._fit(screen := Screen(), readings[:-1])
        for reading in readings:
            screen.take(reading, spans.most_pooled * stretch, spans.baseline * stretch)
        if not self.criteria.is_category or screen.mean:  # Most new texts never come again.
            self.screens[name] = screen
        return screen

    def _fit(self, screen: Screen, readings: Readings) -> None:
        pool = Pool(readings)
        variance = max(pool.variance_between_steps(), self.criteria.measure.least_variance)
        screen.mean, screen.deviation = pool.mean, sqrt(variance)

    def _review(self, least_score: float) -> Iterator[ShiftTracker]:
        """Every few steps: bring the screens up to date, and look for creeps."""
        criteria = self.criteria
        span = criteria.spans.baseline * self.past.stretch
        for name in dict.fromkeys((*self.screens, *self.suspects, *self.best)):
            if (name, "jump") in self.active or not (latest := self._readings(name, span)):
                continue
            if criteria.is_category and len([r for r in latest if r.total > 0]) < 2:
                self.screens.pop(name, None)
                self.best.pop(name, None)
                continue
            if screen := self.screens.get(name):
                self._fit(screen, latest)
            # A jump is no creep, and what it crowds out is not at its best.
            is_calm = len(latest) == span <= self.past.calm
            can_creep = criteria.can_creep and name not in criteria.normal_endings and is_calm
            if can_creep and (creep := self._find_creep(name, latest, least_score)):
                yield creep

    def _find_creep(self, name: str, latest: Readings, least_score: float) -> ShiftTracker | None:
        measure, best = self.criteria.measure, self.best.get(name)
        if best is None or best.baseline.size(latest) < 0:
            baseline = Baseline.of(measure, measure.signs[0], latest)
            self.best[name] = Best(baseline, self.breakdown(name, latest))
            return None
        baseline, newest = best.baseline, latest[-self.criteria.spans.review * self.past.stretch :]
        has_left = baseline.size(newest) >= 1 and newest[0].step > baseline.readings[-1].step
        left_at = (best.left_at or newest[0].step) if has_left else None
        self.best[name] = Best(baseline, best.samples, left_at)
        if left_at is None:
            return None
        is_mild = self.criteria.shares_budget and level(latest) < CREEP_FACTOR * baseline.level
        if (
            (name, "creep") in self.active
            or len(self.active) >= MOST_ACTIVE
            or latest[0].step <= baseline.readings[-1].step
            or min(baseline.size(latest), baseline.size(newest)) < LEAST_CREEP_SIZE
            or baseline.score(latest) < least_score
            or (is_mild and baseline.sign > 0)
        ):
            return None
        tracker = self._track(name, "creep", baseline, latest, best.samples)
        return tracker.with_shift(start_step=left_at).with_level(latest)

    def _track(
        self,
        name: str,
        kind: Kind,
        baseline: Baseline,
        shifted: Readings,
        before: Breakdown | None = None,
    ) -> ShiftTracker:
        spans = self.criteria.spans
        return ShiftTracker(
            shift=Shift(
                signal=self.criteria.signal,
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
            before=before or self.breakdown(name, baseline.readings),
            least_recovery=spans.least_recovery,
            lifetime=spans.new_normal_after,
            age=len(shifted) if kind == "jump" else 0,
            worst=baseline.size(shifted),
        )
