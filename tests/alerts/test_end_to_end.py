"""From dump files through the exporter, Prometheus and Alertmanager to a webhook, and back."""

import html
import re
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.alerts.alertmanager import GROUP_WAIT, Alertmanager, webhook
from tests.alerts.rules import RELEASED_RULES_FILE, RULES_FILE
from tests.alerts.runs import HEALTHY, HOUR, MINUTE, TIMEOUTS, dump, history, rows
from tests.support.dumps import write
from tests.support.rig import Rig
from tests.support.servers import Exporter, Prometheus, eventually

AWKWARD_RUN = "team a/r&d"
FAILING = range(0, 80, 7)


def mixed(**fields):
    """Its last group, 5% of the samples, is a dataset of its own with these fields."""
    return [*rows()[:76], *rows(dataset="tiny", **fields)[76:]]


def write_runs(root, rig):
    history(root / "stalled", HEALTHY, pace=6 * MINUTE, silence=30 * MINUTE)
    history(root / "ended badly", [*HEALTHY, TIMEOUTS], pace=6 * MINUTE, silence=30 * MINUTE)
    # The exporter saw these two while they were alive.
    rig.elapsed = -29 * MINUTE
    rig.start(root).scan().stop()
    history(root / "over at first sight", HEALTHY, pace=6 * MINUTE, silence=30 * MINUTE)
    history(root / AWKWARD_RUN, HEALTHY, silence=MINUTE)
    history(root / "twice", HEALTHY, silence=MINUTE)
    history(root / "healthy", HEALTHY, pace=6 * MINUTE)
    history(root / "hourly", [*HEALTHY, TIMEOUTS], pace=HOUR, silence=50 * MINUTE)
    history(root / "rapid", [*HEALTHY, TIMEOUTS], pace=2)
    history(root / "truncated", [rows("length", range(37), "truncated")] * 10)
    history(root / "terse", [*HEALTHY, rows(turns=2)])
    history(root / "learning", [TIMEOUTS] * 10 + [rows()])
    history(root / "collapsed", [*HEALTHY, *[rows(reward=0.0)] * 3])
    history(root / "ungraded", [mixed()] * 10 + [mixed(reward=None)] * 8)
    history(root / "unrecorded", [rows("", range(80))] * 10)
    history(root / "finished", HEALTHY, pace=6 * MINUTE, silence=30 * MINUTE)
    write(root / "finished" / "FINISHED", b"")
    history(root / "dead", HEALTHY, pace=6 * MINUTE, silence=48 * HOUR)
    history(root / "ended badly long ago", [*HEALTHY, TIMEOUTS], silence=7 * HOUR)
    history(root / "slowed", HEALTHY, pace=6 * MINUTE, silence=54 * MINUTE)
    for step, age in ((10, 36 * MINUTE), (11, 18 * MINUTE), (12, 0)):
        dump(root / "slowed", step, rows(), age)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alerts")
    write_runs(folder / "runs", Rig(folder / "exporter"))
    with (
        webhook() as (webhook_url, received),
        Alertmanager(folder / "alertmanager", webhook_url) as alertmanager,
        Exporter(folder / "exporter", folder / "runs") as exporter,
        Prometheus(
            folder / "prometheus",
            [exporter.address],
            rule_files=[str(RULES_FILE)],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [alertmanager.address]}]}]},
        ) as current,
        Prometheus(
            folder / "released", [exporter.address], rule_files=[str(RELEASED_RULES_FILE)]
        ) as released,
    ):
        # A second evaluation has begun, so the first has reached the last rule.
        evaluated = "count_over_time(rollout:run_unretired[1m]) > 1"
        eventually(lambda: current.query(evaluated) and released.query(evaluated))
        yield SimpleNamespace(
            runs=folder / "runs",
            exporter=exporter,
            prometheus={"current": current, "released": released},
            received=received,
        )


def alerts_of(stack, run, rules="current"):
    """Pending ones too: nobody waits five minutes here."""
    found = stack.prometheus[rules].query(f'ALERTS{{run="{run}"}}')
    return sorted((labels["alertname"], labels.get("name")) for labels, _ in found)


def notifications_of(stack, run):
    return [body for body in stack.received if body["groupLabels"].get("run") == run]


def parameters(url):
    return dict(parse_qsl(urlsplit(url).query))


ALERTS_OF_RUNS = {
    "healthy": [],
    "hourly": [("RolloutStopReasonShift", "timeout")],
    "rapid": [("RolloutStopReasonShift", "timeout")],
    "truncated": [
        ("RolloutAbnormalEndingHigh", "length"),
        ("RolloutAbnormalEndingHigh", "truncated"),
    ],
    "terse": [("RolloutTurnsShift", "mean")],
    "stalled": [("RolloutRunStalled", None)],
    "finished": [],
    "dead": [],
    "slowed": [("RolloutRunSlowed", None)],
    "ended badly": [("RolloutRunStalled", None), ("RolloutStopReasonShift", "timeout")],
    "ended badly long ago": [],
    "learning": [("RolloutNormalEndingShift", "env_done")],
    "unrecorded": [],
}


