"""What a row takes from the rows before it is the same however the file is split into reads."""

import pytest

from tests.support.dumps import append, lines
from tests.support.formats import Follower


def read_in_pieces(path, rows, size):
    follower, steps = Follower(path), []
    for start in range(0, len(rows), size):
        append(path, lines(rows[start : start + size]))
        follower.read()
        steps += [s.step for s in follower.last.segments for _ in range(s.start, s.stop)]
    return follower.table, steps


@pytest.mark.parametrize("size", [1, 2, 9])
def test_adjacent_rows_with_one_prompt_are_a_group(tmp_path, size):
    rows = [{"step": 1, "prompt": text, "completion": "x", "advantage": 0.0} for text in "aabba"]
    table, _ = read_in_pieces(tmp_path / "completions/completions_00001.jsonl", rows, size)
    assert [table.coded["group"][row] for row in range(5)] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("size", [1, 2, 9])
def test_an_episode_without_a_step_takes_that_of_the_train_episode_before(tmp_path, size):
    def episode(kind, dispatched, arrived=None):
        traces = [{"nodes": [], "ok": True, "info": {"arrival": {"step": arrived}}}]
        run = {"type": "train", "work": {"type": kind, "step": dispatched}}
        return {"id": "e", "run": run, "ok": bool(arrived), "traces": traces if arrived else []}

    rows = [episode("train", 1), episode("train", 2, 4), episode("eval", 3), episode("train", 2)]
    _, steps = read_in_pieces(tmp_path / "monitors/file/traces/stream/00000.jsonl", rows, size)
    assert steps == [1, 4, 3, 4]
