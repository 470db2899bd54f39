"""The zip around the pickle. Unlike `zipfile`, this tells an unfinished file from a damaged one."""

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import xxhash

from exporter.containers.torch import limits
from exporter.containers.torch.source import Entry, Source
from exporter.errors import Incomplete, NotADump, Unreadable

PICKLE = "data.pkl"

LOCAL_MAGIC = b"PK\x03\x04"
MEMBER_MAGIC = b"PK\x01\x02"
END_MAGIC = b"PK\x05\x06"
END64_MAGIC = b"PK\x06\x06"
LOCATOR_MAGIC = b"PK\x06\x07"
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

LOCAL = struct.Struct("<4s22xHH")
MEMBER = struct.Struct("<4s4xHH4xIIIHHH8xI")
END = struct.Struct("<4s8xIIH")
END64 = struct.Struct("<4s36xQQ")
LOCATOR = struct.Struct("<4s4xQ4x")
EXTRA = struct.Struct("<HH")

LONGEST_COMMENT = 0xFFFF
ZIP64_EXTRA = 1
IN_ZIP64_EXTRA = 0xFFFFFFFF
ENCRYPTED = 1


class Member(NamedTuple):
    header_offset: int
    size: int
    crc: int
    stored: bool


class Archive:
    """The members of a torch zip, by their names below its one top folder."""

    def __init__(self, source: Source) -> None:
        self.source = source
        _check_start(source)
        try:
            members = _members(source.read(*_find_directory(source)))
            self._members = {name.partition("/")[2]: member for name, member in members}
        except struct.error:
            raise Unreadable("the zip directory is damaged") from None
        if PICKLE not in self._members:
            raise NotADump(f"a zip without {PICKLE}, so not a file of torch.save")

    def entry(self, name: str) -> Entry:
        member = self._members.get(name)
        if member is None:
            raise Unreadable(f"the zip has no entry {name!r:.80}")
        if not member.stored:
            raise Unreadable(
                f"the zip entry {name!r:.80} is compressed or encrypted, which torch.save never "
                "does; unzip the file and pack it again with `zip -0 -r`"
            )
        magic, name_size, extra_size = LOCAL.unpack(
            self.source.read(member.header_offset, LOCAL.size)
        )
        start = member.header_offset + LOCAL.size + name_size + extra_size
        if magic != LOCAL_MAGIC or start + member.size > self.source.size:
            raise Unreadable(f"the zip entry {name!r:.80} is not where the directory says")
        return Entry(self.source, name, start, member.size, member.crc)

    @cached_property
    def big_endian(self) -> bool:
        return "byteorder" in self._members and self.entry("byteorder").read(0, 3) == b"big"

    def fingerprint(self) -> str | None:
        if self._members[PICKLE].crc == 0:
            return None
        digest = xxhash.xxh3_128()
        for name, member in sorted(self._members.items()):
            # The rest is bookkeeping, among it an id that differs between equal saves.
            if name == PICKLE or name.startswith("data/"):
                digest.update(f"{name} {member.size} {member.crc}\n".encode())
        return digest.hexdigest()


def _check_start(source: Source) -> None:
    start = source.read(0, min(source.size, 32))
    if not start:
        raise Incomplete("the file is empty")
    if LOCAL_MAGIC.startswith(start[:4]) or start.startswith(END_MAGIC):
        return
    if LEGACY_MAGIC in start:
        raise Unreadable(
            "torch's legacy format, not a zip; save it without _use_new_zipfile_serialization=False"
        )
    if start[0] == 0x80 and start[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        raise Unreadable("a plain pickle, not a zip; write it with torch.save")
    if not any(start):
        raise Incomplete("the file starts with zeros: its content has not arrived yet")
    raise Unreadable(f"not a zip as torch.save writes it: the file starts with {start[:8]!r}")


def _find_directory(source: Source) -> tuple[int, int]:
    end_offset, offset, size = _find_end(source)
    if end_offset >= LOCATOR.size:
        magic, end64_offset = LOCATOR.unpack(source.read(end_offset - LOCATOR.size, LOCATOR.size))
        if magic == LOCATOR_MAGIC:
            magic, size, offset = END64.unpack(source.read(end64_offset, END64.size))
            if magic != END64_MAGIC:
                raise Unreadable("the zip64 directory is damaged")
    if size > limits.ZIP_DIRECTORY_BYTES:
        raise Unreadable(f"the zip directory is over {limits.ZIP_DIRECTORY_BYTES:,} bytes")
    return offset, size


def _find_end(source: Source) -> tuple[int, int, int]:
    """The offset of the end record, and the directory's offset and size as it gives them."""
    tail_offset = max(0, source.size - END.size - LONGEST_COMMENT)
    tail = source.read(tail_offset, source.size - tail_offset)
    at = len(tail)
    while (at := tail.rfind(END_MAGIC, 0, at)) >= 0:
        if at + END.size <= len(tail):
            _, size, offset, comment_size = END.unpack_from(tail, at)
            # The magic alone can be chance bytes in the data of an unfinished file.
            if at + END.size + comment_size == len(tail):
                return tail_offset + at, offset, size
    raise Incomplete("the zip has no directory yet")


def _members(directory: bytes) -> Iterator[tuple[str, Member]]:
    at = 0
    while at < len(directory):
        (
            magic,
            flags,
            method,
            crc,
            packed_size,
            size,
            name_size,
            extra_size,
            comment_size,
            offset,
        ) = MEMBER.unpack_from(directory, at)
        if magic != MEMBER_MAGIC:
            raise Unreadable("the zip directory is damaged")
        name_at = at + MEMBER.size
        extra_at = name_at + name_size
        at = extra_at + extra_size + comment_size
        if IN_ZIP64_EXTRA in (size, packed_size, offset):
            extra = directory[extra_at : extra_at + extra_size]
            size, packed_size, offset = _widen(extra, size, packed_size, offset)
        stored = method == 0 and not flags & ENCRYPTED
        yield (
            directory[name_at:extra_at].decode(errors="replace"),
            Member(offset, size, crc, stored),
        )


def _widen(extra: bytes, *fields: int) -> Iterator[int]:
    """Fills in the fields that did not fit 32 bits."""
    at = 0
    while (header := EXTRA.unpack_from(extra, at))[0] != ZIP64_EXTRA:
        at += EXTRA.size + header[1]
    at += EXTRA.size
    for field in fields:
        if field == IN_ZIP64_EXTRA:
            yield struct.unpack_from("<Q", extra, at)[0]
            at += 8
        else:
            yield field
