"""Histories that look like a resume and are none, and resumes that look like growth."""

import os

import pytest

from exporter.trainers.custom import CustomLayout
from tests.support.dumps import append, lines, write, write_pt
from tests.support.histories import SIZE, full, log, rows, state


def bare(made):
    return [{k: v for k, v in r.items() if k not in ("index", "group_index")} for r in made]


def uuids(made):
    return [r | {"index": "u-" + r["response"]} for r in made]


def test_a_resumed_log_that_is_slowly_copied_over_itself(rig):
    content = log(range(8)) + log(range(4, 10), by="b")
    path = write(rig.run / "log.jsonl", content)
    before = state(rig.settle())
    write(path, content[:20000])
    rig.scan()
    append(path, content[20000:])
    assert state(rig.settle().settle()) == before


@pytest.mark.parametrize("form", [bare, uuids])
def test_three_steps_in_flight(rig, form):
    for now in range(10):
        for lag, part in enumerate((slice(20), slice(20, 40), slice(40, SIZE))):
            if 0 <= now - lag < 8:
                append(rig.run / "log.jsonl", lines(form(rows(now - lag))[part]))
        rig.settle()
    assert state(rig) == (1, full(range(8)), 8 * SIZE)


@pytest.mark.parametrize("form", [bare, uuids])
def test_an_eval_that_runs_beside_training(rig, form):
    held = form(rows(0, by="eval", split="eval"))
    for step in range(4):
        append(rig.run / "log.jsonl", lines(form(rows(step)) + held[16 * step : 16 * step + 16]))
        rig.settle()
    assert rig.column("samples", split="eval") == {0: SIZE}


def test_a_log_without_indices_is_opened_anew(rig):
    path = write(rig.run / "log.jsonl", b"".join(lines(bare(rows(n))) for n in range(7)))
    rig.settle()
    write(path, b"")
    for step in (3, 4, 5):
        append(path, lines(bare(rows(step, by="b"))))
        rig.wait(3)
    assert state(rig.settle()) == (2, full(range(6)), 10 * SIZE)


def test_stragglers_after_a_rotation(rig):
    path = write(rig.run / "log.jsonl", log(range(3)) + log([3], range(48)) + log([4], range(30)))
    rig.settle()
    write(path, log([3], range(48, SIZE)) + log([4], range(30, SIZE)))
    assert state(rig.settle().settle()) == (1, full(range(5)), 5 * SIZE)


def test_one_step_with_twice_the_turns(rig):
    for step in range(8):
        for turn in range(4 if step == 4 else 2):
            append(rig.run / "log.jsonl", log([step], range(32), f"turn {turn}"))
        rig.settle()
    assert state(rig) == (1, full(range(8)) | {4: 128}, 9 * SIZE)


def test_a_relaunch_whose_row_counter_starts_at_zero(rig):
    for by, steps in (("a", range(10)), ("b", (5, 6, 7))):
        for n, step in enumerate(steps):
            append(rig.run / "log.jsonl", log([step], range(n * SIZE, (n + 1) * SIZE), by))
        rig.settle()
    assert state(rig) == (2, full(range(8)), 13 * SIZE)


def test_step_files_that_are_opened_for_appending(rig):
    for by, steps in (("a", range(8)), ("b", (4, 5))):
        for step in steps:
            append(rig.run / f"{step}.jsonl", log([step], by=by))
        rig.settle()
    assert state(rig) == (2, full(range(6)), 10 * SIZE)


def test_an_uploader_takes_each_dump_away_and_two_come_out_of_order(rig):
    write(rig.run / "keep.txt", b"x")
    for step in (0, 1, 3, 2, 4):
        path = write_pt(rig.run / f"{step}.pt", rows(step))
        rig.settle()
        path.unlink()
        rig.settle()
    assert state(rig) == (1, full(range(5)), 5 * SIZE)


@pytest.mark.parametrize("watched", [False, True])
def test_a_resume_in_a_log_with_one_late_row_in_each_step(rig, watched):
    for by, steps in (("a", range(20)), ("b", range(5, 20))):
        for n in steps:
            late = log([n - 1], [63], by) if n > steps[0] else b""
            append(rig.run / "log.jsonl", log([n], range(63), by) + late)
            if watched:
                rig.settle()
        append(rig.run / "log.jsonl", log([19], [63], by))
        rig.settle()
    assert state(rig) == (2, full(range(20)), 35 * SIZE)


