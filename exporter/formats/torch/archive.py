"""The file and its zip: positioned reads that notice when the writer truncates or rewrites it."""

import errno
import io
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import xxhash

from exporter.errors import Incomplete, NotADump, Unreadable
from exporter.formats.torch import limits
from exporter.storage.store import OpenFile

PICKLE = "data.pkl"
CHUNK_BYTES = 256 * 1024

_LOCAL_MAGIC, _END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD_BYTES = 22
_LONGEST_COMMENT = 0xFFFF
_ENCRYPTED = 1


class Source:
    """An open file, of which each read is whole and a sign of life."""

    def __init__(self, file: OpenFile, progress: Callable[[], None] | None) -> None:
        self.file, self.size, self._progress = file, file.signature.size, progress

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size:
            raise Unreadable("the zip directory points outside the file")
        if self._progress is not None:
            self._progress()
        data = self.file.read_at(offset, size)
        while len(data) < size:  # Network file systems may answer in parts.
            more = self.file.read_at(offset + len(data), size - len(data))
            if not more:
                raise Incomplete("the file shrank while it was read")
            data += more
        return data

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises Incomplete in place of a result or an error if the file changed meanwhile."""
        try:
            yield
        except (Unreadable, NotADump):
            self.file.require_unchanged()
            raise
        self.file.require_unchanged()


@dataclass(frozen=True, slots=True)
class Entry:
    """One member of the zip. Offsets count from its first byte."""

    source: Source
    name: str
    start: int
    size: int
    crc: int

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise Unreadable(f"{self.name} ends in the middle of a value")
        return self.source.read(self.start + offset, size)

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, stop - offset))


class Window:
    """The part of an entry that is in memory: `data`, which begins at offset `base`."""

    __slots__ = ("base", "data", "entry", "stop", "view")

    def __init__(self, entry: Entry, stop: int) -> None:
        self.entry = entry
        self.stop = stop
        self.base = 0
        self.data = b""
        self.view = memoryview(self.data)

    def cover(self, offset: int, size: int) -> int:
        """Brings in `size` bytes from `offset`, or all up to `stop`. Returns where they begin."""
        at = offset - self.base
        held = len(self.data)
        if at >= 0 and (at + size <= held or self.base + held == self.stop):
            return at
        self.data = self.entry.read(offset, max(0, min(max(size, CHUNK_BYTES), self.stop - offset)))
        self.base, self.view = offset, memoryview(self.data)
        return 0

    def take(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        at = self.cover(offset, size)
        return self.data[at : at + size]

    def require(self, end: int) -> None:
        if end > self.stop:
            raise Unreadable(f"{self.entry.name} ends in the middle of a value")


class Archive:
    """The members of a torch zip, by their names below its one top folder."""

    def __init__(self, source: Source) -> None:
        self.source = source
        _check_start(source)
        _check_finished(source)
        self._members = {info.filename.partition("/")[2]: info for info in _members(source)}
        if PICKLE not in self._members:
            raise NotADump(f"a zip without {PICKLE}, so not a file of torch.save")

    def entry(self, name: str) -> Entry:
        member = self._members.get(name)
        if member is None:
            raise Unreadable(f"the zip has no entry {name!r:.80}")
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & _ENCRYPTED:
            raise Unreadable(
                f"the zip entry {name!r:.80} is compressed or encrypted, which torch.save never "
                "does; unzip the file and pack it again with `zip -0 -r`"
            )
        header = self.source.read(member.header_offset, _LOCAL_HEADER.size)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        start = member.header_offset + len(header) + name_size + extra_size
        if magic != _LOCAL_MAGIC or start + member.file_size > self.source.size:
            raise Unreadable(f"the zip entry {name!r:.80} is not where the directory says")
        return Entry(self.source, name, start, member.file_size, member.CRC)

    @cached_property
    def big_endian(self) -> bool:
        return "byteorder" in self._members and self.entry("byteorder").read(0, 3) == b"big"

    def fingerprint(self) -> str | None:
        if self._members[PICKLE].CRC == 0:
            return None
        digest = xxhash.xxh3_128()
        for name, member in sorted(self._members.items()):
            # The rest is bookkeeping, among it an id that differs between equal saves.
            if name == PICKLE or name.startswith("data/"):
                digest.update(f"{name} {member.file_size} {member.CRC}\n".encode())
        return digest.hexdigest()


def _check_start(source: Source) -> None:
    start = source.read(0, min(source.size, 32))
    if not start:
        raise Incomplete("the file is empty")
    if _LOCAL_MAGIC.startswith(start[:4]) or start.startswith(_END_MAGIC):
        return
    if _LEGACY_MAGIC in start:
        raise Unreadable(
            "torch's legacy format, not a zip; save it without _use_new_zipfile_serialization=False"
        )
    if start[0] == 0x80 and start[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        raise Unreadable("a plain pickle, not a zip; write it with torch.save")
    if not any(start):
        raise Incomplete("the file starts with zeros: its content has not arrived yet")
    raise Unreadable(f"not a zip as torch.save writes it: the file starts with {start[:8]!r}")


def _check_finished(source: Source) -> None:
    """`zipfile` would call an unfinished file damaged, or take chance bytes in it for its end."""
    size = min(source.size, _END_RECORD_BYTES + _LONGEST_COMMENT)
    tail = source.read(source.size - size, size)
    at = size
    while (at := tail.rfind(_END_MAGIC, 0, at)) >= 0:
        end = at + _END_RECORD_BYTES
        if end + int.from_bytes(tail[end - 2 : end], "little") == size:
            return
    raise Incomplete("the zip has no directory yet")


class _LimitedReader(io.BufferedReader):
    """`zipfile` reads the directory in one call, whatever size the file claims for it."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > limits.ZIP_DIRECTORY_BYTES:
            raise Unreadable(f"the zip directory is over {limits.ZIP_DIRECTORY_BYTES:,} bytes")
        return super().read(size)


def _members(source: Source) -> list[zipfile.ZipInfo]:
    stream = _LimitedReader(source.file)
    try:
        return zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # EINVAL is a wild offset.
            raise
        raise Unreadable("the zip directory is damaged") from None
    finally:
        stream.detach()
