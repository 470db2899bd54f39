"""What a row means."""

import copy

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.ingest.dump import read_dump
from exporter.ledger.batch import Job
from exporter.signals.columns import Columns
from exporter.signals.extract import (
    MOST_METADATA_KEYS,
    ReadingSettings,
    extract,
    left_out_keys,
    sample_keys,
)
from exporter.signals.step import StepSamples
from exporter.signals.summarise import summarise, summarise_each
from exporter.signals.table import MISSING, SampleTable
from exporter.signals.values import LONGEST_DETAIL
from exporter.trainers.custom import CustomLayout
from exporter.trainers.miles import MILES
from exporter.trainers.plain import PLAIN
from exporter.trainers.prime_rl import PRIME_RL_ROLLOUTS
from exporter.trainers.registry import BUILT_IN
from exporter.trainers.relax import RELAX
from exporter.trainers.verifiers import VERIFIERS, VERIFIERS_TRACES
from tests.support.dumps import write_jsonl, write_pt


def step_of(rows, layout=PLAIN, **settings):
    return StepSamples(extract(Columns(rows), layout, ReadingSettings(**settings)))


@pytest.mark.parametrize(
    ("row", "reason", "detail"),
    [
        ({"metadata": {"rollout_stop_reason": " tool:limit "}}, "tool:limit", "tool:limit"),
        ({"metadata": {"stop_reason": "env_error: timeout"}}, "env_error", "env_error: timeout"),
        ({"rollout_stop_reason": "a", "metadata": {"stop_reason": "b"}}, "a", "a"),
        ({"stop_reason": "a", "metadata": {"stop_reason": "b"}}, "b", "b"),
        ({"metadata": {"rollout_stop_reason": " ", "stop_reason": "b"}}, "b", "b"),
        ({"metadata": {"stop_reason": ": x", "exit_status": "late: 3"}}, "late", "late: 3"),
        ({"metadata": {"stop_reason": 7, "abort_reason": "oom"}}, "oom", "oom"),
        ({"stop_reason": ["a"], "status": "failed"}, "unknown", None),
        ({"metadata": None}, "unknown", None),
        ({"metadata": "text"}, "unknown", None),
        ({"stop_reason": "a\ud800"}, "a\ufffd", "a\ufffd"),
    ],
)
def test_stop_reason(row, reason, detail):
    step = step_of([row])
    assert (step.stop_reasons[0], step.table.column("stop_detail")[0]) == (reason, detail)


def test_status_and_reason_are_separate():
    step = step_of([{"status": "completed", "metadata": {"exit_status": "timeout"}}], MILES)
    assert (step.stop_reasons[0], step.statuses[0]) == ("timeout", "completed")


def test_the_fallback_comes_last():
    rows = [
        {"info": [{"why": "a: b"}]},
        {"info": [{"why": "a"}], "stop_reason": "own"},
        {"info": []},
    ]
    step = step_of(rows, stop_reason_fallback="info.0.why")
    assert [step.stop_reasons[n] for n in range(3)] == ["a", "own", "unknown"]


def test_the_status_as_a_fallback_is_the_exported_one():
    rows = [{"status": "completed", "metadata": {"truncated": True}}, {"status": "COMPLETED"}]
    stats = summarise(step_of(rows, MILES, stop_reason_fallback="status"))
    assert stats.stop_reasons == stats.statuses == {"completed": 1, "truncated": 1}


def test_a_group_named_by_text_renumbers_no_other():
    assert step_of([{"group_index": group} for group in (7, "g", 3)]).groups.names == [7, 8, 3]


def test_relax_takes_no_field_of_miles():
    row = {"weight_versions": ["1", "2"], "metadata": {"exit_status": "timeout"}}
    stats = summarise(step_of([row], RELAX))
    assert (stats.stop_reasons, stats.recorded["turns"]) == ({"unknown": 1}, 0)


def test_a_truncated_leaf_of_slime_is_not_completed():
    rows = [{"status": s, "metadata": {"truncated": True}} for s in ("completed", "aborted")]
    assert summarise(step_of(rows, MILES)).statuses == {"truncated": 1, "aborted": 1}


@pytest.mark.parametrize(
    ("value", "turns"),
    [
        (0, 0),
        (3.0, 3),
        ("3", 3),
        (" 3.0", 3),
        *((bad, 2) for bad in (-1, 2.5, True, "x", None, 2**70, "²")),
    ],
)
def test_turns_that_are_no_count_fall_to_the_next_source(value, turns):
    row = {"metadata": {"rollout_turns": value}, "weight_versions": ["1", "1"]}
    assert step_of([row], MILES).turns.tolist() == [turns]


