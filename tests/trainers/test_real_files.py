"""Files that the real tools wrote, against counts that use none of the exporter's code."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.dumps import write_jsonl
from tests.support.tools import REPO

WRITTEN = Path(__file__).parents[1] / "data" / "written"
TRL = WRITTEN / "trl-1.20.0"
AREAL = REPO.parent / "shared" / "dumps" / "public-areal"


def trl_steps():
    tables = (pq.read_table(path).to_pylist() for path in sorted(TRL.glob("completions/*")))
    return {rows[0]["step"]: rows for rows in tables}


def total(row, weights):
    terms = [row[name] * weight for name, weight in weights.items() if not math.isnan(row[name])]
    return sum(terms) if terms else None


@pytest.mark.parametrize(
    ("columns", "weights"),
    [
        ((), {"short": 1, "judge": 1}),
        (("judge",), {"judge": 1}),
        ({"short": 0.25, "judge": 2.0}, {"short": 0.25, "judge": 2}),
    ],
)
def test_trl(rig, columns, weights):
    rig.start(f"run={TRL}", reward_columns=columns).settle()
    assert list(rig.steps()) == [3, 20, 21, 31]
    for step, rows in trl_steps().items():
        got = rig.rows("samples", step=step)
        assert [row["reward"] for row in got] == [total(row, weights) for row in rows]
        assert [row["group_index"] for row in got] == [n // 4 for n in range(16)]
        replies = [row["completion"][0]["content"] for row in rows]
        assert [row["characters"] for row in got] == list(map(len, replies))
        shown = rig.rows("messages", step=step, sample_index=15)
        assert [m["content"] for m in shown] == [rows[15]["prompt"][0]["content"], replies[15]]


def test_trl_converted_to_jsonl_reads_the_same(rig):
    shutil.copytree(TRL, rig.dumps / "parquet")
    for step, rows in trl_steps().items():
        write_jsonl(rig.run / "completions" / f"completions_{step:05}.jsonl", rows)
    write_jsonl(
        rig.dumps / "joined" / "completions.jsonl",
        [row for rows in trl_steps().values() for row in rows],
    )
    rig.settle()
    for key in ("samples", "reward_mean", "flat_group_ratio"):
        assert rig.column(key) == rig.column(key, run="joined") == rig.column(key, run="parquet")


def test_a_generation_batch_that_trl_logs_again_counts_once(rig, caplog):
    table = pq.read_table(TRL / "completions" / "completions_00020.parquet")
    folder = shutil.copytree(TRL, rig.run) / "completions"
    (folder / "completions_00021.parquet").unlink()
    for step in (21, 25):
        pq.write_table(
            table.set_column(0, "step", [[step] * 16]), folder / f"completions_{step:05}.parquet"
        )
        rig.settle()
    assert rig.column("samples") == {3: 16, 20: 16, 31: 16}
    assert (rig.counters(), ".parquet" in caplog.text) == ({"unknown": 48}, False)


def test_verifiers(rig):
    path = WRITTEN / "verifiers-0.4.0" / "calc" / "traces.jsonl"
    episodes = [json.loads(line) for line in path.read_bytes().splitlines()]
    got = rig.start(f"run={path.parent}").settle().rows("samples", split="eval", step=0)
    pairs = ["completed", "truncated", "truncated", "failed", "failed", "failed"]
    assert [row["status"] for row in got] == [status for status in pairs for _ in range(2)]
    assert [row["group_index"] for row in got] == [n // 2 for n in range(12)]
    for row, episode in zip(got, episodes, strict=True):
        (trace,) = episode["traces"]
        scores = [part["score"] * part["weight"] for part in trace["rewards"].values() if part]
        errors = [f"{error['type']}: {error['message']}" for error in trace["errors"]]
        assert row["reward"] == (sum(scores) if scores else None)
        assert row["error"] == (errors[-1] if errors else None)
        assert row["stop_reason"] == trace["stop_condition"]
        assert row["turns"] == Counter(node["sampled"] for node in trace["nodes"])[True]
        assert row["response_length"] == trace["num_output_tokens"]
        assert (row["task"], row["sample_id"]) == (episode["task"]["key"], episode["id"])


def test_areal(rig):
    if not AREAL.exists():
        pytest.skip(f"the public files are not in {AREAL}")
    paths = list(AREAL.rglob("*.jsonl"))
    rows = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    run = str(paths[0].parents[2].relative_to(AREAL))
    assert rig.start(AREAL).settle().runs() == [run]
    got = rig.rows("samples", run=run, step=0)
    assert sorted((r["group_index"], r["response_length"], r["reward"]) for r in got) == sorted(
        (r["task_id"], r["seqlen"] - r["prompt_len"], r["reward"]) for r in rows
    )
    assert len({row["task"] for row in got}) == len({row["prompt"] for row in rows}) == 3
    assert all(rig.get(row["url"]).status_code == 200 for row in got)
