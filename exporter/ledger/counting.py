"""Stores a step's samples with their summary, and adds each row to the counters exactly once."""

from collections import Counter
from collections.abc import Callable
from itertools import islice

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.config import Config
from exporter.ledger import labels
from exporter.ledger.history import current_rows
from exporter.ledger.packing import CHUNK_ROWS, addresses_of, chunks_of, identities, unpack
from exporter.ledger.pieces import ENDINGS, Tally, tally_endings
from exporter.ledger.records import Counts, Source, Step, version_of
from exporter.ledger.restarts import Written
from exporter.ledger.run import Run
from exporter.signals.step import UNKNOWN, StepSamples
from exporter.signals.summarise import summarise
from exporter.signals.table import SampleTable, tally_of

WHOLE_RUN = ""


def show(
    run: Run,
    step: Step,
    written: Written,
    before: SampleTable,
    config: Config,
    reread: bool = False,
) -> None:
    """Makes the step's samples those of its rows that are current.

    `written` has all its rows, and first those that were its samples `before`, in their order.
    With `reread`, those may have been read differently since.
    """
    is_current = current_rows(written, step.cuts)
    rows = _in_order(run, written, np.flatnonzero(is_current))
    stays = rows < len(before)
    samples = StepSamples(_taken(written.rows, rows))
    only_grown = stays.sum() == len(before) and not reread
    step.dropped &= bool(stays.any())
    start = 0
    if len(before):
        old = addresses_of(StepSamples(before)).take(rows[stays], axis=1)
        same = old == addresses_of(samples)[:, stays]
        step.revision += bool(stays.sum() < len(before) or not (step.dropped or same[:2].all()))
        is_appended = samples.table.numbers[: len(before)].tobytes() == before.numbers.tobytes()
        if only_grown and same.all() and is_appended and len(before) > CHUNK_ROWS:
            start = len(before) - len(before) % CHUNK_ROWS
    if not stays.any():
        step.started_at, step.is_history = step.gained_at, step.is_history and not len(before)
    _store(run, step, samples, written.rows.take(np.flatnonzero(~is_current)), start)
    versions = version_of(
        *(samples.table.numbers[c].astype(np.int64) for c in ("file", "generation"))
    )
    note_sources(
        run, step, [Source(*divmod(v, version_of(1, 0)), n) for v, n in tally_of(versions)]
    )

    # What retention has dropped cannot be summarised again.
    if not step.dropped and not (step.version and only_grown and stays.all()):
        keeps_labels = only_grown and step.version
        tally = tally_endings(samples, np.flatnonzero(~stays) if keeps_labels else slice(None))
        admit_labels(run, step, tally_endings(samples), lambda: samples, config)
        labelled = run.index.summary(step).labelled if keeps_labels else {}
        set_summary(run, step, msgspec.msgpack.encode(summarise(samples)), tally, labelled)
        step.samples = len(samples)
    run.save(step)


def set_summary(run: Run, step: Step, summary: bytes, tally: Tally, labelled: Counts) -> None:
    """`labelled` are the step's own counters so far, and `tally` is what they gain."""
    for signal in ENDINGS:
        labelled.setdefault(signal, {})
    for signal, name, _, number in tally:
        _add(labelled, signal, labels.label_of(name, run.record.labels[signal]), number)
    run.index.set_summary(step, summary, labelled)
    step.version += 1


def note_sources(run: Run, step: Step, sources: list[Source]) -> None:
    old, new = set(step.sources), set(sources)
    for sign, changed in ((-1, old - new), (1, new - old)):
        for source in changed:
            file = run.files[source.file]
            file.indexed_rows += sign * source.rows
            file.held_rows += sign * source.rows * (source.generation == file.generation)
            run.save_file(file)
    step.sources = sources


