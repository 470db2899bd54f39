"""Carries out a resume: begins an attempt, supersedes steps, and takes a wrong guess back."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from exporter.config import Config, RepeatedRows
from exporter.ledger import counting
from exporter.ledger.decisions import SHORTEST_RESTART_SECONDS, rank_in
from exporter.ledger.records import File, Resume, Sign, Source, Stamp, Step
from exporter.ledger.redoing import ManyFiles, Redo, Relaunch, find_redo
from exporter.ledger.run import Run, between
from exporter.signals.table import MISSING, NO_SAMPLES, SampleTable
from exporter.trainers.places import SPLITS

log = logging.getLogger(__name__)

# After a restart, an asynchronous trainer finishes its first steps in any order.
OUT_OF_ORDER_STEPS = 4
OUT_OF_ORDER_SECONDS = 300
USUAL_STEPS = 2
MOST_NOTES = 5

_GAINED = "has gained many rows after it was complete"
_OVERRIDE = "set `repeated_rows: {}` in the config file"


def resume(
    run: Run,
    number: int,
    sign: Sign,
    stamp: Stamp | None = None,
    highest_written: int | None = None,
) -> None:
    """The run has gone back to the train step `number`, so the steps above it are superseded."""
    record = run.record
    if highest_written is None:
        written = (s.step for s in reversed(run.current_steps("train")) if not _is_old(run, s))
        highest_written = next(written, number)
    if _belongs_to_last_resume(run, number, stamp, highest_written):
        record.resumes[-1] = Resume(record.attempt, number, record.resumes[-1].sign)
    else:
        record.attempt += 1
        record.resumes.append(Resume(record.attempt, number, sign))
        log.info("run %s resumed at step %d: attempt %d", record.name, number, record.attempt)
    run.save(record)
    for step in _steps_above(run, number):
        if _is_old(run, step) and not step.superseded:
            step.superseded, step.superseded_in = True, record.attempt
            run.save(step)


def join(run: Run, step: Step) -> None:
    """The step is the work of the latest attempt."""
    step.attempt, step.superseded = run.record.attempt, False
    run.save(step)


def place_new_steps(run: Run, rewritten: Step) -> None:
    """Decides whose work the steps are that were found together with a rewrite, or after it.

    Changes that pile up while the exporter is down can hold the end of the old attempt too. A step
    is taken for that if a superseded step lies below it.
    """
    attempt, barrier = run.record.attempt, math.inf
    for step in sorted(_steps_above(run, rewritten.step), key=lambda step: step.step):
        is_new = step.found_at >= rewritten.found_at and step.revision == 1
        is_later = step.dumped_at >= rewritten.dumped_at
        if not (is_new or (step.superseded and step.attempt == attempt)):
            if step.superseded and step.split == "train":
                barrier = min(barrier, step.step)
        elif step.step < barrier or (is_later and step.found_at > rewritten.found_at):
            join(run, step)
        else:
            # It keeps the latest attempt, and so comes back once the gap below it is rewritten.
            step.attempt = attempt if is_later else min(step.attempt, attempt - 1)
            step.superseded, step.superseded_in = True, attempt
            run.save(step)


def is_fresh_start(run: Run, number: int) -> bool:
    """Whether a new train step begins again in a folder that has lost every indexed step."""
    steps = run.current_steps("train")
    return (
        bool(steps)
        and number < steps[-1].step
        and any(step.sources for step in reversed(steps))
        and all(all(map(run.is_lost, step.sources)) for step in reversed(steps))
    )


def note_return(run: Run, file: File, config: Config) -> None:
    """A file has its indexed rows back. If their loss was taken for a fresh start, it was none."""
    resumes = run.record.resumes
    if not resumes or resumes[-1] != Resume(
        run.record.attempt, resumes[-1].step, Sign.EMPTIED_FOLDER
    ):
        return
    for step in list(run.superseded["train"].values()):
        is_back = any(s.file == file.id and not run.is_lost(s) for s in step.sources)
        if is_back and step.superseded_in == run.record.attempt:
            _take_back(run, config, f"the rows of step {step.step} have come back unchanged")
            return


def note_progress(run: Run, step: Step, config: Config) -> None:
    """The latest attempt has written a train step, which can show that hidden steps are current."""
    steps, resumes = run.known_steps("train"), run.record.resumes
    if not resumes or resumes[-1].attempt != run.record.attempt:
        return
    start = run.steps["train"][resumes[-1].step]
    if start is step or step.found_at <= start.found_at or step.dumped_at < start.dumped_at:
        return
    if step is steps[-1] and step.revision == 1 and _has_skipped_redoing(run, start, step):
        _take_back(run, config, f"the run has gone on at step {step.step}")
        return
    at = between(steps, step.step, None).start
    while at and _was_redone_alike(run, steps[at - 1], start):
        at -= 1
        join(run, steps[at])


def _was_redone_alike(run: Run, step: Step, start: Step) -> bool:
    """A step that is redone with the very same rows changes only the time of its file."""
    if not (step.superseded and step.sources) or _has_unjudged_rows(run, step):
        return False
    file = run.files[step.sources[0].file]
    return (
        not (file.has_many_steps or file.is_troubled or any(map(run.is_lost, step.sources)))
        and file.signature is not None
        and file.signature.mtime_ns / 1e9 > start.dumped_at
    )


def _has_skipped_redoing(run: Run, start: Step, newest: Step) -> bool:
    """Whether the steps after a resume's first are too far behind to be merely late."""
    steps = run.known_steps("train")
    following = between(steps, start.step + 1, None)[:OUT_OF_ORDER_STEPS]
    hidden = [steps[at] for at in following if steps[at].superseded_in == run.record.attempt]
    # Deleted files are weak evidence, since an uploader takes them away too.
    is_weak = run.record.resumes[-1].sign == Sign.EMPTIED_FOLDER
    return (
        bool(hidden)
        and (is_weak or newest.step - start.step > OUT_OF_ORDER_STEPS)
        and all(step.superseded and not _has_unjudged_rows(run, step) for step in hidden)
    )


