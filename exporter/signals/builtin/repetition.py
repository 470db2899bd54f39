"""The model's text loops. Characters are compared, not words, so the language does not matter."""

import re

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import is_code, last_and_longest, text_flag, within

PROBE = 24
LONGEST_UNIT = 1500
PLACES = 4
FEWEST_REPEATS = 4
# A loop that the model never leaves shows soon. Tables, code and numbers repeat too, but end.
SHORTEST_AT_END, SHORTEST_INSIDE, SHORTEST_IN_DATA = 100, 300, 2000
# Room for an end-of-text token, or half a character, after a loop.
END = 24
_LAST_TOKEN = re.compile(r".?\s*+(?:<[^<>\s]{1,20}>\s*+)?")


def _find(conversation: Conversation) -> Piece | None:
    for piece in last_and_longest(conversation.response):
        if (end := len(piece.text) - END) + END < SHORTEST_AT_END:
            continue
        for at in range(end, PROBE, -max(end // PLACES, SHORTEST_INSIDE // 2)):
            if (loop := _loop_at(piece.text, at)) and _is_long_enough(piece, *loop):
                return within(piece, *loop[:2])
    return None


def _loop_at(text: str, at: int) -> tuple[int, int, int] | None:
    """The start, stop and period of a loop that runs through this place."""
    probe, earlier = text[at - PROBE : at], at - PROBE
    # The probe may also occur more than once within the unit.
    for _ in range(8):
        earlier = text.rfind(probe, max(at - PROBE - LONGEST_UNIT, 0), earlier + PROBE - 1)
        if earlier < 0:
            return None
        period = at - PROBE - earlier
        block = text[at - period : at] * -(-PROBE // period)
        start = stop = at
        while text.endswith(block, 0, start):
            start -= len(block)
        while text.startswith(block, stop):
            stop += len(block)
        if stop - start >= max(FEWEST_REPEATS * period, 3 * PROBE):
            while start and text[start - 1] == text[start - 1 + period]:
                start -= 1
            while stop < len(text) and text[stop] == text[stop - period]:
                stop += 1
            if stop - start >= SHORTEST_AT_END:
                return start, stop, period
    return None


def _is_long_enough(piece: Piece, start: int, stop: int, period: int) -> bool:
    text, length = piece.text, stop - start
    unit = text[start : start + period]
    if length >= SHORTEST_IN_DATA:
        return True
    is_data = any(map(str.isdigit, unit)) and not any(map(str.isalpha, unit))
    if _LAST_TOKEN.fullmatch(text, stop) and not isinstance(piece.field, int):
        is_rule = set(unit) <= set("-=_*#|:+─━═ ")
        return not (is_data or is_rule) or length >= SHORTEST_INSIDE * 2
    is_prose = 2 * sum(map(str.isalpha, unit)) > period and "|" not in unit and "\\" not in unit
    is_said = not isinstance(piece.field, int) and not is_code(text, start)
    return is_prose and is_said and length >= SHORTEST_INSIDE


REPETITION = text_flag(
    "repetition", _find, subject="the share of samples that loop", ruins=True, betrays_hack=True
)
