"""The loops, with real events and real time."""

import errno
import shutil
import threading

import pytest
from watchdog.observers import Observer

from exporter.ingest.dump import read_dump
from exporter.transcripts import leaf
from exporter.web import app
from tests.support.dumps import lines, sample, samples, write_jsonl, write_pt
from tests.support.servers import eventually

NEVER = 10**6


@pytest.fixture(autouse=True)
def no_thread_is_left(rig):
    before = set(threading.enumerate())
    yield
    rig.stop()
    # watchdog keeps its inotify threads for the whole process.
    eventually(lambda: all("InotifyFD" in repr(t) for t in set(threading.enumerate()) - before))


def running(rig, *paths, **config):
    rig.start(*paths, **config).service.start()
    return rig


def shows(rig, samples_by_step):
    eventually(lambda: rig.scrape().by("step", "rollout_step_samples") == samples_by_step)


@pytest.mark.parametrize("linked", [False, True])
def test_events_alone_are_enough_also_after_a_folder_was_made_again(rig, tmp_path, linked):
    (tmp_path / "link").symlink_to(rig.dumps)
    running(rig, tmp_path / "link" if linked else rig.dumps, rescan_interval=NEVER)
    eventually(lambda: rig.service.snapshots.ready)
    write_pt(rig.run / "rollout_data" / "0.pt", samples(1))
    shows(rig, {"0": 1})
    write_pt(rig.run / "rollout_data" / "1.pt", samples(2))
    shows(rig, {"0": 1, "1": 2})
    shutil.rmtree(rig.run)
    write_pt(rig.run / "rollout_data" / "2.pt", samples(3))
    shows(rig, {"0": 1, "1": 2, "2": 3})


def test_rows_written_through_an_open_handle_show_without_a_rescan(rig):
    path = write_jsonl(rig.run / "0.jsonl", samples(1))
    running(rig, rescan_interval=NEVER, settle=0.1)
    with path.open("ab", buffering=0) as file:
        for size in (1, 2):
            shows(rig, {"0": size})
            file.write(lines([sample(size)]))
        eventually(lambda: rig.counters() == {"env_done": 3})


@pytest.mark.parametrize("call", ["schedule", "start"])
def test_without_inotify_there_is_one_warning_and_then_polling(rig, monkeypatch, caplog, call):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    monkeypatch.setattr(Observer, call, refuse)
    running(rig, rescan_interval=0.05)
    for step in range(3):
        write_pt(rig.run / f"{step}.pt", samples(1))
        eventually(lambda step=step: rig.counters() == {"env_done": step + 1})
    (warning,) = caplog.messages
    assert "inotify watch limit reached" in warning


def test_a_blocked_path_holds_up_nothing_else(rig):
    stuck, release = threading.Event(), threading.Event()

    def read(job):
        if "/dead/" in job.path:
            stuck.set()
            release.wait()
        yield from read_dump(job)

    def scans():
        return rig.scrape().by("path", "rollout_exporter_last_scan_timestamp_seconds")

    rig.read = read
    dead = write_pt(rig.dumps / "dead" / "0.pt", samples(1)).parent
    running(rig, dead, rig.run, rescan_interval=0.05)
    try:
        assert stuck.wait(30)
        before = scans()
        write_pt(rig.run / "0.pt", samples(2))
        eventually(lambda: rig.counters() == {"env_done": 2})
        eventually(lambda: scans()[str(rig.run)] > before[str(rig.run)])
        assert scans()[str(dead)] == before[str(dead)]
        assert rig.rows("sample", step=0, sample_index=1)[0]["response"] == "answer 1"
    finally:
        release.set()
    eventually(lambda: rig.counters(run="dead") == {"env_done": 1})


def test_text_reads_that_hang_under_one_path_leave_the_others(rig, monkeypatch):
    release, hanging, real = threading.Event(), [], leaf.format_of

    def open_slowly(path):
        if "/dead/" in path:
            hanging.append(path)
            release.wait()
        return real(path)

    paths = [write_pt(rig.dumps / name / "0.pt", samples(1)) for name in ("dead", "run")]
    rig.start(*paths).scan()
    monkeypatch.setattr(leaf, "format_of", open_slowly)
    monkeypatch.setattr(app, "ANSWER_SECONDS", 0.5)
    try:
        for _ in range(4):
            assert rig.api("sample", run="dead", step=0, sample_index=0).status_code == 503
        assert (len(hanging), len(rig.rows("sample", step=0, sample_index=0))) == (4, 1)
    finally:
        release.set()


def test_a_full_state_disk_is_reported_and_loses_nothing(rig, caplog):
    write_pt(rig.run / "0.pt", samples(2))
    running(rig, rescan_interval=0.05)
    eventually(rig.counters)
    catalog = rig.service.catalog

    def limit(pages):
        with catalog.lock:
            catalog.database.connection.execute(f"PRAGMA max_page_count = {pages}")

    limit(1)
    write_pt(rig.run / "1.pt", samples(2000))
    eventually(lambda: rig.metric("rollout_exporter_index_writable") == 0)
    assert (rig.counters(), list(rig.steps())) == ({"env_done": 2}, [0])
    limit(10**6)
    eventually(lambda: rig.counters() == {"env_done": 2002})
    eventually(lambda: rig.metric("rollout_exporter_index_writable") == 1)
    assert caplog.text.count("disk is full") == 1
