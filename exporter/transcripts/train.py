"""Joins a sample with its row in the train dumps, and reassembles columns that ranks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from exporter.errors import DumpError
from exporter.formats.format import Row
from exporter.signals.groups import mean_of
from exporter.signals.table import MISSING
from exporter.transcripts.train_dumps import (
    PER_TOKEN_COLUMNS,
    BatchRewards,
    DumpRow,
    RowKey,
    Vector,
    train_dumps_beside,
    vectors,
)
from exporter.transcripts.trajectory import Episode

# The columns that a sample has itself, by their names in a train dump and in the sample.
_OWN_COLUMNS = {
    "tokens": "tokens",
    "loss_masks": "loss_mask",
    "rollout_log_probs": "rollout_log_probs",
}

NO_ROW = "The train dumps have no row for this sample: its file is missing, or of another attempt."
DAMAGED = "The train dumps have no row for this sample: a file is unfinished or damaged."
TWINS = "Another leaf has the same tokens, so their train rows cannot be told apart."
NOT_REASSEMBLED = (
    "The per-token values of {columns} are split among context-parallel ranks, and a rank's "
    "shard is missing or does not fit the others."
)


@dataclass
class TrainRow:
    """What training made of one sample."""

    columns: dict[str, Vector] = field(default_factory=dict)
    """One value for each token of the response."""
    raw_reward: float | None = None
    batch_rewards: BatchRewards | None = None
    """Holds the raw reward where only the step's whole sample list can tell which it is."""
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


def train_row(episode: Episode, sample: Row, progress: Callable[[], None]) -> TrainRow:
    """`sample` is the episode's own leaf, opened."""
    dumps = train_dumps_beside(episode.leaf.path, episode.step)
    own = _own_columns(sample) if dumps else {}
    length = episode.response_lengths[episode.occurrence]
    if "tokens" not in own or length == MISSING:
        return TrainRow()
    key = RowKey(episode.sample_index, length, len(own["tokens"]))
    twins = _twins(episode, own, progress)
    rows, note = [], NO_ROW
    for path, read in dumps:
        progress()
        try:
            alike = [r for r in read(path, key) if _same(own["tokens"], r.columns.get("tokens"))]
        except (DumpError, FileNotFoundError, PermissionError):
            note = DAMAGED
            continue
        if (row := _own_row(alike, twins, episode, length)) is not None:
            rows.append(row)
        elif any(_fits(row, own, length) for row in alike):
            note = TWINS
        if rows and len(rows[-1].columns.get("log_probs", ())) == length:
            break
    return _joined(rows, own, length) if rows else TrainRow(note=note)


def _own_columns(sample: Row) -> dict[str, Vector]:
    return vectors({name: sample.get(key) for name, key in _OWN_COLUMNS.items()})


def _twins(
    episode: Episode, own: dict[str, Vector], progress: Callable[[], None]
) -> dict[int, dict[str, Vector]]:
    """By occurrence, the columns of each leaf with the sample's tokens, itself included."""
    twins, lengths = {}, episode.response_lengths
    for occurrence, leaf in enumerate(episode.leaves):
        if occurrence == episode.occurrence:
            twins[occurrence] = own
        elif lengths[occurrence] == lengths[episode.occurrence]:
            progress()
            with leaf.open() as other:
                columns = _own_columns(other)
            if _same(own["tokens"], columns.get("tokens")):
                twins[occurrence] = columns
    return twins


def _own_row(
    rows: list[DumpRow], twins: dict[int, dict[str, Vector]], episode: Episode, length: int
) -> DumpRow | None:
    """Which of one file's rows with the sample's tokens is its own, if that can be told."""
    if len(rows) == len(twins) and all(row.rollout_position is not None for row in rows):
        in_order = sorted(rows, key=lambda row: row.rollout_position or 0)
        return in_order[list(twins).index(episode.occurrence)]
    # Without an index, a sample may have twins that are not among the leaves.
    if len(twins) == 1 and (episode.sample_index is not None or len(rows) == 1):
        return next(iter(rows), None)
    fitting = [
        row
        for row in rows
        if [n for n, own in twins.items() if _fits(row, own, length)] == [episode.occurrence]
    ]
    return fitting[0] if len(fitting) == 1 else None


