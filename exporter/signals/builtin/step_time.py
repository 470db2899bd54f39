"""The time from one dump to the next. It belongs to the step, and no sample has a value."""

from exporter.signals.signal import Signal

STEP_TIME = Signal(
    name="step_time",
    kind="number",
    subject="the time of a step",
    unit="seconds",
    scale="relative",
    least_shift=0.5,
    floor=20,
    rank=9,
)
