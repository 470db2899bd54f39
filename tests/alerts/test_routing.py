"""Which alerts reach whom, asked of a real Alertmanager."""

import pytest

from tests.alerts.alertmanager import Alertmanager
from tests.alerts.rules import ALERTS
from tests.support.servers import eventually


def alert(name, instance="a", **labels):
    name = f"Rollout{name}"
    return {"alertname": name, "job": "j", "instance": instance, **ALERTS[name]["labels"], **labels}


# Muted alerts come first, so that no half-delivered batch looks like the expected outcome.
INCIDENTS = {
    "a stop reason with all its symptoms, in both splits": (
        [
            alert("AbnormalEndingHigh", run="r", split="train"),
            alert("RunSlowed", run="r", split="train"),
            alert("TurnsShift", run="r", split="train"),
            alert("StatusShift", run="r", split="train"),
            alert("StopReasonShift", run="r", split="train"),
            alert("StopReasonShift", run="r", split="eval"),
        ],
        [("page", ["StopReasonShift", "StopReasonShift"])],
    ),
    "a status shift mutes no stall": (
        [alert("TurnsShift", run="r"), alert("StatusShift", run="r"), alert("RunStalled", run="r")],
        [("page", ["RunStalled", "StatusShift"])],
    ),
    "eval does not mute train": (
        [
            alert("StopReasonShift", run="r", split="eval"),
            alert("StatusShift", run="r", split="train"),
        ],
        [("page", ["StatusShift", "StopReasonShift"])],
    ),
    "one run mutes no other": (
        [
            alert("StopReasonShift", run="r"),
            alert("StatusShift", run="s"),
            alert("TurnsShift", run="t"),
        ],
        [("page", ["StatusShift"]), ("page", ["StopReasonShift"]), ("warn", ["TurnsShift"])],
    ),
    "a normal ending wakes nobody": (
        [alert("NormalEndingShift", run="r")],
        [("nobody", ["NormalEndingShift"])],
    ),
    "one store fails under two exporters": (
        [
            alert("DumpUnreadable", "a", path="/d"),
            alert("StorageUnreachable", "a", path="/d"),
            alert("StorageUnreachable", "b", path="/d"),
        ],
        [("page", ["StorageUnreachable", "StorageUnreachable"])],
    ),
    "one name on two exporters": (
        [alert("RunNameDuplicated", "a", run="r"), alert("RunNameDuplicated", "b", run="r")],
        [("warn", ["RunNameDuplicated", "RunNameDuplicated"])],
    ),
}


@pytest.mark.parametrize(("alerts", "expected"), INCIDENTS.values(), ids=INCIDENTS)
def test_one_incident_is_one_notification(tmp_path, alerts, expected):
    expected = [(receiver, [f"Rollout{name}" for name in names]) for receiver, names in expected]
    with Alertmanager(tmp_path) as alertmanager:
        alertmanager.fire(*alerts)
        eventually(lambda: alertmanager.notifications() == expected, timeout=20)
