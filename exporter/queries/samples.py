"""The samples and groups of one step."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.errors import Gone
from exporter.queries.conditions import require_signal
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import Mask, Positions, candidates
from exporter.queries.links import Links, label_of
from exporter.queries.parameters import FilterQuery, SampleQuery, SamplesQuery, StepQuery
from exporter.queries.rows import Filters, GroupRow, Rows, SampleRow, all_of
from exporter.queries.scan import Stretch, Unread, pieces, scan
from exporter.signals.groups import groups_of
from exporter.signals.own import COLUMNS
from exporter.signals.step import StepSamples
from exporter.signals.table import FLAG, MISSING, Coded, Values
from exporter.signals.values import PREVIEW_LENGTH
from exporter.text import shortened
from exporter.transcripts.matching import MATCH, Excerpt

Matches = dict[int, Excerpt | None]
"""By position. A sample that passed by its metadata alone has no excerpt."""

MOST_SIBLINGS = 1000
SORT_KEY_BYTES = 12 << 20
_SHOWN_AS_STORED = ("stop_detail", "dataset", "task", "error", "trained", "sample_id", "group_id")


def samples(context: QueryContext, asked: SamplesQuery) -> Rows[SampleRow]:
    if (step := context.step(asked)) is None:
        return all_of([])
    chosen, matches = selection(context, step, asked)
    listed = chosen[asked.offset :][: asked.limit]
    return Rows(sample_rows(context.links, step, listed, asked, matches), len(chosen))


def siblings(context: QueryContext, asked: SampleQuery) -> Rows[SampleRow]:
    if (found := context.sample(asked)) is None:
        return all_of([])
    step, group = found.step, group_of(found.step.samples, found.position)
    return Rows(sample_rows(context.links, step, group[:MOST_SIBLINGS]), len(group))


def groups(context: QueryContext, asked: StepQuery) -> Rows[GroupRow]:
    step = context.step(asked)
    return all_of(group_rows(step.samples) if step else [])


def group_rows(step: StepSamples, limit: int | None = None) -> list[GroupRow]:
    """In the order of their indices."""
    found, names = groups_of(step), step.groups.names
    codes = sorted((c for c, name in enumerate(names) if name is not None), key=names.__getitem__)
    members = np.zeros(len(names), np.intp)
    members[step.groups.codes] = np.arange(len(step))
    shared = [step.table.column(name) for name in ("group_id", "dataset", "task")]
    return [
        GroupRow(
            names[code],
            int(found.samples[code]),
            finite(found.reward_mean[code]),
            finite(found.reward_std[code]),
            bool(found.flat[code]),
            *(column[members[code]] for column in shared),
        )
        for code in codes[:limit]
    ]


def selection(
    context: QueryContext, step: OpenStep, asked: SamplesQuery, skips_unread: bool = False
) -> tuple[Positions, Matches]:
    """The samples that pass the filters, in the order that was asked for."""
    positions, filters = candidates(context, step, asked)
    found: Matches = {}
    if filters:
        for piece in pieces([Stretch(step, positions, filters, 0, len(step.samples))]):
            for _, position, outcome in scan(context, piece):
                if not isinstance(outcome, Unread):
                    found[position] = outcome.excerpt
                elif not skips_unread:
                    raise Gone(outcome.cause)
        positions = np.array(sorted(found), np.intp)
    return in_order(step, positions, asked.sort), found


def in_order(step: OpenStep, positions: Positions, sort: str | None) -> Positions:
    if not sort:
        return positions
    return ordered(positions, *_sort_key(step, sort.removeprefix("-")), sort.startswith("-"))


def ordered(positions: Positions, rank: NDArray[Any], known: Mask, descending: bool) -> Positions:
    """What has no value comes last either way, and equal values keep their order."""
    rank, known = rank[positions], known[positions]
    return positions[np.lexsort((np.where(known, -rank if descending else rank, 0), ~known))]


def group_of(step: StepSamples, position: int) -> Positions:
    """In (index, occurrence) order. A sample in no group still has its fellow leaves."""
    key: NDArray[Any] = step.episodes if step.groups[position] is None else step.groups.codes
    members = np.flatnonzero(key == key[position])
    return members[np.argsort(step.indices[members], kind="stable")]


def sample_rows(
    links: Links,
    step: OpenStep,
    positions: Iterable[Any],
    asked: FilterQuery | None = None,
    matches: Matches | None = None,
) -> list[SampleRow]:
    samples, table, record = step.samples, step.samples.table, step.record
    coded = {name: table.column(name) for name in _SHOWN_AS_STORED}
    turns, lengths = table.numbers["turns"], table.numbers["response_length"]
    characters = table.numbers["characters"]
    wanted = list(map(int, positions))
    # Previews are stored in chunks, and in this order each chunk is decoded once.
    previews = {at: table.previews[at] for at in sorted(wanted)}
    rows = []
    for at in wanted:
        index, occurrence = int(samples.indices[at]), int(samples.occurrences[at])
        match = matches.get(at) if matches else None
        rows.append(
            SampleRow(
                sample_index=index,
                sample_occurrence=occurrence,
                label=label_of(index, occurrence),
                group_index=samples.groups[at],
                stop_reason=samples.stop_reasons[at],
                status=samples.statuses[at],
                turns=int(samples.turns[at]),
                turns_recorded=bool(turns[at] != MISSING),
                reward=finite(samples.rewards[at]),
                response_length=None if lengths[at] == MISSING else int(lengths[at]),
                characters=None if characters[at] == MISSING else int(characters[at]),
                preview=previews[at],
                revision=record.revision,
                url=sample_link(links, step, at, asked),
                match=match.text if match else None,
                match_range=(match.start, match.stop) if match else None,
                id=samples.id_of(at),
                step=record.step,
                signals={name: _value(column, at) for name, column in step.columns.items()},
                detail=coded["error"][at] or coded["stop_detail"][at],
                **{name: column[at] for name, column in coded.items()},
            )
        )
    return rows


def _value(column: Values | Coded, at: int) -> bool | float | str | None:
    if isinstance(column, Coded):
        return None if column[at] is None else str(column[at])
    value = finite(column.item(at))
    return bool(value) if value is not None and column.dtype == FLAG else value


def sample_link(
    links: Links, step: OpenStep, position: int, found_by: FilterQuery | Filters | None = None
) -> str | None:
    """The id decides which sample opens. The address tells samples with equal content apart."""
    text: dict[str, object] = {}
    if found_by and found_by.q:
        text = {"q": found_by.q, "in": found_by.in_, "regex": found_by.regex or None}
        text["case"] = None if getattr(found_by, "case", True) else False
    link = links.to(
        "sample",
        run=step.run,
        split=step.record.split,
        step=step.record.step,
        sample_index=int(step.samples.indices[position]),
        occurrence=int(step.samples.occurrences[position]) or None,
        id=step.samples.id_of(position),
        **text,
    )
    return link and link + f"#mark-{MATCH}" * bool(text)


def _sort_key(opened: OpenStep, column: str) -> tuple[NDArray[Any], Mask]:
    """Numbers that order the samples, and which samples have a value at all."""
    step = opened.samples
    everyone = np.ones(len(step), bool)
    match column:
        case "sample_index":
            return step.indices, everyone
        case "sample_occurrence":
            return step.occurrences, everyone
        case "turns":
            return step.turns, everyone
        case "reward":
            return step.rewards, ~np.isnan(step.rewards)
        case "response_length" | "characters":
            lengths = step.table.numbers[column]
            return lengths, lengths != MISSING
        case "group_index":
            coded = step.groups
        case "stop_reason" | "status":
            coded = step.endings(column)
        case "preview":
            return _preview_ranks(step.table.previews), everyone
        case "stop_detail" | "dataset" | "task" | "error":
            coded = step.table.column(column)
        case _:
            require_signal(opened.signals, column, f"sort={shortened(column, 80)}", COLUMNS)
            values = opened.signals.values(column, step)
            if not isinstance(values, Coded):
                return values, ~np.isnan(values)
            coded = values
    return ranks_of(coded)


def _preview_ranks(previews: Sequence[str]) -> NDArray[Any]:
    """In a very large step only their starts are compared, so that the keys fit in memory."""
    width = min(max(SORT_KEY_BYTES // max(len(previews), 1), 16), 4 * PREVIEW_LENGTH)
    keys = np.empty(len(previews), f"S{width}")
    for start in range(0, len(keys), 1024):
        keys[start : start + 1024] = [text.encode() for text in previews[start : start + 1024]]
    return np.searchsorted(np.sort(keys), keys)


def ranks_of(coded: Coded) -> tuple[NDArray[Any], Mask]:
    rank_of = {
        name: rank for rank, name in enumerate(sorted(n for n in coded.names if n is not None))
    }
    ranks = np.array([rank_of.get(name, -1) for name in coded.names], np.int64)[coded.codes]
    return ranks, ranks >= 0


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
