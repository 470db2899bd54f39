"""What a name says about a file, and which files are named as not read."""

import json
from pathlib import PurePath

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from exporter.trainers.custom import CustomLayout
from exporter.trainers.discovery import may_be_dump
from exporter.trainers.places import Place, last_number_in_name, usual_place
from tests.support.dumps import sample, samples, write, write_jsonl, write_pt


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("10_rank0.jsonl", 10),
        ("10_rank3.pt", 10),
        ("rank_3-10.jsonl", 10),
        ("eval_10_worker2.jsonl.gz", 10),
        ("step10-shard-00001-of-00004.jsonl", 10),
        ("rank3.jsonl", None),
        ("shard_01.jsonl", None),
        ("log.jsonl.1", None),
        ("log.jsonl.1.gz", None),
        ("log.jsonl-20261225", None),
        ("log.jsonl.2026-12-25_10", None),
        ("log-2026-12-25.jsonl", None),
    ],
)
def test_ranks_shards_and_dates_are_no_steps(name, step):
    place = usual_place(PurePath("/run", name))
    assert (place.folder, place.step, last_number_in_name(name)) == (PurePath("/run"), step, step)
    assert may_be_dump(name, "run")


def test_the_step_of_a_rank_may_be_in_its_folder():
    assert usual_place(PurePath("/run/step_4/rank1.jsonl")) == Place(PurePath("/run"), None, 4)


@pytest.mark.parametrize(
    "name",
    ["rank3.pt", "model_10_rank3.pt", "optim_step10_rank0.pt", "12.jsonl.1", "log.jsonl.bak"],
)
def test_checkpoints_and_copies_are_never_opened(name):
    assert not may_be_dump(name, "run")


@pytest.mark.parametrize("name", ["x_{:06}.jsonl", "rollouts_{:06}.jsonl", "log.{}.jsonl"])
def test_the_rows_of_a_shard_give_their_own_step(rig, name):
    for shard, steps in enumerate([(10, 10), (11, 12)]):
        rows = [sample(2 * shard + n, step=step) for n, step in enumerate(steps)]
        write_jsonl(rig.run / name.format(shard), rows)
    assert rig.settle().column("samples") == {10: 2, 11: 1, 12: 1}


def test_a_padded_number_is_the_step_of_rows_that_have_none(rig):
    write_jsonl(rig.run / "rollouts_000012.jsonl", samples(2))
    assert rig.settle().column("samples") == {12: 2}


def test_an_empty_dump_stays_with_its_policy(rig):
    for policy in ("solver", "eval_judge"):
        rows = samples(2, trainer_model_id=policy.removeprefix("eval_"))
        write_pt(rig.run / "rollout_data" / f"{policy}_0.pt", rows)
    write_pt(rig.run / "rollout_data" / "solver_1.pt", [])
    judge, solver = rig.settle().runs()
    assert rig.column("samples", run=solver) == {0: 2, 1: 0}
    assert rig.column("samples", run=judge, split="eval") == {0: 2}


def write_document(path, value):
    return write(path, json.dumps(value, indent=2).encode())


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def test_summaries_and_data_sets_never_become_runs(rig):
    write_document(rig.run / "eval_100.json", {"reward": 0.5, "status": "done"})
    write_document(rig.run / "step_5" / "result.json", {"reward": 0.5})
    write_parquet(rig.run / "0000.parquet", [{"prompt": "q", "response": "a"}] * 3)
    assert rig.settle().runs() == []


METRICS = {"reward": 1.0, "loss": 2.0, "lr": 1e-6}
AREAL_ROW = {"task_id": 10, "sample_idx": 0, "seqlen": 9, "reward": 1.0, "completion": "a"}


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("ckpt/global_step_5/metrics.jsonl", [METRICS], "metrics log"),
        ("ckpt/global_step_5/log.jsonl", [METRICS] * 4, "metrics log"),
        ("step_5/metrics.jsonl", [{"reward": 1.0, "actor/kl": 0.1}] * 4, "metrics log"),
        ("logs/4412.jsonl", [METRICS | {"step": n} for n in range(4)], "metrics log"),
        ("logs/4412.jsonl", [{"ts": 1, "status": "ok", "msg": "m"}] * 4, "no known layout"),
        ("rollout_old/3/10.jsonl", [AREAL_ROW] * 2, "`rollout/<version>`"),
        ("picked/10.jsonl", [AREAL_ROW] * 2, "`rollout/<version>`"),
    ],
)
def test_a_number_in_its_path_does_not_make_a_file_a_dump(rig, caplog, name, rows, cause):
    path = write_jsonl(rig.run / name, rows)
    assert rig.settle().runs() == []
    (message,) = caplog.messages
    assert (message.startswith(f"{path}: not read"), cause in message) == (True, True)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("10.jsonl", [{"reward": 1.0}]),
        ("10.jsonl", [{"reward": 1.0, "reward/format": 0.5}]),
        ("10.jsonl", [{"reward": 1.0, "loss": 0.5}] * 2),
        ("10.jsonl", [{"status": "truncated"}]),
        ("10.jsonl", [{"status": "truncated", "ts": 1, "prompt": "q"}]),
        ("10.jsonl", [{"reward": 1.0, "ts": 1}]),
        ("10.jsonl", [AREAL_ROW, AREAL_ROW | {"task_id": 11}]),
        ("step_10/rollouts.jsonl", [METRICS] * 2),
        ("step_10/metrics.jsonl", [METRICS | {"response": "a"}]),
    ],
)
def test_sparse_samples_with_a_step_in_their_path_are_a_dump(rig, name, rows):
    write_jsonl(rig.run / name, rows)
    assert rig.settle().column("samples") == {10: len(rows)}


@pytest.mark.parametrize("name", ["logs/gen_00001.parquet", "completions/first.parquet"])
def test_a_renamed_file_of_trl_is_named_and_can_be_described(rig, caplog, name):
    row = {"step": 1, "prompt": "q", "completion": "a", "exact": 1.0, "advantage": 0.0}
    path = write_parquet(rig.run / name, [row] * 2)
    assert rig.settle().runs() == []
    (message,) = caplog.messages
    assert (message.startswith(f"{path}: not read"), "`layouts`" in message) == (True, True)
    layout = CustomLayout(name="mine", path="{run}/" + name, reward="exact")
    assert rig.start(layouts=(layout,)).settle().column("reward_mean") == {1: 1}


@pytest.mark.parametrize(
    "name", ["train-00000-of-00004.parquet", "gsm8k_00001.parquet", "config.json", "results.json"]
)
def test_data_sets_and_settings_are_never_opened(name):
    assert not may_be_dump(name, "run")


def test_rows_that_may_be_miles_conversations_are_named(rig, caplog):
    row = {"sample_index": 0, "group_index": 0, "status": "", "reward": 1, "prompt": "q"}
    write_jsonl(rig.run / "trajectories" / "0.jsonl", [row | {"messages": []}])
    assert rig.settle().runs() == []
    assert "taken for the conversations of a miles dump" in caplog.text


def test_a_described_file_with_no_step_is_step_0(rig):
    write_parquet(rig.run / "eval" / "scores.parquet", [{"points": 1.0}, {"points": 0.0}])
    layout = CustomLayout(name="once", path="{run}/{split}/scores.parquet", reward="points")
    assert rig.start(layouts=(layout,)).settle().column("reward_mean", split="eval") == {0: 0.5}
