"""A pickle machine that builds only data, and leaves the bulk in the file."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from exporter.errors import Unreadable
from exporter.formats.torch import bulk, limits, objects
from exporter.formats.torch import opcodes as op
from exporter.formats.torch.archive import Archive, Entry, Window
from exporter.formats.torch.digest import HashedList
from exporter.formats.torch.memo import Memo, Span
from exporter.formats.torch.objects import HEAD_BYTES, LONGEST_PLAIN
from exporter.formats.torch.opcodes import (
    APPENDS,
    BINFLOAT,
    BINGET,
    BININT1,
    BININT2,
    BINUNICODE,
    EMPTY_DICT,
    EMPTY_LIST,
    LONG_BINGET,
    LONG_BINPUT,
    MARK,
    NONE,
    SETITEMS,
)
from exporter.formats.torch.values import (
    ATOMS,
    Lazy,
    LazyList,
    Placeholder,
    UnwrappedDict,
    UnwrappedList,
)

# Enough for any opcode that the inner loop handles.
_LOOKAHEAD = LONGEST_PLAIN + 16
_TO_THE_END = -1
_POINTER_BYTES = 8
_DAMAGE = (IndexError, TypeError, ValueError, OverflowError, struct.error)

_u32, _f64 = op.U32.unpack_from, op.F64.unpack_from
# What follows EMPTY_DICT or EMPTY_LIST if it has several items: LONG_BINPUT, its id, and MARK.
_opening = struct.Struct("<xBIB").unpack_from
_OPENING_BYTES = 7


class Machine:
    """Runs the opcodes of one span. Machines over the same pickle share its memo.

    With `skips`, it steps over lists of numbers and strings. With `drops`, it also stops keeping
    the items of a long list of objects once the sample is heavy.
    """

    def __init__(
        self,
        archive: Archive,
        memo: Memo,
        span: Span,
        *,
        depth: int = 0,
        skips: bool = True,
        drops: bool = True,
    ) -> None:
        self.archive, self.memo = archive, memo
        self.offset, self.next_id = span.start, span.first_id
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.stopped = False
        self._depth, self._skips, self._drops = depth, skips, drops
        self._window = Window(memo.pickle, span.stop)
        # The memo id of what a call made, by its identity: later opcodes may show it to be a list,
        # a dict or an array, and the memo has to follow.
        self._made: dict[int, int] = {}
        # By the number of open marks: the memo id of the list that is being filled, and for a
        # HashedList the offset, the next memo id and the sample's weight before its next batch.
        self._list_ids: dict[int, int] = {}
        self._dropping: dict[int, tuple[int, int, int]] = {}

    def value(self) -> Any:
        """Runs the rest of the span, which must leave one value."""
        self.run(_TO_THE_END)
        if len(self.stack) != 1 or self.marks:
            raise self.damage("it does not make one value")
        return self.stack[0]

    def peek(self) -> int:
        window = self._window
        if 0 <= (at := self.offset - window.base) < len(window.data):
            return window.data[at]
        return window.take(self.offset, 1)[0]

    def open_mark(self) -> None:
        """Takes a MARK by itself, for a caller who wants to watch what follows it."""
        self.marks.append(len(self.stack))
        self.offset += 1

    def damage(self, cause: object) -> Unreadable:
        return Unreadable(f"the pickle is damaged near byte {self.offset:,}: {cause}")

    def forget_below(self, memo_id: int) -> None:
        self.memo.forget_below(memo_id)
        self._made = {identity: own for identity, own in self._made.items() if own >= memo_id}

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
        """The inner loop. The commonest opcodes are in line, in order of frequency, and those that
        usually come together are taken together.
        """
        window, stack, marks, memo = self._window, self.stack, self.marks, self.memo.values
        at = window.cover(self.offset, 2 * _LOOKAHEAD)
        data, base, next_id = window.data, window.base, self.next_id
        safe = len(data) if base + len(data) == window.stop else len(data) - _LOOKAHEAD
        # With no mark open above the floor, one opcode runs, and more only if that opens one.
        limit = safe if len(marks) > floor else at + 1
        count = text_bytes = 0
        target: Any
        while at < limit:
            opcode = data[at]
            count += 1
            if opcode == BINGET:
                try:
                    stack.append(memo[data[at + 1]])
                except KeyError:
                    stack.append(self._recall(data[at + 1], next_id))
                at += 2
                continue
            if opcode == BINUNICODE:
                if (size := _u32(data, at + 1)[0]) <= LONGEST_PLAIN:
                    at += 5 + size
                    stack.append(value := data[at - size : at].decode("utf-8", "surrogatepass"))
                    text_bytes += size
                    if at < limit and data[at] == LONG_BINPUT:
                        memo[next_id] = value
                        next_id += 1
                        at += 5
                    continue
            elif opcode == EMPTY_DICT:
                stack.append(target := {})
                if (
                    at + _OPENING_BYTES < safe
                    and _opening(data, at) == (LONG_BINPUT, next_id, MARK)
                    and 0 < len(marks) < limits.NESTING
                ):
                    memo[next_id] = target
                    next_id += 1
                    marks.append(len(stack))
                    at, limit = at + _OPENING_BYTES, safe
                else:
                    at += 1
                continue
            elif opcode == SETITEMS:
                if marks and type(target := stack[(height := marks[-1]) - 1]) is dict:
                    for position in range(height, len(stack), 2):
                        key = stack[position]
                        target[key if type(key) is str else _safe_key(key)] = stack[position + 1]
                    del stack[height:], marks[-1]
                    at += 1
                    if len(marks) <= floor:
                        break
                    continue
            elif opcode == BININT1:
                stack.append(data[at + 1])
                at += 2
                continue
            elif opcode == EMPTY_LIST:
                stack.append(target := [])
                if not (
                    at + _OPENING_BYTES < limit
                    and _opening(data, at) == (LONG_BINPUT, next_id, MARK)
                    and len(marks) < limits.NESTING
                ):
                    at += 1
                    continue
                self._list_ids[len(marks)] = next_id
                memo[next_id] = target
                next_id += 1
                at += _OPENING_BYTES - 1
                first = data[at + 1]
                if first in bulk.NUMBER_OPCODES or (
                    first in bulk.STRING_OPCODES and bulk.may_be_strings(data, at)
                ):
                    self.offset, self.next_id = base + at, next_id
                    if self._skip_batches(None):
                        at, next_id = self.offset - base, self.next_id
                        continue
                marks.append(len(stack))
                at += 1
                continue
            elif opcode == NONE:
                stack.append(None)
                at += 1
                continue
            elif opcode == BINFLOAT:
                stack.append(_f64(data, at + 1)[0])
                at += 9
                continue
            elif opcode == APPENDS:
                if (
                    marks
                    and type(target := stack[(height := marks[-1]) - 1]) is list
                    and len(stack) - height < bulk.BATCH
                ):
                    target += stack[height:]
                    del stack[height:], marks[-1]
                    at += 1
                    if len(marks) <= floor:
                        break
                    continue
            elif opcode == BININT2:
                stack.append(data[at + 1] | data[at + 2] << 8)
                at += 3
                continue
            elif opcode == LONG_BINGET:
                (memo_id,) = _u32(data, at + 1)
                stack.append(memo[memo_id] if memo_id in memo else self._recall(memo_id, next_id))
                at += 5
                continue
            elif opcode == LONG_BINPUT and _u32(data, at + 1)[0] == next_id:
                memo[next_id] = stack[-1]
                next_id += 1
                at += 5
                continue
            elif opcode in op.CONSTANTS:
                stack.append(op.CONSTANTS[opcode])
                at += 1
                continue
            elif opcode == op.BININT:
                stack.append(op.I32.unpack_from(data, at + 1)[0])
                at += 5
                continue
            self.offset, self.next_id = base + at, next_id
            if opcode == MARK:
                self._mark()
            elif opcode in _STACK_OPCODES:
                self.offset += 1
                _STACK_OPCODES[opcode](self)
            else:
                text_bytes += self._run_with_argument()
            at, next_id, limit = self.offset - base, self.next_id, safe
            if self.stopped or len(marks) <= floor:
                break
        self.offset, self.next_id = base + at, next_id
        self.memo.charge(count * limits.OPCODE_WEIGHT + text_bytes, self._depth > 0)

    def _run_with_argument(self) -> int:
        """Runs one of the rarer opcodes, and returns how many bytes its value holds."""
        window, stack = self._window, self.stack
        opcode, argument, end = op.decode(window, self.offset)
        if opcode in op.PUTS:
            if argument != self.next_id:
                raise ValueError("its memo ids are not consecutive")
            self._memoise()
        elif opcode in op.TEXTS:
            is_bulk = bool(stack) and objects.name_of(stack[-1]) == objects.ENCODE
            stack.append(objects.read_text(window, end - argument, argument, is_bulk=is_bulk))
        elif opcode in op.BYTES:
            stack.append(objects.read_bytes(window, end - argument, argument))
        elif opcode in op.LONGS:
            if argument > limits.INTEGER_BYTES:
                raise Unreadable(f"an integer is longer than {limits.INTEGER_BYTES} bytes")
            stored = window.take(end - argument, argument)
            stack.append(int.from_bytes(stored, "little", signed=True))
        elif opcode == op.GLOBAL:
            stack.append(objects.named(argument))
        elif opcode not in (op.PROTO, op.FRAME):
            raise ValueError(f"byte 0x{opcode:02x} is no opcode of protocols 2 to 5")
        held = min(end - self.offset, LONGEST_PLAIN)
        self.offset = end
        return held

    def _recall(self, memo_id: int, next_id: int) -> Any:
        if memo_id >= next_id:
            raise ValueError(f"it refers to memo entry {memo_id} before making it")
        if self._depth >= limits.NESTING:
            raise limits.too_deep()
        span, depth = self.memo.locate(memo_id), self._depth + 1
        return Machine(self.archive, self.memo, span, depth=depth, drops=self._drops).value()

    def _mark(self) -> None:
        target = self.stack[-1] if self.stack else None
        if type(target) is list and not target and self.memo.values.get(self.next_id - 1) is target:
            self._list_ids[len(self.marks)] = self.next_id - 1
            if self._skip_batches(None):
                return
        elif type(target) is LazyList and self._skip_batches(target):
            return
        if len(self.marks) >= limits.NESTING:
            raise limits.too_deep()
        self.open_mark()

    def _skip_batches(self, target: LazyList | None) -> bool:
        """At a MARK: steps over the batches that fill `target`, or a new list, if they are bulk."""
        if not self._skips:
            return False
        start, first_id, window = self.offset, self.next_id, self._window
        at = window.cover(start, HEAD_BYTES)
        head = window.data[at : at + HEAD_BYTES]
        if head[1] in bulk.NUMBER_OPCODES:
            items, stop, content_hash = bulk.skip_numbers(window, start)
            if stop - start <= HEAD_BYTES:
                head, content_hash = head[: stop - start], 0
        elif head[1] in bulk.STRING_OPCODES:
            items, stop, defined = bulk.skip_strings(window, start, first_id)
            # These bytes hold memo ids, which depend on the samples before this one.
            head, content_hash = b"", 0
            if defined:
                self.next_id += defined
                self.memo.note_skipped(Span(start, stop, first_id), self.next_id)
            elif target is None:  # References alone may be a conversation shared with another leaf.
                return False
        else:
            return False
        if not items:
            return False
        if target is None:
            read = partial(_load_list, self.archive, self.memo, start, first_id, ())
            # No opcode of a number is the byte 1, so that byte is part of a number that is not 0.
            target = LazyList(read, xxh3_64_intdigest(head), content_hash, 1 in head)
            target.read_numbers = partial(_load_numbers, window.entry, start)
            self.stack[-1] = self.memo.values[first_id - 1] = target
        target.grow(items, stop)
        self.offset = stop
        return True

    def _memoise(self) -> None:
        self.memo.values[self.next_id] = self.stack[-1]
        self.next_id += 1

    def _pop(self, count: int) -> list[Any]:
        if len(self.stack) - count < (self.marks[-1] if self.marks else 0):
            raise ValueError("an opcode lacks its operands")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def _pop_marked(self) -> list[Any]:
        if not self.marks:
            raise ValueError("an opcode lacks its mark")
        height = self.marks.pop()
        items = self.stack[height:]
        del self.stack[height:]
        return items

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is list:
            target.extend(items)
            if self._drops and len(items) == bulk.BATCH and self.memo.sample_is_heavy():
                self._stop_keeping(target)
        elif type(target) is LazyList:
            target.grow(len(items), self.offset)
        elif type(target) is HashedList:
            self._drop_batch(target, items)
        else:
            self._replace_made(items)

    def _stop_keeping(self, kept: list[Any]) -> None:
        """From here on the list's items, such as top-k candidates, are only hashed."""
        memo_id = self._list_ids.get(len(self.marks), -1)
        if self.memo.values.get(memo_id) is not kept:
            return
        target = HashedList(
            partial(_load_list, self.archive, self.memo, self.offset, self.next_id, kept)
        )
        target.absorb(list(kept), self.offset)
        self.stack[-1] = self.memo.values[memo_id] = target
        self._dropping[len(self.marks)] = self.offset, self.next_id, self.memo.sample_weight

    def _drop_batch(self, target: HashedList, items: list[Any]) -> None:
        if len(self.marks) not in self._dropping:
            raise ValueError("it adds to a list that was complete")
        start, first_id, weight = self._dropping[len(self.marks)]
        target.absorb(items, self.offset)
        target.weight += max(0, self.memo.sample_weight - weight)
        self.memo.drop(Span(start, self.offset, first_id), self.next_id)
        self.memo.sample_weight = weight
        while self._made and next(reversed(self._made.values())) >= first_id:
            self._made.popitem()
        self._dropping[len(self.marks)] = self.offset, self.next_id, weight

    def _update(self, items: list[Any]) -> None:
        if type(self.stack[-1]) is not dict:
            self._replace_made({})
        target = self.stack[-1]
        for position in range(0, len(items), 2):
            key = items[position]
            target[_safe_key(key)] = items[position + 1]

    def _stack_global(self) -> None:
        module, name = self._pop(2)
        if type(module) is not str or type(name) is not str:
            raise ValueError("a class name is not text")
        self.stack.append(objects.named(f"{module}.{name}"))

    def _reduce(self) -> None:
        self._push_made(objects.call(*self._pop_call(2), self.archive))

    def _new_object(self, operands: int) -> None:
        callee, args = self._pop_call(operands)
        self._push_made(Placeholder(objects.name_of(callee), args))

    def _pop_call(self, operands: int) -> tuple[Any, tuple[Any, ...]]:
        callee, args, *_ = self._pop(operands)
        if type(args) is not tuple:
            raise ValueError("the arguments of a call are no tuple")
        return callee, args

    def _build(self) -> None:
        (state,) = self._pop(1)
        built = objects.with_state(self.stack[-1], state)
        if built is not self.stack[-1]:
            self._replace_made(built)

    def _push_made(self, value: Any) -> None:
        self._charge_copy(value)
        self._made[id(value)] = self.next_id
        self.stack.append(value)

    def _replace_made(self, value: Any) -> None:
        self._charge_copy(value)
        memo_id = self._made.pop(id(self.stack[-1]), None)
        if memo_id is None:
            raise ValueError("it puts items into something that takes none")
        if self.memo.values.get(memo_id) is self.stack[-1]:
            self.memo.values[memo_id] = value
        self._made[id(value)] = memo_id
        self.stack[-1] = value

    def _charge_copy(self, value: Any) -> None:
        """A few opcodes can ask for one more copy of a string that is already in the memo."""
        if isinstance(value, str | bytes):
            self.memo.charge(len(value))
        elif isinstance(value, UnwrappedDict | UnwrappedList):
            self.memo.charge(len(value) * _POINTER_BYTES)
        elif isinstance(value, Lazy):
            self.memo.charge(limits.LAZY_WEIGHT)

    def _stop(self) -> None:
        self.stopped = True


