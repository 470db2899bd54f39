"""The demo shows what the README says that it does."""

import re

import pytest

from exporter.commands.demo_run import write_history
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("demo"))
    write_history(rig.dumps, rig.now(), lambda: rig.scan().stop())
    yield rig.settle()
    rig.stop()


def test_the_demo_has_its_incidents_a_resume_and_a_healthy_run_to_compare_with(rig):
    scrape = rig.scrape()
    leads = [s.labels for s in scrape.select("rollout_finding", role="lead", severity="critical")]
    assert {(each["alert"], each.get("dataset"), each["start_step"]) for each in leads} == {
        ("RolloutSignalShift", "swe", "36"),
        ("RolloutUnscoredShift", "sql", "44"),
        ("RolloutStopReasonShift", None, "57"),
    }
    found = {(s["signal"], s["start_step"]) for s in rig.rows("shifts", run="demo")}
    assert found >= {("tampering", 36), ("tool_error.fetch_url", 25)}
    assert scrape.by("run", "rollout_attempt") == {"baseline": 1, "demo": 2}
    assert scrape.by("state", "rollout_run_state", run="baseline") == {"finished": 1}
    assert [s for s in rig.rows("shifts", run="baseline") if s["severity"] != "info"] == []


def test_each_request_of_the_page_for_agents_finds_something_in_the_demo(rig):
    requests = re.findall(r"^    GET (\S+)$", rig.get("/llms.txt").text, re.M)
    sample_id = rig.rows("samples", run="demo", step=57, reason="env_error")[0]["id"]
    assert len(requests) > 10
    for request in requests:
        answer = rig.get(request.replace("=ID", f"={sample_id}")).raise_for_status().json()
        assert answer.get("rows") or answer.get("paths"), request
        assert "ignored" not in answer, request
