"""The verdict on a run, as the metrics and the API give it."""

import shutil

import pytest

from exporter.config import AlertSettings
from tests.alerts.runs import HEALTHY, HOUR, MINUTE, TIMEOUTS, dump, history, rows
from tests.support.dumps import lines, samples, write, write_pt


def verdict(rig, split="train"):
    (series,) = rig.scrape().select("rollout_run_state", run="run", split=split)
    (row,) = (row for row in rig.rows("runs") if (row["run"], row["split"]) == ("run", split))
    assert (row["state"], row["severity"]) == (series.labels["state"], series.labels["severity"])
    return row["state"], row["severity"], row["summary"]


def alerts(rig):
    labels = (series.labels for series in rig.scrape().select("rollout_finding"))
    return sorted(each["alert"].removeprefix("Rollout") for each in labels if "alert" in each)


RUNS = {
    "healthy": (HEALTHY, "active", "ok", "no shift in train up to step 9"),
    "one step": (HEALTHY[:1], "unjudged", "info", "needed to tell what is normal"),
    "nothing recorded": (
        [samples(8, metadata=None, status=None, reward=None)] * 10,
        "unrecorded",
        "info",
        "train steps record no stop reason, status or reward, so failures cannot be seen",
    ),
    "only rewards recorded": (
        [samples(8, metadata=None, status=None)] * 10,
        "active",
        "ok",
        "no stop reason or status is recorded",
    ),
    "a jump": (
        [*HEALTHY, TIMEOUTS],
        "shifted",
        "critical",
        "stop reason timeout rose from 0% to 60% since train step 10",
    ),
    "errors from the first step": (
        [rows("env_error", range(72))] * 10,
        "degraded",
        "warning",
        "stop reason env_error ends 90% of samples in recent train steps",
    ),
    "a small dataset that has never worked": (
        [[*rows()[:72], *rows("env_error", range(80), dataset="tiny")[72:]]] * 10,
        "degraded",
        "warning",
        "stop reason env_error in dataset tiny ends 100% of samples",
    ),
    "an improvement": (
        [TIMEOUTS] * 10 + [rows()],
        "active",
        "ok",
        "env_done rose from 40% to 100%",
    ),
    "an old incident": ([*HEALTHY, TIMEOUTS, *HEALTHY], "active", "ok", "the last ended at step"),
}


@pytest.mark.parametrize(("steps", "state", "severity", "words"), RUNS.values(), ids=RUNS)
def test_the_state_of_a_run(rig, steps, state, severity, words):
    history(rig.run, steps)
    found = verdict(rig.scan())
    assert (found[:2], words in found[2]) == ((state, severity), True), found


def test_a_run_is_unread_until_its_backlog_is_judged(rig):
    history(rig.run, HEALTHY)
    assert verdict(rig.scan())[0] == "active"
    history(rig.run, [rows()] * 60)
    assert verdict(rig.start())[:2] == ("unread", "info")
    assert verdict(rig.settle())[0] == "active"


def test_an_unreadable_dump_is_a_warning_until_it_is_removed(rig):
    history(rig.run, HEALTHY)
    rig.scan()
    path = write(
        rig.run / "rollout_data" / "10.pt", write_pt(rig.state / "x", rows()).read_bytes()[:-9]
    )
    assert verdict(rig.settle().wait(301)) == (
        "unreadable",
        "warning",
        "1 dump cannot be read, so some samples are not counted",
    )
    path.unlink()
    assert verdict(rig.scan())[0] == "active"


def test_a_vanished_path_is_said_at_once_and_pages_in_place_of_a_stall(rig):
    history(rig.run, HEALTHY)
    rig.scan()
    shutil.rmtree(rig.dumps)
    words = f"{rig.dumps} does not exist, so nothing under it is being watched"
    assert verdict(rig.scan()) == ("unreachable", "warning", words)
    faults = rig.scrape().by("fault", "rollout_exporter_path_fault")
    assert faults == {"missing": 1, "emptied": 0, "unreadable": 0}
    assert verdict(rig.wait(HOUR))[:2] == ("unreachable", "critical")
    assert alerts(rig) == ["StorageUnreachable"]
    assert (verdict(rig.wait(6 * HOUR))[0], alerts(rig)) == ("retired", [])


def test_a_run_whose_folder_has_gone_is_not_green(rig):
    for run in (rig.run, rig.dumps / "other"):
        history(run, HEALTHY)
    rig.scan()
    shutil.rmtree(rig.run)
    words = "its folder does not exist, so nothing under it is being watched"
    assert (verdict(rig.scan()), alerts(rig)) == (("unreachable", "warning", words), ["PathFault"])


def test_a_run_with_a_third_of_its_rows_skipped_is_not_green(rig):
    for step in range(10):
        write(rig.run / f"{step}.jsonl", lines(rows()) + b"no JSON\n" * 40)
    state, severity, words = verdict(rig.settle())
    assert (state, severity, "rows of its newest dumps" in words) == ("unreadable", "warning", True)


def test_a_path_that_never_existed_is_a_warning(rig):
    assert alerts(rig.start(rig.dumps / "typo").scan().wait(HOUR)) == ["PathFault"]


def test_storage_that_blocks_is_not_blamed_on_training(rig):
    history(rig.run, HEALTHY)
    rig.scan().elapsed += HOUR
    assert "has not answered for 60 min" in verdict(rig)[2]
    assert alerts(rig) == ["StorageUnreachable"]


