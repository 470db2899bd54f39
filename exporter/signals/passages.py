"""Flags that are raised by a passage of a sample's text. One function gives both."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.signal import Rows, Signal
from exporter.signals.table import FLAG, Values

Find = Callable[[Conversation], Piece | None]


def text_flag(name: str, find: Find, **declared: Any) -> Signal:
    """A sample has the flag if `find` gives a passage. It is null where no text is recorded."""

    def read(rows: Rows) -> dict[str, Values]:
        if not (written := rows.written):
            return {}
        flags = [None if each is None else find(each) is not None for each in written]
        return {name: np.array(flags, FLAG)}

    return Signal(name=name, kind="flag", read=read, passage=find, **{"role": "cause", **declared})


def within(piece: Piece, start: int, stop: int) -> Piece:
    return Piece(piece.text[start:stop], piece.message, piece.offset + start, piece.field)


def last_and_longest(pieces: list[Piece]) -> Iterable[Piece]:
    """Where a model that has gone astray shows it, however many turns there are."""
    if len(pieces) <= 2:
        return reversed(pieces)
    return pieces[-1], max(pieces[:-1], key=lambda piece: len(piece.text))


def is_code(text: str, at: int) -> bool:
    """Whether this place is inside a fenced block."""
    return text.count("```", 0, at) % 2 == 1
