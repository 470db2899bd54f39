"""Text and bytes: read when short, left in the file when long."""

from collections.abc import Callable
from functools import partial

import xxhash

from exporter.containers.torch import limits
from exporter.containers.torch.source import Entry, Window
from exporter.containers.torch.values import LazyBytes, LazyText
from exporter.errors import Unreadable

LONGEST_PLAIN = 4096
HEAD_BYTES = 1024

_WIDEST_CHARACTER = 4
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _DecodedText(LazyText):
    """Made from bytes, and never made into bytes again: such a chain could be of any depth."""

    __slots__ = ()


def read_text(window: Window, start: int, size: int, *, is_bulk: bool) -> str | LazyText:
    """Text is hashed whole for the digest, unless it only carries an array or an image."""
    if size <= LONGEST_PLAIN * _WIDEST_CHARACTER:
        stored = window.take(start, size)
        if _is_short(stored):
            return stored.decode("utf-8", "surrogatepass")
    head = window.take(start, HEAD_BYTES)
    hashed = xxhash.xxh3_64_intdigest(head) if is_bulk else _hash(window, start, size)
    read = partial(_decode, partial(_load, window.entry, start, size), "utf-8")
    return LazyText(read, head.decode(errors="ignore"), size, hashed)


def read_bytes(window: Window, start: int, size: int) -> bytes | LazyBytes:
    if size <= LONGEST_PLAIN:
        return window.take(start, size)
    head = window.take(start, HEAD_BYTES)
    read = partial(_load, window.entry, start, size)
    return LazyBytes(read, head, size, xxhash.xxh3_64_intdigest(head))


def as_latin1(text: str | LazyText) -> bytes | LazyBytes:
    """Protocol 2 has no opcode for bytes, and writes them as text."""
    if isinstance(text, str):
        return text.encode("latin-1")
    if isinstance(text, _DecodedText):
        raise ValueError("it encodes a numpy string")

    def read() -> bytes:
        try:
            return text.load().encode("latin-1")
        except UnicodeEncodeError:
            raise Unreadable("a long byte string is damaged") from None

    return LazyBytes(read, text.head.encode("latin-1"), text.size, text.hashed)


def as_text(stored: bytes | LazyBytes, codec: str) -> str | LazyText:
    if isinstance(stored, bytes):
        return stored.decode(codec, "surrogatepass")
    read = partial(_decode, stored.load, codec)
    return _DecodedText(read, stored.head.decode(codec, "ignore"), stored.size, stored.hashed)


def _is_short(utf8: bytes) -> bool:
    if utf8.isascii():
        return len(utf8) <= LONGEST_PLAIN
    return len(utf8.translate(None, _CONTINUATION_BYTES)) <= LONGEST_PLAIN


def _hash(window: Window, start: int, size: int) -> int:
    digest = xxhash.xxh3_64()
    stop = start + size
    while start < stop:
        at = window.cover(start, 1)
        part = memoryview(window.data)[at : at + stop - start]
        digest.update(part)
        start += len(part)
    return digest.intdigest()


def _load(entry: Entry, start: int, size: int) -> bytes:
    limits.check_loadable(size)
    with entry.source.unchanged():
        return b"".join(entry.chunks(start, start + size))


def _decode(read: Callable[[], bytes], codec: str) -> str:
    try:
        return read().decode(codec, "surrogatepass")
    except UnicodeDecodeError:
        raise Unreadable(f"a long text is not valid {codec}") from None
