"""The pickle's memo, which forgets so that memory stays flat, and knows where to look again."""

import sys
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from exporter.errors import Unreadable
from exporter.formats.torch import bulk, limits
from exporter.formats.torch import opcodes as op
from exporter.formats.torch.archive import Entry, Window

KEPT_WEIGHT = 8 * limits.MIB
KEPT_OUTLINE_ROWS = 1_000_000
# Reading a thing again is fair; reading it again for every sample would take quadratic time.
REREAD_WEIGHT_PER_BYTE = 4 * limits.OPCODE_WEIGHT

# Keys, statuses and reasons are short strings that occur early, and that any later sample may refer
# to. Those are never forgotten.
_EARLY, _SHORT = 32_768, 32

_first_id = attrgetter("first_id")

# How many operands an opcode merges into one new value. All that are not listed take none.
_MERGES = {
    op.TUPLE1: 1,
    op.TUPLE2: 2,
    op.TUPLE3: 3,
    op.BINPERSID: 1,
    op.STACK_GLOBAL: 2,
    op.REDUCE: 2,
    op.NEWOBJ: 2,
    op.NEWOBJ_EX: 3,
}
# How many operands an opcode puts into the value below them.
_FILLS = {op.APPEND: 1, op.SETITEM: 2, op.BUILD: 1}
_FILLS_FROM_MARK = frozenset({op.APPENDS, op.SETITEMS, op.ADDITEMS})
_MERGES_FROM_MARK = frozenset({op.TUPLE, op.FROZENSET})

_NO_ROW = -1
_MOST_OPCODES = limits.SAMPLE_WEIGHT // limits.OPCODE_WEIGHT


class Span(NamedTuple):
    """A stretch of the pickle, and the id that the first memo entry made in it gets."""

    start: int
    stop: int
    first_id: int


class Directory:
    """Where each sample lies in the pickle, and which memo ids it defines. The index stores it."""

    def __init__(self) -> None:
        self._starts = array("q")
        self._stops = array("q")
        self._first_ids = array("q")

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, sample: Span) -> None:
        self._starts.append(sample.start)
        self._stops.append(sample.stop)
        self._first_ids.append(sample.first_id)

    def sample_at(self, offset: int) -> Span:
        row = bisect_left(self._starts, offset)
        if row == len(self._starts) or self._starts[row] != offset:
            raise Unreadable(f"no sample starts at byte {offset:,}")
        return self._span(row)

    def span_defining(self, memo_id: int) -> Span:
        """The sample that made a memo entry, or else all that comes before the samples."""
        if not self._starts:
            raise Unreadable(f"the pickle refers to memo entry {memo_id}, which it never made")
        row = bisect_right(self._first_ids, memo_id) - 1
        return self._span(row) if row >= 0 else Span(0, self._starts[0], 0)

    def to_bytes(self) -> bytes:
        starts, stops, first_ids = np.array([self._starts, self._stops, self._first_ids], "<i8")
        gaps = starts - np.append(0, stops)[:-1]
        table = np.array([gaps, stops - starts, np.diff(first_ids, prepend=0)], "<i8")
        return zlib.compress(table.tobytes())

    @classmethod
    def from_bytes(cls, packed: bytes) -> Self:
        try:
            table = np.frombuffer(zlib.decompress(packed), "<i8").reshape(3, -1)
        except (zlib.error, ValueError):
            raise Unreadable("the stored directory of samples is damaged") from None
        gaps, lengths, id_steps = table
        stops = np.cumsum(gaps + lengths)
        directory = cls()
        directory._starts.frombytes((stops - lengths).tobytes())
        directory._stops.frombytes(stops.tobytes())
        directory._first_ids.frombytes(np.cumsum(id_steps).tobytes())
        return directory

    def _span(self, row: int) -> Span:
        return Span(self._starts[row], self._stops[row], self._first_ids[row])


