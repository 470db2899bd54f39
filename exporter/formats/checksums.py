"""Tells whether a file still starts with what was read from it."""

from collections.abc import Callable
from typing import Self

from xxhash import xxh3_64, xxh3_64_digest

BLOCK = 256 << 10
HASH_SIZE = 8
SPOT_CHECKS = 16


class Checksums:
    """A hash for each block of the first `length` bytes. The last block may be partial."""

    def __init__(self) -> None:
        self.length = 0
        self._whole_blocks = bytearray()
        self._open_block = xxh3_64()

    @classmethod
    def verified(
        cls, hashes: bytes, length: int, read: Callable[[int, int], bytes], spot_check: bool
    ) -> Self | None:
        """Checksums to go on with, unless `read(offset, size)` gives other bytes than before.

        A file that grows is looked at many times a minute, so a spot check compares only some
        blocks, evenly spread.
        """
        blocks, block = -(-length // BLOCK), b""
        numbers = list(range(blocks))
        if spot_check and blocks > SPOT_CHECKS:
            numbers = [(blocks - 1) * nth // (SPOT_CHECKS - 1) for nth in range(SPOT_CHECKS)]
        for number in numbers:
            block = read(number * BLOCK, min(BLOCK, length - number * BLOCK))
            if xxh3_64_digest(block) != hashes[number * HASH_SIZE : (number + 1) * HASH_SIZE]:
                return None
        checksums = cls()
        checksums.length = length // BLOCK * BLOCK
        checksums._whole_blocks += hashes[: length // BLOCK * HASH_SIZE]
        if length % BLOCK:
            checksums.add(block)
        return checksums

    @property
    def hashes(self) -> bytes:
        partial = self._open_block.digest() if self.length % BLOCK else b""
        return bytes(self._whole_blocks) + partial

    def add(self, data: bytes) -> None:
        if self.length % BLOCK + len(data) < BLOCK:
            self._open_block.update(data)
            self.length += len(data)
            return
        rest = memoryview(data)
        while rest:
            piece = rest[: BLOCK - self.length % BLOCK]
            self._open_block.update(piece)
            self.length += len(piece)
            rest = rest[len(piece) :]
            if self.length % BLOCK == 0:
                self._whole_blocks += self._open_block.digest()
                self._open_block.reset()

    def copy(self) -> Self:
        twin = type(self)()
        twin.length, twin._whole_blocks = self.length, self._whole_blocks.copy()
        twin._open_block = self._open_block.copy()
        return twin
