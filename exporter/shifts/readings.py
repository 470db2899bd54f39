"""What is watched, at one step and over a stretch of steps."""

from collections.abc import Sequence

import msgspec


class Reading(msgspec.Struct, frozen=True, gc=False):
    """An ending, or turns, at one step."""

    step: int
    samples: int
    group_size: float
    total: float
    """In the unit that people read: samples with this ending, or turns."""
    tested: float
    """On the scale of the test: `total` again for an ending, logarithms for turns."""
    variance: float
    """Of `tested`, from the spread between groups."""


Readings = Sequence[Reading]


class Frame(msgspec.Struct, frozen=True, gc=False):
    """Every name of one signal at one step."""

    readings: dict[str, Reading]
    absent: Reading
    """The reading of every other name."""

    @property
    def step(self) -> int:
        return self.absent.step

    def of(self, name: str) -> Reading:
        return self.readings.get(name, self.absent)


def level(readings: Readings) -> float:
    """The ending's share, or mean turns, over all samples of these steps."""
    return sum([r.total for r in readings]) / sum([r.samples for r in readings])


class Pool:
    """The sums of some steps, on the scale of the test."""

    __slots__ = ("mean", "readings", "samples", "steps", "variance")

    def __init__(self, readings: Readings) -> None:
        self.readings = readings
        self.steps = len(readings)
        self.samples = sum([r.samples for r in readings])
        self.mean = sum([r.tested for r in readings]) / self.samples
        self.variance = sum([r.variance for r in readings])

    def variance_between_steps(self) -> float:
        """Scaled to one sample."""
        mean = self.mean
        scatter = sum([(r.tested - mean * r.samples) ** 2 / r.samples for r in self.readings])
        return scatter / max(self.steps - 1, 1)
