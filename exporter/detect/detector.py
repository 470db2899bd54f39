"""The shifts of one run and split, as a function of its steps in order."""

import copy
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import count
from math import inf, log, sqrt
from typing import Self

from msgspec.structs import replace

from exporter.detect import incidents
from exporter.detect.breakdown import Breakdown, Observed
from exporter.detect.measures import Measure, RewardMeasure, ShareMeasure, SizeMeasure
from exporter.detect.shift import (
    CRITICAL_SIGNALS,
    ENDING_SIGNALS,
    NORMAL_ENDINGS,
    Severity,
    Shift,
    ShiftSettings,
    Signal,
)
from exporter.detect.tracker import ShiftTracker
from exporter.detect.watch import MOST_STRETCH, Criteria, Spans, Watch
from exporter.signals.summarise import MOST_DATASETS
from exporter.signals.summary import Summary

SIGNALS: tuple[Signal, ...] = (
    *ENDING_SIGNALS,
    "unscored",
    "reward",
    "turns",
    "length",
    "flat_groups",
)
"""Causes come before their symptoms."""

RECENT_STEPS = 30
# A shift began together with another if it started at most so many steps after that was detected.
TOGETHER_STEPS = 2
MOST_ACTIVE_IN_DATASETS = 64
SOLE_DATASET_SCORE = 2.0
# A dataset that has been absent for so many steps loses its baselines.
DATASET_MEMORY = 500

Watches = dict[Signal, Watch]


