"""Acknowledgements and notes: what they silence, what they keep, and who may write them."""

from urllib.parse import urlsplit

import pytest

from exporter.detect.shift import ShiftSettings
from exporter.notify import Notifier
from exporter.queries.links import Links
from exporter.receivers import Receiver
from tests.alerts.alertmanager import Alertmanager, webhook
from tests.alerts.rules import RULES_FILE
from tests.alerts.runs import HEALTHY, HOUR, MINUTE, TIMEOUTS, dump, history, rows
from tests.support.dumps import write
from tests.support.rig import URL
from tests.support.servers import Exporter, Prometheus, eventually

ACKNOWLEDGEMENTS, NOTES = "/api/v1/acknowledgements", "/api/v1/notes"
RUINED = rows("env_error", range(80))

pytestmark = pytest.mark.filterwarnings("ignore:.imghdr. is deprecated")  # Apprise imports it.


@pytest.fixture
def news(rig):
    """Returns the titles that a newly started notifier sends."""
    with webhook() as (url, received):

        def check():
            received.clear()
            receiver = Receiver(f"json://{urlsplit(url).netloc}/", 1)
            Notifier(receiver, rig.service.snapshots, Links(URL), rig.state).check()
            return [body["title"].removesuffix(": run") for body in received]

        yield check


def alerts(exporter):
    found = exporter.scrape().select("rollout_finding")
    return {each.labels["alert"]: each.labels["key"] for each in found if "alert" in each.labels}


def acknowledge(rig, alert="RolloutStopReasonShift", **more):
    body = {"run": "run", "key": alerts(rig)[alert], **more}
    return rig.send("POST", ACKNOWLEDGEMENTS, json=body)


def go_on(rig, steps, content):
    for step in steps:
        dump(rig.run, step, content)
    rig.settle()


def standing(rig):
    (row,) = rig.rows("runs")
    return row["state"], row["severity"]


def test_an_acknowledged_incident_stays_visible_and_is_silent_until_its_time(rig, news):
    history(rig.run, [*HEALTHY, rows("timeout", range(48), "failed")], pace=HOUR)
    rig.scan()
    assert news() == ["Critical"]
    before = alerts(rig)
    assert acknowledge(rig, until="1h").json()["until"] == pytest.approx(rig.now() + HOUR, abs=30)
    assert (news(), alerts(rig)) == (["Acknowledged"], {})
    assert standing(rig) == ("shifted", "critical")
    shown = rig.scrape().by("key", "rollout_finding", acknowledged="true")
    assert set(shown) == set(before.values())
    rig.start().wait(50 * MINUTE)
    assert (news(), alerts(rig)) == ([], {})
    rig.wait(11 * MINUTE)
    assert (news(), alerts(rig), rig.rows("acknowledgements")) == (["Critical"], before, [])


def test_taking_it_back_pages_again(rig, news):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    key = acknowledge(rig.scan()).json()["key"]
    assert news() == []
    named = {"run": "run", "key": key}
    assert rig.send("DELETE", ACKNOWLEDGEMENTS, params=named).status_code == 200
    assert news() == ["Critical"]
    assert rig.send("DELETE", ACKNOWLEDGEMENTS, json=named).status_code == 404


@pytest.mark.parametrize(
    ("first", "then", "titles"),
    [
        (TIMEOUTS, TIMEOUTS, []),
        (rows("timeout", range(20)), rows("timeout", range(24)), []),
        (rows("timeout", range(20)), rows("timeout", range(60)), ["Critical"]),
        (TIMEOUTS, rows("timeout", range(80)), ["Critical"]),
    ],
    ids=["the same", "a little more", "three times as much", "broken"],
)
def test_only_a_worse_incident_pages_again(rig, news, first, then, titles):
    history(rig.run, [*HEALTHY, first, first])
    acknowledge(rig.scan()).raise_for_status()
    go_on(rig, range(12, 20), then)
    assert (news(), bool(alerts(rig))) == (titles, bool(titles))


def test_an_acknowledged_warning_does_not_silence_a_critical_incident(rig, news):
    history(rig.run, [*HEALTHY, rows(turns=2)])
    acknowledge(rig.scan(), "RolloutTurnsShift").raise_for_status()
    assert news() == []
    go_on(rig, [11], rows("timeout", range(48), turns=2))
    assert news() == ["Critical"]


def test_the_next_incident_of_the_same_kind_pages(rig, news):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    acknowledge(rig.scan()).raise_for_status()
    go_on(rig, range(11, 30), rows())
    go_on(rig, range(30, 33), TIMEOUTS)
    assert news() == ["Critical"]


def test_a_run_that_breaks_a_second_time_pages(rig, news):
    history(rig.run, [RUINED] * 3, pace=HOUR)
    acknowledge(rig.scan(), "RolloutRunBroken").raise_for_status()
    assert (news(), alerts(rig), standing(rig)) == ([], {}, ("broken", "critical"))
    for steps in (range(3, 20), range(20, 30)):
        go_on(rig, steps, rows())
    assert rig.rows("acknowledgements") == []
    go_on(rig, range(30, 36), RUINED)
    assert news() == ["Critical"]


def test_a_second_stall_pages(rig, news):
    history(rig.run, HEALTHY)
    acknowledge(rig.scan().wait(20 * MINUTE), "RolloutRunStalled").raise_for_status()
    assert news() == []
    dump(rig.run, 10, rows(), age=-rig.elapsed)
    rig.settle().wait(20 * MINUTE)
    assert news() == ["Critical"]


