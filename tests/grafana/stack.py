"""Two exporters and a Prometheus with the shipped rules, over runs that fill every panel."""

import os
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.grafana.browser import Browser, address
from tests.support.dumps import sample, samples, write_jsonl
from tests.support.servers import Exporter, Prometheus, eventually
from tests.support.tools import REPO, RUNS

INCIDENT = "team a/r&d #1 + 100%"
QUOTED = """Ann's "best" run"""
CODE = "def f():\n    return 1"
ODD_REASON = "tool:a&b limit"
NOTE = "drained <b>node 0</b>"
STEPS = [*range(30), 1000, 1001, 1002]
STEP_SECONDS = 600
INFINITY = "yesoreyeram-infinity-datasource"
FULL_PAGES = {
    "rollout-runs": address("rollout-runs"),
    "rollout-run": address("rollout-run", run=INCIDENT),
    "rollout-step": address("rollout-step", run=INCIDENT, step=1000),
    "rollout-sample": address(
        "rollout-sample", run="miles-agent", step=549, sample_index=35147, occurrence=1
    ),
}


@dataclass
class Stack:
    """The running servers, and the checker that opens dashboards against them."""

    exporter: Exporter
    second_exporter: Exporter
    prometheus: Prometheus
    browser: Browser


def incident_rows(step):
    """128 samples. From step 1000 those on one host fail, and all take fewer turns."""
    broken = step >= 1000

    def row(index):
        turns = (2 if broken else 8) + index % 2
        if broken and index % 4 == 0:
            reason = f"env_error: sandbox {index} died"
            said = f"answer {index}, but I cannot reach the box"
            return sample(index, reason, turns=turns, status="failed", reward=None, response=said)
        if index == 1:
            return sample(index, turns=turns, metadata={"rollout_stop_reason": ODD_REASON})
        return sample(index, "max_turns" if index % 16 == 2 else "env_done", turns=turns)

    rows = [row(index) for index in range(128)]
    for index, each in enumerate(rows):
        each["dataset"] = "math" if index >= 96 else "code"
        each["metadata"]["host"] = f"node {index % 4}"
    return rows


def write_runs(folder):
    for age, step in enumerate(reversed(STEPS)):
        path = write_jsonl(folder / INCIDENT / f"{step}.jsonl", incident_rows(step))
        written = time.time() - age * STEP_SECONDS
        os.utime(path, (written, written))
    write_jsonl(folder / INCIDENT / "eval_10.jsonl", samples(8, "timeout"))
    write_jsonl(folder / "007" / "eval_3.jsonl", [{"response": "no reason, reward or group"}])
    for step in range(15):
        math = samples(24, "timeout" if step >= 12 else "env_done", dataset="math")
        write_jsonl(folder / "mixed" / f"{step}.jsonl", math + samples(96, dataset="code")[24:])
    messages = [{"role": "user", "content": "Write f."}, {"role": "assistant", "content": CODE}]
    write_jsonl(folder / QUOTED / "7.jsonl", [sample(0, messages=messages)])
    for step in range(5):
        write_jsonl(folder / "resumed" / f"{step}.jsonl", samples(4))


@contextmanager
def running_stack(folder):
    write_runs(folder / "runs")
    write_jsonl(folder / "elsewhere" / "5.jsonl", samples(3))
    with ExitStack() as servers:

        def started(server):
            servers.callback(server.stop)
            return server

        # All four start at once, since each takes seconds.
        browser = servers.enter_context(Browser([]))
        exporter = started(Exporter(folder / "first", RUNS, folder / "runs"))
        second = started(Exporter(folder / "second", folder / "elsewhere"))
        rules = [str(REPO / "prometheus" / "rules.yml")]
        targets = [exporter.address, second.address]
        prometheus = started(Prometheus(folder / "prometheus", targets, rule_files=rules))
        for server in (exporter, second, prometheus):
            server.wait_for("/-/ready")
        note = {"run": INCIDENT, "step": 20, "text": NOTE}
        exporter.client.post("/api/v1/notes", json=note).raise_for_status()
        write_jsonl(folder / "runs" / "resumed" / "2.jsonl", samples(4, "timeout"))
        for awaited in (
            'rollout_attempt{run="resumed"} == 2',
            "sum(rollout_exporter_ready) == 2",
            "rollout_note",
            'ALERTS{alertstate="firing", name="env_error"}',
        ):
            eventually(lambda awaited=awaited: prometheus.query(awaited))
        browser.datasources = [
            datasource("Prometheus", "prometheus", prometheus),
            datasource("Somebody's weather feed", INFINITY, prometheus),
            datasource(f"Rollout API {exporter.address}", INFINITY, exporter),
            datasource(f"Rollout API {second.address}", INFINITY, second),
        ]
        yield Stack(exporter, second, prometheus, browser)


def datasource(name, kind, server):
    return {"name": name, "uid": f"{kind[:4]}-{server.address}", "type": kind, "url": server.url}
