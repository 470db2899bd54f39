"""An index of an older format opens whole. The fixtures are never made again.

621dcd8 wrote those of format 1, and 355c043 that of format 2. `v2-in-use` has a past and an active
incident, resumes in a log and in the files of ranks, a rewrite that still waits, and a run that
retention has thinned.
`v1-in-use` has a past shift whose dumps are deleted, an active one, a collapse of reward that the
release could not see, a log with a resume, ranks of which it read one, and changes in progress.
`v1-misread` has files that the release put in the wrong run or step, or should not have read.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from exporter.ingest import intake, watcher
from tests.support.dumps import append, lines, sample, write_jsonl

FIXTURES = Path(__file__).parents[1] / "data" / "index"

SHIFT_LABELS = ("run", "split", "signal", "name", "direction", "start_step", "detected_step")


def install(rig, name, untouched=False):
    """With `untouched` the dumps seem never to have been copied, as in an upgrade in place."""
    rig.state.mkdir()
    shutil.copy(FIXTURES / name / "index.sqlite", rig.state)
    shutil.copytree(FIXTURES / name / "dumps", rig.dumps, dirs_exist_ok=True)
    time.sleep(0.03)  # Or the files' times would be too fresh to trust.
    with closing(sqlite3.connect(rig.state / "index.sqlite", isolation_level=None)) as index:
        for table in ("runs", "files"):
            index.execute(f"UPDATE {table} SET record = replace(record, '/dumps', '{rig.dumps}')")
        for number, text in index.execute("SELECT * FROM files").fetchall() if untouched else ():
            if (file := json.loads(text))["signature"] and os.path.exists(file["path"]):
                now = os.stat(file["path"])
                file |= {"signature": (now.st_size, now.st_mtime_ns, now.st_ctime_ns)}
                index.execute("REPLACE INTO files VALUES (?, ?)", (number, json.dumps(file)))
    recorded = json.loads((FIXTURES / name / "answers.json").read_text())
    rig.elapsed = recorded.get("at", time.time()) - time.time()
    return recorded


def assert_same_answers(rig, recorded):
    for path, rows in recorded["api"].items():
        # Its explanations named causes that chance would have, and are corrected.
        if "revision=" in path:
            assert "cannot be verified" in rig.get(path).text
        elif "/explain" not in path:
            got = rig.get(path).json()["rows"]
            for now, then in zip(got, rows, strict=True):
                # Links no longer carry a revision, and those that do still open their sample.
                if "revision=" in then.get("url", "") and "id=" in then["url"]:
                    assert rig.get(then["url"]).text.count("replaced") == 0
                    now["url"] = then["url"]
                if "filters" in then:
                    now["filters"] = {key: now["filters"][key] for key in then["filters"]}
                assert {key: now[key] for key in then} == then, path


def series(rig, recorded):
    """What the release exported, and what is exported now, apart from changes in progress."""
    scrape = rig.scrape()
    now = {name: [[s.labels, s.value] for s in scrape.select(name)] for name in recorded["series"]}
    # Shifts are now exported as findings, which have more labels.
    now["rollout_shift_active"] = [
        [{label: s.labels[label] for label in SHIFT_LABELS}, s.value]
        for s in scrape.select("rollout_finding", kind="jump", severity="critical")
    ]
    return [
        {name: [each for each in found if each[0]["run"] != "busy"] for name, found in it.items()}
        for it in (recorded["series"], now)
    ]


def test_an_index_of_the_release_gives_the_same_answers(rig):
    recorded = install(rig, "v1")
    assert_same_answers(rig.start().scan(), recorded)
    assert rig.counters(run="run") == recorded["counters"]
    append(rig.dumps / "log" / "log.jsonl", lines([sample(9, step=1)]))
    assert rig.settle().counters(run="log") == {"env_done": 5}


def test_an_upgrade_moves_no_counter_and_pages_nobody_wherever_it_is_stopped(rig, monkeypatch):
    recorded = install(rig, "v1-in-use", untouched=True)
    monkeypatch.setattr(watcher, "READING_SPELL", 0.002)
    monkeypatch.setattr(intake, "FILES_IN_A_BUNDLE", 3)
    more, starts = True, 0
    while more:
        watching, starts = rig.start().service.watchers[0], starts + 1
        while not rig.service.snapshots.ready:
            more = watching.turn()
            rig.elapsed += rig.config.settle
        before, now = series(rig, recorded)
        assert now == before
        firing = rig.service.snapshots.named("collapse").splits["train"].verdict.firing(rig.now())
        assert firing == []
    assert starts > 1
    assert_same_answers(rig, recorded)
    assert rig.column("samples", run="ranks") == {3: 8}


@pytest.mark.parametrize("untouched", [True, False], ids=["in place", "copied"])
def test_new_fields_are_filled_in_where_the_dumps_still_exist(rig, untouched):
    recorded = install(rig, "v1-in-use", untouched)
    assert_same_answers(rig.start().settle(), recorded)
    deleted, kept = (rig.rows("samples", run="incidents", step=n)[0] for n in (8, 20))
    assert (deleted["task"], bool(kept["task"]), bool(deleted["id"])) == (None, True, True)
    episodes = rig.column("episodes", run="incidents")
    assert (episodes[8], episodes[20]) == (None, 32)
    assert [(each.attempt, each.step) for each in rig.context.resumes("log")] == [(2, 2)]


@pytest.mark.parametrize("untouched", [True, False], ids=["in place", "copied"])
def test_changes_in_progress_are_finished(rig, untouched):
    install(rig, "v1-in-use", untouched)
    rig.start().settle()
    assert rig.counters(run="busy") == {"env_done": 20}
    # The file of step 3 is older than the rewrite of step 2.
    assert rig.column("attempt", run="busy") == {0: 1, 1: 1, 2: 2, 3: 1}
    assert rig.metric("rollout_exporter_bad_rows_total") == 1


def test_an_incident_after_the_upgrade_pages(rig):
    install(rig, "v1-in-use", untouched=True)
    rig.start().settle()
    for step in (14, 15):
        rows = [sample(n, "oom" if n % 2 else "env_done", reward=0, turns=None) for n in range(32)]
        os.utime(write_jsonl(rig.dumps / "collapse" / f"{step}.jsonl", rows), (rig.now(),) * 2)
    assert (
        rig.settle().scrape().value("rollout_finding", run="collapse", name="oom", kind="jump") == 1
    )


CORRECTED = {
    ("areal/t0", "train"): {0: 12, 1: 12, 2: 12},
    ("miles-policies/run/solver", "train"): {0: 8, 1: 8},
    ("miles-policies/run/verifier", "train"): {0: 8, 1: 8},
    ("miles-sidecar/run", "train"): {0: 8, 1: 8, 2: 8},
    ("prime-08-judge/run", "train"): {1: 4},
    ("skyrl-eval-only/exports", "eval"): {0: 4},
    ("skyrl-eval-only/exports/dumped_evals/eval_only", "eval"): {0: 4},
}


@pytest.mark.parametrize("untouched", [True, False], ids=["in place", "copied"])
def test_what_the_release_misplaced_is_corrected_wherever_it_is_stopped(
    rig, monkeypatch, untouched
):
    install(rig, "v1-misread", untouched)
    monkeypatch.setattr(watcher, "READING_SPELL", 0.002)
    monkeypatch.setattr(intake, "FILES_IN_A_BUNDLE", 2)
    while rig.start().service.watchers[0].turn():
        pass
    splits = [(row["run"], row["split"]) for row in rig.settle().rows("runs")]
    assert {
        (run, split): rig.column("samples", run=run, split=split) for run, split in splits
    } == CORRECTED
    counted = {
        (each.labels["run"], each.labels["reason"]): each.value
        for each in rig.scrape().select("rollout_stop_reason_total")
    }
    assert counted == {
        ("miles-sidecar/run", "unknown"): 24,
        ("prime-08-judge/run", "agent_completed"): 4,
        ("prime-08-judge/run", "user_closed"): 4,
        ("skyrl-eval-only/exports", "stop"): 8,
    }
    assert rig.context.problems() == []
    assert rig.scrape().by("severity", "rollout_finding").keys() == {"info"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_kill_in_the_migration_leaves_the_old_index(rig, version):
    recorded = install(rig, f"v{version}-in-use", untouched=True)
    program = (
        "import os, pathlib, sys; from exporter.ledger import database, migrations;"
        "migrations._Format._save_part = lambda *_: os.kill(os.getpid(), 9);"
        "database.Database(pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", program, rig.state]).returncode == -9
    with closing(sqlite3.connect(rig.state / "index.sqlite")) as index:
        assert index.execute("PRAGMA user_version").fetchone() == (version,)
    assert_same_answers(rig.start().settle(), recorded)


def test_retention_gives_back_the_space_of_a_migrated_index(rig):
    install(rig, "v1-in-use", untouched=True)
    counters = rig.start().settle().counters(run="incidents")
    rig.stop()
    size = (rig.state / "index.sqlite").stat().st_size
    assert rig.start(retention=0).wait(86400).counters(run="incidents") == counters
    rig.stop()
    assert (rig.state / "index.sqlite").stat().st_size < 0.8 * size


@pytest.mark.parametrize("untouched", [True, False], ids=["in place", "copied"])
class TestFormat2:
    @pytest.fixture(autouse=True)
    def installed(self, rig, untouched):
        self.recorded = install(rig, "v2-in-use", untouched)

    @staticmethod
    def alerts(rig):
        findings = (series.labels for series in rig.scrape().select("rollout_finding"))
        return [f for f in findings if f.get("alert") and f["severity"] != "info"]

    def test_answers_counters_and_alerts_stay_as_they_were(self, rig):
        for moment in (rig.start().scan, rig.settle, rig.start, rig.settle):
            assert_same_answers(moment().scan(), self.recorded)
            before, now = series(rig, self.recorded)
            assert {name: now[name] for name in before} == before
            assert self.alerts(rig) == self.recorded["alerts"]
        assert rig.api("samples", run="retired", step=0).status_code == 410

    def test_the_rewrite_that_was_waiting_is_carried_out(self, rig):
        assert rig.start().settle().counters(run="busy") == {"env_done": 20}
        assert rig.column("superseded", run="busy") == {0: False, 1: False, 2: False, 3: True}

    def test_the_attempt_goes_on_and_the_next_resume_is_the_third(self, rig):
        def dump(step):
            rows = [sample(n, step=step, response=f"{rig.now()}/{n}") for n in range(8)]
            append(rig.dumps / "log" / "log.jsonl", lines(rows))
            for rank in range(2):
                write_jsonl(rig.dumps / "ranks" / f"{step}_rank{rank}.jsonl", rows[rank::2])
            rig.settle()

        rig.start().settle()
        for step, attempts in ((6, [2, 2, 2, 1]), (5, [2, 3, 2, 1])):
            dump(step)
            for run in ("log", "ranks"):
                steps = rig.steps(run=run)
                assert [steps[n]["attempt"] for n in range(4, 8)] == attempts
                assert {n: s["samples"] for n, s in steps.items() if not s["superseded"]} == (
                    dict.fromkeys(range(step + 1), 8)
                )
