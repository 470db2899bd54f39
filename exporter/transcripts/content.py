"""Everything that the dumps hold about one sample. This runs in a worker process."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from exporter.formats.format import Row
from exporter.formats.torch.values import LazyList, plain
from exporter.trainers.layout import Layout
from exporter.transcripts.leaf import Leaf, Leaves, shown
from exporter.transcripts.messages import Message, as_text, messages_of
from exporter.transcripts.tokens import TokenWindow, token_window
from exporter.transcripts.train import TrainRow, train_row
from exporter.transcripts.trajectory import Conversation, Episode, conversation_beside

LONGEST_SHOWN_LIST = 64
# The window of tokens shows these.
_PER_TOKEN_FIELDS = frozenset(("tokens", "loss_mask", "rollout_log_probs", "decoded_tokens"))


class Content(NamedTuple):
    """What a sample's own row holds, in a form that JSON can hold."""

    prompt: Any
    response: str | None
    messages: list[Message]
    metadata: Any
    fields: dict[str, Any]
    """The rest of the row. A long list of numbers or of tokens is only described."""


class Wanted(NamedTuple):
    """The parts that cost extra reading."""

    conversation: bool = True
    train: bool = True
    tokens: tuple[int | None, int | None] | None = None
    """The start and end of the window."""


class Reading(NamedTuple):
    """The answer of `read_sample`. Parts that were not wanted are empty."""

    content: Content
    conversation: Conversation
    train: TrainRow
    tokens: TokenWindow


def read_sample(
    episode: Episode, wanted: Wanted, progress: Callable[[], None]
) -> Iterator[Reading]:
    """Yields once. Raises Gone unless the dump still holds the sample."""
    leaf = episode.leaf
    with leaf.open() as row:
        content = sample_content(leaf, row)
        conversation, train = Conversation(content.messages), TrainRow()
        if wanted.conversation and not content.messages and leaf.layout.has_companions:
            conversation = conversation_beside(episode, row)
        if wanted.train and episode.split == "train" and leaf.layout.has_companions:
            train = train_row(episode, row, progress)
        tokens = TokenWindow([], 0)
        if wanted.tokens:
            tokens = token_window(row, train, leaf.path, *wanted.tokens)
    yield Reading(content, conversation, train, tokens)


def sample_content(leaf: Leaf | Leaves, row: Row) -> Content:
    layout = leaf.layout
    rest = _without_text(row, layout)
    fields = {key: _brief(value) for key, value in rest.items() if key not in _PER_TOKEN_FIELDS}
    return Content(
        prompt=shown(row, layout.prompt),
        response=as_text(shown(row, layout.response)),
        messages=messages_of(shown(row, layout.messages)),
        # A row without metadata often keeps such things as an error among its own fields.
        metadata=plain(row.get("metadata", rest)),
        fields=plain(fields),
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
