"""The one reading of a sample's text: its messages, and their four parts.

`prompt` is what the model was given, but for tool results. `response` is all that it wrote, so its
`tool_calls` are in there too. Nothing is worked out before it is asked for, and nothing twice.
"""

import re
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, get_args

import msgspec

from exporter.formats.torch.values import LazyList, plain
from exporter.signals import values
from exporter.signals.columns import Columns
from exporter.signals.messages import Message, Result, as_json, call_of, is_chat, messages_of
from exporter.signals.tags import Tagged, call_in, may_have_tags, tagged_in
from exporter.trainers.layout import Layout

Part = Literal["prompt", "response", "tool_calls", "tool_results"]
PARTS: tuple[Part, ...] = get_args(Part)

# Few trainers mark a failed call. The others' tool loops begin its result like this.
_ERROR = re.compile(
    r"""\s*+(?:\[?(?:[Ee]rror|ERROR)(?:\s*[:\]]|\s(?:\d|executing|calling|in|while|during))"""
    r"""|[\w.]*(?:Error|Exception):|Traceback \(most recent|<tool_use_error>"""
    r"""|Unknown function '|Invalid (?:JSON|\w+ format)|(?:\w+ ){1,2}not found:"""
    r"""|\{\s*"(?:status":\s*"error|success":\s*false|detail":\s*"Not Found")"""
    r"""|\w{0,6}(?:错误|失败|异常)[:：]"""
    r"""|\{\s*["']error["']:\s*+(?!null|None|[Ff]alse|""|''|\[\]|\{\}|0))"""
)


class Piece(msgspec.Struct, gc=False):
    """A stretch of a conversation's text, and where it is."""

    text: str
    message: int
    """Its position in `Conversation.messages`."""
    offset: int = 0
    field: Literal["content", "reasoning"] | int = "content"
    """What `offset` counts in. A number stands for that one of the message's recorded calls."""


class ToolCall(Piece, kw_only=True):
    """Its text is what stands between its tags, or else its name, a line feed and its arguments."""

    name: str | None
    arguments: str
    id: str | None
    is_parsed: bool


class ToolResult(Piece, kw_only=True):
    """What a tool or the environment answered."""

    tool: str | None
    call_id: str | None
    call: ToolCall | None
    is_error: bool
    """As the dump marks it, or else judged by how the text begins."""


