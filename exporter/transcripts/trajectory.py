"""Finds a sample's conversation in the file that miles keeps beside its dump.

Nothing ties `trajectory/<step>.jsonl` to one version of the dump, and a resumed run can overwrite
either without the other. So a row is checked against the sample, and against the files' times.
"""

import io
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

from exporter import storage
from exporter.errors import DumpError
from exporter.formats.format import Row
from exporter.formats.json_text import BadLine, RowDecoder
from exporter.formats.lines import LineReader, open_lines
from exporter.formats.torch.values import plain
from exporter.signals import values
from exporter.signals.messages import messages_of
from exporter.storage.store import Signature
from exporter.trainers.layout import Layout, first_present
from exporter.trainers.places import Split, last_number_in_name, stem_of, usual_place
from exporter.transcripts.leaf import Leaf

# miles writes the file just before the dump. These bound how far apart their times usually are.
SECONDS_BEFORE, SECONDS_AFTER = 60, 1
SLOW_WRITE_BYTES_A_SECOND = 20e6
# A file's time can lag the clock by one tick of the kernel.
FILE_CLOCK_TICK_SECONDS = 0.01
MOST_LEAVES_COMPARED = 256
COMPARED_CHARACTERS = 200

STALE = "The conversation file does not match this sample, so it is probably of another attempt."
AMBIGUOUS = (
    "The conversation file has no sample_occurrence, and it cannot be told "
    "which of this index's leaves its conversation belongs to."
)
UNCONFIRMED = "The last reply of this conversation does not occur in the sample's response."
WRITTEN_APART = (
    "The conversation file was not written together with this sample's dump. Its last reply "
    "matches, but unless the files were copied, the rest may be from another attempt."
)


class Beside(NamedTuple):
    """A sample's messages as the file has them, and why they are missing or in doubt."""

    messages: Any = None
    note: str | None = None


@dataclass(frozen=True)
class Episode:
    """The samples that one dump has under one index, and what the index knows of their step."""

    sample_index: int | None
    leaves: Sequence[Leaf]
    response_lengths: Sequence[int]
    """Of each leaf, as indexed."""
    occurrence: int
    """Which of the leaves is asked for."""
    split: Split
    step: int
    indexed_at: float
    replaced_dump_at: float | None
    """The time of the dump that this one replaced, if any."""

    @property
    def leaf(self) -> Leaf:
        return self.leaves[self.occurrence]

    @property
    def sought(self) -> "Sought":
        place = self.leaf.path, self.split, self.step, self.sample_index, self.occurrence
        leaves = [leaf.open for leaf in self.leaves[: MOST_LEAVES_COMPARED + 1]]
        return Sought(*place, len(self.leaves), leaves, self.indexed_at, self.replaced_dump_at)


class Sought(NamedTuple):
    """The sample whose conversation is looked for."""

    dump: str
    split: Split
    step: int
    sample_index: int | None
    occurrence: int
    leaf_count: int
    leaves: Sequence[Callable[[], AbstractContextManager[Row]]]
    """Each opens one of the samples with its index."""
    indexed_at: float = math.inf
    replaced_dump_at: float | None = None


class _Line(NamedTuple):
    occurrence: int | None
    offset: int
    length: int


def trajectory_file(dump: str, split: Split, step: int) -> str | None:
    """The dump's own stem comes first, since it has the policy's name where there are several."""
    run_folder = os.path.dirname(os.path.dirname(dump))
    paths = (
        f"{run_folder}/{folder}/{stem}.jsonl{packed}"
        for stem in (stem_of(os.path.basename(dump)), f"{'eval_' * (split == 'eval')}{step}")
        for folder in ("trajectory", "trajectories")
        for packed in ("", ".gz")
    )
    return next(filter(storage.is_file, paths), None)


