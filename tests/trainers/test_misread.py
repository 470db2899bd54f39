"""Small dumps that are easy to misread, mostly toward "all is well"."""

from collections import Counter
from pathlib import Path

import pytest

MISREAD = Path(__file__).parents[1] / "data" / "misread"


@pytest.fixture
def read(rig):
    return lambda folder, **config: rig.start(MISREAD / folder, **config).settle()


def counts(rig, column, step, **at):
    """Of the only run."""
    (run,) = rig.runs()
    return Counter(row[column] for row in rig.rows("samples", run=run, step=step, **at))


def trainer_of(rig):
    (info,) = rig.scrape().select("rollout_run_info")
    return info.labels["trainer"]


@pytest.mark.parametrize(
    ("folder", "split", "step", "column", "expected"),
    [
        ("prime-context", "train", 1, "status", {"truncated": 4}),
        ("prime-07-length", "train", 1, "status", {"truncated": 4}),
        ("prime-08-judge", "train", 1, "stop_reason", {"agent_completed": 4}),
        ("vf-episode-failed", "eval", 0, "status", {"failed": 4}),
        ("vf-episode-failed", "eval", 0, "error", {"EnvError: finalize failed": 4}),
        ("vf-no-trace", "eval", 0, "stop_reason", {"TimeoutError": 4}),
        ("vf-usage", "eval", 0, "response_length", {5: 4}),
        ("slime-source", "train", 0, "dataset", {"a": 4, "b": 4}),
        ("miles-openenv", "train", 1, "stop_reason", {"task_complete": 17, "max_turns": 15}),
        ("miles-verifiers", "train", 0, "stop_reason", {"max_turns": 8}),
        ("miles-verifiers", "train", 0, "task", {"3": 8}),
        ("miles-partial", "train", 2, "turns_recorded", {False: 8}),
    ],
)
def test_what_the_trainer_recorded_is_shown(read, folder, split, step, column, expected):
    assert counts(read(folder), column, step, split=split) == expected


def test_the_stream_of_prime_rl(read, caplog):
    assert read("prime-stream").column("samples") == {1: 4, 2: 4}
    assert caplog.text == ""


def test_a_slime_agent_that_runs_out_of_time_is_a_shift(read):
    rig = read("slime-budget")
    shifts = [row for row in rig.rows("shifts") if row["signal"] == "stop_reason"]
    assert [(row["name"], row["start_step"]) for row in shifts] == [("timeout", 20)]


def test_the_train_dump_of_slime_is_passed_over_quietly(read, caplog):
    rig = read("slime-train-dump")
    assert (trainer_of(rig), ".pt" in caplog.text) == ("slime", False)
    assert counts(rig, "status", 2) == {"truncated": 8}


def test_miles_is_not_labelled_slime_for_its_session_id(read):
    assert trainer_of(read("miles-may")) == "miles"


def test_each_policy_of_miles_is_a_run(read, caplog):
    rig = read("miles-policies")
    solver, verifier = rig.runs()
    assert ("solver" in solver, "verifier" in verifier, ".pt" in caplog.text) == (True, True, False)
    assert rig.column("reward_mean", run=solver) == {0: 1, 1: 1}
    assert rig.column("reward_mean", run=verifier) == {0: 0, 1: 0}


def test_rows_of_skyrl_that_may_be_turns_get_a_note(read, caplog):
    read("skyrl-stepwise")
    assert "the samples here are turns" in caplog.text


def test_an_eval_of_skyrl_outside_training_is_not_step_0_of_the_run(read):
    rig = read("skyrl-eval-only")
    rewards = {run: rig.column("reward_mean", run=run, split="eval") for run in rig.runs()}
    assert rewards == {"exports": {0: 0}, "exports/dumped_evals/eval_only": {0: 1}}


@pytest.mark.parametrize(
    ("folder", "runs"),
    [
        ("miles-first-rollout", []),
        ("miles-sidecar", ["run"]),
        ("relax-obs", []),
        ("areal", ["logs/me/exp/t0"]),
    ],
)
def test_no_run_is_made_up(read, caplog, folder, runs):
    assert (read(folder).runs(), ".jsonl" in caplog.text) == (runs, False)


def test_the_folder_of_areal_is_the_step(read):
    assert read("areal").column("samples", run="logs/me/exp/t0") == {0: 12, 1: 12}


def test_groups_of_old_verifiers_follow_the_prompt_and_not_the_id(read):
    rig = read("vf-cycling-prompts")
    at = {"run": rig.runs()[0], "split": "eval"}
    assert [row["group_index"] for row in rig.rows("samples", step=0, **at)] == [0, 1, 2, 3, 4] * 3
    assert rig.column("flat_group_ratio", **at) == {0: 1}


def test_a_named_field_comes_before_the_trainers_own(read):
    rig = read("miles-openenv", stop_reason_field="metadata.exit_status")
    assert counts(rig, "stop_reason", 1) == {"completed": 32}
