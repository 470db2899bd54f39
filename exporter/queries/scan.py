"""Has a worker read many samples from their dumps, in pieces of a bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import msgspec
import numpy as np

from exporter.errors import DumpError, Gone
from exporter.formats.format import Progress, Row
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import DumpFilters, Positions, is_value
from exporter.text import encodable
from exporter.transcripts.content import sample_content
from exporter.transcripts.leaf import Leaf, Leaves, excerpt, shown

PIECE_BYTES = 64 << 20
PIECE_SAMPLES = 20_000
PIECE_STEPS = 128
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Stretch:
    """The samples that passed the index's filters, from position `start` of a step up to `stop`."""

    step: OpenStep
    positions: Positions
    filters: DumpFilters
    start: int
    stop: int

    @property
    def sizes(self) -> Positions:
        """How many bytes each sample takes in its dump."""
        return self.step.samples.table.numbers["length"][self.positions]

    def split(self) -> Iterator["Stretch"]:
        """Into stretches that fit in a piece, unless one sample is larger than that."""
        ends, start, first = np.cumsum(self.sizes), self.start, 0
        while True:
            room = PIECE_BYTES + (ends[first - 1] if first else 0)
            end = min(max(int(np.searchsorted(ends, room)), first + 1), first + PIECE_SAMPLES)
            stop = int(self.positions[end]) if end < len(ends) else self.stop
            yield replace(self, positions=self.positions[first:end], start=start, stop=stop)
            if end >= len(ends):
                return
            start, first = stop, end


class Match(NamedTuple):
    """A sample that passed all filters."""

    excerpt: str | None
    content: bytes
    """Its text and fields as a JSON object, if they were asked for."""


class Unread(NamedTuple):
    """A sample that could not be read."""

    file: str
    cause: str


Outcome = Match | Unread
Request = tuple[Leaves, DumpFilters]


def pieces(stretches: Iterable[Stretch], whole: bool = False) -> Iterator[list[Stretch]]:
    """Small steps share a piece, so that one file of many steps is not opened for each."""
    piece: list[Stretch] = []
    size = samples = 0
    for stretch in stretches:
        is_read = whole or bool(stretch.filters)
        for part in stretch.split() if is_read else [stretch]:
            piece.append(part)
            size += int(part.sizes.sum()) if is_read else 0
            samples += part.stop - part.start
            is_cut = part.stop < stretch.stop
            if (
                is_cut
                or size >= PIECE_BYTES
                or samples >= PIECE_SAMPLES
                or len(piece) >= PIECE_STEPS
            ):
                yield piece
                piece, size, samples = [], 0, 0
    if piece:
        yield piece


def scan(
    context: QueryContext, piece: list[Stretch], whole: bool = False
) -> Iterator[tuple[int, int, Outcome]]:
    """The stretch and position of each sample that matches or cannot be read, file by file.

    Without `whole`, a stretch that has no filter left for the dump is not read, and yields nothing.
    """
    by_file: dict[tuple[str, bytes, DumpFilters], list[tuple[int, Positions, Leaves]]] = {}
    for nth, stretch in enumerate(piece):
        if whole or stretch.filters:
            for positions, leaves in _leaves(stretch.step, stretch.positions):
                key = leaves.path, leaves.bookmark, stretch.filters
                by_file.setdefault(key, []).append((nth, positions, leaves))
    requests, places = [], []
    for (_, _, filters), parts in by_file.items():
        stretches, position_lists, files = zip(*parts, strict=True)
        numbers = np.frombuffer(
            b"".join(f.numbers.tobytes() for f in files), files[0].numbers.dtype
        )
        requests.append((replace(files[0], numbers=numbers), filters))
        owners = np.repeat(stretches, list(map(len, position_lists)))
        places.append((owners, np.concatenate(position_lists)))
    for batch in context.workers.stream(read_requests, requests, whole) if requests else ():
        for request, at, outcome in batch:
            yield int(places[request][0][at]), int(places[request][1][at]), outcome


def _leaves(step: OpenStep, positions: Positions) -> list[tuple[Positions, Leaves]]:
    if not len(positions):
        return []
    first, half = step.leaf(int(positions[0])), len(positions) // 2
    if first.path != step.leaf(int(positions[-1])).path:
        return _leaves(step, positions[:half]) + _leaves(step, positions[half:])
    numbers = step.samples.table.numbers.take(positions)
    return [(positions, Leaves(first.path, first.layout, first.bookmark, numbers))]


def read_requests(
    requests: list[Request], whole: bool, progress: Progress
) -> Iterator[list[tuple[int, int, Outcome]]]:
    """Runs in a worker. Results come in batches, since each message has a cost."""
    batch, size = [], 0
    for nth, (leaves, filters) in enumerate(requests):
        for at, outcome in _read_file(leaves, filters, whole, progress):
            batch.append((nth, at, outcome))
            size += 200 + (len(outcome.content) if isinstance(outcome, Match) else 0)
            if size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


def _read_file(
    leaves: Leaves, filters: DumpFilters, whole: bool, progress: Progress
) -> Iterator[tuple[int, Outcome]]:
    """A file that fails costs only its own samples."""
    path, waiting = encodable(leaves.path), np.ones(len(leaves.numbers), bool)
    try:
        for at, row in leaves.fetch(progress, containing=filters.text):
            if isinstance(row, Gone):
                yield at, Unread(path, encodable(str(row)))
            elif match := _match(leaves, row, filters, whole):
                yield at, match
            waiting[at] = False
    except (OSError, DumpError) as error:
        unread = Unread(path, encodable(f"the dump could not be read: {error}"))
        yield from ((at, unread) for at in np.flatnonzero(waiting).tolist())


def _match(leaves: Leaves, row: Row, filters: DumpFilters, whole: bool) -> Match | None:
    # A row without metadata shows its own fields as that.
    metadata = row.get("metadata", row)
    for key, value in filters.metadata:
        if not (isinstance(metadata, dict) and is_value(shown(metadata, (key,)), value)):
            return None
    found = excerpt(row, filters.text) if filters.text else None
    if filters.text and found is None:
        return None
    content = (
        msgspec.json.encode(sample_content(cast(Leaf, leaves), row)._asdict()) if whole else b""
    )
    return Match(found, content)
