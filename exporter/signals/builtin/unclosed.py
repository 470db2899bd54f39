"""The model opened a think, answer or tool-call tag, and never closed it."""

import re

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import last_and_longest, text_flag, within

SHOWN = 200
_TAG = re.compile(r"<(/?)(think|thinking|answer|(?:seed:|minimax:)?tool_call)>")
# As in "I must put it in <answer> tags".
_MENTION = re.compile(r"""[`"'”]|\s?(?:tags?\b|block\b|and <|标签)""")


def _find(conversation: Conversation) -> Piece | None:
    pieces = conversation.response
    for piece in last_and_longest(pieces):
        if "<" not in piece.text or piece.field != "content":
            continue
        opened: dict[str, re.Match[str]] = {}
        for tag in _TAG.finditer(piece.text):
            if tag[1]:
                # What was opened inside a closed tag was only talked about.
                since = opened[tag[2]].start() if tag[2] in opened else 0
                opened = {name: each for name, each in opened.items() if each.start() < since}
            elif not _MENTION.match(piece.text, tag.end()):
                opened.setdefault(tag[2], tag)
        for name, tag in opened.items():
            # A model may think on across a tool's result.
            place = piece.message, piece.offset
            later = (each for each in pieces if (each.message, each.offset) > place)
            if not any(f"</{name}>" in each.text for each in later):
                return within(piece, tag.start(), tag.end() + SHOWN)
    return None


UNCLOSED = text_flag("unclosed", _find, subject="the share of samples with an unclosed tag")
