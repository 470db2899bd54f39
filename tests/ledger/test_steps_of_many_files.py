"""Restarts of the trainers that add files to a step's folder, and what only looks like one."""

import json
import os
import random
import time

import pytest

from exporter.config import RepeatedRows
from exporter.trainers.custom import CustomLayout
from tests.support.dumps import append, lines, write

TASKS, GROUP = 8, 4
STEP = TASKS * GROUP


class Trainer:
    """Each file is written half a second after the one before."""

    def __init__(self, rig):
        self.rig, self.launch, self.time = rig, 0, time.time() - 1200

    def restart(self):
        self.launch, self.time = self.launch + 1, self.time + 60

    def stamp(self, path):
        self.time += 0.5
        os.utime(path, (self.time, self.time))

    def reward(self, *seed):
        return float(not self.launch and random.Random(str(seed)).random() < 0.7)

    def steps(self, steps, live=False):
        for step in steps:
            self.step(step)
            if live:
                self.rig.settle()
        return self.rig.settle()


class AReaL(Trainer):
    """Its task ids count up from 0 in each launch."""

    drawn = 0

    def restart(self):
        super().restart()
        self.drawn = 0

    def ids(self, step, tasks):
        self.drawn += len(tasks)
        return range(self.drawn - len(tasks), self.drawn)

    def step(self, step, tasks=range(TASKS), folder="rollout"):
        for task in self.ids(step, tasks):
            self.task(step, task, folder)

    def task(self, step, task, folder="rollout", group=GROUP):
        path = self.rig.run / f"{folder}/{step}/{task}.jsonl"
        row = {"task_id": task, "seqlen": 9, "completion": f"launch {self.launch}"}
        rows = [row | {"sample_idx": n, "reward": self.reward(task, n)} for n in range(group)]
        append(path, lines(rows))
        self.stamp(path)


class AReaLWithTheSameIds(AReaL):
    def ids(self, step, tasks):
        return [TASKS * step + task for task in tasks]


class Rllm(Trainer):
    """Its ids are new in each launch, and its tasks are the same."""

    def step(self, step, tasks=range(TASKS)):
        for task in tasks:
            for n in range(GROUP):
                name = f"{self.launch}-{step}-{task}"
                episode = {"episode_id": f"{name}:{n}", "task_hash": self.task_of(step, task)}
                episode["trajectories"] = [{"reward": self.reward(step, task, n)}]
                path = self.rig.run / f"episodes/train_step_{step}_epoch_0/episode_{name}_{n}.json"
                self.stamp(write(path, json.dumps(episode, indent=2).encode()))

    def task_of(self, step, task):
        return f"t{step}-{task}"


class RllmWithOtherTasks(Rllm):
    def task_of(self, step, task):
        return f"t{self.launch}-{step}-{task}"


EACH_TRAINER = pytest.mark.parametrize("kind", [AReaL, AReaLWithTheSameIds, Rllm])


def current(rig, **at):
    return {n: step["samples"] for n, step in rig.steps(**at).items() if not step["superseded"]}


def resumes(rig):
    return [row["step"] for row in rig.rows("resumes")]


@EACH_TRAINER
@pytest.mark.parametrize("live", [True, False])
def test_a_restart_is_a_resume_and_the_collapse_after_it_is_a_shift(rig, kind, live):
    trainer = kind(rig)
    trainer.steps(range(20))
    trainer.restart()
    trainer.steps(range(13, 17), live)
    assert (resumes(rig), current(rig)) == ([13], dict.fromkeys(range(17), STEP))
    assert [rig.column("reward_mean")[step] for step in range(13, 17)] == [0] * 4
    assert rig.counters() == {"unknown": 24 * STEP}
    shifts = [row for row in rig.rows("shifts") if row["signal"] == "reward"]
    assert [(row["start_step"], row["end_step"]) for row in shifts] == [(13, None)]
    trainer.steps(range(17, 23), live)
    assert (resumes(rig), current(rig)) == ([13], dict.fromkeys(range(23), STEP))


@EACH_TRAINER
@pytest.mark.parametrize("end", [6, 11])
def test_a_first_start_finds_a_restart(rig, kind, end):
    trainer = kind(rig)
    for steps in (range(8), range(4, end)):
        for step in steps:
            trainer.step(step)
        trainer.restart()
    assert (resumes(rig.settle()), current(rig)) == ([4], dict.fromkeys(range(end), STEP))


@EACH_TRAINER
def test_a_restart_that_is_read_file_by_file_is_one_resume(rig, kind, caplog):
    trainer = kind(rig)
    trainer.steps(range(8))
    trainer.restart()
    for step in (4, 5):
        for task in range(TASKS):
            trainer.step(step, [task])
            rig.settle()
    assert (resumes(rig), current(rig)) == ([4], dict.fromkeys(range(6), STEP))
    assert (rig.counters(), "added up" in caplog.text) == ({"unknown": 10 * STEP}, False)


