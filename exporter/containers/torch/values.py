"""What the reader hands out beside plain Python values."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from exporter.errors import Unreadable

ATOMS = frozenset({str, int, float, bool, bytes, type(None)})

String = TypeVar("String", str, bytes)


class Record(NamedTuple):
    """One sample. Samples can share what is in `fields`, so treat it as read-only."""

    fields: Any
    offset: int
    length: int
    digest: int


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


class Lazy(ABC):
    """Bulk that was stepped over. It can be loaded for as long as its file is open."""

    __slots__ = ()

    @abstractmethod
    def load(self) -> Any: ...

    @abstractmethod
    def signature(self) -> tuple[Any, ...]:
        """What stands for the value in a digest."""


class LazyList(Lazy):
    """A long list of numbers or short strings, whose last batch ends at offset `stop`."""

    __slots__ = ("_head_hash", "_read", "length", "stop")

    def __init__(self, read: Callable[[int], list[Any]], head_hash: int) -> None:
        self._read = read
        self._head_hash = head_hash
        self.length = 0
        self.stop = 0

    def grow(self, count: int, stop: int) -> None:
        self.length += count
        self.stop = stop

    def load(self) -> list[Any]:
        return self._read(self.stop)

    def signature(self) -> tuple[Any, ...]:
        return "list", self.length, self._head_hash

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"<list of {self.length:,}>"


class _LazyString(Lazy, Generic[String]):
    """`head` is how it starts, and `size` the room that it takes in the file."""

    __slots__ = ("_read", "hashed", "head", "size")

    def __init__(self, read: Callable[[], String], head: String, size: int, hashed: int) -> None:
        self._read: Callable[[], String] = read
        self.head: String = head
        self.size = size
        self.hashed = hashed

    def load(self) -> String:
        return self._read()

    def signature(self) -> tuple[Any, ...]:
        return type(self.head).__name__, self.size, self.hashed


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

    __slots__ = ("_read", "dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: str, read: Callable[[], NDArray[Any]]):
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

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {list(self.shape)}>"
