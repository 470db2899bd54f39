"""Runs of the trainers that write many files, as they grow and when they break."""

import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.dumps import append, lines, sample, write, write_jsonl

GROUP = 8


def write_prime_rl(run, step, rewards):
    rows = [
        {
            "id": f"e{step}-{n}",
            "group": {"id": f"g{step}-{n // GROUP}"},
            "run": {"type": "train", "work": {"type": "train", "step": max(step - 1, 0)}},
            "ok": True,
            "traces": [{"nodes": [], "rewards": {"r": r}, "info": {"arrival": {"step": step}}}],
        }
        for n, r in enumerate(rewards)
    ]
    append(run / f"monitors/file/traces/stream/{step // 5:05}.jsonl", lines(rows))


def write_trl(run, step, rewards):
    rows = [
        {"step": step, "prompt": f"q{step}-{n // GROUP}", "completion": "a", "r": r, "advantage": 0}
        for n, r in enumerate(rewards)
    ]
    (run / "completions").mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), run / f"completions/completions_{step:05}.parquet")


def write_tinker(run, step, rewards):
    rows = [
        {"iteration": step, "group_idx": n // GROUP, "traj_idx": n % GROUP, "total_reward": r}
        for n, r in enumerate(rewards)
    ]
    write_jsonl(run / f"iteration_{step:06}" / "train_rollout_summaries.jsonl", rows)


def write_nemo_rl(run, step, rewards):
    rows = [
        {"content": [[f"q{step}-{n // GROUP}", "a", "ok"]], "rewards": [r], "idx": n}
        for n, r in enumerate(rewards)
    ]
    write_jsonl(run / f"train_data_step{step}.jsonl", rows)


def write_areal(run, step, rewards, first=0):
    for n, reward in enumerate(rewards, first):
        task = 20 * step + n // GROUP
        row = {"task_id": task, "sample_idx": n % GROUP, "seqlen": 9, "reward": reward}
        append(run / f"rollout/{step}/{task}.jsonl", lines([row | {"completion": f"reply {n}."}]))


def write_rllm(run, step, rewards, first=0):
    for n, reward in enumerate(rewards, first):
        trajectory = {"reward": reward, "steps": [{"model_response": f"reply {n}."}]}
        episode = {"episode_id": f"t{step}-{n // GROUP}:{n % GROUP}", "trajectories": [trajectory]}
        path = run / f"episodes/train_step_{step}_epoch_0/episode_hash0_id{n}.json"
        write(path, json.dumps(episode, indent=2).encode())


@pytest.mark.parametrize(
    "write_step", [write_prime_rl, write_trl, write_tinker, write_nemo_rl, write_areal, write_rllm]
)
def test_a_collapse_of_reward_is_a_shift(rig, write_step):
    chance = random.Random(0)
    for step in range(16):
        write_step(rig.run, step, [float(step < 12 and chance.random() < 0.8) for _ in range(32)])
    assert rig.settle().column("samples") == dict.fromkeys(range(16), 32)
    shifts = [row for row in rig.rows("shifts") if row["signal"] == "reward"]
    assert [(row["start_step"], row["severity"]) for row in shifts] == [(12, "critical")]
    assert (rig.metric("rollout_attempt"), rig.counters()) == (1, {"unknown": 16 * 32})


@pytest.mark.parametrize("write_step", [write_areal, write_rllm])
def test_a_link_opens_its_sample_after_the_step_gains_files_that_sort_first(rig, write_step):
    write_step(rig.run, 0, [1.0], first=90)
    (row,) = rig.settle().rows("samples", step=0)
    write_step(rig.run, 1, [1.0])
    write_step(rig.run, 0, [0.0] * 4, first=80)
    assert rig.settle().column("samples") == {0: 5, 1: 1}
    assert "reply 90." in rig.get(row["url"]).text
    assert (rig.metric("rollout_attempt"), rig.counters()) == (1, {"unknown": 6})


@pytest.mark.parametrize("chunk", ["00000", "00001"])
def test_a_relaunch_of_prime_rl_that_appends_earlier_steps_is_a_resume(rig, chunk):
    for step in range(4):
        write_prime_rl(rig.run, step, [1.0] * GROUP)
    rig.settle()
    path = rig.run / "monitors/file/traces/stream/00000.jsonl"
    again = path.read_bytes().replace(b'"id": "', b'"id": "new-').splitlines(keepends=True)
    append(path.with_stem(chunk), b"".join(again[2 * GROUP : 3 * GROUP]))
    assert rig.settle().metric("rollout_attempt") == 2
    assert len(rig.rows("samples", step=2)) == GROUP


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("is_sealed", [True, False])
def test_episodes_without_a_trace_at_the_start_of_a_chunk_join_the_last_step(
    rig, is_live, is_sealed
):
    def timed_out(kind, count):
        run = {"type": "train", "work": {"type": kind, "step": 2}}
        row = {"run": run, "ok": False, "traces": [], "errors": [{"message": "x" * 99_000}]}
        return lines(row | {"id": f"{kind}{count}-{n}"} for n in range(count))

    for step in range(5):
        write_prime_rl(rig.run, step, [1.0] * GROUP)
    first = rig.run / "monitors/file/traces/stream/00000.jsonl"
    append(first, timed_out("eval", 4))
    if is_live:
        rig.settle()
    if is_sealed:
        sealed = pa.compress(first.read_bytes(), "zstd", asbytes=True)
        write(first.with_suffix(".jsonl.zst"), sealed)
        first.unlink()
    write(first.with_stem("00001"), timed_out("train", GROUP))
    write(first.with_stem("00002"), timed_out("train", 1))
    assert rig.settle().column("samples") == {0: 8, 1: 8, 2: 8, 3: 8, 4: 17}
    assert (rig.metric("rollout_attempt"), sum(rig.counters().values())) == (1, 49)


def test_ids_that_are_text_repeat_nothing_beside_one_that_reads_as_a_number(rig):
    def write_rows(name, step, numbers):
        rows = [sample(0, step=step) | {"index": f"{step}.{n}"} for n in numbers]
        append(rig.run / name, lines(row | {"response": row["index"]} for row in rows))
        rig.settle()

    for step in (1, 2, 3):
        write_rows("log.0.jsonl", step, range(16 if step < 3 else 8))
    write_rows("log.1.jsonl", 3, range(8, 24))
    assert (rig.column("samples"), rig.metric("rollout_attempt")) == ({1: 16, 2: 16, 3: 24}, 1)


def test_a_sealed_chunk_of_prime_rl_counts_once_and_its_links_work(rig):
    write_prime_rl(rig.run, 4, [1.0] * GROUP)
    url = rig.settle().rows("samples", step=4)[-1]["url"]
    write_prime_rl(rig.run, 5, [1.0] * GROUP)
    plain = rig.run / "monitors/file/traces/stream/00000.jsonl"
    write(plain.with_suffix(".jsonl.zst"), pa.compress(plain.read_bytes(), "zstd", asbytes=True))
    assert rig.settle().column("samples") == {4: GROUP, 5: GROUP}
    plain.unlink()
    assert (rig.settle().metric("rollout_attempt"), rig.counters()) == (1, {"unknown": 2 * GROUP})
    assert "is gone" not in (page := rig.get(url)).text
    assert page.status_code == 200


def write_trl_batch(run, step, batch):
    rows = [{"step": step, "prompt": "q", "completion": f"{batch}-{n}", "r": 1.0} for n in range(4)]
    (run / "completions").mkdir(parents=True, exist_ok=True)
    path = run / f"completions/completions_{step:05}.parquet"
    pq.write_table(pa.Table.from_pylist([row | {"advantage": 0} for row in rows]), path)
    return path


@pytest.mark.parametrize(
    ("order", "uploaded", "counted"),
    [([1, 2, 3, 4], False, [1, 3]), ([1, 4, 2, 3], False, [1, 4]), ([1, 2, 3, 4], True, [1, 3])],
)
def test_a_batch_of_trl_that_serves_two_steps_counts_once(rig, order, uploaded, counted):
    for step in order:
        path = write_trl_batch(rig.run, step, (step + 1) // 2)
        rig.settle()
        if uploaded:
            path.unlink()
    assert (rig.column("samples"), rig.counters()) == (dict.fromkeys(counted, 4), {"unknown": 8})
    rig.start(stop_reason_field="why").settle()
    assert (rig.column("samples"), rig.counters()) == ({1: 4, 3: 4}, {"unknown": 8})


def test_trl_resumes_from_a_checkpoint_between_two_batches(rig):
    for launch, steps in enumerate((range(1, 9), range(3, 7))):
        for step in steps:
            write_trl_batch(rig.run, step, f"{launch}-{(step + 1) // 2}")
            rig.settle()
    assert rig.column("superseded") == {1: False, 3: False, 5: False, 7: True}
    assert (rig.metric("rollout_attempt"), rig.counters()) == (2, {"unknown": 24})


def test_naming_a_stop_reason_field_later_moves_no_counter_and_pages_nobody(rig):
    for step in range(30):
        rows = [sample(32 * step + n, why="timeout" if step >= 20 else "done") for n in range(32)]
        write_jsonl(rig.run / f"{step}.jsonl", rows)
    before = rig.settle().counters()
    rig.start(stop_reason_field="why").settle()
    assert {row["stop_reason"] for row in rig.rows("samples", step=29)} == {"timeout"}
    assert {reason: count for reason, count in rig.counters().items() if count} == before
    assert rig.scrape().select("rollout_finding", kind="jump", severity="critical") == []


def test_trl_resumes_in_the_middle_of_a_batch(rig):
    for launch, steps in enumerate((range(1, 11), range(4, 8))):
        for step in steps:
            write_trl_batch(rig.run, step, f"{launch}-{(step + 1 - launch) // 2}")
            rig.settle()
    assert rig.column("superseded") == {1: False, 3: False, 4: False, 6: False, 9: True}
    assert [row["step"] for row in rig.rows("resumes")] == [4]


@pytest.mark.parametrize("keeps_its_time", [True, False])
def test_a_chunk_of_prime_rl_that_is_missing_for_a_while_is_no_resume(
    rig, tmp_path, keeps_its_time
):
    stream = rig.run / "monitors/file/traces/stream"
    for step in range(13):
        if step == 10:
            run = {"type": "train", "work": {"type": "train", "step": 3}}
            lost = ({"id": f"lost{n}", "run": run, "ok": False, "traces": []} for n in range(GROUP))
            append(stream / "00002.jsonl", lines(lost))
        write_prime_rl(rig.run, step, [1.0] * GROUP)
    away = (stream / "00001.jsonl").rename(tmp_path / "away")
    assert (rig.settle().rows("resumes"), any(rig.column("superseded").values())) == ([], False)
    (shutil.copy2 if keeps_its_time else shutil.copy)(away, stream / "00001.jsonl")
    assert (rig.settle().rows("resumes"), any(rig.column("superseded").values())) == ([], False)
    assert sum(rig.column("samples").values()) == 14 * GROUP
