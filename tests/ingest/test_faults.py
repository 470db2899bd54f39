"""What clusters do to files."""

import errno
import gzip
import json
import os
import shutil

import pytest

from exporter.config import Config
from exporter.errors import Fault
from exporter.ingest.dump import read_dump
from exporter.ingest.pool import WorkerCrashed
from exporter.ledger.roots import Root
from exporter.service import Service
from tests.support.dumps import append, lines, sample, samples, write, write_jsonl, write_pt


def files(rig, kind):
    return rig.metric(f"rollout_exporter_{kind}_files")


def scan_age(rig):
    return rig.now() - rig.metric("rollout_exporter_last_scan_timestamp_seconds")


def failing(rig, name, error, times):
    left = iter(range(times))

    def read(job):
        if job.path.endswith(name) and next(left, None) is not None:
            raise error
        yield from read_dump(job)

    rig.read = read


def test_the_rescan_finds_what_raised_no_event(rig):
    write_pt(rig.run / "0.pt", samples(2))
    rig.scan()
    write_pt(rig.run / "1.pt", samples(2))
    write_pt(rig.dumps / "new" / "rollout_data" / "0.pt", samples(3))
    assert rig.scan().scrape().by("run", "rollout_stop_reason_total") == {"run": 4, "new": 3}


@pytest.mark.parametrize("remade", [False, True], ids=["returns", "made again"])
def test_the_folder_vanishes(rig, tmp_path, remade):
    write_jsonl(rig.run / "0.jsonl", samples(2))
    rig.settle()
    rig.dumps.rename(tmp_path / "away")
    assert rig.wait(100).counters() == {"env_done": 2}
    assert scan_age(rig) >= 100
    write_jsonl(tmp_path / "away" / "run" / "1.jsonl", samples(2))
    (shutil.copytree if remade else os.rename)(tmp_path / "away", rig.dumps)
    assert rig.settle().counters() == {"env_done": 4}
    assert (rig.column("revision"), scan_age(rig) < 100) == ({0: 1, 1: 1}, True)


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_failed_listing_is_no_deletion_and_other_runs_go_on(rig, monkeypatch, caplog, code):
    write_pt(rig.run / "0.pt", samples(2))
    rig.scan().scan()
    real = os.scandir

    def scandir(path):
        if path == str(rig.run):
            raise OSError(code, os.strerror(code))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    write_pt(rig.dumps / "other" / "0.pt", samples(3))
    assert rig.wait(100).wait(100).scrape().by("run", "rollout_stop_reason_total") == {
        "run": 2,
        "other": 3,
    }
    assert {file.condition for file in rig.service.catalog.files.values()} == {"read"}
    assert caplog.text.count("cannot be listed") == 1
    assert (files(rig, "unreadable"), scan_age(rig) > 100) == (
        (0, True) if code == errno.EIO else (1, False)
    )


@pytest.mark.parametrize("finished", [True, False])
def test_a_pt_without_its_directory(rig, caplog, finished):
    path = write_pt(rig.run / "0.pt", samples(2))
    whole = path.read_bytes()
    path.write_bytes(whole[:-30])
    write_pt(rig.run / "1.pt", samples(2))
    assert list(rig.settle().steps()) == [1]
    assert (files(rig, "pending"), files(rig, "unreadable"), caplog.text) == (1, 0, "")
    assert rig.service.snapshots.ready
    if finished:
        append(path, whole[-30:])
    rig.wait(301).wait(301).wait(301)
    assert list(rig.steps()) == [0, 1][not finished :]
    assert (files(rig, "pending"), files(rig, "unreadable")) == (0, not finished)
    assert caplog.text.count("0.pt: not read") == (not finished)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
def test_storage_errors_back_off(rig, caplog, code):
    write_jsonl(rig.run / "0.jsonl", samples(2))
    failing(rig, "0.jsonl", OSError(code, os.strerror(code)), times=3)
    attempts = []
    for seconds in (0, 0, 1, 0, 2, 0, 4):
        attempts.append(len(rig.wait(seconds).reads))
    assert attempts == [1, 1, 2, 2, 3, 3, 4]
    assert rig.settle().counters() == {"env_done": 2}
    assert len(caplog.messages) == 1


