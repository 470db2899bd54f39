"""Hashes of a sample's values, whatever it shares with other samples and wherever it lies.

Indexes and links hold these hashes, so the value that a sample gets must never change.

    value                      in the digest (64 bits)          in the bulk digest (32 bits)
    small values, all text     whole
    a lazy list of numbers     length and first kilobyte        whole
    a lazy list of strings     length
    a numpy array              type and shape                   whole to 256 KiB, else 4 x 1 KiB
    long bytes                 size and first kilobyte          likewise
    a tensor                   type and shape                   its storage's checksum
    a part of a storage        type and shape                   as an array, unless large with gaps
"""

from collections.abc import Callable
from marshal import dumps
from typing import Any

from xxhash import xxh3_64_intdigest

from exporter.formats.torch import limits
from exporter.formats.torch.values import (
    ATOMS,
    LazyList,
    Placeholder,
    UnwrappedDict,
    UnwrappedList,
)

# The last version of marshal whose output does not depend on which objects are identical.
_MARSHAL_VERSION = 2
_PARTS_AT_ONCE = 1000
# Hashing so few plain values again is quicker than remembering their container.
_FEW = 16
_UNWRAPPED = frozenset({UnwrappedDict, UnwrappedList})
_CONTAINERS = frozenset({dict, list, tuple, Placeholder, *_UNWRAPPED})
# The height of a value that leads into a cycle. Its parent leaves its content out, since that
# would depend on where the cycle was entered.
_ENDLESS = -1
# Content hashes are combined as the digits of a number, so that their order counts.
_BASE, _MODULUS = 0x9E3779B1, (1 << 32) - 5

_are_atoms = ATOMS.issuperset


class Digester:
    """Hashes each container once, however often it is shared."""

    def __init__(self) -> None:
        # By id: both hashes, the height, and the value itself so that the id stays taken.
        self._known: dict[int, tuple[int, int, int, Any]] = {}

    def digests(self, value: Any) -> tuple[int, int]:
        """The digest and the bulk digest."""
        try:
            return self._visit(value if type(value) is dict else [value], 0)[:2]
        except RecursionError:
            raise limits.too_deep() from None

    def _visit(self, value: Any, depth: int) -> tuple[int, int, int, Any]:
        if type(value) in _UNWRAPPED:
            value = value.original
        identity, known = id(value), self._known
        if identity in known:
            return known[identity]
        known[identity] = 0, 0, _ENDLESS, value
        if type(value) is dict:
            parts: list[Any] = ["dict", *value, *value.values()]
        elif type(value) is Placeholder:
            parts = ["object", value.name, value.args, value.state]
        else:
            parts = ["list", *value]
        bulk, height = self.flatten(parts, depth)
        if len(parts) <= _PARTS_AT_ONCE:
            digest = xxh3_64_intdigest(dumps(parts, _MARSHAL_VERSION))
        else:
            digest = _hash(parts, 0)
        visited = known[identity] = digest, bulk, height, value
        return visited

    def flatten(self, parts: list[Any], depth: int, bulk: int = 0) -> tuple[int, int]:
        """Replaces what is no plain value by its hash. Gives the bulk digest and the height."""
        height, endless = 0, False
        for position, part in enumerate(parts):
            if type(part) in ATOMS:
                continue
            if depth > limits.NESTING:
                raise limits.too_deep()
            kind = type(part)
            if (kind is dict or kind is list or kind is tuple) and len(part) <= _FEW:
                inner = ["dict", *part, *part.values()] if kind is dict else ["list", *part]
                if _are_atoms(map(type, inner)):
                    parts[position] = (xxh3_64_intdigest(dumps(inner, _MARSHAL_VERSION)),)
                    height = height or 1
                    continue
            if kind not in _CONTAINERS:
                parts[position], inner_bulk = part.signature(), part.content_hash()
            else:
                digest, inner_bulk, below, _ = self._visit(part, depth + 1)
                if below == _ENDLESS:
                    parts[position], endless = (), True
                    continue
                parts[position] = (digest,)
                if below >= height:
                    height = below + 1
            if inner_bulk:
                bulk = (bulk * _BASE + inner_bulk) % _MODULUS
        if height > limits.NESTING:
            raise limits.too_deep()
        return bulk, _ENDLESS if endless else height


class HashedList(LazyList):
    """A list of objects too large to keep. It has the digest that it would have as a plain list."""

    __slots__ = ("_pending", "weight")

    def __init__(self, read: Callable[[int], list[Any]]) -> None:
        super().__init__(read, 0)
        self._pending: list[Any] = ["list"]
        self.weight = 0

    def absorb(self, items: list[Any], stop: int) -> None:
        self.grow(len(items), stop)
        self._content_hash, _ = Digester().flatten(items, 0, self._content_hash)
        self._pending += items
        whole = len(self._pending) // _PARTS_AT_ONCE * _PARTS_AT_ONCE
        self._head_hash = _hash(self._pending[:whole], self._head_hash)
        del self._pending[:whole]

    def signature(self) -> tuple[Any, ...]:
        return (_hash(self._pending, self._head_hash),)


def _hash(parts: list[Any], digest: int) -> int:
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        packed = dumps(parts[start : start + _PARTS_AT_ONCE], _MARSHAL_VERSION)
        digest = xxh3_64_intdigest(packed, digest)
    return digest