def count(run: Run, step: Step, tally: Tally) -> None:
    """For new rows, whether or not they are samples of their step now."""
    known = run.record.labels
    for signal, name, dataset, number in tally:
        label = labels.label_of(name, known[signal])
        for key in (
            (WHOLE_RUN, labels.label_of(dataset, known["dataset"])) if dataset else (WHOLE_RUN,)
        ):
            _add(step.uncounted.setdefault(key, {}), signal, label, number)
    if step.settled:
        settle(run, step)


def settle(run: Run, step: Step) -> None:
    """Moves what the step has gained into the run's counters."""
    record = run.record
    whole = record.counters.setdefault(step.split, {})
    by_dataset = record.dataset_counters.setdefault(step.split, {})
    for dataset, gained in step.uncounted.items():
        totals = whole if dataset == WHOLE_RUN else by_dataset.setdefault(dataset, {})
        for signal, counts in gained.items():
            for label, number in counts.items():
                _add(totals, signal, label, number)
    step.settled, step.uncounted = True, {}
    run.save(step)
    run.save(record)


def drop_samples(run: Run, step: Step) -> None:
    """For `retention`."""
    step.dropped = True
    _store(run, step, run.samples(step), unpack(run.index.other_rows(step)))
    run.index.save(step)


def admit_labels(
    run: Run, step: Step, tally: Tally, get_samples: Callable[[], StepSamples], config: Config
) -> None:
    """Gives labels to the endings and datasets in the tally, as far as there is room."""
    always, remembered = {UNKNOWN, *config.normal_endings}, run.refused_labels
    found: Counts = {signal: {} for signal in (*ENDINGS, "dataset")}
    for signal, name, dataset, number in tally:
        _add(found, signal, name, number)
        if dataset and signal == ENDINGS[0]:
            _add(found, "dataset", dataset, number)
    for signal, counts in found.items():
        known = run.record.labels.setdefault(signal, [])
        if counts.keys() <= set(known):
            continue

        def spans_groups(name: str, signal: str = signal) -> bool:
            samples = get_samples()
            groups = samples.groups_or_neighbours[samples.endings(signal).is_in({name})]
            return len(set(groups.tolist())) > 1

        recurring = {name for name in counts if remembered.get((signal, name), step.id) != step.id}
        # Unlike an error text, the name of a dataset is never a one-off.
        welcome = counts if signal == "dataset" else always
        commonest = dict(Counter(dict(sorted(counts.items()))).most_common())
        limit = config.max_reason_labels
        refused = labels.admit(known, limit, commonest, spans_groups, recurring, welcome)
        for name in refused[: labels.MOST_REMEMBERED // 10]:
            remembered.setdefault((signal, name), step.id)
        run.save(run.record)
    for oldest in list(islice(remembered, max(len(remembered) - labels.MOST_REMEMBERED, 0))):
        del remembered[oldest]


def _store(run: Run, step: Step, samples: StepSamples, others: SampleTable, start: int = 0) -> None:
    if step.dropped:
        samples, others = StepSamples(identities(samples.table)), identities(others)
    run.index.set_chunks(step, chunks_of(samples, start), start)
    run.index.set_other_rows(step, others)


def _in_order(run: Run, written: Written, rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """That of the files, as it would be in a new index. Once rows are lost, it stays as it is."""
    numbers = written.rows.numbers
    distinct, file_of_row = np.unique(numbers["file"][rows], return_inverse=True)
    files = [run.files[number] for number in distinct.tolist()]
    generations = np.array([file.generation for file in files], np.int64)
    if (numbers["generation"][rows] != generations[file_of_row]).any():
        return rows
    ranks = np.argsort(sorted(range(len(files)), key=lambda at: files[at].key))
    return rows[np.lexsort((numbers["leaf"][rows], numbers["offset"][rows], ranks[file_of_row]))]


def _taken(table: SampleTable, rows: NDArray[np.intp]) -> SampleTable:
    is_everything = len(rows) == len(table) and (rows == np.arange(len(rows))).all()
    return table if is_everything else table.take(rows)


def _add(totals: Counts, signal: str, label: str, number: int) -> None:
    by_label = totals.setdefault(signal, {})
    by_label[label] = by_label.get(label, 0) + number
