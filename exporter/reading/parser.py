"""Gathers the lines of a JSONL dump into a table, and notes which step each row is of."""

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from exporter.formats.format import Row
from exporter.formats.jsonl import BadLine, RowDecoder, content_of
from exporter.formats.lines import OVERLONG, Lines
from exporter.layouts.layout import Layout
from exporter.layouts.places import (
    HIGHEST_STEP,
    Split,
    split_named,
)
from exporter.reading.job import Job, Origin, Segment
from exporter.samples import values
from exporter.samples.columns import Columns
from exporter.samples.extract import extract, previewed_key, sample_keys
from exporter.samples.table import SampleTable

ROWS_AT_ONCE = 4096
SLICE_ROWS = 16_384
SLICE_BYTES = 64 << 20


class Parser:
    """Whole batches go the quick way; one odd line costs only its own."""

    def __init__(self, job: Job, layout: Layout, origin: Origin) -> None:
        self._layout, self._origin, self._settings = layout, origin, job.settings
        self._sample_keys = frozenset(sample_keys(layout, job.settings))
        placing = [path for path in (*layout.step, *layout.split) if isinstance(path, str)]
        keys = {*self._sample_keys, *placing, *(path.partition(".")[0] for path in placing)}
        self.decoder = RowDecoder(keys, abridged=previewed_key(layout, job.settings))
        self.note: str | None = None
        self._split_is_fixed = bool(job.split or (origin.split and origin.step is not None))
        self._tables: list[SampleTable] = []
        self._segments: list[Segment] = []
        self._bad_rows: list[tuple[int, str]] = []
        self._rows = self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._rows + len(self._bad_rows) >= SLICE_ROWS or self._bytes >= SLICE_BYTES

    def hand_over(self) -> tuple[SampleTable, list[Segment], list[str]]:
        table = SampleTable.joined(self._tables)
        result = (
            table,
            self._segments,
            [f"line {n}: {cause}" for n, cause in sorted(self._bad_rows)],
        )
        self._tables, self._segments, self._bad_rows = [], [], []
        self._rows = self._bytes = 0
        return result

    def add(self, batch: Lines) -> None:
        if batch.overlong:
            self._bad_rows.append((batch.first_number, OVERLONG))
        offset = batch.offset
        for start in range(0, len(batch.lines), ROWS_AT_ONCE):
            lines = batch.lines[start : start + ROWS_AT_ONCE]
            offset += self._add(lines, offset, batch.first_number + start)
        self._bytes += offset - batch.offset

    def _add(self, lines: list[bytes], offset: int, first_number: int) -> int:
        lengths = np.fromiter(map(len, lines), np.int64, len(lines))
        rows = self.decoder.all_or_none(lines)
        leaves: list[int] | int = 0
        if rows is None or self._layout.leaves or any(map(self._sample_keys.isdisjoint, rows)):
            rows, line_of, leaves = self._samples_one_by_one(lines, rows, first_number)
            digests = map(xxh3_64_intdigest, map(content_of, lines))
        else:
            line_of = np.arange(len(lines))
            digests = map(xxh3_64_intdigest, map(bytes.strip, lines))
        if rows:
            columns = Columns(rows)
            table = extract(columns, self._layout, self._settings)
            table.numbers["offset"] = (offset + np.cumsum(lengths) - lengths)[line_of]
            table.numbers["length"] = lengths[line_of]
            table.numbers["digest"] = np.fromiter(digests, np.uint64, len(lines))[line_of]
            table.numbers["leaf"] = leaves
            self._file_under_steps(table, columns, first_number + line_of)
        return int(lengths.sum())

    def _samples_one_by_one(
        self, lines: list[bytes], decoded: list[Row] | None, first_number: int
    ) -> tuple[list[Row], NDArray[np.int64], list[int]]:
        samples, line_of, leaves = [], [], []
        for position, line in enumerate(lines):
            if decoded is None and not content_of(line):
                continue
            try:
                row = self.decoder.row(line) if decoded is None else decoded[position]
                if self._sample_keys.isdisjoint(row):
                    raise BadLine("it holds no sample field")
            except BadLine as fault:
                self._bad_rows.append((first_number + position, str(fault)))
                continue
            for leaf, sample in enumerate(self._layout.samples_in(row)):
                samples.append(sample)
                line_of.append(position)
                leaves.append(leaf)
        return samples, np.array(line_of, np.int64), leaves

    def _file_under_steps(
        self, table: SampleTable, columns: Columns, line_numbers: NDArray[np.int64]
    ) -> None:
        steps, splits = self._steps(columns), self._splits(columns)
        if (unplaced := (steps < 0) | (steps > HIGHEST_STEP) | (splits < 0)).any():
            for row in np.flatnonzero(unplaced).tolist():
                cause = (
                    "its split is neither train nor eval"
                    if splits[row] < 0
                    else "it has no valid step"
                )
                self._bad_rows.append((int(line_numbers[row]), cause))
            placed = np.flatnonzero(~unplaced)
            table, steps, splits = table.take(placed), steps[placed], splits[placed]
        starts = np.flatnonzero(np.diff(steps * 2 + splits, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(table)], strict=False):
            split: Split = "eval" if splits[start] else "train"
            segment = Segment(split, int(steps[start]), self._rows + start, self._rows + stop)
            if self._segments and self._segments[-1][:2] == segment[:2]:
                segment = segment._replace(start=self._segments.pop().start)
            self._segments.append(segment)
        self._tables.append(table)
        self._rows += len(table)

    def _steps(self, columns: Columns) -> NDArray[np.int64]:
        if self._origin.step is None:
            return columns.integers(self._layout.step, values.count)
        own = columns.of_one_type(self._layout.step, int) or ()
        if len(set(own)) > 1:
            self.note = (
                f"its rows name several steps, but all are taken as step {self._origin.step}, "
                "which its path names; rename it if that is wrong"
            )
        return np.full(len(columns.rows), self._origin.step)

    def _splits(self, columns: Columns) -> NDArray[np.int64]:
        """0 for train, 1 for eval, -1 for neither."""
        usual = self._origin.split or "train"
        if self._split_is_fixed or not any(columns.raw(source) for source in self._layout.split):
            return np.full(len(columns.rows), int(usual == "eval"))
        names = columns.each(self._layout.split, values.name)
        code_of = {
            n: {"train": 0, "eval": 1, None: -1}[split_named(n or usual)] for n in set(names)
        }
        return np.array([code_of[name] for name in names])
