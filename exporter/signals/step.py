"""A step's full sample list, which alone decides each sample's address."""

import re
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.signals.table import (
    MISSING,
    Coded,
    SampleTable,
    Selection,
    are_distinct,
    codes_of,
    occurrences_of,
)

UNKNOWN = "unknown"
DEFAULT_TURNS = 1
# Trainers number the episodes of a prompt consecutively. So where group ids are missing, blocks of
# neighbouring indices catch most of the correlation, and cost little if there is none.
STAND_IN_GROUP_SIZE = 8

_ID_COLUMNS = ("digest", "bulk_digest", "leaf")
_ID = re.compile(r"([0-9a-f]{16})([0-9a-f]{8})?(?:-([0-9]{1,9}))?")


class StepSamples:
    """The samples of a step, with their addresses, groups and episodes."""

    def __init__(self, table: SampleTable) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: Selection) -> "StepSamples":
        """Some of the samples, with the addresses and groups that they have in the whole step."""
        some = StepSamples(self.table.take(rows))
        some.indices, some.occurrences = self.indices[rows], self.occurrences[rows]
        some.groups = self.groups.take(rows)
        return some

    @cached_property
    def indices(self) -> NDArray[np.int64]:
        """Without a numeric index, a sample gets the position of its episode's first leaf."""
        numbers = self.table.numbers
        indices: NDArray[np.int64] = numbers["index"].copy()
        if (missing := (indices == MISSING).nonzero()[0]).size:
            indices[missing] = missing - numbers["leaf"][missing]
        if (hashed := numbers["index_is_hash"].nonzero()[0]).size:
            _, first, episode = np.unique(indices[hashed], return_index=True, return_inverse=True)
            indices[hashed] = hashed[first][episode]
        return indices

    @cached_property
    def occurrences(self) -> NDArray[np.int64]:
        return occurrences_of(self.indices)

    @cached_property
    def groups(self) -> Coded:
        """A code for each group. Two groups can have one number, which is the trainer's own.

        Groups named by text are numbered in order of appearance, above any numbered ones.
        """
        written = self.table.column("group")
        codes, names = written.codes, written.names
        if self._scopes.any():
            scopes = self._scopes * ~written.is_none if None in names else self._scopes
            keyed = Coded.of_numbers(codes + scopes * np.int64(len(names)))
            codes, names = keyed.codes, [names[key % len(names)] for key in keyed.names]
        if str in map(type, names):
            numbers = count(max((n for n in names if isinstance(n, int)), default=-1) + 1)
            names = [next(numbers) if isinstance(name, str) else name for name in names]
        return Coded(codes, names)

    @cached_property
    def _scopes(self) -> NDArray[np.integer[Any]]:
        """Ids start over in each dataset, and often in the file of each rank."""
        datasets, files = self.table.column("dataset").codes, self.table.numbers["file"]
        if not (files != files[:1]).any():
            return datasets
        # Two files continue one group only if they begin it with the same task.
        pieces = codes_of(files, datasets, self.table.column("group").codes)
        return codes_of(datasets, self.table.column("task").codes[_first_rows(pieces)][pieces])

    @cached_property
    def group_codes(self) -> NDArray[np.int32]:
        """-1 for a sample in no group."""
        return np.where(self.groups.is_none, np.int32(-1), self.groups.codes)

    @property
    def groups_or_episodes(self) -> NDArray[np.intp]:
        """A sample in no group is a group with the other leaves of its episode."""
        codes = self.group_codes.astype(np.intp)
        if None in self.groups.names:
            return np.where(codes < 0, len(self.groups.names) + self.episodes, codes)
        return codes

    @property
    def groups_or_neighbours(self) -> NDArray[np.integer[Any]]:
        """Samples in no group share a negative number with their neighbours by index."""
        if None not in self.groups.names:
            return self.groups.codes
        blocks = np.unique(self.indices // STAND_IN_GROUP_SIZE, return_inverse=True)[1]
        return np.where(self.group_codes < 0, ~blocks, self.group_codes)

    @cached_property
    def stop_reasons(self) -> Coded:
        return self._with_unknown("stop_reason")

    @cached_property
    def statuses(self) -> Coded:
        return self._with_unknown("status")

    @cached_property
    def turns(self) -> NDArray[np.int64]:
        recorded = self.table.numbers["turns"]
        return np.where(recorded == MISSING, DEFAULT_TURNS, recorded)

    @property
    def rewards(self) -> NDArray[np.float64]:
        return self.table.numbers["reward"]

    def endings(self, signal: str) -> Coded:
        return self.statuses if signal == "status" else self.stop_reasons

    def row_of(self, index: int, occurrence: int) -> int | None:
        rows = np.flatnonzero(self.indices == index)
        return int(rows[occurrence]) if occurrence < len(rows) else None

    @cached_property
    def episodes(self) -> NDArray[np.int64]:
        """For each sample, the row of its episode's last leaf."""
        datasets, files = self.table.column("dataset").codes, self.table.numbers["file"]
        codes = codes_of(self.indices, self.groups.codes, datasets, files)
        last_rows = np.zeros(len(self), np.int64)
        last_rows[codes] = np.arange(len(self))
        return last_rows[codes]

    @property
    def is_last_leaf(self) -> NDArray[np.bool_]:
        if are_distinct(self.indices):
            return np.ones(len(self), bool)
        return self.episodes == np.arange(len(self))  # type: ignore[no-any-return]

    def id_of(self, row: int) -> str:
        """Names a sample by its content."""
        digest, bulk, leaf = (int(self.table.numbers[key][row]) for key in _ID_COLUMNS)
        return f"{digest:016x}" + (f"{bulk:08x}" if bulk else "") + (f"-{leaf}" if leaf else "")

    def rows_with_id(self, sample_id: str) -> NDArray[np.intp]:
        """Several only if their content is the same."""
        if not (match := _ID.fullmatch(sample_id)):
            return np.zeros(0, np.intp)
        numbers = self.table.numbers
        same = (numbers["digest"] == int(match[1], 16)) & (numbers["leaf"] == int(match[3] or 0))
        # Rows from an index of format 1 had no digest of their arrays, and neither had their ids.
        if match[2]:
            same &= numbers["bulk_digest"] == int(match[2], 16)
        return np.flatnonzero(same)

    def _with_unknown(self, name: str) -> Coded:
        column = self.table.column(name)
        if None not in column.names:
            return column
        return column.renamed([name or UNKNOWN for name in column.names])


def _first_rows(codes: NDArray[np.int32]) -> NDArray[np.intp]:
    """Where each code first appears, for codes that count up in order of appearance."""
    return np.searchsorted(np.maximum.accumulate(codes), np.arange(codes.max(initial=-1) + 1))
