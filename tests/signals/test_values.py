"""A value is read as its writer meant it, or else it is named as unusable."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.dumps import sample, write_jsonl, write_pt

READABLE = [
    *([1.0], "True", "true", "tensor(1.)", "tensor([1.], device='cuda:0', grad_fn=<Add>)"),
    *("np.float32(1.0)", "array([[1.]], dtype=float32)", "[1.0]", {"score": [1]}, " 1 "),
]


@pytest.mark.parametrize(("write", "name"), [(write_jsonl, "0.jsonl"), (write_pt, "0.pt")])
def test_rewards_as_programs_print_them(rig, write, name):
    rewards = [*READABLE, "False", None, "nan", "None", float("nan"), [], {"format": 1}]
    write(rig.run / name, [sample(n, reward=reward) for n, reward in enumerate(rewards)])
    found = [row["reward"] for row in rig.scan().rows("samples", step=0)]
    assert found == [1] * len(READABLE) + [0] + [None] * 6
    assert rig.context.problems() == []


@pytest.mark.parametrize(
    ("field", "value", "shown"),
    [
        ("reward", [0.2, 0.5], "[0.2, 0.5]"),
        ("reward", "tensor([1., 0.])", "tensor([1., 0.])"),
        ("response_length", "long", "long"),
        ("stop_reason", {"type": "length"}, "length"),
    ],
)
def test_a_value_that_cannot_be_used_is_named(rig, field, value, shown):
    write_jsonl(rig.run / "0.jsonl", [sample(0), sample(1, metadata={}, **{field: value})])
    (problem,) = rig.settle().context.problems()
    assert f"`{field}`" in problem.cause
    assert shown in problem.cause
    assert shown in rig.get("/").text


def test_steps_that_turn_into_names(rig):
    steps = [16, "step_17", "global_step-18", "Step 19", "20", "tensor(21)", "epoch_1_step_2"]
    write_jsonl(rig.run / "log.jsonl", [sample(n, step=step) for n, step in enumerate(steps)])
    assert rig.settle().column("samples") == dict.fromkeys(range(16, 22), 1)
    assert "line 7: it has no valid step" in rig.context.problems()[0].cause


def test_a_parquet_map_that_repeats_a_key_keeps_the_last_value(rig):
    metadata = pa.array([[("host", "a"), ("host", "b")]], pa.map_(pa.string(), pa.string()))
    rig.run.mkdir()
    table = pa.table({"sample_index": [0], "reward": [1.0], "metadata": metadata})
    parquet.write_table(table, rig.run / "step_0.parquet")
    assert rig.scan().rows("sample", step=0, sample_index=0)[0]["metadata"] == {"host": "b"}
