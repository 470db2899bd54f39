"""How a shift goes on and ends."""

from exporter.detect.detector import Detector
from exporter.detect.shift import ShiftSettings
from tests.detect.steps import replay, spans, step

CALM = [step(timeout=5)] * 30
BAD = step(timeout=40)


def test_a_lasting_jump_keeps_its_baseline_until_it_is_announced_as_normal():
    (shift,) = replay(CALM + [BAD] * 30)
    assert (shift.end_step, shift.baseline, shift.current) == (None, 0.05, 0.4)
    (shift,) = replay(CALM + [BAD] * 200)
    assert (shift.end_step, shift.outcome) == (130, "new_normal")


def test_each_split_has_its_own_time_to_a_new_normal():
    assert spans(CALM + [BAD] * 50, new_normal_after=20) == [("timeout", 30, 30, 50)]
    assert spans(CALM + [BAD] * 50, "eval", new_normal_after=20) == [("timeout", 30, 30, 40)]


def test_a_new_normal_is_the_baseline_of_the_next_shift():
    _, second = replay(CALM + [BAD] * 12 + [step(timeout=80)], new_normal_after=10)
    assert (second.start_step, second.baseline) == (42, 0.4)


def test_a_shift_ends_at_its_first_normal_step_once_three_have_passed():
    assert spans(CALM + [BAD] * 4 + CALM[:2]) == [("timeout", 30, 30, None)]
    (shift,) = replay(CALM + [BAD] * 4 + CALM[:3])
    assert (shift.end_step, shift.outcome, shift.current) == (34, "recovered", 0.4)


def test_a_spike_of_one_step_stays_on_record():
    assert spans([*CALM, BAD, *CALM]) == [("timeout", 30, 30, 31)]


def test_one_good_step_neither_ends_a_shift_nor_becomes_its_level():
    (shift,) = replay(CALM + [BAD, BAD, CALM[0]] * 10)
    assert (shift.end_step, shift.current) == (None, 0.4)


def test_the_current_level_follows_a_shift_that_worsens():
    (shift,) = replay(CALM + [BAD] * 3 + [step(timeout=90)] * 3)
    assert (shift.detected_step, shift.current) == (30, 0.9)


def test_a_relapse_is_judged_without_the_first_incident():
    _, second = replay(CALM + [BAD] * 10 + CALM[:5] + [BAD])
    assert (second.detected_step, second.baseline) == (45, 0.05)


def test_what_an_incident_crowded_out_comes_back_in_silence():
    usual = [step(max_turns=30)] * 40
    outage = [step(env_error=95, max_turns=1)] * 60
    assert spans(usual + outage + usual) == [("env_error", 40, 40, 100)]


def test_turns_that_crept_up_in_an_incident_fall_back_in_silence():
    usual = [step(timeout=5, turns=20)] * 30
    creeping = [step(timeout=40, turns=20 + n // 8) for n in range(80)]
    assert spans(usual + creeping + usual) == [("timeout", 30, 30, 110)]


def test_a_second_incident_during_the_first_is_a_shift():
    steps = [step(timeout=5, env_error=2)] * 30 + [step(timeout=40, env_error=2)] * 5
    steps.append(step(timeout=40, env_error=30))
    assert spans(steps) == [("timeout", 30, 30, None), ("env_error", 35, 35, None)]


def test_losing_an_improvement_is_a_shift():
    detector = Detector(ShiftSettings(), "train", normal_endings={"solved"})
    poor, good = step(solved=50, timeout=50), step(solved=95, timeout=5)
    for number, summary in enumerate([poor] * 20 + [good] * 40 + [poor]):
        detector.observe(number, summary)
    assert [(s.name, s.start_step) for s in detector.shifts()] == [("solved", 20), ("timeout", 60)]


def test_a_turns_shift_ends_even_if_turns_are_never_recorded_again():
    steps = [step(turns=8)] * 10 + [step(turns=2)] + [step()] * 100
    assert spans(steps) == [("mean", 10, 10, 110)]
