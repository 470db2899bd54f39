"""The shifts of one run and split, as a function of its steps in order."""

import copy
from collections.abc import Container
from typing import Self

from msgspec.structs import replace

from exporter.shifts.criteria import EVAL_SPANS, TRAIN_SPANS, Criteria
from exporter.shifts.evidence import Evidence, Tally
from exporter.shifts.measures import Measure, ShareMeasure, TurnsMeasure
from exporter.shifts.novelty import Novelty
from exporter.shifts.readings import Frame, Reading
from exporter.shifts.settings import NORMAL_ENDINGS, ShiftSettings
from exporter.shifts.shift import Severity, Shift, Signal
from exporter.shifts.watch import Watch

TURNS_STATISTIC = "mean"


class Detector:
    """Counts in steps and never looks at a clock, so a replay gives the same verdicts."""

    def __init__(
        self, settings: ShiftSettings, split: str, normal_endings: Container[str] = NORMAL_ENDINGS
    ) -> None:
        self._normal_endings = normal_endings
        shares = _criteria(settings, split, ShareMeasure(settings.least_shift))
        turns = _criteria(settings, split, TurnsMeasure(settings.least_turns_shift))
        self._watches: dict[Signal, Watch] = {
            "stop_reason": Watch("stop_reason", shares),
            "status": Watch("status", shares),
            "turns": Watch("turns", turns),
        }
        self._novelties: dict[Signal, Novelty] = {
            "stop_reason": Novelty(settings.least_shift),
            "status": Novelty(settings.least_shift),
        }
        self._ended: list[Shift] = []

    def observe(self, step: int, evidence: Evidence) -> None:
        """Take the next settled step. Steps come in ascending order, and may have gaps."""
        if evidence.samples == 0:
            return
        self._observe_endings("stop_reason", step, evidence, evidence.stop_reasons)
        self._observe_endings("status", step, evidence, evidence.statuses)
        self._observe_turns(step, evidence)

    def shifts(self) -> list[Shift]:
        """Every shift so far, ended or active, in order of detection."""
        active = [shift for watch in self._watches.values() for shift in watch.active()]
        signals = list(self._watches)
        ordered = sorted(
            self._ended + active, key=lambda s: (s.detected_step, signals.index(s.signal), s.name)
        )
        return [replace(s, severity=self._severity(s), incident=s.start_step) for s in ordered]

    def _severity(self, shift: Shift) -> Severity:
        if shift.signal == "turns":
            return "warning"
        return "info" if shift.name in self._normal_endings else "critical"

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._watches = {signal: watch.copy() for signal, watch in self._watches.items()}
        twin._novelties = {signal: novelty.copy() for signal, novelty in self._novelties.items()}
        twin._ended = list(self._ended)
        return twin

    def _observe_endings(
        self, signal: Signal, step: int, evidence: Evidence, tallies: dict[str, Tally]
    ) -> None:
        samples, group_size = evidence.samples, evidence.group_size
        readings = {
            name: Reading(step, samples, group_size, tally.count, tally.count, tally.variance)
            for name, tally in tallies.items()
        }
        frame = Frame(readings, absent=Reading(step, samples, group_size, 0, 0, 0))
        watch = self._watches[signal]
        self._ended += watch.advance(step, frame)
        for name, novel in self._novelties[signal].sift(tallies, samples):
            watch.examine(name, self._incidents(watch), novel=novel)

    def _observe_turns(self, step: int, evidence: Evidence) -> None:
        watch, sums = self._watches["turns"], evidence.turns
        if sums is None:
            self._ended += watch.advance(step, None)
            return
        reading = Reading(
            step, sums.samples, evidence.group_size, sums.total, sums.log_total, sums.log_variance
        )
        self._ended += watch.advance(step, Frame({}, reading))
        # How an episode ends bears on its turns, so any shift can distort their baseline.
        watch.examine(TURNS_STATISTIC, self._incidents(*self._watches.values()))

    def _incidents(self, *watches: Watch) -> list[Shift]:
        """Undoing the rise of a normal ending is a relapse, and must not pass for a rebound."""
        recent = [shift for watch in watches for shift in watch.disturbances()]
        return [shift for shift in recent if shift.name not in self._normal_endings]


def _criteria(settings: ShiftSettings, split: str, measure: Measure) -> Criteria:
    if split == "eval":
        return Criteria(measure, settings.least_score, EVAL_SPANS, settings.eval_new_normal_after)
    return Criteria(measure, settings.least_score, TRAIN_SPANS, settings.new_normal_after)
