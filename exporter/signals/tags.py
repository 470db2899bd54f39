"""Finds the tool calls and results in an episode that was saved as one text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from exporter.signals.messages import Call, call_of

_CALLS = ("tool_call", "seed:tool_call", "minimax:tool_call")
_RESULTS = ("tool_response", "tool_result", "interpreter")
# Models also write these tags for other ends, so they count only as a call and its result.
_MAYBE_CALLS = ("code", "search", "sql", "tool")
_MAYBE_RESULTS = ("information", "observation")
_TAG = re.compile(f"<(/?)({'|'.join((*_CALLS, *_RESULTS, *_MAYBE_CALLS, *_MAYBE_RESULTS))})>")

# What a chat template puts around a result, with or without its special tokens.
_SPECIAL = r"(?:\s|<\|\w+\|>)*+"
_BEFORE_RESULT = re.compile(rf"{_SPECIAL}(?:(?:user|tool)\n{_SPECIAL})?")
_AFTER_RESULT = re.compile(rf"{_SPECIAL}(?:assistant\n)?")
# The bodies of Qwen3-Coder and Seed, of MiniMax, of GLM, and of SkyRL's `<tool>`.
_NAME = re.compile(
    r'\s*+(?:<function=([^>\n]+)>|<invoke name="([^"\n]+)">|([\w.-]+)\s*(?=<arg_key>|\Z)|<(\w+)>)'
)


class Tagged(NamedTuple):
    """A call or a result, from `start` to `stop` between its tags."""

    tag: str
    start: int
    stop: int
    before: int
    after: int
    """Where it begins and ends with its tags, and with what a template has put around them."""

    @property
    def is_result(self) -> bool:
        return self.tag in _RESULTS or self.tag in _MAYBE_RESULTS


def may_have_tags(text: str) -> bool:
    return "<" in text and _TAG.search(text) is not None


def tagged_in(text: str, after_call: bool = False) -> list[Tagged]:
    """`after_call` says that the text is the next message after a call."""
    found: list[Tagged] = []
    last: Tagged | None = None
    for each in _pairs(text):
        if each.is_result:
            since = last.after if last else 0
            follows = (last or after_call) and _BEFORE_RESULT.fullmatch(text, since, each.before)
            if follows and last and last.tag in _MAYBE_CALLS:
                found.append(last)
            if not follows and each.tag in _MAYBE_RESULTS:
                last = None
                continue
            gap = _AFTER_RESULT.match(text, each.after)
            assert gap
            each = each._replace(before=since if follows else each.before, after=gap.end())
        if each.tag not in _MAYBE_CALLS:
            found.append(each)
        last = each
    return found


def call_in(tag: str, body: str) -> Call:
    if tag in _MAYBE_CALLS and tag != "tool":
        return Call(tag, body.strip())
    if named := _NAME.match(body):
        return Call(named[named.lastindex or 0], body[named.end() :].strip())
    return call_of(body.strip())


def _pairs(text: str) -> Iterator[Tagged]:
    """Tags inside a call or a result are its text. A tag that is only mentioned is skipped."""
    tags = list(_TAG.finditer(text))
    closings: dict[re.Match[str], re.Match[str]] = {}
    latest: dict[str, re.Match[str]] = {}
    for tag in tags:
        if not tag[1]:
            latest[tag[2]] = tag
        elif opening := latest.pop(tag[2], None):
            closings[opening] = tag
    done = 0
    for tag in tags:
        if tag.start() < done:
            continue
        if closing := closings.get(tag):
            yield Tagged(tag[2], tag.end(), closing.start(), tag.start(), done := closing.end())
        elif tag is tags[-1] and not tag[1] and _was_cut_off(tag):
            yield Tagged(tag[2], tag.end(), len(text), tag.start(), len(text))


def _was_cut_off(tag: re.Match[str]) -> bool:
    """A length limit, or a stop word that was left out, leaves the last tag open."""
    if tag[2] in _CALLS:
        return tag.string[tag.end() :].lstrip().startswith(("{", "<"))
    return tag[2] in _RESULTS and tag.string[: tag.start()].endswith((">", "\n"))
