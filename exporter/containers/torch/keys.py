"""Dict keys that are safe to hash."""

from typing import Any

from exporter.containers.torch import limits
from exporter.containers.torch.values import ATOMS, LazyBytes, LazyText, Placeholder


def safe_key(key: Any) -> Any:
    """Hashing a tuple recurses without a check, so a deep one would overflow the C stack."""
    if isinstance(key, LazyText | LazyBytes):
        return key.load()
    pending = [key]
    for _ in range(limits.KEY_PARTS):
        part = pending.pop()
        if type(part) is tuple and len(part) < limits.KEY_PARTS:
            pending.extend(part)
        elif type(part) not in ATOMS and not isinstance(part, Placeholder):
            break
        if not pending:
            return key
    return Placeholder("key", (key,))
