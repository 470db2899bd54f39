"""What holds for any run, however wild."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.detect.detector import Detector
from exporter.detect.shift import Shift, ShiftSettings
from tests.detect.runs import Batch
from tests.detect.steps import replay, step

STEPS = st.builds(
    step,
    samples=st.sampled_from([200, 0, 1, 8, 4000]),
    turns=st.sampled_from([8, -1, 0, 10**6]),
    truncated=st.sampled_from([0, 10, 100]),
    timeout=st.sampled_from([0, 5, 50]),
    env_error=st.sampled_from([0, 50]),
)
STRETCHES = st.lists(st.tuples(STEPS, st.integers(1, 12)), min_size=3, max_size=8)
RUNS = STRETCHES.map(lambda stretches: [each for each, n in stretches for _ in range(n)])
SPLITS = st.sampled_from(["train", "eval"])
SETTINGS = ShiftSettings(new_normal_after=15)


def labels(shift):
    return shift.signal, shift.name, shift.direction, shift.start_step, shift.detected_step


@settings(max_examples=60)
@given(RUNS, SPLITS)
def test_a_shift_keeps_its_labels_and_once_ended_never_changes(run, split):
    detector, earlier = Detector(SETTINGS, split), []
    for number, summary in enumerate(run):
        detector.observe(number, summary)
        shifts = detector.shifts()
        assert [labels(s) for s in shifts if s.detected_step < number] == list(map(labels, earlier))
        assert all(shift in shifts for shift in earlier if shift.end_step is not None)
        active = [(s.signal, s.name) for s in shifts if s.end_step is None]
        assert len(active) == len(set(active))
        earlier = shifts
    for shift in earlier:
        assert shift.baseline_from <= shift.baseline_to < shift.start_step <= shift.detected_step
        assert shift.end_step is None or shift.end_step > shift.detected_step
        assert (shift.current > shift.baseline) == (shift.direction == "up")


@settings(max_examples=20)
@given(RUNS, RUNS, RUNS)
def test_a_copy_a_stored_detector_and_their_original_go_their_own_ways(shared, left, right):
    original = Detector(SETTINGS, "train")
    for number, summary in enumerate(shared):
        original.observe(number, summary)
    loaded = Detector(SETTINGS, "train").load(original.dump())
    for detector, rest in ((original.copy(), left), (loaded, left), (original, right)):
        for number, summary in enumerate(rest, len(shared)):
            detector.observe(number, summary)
        assert detector.shifts() == replay(shared + rest, new_normal_after=15)


@settings(max_examples=40)
@given(RUNS, SPLITS)
def test_gaps_in_the_step_numbers_change_no_verdict(run, split):
    sparse = Detector(ShiftSettings(), split)
    for number, summary in enumerate(run):
        sparse.observe(number * 50, summary)
    assert [(s.name, s.detected_step / 50, s.outcome, s.current) for s in sparse.shifts()] == [
        (s.name, s.detected_step, s.outcome, s.current) for s in replay(run, split)
    ]


def wild_steps(random):
    """Stretches that differ in size, datasets, scale and failures, and in what they record."""
    for _ in range(8):
        groups, scale = random.choice([1, 2, 16]), random.choice([1, 1, 0, -1e200, 1e-200, np.nan])
        mix = [[1.0], [0.5, 0.5], [0, 0.1, 0.9]][random.integers(3)]
        failing, unscored = random.choice([0, 0, 0.3, 1], 2)
        length, reason = random.choice([1, 1, 0, -1, 10**12]), random.choice(["oom", "unknown"])
        for _ in range(random.choice([1, 3, 12, 35])):
            batch = Batch(0, random, groups, mix)
            batch.end(batch.samples(failing), str(reason))
            batch.reward = np.where(batch.samples(unscored), np.nan, batch.reward * scale)
            batch.tokens, batch.turns = batch.tokens * length, batch.turns * length
            yield batch.summary()


@pytest.mark.parametrize("split", ["train", "eval"])
@pytest.mark.parametrize("seed", range(6))
def test_severity_and_incident_never_change_and_every_level_is_finite(seed, split):
    random = np.random.default_rng(seed)
    detector, other, known = Detector(SETTINGS, split), Detector(SETTINGS, split), {}
    for number, (summary, reread) in enumerate(
        zip(wild_steps(random), wild_steps(random), strict=False)
    ):
        detector.observe(number, summary, "ab"[number > 70])
        if number <= 40:
            other.observe(number, reread)
        if number == 40:
            detector.adopt(other.shifts())
            known.clear()
        shifts = detector.shifts()
        now = {(*labels(s), s.kind, s.dataset): (s.severity, s.incident) for s in shifts}
        assert now.items() >= known.items()
        assert np.isfinite([(s.baseline, s.current) for s in shifts]).all()
        known = now
        if number % 20 == 0:
            detector = Detector(SETTINGS, split).load(detector.dump())
    assert msgspec.json.decode(msgspec.json.encode(shifts), type=list[Shift]) == shifts
