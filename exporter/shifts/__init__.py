"""Decides, step by step, whether the way episodes end has changed. See docs/alerts.md."""

from exporter.shifts.detector import Detector
from exporter.shifts.evidence import Evidence, gather_evidence
from exporter.shifts.settings import NORMAL_ENDINGS, ShiftSettings
from exporter.shifts.shift import Shift

__all__ = ["NORMAL_ENDINGS", "Detector", "Evidence", "Shift", "ShiftSettings", "gather_evidence"]
