"""Which files are dumps, and of which run."""

import os
import shutil

import pytest

from exporter.config import JoinedFolder
from exporter.ingest import scanner
from exporter.ledger.roots import Root, parse_roots
from tests.support.dumps import lines, samples, write, write_jsonl, write_pt, write_torch
from tests.support.tools import RUNS


@pytest.mark.parametrize(
    ("argument", "names"),
    [
        ("{}", ["team/a", "team/b"]),
        ("{}/team/", ["a", "b"]),
        ("{}/team/a", ["a"]),
        ("{}/team/a/rollout_data", ["a"]),
        ("{}/team/a/rollout_data/0.pt", ["a"]),
        ("mine={}/team/a/rollout_data", ["mine"]),
        ("mine={}/team", ["mine/a", "mine/b"]),
    ],
)
def test_names(rig, argument, names):
    for run in "ab":
        write_pt(rig.dumps / "team" / run / "rollout_data" / "0.pt", samples(1))
    assert rig.start(argument.format(rig.dumps)).scan().runs() == names


def test_a_folder_with_an_equals_sign_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1").mkdir()
    assert parse_roots(["lr=1", "/x/lr=2", "a=b=c"]) == [
        Root(f"{tmp_path}/lr=1"),
        Root("/x/lr=2"),
        Root(f"{tmp_path}/b=c", "a"),
    ]


def test_a_name_is_kept_and_a_later_clash_is_prefixed(rig, caplog):
    first, second = (
        write_pt(rig.dumps / team / "run" / "0.pt", samples(2)).parent for team in "ab"
    )
    rig.start(first).scan()
    assert rig.start(second, first).scan().runs() == ["b/run", "run"]
    assert "another run is called `run`" in caplog.text
    assert rig.start(second).scan().runs() == ["b/run"]
    assert rig.start(rig.dumps, first).scan().runs() == ["b/run", "run"]
    assert rig.scrape().by("run", "rollout_stop_reason_total") == {"run": 2, "b/run": 2}
    assert rig.start(f"mine={first}").scan().scrape().by("run", "rollout_stop_reason_total") == {
        "mine": 2
    }


def test_the_config_joins_folders(rig):
    write_jsonl(rig.dumps / "x" / "5.jsonl", samples(2))
    write_jsonl(rig.dumps / "y" / "5.jsonl", samples(3))
    joined = (JoinedFolder("run", f"{rig.dumps}/x"), JoinedFolder("run", f"{rig.dumps}/y", "eval"))
    assert rig.start(rig.dumps, runs=joined).settle().runs() == ["run"]
    assert rig.scrape().by("split", "rollout_stop_reason_total") == {"train": 2, "eval": 3}


@pytest.mark.parametrize(
    ("name", "split", "step"),
    [
        ("007.jsonl", "train", 7),
        ("STEP_7.JSONL", "train", 7),
        ("eval_7.jsonl", "eval", 7),
        ("qwen3 ü-step7.ndjson", "train", 7),
        ("eval/7.jsonl", "eval", 7),
        ("rollouts/step_7/samples.jsonl", "train", 7),
        ("7.json", "train", 7),
        ("mine_7.jsonl", "train", 7),
        ("rollout_data/7.PT", "train", 7),
        ("data_eval_7.pt", "eval", 7),
        ("anything-v2.pt", "train", 0),
    ],
)
def test_file_names(rig, name, split, step):
    (write_pt if name.lower().endswith(".pt") else write_jsonl)(rig.run / name, samples(2))
    assert rig.scan().column("samples", split=split) == {step: 2}


@pytest.mark.parametrize("name", ["rank3.jsonl", "rollouts-20261225.jsonl", "run2.jsonl"])
def test_a_number_in_a_name_need_not_be_a_step(rig, name):
    write_jsonl(rig.run / name, samples(2, step=9))
    assert list(rig.scan().steps()) == [9]


