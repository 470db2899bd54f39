import itertools
import random

import pytest

from exporter.queries.causes import fold
from tests.support.dumps import sample, write_jsonl, write_pt

HEALTHY = 12
DEAD = {f"h{number}" for number in range(7)}


def batch(step, change=lambda row, chance: None, size=256):
    """Groups of eight, ten datasets and 48 hosts. `change` edits each row."""
    chance, rows = random.Random(step), []
    for n in range(size):
        row = sample(n, group=n // 8, dataset=f"d{n // 8 % 10}", prompt=f"task {step} {n // 8}")
        row["metadata"]["host"] = f"h{chance.randrange(48)}"
        change(row, chance)
        rows.append(row)
    return rows


def write_run(rig, change, steps=1, usual=lambda row, chance: None, size=256, write=write_jsonl):
    extension = "pt" if write is write_pt else "jsonl"
    for step in range(HEALTHY + steps):
        rows = batch(step, usual if step < HEALTHY else change, size)
        write(rig.run / f"{step}.{extension}", rows)
    return rig.settle()


def fail_if(test, reason="env_error: lost"):
    def change(row, chance):
        if test(row, chance):
            row["metadata"]["stop_reason"] = reason

    return change


on_dead_host = fail_if(lambda row, chance: row["metadata"]["host"] in DEAD)


def leads(rig, **params):
    rows = rig.rows("explain", **{"step": HEALTHY, **params})
    return {(row["field"], row["value"]) for row in rows if row["field"] != "stop_detail"}


def assert_links_open_their_samples(rig, rows):
    assert rows
    for row in rows:
        url = row["url"].replace("/step?", "/search?").replace("/search?", "/api/v1/search?")
        assert rig.get(url).json()["total"] == row["count"], row


def test_the_cause_and_the_place_of_a_shift(rig):
    def change(row, chance):
        row["metadata"]["zone"] = "west" if row["index"] % 2 else "east"

    def failing(row, chance):
        change(row, chance)
        if row["index"] % 2 == 0 and row["index"] < 48:
            row["metadata"]["stop_reason"] = f"env_error: box {row['index']:07x}f1 lost after 3 s"

    rows = write_run(rig, failing, usual=change, size=64).rows("explain", step=HEALTHY)
    keys = ("field", "value", "count", "groups", "rate", "rest_rate", "baseline_rate")
    assert [tuple(map(row.get, keys)) for row in rows] == [
        ("stop_detail", "env_error: box <id> lost after <n> s", 24, 6, 0.375, None, 0),
        ("metadata.zone", "east", 24, 6, 0.75, 0, 0),
    ]
    assert rows[0]["example"] == "env_error: box 0000000f1 lost after 3 s"
    assert rows[1]["comparison"] == "75% here, 0% elsewhere, 0% before"
    assert rig.rows("explain", step=HEALTHY, signal="stop_reason", name="env_error") == rows
    assert rig.rows("explain", step=11) == rig.rows("explain", step=HEALTHY, name="absent") == []
    assert_links_open_their_samples(rig, rows)


def test_failures_that_are_independent_of_every_field_have_no_lead(rig):
    write_run(rig, fail_if(lambda row, chance: chance.random() < 0.2), size=512)
    assert [row["field"] for row in rig.rows("explain", step=HEALTHY)] == ["stop_detail"]


def test_a_group_that_fails_together_counts_as_one(rig):
    """Both groups of a small dataset fail, but so do six of the other 27."""
    groups = {9, 19, 0, 1, 12, 13, 24, 25}
    failing = fail_if(lambda row, chance: row["group_index"] in groups)
    assert leads(write_run(rig, failing, size=232), name="env_error") == set()


def test_dead_hosts_are_named_and_nothing_that_merely_goes_with_them(rig):
    def place(row, chance):
        row["metadata"]["rack"] = f"r{int(row['metadata']['host'][1:]) // 12}"

    write_run(rig, lambda *row: (place(*row), on_dead_host(*row)), usual=place, size=512)
    assert leads(rig) == {("metadata.host", host) for host in DEAD}


def test_a_key_that_repeats_the_ending_does_not_hide_the_hosts(rig):
    def change(row, chance):
        on_dead_host(row, chance)
        row["metadata"]["crashed"] = row["metadata"]["host"] in DEAD

    write_run(rig, change, usual=lambda row, _: row["metadata"].update(crashed=False), size=512)
    assert leads(rig) >= {("metadata.host", host) for host in DEAD}


def test_the_steps_of_a_shift_are_pooled(rig):
    """In one step a failing dataset is a single group, which proves nothing."""
    failing = fail_if(lambda row, chance: row["dataset"] == "d9" or row["group_index"] == 0)
    write_run(rig, failing, steps=8, size=80)
    rows = [row for row in rig.rows("explain", step=HEALTHY) if row["dataset"] is None]
    assert {(row["from_step"], row["to_step"]) for row in rows} == {(HEALTHY, HEALTHY + 7)}
    assert [(row["value"], row["count"]) for row in rows[1:]] == [("d0", 64), ("d9", 64)]
    assert_links_open_their_samples(rig, rows)


def test_what_has_always_failed_is_no_lead(rig):
    hard = fail_if(lambda row, chance: row["metadata"]["host"] in {"h40", "h41"})
    write_run(rig, lambda *row: (hard(*row), on_dead_host(*row)), steps=3, usual=hard, size=512)
    assert leads(rig, step=5, name="env_error") == {("metadata.host", h) for h in ("h40", "h41")}
    assert leads(rig) == {("metadata.host", host) for host in DEAD}


def test_a_key_with_hundreds_of_values(rig):
    def place(row, chance):
        row["metadata"]["image"] = f"image-{(row['index'] * 7) % 300}"

    broken = fail_if(lambda row, chance: row["metadata"]["image"] == "image-14")
    write_run(rig, lambda *row: (place(*row), broken(*row)), size=1200)
    assert leads(rig, name="env_error") == {("metadata.image", "image-14")}


@pytest.mark.parametrize("write", [write_jsonl, write_pt])
def test_trace_ids_are_not_blamed_and_keys_that_were_left_out_are_named(rig, write):
    def change(row, chance):
        row["metadata"] |= {"trace_id": f"t{row['index']}", "seconds": chance.random()}
        fail_if(lambda row, chance: chance.random() < 0.3)(row, chance)

    answer = write_run(rig, change, size=144, write=write).api("explain", step=HEALTHY).json()
    assert [row["field"] for row in answer["rows"]] == ["stop_detail"]
    assert [key["field"] for key in answer["left_out"]] == ["metadata.trace_id"]


def test_each_cause_has_its_count_and_a_real_example(rig):
    frames = "".join(f'  File "env.py", line {n}, in step\n    run()\n' for n in range(150))
    traceback = f"Traceback (most recent call last):\n{frames}KeyError: 'answer'"
    errors = [f"HTTP 429 after {n} s" for n in range(299)] + ["HTTP 503"] * 34 + [traceback] * 5
    rows = [sample(n, "has_error") for n in range(len(errors))]
    for row, error in zip(rows, errors, strict=True):
        row["metadata"]["error"] = error
    write_jsonl(rig.run / "0.jsonl", rows)
    found = rig.settle().rows("explain", step=0, name="has_error")
    assert [(row["value"], row["count"]) for row in found] == [
        ("HTTP 429 after <n> s", 299),
        ("HTTP 503", 34),
        ("KeyError: 'answer'", 5),
    ]
    assert found[0]["example"] == "HTTP 429 after 0 s"
    assert found[2]["example"].endswith("run()\nKeyError: 'answer'")
    assert "sample_index=333" in found[2]["example_url"]
    assert_links_open_their_samples(rig, found)


@pytest.mark.parametrize(
    ("signal", "change", "rates"),
    [
        ("reward", {"reward": -3.0}, (-3, 0.5, 0.5)),
        ("unscored", {"reward": None}, (1, 0, 0)),
        ("flat_groups", {"reward": 1.0}, (1, 0, 0)),
        ("length", {"response_length": 900}, (900, 5, 5)),
    ],
)
def test_the_other_signals_are_explained(rig, signal, change, rates):
    write_run(rig, lambda row, _: row["dataset"] == "d3" and row.update(change), size=640)
    row = rig.rows("explain", step=HEALTHY, signal=signal)[0]
    assert (row["value"], row["rate"], row["rest_rate"], row["baseline_rate"]) == ("d3", *rates)
    assert_links_open_their_samples(rig, [row])


def test_within_a_dataset_only_its_own_samples_are_compared(rig):
    def change(row, chance):
        row["metadata"]["grader"] = f"g{row['index'] % 2}"
        if row["dataset"] == "d1" and row["index"] % 2:
            row["reward"], row["metadata"]["error"] = None, "grader exited with code 137"

    write_run(rig, change, size=512)
    rows = rig.rows("explain", step=HEALTHY, signal="unscored", dataset="d1")
    assert [(row["value"], row["rate"], row["dataset"]) for row in rows] == [
        ("grader exited with code 137", 0.5, "d1"),
        ("g1", 1, "d1"),
    ]
    assert_links_open_their_samples(rig, rows)


@pytest.mark.parametrize(
    ("text", "folded"),
    [
        ("pod 0b9f6c1e-52aa-4c0e-9d11-7e3f2a6b8c40  died", "pod <id> died"),
        ("box 3ae74651, box 12345678, req_8fK2xQ9z", "box <id>, box <id>, req_<id>"),
        ("10.0.3.7:8080 took 1.5s", "<n>:<n> took <n>s"),
        ("http://10.0.3.7:80 took 429 ms", "http://<n>:<n> took <n> ms"),
        ("decade of facade", None),
        ("HTTP/1.1 503", None),
        ("Error code: 429 - {'status_code': 429}", None),
        ("502 Server Error: Bad Gateway", None),
        ("returned non-zero exit status 137.", None),
        ("returncode=-9, [Errno 111], signal 11", None),
        (
            'env_error: Traceback (most recent call last):\n  File "a", line 1\n    f()\n'
            "OSError: no space\non disk 2",
            "env_error: OSError: no space on disk <n>",
        ),
        ("a" * 20 + " x" * 400 + " the end", "a" * 20 + " x" * 65 + "…x" + " x" * 70 + " the end"),
    ],
)
def test_folding_drops_ids_and_numbers_but_keeps_codes(text, folded):
    assert fold(text) == (folded or text)


def test_dead_hosts_are_named_and_not_an_ending_that_is_rare_and_has_not_moved(rig):
    usual = fail_if(lambda row, chance: chance.random() < 0.013, "max_turns: 30 turns")

    def change(row, chance):
        usual(row, chance)
        row["reward"] *= int(row["metadata"]["host"][1:]) >= 12

    write_run(rig, change, steps=3, usual=usual, size=512)
    fields = [row["field"] for row in rig.rows("explain", step=HEALTHY + 1, signal="reward")]
    assert fields[:12] == ["metadata.host"] * 12
    assert "stop_detail" not in fields


def test_a_number_is_a_lead_beyond_a_level_but_a_clock_is_none(rig):
    clock = itertools.count()

    def usual(row, chance):
        row["metadata"] |= {"wait": chance.uniform(1, 5), "at": next(clock) + 0.5}
        row["metadata"]["noise"] = chance.random()

    def change(row, chance):
        usual(row, chance)
        if chance.random() < 0.3:
            row["metadata"] |= {"wait": chance.uniform(40, 60), "stop_reason": "timeout"}

    rows = write_run(rig, change, steps=2, usual=usual).rows("explain", step=HEALTHY)
    (row,) = [row for row in rows if row["field"].startswith("signal.")]
    assert (row["field"], row["baseline_rate"]) == ("signal.meta.wait", 0)
    assert 5 <= float(row["value"].removeprefix(">")) <= 40
    assert row["comparison"].endswith("stop reason timeout is 100% with it and 0% without")
    assert_links_open_their_samples(rig, [row])
