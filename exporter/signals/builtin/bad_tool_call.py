"""A call cannot be parsed, or names no tool."""

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import text_flag


def _find(conversation: Conversation) -> Piece | None:
    return next((c for c in conversation.tool_calls if not (c.is_parsed and c.name)), None)


BAD_TOOL_CALL = text_flag(
    "bad_tool_call", _find, subject="the share of samples with a bad tool call"
)
