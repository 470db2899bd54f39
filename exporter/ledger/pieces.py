"""Makes a batch ready for the ledger. Workers do this, so that the server process has little to do.

Most pieces are the whole of a new step, and are then stored just as they come.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from exporter.formats.registry import format_of
from exporter.ledger.batch import Batch, Origin, Piece, Segment
from exporter.ledger.packing import Chunk, chunks_of, pack
from exporter.ledger.records import Sketch
from exporter.ledger.restarts import FileFacts, sketch_of_one_read
from exporter.signals.registry import BUILT_IN
from exporter.signals.step import StepSamples
from exporter.signals.summarise import summarise_each
from exporter.signals.table import NO_SAMPLES, SampleTable, Selection, tally_of
from exporter.trainers.layout import Layout
from exporter.trainers.places import Split

ENDINGS = ("stop_reason", "status")

Tally = list[tuple[str, str, str | None, int]]
"""How many samples had each ending: its signal, its name, their dataset and their number."""


class Whole(NamedTuple):
    """What follows from the rows of a piece, if they are all that its step has."""

    sketch: Sketch
    summary: bytes
    tally: Tally


class PieceRows(NamedTuple):
    """The rows of a piece."""

    chunks: list[Chunk]
    whole: Whole | None = None


def facts_of(path: str, origin: Origin, layout: Layout) -> FileFacts:
    can_grow = format_of(path).can_grow
    by_task, is_log = layout.slot == "task", origin.step is None
    return FileFacts(path, is_log, can_grow, layout.redo, by_task, layout.shares_steps)


def tally_endings(samples: StepSamples, rows: Selection = slice(None)) -> Tally:
    datasets, tally = samples.table.column("dataset"), []
    for signal in ENDINGS:
        endings = samples.endings(signal)
        pairs = datasets.codes.astype(np.int64) * len(endings.names) + endings.codes
        for pair, number in tally_of(pairs[rows]):
            dataset, ending = divmod(pair, len(endings.names))
            tally.append((signal, endings.names[ending], datasets.names[dataset], number))
    return tally


def in_pieces(batches: Sequence[tuple[Batch, FileFacts]]) -> list[Batch]:
    """Moves each batch's table into a piece for each step."""
    found = [(batch, *each) for batch, facts in batches for each in _steps_in(batch, facts)]
    summaries = summarise_each(samples for *_, samples, sketch in found if sketch)
    for batch, split, step, samples, sketch in found:
        if sketch:
            whole = Whole(sketch, msgspec.msgpack.encode(next(summaries)), tally_endings(samples))
            packed = msgspec.msgpack.encode(PieceRows(chunks_of(samples), whole))
        else:
            packed = loose_rows(samples.table)
        numbers = samples.table.numbers
        end = numbers["offset"].item(-1) + numbers["length"].item(-1) if len(samples) else 0
        batch.pieces.append(Piece(split, step, len(samples), end, packed))
    for batch, _ in batches:
        batch.table, batch.segments = NO_SAMPLES, []
    return [batch for batch, _ in batches]


def loose_rows(rows: SampleTable) -> bytes:
    chunks = [Chunk(0, 0, 0, None, None, pack(rows))] if len(rows) else []
    return msgspec.msgpack.encode(PieceRows(chunks))


def _steps_in(
    batch: Batch, facts: FileFacts
) -> Iterator[tuple[Split, int, StepSamples, Sketch | None]]:
    """Each has a sketch if its rows here are likely to be all that it has."""
    by_step: dict[tuple[Split, int], list[Segment]] = defaultdict(list)
    for segment in batch.segments:
        by_step[segment.split, segment.step].append(segment)
    is_alone = not (facts.shares_steps or facts.rank or batch.known_to)
    for (split, step), own in by_step.items():
        if len(own) == 1:
            rows = batch.table.take(slice(own[0].start, own[0].stop))
        else:
            rows = batch.table.take(np.concatenate([np.arange(s.start, s.stop) for s in own]))
        rows, sketch = BUILT_IN.at_step(rows, step), None
        begins = batch.from_start or own[0] is not batch.segments[0]
        ends = batch.is_last or own[-1] is not batch.segments[-1]
        if is_alone and begins and ends and len(rows):
            sketch = sketch_of_one_read(rows, facts, split == "train")
        yield split, step, StepSamples(rows), sketch
