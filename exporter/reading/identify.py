"""Finds out what a JSONL file is, from its path and its first lines."""

import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath

from exporter.errors import Incomplete, NotADump, Unreadable
from exporter.formats.format import Row
from exporter.formats.jsonl import BadLine, RowDecoder, content_of, misformat
from exporter.formats.lines import LONGEST_LINE, OVERLONG, open_lines
from exporter.layouts.layout import Layout, first_present
from exporter.layouts.places import (
    Place,
    last_number_in_name,
    usual_place,
)
from exporter.layouts.plain import PLAIN
from exporter.layouts.registry import Layouts, LooksLikeADump
from exporter.reading.job import Job, Origin

SNIFFED_BYTES = 64 << 10
SNIFFED_LINES = 100

_SAMPLE_WORDS = (b'"reward"', b'"score"', b'"sample_index"', b'stop_reason"')


class Empty(Incomplete):
    """Every dump is empty for a moment, so only one that stays empty is an empty step."""


def identify(job: Job, stream: io.BufferedIOBase, layouts: Layouts) -> Origin:
    path = PurePath(job.path)
    head = stream.read(SNIFFED_BYTES)
    stream.seek(0)
    expected = usual_place(path).step is not None or layouts.by_path(path) is not None
    if len(head) < SNIFFED_BYTES and not content_of(head):
        return _identify_empty(job, layouts, expected)
    if cause := misformat(head, job.path):
        has_samples = any(word in head.replace(b"\0", b"") for word in _SAMPLE_WORDS)
        is_jsonl = ".jsonl" in path.name.lower()
        if (has_samples and (expected or is_jsonl)) or (expected and is_jsonl):
            raise Unreadable(cause)
        raise (LooksLikeADump if has_samples else NotADump)(cause)

    rows: list[Row] = []
    layout = layouts.for_jsonl(path, _first_rows(stream, rows, expected or bool(job.origin)))
    place = layout.locate(path) or usual_place(path)
    if place.step is None and all(first_present(row, layout.step) is None for row in rows):
        place = _place_without_step(place, path, layout, stream)
    return Origin.of(job, layout, place)


def _first_rows(stream: io.BufferedIOBase, seen: list[Row], expected: bool) -> Iterator[Row]:
    decoder, first_fault = RowDecoder(), None
    lines = iter(lambda: stream.readline(LONGEST_LINE), b"")
    for line in islice(filter(content_of, lines), SNIFFED_LINES):
        try:
            seen.append(decoder.row(line))
        except BadLine as fault:
            if line.endswith(b"\n"):
                first_fault = first_fault or str(fault)
            elif len(line) == LONGEST_LINE:
                first_fault = first_fault or OVERLONG
        else:
            yield seen[-1]
    if not seen and expected and first_fault is None:
        raise Incomplete("its first line is not finished")
    if not seen:
        raise (Unreadable if expected else NotADump)(
            f"no line is a row; the first is {first_fault}"
        )


def _place_without_step(
    place: Place, path: PurePath, layout: Layout, stream: io.BufferedIOBase
) -> Place:
    more_rows = _first_rows(stream, [{}], expected=False)
    if any(first_present(row, layout.step) is not None for row in more_rows):
        return place
    if (number := last_number_in_name(path.name)) is None:
        raise LooksLikeADump(
            "it holds samples, but neither its name nor a `step` field gives the step"
        )
    return place._replace(step=number)


def _identify_empty(job: Job, layouts: Layouts, expected: bool) -> Origin:
    path = PurePath(job.path)
    if (
        not expected
        or "trajectory" in path.parts[-2:]
        or path.name.startswith("aggregated_results")
    ):
        raise NotADump("it is empty")
    if not job.at_rest:
        raise Empty("it is empty")
    if job.origin:
        return job.origin
    layout = layouts.by_path(path) or _layout_of_neighbours(path, layouts)
    return Origin.of(job, layout, layout.locate(path) or usual_place(path))


def _layout_of_neighbours(path: PurePath, layouts: Layouts) -> Layout:
    """An empty step belongs to the same run as the steps beside it."""
    with os.scandir(path.parent) as entries:
        steps = (
            e for e in entries if ".jsonl" in e.name.lower() and e.is_file() and e.stat().st_size
        )
        neighbours = [entry.path for entry in islice(steps, 3)]
    for neighbour in neighbours:
        try:
            with open_lines(neighbour) as stream:
                return layouts.for_jsonl(
                    PurePath(neighbour), _first_rows(stream, [], expected=False)
                )
        except (NotADump, Incomplete, Unreadable, PermissionError):
            continue
    return PLAIN
