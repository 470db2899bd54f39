"""Computes a step's summary, and adds its samples to the counters exactly once."""

from collections.abc import Mapping
from itertools import islice

import numpy as np

from exporter.config import Config
from exporter.index.records import Counts, Part, Step, Summary
from exporter.runs import labels
from exporter.runs.run import Run
from exporter.runs.verdicts import evidence_of
from exporter.samples.stats import Stats, stats_of
from exporter.samples.step import UNKNOWN
from exporter.shifts import Evidence

SIGNALS = ("stop_reason", "status")


def summarise(run: Run, step: Step, config: Config) -> None:
    parts, samples = run.live_parts(step), run.samples(step)
    stats, evidence = stats_of(samples), evidence_of(samples)
    _admit_labels(run, step, stats, evidence, config)

    labelled = run.index.summary(step).labelled if any(part.labelled for part in parts) else {}
    unlabelled = _rows_from(parts, [part.labelled for part in parts])
    uncounted = _rows_from(parts, [part.counted for part in parts])
    step.uncounted = step.uncounted or {}
    for signal in SIGNALS:
        endings, known = samples.endings(signal), set(run.record.labels[signal])
        for rows, counts in ((unlabelled, labelled), (uncounted, step.uncounted)):
            totals = np.bincount(endings.codes[rows]).tolist()
            exact = {
                name: total for name, total in zip(endings.names, totals, strict=False) if total
            }
            _add(counts, signal, labels.folded(exact, known))
    run.index.set_summary(step, Summary(stats, labelled, evidence))

    if _moves_known_rows(parts):
        step.revision += 1
    for part in parts:
        part.labelled = part.counted = part.count
        run.index.save(part)
    step.samples, step.dumped_at = len(samples), max(part.dumped_at for part in parts)
    step.gained_at, step.reading = max(part.gained_at for part in parts), parts[0].settings
    step.started_at = step.started_at or step.gained_at
    step.can_grow = not run.files[parts[0].file].is_torch
    step.version, step.stale = step.version + 1, False
    run.save(step)


def count(run: Run, step: Step) -> None:
    """Move what a settled step has gained into the run's counters."""
    counters = run.record.counters.setdefault(step.split, {})
    for signal, counts in (step.uncounted or {}).items():
        _add(counters, signal, counts)
    step.uncounted = None
    run.save(step)
    run.save(run.record)


def _admit_labels(run: Run, step: Step, stats: Stats, evidence: Evidence, config: Config) -> None:
    always, remembered = {UNKNOWN, *config.normal_endings}, run.refused_labels
    for signal, counts, tallies in (
        ("stop_reason", stats.stop_reasons, evidence.stop_reasons),
        ("status", stats.statuses, evidence.statuses),
    ):
        known = run.record.labels.setdefault(signal, [])
        before = len(known)
        recurring = {name for name in counts if remembered.get((signal, name), step.id) != step.id}
        refused = labels.admit(known, config.max_reason_labels, counts, tallies, recurring, always)
        for name in refused[: labels.MOST_REMEMBERED // 10]:
            remembered.setdefault((signal, name), step.id)
        if len(known) > before:
            run.save(run.record)
    for oldest in list(islice(remembered, max(len(remembered) - labels.MOST_REMEMBERED, 0))):
        del remembered[oldest]


def _rows_from(parts: list[Part], firsts: list[int]) -> np.ndarray:
    """Which rows of the step lie at or after these rows of its parts."""
    return np.concatenate(
        [np.arange(p.count) >= first for p, first in zip(parts, firsts, strict=True)]
    )


def _moves_known_rows(parts: list[Part]) -> bool:
    """In a step of several files, rows that arrive ahead of others change their addresses."""
    grown = next((n for n, part in enumerate(parts) if part.count > part.labelled), len(parts))
    return any(part.labelled for part in parts[grown + 1 :])


def _add(totals: Counts, signal: str, counts: Mapping[str, int]) -> None:
    by_label = totals.setdefault(signal, {})
    for label, number in counts.items():
        by_label[label] = by_label.get(label, 0) + number