class SideFiles:
    """Keeps the last file open, since a compressed one is slow to enter for each sample."""

    def __init__(self) -> None:
        self._open: tuple[str, Signature, io.BufferedReader] | None = None

    def close(self) -> None:
        if self._open:
            self._open[2].close()
            self._open = None

    def conversation(self, sought: Sought, sample: Row, layout: Layout) -> Beside:
        """A sample that has messages of its own needs none."""
        if not layout.has_companions or first_present(sample, layout.messages):
            return Beside()
        if (path := trajectory_file(sought.dump, sought.split, sought.step)) is None:
            return Beside()
        try:
            own, dump = storage.signature(path), storage.signature(sought.dump)
            if not (own and dump):
                return Beside()
            if not (lines := _lines_by_index(path, own).get(sought.sample_index)):
                return Beside()
            replaced_at = sought.replaced_dump_at
            if replaced_at is not None and own.mtime <= replaced_at < dump.mtime:
                return Beside(note=STALE)
            read = partial(_read, self._stream(path, own), sought.sample_index)
            if not isinstance(line := _line_of(sought, read, lines), _Line):
                return line
            row, facts = read(line), _facts(sample)
        except (DumpError, BadLine, FileNotFoundError, PermissionError) as error:
            self.close()
            return Beside(note=f"The conversation file cannot be read: {error}.")
        echoed, apart = _reply_is_in_response(row, facts), _written_apart(own, dump, sought)
        if not _agrees(row, facts) or (apart and not echoed):
            return Beside(note=STALE)
        note = WRITTEN_APART if apart else UNCONFIRMED if echoed is False else None
        return Beside(row.get("messages"), note)

    def _stream(self, path: str, version: Signature) -> io.BufferedReader:
        if not self._open or self._open[:2] != (path, version):
            self.close()
            self._open = path, version, open_lines(storage.open_file(path))
        return self._open[2]


class Completer:
    """Gives the rows of a dump that is being indexed the messages that its side file has."""

    def __init__(self, dump: str, layout: Layout) -> None:
        place = usual_place(PurePath(dump))
        step = last_number_in_name(os.path.basename(dump)) if place.step is None else place.step
        self._place: tuple[str, Split, int] = dump, place.split or "train", step or 0
        self._layout, self._seen = layout, Counter[int | None]()
        self._has_file = trajectory_file(*self._place) is not None

    def completed(self, rows: list[Row]) -> list[Row]:
        """Takes the dump's rows in order, some at a time."""
        layout = self._layout
        if not self._has_file or not isinstance(key := layout.messages[-1], str):
            return rows
        indices = [values.integer(first_present(row, layout.index)) for row in rows]
        leaves, earlier, whole = defaultdict(list), self._seen.copy(), []
        for index, row in zip(indices, rows, strict=True):
            leaves[index].append(partial(nullcontext, row))
        with closing(SideFiles()) as files:
            for index, row in zip(indices, rows, strict=True):
                # Leaves that came before stand in as rows that could own any line.
                own: list[Any] = [partial(nullcontext, {})] * min(
                    earlier[index], MOST_LEAVES_COMPARED
                )
                own += leaves[index][: MOST_LEAVES_COMPARED + 1]
                count = earlier[index] + len(leaves[index])
                sought = Sought(*self._place, index, self._seen[index], count, own)
                messages = files.conversation(sought, row, layout).messages
                whole.append(row | {key: messages} if messages else row)
                self._seen[index] += 1
        return whole


def _written_apart(own: Signature, dump: Signature, sought: Sought) -> bool:
    lead = dump.mtime - own.mtime
    if lead < 0 and own.mtime > sought.indexed_at - FILE_CLOCK_TICK_SECONDS:
        return True
    replaced_at = sought.replaced_dump_at
    if replaced_at is not None and abs(own.mtime - replaced_at) < abs(lead):
        return True
    return not -SECONDS_AFTER < lead < SECONDS_BEFORE + dump.size / SLOW_WRITE_BYTES_A_SECOND


@lru_cache(maxsize=8)
def _lines_by_index(path: str, _version: Signature) -> dict[int | None, list[_Line]]:
    decoder, lines = RowDecoder(("sample_index", "sample_occurrence")), defaultdict(list)
    with open_lines(storage.open_file(path)) as stream:
        for batch in LineReader(stream, lambda: None).batches(decoder.is_row):
            offset = batch.offset
            for text in batch.lines:
                with suppress(BadLine):
                    row = decoder.row(text)
                    line = _Line(values.count(row.get("sample_occurrence")), offset, len(text))
                    lines[values.integer(row.get("sample_index"))].append(line)
                offset += len(text)
    return dict(lines)


