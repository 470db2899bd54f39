"""Tensors: strided views of the storages that lie beside the pickle in the zip."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.containers.torch import limits
from exporter.containers.torch.archive import Archive
from exporter.containers.torch.arrays import checked_shape
from exporter.containers.torch.values import LazyArray, Placeholder

_MOST_ARGUMENTS = 8

_DTYPES = {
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


def tensor(archive: Archive, args: tuple[Any, ...]) -> Any:
    """What `torch._utils._rebuild_tensor_v2` or `_v3` would make of `args`."""
    match args[:_MOST_ARGUMENTS]:
        case (
            Placeholder(args=(("storage", Placeholder(name=kind), str(key), *_),)),
            int(offset),
            shape,
            strides,
            *rest,
        ):
            shape, strides = checked_shape(shape), checked_shape(strides)
        case _:
            raise ValueError("a tensor has no storage")
    if offset < 0 or len(strides) != len(shape):
        raise ValueError("a tensor has no valid layout")
    if len(rest) > 2 and isinstance(rest[2], Placeholder):
        kind = rest[2].name
    dtype = _DTYPES.get(kind)
    # Flags such as "negated" come in a dict, and change what the stored numbers mean.
    if dtype is None or any(isinstance(flags, dict) and flags for flags in rest[2:]):
        return Placeholder("torch.Tensor", (kind, shape))

    def read() -> NDArray[Any]:
        return _read(archive, key, dtype, offset, shape, strides)

    return LazyArray(shape, dtype, read) if shape else read().item()


def _read(
    archive: Archive,
    key: str,
    dtype: str,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> NDArray[Any]:
    stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
    width = stored.itemsize
    count = math.prod(shape)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if count == 0:
        values = np.empty(shape, stored)
    else:
        limits.check_loadable(max(count, reach) * width)
        with archive.source.unchanged():
            storage = archive.entry(f"data/{key}")
            data = b"".join(storage.chunks(offset * width, (offset + reach) * width))
            ordered = stored.newbyteorder(">" if archive.big_endian else "<")
        view = np.ndarray(shape, ordered, data, strides=[stride * width for stride in strides])
        values = view.astype(stored, order="C")
    if dtype == "bfloat16":  # The upper half of a float32.
        return np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return values
