"""A conversation's messages as the sample's page and the API show them."""

import textwrap
from typing import Any

import msgspec

from exporter.formats.torch.values import plain
from exporter.signals.conversation import Conversation
from exporter.signals.messages import as_json, is_chat
from exporter.text import encodable
from exporter.trainers.layout import from_json


class MessageRow(msgspec.Struct):
    """One message of a conversation."""

    position: int
    role: str
    content: str | None
    reasoning: str | None
    tool_calls: list[Any] | None
    """As recorded."""
    tool_calls_text: str | None
    tool_name: str | None
    """For a tool's result: the tool that gave it."""
    tool_call_id: str | None
    """For a tool's result: the call that it answers."""
    text: str
    """The reasoning, the content and the calls together, with a blank line between them."""


def message_rows(conversation: Conversation) -> list[MessageRow]:
    """The conversation must be of JSON data."""
    messages, rows = conversation.messages, []
    results = {
        result.message: result
        for result in conversation.tool_results
        if result.text == (messages[result.message].content or "")
    }
    for position, message in enumerate(messages):
        calls = [
            encodable(f"{call.name or 'tool'}\n{textwrap.indent(call.arguments, '  ')}".rstrip())
            for call in conversation.recorded_calls(position)
        ]
        result = results.get(position) or next(iter(message.results), None)
        if len(message.results) > 1 or (message.results and message.results[0].start):
            result = None
        rows.append(
            MessageRow(
                position=position,
                role=message.role,
                content=message.content,
                reasoning=message.reasoning,
                tool_calls=plain(list(map(from_json, message.calls))) or None,
                tool_calls_text="\n".join(calls) or None,
                tool_name=result.tool and encodable(result.tool) if result else None,
                tool_call_id=result.call_id and encodable(result.call_id) if result else None,
                text="\n\n".join(filter(None, (message.reasoning, message.content, *calls))),
            )
        )
    return rows


def rows_of(messages: Any) -> list[MessageRow]:
    return message_rows(Conversation(None, None, messages))


def as_text(value: Any) -> str | None:
    """A prompt or a response, which may be text or messages."""
    if value is None or not is_chat(value):
        return None if value is None else as_json(value)
    return rows_as_text(rows_of(value))


def rows_as_text(rows: list[MessageRow]) -> str:
    return "\n\n".join(
        "\n".join(filter(None, (f"{row.role}:", row.reasoning, row.content, row.tool_calls_text)))
        for row in rows
    )
