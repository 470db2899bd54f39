"""The opcodes that work on the stack alone: they make containers and stand-ins for objects."""

from collections.abc import Callable
from typing import Any

from exporter.containers.torch import calls, limits
from exporter.containers.torch import opcodes as op
from exporter.containers.torch.archive import Archive
from exporter.containers.torch.directory import Span
from exporter.containers.torch.memo import Memo
from exporter.containers.torch.values import ATOMS, Lazy, LazyList, Placeholder


class Builder:
    """Raises `ValueError` or `IndexError` where the opcodes make no sense."""

    def __init__(self, archive: Archive, memo: Memo, span: Span) -> None:
        self.archive = archive
        self.memo = memo
        self.offset = span.start
        self.next_id = span.first_id
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.stopped = False
        # The memo id of what a call made, by its identity: later opcodes may show it to be a list,
        # a dict or an array, and the memo has to follow.
        self._made: dict[int, int] = {}

    def memoise(self) -> None:
        self.memo.values[self.next_id] = self.stack[-1]
        self.next_id += 1

    def forget_below(self, memo_id: int) -> None:
        self.memo.forget_below(memo_id)
        self._made = {identity: own for identity, own in self._made.items() if own >= memo_id}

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
        if type(target) is LazyList:
            target.grow(len(items), self.offset)
        elif type(target) is list:
            target.extend(items)
        else:
            self._replace_made(items)

    def _update(self, items: list[Any]) -> None:
        if type(self.stack[-1]) is not dict:
            self._replace_made({})
        target = self.stack[-1]
        for position in range(0, len(items), 2):
            key = items[position]
            target[key if type(key) in ATOMS else _safe_key(key)] = items[position + 1]

    def _stack_global(self) -> None:
        module, name = self._pop(2)
        if type(module) is not str or type(name) is not str:
            raise ValueError("a class name is not text")
        self.stack.append(calls.named(f"{module}.{name}"))

    def _reduce(self) -> None:
        self._push_made(calls.call(*self._pop_call(2), self.archive))

    def _new_object(self, operands: int) -> None:
        callee, args = self._pop_call(operands)
        self._push_made(Placeholder(calls.name_of(callee), args))

    def _pop_call(self, operands: int) -> tuple[Any, tuple[Any, ...]]:
        callee, args, *_ = self._pop(operands)
        if type(args) is not tuple:
            raise ValueError("the arguments of a call are no tuple")
        return callee, args

    def _build(self) -> None:
        (state,) = self._pop(1)
        built = calls.with_state(self.stack[-1], state)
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
        elif isinstance(value, Lazy):
            self.memo.charge(limits.LAZY_WEIGHT)

    def _stop(self) -> None:
        self.stopped = True


def _safe_key(key: Any) -> Any:
    """Hashing a tuple recurses without a check, so a deep one would overflow the C stack."""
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


STACK_OPCODES: dict[int, Callable[[Builder], object]] = {
    op.MEMOIZE: Builder.memoise,
    op.STOP: Builder._stop,
    op.POP: lambda builder: builder._pop(1),
    op.POP_MARK: Builder._pop_marked,
    op.NEWTRUE: lambda builder: builder.stack.append(True),
    op.NEWFALSE: lambda builder: builder.stack.append(False),
    op.APPEND: lambda builder: builder._extend(builder._pop(1)),
    op.APPENDS: lambda builder: builder._extend(builder._pop_marked()),
    op.SETITEM: lambda builder: builder._update(builder._pop(2)),
    op.SETITEMS: lambda builder: builder._update(builder._pop_marked()),
    op.EMPTY_TUPLE: lambda builder: builder.stack.append(()),
    op.TUPLE1: lambda builder: builder.stack.append(tuple(builder._pop(1))),
    op.TUPLE2: lambda builder: builder.stack.append(tuple(builder._pop(2))),
    op.TUPLE3: lambda builder: builder.stack.append(tuple(builder._pop(3))),
    op.TUPLE: lambda builder: builder.stack.append(tuple(builder._pop_marked())),
    # Sets become lists, so that their members need no hashing.
    op.EMPTY_SET: lambda builder: builder.stack.append([]),
    op.ADDITEMS: lambda builder: builder._extend(builder._pop_marked()),
    op.FROZENSET: lambda builder: builder.stack.append(builder._pop_marked()),
    op.STACK_GLOBAL: Builder._stack_global,
    op.REDUCE: Builder._reduce,
    op.NEWOBJ: lambda builder: builder._new_object(2),
    op.NEWOBJ_EX: lambda builder: builder._new_object(3),
    op.BUILD: Builder._build,
    op.BINPERSID: lambda builder: builder.stack.append(
        Placeholder("persistent_id", tuple(builder._pop(1)))
    ),
}
