"""Steps over per-token lists, which pickle writes as batches: MARK, up to 1,000 items, APPENDS.

Every opcode of a batch is checked, so a count is exact. A batch that holds anything unexpected is
left to the machine.
"""

import re
from functools import cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from exporter.errors import Unreadable
from exporter.formats.torch import opcodes as op
from exporter.formats.torch.archive import Window

BATCH = 1000
FEWEST_NUMBERS = 25
FEWEST_STRINGS = 200
LONGEST_STRING = 128

NUMBER_OPCODES = frozenset({*op.NUMBERS, op.NONE, op.NEWTRUE, op.NEWFALSE})
STRING_OPCODES = frozenset({op.BINUNICODE, *op.GETS})

Mask = NDArray[np.bool_]

# Each holds the longest batch there can be. Otherwise the place of the window would decide whether
# a list is lazy, and a sample read alone would get another digest.
_LOOKAHEAD = 64 * 1024
_STRING_LOOKAHEAD = BATCH * (10 + LONGEST_STRING) + 2

_WIDTHS = {opcode: 1 + layout.size for opcode, layout in op.NUMBERS.items()}
# The opcodes of a full batch whose items all have one width.
_UNIFORM = {opcode: bytes([opcode] * BATCH + [op.APPENDS]) for opcode in _WIDTHS}

_NUMBER = rb"M..|K.|J....|G........|N|\x88|\x89"
_TEXT = rb"X(?:%s)" % b"|".join(
    rb"\x%02x\0\0\0%s" % (size, b"." * size if size <= 16 else b".{%d}" % size)
    for size in range(LONGEST_STRING + 1)
)
_STRING = _TEXT + rb"(?:r....|q.)|h.|j...."
_ENOUGH_NUMBERS = re.compile(b"(?:%s){%d}+" % (_NUMBER, FEWEST_NUMBERS), re.DOTALL)
_ENOUGH_STRINGS = re.compile(b"(?:%s){%d}+" % (_STRING, FEWEST_STRINGS), re.DOTALL)
_ONE_STRING = re.compile(_TEXT + rb"(r....|q.)|h.|j....", re.DOTALL)
# A pattern cannot say how often it repeated. So numbers are counted in blocks, and the rest by a
# pattern that enters one more group with each item.
_BLOCK = 40
_NUMBER_BLOCK = re.compile(b"(?:%s)" % _NUMBER * _BLOCK, re.DOTALL)
_NUMBER_REST = re.compile(b"(?:(?:%s)()" % _NUMBER * _BLOCK + b"|)" * _BLOCK, re.DOTALL)
# Strides on for as long as it lands among what looks like integers.
_PROBE_STRIDE = 2048
_PROBES = re.compile(rb"(?:.{%d}(?=.{0,5}?[MKJ]))*+" % _PROBE_STRIDE, re.DOTALL)

# Masks start with room for the widest step, so that a shifted view of one is as long as the data.
_PAD = 5
_SCANNED_INTEGERS = np.array([[op.APPENDS], [op.BININT1], [op.BININT2], [op.BININT]], np.uint8)
_SCANNED_STRINGS = np.array(
    [[op.APPENDS], [op.BINGET], [op.LONG_BINGET], [op.BINUNICODE]], np.uint8
)


def skip_numbers(window: Window, offset: int) -> tuple[int, int, int]:
    """The number of items in the batches that follow one another from `offset`, their end, and a
    hash of their bytes. There are none unless the first batch is long enough to be worth it.
    """
    items, content = 0, None
    while items % BATCH == 0:
        at = window.cover(offset, _LOOKAHEAD)
        data = window.data
        if at + 2 > len(data) or data[at] != op.MARK:
            break
        count, end = _uniform_batches(data, at)
        if not count and (size := _likely_size(data, at)) > 2 * _PROBE_STRIDE:
            if not items and not _ENOUGH_NUMBERS.match(data, at + 1):
                break
            count, end = scan_integers(data, at, size)
        if not count:
            count, end = _match_numbers(data, at)
        if count < (1 if items else FEWEST_NUMBERS):
            break
        if not items and count % BATCH:  # The whole list, as it nearly always is.
            return count, offset + end - at, xxhash.xxh3_64_intdigest(window.view[at:end])
        content = content or xxhash.xxh3_64()
        content.update(window.view[at:end])
        items += count
        offset += end - at
    return items, offset, content.intdigest() if content else 0