def test_an_unwritable_index_is_not_blamed_on_training(rig):
    history(rig.run, HEALTHY)
    rig.scan().wait(HOUR).service.snapshots.index_writable = False
    assert (verdict(rig)[:2], alerts(rig)) == (("stale", "critical"), ["IndexUnwritable"])


@pytest.mark.parametrize(
    ("pace", "silent_after"), [(2, 10 * MINUTE), (6 * MINUTE, 24 * MINUTE), (HOUR, 4 * HOUR)]
)
def test_a_stall_is_scaled_to_the_pace_and_a_shift_stands_through_it(rig, pace, silent_after):
    history(rig.run, [*HEALTHY, TIMEOUTS], pace)
    assert alerts(rig.scan().wait(silent_after - 30)) == ["StopReasonShift"]
    assert alerts(rig.wait(MINUTE)) == ["StopReasonShift"]
    assert rig.metric("rollout_finding", state="silent", severity="warning") == 1
    assert verdict(rig.wait(5 * MINUTE))[:2] == ("silent", "critical")
    assert alerts(rig.start().settle()) == ["RunStalled", "StopReasonShift"]
    write(rig.run / "FINISHED", b"")
    assert (verdict(rig.scan())[0], alerts(rig)) == ("finished", [])


def test_a_run_that_was_over_when_first_seen_stalls_only_after_another_dump(rig):
    history(rig.run, HEALTHY, silence=HOUR)
    assert (verdict(rig.scan())[:2], alerts(rig)) == (("silent", "info"), [])
    dump(rig.run, 10, rows())
    assert alerts(rig.scan().wait(20 * MINUTE)) == ["RunStalled"]


def test_the_thresholds_come_from_the_config(rig):
    history(rig.run, [TIMEOUTS] * 10)
    rig.start(alerts=AlertSettings(high_ratio=0.7, silent_seconds=HOUR))
    assert verdict(rig.scan().wait(50 * MINUTE))[0] == "active"


def test_eval_is_judged_apart_and_goes_stale_without_a_page(rig):
    history(rig.run, HEALTHY * 2, pace=HOUR)
    history(rig.run, [*HEALTHY, TIMEOUTS], prefix="eval_")
    assert (verdict(rig.scan())[0], verdict(rig, "eval")[0]) == ("active", "shifted")
    assert (verdict(rig.wait(HOUR), "eval")[:2], alerts(rig)) == (("stale", "info"), [])


def test_an_incident_of_eval_stands_through_a_stall_and_until_the_next_eval_is_overdue(rig):
    history(rig.run, [*HEALTHY, rows()])
    history(rig.run, [*HEALTHY, TIMEOUTS], prefix="eval_")
    assert alerts(rig.scan().wait(HOUR)) == ["RunStalled", "StopReasonShift"]
    for step in range(11, 16):
        assert "StopReasonShift" in alerts(rig)
        dump(rig.run, step, rows(), age=-HOUR)
        rig.scan()
    assert alerts(rig) == []


@pytest.mark.parametrize(("seconds", "expected"), [(4.5, []), (6, ["RunSlowed"])])
def test_quick_steps_may_jitter_but_not_triple(rig, seconds, expected):
    history(rig.run, HEALTHY, pace=2, silence=3 * seconds)
    for later in range(3):
        dump(rig.run, 10 + later, rows(), (2 - later) * seconds)
    assert alerts(rig.scan()) == expected


def test_a_shift_that_is_over_keeps_its_alert_for_a_while_but_is_not_shown_as_trouble(rig):
    history(rig.run, HEALTHY, silence=MINUTE)
    rig.scan()
    dump(rig.run, 10, TIMEOUTS)
    (before,) = rig.scan().scrape().select("rollout_finding", name="timeout")
    for step in range(11, 21):
        dump(rig.run, step, rows())
    assert verdict(rig.scan())[:2] == ("recovered", "info")
    (after,) = rig.scrape().select("rollout_finding", name="timeout")
    assert after.labels == before.labels | {"state": "recovered"}
    assert (verdict(rig.wait(301))[0], alerts(rig)) == ("active", [])


def test_the_lead_of_an_incident_speaks_for_it_until_all_of_it_is_over(rig):
    failed = rows("env_done", range(0, 80, 2), "failed")
    history(rig.run, [*HEALTHY, rows("env_error", range(0, 80, 2), "failed"), *[failed] * 10])
    scrape = rig.scan().scrape()
    roles = {
        s.labels["name"]: s.labels["role"]
        for s in scrape.select("rollout_finding", severity="critical")
    }
    assert roles == {"env_error": "lead", "failed": "follower"}
    (lead,) = scrape.select("rollout_finding", name="env_error")
    (words,) = scrape.select("rollout_finding_info", key=lead.labels["key"])
    assert "recovered at step 11; but status failed rose" in words.labels["summary"]
    assert verdict(rig)[:2] == ("shifted", "critical")


def test_an_eval_that_stands_alone_is_not_told_to_wait(rig):
    history(rig.run, [rows()], prefix="eval_")
    words = "one eval step, so there is nothing to compare it with"
    assert verdict(rig.scan(), "eval") == ("unjudged", "info", words)


def test_a_broken_run_that_was_over_when_first_seen_is_shown_so_and_pages_nobody(rig):
    history(rig.run, [rows("env_error", range(80))] * 10, silence=HOUR)
    assert (verdict(rig.scan())[:2], alerts(rig)) == (("broken", "critical"), [])
