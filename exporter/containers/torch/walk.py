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
# enough others lie on top of it. A filled dict can still become part of a short tuple, and anything
# else the start of a whole chain of them. If a part is ever let go too early, the opcode that
# needs it fails: the outcome is a refusal and never a wrong sample.
_ABOVE_A_DICT = 12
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
            if not self.directory and self._at_samples():
                samples = stack[-1]
            if self._is_at_depth(samples, 1):
                start, first_id = machine.offset, machine.next_id
            if opcode == op.MARK and self._is_at_depth(samples, 1):
                yield from self._batch()
            elif opcode == op.APPEND and self._is_at_depth(samples, 2):
                yield self._record(stack.pop(), Span(start, machine.offset, first_id))
                machine.offset += 1
            elif opcode == op.MARK and len(stack) == 1 and not machine.marks:
                machine.open_mark()
            else:
                machine.run(len(machine.marks))
        self._finish(samples)

    def _is_at_depth(self, samples: list[Any] | None, depth: int) -> bool:
        stack = self._machine.stack
        return samples is not None and len(stack) >= depth and stack[-depth] is samples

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
        while machine.peek() != op.APPENDS:
            machine.run(level)
            held = len(stack) - bottom
            if held < 0 or len(machine.marks) != level or machine.stopped:
                raise machine.damage("the list of samples has no end")
            if held:
                bounds[held:] = [(machine.offset, machine.next_id)]
            for _ in range(self._whole_samples(held)):
                yield self._release(bottom, bounds)
        while len(stack) > bottom:
            yield self._release(bottom, bounds)
        machine.marks.pop()
        machine.offset += 1

    def _whole_samples(self, held: int) -> int:
        """How many values at the bottom of the batch can be let go."""
        stack = self._machine.stack
        # Large samples cannot wait for so many others: the start of the next dict has to do.
        hurried = self._memo.sample_is_large() and type(stack[-1]) is dict
        above = 1 if hurried else _ABOVE_A_DICT
        if held > above and type(stack[-above - 1]) is dict and stack[-above - 1]:
            return held - above
        return held - _ABOVE_ANYTHING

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
