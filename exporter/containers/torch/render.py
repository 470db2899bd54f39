"""Turns what the reader hands out into whole values, or into something to show."""

import math
from typing import Any

import numpy as np

from exporter.containers.torch import limits
from exporter.containers.torch.values import Lazy, LazyArray, LazyList, LazyText, Placeholder

SHOWN_VALUES = 100_000
SHOWN_CHARACTERS = 64 * limits.MIB
SHOWN_DEPTH = 64
SHOWN_ARRAY_ITEMS = 64
SHOWN_ARGUMENT_CHARACTERS = 80
LEFT_OUT = "<left out>"

_WIDEST_JSON_INTEGER = 64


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


def plain(value: Any) -> Any:
    """A rendering of bounded size that any JSON encoder accepts."""
    return _Rendering().of(value)


class _Rendering:
    def __init__(self) -> None:
        self._values_left = SHOWN_VALUES
        self._characters_left = SHOWN_CHARACTERS
        self._ancestors: set[int] = set()

    def of(self, value: Any) -> Any:
        self._values_left -= 1
        match value:
            case None | bool():
                return value
            case int():
                return (
                    value if value.bit_length() < _WIDEST_JSON_INTEGER else self._text(str(value))
                )
            case float():
                return value if math.isfinite(value) else None
            case str():
                return self._text(value)
            case LazyText():
                fits = value.size <= self._characters_left
                return self._text(value.load() if fits else f"{value.head} {LEFT_OUT}")
            case bytes():
                return f"<{len(value):,} bytes>"
            case dict() | list() | tuple():
                return self._container(value, value)
            case LazyList() if len(value) <= self._values_left:
                return self._container(value, value.load())
            case LazyArray() | np.ndarray() if _is_small(value.shape) and self._characters_left > 0:
                return self.of((value.load() if isinstance(value, Lazy) else value).tolist())
            case np.ndarray():
                return f"<{value.dtype} array of shape {list(value.shape)}>"
            case Placeholder():
                return self._text(_describe(value))
        return self._text(repr(value))

    def _text(self, text: str) -> str:
        if self._characters_left < 0:
            return LEFT_OUT
        self._characters_left -= len(text)
        if text.isascii():
            return text
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _container(self, identity: Any, items: Any) -> Any:
        if id(identity) in self._ancestors:
            return "<cycle>"
        if len(self._ancestors) >= SHOWN_DEPTH:
            return LEFT_OUT
        self._ancestors.add(id(identity))
        shown = self._mapping(items) if isinstance(items, dict) else self._sequence(items)
        self._ancestors.remove(id(identity))
        return shown

    def _mapping(self, mapping: dict[Any, Any]) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        for key, item in mapping.items():
            if self._values_left <= 0:
                shown[LEFT_OUT] = LEFT_OUT
                break
            name = self._text(key if isinstance(key, str) else repr(key))
            if name in shown:  # As with 1 and "1".
                name = f"{name} ({len(shown) + 1})"
            shown[name] = self.of(item)
        return shown

    def _sequence(self, items: Any) -> list[Any]:
        shown = []
        for item in items:
            if self._values_left <= 0:
                shown.append(LEFT_OUT)
                break
            shown.append(self.of(item))
        return shown


def _is_small(shape: tuple[int, ...]) -> bool:
    # An empty array can still be a great many empty rows.
    return math.prod(size or 1 for size in shape) <= SHOWN_ARRAY_ITEMS


def _describe(placeholder: Placeholder) -> str:
    """Its name, with its arguments where they say something, as for a path or an exception."""
    args = placeholder.args
    if not 0 < len(args) <= 8 or not all(isinstance(arg, str | int | float) for arg in args):
        return repr(placeholder)
    return f"<{placeholder.name}({', '.join(map(repr, args))[:SHOWN_ARGUMENT_CHARACTERS]})>"
