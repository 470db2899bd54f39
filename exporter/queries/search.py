"""The samples of many steps that pass the filters, newest step first: as pages, or as an export."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from tempfile import SpooledTemporaryFile
from typing import IO

import msgspec
import numpy as np
from msgspec.structs import asdict
from msgspec.structs import replace as changed

from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import DumpFilters, candidates, open_if_kept
from exporter.queries.parameters import (
    FILTERS,
    ExportQuery,
    NotFound,
    SearchQuery,
    SpanQuery,
    step_range,
)
from exporter.queries.rows import HitRow, RunHits, SampleRow, SearchResult, StepHits, UnreadDump
from exporter.queries.samples import Matches, in_order, sample_rows
from exporter.queries.scan import PIECE_STEPS, Stretch, Unread, pieces, scan
from exporter.transcripts.content import Content

SEARCH_SECONDS = 1.5
EVERY_RUN_SECONDS = 8.0
CHUNK_BYTES = 1 << 20

_ALL = SearchQuery()
_DROPPED = "the index no longer holds these samples, since `retention` has dropped them"


class UnreadDumps:
    """Collects the dumps that could not be read, each once."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str | None, str], dict[int, int]] = {}

    def add(self, file: str | None, cause: str, step: int, samples: int = 1) -> None:
        by_step = self._counts.setdefault((file, cause), {})
        by_step[step] = by_step.get(step, 0) + samples

    def has(self, step: int) -> bool:
        return any(step in by_step for by_step in self._counts.values())

    def rows(self) -> list[UnreadDump]:
        return [
            UnreadDump(file, cause, min(by_step), max(by_step), sum(by_step.values()))
            for (file, cause), by_step in self._counts.items()
        ]


def search(context: QueryContext, asked: SearchQuery) -> SearchResult:
    if asked.run is None and any(getattr(asked, name) != getattr(_ALL, name) for name in FILTERS):
        return _in_every_run(context, asked)
    return _in_one_run(context, asked, time.monotonic() + SEARCH_SECONDS)


def _in_one_run(context: QueryContext, asked: SearchQuery, deadline: float) -> SearchResult:
    """Goes on until the page is full or the time is up. A first page then still counts the hits."""
    unread, known = UnreadDumps(), _known_counts(context, asked)
    rows: list[HitRow] = []
    hits: dict[int, StepHits] = {}
    cursor = None
    for piece in pieces(stretches := Stretches(context, asked, unread)):
        excerpts: list[Matches] = [{} for _ in piece]
        for nth, position, outcome in scan(context, piece):
            if isinstance(outcome, Unread):
                unread.add(*outcome, piece[nth].step.record.step)
            else:
                excerpts[nth][position] = outcome.excerpt
        for stretch, matches in zip(piece, excerpts, strict=True):
            step, size = stretch.step, len(stretch.step.samples)
            found = np.array(sorted(matches), np.intp) if stretch.filters else stretch.positions
            counted = hits.setdefault(step.record.step, StepHits(step.record.step, 0, size, 0))
            counted.hits += len(found)
            counted.searched += stretch.stop - stretch.start
            if counted.searched == size and not unread.has(counted.step):
                known[step.record.id, step.record.version] = counted.hits
            listed = found[: asked.limit - len(rows)].tolist()
            for row in sample_rows(context.links, step, listed, asked, matches):
                rows.append(HitRow(**asdict(row), run=step.run))
            if asked.limit and cursor is None and len(listed) < len(found):
                cursor = cursor_at(step, int(found[len(listed)]))
        if time.monotonic() > deadline or (cursor and asked.cursor):
            cursor = cursor or stretches.cursor_after(piece[-1])
            break
    total = sum(step.hits for step in hits.values())
    view = context.snapshots.named(asked.run or "")
    return SearchResult(
        rows,
        total,
        next=cursor,
        hits=list(hits.values()),
        unread=unread.rows(),
        caught_up=view is None or view.caught_up,
    )


