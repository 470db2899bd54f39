"""numpy's arrays and scalars, from the parts that they are pickled as."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.containers.torch import limits, strings
from exporter.containers.torch.values import LazyArray, LazyBytes, LazyList, Placeholder

# numpy parses far more than this, and none of the rest should be reachable from a file.
_PLAIN_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|[US][1-9][0-9]{0,6}")


def checked_shape(shape: Any) -> tuple[int, ...]:
    if not (
        isinstance(shape, tuple)
        and len(shape) <= limits.DIMENSIONS
        and all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    ):
        raise ValueError("an array has no valid shape")
    return shape


def scalar(description: Any, content: Any) -> Any:
    if content == b"" and _code(description) in ("U0", "S0"):
        return "" if _code(description) == "U0" else b""
    dtype = _dtype(description)
    if dtype is None or not isinstance(content, bytes | LazyBytes):
        return Placeholder("numpy.generic", (description, content))
    if dtype.kind == "U":
        return strings.as_text(content, "utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
    return content if dtype.kind == "S" else np.frombuffer(_short(content), dtype).item()


def array(shape: Any, description: Any, fortran_order: bool, content: Any) -> Any:
    shape = checked_shape(shape)
    if isinstance(content, list | LazyList) and len(shape) == 1:
        return content  # An array of objects.
    dtype = _dtype(description)
    if dtype is None or not isinstance(content, bytes | LazyBytes):
        return Placeholder("numpy.ndarray", (shape, description, content))
    if not shape:
        value = scalar(description, content)
        return value.rstrip("\0") if isinstance(value, str) else value  # Arrays pad their text.

    def read() -> NDArray[Any]:
        limits.check_loadable(math.prod(shape) * dtype.itemsize)
        stored = content.load() if isinstance(content, LazyBytes) else content
        flat = np.frombuffer(stored, dtype)
        if dtype.kind == "U" and np.any(flat.view(dtype.str[0] + "u4") > 0x10FFFF):
            raise ValueError("its text is not Unicode")
        return flat.reshape(shape, order="F" if fortran_order else "C")

    return LazyArray(shape, dtype.name, read)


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
