"""A new reading can place indexed files elsewhere, or find that they are no dumps."""

import os

import msgspec
import pytest

from exporter.errors import NotADump
from exporter.ingest.dump import read_dump
from exporter.trainers.custom import CustomLayout
from tests.support.dumps import append, lines, sample, write_jsonl


def layouts(path, **fields):
    return (msgspec.convert({"name": "own", "path": path, **fields}, CustomLayout),)


def rows(text, size=4, bad=False, **fields):
    return [
        sample(n, "oom" if bad and n % 2 else "env_done", response=f"{text}.{n}", **fields)
        for n in range(size)
    ]


def write(rig, path, content):
    os.utime(write_jsonl(rig.dumps / path, content), (rig.now(),) * 2)


def shown(rig):
    return {
        (row["run"], row["split"]): rig.column("samples", run=row["run"], split=row["split"])
        for row in rig.rows("runs")
    }


def alerts(rig):
    findings = (series.labels for series in rig.scrape().select("rollout_finding"))
    return {f["alert"] for f in findings if f["severity"] != "info" and "alert" in f}


def test_files_that_join_another_run_leave_their_false_runs_and_are_not_counted(rig):
    for step, name in [(0, 7), (0, 8), (1, 9)]:
        write(rig, f"run/v{step}/{name}.jsonl", rows(name))
    assert rig.settle().runs() == ["run/v0", "run/v1"]
    joined = layouts("{run}/v{step}/*.jsonl")
    for _ in range(2):
        assert shown(rig.start(layouts=joined).settle()) == {("run", "train"): {0: 8, 1: 4}}
        assert rig.counters() == {}
        assert rig.api("steps", run="run/v0").status_code == 404
    write(rig, "run/v1/10.jsonl", rows(10))
    assert shown(rig.settle()) == {("run", "train"): {0: 8, 1: 8}}
    assert rig.counters(run="run") == {"env_done": 4}


def test_taking_the_setting_back_restores_the_runs_and_their_counters(rig):
    write(rig, "run/v0/7.jsonl", rows(7))
    rig.settle().start(layouts=layouts("{run}/v{step}/*.jsonl")).settle()
    assert shown(rig.start().settle()) == {("run/v0", "train"): {7: 4}}
    assert rig.counters(run="run/v0") == {"env_done": 4}


def test_a_false_run_keeps_the_steps_of_deleted_dumps_and_is_not_waited_for(rig):
    for name in range(8):
        write(rig, f"run/v0/{name}.jsonl", rows(name))
        rig.settle().wait(60)
    for name in range(6):
        (rig.dumps / f"run/v0/{name}.jsonl").unlink()
    rig.scan().start(layouts=layouts("{run}/v{step}/*.jsonl")).settle()
    write(rig, "run/v0/8.jsonl", rows(8))
    assert shown(rig.settle().wait(3000)) == {
        ("run", "train"): {0: 12},
        ("run/v0", "train"): dict.fromkeys(range(6), 4),
    }
    assert rig.service.snapshots.named("run/v0").is_finished
    assert alerts(rig) == set()


@pytest.mark.parametrize("has_grown", [False, True], ids=["unchanged", "grown"])
def test_the_rows_of_a_log_that_get_other_steps_show_once(rig, monkeypatch, has_grown):
    monkeypatch.setattr("exporter.ingest.dump.SLICE_ROWS", 1)
    log = [row for n in range(4) for row in rows(n, step=n, update=n + 2)]
    write(rig, "run/log.jsonl", log)
    rig.settle().stop()
    if has_grown:
        append(rig.run / "log.jsonl", lines(rows(4, step=4, update=6)))
    rig.start(layouts=layouts("{run}/log.jsonl", step="update")).settle()
    assert shown(rig) == {("run", "train"): dict.fromkeys(range(2, 6 + has_grown), 4)}
    assert rig.counters() == {"env_done": 16 + 4 * has_grown}
    assert (rig.context.resumes("run"), rig.context.problems()) == ([], [])


def test_files_that_get_another_split_show_once(rig):
    write(rig, "run/1.jsonl", rows(1, phase="train"))
    write(rig, "run/2.jsonl", rows(2, phase="eval"))
    rig.settle().start(layouts=layouts("{run}/{step}.jsonl", split="phase")).settle()
    assert shown(rig) == {("run", "train"): {1: 4}, ("run", "eval"): {2: 4}}
    assert (rig.counters(), rig.counters(split="eval")) == ({"env_done": 8}, {})


