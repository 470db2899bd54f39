"""Steps that are read in two ways are not compared, and what was reported stays."""

from msgspec.structs import replace

from exporter.detect.detector import Detector
from exporter.detect.shift import ShiftSettings
from tests.detect.steps import step

CALM, BAD = step(timeout=5), step(timeout=40)


def detector_after(steps, readings=None):
    detector = Detector(ShiftSettings(), "train")
    for number, summary in enumerate(steps):
        detector.observe(number, summary, readings[number] if readings else "")
    return detector


def test_the_boundary_between_two_readings_is_no_shift_but_a_later_jump_is():
    steps, readings = [CALM] * 20 + [BAD] * 8 + [step(timeout=80)], "a" * 20 + "b" * 9
    assert [s.start_step for s in detector_after(steps, readings).shifts()] == [28]
    assert detector_after(steps[:22], readings).steps_needed() == 4


def test_an_active_shift_goes_on_across_the_boundary_until_it_recovers():
    detector = detector_after([CALM] * 20 + [BAD] * 15 + [CALM] * 10, "a" * 25 + "b" * 20)
    assert [(s.name, s.start_step, s.end_step) for s in detector.shifts()] == [("timeout", 20, 35)]


def test_what_was_reported_stays_and_the_rest_is_retroactive():
    reported = detector_after([CALM] * 10 + [BAD] * 5 + [CALM] * 20 + [BAD] * 5).shifts()
    reread = [step()] * 20 + [step(oom=30)] * 16 + [step(oom=30, timeout=40)] * 4
    detector = detector_after(reread)
    detector.adopt(reported)
    assert [s for s in detector.shifts() if not s.retroactive] == reported
    (found,) = (s for s in detector.shifts() if s.retroactive)
    assert (found.name, found.severity) == ("oom", "info")
    assert len({s.incident for s in detector.shifts()}) == 3


def test_a_reported_shift_whose_steps_no_longer_show_it_is_followed_to_its_end():
    reported = [
        replace(s, current_steps=()) for s in detector_after([CALM] * 20 + [BAD] * 5).shifts()
    ]
    detector = detector_after([BAD] * 25)
    detector.adopt(reported)
    for number, summary in enumerate([BAD] * 15 + [CALM] * 10, 25):
        assert number > 40 or [replace(s, current_steps=()) for s in detector.shifts()] == reported
        detector.observe(number, summary)
    assert [(s.start_step, s.end_step) for s in detector.shifts() if s.name == "timeout"] == [
        (20, 40)
    ]


def test_an_improvement_found_in_old_steps_does_not_last_as_a_bad_level():
    detector = detector_after([BAD] * 20 + [CALM] * 5)
    detector.adopt([])
    for number in range(25, 140):
        detector.observe(number, CALM)
    assert ([s.outcome for s in detector.shifts()], detector.lasting()) == (["new_normal"], [])
