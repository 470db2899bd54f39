"""How an episode ended. Each value is judged by itself, and only an abnormal one can page."""

from exporter.signals.signal import Signal

STOP_REASON = Signal(
    name="stop_reason",
    kind="category",
    subject="stop reason",
    derive=lambda step: step.stop_reasons,
    severity="critical",
    role="cause",
    rank=0,
)

STATUS = Signal(
    name="status",
    kind="category",
    subject="status",
    derive=lambda step: step.statuses,
    severity="critical",
    role="cause",
    rank=1,
)