class Detector:
    """Counts in steps and never looks at a clock, so a replay gives the same verdicts."""

    def __init__(
        self, settings: ShiftSettings, split: str, normal_endings: Container[str] = NORMAL_ENDINGS
    ) -> None:
        self._settings, self._split, self._normal_endings = settings, split, normal_endings
        self._scopes: dict[str | None, Watches] = {}
        """By dataset; None is the whole run, and comes first."""
        self._ended: tuple[Shift, ...] = ()
        self._last_incident = -1
        self._recent: tuple[Observed, ...] = ()
        self._start_over("")

    def observe(self, step: int, summary: Summary, reading: str = "") -> None:
        """Take the next step. Steps come in ascending order, and may have gaps.

        Steps whose `reading` differs were read with other settings, and are not compared.
        """
        if summary.samples == 0:
            return
        if reading != self._reading:
            self._start_over(reading)
        parts: dict[str | None, Summary] = {None: summary}
        parts.update(self._datasets_in(summary).items())
        self._recent = (*self._recent[1 - RECENT_STEPS :], (step, summary))
        self._breakdowns: dict[int, Breakdown] = {}
        self._steps += 1
        self._forget_unrecorded(parts)

        disturbances = {name: self._disturbances(name) for name in parts}
        for name, watches in self._scopes.items():
            part = parts.get(name)
            for watch in watches.values():
                if part or watch.active:
                    for tracker in watch.advance(step, part, disturbances.get(name, ())):
                        self._end(tracker)

        # Together, the datasets may raise about as many false alarms as the run does.
        least_score = self._settings.least_score
        in_dataset = sqrt(least_score**2 + 2 * log(max(len(self._scopes) - 1, 1)))
        for signal in SIGNALS:
            for name in parts:
                watch = self._scopes[name][signal]
                score = least_score if name is None else in_dataset
                for tracker in watch.onsets(step, score):
                    self._consider(watch, tracker, score)
                for tracker in list(watch.active.values()) if watch.active else ():
                    if tracker.repeats and tracker.exceeds(tracker.repeats):
                        self._begin(replace(tracker, repeats=None), is_news=True)
                    elif self._can_hide_news(tracker):
                        self._consider_worsening(watch, tracker, score)

    def shifts(self) -> list[Shift]:
        """Every shift so far, ended or active, in order of detection."""
        active = [tracker.shift for tracker in self._active() if tracker.repeats is None]
        return sorted(
            (*self._ended, *active),
            key=lambda s: (s.detected_step, SIGNALS.index(s.signal), s.name, s.dataset or ""),
        )

    def steps_needed(self) -> int:
        """How many more steps it takes until a shift of ordinary size can be found."""
        return max(self._criteria["reward"].spans.least_baseline + 1 - self._steps, 0)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._last_seen = dict(self._last_seen)
        twin._scopes = {
            name: {signal: watch.copy() for signal, watch in watches.items()}
            for name, watches in self._scopes.items()
        }
        return twin

    def adopt(self, reported: Sequence[Shift]) -> None:
        """Say what was reported of the steps so far, when they were read in another way.

        Those shifts stay as they were, and whatever else has been found becomes retroactive.
        """
        found = self.shifts()
        twins = {s: twin for s in found for twin in reported if _is_same_event(s, twin)}
        numbers = {shift.incident: twin.incident for shift, twin in twins.items()}
        taken = {shift.incident for shift in reported}
        for shift in found:
            if shift.incident not in numbers:
                numbers[shift.incident] = next(n for n in count(shift.incident) if n not in taken)
                taken.add(numbers[shift.incident])

        def retroactive(shift: Shift) -> Shift:
            return replace(
                shift, severity="info", retroactive=True, incident=numbers[shift.incident]
            )

        self._last_incident = max(taken, default=-1)
        self._ended = (
            *(shift for shift in reported if shift.end_step is not None),
            *(retroactive(shift) for shift in self._ended if shift not in twins),
        )
        for tracker in list(self._active()):
            if tracker.repeats is None:
                self._keep(replace(tracker, shift=retroactive(tracker.shift)))
        for shift in reported:
            if shift.end_step is None:
                self._resume(shift)

    def _resume(self, shift: Shift) -> None:
        if shift.dataset not in self._scopes:
            self._scopes[shift.dataset] = self._watches(shift.dataset)
        watch = self._scopes[shift.dataset][shift.signal]
        own, spans = watch.active.get((shift.name, shift.kind)), watch.criteria.spans
        if (
            own
            and own.shift.direction == shift.direction
            # A jump's recovery is judged against its steps up to the detection.
            and (shift.kind == "creep" or own.readings[0].step <= shift.detected_step)
        ):
            self._keep(replace(own, shift=shift, repeats=None))
        else:
            lifetime, measure = spans.new_normal_after, watch.criteria.measure
            self._keep(ShiftTracker.resumed(shift, measure, spans.least_recovery, lifetime))

    def _keep(self, tracker: ShiftTracker) -> None:
        shift = tracker.shift
        self._scopes[shift.dataset][shift.signal].active[shift.name, shift.kind] = tracker

    def _start_over(self, reading: str) -> None:
        """Forget all baselines. Active shifts go on."""
        self._reading, self._steps = reading, 0
        self._criteria = _criteria(self._settings, self._split, self._normal_endings)
        self._recent = ()
        self._last_seen: dict[str, int] = {}
        active = list(self._active())
        names = dict.fromkeys((None, *(tracker.shift.dataset for tracker in active)))
        self._scopes = {name: self._watches(name) for name in names}
        for tracker in active:
            self._keep(tracker)

    def _watches(self, dataset: str | None) -> Watches:
        return {signal: Watch(signal, dataset, self._criteria[signal]) for signal in SIGNALS}

    def _active(self) -> Iterator[ShiftTracker]:
        for watches in self._scopes.values():
            for watch in watches.values():
                yield from watch.active.values()

    def _datasets_in(self, summary: Summary) -> dict[str, Summary]:
        """A run of one dataset is not watched twice. Each other dataset gets its watches here."""
        parts = summary.datasets
        if len(self._scopes) == 1:
            only = self._recent[-1][1].dataset if self._recent else summary.dataset
            if not summary.parts and summary.dataset == only:
                return {}
            if only is not None and self._recent:
                whole = self._scopes[None].items()
                self._scopes[only] = {signal: watch.copy_for(only) for signal, watch in whole}
                self._last_seen[only] = self._steps
        for name in parts:
            self._last_seen.pop(name, None)
            self._last_seen[name] = self._steps
            if name not in self._scopes:
                self._scopes[name] = self._watches(name)
        for name, seen in list(self._last_seen.items()):
            if len(self._last_seen) <= 2 * MOST_DATASETS and self._steps - seen < DATASET_MEMORY:
                break
            if not any(watch.active for watch in self._scopes[name].values()):
                del self._scopes[name], self._last_seen[name]
        return parts

    def _forget_unrecorded(self, parts: dict[str | None, Summary]) -> None:
        """Steps from before a field was recorded are no baseline, in a dataset or in the run."""
        for signal in ENDING_SIGNALS:
            begun = [n for n, p in parts.items() if self._scopes[n][signal].begins_recording(p)]
            for name in (None, *begun) if begun else ():
                self._scopes[name][signal].forget()

    def _disturbances(self, dataset: str | None) -> list[ShiftTracker]:
        """The dataset's own, and the whole run's."""
        trackers = []
        for name in (None,) if dataset is None else (None, dataset):
            for watch in self._scopes[name].values():
                if watch.active or watch.aftermaths:
                    trackers += watch.disturbances()
        return trackers

    def _end(self, tracker: ShiftTracker) -> None:
        shift = tracker.shift
        if tracker.repeats is None:
            self._ended = (*self._ended, shift)
        if shift.dataset is None and shift.outcome == "new_normal" and shift.severity != "info":
            for watches in self._scopes.values():
                watches[shift.signal].best.pop(shift.name, None)

    def _consider(self, watch: Watch, new: ShiftTracker, least_score: float) -> None:
        shift = new.shift
        # An ending is crowded out only by other endings, while any shift can move a mean.
        disturbances = [
            tracker
            for tracker in self._disturbances(shift.dataset)
            if shift.signal not in ENDING_SIGNALS or tracker.shift.signal == shift.signal
        ]
        if watch.is_rebound(new, disturbances, least_score):
            return
        if shift.dataset is not None and not self._is_worth_naming(new):
            return
        after = watch.breakdown(new.readings)
        severity = self._severity_of(new, after)
        new = new.with_shift(severity=severity)
        if severity == "info" and shift.name not in self._normal_endings:
            # While it lasts it would hide a harmful move of the same number.
            new = replace(new, lifetime=new.age + watch.criteria.spans.most_pooled)
        self._begin(new, is_news=False)
        if shift.dataset is None and shift.kind == "jump" and severity != "info":
            self._name_dataset(new, after)

    def _severity_of(self, new: ShiftTracker, after: Breakdown) -> Severity:
        """A dataset that the baseline lacks may be known from earlier steps."""
        shift, usual = new.shift, Breakdown(())
        usual.cells |= new.before.cells
        returned = after.datasets() - new.before.datasets() - {None}
        for name in (name for name in self._scopes if name in returned):
            history = self._scopes[name][shift.signal].history
            usual.cells |= Breakdown((s for s in history if s[0] < shift.start_step), name).cells
        rewards = self._criteria["reward"].measure
        return incidents.severity_of(new, after, usual, rewards, self._normal_endings)

    def _can_hide_news(self, tracker: ShiftTracker) -> bool:
        """Whether it was found harmless, or taken for the symptom of a failure."""
        shift = tracker.shift
        if shift.signal not in CRITICAL_SIGNALS or shift.kind == "creep" or shift.retroactive:
            return False
        if shift.severity == "info":
            return shift.name not in self._normal_endings
        fellows = (t.shift for t in self._active() if t.shift.incident == shift.incident)
        return shift.signal == "reward" and any(map(incidents.is_failure, fellows))

    def _consider_worsening(self, watch: Watch, old: ShiftTracker, least_score: float) -> None:
        """A further jump that has another cause takes the place of the first."""
        if (new := watch.find_worsening(old, least_score)) is None:
            return
        after = watch.breakdown(new.readings)
        severity = self._severity_of(new, after)
        failures = [t.shift for t in self._active() if incidents.is_failure(t.shift)]
        is_symptom = old.shift.severity != "info" and incidents.is_explained(new, failures, after)
        if severity == "info" or is_symptom:
            self._keep(replace(old, level_since=new.shift.start_step))
            return
        del watch.active[old.shift.name, "jump"]
        self._end(old.with_shift(end_step=new.shift.start_step, outcome="new_normal"))
        self._consider(watch, new, least_score)

    def _name_dataset(self, new: ShiftTracker, after: Breakdown) -> None:
        """A jump of the run that comes from one dataset is proof enough for that dataset too."""
        shift = new.shift
        if (dataset := incidents.sole_dataset(new, after)) and dataset in self._scopes:
            watch = self._scopes[dataset][shift.signal]
            is_present = watch.history and watch.history[-1][0] == shift.detected_step
            if is_present and (own := watch.find_jump(shift.name, SOLE_DATASET_SCORE)):
                self._consider(watch, own, SOLE_DATASET_SCORE)

    def _is_worth_naming(self, new: ShiftTracker) -> bool:
        """Whether a dataset's shift says more than that the whole run has moved."""
        shift, whole = new.shift, self._scopes[None][new.shift.signal]
        if sum(t.shift.dataset is not None for t in self._active()) >= MOST_ACTIVE_IN_DATASETS:
            return False
        # The only harmless fall of reward is a change of mix, which says nothing about a dataset.
        baselines = [
            tracker.before
            for tracker in whole.shifted_at(shift.name, shift.start_step)
            if shift.signal != "reward" or tracker.shift.severity != "info"
        ]
        if shift.kind == "creep" and shift.name in whole.best:
            baselines.append(whole.best[shift.name].samples)
        # A jump that would page is dropped only in favour of the run's own.
        if shift.signal not in CRITICAL_SIGNALS:
            baselines.append(whole.breakdown(new.baseline.readings))
        after = self._since(new.readings[0].step)
        named = {
            other.dataset
            for other in (tracker.shift for tracker in self._active())
            if (other.signal, other.name) == (shift.signal, shift.name)
            and other.dataset is not None
            and other.detected_step + TOGETHER_STEPS < shift.start_step
        }
        return not any(incidents.is_run_wide(shift, before, after, named) for before in baselines)

    def _begin(self, new: ShiftTracker, is_news: bool) -> None:
        """Give it an incident. `is_news` rules out that it is a side effect of repeated spikes."""
        steps, first = [step for step, _ in self._recent], new.first_sign()
        earliest = bisect_left(steps, first) - TOGETHER_STEPS
        since = steps[earliest] if earliest >= 0 else first - TOGETHER_STEPS

        def closest(trackers: Iterable[ShiftTracker]) -> ShiftTracker | None:
            after = self._since(new.readings[0].step)
            return incidents.same_incident(
                new, list(trackers), after, lambda other: other.detected_step >= since
            )

        if not is_news and new.repeats is None and new.shift.kind == "jump":
            # A dataset that fails by itself repeats only its own spikes, not the run's.
            own = new.shift.dataset if incidents.is_failure(new.shift) else None
            repeating = (tracker for tracker in self._active() if tracker.repeats)
            cause = closest(t for t in repeating if own in (None, t.shift.dataset))
            if cause and cause.repeats:
                spikes = new.spikes()._replace(longest=cause.repeats.longest)
                new = replace(new, repeats=spikes)
        if new.repeats is None:
            if fellow := closest(t for t in self._active() if t.repeats is None):
                incident = fellow.shift.incident
            else:
                incident = self._last_incident = max(steps[-1], self._last_incident + 1)
            new = new.with_shift(incident=incident, detected_step=steps[-1])
        self._keep(new)

    def _since(self, first_step: int) -> Breakdown:
        """The whole run's samples from that step on, or in the recent steps if those are fewer."""
        if first_step not in self._breakdowns:
            steps = (each for each in self._recent if each[0] >= first_step)
            self._breakdowns[first_step] = Breakdown(steps)
        return self._breakdowns[first_step]