@pytest.mark.parametrize(("old", "new"), [(100, 0), (0, 100)], ids=["lower", "higher"])
def test_steps_that_get_other_numbers_page_nobody_until_a_new_incident(rig, old, new):
    def dump(n, bad):
        write(rig, f"run/{new + n}-{old + n}.jsonl", rows(n, 64, bad))

    for n in range(30):
        dump(n, bad=12 <= n < 16)
    rig.start(layouts=layouts("{run}/*-{step}.jsonl")).settle().wait(301)
    counters = rig.counters()
    assert (len(rig.steps()), alerts(rig)) == (30, set())
    rig.start(layouts=layouts("{run}/{step}-*.jsonl")).settle()
    assert shown(rig) == {("run", "train"): dict.fromkeys(range(new, new + 30), 64)}
    assert (rig.counters(), alerts(rig)) == (counters, set())
    assert rig.get("/run", run="run").status_code == 200
    dump(30, bad=True)
    dump(31, bad=True)
    assert "RolloutStopReasonShift" in alerts(rig.settle())


def test_a_link_to_a_withdrawn_step_opens_no_sample_of_a_later_one(rig):
    write(rig, "run/1-2.jsonl", rows(1))
    rig.start(layouts=layouts("{run}/*-{step}.jsonl")).settle()
    renumbered = layouts("{run}/{step}-*.jsonl")
    rig.start(layouts=renumbered).settle()
    write(rig, "run/2-3.jsonl", rows(2))
    assert rig.start(layouts=renumbered).settle().column("revision") == {1: 1, 2: 2}
    assert rig.api("sample", step=2, sample_index=0, revision=1).status_code == 410


def test_a_file_that_no_scan_lists_any_more_leaves_and_comes_back_uncounted(rig):
    write(rig, "run/1.log", rows(1))
    described = layouts("{run}/{step}.log")
    assert rig.start(layouts=described).settle().runs() == ["run"]
    assert rig.start().settle().runs() == []
    assert shown(rig.start(layouts=described).settle()) == {("run", "train"): {1: 4}}
    assert rig.counters() == {"env_done": 4}


def test_a_dump_that_is_overwritten_by_no_dump_leaves_its_step_without_an_alert(rig):
    def refusing_step_2(job):
        if job.path.endswith("2.jsonl"):
            raise NotADump("it repeats the batch before it")
        return read_dump(job)

    for step in (1, 2):
        write(rig, f"run/{step}.jsonl", rows(step))
    rig.settle()
    write(rig, "run/2.jsonl", rows("resumed"))
    assert [resume.step for resume in rig.settle().context.resumes("run")] == [2]
    rig.read = refusing_step_2
    write(rig, "run/2.jsonl", rows(1))
    assert shown(rig.settle()) == {("run", "train"): {1: 4}}
    assert (rig.counters(), alerts(rig), rig.context.problems()) == ({"env_done": 12}, set(), [])
    rig.read = read_dump
    for step in (3, 2):
        write(rig, f"run/{step}.jsonl", rows(f"again {step}"))
        rig.settle()
    assert shown(rig) == {("run", "train"): {1: 4, 2: 4, 3: 4}}
    assert rig.counters() == {"env_done": 20}


@pytest.mark.parametrize("goes_on", [True, False], ids=["incident goes on", "incident is over"])
def test_a_run_that_only_a_new_reading_finds_pages_once_a_new_dump_shows_the_incident(rig, goes_on):
    for n in range(30):
        write(rig, f"run/{n}.log", rows(n, 64, bad=n >= 27 if goes_on else 20 <= n < 23))
    assert rig.settle().runs() == []
    for _ in range(2):
        rig.start(layouts=layouts("{run}/{step}.log")).settle()
        assert alerts(rig) == set()
        assert {(row["name"], row["retroactive"]) for row in rig.rows("shifts")} == {("oom", True)}
    write(rig, "run/30.log", rows(30, 64, bad=goes_on))
    assert alerts(rig.settle()) == ({"RolloutStopReasonShift"} if goes_on else set())


def test_a_dump_that_is_overwritten_by_garbage_keeps_its_rows_and_alerts(rig):
    write(rig, "run/1.ndjson", rows(1))
    rig.settle()
    (rig.run / "1.ndjson").write_bytes("no rows".encode("utf-16"))
    assert shown(rig.settle()) == {("run", "train"): {1: 4}}
    assert alerts(rig) == {"RolloutDumpUnreadable"}


def test_a_run_that_only_a_new_reading_finds_is_degraded_only_by_its_next_step(rig):
    for n in range(10):
        write(rig, f"run/{n}.log", rows(n, 64, bad=True))
    assert alerts(rig.settle().start(layouts=layouts("{run}/{step}.log")).settle()) == set()
    write(rig, "run/10.log", rows(10, 64, bad=True))
    assert alerts(rig.settle()) == {"RolloutAbnormalEndingHigh"}
