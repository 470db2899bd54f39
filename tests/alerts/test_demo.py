"""The demo shows what the README says that it does."""

from exporter.commands.demo_run import write_history


def test_the_demo_has_its_incidents_a_resume_and_a_healthy_run_to_compare_with(rig):
    write_history(rig.dumps, rig.now(), lambda: rig.scan().stop())
    scrape = rig.settle().scrape()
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
