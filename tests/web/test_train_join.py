import json
import shutil
import sys
from pathlib import Path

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
    write_with_tensors(path, {"rollout_id": 0, "rank": rank, "cp_size": 1, "rollout_data": data})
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


def slices(values, total, cp_size, padded=None):
    """What each rank keeps: two chunks of the padded sequence, the second counted from the end."""
    width = -(-(padded or total) // (2 * cp_size))
    sequence = [None] * (total - len(values) - 1) + list(values)
    chunks = [sequence[n * width : (n + 1) * width] for n in range(2 * cp_size)]
    kept = (chunks[rank] + chunks[-1 - rank] for rank in range(cp_size))
    return [np.array([v for v in part if v is not None], np.float32) for part in kept]


def split_step(rig, lengths, cp_size, *, recorded=True, padded=None, ranks=None):
    """Two tensor-parallel copies of each rank, in two pipeline stages."""
    rows = [
        sample(n, tokens=list(range(total)), response_length=length)
        for n, (total, length) in enumerate(lengths)
    ]
    write_pt(rig.run / "rollout_data" / "1.pt", rows)
    for rank in ranks or range(4 * cp_size):
        cp_rank = rank // 2 % cp_size

        def column(scale, cp_rank=cp_rank):
            return [
                slices(scale * np.arange(1, length + 1), total, cp_size, padded)[cp_rank]
                for total, length in lengths
            ]

        data = {
            "sample_indices": list(range(len(lengths))),
            "tokens": [np.arange(total) for total, _ in lengths],
            "response_lengths": [length for _, length in lengths],
            "total_lengths": [total for total, _ in lengths],
            "max_seq_lens": [padded] * len(lengths),
            "rollout_log_probs": column(-1),
        }
        if rank >= 2 * cp_size:
            data |= {"log_probs": column(-2), "advantages": column(3)}
        saved = {"rank": rank, "rollout_data": data}
        if recorded:
            saved |= {"cp_rank": cp_rank, "cp_size": cp_size}
            saved["qkv_format"] = "bshd" if padded else "thd"
        write_with_tensors(rig.run / "train_data" / f"1_{rank}.pt", saved)
    return rig.scan()


@pytest.mark.parametrize(
    ("cp_size", "options"),
    [(2, {}), (4, {}), (2, {"padded": 64}), (2, {"recorded": False}), (4, {"recorded": False})],
    ids=["two ranks", "four ranks", "padded", "two old shards", "four old shards"],
)
def test_the_slices_of_context_parallel_ranks_are_reassembled(rig, cp_size, options):
    lengths = [(11, 8), (41, 40), (40, 7), (30, 1), (57, 33)]
    split_step(rig, lengths, cp_size, **options)
    for index, (_, length) in enumerate(lengths):
        rows = rig.rows("tokens", step=1, sample_index=index)
        assert [(r["rollout_log_prob"], r["train_log_prob"], r["advantage"]) for r in rows] == [
            (-n, -2 * n, 3 * n) for n in range(1, length + 1)
        ]
    (row,) = rig.rows("sample", step=1, sample_index=0)
    assert (row["mean_abs_lp_diff"], row["advantage_mean"], row["train_note"]) == (4.5, 13.5, None)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_missing_context_parallel_rank_gives_nulls_and_says_so(rig, recorded):
    split_step(rig, [(11, 8)], 2, recorded=recorded, ranks=[0, 1, 4, 5])
    (row,) = rig.rows("sample", step=1, sample_index=0)
    assert (row["advantage_mean"], "context-parallel" in row["train_note"]) == (None, True)


def test_shards_that_torch_saved_before_they_named_their_cp_rank(rig):
    shutil.copytree(
        Path(__file__).parents[1] / "data" / "train-dumps" / "miles-old-cp", rig.dumps / "old"
    )
    (row,) = rig.scan().rows("sample", run="old", step=0, sample_index=0)
    assert ([row[name] for name in VALUES], row["train_note"]) == ([1, 1, None, 1], None)


def slime_step(rig, dump, train_dump, indices=(7, 7), last_tokens=(4, 4), trained_tokens=None):
    rows = [
        sample(0, tokens=[1, 2, 3, last], response_length=3, session_id=None) | {"index": index}
        for index, last in zip(indices, last_tokens, strict=True)
    ]
    trained = [
        {
            "sample_index": index,
            "rollout_position": n,
            "tokens": np.array([1, 2, 3, trained_tokens or last]),
            "response_lengths": 3,
            "loss_masks": np.array([1, 0, 1]),
            "log_probs": np.array([-2, -99, -1], np.float32),
            "rollout_log_probs": np.array([-1, -1, -1], np.float32),
            "advantages": np.full(3, n + 4, np.float32),
        }
        for n, (index, last) in enumerate(zip(indices, last_tokens, strict=True))
    ]
    write_pt(rig.dumps / "slime" / dump, rows)
    saved = {"format_version": 2, "samples": trained, "dp_shards": [], "raw_reward": [10, 11]}
    write_with_tensors(rig.dumps / "slime" / train_dump, saved)
    (run,) = (name for name in rig.scan().runs() if name != "run")
    listed = rig.rows("samples", run=run, step=3)
    at = ({"sample_index": r["sample_index"], "occurrence": r["sample_occurrence"]} for r in listed)
    return [rig.rows("sample", run=run, step=3, **each)[0] for each in at]


@pytest.mark.parametrize(
    ("dump", "train_dump", "options"),
    [
        ("rollout_data/3.pt", "train_data/3.pt", {}),
        ("debug/data_3.pt", "debug/train_3.pt", {"indices": (0, 1)}),
        ("rollout_data/3.pt", "train_data/3.pt", {"indices": (None, None), "last_tokens": (4, 5)}),
    ],
    ids=["equal leaves", "beside the dump", "no indices"],
)
def test_slimes_train_dump_is_joined(rig, dump, train_dump, options):
    rows = slime_step(rig, dump, train_dump, **options)
    assert [[row[name] for name in VALUES] for row in rows] == [
        [10, 0.5, None, 4],
        [11, 0.5, None, 5],
    ]


def test_equal_samples_without_indices_are_not_guessed_apart(rig):
    rows = slime_step(rig, "rollout_data/3.pt", "train_data/3.pt", indices=(None, None))
    assert [(r["raw_reward"], "told apart" in r["train_note"]) for r in rows] == [(None, True)] * 2


def test_a_slime_train_dump_of_another_attempt_is_not_joined(rig):
    row, _ = slime_step(rig, "rollout_data/3.pt", "train_data/3.pt", trained_tokens=9)
    assert (row["raw_reward"], "another attempt" in row["train_note"]) == (None, True)


def test_a_window_too_wide_to_show_keeps_the_end_that_was_named(rig):
    write_pt(rig.run / "rollout_data" / "1.pt", [sample(0, tokens=[5] * 30_000, response_length=0)])
    rows = rig.scan().rows("tokens", step=1, sample_index=0, end=30_000)
    assert (rows[0]["position"], rows[-1]["position"]) == (10_000, 29_999)


def test_a_samples_other_fields_are_shown_without_their_bulk(rig):
    own = {"label": "42", "top_p_ids": list(range(500)), "experts": np.zeros((90, 8), np.int32)}
    write_pt(rig.run / "rollout_data" / "1.pt", [sample(0, tokens=[1, 2], **own)])
    assert rig.scan().rows("sample", step=1, sample_index=0)[0]["fields"] == {
        "index": 0,
        "group_index": 0,
        "status": "completed",
        "reward": 0,
        "response_length": 5,
        "label": "42",
        "top_p_ids": "<list of 500>",
        "experts": "<int32 array of shape [90, 8]>",
    }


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
