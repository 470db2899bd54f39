"""Reads what is new in a JSONL dump."""

import os
from collections.abc import Callable, Iterator

import msgspec

from exporter.formats.lines import Cursor, LineReader, open_lines
from exporter.layouts.registry import Layouts
from exporter.reading.identify import identify
from exporter.reading.job import Batch, Job, Segment, Signature, is_recent
from exporter.reading.parser import Parser


def read_jsonl(job: Job, progress: Callable[[], None]) -> Iterator[Batch]:
    layouts = Layouts(job.settings.layouts)
    with open_lines(job.path) as stream:
        signature = Signature.of(os.fstat(stream.fileno()))
        unsure = is_recent(signature.ctime_ns)
        reader = LineReader(stream, progress)
        cursor = msgspec.msgpack.decode(job.bookmark, type=Cursor) if job.bookmark else Cursor()
        if job.origin and cursor.offset and reader.resume(cursor):
            origin, from_start = job.origin, False
        else:
            origin, from_start = identify(job, stream, layouts), True
            stream.seek(0)
        parser = Parser(job, layouts.named(origin.layout), origin)

        def cut() -> Batch:
            bookmark = msgspec.msgpack.encode(reader.cursor)
            piece = Batch(origin, signature, bookmark, from_start, *parser.hand_over(), parser.note)
            if from_start and not piece.segments and origin.step is not None:
                piece.segments.append(Segment(origin.split or "train", origin.step, 0, 0))
            return piece

        for lines in reader.batches(parser.decoder.is_row):
            parser.add(lines)
            if parser.is_full:
                yield cut()
                from_start = False
        last = cut()
        last.is_last, last.torn, last.unsure = True, reader.torn, unsure
        yield last
