"""The geometry of the pages' charts. `templates/charts.html` draws it as SVG.

Every x and width is a percentage of the plot, and every y and height is in pixels. A chart
therefore fits a screen of any width with no script, and its text keeps its size.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from exporter.colours import Palette
from exporter.ledger.labels import OTHER
from exporter.queries import wording
from exporter.queries.rows import SampleRow
from exporter.text import counted

MOST_STACKED = 10
MOST_TICKS = 12
# A few steps are drawn as bars at the left, not as blocks that fill the chart.
FEWEST_COLUMNS = 6
ALL_OTHERS = "all others"
BLUE, AMBER, PURPLE, TEAL = "#3b82d6", "#e38b2d", "#9a6fd0", "#2f9e9b"
LINE_COLOURS = (BLUE, AMBER, PURPLE, TEAL, "#e05a9c", "#8c6d4f", "#8b929e", "#8bbf5a")

# The scatter's dots sit on a grid, one in each cell, so that none covers another. On a screen of
# 390 px a column is still wider than a dot's radius.
_GRID_COLUMNS, _GRID_ROWS, _ROW_HEIGHT = 72, 22, 10
_MOST_LANES = 6
_SHADES = 8
_LANE_REACH, _ROW_REACH, _COLUMN_REACH = 7, 2, 5


class Span(NamedTuple):
    """One column of a chart by step: a step, or several that are pooled."""

    first: int
    last: int
    url: str | None
    growing: bool = False

    @property
    def label(self) -> str:
        steps = f"steps {self.first} to {self.last}" if self.last > self.first else None
        return (steps or f"step {self.first}") + (", still growing" if self.growing else "")


class Tick(NamedTuple):
    """A label on an axis. Narrow charts leave out the minor ones."""

    at: float
    label: str
    minor: bool = False


class Box(NamedTuple):
    """A rectangle. `kind` is its CSS class."""

    x: float
    y: float
    width: float
    height: float
    kind: str
    title: str
    url: str | None
    colour: str | None = None


class Dot(NamedTuple):
    """A circle. `kind` is its CSS class."""

    x: float
    y: float
    kind: str
    colour: str
    title: str = ""
    url: str | None = None


class Line(NamedTuple):
    """An SVG path. `kind` is its CSS class."""

    path: str
    kind: str
    colour: str


class Mark(NamedTuple):
    """Steps to point out: a band under the axis, or a line for a resume or a note."""

    first: int
    last: float
    kind: str
    """`resume`, `note`, or the severity of a shift."""
    title: str
    url: str | None


class Series(NamedTuple):
    """A line, with a value or None for each column."""

    name: str
    colour: str
    values: Sequence[float | None]


@dataclass
class Chart:
    """Shapes in a plot of `height` pixels, in the order in which they are drawn."""

    height: int
    x_ticks: list[Tick] = field(default_factory=list)
    y_ticks: list[Tick] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    marks: list[Box] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    growing: bool = False
    latest: str = ""
    """The newest value, in words."""
    is_constant: bool = False
    """It has no other value than that."""

    def shrink(self) -> None:
        """For a place in a grid."""
        self.y_ticks, self.dots = [self.y_ticks[0], self.y_ticks[-1]], []
        few = self.x_ticks[:: max(len(self.x_ticks) // 3, 1)]
        self.x_ticks = [tick._replace(minor=False) for tick in few]
        # A link for each column of dozens of charts would be most of the page.
        self.boxes = [box for box in self.boxes if box.kind != "column"]


class HeatMap(NamedTuple):
    """A strip of cells for each name, above one axis. Shades run from `low` to `high`."""

    strips: dict[str, Chart]
    axis: Chart
    low: str
    high: str
    has_blanks: bool
    """Some cell has samples, but none of them has a value."""


class Scale:
    """Maps values onto positions from `start` to `end`, widened to round numbers."""

    def __init__(self, values: Sequence[float], start: float, end: float, least: float = 0) -> None:
        """Ticks are at least `least` apart."""
        low, high = _drawable(min(values)), _drawable(max(values))
        if high - low <= max(abs(high) * 1e-9, 1e-300):
            high = low + max(abs(low), 1)
        self._unit = round_up(max((high - low) / 5, least))
        self._first, self._last = math.floor(low / self._unit), math.ceil(high / self._unit)
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (_drawable(value) / self._unit - self._first) / (self._last - self._first)
        return round(self._start + share * (self._end - self._start), 2)

    def ticks(self, shown: Callable[[float], str] | None = None) -> list[Tick]:
        marks = (n * self._unit for n in range(self._first, self._last + 1))
        return [Tick(self(mark), (shown or _brief)(mark)) for mark in marks]


class StepAxis:
    """The columns that the charts of one page share, and the charts that can be drawn on them."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self._width = 100 / max(len(spans), FEWEST_COLUMNS)
        self._gap = self._width * (0.12 if len(spans) <= 120 else 0)

    def stacked(
        self,
        counts: Sequence[Mapping[str, int]],
        link: Callable[[Span, str | None], str | None],
        colours: Palette,
        on_top: Container[str] = (),
        marks: Iterable[Mark] = (),
        height: int = 160,
    ) -> Chart:
        """Shares of each column. With normal endings `on_top`, other rises are easy to see."""
        chart, peaks = self._chart(height, marks), Counter[str]()
        for column in counts:
            total = sum(column.values())
            for name, count in column.items():
                peaks[name] = max(peaks[name], count and math.ceil(1e6 * count / total))
        names = sorted(
            (name for name, _ in (+peaks).most_common(MOST_STACKED)), key=on_top.__contains__
        )
        chart.legend = {name: colours[name] for name in names}
        if newest := next(filter(None, (+Counter(column) for column in reversed(counts))), None):
            ((commonest, count),) = newest.most_common(1)
            chart.is_constant = len(names) == 1
            share = wording.percent(count / newest.total())
            chart.latest = commonest if chart.is_constant else f"{commonest} {share}"
        chart.y_ticks = [Tick(height - height * n / 4, f"{25 * n}%") for n in range(5)]
        for n, (span, column) in enumerate(zip(self.spans, counts, strict=True)):
            total, y = sum(column.values()), float(height)
            shown: dict[str | None, int] = {name: column.get(name, 0) for name in names}
            shown[None] = total - sum(shown.values())
            if not total:
                chart.boxes.append(self._column(n, height, "no samples"))
            for part, count in shown.items():
                if not count:
                    continue
                label, tall = part or ALL_OTHERS, height * count / total
                y -= tall
                share = wording.percent(count / total)
                title = f"{span.label}: {label} {share} ({count:,} of {total:,})"
                colour = chart.legend.setdefault(label, colours[part or OTHER])
                chart.boxes.append(self._bar(n, y, tall, title, link(span, part), colour))
        return chart

    def bars(self, parts: Sequence[tuple[int, int]], colour: str, height: int = 100) -> Chart:
        """For each column, so many samples out of so many."""
        shares = [count / max(total, 1) for count, total in parts]
        chart, scale = self._chart(height, ()), Scale([0, *shares, 0.01], height, 0)
        chart.y_ticks = scale.ticks(wording.percent)
        for n, (span, (count, total)) in enumerate(zip(self.spans, parts, strict=True)):
            if count:
                tall = max(height - scale(shares[n]), 2)
                said = f"{wording.percent(shares[n])}, {count:,} of {counted(total, 'sample')}"
                title = f"{span.label}: {said}"
                chart.boxes.append(self._column(n, height, said))
                chart.boxes.append(self._bar(n, height - tall, tall, title, span.url, colour))
        return chart

    def lines(
        self,
        series: Sequence[Series],
        marks: Iterable[Mark] = (),
        *,
        as_percent: bool = False,
        join_gaps: bool = False,
        height: int = 160,
        reach: Sequence[float] = (),
    ) -> Chart | None:
        """None if no column has a value. Charts with the same `reach` can share a scale."""
        known = [value for each in series for value in each.values if value is not None]
        if not known:
            return None
        chart = self._chart(height, marks)
        scale = Scale([0, *known, *reach, 0.05 * as_percent], height, 0)
        chart.y_ticks = scale.ticks(wording.percent if as_percent else None)
        shown = wording.percent if as_percent else wording.number
        chart.is_constant = math.isclose(min(known), max(known))
        own = series[0].values
        newest = max((n for n, value in enumerate(own) if value is not None), default=0)
        chart.latest = shown(own[newest])
        if newest < len(own) - 1 and not chart.is_constant:
            chart.latest += f" at step {self.spans[newest].last}"
        for n in range(len(self.spans)):
            values = ", ".join(f"{each.name} {shown(each.values[n])}" for each in series)
            chart.boxes.append(self._column(n, height, values))
        for each in series:
            points = {
                n: (self._middle(n), scale(value))
                for n, value in enumerate(each.values)
                if value is not None
            }
            self._draw_line(chart, points, each.colour, join_gaps)
            chart.legend[each.name] = each.colour
        return chart

    def heat_map(
        self,
        rows: Mapping[str, Sequence[tuple[float | None, int]]],
        link: Callable[[Span, str], str | None],
        as_percent: bool,
        marks: Iterable[Mark] = (),
    ) -> HeatMap | None:
        """A cell is a value and its number of samples. High shares and low rewards are hot."""
        known = [_drawable(v) for cells in rows.values() for v, _ in cells if v is not None]
        if not known:
            return None
        highest_share = max(math.ceil(max(known) * 4) / 4, 0.5)
        cold, hot = (0.0, highest_share) if as_percent else (max(known), min(known))
        shown = wording.percent if as_percent else wording.number
        strips = {name: Chart(18) for name in rows}
        for name, cells in rows.items():
            for n, (span, (value, samples)) in enumerate(zip(self.spans, cells, strict=True)):
                if not samples:
                    continue
                text, shade = "not recorded", "blank"
                if value is not None:
                    heat = (_drawable(value) - cold) / ((hot - cold) or 1)
                    text, shade = shown(value), f"heat-{round(heat * _SHADES)}"
                title = f"{name}, {span.label}: {text} ({counted(samples, 'sample')})"
                box = self._bar(n, 0, 18, title, link(span, name), None)
                strips[name].boxes.append(box._replace(kind=f"{box.kind} {shade}"))
        has_blanks = any(n and value is None for cells in rows.values() for value, n in cells)
        return HeatMap(strips, self._chart(0, marks), shown(cold), shown(hot), has_blanks)

    def _chart(self, height: int, marks: Iterable[Mark]) -> Chart:
        chart = Chart(height, self._ticks(), growing=any(span.growing for span in self.spans))
        for mark in marks:
            inside = [
                n
                for n, span in enumerate(self.spans)
                if span.last >= mark.first and span.first <= mark.last
            ]
            if inside:
                x, width = round(inside[0] * self._width, 2), round(len(inside) * self._width, 2)
                chart.marks.append(Box(x, height + 3, width, 5, mark.kind, mark.title, mark.url))
        return chart

    def _ticks(self) -> list[Tick]:
        """At round step numbers, where the steps allow it."""
        longest = len(str(self.spans[-1].last))
        most = MOST_TICKS if longest <= 6 else 4
        every = int(round_up(max(len(self.spans) / most, 1)))
        size = max(self.spans[-1].first - self.spans[0].first, 1) / max(len(self.spans) - 1, 1)
        unit = max(round(size), 1) * every
        first = next((n for n, s in enumerate(self.spans[:every]) if s.first % unit == 0), 0)
        return [
            Tick(self._middle(n), str(self.spans[n].first), longest > 2 and nth % 2 == 1)
            for nth, n in enumerate(range(first, len(self.spans), every))
        ]

    def _draw_line(
        self, chart: Chart, points: dict[int, tuple[float, float]], colour: str, join_gaps: bool
    ) -> None:
        settled, growing, previous = list[str](), list[str](), None
        for n, (x, y) in points.items():
            is_growing = self.spans[n].growing
            start = (
                points[previous]
                if previous is not None and (join_gaps or previous == n - 1)
                else (x, y)
            )
            (growing if is_growing else settled).append(f"M{start[0]} {start[1]}L{x} {y}")
            if is_growing or len(points) <= 30:
                chart.dots.append(Dot(x, y, "point growing" if is_growing else "point", colour))
            previous = n
        chart.lines.append(Line("".join(settled), "line", colour))
        if growing:
            chart.lines.append(Line("".join(growing), "line growing", colour))

    def _middle(self, n: int) -> float:
        return round((n + 0.5) * self._width, 2)

    def _column(self, n: int, height: int, values: str) -> Box:
        """Invisible, so that a click anywhere above a step opens it."""
        span, x = self.spans[n], round(n * self._width, 2)
        return Box(
            x, 0, round(self._width, 2), height, "column", f"{span.label}: {values}", span.url
        )

    def _bar(
        self, n: int, y: float, height: float, title: str, url: str | None, colour: str | None
    ) -> Box:
        x, width = round(n * self._width + self._gap / 2, 3), round(self._width - self._gap, 3)
        kind = "box growing" if self.spans[n].growing else "box"
        return Box(x, round(y, 2), width, round(height, 2), kind, title, url, colour)