def test_what_is_no_dump_is_passed_over_quietly(rig, caplog):
    write_pt(rig.run / "0.pt", samples(1))
    for name in (
        ".1.jsonl.Xa3f9c",
        "1.jsonl~",
        ".1.jsonl.swp",
        "#1.jsonl#",
        "1.jsonl.tmp",
        "._1.jsonl",
        ".~tmp~/1.jsonl",
        "1.tmp.jsonl",
    ):
        write_jsonl(rig.run / name, samples(1))
    write_jsonl(rig.run / "metrics.jsonl", [{"step": 1, "loss": 0.3}])
    write_jsonl(
        rig.run / "data" / "gsm8k.jsonl", [{"prompt": "?", "response": "!", "metadata": {}}]
    )
    write_torch(rig.run / "embedding.pt", {"weights": [1.0]})
    write(rig.run / "iter_0000100" / "model_optim_rng.pt", b"unfinished")
    os.mkfifo(rig.run / "2.jsonl")
    assert list(rig.settle().wait(1000).steps()) == [0]
    assert (rig.runs(), caplog.text) == (["run"], "")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("1.jsonl", lines([{"outcome": "good"}]), "fit no known layout"),
        ("samples.jsonl", lines(samples(2)), "neither its name nor a `step` field"),
        (
            "log.jsonl",
            lines([{"step": 1, "reward": 0.5}, {"step": 2, "reward": 0.6}]),
            "metrics log",
        ),
        ("1.jsonl.xz", b"x", "unpack it"),
        ("1.jsonl", b"hello\n", "no line is a row"),
    ],
)
def test_what_looks_like_a_dump_and_is_not_read_is_named_once(rig, caplog, name, content, cause):
    write(rig.run / name, content)
    assert rig.settle().settle().runs() == []
    (message,) = caplog.messages
    assert message.startswith(f"{rig.run / name}: not read")
    assert cause in message


def test_links_count_nothing_twice_and_loops_end(rig, tmp_path):
    write_pt(rig.run / "0.pt", samples(2))
    write_pt(tmp_path / "elsewhere" / "xyz" / "0.pt", samples(3))
    write_pt(tmp_path / "unwatched" / "0.pt", samples(3))
    for link, target in {
        "latest": rig.run,
        "linked": tmp_path / "elsewhere" / "xyz",
        "run/again": rig.dumps,
        "run/up": tmp_path,
        "run/self": "self",
        "run/9.pt": "9.pt",
        "run/8.pt": "missing",
        "run/step_7.pt": "0.pt",
    }.items():
        (rig.dumps / link).symlink_to(target)
    rig.start(rig.dumps, rig.dumps / "latest").scan().scan()
    assert rig.scrape().by("run", "rollout_stop_reason_total") == {"run": 2, "linked": 3}


def test_a_path_need_not_exist_yet(rig):
    assert rig.start(rig.run).scan().get("/-/ready").status_code == 200
    write_pt(rig.run / "0.pt", samples(2))
    assert rig.scan().counters() == {"env_done": 2}


def test_nothing_is_written_beside_a_dump(rig):
    shutil.copytree(RUNS, rig.dumps, dirs_exist_ok=True)

    def listing():
        return {path: path.stat().st_ctime_ns for path in (rig.dumps, *rig.dumps.rglob("*"))}

    before = listing()
    assert rig.settle().rows("tokens", run="miles-agent", step=549, sample_index=35147)
    assert listing() == before


def test_checkpoints_take_turns_and_a_dump_among_them_is_still_found(rig, monkeypatch):
    write_pt(rig.run / "0.pt", samples(1))
    for step in range(40):
        write(rig.run / "checkpoints" / f"iter_{step}" / "mp_rank_00" / "model.pt", b"")
    monkeypatch.setattr(scanner, "is_recent", lambda ctime: False)
    rig.scan()
    looks, real_stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **kw: looks.append(path) or real_stat(path, **kw))
    rig.scan()
    assert sum("iter_" in str(path) for path in looks) <= 2 * scanner.COLD_FOLDERS_PER_SCAN
    write_pt(rig.run / "checkpoints" / "iter_7" / "mp_rank_00" / "7.pt", samples(1))
    for _ in range(20):
        rig.scan()
    assert len(rig.runs()) == 2


