"""Adds the rows of waiting parts to their step, and keeps the steps in line with the history."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np

from exporter.config import Config
from exporter.formats.registry import format_of
from exporter.ledger import counting
from exporter.ledger.batch import MOST_SAMPLES, TOO_MANY_SAMPLES
from exporter.ledger.filled import carried
from exporter.ledger.novelty import Holder, Novelty, is_same_batch, novel
from exporter.ledger.packing import Chunk, Packed, as_damage, unpack
from exporter.ledger.pieces import PieceRows, Whole, facts_of, tally_endings
from exporter.ledger.records import (
    WAS_REPLACED,
    Condition,
    Moment,
    Part,
    Sign,
    Sketch,
    Source,
    Step,
    file_of,
    version_of,
)
from exporter.ledger.restarts import Mask, Written
from exporter.ledger.run import Address, Run, between
from exporter.signals.step import StepSamples
from exporter.signals.table import NO_SAMPLES, SampleTable
from exporter.trainers.layout import Layout
from exporter.trainers.registry import Layouts

log = logging.getLogger(__name__)

MOST_NOTES = 5
_FIRST_SEEN = ["first_version", "first_offset", "written_at", "steps_back"]
_PIECE = msgspec.msgpack.Decoder(PieceRows)


class Admitter:
    """The one place where rows join the ledger."""

    def __init__(self, config: Config) -> None:
        self._config, self._layouts = config, Layouts(config.layouts)

    def admit(self, run: Run, address: Address, may_overwrite: bool) -> bool:
        """False if the parts have to wait, since they would take the place of known rows."""
        waiting, step = run.waiting[address], run.recorded(address)
        priority = max(priority_of(run, part) for part in waiting)
        parts = [part for part in waiting if priority_of(run, part) == priority]
        parts.sort(key=lambda part: (run.files[part.file].key, part.id))
        pieces = [self._piece(run, part) for part in parts]
        is_plain = len(parts) == 1 and not self._layout(run, parts[0].file).repeats_batches
        if step is None and is_plain and pieces[0].whole and not parts[0].known_to:
            self._admit_whole(run, parts[0], pieces[0].chunks, pieces[0].whole)
        elif step is None or step.priority <= priority or step.withdrawn:
            arrived = unpack([chunk.packed for piece in pieces for chunk in piece.chunks])
            if not self._admit_rows(run, step, parts, arrived, may_overwrite):
                return False
        run.drop_parts(address, waiting)
        return True

    def rederive(self, run: Run) -> None:
        """Call before a transaction ends in which rows were admitted to known steps."""
        for step in run.rederive(self._config.repeated_rows):
            before, rows = self.rows(run, step)
            counting.show(run, step, self.written(run, step, rows), before, self._config)

    def written(self, run: Run, step: Step, rows: SampleTable) -> Written:
        files = map(run.files.__getitem__, set(file_of(rows.numbers["first_version"]).tolist()))
        facts = {
            f.id: facts_of(f.path, f.origin, self._layout(run, f.id)) for f in files if f.origin
        }
        return Written(rows, facts, step.split == "train")

    def _layout(self, run: Run, file: int) -> Layout:
        origin = run.files[file].origin
        assert origin
        return self._layouts.named(origin.layout)

    @staticmethod
    def _piece(run: Run, part: Part) -> PieceRows:
        with as_damage():
            chunks, whole = _PIECE.decode(run.index.part_rows(part))
        seen = version_of(part.file, part.generation), part.written_at
        return PieceRows([c._replace(packed=Packed(*c.packed[:2], *seen)) for c in chunks], whole)

    @staticmethod
    def rows(run: Run, step: Step | None) -> tuple[SampleTable, SampleTable]:
        """Its samples, and all its rows, which begin with those."""
        if step is None:
            return NO_SAMPLES, NO_SAMPLES
        samples = run.samples(step).table
        return samples, SampleTable.joined([samples, unpack(run.index.other_rows(step))])

    def _admit_whole(self, run: Run, part: Part, chunks: list[Chunk], whole: Whole) -> None:
        step, sketch = self._new_step(run, part), whole.sketch
        first = Moment(part.written_at, version_of(part.file, part.generation), sketch.first.offset)
        self._note_gain(run, step, [part], gained=True)
        step.sketch = msgspec.structs.replace(
            sketch,
            first=first,
            lasts=[first._replace(offset=sketch.lasts[0].offset)],
            first_whole_at=0.0 if run.files[part.file].is_log else part.written_at,
        )
        step.samples, step.started_at = part.count, part.read_at
        run.index.set_chunks(step, chunks)
        counting.note_sources(run, step, [Source(part.file, part.generation, part.count)])
        samples = cache(lambda: run.samples(step))
        counting.admit_labels(run, step, whole.tally, samples, self._config)
        counting.set_summary(run, step, whole.summary, whole.tally, {})
        counting.count(run, step, whole.tally)
        run.sketched(step)
        run.save(step)

    def _admit_rows(
        self,
        run: Run,
        old: Step | None,
        parts: list[Part],
        arrived: SampleTable,
        may_overwrite: bool,
    ) -> bool:
        before, known = self.rows(run, old)
        step = old or self._new_step(run, parts[0])
        standing = self.written(run, step, known).standing
        # A .pt tells more about the samples than their JSONL, and takes its place.
        takes_over = bool(old) and step.priority < priority_of(run, parts[0])
        passed = standing & (_is_old_work(known, parts) | takes_over)
        held = standing & ~passed & ~run.are_lost(known)
        numbers = {*known.numbers["file"].tolist(), *(part.file for part in parts)}
        files = {number: self._holder(run, number) for number in numbers}
        sought = (standing | known.numbers["withdrawn"]) & ~held
        novelty = novel(known, arrived, sought, held, files)
        is_old_work = _is_old_work(arrived, parts)
        _date_old_work(step, known, arrived, novelty, is_old_work, files[parts[0].file].is_log)

        rows = _with_arrived(known, arrived, novelty, passed)
        written = self.written(run, step, rows)
        overwrites = [
            each for each in written.overwrites if each.lost[: len(known)][standing].any()
        ]
        if overwrites and not may_overwrite:
            return False
        if self._refuses(run, step, parts, written, bool(overwrites), before):
            return True
        self._note_other_files(run, parts[0], novelty)

        counted = np.append(np.zeros(len(known), bool), ~is_old_work[novelty.new])
        for each in overwrites if step.split == "train" else ():
            # A redone step is new work, even where a row has come out the same.
            counted |= each.kept & (not each.is_edit)
        if takes_over and not step.superseded:
            counted &= not step.settled
            step.uncounted = {}
        if overwrites:
            step.replaced_dump_at = step.dumped_at
        is_empty = not written.standing.any()
        if step.withdrawn and not is_empty:
            step.follows = self._follows(run, parts[0])
        step.withdrawn = is_empty and all(part.only_withdraws for part in parts)
        step.is_history |= old is None and bool(len(rows)) and not counted.any()
        reread = step.reading != run.files[parts[0].file].reading or bool(is_old_work.any())
        self._note_gain(run, step, parts, gained=old is None or bool(counted.any()))
        if not is_empty:
            step.sketch = written.sketch()
        elif not (step.version and parts[0].known_to):
            step.sketch = Sketch(Moment(parts[0].written_at), [Moment(parts[0].written_at)])
        run.sketched(step)
        counting.show(run, step, written, before, self._config, reread)
        if len({source.file for source in step.sources}) > 1 and not files[parts[0].file].is_log:
            run.record.splits_steps = step.can_grow = True
            run.save(run.record)
        if counted.any():
            everyone = StepSamples(rows)
            tally = tally_endings(everyone, np.flatnonzero(counted))
            if step.dropped or step.samples < counted.sum():
                counting.admit_labels(run, step, tally, lambda: everyone, self._config)
            counting.count(run, step, tally)
        return True

    def _new_step(self, run: Run, part: Part) -> Step:
        return Step(
            id=run.index.new_id(Step),
            run=run.record.id,
            split=part.split,
            step=part.step,
            found_at=part.stamp.found_at,
            follows=self._follows(run, part),
        )

    @staticmethod
    def _follows(run: Run, part: Part) -> tuple[Sign, float] | None:
        if part.split != "train" or part.known_to:
            return None
        if repeated_at := run.files[part.file].repeated_at:
            return (Sign.REWRITE, repeated_at) if repeated_at < part.written_at else None
        steps = run.current_steps("train")
        is_emptied = (
            bool(steps)
            and part.step < steps[-1].step
            and all(all(map(run.is_lost, step.sources)) for step in reversed(steps))
            and any(step.sources for step in reversed(steps))
        )
        return (Sign.EMPTIED_FOLDER, max(steps[-1].sketch.lasts).time) if is_emptied else None

    def _note_gain(self, run: Run, step: Step, parts: Sequence[Part], gained: bool) -> None:
        file = run.files[parts[0].file]
        step.priority = priority_of(run, parts[0])
        step.reading = step.reading if step.dropped else file.reading
        shares_steps = run.record.splits_steps or self._layout(run, file.id).shares_steps
        step.can_grow = shares_steps or format_of(file.path).can_grow
        step.seen_at = max([step.seen_at, *(p.written_at for p in parts if not p.known_to)])
        if gained:
            step.stamp = max(part.stamp for part in parts)
            step.gained_at = max(part.read_at for part in parts)
            step.dumped_at = min(step.stamp.mtime_ns / 1e9, step.gained_at)

    def _holder(self, run: Run, number: int) -> Holder:
        file = run.files[number]
        return Holder(file.key, file.is_log, self._layout(run, number).shares_steps, file.yields_to)

    def _refuses(
        self,
        run: Run,
        step: Step,
        parts: list[Part],
        written: Written,
        overwrites: bool,
        before: SampleTable,
    ) -> bool:
        """Whether the rows are to be left out altogether, for a reason that it makes known."""
        file, layout = run.files[parts[0].file], self._layout(run, parts[0].file)
        steps, rows = run.current_steps(step.split), written.rows
        if written.standing.sum() > MOST_SAMPLES:
            for file in {part.file: run.files[part.file] for part in parts}.values():
                file.condition, file.note = Condition.UNREADABLE, TOO_MANY_SAMPLES
                log.warning("%s: not read: %s", file.path, file.note)
                run.index.set_bookmark(file, b"")
                run.save_file(file)
            return True
        if layout.repeats_batches and not (len(before) or file.is_log):
            # Whichever step had the batch first keeps it, so that no link moves.
            at, rows = (
                between(steps, step.step, None).start,
                rows.take(np.flatnonzero(written.standing)),
            )
            around = (each for each in steps[max(at - 1, 0) : at + 1] if each.samples == len(rows))
            around = (each for each in around if (each.split, each.step) not in run.waiting)
            if any(is_same_batch(run.samples(each).table, rows) for each in around):
                file.repeated_at = parts[0].written_at
                run.save_file(file)
                return True
        if overwrites and layout.shared_folder_advice and any(step is s for s in steps[-2:]):
            # A trainer that redoes a step draws the same prompts again.
            tasks = rows.column("task")
            old, new = set(tasks.codes[: len(before)]), set(tasks.codes[written.standing])
            if None not in tasks.names and old.isdisjoint(new):
                text = (
                    f"{step.split} step {step.step} in {os.path.dirname(file.path)} was "
                    "overwritten with other prompts, which is not taken for a resume: "
                    f"{layout.shared_folder_advice}"
                )
                if text not in run.record.notes:
                    run.record.notes = [*run.record.notes, text][-MOST_NOTES:]
                    run.save(run.record)
                    log.warning("run %s: %s", run.record.name, text)
                return True
        return not (step.version or len(rows)) and all(part.only_withdraws for part in parts)

    @staticmethod
    def _note_other_files(run: Run, part: Part, novelty: Novelty) -> None:
        step = f"{part.split} step {part.step}"
        for number, other in (novelty.added | novelty.yielded).items():
            file = run.files[number]
            name = os.path.relpath(run.files[other].path, os.path.dirname(file.path))
            if number in novelty.added:
                text = (
                    f"its rows of {step} are other samples than those of {name}, and are added to "
                    "them; if it is a run of its own, give it a name with NAME=PATH"
                )
            else:
                file.yields_to = sorted({*file.yields_to, other})
                text = (
                    f"{step} is read from {name}, not from here; if both files belong to it, "
                    "describe them under `layouts` in the config file"
                )
            if file.note is None:
                file.note = text
                log.warning("%s: %s", file.path, text)
            run.save_file(file)


def priority_of(run: Run, part: Part) -> int:
    return format_of(run.files[part.file].path).priority


def _is_old_work(rows: SampleTable, parts: Sequence[Part]) -> Mask:
    """The rows in the stretches of files that these parts have read in a new way."""
    numbers, found = rows.numbers, np.zeros(len(rows), bool)
    for file, generation, end in {(p.file, p.generation, p.known_to) for p in parts if p.known_to}:
        is_own = (numbers["file"] == file) & (numbers["generation"] == generation)
        found |= is_own & (numbers["offset"] < end)
    return found


def _date_old_work(
    step: Step,
    known: SampleTable,
    arrived: SampleTable,
    novelty: Novelty,
    is_old: Mask,
    is_log: bool,
) -> None:
    """A row that only a new reading finds was written with the known rows around it."""
    times, found = arrived.numbers["written_at"], np.flatnonzero(novelty.same_as >= 0)
    if not len(rows := np.flatnonzero(is_old & novelty.new)) or not len(known):
        return
    if not len(found):
        times[rows] = known.numbers["written_at"][0]
        return
    nearest = found[np.maximum(np.searchsorted(found, rows) - 1, 0)]
    times[rows] = known.numbers["written_at"][novelty.same_as[nearest]]
    if is_log and step.migrated_attempt > 1:
        # Format 1 forgot the rows that a resume had replaced.
        times[rows[rows < found[0]]] = WAS_REPLACED


def _with_arrived(
    known: SampleTable, arrived: SampleTable, novelty: Novelty, passed: Mask
) -> SampleTable:
    """The known rows in their order, each as it was last read, and then the new ones."""
    if not len(known) and novelty.new.all():
        return arrived
    found = np.flatnonzero(novelty.same_as >= 0)
    both, same = SampleTable.joined([known, arrived]), novelty.same_as[found]
    both = replace(carried(both, same, len(known) + found), numbers=both.numbers.copy())
    both.numbers["withdrawn"][: len(known)] |= passed
    for column in _FIRST_SEEN:
        both.numbers[column][len(known) + found] = known.numbers[column][same]
    rows = np.append(np.arange(len(known)), len(known) + np.flatnonzero(novelty.new))
    rows[same] = len(known) + found
    return both if len(rows) == len(both) else both.take(rows)
