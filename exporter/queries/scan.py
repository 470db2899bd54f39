"""Has a worker read many samples from their dumps, in pieces of a bounded size."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from exporter.errors import DumpError, Gone
from exporter.formats.format import Progress, Row
from exporter.formats.registry import plain_name
from exporter.formats.torch.values import LazyList
from exporter.queries.causes import TRACEBACK, fold
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import DumpFilters, Positions, is_value
from exporter.signals.conversation import Conversation
from exporter.signals.table import MISSING
from exporter.text import encodable
from exporter.trainers.layout import Layout, first_present
from exporter.transcripts.content import sample_content
from exporter.transcripts.leaf import Leaf, Leaves, shown
from exporter.transcripts.matching import Excerpt, Wanted, values_in
from exporter.transcripts.trajectory import Beside, Episode, SideFiles, trajectory_file

T = TypeVar("T")

PIECE_BYTES = 64 << 20
PIECE_SAMPLES = 20_000
PIECE_STEPS = 128
PIECE_SECONDS = 0.5
FIRST_PIECE_SAMPLES = 64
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

    def cut(self, samples: int, size: int) -> tuple["Stretch", "Stretch | None"]:
        """A head of at most so many samples and bytes, but of at least one, and what is left."""
        count = max(int(np.searchsorted(np.cumsum(self.sizes[:samples]), size, "right")), 1)
        if count >= len(self.positions):
            return self, None
        head, tail, at = self.positions[:count], self.positions[count:], int(self.positions[count])
        return replace(self, positions=head, stop=at), replace(self, positions=tail, start=at)

    @property
    def is_compressed(self) -> bool:
        path = self.step.leaf(int(self.positions[0])).path
        return plain_name(path) != path


class Match(NamedTuple):
    """A sample that passed all filters."""

    excerpt: Excerpt | None
    content: bytes
    """Its text and fields as a JSON object, if they were asked for."""


class Unread(NamedTuple):
    """A sample that could not be read."""

    file: str
    cause: str


Outcome = Match | Unread


class Request(NamedTuple):
    """What to read from one file."""

    leaves: Leaves
    filters: DumpFilters
    episodes: list[Episode | None]
    """For each leaf, its episode if its conversation may be in a side file."""


def has_side_file(step: OpenStep, leaf: Leaf | Leaves) -> bool:
    place = leaf.path, step.record.split, step.record.step
    return leaf.layout.has_companions and trajectory_file(*place) is not None


def episodes_of(step: OpenStep, positions: list[int]) -> list[Episode]:
    """For samples of one file. Side files know a sample by its place among those of its index."""
    numbers, record, first = step.samples.table.numbers, step.record, step.leaf(positions[0])
    indices = numbers["index"][positions].tolist()
    fellows = positions
    if first.layout.has_companions and (MISSING not in indices or has_side_file(step, first)):
        fellows = np.flatnonzero(np.isin(numbers["index"], indices)).tolist()
    by_index: dict[int, tuple[list[Leaf], list[int]]] = {}
    episodes = {}
    for at in fellows:
        if (leaf := step.leaf(at)).path == first.path:
            leaves, lengths = by_index.setdefault(index := int(numbers["index"][at]), ([], []))
            episodes[at] = Episode(
                sample_index=None if index == MISSING else index,
                leaves=leaves,
                response_lengths=lengths,
                occurrence=len(leaves),
                split=record.split,
                step=record.step,
                indexed_at=record.gained_at,
                replaced_dump_at=record.replaced_dump_at,
            )
            leaves.append(leaf)
            lengths.append(int(numbers["response_length"][at]))
    return [episodes[at] for at in positions]


def pieces(stretches: Iterable[Stretch], whole: bool = False) -> Iterator[list[Stretch]]:
    """Small steps share a piece, so that one file of many steps is not opened for each.

    A sample can take a microsecond or ten milliseconds to read, so the first piece is small, and
    the time that the caller spends on each piece sets the size of the next.
    """
    piece: list[Stretch] = []
    pace, size, read, held = min(FIRST_PIECE_SAMPLES, PIECE_SAMPLES), 0, 0, 0
    rest: Stretch | None
    for rest in stretches:
        while rest:
            part, most = rest, PIECE_SAMPLES
            if (whole or part.filters) and len(part.positions):
                # Each piece of a compressed file is reached by decompressing all that is before it.
                most = PIECE_SAMPLES if part.is_compressed else pace
                part, rest = part.cut(max(most - read, 1), PIECE_BYTES - size)
                size, read = size + int(part.sizes.sum()), read + len(part.positions)
            else:
                rest = None
            piece.append(part)
            held += part.stop - part.start
            is_full = read >= most or size >= PIECE_BYTES
            if rest or is_full or held >= PIECE_SAMPLES or len(piece) >= PIECE_STEPS:
                began = time.monotonic()
                yield piece
                if read:
                    growth = PIECE_SECONDS / max(time.monotonic() - began, PIECE_SECONDS / 16)
                    pace = min(max(int(read * growth), FIRST_PIECE_SAMPLES), PIECE_SAMPLES)
                piece, size, read, held = [], 0, 0, 0
    if piece:
        yield piece


def scan(
    context: QueryContext, piece: list[Stretch], whole: bool = False
) -> Iterator[tuple[int, int, Outcome]]:
    """The stretch and position of each sample that matches or cannot be read, file by file.

    Without `whole`, a stretch that has no filter left for the dump is not read, and yields nothing.
    """
    requests, places = requests_for(piece, whole)
    for batch in context.workers.stream(read_requests, requests, whole) if requests else ():
        for request, at, outcome in batch:
            yield int(places[request][0][at]), int(places[request][1][at]), outcome


def requests_for(
    piece: list[Stretch], with_text: bool
) -> tuple[list[Request], list[tuple[Positions, Positions]]]:
    """One for each file, and for each of its samples the stretch and the position."""
    by_file: dict[tuple[str, bytes, DumpFilters], list[tuple[int, Positions, Leaves]]] = {}
    for nth, stretch in enumerate(piece):
        if with_text or stretch.filters:
            for positions, leaves in stretch.step.leaves(stretch.positions):
                key = leaves.path, leaves.bookmark, stretch.filters
                by_file.setdefault(key, []).append((nth, positions, leaves))
    requests, places = [], []
    for (_, _, filters), parts in by_file.items():
        stretches, position_lists, files = zip(*parts, strict=True)
        numbers = np.frombuffer(
            b"".join(f.numbers.tobytes() for f in files), files[0].numbers.dtype
        )
        episodes: list[Episode | None] = []
        for nth, positions, leaves in parts:
            step = piece[nth].step
            is_needed = (with_text or filters.wanted.texts) and has_side_file(step, leaves)
            episodes += (
                episodes_of(step, positions.tolist()) if is_needed else [None] * len(positions)
            )
        requests.append(Request(replace(files[0], numbers=numbers), filters, episodes))
        owners = np.repeat(stretches, list(map(len, position_lists)))
        places.append((owners, np.concatenate(position_lists)))
    return requests, places


def read_requests(
    requests: list[Request], whole: bool, progress: Progress
) -> Iterator[list[tuple[int, int, Outcome]]]:
    """Runs in a worker. Results come in batches, since each message has a cost."""
    batch, size = [], 0
    for nth, request in enumerate(requests):
        match = partial(_match, request.leaves.layout, filters=request.filters, whole=whole)
        for at, outcome in read_file(request, progress, match):
            batch.append((nth, at, outcome))
            size += 200 + (len(outcome.content) if isinstance(outcome, Match) else 0)
            if size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


def read_file(
    request: Request, progress: Progress, take: Callable[[Row, Beside], T | None]
) -> Iterator[tuple[int, T | Unread]]:
    """What `take` makes of each sample, if anything. A file that fails costs only its own."""
    leaves, filters, episodes = request
    path, waiting = encodable(leaves.path), np.ones(len(leaves.numbers), bool)
    files, layout = SideFiles(), leaves.layout
    try:
        for at, row in leaves.fetch(progress, None if any(episodes) else filters.wanted.words):
            if isinstance(row, Gone):
                yield at, Unread(path, encodable(str(row)))
            else:
                episode = episodes[at]
                beside = files.conversation(episode.sought, row, layout) if episode else Beside()
                if (taken := take(row, beside)) is not None:
                    yield at, taken
            waiting[at] = False
    except (OSError, DumpError) as error:
        unread = Unread(path, encodable(f"the dump could not be read: {error}"))
        yield from ((at, unread) for at in np.flatnonzero(waiting).tolist())
    finally:
        files.close()


def conversation_of(layout: Layout, row: Row, beside: Beside) -> Conversation:
    prompt, response = (first_present(row, each) for each in (layout.prompt, layout.response))
    return Conversation(prompt, response, beside.messages or first_present(row, layout.messages))


def _match(
    layout: Layout, row: Row, beside: Beside, filters: DumpFilters, whole: bool
) -> Match | None:
    # A row without metadata shows its own fields as that.
    metadata = row.get("metadata", row)
    for key, value in filters.metadata:
        if not (isinstance(metadata, dict) and is_value(shown(metadata, (key,)), value)):
            return None
    found, wanted = None, filters.wanted
    if wanted.texts and not (found := wanted.first_in(_searched(layout, row, beside, wanted))):
        return None
    content = msgspec.json.encode(sample_content(layout, row, beside)._asdict()) if whole else b""
    return Match(found, content)


def _searched(layout: Layout, row: Row, beside: Beside, wanted: Wanted) -> Iterator[str | float]:
    """The parts that were named, or else all that the pages show, in each form that they do."""
    talk = conversation_of(layout, row, beside)
    if wanted.parts:
        yield from (piece.text for part in wanted.parts for piece in talk.part(part))
        return
    for value in values_in(row):
        yield value
        if isinstance(value, str) and TRACEBACK in value:
            yield fold(value)
    messages = beside.messages or first_present(row, layout.messages)
    if beside.messages or isinstance(messages, LazyList):
        yield from values_in({"": [messages]})
    if talk.is_recorded:
        yield from (call.text for n in range(len(talk.messages)) for call in talk.recorded_calls(n))
