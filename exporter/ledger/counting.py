"""Stores a step's samples with their summary, and adds each sample to the counters exactly once."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.config import Config
from exporter.ledger import labels
from exporter.ledger.records import Counts, Source, Step, StoredSummary
from exporter.ledger.run import Run
from exporter.ledger.store import addresses_of
from exporter.signals.step import UNKNOWN, StepSamples
from exporter.signals.summarise import summarise
from exporter.signals.summary import Summary
from exporter.signals.table import NO_SAMPLES, Coded, SampleTable, tally_of

SIGNALS = ("stop_reason", "status")
WHOLE_RUN = ""
# Trainers number the episodes of a prompt consecutively, so neighbours stand in for a group.
STAND_IN_GROUP_SIZE = 8


class Change(NamedTuple):
    """A step's samples before and after a change."""

    before: SampleTable
    after: SampleTable
    was_at: NDArray[np.int64]
    """For each sample after, its position before; -1 if it is new to the step."""
    counted: NDArray[np.bool_]
    """The samples that the run's counters gain."""
    rewritten: bool = False
    reread: bool = False
    """The samples may have been read differently than before."""


def store(run: Run, step: Step, change: Change, config: Config) -> None:
    samples, kept = StepSamples(change.after), np.flatnonzero(change.was_at >= 0)
    only_grown = len(kept) == len(change.before) and not (change.rewritten or change.reread)
    step.dropped &= not change.rewritten or bool(len(kept))
    step.is_history &= not change.rewritten
    if not step.version:
        _begin(run, step, change)
    unchanged = 0
    if len(change.before):
        old = addresses_of(StepSamples(change.before)).take(change.was_at[kept], axis=1)
        same = old == addresses_of(samples).take(kept, axis=1)
        moved = len(kept) < len(change.before) or not same[:2].all()
        if change.rewritten:
            run.index.forget_ids(step)
        elif change.reread and not step.dropped:
            _keep_links(run, step, change, moved)
        step.revision += change.rewritten or (moved and not step.dropped)
        if only_grown and same.all() and _begins_with(change.after, change.before):
            unchanged = len(change.before)
    run.index.set_samples(step, samples, unchanged)
    _note_sources(run, step, change.after)

    # What retention has dropped cannot be summarised again.
    if step.dropped:
        _count(run, step, samples, change.counted)
    elif not (step.version and only_grown and len(samples) == len(kept)):
        stats = summarise(samples)
        _admit_labels(run, step, samples, stats, config)
        _count(run, step, samples, change.counted)
        labelled = run.index.summary(step).labelled if only_grown and step.version else {}
        unlabelled = change.was_at < 0 if only_grown else np.ones(len(samples), bool)
        for signal in SIGNALS:
            _add(labelled, signal, _by_label(run, signal, samples.endings(signal), unlabelled))
        run.index.set_summary(step, StoredSummary(stats, labelled))
        step.samples, step.version = len(samples), step.version + 1
    if step.settled:
        settle(run, step)
    else:
        run.save(step)


def settle(run: Run, step: Step) -> None:
    """Moves what the step has gained into the run's counters."""
    record = run.record
    whole = record.counters.setdefault(step.split, {})
    by_dataset = record.dataset_counters.setdefault(step.split, {})
    for dataset, gained in step.uncounted.items():
        totals = whole if dataset == WHOLE_RUN else by_dataset.setdefault(dataset, {})
        for signal, counts in gained.items():
            _add(totals, signal, counts)
    step.settled, step.uncounted = True, {}
    run.save(step)
    run.save(record)


def remove(run: Run, step: Step) -> None:
    """What the step has added to the run's counters stays there."""
    _note_sources(run, step, NO_SAMPLES)
    step.withdrawn, step.uncounted = True, {}
    run.index.clear(step)
    run.awaited_rewrites.discard((step.split, step.step))
    run.save(step)


def _begin(run: Run, step: Step, change: Change) -> None:
    step.is_history = bool(len(change.after)) and not change.counted.any()
    if earlier := run.withdrawn.pop((step.split, step.step), None):
        # Or a link to the withdrawn step would open a sample of this one.
        step.revision = earlier.revision + 1
        run.index.delete(earlier)


def _keep_links(run: Run, step: Step, change: Change, moved: bool) -> None:
    """A new reading can change the addresses of samples that are still the same."""
    if _later_leaves(change.before, change.after) != _later_leaves(change.after, change.before):
        # An id holds the leaf's number in its row, which may now be that of another leaf.
        run.index.forget_ids(step)
    elif moved:
        run.index.keep_ids(step, StepSamples(change.before))


