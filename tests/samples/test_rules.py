"""What a row means."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.layouts.miles import MILES
from exporter.layouts.plain import PLAIN
from exporter.layouts.registry import ROW_LAYOUTS, TORCH_LAYOUTS
from exporter.layouts.relax import RELAX
from exporter.samples.columns import Columns
from exporter.samples.extract import ReadingSettings, extract, sample_keys
from exporter.samples.stats import stats_of
from exporter.samples.step import StepSamples
from exporter.samples.table import SampleTable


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


def test_c6_status_and_reason_are_separate():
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
    stats = stats_of(step_of(rows, MILES, stop_reason_fallback="status"))
    assert stats.stop_reasons == stats.statuses == {"completed": 1, "truncated": 1}


def test_a_group_named_by_text_renumbers_no_other():
    assert step_of([{"group_index": group} for group in (7, "g", 3)]).groups.names == [7, 8, 3]


def test_relax_takes_no_field_of_miles():
    row = {"weight_versions": ["1", "2"], "metadata": {"exit_status": "timeout"}}
    stats = stats_of(step_of([row], RELAX))
    assert (stats.stop_reasons, stats.recorded["turns"]) == ({"unknown": 1}, 0)


def test_a_truncated_leaf_of_slime_is_not_completed():
    rows = [{"status": s, "metadata": {"truncated": True}} for s in ("completed", "aborted")]
    assert stats_of(step_of(rows, MILES)).statuses == {"truncated": 1, "aborted": 1}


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
    stats = stats_of(step_of([{"weight_versions": []}, {"rollout_turns": 2}], MILES))
    turns = stats.turns
    assert (turns.p50, turns.p90, turns.p95, turns.p99) == (1.5, 1.9, 1.95, 1.99)
    assert stats.recorded["turns"] == 0.5


def test_c5_one_long_episode():
    stats = stats_of(step_of([{"rollout_turns": turns} for turns in [2] * 9 + [40]]))
    assert stats.turns.p90 == pytest.approx(5.8)


def test_c3_unscored_samples():
    stats = stats_of(step_of([{"reward": r} for r in (1, 0, None, float("nan"), {"acc": 1})]))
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
    assert stats_of(step_of(rows)).flat_group_ratio == 0.5


def test_addresses():
    step = step_of([{"index": index} for index in (7, 8, 7, None, "7", "a", 3, "a")])
    addresses = list(zip(step.indices.tolist(), step.occurrences.tolist(), strict=True))
    assert addresses == [(7, 0), (8, 0), (7, 1), (3, 0), (7, 2), (5, 0), (3, 1), (5, 1)]


LAYOUTS = (*TORCH_LAYOUTS, *ROW_LAYOUTS)
KEYS = st.sampled_from(
    sorted(
        {key for layout in LAYOUTS for key in sample_keys(layout, ReadingSettings())}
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
    st.sampled_from(LAYOUTS),
)
def test_any_rows_mean_the_same_together_as_apart_and_are_left_unchanged(rows, layout):
    before = copy.deepcopy(rows)
    together = step_of(rows, layout)
    apart = StepSamples(SampleTable.joined([step_of([row], layout).table for row in rows]))
    assert stats_of(together) == stats_of(apart)
    assert np.array_equal(together.indices, apart.indices)
    assert together.table.previews == apart.table.previews
    assert repr(rows) == repr(before)