def test_a_read_that_fails_halfway_goes_on_from_there(rig, monkeypatch):
    monkeypatch.setattr("exporter.ingest.dump.SLICE_ROWS", 1)
    write_jsonl(rig.run / "0.jsonl", samples(30_000))

    def one_slice(job):
        piece = next(read_dump(job))
        yield piece
        if not piece.is_last:
            raise OSError(errno.EIO, "Input/output error")

    rig.read = one_slice
    assert rig.scan().metric("rollout_step_samples") is None
    assert rig.wait(20).counters() == {}
    for _ in range(8):
        rig.start().scan()
    assert rig.settle().counters() == {"env_done": 30_000}


def test_lasting_storage_errors_blame_the_storage_and_then_the_file(rig):
    write_pt(rig.run / "0.pt", samples(2))
    failing(rig, "0.pt", OSError(errno.EIO, "Input/output error"), times=9)
    assert scan_age(rig.scan().wait(300)) >= 300
    for _ in range(7):
        rig.wait(300)
    assert (files(rig, "unreadable"), scan_age(rig) < 300) == (1, True)
    assert (rig.wait(300).counters(), files(rig, "unreadable")) == ({"env_done": 2}, 0)


def test_a_file_that_kills_workers_is_given_up_on_and_those_read_with_it_are_not_blamed(
    rig, caplog
):
    for step in range(6):
        write_pt(rig.run / f"{step}.pt", samples(2))
    failing(rig, "1.pt", WorkerCrashed("the worker process ended with status -9"), times=99)
    for _ in range(6):
        rig.wait(60)
    assert list(rig.steps()) == [0, 2, 3, 4, 5]
    assert (files(rig, "unreadable"), files(rig, "pending")) == (1, 0)
    assert rig.reads.count(str(rig.run / "1.pt")) == 1 + 3
    assert all("1.pt" in message for message in caplog.messages)


def test_a_fault_of_the_exporter_is_blamed_on_the_file_that_causes_it(rig):
    for step in range(6):
        write_pt(rig.run / f"{step}.pt", samples(2))
    failing(rig, "1.pt", Fault("reading it needs more memory than there is"), times=99)
    assert (list(rig.scan().steps()), files(rig, "unreadable")) == ([0, 2, 3, 4, 5], 1)


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.gz", "rollouts.json"])
def test_a_long_log_shows_its_whole_steps_while_it_is_read_unless_its_end_can_refute_it(rig, name):
    rows = [row for step in range(40) for row in samples(500, step=step)]
    text = json.dumps(rows).encode() if name.endswith("json") else lines(rows)
    write(rig.run / name, gzip.compress(text) if name.endswith("gz") else text)

    def first_slice(job):
        yield next(read_dump(job))
        raise OSError(errno.EIO, "Input/output error")

    rig.read = first_slice
    (run,) = rig.scan().service.catalog.runs.values()
    assert {step.samples for step in run.all_steps()} == ({500} if name == "log.jsonl" else set())
    rig.read = read_dump
    assert rig.wait(5).settle().counters() == {"env_done": 20_000}
    assert rig.column("samples") == dict.fromkeys(range(40), 500)


def test_one_bad_file_among_many_small_ones_costs_only_itself(rig, tmp_path):
    for step in range(100):
        write_jsonl(rig.run / f"{step}.jsonl", samples(2))
    write(rig.run / "90.jsonl", b"\x00" * 99)
    (rig.run / "50.jsonl").write_bytes(b"")
    with Service([Root(str(rig.run))], Config(workers=2), tmp_path / "real-workers") as service:
        service.read_everything()
        (run,) = service.catalog.runs.values()
        found = {step.step: step.samples for step in run.all_steps()}
        assert found == {step: 2 * (step != 50) for step in range(100) if step != 90}
        assert [os.path.basename(each.file) for each in service.queries(None).problems()] == [
            "90.jsonl"
        ]


def test_a_line_cut_inside_a_character_and_one_without_a_newline(rig, caplog):
    line = '{"sample_index": 1, "stop_reason": "修复"}'.encode()
    path = write(rig.run / "0.jsonl", lines([sample(0)]) + line[:-4])
    assert (rig.settle().counters(), files(rig, "pending")) == ({"env_done": 1}, 1)
    append(path, line[-4:])
    assert rig.settle().counters() == {"env_done": 1, "修复": 1}
    append(path, b"\n" + lines([sample(2)]))
    assert rig.settle().counters() == {"env_done": 2, "修复": 1}
    assert (rig.metric("rollout_exporter_bad_rows_total"), files(rig, "pending"), caplog.text) == (
        0,
        0,
        "",
    )
    assert rig.rows("sample", step=0, sample_index=1)[0]["revision"] == 1