def test_the_default_turn_counts_but_is_not_recorded():
    stats = summarise(step_of([{"weight_versions": []}, {"rollout_turns": 2}], MILES))
    turns = stats.turns
    assert (turns.p50, turns.p90, turns.p95, turns.p99) == (1.5, 1.9, 1.95, 1.99)
    assert stats.recorded["turns"] == 0.5


def test_one_long_episode():
    stats = summarise(step_of([{"rollout_turns": turns} for turns in [2] * 9 + [40]]))
    assert stats.turns.p90 == pytest.approx(5.8)


def test_unscored_samples():
    stats = summarise(step_of([{"reward": r} for r in (1, 0, None, float("nan"), {"acc": 1})]))
    assert (stats.samples, stats.reward_mean, stats.recorded["reward"]) == (5, 0.5, 0.4)


def test_reward_keys_can_be_chosen():
    rows = [{"reward": {"acc": 0.25, "score": 1}}]
    assert step_of(rows).rewards.tolist() == [1]
    assert step_of(rows, reward_keys=("acc",)).rewards.tolist() == [0.25]


def test_a_flat_group_has_two_equal_rewards():
    rewards = [
        (0, 0.1),
        (0, 0.1),
        (0, 0.1),
        (1, 0),
        (1, 1),
        (2, 1),
        (2, None),
        (None, 1),
        (None, 1),
    ]
    rows = [{"group_index": group, "reward": reward} for group, reward in rewards]
    assert summarise(step_of(rows)).flat_group_ratio == 0.5


def test_addresses():
    step = step_of([{"index": index} for index in (7, 8, 7, None, "7", "a", 3, "a")])
    addresses = list(zip(step.indices.tolist(), step.occurrences.tolist(), strict=True))
    assert addresses == [(7, 0), (8, 0), (7, 1), (3, 0), (7, 2), (5, 0), (3, 1), (5, 1)]


def values_of(table, name):
    return [table.column(name)[row] for row in range(len(table))]


def test_a_named_field_comes_first_and_a_number_last():
    rows = [
        {"why": "a: b", "rollout_stop_reason": "own"},
        {"stop_reason": "own"},
        {"stop_reason": 3},
    ]
    step = step_of(rows, stop_reason_field="why")
    assert [step.stop_reasons[n] for n in range(3)] == ["a", "own", "3"]


@pytest.mark.parametrize(
    ("row", "layout", "error"),
    [
        ({"error": " HTTP 429 "}, PLAIN, "HTTP 429"),
        ({"error": "", "metadata": {"error": None}}, PLAIN, None),
        ({"metadata": {"error": {"type": "OSError", "message": "full"}}}, MILES, "OSError: full"),
        (
            {"error": {"error": "ModelError", "error_chain_str": "ModelError -> HTTP 503"}},
            VERIFIERS,
            "ModelError -> HTTP 503",
        ),
        ({"errors": [{"type": "A"}, {"type": "B", "message": "x"}]}, VERIFIERS_TRACES, "B: x"),
    ],
)
def test_an_error_is_found_wherever_the_trainer_put_it(row, layout, error):
    assert step_of([row], layout).table.column("error")[0] == error


@pytest.mark.parametrize(
    ("row", "layout", "trained"),
    [
        ({"remove_sample": True, "loss_mask": [1]}, MILES, False),
        ({"remove_sample": False, "loss_mask": [0, 0]}, RELAX, False),
        ({"remove_sample": False, "loss_mask": None}, MILES, True),
        ({"loss_mask": [0, 0.5]}, PLAIN, True),
        ({"reward": 1}, PLAIN, None),
        ({"is_filtered": True}, PRIME_RL_ROLLOUTS, False),
        ({"is_filtered": False}, PRIME_RL_ROLLOUTS, True),
    ],
)
def test_whether_a_sample_was_trained_on(row, layout, trained):
    assert step_of([row], layout).table.column("trained")[0] is trained


def test_a_task_is_its_id_or_else_its_prompt():
    chat = [{"role": "user", "content": "a"}]
    prompts = ["a", "b", chat, [{**chat[0], "tool_calls": None}], None]
    rows = [{"prompt": "a", "metadata": {"instance_id": 7}}, *({"prompt": p} for p in prompts)]
    named, a, b, messages, with_null, none = values_of(step_of(rows).table, "task")
    assert (named, with_null, none, len({a, b, messages})) == ("7", messages, None, 3)


def test_a_prompt_that_holds_itself_has_a_task():
    prompt = ["a"]
    prompt += [prompt, prompt]
    assert step_of([{"prompt": prompt}]).table.column("task")[0]