def may_be_strings(data: bytes, at: int) -> bool:
    """Whether the batch at `at` starts with enough short strings, as far as `data` can tell."""
    return at + _LOOKAHEAD > len(data) or _ENOUGH_STRINGS.match(data, at + 1) is not None


def skip_strings(window: Window, offset: int, next_id: int) -> tuple[int, int, int]:
    """For batches of short strings: their items, their end, and the memo entries they define."""
    at = window.cover(offset, _LOOKAHEAD)
    if not _ENOUGH_STRINGS.match(window.data, at + 1):
        return 0, offset, 0
    items, last_id = 0, next_id - 1
    while items % BATCH == 0:
        at = window.cover(offset, _LOOKAHEAD)
        data = window.data
        if at + 2 > len(data) or data[at] != op.MARK:
            break
        count, end, memo_id = scan_strings(data, at)
        if not count:
            at = window.cover(offset, _STRING_LOOKAHEAD)
            count, end, memo_id = _match_strings(window.data, at)
        if not count:
            break
        items += count
        offset += end - at
        last_id = last_id if memo_id is None else memo_id
    defined = last_id + 1 - next_id
    if not 0 <= defined <= items:
        raise Unreadable(f"the memo ids before byte {offset:,} of the pickle are not consecutive")
    return items, offset, defined


def skip_small_objects(window: Window, offset: int, next_id: int) -> tuple[int, int]:
    """The end of a batch of small containers, such as one token's top-k candidates, and the memo
    entries that it defines. Its items are not counted.
    """
    at = window.cover(offset, _LOOKAHEAD)
    if not (match := _small_objects().match(window.data, at, at + _LOOKAHEAD)):
        return offset, 0
    ids = [int.from_bytes(put[1:], "little") for put in match.groups() if put]
    defined, size = max(ids, default=next_id - 1) + 1 - next_id, match.end() - at
    return (offset + size, defined) if 0 <= defined < size else (offset, 0)


@cache
def _small_objects() -> re.Pattern[bytes]:
    flat = rb"%s|h.|j....|(r....|q.)|[]}as\x85\x86\x87]|%s" % (_NUMBER, _TEXT)
    return re.compile(rb"\((?:%s|\((?:%s)*[eut]){20,}e" % (flat, flat), re.DOTALL)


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


def uniform_numbers(data: bytes) -> NDArray[np.float64] | None:
    """The items of these batches, if all have one width."""
    if len(data) < 3 or _uniform_batches(data, 0)[1] != len(data):
        return None
    kinds = {op.BININT1: "u1", op.BININT2: "<u2", op.BININT: "<i4", op.BINFLOAT: ">f8"}
    width, batches = _WIDTHS[data[1]], []
    size = BATCH * width + 2
    for at in range(0, len(data), size):
        count = (min(size, len(data) - at) - 2) // width
        batches.append(np.ndarray(count, kinds[data[1]], data, at + 2, width))
    return np.concatenate(batches, dtype=np.float64)


def _likely_size(data: bytes, at: int) -> int:
    """A guess at how far the list goes. It only sets how much one scan tries to prove."""
    passed = _PROBES.match(data, at, at + _LOOKAHEAD - _PROBE_STRIDE)
    return (passed.end() - at if passed else 0) + _PROBE_STRIDE


def _match_numbers(data: bytes, at: int) -> tuple[int, int]:
    items, end = 0, at + 1
    while items < BATCH and (block := _NUMBER_BLOCK.match(data, end)):
        items += _BLOCK
        end = block.end()
    if items < BATCH and (rest := _NUMBER_REST.match(data, end)):
        items += rest.lastindex or 0
        end = rest.end()
    return (items, end + 1) if items and data.startswith(b"e", end) else (0, at)


def _match_strings(data: bytes, at: int) -> tuple[int, int, int | None]:
    items, end, put = 0, at + 1, None
    while items < BATCH and (item := _ONE_STRING.match(data, end)):
        items, end, put = items + 1, item.end(), item[1] or put
    if not items or not data.startswith(b"e", end):
        return 0, at, None
    return items, end + 1, int.from_bytes(put[1:], "little") if put else None


