"""A hash of a sample's values, whatever it shares with other samples and wherever it lies."""

import marshal
from typing import Any

import xxhash

from exporter.containers.torch import limits
from exporter.containers.torch.values import ATOMS, Lazy, Placeholder

# The last version of marshal whose output does not depend on which objects are identical.
_MARSHAL_VERSION = 2
_PARTS_AT_ONCE = 1000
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
        if (known := self._known.get(id(value))) is not None:
            return known
        if depth > limits.NESTING:
            raise limits.too_deep()
        self._known[id(value)] = 0, _ENDLESS, value
        parts = _parts(value)
        height, endless = 0, False
        for position, part in enumerate(parts):
            if type(part) in ATOMS:
                continue
            if isinstance(part, Lazy):
                parts[position] = part.signature()
                continue
            digest, below, _ = self._visit(part, depth + 1)
            if below == _ENDLESS:
                parts[position], endless = (), True
            else:
                parts[position], height = (digest,), max(height, below + 1)
        if height > limits.NESTING:
            raise limits.too_deep()
        known = self._known[id(value)] = _hash(parts), _ENDLESS if endless else height, value
        return known


def _parts(value: Any) -> list[Any]:
    if type(value) is dict:
        return ["dict", *value, *value.values()]
    if isinstance(value, Placeholder):
        return ["object", value.name, value.args, value.state]
    return ["list", *value]


def _hash(parts: list[Any]) -> int:
    digest = 0
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        packed = marshal.dumps(parts[start : start + _PARTS_AT_ONCE], _MARSHAL_VERSION)
        digest = xxhash.xxh3_64_intdigest(packed, digest)
    return digest
