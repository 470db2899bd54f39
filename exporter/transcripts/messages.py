"""Chat messages, in whichever shape they were saved, as text."""

import json
import textwrap
from typing import Any

import msgspec

from exporter.containers.torch import plain
from exporter.layouts.layout import child


class ToolCall(msgspec.Struct):
    name: str
    arguments: str


class Message(msgspec.Struct):
    position: int
    role: str
    content: str | None
    reasoning: str | None
    tool_calls: list[Any] | None
    """As recorded."""
    tool_calls_text: str | None


def messages_of(value: Any) -> list[Message]:
    """`value` is JSON data, and anything but a list of messages gives none."""
    if not isinstance(value, list):
        return []
    return [_message(position, item) for position, item in enumerate(value)]


def as_text(value: Any) -> str | None:
    """A prompt or a response, which may be text or messages."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        return "\n\n".join(
            "\n".join(filter(None, (f"{m.role}:", m.reasoning, m.content, m.tool_calls_text)))
            for m in messages_of(value)
        )
    return _json(value)


def tool_call(recorded: Any) -> ToolCall:
    function = child(recorded, "function") or recorded
    if not isinstance(function, dict):
        return ToolCall("tool", _json(function))
    arguments = _parsed(function.get("arguments", function.get("input")))
    if isinstance(arguments, dict):
        text = "\n".join(_argument(name, value) for name, value in arguments.items())
    else:
        text = "" if arguments is None else _json(arguments)
    return ToolCall(str(function.get("name") or "tool"), text)


def _message(position: int, item: Any) -> Message:
    if not isinstance(item, dict):
        item = {"content": item}
    content, reasoning = item.get("content"), item.get("reasoning_content") or item.get("reasoning")
    calls = item.get("tool_calls") or []
    calls = [_parsed(call) for call in (calls if isinstance(calls, list) else [calls])]
    if isinstance(content, list):
        thoughts = [text for part in content if isinstance(text := child(part, "thinking"), str)]
        reasoning = reasoning or "\n".join(thoughts)
        content = "\n".join(_part(part) for part in content if not child(part, "thinking"))
    described = [
        f"{call.name}\n{textwrap.indent(call.arguments, '  ')}".rstrip()
        for call in map(tool_call, calls)
    ]
    return Message(
        position=position,
        role=str(item.get("role") or "unknown"),
        content=None if content is None else _json(content),
        reasoning=_json(reasoning) if reasoning else None,
        tool_calls=calls or None,
        tool_calls_text="\n".join(described) or None,
    )


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _json(part)
    if isinstance(text := part.get("text"), str):
        return text
    kind = str(part.get("type"))
    return (
        f"[{kind}]"
        if kind.startswith(("image", "audio", "video", "input_", "file"))
        else _json(part)
    )


def _argument(name: str, value: Any) -> str:
    """Code is shown as it would be typed, not as one line of escapes."""
    text = _json(value)
    return f"{name}:\n{textwrap.indent(text, '  ')}" if "\n" in text else f"{name}: {text}"


def _parsed(value: Any) -> Any:
    """Tool calls and their arguments are often JSON inside a string."""
    if not isinstance(value, str):
        return value
    try:
        return plain(json.loads(value))
    except (ValueError, RecursionError):
        return value


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
