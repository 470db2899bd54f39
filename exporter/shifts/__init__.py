"""Decides, step by step, whether a run has changed for the worse. See docs/detector.md."""

from exporter.shifts.detector import Detector
from exporter.shifts.evidence import Evidence, gather_evidence
from exporter.shifts.shift import (
    NORMAL_ENDINGS,
    SEVERITIES,
    Kind,
    Severity,
    Shift,
    ShiftSettings,
    Signal,
    Unit,
)

__all__ = [
    "NORMAL_ENDINGS",
    "SEVERITIES",
    "Detector",
    "Evidence",
    "Kind",
    "Severity",
    "Shift",
    "ShiftSettings",
    "Signal",
    "Unit",
    "gather_evidence",
]
