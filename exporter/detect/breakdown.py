"""Some steps' samples by dataset and ending, for asking where a move comes from."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

from exporter.detect.measures import Reading, read
from exporter.detect.shift import FAILURE_SIGNALS, MEAN, Shift
from exporter.signals.summary import Summary

Observed = tuple[int, Summary]
"""A step's number and its summary."""

_COLUMNS = {"flat_groups": 1, "turns": 2, "length": 3, "reward": 4}


class Key(NamedTuple):
    """What the samples of one cell have in common."""

    dataset: str | None
    stop_reason: str
    status: str
    scored: bool

    def is_in(self, shift: Shift) -> bool:
        """Whether these samples are the shift's. A shift of a mean is of its whole dataset."""
        if shift.dataset not in (None, self.dataset):
            return False
        if shift.signal == "stop_reason":
            return self.stop_reason == shift.name
        if shift.signal == "status":
            return self.status == shift.name
        return not (shift.signal == "unscored" and self.scored)


Selector = Callable[[Key], bool]


class Part(NamedTuple):
    """Some samples, and the sum of what a shift watches in them."""

    samples: float
    total: float

    @property
    def level(self) -> float:
        return self.total / self.samples


class Breakdown:
    """The cells of several steps, added up. Empty for summary that has no cells."""

    def __init__(self, steps: Iterable[Observed], dataset: str | None = None) -> None:
        self.cells: dict[Key, list[float]] = {}
        self.rewards: list[Reading] = []
        for step, summary in steps:
            self._add(dataset or summary.dataset, summary)
            for name, part in summary.parts.items():
                self._add(name, part)
            if reading := read("reward", MEAN, step, summary):
                self.rewards.append(reading)

    def datasets(self) -> set[str | None]:
        return {key.dataset for key in self.cells}

    def share(self, is_counted: Selector) -> float:
        counted = sum(sums[0] for key, sums in self.cells.items() if is_counted(key))
        return counted / max(sum(sums[0] for sums in self.cells.values()), 1)

    def parts(self, shift: Shift, is_selected: Selector = bool) -> dict[str | None, Part]:
        """What the shift watches, over the selected samples of each dataset that it covers."""
        parts: dict[str | None, Part] = {}
        for key, sums in self.cells.items():
            has_value = key.scored or shift.signal != "reward"
            if has_value and shift.dataset in (None, key.dataset) and is_selected(key):
                if shift.signal in FAILURE_SIGNALS:
                    total = sums[0] * key.is_in(shift)
                else:
                    total = sums[_COLUMNS[shift.signal]]
                samples, earlier = parts.get(key.dataset, (0, 0))
                parts[key.dataset] = Part(samples + sums[0], earlier + total)
        return parts

    def whole(self, shift: Shift, is_selected: Selector = bool) -> Part | None:
        parts = self.parts(shift, is_selected).values()
        return Part(*map(sum, zip(*parts, strict=True))) if parts else None

    def _add(self, dataset: str | None, summary: Summary) -> None:
        for cell in summary.cells:
            key = dataset, cell.stop_reason, cell.status, cell.scored
            sums = self.cells.get(cast(Key, key))  # A plain tuple is equal, and quicker to make.
            if sums is None:
                sums = self.cells[Key(*key)] = [0] * 5
            sums[0] += cell.samples
            sums[1] += cell.in_flat_groups
            sums[2] += cell.turns
            sums[3] += cell.length
            sums[4] += cell.reward
