"""Random histories of each kind of writer, against an independent count. See histories.py."""

import os
from itertools import product

import pytest

from exporter.ledger.history import derive, place
from tests.ledger.histories import WRITERS, History
from tests.support.rig import Rig

HISTORIES = int(os.environ.get("HISTORIES", 18))
SEEDS = range(-(-HISTORIES // len(WRITERS)))
# Several takes of a step in one read, a resume just below steps that came out of order, and a late
# row between the takes of a step that was cut short.
RARE = [("appended steps", seed) for seed in (56, 114, 204)]
RARE += [("appended ranks", seed) for seed in (89, 263, 294)]


def assert_a_full_derivation_gives_the_same(rig):
    (run,) = rig.service.catalog.runs.values()
    admitter = rig.service.watchers[0].intake.gatekeeper.admitter
    steps = list(run.all_steps())
    for step in steps:
        assert admitter.written(run, step, admitter.rows(run, step)[1]).sketch() == step.sketch
    history = derive({"train": steps, "eval": []}, steps, rig.config.repeated_rows)
    assert history == run.history
    assert [place(s, history, 1) for s in steps] == [
        (s.attempt, s.superseded, s.cuts) for s in steps
    ]


@pytest.mark.parametrize(("writer", "seed"), dict.fromkeys([*product(WRITERS, SEEDS), *RARE]))
def test_a_history_is_counted_as_it_happened(rig, tmp_path, writer, seed):
    history = History(rig, seed, writer)
    history.play(events=20)
    assert_a_full_derivation_gives_the_same(rig)

    # A first start agrees, as far as the files still show what happened.
    if history.is_still_shown:
        rig.stop()
        first_start = Rig(tmp_path)
        first_start.state = tmp_path / "another state"
        try:
            assert history.shown(first_start.settle()) == history.expected(), history.diary
        finally:
            first_start.stop()
