"""Joins a sample with its row in miles's `train_data/<step>_<rank>.pt`."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.containers.jsonl import Row
from exporter.containers.torch import Lazy, TorchFile
from exporter.errors import DumpError
from exporter.layouts.layout import child
from exporter.samples import values

Vector = NDArray[np.float64]

PER_TOKEN_COLUMNS = ("loss_masks", "log_probs", "rollout_log_probs", "advantages", "entropy")


@dataclass
class TrainRow:
    raw_reward: float | None = None
    columns: dict[str, Vector] = field(default_factory=dict)
    """One value for each token of the response."""
    note: str | None = None

    def mean(self, column: str) -> float | None:
        return self._masked_mean(self.columns.get(column))

    @property
    def mean_abs_lp_diff(self) -> float | None:
        if not {"log_probs", "rollout_log_probs"} <= self.columns.keys():
            return None
        with np.errstate(all="ignore"):
            return self._masked_mean(
                abs(self.columns["log_probs"] - self.columns["rollout_log_probs"])
            )

    def _masked_mean(self, column: Vector | None) -> float | None:
        if column is None:
            return None
        if (mask := self.columns.get("loss_masks")) is not None:
            column = column[mask != 0]
        with np.errstate(all="ignore"):
            mean = float(column.sum() / len(column))
        return mean if math.isfinite(mean) else None


@dataclass(frozen=True)
class Batch:
    """The step that a shard must belong to."""

    step: int
    indices: NDArray[np.int64]
    response_lengths: NDArray[np.int64]


def vector(value: Any) -> Vector | None:
    """A list, array or tensor of numbers, or None."""
    try:
        array = np.asarray(value.load() if isinstance(value, Lazy) else value, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if array.ndim == 1 else None


def train_row(dump: str, sample: Row, position: int, batch: Batch) -> TrainRow:
    shards = _shards(os.path.join(os.path.dirname(os.path.dirname(dump)), "train_data"), batch.step)
    tokens = vector(sample.get("tokens")) if shards else None
    if tokens is None:
        return TrainRow()
    best, unreadable = None, 0
    for path in shards:
        try:
            with TorchFile(path) as file:
                row = _row_in(file.load(), tokens, position, batch)
        except (DumpError, FileNotFoundError, PermissionError):
            unreadable += 1
            continue
        # Ranks repeat rows, and only those of the last pipeline stage have the computed columns.
        if row and (best is None or len(row.columns) > len(best.columns)):
            best = row
        if best and ("log_probs" in best.columns or best.note):
            break
    if best is None:
        cause = (
            "a shard is unfinished or damaged"
            if unreadable
            else "its shard is missing, or of another attempt"
        )
        return TrainRow(note=f"The train dumps have no row for this sample: {cause}.")
    own = vector(sample.get("rollout_log_probs"))
    if own is not None and len(own) == batch.response_lengths[position] and not best.note:
        best.columns.setdefault("rollout_log_probs", own)
    return best


def _shards(folder: str, step: int) -> list[str]:
    pattern = re.compile(rf"{step}_([0-9]+)\.pt")
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    ranks = [(int(match[1]), name) for name in names if (match := pattern.fullmatch(name))]
    paths = (os.path.join(folder, name) for _, name in sorted(ranks, reverse=True))
    return [path for path in paths if os.path.isfile(path)]


def _row_in(shard: Any, tokens: Vector, position: int, batch: Batch) -> TrainRow | None:
    data = child(shard, "rollout_data")
    indices, lengths, totals = (
        vector(child(data, name))
        for name in ("sample_indices", "response_lengths", "total_lengths")
    )
    if (
        indices is None
        or lengths is None
        or totals is None
        or not len(indices) == len(lengths) == len(totals)
    ):
        return None
    length = batch.response_lengths[position]
    alike = (indices == batch.indices[position]) & (lengths == length) & (totals == len(tokens))
    number = next(_with_tokens(np.flatnonzero(alike).tolist(), data, tokens), None)
    if number is None:
        return None

    row = TrainRow()
    rewards = vector(data.get("raw_reward"))
    in_batch = set(zip(batch.indices.tolist(), batch.response_lengths.tolist(), strict=True))
    all_match = in_batch.issuperset(zip(indices.tolist(), lengths.tolist(), strict=True))
    if rewards is not None and len(rewards) == len(batch.indices) and all_match:
        row.raw_reward = values.number(float(rewards[position]))
    if (cp_size := values.count(shard.get("cp_size")) or 1) > 1:
        row.note = f"With cp_size {cp_size} each shard holds only a slice of the per-token values."
        return row
    for name in PER_TOKEN_COLUMNS:
        column = vector(_cell(data, name, number))
        if column is not None and len(column) == length:
            row.columns[name] = column
    return row


def _with_tokens(numbers: list[int], data: Row, tokens: Vector) -> Iterator[int]:
    for number in numbers:
        theirs = vector(_cell(data, "tokens", number))
        if theirs is not None and np.array_equal(theirs, tokens):
            yield number


def _cell(data: Row, name: str, number: int) -> Any:
    column = data.get(name)
    column = column.load() if isinstance(column, Lazy) else column
    is_sequence = isinstance(column, list | tuple) or (
        isinstance(column, np.ndarray) and column.ndim
    )
    return column[number] if is_sequence and number < len(column) else None  # type: ignore[index,arg-type]
