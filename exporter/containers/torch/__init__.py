"""Reads `torch.save` files without torch, and without running anything that they name."""

from exporter.containers.torch.file import TorchFile
from exporter.containers.torch.values import (
    Lazy,
    LazyArray,
    LazyBytes,
    LazyList,
    LazyText,
    Placeholder,
    Record,
    materialise,
    plain,
)

__all__ = [
    "Lazy",
    "LazyArray",
    "LazyBytes",
    "LazyList",
    "LazyText",
    "Placeholder",
    "Record",
    "TorchFile",
    "materialise",
    "plain",
]
