"""Loads all that the `.pt` reader left in the file, for comparing it with what was saved."""

from typing import Any

from exporter.formats.torch import limits
from exporter.formats.torch.values import Lazy, LazyList, LazyText, Placeholder


def materialise(value: Any) -> Any:
    """A copy with every `Lazy` loaded. What was shared stays shared, cycles included."""
    try:
        return _materialise(value, {})
    except RecursionError:
        raise limits.too_deep() from None


def _materialise(value: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    if not isinstance(value, dict | list | tuple | Lazy | Placeholder):
        return value
    if id(value) in copies:
        return copies[id(value)][0]

    def keep(copy: Any) -> Any:
        # The original is kept too, so that its id is not given to another object.
        return copies.setdefault(id(value), (copy, value))[0]

    if isinstance(value, dict):
        copy = keep({})
        for key, item in value.items():
            copy[key.load() if isinstance(key, LazyText) else key] = _materialise(item, copies)
    elif isinstance(value, list | LazyList):
        copy = keep([])
        for item in value.load() if isinstance(value, LazyList) else value:
            copy.append(_materialise(item, copies))
    elif isinstance(value, Placeholder):
        copy = keep(Placeholder(value.name, called=value.called))
        copy.args = _materialise(value.args, copies)
        copy.state = _materialise(value.state, copies)
    elif isinstance(value, tuple):
        copy = keep(tuple([_materialise(item, copies) for item in value]))
    else:
        copy = keep(value.load())
    return copy
