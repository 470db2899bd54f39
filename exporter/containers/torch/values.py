"""What the reader hands out beside plain Python values."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash
from numpy.typing import NDArray

from exporter.containers.torch import limits
from exporter.containers.torch.source import Entry
from exporter.errors import Unreadable

LONGEST_PLAIN_TEXT = 4096
HEAD_BYTES = 2048
HEAD_CHARACTERS = 500

ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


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
    """A long list of numbers or short strings, whose batches lie from `start` to `stop`."""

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


class _LazyString(Lazy):
    __slots__ = ("_entry", "_hash", "_head", "_start", "size")

    def __init__(self, entry: Entry, start: int, size: int, head: bytes, hashed: int = 0) -> None:
        self._entry = entry
        self._start = start
        self._head = head
        self._hash = hashed
        self.size = size

    def signature(self) -> tuple[Any, ...]:
        return "string", self.size, self._hash or xxhash.xxh3_64_intdigest(self._head)

    def _stored(self) -> bytes:
        limits.check_loadable(self.size)
        with self._entry.source.unchanged():
            return b"".join(self._entry.chunks(self._start, self._start + self.size))

    def _decoded(self) -> str:
        try:
            return self._stored().decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            raise Unreadable(f"the text at byte {self._start:,} is not UTF-8") from None


class LazyText(_LazyString):
    """A long string. `size` is its length in UTF-8."""

    __slots__ = ()

    @property
    def head(self) -> str:
        return self._head.decode(errors="replace")[:HEAD_CHARACTERS]

    def load(self) -> str:
        return self._decoded()

    def as_latin1(self) -> "LazyBytes":
        return _Latin1Bytes(self._entry, self._start, self.size, self._head)

    def __repr__(self) -> str:
        return f"<text of {self.size:,} bytes>"


class LazyBytes(_LazyString):
    """A long byte string, such as an image. `size` is the room it takes in the file."""

    __slots__ = ()

    def load(self) -> bytes:
        return self._stored()

    def __repr__(self) -> str:
        return "<bytes>"


class _Latin1Bytes(LazyBytes):
    """Protocol 2 has no opcode for bytes, and writes them as text."""

    __slots__ = ()

    def load(self) -> bytes:
        try:
            return self._decoded().encode("latin-1")
        except UnicodeEncodeError:
            raise Unreadable(f"the bytes at byte {self._start:,} are damaged") from None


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
