"""The shifts of one run and split, as a function of its steps in order."""

import copy
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import inf, log, sqrt
from typing import Self

import msgspec
from msgspec.structs import replace

from exporter.detect import incidents, severity
from exporter.detect.breakdown import Breakdown
from exporter.detect.criteria import RISE, Criteria, Spans, criteria_of, key_of
from exporter.detect.levels import Level, Levels
from exporter.detect.shift import (
    CRITICAL_SIGNALS,
    ENDING_SIGNALS,
    NORMAL_ENDINGS,
    Shift,
    ShiftSettings,
)
from exporter.detect.tracker import ShiftTracker
from exporter.detect.watch import Past, Watch
from exporter.signals.registry import BUILT_IN, Signals
from exporter.signals.summarise import MOST_DATASETS
from exporter.signals.summary import Summary

RECENT_STEPS = 30
# A shift began together with another if it started at most so many steps after that was detected.
TOGETHER_STEPS = 2
# Where cells cannot tell, an effect is put down to what was found this shortly before.
FOLLOWING_STEPS = 15
MOST_ACTIVE_IN_DATASETS = 64
SOLE_DATASET_SCORE = 2.0
# A dataset has few groups to show a rise of reward in, and that is only a warning.
RISE_SCORE = 0.76
# A dataset that has been absent for so many steps loses its baselines.
DATASET_MEMORY = 500


class Scope(msgspec.Struct):
    """The whole run, or one dataset."""

    past: Past = Past()
    watches: dict[str, Watch] = {}
    last_seen: int = 0

    def disturbances(self) -> list[ShiftTracker]:
        shifted = [watch for watch in self.watches.values() if watch.active or watch.aftermaths]
        return [tracker for watch in shifted for tracker in watch.disturbances()]


class State(msgspec.Struct):
    """All that the detector remembers, as plain data."""

    reading: str = ""
    scopes: dict[str | None, Scope] = {}
    """By dataset; None is the whole run, and comes first."""
    numbers: tuple[int, ...] = ()
    """Of the latest steps."""
    ended: tuple[Shift, ...] = ()
    lasting: tuple[ShiftTracker, ...] = ()
    """The harmful shifts that became the new normal, until they go away."""
    levels: Levels = Levels()
    last_incident: int = -1


