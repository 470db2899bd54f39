"""Turns a signal's declaration into what the detector tests."""

from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from exporter.detect.measures import (
    MeanMeasure,
    Measure,
    Reading,
    ShareMeasure,
    SizeMeasure,
    reading_of,
)
from exporter.detect.shift import CORE_SIGNALS, ENDING_SIGNALS, STEP_TIME, Shift, ShiftSettings
from exporter.signals.signal import Signal
from exporter.signals.summary import MEAN, MISSING_SHARE, SHARE, Summary

_SIGNS = {"up": (1,), "down": (-1,), "both": (1, -1)}
RISE = "reward rise"
# Reward must have held still for so many steps before a rise is odd.
PLATEAU_STEPS = 20
FADING_STEPS = 0.2
# So it takes about 15 groups to show a rise, and four steps to show that they are slower.
PROOF_PER_GROUP, PROOF_PER_STEP = 1.1, 6


class Spans(NamedTuple):
    """Lengths in steps."""

    earliest_baseline: int
    """Enough to show an overwhelming break."""
    least_baseline: int
    baseline: int
    most_pooled: int
    least_recovery: int
    review: int
    """From one look for a creep to the next."""
    longest_spike: int
    most_stretch: int
    new_normal_after: int

    @classmethod
    def of(cls, split: str, settings: ShiftSettings) -> "Spans":
        if split == "eval":
            # Eval steps are far apart: over a longer span, ordinary learning would be a shift.
            return cls(1, 2, 4, 2, 1, 1, 0, 1, settings.eval_new_normal_after)
        return cls(1, 5, 30, 10, 3, 10, 3, 3, settings.new_normal_after)


class Criteria(msgspec.Struct, frozen=True, kw_only=True):
    """What counts as one kind of shift of one signal."""

    signal: str
    name: str | None
    """None for whichever the step has: the values of a category, or the unit of length."""
    measure: Measure
    spans: Spans
    least_score: float
    """Before any of the budget of false alarms is shared out."""
    is_category: bool = False
    absent: Literal["unknown", "nobody", "nobody if recorded"] = "unknown"
    """What it means that a summary lacks a name."""
    normal_endings: frozenset[str] = frozenset()
    can_creep: bool = False
    drifts: bool = False
    """It moves as the model learns, so steps that lie far apart are not compared."""
    shares_budget: bool = False

    def read(self, name: str, step: int, summary: Summary) -> Reading | None:
        """None if the step did not record this."""
        by_name = summary.sums.get(self.signal)
        sums = by_name.get(name) if by_name else None
        if sums is None:
            if self.absent == "unknown" or not (by_name or self.absent == "nobody"):
                return None
            is_part = by_name and self.is_category
            samples = (
                next(iter(by_name.values())).samples if is_part and by_name else summary.samples
            )
            return Reading(step, samples, summary.group_size, 0, 0, 0)
        return reading_of(self.signal, sums, step, summary)


def criteria_of(
    name: str, signal: Signal | None, settings: ShiftSettings, split: str, normal: frozenset[str]
) -> dict[str, Criteria]:
    """By the key that `key_of` gives their shifts."""
    if signal is None or signal.bad == "never":
        return {}
    least, spans = settings.least_shift_of(signal), Spans.of(split, settings)
    measure: Measure
    if signal.kind != "number":
        measure = ShareMeasure(least, _SIGNS[signal.bad] if signal.kind == "flag" else (1,))
    elif signal.scale == "size":
        measure = SizeMeasure(least, _SIGNS[signal.bad], signal.floor)
    else:
        floor = signal.floor if signal.scale == "relative" else None
        proof = PROOF_PER_STEP if name == STEP_TIME else None
        # A component that the policy gives up fades out, with some steps of nothing on the way.
        dead_steps = FADING_STEPS if signal.expected else 0
        measure = MeanMeasure(least, _SIGNS[signal.bad], floor, proof, dead_steps)
    is_ending, is_category = name in ENDING_SIGNALS, signal.kind == "category"
    own = Criteria(
        signal=name,
        name=None if is_category or name == "length" else SHARE if signal.kind == "flag" else MEAN,
        measure=measure,
        spans=spans,
        least_score=settings.least_score,
        is_category=is_category,
        normal_endings=normal if is_ending else frozenset(),
        # Groups that slowly become flat are judged by their level.
        can_creep=signal.bad != "both" and name != "flat_groups",
        drifts=signal.role == "symptom",
        shares_budget=name not in (*CORE_SIGNALS, STEP_TIME),
    )
    if is_ending or signal.sparse or is_category:
        own = replace(own, absent="nobody" if is_ending or signal.sparse else "nobody if recorded")
    found = {name: own}
    if signal.expected:
        found[f"{name} {MISSING_SHARE}"] = replace(
            own,
            name=MISSING_SHARE,
            measure=ShareMeasure(settings.least_shift, (1,)),
            absent="nobody if recorded",
        )
    if name == "reward" and signal.bad == "down" and split == "train":
        found[RISE] = replace(
            own,
            measure=MeanMeasure(settings.least_reward_rise, (1,), proof_per_group=PROOF_PER_GROUP),
            spans=spans._replace(earliest_baseline=PLATEAU_STEPS, longest_spike=0),
            can_creep=False,
            drifts=True,
        )
    return found


def key_of(shift: Shift) -> str:
    if shift.name == MISSING_SHARE and shift.signal not in ENDING_SIGNALS:
        return f"{shift.signal} {MISSING_SHARE}"
    return RISE if shift.is_reward_rise else shift.signal
