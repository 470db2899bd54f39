"""One sample in full. These answers read the dumps, and so can be slow or fail."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from exporter.containers.jsonl import Row
from exporter.containers.torch import plain
from exporter.index.records import Part
from exporter.layouts.layout import first_present
from exporter.queries.library import Library, OpenStep
from exporter.queries.parameters import OfSample, OfText, OfTokens
from exporter.queries.rows import Rows, SampleText, all_of
from exporter.queries.samples import position_of, sample_rows
from exporter.reading.job import is_torch
from exporter.runs.run import Run
from exporter.samples.columns import MISSING
from exporter.text import encodable, shortened
from exporter.transcripts.leaf import Leaf, shown
from exporter.transcripts.messages import Message, as_text, messages_of
from exporter.transcripts.sidecar import Conversation, Episode, sidecar_conversation
from exporter.transcripts.tokens import Token, TokenWindow, token_window
from exporter.transcripts.train import Batch, TrainRow, train_row

_TEXT_FIELDS = ("content", "reasoning", "tool_calls", "tool_calls_text")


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
        record, samples = self.step.record, self.step.samples
        if record.split != "train" or not is_torch(self.leaf.path):
            return TrainRow()
        batch = Batch(record.step, samples.indices, samples.table.numbers["response_length"])
        alike = np.flatnonzero(batch.response_lengths == batch.response_lengths[self.position])
        offsets = set(samples.table.numbers["offset"][alike].tolist()) - {self.leaf.offset}
        fellows = [leaf for leaf in self.episode.leaves if leaf.offset in offsets]
        return train_row(self.leaf, row, fellows, self.position, batch)

    def tokens(self, row: Row, train: TrainRow, asked: OfTokens) -> TokenWindow:
        return token_window(row, train, self.leaf.path, asked.start, asked.end)

    def text(
        self, library: Library, row: Row, conversation: Conversation, train: TrainRow
    ) -> SampleText:
        layout = self.leaf.layout
        prompt = shown(row, layout.prompt)
        return SampleText(
            **asdict(sample_rows(library.links, self.step, [self.position])[0]),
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


def locate(library: Library, asked: OfSample) -> Located | None:
    with library.lock:
        if asked.sample_index is None or (step := library.step(asked)) is None:
            return None
        position, run = position_of(step, asked), library.run(step.run)
        parts = run.live_parts(step.record)
        ends = np.cumsum([part.count for part in parts])
        bookmarks = {part.file: run.index.bookmark(run.files[part.file]) or b"" for part in parts}
        numbers = step.samples.table.numbers
        # Samples of a .pt that have no index are told apart in its sidecar by occurrence alone.
        unindexed = numbers["index"][position] == MISSING and run.files[parts[0].file].is_torch
        fellows = (
            numbers["index"] == MISSING if unindexed else step.samples.indices == asked.sample_index
        )
        positions = np.flatnonzero(fellows).tolist()
        leaves = [
            _leaf(library, run, part, bookmarks[part.file], numbers[at])
            for at in positions
            for part in [parts[np.searchsorted(ends, at, side="right")]]
        ]
        index = None if unindexed else asked.sample_index
        return Located(step, position, Episode(index, leaves, positions.index(position)))


def sample(library: Library, asked: OfText) -> Rows[SampleText]:
    if (located := locate(library, asked)) is None:
        return all_of([])
    with located.leaf.open() as row:
        text = located.text(library, row, located.conversation(row), located.train(row))
    return all_of(
        [_capped(text, ("prompt", "prompt_text", "response", "metadata"), asked.max_chars)]
    )


def messages(library: Library, asked: OfText) -> Rows[Message]:
    if (located := locate(library, asked)) is None:
        return all_of([])
    with located.leaf.open() as row:
        found = located.conversation(row).messages
    return all_of([_capped(message, _TEXT_FIELDS, asked.max_chars) for message in found])


def tokens(library: Library, asked: OfTokens) -> Rows[Token]:
    if (located := locate(library, asked)) is None:
        return all_of([])
    with located.leaf.open() as row:
        window = located.tokens(row, located.train(row), asked)
    return Rows(window.rows, window.total)


def _leaf(library: Library, run: Run, part: Part, bookmark: bytes, numbers: Any) -> Leaf:
    file = run.files[part.file]
    assert file.origin
    offset, length, number, digest = (
        int(numbers[key]) for key in ("offset", "length", "leaf", "digest")
    )
    return Leaf(
        file.path,
        library.layouts.named(file.origin.layout),
        bookmark,
        offset,
        length,
        number,
        digest,
    )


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
