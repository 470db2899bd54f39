"""One sample in full. A worker reads it from the dumps, so these answers can be slow or fail."""

import json
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from exporter.queries.context import OpenSample, QueryContext
from exporter.queries.parameters import StepQuery, TextQuery, TokensQuery
from exporter.queries.rows import Rows, SampleRow, all_of
from exporter.queries.samples import sample_rows
from exporter.queries.scan import episodes_of, has_side_file
from exporter.signals import values
from exporter.signals.table import MISSING
from exporter.text import encodable, shortened
from exporter.transcripts.content import Passage, Reading, Wanted, read_sample
from exporter.transcripts.matching import Wanted as Sought
from exporter.transcripts.messages import MessageRow, as_text, rows_of
from exporter.transcripts.tokens import Token, TokenWindow
from exporter.transcripts.train import TrainRow
from exporter.transcripts.trajectory import Episode

_SAMPLE_TEXTS = ("prompt", "prompt_text", "response", "metadata", "metadata_text", "fields")
_MESSAGE_TEXTS = ("content", "reasoning", "tool_calls", "tool_calls_text", "text")


class MessagesQuery(TextQuery, frozen=True):
    """Asks for a sample's conversation."""

    fallback: bool = False
    """Where none was recorded, answer with two messages of the roles `prompt` and `response`."""


class SampleText(SampleRow, kw_only=True):
    """A sample's row in the index, and what its dumps add."""

    prompt: Any
    prompt_text: str | None
    response: str | None
    metadata: Any
    metadata_text: str | None
    """The metadata as indented JSON."""
    fields: dict[str, Any]
    """The sample's other fields, without its text and its per-token lists."""
    file: str
    raw_reward: float | None
    mean_abs_lp_diff: float | None
    mean_entropy: float | None
    advantage_mean: float | None
    conversation_note: str | None
    train_note: str | None


class Transcript(NamedTuple):
    """All that the sample page shows from the dumps."""

    text: SampleText
    messages: list[MessageRow]
    tokens: TokenWindow
    passages: list[Passage]


def read_transcript(
    context: QueryContext, found: OpenSample, asked: TokensQuery, sought: Sought
) -> Transcript:
    """Raises Gone unless the dump still holds the sample."""
    step, window = found.step, (asked.start, asked.end)
    flags = (name for name in step.columns if step.signals[name].passage)
    raised = tuple(name for name in flags if step.columns[name][found.position] == 1)
    wanted = Wanted(
        tokens=window, flags=raised, entries=context.config.reading.signals, sought=sought
    )
    reading = _read(context, found, wanted)
    text = _text(context, found, reading)
    return Transcript(text, reading.content.messages, reading.tokens, reading.passages)


def sample(context: QueryContext, asked: TextQuery) -> Rows[SampleText]:
    if (found := context.sample(asked)) is None:
        return all_of([])
    text = _text(context, found, _read(context, found, Wanted()))
    return all_of([_capped(text, _SAMPLE_TEXTS, asked.max_chars)])


def messages(context: QueryContext, asked: MessagesQuery) -> Rows[MessageRow]:
    if (found := context.sample(asked)) is None:
        return all_of([])
    content = _read(context, found, Wanted(train=False)).content
    shown = content.messages
    if asked.fallback and not shown:
        texts = {"prompt": as_text(content.prompt), "response": content.response}
        shown = rows_of([{"role": role, "content": text} for role, text in texts.items()])
    return all_of([_capped(message, _MESSAGE_TEXTS, asked.max_chars) for message in shown])


def tokens(context: QueryContext, asked: TokensQuery) -> Rows[Token]:
    if (found := context.sample(asked)) is None:
        return all_of([])
    wanted = Wanted(conversation=False, tokens=(asked.start, asked.end))
    window = _read(context, found, wanted).tokens
    return Rows(window.rows, window.total)


def _read(context: QueryContext, found: OpenSample, wanted: Wanted) -> Reading:
    (reading,) = context.workers.stream(read_sample, _episode_of(context, found), wanted)
    return reading


def _episode_of(context: QueryContext, found: OpenSample) -> Episode:
    step, position = found
    record, leaf = step.record, step.leaf(position)
    if step.samples.table.numbers["index"][position] == MISSING and has_side_file(step, leaf):
        # That file tells samples without an index apart by their place among all of them.
        position = step.whole(position)[1]
        step = context.step(StepQuery(step.run, record.split, record.step, record.revision)) or step
    return episodes_of(step, [position])[0]


def _text(context: QueryContext, found: OpenSample, reading: Reading) -> SampleText:
    content, train = reading.content, reading.train
    return SampleText(
        **asdict(sample_rows(context.links, found.step, [found.position])[0]),
        prompt=content.prompt,
        prompt_text=as_text(content.prompt),
        response=content.response,
        metadata=content.metadata,
        metadata_text=(
            json.dumps(content.metadata, indent=2, ensure_ascii=False) if content.metadata else None
        ),
        fields=content.fields,
        file=encodable(found.step.leaf(found.position).path),
        raw_reward=_raw_reward(found, train),
        mean_abs_lp_diff=train.mean_abs_lp_diff,
        mean_entropy=train.mean("entropy"),
        advantage_mean=train.mean("advantages"),
        conversation_note=content.conversation_note,
        train_note=train.note,
    )


def _raw_reward(found: OpenSample, train: TrainRow) -> float | None:
    """A shard's rewards are trusted only if its rows, and their number, fit the indexed step."""
    if train.batch_rewards is None:
        return train.raw_reward
    rewards, shard_rows = train.batch_rewards
    samples, position = found.step.whole(found.position)
    numbers = samples.table.numbers
    batch = set(zip(numbers["index"].tolist(), numbers["response_length"].tolist(), strict=True))
    in_shard = ((MISSING if index is None else index, length) for index, length, _ in shard_rows)
    fits = len(rewards) == len(samples) and batch.issuperset(in_shard)
    return values.number(float(rewards[position])) if fits else None


def _capped(row: Any, fields: tuple[str, ...], limit: int | None) -> Any:
    def cap(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cap(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(cap, value))
        return shortened(value, limit) if limit and isinstance(value, str) else value

    return replace(row, **{field: cap(getattr(row, field)) for field in fields}) if limit else row
