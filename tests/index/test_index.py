import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from exporter.errors import StartupError
from tests.support.dumps import append, lines, sample, samples, write_jsonl, write_pt

FIXTURES = Path(__file__).parents[1] / "data" / "index"


def execute(rig, statement):
    with closing(sqlite3.connect(rig.state / "index.sqlite", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def indexed(rig):
    write_pt(rig.run / "0.pt", samples(300))
    rig.scan().stop()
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
    path = write_jsonl(rig.run / "0.jsonl", samples(500))
    for index in range(500, 520):
        append(path, lines([sample(index, f"r{index % 2}")]))
        rig.scan()
    assert [row["sample_index"] for row in rig.rows("samples", step=0, limit=999)] == list(
        range(520)
    )
    rig.stop()
    assert execute(rig, "SELECT count(*) FROM samples") == [(2,)]


@pytest.mark.parametrize("version", [1])
def test_an_index_of_each_released_format_opens_whole(rig, version):
    """A fixture is never made again: it stands for what users have on disk."""
    fixture = FIXTURES / f"v{version}"
    recorded = json.loads((fixture / "answers.json").read_text())
    rig.state.mkdir()
    shutil.copy(fixture / "index.sqlite", rig.state)
    shutil.copytree(fixture / "dumps", rig.dumps, dirs_exist_ok=True)
    for table in ("runs", "files"):
        execute(rig, f"UPDATE {table} SET record = replace(record, '/dumps', '{rig.dumps}')")

    rig.start().scan()
    for path, rows in recorded["api"].items():
        for got, wanted in zip(rig.get(path).json()["rows"], rows, strict=True):
            assert got.items() >= wanted.items(), path
    assert (
        rig.scrape().by("reason", "rollout_stop_reason_total", run="run", split="train")
        == recorded["counters"]
    )
    append(rig.dumps / "log" / "log.jsonl", lines([sample(9, step=1)]))
    assert rig.settle().counters(run="log") == {"env_done": 5}
