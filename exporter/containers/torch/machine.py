"""A pickle machine that builds only data, and leaves the bulk in the file."""

import struct
from functools import partial
from typing import Any

import xxhash

from exporter.containers.torch import bulk, calls, limits, strings
from exporter.containers.torch import opcodes as op
from exporter.containers.torch.archive import Archive
from exporter.containers.torch.builder import STACK_OPCODES, Builder
from exporter.containers.torch.directory import Span
from exporter.containers.torch.memo import Memo
from exporter.containers.torch.source import Window
from exporter.containers.torch.strings import HEAD_BYTES, LONGEST_PLAIN
from exporter.containers.torch.values import LazyList
from exporter.errors import Unreadable

# Enough for any opcode that the inner loop handles.
_LOOKAHEAD = LONGEST_PLAIN + 16
_TO_THE_END = -1
_DAMAGE = (IndexError, TypeError, ValueError, OverflowError, struct.error)


class Machine(Builder):
    """Runs the opcodes of one span. Machines over the same pickle share its memo."""

    def __init__(
        self, archive: Archive, memo: Memo, span: Span, *, depth: int = 0, skips: bool = True
    ) -> None:
        super().__init__(archive, memo, span)
        self._depth = depth
        self._skips = skips
        self._window = Window(memo.pickle, span.stop)

    def value(self) -> Any:
        """Runs the rest of the span, which must leave one value."""
        self.run(_TO_THE_END)
        if len(self.stack) != 1 or self.marks:
            raise self.damage("it does not make one value")
        return self.stack[0]

    def peek(self) -> int:
        self._window.require(self.offset + 1)
        at = self._window.cover(self.offset, 1)
        return self._window.data[at]

    def open_mark(self) -> None:
        """Takes a MARK by itself, for a caller who wants to watch what follows it."""
        self.marks.append(len(self.stack))
        self.offset += 1

    def damage(self, cause: object) -> Unreadable:
        return Unreadable(f"the pickle is damaged near byte {self.offset:,}: {cause}")

    def run(self, floor: int) -> None:
        """Runs one opcode, and then more for as long as over `floor` marks are open."""
        window = self._window
        try:
            while self.offset < window.stop and not self.stopped:
                self._run_window(floor)
                if len(self.marks) <= floor:
                    break
        except RecursionError:
            raise limits.too_deep() from None
        except _DAMAGE as error:
            raise self.damage(error) from None
        window.require(self.offset)

    def _run_window(self, floor: int) -> None:
        """The inner loop, with the commonest opcodes in line and in order of frequency."""
        window, stack, marks, memo = self._window, self.stack, self.marks, self.memo.values
        u32 = op.U32.unpack_from
        at = window.cover(self.offset, 2 * _LOOKAHEAD)
        data, base = window.data, window.base
        safe = len(data) if base + len(data) == window.stop else len(data) - _LOOKAHEAD
        count = text_bytes = 0
        while at < safe:
            opcode = data[at]
            count += 1
            if opcode == op.BINGET:
                memo_id = data[at + 1]
                at += 2
                stack.append(memo[memo_id] if memo_id in memo else self._recall(memo_id))
            elif opcode == op.LONG_BINPUT and u32(data, at + 1)[0] == self.next_id:
                memo[self.next_id] = stack[-1]
                self.next_id += 1
                at += 5
            elif opcode == op.BINUNICODE and (size := u32(data, at + 1)[0]) <= LONGEST_PLAIN:
                at += 5 + size
                stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
                text_bytes += size
            elif opcode == op.BININT1:
                stack.append(data[at + 1])
                at += 2
            elif (
                opcode == op.MARK
                and stack
                and type(stack[-1]) is dict
                and len(marks) < limits.NESTING
            ):
                marks.append(len(stack))
                at += 1
            elif opcode == op.NONE:
                stack.append(None)
                at += 1
            elif opcode == op.EMPTY_DICT:
                stack.append({})
                at += 1
            elif opcode == op.SETITEMS:
                at += 1
                self._update(self._pop_marked())
            elif opcode == op.EMPTY_LIST:
                stack.append([])
                at += 1
            elif opcode in op.NUMBERS:
                layout = op.NUMBERS[opcode]
                stack.append(layout.unpack_from(data, at + 1)[0])
                at += 1 + layout.size
            elif opcode == op.LONG_BINGET:
                (memo_id,) = u32(data, at + 1)
                at += 5
                stack.append(memo[memo_id] if memo_id in memo else self._recall(memo_id))
            else:
                self.offset = base + at
                if opcode == op.MARK:
                    self._mark()
                elif opcode in STACK_OPCODES:
                    self.offset += 1
                    STACK_OPCODES[opcode](self)
                else:
                    text_bytes += self._run_with_argument()
                at = self.offset - base
                if self.stopped:
                    break
            if len(marks) <= floor:
                break
        self.offset = base + at
        self.memo.charge(count * limits.OPCODE_WEIGHT + text_bytes, recalled=self._depth > 0)

    def _run_with_argument(self) -> int:
        """Runs one of the rarer opcodes, and returns how many bytes its value holds."""
        window, stack = self._window, self.stack
        opcode, argument, end = op.decode(window, self.offset)
        if opcode in op.PUTS:
            if argument != self.next_id:
                raise ValueError("its memo ids are not consecutive")
            self.memoise()
        elif opcode in op.TEXTS:
            is_bulk = bool(stack) and calls.name_of(stack[-1]) == calls.ENCODE
            stack.append(strings.read_text(window, end - argument, argument, is_bulk=is_bulk))
        elif opcode in op.BYTES:
            stack.append(strings.read_bytes(window, end - argument, argument))
        elif opcode in op.LONGS:
            if argument > limits.INTEGER_BYTES:
                raise Unreadable(f"an integer is longer than {limits.INTEGER_BYTES} bytes")
            stored = window.take(end - argument, argument)
            stack.append(int.from_bytes(stored, "little", signed=True))
        elif opcode == op.GLOBAL:
            stack.append(calls.named(argument))
        elif opcode not in (op.PROTO, op.FRAME):
            raise ValueError(f"byte 0x{opcode:02x} is no opcode of protocols 2 to 5")
        held = min(end - self.offset, LONGEST_PLAIN)
        self.offset = end
        return held

    def _recall(self, memo_id: int) -> Any:
        if memo_id >= self.next_id:
            raise ValueError(f"it refers to memo entry {memo_id} before making it")
        if self._depth >= limits.NESTING:
            raise limits.too_deep()
        span = self.memo.locate(memo_id)
        return Machine(self.archive, self.memo, span, depth=self._depth + 1).value()

    def _mark(self) -> None:
        target = self.stack[-1] if self.stack else None
        if type(target) in (list, LazyList) and self._skips and self._skip_batches(target):
            return
        if len(self.marks) >= limits.NESTING:
            raise limits.too_deep()
        self.open_mark()

    def _skip_batches(self, target: Any) -> bool:
        """At a MARK: steps over the batches that fill `target`, if they are bulk."""
        start, first_id, window = self.offset, self.next_id, self._window
        is_new = (
            type(target) is list and not target and self.memo.values.get(first_id - 1) is target
        )
        if not is_new and type(target) is not LazyList:
            return False
        at = window.cover(start, HEAD_BYTES)
        head = window.data[at : at + HEAD_BYTES]
        if head[1] in bulk.NUMBER_OPCODES:
            items, stop = bulk.skip_numbers(window, start)
            head = head[: stop - start]
        elif head[1] in bulk.STRING_OPCODES:
            items, stop, defined = bulk.skip_strings(window, start, first_id)
            head = b""  # It holds memo ids, which depend on the samples before this one.
            if defined:
                self.next_id += defined
                self.memo.note_skipped(Span(start, stop, first_id), self.next_id)
            elif is_new:  # Nothing but references may be a conversation shared with another leaf.
                return False
        else:
            return False
        if not items:
            return False
        if is_new:
            read = partial(_load_list, self.archive, self.memo, start, first_id)
            target = LazyList(read, xxhash.xxh3_64_intdigest(head))
            self.stack[-1] = self.memo.values[first_id - 1] = target
        target.grow(items, stop)
        self.offset = stop
        return True


def _load_list(archive: Archive, memo: Memo, start: int, first_id: int, stop: int) -> list[Any]:
    items: list[Any] = []
    machine = Machine(archive, memo, Span(start, stop, first_id), skips=False)
    machine.stack.append(items)
    with archive.source.unchanged():
        memo.begin_sample()
        machine.value()
    return items
