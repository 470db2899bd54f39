"""The model wrote nothing, or an empty answer."""

import re

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import text_flag, within

WINDOW = 200
_FILLER = r"(?:\s|<\|\w+\|>|</s>|<｜[\w▁]+｜>|<pad>|<eos>)*+"
_NOTHING = re.compile(_FILLER)
_NO_ANSWER = re.compile(rf"(?:<answer>\s*+</answer>|</think>|\\boxed\{{\s*+\}}[$.]*+){_FILLER}\Z")


def _find(conversation: Conversation) -> Piece | None:
    pieces = conversation.response
    last = next((each for each in reversed(pieces) if not _NOTHING.fullmatch(each.text)), None)
    if last is None:
        return Piece("", conversation.first_reply)
    if ">" not in (end := last.text[-WINDOW:]) and "}" not in end:
        return None
    ending = _NO_ANSWER.search(last.text, max(len(last.text) - WINDOW, 0))
    # An agent's work can be all in its calls.
    if ending is None or (ending[0].startswith("</think>") and conversation.tool_calls):
        return None
    return within(last, *ending.span())


EMPTY = text_flag(
    "empty", _find, subject="the share of empty answers", ruins=True, betrays_hack=True
)
