"""A leaf shows its own conversation or none."""

import json
import os

import pytest

from exporter.transcripts.messages import rows_of
from tests.support.dumps import append, sample, write_jsonl, write_pt
from tests.support.tools import REPO


def leaf(text, **fields):
    return sample(7, **{"response": f"<think>hm</think> {text}", **fields})


def sidecar_row(text, **fields):
    messages = [{"role": "user", "content": "task 7"}, {"role": "assistant", "content": text}]
    return {
        "sample_index": 7,
        "group_index": 1,
        "status": "completed",
        "reward": 1.0,
        "prompt": "task 7",
        "messages": messages,
        **fields,
    }


def dump(rig, leaves, rows):
    path = write_jsonl(rig.run / "trajectory" / "0.jsonl", rows) if rows is not None else None
    write_pt(rig.run / "rollout_data" / "0.pt", leaves)
    rig.scan()
    return path


def shown(rig, count):
    """Each leaf's last message, or the start of the note that says why it has none."""
    result = []
    for occurrence in range(count):
        at = {"step": 0, "sample_index": 7, "occurrence": occurrence}
        messages, note = (
            rig.rows("messages", **at),
            rig.rows("sample", **at)[0]["conversation_note"],
        )
        result.append(
            messages[-1]["content"]
            if messages
            else note and ("stale" if "attempt" in note else "ambiguous")
        )
    return result


def test_the_stored_occurrence_decides(rig):
    path = dump(
        rig,
        [leaf("a"), leaf("b"), leaf("c")],
        [sidecar_row("c", sample_occurrence=2), sidecar_row("b", sample_occurrence=1)],
    )
    append(path, b'{"sample_index": 7, "sample_occ')
    assert shown(rig, 3) == [None, "b", "c"]
    assert rig.column("samples") == {0: 3}


@pytest.mark.parametrize(
    ("leaves", "rows", "expected"),
    [
        ([leaf("x1"), leaf("x2")], [sidecar_row("x1"), sidecar_row("x2")], ["x1", "x2"]),
        ([leaf("x1"), leaf("x2")], [sidecar_row("x2")], [None, "x2"]),
        ([leaf("", reward=0), leaf("")], [sidecar_row("x")], [None, "x"]),
        (
            [leaf("x"), leaf("x"), leaf("y")],
            [sidecar_row("x"), sidecar_row("y")],
            ["ambiguous", "ambiguous", "y"],
        ),
    ],
    ids=["by position", "by text", "by reward", "ambiguous"],
)
def test_an_old_sidecar(rig, leaves, rows, expected):
    dump(rig, leaves, rows)
    assert shown(rig, len(leaves)) == expected


@pytest.mark.parametrize(
    "other", [{"reward": 0}, {"status": "aborted"}, {"prompt": "?"}, {"group_index": 2}]
)
def test_a_row_that_disagrees_with_the_sample_is_not_shown(rig, other):
    dump(rig, [leaf("x")], [sidecar_row("x", sample_occurrence=0, **other)])
    assert shown(rig, 1) == ["stale"]


def test_a_sidecar_left_by_a_replaced_attempt_is_not_shown(rig):
    dump(rig, [leaf("before")], [sidecar_row("before", sample_occurrence=0)])
    assert shown(rig, 1) == ["before"]
    dump(rig, [leaf("after")], None)
    assert shown(rig, 1) == ["stale"]
    dump(rig, [leaf("after")], [sidecar_row("after", sample_occurrence=0)])
    assert shown(rig, 1) == ["after"]


@pytest.mark.parametrize("response", ["", "Done. But differently."])
def test_nor_when_its_text_cannot_give_it_away(rig, response):
    dump(rig, [leaf("Done.")], [sidecar_row("Done.", sample_occurrence=0)])
    dump(rig, [leaf("", response=response)], None)
    assert shown(rig, 1) == ["stale"]


def test_a_leaf_without_a_response_could_own_any_row(rig):
    dump(rig, [leaf("the sibling said 42"), leaf("", response="")], [sidecar_row("4")])
    assert shown(rig, 2) == ["ambiguous", "ambiguous"]


def test_no_index_a_padded_name_and_a_float32_reward(rig):
    rows = [
        sidecar_row(f"x{n}", sample_index=None, sample_occurrence=n, reward=0.1) for n in range(2)
    ]
    write_jsonl(rig.run / "trajectory" / "007.jsonl", rows)
    leaves = [leaf(f"x{n}", reward=0.10000000149) | {"index": None} for n in range(2)]
    write_pt(rig.run / "rollout_data" / "007.pt", leaves)
    assert rig.scan().rows("messages", step=7, sample_index=1)[-1]["content"] == "x1"


