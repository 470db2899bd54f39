"""Some steps' samples by dataset and ending, for asking where a move comes from."""

from collections.abc import Callable, Iterable
from operator import add
from typing import NamedTuple

from exporter.shifts.evidence import Evidence
from exporter.shifts.measures import Reading, read
from exporter.shifts.shift import FAILURE_SIGNALS, MEAN, Shift

Observed = tuple[int, Evidence]
"""A step's number and its evidence."""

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


class Part(NamedTuple):
    """How many samples were selected, and their share or mean."""

    samples: float
    level: float


class Breakdown:
    """The cells of several steps, added up. Empty for evidence that has no cells."""

    def __init__(self, steps: Iterable[Observed], dataset: str | None = None) -> None:
        self.cells: dict[Key, list[float]] = {}
        self.rewards: list[Reading] = []
        for step, evidence in steps:
            self._add(dataset or evidence.dataset, evidence)
            for name, part in (evidence.datasets or {}).items():
                self._add(name, part)
            if reading := read("reward", MEAN, step, evidence):
                self.rewards.append(reading)

    def datasets(self) -> set[str | None]:
        return {key.dataset for key in self.cells}

    def share(self, is_counted: Callable[[Key], bool]) -> float:
        counted = sum(sums[0] for key, sums in self.cells.items() if is_counted(key))
        return counted / max(sum(sums[0] for sums in self.cells.values()), 1)

    def part(self, shift: Shift, is_selected: Callable[[Key], bool] = bool) -> Part | None:
        """What the shift watches, over the selected samples of its dataset."""
        samples = total = 0.0
        for key, sums in self.cells.items():
            has_value = key.scored or shift.signal != "reward"
            if has_value and shift.dataset in (None, key.dataset) and is_selected(key):
                samples += sums[0]
                if shift.signal not in FAILURE_SIGNALS:
                    total += sums[_COLUMNS[shift.signal]]
                elif key.is_in(shift):
                    total += sums[0]
        return Part(samples, total / samples) if samples else None

    def _add(self, dataset: str | None, evidence: Evidence) -> None:
        for cell in evidence.cells:
            key = Key(dataset, cell.stop_reason, cell.status, cell.scored)
            sums = [cell.samples, cell.in_flat_groups, cell.turns, cell.length, cell.reward]
            known = self.cells.get(key)
            self.cells[key] = list(map(add, known, sums)) if known else sums
