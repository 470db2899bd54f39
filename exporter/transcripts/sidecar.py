"""Conversations that miles keeps beside its dumps, in `trajectory/<step>.jsonl`."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from exporter.containers.torch import plain
from exporter.errors import DumpError
from exporter.formats.format import Row
from exporter.formats.jsonl import BadLine, RowDecoder
from exporter.formats.lines import LineReader, open_lines
from exporter.index.records import Step
from exporter.layouts.places import stem_of
from exporter.reading.job import Signature
from exporter.samples import values
from exporter.transcripts.agreement import agrees, facts_of, owners, reply_is_in_response
from exporter.transcripts.leaf import Leaf
from exporter.transcripts.messages import Message, messages_of

# A sidecar is written just before its dump. One whose time is further off has to prove itself.
SECONDS_BEFORE, SECONDS_AFTER = 60, 1
SLOW_WRITE_BYTES_A_SECOND = 20e6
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


class Episode(NamedTuple):
    """The samples that the dump has under one index, in order, and which of them is asked for."""

    sample_index: int | None
    leaves: Sequence[Leaf]
    occurrence: int


class _Entry(NamedTuple):
    occurrence: int | None
    offset: int
    length: int


def sidecar_conversation(episode: Episode, step: Step) -> Conversation:
    dump = episode.leaves[0].path
    folder = os.path.join(os.path.dirname(os.path.dirname(dump)), "trajectory")
    stems = stem_of(os.path.basename(dump)), f"{'eval_' * (step.split == 'eval')}{step.step}"
    paths = (f"{folder}/{stem}.jsonl{packed}" for stem in stems for packed in ("", ".gz"))
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        return Conversation()
    try:
        own, dumped = os.stat(path), os.stat(dump)
        entries = _entries(path, Signature.of(own)).get(episode.sample_index)
        if not entries:
            return Conversation()
        replaced_at = step.replaced_dump_at
        if replaced_at is not None and own.st_mtime <= replaced_at < dumped.st_mtime:
            return Conversation(note=STALE)
        return _Sidecar(path, entries, _is_suspect(own, dumped, replaced_at)).of(episode)
    except (DumpError, BadLine, FileNotFoundError, PermissionError) as error:
        return Conversation(note=f"The conversation file cannot be read: {error}.")


def _is_suspect(own: os.stat_result, dump: os.stat_result, replaced_at: float | None) -> bool:
    lead = dump.st_mtime - own.st_mtime
    if replaced_at is not None and abs(own.st_mtime - replaced_at) < abs(lead):
        return True
    return not -SECONDS_AFTER < lead < SECONDS_BEFORE + dump.st_size / SLOW_WRITE_BYTES_A_SECOND


@lru_cache(maxsize=8)
def _entries(path: str, _version: Signature) -> dict[int | None, list[_Entry]]:
    decoder, entries = RowDecoder(("sample_index", "sample_occurrence")), defaultdict(list)
    with open_lines(path) as stream:
        for batch in LineReader(stream, lambda: None).batches(decoder.is_row):
            offset = batch.offset
            for line in batch.lines:
                with suppress(BadLine):
                    row = decoder.row(line)
                    entry = _Entry(values.count(row.get("sample_occurrence")), offset, len(line))
                    entries[values.integer(row.get("sample_index"))].append(entry)
                offset += len(line)
    return dict(entries)


@dataclass(frozen=True)
class _Sidecar:
    path: str
    entries: list[_Entry]
    """Those of one index."""
    suspect: bool

    def of(self, episode: Episode) -> Conversation:
        if any(entry.occurrence is not None for entry in self.entries):
            own = [entry for entry in self.entries if entry.occurrence == episode.occurrence]
            return self._checked(own[-1], episode) if own else Conversation()
        if len(self.entries) == len(episode.leaves):
            return self._checked(self.entries[episode.occurrence], episode)
        if max(len(episode.leaves), len(self.entries)) > MOST_LEAVES_COMPARED:
            return Conversation(note=AMBIGUOUS)
        rows = [self._read(entry, episode) for entry in self.entries]
        if (possible := owners(rows, [facts_of(leaf) for leaf in episode.leaves])) is None:
            return Conversation(note=STALE)
        for entry, leaves in zip(self.entries, possible, strict=True):
            if leaves == [episode.occurrence]:
                return self._checked(entry, episode)
            if episode.occurrence in leaves:
                return Conversation(note=AMBIGUOUS)
        return Conversation()

    def _checked(self, entry: _Entry, episode: Episode) -> Conversation:
        row, sample = self._read(entry, episode), facts_of(episode.leaves[episode.occurrence])
        echoed = reply_is_in_response(row, sample)
        if not agrees(row, sample) or (self.suspect and not echoed):
            return Conversation(note=STALE)
        note = UNCONFIRMED if echoed is False else None
        return Conversation(messages_of(row.get("messages")), note)

    def _read(self, entry: _Entry, episode: Episode) -> Row:
        with open_lines(self.path) as stream:
            stream.seek(entry.offset)
            row: Row = plain(RowDecoder().row(stream.read(entry.length)))
        key = values.integer(row.get("sample_index")), values.count(row.get("sample_occurrence"))
        if key != (episode.sample_index, entry.occurrence):
            raise BadLine("it is being rewritten")
        return row
