"""An index of format 1 opens whole. The fixtures were written by 621dcd8 and are never made again.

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
            if (file := json.loads(text))["signature"]:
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
            assert [{key: row[key] for key in rows[0]} for row in got] == rows, path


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
    monkeypatch.setattr(watcher, "READING_SPELL", 0.02)
    more = True
    while more:
        watching = rig.start().service.watchers[0]
        watching.turn()
        rig.elapsed += rig.config.settle
        more = watching.turn()
        before, now = series(rig, recorded)
        assert now == before
        firing = rig.service.snapshots.named("collapse").splits["train"].verdict.firing(rig.now())
        assert firing == []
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


def test_a_kill_in_the_migration_leaves_the_old_index(rig):
    recorded = install(rig, "v1-in-use", untouched=True)
    program = (
        "import os, pathlib, sys; from exporter.ledger import database, migrations;"
        "migrations._Format1._keep_unmerged = lambda self, part: os.kill(os.getpid(), 9);"
        "database.Database(pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", program, rig.state]).returncode == -9
    with closing(sqlite3.connect(rig.state / "index.sqlite")) as index:
        assert index.execute("PRAGMA user_version").fetchone() == (1,)
    assert_same_answers(rig.start().settle(), recorded)


def test_retention_gives_back_the_space_of_a_migrated_index(rig):
    install(rig, "v1-in-use", untouched=True)
    counters = rig.start().settle().counters(run="incidents")
    rig.stop()
    size = (rig.state / "index.sqlite").stat().st_size
    assert rig.start(retention=0).wait(86400).counters(run="incidents") == counters
    rig.stop()
    assert (rig.state / "index.sqlite").stat().st_size < 0.8 * size
