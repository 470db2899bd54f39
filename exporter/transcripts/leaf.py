"""One sample, read back from where the index says that it lies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from exporter.containers.torch import TorchFile, plain
from exporter.errors import DumpError, Gone
from exporter.formats.format import Row
from exporter.formats.jsonl import RowDecoder, content_of
from exporter.formats.lines import open_lines
from exporter.layouts.layout import Layout, Sources, first_present
from exporter.reading.job import is_torch
from exporter.reading.torch import TorchBookmark

_CHANGED = "has changed since this sample was indexed"


@dataclass(frozen=True)
class Leaf:
    path: str
    layout: Layout
    bookmark: bytes
    offset: int
    length: int
    number: int
    """Among the samples of its row."""
    digest: int

    @contextmanager
    def open(self) -> Iterator[Row]:
        """Raises Gone unless the file still holds this very sample. Lazy values load inside."""
        try:
            if not os.path.isfile(self.path):
                os.stat(self.path)  # To tell failing storage from a missing file.
                raise Gone("it is no longer a file")
            if is_torch(self.path):
                with TorchFile(self.path) as file:
                    yield self._from_torch(file)
            else:
                yield self._from_jsonl()
        except (FileNotFoundError, NotADirectoryError):
            raise Gone(f"the text is gone: {self.path} has been deleted") from None
        except DumpError:
            raise Gone(f"the text is gone: {self.path} {_CHANGED}") from None

    def _from_torch(self, file: TorchFile) -> Row:
        directory = msgspec.msgpack.decode(self.bookmark, type=TorchBookmark).directory
        record = file.sample_at(self.offset, directory)
        if record.digest != self.digest:
            raise Gone(_CHANGED)
        row: Row = record.fields
        return row

    def _from_jsonl(self) -> Row:
        with open_lines(self.path) as stream:
            stream.seek(self.offset)
            line = stream.read(self.length)
        if xxh3_64_intdigest(content_of(line)) != self.digest:
            raise Gone(_CHANGED)
        return self.layout.samples_in(RowDecoder().row(line))[self.number]


def shown(row: Row, sources: Sources) -> Any:
    """A field in a form that JSON can hold."""
    return plain(first_present(row, sources))
