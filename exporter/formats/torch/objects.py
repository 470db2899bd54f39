"""What stands in for the objects of a pickle: long strings, arrays, tensors and other calls.

A name that the file gives is only ever compared, never imported or called. A pickle does not say
what kind of class it names, so this goes by shape. A class that is called with one string or number
is an enum, unless it is an exception or of the standard library. An object whose only attribute is
a dict or list named `data` is a UserDict or UserList. An empty instance of an unknown subclass
stays a placeholder, as does a frozen and slotted dataclass, whose fields have no names there.
"""

import math
import re
import sys
import zlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from exporter.errors import Unreadable
from exporter.formats.torch import limits
from exporter.formats.torch.archive import Archive, Entry, Window
from exporter.formats.torch.values import (
    LazyArray,
    LazyBytes,
    LazyList,
    LazyText,
    Placeholder,
    UnwrappedDict,
    UnwrappedList,
    no_hash,
)

ENCODE = "_codecs.encode"
LONGEST_PLAIN = 4096
HEAD_BYTES = 1024

_HASHED_WHOLE_BYTES = 256 * 1024
_PIECES = 4
_WIDEST_CHARACTER = 4
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_OLD_MODULES = {"__builtin__.": "builtins.", "numpy.core.": "numpy._core."}
# numpy parses far more than this, and none of the rest should be reachable from a file.
_PLAIN_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|[US][1-9][0-9]{0,6}")
_MOST_TENSOR_ARGUMENTS = 8
_TENSOR_DTYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    # Newer types have no storage class, and are named beside an untyped storage.
    "torch.uint16": "uint16",
    "torch.uint32": "uint32",
    "torch.uint64": "uint64",
}


def named(name: str) -> Placeholder:
    if len(name) > limits.NAME_BYTES:
        raise ValueError(f"a class name is longer than {limits.NAME_BYTES} bytes")
    for old, new in _OLD_MODULES.items():
        if name.startswith(old):
            name = new + name.removeprefix(old)
    return Placeholder(name, called=False)


def name_of(callee: Any) -> str:
    return callee.name if isinstance(callee, Placeholder) else "object"


def call(callee: Any, args: tuple[Any, ...], archive: Archive) -> Any:
    name = name_of(callee)
    match name, args:
        case "_codecs.encode", (str() | LazyText() as text, "latin1"):
            return _as_latin1(text)
        case "numpy._core.multiarray.scalar", (dtype, content):
            return _scalar(dtype, content)
        case "numpy._core.numeric._frombuffer", (content, dtype, shape, "C" | "F" as order):
            return _array(shape, dtype, order == "F", content)
        case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3", _:
            return _tensor(archive, args)
        case "torch._utils._rebuild_parameter" | "torch.Size", (value, *_):
            return value
        case "collections.OrderedDict" | "collections.defaultdict", _:
            return {}
        case "collections.deque", () | ((), _):
            return []
        case "collections.Counter", (dict(counts),):
            return counts
        case "builtins.set" | "builtins.frozenset", (list() | LazyList() as members,):
            return members
        case "builtins.bytes" | "builtins.bytearray", ():
            return b""
        case "builtins.bytearray", (bytes() | LazyBytes() as content,):
            return content
        case "builtins.getattr", (Placeholder(called=False) as owner, str(attribute)):
            # Some Python versions pickle an enum member by name, which leaves no value to give.
            return attribute if attribute.isupper() else named(f"{owner.name}.{attribute}")
        case _, (str() | int() | float() as value,) if _may_be_enum(name):
            return value
    return Placeholder(name, args)


def with_state(target: Any, state: Any) -> Any:
    """`target` after BUILD. The attributes of a dict or list subclass are dropped."""
    if not isinstance(target, Placeholder):
        return target
    match target.name, state:
        case "numpy._core.multiarray._reconstruct", (_, shape, dtype, fortran_order, content):
            return _array(shape, dtype, fortran_order is True, content)
    target.state = state
    # A subclass of UserDict or UserList can have any name, so it is known by its one attribute.
    if not (target.called and type(state) is dict and len(state) == 1):
        return target
    data: Any = state.get("data")
    if type(data) not in (dict, list):
        return target
    unwrapped = UnwrappedDict(data) if type(data) is dict else UnwrappedList(data)
    unwrapped.original = target
    return unwrapped


def as_row(sample: Any) -> Any:
    """A sample or its metadata can be an object, such as a dataclass. Its attributes are a dict."""
    row = sample if type(sample) is dict else _attributes(sample)
    if type(row) is dict and isinstance(row.get("metadata"), Placeholder | UnwrappedDict):
        return row | {"metadata": _attributes(row["metadata"])}
    return row


def _attributes(value: Any) -> Any:
    match value:
        case UnwrappedDict():
            return dict(value)
        # The state of a pydantic model, of a plain object, and of an object with slots.
        case Placeholder(state={"__dict__": dict(found)} | dict(found) | (None, dict(found))):
            return found
    return value


