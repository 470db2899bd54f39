"""Text and bytes: read when short, left in the file when long."""

import xxhash

from exporter.containers.torch.source import CHUNK_BYTES, Window
from exporter.containers.torch.values import HEAD_BYTES, LONGEST_PLAIN_TEXT, LazyBytes, LazyText

_WIDEST_CHARACTER = 4
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def read_text(window: Window, start: int, size: int, *, is_bulk: bool) -> str | LazyText:
    """Text is hashed whole for the digest, unless it only carries an array or an image."""
    if size <= LONGEST_PLAIN_TEXT * _WIDEST_CHARACTER:
        stored = window.take(start, size)
        if len(stored.translate(None, _CONTINUATION_BYTES)) <= LONGEST_PLAIN_TEXT:
            return stored.decode("utf-8", "surrogatepass")
    head = window.take(start, HEAD_BYTES)
    return LazyText(window.entry, start, size, head, 0 if is_bulk else _hash(window, start, size))


def read_bytes(window: Window, start: int, size: int) -> bytes | LazyBytes:
    if size <= LONGEST_PLAIN_TEXT:
        return window.take(start, size)
    return LazyBytes(window.entry, start, size, window.take(start, HEAD_BYTES))


def _hash(window: Window, start: int, size: int) -> int:
    digest = xxhash.xxh3_64()
    stop = start + size
    while start < stop:
        at = window.cover(start, 1)
        part = memoryview(window.data)[at : at + min(stop - start, CHUNK_BYTES)]
        digest.update(part)
        start += len(part)
    return digest.intdigest()
