"""One sample in full. These answers read the dumps, and so can be slow or fail."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from exporter.containers.torch import plain
from exporter.formats.format import Row
from exporter.layouts.layout import first_present
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.parameters import SampleQuery, TextQuery, TokensQuery
from exporter.queries.rows import Rows, SampleRow, all_of
from exporter.queries.samples import sample_rows
from exporter.reading.job import is_torch
from exporter.samples.table import MISSING
from exporter.text import encodable, shortened
from exporter.transcripts.leaf import Leaf, shown
from exporter.transcripts.messages import Message, as_text, messages_of
from exporter.transcripts.sidecar import Conversation, Episode, sidecar_conversation
from exporter.transcripts.tokens import Token, TokenWindow, token_window
from exporter.transcripts.train import Batch, TrainRow, train_row

_TEXT_FIELDS = ("content", "reasoning", "tool_calls", "tool_calls_text")


class SampleText(SampleRow, kw_only=True):
    prompt: Any
    prompt_text: str | None
    response: str | None
    metadata: Any
    file: str
    raw_reward: float | None
    mean_abs_lp_diff: float | None
    mean_entropy: float | None
    advantage_mean: float | None
    conversation_note: str | None
    train_note: str | None


@dataclass(frozen=True)
class Located:
    step: OpenStep
    position: int
    episode: Episode

    @property
    def leaf(self) -> Leaf:
        return self.episode.leaves[self.episode.occurrence]

    def conversation(self, row: Row) -> Conversation:
        if own := messages_of(shown(row, self.leaf.layout.messages)):
            return Conversation(own)
        if not is_torch(self.leaf.path):
            return Conversation()
        return sidecar_conversation(self.episode, self.step.record)

    def train(self, row: Row) -> TrainRow:
        record = self.step.record
        if record.split != "train" or not is_torch(self.leaf.path):
            return TrainRow()
        samples, position = self.step.whole(self.position)
        batch = Batch(record.step, samples.indices, samples.table.numbers["response_length"])
        alike = np.flatnonzero(batch.response_lengths == batch.response_lengths[position])
        offsets = set(samples.table.numbers["offset"][alike].tolist()) - {self.leaf.offset}
        fellows = [leaf for leaf in self.episode.leaves if leaf.offset in offsets]
        return train_row(self.leaf, row, fellows, position, batch)

    def tokens(self, row: Row, train: TrainRow, asked: TokensQuery) -> TokenWindow:
        return token_window(row, train, self.leaf.path, asked.start, asked.end)

    def text(
        self, context: QueryContext, row: Row, conversation: Conversation, train: TrainRow
    ) -> SampleText:
        layout = self.leaf.layout
        prompt = shown(row, layout.prompt)
        return SampleText(
            **asdict(sample_rows(context.links, self.step, [self.position])[0]),
            prompt=prompt,
            prompt_text=as_text(prompt),
            response=as_text(shown(row, layout.response)),
            metadata=_metadata(row, self.leaf),
            file=encodable(self.leaf.path),
            raw_reward=train.raw_reward,
            mean_abs_lp_diff=train.mean_abs_lp_diff,
            mean_entropy=train.mean("entropy"),
            advantage_mean=train.mean("advantages"),
            conversation_note=conversation.note and encodable(conversation.note),
            train_note=train.note,
        )


def locate(context: QueryContext, asked: SampleQuery) -> Located | None:
    if (found := context.sample(asked)) is None:
        return None
    step, position = found
    unindexed = step.samples.table.numbers["index"] == MISSING
    index = int(step.samples.indices[position])
    # Samples of a .pt that have no index are told apart in its sidecar by occurrence alone.
    if by_occurrence := unindexed[position] and is_torch(step.leaf(position).path):
        positions = np.flatnonzero(unindexed).tolist()
    else:
        positions = np.flatnonzero(step.samples.indices == index).tolist()
    leaves = [step.leaf(at) for at in positions]
    episode = Episode(None if by_occurrence else index, leaves, positions.index(position))
    return Located(step, position, episode)


def sample(context: QueryContext, asked: TextQuery) -> Rows[SampleText]:
    if (located := locate(context, asked)) is None:
        return all_of([])
    with located.leaf.open() as row:
        text = located.text(context, row, located.conversation(row), located.train(row))
    return all_of(
        [_capped(text, ("prompt", "prompt_text", "response", "metadata"), asked.max_chars)]
    )


def messages(context: QueryContext, asked: TextQuery) -> Rows[Message]:
    if (located := locate(context, asked)) is None:
        return all_of([])
    with located.leaf.open() as row:
        found = located.conversation(row).messages
    return all_of([_capped(message, _TEXT_FIELDS, asked.max_chars) for message in found])


def tokens(context: QueryContext, asked: TokensQuery) -> Rows[Token]:
    if (located := locate(context, asked)) is None:
        return all_of([])
    with located.leaf.open() as row:
        window = located.tokens(row, located.train(row), asked)
    return Rows(window.rows, window.total)


def _metadata(row: Row, leaf: Leaf) -> Any:
    """A row without metadata often keeps such things as an error among its own fields."""
    if "metadata" in row or is_torch(leaf.path):
        return plain(first_present(row, ("metadata",)))
    layout = leaf.layout
    elsewhere = {*layout.prompt, *layout.response, *layout.messages, "nodes", "tokens"}
    return plain({key: value for key, value in row.items() if key not in elsewhere})


def _capped(row: Any, fields: tuple[str, ...], limit: int | None) -> Any:
    def cap(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cap(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(cap, value))
        return shortened(value, limit) if limit and isinstance(value, str) else value

    return replace(row, **{field: cap(getattr(row, field)) for field in fields}) if limit else row
