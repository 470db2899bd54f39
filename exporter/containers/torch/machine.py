"""A pickle machine that builds only data, and leaves the bulk in the file."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import xxhash

from exporter.containers.torch import bulk, calls, limits, strings, tensors
from exporter.containers.torch import opcodes as op
from exporter.containers.torch.archive import Archive
from exporter.containers.torch.directory import Span
from exporter.containers.torch.keys import safe_key
from exporter.containers.torch.memo import Memo
from exporter.containers.torch.source import Window
from exporter.containers.torch.values import (
    ATOMS,
    HEAD_BYTES,
    LONGEST_PLAIN_TEXT,
    LazyList,
    Placeholder,
)
from exporter.errors import Unreadable

# Enough for any opcode that the inner loop handles.
_LOOKAHEAD = LONGEST_PLAIN_TEXT + 16
_TO_THE_END = -1
_DAMAGE = (IndexError, TypeError, ValueError, OverflowError, struct.error)


class Machine:
    """Runs the opcodes of one span. Machines over the same pickle share its memo."""

    def __init__(
        self, archive: Archive, memo: Memo, span: Span, *, depth: int = 0, skips: bool = True
    ) -> None:
        self._archive = archive
        self._memo = memo
        self._depth = depth
        self._skips = skips
        self._window = Window(memo.pickle, span.stop)
        self._unfinished: dict[Placeholder, int] = {}
        self.offset = span.start
        self.next_id = span.first_id
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.stopped = False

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
        window, stack, marks, memo = self._window, self.stack, self.marks, self._memo.values
        u32 = op.U32.unpack_from
        at = window.cover(self.offset, 2 * _LOOKAHEAD)
        data, base = window.data, window.base
        safe = len(data) if base + len(data) == window.stop else len(data) - _LOOKAHEAD
        count = text_bytes = 0
        while at < safe:
            opcode = data[at]
            count += 1
            if opcode == op.BINGET or opcode == op.LONG_BINGET:
                if opcode == op.BINGET:
                    memo_id = data[at + 1]
                    at += 2
                else:
                    (memo_id,) = u32(data, at + 1)
                    at += 5
                stack.append(memo[memo_id] if memo_id in memo else self._recall(memo_id))
            elif opcode == op.LONG_BINPUT and u32(data, at + 1)[0] == self.next_id:
                memo[self.next_id] = stack[-1]
                self.next_id += 1
                at += 5
            elif opcode == op.BINUNICODE and (size := u32(data, at + 1)[0]) <= LONGEST_PLAIN_TEXT:
                at += 5 + size
                stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
                text_bytes += size
            elif opcode == op.BININT1:
                stack.append(data[at + 1])
                at += 2
            elif opcode == op.NONE:
                stack.append(None)
                at += 1
            elif opcode == op.EMPTY_DICT:
                stack.append({})
                at += 1
            elif opcode == op.EMPTY_LIST:
                stack.append([])
                at += 1
            elif opcode in op.NUMBERS:
                layout = op.NUMBERS[opcode]
                stack.append(layout.unpack_from(data, at + 1)[0])
                at += 1 + layout.size
            else:
                self.offset = base + at
                if opcode in _BARE:
                    self.offset += 1
                    _BARE[opcode](self)
                else:
                    text_bytes += self._run_with_argument()
                at = self.offset - base
                if self.stopped:
                    break
            if len(marks) <= floor:
                break
        self.offset = base + at
        self._memo.charge(count * limits.OPCODE_WEIGHT + text_bytes, recalled=self._depth > 0)

    def _run_with_argument(self) -> int:
        """Runs one of the rarer opcodes, and returns how many bytes its value holds."""
        window, stack = self._window, self.stack
        opcode, argument, end = op.decode(window, self.offset)
        if opcode in op.PUTS:
            if argument != self.next_id:
                raise ValueError("its memo ids are not consecutive")
            self._memoise()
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
        held = min(end - self.offset, LONGEST_PLAIN_TEXT)
        self.offset = end
        return held

    # The memo

    def _memoise(self) -> None:
        self._memo.values[self.next_id] = self.stack[-1]
        self.next_id += 1

    def _recall(self, memo_id: int) -> Any:
        if memo_id >= self.next_id:
            raise ValueError(f"it refers to memo entry {memo_id} before making it")
        if self._depth >= limits.NESTING:
            raise limits.too_deep()
        span = self._memo.locate(memo_id)
        return Machine(self._archive, self._memo, span, depth=self._depth + 1).value()

    def _push_made(self, value: Any) -> None:
        if isinstance(value, Placeholder):
            # Later opcodes may show it to be a list, a dict or an array.
            self._unfinished[value] = self.next_id
        self.stack.append(value)

    def _replace_top(self, value: Any) -> None:
        memo_id = self._unfinished.pop(self.stack[-1], -1)
        if self._memo.values.get(memo_id) is self.stack[-1]:
            self._memo.values[memo_id] = value
        self.stack[-1] = value

    def forget_below(self, memo_id: int) -> None:
        self._memo.forget_below(memo_id)
        self._unfinished = {key: own for key, own in self._unfinished.items() if own >= memo_id}

    # Marks and batches

    def _mark(self) -> None:
        if self._skips and self.stack and self._skip_batches(self.stack[-1]):
            return
        if len(self.marks) >= limits.NESTING:
            raise limits.too_deep()
        self.marks.append(len(self.stack))

    def _skip_batches(self, target: Any) -> bool:
        is_new = type(target) is list and not target
        if is_new:
            if self._memo.values.get(self.next_id - 1) is not target:
                return False
        elif type(target) is not LazyList:
            return False
        start, first_id, first_opcode = self.offset - 1, self.next_id, self.peek()
        if first_opcode in bulk.NUMBER_OPCODES:
            head = self._window.take(start, min(HEAD_BYTES, self._window.stop - start))
            items, stop = bulk.skip_numbers(self._window, start)
            if items < (bulk.FEWEST_NUMBERS if is_new else 1):
                return False
            head_hash = xxhash.xxh3_64_intdigest(head[: stop - start])
        elif first_opcode in bulk.STRING_OPCODES:
            (items, stop), last_id = bulk.skip_strings(self._window, start)
            if items < (bulk.FEWEST_STRINGS if is_new else 1) or (is_new and last_id is None):
                return False
            if last_id is not None:
                if not first_id <= last_id < first_id + items:
                    raise ValueError("its memo ids are not consecutive")
                self.next_id = last_id + 1
                self._memo.note_skipped(Span(start, stop, first_id), self.next_id)
            head_hash = 0  # The bytes hold memo ids, which depend on the samples before.
        else:
            return False
        if is_new:
            read = partial(_load_list, self._archive, self._memo, start, first_id)
            target = self.stack[-1] = self._memo.values[first_id - 1] = LazyList(read, head_hash)
        target.grow(items, stop)
        self.offset = stop
        return True

    def _pop_marked(self) -> list[Any]:
        height = self.marks.pop()
        items = self.stack[height:]
        del self.stack[height:]
        return items

    def _pop(self, count: int) -> list[Any]:
        if len(self.stack) - count < (self.marks[-1] if self.marks else 0):
            raise ValueError("an opcode lacks its operands")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    # Containers

    def _extend(self, items: list[Any]) -> None:
        if isinstance(self.stack[-1], Placeholder):
            self._replace_top([])
        target = self.stack[-1]
        if type(target) is list:
            target.extend(items)
        elif type(target) is LazyList:
            target.grow(len(items), self.offset)
        else:
            raise ValueError("it appends to something that is no list")

    def _update(self, items: list[Any]) -> None:
        if isinstance(self.stack[-1], Placeholder):
            self._replace_top({})
        target = self.stack[-1]
        if type(target) is not dict:
            raise ValueError("it sets items of something that is no dict")
        keys = items[::2]
        if not ATOMS.issuperset(map(type, keys)):
            keys = [safe_key(key) for key in keys]
        target.update(zip(keys, items[1::2], strict=True))

    # Objects

    def _stack_global(self) -> None:
        module, name = self._pop(2)
        if type(module) is not str or type(name) is not str:
            raise ValueError("a class name is not text")
        self.stack.append(calls.named(f"{module}.{name}"))

    def _pop_call(self, operands: int) -> tuple[Any, tuple[Any, ...]]:
        callee, args, *_ = self._pop(operands)
        if type(args) is not tuple:
            raise ValueError("the arguments of a call are no tuple")
        return callee, args

    def _reduce(self) -> None:
        self._push_made(calls.call(*self._pop_call(2), self._archive))

    def _new_object(self, operands: int) -> None:
        callee, args = self._pop_call(operands)
        self._push_made(Placeholder(calls.name_of(callee), args))

    def _build(self) -> None:
        (state,) = self._pop(1)
        built = calls.with_state(self.stack[-1], state)
        if built is not self.stack[-1]:
            self._replace_top(built)

    def _stop(self) -> None:
        self.stopped = True


def _load_list(archive: Archive, memo: Memo, start: int, first_id: int, stop: int) -> list[Any]:
    items: list[Any] = []
    machine = Machine(archive, memo, Span(start, stop, first_id), skips=False)
    machine.stack.append(items)
    with archive.source.unchanged():
        memo.begin_sample()
        machine.value()
    return items


_BARE: dict[int, Callable[[Machine], object]] = {
    op.MARK: Machine._mark,
    op.MEMOIZE: Machine._memoise,
    op.STOP: Machine._stop,
    op.POP: lambda machine: machine._pop(1),
    op.POP_MARK: Machine._pop_marked,
    op.NEWTRUE: lambda machine: machine.stack.append(True),
    op.NEWFALSE: lambda machine: machine.stack.append(False),
    op.APPEND: lambda machine: machine._extend(machine._pop(1)),
    op.APPENDS: lambda machine: machine._extend(machine._pop_marked()),
    op.SETITEM: lambda machine: machine._update(machine._pop(2)),
    op.SETITEMS: lambda machine: machine._update(machine._pop_marked()),
    op.EMPTY_TUPLE: lambda machine: machine.stack.append(()),
    op.TUPLE1: lambda machine: machine.stack.append(tuple(machine._pop(1))),
    op.TUPLE2: lambda machine: machine.stack.append(tuple(machine._pop(2))),
    op.TUPLE3: lambda machine: machine.stack.append(tuple(machine._pop(3))),
    op.TUPLE: lambda machine: machine.stack.append(tuple(machine._pop_marked())),
    # Sets become lists, so that their members need no hashing.
    op.EMPTY_SET: lambda machine: machine.stack.append([]),
    op.ADDITEMS: lambda machine: machine._extend(machine._pop_marked()),
    op.FROZENSET: lambda machine: machine.stack.append(machine._pop_marked()),
    op.STACK_GLOBAL: Machine._stack_global,
    op.REDUCE: Machine._reduce,
    op.NEWOBJ: lambda machine: machine._new_object(2),
    op.NEWOBJ_EX: lambda machine: machine._new_object(3),
    op.BUILD: Machine._build,
    op.BINPERSID: lambda machine: machine.stack.append(
        Placeholder(tensors.STORAGE, tuple(machine._pop(1)))
    ),
}
