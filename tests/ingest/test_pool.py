"""Real worker processes."""

import os
import signal
import threading

import pytest

from exporter.errors import Unreadable
from exporter.ingest import pool as pool_module
from exporter.ingest.dump import read_dump
from exporter.ingest.pool import WorkerCrashed, WorkerPool
from exporter.ledger.batch import Job
from exporter.signals.extract import ReadingSettings
from tests.support.dumps import samples, write, write_jsonl
from tests.support.servers import eventually


@pytest.fixture
def workers(monkeypatch):
    started = []

    class Recorded(pool_module.Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            started.append(self.process)

    monkeypatch.setattr(pool_module, "Worker", Recorded)
    return started


@pytest.fixture
def pool(workers):
    pool = WorkerPool(timeout=3)
    yield pool
    pool.close()
    assert all(worker.poll() is not None for worker in workers)


@pytest.fixture
def read(pool, tmp_path):
    good = write_jsonl(tmp_path / "0.jsonl", samples(3))
    return lambda path=good: sum(
        len(piece.table) for piece in pool.stream(read_dump, Job(str(path), ReadingSettings()))
    )


def test_one_worker_serves_good_and_bad_files(read, workers, tmp_path):
    with pytest.raises(Unreadable, match="no line feed"):
        read(write(tmp_path / "1.jsonl", b"{}{}"))
    with pytest.raises(FileNotFoundError):
        read(tmp_path / "2.jsonl")
    assert (read(), len(workers)) == (3, 1)


def test_a_hung_worker_costs_one_attempt(read, workers):
    read()
    workers[0].send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError, match="no progress for 3 s"):
        read()
    assert (read(), workers[0].poll()) == (3, -signal.SIGKILL)


def test_a_crashed_worker_costs_one_attempt(read, workers):
    read()
    workers[0].send_signal(signal.SIGSTOP)
    threading.Timer(0.3, workers[0].kill).start()
    with pytest.raises(WorkerCrashed, match="status -9"):
        read()
    assert read() == 3


def test_a_worker_that_died_idle_costs_nothing(read, workers):
    read()
    workers[0].kill()
    workers[0].wait()
    assert read() == 3


def test_a_stuck_worker_does_not_hold_up_other_reads(pool, read, workers, monkeypatch):
    pool.size = 1
    monkeypatch.setattr(pool_module, "STUCK_AFTER_SECONDS", 0.1)
    monkeypatch.setattr(pool, "_timeout", 60)
    read()
    workers[0].send_signal(signal.SIGSTOP)
    stuck = threading.Thread(target=read)
    stuck.start()
    eventually(lambda: pool._busy)
    assert (read(), stuck.is_alive()) == (3, True)
    workers[0].send_signal(signal.SIGCONT)
    stuck.join()


def test_nothing_is_imported_from_the_current_folder(read, tmp_path, monkeypatch):
    for module in ("numpy", "runpy", "exporter"):
        write(tmp_path / f"{module}.py", b"open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    assert (read(), os.path.exists("ran")) == (3, False)
