"""The geometry of the pages' charts. The templates draw it as SVG."""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from exporter.colours import colour_of
from exporter.queries import wording
from exporter.queries.rows import SampleRow, StepRow
from exporter.runs.labels import OTHER

LEFT, RIGHT, TOP, BOTTOM = 46, 12, 10, 26
MOST_STACKED = 10


class Tick(NamedTuple):
    at: float
    label: str


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    title: str
    url: str | None


class Dot(NamedTuple):
    x: float
    y: float
    colour: str
    title: str
    url: str | None


class Line(NamedTuple):
    colour: str
    path: str


@dataclass
class Chart:
    width: int
    height: int
    x_ticks: list[Tick] = field(default_factory=list)
    y_ticks: list[Tick] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    columns: list[Box] = field(default_factory=list)
    """Invisible, so that a click anywhere above a step opens it."""
    shifted: list[Box] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)

    @property
    def right(self) -> int:
        return self.width - RIGHT

    @property
    def floor(self) -> int:
        return self.height - BOTTOM


class Scale:
    """Maps values onto pixels, widened to round numbers."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = _drawable(min(values)), _drawable(max(values))
        if high - low <= max(abs(high) * 1e-9, 1e-300):
            high = low + max(abs(low), 1)
        rough = (high - low) / 4
        power = 10.0 ** math.floor(math.log10(rough))
        self._unit = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        self._first, self._last = math.floor(low / self._unit), math.ceil(high / self._unit)
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (_drawable(value) / self._unit - self._first) / (self._last - self._first)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[Tick]:
        marks = (n * self._unit for n in range(self._first, self._last + 1))
        return [Tick(self(mark), wording.number(mark)) for mark in marks]


def stacked(
    steps: Sequence[StepRow],
    counts_of: Callable[[StepRow], Mapping[str, int]],
    link: Callable[[StepRow, str | None], str | None],
    normal: Container[str],
    shifted: Container[int],
    width: int,
) -> Chart:
    """Abnormal endings lie at the bottom, where a rise is easiest to see."""
    chart = _by_step(steps, shifted, width, 220, lambda step: f"{step.samples:,} samples")
    weights: Counter[str] = Counter()
    for step in steps:
        for name, count in counts_of(step).items():
            weights[name] = max(weights[name], round(1e6 * count / step.samples))
    names = sorted(
        (name for name, _ in weights.most_common(MOST_STACKED)), key=lambda n: n in normal
    )
    span = chart.floor - TOP
    chart.legend = {name: colour_of(name) for name in names}
    chart.y_ticks = [Tick(chart.floor - span * n / 4, f"{25 * n}%") for n in range(5)]
    for step, column in zip(steps, chart.columns, strict=True):
        counts, y = counts_of(step), float(chart.floor)
        shown: dict[str | None, int] = {name: counts.get(name, 0) for name in names}
        shown[None] = step.samples - sum(shown.values())
        gap = min(column.width * 0.12, 6) if column.width > 4 else 0
        for ending, count in filter(itemgetter(1), shown.items()):
            label, height = ending or "all others", span * count / step.samples
            y -= height
            share = wording.percent(count / step.samples)
            title = f"step {step.step}: {label} {share} ({count:,} of {step.samples:,})"
            colour = chart.legend.setdefault(label, colour_of(ending or OTHER))
            x, wide = round(column.x + gap / 2, 2), round(column.width - gap, 2)
            chart.boxes.append(
                Box(x, round(y, 2), wide, round(height, 2), colour, title, link(step, ending))
            )
    return chart


def lines(
    steps: Sequence[StepRow],
    series: Mapping[str, tuple[str, Callable[[StepRow], float | None]]],
    shifted: Container[int],
    width: int,
) -> Chart | None:
    """`series` gives each line's colour and value. None if no step has a value."""
    known = [
        v for _, value_of in series.values() for step in steps if (v := value_of(step)) is not None
    ]
    if not known:
        return None

    def describe(step: StepRow) -> str:
        return ", ".join(
            f"{name} {wording.number(value(step))}" for name, (_, value) in series.items()
        )

    chart = _by_step(steps, shifted, width, 220, describe)
    scale = Scale([0, *known], chart.floor, TOP)
    chart.y_ticks = scale.ticks()
    for name, (colour, value_of) in series.items():
        path, drawing = [], False
        for step, column in zip(steps, chart.columns, strict=True):
            if (value := value_of(step)) is not None:
                x, y = round(column.x + column.width / 2, 1), scale(value)
                path.append(f"L{x} {y}" if drawing else f"M{x} {y}h0")
                if len(steps) <= 30:
                    chart.dots.append(Dot(x, y, colour, "", None))
            drawing = value is not None
        chart.lines.append(Line(colour, "".join(path)))
        chart.legend[name] = colour
    return chart


def scatter(
    measured: Sequence[tuple[SampleRow, int]], unit: str, normal: Container[str], width: int
) -> Chart | None:
    """Reward against length, with unscored samples in a lane of their own."""
    rewards = [sample.reward for sample, _ in measured if sample.reward is not None]
    if not measured:
        return None
    chart = Chart(width, 260)
    has_unscored = len(rewards) < len(measured)
    across = Scale([0, *(length for _, length in measured)], LEFT + 8, chart.right - 12)
    up = Scale(rewards or [0], chart.floor - (48 if has_unscored else 16), TOP + 14)
    chart.x_ticks, chart.y_ticks = across.ticks(), up.ticks() if rewards else []
    if has_unscored:
        chart.y_ticks.append(Tick(chart.floor - 16, "none"))
    # With few distinct rewards, most points would hide one another.
    spread = 24 if len(set(rewards)) <= 5 else 0
    for n, (sample, length) in enumerate(
        sorted(measured, key=lambda pair: pair[0].stop_reason not in normal)
    ):
        y = (chart.floor - 16 if sample.reward is None else up(sample.reward)) + spread * (
            n * 0.618 % 1 - 0.5
        )
        reward = wording.number(sample.reward)
        title = f"{sample.label}: {sample.stop_reason}, reward {reward}, {length:,} {unit}"
        chart.dots.append(
            Dot(across(length), round(y, 1), colour_of(sample.stop_reason), title, sample.url)
        )
    reasons = Counter(sample.stop_reason for sample, _ in measured)
    chart.legend = {name: colour_of(name) for name, _ in reasons.most_common(MOST_STACKED)}
    return chart


def _drawable(value: float) -> float:
    """Near the largest float, the span of an axis would overflow."""
    return max(min(value, 1e300), -1e300)


def _by_step(
    steps: Sequence[StepRow],
    shifted: Container[int],
    width: int,
    height: int,
    describe: Callable[[StepRow], str],
) -> Chart:
    chart = Chart(width, height)
    each = min((chart.right - LEFT) / len(steps), 64)
    room = 16 + 8 * len(str(steps[-1].step))
    every = next(
        n
        for n in (1, 2, 5, 10, 20, 50, 100, 200, 500, len(steps))
        if n * each >= room or n == len(steps)
    )
    first = next((n for n, step in enumerate(steps[:every]) if step.step % every == 0), 0)
    for n, step in enumerate(steps):
        title = f"step {step.step}: {describe(step)}"
        column = Box(
            round(LEFT + n * each, 2), TOP, round(each, 2), chart.floor - TOP, "", title, step.url
        )
        chart.columns.append(column)
        if step.step in shifted:
            chart.shifted.append(column)
        if n % every == first:
            chart.x_ticks.append(Tick(round(column.x + each / 2, 1), str(step.step)))
    return chart
