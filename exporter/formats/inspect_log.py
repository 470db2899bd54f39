"""An `.eval` log of Inspect: a zip with a JSON member for each sample, which is a row.

Inspect replaces the file at each flush, with the same members first. A row's location is its
number among them.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from exporter.errors import Incomplete, Unreadable
from exporter.formats.format import (
    LOCATION,
    LONGEST_ROW,
    Chunk,
    Empty,
    Format,
    Progress,
    Row,
    RowFile,
    Wanted,
    WrongForm,
)
from exporter.formats.json_text import BadLine, RowDecoder

# A sample's events repeat its conversation at every turn.
LONGEST_MEMBER = 4 * LONGEST_ROW
SAMPLES_AT_ONCE = 16
_ZSTD = 93
_LOCAL_HEADER = struct.Struct("<26xHH")


class Bookmark(msgspec.Struct, frozen=True):
    """How many samples have been read, and a hash of their digests."""

    offset: int
    fingerprint: int


class InspectLog(RowFile):
    """An open log. `zipfile` reads its directory, but knows zstd only from Python 3.14 on."""

    unit = "sample"

    def __init__(self, path: str, progress: Progress) -> None:
        super().__init__(path, progress)
        self._file, self._done = io.BufferedReader(self.source), 0

    def bookmark(self) -> dict[str, Any]:
        return msgspec.structs.asdict(Bookmark(self._done, self._fingerprint(self._done)))

    def resume(self, bookmark: bytes) -> bool:
        known = msgspec.msgpack.decode(bookmark, type=Bookmark)
        if known.offset and known.fingerprint == self._fingerprint(known.offset):
            self._done = known.offset
        return bool(self._done)

    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        if not self._samples:
            raise Empty("it has no samples yet")
        # What a log is follows from its name.
        return iter([{"id": None, "epoch": None} | self._about])

    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        decoder = RowDecoder(wanted.keys)
        while members := self._samples[self._done : self._done + SAMPLES_AT_ONCE]:
            rows, places, faults = [], [], []
            for at, member in enumerate(members, self._done):
                try:
                    rows.append(decoder.row(self._content(member)) | self._about)
                    places.append((at, 1, _digest(member), 0))
                except BadLine as fault:
                    faults.append((at + 1, str(fault)))
            self._done += len(members)
            locations = np.array(places, LOCATION)
            yield Chunk(rows, locations["offset"] + 1, locations, faults)

    def fetch(
        self, locations: NDArray[np.void], bookmark: bytes, containing: str | None
    ) -> Iterator[tuple[int, Row | None]]:
        by_digest = {_digest(member): member for member in self._samples}
        for at, digest in enumerate(locations["digest"].tolist()):
            member = by_digest.get(digest)
            yield at, RowDecoder().row(self._content(member)) | self._about if member else None

    @cached_property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        """A sample that was tried again is there twice, and the later one counts."""
        self._file.seek(0)
        if not b"PK".startswith(self._file.read(2)):
            raise WrongForm("not a zip, as the logs of Inspect are")
        try:
            return {each.filename: each for each in zipfile.ZipFile(self._file).infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise Incomplete("the zip has no directory yet") from None

    @cached_property
    def _samples(self) -> list[zipfile.ZipInfo]:
        return [each for name, each in self._members.items() if name.startswith("samples/")]

    @cached_property
    def _about(self) -> Row:
        header = self._members.get("_journal/start.json") or self._members.get("header.json")
        try:
            about = RowDecoder(["eval"]).row(self._content(header))["eval"] if header else {}
            return {"eval": {key: about.get(key) for key in ("task", "model")}}
        except (BadLine, KeyError, AttributeError):
            raise Unreadable("its header names no eval") from None

    def _fingerprint(self, count: int) -> int:
        return xxh3_64_intdigest(msgspec.msgpack.encode(list(map(_digest, self._samples[:count]))))

    def _content(self, member: zipfile.ZipInfo) -> bytes:
        self.progress()
        if max(member.file_size, member.compress_size) > LONGEST_MEMBER:
            raise BadLine(f"larger than {LONGEST_MEMBER >> 20} MiB, which is the limit")
        try:
            self._file.seek(member.header_offset)
            self._file.seek(sum(_LOCAL_HEADER.unpack(self._file.read(30))), io.SEEK_CUR)
            data, most = self._file.read(member.compress_size), member.file_size + 1
            if member.compress_type == _ZSTD:
                frames = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
                data = frames.read(most)
            elif member.compress_type == zipfile.ZIP_DEFLATED:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most)
        except (struct.error, zlib.error, zstandard.ZstdError):
            data = b""
        if zlib.crc32(data) != member.CRC:
            self.source.require_unchanged()
            raise Unreadable(f"its member {member.filename} is damaged")
        return data


def _digest(member: zipfile.ZipInfo) -> int:
    return xxh3_64_intdigest(f"{member.filename} {member.CRC} {member.file_size}".encode())


INSPECT_LOG = Format("inspect", (".eval",), InspectLog, can_grow=True)
