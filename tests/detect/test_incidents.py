"""Shifts of the same samples share an incident, and others do not."""

import numpy as np
import pytest

from tests.detect.runs import leads, shifts_of, since, together


def fail(share, reason="env_error", status="failed"):
    return lambda b: b.end(b.samples(share) & (b.reason != "env_error"), reason, status)


def dataset_fails(name):
    return lambda batch: batch.end(batch.dataset == name, "env_error")


def lead_names(shifts):
    return [(s.name, s.dataset, s.start_step) for s in leads(shifts)]


def test_an_outage_is_one_incident_with_all_its_symptoms_and_ends_in_silence():
    def outage(batch):
        rows = batch.samples(0.9)
        batch.end(rows, "env_error")
        batch.turns[rows] = batch.tokens[rows] = 1

    shifts = shifts_of(85, since(35, outage, until=50))
    assert {s.signal for s in shifts} >= {"stop_reason", "status", "reward", "turns", "length"}
    assert {(s.incident, s.end_step) for s in shifts} == {(35, 50)}


@pytest.mark.parametrize("status", ["aborted", "failed"])
@pytest.mark.parametrize("start", [20, 26])
def test_another_failure_in_other_samples_is_another_incident(start, status):
    shifts = shifts_of(
        30, together(since(20, fail(0.3)), since(start, fail(0.6, "aborted", status)))
    )
    assert sorted(lead_names(shifts)) == [("aborted", None, start), ("env_error", None, 20)]


def test_a_failure_within_a_dead_graders_samples_is_still_news():
    dead_grader = since(20, lambda batch: batch.reward.fill(np.nan))
    shifts = shifts_of(30, together(since(27, fail(0.3)), dead_grader))
    assert lead_names(shifts) == [("share", None, 20), ("env_error", None, 27)]


def test_a_fall_of_reward_in_the_samples_that_did_not_fail_is_another_incident():
    shifts = shifts_of(32, together(since(20, fail(0.15)), since(28, lambda b: b.reward.fill(0))))
    assert lead_names(shifts) == [("env_error", None, 20), ("mean", None, 28)]


def test_a_cause_that_shows_a_step_after_its_symptom_joins_its_incident():
    def change(batch):
        rows = batch.samples(0.5)
        batch.reward[rows] = np.nan
        if batch.number > 20:
            batch.reason[rows] = "grader_error"

    shifts = shifts_of(23, since(20, change))
    found = {(s.signal, s.detected_step, s.incident) for s in shifts}
    assert found >= {("unscored", 20, 20), ("stop_reason", 21, 20)}


def test_datasets_that_fail_together_are_one_incident_and_a_later_one_is_another():
    change = together(
        since(30, dataset_fails("set3")),
        since(30, dataset_fails("set5")),
        since(42, dataset_fails("set7")),
    )
    incidents = {s.dataset: s.incident for s in shifts_of(48, change) if s.name == "env_error"}
    assert incidents[None] == incidents["set3"] == incidents["set5"] != incidents["set7"]


def test_a_dataset_that_is_far_worse_than_the_rest_is_named_during_the_runs_shift():
    shifts = shifts_of(48, together(since(30, fail(0.12)), since(42, dataset_fails("set7"))))
    assert {s.dataset for s in shifts} == {None, "set7"}


@pytest.mark.parametrize("seed", range(3))
def test_a_grader_that_dies_during_an_outage_is_another_incident(seed):
    dead_grader = since(30, lambda batch: batch.reward.fill(0))
    shifts = shifts_of(45, together(since(20, fail(0.5), until=35), dead_grader), seed=seed)
    assert lead_names(shifts) == [("env_error", None, 20), ("mean", None, 30)]


@pytest.mark.parametrize("seed", range(3))
def test_an_outage_that_becomes_worse_stays_one_incident(seed):
    shifts = shifts_of(40, together(since(20, fail(0.5)), since(30, fail(0.9))), seed=seed)
    assert lead_names(shifts) == [("env_error", None, 20)]


@pytest.mark.parametrize("seed", range(3))
def test_a_second_datasets_outage_is_told_by_its_ending(seed):
    outages = together(since(20, dataset_fails("small")), since(30, dataset_fails("set1")))
    shifts = shifts_of(35, outages, seed=seed, mix=lambda number: [0.25, 0.35, 0.4])
    assert lead_names(shifts) == [("env_error", "small", 20), ("env_error", "set1", 30)]


@pytest.mark.parametrize("seed", range(3))
def test_a_brief_outage_of_another_dataset_is_no_repeat(seed):
    first, second = dataset_fails("small"), dataset_fails("set1")
    spikes = together(since(20, first, until=22), since(35, second, until=37))
    shifts = shifts_of(42, spikes, seed=seed, mix=lambda number: [0.3, 0.3, 0.4])
    assert lead_names(shifts) == [("env_error", "small", 20), ("env_error", "set1", 35)]