def test_a_metrics_log_with_rewards_displaces_nothing(rig):
    write_jsonl(rig.run / "metrics.jsonl", [{"step": 0, "loss": 0.1, "reward": 0.5}] * 3)
    write_jsonl(rig.run / "rewards.jsonl", [{"step": step, "reward": 1} for step in (0, 1, 1, 2)])
    write_jsonl(rig.run / "train_1.jsonl", [{"prompt": "?", "response": "!"}])
    write_jsonl(rig.run / "0.jsonl", samples(2))
    assert rig.settle().column("samples") == {0: 2}


@pytest.mark.parametrize("name", ["rollouts.json", "results.jsonl"])
def test_a_growing_file_of_any_name(rig, name):
    write_jsonl(rig.run / name, samples(2, step=4, completion="x"))
    assert rig.scan().column("samples") == {4: 2}


def test_steps_as_folders_and_runs_named_like_steps(rig):
    for step in (0, 1):
        write_torch(rig.run / str(step) / "data.pt", {"rollout_id": step, "samples": samples(1)})
        write_jsonl(rig.dumps / "step2" / f"{step}.jsonl", samples(1))
    assert rig.scan().scrape().by("run", "rollout_current_step") == {"run": 1, "step2": 1}


def test_runs_with_train_in_their_names(rig):
    for name in ("debug_train", "train-logs"):
        write_pt(rig.dumps / name / "0.pt", samples(1))
    assert rig.scan().runs() == ["debug_train", "train-logs"]


def test_files_of_one_folder_can_be_named_as_runs(rig):
    paths = [f"{n}={write_jsonl(rig.run / f'{n}.jsonl', samples(2, step=0))}" for n in "ab"]
    assert rig.start(*paths).settle().scrape().by("run", "rollout_stop_reason_total") == {
        "a": 2,
        "b": 2,
    }


def test_a_name_that_cannot_be_used_is_reported(rig, caplog):
    paths = [
        f"{n}={write_jsonl(rig.run / n / '0.jsonl', samples(2)).parent}" for n in ("train", "eval")
    ]
    assert rig.start(*paths).scan().runs() == ["train"]
    assert "so its NAME is not used" in caplog.text


def test_a_run_is_still_watched_when_a_link_to_it_goes(rig, tmp_path):
    write_pt(rig.run / "0.pt", samples(2))
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "run").symlink_to(rig.run)
    rig.start(tmp_path / "links", rig.dumps).scan()
    (tmp_path / "links" / "run").unlink()
    write_pt(rig.run / "1.pt", samples(2))
    assert rig.scan().scan().counters() == {"env_done": 4}
    assert rig.rows("sample", step=0, sample_index=0)


def test_joining_a_known_run_keeps_its_history(rig):
    for reason in "ab":
        write_pt(rig.run / "0.pt", samples(2, reason))
        rig.scan()
    write_pt(rig.dumps / "checks" / "0.pt", samples(2))
    joined = (JoinedFolder("run", f"{rig.dumps}/checks", "eval"), JoinedFolder("run", str(rig.run)))
    for _ in range(2):
        assert rig.start(runs=joined).scan().runs() == ["run"]
        assert (rig.counters(), rig.metric("rollout_attempt")) == ({"a": 2, "b": 2}, 2)


def test_a_path_that_can_never_be_listed_does_not_block_readiness(rig, caplog):
    rig.run.symlink_to(rig.run)
    assert rig.start(rig.run).scan().get("/-/ready").status_code == 200
    assert "cannot be listed" in caplog.text