def _has_unjudged_rows(run: Run, step: Step) -> bool:
    is_suspect = step.may_be_redone and _is_of_many_files(run, step)
    return is_suspect or ("train", step.step) in run.waiting


def note(run: Run, text: str) -> None:
    if text not in run.record.notes:
        run.record.notes = [*run.record.notes, text][-MOST_NOTES:]
        run.save(run.record)
        log.warning("run %s: %s", run.record.name, text)


class _Found(NamedTuple):
    """A step that has been begun again."""

    step: Step
    cuts: Mapping[tuple[int, int], float]
    """For a file and generation, the offset at which the new rows begin."""
    position: tuple[float, str, int, int]
    """Orders that place among all that the run's files hold."""


def find_redone_steps(run: Run, config: Config) -> None:
    """Added rows are first merged as growth. This cuts them apart where a step was begun again."""
    while True:
        found = [each for split in SPLITS for each in _redone_steps(run, split, config)]
        if not found:
            return
        _carry_out(run, min(found, key=lambda each: each.position), config)


def _redone_steps(run: Run, split: str, config: Config) -> Iterator[_Found]:
    suspects = [step for step in run.maybe_redone.values() if step.split == split]
    redone: set[int] = set()
    for step in sorted(suspects, key=lambda step: step.step):
        lower = run.steps_before(step.split, step.step, USUAL_STEPS + len(redone))
        usual = [each for each in lower if each.id not in redone][-USUAL_STEPS:]
        # A run's first step is compared with later ones, but not the next, which a resume from
        # the start may have redone as well.
        later = [] if usual else run.steps_from(step.split, step.step)[2:]
        if _is_of_many_files(run, step):
            usual = usual or [each for each in later[:USUAL_STEPS] if each.settled]
            if found := _find_relaunch(run, step, usual, config):
                # The steps above it are judged once it has superseded them.
                yield found
                return
            _clear(run, step)
            continue
        rows = _in_writing_order(run, step)
        if (rows.numbers["index"] == MISSING).all() or rows.numbers["index_is_hash"].any():
            later = later[:-2]  # Only sizes can tell, and the newest steps may not be complete.
        later = [each for each in later[:USUAL_STEPS] if each.settled]
        tables = [_in_writing_order(run, each) for each in usual or later]
        redo = _find_cuts(run, step, rows, tables, config)
        if redo is None and later:
            redo = _find_cuts(run, step, rows, [], config)
        if redo and redo[0].is_sure:
            redone.add(step.id)
            file, generation, offset = rows.numbers[["file", "generation", "offset"]][redo[0].row]
            cuts = redo[1] | {(int(file), int(generation)): int(offset)}
            yield _Found(step, cuts, _position(run, int(file), int(generation), int(offset)))
        elif redo and not tables and len(step.sources) == 1:
            note(
                run,
                f"{split} step {step.step} repeats its indices, and no other step showed "
                "whether that is usual; its rows are added up. If it was redone, "
                + _OVERRIDE.format("resume"),
            )
        elif tables or not redo:
            _clear(run, step)


