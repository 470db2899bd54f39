"""Chat messages and tool calls, in whichever shape they were saved, as text.

The known shapes are OpenAI's chat messages and Responses items, Anthropic's content blocks, and
ShareGPT's `{from, value}`. Anything else becomes JSON, so that no recorded text is hidden.
"""

import json
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from exporter.formats.torch.values import SHOWN_VALUES, Rendering, plain
from exporter.trainers.layout import child, from_json

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_RESULT_ROLES = frozenset(("tool", "function", "ipython", "environment"))
_CALL_TYPES = ("function_call", "custom_tool_call", "tool_use", "tool_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_result")
_CALL_IDS = ("tool_call_id", "call_id", "tool_use_id")
_MEDIA_TYPES = ("image", "audio", "video", "input_", "file")
_ENVELOPE = {"role", "content", "name", "type", "id", *_CALL_IDS}


class Result(msgspec.Struct, gc=False):
    """The stretch of a message's content that a tool gave."""

    start: int
    stop: int
    tool: str | None = None
    call_id: str | None = None
    is_error: bool | None = None
    """None unless the dump says."""


class Message(msgspec.Struct, gc=False):
    """One message of a conversation."""

    role: str
    content: str | None
    reasoning: str | None = None
    calls: Sequence[Any] = ()
    """As recorded. `call_of` reads one."""
    results: Sequence[Result] = ()


class Call(NamedTuple):
    """What a call says. Its arguments are as they would be typed, not one line of escapes."""

    name: str | None
    arguments: str
    id: str | None = None
    is_parsed: bool = True


def messages_of(value: Any) -> list[Message]:
    """Anything but a list gives none. The items may hold a pickle's lazy values and cycles."""
    if not isinstance(value, list | tuple):
        return []
    render = Rendering().of
    return [_message(item, render) for item in value[:SHOWN_VALUES]]


def is_chat(value: Any) -> bool:
    """Whether it is a list of messages that all say who wrote them."""
    return isinstance(value, list | tuple) and all("role" in _as_chat(item) for item in value)


def call_of(recorded: Any) -> Call:
    recorded = from_json(recorded)
    if not isinstance(recorded, dict):
        return Call(None, as_json(recorded), is_parsed=False)
    call_id = _first_text(recorded, (*_CALL_IDS, "id"))
    function = recorded.get("function")
    call = function if isinstance(function, dict) else recorded
    name = _first_text(call, ("name", "function_name", "function")) or None
    key = next(filter(call.__contains__, ("arguments", "input", "args", "parameters")), None)
    if key is None:
        return Call(name, "" if name else as_json(recorded), call_id)
    arguments = from_json(call[key] if isinstance(call[key], str) else plain(call[key]))
    if isinstance(arguments, dict):
        return Call(name, "\n".join(map(_argument, arguments, arguments.values())), call_id)
    # Only `input` may be free text.
    return Call(name, as_json(arguments or ""), call_id, key == "input" or not arguments)


def as_json(value: Any) -> str:
    """Text stays as it is."""
    if isinstance(value, str) or isinstance(value := plain(value), str):
        return value
    return json.dumps(value, ensure_ascii=False, indent=2)


def _as_chat(item: Any) -> dict[str, Any]:
    """The item under the keys of a chat message, if its shape is a known one."""
    if not isinstance(item, dict):
        return {"content": item}
    if "role" in item:
        return item
    if "from" in item and "value" in item:
        speaker = as_json(item["from"])
        if speaker == "function_call":
            return {"role": "assistant", "tool_calls": from_json(item["value"])}
        return item | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": item["value"]}
    if (kind := item.get("type")) in _CALL_TYPES:
        return {"role": "assistant", "tool_calls": [item]}
    if kind in _RESULT_TYPES:
        return item | {"role": "tool", "content": item.get("output", item.get("content"))}
    if kind == "reasoning" and (thoughts := item.get("content") or item.get("summary")):
        return {"role": "assistant", "reasoning": _joined(plain(thoughts))}
    return item


def _message(recorded: Any, render: Callable[[Any], Any]) -> Message:
    item = _as_chat(recorded)
    get = item.get
    role, content = get("role") or "unknown", get("content")
    calls = get("tool_calls") or get("function_call") or ()
    message = Message(role if type(role) is str else as_json(role), content)
    message.calls = calls if isinstance(calls, list | tuple) else [calls]
    if reasoning := get("reasoning_content") or get("reasoning"):
        message.reasoning = reasoning if type(reasoning) is str else as_json(render(reasoning))
    if content is not None and type(content) is not str:
        _read_content(message, render(content))
    if get("refusal"):
        message.content = "\n".join(filter(None, (message.content, _refusal(item))))
    if not (message.content or message.reasoning or message.calls or message.results):
        message.content = as_json(render(recorded)) if _is_unknown(item) else message.content
    if message.role in _RESULT_ROLES and not message.results:
        message.results = [_result(item, 0, len(message.content or ""))]
    return message


def _read_content(message: Message, content: Any) -> None:
    """Blocks of content can be thoughts, calls and results too."""
    if not isinstance(content, list):
        message.content = as_json(content)
        return
    thoughts = [text for part in content if isinstance(text := child(part, "thinking"), str)]
    message.reasoning = message.reasoning or "\n".join(thoughts) or None
    message.calls = [*message.calls, *(p for p in content if child(p, "type") in _CALL_TYPES)]
    rest = [p for p in content if not child(p, "thinking") and child(p, "type") not in _CALL_TYPES]
    texts, results, length = [], [], 0
    for part in rest:
        if child(part, "type") in _RESULT_TYPES:
            head = f"[result of {_first_text(part, _CALL_IDS)}]\n" * (len(rest) > 1)
            texts.append(head + _joined(part.get("content") or ""))
            results.append(_result(part, length + len(head), length + len(texts[-1])))
        else:
            texts.append(_part(part))
        length += len(texts[-1]) + 1
    message.content, message.results = "\n".join(texts), results


def _result(item: dict[str, Any], start: int, stop: int) -> Result:
    failed = True if item.get("error") or item.get("status") == "error" else item.get("is_error")
    tool = _first_text(item, ("name", "tool_name", "function"))
    is_error = failed if type(failed) is bool else None
    return Result(start, stop, tool, _first_text(item, _CALL_IDS), is_error)


def _is_unknown(item: dict[str, Any]) -> bool:
    """Whether a message that gave no text may hold some elsewhere, rather than being empty."""
    others = [value for key, value in item.items() if value and key not in _ENVELOPE]
    if "content" in item:
        return any(isinstance(value, dict | list) for value in others)
    return "role" not in item or bool(others)


def _joined(content: Any) -> str:
    return "\n".join(map(_part, content)) if isinstance(content, list) else as_json(content)


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_json(part)
    if isinstance(text := part.get("text"), str):
        return text
    if part.get("refusal"):
        return _refusal(part)
    kind = str(part.get("type"))
    return f"[{kind}]" if kind.startswith(_MEDIA_TYPES) else as_json(part)


def _refusal(holder: dict[str, Any]) -> str:
    return f"[refusal] {as_json(holder['refusal'])}"


def _argument(name: str, value: Any) -> str:
    text = as_json(value)
    return f"{name}:\n{textwrap.indent(text, '  ')}" if "\n" in text else f"{name}: {text}"


def _first_text(item: dict[str, Any], keys: Sequence[str]) -> str | None:
    for key in keys:
        if (value := item.get(key)) is not None:
            return as_json(value)
    return None
