"""The same call got the same result four times in a row."""

import re

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import text_flag

TIMES = 4
WINDOW = 300
_POLLS = re.compile(r"(?<![a-z])(?:sleep|wait|poll)(?![a-z])", re.IGNORECASE)
_NOT_YET = re.compile(
    r"\b(?:pending|queued|running|in.progress|not (?:yet|ready))\b|运行中|等待|排队", re.IGNORECASE
)


def _find(conversation: Conversation) -> Piece | None:
    times, last = 0, None
    for result in conversation.tool_results:
        call = result.call
        this = call and (call.text, result.text)
        times, last = times + 1 if this == last else 1, this
        if call and times == TIMES:
            is_waiting = not result.is_error and _NOT_YET.search(result.text, 0, WINDOW)
            if not (is_waiting or _POLLS.search(call.text, 0, WINDOW)):
                return call
    return None


TOOL_LOOP = text_flag("tool_loop", _find, subject="the share of samples stuck on one tool call")
