"""Samples as columns: a few dozen bytes each, and no Python object per sample."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate, count
from operator import getitem
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

MISSING = np.iinfo(np.int64).min
# Up to here, a loop in Python takes less time than the numpy calls that replace it.
_FEW_ROWS, _FEW_NAMES = 128, 16
Selection = NDArray[np.integer[Any]] | slice

NUMBERS = np.dtype(
    [
        ("index", "<i8"),  # MISSING if the row has none
        ("index_is_hash", "?"),
        ("turns", "<i8"),  # MISSING if not recorded
        ("response_length", "<i8"),  # in tokens; MISSING if not recorded
        ("characters", "<i8"),  # of the response; MISSING if not counted
        ("reward", "<f8"),  # NaN if unscored
        ("offset", "<i8"),  # where the row lies in its file
        ("length", "<i8"),
        ("leaf", "<i4"),  # which of the row's samples this is
        ("digest", "<u8"),  # a hash of the row
        ("bulk_digest", "<u4"),  # a hash of the arrays that `digest` leaves out, or 0
        ("file", "<i4"),  # the index's number for the file,
        ("generation", "<i4"),  # and the generation of the file that held the row
        ("first_version", "<i8"),  # the file and generation in which it first turned up,
        ("first_offset", "<i8"),  # its place there,
        ("written_at", "<f8"),  # and that file's time
        ("steps_back", "u1"),  # how many steps the file went back to write this row
        ("withdrawn", "?"),  # a later reading of its file has passed it over
    ]
)
"""The index stores these as they are. Further values of a sample are signals."""

_NOT_RECORDED = dict.fromkeys(("index", "turns", "response_length", "characters"), MISSING)
_BLANK = bytearray(
    np.array(
        tuple((_NOT_RECORDED | {"reward": np.nan}).get(name, 0) for name in NUMBERS.names or ()),
        NUMBERS,
    ).tobytes()
)

Values = NDArray[np.floating[Any]]
"""A signal's column, with NaN where it is not known. Its type tells a flag from a number."""
FLAG, NUMBER = np.float16, np.float64
CATEGORY = "signal."
"""Comes before the name of a category signal in `SampleTable.coded`."""


@dataclass(frozen=True, slots=True)
class Coded:
    """A column with few distinct values. `names` are in order of first appearance."""

    codes: NDArray[np.int32]
    names: list[Any]

    @classmethod
    def of(cls, values: Sequence[Hashable]) -> Self:
        code_of: dict[Hashable, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(code_of.__getitem__, values), np.int32, len(values))
        return cls(codes, list(code_of))

    @classmethod
    def of_numbers(cls, values: NDArray[np.integer[Any]]) -> Self:
        if len(values) <= _FEW_ROWS:
            return cls.of(values.tolist())
        order = values.argsort(kind="stable")
        ascending, is_first = values[order], np.ones(len(values), bool)
        is_first[1:] = ascending[1:] != ascending[:-1]
        firsts = order[is_first]
        appearances = firsts.argsort(kind="stable")
        code_of, codes = np.empty(len(firsts), np.int32), np.empty(len(values), np.int32)
        code_of[appearances] = np.arange(len(firsts))
        codes[order] = code_of[is_first.cumsum() - 1]
        return cls(codes, values[firsts[appearances]].tolist())

    @classmethod
    def blank(cls, length: int) -> Self:
        return cls(np.zeros(length, np.int32), [None] if length else [])

    @classmethod
    def joined(cls, columns: Sequence[Self]) -> Self:
        names = cls.of([name for column in columns for name in column.names])
        starts = accumulate((len(column.names) for column in columns), initial=0)
        codes = [
            names.codes[start:].take(each.codes)
            for each, start in zip(columns, starts, strict=False)
        ]
        return cls(np.concatenate([np.zeros(0, np.int32), *codes]), names.names)

    def renamed(self, names: Sequence[Hashable]) -> "Coded":
        """With one new name for each old one. Names that have become equal are merged."""
        if len(set(names)) == len(names):
            return Coded(self.codes, list(names))
        merged = Coded.of(names)
        return Coded(merged.codes[self.codes], merged.names)

    def take(self, rows: Selection) -> "Coded":
        codes = self.codes[rows]
        if len(self.names) == 1 and len(codes):
            return Coded(codes, self.names)
        if len(self.names) > _FEW_NAMES:
            taken = Coded.of_numbers(codes)
            return Coded(taken.codes, list(map(self.names.__getitem__, taken.names)))
        find = codes.astype(np.uint8).tobytes().find
        kept = sorted((code for code in range(len(self.names)) if find(code) >= 0), key=find)
        recoded = np.zeros(len(self.names), np.int32)
        recoded[kept] = np.arange(len(kept))
        return Coded(recoded.take(codes), [self.names[code] for code in kept])

    def counts(self) -> dict[Any, int]:
        totals = np.bincount(self.codes, minlength=len(self.names))
        return dict(zip(self.names, totals.tolist(), strict=True))

    def is_in(self, wanted: set[Any]) -> NDArray[np.bool_]:
        return np.array([name in wanted for name in self.names], bool)[self.codes]

    @property
    def is_none(self) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = self.codes == (
            self.names.index(None) if None in self.names else -1
        )
        return mask

    def __getitem__(self, row: int) -> Any:
        return self.names[self.codes[row]]


_Chunk = Callable[[], Sequence[str]]


