"""Each kind of incident is found, and what is no incident stays quiet."""

import numpy as np
import pytest

from exporter.detect.shift import NORMAL_ENDINGS
from tests.detect.runs import MIX, leads, shifts_of, since, together, told
from tests.detect.steps import replay, spans, step

ONE = {"mix": lambda number: [1.0]}


def no_reward(batch):
    batch.reward[:] = 0


def truncated(batch):
    batch.end(slice(None), "max_tokens", "truncated")


def test_a_small_dataset_that_fails_outright_is_named():
    shifts = shifts_of(50, since(40, lambda b: b.end(b.dataset == "small", "env_error")), seed=1)
    assert told(shifts) == [("critical", "jump", "stop_reason", "env_error", "small")]
    assert (shifts[0].baseline, shifts[0].current) == (0, 1)


def test_a_dataset_that_causes_the_runs_jump_is_named_in_the_same_step():
    shifts = shifts_of(43, since(40, lambda b: b.end(b.dataset == "small", "env_error")))
    assert {(s.dataset, s.detected_step) for s in shifts} == {(None, 42), ("small", 42)}


def test_a_dataset_that_only_loses_its_reward_is_named():
    def dead_grader(batch):
        batch.reward[batch.dataset == "set9"] = 0

    assert told(shifts_of(50, since(40, dead_grader))) == [
        ("critical", "jump", "reward", "mean", "set9")
    ]


def test_the_first_dataset_keeps_its_baseline_when_a_second_one_joins():
    shifts = shifts_of(
        31,
        since(30, lambda b: b.end(b.dataset == "small", "max_tokens", "truncated")),
        mix=lambda number: [1.0] if number < 30 else [0.3, 0.7],
    )
    assert told(shifts) == [("critical", "jump", "stop_reason", "max_tokens", "small")]


def test_a_change_of_the_mix_is_information_and_names_no_dataset():
    shifts = shifts_of(
        45,
        lambda b: b.end((b.dataset == "set1") & b.prompts(0.6), "max_tokens", "truncated"),
        mix=lambda number: MIX if number < 40 else [0.03, 0.65] + [0.04] * 8,
    )
    assert {(s.severity, s.dataset) for s in shifts} == {("info", None)}


def harder_second_stage(batch):
    batch.reward[(batch.dataset == "small") & batch.samples(0.9)] = 0
    batch.reward[batch.dataset != "small"] = batch.samples(0.6)[batch.dataset != "small"]


