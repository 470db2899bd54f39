"""Steps over per-token lists, which pickle writes as batches: MARK, up to 1,000 items, APPENDS.

Every opcode of a batch is checked, so a count is exact. A batch that holds anything unexpected is
left to the machine.
"""

import re

from exporter.containers.torch import opcodes as op
from exporter.containers.torch import scan
from exporter.containers.torch.source import Window
from exporter.errors import Unreadable

BATCH = 1000
FEWEST_NUMBERS = 25
FEWEST_STRINGS = 200

NUMBER_OPCODES = frozenset({*op.NUMBERS, op.NONE, op.NEWTRUE, op.NEWFALSE})
STRING_OPCODES = frozenset({op.BINUNICODE, *op.GETS})

# Each holds the longest batch there can be. Otherwise the place of the window would decide whether
# a list is lazy, and a sample read alone would get another digest.
_LOOKAHEAD = scan.MOST_BYTES
_STRING_LOOKAHEAD = BATCH * (10 + scan.LONGEST_STRING) + 2

_WIDTHS = {opcode: 1 + layout.size for opcode, layout in op.NUMBERS.items()}
# The opcodes of a full batch whose items all have one width.
_UNIFORM = {opcode: bytes([opcode] * BATCH + [op.APPENDS]) for opcode in _WIDTHS}

_NUMBER = rb"M..|K.|J....|G........|N|\x88|\x89"
_TEXT = rb"X(?:%s)" % b"|".join(
    rb"\x%02x\0\0\0%s" % (size, b"." * size if size <= 16 else b".{%d}" % size)
    for size in range(scan.LONGEST_STRING + 1)
)
_STRING = _TEXT + rb"(?:r....|q.)|h.|j...."
# A pattern cannot say how often it repeated, so items are counted by patterns of fixed lengths.
_NUMBERS, _STRINGS = (
    {count: re.compile(b"(?:%s){%d}+" % (item, count), re.DOTALL) for count in (200, 25, 5, 1)}
    for item in (_NUMBER, _STRING)
)
# Strides on for as long as it lands among what looks like integers.
_PROBE_STRIDE = 2048
_PROBES = re.compile(rb"(?:.{%d}(?=.{0,5}?[MKJ]))*+" % _PROBE_STRIDE, re.DOTALL)
_LAST_PUT = re.compile(rb"(?:%s(r....|q.)|h.|j....)*" % _TEXT, re.DOTALL)


def skip_numbers(window: Window, offset: int) -> tuple[int, int]:
    """The number of items in the batches that follow one another from `offset`, and their end.

    There are none unless the first batch is long enough to be worth it.
    """
    at = window.cover(offset, _LOOKAHEAD)
    if not _NUMBERS[FEWEST_NUMBERS].match(window.data, at + 1):
        return 0, offset
    items = 0
    while items % BATCH == 0:
        at = window.cover(offset, _LOOKAHEAD)
        data = window.data
        if at + 2 > len(data) or data[at] != op.MARK:
            break
        count, end = _uniform_batches(data, at)
        if not count and (size := _likely_size(data, at)) > _PROBE_STRIDE:
            count, end = scan.integers(data, at, size)
        if not count:
            count, end = _match_batch(_NUMBERS, data, at)
        if not count:
            break
        items += count
        offset += end - at
    return items, offset


def skip_strings(window: Window, offset: int, next_id: int) -> tuple[int, int, int]:
    """The same for short strings. Also gives the number of memo entries that they define."""
    at = window.cover(offset, _LOOKAHEAD)
    if not _STRINGS[FEWEST_STRINGS].match(window.data, at + 1):
        return 0, offset, 0
    items, last_id = 0, next_id - 1
    while items % BATCH == 0:
        at = window.cover(offset, _LOOKAHEAD)
        data = window.data
        if at + 2 > len(data) or data[at] != op.MARK:
            break
        count, end, memo_id = scan.strings(data, at)
        if not count:
            at = window.cover(offset, _STRING_LOOKAHEAD)
            data = window.data
            count, end = _match_batch(_STRINGS, data, at)
            memo_id = _last_id(data, at + 1, end)
        if not count:
            break
        items += count
        offset += end - at
        last_id = last_id if memo_id is None else memo_id
    defined = last_id + 1 - next_id
    if not 0 <= defined <= items:
        raise Unreadable(f"the memo ids before byte {offset:,} of the pickle are not consecutive")
    return items, offset, defined


def _uniform_batches(data: bytes, at: int) -> tuple[int, int]:
    """Batches of one width, such as masks and log-probabilities, have opcodes at a fixed stride."""
    width = _WIDTHS.get(data[at + 1])
    if width is None:
        return 0, at
    full, size, items = _UNIFORM[data[at + 1]], BATCH * width + 2, 0
    while (opcodes := data[at + 1 : at + size : width]) == full:
        items += BATCH
        at += size
        if at == len(data) or data[at] != op.MARK:
            return items, at
    count = opcodes.find(op.APPENDS)
    if count > 0 and full.startswith(opcodes[:count]):
        return items + count, at + count * width + 2
    return items, at


def _likely_size(data: bytes, at: int) -> int:
    """A guess at how far the list goes. It only sets how much one scan tries to prove."""
    passed = _PROBES.match(data, at, at + scan.MOST_BYTES - _PROBE_STRIDE)
    return (passed.end() - at if passed else 0) + _PROBE_STRIDE


def _match_batch(patterns: dict[int, re.Pattern[bytes]], data: bytes, at: int) -> tuple[int, int]:
    items, end = 0, at + 1
    for count, pattern in patterns.items():
        while items < BATCH and (block := pattern.match(data, end)):
            items += count
            end = block.end()
    return (items, end + 1) if items and data.startswith(b"e", end) else (0, at)


def _last_id(data: bytes, start: int, stop: int) -> int | None:
    match = _LAST_PUT.match(data, start, stop)
    return int.from_bytes(match[1][1:], "little") if match and match[1] else None
