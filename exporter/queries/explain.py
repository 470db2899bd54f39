"""Where in a step an ending is concentrated, against the steps before its rise."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from exporter.queries.causes import fold
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.parameters import ExplainQuery, StepQuery
from exporter.queries.rows import ExplanationRow, Rows, all_of
from exporter.queries.runs import covers, shifts_of
from exporter.samples.step import StepSamples
from exporter.samples.table import Coded, SampleTable
from exporter.shifts import Shift

BASELINE_STEPS = 20
BASELINE_SAMPLES = 200_000
MOST_DETAILS = 5
MOST_VALUES = 8
MOST_GROUPS = 8
MOST_DISTINCT_VALUES = 32
# In standard errors above the step's own rate. Below it, a value is no lead worth following.
LEAST_CONCENTRATION = 1.0

Hits = NDArray[np.bool_]
Finding = tuple[str, object, int, float, float | None]


def explain(context: QueryContext, asked: ExplainQuery) -> Rows[ExplanationRow]:
    step = context.step(asked)
    return all_of(explain_step(context, step, asked.signal, asked.name) if step else [])


def explain_step(
    context: QueryContext, step: OpenStep, signal: str | None, name: str | None
) -> list[ExplanationRow]:
    """Without a name, every shift of a reason or status that covers the step is explained."""
    shifts = shifts_of(context, step.run, step.record.split)
    covering: dict[tuple[str, str], Shift] = {
        (s.signal, s.name): s for s in shifts if covers(s, step.record.step)
    }
    subjects = (
        [(signal or "stop_reason", name)]
        if name
        else [k for k in covering if signal in (None, k[0])]
    )
    rows = []
    for signal, name in subjects:
        if signal == "turns":
            continue
        baseline = _baseline(context, step, covering.get((signal, name)))
        endings = {name}
        now, before = (_Side(samples, signal, endings) for samples in (step.samples, baseline))
        rows += [
            ExplanationRow(
                signal=signal,
                name=name,
                field=field,
                value=str(value),
                count=count,
                rate=rate,
                baseline_rate=was,
            )
            for field, value, count, rate, was in (
                *_details(now, before),
                *_values(now, before),
                *_groups(now),
            )
        ]
    return rows


class _Side:
    def __init__(self, samples: StepSamples, signal: str, endings: set[str]) -> None:
        self.samples = samples
        self.hits: Hits = samples.endings(signal).is_in(endings)

    def by(self, column: Coded) -> dict[object, tuple[int, int]]:
        """For each value, how many of its samples are hits, and how many it has."""
        hits = np.bincount(column.codes[self.hits], minlength=len(column.names)).tolist()
        sizes = column.counts()
        return {
            name: (hit, sizes[name])
            for name, hit in zip(column.names, hits, strict=True)
            if name is not None
        }

    def details(self) -> Counter[str]:
        folded: Counter[str] = Counter()
        for detail, (hits, _) in self.by(self.samples.table.column("stop_detail")).items():
            if hits:
                folded[fold(str(detail))] += hits
        return folded

    def concentration(self, hits: int, size: int) -> float:
        rate, others = float(self.hits.mean()), 1 - size / len(self.hits)
        variance = size * rate * (1 - rate) * others
        return (hits - size * rate) / math.sqrt(variance) if variance > 0 else 0.0


def _baseline(context: QueryContext, step: OpenStep, shift: Shift | None) -> StepSamples:
    first, last = (shift.baseline_from, shift.baseline_to) if shift else (0, step.record.step - 1)
    tables: list[SampleTable] = []
    split = step.record.split
    earlier = context.steps(step.run, split, first, last, superseded=False, highest=BASELINE_STEPS)
    for record in reversed(earlier):
        if sum(map(len, tables)) < BASELINE_SAMPLES:
            opened = context.step(StepQuery(step.run, split, record.step))
            tables += [opened.samples.table] if opened else []
    return StepSamples(SampleTable.joined(tables))


def _details(now: _Side, before: _Side) -> Iterator[Finding]:
    earlier = before.details()
    for text, count in now.details().most_common(MOST_DETAILS):
        was = earlier[text] / len(before.samples) if len(before.samples) else None
        yield "stop_detail", text, count, count / len(now.samples), was


def _values(now: _Side, before: _Side) -> list[Finding]:
    findings: list[tuple[float, Finding]] = []
    for field, column in now.samples.table.coded.items():
        if field != "dataset" and not field.startswith("metadata."):
            continue
        if len(column.names) > min(MOST_DISTINCT_VALUES, len(now.samples) / 2):
            continue
        earlier = before.by(before.samples.table.column(field))
        for value, (hits, size) in now.by(column).items():
            old_hits, old_size = earlier.get(value, (0, 0))
            was = old_hits / old_size if old_size else None
            if (score := now.concentration(hits, size)) >= LEAST_CONCENTRATION:
                # What has always failed is concentrated too, but is not what has changed.
                news = max(1 - (was or 0) / (hits / size), 0)
                findings.append((score * news, (field, value, hits, hits / size, was)))
    return [finding for _, finding in sorted(findings, key=lambda pair: -pair[0])[:MOST_VALUES]]


def _groups(now: _Side) -> Iterator[Finding]:
    """Each step has new prompts, so a group has no baseline."""
    ranked = sorted(
        now.by(now.samples.groups).items(), key=lambda item: -now.concentration(*item[1])
    )
    leads = [
        (group, hits, size)
        for group, (hits, size) in ranked[:MOST_GROUPS]
        if hits > 1 and now.concentration(hits, size) >= 2 * LEAST_CONCENTRATION
    ]
    # The worst few of many failing groups would make a widespread fault look local.
    if 2 * sum(hits for _, hits, _ in leads) >= now.hits.sum():
        for group, hits, size in leads:
            yield "group_index", group, hits, hits / size, None
