import json
import sys

import numpy as np
import pytest

from exporter.transcripts import tokens
from tests.support.dumps import sample, write, write_pt
from tests.support.tensors import write_with_tensors

LEAVES = [sample(7, tokens=[1, 2, 3, last], response_length=3) for last in (4, 5)]
VALUES = ("raw_reward", "mean_abs_lp_diff", "mean_entropy", "advantage_mean")


def shard(
    rig,
    rank,
    occurrences,
    computed=True,
    cp_size=1,
    last_token=4,
    raw_reward=(10, 11),
    same_tokens=False,
):
    def column(*values):
        return [np.array(values, np.float32) * (n + 1) for n in occurrences]

    data = {
        "sample_indices": [7] * len(occurrences),
        "tokens": [np.array([1, 2, 3, last_token + n * (not same_tokens)]) for n in occurrences],
        "response_lengths": [3] * len(occurrences),
        "total_lengths": [4] * len(occurrences),
        "loss_masks": [np.array([1, 0, 1]) for _ in occurrences],
        "rollout_log_probs": column(-1, -1, -1),
        "raw_reward": list(raw_reward),
    }
    if computed:
        data |= {
            "log_probs": column(-2, -99, -0.5),
            "entropy": column(1, 99, 3),
            "advantages": column(4, 99, 4),
        }
    path = rig.run / "train_data" / f"0_{rank}.pt"
    path.parent.mkdir(exist_ok=True)
    write_with_tensors(
        path, {"rollout_id": 0, "rank": rank, "cp_size": cp_size, "rollout_data": data}
    )
    return path


@pytest.fixture(autouse=True)
def step(rig):
    write_pt(rig.run / "rollout_data" / "0.pt", LEAVES)
    rig.scan()


def values(rig, occurrence):
    (row,) = rig.rows("sample", step=0, sample_index=7, occurrence=occurrence)
    return [row[name] for name in VALUES], row["train_note"]


def test_leaves_of_equal_length_are_told_apart_and_repeated_ranks_count_once(rig):
    for rank in range(4):
        shard(rig, rank, [1, 0], computed=rank in (1, 2))
    assert values(rig, 0) == ([10, 0.75, 2, 4], None)
    assert values(rig, 1) == ([11, 1.5, 4, 8], None)


def test_missing_stale_and_half_written_shards_give_nulls(rig):
    assert values(rig, 0) == ([None] * 4, None)
    shard(rig, 0, [0, 1], last_token=40)
    assert values(rig, 0)[0] == [None] * 4
    path = shard(rig, 1, [0])
    assert (values(rig, 0)[0][0], values(rig, 1)[0]) == (10, [None] * 4)
    path.write_bytes(path.read_bytes()[:-50])
    numbers, note = values(rig, 0)
    assert (numbers, "unfinished" in note) == ([None] * 4, True)


def test_leaves_with_the_same_tokens_go_by_what_else_they_hold(rig):
    twins = [LEAVES[0] | {"rollout_log_probs": [-n] * 3} for n in (1, 2)]
    write_pt(rig.run / "rollout_data" / "0.pt", twins)
    shard(rig.scan(), 0, [0, 1], same_tokens=True)
    assert [values(rig, occurrence)[0][3] for occurrence in (0, 1)] == [4, 8]
    write_pt(rig.run / "rollout_data" / "0.pt", [twins[0], twins[0] | {"reward": 0}])
    numbers, note = values(rig.scan(), 1)
    assert (numbers, "cannot be told apart" in note) == ([None] * 4, True)


def test_the_spaces_of_sentencepiece_tokens_are_kept(rig):
    vocabulary = {"<unk>": 0, "x": 1, "▁the": 2, "▁test": 3, "s": 4}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    described = {
        "version": "1.0",
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "Fuse"}, strip]},
    }
    write(rig.run / "tokenizer" / "tokenizer.json", json.dumps(described).encode())
    assert [row["text"] for row in rig.rows("tokens", step=0, sample_index=7)] == [
        " the",
        " test",
        "s",
    ]


def test_a_raw_reward_of_another_batch_is_not_trusted(rig):
    shard(rig, 0, [0], raw_reward=(1, 2, 3))
    assert values(rig, 0)[0] == [None, 0.75, 2, 4]


def test_slices_of_context_parallel_ranks_are_null_with_the_reason(rig):
    shard(rig, 0, [0], cp_size=2)
    numbers, note = values(rig, 0)
    assert (numbers, "cp_size 2" in note) == ([10, None, None, None], True)


def test_a_window_of_tokens(rig):
    shard(rig, 0, [0])
    at = {"step": 0, "sample_index": 7}
    assert [row["position"] for row in rig.rows("tokens", **at)] == [1, 2, 3]
    answer = rig.api("tokens", **at, start=0, end=3).json()
    assert answer["total"] == 4
    assert [tuple(row.values()) for row in answer["rows"]] == [
        (0, 1, None, None, None, None, None, None),
        (1, 2, None, 1, -1, -2, 4, 1),
        (2, 3, None, 0, -1, -99, 99, 99),
    ]
    assert rig.rows("tokens", **at, start=9) == rig.rows("tokens", **at, start=3, end=1) == []


@pytest.mark.parametrize("installed", [True, False])
def test_token_text_needs_the_optional_extra(sample_runs, monkeypatch, installed):
    tokens._load_tokenizer.cache_clear()
    if not installed:
        monkeypatch.setitem(sys.modules, "tokenizers", None)
    rows = sample_runs.rows(
        "tokens", run="miles-agent", step=549, sample_index=35147, start=0, end=2
    )
    tokens._load_tokenizer.cache_clear()
    assert [row["text"] for row in rows] == (["t7", "t69"] if installed else [None, None])
