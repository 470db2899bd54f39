"""Takes rows out of a run when they turn out to belong elsewhere, or to be no samples at all.

The run's counters keep them, so they are not counted wherever they turn up again.
"""

from collections import defaultdict

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exporter.config import Config
from exporter.ledger import counting
from exporter.ledger.merging import discard_parts
from exporter.ledger.records import Cause, File, Part, Step
from exporter.ledger.run import Address, Run
from exporter.signals.table import SampleTable


def withdraw_file(run: Run, file: File, config: Config) -> bool:
    """True if it had rows. Those that a log has lost stay, since they cannot be read again."""
    discard_parts(run, file)
    run.index.set_bookmark(file, b"")
    indexed_rows = file.indexed_rows
    for step in _steps_of(run, file):
        table = run.samples(step).table
        leaving = table.numbers["file"] == file.id
        if file.has_many_steps:
            leaving &= table.numbers["generation"] == file.generation
        _withdraw(run, step, table, leaving, config)
    run.reread_copies_of(file)
    return file.indexed_rows < indexed_rows


def withdraw_misplaced_rows(run: Run, file: File, config: Config) -> None:
    """For a file that has been read again to its end, before its parts are merged.

    A row that names its own step or split can get another one, although its file stays in place.
    """
    parts: dict[Address, list[Part]] = defaultdict(list)
    for part in run.parts_of(file):
        parts[part.split, part.step].append(part)
    causes = {part.cause for some in parts.values() for part in some}
    if causes.isdisjoint((Cause.REREAD, Cause.CHANGED_AND_REREAD)):
        return
    steps = [s for s in _steps_of(run, file) if not _is_in_place(s, file, parts[s.split, s.step])]
    if not steps:
        return
    arrived = {
        address: np.concatenate([run.index.part_rows(part).numbers for part in some])
        for address, some in parts.items()
        if some
    }
    anywhere = np.sort(np.concatenate([rows["digest"] for rows in arrived.values()]))
    moved: list[int] = []
    for step in steps:
        table = run.samples(step).table
        numbers, here = table.numbers, arrived.get((step.split, step.step), table.numbers[:0])
        missing = (numbers["file"] == file.id) & ~np.isin(numbers["digest"], here["digest"])
        held = (numbers["file"] == file.id) & (numbers["generation"] == file.generation - 1)
        leaving = missing & _is_among(numbers["digest"], anywhere)
        moved += numbers["digest"][leaving].tolist()
        if causes == {Cause.REREAD} or _seems_intact(file, numbers[held], here):
            # The file still has these lines, so it is the new reading that passes them over.
            leaving |= missing & held
        _withdraw(run, step, table, leaving, config)
    counted = np.sort(np.array(moved, anywhere.dtype))
    for address, rows in arrived.items():
        for part in parts[address] if _is_among(rows["digest"], counted).any() else ():
            part.cause = Cause.REREAD
            run.index.save(part)


def _steps_of(run: Run, file: File) -> list[Step]:
    """Those with rows of the file, and the step that it stands for if both are empty."""
    assert file.origin
    split, number = file.origin.split or "train", file.origin.step
    if number is None:
        return [s for s in run.all_steps() if any(each.file == file.id for each in s.sources)]
    return [
        step
        for step in (steps[number] for steps in run.steps.values() if number in steps)
        if any(each.file == file.id for each in step.sources)
        or (step.split == split and not step.sources)
    ]


def _is_in_place(step: Step, file: File, parts: list[Part]) -> bool:
    """A cheap look, which spares decoding the steps that the new reading leaves alone."""
    own = [source for source in step.sources if source.file == file.id]
    return sum(source.rows for source in own) == sum(part.count for part in parts) and (
        not file.has_many_steps or own[-1].last_offset == parts[-1].stamp.offset
    )


def _seems_intact(file: File, known: NDArray[np.void], arrived: NDArray[np.void]) -> bool:
    """Whether a file that was copied or has grown still holds these rows where they were."""
    end = (known["offset"] + known["length"]).max(initial=0)
    before, now = (
        set(rows[["offset", "digest"]].tolist())
        for rows in (known, arrived[arrived["offset"] < end])
    )
    return bool(now) and now <= before and file.signature is not None and file.signature.size >= end


def _is_among(values: NDArray[np.uint64], ascending: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """`np.isin` would sort a whole log's digests for each of its steps."""
    return np.searchsorted(ascending, values) < np.searchsorted(ascending, values, side="right")


def _withdraw(
    run: Run, step: Step, table: SampleTable, leaving: NDArray[np.bool_], config: Config
) -> None:
    if leaving.all():
        counting.remove(run, step)
        _mend_resumes(run, step)
    elif leaving.any():
        kept = np.flatnonzero(~leaving)
        nothing = np.zeros(len(kept), bool)
        change = counting.Change(table, table.take(kept), kept, nothing, reread=True)
        counting.store(run, step, change, config)


def _mend_resumes(run: Run, removed: Step) -> None:
    """An attempt that began at this step now begins at its next one, if it has any."""
    record = run.record
    for resume in [r for r in record.resumes if (removed.split, removed.step) == ("train", r.step)]:
        later = (s for s in run.steps_from("train", resume.step) if s.attempt >= resume.attempt)
        first, at = next(later, None), record.resumes.index(resume)
        record.resumes[at : at + 1] = [replace(resume, step=first.step)] if first else []
        run.save(record)
