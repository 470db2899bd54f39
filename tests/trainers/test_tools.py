"""The eval and environment tools, and the trainers that write columns, with no configuration."""

import json
import struct
import zipfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from tests.support.dumps import append, lines, sample, samples, write, write_jsonl
from tests.support.tools import REPO

PUBLIC = REPO.parent / "shared" / "dumps"
EVAL = {"split": "eval", "step": 0}


def public(name):
    if not (PUBLIC / name).exists():
        pytest.skip("the public files are not here")
    return PUBLIC / name


def indented(path, value):
    return write(path, json.dumps(value, indent=2).encode())


def picked(rows, *keys):
    return [
        tuple(row["signals"].get(k[1:]) if k[0] == "." else row[k] for k in keys) for row in rows
    ]


def roles(rig, row, **at):
    return [message["role"] for message in rig.rows("messages", **at, id=row["id"])]


class TestHarbor:
    def trial(self, rig, name, **fields):
        row = {
            "trial_name": name,
            "task_name": name.partition("__")[0],
            "source": "toy",
            "config": {"agent": {"env": {"KEY": "hunter2"}}},
            "agent_result": {"n_output_tokens": 910},
            "verifier_result": {"rewards": {"reward": 1.0, "style": 0.5}},
            "started_at": "2026-12-01T10:00:00Z",
            "finished_at": "2026-12-01T10:01:30Z",
        }
        return indented(rig.run / name / "result.json", row | fields).parent

    def test_trials_with_their_endings_and_trajectories(self, rig):
        call = {"tool_call_id": "c", "function_name": "bash", "arguments": {"command": "ls /srv"}}
        result = {
            "source_call_id": "c",
            "content": "no entry",
            "extra": {"tool_result_is_error": True},
        }
        steps = [
            {"source": "user", "message": "Sort the logs."},
            {
                "source": "agent",
                "message": "",
                "tool_calls": [call],
                "observation": {"results": [result]},
            },
        ]
        folder = self.trial(rig, "sort__aB3dE9x") / "agent"
        indented(
            folder / "trajectory.json",
            {"steps": steps, "continued_trajectory_ref": "../../more.json"},
        )
        more = [steps[1] | {"is_copied_context": True}, {"source": "agent", "message": "Done."}]
        indented(folder / "more.json", {"steps": more})
        write_jsonl(folder / "0.jsonl", samples(3))
        timeout = {"exception_type": "AgentTimeoutError", "exception_message": "900 s"}
        self.trial(rig, "sort__bB3dE9x", exception_info=timeout, reward_valid=False)
        crash = {"exception_info": {"exception_type": "ApiError", "exception_message": "503"}}
        self.trial(rig, "zip__cB3dE9x", step_results=[crash], verifier_result={"rewards": {"x": 0}})
        indented(rig.run / "result.json", {"n_total_trials": 3, "stats": {}})

        rows = rig.settle().rows("samples", **EVAL)
        assert picked(rows, "stop_reason", "status", "reward", "group_index", ".duration") == [
            ("completed", "completed", 1, 0, 90),
            ("AgentTimeoutError", "truncated", None, 0, 90),
            ("ApiError", "failed", 0, 1, 90),
        ]
        assert picked(rows[:1], "turns", ".tool_calls", ".tool_error", ".reward.style") == [
            (2, 1, True, 0.5)
        ]
        assert roles(rig, rows[0], **EVAL) == ["user", "assistant", "tool", "assistant"]
        found = {q: len(rig.rows("samples", **EVAL, q=q)) for q in ("ls /srv", "hunter2")}
        assert found == {"ls /srv": 1, "hunter2": 0}
        (run,) = rig.rows("runs")
        assert (run["trainer"], run["split"], rig.context.problems()) == ("harbor", "eval", [])
        assert "needed to tell" not in rig.get("/run", run="run", split="eval").text

    def test_real_trajectories(self, rig):
        for number, path in enumerate(
            sorted(public("public-inspect/atif").glob("*.trajectory.json"))
        ):
            folder = self.trial(rig, f"hello__000000{number}") / "agent"
            write(folder / "trajectory.json", path.read_bytes())
            for more in path.parent.glob(f"{path.stem}.cont-1.json"):
                write(folder / "trajectory.cont-1.json", more.read_bytes())
        rows = rig.settle().rows("samples", **EVAL)
        assert picked(rows, "turns", ".tool_calls", ".empty") == [(2, 2, False), (7, 0, False)]

    def test_the_older_trials_of_terminal_bench(self, rig):
        for number, mode in enumerate(("unset", "agent_timeout"), 1):
            name = f"sort.{number}-of-2.2026-01-01"
            row = {
                "trial_name": name,
                "task_id": "sort",
                "is_resolved": number == 1,
                "failure_mode": mode,
            }
            indented(rig.run / "sort" / name / "results.json", row | {"instruction": "Sort."})
        indented(rig.run / "results.json", {"results": []})
        assert picked(rig.settle().rows("samples", **EVAL), "stop_reason", "status", "reward") == [
            ("completed", "completed", 1),
            ("agent_timeout", "truncated", 0),
        ]