def test_stages_of_different_datasets_are_a_change_of_mix():
    shifts = shifts_of(70, harder_second_stage, mix=lambda n: [[0, 1], [1, 0]][n // 20 % 2])
    assert ("reward", "info", 20) in {(s.signal, s.severity, s.start_step) for s in shifts}
    assert told(shifts) == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("share", "dies_at"), [(0.6, 21), (0.6, 23), (1, 20)])
def test_a_change_of_mix_hides_no_dead_grader(share, dies_at, seed):
    change = together(harder_second_stage, since(dies_at, lambda batch: batch.reward.fill(0)))
    before, after = [0, 0.5, 0.35, 0.15], [share, *np.array([0.5, 0.35, 0.15]) * (1 - share)]
    shifts = shifts_of(45, change, seed, mix=lambda n: after if n >= 20 else before)
    assert [each[:3] for each in told(shifts) if each[0] == "critical"] == [
        ("critical", "jump", "reward")
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_repair_of_a_dataset_that_never_had_a_reward_is_a_recovery(seed):
    def broken(batch):
        rows = batch.dataset == "set1"
        batch.end(rows, "env_error")
        batch.reward[rows], batch.turns[rows], batch.tokens[rows] = np.nan, 1, 5

    shifts = shifts_of(55, since(0, broken, until=35), seed, mix=lambda n: [0.2, 0.5, 0.3])
    assert ("turns", "set1") in {(s.signal, s.dataset) for s in shifts}
    assert told(shifts) == []


def test_a_dataset_that_often_truncates_is_reported_only_when_it_first_has_its_turn():
    def truncates(batch):
        batch.end((batch.dataset == "small") & batch.samples(0.3), "max_tokens", "truncated")

    shifts = shifts_of(80, truncates, mix=lambda n: [[0, 1], [1, 0]][n // 10 % 2])
    assert [s.start_step for s in leads(shifts) if s.severity == "critical"] == [10]


def test_a_collapse_is_no_change_of_mix_where_every_step_has_new_datasets():
    def change(batch):
        batch.dataset[:] = [f"{batch.number}.{group}" for group in batch.group // 8]
        batch.reward *= batch.number < 20

    assert told(shifts_of(22, change)) == [("critical", "jump", "reward", "mean", None)]


@pytest.mark.parametrize(("first", "last", "steps"), [(0.03, 0.3, 300), (0.15, 0.85, 200)])
def test_slowly_rising_truncation_is_one_creep(first, last, steps):
    def creep(batch):
        share = np.interp(batch.number, (40, 40 + steps), (first, last))
        batch.end(batch.prompts(share), "max_tokens", "truncated")

    shifts = shifts_of(40 + steps, creep, **ONE)
    assert told(shifts) == [("warning", "creep", "stop_reason", "max_tokens", None)]
    assert leads(shifts)[0].detected_step < 40 + steps * 0.22 / (last - first)


def test_a_creep_of_all_datasets_is_the_runs():
    def creep(batch):
        batch.end(batch.prompts(0.001 + max(batch.number - 30, 0) / 500), "max_tokens", "truncated")

    assert {(s.kind, s.dataset, s.incident) for s in shifts_of(125, creep)} == {("creep", None, 99)}


def test_a_creep_is_measured_from_the_best_level_and_ends_when_it_goes_back():
    shares = np.interp(range(700), (0, 100, 150, 400, 550), (40, 5, 5, 25, 5))
    (creep,) = (s for s in replay([step(timeout=share) for share in shares]) if s.name == "timeout")
    assert (creep.kind, creep.baseline, creep.outcome) == ("creep", 0.05, "new_normal")
    shares = np.interp(range(400), (30, 200, 300), (5, 22, 5))
    (creep,) = (s for s in replay([step(timeout=share) for share in shares]) if s.name == "timeout")
    assert creep.outcome == "recovered"


@pytest.mark.parametrize(("scale", "origin"), [(1, 0), (100, 0), (1e-6, 0), (2, -1), (1, -5000)])
def test_a_collapse_of_reward_is_critical_on_any_scale(scale, origin):
    def change(batch):
        batch.reward = origin + scale * batch.reward * (batch.number < 20)

    shifts = shifts_of(23, change, mix=lambda number: [0, 0, 0, 0, 1.0])
    assert told(shifts) == [("critical", "jump", "reward", "mean", None)]
    assert (shifts[0].detected_step, shifts[0].current) == (20, pytest.approx(origin))


@pytest.mark.parametrize("reward", [0.0, 0.7, -1e300, np.inf])
def test_a_constant_reward_is_no_shift(reward):
    assert shifts_of(45, lambda batch: batch.reward.fill(reward), groups=7, **ONE) == []


def test_one_huge_penalty_is_no_shift_and_hides_no_later_collapse():
    def change(batch):
        batch.reward[0] = -30 * (batch.number == 15)
        batch.reward *= batch.number < 30

    assert [(s.signal, s.start_step) for s in leads(shifts_of(35, change, **ONE))] == [
        ("reward", 30)
    ]


def test_a_collapse_is_found_with_one_group_a_step():
    shifts = shifts_of(110, since(90, no_reward), groups=1, mix=lambda n: [0] * 8 + [1.0])
    assert told(shifts) == [("critical", "jump", "reward", "mean", None)]


def test_missing_rewards_are_critical():
    def dead_grader(batch):
        batch.reward[batch.samples(0.6)] = np.nan

    assert told(shifts_of(25, since(20, dead_grader))) == [
        ("critical", "jump", "unscored", "share", None)
    ]


def loop(batch):
    batch.tokens[batch.samples(0.5)] *= 3


@pytest.mark.parametrize(
    ("change", "direction"), [(loop, "up"), (lambda b: b.tokens.fill(1), "down")]
)
def test_looping_or_vanishing_responses_are_a_length_shift(change, direction):
    (shift,) = shifts_of(24, since(20, change))
    assert (shift.severity, shift.signal, shift.unit) == ("warning", "length", "tokens")
    assert shift.direction == direction


def learning(batch, first=20, steps=8):
    progress = np.clip((batch.number - first) / steps, 0, 1)
    batch.tokens = (batch.tokens * (1 + 2 * progress)).astype(int)
    batch.reward[batch.samples(0.2 * progress)] = 1


def test_answers_that_grow_by_degrees_while_reward_rises_are_information():
    shifts = shifts_of(35, learning, groups=128, **ONE)
    assert {(s.signal, s.severity) for s in shifts} == {("length", "info")}


def test_rising_reward_does_not_excuse_a_sudden_change_of_length():
    shifts = shifts_of(24, lambda batch: learning(batch, steps=1), groups=128, **ONE)
    assert told(shifts) == [("warning", "jump", "length", "tokens", None)]


def test_information_does_not_hide_a_later_harmful_move_for_long():
    def change(batch):
        learning(batch)
        batch.tokens *= 1 + 2 * (batch.number >= 60)

    lengths = [s for s in shifts_of(62, change, groups=128, **ONE) if s.signal == "length"]
    assert (lengths[0].severity, lengths[-1].severity, lengths[-1].start_step) == (
        "info",
        "warning",
        60,
    )


def test_a_jump_of_reward_after_a_plateau_is_a_warning():
    def change(batch):
        batch.reward[batch.samples(0.5)] = 1

    assert told(shifts_of(45, since(40, change), **ONE)) == [
        ("warning", "jump", "reward", "mean", None)
    ]
    assert told(shifts_of(20, since(10, change), **ONE)) == []


def test_a_grader_that_passes_everything_in_one_dataset_is_critical():
    def change(batch):
        batch.reward[batch.dataset == "small"] = 1

    shifts = shifts_of(50, since(40, change), mix=lambda number: [0.2, 0.4, 0.4])
    assert [(s.severity, s.dataset) for s in leads(shifts)] == [("critical", "small")]


def test_reward_that_comes_back_after_a_long_fall_is_no_jump():
    shifts = shifts_of(190, since(30, no_reward, until=175), mix=lambda n: [0] * 8 + [1.0])
    assert told(shifts) == [("critical", "jump", "reward", "mean", None)]


@pytest.mark.parametrize("groups", [8, 32])
def test_an_overwhelming_break_is_found_in_the_first_steps(groups):
    shifts = shifts_of(3, since(1, truncated), groups=groups)
    assert told(shifts) == [("critical", "jump", "stop_reason", "max_tokens", None)]


def test_an_ordinary_move_in_the_first_steps_is_no_shift():
    assert spans([step(samples=4000, timeout=5)] + [step(samples=4000, timeout=45)] * 20) == []


def aborts(share):
    return lambda batch: batch.end(batch.samples(share), "aborted", "aborted")


@pytest.mark.parametrize("period", [2, 4, 25])
def test_periodic_aborts_are_reported_once(period):
    def change(batch):
        if batch.number >= 40 and (batch.number - 40) % period == 0:
            aborts(0.25)(batch)

    shifts = shifts_of(120, change, **ONE)
    assert [(s.name, s.start_step) for s in leads(shifts)] == [("aborted", 40)]
    assert sum(shift.signal == "stop_reason" for shift in shifts) == 1


@pytest.mark.parametrize(
    ("then", "detected"), [([step(aborted=80)], 50), ([step(aborted=25)] * 3, 52)]
)
def test_a_spike_that_is_higher_or_lasts_is_news_again(then, detected):
    steps = [step()] * 30 + [step(aborted=25), step(), step(), step()] * 5 + then
    assert spans(steps) == [("aborted", 30, 30, 31), ("aborted", 50, detected, None)]


def replaced(reward):
    def change(batch):
        batch.reason[:] = "no_tools_called"
        errors = batch.samples(0.25)
        if batch.number < 20:
            batch.end(errors, "error")
        batch.reward[errors] *= reward

    return change


def test_an_ending_that_only_replaces_errors_while_reward_rises_is_a_recovery():
    shifts = [s for s in shifts_of(45, replaced(1)) if s.signal == "stop_reason"]
    assert [(s.name, s.severity, s.dataset) for s in shifts] == [("no_tools_called", "info", None)]


def test_one_error_in_the_place_of_another_is_no_recovery():
    def change(batch):
        batch.end(batch.samples(0.3), "timeout" if batch.number < 20 else "oom")

    assert told(shifts_of(22, change)) == [("critical", "jump", "stop_reason", "oom", None)]


@pytest.mark.parametrize("normal", [NORMAL_ENDINGS, (*NORMAL_ENDINGS, "unknown"), ()])
def test_a_field_that_has_just_begun_to_be_recorded_is_no_shift(normal):
    if "env_done" not in normal:
        normal = ("completed",)

    def change(batch):
        batch.end(batch.prompts(0.2), "max_turns", "truncated")
        if batch.number < 20:
            batch.reason[:], batch.status[:], batch.reward[:] = "unknown", "unknown", np.nan
            batch.turns[:] = batch.tokens[:] = -1

    assert shifts_of(32, change, normal_endings=normal) == []


def test_a_failure_is_a_shift_where_only_failures_are_recorded():
    steps = [step(unknown=100)] * 20 + [step(unknown=70, timeout=30)]
    assert spans(steps) == [("timeout", 20, 20, None)]


def test_a_field_that_is_no_longer_recorded_is_a_shift():
    assert spans([step()] * 20 + [step(unknown=100)]) == [("unknown", 20, 20, None)]