def _may_be_enum(name: str) -> bool:
    """A member is pickled as its class called with its value; the file says no more than that."""
    class_name = name.rpartition(".")[2].lstrip("_")
    return (
        class_name[:1].isupper()
        and not class_name.endswith(("Error", "Exception"))
        and name.partition(".")[0] not in sys.stdlib_module_names
    )


class _DecodedText(LazyText):
    """Made from bytes, and never made into bytes again: such a chain could be of any depth."""

    __slots__ = ()


def read_text(window: Window, start: int, size: int, *, is_bulk: bool) -> str | LazyText:
    """Text is hashed whole for the digest, unless it only carries an array or an image."""
    if size <= LONGEST_PLAIN * _WIDEST_CHARACTER:
        stored = window.take(start, size)
        if _is_short(stored):
            return stored.decode("utf-8", "surrogatepass")
    head = window.take(start, HEAD_BYTES)
    hashed = xxhash.xxh3_64_intdigest(head) if is_bulk else _hash(window, start, size)
    read = partial(_decode, partial(_load, window.entry, start, size), "utf-8")
    hasher = partial(_hash_of_pieces, window.entry, start, size) if is_bulk else no_hash
    return LazyText(read, head.decode(errors="ignore"), size, hashed, hasher)


def read_bytes(window: Window, start: int, size: int) -> bytes | LazyBytes:
    if size <= LONGEST_PLAIN:
        return window.take(start, size)
    head = window.take(start, HEAD_BYTES)
    read = partial(_load, window.entry, start, size)
    hasher = partial(_hash_of_pieces, window.entry, start, size)
    return LazyBytes(read, head, size, xxhash.xxh3_64_intdigest(head), hasher)


def _as_latin1(text: str | LazyText) -> bytes | LazyBytes:
    """Protocol 2 has no opcode for bytes, and writes them as text."""
    if isinstance(text, str):
        return text.encode("latin-1")
    if isinstance(text, _DecodedText):
        raise ValueError("it encodes a numpy string")

    def read() -> bytes:
        try:
            return text.load().encode("latin-1")
        except UnicodeEncodeError:
            raise Unreadable("a long byte string is damaged") from None

    return LazyBytes(read, text.head.encode("latin-1"), text.size, text.hashed, text.content_hasher)


def _as_text(stored: bytes | LazyBytes, codec: str) -> str | LazyText:
    if isinstance(stored, bytes):
        return stored.decode(codec, "surrogatepass")
    read = partial(_decode, stored.load, codec)
    head = stored.head.decode(codec, "ignore")
    return _DecodedText(read, head, stored.size, stored.hashed, stored.content_hasher)


def _is_short(utf8: bytes) -> bool:
    if utf8.isascii():
        return len(utf8) <= LONGEST_PLAIN
    return len(utf8.translate(None, _CONTINUATION_BYTES)) <= LONGEST_PLAIN


def _hash(window: Window, start: int, size: int) -> int:
    digest = xxhash.xxh3_64()
    stop = start + size
    while start < stop:
        at = window.cover(start, 1)
        part = window.view[at : at + stop - start]
        digest.update(part)
        start += len(part)
    return digest.intdigest()


