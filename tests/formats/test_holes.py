"""Stretches of NUL bytes, which NFS shows where another host's write has not arrived."""

import os
import time

import pytest

from tests.support.dumps import append, lines, sample, samples, write
from tests.support.formats import Follower, followed

TEXT = lines(samples(80))
HOLED = TEXT[:8000] + bytes(600) + TEXT[8600:]
BAD_ROW = f"line {TEXT[:8000].count(10) + 1}: it has a stretch of NUL bytes"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.jsonl"


@pytest.mark.parametrize("is_settled", [False, True])
def test_a_hole_that_is_filled_later_is_no_resume_and_each_row_counts_once(rig, is_settled):
    path = write(rig.run / "0.jsonl", HOLED)
    (rig.settle if is_settled else rig.scan)()
    assert rig.column("samples")[0] < 80
    with path.open("r+b") as file:
        file.write(TEXT)
    assert (rig.settle().counters(), rig.column("attempt")) == ({"env_done": 80}, {0: 1})
    assert (rig.column("samples"), rig.metric("rollout_exporter_bad_rows_total")) == ({0: 80}, 0)


def test_a_hole_that_stays_is_one_bad_row_and_its_step_settles(rig):
    path = write(rig.run / "0.jsonl", HOLED)
    assert rig.settle().metric("rollout_exporter_bad_rows_total") == 0
    os.utime(path, (time.time() - 301,) * 2)
    assert rig.settle().settle().metric("rollout_exporter_bad_rows_total") == 1
    assert rig.counters() == {"env_done": 80 - TEXT[8000:8600].count(10) - 1}


def test_a_hole_is_no_bad_row_until_the_file_has_been_at_rest(path):
    follower = followed(write(path, HOLED))
    time.sleep(0.03)
    follower.read()
    assert (follower.bad_rows, follower.last.unsure) == ([], True)
    os.utime(path, (time.time() - 301,) * 2)
    time.sleep(0.03)
    for expected in ([BAD_ROW], []):
        assert (follower.read(), follower.bad_rows, follower.last.unsure) == ([], expected, False)
    write(path, TEXT)
    assert (follower.read(), follower.from_start) == (list(range(80)), True)


def test_a_hole_at_the_end_is_looked_at_again(path):
    follower = Follower(write(path, TEXT[:-50] + bytes(50)))
    time.sleep(0.03)
    assert (len(follower.read()), follower.last.torn, follower.last.unsure) == (79, True, True)
    write(path, TEXT)
    assert (follower.read(), follower.from_start) == ([79], False)


def test_a_single_look_reports_the_hole_at_once(path):
    follower = Follower(write(path, HOLED))
    follower.read(at_rest=True)
    assert follower.bad_rows == [BAD_ROW]


@pytest.mark.parametrize("filled", [600, 10])
def test_a_filled_hole_is_noticed_between_the_blocks_that_are_compared(path, monkeypatch, filled):
    monkeypatch.setattr("exporter.formats.checksums.BLOCK", 1000)
    monkeypatch.setattr("exporter.formats.checksums.SPOT_CHECKS", 2)
    follower = followed(write(path, HOLED))
    append(path, lines([sample(80)]))
    assert (follower.read(), follower.from_start) == ([80], False)
    mended = HOLED[: 8600 - filled] + TEXT[8600 - filled :]
    write(path, mended + lines([sample(80), sample(81)]))
    follower.read()
    assert follower.from_start


@pytest.mark.parametrize("ending", [b"\n", b""])
@pytest.mark.parametrize("field", ["response", "unread"])
def test_a_hole_inside_a_string_makes_no_sample(path, field, ending):
    row = lines([sample(1) | {field: "x" * 3000}]).replace(b"x" * 3000, b"x" + bytes(2999))
    assert Follower(write(path, lines(samples(1)) + row[:-1] + ending)).read() == [0]


def test_holes_beyond_the_limit_are_bad_rows_at_once(path, monkeypatch):
    monkeypatch.setattr("exporter.formats.jsonl.MOST_HOLES", 1)
    follower = followed(write(path, HOLED + b"\0\0\n"))
    assert [bad_row.partition(": ")[2] for bad_row in follower.bad_rows] == [BAD_ROW[9:]]
