"""The rules against made-up series, which are in prometheus/tests/."""

import re
import subprocess

import msgspec
import pytest
import yaml

from exporter.config import AlertSettings
from tests.alerts.rules import ALERTS, RELEASED_RULES_FILE, RULES_FILE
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


def test_the_manual_lists_each_alert_and_threshold():
    manual = (REPO / "docs" / "alerts.md").read_text()
    assert re.findall(r"^\| `(Rollout\w+)` \|", manual, re.MULTILINE) == list(ALERTS)
    example = re.search(r"```yaml\n(alerts:.*?)```", manual, re.DOTALL)[1]
    assert yaml.safe_load(example) == {"alerts": msgspec.to_builtins(AlertSettings())}


def test_every_alert_that_the_exporter_names_has_a_rule():
    source = (REPO / "exporter" / "status" / "finding.py").read_text()
    only_prometheus_knows = {"RolloutExporterDown", "RolloutRunNameDuplicated"}
    assert set(re.findall(r'"(Rollout\w+)"', source)) == set(ALERTS) - only_prometheus_knows


def test_without_grafana_an_alert_has_no_dashboard_link(tmp_path):
    (tmp_path / "tests").mkdir()
    rules = RULES_FILE.read_text().replace("url: http://localhost:3000", 'url: ""')
    (tmp_path / "rules.yml").write_text(rules)
    suite = (REPO / "prometheus" / "tests" / "findings.yml").read_text()
    (tmp_path / "tests" / "a.yml").write_text(
        re.sub("dashboard_url: .*", 'dashboard_url: ""', suite)
    )
    promtool("test", "rules", tmp_path / "tests" / "a.yml")


def test_every_alert_of_the_released_rules_is_still_made():
    (group,) = yaml.safe_load(RELEASED_RULES_FILE.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"] if "alert" in rule} <= set(ALERTS)
