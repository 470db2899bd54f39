"""Each kind of shift has its sentence and its alert."""

import pytest

from exporter.detect.shift import Shift
from exporter.queries.wording import describe_shift
from exporter.status.finding import alert_of

STEPS = {"start_step": 7, "detected_step": 9, "baseline_from": 0, "baseline_to": 6}


@pytest.mark.parametrize(
    ("what", "more", "words", "alert"),
    [
        (
            ("status", "truncated", 0.03, 0.25),
            {"kind": "creep", "severity": "warning", "dataset": "math"},
            "status truncated in dataset math crept up from 3% to 25% since step 7",
            "RolloutCreep",
        ),
        (
            ("reward", "mean", -1.5, -12),
            {"end_step": 20, "outcome": "recovered"},
            "mean reward fell from -1.5 to -12 at step 7, recovered at step 20",
            "RolloutRewardShift",
        ),
        (
            ("length", "characters", 900, 2100),
            {"severity": "warning"},
            "mean response length rose from 900 to 2,100 characters since step 7",
            "RolloutLengthShift",
        ),
        (
            ("flat_groups", "share", 0.3, 0.9),
            {"severity": "warning"},
            "the share of groups with equal rewards rose from 30% to 90% since step 7",
            "RolloutFlatGroupsShift",
        ),
        (
            ("turns", "mean", 8.31, 2.06),
            {"severity": "info", "end_step": 107, "outcome": "new_normal"},
            "mean turns fell from 8.31 to 2.06 at step 7, the new normal from step 107",
            "RolloutHarmlessShift",
        ),
    ],
)
def test_the_words_and_the_alert_of_a_shift(what, more, words, alert):
    fields = dict(zip(("signal", "name", "baseline", "current"), what, strict=True))
    direction = "up" if fields["current"] > fields["baseline"] else "down"
    shift = Shift(**fields, direction=direction, **STEPS, **more)
    assert (describe_shift(shift), alert_of(shift)) == (words, alert)
