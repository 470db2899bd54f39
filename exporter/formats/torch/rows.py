"""A `torch.save` file with a list of `samples`. A row's location is its range in the pickle."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.errors import NotADump, Unreadable
from exporter.formats.format import (
    LOCATION,
    Chunk,
    Format,
    NoRows,
    Progress,
    Row,
    RowFile,
    Wanted,
)
from exporter.formats.torch.file import TorchFile
from exporter.formats.torch.values import Record

# Each sample holds its short texts and its metadata, which can be a whole conversation.
SAMPLES_AT_ONCE = 128


class Bookmark(msgspec.Struct, frozen=True):
    """A torch file is always read whole, so this only tells whether it has changed."""

    size: int
    fingerprint: str | None
    directory: bytes
    """What `TorchFile.sample_at` needs."""


class TorchDump(RowFile):
    """An open torch file. It is walked once: the chunks that `first_rows` took are kept."""

    unit = "sample"

    def __init__(self, path: str, progress: Progress) -> None:
        super().__init__(path, progress)
        self._size = self.source.signature.size
        self._file = TorchFile(self.source, progress)
        self._known: Bookmark | None = None
        self._chunks: Iterator[Chunk] = iter(())

    def bookmark(self) -> dict[str, Any]:
        known = self._known or Bookmark(self._size, self._file.fingerprint, self._file.directory)
        return msgspec.structs.asdict(known)

    def resume(self, bookmark: bytes) -> bool:
        known = msgspec.msgpack.decode(bookmark, type=Bookmark)
        if known.size == self._size and known.fingerprint == (self._file.fingerprint or ""):
            self._known = known
        return self._known is not None

    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        chunks, taken = self._walk(wanted.keys), []
        for chunk in chunks:
            taken.append(chunk)
            if chunk.rows:
                break
        if taken and not taken[-1].rows:
            raise Unreadable("none of its samples is a dict")
        self._chunks = chain(taken, chunks)
        return iter(taken[-1].rows if taken else ())

    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        return self._chunks

    def fetch(
        self, locations: NDArray[np.void], bookmark: bytes, containing: str | None
    ) -> Iterator[tuple[int, Row | None]]:
        directory = msgspec.msgpack.decode(bookmark, type=Bookmark).directory
        places = locations[["offset", "digest", "bulk_digest"]].tolist()
        for at, (offset, digest, bulk_digest) in enumerate(places):
            record = self._file.sample_at(offset, directory)
            # An older index has no digest of the bulk.
            is_same = digest == record.digest and bulk_digest in (0, record.bulk_digest)
            yield at, record.fields if is_same else None

    def _walk(self, keys: frozenset[str] | None) -> Iterator[Chunk]:
        items = enumerate(((_light(r.fields, keys), _location_of(r)) for r in self._records()), 1)
        while batch := list(islice(items, SAMPLES_AT_ONCE)):
            good = [(row, number, at) for number, (row, at) in batch if row is not None]
            yield Chunk(
                [row for row, _, _ in good],
                np.array([number for _, number, _ in good], np.int64),
                np.array([at for _, _, at in good], LOCATION),
                [(number, "not a dict") for number, (row, _) in batch if row is None],
            )

    def _records(self) -> Iterator[Record]:
        try:
            yield from self._file.samples()
        except NotADump as error:
            raise NoRows(str(error)) from None
        self.header.update(self._file.header)


def _light(fields: Any, keys: frozenset[str] | None) -> Row | None:
    """A chunk must not keep what the walk could not step over. The keys tell the trainer."""
    if not isinstance(fields, dict):
        return None
    return {key: value if keys is None or key in keys else None for key, value in fields.items()}


def _location_of(record: Record) -> tuple[int, int, int, int]:
    return record.offset, record.length, record.digest, record.bulk_digest


TORCH = Format("torch", (".pt", ".pth"), TorchDump, can_grow=False, priority=1, is_one_step=True)
