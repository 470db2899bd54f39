import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from bench.shift_steps import summary_of
from exporter.signals.summary import Summary, Sums, pool
from tests.detect.steps import column, summary

ROWS = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.integers(-1, 50)),
    min_size=1,
    max_size=40,
)


def from_rows(rows):
    reasons, groups, turns = zip(*rows, strict=True)
    return summary(reasons, groups=groups, turns=turns)


@given(ROWS)
def test_tallies_match_the_textbook_variance_of_a_clustered_count(rows):
    groups = [[r for r, g, _ in rows if g == group] for group in {g for _, g, _ in rows}]
    freedom = 1 - sum((len(group) / len(rows)) ** 2 for group in groups)
    tallies = from_rows(rows).sums["stop_reason"]
    assert set(tallies) == {reason for reason, _, _ in rows}
    for name, tally in tallies.items():
        assert tally.total == sum(group.count(name) for group in groups)
        assert tally.groups == sum(name in group for group in groups)
        if len(groups) > 1:
            share = tally.total / len(rows)
            scatter = sum((group.count(name) - share * len(group)) ** 2 for group in groups)
            assert tally.variance == pytest.approx(scatter / freedom, abs=1e-9)


@given(ROWS)
def test_a_summary_survives_the_index(rows):
    gathered = from_rows(rows)
    assert msgspec.json.decode(msgspec.json.encode(gathered), type=Summary) == gathered


def test_without_group_ids_neighbouring_indices_stand_in():
    reasons = ["timeout"] * 8 + ["env_done"] * 24
    assert summary(reasons, groups=[-1] * 32) == summary(reasons, groups=np.arange(32) // 8)


def test_only_recorded_turns_count():
    turns = summary(["stop"] * 4, groups=[0, 0, 1, 1], turns=[0, -1, 6, -1]).of("turns")
    assert (turns.samples, turns.total) == (2, 6)
    assert summary(["stop"], groups=[0], turns=-1).of("turns") is None


def test_one_off_texts_are_dropped_and_a_frequent_reason_among_them_is_kept():
    reasons = [f"error {n}" for n in range(7000)] + ["sandbox_oom"] * 3000
    assert list(summary(reasons, groups=np.arange(10_000) // 8).sums["stop_reason"]) == [
        "sandbox_oom"
    ]


FULL_ROWS = st.lists(
    st.tuples(
        st.sampled_from("abc"),
        st.integers(0, 5),
        st.sampled_from([0.0, 1.0, -2.5, np.nan]),
        st.integers(-1, 9000),
    ),
    min_size=1,
    max_size=40,
)


def full(rows):
    reasons, groups, rewards, tokens = zip(*rows, strict=True)
    return summary_of(
        groups=np.array(groups),
        indices=np.arange(len(rows)),
        stop_reasons=column(reasons),
        statuses=column(reasons),
        turns=np.array(tokens),
        rewards=np.array(rewards),
        tokens=np.array(tokens),
        datasets=column([f"set{group // 2}" for group in groups]),
    )


@given(FULL_ROWS)
def test_a_datasets_summary_is_that_of_its_samples_alone(rows):
    whole = full(rows)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(whole), type=Summary) == whole
    for name, part in whole.datasets.items():
        alone = full([row for row in rows if f"set{row[1] // 2}" == name])
        assert (part.samples, part.group_size) == (alone.samples, alone.group_size)
        assert (part.stop_reasons, part.turns) == (alone.stop_reasons, alone.turns)
        assert set(part.cells) == set(alone.cells)
        assert part.sums.keys() == alone.sums.keys()
        for signal, by_name in part.sums.items():
            for key, ours in by_name.items():
                assert astuple(ours) == pytest.approx(astuple(alone.of(signal, key)), abs=1e-9)


@given(FULL_ROWS, FULL_ROWS)
def test_pooled_steps_have_the_counts_and_means_of_all_their_samples(first, second):
    pooled, whole = pool([full(first), full(second)]), full(first + second)
    for name in (None, *whole.datasets):
        ours, theirs = (each.datasets[name] if name else each for each in (pooled, whole))
        assert (ours.stop_reasons, ours.recorded) == (theirs.stop_reasons, theirs.recorded)
        for signal in theirs.sums.keys() - {"flat_groups"}:
            for key, sums in theirs.sums[signal].items():
                assert astuple(ours.of(signal, key))[:2] == astuple(sums)[:2]


@given(FULL_ROWS)
def test_rewards_match_a_plain_count(rows):
    scored = [(group, reward) for _, group, reward, _ in rows if not np.isnan(reward)]
    groups = [[r for g, r in scored if g == group] for group in range(6)]
    whole = full(rows)
    assert whole.of("unscored").total == len(rows) - len(scored)
    if not scored:
        assert whole.reward_mean is None
        return
    rewards, sums = [reward for _, reward in scored], whole.of("reward")
    assert (sums.total, sums.low, sums.high) == (sum(rewards), min(rewards), max(rewards))
    flat = whole.of("flat_groups") or Sums(0, 0)
    assert flat.samples == sum(len(group) > 1 for group in groups)
    assert flat.total == sum(len(group) > 1 and len(set(group)) == 1 for group in groups)