class Conversation:
    """Takes what a row has under its layout's `prompt`, `response` and `messages`."""

    def __init__(self, prompt: Any, response: Any, messages: Any) -> None:
        self._prompt, self._response = prompt, response
        self._recorded = plain(messages) if isinstance(messages, LazyList) else messages

    @property
    def is_recorded(self) -> bool:
        """Whether the sample has messages, and not only a prompt and a response."""
        return isinstance(self._recorded, list | tuple) and bool(self._recorded)

    @property
    def messages(self) -> list[Message]:
        return self._read[0]

    @property
    def first_reply(self) -> int:
        """Messages before this one are the prompt, even examples in the assistant's role."""
        return self._read[1]

    @property
    def has_response(self) -> bool:
        """False if the dump does not record what the model wrote, which is not an empty reply."""
        return self.first_reply < len(self.messages)

    @property
    def opening(self) -> Any:
        """The prompt as recorded, or else the recorded messages before the first reply."""
        if self._prompt or not self.is_recorded:
            return self._prompt
        return self._recorded[: self.first_reply] or self._prompt

    @property
    def preview(self) -> str:
        """The start of the response; or of the last reply that says something, or else thinks."""
        if start := values.text(self._response):
            return start[: values.PREVIEW_LENGTH]
        replies = [self.messages[number] for number in reversed(self._replies)]
        said = next((reply.content for reply in replies if reply.content), None)
        return (said or (self.response[-1].text if self.response else ""))[: values.PREVIEW_LENGTH]

    @property
    def characters(self) -> int | None:
        return sum(len(piece.text) for piece in self.response) if self.has_response else None

    def part(self, name: Part) -> Sequence[Piece]:
        pieces: Sequence[Piece] = getattr(self, name)
        return pieces

    def text(self, name: Part) -> str:
        return "\n".join([piece.text for piece in self.part(name)])

    @cached_property
    def prompt(self) -> list[Piece]:
        replies = set(self._replies)
        return [p for n in range(len(self.messages)) if n not in replies for p in self._own(n)]

    @cached_property
    def response(self) -> list[Piece]:
        return [piece for number in self._replies for piece in self._own(number)]

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        calls: list[ToolCall] = []
        for number in self._replies:
            calls += self.recorded_calls(number)
            # A parser that has made recorded calls of the markup often leaves it in the content.
            if (message := self.messages[number]).content and not message.calls:
                for tag, start, stop, *_ in self._tagged.get(number, ((), ()))[0]:
                    body = message.content[start:stop]
                    calls.append(ToolCall(body, number, start, **call_in(tag, body)._asdict()))
        return calls

    @cached_property
    def tool_results(self) -> list[ToolResult]:
        """Most give only the id of their call. Those with no id answer the calls in order."""
        found: list[ToolResult] = []
        if not (self._tagged or self.is_recorded or len(self.messages) > 2):
            return found
        ahead, by_id = deque(self.tool_calls), dict[str | None, ToolCall]()
        unanswered: deque[ToolCall] = deque()
        for number in range(self.first_reply, len(self.messages)):
            for result in self._results(number):
                made = []
                while ahead and (ahead[0].message, ahead[0].offset) < (number, result.start):
                    made.append(ahead.popleft())
                    by_id[made[-1].id] = made[-1]
                if made:
                    unanswered = deque(made)
                call = by_id.get(result.call_id) if result.call_id else None
                if not result.call_id and unanswered:
                    call = unanswered.popleft()
                    call = call if result.tool in (None, call.name) else None
                found.append(self._tool_result(number, result, call))
        return found

    def recorded_calls(self, number: int) -> list[ToolCall]:
        """Those that a message has beside its content."""
        if not (recorded := self.messages[number].calls):
            return []
        if number not in self._calls:
            self._calls[number] = [
                ToolCall(
                    f"{name or ''}\n{arguments}",
                    number,
                    field=nth,
                    name=name,
                    arguments=arguments,
                    id=call_id,
                    is_parsed=is_parsed,
                )
                for nth, (name, arguments, call_id, is_parsed) in enumerate(map(call_of, recorded))
            ]
        return self._calls[number]

    @cached_property
    def _calls(self) -> dict[int, list[ToolCall]]:
        return {}

    @cached_property
    def _read(self) -> tuple[list[Message], int]:
        if not self.is_recorded:
            given = _as_messages(self._prompt, "user")
            return given + _as_messages(self._response, "assistant"), len(given)
        messages, start = messages_of(self._recorded), 0
        if is_chat(self._prompt):
            roles = [message.role for message in messages_of(self._prompt)]
            if roles == [message.role for message in messages[: len(roles)]]:
                start = len(roles)
        for number in range(start, len(messages)):
            if messages[number].role == "assistant":
                return messages, number
        # Some loggers keep only the prompt in `messages`.
        return messages + _as_messages(self._response or None, "assistant"), len(messages)

    @cached_property
    def _replies(self) -> list[int]:
        messages, first = self._read
        return [n for n in range(first, len(messages)) if messages[n].role == "assistant"]

    @cached_property
    def _tagged(self) -> dict[int, tuple[list[Tagged], list[Tagged]]]:
        """The calls and results between tags, by message. Prompts quote tags, and have none."""
        messages, first = self._read
        found = {}
        for number, message in enumerate(messages[first:], first):
            if message.content and not message.results and may_have_tags(message.content):
                is_reply = message.role == "assistant"
                tagged = tagged_in(message.content, after_call=not is_reply)
                # Where results have messages of their own, one inside a reply is made up.
                is_real = not is_reply or len(messages) == first + 1
                calls = [each for each in tagged if not each.is_result]
                found[number] = calls, [each for each in tagged if each.is_result and is_real]
        return found

    def _results(self, number: int) -> Sequence[Result]:
        if number in self._tagged:
            return [Result(each.start, each.stop) for each in self._tagged[number][1]]
        return self.messages[number].results

    def _tool_result(self, number: int, result: Result, call: ToolCall | None) -> ToolResult:
        text = (self.messages[number].content or "")[result.start : result.stop]
        return ToolResult(
            text,
            number,
            result.start,
            tool=result.tool or (call.name if call else None),
            call_id=result.call_id or (call.id if call else None),
            call=call,
            is_error=bool(_ERROR.match(text)) if result.is_error is None else result.is_error,
        )

    def _own(self, number: int) -> list[Piece]:
        """A message without the results in it."""
        message, start, cuts = self.messages[number], 0, []
        pieces = [Piece(message.reasoning, number, 0, "reasoning")] if message.reasoning else []
        content = message.content or ""
        if number in self._tagged:
            cuts = [(each.before, each.after) for each in self._tagged[number][1]]
        elif message.results and number >= self.first_reply:
            cuts = [(result.start, result.stop) for result in message.results]
        for before, after in cuts:
            if before > start:
                pieces.append(Piece(content[start:before], number, start))
            start = after
        if start < len(content):
            pieces.append(Piece(content[start:], number, start))
        return [*pieces, *self.recorded_calls(number)] if message.calls else pieces


def conversations(columns: Columns, layout: Layout) -> list[Conversation]:
    """One for each row. Its lazy values can be loaded only while its file is open."""
    sources = layout.prompt, layout.response, layout.messages
    return list(map(Conversation, *(columns.each(each, _as_it_is) for each in sources)))


def _as_it_is(value: Any) -> Any:
    return value


def _as_messages(value: Any, role: str) -> list[Message]:
    if value is None:
        return []
    if (text := values.whole_text(value)) is not None:
        return [Message(role, text)]
    if isinstance(value, dict) and "role" in value:
        value = [value]
    if is_chat(value):
        return messages_of(value)
    if isinstance(value, list | tuple):
        return messages_of([{"role": role, "content": value}])
    return [Message(role, as_json(value))]