def _load_numbers(entry: Entry, start: int, stop: int) -> NDArray[np.float64] | None:
    return bulk.uniform_numbers(entry.read(start, stop - start))


def _load_list(
    archive: Archive, memo: Memo, start: int, first_id: int, kept: Sequence[Any], stop: int
) -> list[Any]:
    items = list(kept)
    machine = Machine(archive, memo, Span(start, stop, first_id), skips=False, drops=False)
    machine.stack.append(items)
    with archive.source.unchanged(), memo.loading():
        machine.value()
    return items


def _safe_key(key: Any) -> Any:
    """Hashing a tuple recurses without a check, so a deep one would overflow the C stack."""
    if type(key) in ATOMS:
        return key
    pending = [key]
    for _ in range(limits.KEY_PARTS):
        part = pending.pop()
        if type(part) is tuple and len(part) < limits.KEY_PARTS:
            pending.extend(part)
        elif isinstance(part, tuple | list | dict):
            break
        if not pending:
            return key
    return Placeholder("key", (key,))


_STACK_OPCODES: dict[int, Callable[[Machine], object]] = {
    op.MEMOIZE: Machine._memoise,
    op.STOP: Machine._stop,
    op.POP: lambda machine: machine._pop(1),
    op.POP_MARK: Machine._pop_marked,
    op.APPEND: lambda machine: machine._extend(machine._pop(1)),
    op.APPENDS: lambda machine: machine._extend(machine._pop_marked()),
    op.SETITEM: lambda machine: machine._update(machine._pop(2)),
    op.SETITEMS: lambda machine: machine._update(machine._pop_marked()),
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
        Placeholder("persistent_id", tuple(machine._pop(1)))
    ),
}