class Detector:
    """Counts in steps and never looks at a clock, so a replay gives the same verdicts."""

    def __init__(
        self,
        settings: ShiftSettings,
        split: str,
        normal_endings: Iterable[str] = NORMAL_ENDINGS,
        signals: Signals = BUILT_IN,
    ) -> None:
        self._settings, self._split, self._signals = settings, split, signals
        self._normal_endings, self._spans = frozenset(normal_endings), Spans.of(split, settings)
        self._known: dict[object, dict[str, Criteria]] = {}
        self._state = State(scopes={None: Scope()})

    def observe(self, step: int, summary: Summary, reading: str = "") -> None:
        """Take the next step. Steps come in ascending order, and may have gaps.

        Steps whose `reading` differs were read with other settings, and are not compared.
        """
        if summary.samples == 0:
            return
        state, spans = self._state, self._spans
        if reading != state.reading:
            self._start_over(reading)
        parts: dict[str | None, Summary] = {None: summary}
        parts.update(self._datasets_in(summary).items())
        farthest = (spans.baseline + spans.most_pooled) * spans.most_stretch
        state.numbers = (*state.numbers[-farthest:], step)
        self._forget_unrecorded(step, parts)

        of_run = state.scopes[None].disturbances()
        pasts = {}
        for name, part in parts.items():
            own = of_run if name is None else of_run + state.scopes[name].disturbances()
            pasts[name] = state.scopes[name].past.after((step, part), spans, own, state.numbers[0])
            self._renew_watches(name, part, pasts[name])
        if state.lasting:
            state.lasting = tuple(filter(None, (self._last(t, step, parts) for t in state.lasting)))
        due = []
        for name, scope in state.scopes.items():
            past = pasts.get(name)
            scope.past = past or scope.past
            is_review = past and not past.count % (spans.review * past.stretch)
            for key, watch in scope.watches.items():
                for tracker in watch.advance(step, past) if past or watch.active else ():
                    self._end(tracker)
                has_levels = is_review and (watch.screens or watch.best)
                if has_levels or (past and (watch.suspects or watch.active)):
                    due.append((key, watch))
        if due:
            self._look(due)
        normal = self._normal_endings if self._split == "train" else None
        steps = state.scopes[None].past.steps
        state.levels = state.levels.after(steps, self._signals, normal, self._is_cheated)

    def shifts(self) -> list[Shift]:
        """Every shift so far, ended or active, in order of detection."""
        active = [tracker.shift for tracker in self._active() if tracker.repeats is None]
        return sorted(
            (*self._state.ended, *active),
            key=lambda s: (s.detected_step, self._signals.order(s.signal), s.name, s.dataset or ""),
        )

    def lasting(self) -> list[Shift]:
        """Those that became the new normal and are no better, each with its level now."""
        return [tracker.shift for tracker in self._state.lasting]

    def levels(self) -> tuple[Level, ...]:
        return self._state.levels.found

    @property
    def has_steps(self) -> bool:
        return bool(self._state.numbers)

    def steps_needed(self) -> int:
        """How many more steps it takes until a shift of ordinary size can be found."""
        return max(self._spans.least_baseline + 1 - self._state.scopes[None].past.count, 0)

    def copy(self) -> Self:
        twin = copy.copy(self)
        scopes = {name: _copied(scope) for name, scope in self._state.scopes.items()}
        twin._state = replace(self._state, scopes=scopes)
        return twin

    def dump(self) -> bytes:
        state = self.copy()._state
        for scope in state.scopes.values():
            for watch in scope.watches.values():
                watch.past = Past()
        return msgspec.msgpack.encode(state)

    def load(self, dumped: bytes) -> Self:
        """Go on where a detector with the same settings was."""
        self._state = msgspec.msgpack.decode(dumped, type=State)
        for scope in self._state.scopes.values():
            for watch in scope.watches.values():
                watch.past = scope.past
        return self

    def adopt(self, reported: Sequence[Shift], *, confirm: bool = False) -> None:
        """Say what was reported of the steps so far, when they were read in another way.

        Those shifts stay as they were, and whatever else has been found becomes retroactive: for
        good, or with `confirm` until a later step shows it too.
        """
        state, found = self._state, self.shifts()
        twins = {s: twin for s in found for twin in reported if _is_same_event(s, twin)}
        kept = {shift.incident: twin.incident for shift, twin in twins.items()}
        numbers = incidents.renumbered(found, kept, taken := {s.incident for s in reported})

        def retroactive(shift: Shift) -> Shift:
            return replace(
                shift, severity="info", retroactive=True, incident=numbers[shift.incident]
            )

        state.last_incident = max({*taken, *numbers.values()}, default=-1)
        state.ended = (
            *(shift for shift in reported if shift.end_step is not None),
            *(retroactive(shift) for shift in state.ended if shift not in twins),
        )
        for tracker in list(self._active()):
            if tracker.repeats is None:
                quiet, found_as = retroactive(tracker.shift), tracker.shift.severity
                self._keep(replace(tracker, shift=quiet, found_as=found_as, is_pending=confirm))
        for shift in reported:
            if shift.end_step is None:
                self._resume(shift)

    def _resume(self, shift: Shift) -> None:
        """It ends here if its signal is no longer judged."""
        criteria = self._criteria(shift.signal, [shift.name]).get(key_of(shift))
        if criteria is None:
            last = max((shift.detected_step, *self._state.numbers[-1:]))
            self._state.ended += (replace(shift, end_step=last + 1, outcome="new_normal"),)
            return
        scope = self._state.scopes.setdefault(shift.dataset, Scope())
        watch = scope.watches.setdefault(key_of(shift), Watch(criteria, shift.dataset, scope.past))
        own = watch.active.get((shift.name, shift.kind))
        if (
            own
            and own.shift.direction == shift.direction
            # A jump's recovery is judged against its steps up to the detection.
            and (shift.kind == "creep" or own.readings[0].step <= shift.detected_step)
        ):
            self._keep(replace(own, shift=shift, repeats=None, found_as=None, is_pending=False))
        else:
            self._keep(ShiftTracker.resumed(shift, criteria))

    def _criteria(self, name: str, recorded: Collection[str]) -> dict[str, Criteria]:
        """`recorded` is what a summary holds of the signal."""
        if (signal := self._signals.get(name)) and signal.takes_any_kind:
            signal = signal.as_recorded(recorded)
        if (key := (name, signal and signal.kind)) not in self._known:
            self._known[key] = criteria_of(
                name, signal, self._settings, self._split, self._normal_endings
            )
        return self._known[key]

    def _watch_of(self, shift: Shift, dataset: str | None) -> Watch | None:
        scope = self._state.scopes.get(dataset)
        return scope.watches.get(key_of(shift)) if scope else None

    def _keep(self, tracker: ShiftTracker) -> None:
        shift = tracker.shift
        watch = self._state.scopes[shift.dataset].watches[key_of(shift)]
        watch.active[shift.name, shift.kind] = tracker

    def _start_over(self, reading: str) -> None:
        """Forget all baselines. Active shifts go on."""
        self._state.reading, self._state.numbers = reading, ()
        self._state.scopes = {
            name: Scope(watches=watches)
            for name, scope in self._state.scopes.items()
            if (
                watches := {
                    key: Watch(watch.criteria, name, active=watch.active)
                    for key, watch in scope.watches.items()
                    if watch.active
                }
            )
            or name is None
        }

    def _active(self) -> Iterator[ShiftTracker]:
        for scope in self._state.scopes.values():
            for watch in scope.watches.values():
                yield from watch.active.values()

    def _datasets_in(self, summary: Summary) -> dict[str, Summary]:
        """A run of one dataset is not watched twice. Each other dataset gets its scope here."""
        scopes, parts = self._state.scopes, summary.datasets
        whole, now = scopes[None], scopes[None].past.count
        if len(scopes) == 1:
            only = whole.past.steps[-1][1].dataset if now else summary.dataset
            if not summary.parts and summary.dataset == only:
                return {}
            if only is not None and now:
                # It was the whole run until now. Its shifts stay the run's.
                scopes[only] = replace(_copied(whole), last_seen=now)
                for watch in scopes[only].watches.values():
                    watch.dataset, watch.active = only, {}
        for name in parts:
            scopes[name] = scopes.pop(name, Scope())
            scopes[name].last_seen = now
        for old, scope in list(scopes.items())[1:]:
            if len(scopes) <= 2 * MOST_DATASETS and now - scope.last_seen < DATASET_MEMORY:
                break
            if not any(watch.active for watch in scope.watches.values()):
                del scopes[old]
        return parts

    def _renew_watches(self, dataset: str | None, summary: Summary, past: Past) -> None:
        """A signal is watched from when it is first recorded until no remembered step has it."""
        watches = self._state.scopes[dataset].watches
        is_as_before = past.count > 1 and summary.sums.keys() == past.steps[-2][1].sums.keys()
        for name, by_name in () if is_as_before else summary.sums.items():
            for key, criteria in self._criteria(name, by_name).items():
                if key not in watches:
                    score = criteria.least_score * (RISE_SCORE if key == RISE and dataset else 1)
                    own = replace(criteria, least_score=score)
                    watches[key] = Watch(own, dataset, first_step=past.steps[0][0])
        if not past.count % DATASET_MEMORY:
            recorded = {name for _, each in past.steps for name in each.sums}
            self._known = {}
            for key, watch in list(watches.items()):
                if not (watch.active or watch.criteria.signal in recorded):
                    del watches[key]

    def _forget_unrecorded(self, step: int, parts: dict[str | None, Summary]) -> None:
        """Steps from before a field was recorded are no baseline, in a dataset or in the run."""
        scopes = self._state.scopes
        for signal in ENDING_SIGNALS:
            watches = {n: w for n in parts if (w := scopes[n].watches.get(signal))}
            begun = [n for n, watch in watches.items() if watch.begins_recording(parts[n])]
            for name in watches.keys() & {None, *begun} if begun else ():
                old = watches[name]
                scopes[name].watches[signal] = Watch(old.criteria, name, old.past, step, old.active)

    def _disturbances(self, dataset: str | None) -> list[ShiftTracker]:
        """The dataset's own, and the whole run's."""
        scopes = (self._state.scopes[name] for name in dict.fromkeys((None, dataset)))
        return [tracker for scope in scopes for tracker in scope.disturbances()]

    def _end(self, tracker: ShiftTracker, lasts: bool = True) -> None:
        state, shift = self._state, tracker.shift
        if tracker.repeats is None:
            state.ended += (shift,)
        if shift.outcome != "new_normal" or (tracker.found_as or shift.severity) == "info":
            return
        if lasts and severity.stays_bad(shift, self._signals):
            state.lasting += (tracker.lasting(),)
        for name in state.scopes if shift.dataset is None else ():
            if watch := self._watch_of(shift, name):
                watch.best.pop(shift.name, None)

    def _last(
        self, tracker: ShiftTracker, step: int, parts: dict[str | None, Summary]
    ) -> ShiftTracker | None:
        shift = tracker.shift
        criteria, part = (
            self._criteria(shift.signal, [shift.name])[key_of(shift)],
            parts.get(shift.dataset),
        )
        return tracker.still_lasting(criteria.read(shift.name, step, part) if part else None)

    def _is_cheated(self) -> bool:
        """Whether the whole run's groups became flat together with a jump of reward."""
        shifts = (tracker.shift for tracker in (*self._active(), *self._state.lasting))
        return any(s.with_rising_reward and s.severity == "critical" for s in shifts)

    def _look(self, due: list[tuple[str, Watch]]) -> None:
        """Causes come before their symptoms, and a rise of reward after what rose with it."""
        scopes, order = self._state.scopes, self._signals.order
        # The datasets together may raise about as many false alarms as the run does, and the
        # signals beyond the core together as many as one of those.
        sharing = sum([watch.criteria.shares_budget for watch in scopes[None].watches.values()])
        for_dataset, for_signal = (2 * log(max(n, 1)) for n in (len(scopes) - 1, sharing))
        for _, watch in sorted(due, key=lambda w: (w[0] == RISE, order(w[1].criteria.signal))):
            shared = for_dataset * bool(watch.dataset) + for_signal * watch.criteria.shares_budget
            score = sqrt(watch.criteria.least_score**2 + shared)
            for tracker in watch.onsets(score):
                self._consider(watch, tracker, score)
            for tracker in list(watch.active.values()):
                if tracker.repeats and tracker.exceeds(tracker.repeats):
                    self._begin(replace(tracker, repeats=None), is_news=True)
                elif self._can_hide_news(tracker):
                    self._consider_worsening(watch, tracker, score)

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
        if shift.is_reward_rise and not new.follows_plateau():
            return
        if shift.dataset is not None and not self._is_worth_naming(new):
            return
        after = watch.breakdown(shift.name, new.readings)
        new = self._judged(watch, new, after)
        is_harmless = new.shift.severity == "info"
        if is_harmless and shift.is_reward_rise:
            return
        if is_harmless and shift.name not in self._normal_endings:
            # While it lasts it would hide a harmful move of the same number.
            new = replace(new, lifetime=new.age + self._spans.most_pooled)
        self._begin(new, is_news=False)
        if shift.dataset is None and shift.kind == "jump" and not is_harmless:
            self._name_dataset(new, after)

    def _judged(self, watch: Watch, new: ShiftTracker, after: Breakdown) -> ShiftTracker:
        """With its severity. A dataset that the baseline lacks may be known from earlier steps."""
        shift, usual = new.shift, new.before
        for name in after.datasets() - new.before.datasets() - {None}:
            if own := self._watch_of(shift, name):
                earlier = (each for each in own.history if each[0] < shift.start_step)
                usual |= Breakdown.of(earlier, name, watch.criteria, shift.name)
        setting = self._settings, self._signals, self._normal_endings
        return severity.judged(new, after, usual, self.shifts(), *setting)

    def _can_hide_news(self, tracker: ShiftTracker) -> bool:
        """Whether it was found harmless, or taken for the symptom of a failure."""
        shift = tracker.shift
        if shift.signal not in CRITICAL_SIGNALS or shift.kind == "creep" or shift.retroactive:
            return False
        if shift.severity == "info":
            return shift.name not in self._normal_endings
        fellows = (t.shift for t in self._active() if t.shift.incident == shift.incident)
        return key_of(shift) == "reward" and any(map(incidents.is_failure, fellows))

    def _consider_worsening(self, watch: Watch, old: ShiftTracker, least_score: float) -> None:
        """A further jump that has another cause takes the place of the first."""
        if (new := watch.find_worsening(old, least_score)) is None:
            return
        after = watch.breakdown(new.shift.name, new.readings)
        failures = [t.shift for t in self._active() if incidents.is_failure(t.shift)]
        is_symptom = old.shift.severity != "info" and incidents.is_explained(new, failures, after)
        if is_symptom or self._judged(watch, new, after).shift.severity == "info":
            self._keep(replace(old, level_since=new.shift.start_step))
            return
        del watch.active[old.shift.name, "jump"]
        self._end(old.with_shift(end_step=new.shift.start_step, outcome="new_normal"), lasts=False)
        self._consider(watch, new, least_score)

    def _name_dataset(self, new: ShiftTracker, after: Breakdown) -> None:
        """A jump of the run that comes from one dataset is proof enough for that dataset too."""
        shift, dataset = new.shift, incidents.sole_dataset(new, after)
        if dataset and (watch := self._watch_of(shift, dataset)):
            is_present = watch.past.steps and watch.past.steps[-1][0] == shift.detected_step
            if is_present and (own := watch.find_jump(shift.name, SOLE_DATASET_SCORE)):
                self._consider(watch, own, SOLE_DATASET_SCORE)

    def _is_worth_naming(self, new: ShiftTracker) -> bool:
        """Whether a dataset's shift says more than that the whole run has moved."""
        shift, active = new.shift, [tracker.shift for tracker in self._active()]
        whole = self._state.scopes[None].watches[key_of(shift)]
        if sum(other.dataset is not None for other in active) >= MOST_ACTIVE_IN_DATASETS:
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
        if whole.criteria.drifts:
            baselines.append(whole.breakdown(shift.name, new.baseline.readings))
        after = self._since(new)
        named = {
            other.dataset
            for other in active
            if (key_of(other), other.name) == (key_of(shift), shift.name)
            and other.dataset is not None
            and other.detected_step + TOGETHER_STEPS < shift.start_step
        }
        return not any(incidents.is_run_wide(shift, before, after, named) for before in baselines)

    def _begin(self, new: ShiftTracker, is_news: bool) -> None:
        """Give it an incident. `is_news` rules out that it is a side effect of repeated spikes."""
        state, first, after = self._state, new.first_sign(), self._since(new)
        steps = state.numbers[-RECENT_STEPS:]

        def before_it(by: int) -> int:
            place = bisect_left(steps, first) - by
            return steps[place] if place >= 0 else first - by

        is_effect = (declared := self._signals.get(new.shift.signal)) and declared.role != "cause"
        timing = incidents.Timing(
            before_it(TOGETHER_STEPS), before_it(FOLLOWING_STEPS if is_effect else TOGETHER_STEPS)
        )

        def closest(trackers: Iterable[ShiftTracker]) -> ShiftTracker | None:
            return incidents.same_incident(new, list(trackers), after, timing)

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
                incident = state.last_incident = max(steps[-1], state.last_incident + 1)
            new = new.with_shift(incident=incident, detected_step=steps[-1])
        self._keep(new)

    def _since(self, new: ShiftTracker) -> Breakdown:
        """The whole run's samples in the shift's steps, as far as those are recent."""
        recent, shift = self._state.scopes[None].past.steps[-RECENT_STEPS:], new.shift
        steps = (each for each in recent if each[0] >= new.readings[0].step)
        return Breakdown.of(
            steps, None, self._criteria(shift.signal, [shift.name])[key_of(shift)], shift.name
        )


def _copied(scope: Scope) -> Scope:
    return replace(scope, watches={key: watch.copy() for key, watch in scope.watches.items()})


def _is_same_event(one: Shift, other: Shift) -> bool:
    def identity(shift: Shift) -> tuple[object, ...]:
        return shift.signal, shift.name, shift.dataset, shift.kind, shift.direction

    first_end = min(inf if s.end_step is None else s.end_step for s in (one, other))
    return identity(one) == identity(other) and max(one.start_step, other.start_step) < first_end