def _fits(row: DumpRow, own: dict[str, Vector], length: int) -> bool:
    """Whether the row has this leaf's loss mask and log-probabilities."""
    for name in own.keys() & row.columns.keys():
        ours, theirs = own[name], row.columns[name]
        if len(theirs) < len(ours) == length:  # A context-parallel slice.
            with np.errstate(over="ignore"):
                if not np.isin(theirs.astype(np.float32), ours.astype(np.float32)).all():
                    return False
        elif not _same(ours, theirs):
            return False
    return True


def _same(ours: Vector, theirs: Vector | None) -> bool:
    # A train dump has as float32 what the rollout dump has as Python floats.
    with np.errstate(over="ignore"):
        return theirs is not None and np.array_equal(
            ours.astype(np.float32), theirs.astype(np.float32), equal_nan=True
        )


def _joined(rows: list[DumpRow], own: dict[str, Vector], length: int) -> TrainRow:
    """`rows` are the sample's own, one from each file that has it, highest rank first."""
    train = TrainRow(raw_reward=rows[-1].raw_reward, batch_rewards=rows[-1].batch_rewards)
    by_cp_rank, split = _by_cp_rank(rows[::-1]), []
    for name in PER_TOKEN_COLUMNS:
        if not (found := [row.columns[name] for row in rows if name in row.columns]):
            continue
        column = next((column for column in found if len(column) == length), None)
        if column is None:
            column = _reassembled(name, by_cp_rank, len(own["tokens"]), length)
        if column is None:
            split.append(name)
        else:
            train.columns[name] = column
    if split:
        train.note = NOT_REASSEMBLED.format(columns=", ".join(split))
    for name in ("rollout_log_probs", "loss_masks"):
        if len(own.get(name, ())) == length > 0:
            train.columns.setdefault(name, own[name])
    return train


def _by_cp_rank(rows: Sequence[DumpRow]) -> dict[int, list[DumpRow]]:
    """`rows` are in the order of their ranks. Tensor and pipeline parallelism make copies."""
    ranks: dict[int, list[DumpRow]] = {}
    distinct: dict[object, int] = {}
    for row in rows:
        rank = row.cp_rank
        if rank is None:  # Older shards do not say, but each cp rank has slices of its own.
            own = row.columns.get("rollout_log_probs", row.columns.get("log_probs"))
            if own is None:
                continue
            rank = distinct.setdefault((own.tobytes(), row.slice_lengths), len(distinct))
        ranks.setdefault(rank, []).append(row)
    return ranks


def _reassembled(
    name: str, by_cp_rank: dict[int, list[DumpRow]], total: int, length: int
) -> Vector | None:
    """Of 2C equal chunks of the sequence, cp rank r holds chunks r and 2C - 1 - r."""
    if not by_cp_rank or length > total:
        return None
    any_row = next(iter(by_cp_rank.values()))[0]
    cp_size = any_row.cp_size or len(by_cp_rank)
    width = -(-max(any_row.padded_length or 0, total) // (2 * cp_size))
    # A token's values come from the logits one position before it.
    chunks = (total - length - 1 + np.arange(length)) // width
    owners = np.minimum(chunks, 2 * cp_size - 1 - chunks)
    column = np.empty(length)
    for rank in np.unique(owners).tolist():
        slices = (row.columns[name] for row in by_cp_rank.get(rank, ()) if name in row.columns)
        part = next(slices, None)
        if part is None or len(part) != np.count_nonzero(owners == rank):
            return None
        column[owners == rank] = part
    return column
