"""Steps over per-token lists, which pickle writes as batches: MARK, up to 1,000 items, APPENDS.

Every opcode of a batch is checked, so a count is exact. A batch that holds anything unexpected is
left to the machine.
"""

import re
from typing import NamedTuple

from exporter.containers.torch import opcodes as op
from exporter.containers.torch.source import Window

BATCH = 1000
FEWEST_NUMBERS = 32
FEWEST_STRINGS = 256
LONGEST_STRING = 128

NUMBER_OPCODES = frozenset({*op.NUMBERS, op.NONE, op.NEWTRUE, op.NEWFALSE})
STRING_OPCODES = frozenset({op.BINUNICODE, *op.GETS})

_NUMBER_BATCH_BYTES = BATCH * 9 + 2
_STRING_BATCH_BYTES = 32 * 1024

_WIDTHS = {opcode: 1 + layout.size for opcode, layout in op.NUMBERS.items()}
_UNIFORM = {opcode: bytes([opcode]) * BATCH for opcode in _WIDTHS}


class Skipped(NamedTuple):
    items: int
    stop: int


def _ladder(item: bytes) -> list[tuple[int, re.Pattern[bytes]]]:
    """Patterns for fixed numbers of items: a pattern cannot say how often it repeated."""
    return [
        (count, re.compile(b"(?:%s){%d}" % (item, count), re.DOTALL)) for count in (200, 25, 5, 1)
    ]


_NUMBERS = _ladder(rb"M..|K.|J....|G........|N|\x88|\x89")
_STRINGS = _ladder(
    rb"X(?:%s)(r....|q.)|j....|h."
    % b"|".join(rb"\x%02x\0\0\0.{%d}" % (size, size) for size in range(LONGEST_STRING + 1))
)


def skip_numbers(window: Window, offset: int) -> Skipped:
    """Steps over as many whole batches of numbers as start at `offset`."""
    items = 0
    while True:
        at = window.cover(offset, _NUMBER_BATCH_BYTES)
        data = window.data
        if at + 2 > len(data) or data[at] != op.MARK:
            break
        count, end = _uniform_batch(data, at + 1) or _climb(_NUMBERS, data, at + 1)[:2]
        if not count or data[end : end + 1] != b"e":
            break
        items += count
        offset += end + 1 - at
    return Skipped(items, offset)


def skip_strings(window: Window, offset: int) -> tuple[Skipped, int | None]:
    """The same for short strings. Also gives the last memo id that they define, if any."""
    items, last_put = 0, b""
    while True:
        at = window.cover(offset, _STRING_BATCH_BYTES)
        data = window.data
        if at + 2 > len(data) or data[at] != op.MARK:
            break
        count, end, put = _climb(_STRINGS, data, at + 1)
        if not count or data[end : end + 1] != b"e":
            break
        items += count
        offset += end + 1 - at
        last_put = put or last_put
    return Skipped(items, offset), int.from_bytes(last_put[1:], "little") if last_put else None


def _uniform_batch(data: bytes, at: int) -> tuple[int, int] | None:
    width = _WIDTHS.get(data[at])
    if width is None:
        return None
    opcodes = data[at : at + BATCH * width + 1 : width]
    count = opcodes.find(op.APPENDS)
    if count > 0 and _UNIFORM[data[at]].startswith(opcodes[:count]):
        return count, at + count * width
    return None


def _climb(
    ladder: list[tuple[int, re.Pattern[bytes]]], data: bytes, at: int
) -> tuple[int, int, bytes]:
    total, captured = 0, b""
    for count, pattern in ladder:
        while total < BATCH and (match := pattern.match(data, at)):
            total += count
            at = match.end()
            if match.lastindex:
                captured = match[1]
    return total, at, captured
