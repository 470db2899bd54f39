"""How long an episode is."""

import numpy as np

from exporter.signals.signal import Signal
from exporter.signals.step import StepSamples
from exporter.signals.table import MISSING, Values


def _recorded(step: StepSamples, *columns: str) -> Values:
    """The first of these columns that some sample has."""
    sizes = [step.table.numbers[name] for name in columns]
    chosen = next((each for each in sizes if (each != MISSING).any()), sizes[0])
    return np.where(chosen == MISSING, np.nan, chosen)


TURNS = Signal(
    name="turns",
    kind="number",
    subject="mean turns",
    derive=lambda step: _recorded(step, "turns"),
    scale="size",
    least_shift=0.2,
    floor=1,
    bad="both",
    rank=6,
    grows_with_reward=True,
)

LENGTH = Signal(
    name="length",
    kind="number",
    subject="mean response length",
    derive=lambda step: _recorded(step, "response_length", "characters"),
    scale="size",
    least_shift=0.5,
    floor=1,
    bad="both",
    rank=7,
    grows_with_reward=True,
)
