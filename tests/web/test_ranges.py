"""Numbers over many steps are exact, and say what they cover."""

import random
import re

import pytest

from exporter.queries import pools
from exporter.queries.warming import Warmer
from exporter.queries.wording import describe
from exporter.signals.own import SignalEntry
from exporter.status.state import state_of
from tests.support.dumps import append, lines, sample, samples, write_jsonl
from tests.support.rig import Rig
from tests.web.test_pages import link, page, text_of

LONG = 1500


def ended(step, index, reason):
    status = "completed" if reason else None
    return sample(index, reason, step=step, dataset="ab"[index % 2], status=status)


def write_log(folder, reasons_by_step):
    rows = [ended(s, n, r) for s, reasons in reasons_by_step.items() for n, r in enumerate(reasons)]
    return write_jsonl(folder / "rollouts.jsonl", rows)


def table_of(shown, name):
    """The cells of each row of a table, by its first."""
    table = shown.partition(f'id="{name}"')[2].partition("</table>")[0]
    rows = [re.findall("<td.*?</td>", row, re.DOTALL) for row in table.split("<tr")[2:]]
    return {text_of(row[0]): list(map(text_of, row[1:])) for row in rows}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """`run` times out in a quarter of its first 60 steps, and later in all of some steps."""
    rig, chance = Rig(tmp_path_factory.mktemp("long")), random.Random(0)
    bad = {*range(60, 100), *chance.sample(range(100, LONG), 185)}
    early = ["timeout", "env_done", "env_done", "env_done"]
    later = {step: ["timeout" if step in bad else "env_done"] * 4 for step in range(60, LONG)}
    write_log(rig.run, dict.fromkeys(range(60), early) | later)
    write_log(rig.dumps / "short", dict.fromkeys(range(60), ("timeout", "env_done") * 2))
    yield rig.settle()
    rig.stop()


@pytest.fixture
def reads(monkeypatch):
    """The steps whose summaries are read."""
    found, make = [], pools.Pools.__init__

    def counting(self, read):
        make(self, lambda steps: found.extend(step.step for step in steps) or read(steps))

    monkeypatch.setattr(pools.Pools, "__init__", counting)
    return found


def test_a_short_run_is_compared_over_its_own_steps(long):
    shown = page(long, "/compare?run=short&run=run")
    whole = page(long, link(shown, "Show all steps"))
    for each in (shown, whole):
        assert "over steps 0 to 59: the 60 steps that every run has" in each
        assert table_of(each, "mean-table")["Abnormal endings"] == ["50%", "25%"]
    assert "steps 40 to 59: short 50%, run 25%" in whole


def test_a_long_range_counts_every_step(long):
    datasets = table_of(page(long, "/datasets", run="run", from_step=0), "dataset-table")
    assert [(row[1], row[-1]) for row in datasets.values()] == [("17%", "3,000"), ("15%", "3,000")]
    whole = page(long, "/run", run="run", from_step=0)
    assert sum(map(int, re.findall(r": timeout [^(]*\((\d+) of 80\)", whole))) == 960
    assert {row[0] for row in table_of(whole, "step-table").values()} == {"80"}
    assert "quantiles are estimates" in whole
    closer = page(long, link(whole, "20 to 39"))
    assert list(table_of(closer, "step-table")) == [str(n) for n in range(39, 19, -1)]
    means = table_of(page(long, "/compare?run=run&run=short&from_step=60"), "mean-table")
    assert means["Abnormal endings"] == ["16%", "–"]


def test_a_first_look_reads_no_old_step_and_a_changed_step_is_read_again(rig, reads):
    log = write_log(rig.run, dict.fromkeys(range(700), ("env_done",) * 2))
    Warmer(rig.settle().context).warm()
    reads.clear()

    def counted():
        shown = page(rig, "/datasets", run="run", from_step=0)
        return [row[-1] for row in table_of(shown, "dataset-table").values()]

    assert (counted(), reads) == (["700", "700"], [])
    append(log, lines([ended(698, 2, "timeout")]))
    rig.settle()
    assert (counted(), reads) == (["701", "700"], list(range(690, 700)))