@pytest.mark.parametrize("rules", ["current", "released"])
@pytest.mark.parametrize("run", ALERTS_OF_RUNS)
def test_a_run_raises_these_alerts_and_no_others(stack, run, rules):
    assert stack.exporter.rows("steps", run=run)
    assert alerts_of(stack, run, rules) == ALERTS_OF_RUNS[run]


@pytest.mark.parametrize(
    ("run", "name", "words", "indices"),
    [
        ("collapsed", "RolloutRewardShift", "mean reward fell from 0.5 to 0 since", range(80)),
        (
            "ungraded",
            "RolloutUnscoredShift",
            "the share of samples without a reward in dataset tiny rose from 0% to 100% since",
            range(76, 80),
        ),
    ],
)
def test_a_fault_of_rewards_pages_with_its_samples(stack, run, name, words, indices):
    (notification,) = eventually(lambda: notifications_of(stack, run))
    (alert,) = notification["alerts"]
    assert (notification["receiver"], alert["labels"]["alertname"]) == ("page", name)
    assert alert["annotations"]["summary"].startswith(f"{run}: {words} train step 10")
    opened = stack.exporter.rows("samples", **parameters(alert["annotations"]["samples_url"]))
    assert sorted(row["sample_index"] for row in opened) == list(indices)
    assert alerts_of(stack, run, "released") == alerts_of(stack, run)


def test_a_run_that_was_over_when_first_seen_raises_nothing(stack):
    assert stack.exporter.rows("steps", run="over at first sight")
    assert alerts_of(stack, "over at first sight") == []


def test_a_stall_says_how_to_mark_a_run_as_finished(stack):
    (alert,) = eventually(lambda: notifications_of(stack, "stalled"))[0]["alerts"]
    assert re.fullmatch(
        r"stalled: no train dump for 3\d min, and a step usually takes 6 min; "
        "if the run has simply finished, create a file named FINISHED in its folder",
        alert["annotations"]["summary"],
    )


def test_a_new_reason_pages_once_and_its_link_leads_to_the_failing_samples(stack):
    assert alerts_of(stack, AWKWARD_RUN) == []
    dump(stack.runs / AWKWARD_RUN, 10, rows("sandbox oom&kill", FAILING, "failed"))

    (notification,) = eventually(lambda: notifications_of(stack, AWKWARD_RUN))
    assert [name for _, name in alerts_of(stack, AWKWARD_RUN)] == ["failed", "sandbox oom&kill"]
    assert notification["receiver"] == "page"
    (alert,) = notification["alerts"]
    notes = alert["annotations"]
    assert notes["summary"] == (
        "team a/r&d: stop reason sandbox oom&kill rose from 0% to 15% since train step 10"
    )

    def follow(url):
        return stack.exporter.client.get(url).raise_for_status().text

    assert notes["samples_url"].startswith(stack.exporter.url)
    links = re.findall(r'href="([^"]*/sample\?[^"]*)"', follow(notes["samples_url"]))
    samples = {int(parameters(url)["sample_index"]): url for url in map(html.unescape, links)}
    assert sorted(samples) == list(FAILING)
    assert "answer 77" in follow(samples[77])

    assert f'id="{urlsplit(notes["runbook_url"]).fragment}"' in follow(notes["runbook_url"])
    assert parameters(notes["dashboard_url"]) == {
        "var-run": AWKWARD_RUN,
        "var-split": "train",
        "var-step": "10",
        "var-reason": "sandbox oom&kill",
    }


def test_a_second_incident_is_a_second_notification_and_a_late_symptom_is_none(stack):
    def write_step(step, status, aborted=()):
        content = rows("env_error", range(0, 80, 4), status)
        for index in aborted:
            content[index]["status"] = "aborted"
        dump(stack.runs / "twice", step, content)

    def sent():
        bodies = notifications_of(stack, "twice")
        return [[alert["labels"]["name"] for alert in body["alerts"]] for body in bodies]

    write_step(10, "completed")
    assert eventually(sent) == [["env_error"]]
    write_step(11, "failed")
    eventually(lambda: ("RolloutStatusShift", "failed") in alerts_of(stack, "twice"))
    write_step(12, "failed", aborted=range(1, 71, 2))
    eventually(lambda: len(sent()) > 1)
    time.sleep(GROUP_WAIT)
    assert sent() == [["env_error"], ["aborted"]]


@pytest.mark.parametrize("rules", ["current", "released"])
def test_every_rule_evaluates_against_the_real_metrics(stack, rules):
    (group,) = stack.prometheus[rules].get("/api/v1/rules").json()["data"]["groups"]
    assert {
        rule["name"]: rule.get("lastError") for rule in group["rules"] if rule["health"] != "ok"
    } == {}