def test_a_line_that_is_never_finished_is_a_bad_row_in_the_end(rig, caplog):
    write(rig.run / "0.jsonl", lines(samples(2))[:-9])
    rig.settle().wait(301).wait(301).wait(301)
    assert (rig.metric("rollout_exporter_bad_rows_total"), files(rig, "pending")) == (1, 0)
    assert caplog.text.count("last line is not finished") == 1


def test_a_bad_line_costs_only_itself_and_is_logged_once(rig, caplog):
    bad = [
        b"{oops\n",
        b"[1]\n",
        b"{}\n",
        b'{"reward": 1}\n',
        b'{"a":' * 100_000 + b"\n",
        lines([sample(0, step=1, split="dev")]),
    ]
    write(rig.run / "log.jsonl", lines([sample(0, step=1)]).join([b"", *bad, b""]))
    rig.settle().start().settle()
    assert (rig.counters(), rig.metric("rollout_exporter_bad_rows_total")) == ({"env_done": 7}, 6)
    assert [message.partition("log.jsonl: skipped ")[2] for message in caplog.messages] == [
        "line 2: not JSON: Expecting property name enclosed in double quotes at column 2",
        "line 4: not a JSON object",
        "line 6: it holds no sample field",
        "line 8: it has no valid step",
        "line 10: nested too deeply",
        "line 12: its split is neither train nor eval",
    ]


def test_a_bad_line_is_not_counted_again_when_its_file_is_copied_over(rig, caplog):
    content = lines([sample(0, step=1)]) + b"oops\n"
    for part in (content, content[:9], content):
        write(rig.run / "log.jsonl", part)
        rig.wait(1)
    assert (rig.metric("rollout_exporter_bad_rows_total"), len(caplog.messages)) == (1, 1)


def test_a_flood_of_bad_lines_is_no_flood_in_the_log(rig, caplog):
    path = write_jsonl(rig.run / "0.jsonl", samples(1))
    for _ in range(3):
        append(path, b"oops\n" * 100)
        rig.scan()
    assert (rig.metric("rollout_exporter_bad_rows_total"), len(caplog.messages)) == (300, 11)


@pytest.mark.parametrize(("name", "reads_before"), [("0.pt", 4), ("0.jsonl", 0)])
def test_a_file_truncated_while_it_is_read_costs_that_attempt(rig, name, reads_before):
    rows = [sample(n, response=f"{n}" + "x" * 3000) for n in range(1500)]
    path = (write_pt if name.endswith("pt") else write_jsonl)(rig.run / name, rows)
    whole, calls = path.read_bytes(), iter(range(10**9))
    rig.read = lambda job: read_dump(
        job, lambda: next(calls) == reads_before and os.truncate(path, 2_000_000)
    )
    assert rig.scan().counters() == {}
    assert path.stat().st_size == 2_000_000
    path.write_bytes(whole)
    assert rig.settle().counters() == {"env_done": 1500}
    assert rig.column("revision") == {0: 1}


def test_the_sample_limit(rig, monkeypatch, caplog):
    monkeypatch.setattr("exporter.ledger.waiting.MOST_SAMPLES", 5)
    monkeypatch.setattr("exporter.ingest.dump.MOST_SAMPLES", 5)
    write_pt(rig.dumps / "torch" / "0.pt", samples(6))
    write_jsonl(rig.run / "0.jsonl", samples(6))
    write_jsonl(rig.run / "1.jsonl", samples(5))
    assert (rig.settle().counters(), files(rig, "unreadable")) == ({"env_done": 5}, 2)
    assert caplog.text.count("which is the limit") == 1


def test_the_run_limit(rig, monkeypatch, caplog):
    monkeypatch.setattr("exporter.ledger.catalog.MOST_RUNS", 2)
    for name in "abc":
        write_pt(rig.dumps / name / "0.pt", samples(1))
    assert (len(rig.scan().runs()), files(rig, "unreadable")) == (2, 1)
    assert "runs, which is the limit" in caplog.text
