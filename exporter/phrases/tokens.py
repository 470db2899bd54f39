"""Text as arrays of hashed tokens, and which samples have each run of one to three of them."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint32]
Places = NDArray[np.intp]
Mask = NDArray[np.bool_]

BREAK = "\0"
"""No phrase reaches across it."""
EDGE, NUMBER = 0, 1
"""The tokens for a break, and for any number or id."""

_SPACE, _SINGLE, _LETTER, _HEX_LETTER, _DIGIT = range(5)
# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese: each character is a token.
_WITHOUT_SPACES = ((0xE00, 0x10A0), (0x1780, 0x1800), (0x2E80, 0xA000), (0xF900, 0xFB00))
# The number after one of these is a name, such as 429, and no quantity.
_BEFORE_A_CODE = "HTTP Errno errno code exit exit_code returncode status status_code signal"
_BATCH_CHARACTERS = 1 << 17
_BASE = 0x01000193
_SLICES = 64


class Tokens(NamedTuple):
    """Words and other characters, with where each lies in its text."""

    hashes: Hashes
    starts: Places
    stops: Places


def tokens_of(text: str) -> Tokens:
    found, kinds = _literal_tokens(text)
    hashes, starts, stops = found
    digits, letters = (_sums(kinds == kind, starts, stops) for kind in (_DIGIT, _LETTER))
    is_number = (digits > 2) | ((digits > 0) & (letters == 0))
    if is_number.any():
        words = np.flatnonzero(kinds[starts] >= _LETTER)
        short = np.flatnonzero(is_number[words[1:]] & ((stops - starts)[words[1:]] <= 3))
        is_number[words[short + 1][np.isin(hashes[words[short]], _before_a_code())]] = False
        hashes[is_number] = NUMBER
    return found


class Corpus:
    """One part of the text of many samples. Each sample's tokens lie between two edges."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        ends = np.cumsum([len(text) + 1 for text in texts])
        cuts = np.flatnonzero(np.diff(ends // _BATCH_CHARACTERS)) + 1
        self._batches = list(pairwise([0, *cuts.tolist(), len(texts)]))
        hashes, counts = [np.zeros(1, np.uint32)], [np.ones(1, np.intp)]
        for first, stop in self._batches:
            found = tokens_of(BREAK.join(texts[first:stop]) + BREAK)
            own_ends = ends[first:stop] - (ends[first - 1] if first else 0)
            hashes.append(found.hashes)
            counts.append(np.diff(np.searchsorted(found.starts, own_ends), prepend=0))
        self.tokens: Hashes = np.concatenate(hashes)
        self.starts: Places = np.cumsum(np.concatenate(counts))
        """Of each sample's tokens, and then the end of all."""

    def __len__(self) -> int:
        return len(self.texts)

    def samples_at(self, places: Places) -> Places:
        return np.searchsorted(self.starts, places, "right") - 1

    def having(self, places: Places) -> Mask:
        has = np.zeros(len(self), bool)
        has[self.samples_at(places)] = True
        return has

    def find(self, phrase: Hashes) -> Places:
        places = np.flatnonzero(self.tokens == phrase[0])
        for offset, token in enumerate(phrase[1:], 1):
            places = places[self.tokens[places + offset] == token]
        return places

    def gram_in(self, sample: int, gram: int) -> Hashes:
        """The tokens that a hash of `grams` stands for."""
        tokens = self.tokens[self.starts[sample] : self.starts[sample + 1]]
        return next(
            tokens[at : at + length]
            for length, (hashes, places) in enumerate(_grams(tokens), 1)
            for at in places[hashes == gram]
        )

    def grams(self) -> Iterator[tuple[Hashes, Places]]:
        """Each distinct pair of a gram and a sample, in order, in slices that fit in memory."""
        for nth in range(_SLICES if len(self._batches) > 2 else 1):
            stop = nth + 1 if len(self._batches) > 2 else _SLICES
            parts = [(h[at[nth] : at[stop]], s[at[nth] : at[stop]]) for h, s, at in self._pairs]
            keys = np.sort(_keys(*map(np.concatenate, zip(*parts, strict=True))))
            yield (keys >> 32).astype(np.uint32), keys.astype(np.uint32).astype(np.intp)

    @cached_property
    def sizes(self) -> Places:
        """How many distinct grams each sample has: a length that a loop does not add to."""
        counts = (np.bincount(samples, minlength=len(self)) for _, samples, _ in self._pairs)
        return sum(counts, np.zeros(len(self), np.intp))

    @cached_property
    def _pairs(self) -> list[tuple[Hashes, NDArray[np.uint16], Places]]:
        pairs = []
        for first, stop in self._batches:
            owners = np.repeat(np.arange(first, stop), np.diff(self.starts[first : stop + 1]))
            grams = _grams(self.tokens[self.starts[first] : self.starts[stop]])
            keys = np.sort(np.concatenate([_keys(hashes, owners[at]) for hashes, at in grams]))
            keys = keys[is_first(keys)]
            hashes = (keys >> 32).astype(np.uint32)
            bounds = np.searchsorted(
                hashes, np.arange(_SLICES, dtype=np.uint32) * (2**32 // _SLICES)
            )
            pairs.append((hashes, keys.astype(np.uint16), np.append(bounds, len(keys))))
        return pairs


def is_first(ascending: NDArray[np.integer]) -> Mask:
    """Whether each value differs from the one before it."""
    first = np.ones(len(ascending), bool)
    first[1:] = ascending[1:] != ascending[:-1]
    return first


def _keys(hashes: Hashes, samples: NDArray[np.integer]) -> NDArray[np.uint64]:
    keys = hashes.astype(np.uint64) << np.uint64(32)
    keys |= samples.astype(np.uint64)
    return keys


def _grams(tokens: Hashes) -> Iterator[tuple[Hashes, Places]]:
    hashes, is_whole = tokens, tokens != EDGE
    for length in (1, 2, 3):
        if length > 1:
            hashes = _mixed(hashes[:-1] * np.uint32(_BASE) + tokens[length - 1 :])
            is_whole = is_whole[:-1] & is_whole[1:]
        places = np.flatnonzero(is_whole)
        yield hashes[places], places


def _literal_tokens(text: str) -> tuple[Tokens, NDArray[np.uint8]]:
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    kinds = _kinds().take(points, mode="clip")
    joined = np.zeros(len(points) + 1, bool)
    joined[1:-1] = (kinds[1:] >= _LETTER) & (kinds[:-1] >= _LETTER)
    starts = np.flatnonzero((kinds != _SPACE) & ~joined[:-1])
    stops = np.flatnonzero((kinds != _SPACE) & ~joined[1:]) + 1
    # A polynomial hash of every token at once: a difference of running sums, shifted back.
    powers, inverses = _powers(len(points).bit_length())
    sums = _sums(points * powers[: len(points)], starts, stops)
    return Tokens(_mixed(sums * inverses[starts]), starts, stops), kinds


def _sums(values: Hashes | Mask, starts: Places, stops: Places) -> Hashes:
    running = np.zeros(len(values) + 1, np.uint32)
    np.cumsum(values, dtype=np.uint32, out=running[1:])
    return running[stops] - running[starts]


def _mixed(hashes: Hashes) -> Hashes:
    """Zero stays zero, so a break is an edge."""
    hashes = (hashes ^ hashes >> np.uint32(15)) * np.uint32(0x85EBCA6B)
    return hashes ^ hashes >> np.uint32(13)


@cache
def _powers(bits: int) -> tuple[Hashes, ...]:
    bases = _BASE, pow(_BASE, -1, 2**32)
    return tuple(np.cumprod(np.full(1 << bits, b, np.uint32), dtype=np.uint32) for b in bases)


@cache
def _before_a_code() -> Hashes:
    return _literal_tokens(_BEFORE_A_CODE)[0].hashes


@cache
def _kinds() -> NDArray[np.uint8]:
    """By code point. The last entry stands for all that are higher, such as emoji."""
    of_category = {"L": _LETTER, "M": _LETTER, "N": _LETTER, "Z": _SPACE}
    categories = (unicodedata.category(chr(point))[0] for point in range(0x10000))
    kinds = np.array([of_category.get(each, _SINGLE) for each in categories], np.uint8)
    for first, stop in _WITHOUT_SPACES:
        kinds[first:stop] = np.minimum(kinds[first:stop], _SINGLE)
    for characters, kind in (
        ("\t\n\v\f\r", _SPACE),
        ("_", _LETTER),
        ("abcdefABCDEF", _HEX_LETTER),
        ("0123456789", _DIGIT),
    ):
        kinds[list(map(ord, characters))] = kind
    return kinds
