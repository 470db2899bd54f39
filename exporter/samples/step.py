"""A step's full sample list, which alone decides each sample's address."""

import re
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from exporter.samples.table import MISSING, Coded, SampleTable, Selection

UNKNOWN = "unknown"
DEFAULT_TURNS = 1

_ID_COLUMNS = ("digest", "bulk_digest", "leaf")
_ID = re.compile(r"([0-9a-f]{16})([0-9a-f]{8})?(?:-([0-9]{1,9}))?")


class StepSamples:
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
        positions = np.arange(len(self)) - numbers["leaf"]
        indices = np.where(numbers["index"] == MISSING, positions, numbers["index"])
        if (hashed := np.flatnonzero(numbers["index_is_hash"])).size:
            _, first, episode = np.unique(indices[hashed], return_index=True, return_inverse=True)
            indices[hashed] = hashed[first][episode]
        return indices

    @cached_property
    def occurrences(self) -> NDArray[np.int64]:
        order = np.argsort(self.indices, kind="stable")
        ascending = self.indices[order]
        occurrences = np.empty(len(self), np.int64)
        occurrences[order] = np.arange(len(self)) - np.searchsorted(ascending, ascending)
        return occurrences

    @cached_property
    def groups(self) -> Coded:
        """Groups named by text are numbered in order of appearance, above any numbered ones."""
        groups = self.table.column("group")
        if not any(isinstance(name, str) for name in groups.names):
            return groups
        numbers = count(max((n for n in groups.names if isinstance(n, int)), default=-1) + 1)
        return Coded(
            groups.codes,
            [next(numbers) if isinstance(name, str) else name for name in groups.names],
        )

    @cached_property
    def group_codes(self) -> NDArray[np.int32]:
        """-1 for a sample in no group."""
        return np.where(self.groups.is_in({None}), np.int32(-1), self.groups.codes)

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
        datasets = self.table.column("dataset").codes
        order = np.lexsort((self.indices, self.groups.codes, datasets))
        is_last = np.ones(len(self), bool)
        keys = (self.indices[order], self.groups.codes[order], datasets[order])
        is_last[:-1] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
        episodes = np.empty(len(self), np.int64)
        episodes[order] = order[is_last][np.cumsum(is_last) - is_last]
        return episodes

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