def test_a_fresh_start_in_a_log_with_another_date(rig):
    path = write(rig.run / "log-20261201.jsonl", log(range(6)))
    rig.settle()
    path.unlink()
    write(rig.run / "log-20261202.jsonl", log(range(3), by="b"))
    assert state(rig.settle().settle()) == (2, full(range(3)), 9 * SIZE)


@pytest.mark.parametrize("name", ["rollouts_worker{pid}.jsonl", "step_{step}_{pid}.jsonl"])
def test_a_relaunch_under_names_with_a_pid_or_a_time(rig, name):
    for pid, steps in ((1700000000, range(7)), (1700005000, range(3, 6))):
        for step in steps:
            append(rig.run / name.format(pid=pid, step=step), log([step], by=str(pid)))
            rig.settle()
    assert state(rig) == (2, full(range(6)), 10 * SIZE)


def test_one_row_of_an_old_dump_is_redacted(rig):
    for step in range(8):
        write(rig.run / f"{step}.jsonl", log([step]))
    rig.settle()
    write(rig.run / "2.jsonl", log([2]).replace(b'first 2/5"', b'[redacted]"'))
    rig.settle()
    write(rig.run / "8.jsonl", log([8]))
    assert state(rig.settle())[:2] == (1, full(range(9)))


@pytest.mark.parametrize(("edited", "last"), [(2, 8), (6, 11)])
def test_an_old_dump_is_replaced_and_the_run_goes_on(rig, edited, last):
    for step, by in [*((n, "a") for n in range(8)), (edited, "b")]:
        write_pt(rig.run / f"{step}.pt", rows(step, by=by))
        rig.settle()
    assert state(rig)[:2] == (2, full(range(edited + 1)))
    for step in range(8, last + 1):
        write_pt(rig.run / f"{step}.pt", rows(step))
        rig.settle()
    assert state(rig)[:2] == (1, full(range(last + 1)))


def test_a_new_step_overtakes_the_last_redone_one(rig):
    for by, steps in (("a", range(4)), ("b", (2, 4, 3, 5))):
        for step in steps:
            append(rig.run / "log.jsonl", log([step], by=by))
            rig.settle()
    assert state(rig) == (2, full(range(6)), 8 * SIZE)


def test_a_superseded_step_is_redone_with_the_same_rows(rig):
    for steps, by in ((range(8), "a"), (range(4, 9), "b")):
        for step in steps:
            write_pt(rig.run / f"{step}.pt", rows(step, by="a" if step == 6 else by))
            rig.settle()
    assert state(rig)[:2] == (2, full(range(9)))


def test_a_mirror_brings_a_resume_in_alphabetical_order(rig):
    for step in range(6, 20):
        path = write_pt(rig.run / f"{step}.pt", rows(step))
        os.utime(path, (rig.now() - 60 * (40 - step),) * 2)
    rig.settle()
    for step in sorted(range(8, 18), key=str):
        path = write_pt(rig.run / f"{step}.pt", rows(step, by="b"))
        os.utime(path, (rig.now() - 60 * (18 - step),) * 2)
        rig.wait(3)
    assert state(rig.settle())[:2] == (2, full(range(6, 18)))


def test_a_second_crash_goes_back_to_an_earlier_checkpoint(rig):
    for by, steps in (("a", range(10)), ("b", (7, 8, 9)), ("c", (5, 6))):
        for step in steps:
            write_pt(rig.run / f"{step}.pt", rows(step, by=by))
            rig.wait(600)
    assert state(rig.settle())[:2] == (3, full(range(7)))


def test_validation_overwrites_the_newest_step_after_a_resume(rig):
    def dump(step, prompt, output):
        made = [{"input": f"{prompt}{step}/{n}", "output": output, "score": 1} for n in range(SIZE)]
        write(rig.run / f"{step}.jsonl", lines(made))
        rig.settle()

    for output, steps in (("a", range(9)), ("b", (3, 4, 5))):
        for step in steps:
            dump(step, "train", output)
    dump(5, "validation", "c")
    assert state(rig) == (2, full(range(6)), 12 * SIZE)


def test_a_new_reading_that_finds_an_old_file_counts_nothing(rig):
    os.utime(write(rig.run / "older.log", log(range(2))), (rig.now() - 99,) * 2)
    write(rig.run / "log.jsonl", log(range(2, 4)))
    assert state(rig.settle()) == (1, full((2, 3)), 2 * SIZE)
    layout = CustomLayout(name="old", path="{run}/older.log")
    assert state(rig.start(layouts=(layout,)).settle()) == (1, full(range(4)), 2 * SIZE)
