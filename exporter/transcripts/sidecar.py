"""Conversations that miles keeps beside its dumps, in `trajectory/<step>.jsonl`."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from exporter.containers.jsonl import BadLine, Row, RowDecoder
from exporter.containers.lines import LineReader, open_lines
from exporter.containers.torch import plain
from exporter.errors import DumpError
from exporter.layouts.places import Split
from exporter.reading.job import Signature
from exporter.samples import values
from exporter.transcripts.leaf import Leaf
from exporter.transcripts.messages import Message, messages_of

# A sidecar is written just before its dump. One whose time is further off has to prove itself.
SECONDS_BEFORE, SECONDS_AFTER = 600, 5
COMPARED_CHARACTERS = 200
MOST_LEAVES_COMPARED = 256

STALE = "The conversation file does not match this sample, so it is probably of another attempt."
AMBIGUOUS = (
    "The conversation file has no sample_occurrence, and it cannot be told "
    "which of this index's leaves its conversation belongs to."
)
UNCONFIRMED = "The last reply of this conversation does not occur in the sample's response."


class Conversation(NamedTuple):
    messages: Sequence[Message] = ()
    note: str | None = None


class _Entry(NamedTuple):
    occurrence: int | None
    offset: int
    length: int


def sidecar_conversation(
    leaves: Sequence[Leaf], index: int, occurrence: int, split: Split, step: int, rewritten: bool
) -> Conversation:
    """`leaves` are all samples with this index, in order."""
    dump = leaves[occurrence].path
    name = f"eval_{step}.jsonl" if split == "eval" else f"{step}.jsonl"
    path = os.path.join(os.path.dirname(os.path.dirname(dump)), "trajectory", name)
    path = path if os.path.isfile(path) else f"{path}.gz"
    if not os.path.isfile(path):
        return Conversation()
    try:
        status = os.stat(path)
        entries = _entries(path, Signature.of(status)).get(index, [])
        lead = os.stat(dump).st_mtime - status.st_mtime
        suspect = rewritten or not -SECONDS_AFTER < lead < SECONDS_BEFORE
        if any(entry.occurrence is not None for entry in entries):
            own = [entry for entry in entries if entry.occurrence == occurrence][-1:]
        elif len(entries) == len(leaves):
            own = [entries[occurrence]]
        else:
            return _match_by_content(path, entries, leaves, index, occurrence, suspect)
        if not own:
            return Conversation()
        return _checked(_read(path, own[0]), _facts(leaves[occurrence]), index, suspect)
    except (DumpError, BadLine, FileNotFoundError, PermissionError) as error:
        return Conversation(note=f"The conversation file cannot be read: {error}.")


@lru_cache(maxsize=8)
def _entries(path: str, _version: Signature) -> dict[int | None, list[_Entry]]:
    decoder, entries = RowDecoder(("sample_index", "sample_occurrence")), defaultdict(list)
    with open_lines(path) as stream:
        for batch in LineReader(stream, lambda: None).batches(decoder.is_row):
            offset = batch.offset
            for line in batch.lines:
                try:
                    row = decoder.row(line)
                except BadLine:
                    pass
                else:
                    entry = _Entry(values.count(row.get("sample_occurrence")), offset, len(line))
                    entries[values.integer(row.get("sample_index"))].append(entry)
                offset += len(line)
    return dict(entries)


def _read(path: str, entry: _Entry) -> Row:
    with open_lines(path) as stream:
        stream.seek(entry.offset)
        row: Row = plain(RowDecoder().row(stream.read(entry.length)))
    if values.count(row.get("sample_occurrence")) != entry.occurrence:
        raise BadLine("it is being rewritten")
    return row


def _facts(leaf: Leaf) -> Row:
    with leaf.open() as sample:
        keys = ("group_index", "status", "reward", "prompt", "response")
        return {key: plain(sample.get(key)) for key in keys}


def _checked(row: Row, sample: Row, index: int, suspect: bool) -> Conversation:
    echoed = _reply_is_in_response(row, sample)
    if not _agrees(row, sample, index) or (suspect and echoed is False):
        return Conversation(note=STALE)
    return Conversation(messages_of(row.get("messages")), UNCONFIRMED if echoed is False else None)


def _agrees(row: Row, sample: Row, index: int) -> bool:
    def score(reward: Any) -> float | None:
        return values.reward(reward, ("score", "reward"))

    pairs = [
        (values.integer(row.get("sample_index")), index),
        (values.integer(row.get("group_index")), values.integer(sample["group_index"])),
        (values.status(row.get("status")), values.status(sample["status"])),
        (score(row.get("reward")), score(sample["reward"])),
    ]
    if type(row.get("prompt")) is type(sample["prompt"]):
        pairs.append((row.get("prompt"), sample["prompt"]))
    return all(ours == theirs for ours, theirs in pairs if ours is not None and theirs is not None)


def _reply_is_in_response(row: Row, sample: Row) -> bool | None:
    """None if there is nothing to compare."""
    replies = [m.content for m in messages_of(row.get("messages")) if m.role == "assistant"]
    reply = next(filter(None, ("".join((text or "").split()) for text in reversed(replies))), None)
    if not reply or not isinstance(sample["response"], str) or not sample["response"]:
        return None
    return reply[:COMPARED_CHARACTERS] in "".join(sample["response"].split())


def _match_by_content(
    path: str,
    entries: list[_Entry],
    leaves: Sequence[Leaf],
    index: int,
    occurrence: int,
    suspect: bool,
) -> Conversation:
    """Rows are in the leaves' order, so a row is certain where its first and last fit are one."""
    if not entries:
        return Conversation()
    if max(len(leaves), len(entries)) > MOST_LEAVES_COMPARED:
        return Conversation(note=AMBIGUOUS)
    rows, samples = [_read(path, entry) for entry in entries], [_facts(leaf) for leaf in leaves]
    fits = []
    for row in rows:
        agreeing = [n for n, sample in enumerate(samples) if _agrees(row, sample, index)]
        fits.append([n for n in agreeing if _reply_is_in_response(row, samples[n])] or agreeing)
    earliest = _ascending_choice(fits)
    latest = _ascending_choice([[-n for n in reversed(fit)] for fit in reversed(fits)])
    if earliest is None or latest is None:
        return Conversation(note=STALE)
    for row, fit, first, last in zip(
        rows, fits, earliest, (-n for n in reversed(latest)), strict=True
    ):
        if first == last == occurrence:
            return _checked(row, samples[occurrence], index, suspect)
        if first <= occurrence <= last and occurrence in fit:
            return Conversation(note=AMBIGUOUS)
    return Conversation()


def _ascending_choice(fits: list[list[int]]) -> list[int] | None:
    chosen: list[int] = []
    for fit in fits:
        choice = next((n for n in fit if not chosen or n > chosen[-1]), None)
        if choice is None:
            return None
        chosen.append(choice)
    return chosen
