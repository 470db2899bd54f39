"""The samples and groups of one step, from the index alone."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.links import Links, label_of
from exporter.queries.parameters import SampleQuery, SamplesQuery, StepQuery
from exporter.queries.rows import GroupRow, Rows, SampleRow, all_of
from exporter.runs.labels import OTHER
from exporter.samples.stats import groups_of
from exporter.samples.step import StepSamples
from exporter.samples.table import MISSING, Coded

Positions = NDArray[np.intp]
MOST_SIBLINGS = 1000


def samples(context: QueryContext, asked: SamplesQuery) -> Rows[SampleRow]:
    if (step := context.step(asked)) is None:
        return all_of([])
    chosen = select(step, asked)
    return Rows(
        sample_rows(context.links, step, chosen[asked.offset :][: asked.limit]), len(chosen)
    )


def siblings(context: QueryContext, asked: SampleQuery) -> Rows[SampleRow]:
    if (found := context.sample(asked)) is None:
        return all_of([])
    step, group = found.step, group_of(found.step.samples, found.position)
    return Rows(sample_rows(context.links, step, group[:MOST_SIBLINGS]), len(group))


def groups(context: QueryContext, asked: StepQuery) -> Rows[GroupRow]:
    step = context.step(asked)
    return all_of(group_rows(step.samples) if step else [])


def group_rows(step: StepSamples) -> list[GroupRow]:
    found = groups_of(step)
    columns = (found.samples, found.reward_mean, found.reward_std, found.flat)
    rows = [
        GroupRow(name, size, _finite(mean), _finite(std), flat)
        for name, size, mean, std, flat in zip(
            step.groups.names, *(c.tolist() for c in columns), strict=True
        )
        if name is not None
    ]
    return sorted(rows, key=lambda row: row.group_index or 0)


def select(step: OpenStep, asked: SamplesQuery) -> Positions:
    wanted = np.ones(len(step.samples), bool)
    for signal, name in (("stop_reason", asked.reason), ("status", asked.status)):
        if name is not None:
            wanted &= step.samples.endings(signal).is_in(endings_named(step, signal, name))
    if asked.group is not None:
        wanted &= step.samples.groups.is_in({asked.group})
    positions = np.flatnonzero(wanted)
    if asked.sort:
        rank, known = _sort_key(step.samples, asked.sort.removeprefix("-"))
        rank = -rank if asked.sort.startswith("-") else rank
        positions = positions[np.lexsort((np.where(known, rank, 0)[positions], ~known[positions]))]
    return positions


def endings_named(step: OpenStep, signal: str, name: str) -> set[str]:
    if name != OTHER:
        return {name}
    return {
        OTHER,
        *(set(step.samples.endings(signal).names) - step.summary.labelled[signal].keys()),
    }


def group_of(step: StepSamples, position: int) -> Positions:
    """In (index, occurrence) order. A sample in no group still has its fellow leaves."""
    key: NDArray[Any] = step.indices if step.groups[position] is None else step.groups.codes
    members = np.flatnonzero(key == key[position])
    return members[np.argsort(step.indices[members], kind="stable")]


def sample_rows(links: Links, step: OpenStep, positions: Iterable[Any]) -> list[SampleRow]:
    samples, table, record = step.samples, step.samples.table, step.record
    details, datasets = table.column("stop_detail"), table.column("dataset")
    turns, lengths = table.numbers["turns"], table.numbers["response_length"]
    rows = []
    for at in map(int, positions):
        index, occurrence = int(samples.indices[at]), int(samples.occurrences[at])
        rows.append(
            SampleRow(
                sample_index=index,
                sample_occurrence=occurrence,
                label=label_of(index, occurrence),
                group_index=samples.groups[at],
                stop_reason=samples.stop_reasons[at],
                stop_detail=details[at],
                status=samples.statuses[at],
                turns=int(samples.turns[at]),
                turns_recorded=bool(turns[at] != MISSING),
                reward=_finite(float(samples.rewards[at])),
                response_length=None if lengths[at] == MISSING else int(lengths[at]),
                dataset=datasets[at],
                preview=table.previews[at],
                revision=record.revision,
                url=links.sample(
                    step.run, record.split, record.step, record.revision, index, occurrence
                ),
            )
        )
    return rows


def _sort_key(step: StepSamples, column: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Numbers that order the samples, and which samples have a value at all."""
    everyone = np.ones(len(step), bool)
    lengths = step.table.numbers["response_length"]
    match column:
        case "sample_index":
            return step.indices, everyone
        case "sample_occurrence":
            return step.occurrences, everyone
        case "turns":
            return step.turns, everyone
        case "reward":
            return step.rewards, ~np.isnan(step.rewards)
        case "response_length":
            return lengths, lengths != MISSING
        case "group_index":
            coded = step.groups
        case "stop_reason" | "status":
            coded = step.endings(column)
        case "preview":
            coded = Coded.of(step.table.previews)
        case _:
            coded = step.table.column(column)
    rank_of = {
        name: rank for rank, name in enumerate(sorted(n for n in coded.names if n is not None))
    }
    ranks = np.array([rank_of.get(name, -1) for name in coded.names], np.int64)[coded.codes]
    return ranks, ranks >= 0


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