def _clear(run: Run, step: Step) -> None:
    step.may_be_redone = False
    run.add_step(step)
    run.index.save(step)


def _is_of_many_files(run: Run, step: Step) -> bool:
    origins = (run.files[source.file].origin for source in step.sources[:1])
    return any(each and each.shares_steps and each.step is not None for each in origins)


def _find_relaunch(run: Run, step: Step, usual: list[Step], config: Config) -> _Found | None:
    table, resumes = run.samples(step).table, run.record.resumes
    numbers, file_of_row = np.unique(table.numbers["file"], return_inverse=True)
    times = np.array([run.files[number].dumped_at for number in numbers.tolist()])[file_of_row]
    files, relaunch = ManyFiles(table, times), None
    if not step.superseded:
        start = next((each.step for each in resumes if each.attempt == step.attempt), 0)
        first = run.steps_from(step.split, start)[0]
        following = [each for each in usual if first.step < each.step < step.step]
        ahead = [each for each in run.steps_from(step.split, step.step)[2:3] if not each.superseded]
        relaunch = files.find_relaunch(
            [run.samples(each).table for each in following or usual],
            run.samples(first).table if following else NO_SAMPLES,
            min((_first_dump_at(run, each) for each in ahead), default=math.inf),
            eager=config.repeated_rows == RepeatedRows.RESUME,
        )
    elif resumes:
        # The attempt that wrote the step has ended, so it has no stragglers.
        since = _first_dump_at(run, run.steps["train"][resumes[-1].step])
        relaunch = Relaunch(files.written_since(since), is_sure=True)
    if relaunch is None or not relaunch.rows.any():
        return None
    if not relaunch.is_sure:
        # One note stands for all the steps that a relaunch goes through.
        if step.split == "train" and not any(_GAINED in text for text in run.record.notes):
            note(
                run,
                f"train step {step.step} {_GAINED}, and nothing shows whether it was redone; its "
                f"rows are added up. If the trainer was restarted, {_OVERRIDE.format('resume')}",
            )
        return None
    cuts = {source[:2]: math.inf for source in step.sources}
    places = table.numbers[["file", "generation", "offset"]][relaunch.rows].tolist()
    for file, generation, offset in places:
        cuts[file, generation] = min(cuts[file, generation], offset)
    return _Found(step, cuts, (float(times[relaunch.rows].min()), "", 0, 0))


def _first_dump_at(run: Run, step: Step) -> float:
    return min((run.files[s.file].dumped_at for s in step.sources), default=step.dumped_at)