def scatter(measured: Sequence[tuple[SampleRow, int]], unit: str, colours: Palette) -> Chart | None:
    """Reward against length. Where the grid is too crowded for all, the earlier samples are drawn.

    Unscored samples have a lane of their own, and so has each reward if there are only a few.
    """
    if not measured:
        return None
    rewards = {sample.reward for sample, _ in measured if sample.reward is not None}
    across = Scale([0, *(length for _, length in measured)], 0, _GRID_COLUMNS - 1, least=1)
    up = Scale(list(rewards), _GRID_ROWS, 0) if len(rewards) > _MOST_LANES else None

    def lane_of(pair: tuple[SampleRow, int]) -> float:
        reward = pair[0].reward
        return math.inf if reward is None else 0 if up else -reward

    chart = Chart(0, [tick._replace(at=_grid_x(tick.at)) for tick in across.ticks()])
    for lane, members in groupby(sorted(measured, key=lane_of), lane_of):
        scale = up if lane != math.inf else None
        cells: dict[tuple[int, int], tuple[SampleRow, int]] = {}
        for sample, length in members:
            row = round(scale(sample.reward or 0)) if scale else 0
            reach = _ROW_REACH if scale else _LANE_REACH
            if cell := _free_cell(cells, round(across(length)), row, reach):
                cells[cell] = sample, length
        rows = [0, _GRID_ROWS if scale else 0, *(row for _, row in cells)]
        top = chart.height + (1.5 - min(rows)) * _ROW_HEIGHT
        ticks = scale.ticks() if scale else [Tick(0, "none" if lane == math.inf else _brief(-lane))]
        chart.y_ticks += [tick._replace(at=top + tick.at * _ROW_HEIGHT) for tick in ticks]
        chart.height = round(top + (max(rows) + 1.5) * _ROW_HEIGHT)
        for (column, row), (sample, length) in cells.items():
            reward, colour = wording.number(sample.reward), colours[sample.stop_reason]
            title = f"{sample.label}: {sample.stop_reason}, reward {reward}, {length:,} {unit}"
            y = top + row * _ROW_HEIGHT
            chart.dots.append(Dot(_grid_x(column), y, "dot", colour, title, sample.url))
    reasons = Counter(sample.stop_reason for sample, _ in measured)
    chart.legend = {name: colours[name] for name, _ in reasons.most_common(2 * MOST_STACKED)}
    return chart


def round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= value)


def _free_cell(
    taken: Container[tuple[int, int]], column: int, row: int, reach: int
) -> tuple[int, int] | None:
    """The nearest one, in the same column if possible."""
    cells = (
        (column + sideways, row + upright)
        for sideways in sorted(range(-_COLUMN_REACH, _COLUMN_REACH + 1), key=abs)
        if 0 <= column + sideways < _GRID_COLUMNS
        for upright in sorted(range(-reach, reach + 1), key=abs)
    )
    return next((cell for cell in cells if cell not in taken), None)


def _grid_x(column: float) -> float:
    return round(100 * (column + 0.5) / _GRID_COLUMNS, 2)


def _brief(value: float) -> str:
    """Short enough for the margin of an axis."""
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return wording.number(value) if abs(value) < 1000 else f"{value:.2g}"


def _drawable(value: float) -> float:
    """Near the largest float, the span of an axis would overflow."""
    return max(min(value, 1e300), -1e300)
