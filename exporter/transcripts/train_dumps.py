"""The files in which a trainer saves what it trained on, read as rows of one common shape.

miles writes a shard for each rank, which holds columns. slime writes one file, which holds rows.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter import storage
from exporter.formats.torch.file import TorchFile
from exporter.formats.torch.values import Lazy
from exporter.signals import values
from exporter.storage.store import Signature
from exporter.trainers.layout import child
from exporter.trainers.places import stem_of

Vector = NDArray[np.float64]

PER_TOKEN_COLUMNS = ("loss_masks", "log_probs", "rollout_log_probs", "advantages", "entropy")
_COLUMNS = ("tokens", *PER_TOKEN_COLUMNS)


class RowKey(NamedTuple):
    """What finds a sample's candidate rows without loading any tensor."""

    sample_index: int | None
    response_length: int | None
    total_length: int | None


class BatchRewards(NamedTuple):
    """A shard's `raw_reward`, which covers the whole batch in the order of the rollout dump."""

    rewards: Vector
    shard_rows: tuple[RowKey, ...]
    """By these the caller can tell whether the shard is of its batch."""


@dataclass(frozen=True, kw_only=True)
class DumpRow:
    """One sample as one train dump has it. Under context parallelism its columns are slices."""

    columns: dict[str, Vector]
    raw_reward: float | None = None
    batch_rewards: BatchRewards | None = None
    rollout_position: int | None = None
    cp_rank: int | None = None
    cp_size: int | None = None
    padded_length: int | None = None
    """The length that was split among the ranks, where that is not the sample's own."""
    slice_lengths: tuple[int, ...] = ()
    """Of every row of the shard. Copies of one context-parallel rank have the same."""


class TrainDump(NamedTuple):
    """A file, and the function that reads its rows with a given key."""

    path: str
    read: Callable[[str, RowKey], Iterator[DumpRow]]


def train_dumps_beside(dump: str, step: int) -> list[TrainDump]:
    """Shards come highest rank first: only the last pipeline stage has the computed columns."""
    folder, name = os.path.split(dump)
    run_folder, stem = os.path.dirname(folder), stem_of(name)
    shard_folder = os.path.join(run_folder, "train_data")
    names = [entry.name for entry in storage.entries(shard_folder)]
    shard_name = re.compile(rf"(?:0*{step}|{re.escape(stem)})_([0-9]+)\.pt")
    ranks = [(int(match[1]), match[0]) for match in map(shard_name.fullmatch, names) if match]
    shards = [os.path.join(shard_folder, name) for _, name in sorted(ranks, reverse=True)]
    # slime's flag takes any template. These are the ones that its documentation leads to.
    whole_files = {
        os.path.join(shard_folder, f"{step}.pt"),
        os.path.join(folder, f"train_{step}.pt"),
        os.path.join(folder, f"train_data_{step}.pt"),
        os.path.join(
            run_folder, dump.removeprefix(run_folder).lstrip("/").replace("rollout", "train")
        ),
    }
    found = [TrainDump(path, _shard_rows) for path in shards]
    found += [TrainDump(path, _whole_file_rows) for path in sorted(whole_files - {dump})]
    return [each for each in found if storage.is_file(each.path)]


def vector(value: Any) -> Vector | None:
    """A list, array or tensor of numbers, or None."""
    try:
        array = np.asarray(_loaded(value), np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if array.ndim == 1 else None


def vectors(named: dict[str, Any]) -> dict[str, Vector]:
    return {name: found for name, value in named.items() if (found := vector(value)) is not None}


def _loaded(value: Any) -> Any:
    return value.load() if isinstance(value, Lazy) else value


def _column(data: Any, name: str) -> list[Any]:
    column = _loaded(child(data, name))
    if isinstance(column, np.ndarray):
        return column.tolist() if column.ndim == 1 else list(column)
    return list(column) if isinstance(column, list | tuple) else []


def _shard_rows(path: str, key: RowKey) -> Iterator[DumpRow]:
    if key not in _remembered_shard_keys(path, storage.signature(path)):
        return
    with TorchFile(path) as file:
        shard = file.load()
        data = child(shard, "rollout_data")
        keys, rewards = _shard_keys(data), vector(child(data, "raw_reward"))
        columns = {name: _column(data, name) for name in _COLUMNS}
        is_padded = child(shard, "qkv_format") == "bshd"
        padded_lengths = _column(data, "max_seq_lens") if is_padded else []
        slices = columns["rollout_log_probs"] or columns["log_probs"]
        for number in (number for number, own in enumerate(keys) if own == key):
            yield DumpRow(
                columns=vectors({name: child(c, str(number)) for name, c in columns.items()}),
                batch_rewards=None if rewards is None else BatchRewards(rewards, keys),
                cp_rank=values.count(shard.get("cp_rank")),
                cp_size=values.count(shard.get("cp_size")),
                padded_length=values.count(child(padded_lengths, str(number))),
                slice_lengths=tuple(len(each) for each in slices if hasattr(each, "__len__")),
            )


def _shard_keys(data: Any) -> tuple[RowKey, ...]:
    names = ("sample_indices", "response_lengths", "total_lengths")
    columns = [list(map(values.integer, _column(data, name))) for name in names]
    return tuple(map(RowKey, *columns)) if len(set(map(len, columns))) == 1 else ()


@lru_cache(maxsize=2048)
def _remembered_shard_keys(path: str, _version: Signature | None) -> frozenset[RowKey]:
    """Otherwise each sample of a job with many ranks would have every shard parsed."""
    with TorchFile(path) as file:
        return frozenset(_shard_keys(child(file.load(), "rollout_data")))


class _WholeFile(NamedTuple):
    offsets: dict[RowKey, list[int]]
    directory: bytes
    rewards: Vector | None


def _whole_file_rows(path: str, key: RowKey) -> Iterator[DumpRow]:
    offsets, directory, rewards = _remembered_whole_file(path, storage.signature(path))
    with TorchFile(path) as file:
        for offset in offsets.get(key, ()):
            row = file.sample_at(offset, directory).fields
            position = values.count(child(row, "rollout_position"))
            reward = None
            if rewards is not None and position is not None and position < len(rewards):
                reward = values.number(float(rewards[position]))
            yield DumpRow(
                columns=vectors({name: child(row, name) for name in _COLUMNS}),
                raw_reward=reward,
                rollout_position=position,
            )


@lru_cache(maxsize=8)
def _remembered_whole_file(path: str, _version: Signature | None) -> _WholeFile:
    """The file can be too large to load, so it is streamed once and its rows opened by offset."""
    offsets: dict[RowKey, list[int]] = {}
    with TorchFile(path) as file:
        for row, offset, *_ in file.samples():
            tokens = child(row, "tokens")
            key = RowKey(
                values.integer(child(row, "sample_index")),
                values.integer(child(row, "response_lengths")),
                len(tokens) if hasattr(tokens, "__len__") else None,
            )
            offsets.setdefault(key, []).append(offset)
        return _WholeFile(offsets, file.directory, vector(file.header.get("raw_reward")))
