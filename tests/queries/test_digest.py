import os
import shutil

from tests.alerts.runs import HEALTHY, HOUR, TIMEOUTS, dump, history, rows
from tests.support.dumps import samples, write, write_jsonl

KEY = "sk-abcdefgh12345678ABCDEFGH"


def digest(rig, **asked):
    (row,) = rig.rows("digest", wait=20, **asked)
    return row


def test_an_incident_that_ended_keeps_its_times_and_its_cause_without_the_secret(rig):
    failing = rows("env_error", range(48))
    for sample in failing[:48]:
        sample["metadata"]["error"] = f"AuthError: the key {KEY} was refused"
    history(rig.run, [*HEALTHY, failing, failing, *HEALTHY], pace=HOUR)
    row = digest(rig.settle())
    (event,) = row["history"]
    assert (event["step"], event["end_step"], row["last_good_step"]) == (10, 12, 21)
    assert [round((rig.now() - event[key]) / HOUR) for key in ("at", "ended_at")] == [11, 9]
    assert ("AuthError" in event["cause"], KEY[3:] in str(row)) == (True, False)
    assert (row["fails_on"], row["doubt"]) == ([], None)
    assert [len(digest(rig, since=since)["history"]) for since in ("10h", "8h")] == [1, 0]
    assert ["AuthError" in rig.get("/", since=s).text for s in ("10h", "8h")] == [True, False]


def test_the_last_good_step_is_before_the_worst_trouble(rig):
    short = rows(turns=2)
    history(rig.run, [*HEALTHY, *[short] * 12, *[rows("timeout", range(48), turns=2)] * 2])
    row = digest(rig.settle())
    assert [(e["severity"], e["step"]) for e in row["history"]] == [
        ("warning", 10),
        ("critical", 22),
    ]
    assert (row["last_good_step"], row["fails_on"]) == (21, ["critical", "warning"])


def test_a_stall_stays_in_the_history(rig):
    history(rig.run, HEALTHY, silence=3 * HOUR)
    dump(rig.run, 10, rows())
    row = digest(rig.settle())
    assert [event["summary"] for event in row["history"]] == ["no train dump for 3 h after step 9"]
    assert row["fails_on"] == []


def test_the_times_of_rotated_logs_show_no_stall(rig):
    for name, steps, age in (("log.jsonl.1", range(5), 3 * HOUR), ("log.jsonl", range(5, 10), 0)):
        path = write_jsonl(rig.run / name, [row for n in steps for row in samples(8, step=n)])
        os.utime(path, (rig.now() - age,) * 2)
    assert digest(rig.settle())["history"] == []


def test_a_run_that_never_worked_has_no_good_step(rig):
    history(rig.run, [rows("timeout", range(80))] * 8)
    row = digest(rig.settle())
    assert (row["state"], row["last_good_step"]) == ("broken", None)


def test_what_the_exporter_cannot_see_neither_passes_nor_fails(rig):
    history(rig.run, HEALTHY)
    assert digest(rig.settle())["doubt"] is None
    assert "still being read" in digest(rig.start())["doubt"]
    assert rig.api("digest", run="").json()["doubts"]
    write(rig.run / "rollout_data" / "10.pt", b"not a dump")
    assert "1 dump cannot be read" in digest(rig.settle().wait(400))["doubt"]
    shutil.rmtree(rig.dumps)
    row = digest(rig.scan().wait(HOUR))
    assert (row["severity"], "critical" in row["fails_on"]) == ("critical", False)
    assert "does not exist" in row["doubt"]


def test_a_resume_from_before_an_incident_does_not_fail_on_the_replaced_steps(rig):
    history(rig.run, [*HEALTHY, *HEALTHY, TIMEOUTS, TIMEOUTS], silence=60)
    assert digest(rig.settle())["fails_on"]
    dump(rig.run, 18, rows(turns=9))
    assert digest(rig.scan())["fails_on"] == []
    row = digest(rig.settle())
    assert (row["fails_on"], row["history"][-1]["kind"]) == ([], "resume")


def test_an_acknowledged_incident_and_a_note_are_in_the_history_and_fail_no_gate(rig):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    key = digest(rig.settle())["findings"][0]["key"]
    for route, body in {
        "acknowledgements": {"key": key},
        "notes": {"step": 10, "text": f"<b>drained</b>\n{KEY}"},
    }.items():
        rig.send("POST", f"/api/v1/{route}", json={"run": "run", **body}).raise_for_status()
    row = digest(rig)
    incident, note = row["history"]
    assert (incident["acknowledged"], row["fails_on"], row["last_good_step"]) == (True, [], 9)
    assert note["summary"] == "<b>drained</b> ***"
    shown = rig.get("/").text
    assert ("critical, acknowledged" in shown, "&lt;b&gt;drained" in shown) == (True, True)
