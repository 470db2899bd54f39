"""The rules against made-up series, which are in prometheus/tests/."""

import re
import subprocess

import pytest
import yaml

from tests.alerts.rules import ALERTS, RULES, RULES_FILE
from tests.support.tools import REPO, require

SUITES = sorted((REPO / "prometheus" / "tests").glob("*.yml"))


def promtool(*arguments):
    done = subprocess.run([require("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_pass_promtools_lint():
    promtool("check", "rules", "--lint=all", "--lint-fatal", RULES_FILE)


@pytest.mark.parametrize("suite", SUITES, ids=lambda path: path.stem)
def test_the_rules_do_what_their_suite_says(suite):
    promtool("test", "rules", suite)


def test_each_alert_is_shown_silent_and_then_firing():
    shown = set()
    for suite in SUITES:
        for story in yaml.safe_load(suite.read_text())["tests"]:
            silent = set()
            for check in story.get("alert_rule_test", []):
                if "exp_alerts" not in check:
                    silent.add(check["alertname"])
                elif check["alertname"] in silent:
                    shown.add(check["alertname"])
    assert shown == set(ALERTS)


def test_each_alert_links_to_its_own_section_of_the_runbook():
    runbook = (REPO / "docs" / "runbook.md").read_text()
    assert re.findall(r"^## (.*)", runbook, re.MULTILINE) == list(ALERTS)
    for name, alert in ALERTS.items():
        assert alert["annotations"]["runbook_url"].endswith(f"/runbook#{name.lower()}")


def test_the_manual_states_each_severity_and_threshold():
    manual = (REPO / "docs" / "alerts.md").read_text()
    for name, alert in ALERTS.items():
        assert f"| `{name}` | {alert['labels']['severity']} |" in manual
    thresholds = {
        rule["record"].removeprefix("rollout:threshold:"): rule["expr"]
        for rule in RULES
        if rule.get("record", "").startswith("rollout:threshold:")
    }
    stated = re.findall(r"^\| `(\w+)` \| `(vector\(.*?\))` \|", manual, re.MULTILINE)
    assert dict(stated) == thresholds