def test_a_lasting_bad_level_is_green_only_while_it_is_acknowledged(rig):
    history(rig.run, [*HEALTHY, *[TIMEOUTS] * 20])
    rig.start(shifts=ShiftSettings(new_normal_after=5)).scan()
    assert standing(rig) == ("degraded", "warning")
    acknowledge(rig, "RolloutAbnormalEndingHigh", until=rig.now() + 60).raise_for_status()
    assert standing(rig) == ("active", "ok")
    assert standing(rig.wait(61)) == ("degraded", "warning")


def test_what_users_wrote_outlives_a_damaged_index_and_retention(rig):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    acknowledge(rig.scan()).raise_for_status()
    note = rig.send("POST", NOTES, json={"run": "run", "text": "drained the bad hosts"}).json()
    assert note["step"] == 10
    rig.stop()
    write(rig.state / "index.sqlite", b"not a database" * 1000)
    rig.start().scan()
    assert (rig.rows("notes"), alerts(rig), standing(rig)[0]) == ([note], {}, "shifted")
    assert "drained" not in rig.scrape().text
    rig.start(retention=0).scan().wait(48 * HOUR).wait(MINUTE)
    assert rig.api("samples", step=3).status_code == 410
    assert (rig.rows("notes"), len(rig.rows("acknowledgements"))) == ([note], 1)
    assert rig.send("DELETE", NOTES, params={"id": note["id"]}).json() == note
    assert rig.start().rows("notes") == []


def test_a_damaged_file_of_notes_is_kept_aside(rig, caplog):
    write(rig.state / "notes.json", b'{"notes": [{"text": "half')
    assert rig.start().rows("notes") == []
    (aside,) = rig.state.glob("notes.json.damaged-*")
    assert b"half" in aside.read_bytes()
    assert str(aside) in caplog.text


def test_a_write_that_is_wrong_is_refused_with_its_cause(rig):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    key = alerts(rig.scan())["RolloutStopReasonShift"]
    for path, body, status, cause in [
        (NOTES, {"text": "é" * 2001}, 400, "2,000 characters"),
        (NOTES, {"text": "x" * 40_000}, 413, "2,000 characters"),
        (NOTES, {"text": " "}, 400, "not 0"),
        (NOTES, {"text": "x", "step": -1}, 400, "step"),
        (NOTES, {"text": "x", "run": "other"}, 404, "no run named other"),
        (ACKNOWLEDGEMENTS, {"key": "other"}, 404, "no finding"),
        (ACKNOWLEDGEMENTS, {"key": key, "until": "2020-01-01T00:00Z"}, 400, "coming year"),
        (ACKNOWLEDGEMENTS, {"key": key, "until": "2030-01-01T09:00"}, 400, "with its zone"),
        (ACKNOWLEDGEMENTS, {"key": key, "untill": "1h"}, 400, "untill"),
    ]:
        answer = rig.send("POST", path, json={"run": "run"} | body)
        assert (answer.status_code, cause in answer.json()["error"]) == (status, True), answer.text
    assert rig.rows("notes") == rig.rows("acknowledgements") == []


def test_through_a_real_alertmanager(tmp_path):
    runs = tmp_path / "runs"
    for name in ("known", "other"):
        history(runs / name, [*HEALTHY, rows("timeout", range(48), "failed")], silence=MINUTE)
    write(runs / "known" / "rollout_data" / "3.pt", b"PK\3\4 damaged")
    # Only the time for which an alert outlasts a restart is shortened.
    rules = tmp_path / "rules.yml"
    rules.write_text(RULES_FILE.read_text().replace("&restart 2m", "&restart 1s"))
    config = write(tmp_path / "config.yml", b"incomplete_after: 0.1")
    with (
        Alertmanager(tmp_path / "alertmanager") as alertmanager,
        Exporter(tmp_path / "exporter", runs, "--config.file", config) as exporter,
        Prometheus(
            tmp_path / "prometheus",
            [exporter.address],
            rule_files=[str(rules)],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [alertmanager.address]}]}]},
        ),
    ):

        def notifying():
            found = alertmanager.get("/api/v2/alerts", inhibited=False).json()
            return sorted((a["labels"]["alertname"], a["labels"].get("run")) for a in found)

        shift, unreadable = "RolloutStopReasonShift", ("RolloutDumpUnreadable", None)
        eventually(lambda: notifying() == [unreadable, (shift, "known"), (shift, "other")])
        for alert in (shift, unreadable[0]):
            (found,) = exporter.scrape().select("rollout_finding", run="known", alert=alert)
            body = {"run": "known", "key": found.labels["key"]}
            for stranger, status in (
                ({"Origin": "https://elsewhere.test"}, 403),
                ({"Sec-Fetch-Site": "cross-site"}, 403),
                ({"X-Forwarded-For": "192.0.2.1"}, 401),
            ):
                for path in (ACKNOWLEDGEMENTS, NOTES, "/acknowledge", "/add-note", "/-/reload"):
                    answer = exporter.client.post(path, json=body, headers=stranger)
                    assert answer.status_code == status
            exporter.client.post(ACKNOWLEDGEMENTS, json=body).raise_for_status()
        eventually(lambda: notifying() == [(shift, "other")])
        for step in range(11, 17):
            dump(runs / "known", step, rows("timeout", range(80), "failed"))
        eventually(lambda: ("RolloutRunBroken", "known") in notifying())