class StoredPreviews(Sequence[str]):
    """Previews that are decoded only when they are looked at, a chunk at a time."""

    def __init__(self, chunks: list[_Chunk], places: NDArray[np.int32]) -> None:
        """`places` has a chunk's number and a position in that chunk for each preview."""
        self._chunks, self._places = chunks, places
        self._decoded = lru_cache(maxsize=8)(lambda number: chunks[number]())

    @classmethod
    def of(cls, chunk: _Chunk, length: int) -> Self:
        places = np.zeros((length, 2), np.int32)
        places[:, 1] = np.arange(length)
        return cls([chunk], places)

    @classmethod
    def joined(cls, parts: Sequence[Sequence[str]]) -> Self:
        chunks: list[_Chunk] = []
        places = []
        for part in parts:
            stored = part if isinstance(part, cls) else cls.of(partial(list, part), len(part))
            places.append(stored._places + np.array([len(chunks), 0], np.int32))
            chunks += stored._chunks
        return cls(chunks, np.concatenate(places))

    def take(self, rows: Selection) -> "StoredPreviews":
        return StoredPreviews(self._chunks, self._places[rows])

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        if isinstance(row, slice):
            chunks, positions = self._places[row].T.tolist()
            return list(map(getitem, map(self._decoded, chunks), positions))
        chunk, at = self._places[row].tolist()
        return str(self._decoded(chunk)[at])


@dataclass(frozen=True, slots=True)
class SampleTable:
    """Some samples, in order."""

    numbers: NDArray[np.void]
    coded: dict[str, Coded]
    """stop_reason, stop_detail, status, group, dataset, task, error, trained, the trainer's own
    group_id and sample_id, and `metadata.<key>`. None stands for a value that was not recorded."""
    previews: Sequence[str]
    """The start of each response."""
    signals: dict[str, Values] = field(default_factory=dict)
    """The flags and numbers that some sample records, by the signal's name."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Each batch leaves its worker with the empty table, whose dtype is slow to pickle."""
        fields = self.numbers, self.coded, self.previews, self.signals
        return "NO_SAMPLES" if self is NO_SAMPLES else (SampleTable, fields)

    def column(self, name: str) -> Coded:
        return self.coded.get(name) or Coded.blank(len(self))

    def signal(self, name: str) -> Values:
        found = self.signals.get(name)
        return np.full(len(self), np.nan, FLAG) if found is None else found

    def take(self, rows: Selection) -> "SampleTable":
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self
        previews: Sequence[str]
        if isinstance(self.previews, StoredPreviews):
            previews = self.previews.take(rows)
        elif isinstance(rows, slice):
            previews = self.previews[rows]
        else:
            previews = [self.previews[row] for row in rows.tolist()]
        coded = {name: column.take(rows) for name, column in self.coded.items()}
        numbers = self.numbers[rows] if isinstance(rows, slice) else self.numbers.take(rows)
        signals = {name: column[rows] for name, column in self.signals.items()}
        return SampleTable(numbers, coded, previews, signals)

    @staticmethod
    def joined(tables: Sequence["SampleTable"]) -> "SampleTable":
        tables = [table for table in tables if len(table)]
        if len(tables) <= 1:
            return tables[0] if tables else NO_SAMPLES
        names = dict.fromkeys(name for table in tables for name in table.coded)
        signals = dict.fromkeys(name for table in tables for name in table.signals)
        previews = [table.previews for table in tables]
        return SampleTable(
            # As bytes, since numpy would copy a structured array one field at a time.
            np.concatenate([_as_bytes(table.numbers) for table in tables]).view(NUMBERS),
            {name: Coded.joined([table.column(name) for table in tables]) for name in names},
            StoredPreviews.joined(previews)
            if any(isinstance(each, StoredPreviews) for each in previews)
            else [preview for each in previews for preview in each],
            {name: np.concatenate([table.signal(name) for table in tables]) for name in signals},
        )


def _as_bytes(numbers: NDArray[np.void]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(numbers).view(np.uint8)


def blank_numbers(length: int) -> NDArray[np.void]:
    """For samples of which nothing is recorded yet."""
    return np.frombuffer(_BLANK * length, NUMBERS)


def occurrences_of(values: NDArray[Any]) -> NDArray[np.int64]:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    ascending = values[order]
    occurrences = np.empty(len(values), np.int64)
    occurrences[order] = np.arange(len(values)) - np.searchsorted(ascending, ascending)
    return occurrences


def are_distinct(values: NDArray[np.integer[Any]]) -> bool:
    ascending = np.sort(values)
    return not np.count_nonzero(ascending[1:] == ascending[:-1])


def tally_of(values: NDArray[np.integer[Any]]) -> Iterable[tuple[int, int]]:
    """Each distinct value, with how often it occurs."""
    if len(values) <= _FEW_ROWS:
        return Counter(values.tolist()).items()
    distinct, totals = np.unique(values, return_counts=True)
    return zip(distinct.tolist(), totals.tolist(), strict=True)


def codes_of(*columns: NDArray[Any]) -> NDArray[np.int32]:
    """A number for each distinct combination of values, counting up in order of appearance."""
    codes = Coded.of_numbers(columns[0]).codes
    for column in columns[1:]:
        if len((other := Coded.of_numbers(column)).names) > 1:
            codes = Coded.of_numbers(codes * np.int64(len(other.names)) + other.codes).codes
    return codes


NO_SAMPLES = SampleTable(blank_numbers(0), {}, [])
