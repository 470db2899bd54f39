"""Joins a sample with its row in miles's `train_data/<step>_<rank>.pt`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.containers.torch import TorchFile
from exporter.errors import DumpError
from exporter.formats.format import Row
from exporter.layouts.layout import child
from exporter.samples import values
from exporter.samples.stats import mean_of
from exporter.transcripts.leaf import Leaf
from exporter.transcripts.shards import (
    Vector,
    cell,
    contents_at,
    contents_of,
    shards_beside,
    vector,
)

_OWN_COLUMNS = {
    "tokens": "tokens",
    "loss_masks": "loss_mask",
    "rollout_log_probs": "rollout_log_probs",
}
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
        return mean_of(column)


@dataclass(frozen=True)
class Batch:
    """The step that a shard must belong to."""

    step: int
    indices: NDArray[np.int64]
    response_lengths: NDArray[np.int64]


def train_row(
    leaf: Leaf, sample: Row, fellows: Sequence[Leaf], position: int, batch: Batch
) -> TrainRow:
    """`fellows` are the other leaves of the sample's index."""
    shards = shards_beside(leaf.path, batch.step)
    own = _own_columns(sample) if shards else {}
    if "tokens" not in own:
        return TrainRow()
    if (marks := _telling_columns(own, fellows)) is None:
        return TrainRow(
            note="Another leaf has the same tokens, so their train rows cannot be told apart."
        )
    key = int(batch.indices[position]), int(batch.response_lengths[position]), len(own["tokens"])
    best, cause = None, "its shard is missing, or of another attempt"
    for path in shards:
        try:
            if not contents_at(path).rows_like(*key):
                continue
            with TorchFile(path) as file:
                row = _row_in(file.load(), key, marks, position, batch)
        except (DumpError, FileNotFoundError, PermissionError):
            cause = "a shard is unfinished or damaged"
            continue
        if row and (best is None or len(row.columns) > len(best.columns)):
            best = row
        if best and ("log_probs" in best.columns or best.note):
            break
    if best is None:
        return TrainRow(note=f"The train dumps have no row for this sample: {cause}.")
    if len(own.get("rollout_log_probs", ())) == key[1] > 0 and not best.note:
        best.columns.setdefault("rollout_log_probs", own["rollout_log_probs"])
    return best


def _own_columns(sample: Row) -> dict[str, Vector]:
    found = {name: vector(sample.get(field)) for name, field in _OWN_COLUMNS.items()}
    return {name: column for name, column in found.items() if column is not None}


def _telling_columns(own: dict[str, Vector], fellows: Sequence[Leaf]) -> dict[str, Vector] | None:
    """The tokens, and whatever else it takes to tell this leaf from its fellows."""
    marks = {"tokens": own["tokens"]}
    for fellow in fellows:
        with fellow.open() as sample:
            theirs = _own_columns(sample)
        differing = next((name for name in own if not _same(own[name], theirs.get(name))), None)
        if differing is None:
            return None
        marks[differing] = own[differing]
    return marks


def _same(ours: Vector, theirs: Vector | None) -> bool:
    # A shard has as float32 what the rollout dump has as Python floats.
    with np.errstate(over="ignore"):
        return theirs is not None and np.array_equal(
            ours.astype(np.float32), theirs.astype(np.float32), equal_nan=True
        )


def _row_in(
    shard: Any, key: tuple[int, int, int], marks: dict[str, Vector], position: int, batch: Batch
) -> TrainRow | None:
    data, contents = child(shard, "rollout_data"), contents_of(shard)
    for number in contents.rows_like(*key):
        if all(_same(column, cell(data, name, number)) for name, column in marks.items()):
            break
    else:
        return None

    row = TrainRow()
    rewards = vector(data.get("raw_reward"))
    in_batch = set(zip(batch.indices.tolist(), batch.response_lengths.tolist(), strict=True))
    in_shard = zip(contents.indices.tolist(), contents.response_lengths.tolist(), strict=True)
    if rewards is not None and len(rewards) == len(batch.indices) and in_batch.issuperset(in_shard):
        row.raw_reward = values.number(float(rewards[position]))
    if (cp_size := values.count(shard.get("cp_size")) or 1) > 1:
        row.note = f"With cp_size {cp_size} each shard holds only a slice of the per-token values."
        return row
    for name in PER_TOKEN_COLUMNS:
        if (column := cell(data, name, number)) is not None and len(column) == key[1]:
            row.columns[name] = column
    return row