def _later_leaves(table: SampleTable, other: SampleTable) -> set[tuple[int, int]]:
    """Of the rows that both tables have."""
    later = table.numbers[table.numbers["leaf"] > 0]
    shared = later[np.isin(later["digest"], other.numbers["digest"])]
    return set(shared[["digest", "leaf"]].tolist())


def _begins_with(table: SampleTable, start: SampleTable) -> bool:
    return table.numbers[: len(start)].tobytes() == start.numbers.tobytes()


def _note_sources(run: Run, step: Step, table: SampleTable) -> None:
    files, generations, offsets = (table.numbers[name] for name in ("file", "generation", "offset"))
    changes = ((files[1:] != files[:-1]) | (generations[1:] != generations[:-1])).nonzero()[0] + 1
    spans: dict[tuple[int, int], list[int]] = defaultdict(list)
    for start, stop in pairwise([0, *changes.tolist(), len(table)] if len(table) else ()):
        spans[files.item(start), generations.item(start)] += offsets[start:stop].tolist()
    sources = [Source(*key, len(at), min(at), max(at)) for key, at in spans.items()]
    old, new = set(step.sources), set(sources)
    for sign, changed in ((-1, old - new), (1, new - old)):
        for source in changed:
            file = run.files[source.file]
            file.indexed_rows += sign * source.rows
            file.held_rows += sign * source.rows * (source.generation == file.generation)
            file.was_counted &= sign < 0 or source.generation != file.generation
            run.save_file(file)
    step.sources = sources


def _count(run: Run, step: Step, samples: StepSamples, counted: NDArray[np.bool_]) -> None:
    datasets, known = samples.table.column("dataset"), run.record.labels
    for signal in SIGNALS:
        endings = samples.endings(signal)
        pairs = datasets.codes.astype(np.int64) * len(endings.names) + endings.codes
        for pair, number in tally_of(pairs[counted]):
            dataset, ending = divmod(pair, len(endings.names))
            label = labels.label_of(endings.names[ending], known[signal])
            named = datasets.names[dataset]
            for key in [
                WHOLE_RUN,
                *([labels.label_of(named, known.get("dataset", ()))] if named else []),
            ]:
                _add(step.uncounted.setdefault(key, {}), signal, {label: number})


def _by_label(run: Run, signal: str, endings: Coded, rows: NDArray[np.bool_]) -> dict[str, int]:
    totals = np.bincount(endings.codes[rows]).tolist()
    exact = {name: total for name, total in zip(endings.names, totals, strict=False) if total}
    return labels.folded(exact, run.record.labels[signal])


def _admit_labels(
    run: Run, step: Step, samples: StepSamples, stats: Summary, config: Config
) -> None:
    always, remembered = {UNKNOWN, *config.normal_endings}, run.refused_labels
    datasets = {name: numbers.samples for name, numbers in stats.datasets.items()}
    for signal, column, counts in (
        ("stop_reason", samples.stop_reasons, stats.stop_reasons),
        ("status", samples.statuses, stats.statuses),
        ("dataset", samples.table.column("dataset"), datasets),
    ):
        known = run.record.labels.setdefault(signal, [])
        if counts.keys() <= set(known):
            continue

        def spans_groups(name: str, column: Coded = column) -> bool:
            blocks = -2 - samples.indices // STAND_IN_GROUP_SIZE
            groups = np.where(samples.group_codes < 0, blocks, samples.group_codes)
            return len(set(groups[column.is_in({name})].tolist())) > 1

        recurring = {name for name in counts if remembered.get((signal, name), step.id) != step.id}
        # Unlike an error text, the name of a dataset is never a one-off.
        welcome = counts if signal == "dataset" else always
        limit = config.max_reason_labels
        refused = labels.admit(known, limit, counts, spans_groups, recurring, welcome)
        for name in refused[: labels.MOST_REMEMBERED // 10]:
            remembered.setdefault((signal, name), step.id)
        run.save(run.record)
    for oldest in list(islice(remembered, max(len(remembered) - labels.MOST_REMEMBERED, 0))):
        del remembered[oldest]


def _add(totals: Counts, signal: str, counts: Mapping[str, int]) -> None:
    by_label = totals.setdefault(signal, {})
    for label, number in counts.items():
        by_label[label] = by_label.get(label, 0) + number
