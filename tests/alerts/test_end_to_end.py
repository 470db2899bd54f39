"""From dump files through the exporter, Prometheus and Alertmanager to a webhook, and back."""

import html
import os
import re
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.alerts.alertmanager import Alertmanager, webhook
from tests.alerts.rules import RULES_FILE
from tests.support.dumps import sample, write, write_pt
from tests.support.servers import Exporter, Prometheus, eventually

MINUTE, HOUR = 60, 3600
AWKWARD_RUN = "team a/r&d"
FAILING = range(0, 80, 7)


def rows(reason="env_done", at=(), status="completed", turns=8):
    """80 samples, of which those `at` these indices end in this way."""
    return [
        sample(n, reason, status=status, turns=turns) if n in at else sample(n, turns=turns)
        for n in range(80)
    ]


def dump(folder, step, content, age=0):
    path = write_pt(folder / "rollout_data" / f"{step}.pt", content)
    os.utime(path, (time.time() - age,) * 2)


def history(folder, steps, pace, silence=0):
    for step, content in enumerate(steps):
        dump(folder, step, content, age=silence + pace * (len(steps) - 1 - step))


def write_runs(root):
    healthy, timeouts = [rows()] * 10, rows("timeout", range(48))
    history(root / AWKWARD_RUN, healthy, pace=MINUTE, silence=MINUTE)
    history(root / "healthy", healthy, pace=6 * MINUTE)
    history(root / "hourly", [*healthy, timeouts], pace=HOUR, silence=50 * MINUTE)
    history(root / "rapid", [*healthy, timeouts], pace=2)
    history(root / "truncated", [rows("length", range(37), "truncated")] * 10, pace=MINUTE)
    history(root / "terse", [*healthy, rows(turns=2)], pace=MINUTE)
    history(root / "learning", [timeouts] * 10 + [rows()], pace=MINUTE)
    history(root / "unrecorded", [rows("", range(80))] * 10, pace=MINUTE)
    history(root / "stalled", healthy, pace=6 * MINUTE, silence=30 * MINUTE)
    history(root / "finished", healthy, pace=6 * MINUTE, silence=30 * MINUTE)
    write(root / "finished" / "FINISHED", b"")
    history(root / "dead", healthy, pace=6 * MINUTE, silence=48 * HOUR)
    history(root / "ended badly", [*healthy, timeouts], pace=6 * MINUTE, silence=30 * MINUTE)
    history(root / "slowed", healthy, pace=6 * MINUTE, silence=54 * MINUTE)
    for step, age in ((10, 36 * MINUTE), (11, 18 * MINUTE), (12, 0)):
        dump(root / "slowed", step, rows(), age)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alerts")
    write_runs(folder / "runs")
    with (
        webhook() as (webhook_url, received),
        Alertmanager(folder / "alertmanager", webhook_url) as alertmanager,
        Exporter(folder / "exporter", folder / "runs") as exporter,
        Prometheus(
            folder / "prometheus",
            [exporter.address],
            rule_files=[str(RULES_FILE)],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [alertmanager.address]}]}]},
        ) as prometheus,
    ):
        # A second evaluation has begun, so the first has reached the last rule.
        eventually(lambda: prometheus.query("count_over_time(rollout:split_live[1m]) > 1"))
        yield SimpleNamespace(
            runs=folder / "runs", exporter=exporter, prometheus=prometheus, received=received
        )


def alerts_of(stack, run):
    """Pending ones too: nobody waits five minutes for a stall here."""
    found = stack.prometheus.query(f'ALERTS{{run="{run}"}}')
    return sorted((labels["alertname"], labels.get("name")) for labels, _ in found)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        pytest.param("healthy", [], id="healthy"),
        pytest.param("hourly", [("RolloutStopReasonShift", "timeout")], id="A1 an hour"),
        pytest.param("rapid", [("RolloutStopReasonShift", "timeout")], id="A1 two seconds"),
        pytest.param(
            "truncated",
            [("RolloutAbnormalEndingHigh", "length"), ("RolloutAbnormalEndingHigh", "truncated")],
            id="A4",
        ),
        pytest.param("terse", [("RolloutTurnsShift", "mean")], id="A5"),
        pytest.param("stalled", [("RolloutRunStalled", None)], id="A6 stalled"),
        pytest.param("finished", [], id="A6 finished"),
        pytest.param("dead", [], id="A6 long dead"),
        pytest.param("slowed", [("RolloutRunSlowed", None)], id="A7"),
        pytest.param("ended badly", [("RolloutRunStalled", None)], id="A8"),
        pytest.param("learning", [("RolloutNormalEndingShift", "env_done")], id="a normal ending"),
        pytest.param("unrecorded", [], id="all unknown"),
    ],
)
def test_a_run_raises_these_alerts_and_no_others(stack, run, expected):
    assert stack.exporter.rows("steps", run=run)
    assert alerts_of(stack, run) == expected


def test_a3_a_new_reason_pages_once_and_its_link_leads_to_the_failing_samples(stack):
    def notifications():
        return [body for body in stack.received if body["groupLabels"].get("run") == AWKWARD_RUN]

    assert alerts_of(stack, AWKWARD_RUN) == []
    dump(stack.runs / AWKWARD_RUN, 10, rows("sandbox oom&kill", FAILING, "failed", turns=2))

    (notification,) = eventually(notifications)
    assert len(alerts_of(stack, AWKWARD_RUN)) == 3, "the reason, the status and the turns"
    assert notification["receiver"] == "page"
    (alert,) = notification["alerts"]
    notes = alert["annotations"]
    assert notes["summary"] == (
        "team a/r&d: sandbox oom&kill rose from 0% to 15% of samples since train step 10"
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


def parameters(url):
    return dict(parse_qsl(urlsplit(url).query))


def test_every_rule_evaluates_against_the_real_metrics(stack):
    (group,) = stack.prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert {
        rule["name"]: rule.get("lastError") for rule in group["rules"] if rule["health"] != "ok"
    } == {}
