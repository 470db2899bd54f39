import itertools
import os
import sqlite3
from contextlib import closing

import pytest

from exporter.errors import StartupError
from exporter.ledger.packing import CHUNK_ROWS
from exporter.ledger.records import Opening
from tests.support.dumps import append, lines, sample, samples, write, write_jsonl, write_pt


def execute(rig, statement):
    with closing(sqlite3.connect(rig.state / "index.sqlite", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def indexed(rig):
    write_pt(rig.run / "0.pt", samples(300))
    rig.scan().wait(0).stop()
    return rig


def test_an_index_of_a_newer_version_is_refused_and_left_alone(indexed):
    execute(indexed, "PRAGMA user_version = 99")
    before = (indexed.state / "index.sqlite").read_bytes()
    with pytest.raises(StartupError, match="format 99, from a newer"):
        indexed.start()
    assert (indexed.state / "index.sqlite").read_bytes() == before


@pytest.mark.parametrize("damage", ["header", "pages", "cut", "record", "summary", "orphan"])
def test_a_damaged_index_is_set_aside_and_the_dumps_are_read_again(indexed, caplog, damage):
    path = indexed.state / "index.sqlite"
    content = path.read_bytes()
    statements = {
        "record": "UPDATE steps SET record = '{'",
        "summary": "UPDATE summaries SET summary = x'c1'",
        "orphan": "DELETE FROM runs",
    }
    if damage in statements:
        execute(indexed, statements[damage])
    else:
        ruined = {
            "header": b"?" * 64 + content[64:],
            "pages": content[:8192] + b"?" * (len(content) - 8192),
            "cut": content[:20000],
        }
        path.write_bytes(ruined[damage])
    assert indexed.start().scan().counters() == {"env_done": 300}
    assert "the index is damaged" in caplog.text
    assert list(indexed.state.glob("index.sqlite.damaged-*"))


def test_damage_that_a_query_meets_is_mended_by_a_restart(indexed):
    execute(indexed, "UPDATE samples SET columns = x'c1'")
    response = indexed.start().api("samples", step=0)
    assert (response.status_code, "restart" in response.json()["error"]) == (503, True)
    assert len(indexed.start().scan().rows("samples", step=0)) == 300


def test_a_state_folder_that_cannot_be_made(rig):
    rig.state.write_text("a file")
    with pytest.raises(StartupError, match="cannot use the state folder"):
        rig.start()


def test_the_index_is_private(indexed):
    assert [
        path.stat().st_mode & 0o077 for path in (indexed.state, indexed.state / "index.sqlite")
    ] == [0, 0]


def test_a_file_that_grows_line_by_line_leaves_few_chunks(rig):
    path = write_jsonl(rig.run / "0.jsonl", samples(CHUNK_ROWS - 10))
    for index in range(CHUNK_ROWS - 10, CHUNK_ROWS + 10):
        append(path, lines([sample(index, f"r{index % 2}")]))
        rig.scan()
    assert [row["sample_index"] for row in rig.rows("samples", step=0, limit=9999)] == list(
        range(CHUNK_ROWS + 10)
    )
    rig.stop()
    assert execute(rig, "SELECT count(*) FROM samples") == [(2,)]


def test_a_failed_change_never_shows_other_watchers_an_emptied_catalog(indexed, monkeypatch):
    catalog, seen = indexed.start().scan().service.catalog, []
    records = catalog.index.records
    monkeypatch.setattr(
        catalog.index, "records", lambda kind: seen.append(len(catalog.files)) or records(kind)
    )
    with pytest.raises(sqlite3.OperationalError), catalog.change():  # noqa: PT012
        catalog.run_named("run").record.opening = Opening(attempt=7)
        raise sqlite3.OperationalError("disk I/O error")
    indexed.reads.clear()
    assert (set(seen), indexed.scan().reads, indexed.metric("rollout_attempt")) == ({1}, [], 1)


class TestRetention:
    DAY = 86400

    @pytest.fixture(autouse=True)
    def retired(self, rig):
        def rows(step):
            failing = step >= 8
            return [
                sample(n, "oom" if failing and n % 2 else "env_done", response=os.urandom(60).hex())
                for n in range(300)
            ]

        self.paths = [write_jsonl(rig.run / f"{step}.jsonl", rows(step)) for step in range(10)]
        self.before = self.numbers(rig.settle())

    @staticmethod
    def numbers(rig):
        return rig.steps(), rig.counters(), rig.rows("shifts"), rig.metric("rollout_attempt")

    @staticmethod
    def size(rig):
        rig.stop()
        return (rig.state / "index.sqlite").stat().st_size

    def test_nothing_is_dropped_by_default_or_too_soon(self, rig):
        assert len(rig.start(retention=self.DAY).wait(self.DAY).rows("samples", step=0)) == 300
        assert len(rig.start().wait(900 * self.DAY).rows("samples", step=0)) == 300

    def test_rows_go_and_the_numbers_stay(self, rig):
        size = self.size(rig)
        rig.start(retention=self.DAY).wait(2 * self.DAY)
        answer = rig.api("samples", step=0)
        assert (answer.status_code, "`retention`" in answer.json()["error"]) == (410, True)
        assert rig.get("/run", run="run").status_code == 200
        assert self.size(rig) < size / 2
        assert self.numbers(rig.start().settle()) == self.before
        assert self.before[2]

    def test_nothing_is_counted_again_and_new_rows_are(self, rig):
        rig.start(retention=self.DAY).wait(2 * self.DAY)
        write(self.paths[3], self.paths[3].read_bytes().replace(b"\n", b"\r\n"))
        assert self.numbers(rig.start(stop_reason_fallback="status").settle()) == self.before
        append(self.paths[9], lines([sample(300, "oom")]))
        assert rig.settle().counters()["oom"] == self.before[1]["oom"] + 1
        write_jsonl(self.paths[8], samples(4, "oom"))
        assert len(rig.settle().rows("samples", step=8)) == 4
        assert rig.metric("rollout_attempt") == 2


@pytest.mark.parametrize("how", [lambda path: path.write_bytes(b""), os.unlink])
def test_an_index_that_is_emptied_or_deleted_is_said_at_once(indexed, caplog, how):
    assert "start over" not in indexed.start().get("/").text
    indexed.stop()
    how(indexed.state / "index.sqlite")
    assert "counters and attempts start over" in indexed.start().get("/").text
    assert caplog.text.count("the index is empty or missing") == 1
    assert indexed.scan().counters() == {"env_done": 300}


def test_a_log_that_is_tailed_a_line_at_a_time_takes_under_150_bytes_a_row(rig):
    def size_after(steps):
        for step, index in itertools.product(steps, range(64)):
            row = sample(index, step=step, response=os.urandom(40).hex())
            append(rig.run / "log.jsonl", lines([row]))
            rig.scan()
        rig.settle().stop()
        return (rig.state / "index.sqlite").stat().st_size

    before = size_after([0])
    assert size_after(range(1, 6)) - before < 150 * 5 * 64
