"""What the reader hands out beside plain Python values, and how to load or show all of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from exporter.errors import Unreadable
from exporter.formats.torch import limits

ATOMS = frozenset({str, int, float, bool, bytes, type(None)})

String = TypeVar("String", str, bytes)

SHOWN_VALUES = 100_000
SHOWN_CHARACTERS = 64 * limits.MIB
SHOWN_LIST_WEIGHT = 32 * limits.MIB
SHOWN_DEPTH = 64
SHOWN_ARRAY_ITEMS = 64
SHOWN_ARGUMENT_CHARACTERS = 80
LEFT_OUT = "<left out>"

_WIDEST_JSON_INTEGER = 64


def no_hash() -> int:
    return 0


class _RecordItems(NamedTuple):
    fields: Any
    offset: int
    length: int
    digest: int


class Record(_RecordItems):
    """One sample. Samples can share what is in `fields`, so treat it as read-only."""

    bulk_digest: int = 0
    """32 bits for the content of the lists and arrays that `digest` leaves out, or 0 for none."""


class Placeholder:
    """A class or function that the file names, or the call of one. It is only ever data."""

    __slots__ = ("args", "called", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = (), *, called: bool = True) -> None:
        self.name = name
        self.args = args
        self.called = called
        self.state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


class UnwrappedDict(dict[Any, Any]):
    """The content of a `UserDict`. The digest is still that of the object which the file has."""

    original: Placeholder


class UnwrappedList(list[Any]):
    """The same for a `UserList`."""

    original: Placeholder


class Lazy(ABC):
    """Bulk that was stepped over. It can be loaded for as long as its file is open."""

    __slots__ = ()

    @abstractmethod
    def load(self) -> Any: ...

    @abstractmethod
    def signature(self) -> tuple[Any, ...]:
        """What stands for the value in a digest."""

    @abstractmethod
    def content_hash(self) -> int:
        """A hash of content that the signature does not cover, or 0."""


class LazyList(Lazy):
    """A long list, usually of numbers or short strings, whose last batch ends at offset `stop`."""

    __slots__ = (
        "_content_hash",
        "_has_non_zero",
        "_head_hash",
        "_read",
        "length",
        "read_numbers",
        "stop",
    )

    weight = 0
    """The memory that loading takes, reckoned only where the items are more than plain values."""

    def __init__(
        self,
        read: Callable[[int], list[Any]],
        head_hash: int,
        content_hash: int = 0,
        has_non_zero: bool = False,
    ) -> None:
        self._read = read
        self._head_hash = head_hash
        self._content_hash = content_hash
        self._has_non_zero = has_non_zero
        self.read_numbers: Callable[[int], NDArray[np.float64] | None] | None = None
        self.length = 0
        self.stop = 0

    def grow(self, count: int, stop: int) -> None:
        self.length += count
        self.stop = stop

    def load(self) -> list[Any]:
        return self._read(self.stop)

    def as_array(self) -> Any:
        """The same items, and for the usual masks and log-probabilities far quicker."""
        numbers = self.read_numbers(self.stop) if self.read_numbers else None
        return self.load() if numbers is None else numbers

    def signature(self) -> tuple[Any, ...]:
        return "list", self.length, self._head_hash

    def content_hash(self) -> int:
        return self._content_hash

    def any(self) -> bool:
        """Whether an item is true. The usual loss mask shows that without being loaded."""
        return self._has_non_zero or any(self.load())

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"<list of {self.length:,}>"


class _LazyString(Lazy, Generic[String]):
    """`head` is how it starts, and `size` the room that it takes in the file."""

    __slots__ = ("_read", "content_hasher", "hashed", "head", "size")

    def __init__(
        self,
        read: Callable[[], String],
        head: String,
        size: int,
        hashed: int,
        content_hasher: Callable[[], int] = no_hash,
    ) -> None:
        self.content_hasher = content_hasher
        self._read: Callable[[], String] = read
        self.head: String = head
        self.size = size
        self.hashed = hashed

    def load(self) -> String:
        return self._read()

    def signature(self) -> tuple[Any, ...]:
        return type(self.head).__name__, self.size, self.hashed

    def content_hash(self) -> int:
        return self.content_hasher()


class LazyText(_LazyString[str]):
    """A string of more than 4,096 characters."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<text of {self.size:,} bytes>"


class LazyBytes(_LazyString[bytes]):
    """A long byte string, such as an image."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<bytes>"


class LazyArray(Lazy):
    """A numpy array or a tensor. bfloat16 loads as float32."""

    __slots__ = ("_content_hasher", "_read", "dtype", "shape")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: str,
        read: Callable[[], NDArray[Any]],
        content_hasher: Callable[[], int] = no_hash,
    ) -> None:
        self._content_hasher = content_hasher
        self.shape = shape
        self.dtype = dtype
        self._read = read

    def load(self) -> NDArray[Any]:
        try:
            return self._read()
        except (ValueError, OverflowError) as error:
            raise Unreadable(f"an array does not fit its shape: {error}") from None

    def signature(self) -> tuple[Any, ...]:
        return "array", self.dtype, self.shape

    def content_hash(self) -> int:
        return self._content_hasher()

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {list(self.shape)}>"


def plain(value: Any) -> Any:
    """A rendering of bounded size that any JSON encoder accepts."""
    return Rendering().of(value)


class Rendering:
    """Renders values as `plain` does, within one budget for them all."""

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
            case LazyList() if (
                len(value) <= self._values_left and value.weight <= SHOWN_LIST_WEIGHT
            ):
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