def scan_integers(data: bytes, at: int, size: int = _LOOKAHEAD) -> tuple[int, int]:
    """The number of items in the batches proved whole from the MARK at `at`, and their end.

    Only `size` bytes are looked at. The opcode before a byte says whether it is an opcode or part
    of a value, so the job looks sequential. But every byte that looks like an opcode can be taken
    for one, and all those struck out at once that no other leads to. Two rounds nearly always leave
    only the true ones, and that can be proved: up to the first byte where "is taken for an opcode"
    and "is led to" disagree, the chain from the first opcode is the only one there is.

    APPENDS and the MARK after it are taken as one opcode of two bytes.
    """
    content = np.frombuffer(data, np.uint8, min(size, len(data) - at - 1), at + 1)
    padded = _candidates(content, _SCANNED_INTEGERS)
    ends, taken = padded[0, _PAD:], padded[1:, _PAD:]
    sources = _shifted(padded[1], 2), _shifted(padded[2], 3), _shifted(padded[3], 5)
    for _ in range(2):
        taken &= _any_of(*sources)
    return _proved_batches(data, at, _any_of(*taken), _any_of(*sources), ends)


def scan_strings(data: bytes, at: int) -> tuple[int, int, int | None]:
    """The same for new strings and references. Also gives the last memo id that they define."""
    content = np.frombuffer(data, np.uint8, min(_LOOKAHEAD, len(data) - at - 1), at + 1)
    padded = _candidates(content, _SCANNED_STRINGS)
    ends, references, texts = padded[0, _PAD:], padded[1:3, _PAD:], padded[3, _PAD:]
    # What passes for a new string with its memo id is so rarely anything else that it is never
    # struck out. If it is something else, the proof stops there.
    starts, stops = _new_strings(content, texts)
    after_texts = np.zeros(len(content) + 1, np.bool_)
    after_texts[stops] = True
    sources = _shifted(padded[1], 2), _shifted(padded[2], 5), after_texts[:-1]
    for _ in range(2):
        references &= _any_of(*sources)
    taken = _any_of(references[0], references[1], texts)
    items, end = _proved_batches(data, at, taken, _any_of(*sources), ends)
    defined = int(starts.searchsorted(end - at - 1))
    if not defined:
        return items, end, None
    return items, end, op.U32.unpack_from(data, at + 1 + stops[defined - 1] - op.U32.size)[0]


def _candidates(content: NDArray[np.uint8], opcodes: NDArray[np.uint8]) -> Mask:
    """A padded mask for each opcode. The first is APPENDS, which also joins the second."""
    padded = np.empty((len(opcodes), _PAD + len(content)), np.bool_)
    padded[:, :_PAD] = False
    np.equal(content, opcodes, out=padded[:, _PAD:])
    padded[1] |= padded[0]
    padded[1, _PAD - 2] = True  # Leads to the first opcode.
    return padded


def _new_strings(
    content: NDArray[np.uint8], texts: Mask
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Narrows `texts` to short strings followed by LONG_BINPUT, and gives where those lie."""
    texts[-10:] = False
    starts = texts.nonzero()[0]
    # The size has four bytes, but taking unaligned words is slower than testing the upper three.
    upper = content[2:-2] | content[3:-1]
    upper |= content[4:]
    sizes = content[1:].take(starts)
    stops = starts + sizes
    stops += 10
    sound = content.take(stops - 5, mode="clip") == op.LONG_BINPUT
    sound &= upper.take(starts) == 0
    sound &= sizes <= LONGEST_STRING
    sound &= stops <= len(content)
    if sound.all():
        return starts, stops
    texts[starts[~sound]] = False
    return starts[sound], stops[sound]


def _proved_batches(data: bytes, at: int, taken: Mask, led_to: Mask, ends: Mask) -> tuple[int, int]:
    disagree = taken != led_to
    disagree[-1] = True
    proved = int(disagree.argmax())
    true_ends = (ends[:proved] & taken[:proved]).tobytes()
    batches = length = 0
    while (end := true_ends.find(True, length)) >= 0:
        batches, length = batches + 1, end + 1
        if data[at + 1 + length] != op.MARK:
            break
    if not batches:
        return 0, at
    return int(np.count_nonzero(taken[:length])) - batches, at + 1 + length


def _shifted(padded: Mask, width: int) -> Mask:
    """A view that is true where an opcode of this mask and width leads."""
    return padded[_PAD - width : -width]


def _any_of(first: Mask, second: Mask, third: Mask) -> Mask:
    either = first | second
    either |= third
    return either
