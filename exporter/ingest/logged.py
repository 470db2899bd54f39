"""Sorts the rows of trainers that log one buffer again and again, with evals in it, unmarked."""

from itertools import groupby
from pathlib import PurePath

import numpy as np
from xxhash import xxh3_64_intdigest

from exporter.ledger.batch import Batch, Segment
from exporter.trainers.layout import Layout, Logged
from exporter.trainers.places import Split


def sort_logged(batch: Batch, layout: Layout, path: str, before: Logged | None) -> Logged | None:
    """Has the layout give each row its split, or leave it out. Returns what was logged last.

    One log call is a line of several samples, or else a whole file. In a log of single rows,
    nothing shows where a call ended.
    """
    if not layout.splits_of or (batch.origin.step is None and not layout.leaves):
        return before
    table, segments, kept = batch.table, list[Segment](), list[int]()
    tasks, numbers = table.column("task"), table.numbers
    call_of = numbers["offset"] * (batch.origin.step is None)
    for split, step, start, stop in batch.segments:
        for _, call in groupby(range(start, stop), call_of.item):
            rows = list(call)
            texts = [(tasks[row], table.previews[row], numbers["characters"][row]) for row in rows]
            logged = Logged(step, [_hash(text[0]) for text in texts], list(map(_hash, texts)))
            # Where the rows name their split, that holds.
            is_named = any(each.split == "eval" for each in batch.segments)
            splits: list[Split | None] = [split] * len(rows)
            before = logged._replace(
                splits=splits if is_named else layout.splits_of(logged, before, PurePath(path))
            )
            for own, some in groupby(zip(before.splits, rows, strict=True), lambda pair: pair[0]):
                if own:
                    first = len(kept)
                    kept += (row for _, row in some)
                    segments.append(Segment(own, step, first, len(kept)))
    batch.table, batch.segments = table.take(np.array(kept, np.intp)), segments
    return before


def _hash(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode())
