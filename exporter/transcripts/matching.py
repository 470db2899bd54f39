"""Finds what a user has typed in a sample, in time that is linear in the sample's length."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import re2

from exporter.formats.format import Row
from exporter.formats.torch.values import LazyList, LazyText, Placeholder, plain
from exporter.signals.conversation import PARTS, Conversation, Part, Piece
from exporter.text import encodable

EXCERPT_MARGIN = 80
LONGEST_MATCH_SHOWN = 400
MATCH = "search-match"
"""The name of a match among the passages of a sample."""

# What our own pages put in place of the text, so that what is copied from them is found.
_STANDS_FOR = {
    "<n>": r"(?:<n>|[0-9]+(?:\.[0-9]+)*)",
    "<id>": r"(?:<id>|[\w-]*[0-9][\w-]*)",
    "…": r"(?s:.*?)",
}
_GAP = re.compile(r"(<n>|<id>|…|\s+)")


class Excerpt(NamedTuple):
    """The text around a match, and where in that the match lies."""

    text: str
    start: int
    stop: int


class Wanted(NamedTuple):
    """Texts to look for. Any one of them is enough."""

    texts: tuple[str, ...] = ()
    parts: tuple[Part, ...] = ()
    """Without any, every field of the sample is searched."""
    regex: bool = False
    case: bool = True

    @property
    def pattern(self) -> str:
        each = self.texts if self.regex else tuple(map(_as_pattern, self.texts))
        either = each[0] if len(each) == 1 else "|".join(f"(?:{one})" for one in each)
        return either if self.case else f"(?i){either}"

    @property
    def words(self) -> str | None:
        """Lines that a dump's bytes must all have, in some spelling, for a sample to match."""
        if self.regex or not self.case or len(self.texts) != 1:
            return None
        return "\n".join(re.findall(r"\w+", _GAP.sub(" ", self.texts[0]))) or None

    def check(self) -> None:
        """Raises ValueError with what is wrong."""
        _compiled(self)

    def span(self, text: str) -> tuple[int, int] | None:
        match = _compiled(self).search(encodable(text)) if self.texts else None
        return match.span() if match else None

    def passage(self, talk: Conversation) -> Piece | None:
        """The first match in the conversation."""
        pieces = [piece for part in self.parts or PARTS for piece in talk.part(part)]
        for piece in sorted(pieces, key=lambda piece: piece.message):
            if span := self.span(piece.text):
                text = encodable(piece.text[slice(*span)])
                return Piece(text, piece.message, piece.offset + span[0], piece.field)
        return None

    def first_in(self, values: Iterable[str | float]) -> Excerpt | None:
        """A number matches only as a whole, since ids are often numbers."""
        search, word = _compiled(self).search, max((self.words or "").split("\n"), key=len)
        for value in values:
            if not isinstance(value, str):
                if (number := str(plain(value))) in self.texts:
                    return Excerpt(number, 0, len(number))
            elif word in value and (match := search(text := encodable(value))):
                return _excerpt(text, *match.span())
        return None


def values_in(sample: Row) -> Iterator[str | float]:
    """Its keys, strings and single numbers, in order."""
    # A long list at the top has a number or a token for each token, and is slow to load.
    waiting = [part for part in _parts_of(sample) if not isinstance(part, LazyList)]
    # The values of a torch file can be shared, and can contain themselves.
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | int | float):
            if not isinstance(value, bool):
                yield value
        elif value is not None and id(value) not in seen:
            seen[id(value)] = value
            waiting += _parts_of(value)


def _parts_of(value: Any) -> list[Any]:
    """Last first."""
    match value:
        case dict():
            return [part for key in reversed(value) for part in (value[key], key)]
        case list() | tuple() if not set(map(type, value)) <= {int, float}:
            return list(reversed(value))
        case LazyText() | LazyList():
            return [value.load()]
        case Placeholder():
            return [value.state, value.args]
    return []


def _excerpt(text: str, start: int, stop: int) -> Excerpt:
    stop = min(stop, start + LONGEST_MATCH_SHOWN)
    before = "…" * (start > EXCERPT_MARGIN) + text[max(start - EXCERPT_MARGIN, 0) : start]
    rest = text[start : stop + EXCERPT_MARGIN] + "…" * (stop + EXCERPT_MARGIN < len(text))
    return Excerpt(before + rest, len(before), len(before) + stop - start)


def _as_pattern(text: str) -> str:
    """Any run of white space matches any other: a search box turns line feeds into spaces."""
    if not (inner := text.strip("…").strip()):
        return text
    return "".join(
        r"[\s\pZ]+" if piece.isspace() else _STANDS_FOR.get(piece) or _escaped(piece)
        for piece in _GAP.split(inner)
    )


def _escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


@lru_cache(maxsize=64)
def _compiled(wanted: Wanted) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(encodable(wanted.pattern), options)
    except re2.error as error:
        cause = error.args[0]
        raise ValueError(cause.decode() if isinstance(cause, bytes) else cause) from None