def _in_every_run(context: QueryContext, asked: SearchQuery) -> SearchResult:
    """Each run has a like share of the time and of the rows. The one that dumped last is first."""
    views = [view for view in context.snapshots.runs.values() if asked.split in view.splits]
    deadline, found = time.monotonic() + EVERY_RUN_SECONDS, list[RunHits]()
    first, last = step_range(asked)
    result = SearchResult([], 0, runs=found, caught_up=all(view.caught_up for view in views))
    for nth, view in enumerate(sorted(views, key=lambda view: -view.last_dump_at)):
        now, left = time.monotonic(), len(views) - nth
        limit = -((len(result.rows) - asked.limit) // left)
        own = changed(asked, run=view.name, step=None, from_step=first, to_step=last, cursor=None)
        part = SearchResult([], 0)
        if now < deadline:
            part = _in_one_run(context, changed(own, limit=limit), now + (deadline - now) / left)
        result.rows += part.rows
        result.unread += part.unread
        result.total += part.total
        searched = sum(step.searched for step in part.hits)
        steps = context.steps(view.name, asked.split, first, last, superseded=False)
        is_complete = searched == sum(step.samples for step in steps) and not part.unread
        given = {k: v for k, v in asdict(own).items() if v != getattr(_ALL, k) and k != "limit"}
        url = context.links.to("search", **given | {"from_step": first or None})
        found.append(RunHits(view.name, part.total, searched, is_complete, url))
    return result


def count_hits(context: QueryContext, asked: SearchQuery, deadline: float) -> SearchResult:
    """The hits of each step of the range once, whatever the page, as far down as time allows.

    Counts are remembered, so a later call gets further. `next` is where this one stopped.
    """
    known, result = _known_counts(context, asked), SearchResult([], 0)
    steps = context.steps(
        asked.run or "", asked.split, *step_range(asked), superseded=asked.step is not None
    )
    for is_known, some in groupby(reversed(steps), lambda step: (step.id, step.version) in known):
        own = list(some)
        if is_known:
            result.hits += [
                StepHits(s.step, known[s.id, s.version], s.samples, s.samples) for s in own
            ]
            continue
        rest = changed(asked, from_step=own[-1].step, to_step=own[0].step, cursor=None, limit=0)
        part = _in_one_run(context, rest, deadline)
        result.hits += part.hits
        result.unread += part.unread
        if part.next:
            result.next = part.next
            break
    result.total = sum(step.hits for step in result.hits)
    return result


def _known_counts(context: QueryContext, asked: SearchQuery) -> dict[tuple[int, int], int]:
    key = asked.run, *(getattr(asked, name) for name in FILTERS)
    if (known := context.hit_counts.get(key)) is None:
        context.hit_counts.keep(key, known := {})
    return known


def export(
    context: QueryContext, asked: ExportQuery, unread: UnreadDumps
) -> Iterator[Iterator[bytes]]:
    """JSONL, piece by piece. Taking a piece reads the dumps, and taking its chunks does not.

    A sample whose text is gone keeps its line, with the cause under `unread`. If it is not known
    whether such samples pass the filters, one line at the end stands for each dump instead.
    """
    left, undecided = asked.limit, UnreadDumps()
    for piece in pieces(Stretches(context, asked, unread, undecided), whole=True):
        piece = list(_first(piece, left))
        # The worker reads in the order of the files, and must not wait for a slow client.
        with SpooledTemporaryFile(4 * CHUNK_BYTES) as spool:
            matches: list[Matches] = [{} for _ in piece]
            places: list[tuple[int, int, int, int]] = []
            for nth, position, outcome in scan(context, piece, whole=True):
                if isinstance(outcome, Unread):
                    unread.add(*outcome, piece[nth].step.record.step)
                    if piece[nth].filters:
                        undecided.add(*outcome, piece[nth].step.record.step)
                        continue
                    rest = _members(dict.fromkeys(Content._fields) | {"unread": outcome.cause})
                else:
                    rest, matches[nth][position] = outcome.content[1:-1], outcome.excerpt
                places.append((nth, position, spool.tell(), spool.write(rest)))
            ranks = [{at: n for n, at in enumerate(each.positions.tolist())} for each in piece]
            places = sorted(places, key=lambda p: (p[0], ranks[p[0]][p[1]]))[:left]
            yield _lines(context, asked, piece, matches, places, spool)
        if left is not None and not (left := left - len(places)):
            break
    yield (
        msgspec.json.encode({"file": dump.file, "step": dump.to_step, "unread": dump.cause}) + b"\n"
        for dump in undecided.rows()
    )


class Stretches:
    """The steps of a range from the cursor on, each with its samples that the index lets pass."""

    def __init__(self, context: QueryContext, asked: SpanQuery, *unread: UnreadDumps) -> None:
        self._context, self._asked, self._unread = context, asked, unread
        self._first, self._last = step_range(asked)
        view = context.snapshot(asked.run) if asked.run else None
        if view and view.splits and asked.split not in view.splits:
            raise NotFound(f"the run `{asked.run}` has only `split={next(iter(view.splits))}`")

    def __iter__(self) -> Iterator[Stretch]:
        last, revision, position = self._last, None, 0
        if self._asked.cursor:
            number, revision, position = map(int, self._asked.cursor.split("."))
            last = number if last is None else min(number, last)
        for step in self._steps(last):
            # A step that was rewritten since the cursor was given out is searched from its start.
            is_resumed = revision == step.record.revision and number == step.record.step
            start = min(position, len(step.samples)) if is_resumed else 0
            if start and start == len(step.samples):
                continue
            positions, filters = candidates(self._context, step, self._asked)
            if isinstance(self._asked, ExportQuery):
                positions = in_order(step, positions, self._asked.sort)
            yield Stretch(step, positions[positions >= start], filters, start, len(step.samples))

    def cursor_after(self, stretch: Stretch) -> str | None:
        step = stretch.step
        is_last = stretch.stop == len(step.samples) and not self._numbers(step.record.step - 1)
        return None if is_last else cursor_at(step, stretch.stop)

    def _steps(self, last: int | None) -> Iterator[OpenStep]:
        asked = self._asked
        if asked.step is not None:
            if last == self._first == asked.step and (named := self._context.step(asked)):
                yield named
            return
        while numbers := self._numbers(last):
            for number, samples in numbers:
                if step := open_if_kept(self._context, asked.run or "", asked.split, number):
                    yield step
                    continue
                for unread in self._unread:
                    unread.add(None, _DROPPED, number, samples)
            last = numbers[-1][0] - 1

    def _numbers(self, last: int | None) -> list[tuple[int, int]]:
        """The next few steps from `last` down, each with its size."""
        asked = self._asked
        if asked.run is None or (last is not None and last < self._first):
            return []
        found = self._context.steps(
            asked.run, asked.split, self._first, last, superseded=False, highest=PIECE_STEPS
        )
        return [(step.step, step.samples) for step in reversed(found)]


def exported(context: QueryContext, step: OpenStep, positions: list[int]) -> dict[int, bytes]:
    """By position, the lines of /export for those of these samples that can be read."""
    stretch = Stretch(step, np.array(positions, np.intp), DumpFilters(), 0, len(step.samples))
    rows = dict(zip(positions, sample_rows(context.links, step, positions), strict=True))
    return {
        position: _line(step, rows[position], outcome.content[1:-1])
        for _, position, outcome in scan(context, [stretch], whole=True)
        if not isinstance(outcome, Unread)
    }


def _line(step: OpenStep, row: SampleRow, content: bytes) -> bytes:
    head = _members({"run": step.run, "split": step.record.split})
    return b"{%b,%b,%b}\n" % (head, _members(row), content)


def cursor_at(step: OpenStep, position: int) -> str:
    return f"{step.record.step}.{step.record.revision}.{position}"


def _first(piece: list[Stretch], count: int | None) -> Iterator[Stretch]:
    """Leaves out the samples that are sure to come after the first `count` lines."""
    for stretch in piece:
        if count is not None and (not stretch.filters or not count):
            stretch = replace(stretch, positions=stretch.positions[:count])
            count -= len(stretch.positions)
        yield stretch


def _lines(
    context: QueryContext,
    asked: ExportQuery,
    piece: list[Stretch],
    matches: list[Matches],
    places: list[tuple[int, int, int, int]],
    spool: IO[bytes],
) -> Iterator[bytes]:
    chunk = bytearray()
    for nth, position, offset, length in places:
        step = piece[nth].step
        (row,) = sample_rows(context.links, step, [position], asked, matches[nth])
        spool.seek(offset)
        chunk += _line(step, row, spool.read(length))
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _members(value: object) -> bytes:
    """A JSON object without its braces, so that the server need not decode what a worker made."""
    return msgspec.json.encode(value)[1:-1]
