"""Samples as columns: a few dozen bytes each, and no Python object per sample."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

MISSING = np.iinfo(np.int64).min
Selection = NDArray[np.integer[Any]] | slice

NUMBERS = np.dtype(
    [
        ("index", "<i8"),  # MISSING if the row has none
        ("index_is_hash", "?"),
        ("turns", "<i8"),  # MISSING if not recorded
        ("response_length", "<i8"),  # likewise
        ("characters", "<i8"),  # of the response; likewise
        ("reward", "<f8"),  # NaN if unscored
        ("offset", "<i8"),  # where the row lies in its file,
        ("length", "<i8"),
        ("leaf", "<i4"),  # which of its samples this is,
        ("digest", "<u8"),  # and a hash of what stood there;
        ("bulk_digest", "<u4"),  # of the arrays that `digest` leaves out, or 0
    ]
)
"""Stored in the index as it stands, so a change here is a change of the index format."""


@dataclass(frozen=True, slots=True)
class Coded:
    """A column with few distinct values. `names` are in order of first appearance."""

    codes: NDArray[np.int32]
    names: list[Any]

    @classmethod
    def of(cls, values: Sequence[Hashable]) -> Self:
        code_of = {name: code for code, name in enumerate(dict.fromkeys(values))}
        if len(code_of) == 1:
            return cls(np.zeros(len(values), np.int32), list(code_of))
        return cls(
            np.fromiter(map(code_of.__getitem__, values), np.int32, len(values)), list(code_of)
        )

    @classmethod
    def blank(cls, length: int) -> Self:
        return cls(np.zeros(length, np.int32), [None] if length else [])

    @classmethod
    def joined(cls, columns: Sequence[Self]) -> Self:
        code_of: dict[Any, int] = {}
        codes = [np.zeros(0, np.int32)]
        for column in columns:
            recoded = [code_of.setdefault(name, len(code_of)) for name in column.names]
            codes.append(np.array(recoded, np.int32)[column.codes])
        return cls(np.concatenate(codes), list(code_of))

    def renamed(self, names: Sequence[Hashable]) -> "Coded":
        """With one new name for each old one. Names that have become equal are merged."""
        merged = Coded.of(names)
        return Coded(merged.codes[self.codes], merged.names)

    def take(self, rows: Selection) -> "Coded":
        codes = self.codes[rows]
        if len(self.names) == 1 and len(codes):
            return Coded(codes, self.names)
        kept = list(dict.fromkeys(codes.tolist()))
        recoded = np.zeros(len(self.names), np.int32)
        recoded[kept] = np.arange(len(kept))
        return Coded(recoded[codes], [self.names[code] for code in kept])

    def counts(self) -> dict[Any, int]:
        totals = np.bincount(self.codes, minlength=len(self.names))
        return dict(zip(self.names, totals.tolist(), strict=True))

    def is_in(self, wanted: set[Any]) -> NDArray[np.bool_]:
        return np.array([name in wanted for name in self.names], bool)[self.codes]

    def __getitem__(self, row: int) -> Any:
        return self.names[self.codes[row]]


@dataclass(frozen=True, slots=True)
class SampleTable:
    numbers: NDArray[np.void]
    coded: dict[str, Coded]
    """stop_reason, stop_detail, status, group, dataset, task, error, trained, the trainer's own
    group_id and sample_id, and `metadata.<key>`. None stands for a value that was not recorded."""
    previews: Sequence[str]
    """Empty in a table that was loaded without them."""

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, name: str) -> Coded:
        return self.coded.get(name) or Coded.blank(len(self))

    def take(self, rows: Selection) -> "SampleTable":
        if isinstance(rows, slice):
            if rows.indices(len(self)) == (0, len(self), 1):
                return self
            previews = self.previews[rows]
        else:
            previews = [self.previews[row] for row in rows.tolist()] if self.previews else []
        coded = {name: column.take(rows) for name, column in self.coded.items()}
        return SampleTable(self.numbers[rows], coded, previews)

    @staticmethod
    def joined(tables: Sequence["SampleTable"]) -> "SampleTable":
        if len(tables) <= 1:
            return tables[0] if tables else NO_SAMPLES
        names = dict.fromkeys(name for table in tables for name in table.coded)
        return SampleTable(
            np.frombuffer(b"".join(table.numbers.tobytes() for table in tables), NUMBERS),
            {name: Coded.joined([table.column(name) for table in tables]) for name in names},
            [preview for table in tables for preview in table.previews],
        )


def blank_numbers(length: int) -> NDArray[np.void]:
    """For samples of which nothing is recorded yet."""
    numbers = np.zeros(length, NUMBERS)
    for name in ("index", "turns", "response_length", "characters"):
        numbers[name] = MISSING
    numbers["reward"] = np.nan
    return numbers


NO_SAMPLES = SampleTable(blank_numbers(0), {}, [])