def _read(stream: io.BufferedReader, sample_index: int | None, line: _Line) -> Row:
    stream.seek(line.offset)
    row: Row = plain(RowDecoder().row(stream.read(line.length)))
    key = values.integer(row.get("sample_index")), values.count(row.get("sample_occurrence"))
    if key != (sample_index, line.occurrence):
        raise BadLine("it is being rewritten")
    return row


def _line_of(sought: Sought, read: Callable[[_Line], Row], lines: list[_Line]) -> _Line | Beside:
    """The leaf's own line among those of its index, or else an empty conversation."""
    if any(line.occurrence is not None for line in lines):
        own = [line for line in lines if line.occurrence == sought.occurrence]
        return own[-1] if own else Beside()
    # Older files have no occurrence, and no line for a leaf without a conversation.
    if len(lines) == sought.leaf_count:
        return lines[sought.occurrence]
    if max(sought.leaf_count, len(lines)) > MOST_LEAVES_COMPARED:
        return Beside(note=AMBIGUOUS)
    samples = []
    for leaf in sought.leaves:
        with leaf() as sample:
            samples.append(_facts(sample))
    if (owners := _possible_owners(list(map(read, lines)), samples)) is None:
        return Beside(note=STALE)
    for line, leaves in zip(lines, owners, strict=True):
        if sought.occurrence in leaves:
            return line if len(leaves) == 1 else Beside(note=AMBIGUOUS)
    return Beside()


def _facts(sample: Row) -> Row:
    keys = ("group_index", "status", "reward", "prompt", "response")
    return {key: plain(sample.get(key)) for key in keys}


def _agrees(row: Row, sample: Row) -> bool:
    ours, theirs = (
        values.reward(each.get("reward"), ("score", "reward")) for each in (row, sample)
    )
    # The dump may hold as float32 what the row has as text.
    if ours is not None and theirs is not None and not math.isclose(ours, theirs, rel_tol=1e-6):
        return False
    pairs = [
        (values.integer(row.get("group_index")), values.integer(sample["group_index"])),
        (values.status(row.get("status")), values.status(sample["status"])),
    ]
    if type(row.get("prompt")) is type(sample["prompt"]):
        pairs.append((row.get("prompt"), sample["prompt"]))
    return all(one == other for one, other in pairs if one is not None and other is not None)


def _reply_is_in_response(row: Row, sample: Row) -> bool | None:
    """None if there is nothing to compare."""
    replies = [m for m in reversed(messages_of(row.get("messages"))) if m.role == "assistant"]
    texts = (*(reply.content for reply in replies), *(reply.reasoning for reply in replies))
    last = next(filter(None, ("".join((text or "").split()) for text in texts)), None)
    if not last or not isinstance(sample["response"], str) or not sample["response"]:
        return None
    return last[:COMPARED_CHARACTERS] in "".join(sample["response"].split())


def _possible_owners(rows: Sequence[Row], samples: Sequence[Row]) -> list[list[int]] | None:
    """The samples that each row can belong to, given that rows are in the order of samples."""
    fits = []
    for row in rows:
        agreeing = [n for n, sample in enumerate(samples) if _agrees(row, sample)]
        echoes = {n: _reply_is_in_response(row, samples[n]) for n in agreeing}
        fits.append(
            [n for n in agreeing if echoes[n] is not False] if any(echoes.values()) else agreeing
        )
    earliest = _ascending_choice(fits)
    latest = _ascending_choice([[-n for n in reversed(fit)] for fit in reversed(fits)])
    if earliest is None or latest is None:
        return None
    bounds = zip(fits, earliest, reversed(latest), strict=True)
    return [[n for n in fit if first <= n <= -last] for fit, first, last in bounds]


def _ascending_choice(fits: list[list[int]]) -> list[int] | None:
    chosen: list[int] = []
    for fit in fits:
        choice = next((n for n in fit if not chosen or n > chosen[-1]), None)
        if choice is None:
            return None
        chosen.append(choice)
    return chosen
