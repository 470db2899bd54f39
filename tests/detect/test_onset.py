"""What begins a shift, and what must not."""

import numpy as np
import pytest

from exporter.detect.shift import Shift
from tests.detect.steps import replay, spans, step, summary

CALM = [step(timeout=5)] * 30


def test_a_jump_is_told_in_full():
    assert replay([*CALM, step(timeout=40)]) == [
        Shift(
            signal="stop_reason",
            name="timeout",
            direction="up",
            start_step=30,
            detected_step=30,
            baseline=0.05,
            current=0.4,
            baseline_from=0,
            baseline_to=29,
            incident=30,
        )
    ]


def test_a_status_is_a_signal_of_its_own():
    (shift,) = replay([step(truncated=2)] * 10 + [step(truncated=30)])
    assert (shift.signal, shift.name) == ("status", "truncated")


def test_a_small_rise_is_found_over_several_steps_and_dated_to_its_first():
    ((name, start, detected, _),) = spans(CALM + [step(timeout=11)] * 10)
    assert (name, start) == ("timeout", 30)
    assert detected > 30


@pytest.mark.parametrize("samples", [40, 64, 4096])
def test_a_reason_never_seen_before_fires_at_15_percent(samples):
    steps = [step(samples=samples)] * 5 + [step(samples=samples, sandbox_oom=15)]
    assert spans(steps) == [("sandbox_oom", 5, 5, None)]


def test_a_new_reason_fires_during_another_incident():
    steps = [step(samples=40)] * 10 + [step(samples=40, timeout=50)] * 3
    steps.append(step(samples=40, timeout=50, sandbox_oom=15))
    assert spans(steps) == [("timeout", 10, 10, None), ("sandbox_oom", 13, 13, None)]


def test_a_high_level_from_the_first_step_is_no_shift():
    assert spans([step(max_turns=46, truncated=46)] * 200) == []


@pytest.mark.parametrize(("turns", "direction"), [(2, "down"), (16, "up")])
def test_turns_move_while_all_endings_are_normal(turns, direction):
    (shift,) = replay([step(turns=8)] * 10 + [step(turns=turns)])
    assert (shift.signal, shift.direction) == ("turns", direction)
    assert (shift.baseline, shift.current) == (8, turns)


def test_steps_that_recorded_no_turns_say_nothing_about_turns():
    steps = [step(turns=8)] * 10 + [step()] * 10 + [step(turns=8), step(turns=2)]
    assert spans(steps) == [("mean", 21, 21, None)]


def test_one_runaway_episode_is_no_turns_shift():
    assert spans([step(turns=8)] * 30 + [step(turns=[5000] + [8] * 199)]) == []


def test_the_same_count_is_a_shift_across_prompts_and_none_within_two():
    groups = np.arange(128) // 16

    def timeouts_at(positions):
        reasons = ["timeout" if n in positions else "env_done" for n in range(128)]
        return summary(reasons, groups=groups)

    scattered = [timeouts_at({0, 50})] * 30 + [timeouts_at(range(0, 128, 4))]
    clustered = [timeouts_at(range(16))] * 4 + [timeouts_at(())] * 26 + [timeouts_at(range(32))]
    assert spans(scattered) == [("timeout", 30, 30, None)]
    assert spans(clustered) == []


def test_one_episode_with_many_leaves_is_no_shift():
    indices = [0] * 30 + list(range(1, 64))
    reasons = ["timeout"] * 30 + ["env_done"] * 63
    leafy = summary(reasons, groups=[-1] * 93, indices=indices)
    assert spans([step(samples=64)] * 30 + [leafy]) == []


def test_a_run_that_swings_is_judged_by_its_own_noise():
    swinging = [step(timeout=5), step(timeout=25)] * 15
    steady = [step(timeout=15)] * 30
    assert spans([*swinging, step(timeout=35)]) == []
    assert spans([*steady, step(timeout=35)]) == [("timeout", 30, 30, None)]


def test_slow_drift_is_no_jump():
    shifts = replay([step(samples=4000, timeout=5 + n / 10) for n in range(300)])
    assert [shift.kind for shift in shifts] == ["creep"]


def test_a_rise_must_reach_the_least_shift_however_sure_it_is():
    steps = [step(samples=8000, timeout=1)] * 30 + [step(samples=8000, timeout=5)]
    assert spans(steps) == []
    assert spans(steps, least_shift=0.04) == [("timeout", 30, 30, None)]


def test_a_reason_that_carries_the_step_number_is_routine():
    assert spans([step(**{f"crashed in step {n}": 15}) for n in range(60)]) == []


def test_empty_and_tiny_steps_are_no_shift():
    assert spans([*CALM, step(samples=0), step(samples=1, timeout=100), *CALM]) == []


def test_eval_needs_a_baseline_of_two_steps_and_train_one_of_five():
    steps = [step(timeout=5)] * 2 + [step(timeout=50)]
    assert spans(steps, "eval") == [("timeout", 2, 2, None)]
    assert spans(steps, "train") == []


def test_the_drift_between_eval_steps_is_no_jump():
    steps = [step(samples=1000, timeout=min(max(n - 20, 10), 30)) for n in range(0, 80, 2)]
    assert [shift.kind for shift in replay(steps, "eval")] == ["creep"]
    assert replay(steps, "train")[0].kind == "jump"


def test_a_burst_of_reasons_opens_a_bounded_number_of_shifts_commonest_first():
    burst = step(samples=4000, **{f"error {n:02}": 2 + n / 4 for n in range(20)})
    shifts = replay([step(samples=4000)] * 10 + [burst], least_shift=0.01)
    assert [shift.name for shift in shifts] == [f"error {n}" for n in range(12, 20)]