@pytest.mark.parametrize("seconds", [-3600, 60])
def test_nor_is_one_whose_text_and_time_both_differ(rig, seconds):
    path = dump(rig, [leaf("own")], [sidecar_row("other", sample_occurrence=0)])
    assert (
        "does not occur in the sample's response"
        in rig.rows("sample", step=0, sample_index=7)[0]["conversation_note"]
    )
    os.utime(path, (rig.now() + seconds,) * 2)
    assert shown(rig, 1) == ["stale"]


@pytest.mark.parametrize("seconds_later", [0.02, 600])
def test_a_file_rewritten_without_its_dump_has_a_note(rig, seconds_later):
    path = dump(rig, [leaf("Done.")], [sidecar_row("Done.", sample_occurrence=0)])
    assert rig.rows("sample", step=0, sample_index=7)[0]["conversation_note"] is None
    rewritten = sidecar_row("Done.", sample_occurrence=0)
    rewritten["messages"].insert(1, {"role": "tool", "content": "of the next attempt"})
    write_jsonl(path, [rewritten])
    os.utime(path, (rig.now() + seconds_later,) * 2)
    assert "another attempt" in rig.rows("sample", step=0, sample_index=7)[0]["conversation_note"]


def test_prompt_and_response_can_stand_in_for_a_conversation(rig):
    dump(rig, [leaf("x")], None)
    rows = rig.rows("messages", step=0, sample_index=7, fallback="true")
    assert [(row["role"], row["content"]) for row in rows] == [
        ("prompt", "task 7"),
        ("response", "<think>hm</think> x"),
    ]


def test_each_policy_shows_its_own_conversations(rig):
    for policy in ("solver", "verifier"):
        row = sidecar_row(f"I am the {policy}", sample_occurrence=0)
        write_jsonl(rig.run / "trajectory" / f"{policy}_0.jsonl", [row])
        own = leaf(f"I am the {policy}", trainer_model_id=policy)
        write_pt(rig.run / "rollout_data" / f"{policy}_0.pt", [own])
    replies = [
        rig.rows("messages", run=run, step=0, sample_index=7)[-1]["content"]
        for run in rig.scan().runs()
    ]
    assert replies == ["I am the solver", "I am the verifier"]


def test_shapes_of_messages():
    arguments = json.dumps({"cmd": "if x:\n    y", "n": 1})
    call = json.dumps({"function": {"name": "bash", "arguments": arguments}})
    parts = [
        {"type": "thinking", "thinking": "hm"},
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": "data:"},
    ]
    first, second, third = rows_of(
        [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "user", "content": parts},
            3,
        ]
    )
    assert (first.content, first.tool_calls_text) == (
        None,
        "bash\n  cmd:\n    if x:\n        y\n  n: 1",
    )
    assert (second.content, second.reasoning) == ("look\n[image_url]", "hm")
    assert (third.role, third.content) == ("unknown", "3")


@pytest.mark.parametrize("run", ["miles-agent", "miles-old-sidecar"])
def test_search_and_export_see_the_conversations_that_the_pages_show(rig, run):
    rig.start(REPO / "tests/data/runs" / run).scan()
    at = {"run": run, "step": 549}
    lines = [json.loads(line) for line in rig.api("export", **at).text.splitlines()]
    assert [line["messages"] for line in lines] == [
        rig.rows("messages", id=line["id"], **at) for line in lines
    ]
    with_messages = [line["id"] for line in lines if line["messages"]]
    assert len(with_messages) > 10
    for route in ("search", "samples"):
        found = rig.rows(route, q="You fix failing tests.", **at)
        assert [row["id"] for row in found] == with_messages


@pytest.mark.parametrize("text", ['echo "café"', "cmd: echo"])
def test_search_finds_arguments_as_the_page_shows_them(rig, text):
    call = {"function": {"name": "bash", "arguments": json.dumps({"cmd": 'echo "café"'})}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    write_jsonl(rig.run / "0.jsonl", [sample(0), sample(1, messages=messages), sample(2)])
    assert [row["sample_index"] for row in rig.scan().rows("search", q=text)] == [1]


@pytest.mark.parametrize("old", [False, True], ids=["with occurrences", "without"])
def test_a_sample_with_only_a_side_file_has_a_preview_length_and_task(rig, old):
    leaves = [leaf("", response="", prompt=None, response_length=None) for _ in range(3)]
    rows = [sidecar_row("x" * n, **{} if old else {"sample_occurrence": n - 1}) for n in (1, 2, 3)]
    rows[1]["reward"] = 0
    dump(rig, leaves, rows)
    found = rig.rows("samples", step=0)
    assert [(row["preview"], row["characters"]) for row in found] == [("x", 1), ("", 0), ("xxx", 3)]
    assert [bool(row["task"]) for row in found] == [True, False, True]
    assert shown(rig, 3) == ["x", "stale", "xxx"]
