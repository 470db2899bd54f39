"""Chat messages, in whichever shape they were saved, as text.

The known shapes are OpenAI's chat messages and Responses items, Anthropic's content blocks, and
ShareGPT's `{from, value}`. Anything else is shown as JSON, so that no recorded text is hidden.
"""

import json
import textwrap
from typing import Any

import msgspec

from exporter.formats.torch.values import plain
from exporter.trainers.layout import child, first_present

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_CALL_TYPES = ("function_call", "custom_tool_call", "tool_use", "tool_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_result")
_CALL_IDS = ("tool_call_id", "call_id", "tool_use_id")
_MEDIA_TYPES = ("image", "audio", "video", "input_", "file")
_ENVELOPE = {"role", "content", "name", "type", "id", *_CALL_IDS}


class ToolCall(msgspec.Struct):
    """A call of a tool, with its arguments as they would be typed."""

    name: str
    arguments: str
    id: str | None = None


class Message(msgspec.Struct):
    """One message of a conversation."""

    position: int
    role: str
    content: str | None
    reasoning: str | None
    tool_calls: list[Any] | None
    """As recorded."""
    tool_calls_text: str | None
    tool_name: str | None = None
    """For a tool's result: the tool that gave it."""
    tool_call_id: str | None = None
    """For a tool's result: the call that it answers."""
    text: str = ""
    """The reasoning, the content and the calls together, with a blank line between them."""


def messages_of(value: Any) -> list[Message]:
    """`value` is JSON data, and anything but a list of messages gives none."""
    if not isinstance(value, list):
        return []
    messages = [_message(position, item) for position, item in enumerate(value)]
    _name_results(messages)
    return messages


def as_text(value: Any) -> str | None:
    """A prompt or a response, which may be text or messages."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and all("role" in _as_chat(item) for item in value):
        return "\n\n".join(
            "\n".join(filter(None, (f"{m.role}:", m.reasoning, m.content, m.tool_calls_text)))
            for m in messages_of(value)
        )
    return _json(value)


def tool_call(recorded: Any) -> ToolCall:
    """One entry of `Message.tool_calls`."""
    if not isinstance(recorded, dict):
        return ToolCall("tool", _json(recorded))
    call_id = _text(first_present(recorded, (*_CALL_IDS, "id")))
    function = recorded.get("function")
    call = function if isinstance(function, dict) else recorded
    name = first_present(call, ("name", "function_name", "function"))
    arguments = _parsed(first_present(call, ("arguments", "input", "args")))
    if name is None and arguments is None:
        return ToolCall("tool", _json(recorded), call_id)
    if isinstance(arguments, dict):
        text = "\n".join(_argument(key, value) for key, value in arguments.items())
    else:
        text = _text(arguments) or ""
    return ToolCall(_text(name) or "tool", text, call_id)


def _as_chat(item: Any) -> dict[str, Any]:
    """The item under the keys of a chat message, if its shape is a known one."""
    if not isinstance(item, dict):
        return {"content": item}
    if "role" in item:
        return item
    if "from" in item and "value" in item:
        speaker = str(item["from"])
        if speaker == "function_call":
            return {"role": "assistant", "tool_calls": _parsed(item["value"])}
        return item | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": item["value"]}
    if (kind := item.get("type")) in _CALL_TYPES:
        return {"role": "assistant", "tool_calls": [item]}
    if kind in _RESULT_TYPES:
        return item | {"role": "tool", "content": first_present(item, ("output", "content"))}
    if kind == "reasoning" and (thoughts := item.get("content") or item.get("summary")):
        return {"role": "assistant", "reasoning": _joined(thoughts)}
    return item


def _message(position: int, recorded: Any) -> Message:
    item = _as_chat(recorded)
    content, reasoning = item.get("content"), item.get("reasoning_content") or item.get("reasoning")
    calls = item.get("tool_calls") or item.get("function_call") or []
    calls = [_parsed(call) for call in (calls if isinstance(calls, list) else [calls])]
    result = item if item.get("role") in ("tool", "function") else {}
    if isinstance(content, list):
        thoughts = [text for part in content if isinstance(text := child(part, "thinking"), str)]
        reasoning = reasoning or "\n".join(thoughts)
        calls += [part for part in content if child(part, "type") in _CALL_TYPES]
        content = [
            part
            for part in content
            if not child(part, "thinking") and child(part, "type") not in _CALL_TYPES
        ]
        if len(content) == 1 and child(content[0], "type") in _RESULT_TYPES:
            result, content = content[0], content[0].get("content")
    text = None if content is None else _joined(content)
    if item.get("refusal"):
        text = "\n".join(filter(None, (text, _refusal(item))))
    if not (text or reasoning or calls) and _is_unknown(item):
        text = _json(recorded)
    reasoning = _json(reasoning) if reasoning else None
    described = [
        f"{call.name}\n{textwrap.indent(call.arguments, '  ')}".rstrip()
        for call in map(tool_call, calls)
    ]
    return Message(
        position=position,
        role=str(item.get("role") or "unknown"),
        content=text,
        reasoning=reasoning,
        tool_calls=calls or None,
        tool_calls_text="\n".join(described) or None,
        tool_name=_text(first_present(result, ("name", "tool_name", "function"))),
        tool_call_id=_text(first_present(result, _CALL_IDS)),
        text="\n\n".join(filter(None, (reasoning, text, *described))),
    )


def _is_unknown(item: dict[str, Any]) -> bool:
    """Whether a message that gave no text may hold some elsewhere, rather than being empty."""
    others = [value for key, value in item.items() if value and key not in _ENVELOPE]
    if "content" in item:
        return any(isinstance(value, dict | list) for value in others)
    return "role" not in item or bool(others)


def _name_results(messages: list[Message]) -> None:
    """Most results give only the id of their call. Those with no id answer the calls in order."""
    names: dict[str | None, str] = {}
    unanswered: list[ToolCall] = []
    for message in messages:
        if message.tool_calls:
            unanswered = [tool_call(call) for call in reversed(message.tool_calls)]
            names |= {call.id: call.name for call in unanswered}
        elif message.tool_call_id:
            message.tool_name = message.tool_name or names.get(message.tool_call_id)
        elif message.role == "tool" and unanswered:
            call = unanswered.pop()
            if message.tool_name in (None, call.name):
                message.tool_name, message.tool_call_id = call.name, call.id


def _joined(content: Any) -> str:
    return "\n".join(map(_part, content)) if isinstance(content, list) else _json(content)


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _json(part)
    if isinstance(text := part.get("text"), str):
        return text
    if part.get("refusal"):
        return _refusal(part)
    if (kind := str(part.get("type"))) in _RESULT_TYPES:
        return f"[result of {first_present(part, _CALL_IDS)}]\n{_joined(part.get('content', ''))}"
    return f"[{kind}]" if kind.startswith(_MEDIA_TYPES) else _json(part)


def _refusal(holder: dict[str, Any]) -> str:
    return f"[refusal] {_json(holder['refusal'])}"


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


def _text(value: Any) -> str | None:
    return None if value is None else _json(value)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
