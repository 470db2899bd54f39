"""Writes rows in each file format, and reads them back without an index."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from bench.zstd_chunks import seekable_zstd
from exporter.errors import Gone
from exporter.ingest.dump import read_dump
from exporter.ledger.batch import Job
from exporter.signals.extract import ReadingSettings
from exporter.signals.table import SampleTable
from exporter.trainers.registry import Layouts
from exporter.transcripts.leaf import Leaves
from exporter.transcripts.matching import Wanted, values_in
from tests.support.dumps import lines, write, write_pt


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(
        rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), sink, **options
    )
    return sink.getvalue()


def document(row):
    return json.dumps(row, indent=2).encode()


WRITERS = {
    ".jsonl": lambda path, rows: write(path, lines(rows)),
    ".jsonl.gz": lambda path, rows: write(path, gzip.compress(lines(rows))),
    ".jsonl.zst": lambda path, rows: write(path, seekable_zstd(lines(rows), 1000)),
    ".parquet": lambda path, rows: write(path, parquet(rows, row_group_size=7)),
    ".pt": write_pt,
}


class Follower:
    """Reads a file again and again, each time from its last bookmark."""

    def __init__(self, path, **settings):
        self.path, self.settings = path, ReadingSettings(**settings)
        self.last = None
        self.table = None

    def read(self, at_rest=False):
        """Returns the indices of the samples that this read gave."""
        known = (self.last.origin, self.last.bookmark) if self.last else (None, None)
        job = Job(str(self.path), self.settings, None, *known, at_rest=at_rest)
        self.signs_of_life = 0
        self.batches = batches = list(read_dump(job, self._progress))
        self.from_start, self.last = batches[0].from_start, batches[-1]
        self.bad_rows = [bad_row for batch in batches for bad_row in batch.bad_rows]
        new = SampleTable.joined([batch.table for batch in batches])
        self.table = new if self.from_start else SampleTable.joined([self.table, new])
        return new.numbers["index"].tolist()

    def leaves(self, rows=slice(None)):
        layout = Layouts(self.settings.layouts).named(self.last.origin.layout)
        return Leaves(str(self.path), layout, self.last.bookmark, self.table.numbers[rows])

    def fetch(self, rows=slice(None)):
        self.signs_of_life = 0
        return dict(self.leaves(rows).fetch(self._progress))

    def find(self, text):
        """The text around the match in each sample that has one, or Gone."""
        wanted, found = Wanted((text,)), {}
        for at, row in self.leaves().fetch(self._progress, wanted.words):
            if isinstance(row, Gone):
                found[at] = row
            elif excerpt := wanted.first_in(values_in(row)):
                found[at] = excerpt.text
        return found

    def _progress(self):
        self.signs_of_life += 1


def followed(path, **settings):
    follower = Follower(path, **settings)
    follower.read()
    return follower