class TestNemoGym:
    def test_failures_count_beside_the_rollouts(self, rig):
        def rollout(number, **response):
            output = [
                {"type": "message", "role": "assistant", "content": [{"text": f"try {number}"}]}
            ]
            row = {
                "responses_create_params": {"input": "2+3?"},
                "response": {"output": output} | response,
            }
            return row | {"reward": 1.0, "_ng_task_index": 4, "_ng_rollout_index": number}

        cut = rollout(1, incomplete_details={"reason": "max_output_tokens"}) | {"mask_sample": True}
        write_jsonl(
            rig.run / "math.jsonl", [rollout(0) | {"ng_perf": {"total_latency_ms": 1500}}, cut]
        )
        failure = {"_ng_failure_class": "agent_run_error", "_ng_failure_message": "no sandbox"}
        write_jsonl(
            rig.run / "math_failures.jsonl",
            [failure | {"_ng_task_index": 4, "_ng_rollout_index": 2}],
        )
        write_jsonl(rig.run / "math_materialized_inputs.jsonl", [rollout(0)])
        write_jsonl(rig.run / "code.jsonl", [rollout(0)])
        assert rig.settle().runs() == ["run/code", "run/math"]
        append(rig.run / "math.jsonl", lines([rollout(2)]))
        rows = rig.settle().rows("samples", run="run/math", **EVAL)
        assert picked(rows, "stop_reason", "status", "reward", ".duration") == [
            ("completed", "completed", 1, 1.5),
            ("max_output_tokens", "truncated", None, None),
            ("completed", "completed", 1, None),
            ("agent_run_error", "failed", None, None),
        ]

    @pytest.mark.parametrize("name", ["multi_step", "multireward"])
    def test_real_files(self, rig, name):
        path = public(f"public-nemo-gym/{name}/example_rollouts.jsonl")
        written = list(map(json.loads, path.read_text().splitlines()))
        rows = rig.start(f"gym={path}").settle().rows("samples", run="gym/example_rollouts", **EVAL)
        calls = [
            sum(i["type"] == "function_call" for i in w["response"]["output"]) for w in written
        ]
        assert picked(rows, "reward", "response_length", ".tool_calls", ".reward.format") == [
            (w["reward"], w["response"]["usage"]["output_tokens"], n, w.get("format"))
            for w, n in zip(written, calls, strict=True)
        ]


