"""The decision "growth, rewrite, resume or none of these", with no file and no index."""

import zlib

import numpy as np
import pytest

from exporter.ledger.decisions import FileFacts, Outcome, StepFacts, decide
from exporter.ledger.records import Cause
from exporter.ledger.redoing import Redo, find_redo
from exporter.signals.table import MISSING, SampleTable, blank_numbers


def table(words, file=1, generation=1):
    """`a3` is a row with the index 3 and the content a. A leading `<` goes back one step."""
    words = words.split()
    numbers = blank_numbers(len(words))
    rows = [word.lstrip("<") for word in words]
    numbers["index"] = [int(row[1:]) if row[1:] else MISSING for row in rows]
    numbers["digest"] = [zlib.crc32(row.encode()) for row in rows]
    numbers["steps_back"] = [word.count("<") for word in words]
    numbers["offset"], numbers["file"] = np.arange(len(words)), file
    numbers["generation"], numbers["length"] = generation, 1
    return SampleTable(numbers, {}, rows)


def read_again(known, arrived, step=None, replaced="", **facts):
    files = {1: FileFacts(name="5.jsonl", generation=2, **{"cause": Cause.CHANGED, **facts})}
    return decide(
        table(known), table(arrived, generation=2), files, step or StepFacts(), table(replaced)
    )


@pytest.mark.parametrize(
    ("known", "arrived", "outcome", "new"),
    [
        ("a0 a1 a2", "a0 a1 a2", Outcome.NOTHING, 0),
        ("a0 a1 a2", "a2 a0 a1", Outcome.NOTHING, 0),
        ("a0 a1 a2", "a0", Outcome.NOTHING, 0),
        ("a0 a1 a2", "a0 a2", Outcome.NOTHING, 0),
        ("a0 a1 a2", "", Outcome.NOTHING, 0),
        ("a0 a1", "a0 a1 a2", Outcome.GROWTH, 1),
        ("a0 a2", "a0 a1 a2", Outcome.GROWTH, 1),
        ("a0 a1", "a1 a2", Outcome.GROWTH, 1),
        ("a a", "a a a", Outcome.GROWTH, 1),
        ("a b", "b c", Outcome.GROWTH, 1),
        ("a b", "a c", Outcome.RESUME, 1),
        ("a0 a1", "a0 b1", Outcome.RESUME, 1),
        ("a0 a1", "b0", Outcome.RESUME, 1),
        ("a0 a1", "b7 b8", Outcome.RESUME, 2),
        ("a0 a1 a2 a3 a4", "a0 a1 b2 a3 a4", Outcome.EDIT, 1),
    ],
)
def test_a_file_of_one_step_is_read_again(known, arrived, outcome, new):
    decision = read_again(known, arrived)
    assert (decision.outcome, decision.new.sum()) == (outcome, new)
    assert decision.dropped.any() == (outcome in (Outcome.RESUME, Outcome.EDIT))


@pytest.mark.parametrize(
    ("arrived", "outcome"),
    [("a3 a4", Outcome.GROWTH), ("b0 b1", Outcome.RESUME), ("<b7 b8", Outcome.RESUME)],
)
def test_a_log_is_emptied_and_goes_on(arrived, outcome):
    assert read_again("a0 a1 a2", arrived, has_many_steps=True).outcome == outcome


@pytest.mark.parametrize("step", [StepFacts(is_train=False), StepFacts(superseded=True)])
def test_only_a_current_train_step_can_show_a_resume(step):
    assert read_again("a0", "b0", step).outcome == Outcome.REWRITE


def test_a_log_still_holds_the_attempt_that_was_replaced():
    decision = read_again("b0 b1", "a0 a1 b0 b1", replaced="a0 a1", has_many_steps=True)
    assert (decision.outcome, decision.same_as.tolist()) == (Outcome.NOTHING, [-1, -1, 0, 1])


def test_a_file_of_one_step_can_be_rewritten_back():
    assert read_again("b0 b1", "a0 a1", replaced="a0 a1").outcome == Outcome.RESUME


def test_a_new_reading_counts_nothing():
    decision = read_again("a0 a1", "b0 b1 b2", cause=Cause.REREAD)
    assert (decision.outcome, decision.reread.sum(), decision.dropped.sum()) == (
        Outcome.NOTHING,
        3,
        2,
    )


@pytest.mark.parametrize(
    ("name", "gone", "arrived", "outcome", "yielded"),
    [
        ("5_rank1.jsonl", False, "b0 b1", Outcome.GROWTH, {}),
        ("5_rank1.jsonl", True, "b0 b1", Outcome.GROWTH, {}),
        ("5_rank1.jsonl", False, "a0 a1", Outcome.NOTHING, {2: 1}),
        ("scored_5.jsonl", False, "b0 b1", Outcome.NOTHING, {2: 1}),
        ("scored_5.jsonl", False, "b2 b3", Outcome.GROWTH, {}),
        ("scored_5.jsonl", True, "a0 a1", Outcome.NOTHING, {}),
        ("scored_5.jsonl", True, "b0 b1", Outcome.RESUME, {}),
    ],
)
def test_another_file_brings_rows(name, gone, arrived, outcome, yielded):
    files = {
        1: FileFacts(name="5_rank0.jsonl", gone=gone),
        2: FileFacts(name=name, cause=Cause.CHANGED),
    }
    decision = decide(table("a0 a1"), table(arrived, file=2), files)
    assert (decision.outcome, decision.yielded) == (outcome, yielded)


@pytest.mark.parametrize(
    ("rows", "usual", "redo"),
    [
        ("a0 a1 a2 a3 b0 b1 b2 b3", "a0 a1 a2 a3", Redo(4, True)),
        ("a0 a1 b0 b1 b2 b3", "a0 a1 a2 a3", Redo(2, True)),
        ("a1 a2 a3 <b0 b1 b2", "a1 a2 a3", Redo(3, True)),
        ("a0 a1 <b0 b1 <c0 c1", "a0 a1", Redo(2, True)),
        ("a0 a1 a2 a3 <b0", "a0 a1 a2 a3", None),
        ("a0 b0 a1 b1 a2 b2", "a0 a1 a2", None),
        ("a0 a1 a2 <b0 b1 b2", "a0 a1 a2 b0 b1 b2", None),
        ("a0 a1 a2 b0 b1 b2", None, None),
        ("a0 a1 a2 <b0 b1 b2", None, Redo(3, False)),
        ("a0 a1 a2 <<b0 b1 b2", None, Redo(3, True)),
        ("a b c d <e f g", "a b c d", Redo(4, True)),
        ("a b <c d", "a b c d", None),
        ("a b c d e f g h", "a b c d", None),
    ],
)
def test_where_a_log_began_a_step_again(rows, usual, redo):
    assert find_redo(table(rows), [table(usual)] if usual else []) == redo
