"""miles's `train_data/<step>_<rank>.pt` files, and which rows they have."""

import os
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.containers.torch import Lazy, TorchFile
from exporter.formats.format import Row
from exporter.layouts.layout import child
from exporter.reading.job import Signature

Vector = NDArray[np.float64]


class Contents(NamedTuple):
    """An entry for each row of a shard."""

    indices: Vector
    response_lengths: Vector
    total_lengths: Vector

    def rows_like(self, index: int, response_length: int, total_length: int) -> list[int]:
        alike = (self.indices == index) & (self.response_lengths == response_length)
        rows: list[int] = np.flatnonzero(alike & (self.total_lengths == total_length)).tolist()
        return rows


def vector(value: Any) -> Vector | None:
    """A list, array or tensor of numbers, or None."""
    try:
        array = np.asarray(value.load() if isinstance(value, Lazy) else value, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if array.ndim == 1 else None


def cell(data: Row, name: str, number: int) -> Vector | None:
    column = data.get(name)
    column = column.load() if isinstance(column, Lazy) else column
    if isinstance(column, list | tuple) or (isinstance(column, np.ndarray) and column.ndim):
        return vector(column[number]) if number < len(column) else None
    return None


def shards_beside(dump: str, step: int) -> list[str]:
    """Highest rank first: only the last pipeline stage has the computed columns."""
    folder = os.path.join(os.path.dirname(os.path.dirname(dump)), "train_data")
    pattern = re.compile(rf"0*{step}_([0-9]+)\.pt")
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    ranks = [(int(match[1]), name) for name in names if (match := pattern.fullmatch(name))]
    paths = (os.path.join(folder, name) for _, name in sorted(ranks, reverse=True))
    return [path for path in paths if os.path.isfile(path)]


def contents_of(shard: Any) -> Contents:
    data = child(shard, "rollout_data")
    names = ("sample_indices", "response_lengths", "total_lengths")
    columns = [column for name in names if (column := vector(child(data, name))) is not None]
    if len(columns) < len(names) or len(set(map(len, columns))) > 1:
        columns = [np.zeros(0)] * len(names)
    return Contents(*columns)


def contents_at(path: str) -> Contents:
    """Remembered, or each sample of a job with many ranks would have every shard parsed."""
    return _contents_at(path, Signature.of(os.stat(path)))


@lru_cache(maxsize=2048)
def _contents_at(path: str, _version: Signature) -> Contents:
    with TorchFile(path) as file:
        return contents_of(file.load())