class TestInspect:
    NAME = "2026-12-01T10-00-00+00-00_sums_aB3dE9xaB3dE9xaB3dE9x1"
    ABOUT = {"eval": {"task": "sums", "model": "m"}}  # noqa: RUF012

    @staticmethod
    def sample(name, epoch=1, grade="C", **fields):
        call = {"id": "c", "function": "add", "arguments": {"a": "attachment://k"}}
        messages = [
            {"role": "user", "content": "2+3?"},
            {
                "role": "assistant",
                "content": [{"type": "reasoning", "reasoning": "Hm."}],
                "tool_calls": [call],
            },
            {
                "role": "tool",
                "content": "",
                "tool_call_id": "c",
                "error": {"message": "no such tool"},
            },
            {"role": "assistant", "content": "5"},
        ]
        scores = {"match": {"value": grade}, "judge": {"value": {"tone": "P"}}}
        row = {
            "id": name,
            "epoch": epoch,
            "messages": messages,
            "scores": scores,
            "total_time": 2.5,
        }
        return (
            row | {"attachments": {"k": "two"}, "model_usage": {"m": {"output_tokens": 7}}} | fields
        )

    def log(self, rig, rows, packed=False):
        """`zipfile` cannot write zstd, so such members are stored and then relabelled."""
        path = rig.run / f"{self.NAME}.eval"
        path.parent.mkdir(exist_ok=True)
        members = {
            f"samples/{r['id']}_epoch_{r['epoch']}.json": json.dumps(r).encode() for r in rows
        }
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("_journal/start.json", json.dumps(self.ABOUT))
            for name, data in members.items():
                frames = zstandard.compress(data[:50]) + zstandard.compress(data[50:])
                archive.writestr(name, frames if packed else data, 0 if packed else None)
                if packed:
                    info = archive.getinfo(name)
                    info.compress_type, info.CRC, info.file_size = 93, zlib.crc32(data), len(data)
        return path

    @pytest.mark.parametrize("form", ["deflate", "zstd", "json"])
    def test_a_log(self, rig, form):
        made = [
            self.sample("q1"),
            self.sample("q1", 2, "I", limit={"type": "message"}),
            self.sample("q2", scores=None, error={"message": "RuntimeError('no sandbox')"}),
        ]
        if form == "json":
            indented(
                rig.run / f"{self.NAME}.json",
                {"version": 2, "status": "success", "samples": made} | self.ABOUT,
            )
        else:
            self.log(rig, made, packed=form == "zstd")
        at = {"run": f"run/{self.NAME}", **EVAL}
        rows = rig.settle().rows("samples", **at)
        assert picked(rows, "stop_reason", "status", "reward", "group_index", "dataset") == [
            ("completed", "completed", 1, 0, "sums"),
            ("message_limit", "truncated", 0, 0, "sums"),
            ("error", "failed", None, 1, "sums"),
        ]
        keys = ("turns", "response_length", ".duration", ".tool_error", ".reward.judge_tone")
        assert picked(rows[:1], *keys) == [(2, 7, 2.5, True, 0.5)]
        assert len(rig.rows("samples", **at, q="a: two")) == 3

    def test_a_log_that_is_replaced_at_each_flush_grows(self, rig):
        at = {"run": f"run/{self.NAME}", "split": "eval"}
        for count in (0, 2, 5):
            path = self.log(rig, [self.sample(n) for n in range(count)])
            whole = path.read_bytes()
            write(path, whole[:-30])
            rig.scan()
            write(path, whole)
            rig.settle()
        assert (rig.counters(**at), rig.column("samples", **at)) == ({"completed": 5}, {0: 5})
        assert rig.context.problems() == []

    def test_a_damaged_member_is_named(self, rig):
        content = self.log(rig, [self.sample(1)]).read_bytes()
        at = content.index(b"samples/1_epoch_1.json") + 40
        write(rig.run / f"{self.NAME}.eval", content[:at] + struct.pack("Q", 7) + content[at + 8 :])
        assert ["is damaged" in each.cause for each in rig.settle().context.problems()] == [True]

    def test_real_logs_give_the_accuracy_in_their_headers(self, rig):
        rig.start(public("public-inspect/logs")).settle()
        for path in public("public-inspect/logs").iterdir():
            with zipfile.ZipFile(path) as archive:
                results = json.loads(archive.read("header.json"))["results"]
            (step,) = rig.rows("steps", run=f"logs/{path.stem}", split="eval")
            assert step["samples"] == results["completed_samples"]
            assert step["reward_mean"] == pytest.approx(
                results["scores"][0]["metrics"]["accuracy"]["value"]
            )


