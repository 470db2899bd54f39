"""Parquet files."""

import datetime
import decimal
import json
import random
import sys

import pyarrow as pa
import pytest

from exporter.errors import DumpError, Gone, Incomplete, Unreadable
from exporter.formats.format import Wanted
from exporter.formats.registry import format_of
from exporter.ingest.dump import read_dump
from exporter.ledger.batch import Job
from exporter.signals.extract import ReadingSettings
from exporter.trainers.custom import CustomLayout
from tests.support.dumps import sample, samples, write
from tests.support.formats import Follower, followed, parquet

WHOLE = parquet(samples(20), row_group_size=8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.parquet"


def test_a_described_layout_reads_steps_from_a_column(rig):
    rows = [{"it": n // 2, "out": {"why": "ab"[n % 2], "text": f"t{n}"}} for n in range(6)]
    write(rig.run / "all.parquet", parquet(rows))
    fields = {"step": "it", "stop_reason": "out.why", "response": "out.text"}
    rig.start(layouts=(CustomLayout(name="own", path="{run}/*.parquet", **fields),))
    assert rig.settle().settle().counters() == {"a": 3, "b": 3}
    assert rig.rows("sample", step=2, sample_index=1)[0]["response"] == "t5"


def test_every_kind_of_column_comes_out_as_json_would_hold_it(path):
    message = {"role": "tool", "content": "é", "score": [1]}
    as_json = pa.array([json.dumps(message)], pa.json_())
    columns = {
        "sample_index": [0],
        "messages": pa.ListArray.from_arrays([0, 1], as_json),
        "nested": pa.StructArray.from_arrays([as_json, pa.array([1])], ["message", "n"]),
        "metadata": pa.array([[("host", "a")]], pa.map_(pa.string(), pa.string())),
        "at": pa.array([1], pa.timestamp("ns")),
        "day": [datetime.date(2026, 1, 2)],
        "reward": [decimal.Decimal("0.25")],
        "dataset": pa.array(["math"]).dictionary_encode(),
    }
    follower = followed(write(path, parquet(pa.table(columns))))
    assert follower.table.numbers["reward"].tolist() == [0.25]
    assert follower.fetch()[0] == {
        "sample_index": 0,
        "messages": [message],
        "nested": {"message": message, "n": 1},
        "metadata": {"host": "a"},
        "at": "1970-01-01 00:00:00.000000001",
        "day": "2026-01-02",
        "reward": "0.25",
        "dataset": "math",
    }


def test_the_same_content_is_not_read_again_and_other_content_is(path):
    follower = followed(write(path, WHOLE))
    write(path, WHOLE)
    assert (follower.read(), follower.from_start) == ([], False)
    write(path, parquet(samples(2)))
    assert (follower.read(), follower.from_start) == ([0, 1], True)


def test_a_read_goes_on_inside_a_row_group(path, monkeypatch):
    monkeypatch.setattr("exporter.ingest.dump.SLICE_ROWS", 1)
    write(path, parquet(samples(600)))
    first = next(read_dump(Job(str(path), ReadingSettings())))
    follower = Follower(path)
    follower.last, follower.table = first, first.table
    assert follower.read() == list(range(256, 600))


def test_long_rows_are_decoded_a_few_at_a_time(path):
    chance = random.Random(0)
    rows = [sample(n, response=chance.randbytes(150_000).hex()) for n in range(20)]
    with format_of(str(path)).open(str(write(path, parquet(rows))), lambda: None) as file:
        assert [len(chunk.rows) for chunk in file.read(Wanted(), True)] == [4] * 5


@pytest.mark.parametrize("size", [0, 2, 4, 500, len(WHOLE) - 1])
def test_an_unfinished_file_is_incomplete(path, size):
    with pytest.raises(Incomplete, match="no footer yet"):
        followed(write(path, WHOLE[:size]))


def test_a_file_without_rows_is_an_empty_step(path):
    follower = Follower(write(path, parquet(pa.Table.from_pylist(samples(1)).slice(0, 0))))
    assert (follower.read(at_rest=True), follower.last.segments) == ([], [("train", 0, 0, 0)])


def test_damage_anywhere_is_a_dump_error(path):
    causes = set()
    for at in range(0, len(WHOLE), 41):
        try:
            followed(write(path, WHOLE[:at] + b"\xff\x7f\xff" + WHOLE[at + 3 :]))
        except DumpError as error:
            causes.add(str(error).partition(":")[0])
    assert {"damaged Parquet data", "not a Parquet file"} <= causes


def test_a_shorter_file_no_longer_has_the_later_samples(path):
    follower = followed(write(path, WHOLE))
    write(path, parquet(samples(5)))
    assert [isinstance(row, Gone) for row in follower.fetch([4, 5, 19]).values()] == [0, 1, 1]


@pytest.mark.parametrize(
    ("limit", "message"),
    [("parquet.LONGEST_ROW", "its rows are longer"), ("format.FREE_EXPANSION", "it expands")],
)
def test_a_file_beyond_a_limit_is_refused(path, monkeypatch, limit, message):
    monkeypatch.setattr(f"exporter.formats.{limit}", 1 << 20)
    packed = parquet(samples(4, response="x" * (3 << 20)), compression="zstd")
    with pytest.raises(Unreadable, match=message):
        followed(write(path, packed))


def test_the_extra_is_named_when_pyarrow_is_missing(rig, caplog, monkeypatch):
    write(rig.run / "0.parquet", WHOLE)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert rig.settle().metric("rollout_exporter_unreadable_files") == 1
    assert "pip install '.[parquet]'" in caplog.text