class Memo:
    """The entries that are in memory, and the accounts that keep memory and rereading bounded."""

    def __init__(self, pickle: Entry, directory: Directory) -> None:
        self.pickle = pickle
        self.directory = directory
        self.values: dict[int, Any] = {}
        self._skipped: list[Span] = []
        self._skipped_until: dict[Span, int] = {}
        self._outlines: dict[Span, Outline] = {}
        self._outline_rows = 0
        self.sample_weight = 0
        self._fresh_weight = 0
        self._recalled_weight = 0
        self._reread_allowance = 0
        self.start_again()

    def start_again(self) -> None:
        """Before a sample is read by itself. It may need what earlier ones had to recall."""
        if self.is_full():
            self.forget_below(sys.maxsize)
        self.sample_weight = 0
        self._reread_allowance = limits.SAMPLE_WEIGHT + REREAD_WEIGHT_PER_BYTE * self.pickle.size

    def sample_is_large(self) -> bool:
        """Whether it is too large to be held until others have followed it."""
        return self.sample_weight > KEPT_WEIGHT

    def sample_is_heavy(self) -> bool:
        """Whether its long lists of objects should no longer be kept."""
        return self.sample_weight > limits.SAMPLE_WEIGHT // 8

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A lazy list that is asked for may take more memory than a sample."""
        before, self.sample_weight = self.sample_weight, limits.SAMPLE_WEIGHT - limits.LOADED_BYTES
        try:
            yield
        finally:
            self.sample_weight = before

    def charge(self, weight: int, recalled: bool = False) -> None:
        self.sample_weight += weight
        if self.sample_weight > limits.SAMPLE_WEIGHT:
            raise Unreadable(
                f"one sample or value would take over {limits.SAMPLE_WEIGHT // limits.MIB} MiB "
                "of memory, not counting its per-token lists, arrays and long texts"
            )
        if recalled:
            self._recalled_weight += weight
            self._charge_reread(weight)
        else:
            self._fresh_weight += weight

    def is_full(self) -> bool:
        # What had to be recalled is likely to be needed again, so it buys time in proportion.
        return (
            self._fresh_weight > KEPT_WEIGHT + self._recalled_weight
            or self._recalled_weight > limits.SAMPLE_WEIGHT
        )

    def forget_below(self, memo_id: int) -> None:
        """Drops entries that the directory covers. `values` stays the same dict."""
        kept = {
            key: value
            for key, value in self.values.items()
            if key >= memo_id or (key < _EARLY and type(value) is str and len(value) <= _SHORT)
        }
        self.values.clear()
        self.values.update(kept)
        self._skipped = [span for span in self._skipped if span.first_id >= memo_id]
        self._skipped_until = {span: self._skipped_until[span] for span in self._skipped}
        self._fresh_weight = self._recalled_weight = 0

    def note_skipped(self, span: Span, next_id: int) -> None:
        """Remembers a run of per-token values whose entries are not in `values`."""
        if span not in self._skipped_until:
            self._skipped.insert(bisect_right(self._skipped, span.first_id, key=_first_id), span)
            self._skipped_until[span] = next_id

    def drop(self, span: Span, next_id: int) -> None:
        """Forgets the entries of one batch of the current sample."""
        for memo_id in range(span.first_id, next_id):
            self.values.pop(memo_id, None)
        first, last = (
            bisect_left(self._skipped, n, key=_first_id) for n in (span.first_id, next_id)
        )
        for inner in self._skipped[first:last]:
            del self._skipped_until[inner]
        del self._skipped[first:last]
        if next_id > span.first_id:
            self.note_skipped(span, next_id)

    def locate(self, memo_id: int) -> Span:
        """The stretch of the pickle that builds an entry which is not in `values`."""
        row = bisect_right(self._skipped, memo_id, key=_first_id) - 1
        if row >= 0 and memo_id < self._skipped_until[self._skipped[row]]:
            run = self._skipped[row]
        else:
            sample = self._outline(self.directory.span_defining(memo_id), skips=True)
            run = sample.span_of(memo_id)
            if run not in sample.runs:
                return run
        return self._outline(run, skips=False).span_of(memo_id)

    def _outline(self, span: Span, *, skips: bool) -> "Outline":
        outline = self._outlines.get(span)
        if outline is None:
            if self._outline_rows > KEPT_OUTLINE_ROWS:
                self._outlines.clear()
                self._outline_rows = 0
            outline = self._outlines[span] = Outline(self.pickle, span, skips=skips)
            self._outline_rows += len(outline) + 32  # An outline of no rows takes room too.
            self._charge_reread(outline.opcodes * limits.OPCODE_WEIGHT + len(outline))
        return outline

    def _charge_reread(self, weight: int) -> None:
        self._reread_allowance -= weight
        if self._reread_allowance < 0:
            raise Unreadable("the samples refer to one another too much to be read in linear time")


class Outline:
    """The stretch of the pickle that builds each memo entry of a span, found without building any.

    A sample that refers to one string of another thus costs that string, and not the other sample
    with all that it refers to in turn. With `skips`, the entries of a run of per-token values all
    get the span of the whole run.
    """

    def __init__(self, pickle: Entry, span: Span, *, skips: bool) -> None:
        self.runs: set[Span] = set()
        self._skips = skips
        self._first_id = span.first_id
        self._starts = array("q")
        self._stops = array("q")
        self._first_ids = array("q")
        self.opcodes = 0
        try:
            self._trace(Window(pickle, span.stop), span.start)
        except IndexError:
            raise Unreadable(f"the pickle is damaged after byte {span.start:,}") from None

    def __len__(self) -> int:
        return len(self._starts)

    def span_of(self, memo_id: int) -> Span:
        row = memo_id - self._first_id
        if not 0 <= row < len(self):
            raise Unreadable(f"the pickle refers to memo entry {memo_id}, which it never made")
        return Span(self._starts[row], self._stops[row], self._first_ids[row])

    def _trace(self, window: Window, offset: int) -> None:
        # A value is (its start, the next memo id at its start, its row in this outline). The one
        # at the bottom stands for the list that a span of bare batches fills.
        stack = [(offset, self._first_id, _NO_ROW)]
        marks: list[tuple[int, int, int]] = []
        while offset < window.stop:
            self.opcodes += 1
            if max(self.opcodes, len(self)) > _MOST_OPCODES:
                raise Unreadable(f"a shared value is among more than {_MOST_OPCODES:,} others")
            opcode, _, end = op.decode(window, offset)
            next_id = self._first_id + len(self._starts)
            if opcode in op.PUTS or opcode == op.MEMOIZE:
                start, first_id, _ = stack[-1]
                stack[-1] = start, first_id, len(self._starts)
                self._add(Span(start, end, first_id), 1)
            elif opcode == op.MARK:
                if (stop := self._skip_batches(window, offset, next_id)) > offset:
                    end = stop
                    self._extend(stack[-1][2], end)
                else:
                    marks.append((len(stack), offset, next_id))
            elif opcode in _FILLS or opcode in _FILLS_FROM_MARK:
                del stack[-_FILLS[opcode] if opcode in _FILLS else marks.pop()[0] :]
                self._extend(stack[-1][2], end)
            elif opcode in _MERGES:
                start, first_id, _ = stack[-_MERGES[opcode]]
                stack[-_MERGES[opcode] :] = [(start, first_id, _NO_ROW)]
            elif opcode in _MERGES_FROM_MARK:
                height, start, first_id = marks.pop()
                stack[height:] = [(start, first_id, _NO_ROW)]
            elif opcode == op.POP:
                stack.pop()
            elif opcode == op.POP_MARK:
                del stack[marks.pop()[0] :]
            elif opcode not in (op.PROTO, op.FRAME):
                stack.append((offset, next_id, _NO_ROW))
            offset = end

    def _skip_batches(self, window: Window, offset: int, next_id: int) -> int:
        items, stop, _ = bulk.skip_numbers(window, offset)
        if not items and self._skips:
            items, stop, defined = bulk.skip_strings(window, offset, next_id)
            if not items:
                stop, defined = bulk.skip_small_objects(window, offset, next_id)
            if defined:
                run = Span(offset, stop, next_id)
                self.runs.add(run)
                self._add(run, defined)
        return stop

    def _add(self, span: Span, rows: int) -> None:
        for column, value in zip((self._starts, self._stops, self._first_ids), span, strict=True):
            column.extend(array("q", [value]) * rows)

    def _extend(self, row: int, stop: int) -> None:
        if row != _NO_ROW:
            self._stops[row] = stop
