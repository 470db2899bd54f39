"""Each trainer's files, through the metrics, the API and the pages."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from exporter.config import load_config
from tests.support.dumps import append, lines, write, write_jsonl
from tests.support.rig import Rig
from tests.support.tools import REPO

TRAINERS = Path(__file__).parents[1] / "data" / "trainers"
PUBLIC = REPO.parent / "shared" / "dumps" / "public"
COLUMNS = ("label", "group_index", "stop_reason", "status", "turns", "reward", "dataset")

RELAX_ROW = {"rollout_id": 0, "sample_index": 0, "agent_turns": 1}

EXPECTED = {
    ("verl", "train", 12): [
        ("0", 0, "unknown", "unknown", 1, 1.0, None),
        ("1", 1, "max_turns", "unknown", 4, 0.0, None),
        ("0 #2", 0, "unknown", "unknown", 1, 1.0, None),
        ("3", 0, "unknown", "unknown", 1, 0.0, None),
    ],
    ("verl", "eval", 10): [
        ("0", 0, "unknown", "unknown", 1, 1.0, None),
        ("1", 1, "unknown", "unknown", 1, 0.5, None),
        ("2", 0, "unknown", "unknown", 1, 0.0, None),
    ],
    ("skyrl", "eval", 20): [
        ("0", None, "stop", "unknown", 1, 1.0, "aime"),
        ("1", None, "length", "unknown", 1, 0.0, "aime"),
        ("2", None, "unknown", "unknown", 1, 0.75, "gsm8k"),
    ],
    ("verifiers/outputs/evals/sums--tiny/ab12", "eval", 0): [
        ("0", 4, "no_tools_called", "completed", 3, 1.0, "sums"),
        ("1", 4, "max_turns_reached", "truncated", 5, 0.0, "sums"),
        ("2", 9, "has_error", "failed", 0, 0.0, "sums"),
    ],
    # Made-up episodes, saved by `write_episode` of verifiers 0.4.0.
    ("verifiers/outputs/sums--tiny--null--c3d4", "eval", 0): [
        ("0", 0, "agent_completed", "completed", 2, 1.0, "sums"),
        ("1", 1, "agent_completed", "truncated", 1, 0.0, "sums"),
        ("2", 0, "max_turns", "truncated", 1, 0.0, "sums"),
        ("3", 1, "SandboxError", "failed", 1, None, "sums"),
    ],
    ("prime-rl-0.6", "train", 3): [
        ("0", 0, "done", "completed", 1, 1.0, "math"),
        ("1", 0, "done", "truncated", 1, 0.0, "math"),
    ],
    ("prime-rl-0.6", "eval", 3): [
        ("0", 0, "done", "completed", 1, 1.0, "code"),
        ("1", 1, "done", "completed", 1, 0.0, "math"),
    ],
    ("prime-rl-0.7", "train", 1): [
        ("0", 0, "agent_completed", "completed", 2, 1.5, None),
        ("1", 0, "agent_completed", "failed", 0, None, None),
    ],
    ("prime-rl-0.7", "train", 2): [
        ("0", 0, "agent_completed", "completed", 1, 0.5, "math"),
        ("0 #2", 0, "max_turns", "truncated", 1, 0.0, "math"),
        ("2", 1, "SandboxError", "failed", 1, None, "math"),
    ],
    ("prime-rl-stream", "train", 7): [
        ("0", 0, "agent_completed", "completed", 1, 1.0, "math"),
        ("1", 0, "TimeoutError", "failed", 1, None, "math"),
        ("2", 1, "max_turns", "truncated", 1, 0.0, "math"),
    ],
    ("prime-rl-stream", "train", 8): [("0", 0, "agent_completed", "completed", 1, 1.0, "math")],
    ("prime-rl-stream", "eval", 5): [("0", 0, "agent_completed", "completed", 1, 0.5, "math")],
    ("trl", "train", 10): [
        ("0", 0, "stop", "unknown", 1, 1.5, None),
        ("1", 0, "length", "unknown", 1, 0.0, None),
        ("2", 1, "stop", "unknown", 1, None, None),
        ("3", 2, "stop", "unknown", 1, 1.0, None),
    ],
    ("tinker", "train", 3): [
        ("0", 0, "tool_stopped", "completed", 2, 1.0, "math"),
        ("1", 0, "max_tokens", "truncated", 1, 0.0, "math"),
        ("2", 1, "parse_error", "failed", 1, -0.1, "math"),
        ("3", 1, "unknown", "unknown", 1, 1.0, "math"),
    ],
    ("nemo-rl/exp_001", "train", 1): [
        ("0", 0, "unknown", "unknown", 1, 1.0, "sums"),
        ("1", 0, "unknown", "unknown", 2, 0.0, "sums"),
        ("2", 1, "unknown", "unknown", 1, 1.0, "sums"),
        ("3", 2, "unknown", "unknown", 1, 1.0, "sums"),
    ],
    ("nemo-rl/exp_001", "eval", 0): [
        ("0", 0, "unknown", "unknown", 1, 1.0, None),
        ("1", 0, "unknown", "unknown", 1, 0.0, None),
    ],
    ("areal", "train", 7): [
        ("41000", 41, "unknown", "unknown", 1, 1.0, None),
        ("41001", 41, "unknown", "unknown", 2, 0.0, None),
        ("42000", 42, "unknown", "unknown", 1, 1.0, None),
    ],
    ("areal", "eval", 7): [("0", 0, "unknown", "unknown", 1, 0.5, None)],
    ("rllm", "train", 4): [
        ("0", 0, "env_done", "completed", 2, 1.0, "math"),
        ("0 #2", 0, "env_done", "completed", 1, 0.5, "math"),
        ("2", 0, "max_turns_exceeded", "truncated", 1, 0.0, "math"),
        ("3", 1, "error", "failed", 1, None, "math"),
    ],
    ("rllm", "eval", 4): [("0", 0, "unknown", "unknown", 1, 1.0, "math")],
}


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("trainers"))
    yield rig.start(TRAINERS).settle()
    rig.stop()


@pytest.mark.parametrize(("run", "split", "step"), EXPECTED)
def test_a_step_in_the_api_the_metrics_and_the_pages(trainers, run, split, step):
    at, expected = {"run": run, "split": split, "step": step}, EXPECTED[run, split, step]
    rows, scrape = trainers.rows("samples", **at), trainers.scrape()
    assert [tuple(row[column] for column in COLUMNS) for row in rows] == expected
    reasons = scrape.by("reason", "rollout_step_stop_reason_total", **at)
    assert reasons == Counter(each[2] for each in expected)
    assert run.startswith(scrape.select("rollout_run_info", run=run)[0].labels["trainer"])
    assert trainers.get("/run", **at).status_code == trainers.get("/step", **at).status_code == 200
    for position, row in enumerate(rows):
        page = trainers.get(row["url"])
        assert page.status_code == 200
        if row["status"] != "failed" and run != "tinker":
            assert f"reply {position}" in page.text
            assert f"reply {position}" in row["preview"]
        assert "judge says" not in page.text


def test_the_files_beside_the_dumps_are_passed_over_quietly(rig, caplog):
    assert rig.start(TRAINERS).settle().runs() == sorted({run for run, _, _ in EXPECTED})
    assert "not read" not in caplog.text


@pytest.mark.parametrize(
    ("run", "step", "column", "expected"),
    [
        ("tinker", 3, "response_length", [9, 4, 4, 4]),
        ("tinker", 3, "sample_id", ["0/0", "0/1", "1/0", "1/1"]),
        ("nemo-rl/exp_001", 1, "response_length", [2, 3, 1, 1]),
        ("nemo-rl/exp_001", 1, "trained", [True, False, True, True]),
        ("areal", 7, "response_length", [20, 20, 20]),
        ("trl", 10, "characters", [7, 7, 7, 7]),
        ("rllm", 4, "characters", [len("Let me see.reply 0"), 7, 7, None]),
        ("rllm", 4, "task", ["0a1b2c3d"] * 4),
        ("rllm", 4, "group_id", ["t81", "t81", "t81", "t82"]),
        ("rllm", 4, "error", [None, None, None, "KeyError: no such tool"]),
        ("prime-rl-stream", 7, "sample_id", ["e0", "e2", "e3"]),
        ("prime-rl-stream", 7, "task", ["k-g0", "k-g0", "k-g2"]),
        ("prime-rl-stream", 7, "error", [None, "TimeoutError: no sandbox in 600 s", None]),
    ],
)
def test_lengths_ids_masks_and_errors(trainers, run, step, column, expected):
    assert [row[column] for row in trainers.rows("samples", run=run, step=step)] == expected


@pytest.mark.parametrize(
    ("run", "step", "index", "roles"),
    [
        ("nemo-rl/exp_001", 1, 1, "user assistant environment assistant environment"),
        ("areal", 7, 41001, "user assistant environment assistant"),
        ("rllm", 4, 0, "user assistant user assistant"),
    ],
)
def test_conversations(trainers, run, step, index, roles):
    messages = trainers.rows("messages", run=run, step=step, sample_index=index)
    assert [message["role"] for message in messages] == roles.split()


def test_the_evals_of_a_tinker_step_are_datasets_with_groups_of_their_own(trainers):
    at = {"run": "tinker", "split": "eval", "step": 3}
    rows = trainers.rows("samples", **at)
    assert [(row["dataset"], row["reward"]) for row in rows] == [("aime", 0.0), ("gsm8k", 1.0)]
    assert len(trainers.rows("groups", **at)) == 2


@pytest.mark.parametrize("model", ["math-python--gpt-5-nano", "wordle--qwen3-30b"])
def test_real_files_of_verifiers_against_a_count_of_our_own(rig, model):
    if not PUBLIC.exists():
        pytest.skip(f"the public files are not in {PUBLIC}")
    (path,) = (PUBLIC / "outputs" / "evals" / model).glob("*/results.jsonl")
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    turns = [[m["role"] for m in row["completion"]].count("assistant") for row in rows]
    # Wordle has one prompt for all its words, so the answer is part of the question.
    questions = [(row["prompt"], row["answer"]) for row in rows]
    groups = [questions.index(question) for question in questions]
    assert Counter(groups) == dict.fromkeys(range(5), 3)
    at = {"run": str(path.parent.relative_to(PUBLIC)), "split": "eval", "step": 0}

    got = rig.start(PUBLIC).settle().rows("samples", **at)
    assert [(r["group_index"], r["turns"], r["reward"]) for r in got] == list(
        zip(groups, turns, [r["reward"] for r in rows], strict=True)
    )
    assert {g["group_index"]: g["samples"] for g in rig.rows("groups", **at)} == Counter(groups)
    assert rig.metric("rollout_step_turns", quantile=0.9, **at) == np.percentile(turns, 90)
    for index, row in enumerate(rows):
        recorded, shown = (
            row["prompt"] + row["completion"],
            rig.rows("messages", sample_index=index, **at),
        )
        assert [(m["role"], m["content"], len(m["tool_calls"] or ())) for m in shown] == [
            (m["role"], m.get("content"), len(m.get("tool_calls") or ())) for m in recorded
        ]
        assert rig.get(got[index]["url"]).status_code == 200


def test_traces_of_verifiers_are_followed_from_an_empty_file(rig):
    (saved,) = TRAINERS.glob("verifiers/outputs/*/traces.jsonl")
    path = write(rig.dumps / "sums" / "traces.jsonl", b"")
    assert rig.start().settle().runs() == []
    append(path, saved.read_bytes())
    at = {"run": "sums", "split": "eval", "step": 0}
    assert [r["response_length"] for r in rig.settle().rows("samples", **at)] == [40, 20, 20, None]
    call = rig.rows("messages", sample_index=0, **at)[1]
    assert (call["reasoning"], len(call["tool_calls"])) == ("Use the tool.", 1)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("episodes.jsonl", {}),
        ("iteration-3/all/traces.jsonl", {}),
        ("traces.jsonl", {"run": {"type": "train"}}),
    ],
)
def test_episodes_of_no_known_step_are_named_and_not_read(rig, caplog, name, more):
    path = write_jsonl(rig.dumps / "run" / name, [{"id": "e", "ok": False, "traces": [], **more}])
    assert rig.start().settle().runs() == []
    assert str(path) in caplog.text
    assert "fit no known layout" in caplog.text


def test_a_file_that_moves_the_samples_of_a_step_retires_old_links(rig):
    folder = rig.run / "dumped_evals" / "global_step_5_evals"
    row = {"output_response": "x", "score": 1, "stop_reason": "stop"}
    write_jsonl(folder / "m.jsonl", [row])
    rig.scan()
    write_jsonl(folder / "z.jsonl", [row])
    assert rig.settle().column("revision", split="eval") == {5: 1}
    write_jsonl(folder / "a.jsonl", [row])
    assert rig.settle().column("revision", split="eval") == {5: 2}
    assert rig.counters(split="eval") == {"stop": 3}


@pytest.mark.parametrize(
    ("folders", "runs"), [(["run/any name"], ["run"]), (["a", "b"], ["a", "b"])]
)
def test_relax_result_folders_of_any_name(rig, folders, runs):
    for folder in folders:
        write_jsonl(
            rig.dumps / folder / "train" / "0.jsonl",
            [RELAX_ROW],
        )
        write(rig.dumps / folder / "train" / "1.jsonl", b"")
    assert rig.settle().runs() == runs
    assert rig.column("samples", run=runs[0]) == {0: 1, 1: 0}


def test_a_relax_run_does_not_split_when_a_neighbour_appears(rig):
    rows = [RELAX_ROW]
    (rig.run / "tensorboard" / "train").mkdir(parents=True)
    for name in ("res/train/0", "other/train/0", "res/train/1", "res/eval/1"):
        write_jsonl(rig.run / f"{name}.jsonl", rows)
        rig.start().scan()
    assert (list(rig.steps()), list(rig.steps(split="eval"))) == ([0, 1], [1])


class TestTheWorkedExample:
    """The config and the row are taken from the manual."""

    @pytest.fixture(autouse=True)
    def example(self, rig, tmp_path):
        blocks = (REPO / "docs" / "trainers.md").read_text().split("```")[1::2]
        config, row = (
            next(b for b in blocks if b.startswith(kind)).partition("\n")[2]
            for kind in ("yaml", "json")
        )
        self.row = json.loads(row)
        self.layouts = load_config(write(tmp_path / "config.yml", config.encode())).layouts
        self.path = lambda split, step, worker: (
            rig.run / "episodes" / split / f"iter-{step:04}-worker{worker}.log"
        )

    def test_it_is_read_only_with_its_layout(self, rig):
        for worker in (0, 1):
            write_jsonl(self.path("train", 42, worker), [self.row])
        write_jsonl(self.path("validation", 40, 0), [self.row])
        assert rig.settle().runs() == []
        rig.start(layouts=self.layouts).settle()
        assert [
            tuple(row[column] for column in COLUMNS) for row in rig.rows("samples", step=42)
        ] == [(label, 0, "tool_timeout", "failed", 6, 0.25, None) for label in ("17", "17 #2")]
        assert rig.counters(split="eval") == {"tool_timeout": 1}
        at = {"step": 42, "sample_index": 17, "occurrence": 1}
        assert rig.rows("messages", **at)[-1]["content"] == self.row["chat"][-1]["content"]
        assert self.row["chat"][-1]["content"] in rig.get("/sample", run="run", **at).text

    def test_a_resume_that_rewrites_several_files_is_one_attempt(self, rig):
        rig.start(layouts=self.layouts)
        for rows in ([self.row], [{**self.row, "again": True}]):
            for worker in (0, 1):
                write_jsonl(self.path("train", 1, worker), rows)
                rig.settle()
        append(self.path("train", 1, 1), lines([self.row]))
        assert (rig.settle().metric("rollout_attempt"), rig.counters()) == (2, {"tool_timeout": 5})

    def test_a_split_that_is_none_is_named(self, rig, caplog):
        write_jsonl(self.path("dev", 1, 0), [self.row])
        assert rig.start(layouts=self.layouts).settle().runs() == []
        assert "`dev`, which is neither train nor eval" in caplog.text
