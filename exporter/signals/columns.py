"""Reads one field from many rows at once, which is several times faster than row by row."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.formats.format import Row
from exporter.signals.table import MISSING, Coded
from exporter.trainers.layout import Derived, Source, child

T = TypeVar("T")
Choice = tuple[Source, Callable[[Any], T | None]]
"""Where a value may be, and the function that converts it or else gives None."""

_NO_ROW: Row = {}
_LONG_TEXT = 256
# Only these are safe as keys together: True equals 1, and lists have no hash.
_KEY_TYPES = frozenset({str, int, type(None)})


class Columns:
    """Rows, and the values that a source has in them."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.keys: set[Any] = set().union(*rows)
        self._nested: dict[str, Columns] = {}
        self._raw: dict[Source, list[Any] | None] = {}
        self._types: dict[Source, set[type]] = {}

    def nested(self, key: str) -> "Columns":
        if key not in self._nested:
            values = self.raw(key) or [None] * len(self.rows)
            if self.types(key) != {dict}:
                values = [value if isinstance(value, dict) else _NO_ROW for value in values]
            self._nested[key] = Columns(values)
        return self._nested[key]

    def raw(self, source: Source) -> list[Any] | None:
        """The values as they stand, or None if no row can have one. Do not change the list."""
        if (needed := _keys_for(source)) and self.keys.isdisjoint(needed):
            return None
        if source not in self._raw:
            self._raw[source] = self._read(source)
        return self._raw[source]

    def types(self, source: Source) -> set[type]:
        if source not in self._types:
            self._types[source] = set(map(type, self.raw(source) or ()))
        return self._types[source]

    def _read(self, source: Source) -> list[Any] | None:
        if not isinstance(source, str):
            applies = not isinstance(source, Derived) or any(map(self.raw, source.paths))
            return list(map(source, self.rows)) if applies else None
        if source in self.keys:
            return list(map(dict.get, self.rows, repeat(source)))
        first, _, rest = source.partition(".")
        if not rest.partition(".")[0].removeprefix("-").isdecimal():
            return self.nested(first).raw(rest)
        values = self.raw(first) or []
        for key in rest.split("."):
            values = [child(value, key) for value in values]
        return values

    def first(self, choices: Iterable[Choice[T]]) -> list[T | None] | None:
        """For each row, the first source whose value its function accepts. None if no row can."""
        found: list[T | None] | None = None
        for source, accept in choices:
            if (values := self.raw(source)) is None:
                continue
            if found is not None:
                pairs = zip(found, values, strict=True)
                found = [accept(new) if old is None else old for old, new in pairs]
            elif self._are_keys(source, values):
                results = {value: accept(value) for value in set(values)}
                found = list(map(results.__getitem__, values))
            else:
                found = list(map(accept, values))
            if None not in found:
                break
        return found

    def each(self, sources: Iterable[Source], accept: Callable[[Any], T | None]) -> list[T | None]:
        return self.first(zip(sources, repeat(accept))) or [None] * len(self.rows)

    def coded(self, choices: Iterable[Choice[Any]]) -> Coded:
        """The same as `first`. Mostly one source has all values, and few need converting."""
        rest = iter(choices)
        for source, accept in rest:
            if (values := self.raw(source)) is None:
                continue
            if self._are_keys(source, values):
                written = Coded.of(values)
                if None not in (names := list(map(accept, written.names))):
                    return written.renamed(names)
            return Coded.of(self.first([(source, accept), *rest]) or ())
        return Coded.blank(len(self.rows))

    def of_one_type(self, sources: Iterable[Source], kind: type) -> list[Any] | None:
        """The first source that any row has, if all its values have exactly this type."""
        for source in sources:
            if (values := self.raw(source)) is not None:
                return values if self.types(source) <= {kind} else None
        return None

    def integers(
        self, sources: Sequence[Source], accept: Callable[[Any], int | None]
    ) -> NDArray[np.int64]:
        """MISSING where there is none. `accept` must take all counts as they are."""
        if (counts := self.counts(sources)) is not None:
            return counts
        if (found := self.first(zip(sources, repeat(accept)))) is None:
            return np.full(len(self.rows), MISSING)
        return np.array([MISSING if value is None else value for value in found], np.int64)

    def counts(self, sources: Iterable[Source]) -> NDArray[np.int64] | None:
        """The first source that any row has, if all its values are whole numbers from 0 up."""
        if not (values := next(filter(None, map(self.raw, sources)), None)):
            return None
        try:
            packed = struct.pack(f"<{len(values)}q", *msgspec.convert(values, list[int]))
        except (msgspec.ValidationError, UnicodeEncodeError, struct.error):
            return None
        counts = np.frombuffer(bytearray(packed), "<i8")
        return None if np.count_nonzero(counts < 0) else counts

    def _are_keys(self, source: Source, values: list[Any]) -> bool:
        # Looking up a long text costs more than converting it again.
        is_long = bool(values) and type(values[0]) is str and len(values[0]) > _LONG_TEXT
        return not is_long and self.types(source) <= _KEY_TYPES


@lru_cache(maxsize=4096)
def _keys_for(source: Source) -> frozenset[str]:
    """A row needs one of these to have a value. There are none for a function of any row."""
    paths = [source] if isinstance(source, str) else getattr(source, "paths", ())
    return frozenset(key for path in paths for key in (path, path.partition(".")[0]))
