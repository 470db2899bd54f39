"""Which alerts reach whom, asked of a real Alertmanager."""

import pytest

from tests.alerts.alertmanager import Alertmanager
from tests.alerts.rules import ALERTS
from tests.support.servers import eventually


def alert(name, severity, instance="a", /, **labels):
    assert f"Rollout{name}" in ALERTS
    return {
        "alertname": f"Rollout{name}",
        "job": "j",
        "instance": instance,
        "severity": severity,
        **labels,
    }


def shift(name, role, /, incident="7", severity="critical", **labels):
    where = {"run": "r", "split": "train"} | labels
    return alert(name, severity, role=role, incident=incident, **where)


def high(name):
    return alert(
        "AbnormalEndingHigh", "warning", run="r", split="train", signal="status", name=name
    )


# Muted alerts come first, so that no half-delivered batch looks like the expected outcome.
INCIDENTS = {
    "an incident with all its symptoms": (
        [
            high("failed"),
            shift("TurnsShift", "follower", severity="warning"),
            shift("RewardShift", "follower"),
            shift("StatusShift", "follower", signal="status", name="failed"),
            shift("StopReasonShift", "lead"),
        ],
        [("page", ["StopReasonShift"])],
    ),
    "two incidents of one run": (
        [
            shift("RewardShift", "follower", "9"),
            shift("StatusShift", "lead", "9"),
            shift("StopReasonShift", "lead", "7"),
        ],
        [("page", ["StatusShift"]), ("page", ["StopReasonShift"])],
    ),
    "an incident mutes neither a stall nor another ending's level": (
        [
            shift("StatusShift", "lead", signal="status", name="failed"),
            high("truncated"),
            alert("RunStalled", "critical", run="r", split="train"),
        ],
        [("page", ["RunStalled"]), ("page", ["StatusShift"]), ("warn", ["AbnormalEndingHigh"])],
    ),
    "the same number in another run or split is another incident": (
        [
            shift("StopReasonShift", "lead"),
            shift("StatusShift", "follower", split="eval"),
            shift("TurnsShift", "follower", severity="warning", run="s"),
        ],
        [("page", ["StatusShift"]), ("page", ["StopReasonShift"]), ("warn", ["TurnsShift"])],
    ),
    "a normal ending wakes nobody": (
        [shift("NormalEndingShift", "lead", severity="info")],
        [("nobody", ["NormalEndingShift"])],
    ),
    "one store fails under two exporters": (
        [
            alert("DumpUnreadable", "warning", "a", path="/d"),
            alert("StorageUnreachable", "critical", "a", path="/d"),
            alert("StorageUnreachable", "critical", "b", path="/d"),
        ],
        [("page", ["StorageUnreachable", "StorageUnreachable"])],
    ),
    "one name on two exporters": (
        [
            alert("RunNameDuplicated", "warning", "a", run="r"),
            alert("RunNameDuplicated", "warning", "b", run="r"),
        ],
        [("warn", ["RunNameDuplicated", "RunNameDuplicated"])],
    ),
}


@pytest.mark.parametrize(("alerts", "expected"), INCIDENTS.values(), ids=INCIDENTS)
def test_one_incident_is_one_notification(tmp_path, alerts, expected):
    expected = [(receiver, [f"Rollout{name}" for name in names]) for receiver, names in expected]
    with Alertmanager(tmp_path) as alertmanager:
        alertmanager.fire(*alerts)
        eventually(lambda: alertmanager.notifications() == expected, timeout=20)
