"""Tells new rows from those that a step has had before: a row counts once, wherever it turns up.

Everything here is a pure function of rows and of facts about their files.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.ledger.restarts import Mask, overlap, places_of
from exporter.signals.table import MISSING, SampleTable, occurrences_of

_WORD = re.compile(r"[^\W\d_]+")
_NUMBER = re.compile(r"\d+")


class Holder(NamedTuple):
    """A file that holds, or has held, rows of the step."""

    name: str
    is_log: bool
    shares_steps: bool
    """Its layout says that several files make up a step."""
    yields_to: Sequence[int]
    """The files that have been used in its place."""

    @property
    def pattern(self) -> str:
        """The same for the files of several ranks, or of several shards."""
        return "" if self.shares_steps else _NUMBER.sub("#", self.name)

    @property
    def family(self) -> str:
        """The same for those, and also for a log and its rotated or dated copies."""
        return "" if self.shares_steps else " ".join(_WORD.findall(self.name.lower()))


@dataclass
class Novelty:
    """What each arrived row is."""

    same_as: NDArray[np.int64]
    """The known row that it is, now in another place; -1 for none."""
    new: Mask
    yielded: dict[int, int] = field(default_factory=dict)
    """For each file with rows that are neither, the file that is used in its place."""
    added: dict[int, int] = field(default_factory=dict)
    """Likewise for each file that is added to one with an unrelated name."""


def novel(
    known: SampleTable, arrived: SampleTable, sought: Mask, held: Mask, files: Mapping[int, Holder]
) -> Novelty:
    """`sought` are the known rows that may turn up, and `held` those that lie where they were."""
    # Rows from an index of format 1 have no digest of their arrays.
    with_bulk = bool(known.numbers["bulk_digest"].any()) or not len(known)
    old, new = _content(known, with_bulk), _content(arrived, with_bulk)
    lost = np.flatnonzero(sought)
    lost = lost[np.lexsort((known.numbers["offset"][lost], -known.numbers["generation"][lost]))]
    same_as = np.append(lost, -1)[_pair_up(new, old[lost])]
    novelty, is_found = Novelty(same_as, same_as < 0), same_as >= 0
    if len(files) > 1 and novelty.new.any():
        holders, held = known.numbers["file"].copy(), held.copy()
        holders[same_as[is_found]], held[same_as[is_found]] = (
            arrived.numbers["file"][is_found],
            True,
        )
        _leave_out_copies(
            novelty, arrived, np.append(old[held], new[novelty.new]), holders[held], files
        )
        _leave_out_rivals(novelty, known, arrived, holders, held, files)
    return novelty


def _leave_out_copies(
    novelty: Novelty,
    arrived: SampleTable,
    content: NDArray[np.uint64],
    holders: NDArray[np.int32],
    files: Mapping[int, Holder],
) -> None:
    """Rows that another file holds too. `content` is of the held rows and then of the new ones."""
    rows, own = np.flatnonzero(novelty.new), arrived.numbers["file"][novelty.new]
    everyone = np.append(holders, own)
    _, first, same = np.unique(content, return_index=True, return_inverse=True)
    others = everyone[first[same]][len(holders) :]
    is_held, sizes = others != own, np.bincount(everyone)
    repeated = np.bincount(own[is_held], minlength=len(sizes))
    for row, file, other in zip(*(c[is_held].tolist() for c in (rows, own, others)), strict=True):
        # Rows without text can be equal by chance, and those of two ranks often are.
        is_telling = arrived.numbers["index"][row] != MISSING
        is_telling |= repeated[file] == sizes[file] == sizes[other]
        is_telling &= files[file].pattern != files[other].pattern
        if (arrived.previews[row] or is_telling) and not files[other].shares_steps:
            novelty.new[row], novelty.yielded[file] = False, other


def _leave_out_rivals(
    novelty: Novelty,
    known: SampleTable,
    arrived: SampleTable,
    holders: NDArray[np.int32],
    held: Mask,
    files: Mapping[int, Holder],
) -> None:
    """A file with an unrelated name that holds the same samples in another form."""
    own, new = arrived.numbers["file"], novelty.new
    growing = set(own[new].tolist())
    # A rival stays one when the other file is deleted, or that would look like a resume.
    held = held | np.isin(holders, [other for file in growing for other in files[file].yields_to])
    if not len(everyone := np.append(holders[held], own[new])):
        return
    first = int(everyone[0])
    kin = [file for file in files if files[file].family == files[first].family]
    if not (strangers := growing.difference(kin, known.numbers["file"].tolist())):
        return
    places = places_of(SampleTable.joined([known, arrived]), by_task=True)
    is_taken = np.append(held, new & np.isin(own, kin))
    for file in sorted(strangers):
        rows = new & (own == file)
        if places is None:
            is_rival = not files[file].is_log
        else:
            is_rival = overlap(places[len(known) :][rows], places[is_taken])
        (novelty.yielded if is_rival else novelty.added)[file] = first
        new[rows] = not is_rival


def is_same_batch(some: SampleTable, others: SampleTable) -> bool:
    """Whether two steps hold the same samples. Their digests differ if the rows name the step."""
    if not any(some.previews) or list(some.previews) != list(others.previews):
        return False
    tasks = SampleTable.joined([some, others]).column("task").codes
    same_tasks = np.array_equal(tasks[: len(some)], tasks[len(some) :])
    return same_tasks and np.array_equal(some.numbers["characters"], others.numbers["characters"])


def _content(table: SampleTable, with_bulk: bool) -> NDArray[np.uint64]:
    numbers = table.numbers
    bulk = numbers["bulk_digest"].astype(np.uint64) * np.uint64(with_bulk)
    content: NDArray[np.uint64] = numbers["digest"] + (bulk << np.uint64(32))
    return content + numbers["leaf"].astype(np.uint64)


def _pair_up(wanted: NDArray[np.uint64], offered: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each wanted value, where an equal one is offered, or -1. None is given out twice."""
    order = np.argsort(offered, kind="stable")
    at = np.searchsorted(offered[order], wanted) + occurrences_of(wanted)
    is_offered = at < np.searchsorted(offered[order], wanted, side="right")
    return np.where(is_offered, np.append(order, -1)[np.minimum(at, len(order))], -1)
