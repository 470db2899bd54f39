"""Finds the stretch of the pickle that builds each memo entry, without building anything.

A sample that refers to one string of another thus costs that string, and not the other sample with
all that it refers to in turn.
"""

from array import array

from exporter.containers.torch import bulk, limits
from exporter.containers.torch import opcodes as op
from exporter.containers.torch.directory import Span
from exporter.containers.torch.source import Entry, Window
from exporter.errors import Unreadable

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


class Outline:
    """With `skips_strings`, each entry in a long run of strings gets the span of the whole run."""

    def __init__(self, pickle: Entry, span: Span, *, skips_strings: bool) -> None:
        self.string_runs: set[Span] = set()
        self._skips_strings = skips_strings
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
        items, stop = bulk.skip_numbers(window, offset)
        if not items and self._skips_strings:
            _, stop, defined = bulk.skip_strings(window, offset, next_id)
            if defined:
                run = Span(offset, stop, next_id)
                self.string_runs.add(run)
                self._add(run, defined)
        return stop

    def _add(self, span: Span, rows: int) -> None:
        for column, value in zip((self._starts, self._stops, self._first_ids), span, strict=True):
            column.extend(array("q", [value]) * rows)

    def _extend(self, row: int, stop: int) -> None:
        if row != _NO_ROW:
            self._stops[row] = stop
