"""Reads a torch dump, which is one step and is always read whole."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import PurePath

import msgspec

from exporter.containers.torch import Record, TorchFile
from exporter.errors import NotADump, Unreadable
from exporter.layouts.layout import Layout
from exporter.layouts.places import HIGHEST_STEP, last_number_in_name, usual_place
from exporter.layouts.registry import Layouts, LooksLikeADump
from exporter.reading.job import (
    MOST_SAMPLES,
    TOO_MANY_SAMPLES,
    Batch,
    Job,
    Origin,
    Segment,
    Signature,
    is_recent,
)
from exporter.samples import values
from exporter.samples.columns import Columns
from exporter.samples.extract import extract, sample_keys
from exporter.samples.table import SampleTable

# Each sample holds its short texts and its metadata, which can be a whole conversation.
SAMPLES_AT_ONCE = 128


class TorchBookmark(msgspec.Struct, frozen=True):
    size: int
    fingerprint: str | None
    directory: bytes
    """What `TorchFile.sample_at` needs."""


def read_torch(job: Job, progress: Callable[[], None]) -> Iterator[Batch]:
    signature = Signature.of(os.stat(job.path))
    unsure = is_recent(signature.ctime_ns)
    with TorchFile(job.path, progress) as file:
        if job.origin and job.bookmark and file.fingerprint:
            known = msgspec.msgpack.decode(job.bookmark, type=TorchBookmark)
            if (known.size, known.fingerprint) == (signature.size, file.fingerprint):
                yield Batch(job.origin, signature, job.bookmark, False, is_last=True, unsure=unsure)
                return
        try:
            layout, table, bad_rows = _read_samples(file, job)
        except NotADump as error:
            if usual_place(PurePath(job.path)).step is None:
                raise
            raise LooksLikeADump(str(error)) from None
        origin = _origin(job, layout, values.count(file.header.get("rollout_id")))
        bookmark = msgspec.msgpack.encode(
            TorchBookmark(signature.size, file.fingerprint, file.directory)
        )
    assert origin.step is not None
    segment = Segment(origin.split or "train", origin.step, 0, len(table))
    yield Batch(
        origin, signature, bookmark, True, table, [segment], bad_rows, is_last=True, unsure=unsure
    )


def _read_samples(file: TorchFile, job: Job) -> tuple[Layout, SampleTable, list[str]]:
    layouts, path = Layouts(job.settings.layouts), PurePath(job.path)
    layout, tables, bad_rows = None, [], []
    keys = {key for each in layouts.of_torch for key in sample_keys(each, job.settings)}
    numbered = enumerate((_lightened(record, keys) for record in file.samples()), 1)
    while batch := list(islice(numbered, SAMPLES_AT_ONCE)):
        if batch[-1][0] > MOST_SAMPLES:
            raise Unreadable(TOO_MANY_SAMPLES)
        bad_rows += [f"sample {n}: not a dict" for n, r in batch if not isinstance(r.fields, dict)]
        if records := [record for _, record in batch if isinstance(record.fields, dict)]:
            layout = layout or layouts.for_torch(path, [record.fields for record in records])
            tables.append(_table_of(records, layout, job))
    if bad_rows and not tables:
        raise Unreadable("none of its samples is a dict")
    table = SampleTable.joined(tables)
    return layout or layouts.for_torch(path, []), table, bad_rows


def _lightened(record: Record, keys: set[str]) -> Record:
    """A batch must not keep what the reader could not step over. The keys tell the trainer."""
    if not isinstance(record.fields, dict):
        return record
    fields = {key: value if key in keys else None for key, value in record.fields.items()}
    return Record(fields, *record[1:])


def _table_of(records: list[Record], layout: Layout, job: Job) -> SampleTable:
    table = extract(Columns([record.fields for record in records]), layout, job.settings)
    table.numbers["offset"] = [record.offset for record in records]
    table.numbers["length"] = [record.length for record in records]
    table.numbers["digest"] = [record.digest for record in records]
    return table


def _origin(job: Job, layout: Layout, rollout_id: int | None) -> Origin:
    path = PurePath(job.path)
    place = layout.locate(path) or usual_place(path)
    steps = (place.step, rollout_id, last_number_in_name(path.name))
    step = next((step for step in steps if step is not None and step <= HIGHEST_STEP), None)
    if step is None:
        raise LooksLikeADump(
            "it holds samples, but neither its name nor `rollout_id` gives the step"
        )
    if (
        place.step is None
        and place.folder.name.lstrip("0") == str(step).lstrip("0")
        and place.folder.name
    ):
        place = usual_place(place.folder.with_suffix(".pt"))._replace(split=place.split)
    return Origin.of(job, layout, place._replace(step=step))
