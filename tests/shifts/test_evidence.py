import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.shifts import Evidence
from tests.shifts.steps import evidence

ROWS = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.integers(-1, 50)),
    min_size=1,
    max_size=40,
)


def from_rows(rows):
    reasons, groups, turns = zip(*rows, strict=True)
    return evidence(reasons, groups=groups, turns=turns)


@given(ROWS)
def test_tallies_match_the_textbook_variance_of_a_clustered_count(rows):
    groups = [[r for r, g, _ in rows if g == group] for group in {g for _, g, _ in rows}]
    freedom = 1 - sum((len(group) / len(rows)) ** 2 for group in groups)
    tallies = from_rows(rows).stop_reasons
    assert set(tallies) == {reason for reason, _, _ in rows}
    for name, tally in tallies.items():
        assert tally.count == sum(group.count(name) for group in groups)
        assert tally.groups == sum(name in group for group in groups)
        if len(groups) > 1:
            share = tally.count / len(rows)
            scatter = sum((group.count(name) - share * len(group)) ** 2 for group in groups)
            assert tally.variance == pytest.approx(scatter / freedom, abs=1e-9)


@given(ROWS)
def test_evidence_survives_the_index(rows):
    gathered = from_rows(rows)
    assert msgspec.json.decode(msgspec.json.encode(gathered), type=Evidence) == gathered


def test_without_group_ids_neighbouring_indices_stand_in():
    reasons = ["timeout"] * 8 + ["env_done"] * 24
    assert evidence(reasons, groups=[-1] * 32) == evidence(reasons, groups=np.arange(32) // 8)


def test_only_recorded_turns_count():
    turns = evidence(["stop"] * 4, groups=[0, 0, 1, 1], turns=[0, -1, 6, -1]).turns
    assert (turns.samples, turns.total) == (2, 6)
    assert evidence(["stop"], groups=[0], turns=-1).turns is None


def test_one_off_texts_are_dropped_and_a_frequent_reason_among_them_is_kept():
    reasons = [f"error {n}" for n in range(7000)] + ["sandbox_oom"] * 3000
    assert list(evidence(reasons, groups=np.arange(10_000) // 8).stop_reasons) == ["sandbox_oom"]