def _is_same_event(one: Shift, other: Shift) -> bool:
    def identity(shift: Shift) -> tuple[object, ...]:
        return shift.signal, shift.name, shift.dataset, shift.kind, shift.direction

    first_end = min(inf if s.end_step is None else s.end_step for s in (one, other))
    return identity(one) == identity(other) and max(one.start_step, other.start_step) < first_end


def _criteria(
    settings: ShiftSettings, split: str, normal_endings: Container[str]
) -> dict[Signal, Criteria]:
    if split == "eval":
        # Eval steps are few and far apart: over a longer span, ordinary learning would be a shift.
        spans = Spans(2, 4, 2, 1, settings.eval_new_normal_after)
        full = spans._replace(earliest_baseline=1, review=1)
    else:
        spans = Spans(5, 30, 10, 3, settings.new_normal_after)
        full = spans._replace(
            earliest_baseline=1, review=10, longest_spike=3, most_stretch=MOST_STRETCH
        )
    shares = ShareMeasure(settings.least_shift)
    measures: dict[Signal, Measure] = {
        "stop_reason": shares,
        "status": shares,
        "unscored": shares,
        "reward": RewardMeasure(settings.least_reward_shift),
        "turns": SizeMeasure(settings.least_turns_shift),
        "length": SizeMeasure(settings.least_length_shift),
        "flat_groups": ShareMeasure(settings.least_flat_shift),
    }
    return {
        signal: Criteria(measure, full, settings.least_shift, normal_endings)
        for signal, measure in measures.items()
    }