def test_characters_are_what_the_model_wrote_where_no_tokens_are_counted():
    call = {"function": {"name": "f", "arguments": "x"}}
    chat = [{"role": "assistant", "content": "é问", "tool_calls": [call]}, {"role": "tool"}]
    chat[1]["content"] = "not the model's"
    rows = [{"response": chat}, {"response": ""}, {"response": "a", "response_length": 1}, {}]
    assert step_of(rows).table.numbers["characters"].tolist() == [5, 0, MISSING, MISSING]


def test_reward_columns_apply_to_the_rows_that_have_them():
    rows = [{"a": 1, "b": {"c": 2}, "reward": 9}, {"a": None, "reward": 9}, {"reward": 9}]
    rewards = step_of(rows, reward_columns={"a": 1.0, "b.c": 0.25}).rewards
    assert np.array_equal(rewards, [1.5, np.nan, 9], equal_nan=True)


def test_metadata_that_is_not_stored_is_named():
    many = {f"z{n:03}": n for n in range(MOST_METADATA_KEYS)}
    rows = [{"metadata": {"log": "x" * 81, "seconds": 0.5, "unset": None, "up": True, **many}}]
    table = step_of([*rows, {"metadata": {"log": "short", "up": 1}}]).table
    assert left_out_keys(table) == ["log", "seconds", "z062", "z063"]
    assert values_of(table, "metadata.log") == [None, "short"]
    assert values_of(table, "metadata.up") == ["True", "1"]


def test_a_torch_dump_and_jsonl_give_the_same_columns(tmp_path):
    traceback = "Traceback\n" + "  a frame\n" * 600 + "ValueError: the cause"
    rows = [
        {
            "index": n,
            "prompt": "é" * 5000 if n % 2 else [{"content": "é" * 5000}],
            "response": "问 " * 3000,
            "loss_mask": [0] * 2000 + [n % 2],
            "metadata": {
                "trace_id": f"t{n}",
                "host": n % 48,
                "timing": {"s": n},
                "stop_reason": f"env_error: {traceback}",
                "error": traceback,
            },
        }
        for n in range(144)
    ]
    paths = write_pt(tmp_path / "0.pt", rows), write_jsonl(tmp_path / "0.jsonl", rows)
    torch, jsonl = (next(read_dump(Job(str(path), ReadingSettings()))).table for path in paths)
    assert torch.coded.keys() == jsonl.coded.keys()
    for name in torch.coded:
        assert values_of(torch, name) == values_of(jsonl, name), name
    assert set(torch.numbers["characters"]) == set(jsonl.numbers["characters"]) == {6000}
    assert values_of(torch, "trained") == [False, True] * 72
    assert len(torch.column("metadata.trace_id").names) == 144
    assert left_out_keys(torch) == ["timing"]
    for name in ("error", "stop_detail"):
        (text,) = torch.column(name).names
        assert (len(text), text[-21:]) == (LONGEST_DETAIL, "ValueError: the cause")


def test_a_setting_at_its_default_is_not_encoded():
    """So that a new one does not make every indexed dump look misread."""
    settings = ReadingSettings(layouts=(CustomLayout(name="a", path="b"),))
    assert msgspec.json.encode(settings) == b'{"layouts":[{"name":"a","path":"b"}]}'


KEYS = st.sampled_from(
    sorted(
        {key for layout in BUILT_IN for key in sample_keys(layout, ReadingSettings())}
        | {"sampled", "score", "content"}
    )
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "a", "a:b", "3", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(KEYS, VALUES, max_size=12), min_size=1, max_size=5),
    st.sampled_from(BUILT_IN),
)
def test_any_rows_mean_the_same_together_as_apart_and_are_left_unchanged(rows, layout):
    before = copy.deepcopy(rows)
    samples = [sample for row in rows for sample in layout.samples_in(row)] or [{}]
    together = step_of(samples, layout)
    apart = StepSamples(SampleTable.joined([step_of([row], layout).table for row in samples]))
    assert together.table.coded.keys() == apart.table.coded.keys()
    for name in together.table.coded:
        assert values_of(together.table, name) == values_of(apart.table, name)
    assert summarise(together) == summarise(apart)
    assert np.array_equal(together.indices, apart.indices)
    assert together.table.previews == apart.table.previews
    assert repr(rows) == repr(before)


@given(st.lists(st.lists(st.dictionaries(KEYS, VALUES, max_size=12), max_size=5), max_size=6))
def test_a_step_gets_the_same_summary_whichever_others_it_comes_with(rows_by_step):
    steps = [step_of(rows) for rows in rows_by_step]
    assert list(summarise_each(steps)) == list(map(summarise, steps))


@pytest.mark.parametrize("key", ["index", "group_index", "rollout_turns", "response_length"])
def test_half_an_emoji_where_a_number_may_stand_costs_no_sample(key):
    assert summarise(step_of([{key: "q\ud83d"}, {key: 2}])).samples == 2
