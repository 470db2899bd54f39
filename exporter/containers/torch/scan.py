"""Counts batches of items of mixed widths, such as token ids, without visiting them in turn.

Only the opcode before it says whether a byte is an opcode or part of a value, so the job looks
sequential. But every byte that looks like an opcode can be taken for one, and all be struck out at
once that no other one leads to. A few rounds of that nearly always leave just the true ones, and
whether they did can be proved: up to the first byte where "is taken for an opcode" and "is led to"
disagree, the chain from the first opcode is the only one there is.

APPENDS and the MARK after it are taken as one opcode of two bytes.
"""

import numpy as np
from numpy.typing import NDArray

from exporter.containers.torch import opcodes as op

MOST_BYTES = 64 * 1024
LONGEST_STRING = 128

Mask = NDArray[np.bool_]

# Masks start with room for the widest step, so that a shifted view of one is as long as the data.
_PAD = 5
_INTEGER_OPCODES = np.array([[op.APPENDS], [op.BININT1], [op.BININT2], [op.BININT]], np.uint8)
_STRING_OPCODES = np.array([[op.APPENDS], [op.BINGET], [op.LONG_BINGET], [op.BINUNICODE]], np.uint8)


def integers(data: bytes, at: int, size: int = MOST_BYTES) -> tuple[int, int]:
    """The number of items in the batches proved whole from the MARK at `at`, and their end.

    Only `size` bytes are looked at.
    """
    content = np.frombuffer(data, np.uint8, min(size, len(data) - at - 1), at + 1)
    padded = _candidates(content, _INTEGER_OPCODES)
    ends, taken = padded[0, _PAD:], padded[1:, _PAD:]
    sources = _shifted(padded[1], 2), _shifted(padded[2], 3), _shifted(padded[3], 5)
    for _ in range(2):
        taken &= _any_of(*sources)
    return _proved_batches(data, at, _any_of(*taken), _any_of(*sources), ends)


def strings(data: bytes, at: int) -> tuple[int, int, int | None]:
    """The same for new strings and references. Also gives the last memo id that they define."""
    content = np.frombuffer(data, np.uint8, min(MOST_BYTES, len(data) - at - 1), at + 1)
    padded = _candidates(content, _STRING_OPCODES)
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
