"""Marks the passages of a sample's text that a flag, or anything else, points at."""

from collections.abc import Sequence

from markupsafe import Markup, escape

from exporter.transcripts.content import Passage
from exporter.transcripts.matching import MATCH, Wanted


def marked_in(text: str, passages: Sequence[Passage]) -> Markup | None:
    """None unless the text has one of them. The mark of each has the id `mark-<its name>`."""
    places = sorted((at, each) for each in passages if (at := _place(text, each)) >= 0)
    parts, done = [], 0
    for start, passage in places:
        stop = max(start + len(passage.text), done)
        mark = Markup('<mark id="mark-{0}" title="{0}">{1}</mark>')
        parts += [
            escape(text[done:start]),
            mark.format(passage.name, text[max(start, done) : stop]),
        ]
        done = stop
    return Markup("").join([*parts, text[done:]]) if parts else None


def passages_at(passages: Sequence[Passage], message: int, field: str | int) -> list[Passage]:
    return [each for each in passages if (each.message, each.field) == (message, field)]


def match_among(sought: Wanted, text: str) -> list[Passage]:
    """For a match that is not in the conversation, but in an error or a field."""
    span = sought.span(text)
    return [Passage(MATCH, text[slice(*span)], -1, "", span[0], False)] if span else []


def _place(text: str, passage: Passage) -> int:
    """The page may show a text otherwise than it was read, such as a call without its name."""
    is_there = text.startswith(passage.text, passage.offset)
    return passage.offset if is_there else text.find(passage.text)
