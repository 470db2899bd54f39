"""Adds up the summaries of many steps, at a cost that hardly grows with their number.

The sums of aligned blocks of 10, 100, 1,000... steps are kept. A block is known by the ids and
versions of its steps, so a changed step only makes its blocks be looked for under another key.
"""

import threading
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import msgspec
from xxhash import xxh3_128

from exporter.ledger.records import Step
from exporter.signals.summary import Summary, pool

BLOCK_FACTOR = 10
MOST_BYTES = 48 << 20

_NUMBER, _ID, _VERSION = map(attrgetter, ("step", "id", "version"))
_decode = msgspec.msgpack.Decoder(Summary).decode


class Pools:
    """Blocks are kept encoded, which takes a tenth of the memory. The least used go first."""

    def __init__(self, read: Callable[[Sequence[Step]], list[Summary]]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._blocks: OrderedDict[bytes, bytes] = OrderedDict()
        self.size = 0
        """In bytes."""

    def of(self, steps: Sequence[Step]) -> Summary:
        """The steps are of one run and split, in ascending order."""
        if len(steps) <= 2:
            return pool(self._read(steps))
        hashed = xxh3_128(array("q", map(_ID, steps)))
        hashed.update(array("q", map(_VERSION, steps)))
        with self._lock:
            if kept := self._blocks.get(key := hashed.digest()):
                self._blocks.move_to_end(key)
        if kept:
            return _decode(kept)
        parts = self._read(steps) if len(steps) <= BLOCK_FACTOR else map(self.of, _blocks(steps))
        self._keep(key, msgspec.msgpack.encode(summary := pool(parts)))
        return summary

    def _keep(self, key: bytes, encoded: bytes) -> None:
        with self._lock:
            self.size += len(encoded) - len(self._blocks.get(key, b""))
            self._blocks[key] = encoded
            while self.size > MOST_BYTES:
                self.size -= len(self._blocks.popitem(last=False)[1])


def _blocks(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """The widest blocks that divide these steps."""
    width, start = 1, 0
    while steps[0].step // (width * BLOCK_FACTOR) != steps[-1].step // (width * BLOCK_FACTOR):
        width *= BLOCK_FACTOR
    while start < len(steps):
        stop = bisect_left(steps, (steps[start].step // width + 1) * width, start, key=_NUMBER)
        yield steps[start:stop]
        start = stop