@EACH_TRAINER
def test_a_step_that_the_restart_has_only_begun_holds_its_new_rows_alone(rig, kind):
    trainer = kind(rig)
    trainer.steps(range(8))
    trainer.restart()
    trainer.step(4)
    trainer.step(5, [0])
    assert current(rig.settle()) == dict.fromkeys(range(5), STEP) | {5: GROUP}
    assert resumes(rig) == [4]


@EACH_TRAINER
@pytest.mark.parametrize("starts", [[0], [7], [4, 6], [5, 3], [4, 4]])
def test_restarts_at_any_step(rig, kind, starts):
    trainer = kind(rig)
    trainer.steps(range(8))
    for start in starts:
        trainer.restart()
        trainer.steps(range(start, 10), live=True)
    assert (resumes(rig), current(rig)) == (starts, dict.fromkeys(range(10), STEP))


@EACH_TRAINER
def test_a_new_reading_does_not_bring_back_the_earlier_attempt(rig, kind):
    trainer = kind(rig)
    trainer.steps(range(8))
    trainer.restart()
    trainer.steps([4, 5])
    rig.start(stop_reason_field="why").settle()
    assert (resumes(rig), current(rig)) == ([4], dict.fromkeys(range(6), STEP))
    assert rig.counters() == {"unknown": 10 * STEP}


def test_an_eval_that_is_redone_after_a_restart_is_current_again(rig):
    trainer = AReaLWithTheSameIds(rig)
    for steps in (range(8), range(4, 7)):
        for step in steps:
            trainer.step(step)
            trainer.step(step, range(2), "eval-rollout")
        rig.settle()
        trainer.restart()
    assert current(rig, split="eval") == dict.fromkeys(range(7), 2 * GROUP)


def test_stragglers_in_older_folders_are_growth(rig, caplog):
    trainer, chance = AReaL(rig), random.Random(1)
    sizes = dict.fromkeys(range(15), 0)
    for task in sorted(range(15 * TASKS), key=lambda task: task + chance.uniform(0, 3 * TASKS)):
        step = max(sum(sizes.values()) // STEP - chance.choice((0, 0, 1, 2)), 0)
        trainer.task(step, task)
        sizes[step] += GROUP
        rig.settle()
    assert (resumes(rig), current(rig)) == ([], {step: n for step, n in sizes.items() if n})


def test_a_restart_that_goes_on_in_a_new_folder_is_no_resume(rig):
    trainer = AReaL(rig)
    trainer.steps(range(6))
    trainer.restart()
    for task in (9, 8, *range(8), *range(10, 30)):
        trainer.task(6 + task // 10, task)
        rig.settle()
    assert (resumes(rig), list(current(rig).values())) == ([], [STEP] * 6 + [10 * GROUP] * 3)


def test_two_ranks_that_count_their_tasks_alike_add_up(rig):
    trainer = AReaLWithTheSameIds(rig)
    for step in range(6):
        trainer.steps([step, step], live=True)
    assert (resumes(rig), current(rig)) == ([], dict.fromkeys(range(6), 2 * STEP))


def test_a_late_worker_with_the_indices_of_every_step_adds_up(rig):
    layout = CustomLayout(name="mine", path="{run}/it-{step}-w*.log", index="n", reward="r")
    rig.start(layouts=(layout,))
    for step in range(6):
        for worker, indices in ((1, range(8, 16 + step)), (0, range(8))):
            rows = [{"n": n, "r": 1} for n in indices]
            write(rig.run / f"it-{step}-w{worker}.log", lines(rows))
            rig.settle()
    assert (resumes(rig), current(rig)) == ([], {step: 16 + step for step in range(6)})


@pytest.mark.parametrize(
    ("setting", "expected", "notes"),
    [
        ({}, [STEP] * 3 + [2 * STEP] * 2 + [STEP] * 3, 1),
        ({"repeated_rows": RepeatedRows.RESUME}, [STEP] * 5, 0),
    ],
)
def test_rows_that_repeat_nothing_add_up_with_a_note(rig, caplog, setting, expected, notes):
    trainer = RllmWithOtherTasks(rig.start(**setting))
    trainer.steps(range(8))
    trainer.restart()
    trainer.steps([3, 4], live=True)
    assert list(current(rig).values()) == expected
    assert ["step 3" in m for m in caplog.messages if "repeated_rows: resume" in m] == [
        True
    ] * notes


@EACH_TRAINER
def test_a_restart_at_a_step_that_had_a_longer_pause_of_its_own(rig, kind):
    trainer = kind(rig)
    trainer.steps(range(6))
    trainer.step(6, range(2))
    trainer.time += 300
    trainer.step(6, range(2, TASKS))
    trainer.steps([7]).settle()
    trainer.restart()
    for task in range(TASKS):
        trainer.step(6, [task])
        rig.settle()
    assert (resumes(rig), current(rig)) == ([6], dict.fromkeys(range(7), STEP))
