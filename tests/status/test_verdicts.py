"""Which steps are judged and when, and what a new reading does to the verdicts."""

import os

import msgspec
import numpy as np
import pytest

from exporter.detect.detector import Detector
from exporter.status import judging as verdicts
from exporter.trainers.custom import CustomLayout
from tests.detect.runs import batches, since, together
from tests.support.dumps import append, lines, sample, write_jsonl, write_pt


def dump(rig, steps, rows, write=write_pt, pace=60):
    for step in steps:
        name = f"{step}.{'pt' if write is write_pt else 'jsonl'}"
        path = write(rig.run / name, rows(step) if callable(rows) else rows)
        os.utime(path, (rig.now() - pace * (steps[-1] - step),) * 2)


def healthy(size=64, **fields):
    return [sample(n, group=n // 8, **fields) for n in range(size)]


def failed(indices, status="failed"):
    return [sample(n, "env_error", group=n // 8, status=status) for n in indices]


def verdict(rig, split="train"):
    (run,) = rig.service.snapshots.runs.values()
    return run.splits[split].verdict


def firing(rig, split="train"):
    return {(s.signal, s.name, s.severity) for s in verdict(rig, split).firing(rig.now())}


def trickle(rig, path, indices, each=8, seconds=8, **fields):
    """Appends failed rows, never pausing for as long as it takes a step to settle."""
    for first in indices[::each]:
        append(path, lines(failed(range(first, first + each), **fields)))
        rig.wait(seconds)


OUTAGE = {("stop_reason", "env_error", "critical"), ("status", "failed", "critical")}


def test_two_incidents_from_the_dumps_to_the_api_also_after_a_restart(rig):
    def dead_grader(batch):
        batch.reward[batch.dataset == "set4"] = np.nan

    change = together(
        since(14, dead_grader), since(20, lambda b: b.end(b.dataset == "set8", "env_error"))
    )
    rows = [batch.rows() for batch in batches(24, change)]
    dump(rig, range(24), rows.__getitem__)
    shifts = rig.scan().rows("shifts")
    named = {(s["signal"], s["dataset"], s["severity"]): s["incident"] for s in shifts}
    assert named["unscored", "set4", "critical"] != named["stop_reason", "set8", "critical"]
    assert len(set(named.values())) == 2
    assert rig.start().scan().rows("shifts") == shifts


def test_a_length_in_characters_stands_in_for_tokens(rig):
    dump(
        rig,
        range(13),
        lambda n: healthy(response="0" * (450 if n == 12 else 45), response_length=None),
    )
    (shift,) = verdict(rig.scan()).shifts
    assert (shift.signal, shift.unit, shift.baseline, shift.current) == (
        "length",
        "characters",
        45,
        450,
    )


def test_a_run_of_too_few_steps_is_not_judged(rig):
    dump(rig, range(5), healthy())
    assert (verdict(rig.scan()).judged, verdict(rig).steps_needed) == (False, 1)
    dump(rig, [5], healthy())
    assert verdict(rig.scan()).judged


def test_a_step_that_never_ends_counts_once_it_is_far_larger_than_usual(rig):
    dump(rig, range(12), healthy(), write_jsonl, pace=600)
    rig.settle()
    trickle(rig, rig.run / "12.jsonl", range(88))
    assert (firing(rig), verdict(rig).latest.step) == (set(), 11)
    trickle(rig, rig.run / "12.jsonl", range(88, 96))
    assert (firing(rig), rig.steps()[12]["settled"]) == (OUTAGE, False)
    assert rig.metric("rollout_latest_stop_reason_ratio", reason="env_error") == 1


def test_a_step_that_never_ends_counts_once_it_is_far_later_than_usual(rig):
    dump(rig, range(12), healthy(), write_jsonl)
    rig.settle()
    trickle(rig, rig.run / "12.jsonl", range(28), each=2)
    assert firing(rig) == set()
    assert verdict(rig).due_at == pytest.approx(rig.now() + 16, abs=5)
    trickle(rig, rig.run / "12.jsonl", range(28, 34), each=2)
    assert firing(rig) == OUTAGE


@pytest.mark.parametrize(("status", "shifts"), [("failed", OUTAGE), ("truncated", set())])
def test_an_evals_only_step_counts_while_it_grows_and_shows_an_outage(rig, status, shifts):
    path = write_jsonl(rig.run / "eval_0.jsonl", healthy(192))
    assert (verdict(rig.scan(), "eval").latest.step, firing(rig, "eval")) == (0, set())
    trickle(rig, path, range(192, 320), each=32, status=status)
    assert firing(rig, "eval") == shifts
    assert rig.metric("rollout_latest_stop_reason_ratio", reason="env_error") == 0.4


def test_the_trainers_own_normal_endings_count(rig):
    layout = {"name": "own", "path": "*/{step}.jsonl", "normal_endings": ["solved"]}
    dump(rig, range(13), lambda n: healthy(reason="solved" if n == 12 else "env_done"), write_jsonl)
    rig.start(layouts=(msgspec.convert(layout, CustomLayout),)).settle()
    assert firing(rig) == {("stop_reason", "solved", "info")}
    assert {"solved", "env_done"} <= verdict(rig).normal_endings


def graded(step):
    """Timeouts in steps 10-13 and from 30. From 20, a 0 under a key that is not read at first."""
    rows = healthy()
    for row in rows:
        row["metadata"]["judge"] = row["reward"] * (step < 20)
        if row["index"] % 8 < 3 and (10 <= step < 14 or step >= 30):
            row["metadata"]["stop_reason"] = "timeout"
    return rows


@pytest.mark.parametrize("deleted", [0, 15, 29, 33])
def test_new_settings_page_nobody_and_lose_nothing(rig, deleted):
    dump(rig, range(33), graded)
    before = verdict(rig.scan()).shifts
    assert [(s.start_step, s.end_step) for s in before] == [(10, 14), (30, None)]
    for step in range(deleted):
        (rig.run / f"{step}.pt").unlink()
    for _ in range(2):
        rig.start(reward_columns=("metadata.judge",)).settle()
        assert [s for s in verdict(rig).shifts if not s.retroactive] == list(before)
        assert any(s.signal == "reward" for s in verdict(rig).shifts) == (deleted < 20)
        assert verdict(rig).firing(rig.now() + 301) == [before[1]]
    dump(rig, range(33, 40), graded)
    (going_on,) = verdict(rig.scan()).firing(rig.now() + 301)
    assert msgspec.structs.replace(going_on, current_steps=()) == before[1]
    dump(rig, [40], failed(range(64)))
    assert firing(rig.scan()) >= OUTAGE


def test_a_resume_into_steps_that_were_read_again_is_judged_afresh(rig):
    dump(rig, range(33), graded)
    rig.scan().start(reward_columns=("metadata.judge",)).settle()
    rows = failed(range(64))
    for row in rows:
        row["metadata"]["judge"] = 0
    dump(rig, [26], rows)
    assert {name for _, name, _ in firing(rig.scan())} == {"env_error", "failed"}


@pytest.fixture
def observed(monkeypatch):
    steps, observe = [], Detector.observe
    monkeypatch.setattr(
        Detector,
        "observe",
        lambda self, step, *rest: steps.append(step) or observe(self, step, *rest),
    )
    return steps


def test_a_change_replays_only_the_steps_near_it(rig, observed):
    def rows(step, size=8):
        return [{**row, "step": step} for row in healthy(size)]

    path = write_jsonl(rig.run / "log.jsonl", [row for step in range(150) for row in rows(step)])
    rig.settle()
    observed.clear()
    append(path, lines(rows(150)))
    rig.settle()
    assert set(observed) <= {149, 150}
    append(path, lines(rows(140, 9)[8:]))
    rig.settle()
    assert 132 <= min(observed) <= 140


def test_a_long_replay_for_old_steps_waits_until_their_reading_pauses(rig, observed, monkeypatch):
    monkeypatch.setattr(verdicts, "LONG_REPLAY", 10)
    dump(rig, range(33), graded)
    (run,) = (
        rig.scan().start(reward_columns=("metadata.judge",)).scan().service.catalog.runs.values()
    )
    observed.clear()
    with rig.service.catalog.change():
        run.save(run.steps["train"][0])
    rig.scan()
    assert min(observed) > 10
    rig.wait(verdicts.REREAD_PAUSE)
    assert min(observed) == 0


def test_a_restart_goes_on_from_the_stored_detector_unless_an_earlier_step_changed(rig, observed):
    def rows(step):
        return [{**row, "step": step} for row in (failed(range(8)) if step > 250 else healthy(8))]

    path = write_jsonl(rig.run / "log.jsonl", [row for step in range(270) for row in rows(step)])
    before = verdict(rig.settle())
    observed.clear()
    after = verdict(rig.start().settle())
    assert (min(observed), after.shifts, after.levels) == (256, before.shifts, before.levels)
    assert (len(after.shifts), len(after.levels)) == (2, 1)
    rig.stop()
    append(path, lines([{**sample(8), "step": 100}]))
    rig.start().settle()
    assert min(observed) == 0


def test_a_run_that_was_found_idle_goes_on_from_a_packed_checkpoint(rig, observed):
    def rows(step):
        return [{**row, "step": step} for row in (failed(range(8)) if step > 280 else healthy(8))]

    path = write_jsonl(rig.run / "log.jsonl", [row for step in range(300) for row in rows(step)])
    os.utime(path, (rig.now() - 3600,) * 2)
    before = verdict(rig.start(settle=0).settle()).shifts
    observed.clear()
    append(path, lines([{**sample(8), "step": 270}]))
    assert [s.detected_step for s in verdict(rig.settle()).shifts] == [
        s.detected_step for s in before
    ]
    assert (min(observed), len(before)) == (256, 2)
