"""A first start goes by the order in which files were written, as if it had watched all along."""

import gzip
import os
import random
import shutil
import time

import pytest

from tests.support.dumps import append, lines, sample, write, write_jsonl, write_pt

SIZE = 16


class Trainer:
    """Writes a file a minute, beginning some hours ago."""

    def __init__(self, rig):
        self.rig, self.time, self.made = rig, time.time() - 60 * 130, 0

    def stamp(self, path, seconds=60):
        self.time += seconds
        os.utime(path, (self.time, self.time))

    def rows(self, step, reason="env_done", indices=range(SIZE)):
        self.made += 1
        return [sample(n, reason, step=step, response=f"{self.made}/{n}") for n in indices]

    def overwrite(self, steps, failing=(), seconds=60, write_step=write_jsonl):
        for step in steps:
            path = self.rig.run / f"{step}.{'pt' if write_step is write_pt else 'jsonl'}"
            rows = self.rows(step, "env_error" if step in failing else "env_done")
            self.stamp(write_step(path, rows), seconds)

    def append(self, name, step, *how):
        append(self.rig.run / name, lines(self.rows(step, *how)))
        self.stamp(self.rig.run / name, 20)


@pytest.fixture
def trainer(rig):
    return Trainer(rig)


def history(rig):
    """The steps at which it resumed, and the size of each current step."""
    steps = {n: row["samples"] for n, row in rig.steps().items() if not row["superseded"]}
    return [row["step"] for row in rig.rows("resumes")], steps


def full(steps):
    return dict.fromkeys(steps, SIZE)


def shifts(rig):
    return [(r["name"], r["start_step"]) for r in rig.rows("shifts") if r["end_step"] is None]


@pytest.mark.parametrize("write_step", [write_jsonl, write_pt])
@pytest.mark.parametrize(
    ("failing", "abandoned", "expected"),
    [(range(66, 71), (), [("env_error", 66)]), ((), range(90, 101), [])],
    ids=["the new attempt fails", "the abandoned one failed"],
)
def test_overwritten_steps_are_a_resume(rig, trainer, write_step, failing, abandoned, expected):
    trainer.overwrite(range(101), abandoned, write_step=write_step)
    trainer.overwrite(range(60, 71), failing, write_step=write_step)
    assert (history(rig.settle()), shifts(rig)) == (([60], full(range(71))), expected)
    trainer.overwrite(range(71, 74), write_step=write_step)
    assert history(rig.settle()) == ([60], full(range(74)))


def test_two_resumes_that_have_both_left_steps_behind(rig, trainer):
    for steps in (range(40), range(10, 30), range(20, 25)):
        trainer.overwrite(steps)
    assert history(rig.settle()) == ([10, 20], full(range(25)))


@pytest.mark.parametrize("seconds", [0.01, 30])
@pytest.mark.parametrize("last", [15, 105])
@pytest.mark.parametrize("order", ["by name", "backwards", "at random"])
def test_the_times_of_a_copy_are_no_resume(rig, trainer, order, last, seconds):
    steps = range(last + 1)
    orders = {
        "by name": sorted(steps, key=str),
        "backwards": steps[::-1],
        "at random": random.Random(last).sample(steps, len(steps)),
    }
    trainer.overwrite(orders[order], seconds=seconds)
    assert history(rig.settle()) == ([], full(steps))


@pytest.mark.parametrize("touched", [[7], range(12)], ids=["one is touched", "the old are packed"])
def test_later_work_on_old_files_is_no_resume(rig, trainer, touched):
    trainer.overwrite(range(20))
    trainer.time += 600
    for step in touched:
        trainer.stamp(rig.run / f"{step}.jsonl", 0.1)
    assert history(rig.settle()) == ([], full(range(20)))
    assert ("step 7 is newer than those above" in rig.get("/run", run="run").text) == (
        touched == [7]
    )


def test_steps_that_were_seen_to_come_late_are_no_resume(rig, trainer):
    trainer.overwrite(range(10, 20))
    rig.settle()
    trainer.time = rig.now()
    trainer.overwrite(range(10))
    assert history(rig.wait(700).settle()) == ([], full(range(20)))


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("rotation", ["renamed", "gzipped", "copied and cut"])
def test_rank_logs_that_are_rotated_before_a_resume(rig, trainer, rotation, watched):
    names = [f"rollouts_rank{rank}.jsonl" for rank in range(2)]

    def dump(steps, reason):
        for step in steps:
            for name in names:
                trainer.append(name, step, reason, range(SIZE // 2))
        if watched:
            rig.settle()

    dump(range(31), "env_done")
    for path in (rig.run / name for name in names):
        if rotation == "gzipped":
            trainer.stamp(
                write(path.with_suffix(".jsonl.1.gz"), gzip.compress(path.read_bytes())), 1
            )
            path.unlink()
        elif rotation == "renamed":
            path.rename(path.with_suffix(".jsonl.1"))
        else:
            trainer.stamp(shutil.copy(path, path.with_suffix(".jsonl.1")), 1)
            trainer.stamp(write(path, b""), 1)
    dump(range(15, 19), "env_error")
    assert (history(rig.settle()), shifts(rig)) == (([15], full(range(19))), [("env_error", 15)])


@pytest.mark.parametrize("watched", [True, False])
def test_appended_step_files_that_are_redone_while_the_exporter_is_down(rig, trainer, watched):
    for steps in (range(20), [16], range(17, 22)):
        for step in steps:
            trainer.append(f"{step}.jsonl", step)
        if watched:
            rig.settle().stop()
    assert history(rig.settle()) == ([16], full(range(22)))
    assert rig.counters() == {"env_done": 26 * SIZE}


@pytest.mark.parametrize("watched", [True, False])
def test_late_rows_on_both_sides_of_a_rotation_before_a_resume(rig, trainer, watched):
    def dump(step, indices=range(SIZE)):
        trainer.append("log.jsonl", step, "env_done", indices)
        if watched and step > 14:
            rig.settle()

    for step in range(20):
        if step == 18:
            (rig.run / "log.jsonl").rename(rig.run / "log.jsonl.1")
        dump(step, range(SIZE - 2 * (16 <= step <= 18)))
        if 17 <= step <= 19:
            dump(step - 1, range(SIZE - 2, SIZE))
    for step in (17, 18, 19):
        dump(step)
    assert history(rig.settle()) == ([17], full(range(20)))
