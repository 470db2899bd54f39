"""Stored evidence keeps its shifts, and steps that are read in two ways are not compared."""

import msgspec

from exporter.detect.detector import Detector
from exporter.detect.evidence import Evidence
from exporter.detect.shift import ShiftSettings
from tests.detect.steps import spans, step

CALM, BAD = step(timeout=5), step(timeout=40)


def of_format_1(evidence):
    keys = ("samples", "group_size", "stop_reasons", "statuses", "turns")
    return msgspec.convert({key: getattr(evidence, key) for key in keys}, Evidence)


def detector_after(steps, readings=None):
    detector = Detector(ShiftSettings(), "train")
    for number, evidence in enumerate(steps):
        detector.observe(number, evidence, readings[number] if readings else "")
    return detector


def test_evidence_of_format_1_is_judged_as_it_was_when_it_was_stored():
    periodic = [step()] * 30 + [step(aborted=25), step(), step(), step()] * 5
    early = [step(), step(timeout=100), step(timeout=100)]
    creeping = [step(timeout=5 + n / 10) for n in range(250)]
    runs = (periodic, early, creeping)
    assert [len(spans(map(of_format_1, run))) for run in runs] == [5, 0, 0]
    assert [len(spans(run)) for run in runs] == [1, 1, 1]


def test_the_boundary_between_two_readings_is_no_shift_but_a_later_jump_is():
    steps, readings = [CALM] * 20 + [BAD] * 8 + [step(timeout=80)], "a" * 20 + "b" * 9
    assert [s.start_step for s in detector_after(steps, readings).shifts()] == [28]
    assert detector_after(steps[:22], readings).steps_needed() == 4
    assert spans([of_format_1(CALM)] * 20 + [BAD] * 20) == []


def test_an_active_shift_goes_on_across_the_boundary_until_it_recovers():
    steps = [of_format_1(CALM)] * 20 + [of_format_1(BAD)] * 5 + [BAD] * 10 + [CALM] * 10
    assert spans(steps) == [("timeout", 20, 20, 35)]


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
    reported = detector_after([CALM] * 20 + [BAD] * 5).shifts()
    detector = detector_after([BAD] * 25)
    detector.adopt(reported)
    for number, evidence in enumerate([BAD] * 15 + [CALM] * 10, 25):
        assert number > 40 or detector.shifts() == reported
        detector.observe(number, evidence)
    assert [(s.start_step, s.end_step) for s in detector.shifts() if s.name == "timeout"] == [
        (20, 40)
    ]
