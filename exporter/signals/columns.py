"""Reads one field from many rows at once, which is several times faster than row by row."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from exporter.formats.format import Row
from exporter.signals.table import MISSING
from exporter.trainers.layout import Derived, Source, child

T = TypeVar("T")
_NO_ROW: Row = {}
_LONG_TEXT = 256


class Columns:
    """Rows, and the values that a source has in them."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.keys: set[Any] = set().union(*rows)
        self._nested: dict[str, Columns] = {}
        self._raw: dict[Source, list[Any] | None] = {}

    def under(self, key: str) -> list[Any]:
        return list(map(dict.get, self.rows, repeat(key)))

    def nested(self, key: str) -> "Columns":
        if key not in self._nested:
            values = self.under(key)
            if set(map(type, values)) != {dict}:
                values = [value if isinstance(value, dict) else _NO_ROW for value in values]
            self._nested[key] = Columns(values)
        return self._nested[key]

    def raw(self, source: Source) -> list[Any] | None:
        """The values as they stand, or None if no row can have one. Do not change the list."""
        if source not in self._raw:
            self._raw[source] = self._read(source)
        return self._raw[source]

    def _read(self, source: Source) -> list[Any] | None:
        if not isinstance(source, str):
            if not isinstance(source, Derived):
                return list(map(source, self.rows))
            applies = any(self.raw(path) for path in source.paths)
            return list(map(source.function, self.rows)) if applies else None
        if source in self.keys:
            return self.under(source)
        first, dot, rest = source.partition(".")
        if not dot or first not in self.keys:
            return None
        if not rest.partition(".")[0].removeprefix("-").isdecimal():
            return self.nested(first).raw(rest)
        values = self.under(first)
        for key in rest.split("."):
            values = [child(value, key) for value in values]
        return values

    def first(
        self, choices: Iterable[tuple[Source, Callable[[Any], T | None]]]
    ) -> list[T | None] | None:
        """For each row, the first source whose value its function accepts. None if no row can."""
        found: list[T | None] | None = None
        for source, accept in choices:
            if (values := self.raw(source)) is None:
                continue
            if found is None:
                found = map_distinct(accept, values)
            else:
                pairs = zip(found, values, strict=True)
                found = [accept(new) if old is None else old for old, new in pairs]
            if None not in found:
                break
        return found

    def each(self, sources: Iterable[Source], accept: Callable[[Any], T | None]) -> list[T | None]:
        return self.first([(source, accept) for source in sources]) or [None] * len(self.rows)

    def of_one_type(self, sources: Iterable[Source], *types: type) -> list[Any] | None:
        """The first source that any row has, if all its values have one of these exact types."""
        for source in sources:
            if (values := self.raw(source)) is not None:
                return values if set(map(type, values)) <= set(types) else None
        return None

    def integers(
        self, sources: tuple[Source, ...], accept: Callable[[Any], int | None]
    ) -> NDArray[np.int64]:
        """MISSING where there is none."""
        values = self.of_one_type(sources, int)
        if values and accept(min(values)) is not None and accept(max(values)) is not None:
            return np.array(values, np.int64)
        return np.array([MISSING if v is None else v for v in self.each(sources, accept)], np.int64)


def map_distinct(function: Callable[[Any], T], values: list[Any]) -> list[T]:
    # Looking up a long text costs more than converting it again.
    if values and type(values[0]) is str and len(values[0]) > _LONG_TEXT:
        return list(map(function, values))
    # Only these types are safe as keys together: True equals 1, and lists have no hash.
    if set(map(type, values)) <= {str, int, type(None)}:
        results = {value: function(value) for value in set(values)}
        return list(map(results.__getitem__, values))
    return list(map(function, values))
