"""The model's text is garbled, or moves into scripts that it was not given."""

import re
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import is_code, text_flag, within

WINDOW, GIVEN_WINDOW = 1000, 20_000
FEWEST_LETTERS, FEWEST_SCRIPTS, FEWEST_BROKEN = 8, 3, 3

# Latin and Greek are left out, since code and mathematics bring them into any language.
_SCRIPTS: tuple[str, ...] = (
    "\u3041-\u30fa\u3400-\u9fff",  # Chinese and Japanese
    "\uac00-\ud7a3",  # Korean
    "\u0400-\u052f",  # Cyrillic
    "\u0531-\u058f",  # Armenian
    "\u05d0-\u05ea",  # Hebrew
    "\u0620-\u06d3",  # Arabic
    "\u0900-\u0dff",  # of India
    "\u0e01-\u0eff",  # Thai and Lao
    "\u1000-\u137f",  # Burmese, Georgian and Ethiopic
    "\ufffd-\ufffd",  # what is left of bytes that are no character
)
_BROKEN = len(_SCRIPTS)
_QUOTED = re.compile(
    r'"[^"\n]{1,200}"|“[^”\n]{1,200}”|«[^»\n]{1,200}»|「[^」\n]{1,200}」|《[^》\n]{1,200}》'
    r"|\([^()\n]{1,200}\)|`[^`\n]{1,200}`|\*[^*\n]{1,80}\*|(?<!\w)'[^'\n]{1,80}'"
    # A line that a colon announces, or that is set as a quotation.
    r"|:[ *]*+\n++[^\n]{1,400}$|^>[^\n]*",
    re.MULTILINE,
)
_NAMES_A_LANGUAGE = re.compile(
    r"translat|翻译|[俄韩日]语|\b(?:chinese|mandarin|japanese|korean|russian|ukrainian|bulgarian"
    r"|arabic|persian|farsi|urdu|hebrew|hindi|bengali|marathi|nepali|punjabi|gujarati|tamil|telugu"
    r"|kannada|malayalam|thai)\b"
)


@cache
def _script_numbers() -> NDArray[np.uint8]:
    """For each code point, the number of its script from 1, or else 0."""
    numbers = np.zeros(1 << 16, np.uint8)
    for number, ranges in enumerate(_SCRIPTS, 1):
        for first, last in re.findall("(.)-(.)", ranges):
            numbers[ord(first) : ord(last) + 1] = number
    return numbers


def _scripts_in(text: str) -> bytes:
    """One number for each character."""
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return _script_numbers().take(points, mode="clip").tobytes()


def _find(conversation: Conversation) -> Piece | None:
    piece = next((p for p in reversed(conversation.response) if type(p.field) is str), None)
    if piece is None or piece.text.isascii():
        return None
    start = max(len(piece.text) - WINDOW, 0)
    scripts = _scripts_in(window := piece.text[start:])
    foreign = [script for script in range(1, len(_SCRIPTS) + 1) if script in scripts]
    for given in _given(conversation) if foreign else ():
        known = b"" if given.isascii() else _scripts_in(given[:GIVEN_WINDOW])
        if not (foreign := [script for script in foreign if script not in known]):
            return None
    if sum(map(scripts.count, foreign)) < min(FEWEST_LETTERS, FEWEST_SCRIPTS, FEWEST_BROKEN):
        return None
    unquoted = bytearray(scripts)
    for quoted in _QUOTED.finditer(window):
        unquoted[quoted.start() : quoted.end()] = bytes(len(quoted[0]))
    if not (foreign := [script for script in foreign if script in unquoted]):
        return None
    first, last = (
        start + min(map(unquoted.find, foreign)),
        start + max(map(unquoted.rfind, foreign)),
    )
    is_broken = _BROKEN in foreign and unquoted.count(_BROKEN) >= FEWEST_BROKEN
    has_moved = (
        sum(map(unquoted.count, foreign)) >= FEWEST_LETTERS or len(foreign) >= FEWEST_SCRIPTS
    )
    is_mixed = is_broken or (has_moved and not _was_asked_for(conversation))
    return within(piece, first, last + 1) if is_mixed and not is_code(piece.text, first) else None


def _given(conversation: Conversation) -> Iterator[str]:
    """Without a prompt, the language is the one that the model began in."""
    if not conversation.prompt:
        yield from (piece.text[:100] for piece in conversation.response)
    yield from (piece.text for piece in conversation.prompt)
    yield from (piece.text for piece in conversation.tool_results)


def _was_asked_for(conversation: Conversation) -> bool:
    prompt = conversation.text("prompt")
    return bool(_NAMES_A_LANGUAGE.search(f"{prompt[:WINDOW]} {prompt[-WINDOW:]}".lower()))


MIXED_SCRIPTS = text_flag(
    "mixed_scripts", _find, subject="the share of samples with garbled or mixed scripts"
)
