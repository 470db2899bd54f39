"""Some steps' samples by dataset and ending, for asking where a move comes from."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self, cast

import msgspec

from exporter.detect.criteria import Criteria
from exporter.detect.measures import Reading, reading_of
from exporter.detect.shift import CORE_SIGNALS, FAILURE_SIGNALS, Shift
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


class Breakdown(msgspec.Struct, frozen=True):
    """The cells of several steps, added up."""

    cells: dict[Key, list[float]] = {}
    rewards: list[Reading] = []
    own: dict[Key, list[float]] = {}
    """A signal that cells do not hold, by dataset alone."""

    @classmethod
    def of(
        cls, steps: Iterable[Observed], dataset: str | None, criteria: Criteria, name: str
    ) -> Self:
        whole = cls()
        for step, summary in steps:
            for part_name, part in ((dataset or summary.dataset, summary), *summary.parts.items()):
                whole._add(part_name, part)
                is_own = criteria.signal not in CORE_SIGNALS and not part.parts
                if is_own and (reading := criteria.read(name, step, part)):
                    sums = whole.own.setdefault(Key(part_name, "", "", True), [0.0, 0.0])
                    sums[0] += reading.samples
                    sums[1] += reading.total
            if reading := reading_of("reward", summary.of("reward"), step, summary):
                whole.rewards.append(reading)
        return whole

    def __or__(self, other: "Breakdown") -> "Breakdown":
        return Breakdown(self.cells | other.cells, self.rewards, self.own | other.own)

    def datasets(self) -> set[str | None]:
        return {key.dataset for key in self.cells}

    def share(self, is_counted: Selector) -> float:
        counted = sum(sums[0] for key, sums in self.cells.items() if is_counted(key))
        return counted / max(sum(sums[0] for sums in self.cells.values()), 1)

    def by_cell(self, shift: Shift, is_selected: Selector = bool) -> dict[Key, Part]:
        """What the shift watches, over the selected samples of the datasets that it covers."""
        is_core, found = shift.signal in CORE_SIGNALS, {}
        for key, sums in (self.cells if is_core else self.own).items():
            has_value = key.scored or shift.signal != "reward"
            if has_value and shift.dataset in (None, key.dataset) and is_selected(key):
                is_failure = shift.signal in FAILURE_SIGNALS
                column = _COLUMNS.get(shift.signal, 1)
                found[key] = Part(
                    sums[0], sums[0] * key.is_in(shift) if is_failure else sums[column]
                )
        return found

    def parts(self, shift: Shift, is_selected: Selector = bool) -> dict[str | None, Part]:
        """The same by dataset."""
        parts: dict[str | None, Part] = {}
        for key, part in self.by_cell(shift, is_selected).items():
            samples, total = parts.get(key.dataset, (0, 0))
            parts[key.dataset] = Part(samples + part.samples, total + part.total)
        return parts

    def whole(self, shift: Shift, is_selected: Selector = bool) -> Part | None:
        parts = self.parts(shift, is_selected).values()
        return Part(*map(sum, zip(*parts, strict=True))) if parts else None

    def _add(self, dataset: str | None, summary: Summary) -> None:
        for cell in summary.cells:
            key = dataset, cell.stop_reason, cell.status, cell.scored
            sums = self.cells.get(cast(Key, key))  # A plain tuple is equal, and quicker to make.
            if sums is None:
                sums = self.cells[Key(*key)] = [0.0] * 5
            sums[0] += cell.samples
            sums[1] += cell.in_flat_groups
            sums[2] += cell.turns
            sums[3] += cell.length
            sums[4] += cell.reward