class TestSwift:
    @staticmethod
    def line(step, prompts, by="a", key="step"):
        rows = [(prompt, f"{by} {prompt} {n}") for prompt in prompts for n in range(2)]
        columns = {"prompt": [r[0] for r in rows], "completion": [r[1] for r in rows]}
        numbers = {
            "exact": [1.0, 0.0],
            "tidy": [0.5, 0.5],
            "advantages": [1.0, -1.0],
            "entropy": [3.0, 3.0],
        }
        step = str(step) if key == "step" else step
        return (
            {key: [step] * len(rows)} | columns | {k: v * len(prompts) for k, v in numbers.items()}
        )

    @pytest.mark.parametrize("watched", [True, False])
    def test_repeated_batches_evals_and_a_resume(self, rig, watched):
        made = [
            *(self.line(1, "ab"), self.line(2, "ab"), self.line(3, "cd"), self.line(3, "dV")),
            *(self.line(4, "ef"), self.line(5, "gh"), self.line(4, "ef", "again")),
        ]
        for line in made:
            append(rig.run / "completions.jsonl", lines([line]))
            if watched:
                rig.settle()
        assert rig.settle().column("samples") == {1: 4, 3: 4, 4: 4, 5: 4}
        assert (rig.column("samples", split="eval"), rig.column("superseded")[5]) == ({3: 2}, True)
        rows = rig.rows("samples", step=4)
        assert picked(rows, "reward", ".reward.exact") == [(1.5, 1), (0.5, 0)] * 2
        assert [row["group_index"] - rows[0]["group_index"] for row in rows] == [0, 0, 1, 1]
        assert rig.rows("sample", step=4, sample_index=3)[0]["response"] == "again f 1"

    def test_megatron_and_ray(self, rig):
        write_jsonl(
            rig.dumps / "megatron/completions.jsonl",
            [self.line(n, "ab", n, "gen_step") for n in (0, 1)],
        )
        ray = [{"gen_step": 7, "prompt": p, "completion": "x", "reward": 1.0} for p in "aab"]
        write_jsonl(rig.dumps / "ray/completions.jsonl", ray)
        assert rig.settle().column("reward_mean", run="megatron") == {0: 1, 1: 1}
        assert picked(rig.rows("samples", run="ray", step=7), "reward", "group_index") == [
            (1, 0),
            (1, 0),
            (1, 1),
        ]