def test_kept_blocks_stay_within_their_memory(long, monkeypatch):
    monkeypatch.setattr(pools, "MOST_BYTES", 5000)
    context = long.service.queries(None)
    assert context.pools.of(context.steps("run", "train")).stop_reasons["timeout"] == 960
    assert 0 < context.pools.size <= 5000


def test_runs_with_steps_at_different_intervals_are_compared_where_they_meet(rig):
    write_log(rig.run, {n: ["timeout" if n % 20 else "env_done"] for n in range(0, 100, 10)})
    write_log(rig.dumps / "other", {n: ["env_done"] for n in range(0, 100, 20)})
    shown = page(rig.settle(), "/compare?run=run&run=other")
    assert "the 5 steps that every run has" in shown
    assert table_of(shown, "mean-table")["Abnormal endings"] == ["0%", "0%"]


def test_shares_are_of_the_samples_that_record_a_reason(rig):
    half = {step: ["timeout", "env_done"] if step < 2 else [None, None] for step in range(4)}
    for name in ("run", "other"):
        write_log(rig.dumps / name, half)
    shown = page(rig.settle(), "/compare?run=run&run=other&reason=timeout")
    means = table_of(shown, "mean-table")
    assert means["timeout"] == means["Abnormal endings"] == ["50%", "50%"]
    assert "50% of samples record no stop reason, and are left out" in text_of(shown)


def test_runs_that_record_only_a_status_are_compared_by_it(rig):
    write_jsonl(rig.run / "0.jsonl", [sample(0, None, status="truncated"), *samples(4, None)[1:]])
    write_jsonl(rig.dumps / "other" / "0.jsonl", samples(4, "max_turns"))
    assert '<option value="truncated">' in page(rig.settle(), "/compare?run=run&run=other")
    means = table_of(page(rig, "/compare?run=run&run=other&status=truncated"), "mean-table")
    assert means["status truncated"] == means["Abnormal statuses"] == ["25%", "0%"]


def test_a_run_that_is_still_being_read_is_named(rig):
    for name in ("run", "other"):
        write_jsonl(rig.dumps / name / "0.jsonl", samples(4))
    snapshots = rig.settle().service.snapshots
    assert "still being read" not in page(rig, "/compare?run=other&run=run")
    object.__setattr__(snapshots.named("run"), "caught_up", False)
    for path in ("/compare?run=other&run=run", "/search?run=run&q=x", "/tasks?run=run"):
        assert "The dumps of run are still being read" in text_of(page(rig, path))
    assert rig.api("search", q="x").json()["caught_up"] is False


def test_too_many_runs_to_compare_get_a_sentence(rig):
    for number in range(9):
        write_jsonl(rig.dumps / f"r{number}" / "0.jsonl", samples(2))
    shown = page(rig.settle(), "/compare?" + "&".join(f"run=r{number}" for number in range(9)))
    assert "At most 8 runs can be compared at once, so r8 is left out." in text_of(shown)
    assert len(table_of(shown, "mean-table")["Mean reward"]) == 8


def failing(quarters):
    return ["oom" if (n // 2 + n // 8) % 4 < quarters else "env_done" for n in range(64)]


def test_a_shift_says_which_steps_its_level_is_of(rig):
    write_log(rig.run, {n: failing(0 if n < 15 else 2 if n < 25 else 3) for n in range(30)})
    # Its rewards are all equal, which is another matter.
    rig.start(signals=(SignalEntry(name="flat_groups", bad="never"),))
    (run,) = rig.settle().rows("runs")
    assert "to 75% since train step 15 (75% is the level of steps 27 to 29)" in run["summary"]
    assert run["shift"]["current_steps"] == [27, 28, 29]


def test_a_harmless_shift_is_not_denied(rig):
    write_log(rig.run, {n: ["env_done" if n < 15 else "Submitted"] * 64 for n in range(20)})
    assert {row["severity"] for row in rig.settle().rows("shifts")} == {"info"}
    store = rig.service.snapshots
    said = [describe(each, rig.now()) for each in state_of(store, store.named("run")).findings]
    assert said[-1] == "no harmful shift in train at step 19"
