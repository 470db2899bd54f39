"""What holds for any run, however wild."""

from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.shifts import Detector, ShiftSettings
from tests.shifts.steps import replay, step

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
    for number, evidence in enumerate(run):
        detector.observe(number, evidence)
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
def test_a_copy_and_its_original_go_their_own_ways(shared, left, right):
    original = Detector(SETTINGS, "train")
    for number, evidence in enumerate(shared):
        original.observe(number, evidence)
    for detector, rest in ((original.copy(), left), (original, right)):
        for number, evidence in enumerate(rest, len(shared)):
            detector.observe(number, evidence)
        assert detector.shifts() == replay(shared + rest, new_normal_after=15)


@settings(max_examples=40)
@given(RUNS, SPLITS)
def test_gaps_in_the_step_numbers_change_no_verdict(run, split):
    sparse = Detector(ShiftSettings(), split)
    for number, evidence in enumerate(run):
        sparse.observe(number * 50, evidence)
    assert [(s.name, s.detected_step / 50, s.outcome, s.current) for s in sparse.shifts()] == [
        (s.name, s.detected_step, s.outcome, s.current) for s in replay(run, split)
    ]
