"""numpy's arrays and scalars, from the parts that they are pickled as."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.containers.torch import limits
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
    stored = content.load() if isinstance(content, LazyBytes) else content
    if dtype.kind == "U":
        codec = "utf-32-be" if dtype.str.startswith(">") else "utf-32-le"
        return stored.decode(codec, "surrogatepass").rstrip("\0")
    return np.frombuffer(stored, dtype).item()


def array(shape: Any, description: Any, fortran_order: bool, content: Any) -> Any:
    shape = checked_shape(shape)
    if isinstance(content, list | LazyList) and len(shape) == 1:
        return content  # An array of objects.
    dtype = _dtype(description)
    if dtype is None or not isinstance(content, bytes | LazyBytes):
        return Placeholder("numpy.ndarray", (shape, description, content))
    if not shape:
        return scalar(description, content)

    def read() -> NDArray[Any]:
        limits.check_loadable(math.prod(shape) * dtype.itemsize)
        stored = content.load() if isinstance(content, LazyBytes) else content
        flat = np.frombuffer(stored, dtype)
        if dtype.kind == "U" and np.any(flat.view(dtype.str[0] + "u4") > 0x10FFFF):
            raise ValueError("its text is not Unicode")
        return flat.reshape(shape, order="F" if fortran_order else "C")

    return LazyArray(shape, dtype.name, read)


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