class TestArt:
    RUN = ".art/demo/models/agent"

    def test_parquet(self, rig):
        call = json.dumps([{"id": "c", "function": {"name": "look", "arguments": "{}"}}])
        flat = [
            {"role": "user", "content": "Hi", "tool_calls": None, "trainable": False},
            {"role": "assistant", "content": "Hello", "tool_calls": call, "trainable": True},
        ]
        choice = {"finish_reason": "length", "message": {"role": "assistant", "content": "Hel"}}
        exchange = {"request": {"messages": flat[:1]}, "response": {"choices": [choice]}}
        metrics = json.dumps({"duration": 4.0, "ruler_score": 0.25})
        base = {
            "group_index": 0,
            "reward": 1.0,
            "metrics": metrics,
            "trajectory_json": "{}",
            "messages": flat,
        }
        recorded = json.dumps({"exchanges": {"chat_completions": [exchange], "responses": []}})
        rows = [
            base | {"trajectory_index": 0},
            base | {"trajectory_index": 1, "messages": None, "trajectory_json": recorded},
            dict.fromkeys(base) | {"group_index": 1, "trajectory_index": None},
        ]
        for split in ("train", "val", "hard"):
            path = write(rig.dumps / self.RUN / "trajectories" / split / "0003.parquet", b"")
            pq.write_table(pa.Table.from_pylist(rows), path)
        found = rig.settle().rows("samples", run=self.RUN, step=3)
        keys = (
            "stop_reason",
            "turns",
            "preview",
            ".tool_calls",
            ".duration",
            ".reward.ruler_score",
        )
        assert picked(found, *keys) == [
            ("unknown", 1, "Hello", 1, 4, 0.25),
            ("length", 1, "Hel", 0, 4, 0.25),
        ]
        evals = rig.rows("samples", run=self.RUN, step=3, split="eval")
        assert [row["dataset"] for row in evals] == ["hard", "hard", None, None]

    def test_older_jsonl(self, rig):
        def group(prompt):
            choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": "5"}}
            turns = [{"role": "user", "content": prompt}, choice]
            return {
                "trajectories": [{"reward": r, "messages_and_choices": turns} for r in (0.0, 1.0)]
            }

        write_jsonl(rig.dumps / self.RUN / "trajectories/train/0001.jsonl", map(group, "ab"))
        rows = rig.settle().rows("samples", run=self.RUN, step=1)
        assert picked(rows, "sample_index", "group_index", "reward") == [
            (0, 0, 0),
            (1, 0, 1),
            (2, 1, 0),
            (3, 1, 1),
        ]