def _find_cuts(
    run: Run, step: Step, rows: SampleTable, usual: list[SampleTable], config: Config
) -> tuple[Redo, dict[tuple[int, int], int]] | None:
    """Looks at each file by itself, as for ranks, and then at all in a row, as for shards."""
    eager, files = config.repeated_rows == RepeatedRows.RESUME, rows.numbers["file"]
    find = partial(find_redo, eager=eager, is_eval=step.split == "eval")
    if len(numbers := dict.fromkeys(files.tolist())) > 1:
        first, cuts = None, {}
        for file in numbers:
            own = np.flatnonzero(files == file)
            usual_own = [each.take(np.flatnonzero(each.numbers["file"] == file)) for each in usual]
            if redo := find(rows.take(own), [*filter(len, usual_own)]):
                first = first or Redo(int(own[redo.row]), redo.is_sure)
            # A rank that has only just begun again is cut too.
            if redo := redo or find(rows.take(own), [], eager=True):
                generation, offset = rows.numbers[["generation", "offset"]][own[redo.row]]
                cuts[file, int(generation)] = int(offset)
        if first or len({rank_in(run.files[file].path) for file in numbers}) > 1:
            return first and (first, cuts)
    redo = find(rows, [*filter(len, usual)])
    return (redo, {}) if redo else None


def _in_writing_order(run: Run, step: Step) -> SampleTable:
    table = run.samples(step).table
    if len(step.sources) < 2:
        return table
    files = sorted({source.file for source in step.sources}, key=lambda n: _position(run, n, 0, 0))
    ranks = np.argsort(files)[np.searchsorted(sorted(files), table.numbers["file"])]
    order = np.lexsort((table.numbers["offset"], table.numbers["generation"], ranks))
    table = table.take(order)
    # A relaunch can go back in the next shard, or in a log of its own.
    for start in np.flatnonzero(np.diff(ranks[order])) + 1:
        before = run.files[int(table.numbers["file"][start - 1])]
        if before.last_steps.get(step.split, 0) > step.step and not rank_in(before.path):
            table.numbers["steps_back"][start] |= 1
    return table


def _position(run: Run, file: int, generation: int, offset: int) -> tuple[float, str, int, int]:
    return run.files[file].dumped_at, run.files[file].key, generation, offset


def _carry_out(run: Run, found: _Found, config: Config) -> None:
    first = found.step
    guesses = tuple(
        f"{first.split} step {first.step} {doubt}" for doubt in ("repeats its indices", _GAINED)
    )
    run.record.notes = [text for text in run.record.notes if not text.startswith(guesses)]
    if first.split == "train" and not first.superseded:
        _suspect_steps_written_since(run, first.step, found.position[0])

    # A file of one step that was added to is judged by itself, once it is superseded.
    added_to = (s.file for step in run.maybe_redone.values() for s in step.sources)
    undecided = {number for number in added_to if not run.files[number].has_many_steps}
    own = set(first.sources)

    def cut_of(source: Source) -> float:
        """The offset from which the rows of this source are of the new attempt."""
        is_later = _position(run, source.file, source.generation, 0) > found.position
        is_later &= source.file not in undecided or source in own
        return found.cuts.get(source[:2], 0 if is_later else math.inf)

    def has_old_rows(step: Step) -> bool:
        return any(source.first_offset < cut_of(source) for source in step.sources)

    def has_new_rows(step: Step) -> bool:
        return any(source.last_offset >= cut_of(source) for source in step.sources)

    steps = [first]
    if first.split == "train" and not first.superseded:
        if _is_second_writer(run, first):
            _take_back(run, config, f"step {first.step} repeats its indices too")
            return
        steps = [step for split in SPLITS for step in run.steps_from(split, first.step)]
        written = (s.step for s in steps if not _is_old(run, s) and has_old_rows(s))
        attempt = run.record.attempt
        resume(run, first.step, Sign.REPEATED_INDICES, None, max(written, default=first.step))
        if attempt == run.record.attempt:
            steps = [step for step in steps if _is_old(run, step) or not has_old_rows(step)]
    for step in filter(has_new_rows, steps):
        if has_old_rows(step):
            table = run.samples(step).table
            cuts = {source[:2]: cut_of(source) for source in step.sources}
            places = table.numbers[["file", "generation", "offset"]].tolist()
            is_new = np.array([offset >= cuts[file, gen] for file, gen, offset in places])
            rows = np.flatnonzero(is_new)
            run.index.add_replaced(step, run.record.attempt, table.take(np.flatnonzero(~is_new)))
            step.may_be_redone = True
            change = counting.Change(table, table.take(rows), rows, np.zeros(len(rows), bool), True)
            counting.store(run, step, change, config)
        join(run, step)


