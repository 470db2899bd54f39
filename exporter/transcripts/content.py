"""Everything that the dumps hold about one sample. This runs in a worker process."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from exporter.formats.format import Row
from exporter.formats.torch.values import LazyList, plain
from exporter.signals.conversation import Conversation
from exporter.signals.own import SignalEntry, with_own
from exporter.text import encodable
from exporter.trainers.layout import Layout
from exporter.transcripts.leaf import shown
from exporter.transcripts.matching import MATCH
from exporter.transcripts.matching import Wanted as Sought
from exporter.transcripts.messages import MessageRow, as_text, message_rows, rows_as_text
from exporter.transcripts.tokens import TokenWindow, token_window
from exporter.transcripts.train import TrainRow, train_row
from exporter.transcripts.trajectory import Beside, Episode, SideFiles

LONGEST_SHOWN_LIST = 64
# The window of tokens shows these.
_PER_TOKEN_FIELDS = frozenset(("tokens", "loss_mask", "rollout_log_probs", "decoded_tokens"))


class Content(NamedTuple):
    """A sample's text and fields, in a form that JSON can hold."""

    prompt: Any
    response: str | None
    messages: list[MessageRow]
    metadata: Any
    fields: dict[str, Any]
    """The rest of the row. A long list of numbers or of tokens is only described."""
    conversation_note: str | None


class Passage(NamedTuple):
    """A stretch of a sample's text, and the name of what points at it."""

    name: str
    text: str
    message: int
    field: str | int
    """`content`, `reasoning`, or the number of one of the message's calls."""
    offset: int
    is_response: bool


class Wanted(NamedTuple):
    """The parts that cost extra reading."""

    conversation: bool = True
    train: bool = True
    tokens: tuple[int | None, int | None] | None = None
    """The start and end of the window."""
    flags: tuple[str, ...] = ()
    """Those whose passages are wanted,"""
    entries: tuple[SignalEntry, ...] = ()
    """and the user's own signals, which they may be among."""
    sought: Sought = Sought()
    """The search whose first match is wanted as a passage."""


class Reading(NamedTuple):
    """The answer of `read_sample`. Parts that were not wanted are empty."""

    content: Content
    train: TrainRow
    tokens: TokenWindow
    passages: list[Passage]


def read_sample(
    episode: Episode, wanted: Wanted, progress: Callable[[], None]
) -> Iterator[Reading]:
    """Yields once. Raises Gone unless the dump still holds the sample."""
    leaf = episode.leaf
    with leaf.open() as row, closing(SideFiles()) as files:
        beside = (
            files.conversation(episode.sought, row, leaf.layout)
            if wanted.conversation
            else Beside()
        )
        content, train = sample_content(leaf.layout, row, beside), TrainRow()
        if wanted.train and episode.split == "train" and leaf.layout.has_companions:
            train = train_row(episode, row, progress)
        tokens = TokenWindow([], 0)
        if wanted.tokens:
            tokens = token_window(row, train, leaf.path, *wanted.tokens)
        talk = (
            _conversation(leaf.layout, row, beside) if wanted.flags or wanted.sought.texts else None
        )
        passages = list(_passages(talk, wanted)) if talk else []
    yield Reading(content, train, tokens, passages)


def _conversation(layout: Layout, row: Row, beside: Beside) -> Conversation:
    messages = beside.messages or shown(row, layout.messages)
    return Conversation(shown(row, layout.prompt), shown(row, layout.response), messages)


def _passages(conversation: Conversation, wanted: Wanted) -> Iterator[Passage]:
    finders = {name: with_own(wanted.entries)[name].passage for name in wanted.flags}
    if wanted.sought.texts:
        finders[MATCH] = wanted.sought.passage
    for name, find in finders.items():
        if find and (piece := find(conversation)):
            text = piece.text
            if isinstance(piece.field, int):
                # A call's name is shown apart from its arguments.
                call = conversation.recorded_calls(piece.message)[piece.field]
                text = text[max(len(call.text) - len(call.arguments) - piece.offset, 0) :] or text
            is_response = piece.message >= conversation.first_reply
            yield Passage(name, text, piece.message, piece.field, piece.offset, is_response)


def sample_content(layout: Layout, row: Row, beside: Beside) -> Content:
    conversation, response = _conversation(layout, row, beside), shown(row, layout.response)
    messages = message_rows(conversation) if conversation.is_recorded else []
    if not response and (replies := messages[conversation.first_reply :]):
        is_one_text = len(replies) == 1 and replies[0].text == replies[0].content
        response = replies[0].content if is_one_text else rows_as_text(replies)
    rest = _without_text(row, layout)
    fields = {key: _brief(value) for key, value in rest.items() if key not in _PER_TOKEN_FIELDS}
    return Content(
        prompt=conversation.opening,
        response=as_text(response),
        messages=messages,
        # A row without metadata often keeps such things as an error among its own fields.
        metadata=plain(row.get("metadata", rest)),
        fields=plain(fields),
        conversation_note=beside.note and encodable(beside.note),
    )


def _without_text(row: Row, layout: Layout) -> Row:
    elsewhere = {*layout.prompt, *layout.response, *layout.messages, "metadata", "nodes", "tokens"}
    return {key: value for key, value in row.items() if key not in elsewhere}


def _brief(value: Any, levels: int = 4) -> Any:
    """Per-token lists lie near the top of a row, so only some levels are looked at."""
    if isinstance(value, LazyList | list | tuple) and len(value) > LONGEST_SHOWN_LIST:
        return f"<list of {len(value):,}>"
    if levels and isinstance(value, dict):
        return {key: _brief(item, levels - 1) for key, item in value.items()}
    if levels and isinstance(value, list | tuple):
        return [_brief(item, levels - 1) for item in value]
    return value
