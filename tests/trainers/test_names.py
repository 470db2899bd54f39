"""What a name says about a file, and which files are named as not read."""

import json
import subprocess
from pathlib import PurePath

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from exporter.config import load_config
from exporter.trainers.custom import CustomLayout
from exporter.trainers.discovery import may_be_dump
from exporter.trainers.places import Place, last_number_in_name, usual_place
from tests.support.dumps import sample, samples, write, write_jsonl, write_pt
from tests.support.tools import REPO, require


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


class TestToolsThatAreNotSupported:
    """Each is named, and the manual's advice for it works."""

    MANUAL = (REPO / "docs" / "trainers.md").read_text().partition("## Files that are not read")[2]

    def block(self, kind):
        (block,) = (b for b in self.MANUAL.split("```")[1::2] if b.startswith(kind))
        return block.partition("\n")[2]

    def named(self, rig, caplog, path, tool):
        assert rig.settle().runs() == []
        (record,) = caplog.records
        assert (str(path) in record.message, tool in record.message) == (True, True)

    def describe(self, rig, tmp_path):
        config = load_config(write(tmp_path / "config.yml", self.block("yaml").encode()))
        return rig.start(layouts=config.layouts).settle()

    def convert(self, folder, tool, given=None):
        require("jq")
        (command,) = (c for c in self.block("sh").split("\n\n") if c.startswith(f"# {tool}"))
        stand_in = f"inspect() {{ echo '{json.dumps(given)}'; }}\n"
        subprocess.run(["sh", "-ec", stand_in + command], cwd=folder, check=True)

    def test_harbor(self, rig, caplog, tmp_path):
        summary = write_document(rig.run / "result.json", {"n_total_trials": 2})
        timeout = {"exception_type": "AgentTimeoutError", "exception_message": "900 s"}
        for name, reward, error in (("sort__aB3dE9x", 1, None), ("sort__zZ3dE9x", 0, timeout)):
            trial = {"trial_name": name, "task_name": "sort", "exception_info": error}
            trial["verifier_result"] = {"rewards": {"reward": reward}}
            write_document(rig.run / name / "result.json", trial)
            write_jsonl(rig.run / name / "agent" / "0.jsonl", samples(2))
        self.named(rig, caplog, summary, "Harbor")
        rows = self.describe(rig, tmp_path).rows("samples", step=0)
        assert [(row["reward"], row["error"]) for row in rows] == [
            (1, None),
            (0, "AgentTimeoutError: 900 s"),
        ]

    def test_harbor_trials_without_their_summary_are_named_once(self, rig, caplog, tmp_path):
        for n in range(5):
            trial = {"trial_name": f"t{n}", "verifier_result": {"rewards": {"reward": 1}}}
            write_document(rig.run / f"sort__aB3dE9{n}" / "result.json", trial)
        (rig.run / "sort__running").mkdir()
        self.named(rig, caplog, rig.run / "sort__aB3dE9", "Harbor")
        assert self.describe(rig, tmp_path).column("samples") == {0: 5}

    def test_terminal_bench(self, rig, caplog, tmp_path):
        trial = {"trial_name": "a.1-of-1", "task_id": "a", "is_resolved": True}
        path = rig.run / "a" / "a.1-of-1.run" / "results.json"
        write_document(path, trial | {"failure_mode": "agent_timeout"})
        self.named(rig, caplog, path, "terminal-bench")
        (got,) = self.describe(rig, tmp_path).rows("samples", step=0)
        assert (got["reward"], got["stop_reason"]) == (1, "agent_timeout")

    @pytest.mark.parametrize("log_id", ["abc", "aB3dE9xaB3dE9xaB3dE9xZ"])
    def test_inspect_logs_in_json(self, rig, caplog, log_id):
        path = rig.run / f"2026-12-25T10-00-00+00-00_sums_{log_id}.json"
        write_document(path, {"version": 2, "status": "success", "eval": {}, "samples": []})
        write_document(rig.run / "2026-12-25T10-00-00_my_config.json", {"lr": 0.1})
        self.named(rig, caplog, path, "Inspect")

    def test_art(self, rig, caplog, tmp_path):
        model = rig.dumps / ".art" / "sums" / "models" / "tiny"
        row = {"group_index": 3, "reward": 1.0, "messages": [{"role": "assistant", "content": "5"}]}
        path = write_parquet(model / "trajectories" / "val" / "0007.parquet", [row])
        self.named(rig, caplog, path, "ART")
        (run,) = self.describe(rig, tmp_path).runs()
        (got,) = rig.rows("samples", run=run, split="eval", step=7)
        assert (got["group_index"], got["reward"], got["preview"]) == (3, 1, "5")

    def test_roll(self, rig, caplog):
        columns = {"id": ["q1", "q1"], "responses": ["5", "6"], "scores": [1.0, 0.0]}
        path = write_jsonl(rig.run / "rollout_dump_data.step_3.jsonl", [columns])
        self.named(rig, caplog, path, "ROLL")
        self.convert(rig.run, "ROLL")
        rows = rig.settle().rows("samples", step=3)
        assert [(row["group_id"], row["reward"]) for row in rows] == [("q1", 1), ("q1", 0)]

    def test_inspect(self, rig, caplog):
        path = write(rig.run / "2026-12-25T10-00-00+00-00_sums_aB3.eval", b"PK\x03\x04")
        self.named(rig, caplog, path, "Inspect")
        scored = [
            {"id": "q7", "scores": {"match": {"value": "C"}}, "messages": []},
            {"id": "q7", "scores": {"match": {"value": 0.25}}, "limit": {"type": "message"}},
        ]
        self.convert(rig.run, "Inspect", {"samples": scored})
        rows = rig.settle().rows("samples", split="eval", step=0)
        assert [(row["stop_reason"], row["reward"]) for row in rows] == [
            ("completed", 1),
            ("message", 0.25),
        ]