class TestRoll:
    def test_rlvr(self, rig):
        columns = {
            "id": ["q1", "q1"],
            "prompt": ["2+3?"] * 2,
            "responses": ["5", "6"],
            "scores": [1.0, 0.0],
        }
        write_jsonl(
            rig.run / "rollout_dump_data.step_3.jsonl", [columns | {"domain": ["math"] * 2}]
        )
        rows = rig.settle().rows("samples", step=3)
        assert picked(rows, "label", "reward", "dataset", "preview") == [
            ("0", 1, "math", "5"),
            ("1", 0, "math", "6"),
        ]
        assert [row["label"] for row in rig.rows("samples", step=3, q="6")] == ["1"]

    def test_agentic(self, rig):
        def episode(reason, mode):
            return json.dumps(
                {
                    "reward_info": {"episode_reward": 1.0},
                    "failure_info": {"stop_reason": reason},
                    "length_info": {"num_actions": 2},
                    "timing_info": {"traj_time_env_total": 1.0, "traj_time_generate_sum": 2.0},
                    "env_info": {
                        "mode": mode,
                        "tag": "lake",
                        "group_id": 0,
                        "episode_id": 5,
                        "seed": 1,
                    },
                }
            )

        talk = json.dumps(
            [[{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Up"}]]
        )
        data = [
            None,
            episode("FINISH", "train"),
            episode("MAX_STEPS", "train"),
            episode("ENV_TIMEOUT", "val"),
        ]
        write_jsonl(
            rig.run / "rollout_dump_data.step_3.jsonl",
            [{"trajectory_data": data, "messages": [None, *[talk] * 3]}],
        )
        rows = rig.settle().rows("samples", step=3) + rig.rows("samples", step=3, split="eval")
        assert picked(rows, "stop_reason", "status", "turns", "preview", ".duration") == [
            ("completed", "completed", 2, "Up", 3),
            ("max_steps", "truncated", 2, "Up", 3),
            ("env_timeout", "failed", 2, "Up", 3),
        ]


class TestEvalsOfTrl:
    @staticmethod
    def dump(rig, step, prompts, **columns):
        rows = [
            {"step": step, "prompt": p, "completion": f"{step}{p}{n}", "r": 1.0, "advantage": 0.0}
            | columns.get(p, {})
            for p in prompts
            for n in range(2)
        ]
        path = write(rig.run / f"completions/completions_{step:05}.parquet", b"")
        pq.write_table(pa.Table.from_pylist(rows), path)

    @staticmethod
    def sizes(rig):
        return (
            rig.column("samples"),
            rig.column("samples", split="eval"),
            rig.metric("rollout_attempt"),
        )

    def test_one_that_overwrites_the_newest_step(self, rig):
        for step, prompts in ((1, "abc"), (2, "def"), (2, "fVW"), (3, "ghi")):
            self.dump(rig, step, prompts)
            rig.settle()
        expected = {1: 6, 2: 6, 3: 6}, {2: 4}, 1
        assert (
            self.sizes(rig) == self.sizes(rig.start(stop_reason_field="why").settle()) == expected
        )

    def test_a_checkpoint_tells_at_a_first_start(self, rig):
        for step, prompts in ((1, "abc"), (2, "fVW"), (3, "ghi")):
            self.dump(rig, step, prompts)
        entry = {"step": 2, "eval_runtime": 0.731, "eval_samples_per_second": 2.736}
        indented(rig.run / "checkpoint-2/trainer_state.json", {"log_history": [{"step": 1}, entry]})
        assert self.sizes(rig.settle()) == ({1: 6, 2: 2, 3: 6}, {2: 4}, 1)

    def test_a_column_that_names_the_split(self, rig):
        self.dump(rig, 2, "fVW", f={"split": "train"}, V={"split": "eval"}, W={"split": "eval"})
        assert self.sizes(rig.settle()) == ({2: 2}, {2: 4}, 1)


def test_the_newer_dump_of_nemo_rl(rig):
    rows = [
        {
            "idx": n,
            "step": 4,
            "sample_id": [f"s{n}"],
            "rewards": [float(n % 2)],
            "sample_loss_mask": [1.0],
        }
        | {
            "prompt_ids": [[1, 2 + n // 2]],
            "token_ids": [[1, 2, 3, 4]],
            "token_loss_mask": [[0, 0, 1, 1]],
        }
        for n in range(4)
    ]
    write_jsonl(rig.run / "train_data_step4.jsonl", rows)
    write_jsonl(rig.run / "train_data_step5.jsonl.partial", rows)
    found = rig.settle().rows("samples", step=4)
    assert picked(found, "group_index", "reward", "response_length") == [
        (n // 2, n % 2, 2) for n in range(4)
    ]
    assert (list(rig.steps()), len({row["task"] for row in found})) == ([4], 2)


def test_the_index_of_slime_is_named(rig):
    indented(rig.run / "rollout_data/3.straw.json", {"store": "x"})
    assert ["ends in .pt" in each.cause for each in rig.settle().context.problems()] == [True]


@pytest.mark.parametrize("name", ["3.json", "3.jsonl", "rollouts.json"])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_rows_reads_as_lines_do(rig, monkeypatch, name, indent):
    monkeypatch.setattr("exporter.formats.whole.READ_SIZE", 300)
    rows = [
        sample(n, step=3, response=f"答案 {n}", reward=float("nan") if n == 2 else 1)
        for n in range(9)
    ]
    content = json.dumps([*rows, 7], indent=indent, ensure_ascii=False).encode("utf-8-sig")
    write(rig.run / name, content[:-400])
    assert rig.settle().runs() == []
    write(rig.run / name, content)
    assert (rig.settle().counters(), rig.metric("rollout_exporter_bad_rows_total")) == (
        {"env_done": 9},
        1,
    )
    (found,) = rig.rows("samples", step=3, q="答案 8")
    assert rig.rows("sample", step=3, id=found["id"])[0]["response"] == "答案 8"


def test_unread_files_are_said_once_for_each_kind(rig, caplog):
    for step in range(30):
        write(rig.run / f"{step}.pkl", b"x")
        write(rig.run / f"eval_{step}.jsonl", lines(samples(1)).decode().encode("utf-16"))
    page = rig.settle().get("/").text
    assert (page.count(".pkl files are not supported"), page.count("UTF-16, not")) == (1, 1)
    assert page.count("29 more files") == 2
    assert len([line for line in caplog.messages if "not read" in line]) == 2
