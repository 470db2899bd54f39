"""A tool's result is an error, in all and for each tool."""

from dataclasses import replace

from exporter.signals.builtin.tool_calls import by_tool
from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import text_flag
from exporter.signals.signal import Rows
from exporter.signals.table import FLAG, Values


def _find(conversation: Conversation) -> Piece | None:
    return next((result for result in conversation.tool_results if result.is_error), None)


def _read_by_tool(rows: Rows) -> dict[str, Values]:
    failed: list[dict[str | None, float]] = [{} for _ in rows.written]
    for own, conversation in zip(failed, rows.written, strict=True):
        for result in conversation.tool_results if conversation else ():
            own[result.tool] = own.get(result.tool) or result.is_error
    return by_tool("tool_error", failed, FLAG)


TOOL_ERROR = text_flag("tool_error", _find, subject="the share of samples with a tool error")

ERROR_OF_TOOL = replace(
    TOOL_ERROR,
    name="tool_error.*",
    subject="the share of errors among samples that call {}",
    read=_read_by_tool,
    passage=None,
)
