import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.dumps import sample, write, write_jsonl


def command(*arguments):
    program = Path(sys.executable).with_name("rollout-exporter")
    return subprocess.run([program, "samples", *arguments], capture_output=True, text=True)


def test_it_prints_what_the_export_would(rig):
    for step in range(4):
        rows = [sample(n, "ab"[n % 2], dataset="xy"[n // 4], response=f"é {n}") for n in range(8)]
        write_jsonl(rig.run / f"{step}.jsonl", rows)
    result = command(rig.dumps, "--steps=1:2", "--reason=b", "--dataset=y", "--grep=é 7")
    assert (result.returncode, result.stderr) == (0, "")
    served = rig.settle().api("export", from_step=1, to_step=2, reason="b", dataset="y", q="é 7")
    expected = [json.loads(line) | {"url": None} for line in served.text.splitlines()]
    assert list(map(json.loads, result.stdout.splitlines())) == expected
    assert [row["step"] for row in expected] == [2, 1]


def test_it_prints_every_run_and_fails_if_a_dump_is_unreadable(tmp_path):
    write_jsonl(tmp_path / "a" / "0.jsonl", [sample(0)])
    write_jsonl(tmp_path / "b" / "eval" / "0.jsonl", [sample(0)])
    write(tmp_path / "a" / "1.jsonl.gz", b"\x1f\x8b" + b"broken" * 20)
    result = command(tmp_path)
    rows = map(json.loads, result.stdout.splitlines())
    assert [(row["run"], row["split"]) for row in rows] == [("a", "train"), ("b", "eval")]
    assert (result.returncode, "1.jsonl.gz" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--steps=3-5", "--steps 3-5: expected a whole number"), ("--run=b", "the runs are a")],
)
def test_a_wrong_flag_is_named(tmp_path, flag, message):
    write_jsonl(tmp_path / "a" / "0.jsonl", [sample(0)])
    result = command(tmp_path, flag)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