def _hash_of_pieces(entry: Entry, start: int, size: int) -> int:
    """Small content is hashed whole. Of large content, pieces that include both ends stand in."""
    if size <= _HASHED_WHOLE_BYTES:
        return xxhash.xxh3_64_intdigest(entry.read(start, size))
    offsets = (start + (size - HEAD_BYTES) * n // (_PIECES - 1) for n in range(_PIECES))
    return xxhash.xxh3_64_intdigest(b"".join(entry.read(at, HEAD_BYTES) for at in offsets))


def _load(entry: Entry, start: int, size: int) -> bytes:
    limits.check_loadable(size)
    with entry.source.unchanged():
        return b"".join(entry.chunks(start, start + size))


def _decode(read: Callable[[], bytes], codec: str) -> str:
    try:
        return read().decode(codec, "surrogatepass")
    except UnicodeDecodeError:
        raise Unreadable(f"a long text is not valid {codec}") from None


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not (
        isinstance(shape, tuple)
        and len(shape) <= limits.DIMENSIONS
        and all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    ):
        raise ValueError("an array has no valid shape")
    return shape


def _scalar(description: Any, content: Any) -> Any:
    if content == b"" and _code(description) in ("U0", "S0"):
        return "" if _code(description) == "U0" else b""
    dtype = _dtype(description)
    if dtype is None or not isinstance(content, bytes | LazyBytes):
        return Placeholder("numpy.generic", (description, content))
    if dtype.kind == "U":
        return _as_text(content, "utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
    return content if dtype.kind == "S" else np.frombuffer(_short(content), dtype).item()


def _array(shape: Any, description: Any, fortran_order: bool, content: Any) -> Any:
    shape = _checked_shape(shape)
    if isinstance(content, list | LazyList) and len(shape) == 1:
        return content  # An array of objects.
    dtype = _dtype(description)
    if dtype is None or not isinstance(content, bytes | LazyBytes):
        return Placeholder("numpy.ndarray", (shape, description, content))
    if not shape:
        value = _scalar(description, content)
        return value.rstrip("\0") if isinstance(value, str) else value  # Arrays pad their text.

    def read() -> "NDArray[Any]":  # Unquoted, it would be evaluated for every array.
        limits.check_loadable(math.prod(shape) * dtype.itemsize)
        stored = content.load() if isinstance(content, LazyBytes) else content
        flat = np.frombuffer(stored, dtype)
        if dtype.kind == "U" and np.any(flat.view(dtype.str[0] + "u4") > 0x10FFFF):
            raise ValueError("its text is not Unicode")
        return flat.reshape(shape, order="F" if fortran_order else "C")

    if isinstance(content, LazyBytes):
        return LazyArray(shape, _name_of_dtype(dtype), read, content.content_hasher)
    return LazyArray(shape, _name_of_dtype(dtype), read, partial(xxhash.xxh3_64_intdigest, content))


@lru_cache(maxsize=64)
def _name_of_dtype(dtype: np.dtype[Any]) -> str:
    return dtype.name  # numpy works this out in Python, each time.


def _short(content: bytes | LazyBytes) -> bytes:
    if isinstance(content, LazyBytes):
        raise ValueError("a numpy number is too long")
    return content


def _code(description: Any) -> str:
    match description:
        case Placeholder(name="numpy.dtype", args=(str(code), *_)):
            return code
    return ""


def _dtype(description: Any) -> np.dtype[Any] | None:
    code = _code(description)
    if not _PLAIN_DTYPE.fullmatch(code):
        return None
    match description.state:
        case (_, ">", *_):
            return np.dtype(">" + code)
    return np.dtype("<" + code)


def _tensor(archive: Archive, args: tuple[Any, ...]) -> Any:
    """What `torch._utils._rebuild_tensor_v2` or `_v3` would make of `args`."""
    match args[:_MOST_TENSOR_ARGUMENTS]:
        case (
            Placeholder(args=(("storage", Placeholder(name=kind), str(key), *_),)),
            int(offset),
            shape,
            strides,
            *rest,
        ):
            shape, strides = _checked_shape(shape), _checked_shape(strides)
        case _:
            raise ValueError("a tensor has no storage")
    if offset < 0 or len(strides) != len(shape):
        raise ValueError("a tensor has no valid layout")
    if len(rest) > 2 and isinstance(rest[2], Placeholder):
        kind = rest[2].name
    dtype = _TENSOR_DTYPES.get(kind)
    # Flags such as "negated" come in a dict, and change what the stored numbers mean.
    if dtype is None or any(isinstance(flags, dict) and flags for flags in rest[2:]):
        return Placeholder("torch.Tensor", (kind, shape))
    view = _TensorView(archive, f"data/{key}", dtype, offset, shape, strides)
    return LazyArray(shape, dtype, view.read, view.content_hash) if shape else view.read().item()


class _TensorView(NamedTuple):
    """A strided view of a storage, which lies beside the pickle in the zip."""

    archive: Archive
    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        stored, count, reach = self._extent()
        if count == 0:
            values = np.empty(self.shape, stored)
        else:
            width = stored.itemsize
            limits.check_loadable(max(count, reach) * width)
            with self.archive.source.unchanged():
                storage = self.archive.entry(self.storage)
                data = b"".join(storage.chunks(self.offset * width, (self.offset + reach) * width))
                ordered = stored.newbyteorder(">" if self.archive.big_endian else "<")
            view = np.ndarray(self.shape, ordered, data, strides=[n * width for n in self.strides])
            values = view.astype(stored, order="C")
        if self.dtype == "bfloat16":  # The upper half of a float32.
            return np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return values

    def content_hash(self) -> int:
        """A storage may be shared with other samples, whose part of it must not count."""
        stored, count, reach = self._extent()
        start, size = self.offset * stored.itemsize, reach * stored.itemsize
        try:
            if count == 0 or (count < reach and size > _HASHED_WHOLE_BYTES):
                return 0
            if count < reach:
                return xxhash.xxh3_64_intdigest(self.read().tobytes())
            storage = self.archive.entry(self.storage)
            if size == storage.size and storage.crc:
                return storage.crc
            if size <= _HASHED_WHOLE_BYTES:  # As if it had a storage of its own.
                return zlib.crc32(storage.read(start, size))
            return _hash_of_pieces(storage, start, size)
        except (Unreadable, ValueError, OverflowError):  # Loading the tensor will report it.
            return 0

    def _extent(self) -> tuple[np.dtype[Any], int, int]:
        """The stored type, the number of items, and how many items of the storage they span."""
        steps = zip(self.shape, self.strides, strict=True)
        reach = 1 + sum((size - 1) * stride for size, stride in steps)
        stored = np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype)
        return stored, math.prod(self.shape), reach