def _suspect_steps_written_since(run: Run, number: int, time: float) -> None:
    """A step of many files that had gained too few rows to tell by itself is looked at again."""
    for step in _steps_above(run, number):
        if _is_of_many_files(run, step) and any(
            run.files[source.file].dumped_at >= time for source in step.sources
        ):
            step.may_be_redone = True
            run.save(step)


def _is_second_writer(run: Run, step: Step) -> bool:
    """Two steps in a row that each seem to be redone, and no step above, are a pattern."""
    resumes, before = run.record.resumes, run.steps_before("train", step.step, 1)
    return (
        bool(resumes and before)
        and resumes[-1] == Resume(run.record.attempt, before[0].step, Sign.REPEATED_INDICES)
        and (before[0].revision, step.revision) == (2, 1)
        and len(run.index.replaced(before[0])) >= before[0].samples
    )


def _take_back(run: Run, config: Config, evidence: str) -> None:
    record = run.record
    wrong = record.resumes.pop()
    for step in list(run.all_steps()):
        was_cut = wrong.sign == Sign.REPEATED_INDICES and step.attempt == wrong.attempt
        if was_cut and step.revision > 1 and not step.dropped:
            _restore(run, step, wrong.attempt, config)
        if step.attempt == wrong.attempt or step.superseded_in == wrong.attempt:
            step.attempt = min(step.attempt, wrong.attempt - 1)
            step.superseded, step.superseded_in = False, 0
            run.save(step)
    record.attempt -= 1
    run.save(record)
    text = f"step {wrong.step} was taken for a resume, but {evidence}; so it was none"
    if wrong.sign == Sign.REPEATED_INDICES:
        note(run, f"{text}. If it was one, {_OVERRIDE.format('resume')}")
    else:
        log.info("run %s: %s", record.name, text)


def _restore(run: Run, step: Step, attempt: int, config: Config) -> None:
    table, replaced = run.samples(step).table, run.index.take_replaced(step, attempt)
    was_at = np.concatenate([np.full(len(replaced), -1), np.arange(len(table))])
    whole = SampleTable.joined([replaced, table])
    counting.store(
        run, step, counting.Change(table, whole, was_at, np.zeros(len(whole), bool)), config
    )


def _belongs_to_last_resume(run: Run, number: int, stamp: Stamp | None, highest: int) -> bool:
    """Whether a rewrite below the start of the attempt has only arrived out of order."""
    resumes = run.record.resumes
    if not resumes or resumes[-1].attempt != run.record.attempt or number >= resumes[-1].step:
        return False
    start, most_written = run.steps["train"][resumes[-1].step], OUT_OF_ORDER_STEPS
    if stamp and stamp.mtime_ns / 1e9 < start.dumped_at - SHORTEST_RESTART_SECONDS:
        return True  # A mirror that keeps file times brings a resume in alphabetical order.
    if stamp and stamp.found_at - start.found_at > OUT_OF_ORDER_SECONDS:
        most_written //= 2
    return start.step - number <= OUT_OF_ORDER_STEPS and highest - start.step < most_written


def _is_old(run: Run, step: Step) -> bool:
    return step.attempt < run.record.attempt


def _steps_above(run: Run, number: int) -> list[Step]:
    return [step for split in SPLITS for step in run.steps_from(split, number + 1)]
