"""Makes a batch ready for the ledger. Workers do this, so that the server process has little to do.

Most pieces are the whole of a new step, and are then stored just as they come.
"""

from collections import defaultdict
from typing import NamedTuple

import msgspec
import numpy as np

from exporter.formats.registry import format_of
from exporter.ledger.batch import Batch, Origin, Piece, Segment
from exporter.ledger.packing import Chunk, chunks_of, pack
from exporter.ledger.records import Sketch
from exporter.ledger.restarts import FileFacts, Written
from exporter.signals.registry import BUILT_IN
from exporter.signals.step import StepSamples
from exporter.signals.summarise import summarise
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
    return FileFacts(path, origin.step is None, can_grow, layout.redo, layout.slot == "task")


def tally_endings(samples: StepSamples, rows: Selection = slice(None)) -> Tally:
    datasets, tally = samples.table.column("dataset"), []
    for signal in ENDINGS:
        endings = samples.endings(signal)
        pairs = datasets.codes.astype(np.int64) * len(endings.names) + endings.codes
        for pair, number in tally_of(pairs[rows]):
            dataset, ending = divmod(pair, len(endings.names))
            tally.append((signal, endings.names[ending], datasets.names[dataset], number))
    return tally


def in_pieces(batch: Batch, path: str, layout: Layout) -> Batch:
    """Moves the batch's table into a piece for each step."""
    by_step: dict[tuple[Split, int], list[Segment]] = defaultdict(list)
    for segment in batch.segments:
        by_step[segment.split, segment.step].append(segment)
    facts = facts_of(path, batch.origin, layout)
    is_alone = not (layout.shares_steps or facts.rank or batch.known_to)
    for (split, step), own in by_step.items():
        if len(own) == 1:
            rows = batch.table.take(slice(own[0].start, own[0].stop))
        else:
            rows = batch.table.take(np.concatenate([np.arange(s.start, s.stop) for s in own]))
        rows = BUILT_IN.at_step(rows, step)
        begins = batch.from_start or own[0] is not batch.segments[0]
        ends = batch.is_last or own[-1] is not batch.segments[-1]
        if is_alone and begins and ends and len(rows):
            packed = _as_whole_step(rows, facts, split)
        else:
            packed = loose_rows(rows)
        last = rows.numbers[["offset", "length"]][-1].tolist() if len(rows) else (0, 0)
        batch.pieces.append(Piece(split, step, len(rows), sum(last), packed))
    batch.table, batch.segments = NO_SAMPLES, []
    return batch


def loose_rows(rows: SampleTable) -> bytes:
    chunks = [Chunk(0, 0, 0, None, None, pack(rows))] if len(rows) else []
    return msgspec.msgpack.encode(PieceRows(chunks))


def _as_whole_step(rows: SampleTable, facts: FileFacts, split: Split) -> bytes:
    rows.numbers["first_offset"] = rows.numbers["offset"]
    sketch = Written(rows, {0: facts}, split == "train").sketch()
    rows.numbers["first_offset"] = 0
    if sketch.restarts:
        return loose_rows(rows)
    samples = StepSamples(rows)
    whole = Whole(sketch, msgspec.msgpack.encode(summarise(samples)), tally_endings(samples))
    return msgspec.msgpack.encode(PieceRows(chunks_of(samples), whole))
