"""Walks `{..., "samples": [...]}` and hands out each sample as soon as it is whole."""

from collections.abc import Iterator
from typing import Any

from exporter.containers.torch import limits
from exporter.containers.torch import opcodes as op
from exporter.containers.torch.archive import Archive
from exporter.containers.torch.digest import Digester
from exporter.containers.torch.directory import Directory, Span
from exporter.containers.torch.machine import Machine
from exporter.containers.torch.memo import Memo
from exporter.containers.torch.source import Entry
from exporter.containers.torch.values import Placeholder, Record
from exporter.errors import NotADump, Unreadable

SAMPLES = "samples"

# Pickle is postfix: a value is known to be a sample, and not the first part of one, only when
# enough others lie on top of it. A filled dict can still become part of a short tuple, and
# anything else the start of a whole chain of them.
_ABOVE_A_DICT = 6
_ABOVE_ANYTHING = 3 * limits.NESTING


class Walk:
    def __init__(self, archive: Archive, pickle: Entry) -> None:
        self.directory = Directory()
        self.header: dict[Any, Any] = {}
        self._memo = Memo(pickle, self.directory)
        self._machine = Machine(archive, self._memo, Span(0, pickle.size, 0))
        self._digester = Digester()

    def records(self) -> Iterator[Record]:
        machine, stack = self._machine, self._machine.stack
        samples: list[Any] | None = None
        start = first_id = 0
        while not machine.stopped:
            opcode = machine.peek()
            if samples is None and self._at_samples():
                samples = stack[-1]
            on_samples = samples is not None and bool(stack) and stack[-1] is samples
            if on_samples:
                start, first_id = machine.offset, machine.next_id
            if opcode == op.MARK and on_samples:
                yield from self._batch()
            elif opcode == op.MARK and len(stack) == 1 and not machine.marks:
                machine.open_mark()
            elif (
                opcode == op.APPEND
                and samples is not None
                and stack[-2:-1]
                and stack[-2] is samples
            ):
                yield self._record(stack.pop(), Span(start, machine.offset, first_id))
                machine.offset += 1
            else:
                machine.run(len(machine.marks))
        self._finish(samples)

    def _at_samples(self) -> bool:
        """Whether the stack is the top dict, whole pairs, the key and a list not yet filled."""
        stack = self._machine.stack
        return (
            len(stack) >= 3
            and len(stack) % 2 == 1
            and isinstance(stack[0], dict | Placeholder)
            and type(stack[-1]) is list
            and not stack[-1]
            and type(stack[-2]) is str
            and stack[-2] == SAMPLES
        )

    def _batch(self) -> Iterator[Record]:
        machine, stack = self._machine, self._machine.stack
        machine.open_mark()
        bottom, level = len(stack), len(machine.marks)
        # Value n of the batch lies between bounds n and n + 1, each an offset and a memo id.
        bounds = [(machine.offset, machine.next_id)]
        while (opcode := machine.peek()) != op.APPENDS:
            if opcode == op.SETITEMS or opcode == op.TUPLE or opcode == op.STOP:
                raise machine.damage("the list of samples has no end")
            machine.run(level)
            held = len(stack) - bottom
            if held < 0 or len(machine.marks) != level:
                raise machine.damage("the list of samples has no end")
            if held:
                bounds[held:] = [(machine.offset, machine.next_id)]
            if held > _ABOVE_A_DICT and (
                held > _ABOVE_ANYTHING or (type(stack[bottom]) is dict and stack[bottom])
            ):
                yield self._release(bottom, bounds)
        while len(stack) > bottom:
            yield self._release(bottom, bounds)
        machine.marks.pop()
        machine.offset += 1

    def _release(self, bottom: int, bounds: list[tuple[int, int]]) -> Record:
        (start, first_id), (stop, next_id) = bounds.pop(0), bounds[0]
        record = self._record(self._machine.stack.pop(bottom), Span(start, stop, first_id))
        if self._memo.is_full():
            self._machine.forget_below(next_id)
            self._digester = Digester()
        return record

    def _record(self, sample: Any, span: Span) -> Record:
        self.directory.add(span)
        self._memo.begin_sample()
        return Record(sample, span.start, span.stop - span.start, self._digester.digest(sample))

    def _finish(self, samples: list[Any] | None) -> None:
        top = self._machine.value()
        if type(top) is not dict or SAMPLES not in top:
            raise NotADump(f'no "{SAMPLES}" at the top of the file')
        if type(top[SAMPLES]) is not list:
            raise NotADump(f'"{SAMPLES}" is not a list')
        if top[SAMPLES] is not samples or samples:
            raise Unreadable(
                f'the list of "{SAMPLES}" cannot be told from another list in the file'
            )
        self.header = {key: value for key, value in top.items() if key != SAMPLES}
