"""A hash of a sample's values, whatever it shares with other samples and wherever it lies."""

import marshal
from typing import Any

import xxhash

from exporter.containers.torch import limits
from exporter.containers.torch.values import ATOMS, Placeholder

# The last version of marshal whose output does not depend on which objects are identical.
_MARSHAL_VERSION = 2
_PARTS_AT_ONCE = 1000
_CONTAINERS = frozenset({dict, list, tuple, Placeholder})
# The height of a value that leads into a cycle. Its parent leaves its content out, since that
# would depend on where the cycle was entered.
_ENDLESS = -1


class Digester:
    """Hashes each container once, however often it is shared."""

    def __init__(self) -> None:
        # By id: the hash, the height, and the value itself so that the id stays taken.
        self._known: dict[int, tuple[int, int, Any]] = {}

    def digest(self, value: Any) -> int:
        try:
            return self._visit(value if type(value) is dict else [value], 0)[0]
        except RecursionError:
            raise limits.too_deep() from None

    def _visit(self, value: Any, depth: int) -> tuple[int, int, Any]:
        identity, known = id(value), self._known
        if identity in known:
            return known[identity]
        known[identity] = 0, _ENDLESS, value
        if type(value) is dict:
            parts: list[Any] = ["dict", *value, *value.values()]
        elif type(value) is Placeholder:
            parts = ["object", value.name, value.args, value.state]
        else:
            parts = ["list", *value]
        height, endless = 0, False
        for position, part in enumerate(parts):
            if type(part) in ATOMS:
                continue
            if depth > limits.NESTING:
                raise limits.too_deep()
            if type(part) not in _CONTAINERS:
                parts[position] = part.signature()
                continue
            digest, below, _ = self._visit(part, depth + 1)
            if below == _ENDLESS:
                parts[position], endless = (), True
            else:
                parts[position] = (digest,)
                if below >= height:
                    height = below + 1
        if height > limits.NESTING:
            raise limits.too_deep()
        visited = known[identity] = _hash(parts), _ENDLESS if endless else height, value
        return visited


def _hash(parts: list[Any]) -> int:
    if len(parts) <= _PARTS_AT_ONCE:
        return xxhash.xxh3_64_intdigest(marshal.dumps(parts, _MARSHAL_VERSION))
    digest = 0
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        packed = marshal.dumps(parts[start : start + _PARTS_AT_ONCE], _MARSHAL_VERSION)
        digest = xxhash.xxh3_64_intdigest(packed, digest)
    return digest
