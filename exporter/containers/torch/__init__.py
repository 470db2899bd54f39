"""Reads `torch.save` files without torch, and without running anything that they name."""

from exporter.containers.torch.file import TorchFile
from exporter.containers.torch.render import materialise, plain
from exporter.containers.torch.values import (
    Lazy,
    LazyArray,
    LazyBytes,
    LazyList,
    LazyText,
    Placeholder,
    Record,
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
