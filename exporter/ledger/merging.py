"""Takes rows from a file to their step: as a part first, then merged, and at last settled."""

import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exporter.config import Config, RepeatedRows
from exporter.errors import Unreadable
from exporter.formats.registry import format_of
from exporter.ledger import attempts, counting
from exporter.ledger.batch import MOST_SAMPLES, TOO_MANY_SAMPLES, Batch, Segment
from exporter.ledger.decisions import (
    Decision,
    FileFacts,
    Outcome,
    StepFacts,
    decide,
    is_same_batch,
)
from exporter.ledger.records import Cause, Condition, File, Part, Sign, Stamp, Step
from exporter.ledger.redoing import may_be_redone
from exporter.ledger.run import Address, Run, between
from exporter.signals.table import NO_SAMPLES, SampleTable
from exporter.trainers.places import SPLITS
from exporter.trainers.registry import Layouts

log = logging.getLogger(__name__)

# A rewrite is awaited until it is whole, but rows that never stop coming must show some time.
LONGEST_WAIT_IN_SETTLES = 6


@dataclass(frozen=True)
class ScanState:
    """How much of what was on disk at the time `at` is in the index."""

    at: float
    is_read: Callable[[File], bool]
    unread_since: float = math.inf
    """When the oldest change that is still to be read was found."""
    final: bool = False
    """No more rows will come."""


def add_parts(run: Run, file: File, batch: Batch, cause: Cause, stamp: Stamp, now: float) -> None:
    """Files the rows of a batch under their steps, where they wait to be merged."""
    if batch.from_start:
        earlier = (part.stamp.found_at for part in discard_parts(run, file))
        stamp = stamp._replace(found_at=min(earlier, default=stamp.found_at))
        file.generation, file.held_rows = file.generation + 1, 0
    numbers = batch.table.numbers.copy()
    numbers["file"], numbers["generation"] = file.id, file.generation
    by_step: dict[Address, list[Segment]] = defaultdict(list)
    for segment in batch.segments:
        # An eval follows the train steps; a train step need not wait for an eval.
        splits = {segment.split, file.last_split} if segment.split == "eval" else {"train"}
        before = max(file.last_steps.get(split, 0) for split in SPLITS if split in splits)
        if file.has_many_steps and before > segment.step and cause != Cause.REREAD:
            numbers["steps_back"][segment.start] = min(before - segment.step, 255)
        file.last_steps[segment.split], file.last_split = segment.step, segment.split
        by_step[segment.split, segment.step].append(segment)

    table = SampleTable(numbers, batch.table.coded, batch.table.previews, batch.table.signals)
    for (split, number), segments in by_step.items():
        if len(segments) == 1:
            rows = table.take(slice(segments[0].start, segments[0].stop))
        else:
            rows = table.take(np.concatenate([np.arange(s.start, s.stop) for s in segments]))
        offset = int(rows.numbers["offset"][-1]) if file.has_many_steps and len(rows) else 0
        part = Part(
            id=run.index.new_id(Part),
            file=file.id,
            split=split,
            step=number,
            count=len(rows),
            cause=cause,
            stamp=stamp._replace(offset=offset),
            read_at=now,
        )
        run.index.add_part(part, rows)
        run.add_part(part)
        # The check costs as much as the step has files, and a short file cannot exceed the limit.
        is_long = (rows.numbers["offset"] + rows.numbers["length"] > MOST_SAMPLES).any()
        if (is_long and not (batch.is_last and batch.from_start)) or len(rows) > MOST_SAMPLES:
            _check_limit(run, file, (split, number))


def _check_limit(run: Run, file: File, address: Address) -> None:
    step = run.steps[address[0]].get(address[1])
    held = (s.rows for s in (step.sources if step else ()) if s[:2] == (file.id, file.generation))
    waiting = (part.count for part in run.waiting[address] if part.file == file.id)
    if sum(held) + sum(waiting) > MOST_SAMPLES:
        raise Unreadable(TOO_MANY_SAMPLES)


def discard_parts(run: Run, file: File) -> list[Part]:
    parts = run.parts_of(file)
    for part in parts:
        run.drop_parts((part.split, part.step), [part])
    return parts


class Merger:
    """Merges the parts that are ready, and settles the steps that are complete."""

    def __init__(self, config: Config) -> None:
        self._config, self._layouts = config, Layouts(config.layouts)

    def merge_growth(self, run: Run, address: Address, scan: ScanState) -> None:
        """While files are being read. A step of many files is merged at ever longer intervals."""
        is_due = address in run.waiting and _is_worth_merging(run, address)
        if is_due and self._is_ready(run, address, replace(scan, final=False)):
            self._merge(run, address, may_rewrite=False)

    def advance(self, run: Run, scan: ScanState, until: float) -> bool:
        """Does what is due, or stops at the monotonic time `until`. True if it stopped."""
        rewritten: list[Step] = []
        put_off = {address for address in run.waiting if _can_be_put_off(run, address, scan)}
        blocked_above = self._lowest_unfinished_file(run) if run.waiting else math.inf
        for address in sorted(run.waiting, key=lambda address: (address[1], address[0] == "eval")):
            if not rewritten and time.monotonic() > until:
                return True
            if not self._is_ready(run, address, scan):
                continue
            may_rewrite = scan.final or (
                address[1] <= blocked_above and self._is_whole(run, address, scan)
            )
            if address not in put_off and (may_rewrite or address not in run.awaited_rewrites):
                rewritten += self._merge(run, address, may_rewrite)
            if (address in put_off or address in run.awaited_rewrites) and address[0] == "train":
                # This step may yet turn out to be the resume that the higher ones belong to.
                blocked_above = min(blocked_above, address[1])
        for step in {step.found_at: step for step in reversed(rewritten)}.values():
            attempts.place_new_steps(run, step)
        is_read = scan.unread_since == math.inf and not any(
            run.files[parts[0].file].half_read for parts in run.waiting.values()
        )
        if run.maybe_redone and is_read:
            attempts.find_redone_steps(run, self._config)
        for step in list(run.unsettled.values()):
            if (step.split, step.step) not in put_off:
                self._settle_if_complete(run, step, scan)
        return False

    def _settle_if_complete(self, run: Run, step: Step, scan: ScanState) -> None:
        is_quiet = scan.at - step.gained_at >= self._config.settle
        files = (run.files[source.file] for source in step.sources)
        if (
            scan.final
            or not step.can_grow
            or (
                (is_quiet or run.is_overtaken(step.split, step.step, step.stamp))
                and all(map(scan.is_read, files))
            )
        ):
            counting.settle(run, step)

    def _is_ready(self, run: Run, address: Address, scan: ScanState) -> bool:
        """Whether the parts may join their step at all."""
        parts = run.waiting[address]
        files = [run.files[part.file] for part in parts]
        if not all(file.root for file in files) or any(file.half_read for file in files):
            return False
        priority, step = max(map(_priority, files)), run.steps[address[0]].get(address[1])
        # What a log holds after a rewrite can be judged only once that is carried out.
        lower = (run.waiting[each][0] for each in run.awaited_rewrites if each[1] < address[1])
        if files[0].has_many_steps and any(part.file == files[0].id for part in lower):
            return False
        if scan.final or step or priority >= run.record.priority:
            return True
        # In a run with .pt dumps, a JSONL waits for its .pt or for a later step.
        if min(part.stamp.found_at for part in parts) >= scan.unread_since:
            return False
        later = (steps[-1].step for split in SPLITS if (steps := run.current_steps(split)))
        return any(n > address[1] for n in (*later, *(number for _, number in run.waiting)))

    def _is_whole(self, run: Run, address: Address, scan: ScanState) -> bool:
        """Whether all rows of a rewrite have come, and whatever else changed with it."""
        parts, settle = run.waiting[address], self._config.settle
        files = [run.files[part.file] for part in parts]
        if min(part.stamp.found_at for part in parts) >= scan.unread_since:
            return False
        if not any(map(_can_grow, files)) and not run.record.splits_steps:
            return True
        stamp = max(part.stamp for part in parts)
        if max(map(_priority, files)) < run.record.priority:
            return any(run.is_overtaken(split, address[1], stamp) for split in SPLITS)
        times = [part.read_at for part in parts]
        return scan.at - min(times) >= LONGEST_WAIT_IN_SETTLES * settle or (
            all(map(scan.is_read, files))
            and (scan.at - max(times) >= settle or run.is_overtaken(*address, stamp))
        )

    @staticmethod
    def _lowest_unfinished_file(run: Run) -> float:
        unfinished = (f for f in run.troubled.values() if f.condition.is_pending)
        origins = (file.origin for file in unfinished if not _can_grow(file))
        return min((o.step or 0 for o in origins if o and o.split != "eval"), default=math.inf)

    def _merge(self, run: Run, address: Address, may_rewrite: bool) -> list[Step]:
        """Returns the step if it is a train step that was rewritten."""
        waiting, step = run.waiting[address], run.steps[address[0]].get(address[1])
        priority = max(_priority(run.files[part.file]) for part in waiting)
        if step and step.priority > priority:
            run.drop_parts(address, waiting)
            return []
        parts = [part for part in waiting if _priority(run.files[part.file]) == priority]
        known = run.samples(step).table if step else NO_SAMPLES
        if step and step.priority < priority:
            arrived, decision = self._decide_takeover(run, step, known, parts, waiting)
        else:
            arrived, decision = self._decide(run, step, known, parts)
        is_rewrite = decision.outcome in (Outcome.REWRITE, Outcome.RESUME)
        if (is_rewrite or decision.outcome == Outcome.EDIT) and not may_rewrite:
            run.awaited_rewrites.add(address)
            return []
        run.drop_parts(address, waiting)
        if step is None and self._repeats_a_neighbour(run, parts[0], arrived):
            return []
        self._note_other_files(run, parts, decision)
        if len(known) - decision.dropped.sum() + decision.new.sum() > MOST_SAMPLES:
            for file in {part.file: run.files[part.file] for part in parts}.values():
                file.condition, file.note = Condition.UNREADABLE, TOO_MANY_SAMPLES
                log.warning("%s: not read: %s", file.path, file.note)
                run.index.set_bookmark(file, b"")
                run.save_file(file)
            return []
        step = step or self._new_step(run, parts)
        self._apply(run, step, parts, known, arrived, decision)
        return [step] if is_rewrite and step.split == "train" else []

    def _decide(
        self, run: Run, step: Step | None, known: SampleTable, parts: Sequence[Part]
    ) -> tuple[SampleTable, Decision]:
        parts = sorted(parts, key=lambda part: (run.files[part.file].key, part.id))
        arrived = SampleTable.joined([run.index.part_rows(part) for part in parts])
        first_parts = {part.file: part for part in reversed(parts)}
        is_newest = any(step is each for each in run.current_steps(parts[0].split)[-2:])
        numbers = {*first_parts, *(source.file for source in (step.sources if step else ()))}
        files = {n: self._facts(run.files[n], first_parts.get(n), is_newest) for n in numbers}
        if step is None:
            return arrived, decide(known, arrived, files)
        is_read_again = any(part.cause != Cause.APPENDED for part in parts)
        replaced = run.index.replaced(step) if is_read_again else NO_SAMPLES
        facts = StepFacts(step.split == "train", step.superseded)
        return arrived, decide(known, arrived, files, facts, replaced)

    def _decide_takeover(
        self, run: Run, step: Step, known: SampleTable, parts: list[Part], waiting: list[Part]
    ) -> tuple[SampleTable, Decision]:
        """A .pt tells more about the samples of its JSONL, unless that was rewritten with it."""
        arrived, decision = self._decide(run, None, NO_SAMPLES, parts)
        decision.dropped = np.ones(len(known), bool)
        lesser = [part for part in waiting if part not in parts]
        outcome = self._decide(run, step, known, lesser)[1].outcome if lesser else None
        if step.superseded or outcome in (Outcome.REWRITE, Outcome.RESUME):
            decision.outcome = outcome if outcome == Outcome.RESUME else Outcome.REWRITE
        elif step.settled:
            decision.reread, decision.new = (
                decision.new | decision.reread,
                np.zeros_like(decision.new),
            )
        else:
            step.uncounted = {}
        return arrived, decision

    def _facts(self, file: File, part: Part | None, is_newest: bool) -> FileFacts:
        assert file.origin
        return FileFacts(
            name=file.key,
            generation=file.generation,
            gone=file.condition == Condition.GONE,
            has_many_steps=file.has_many_steps,
            can_grow=_can_grow(file),
            shares_steps=file.origin.shares_steps,
            may_be_other_split=is_newest and bool(self._shared_folder_advice(file)),
            yields_to=file.yields_to,
            dumped_at=file.dumped_at,
            cause=part.cause if part else None,
            modified_at=part.stamp.mtime_ns / 1e9 if part else 0.0,
        )

    def _repeats_a_neighbour(self, run: Run, part: Part, arrived: SampleTable) -> bool:
        """Whichever step had the batch first keeps it, so that no link moves."""
        origin = run.files[part.file].origin
        if (
            not origin
            or origin.step is None
            or not self._layouts.named(origin.layout).repeats_batches
        ):
            return False
        steps = run.current_steps(part.split)
        at = between(steps, part.step, None).start
        return any(
            step.samples == len(arrived) and is_same_batch(run.samples(step).table, arrived)
            for step in steps[max(at - 1, 0) : at + 1]
        )

    def _shared_folder_advice(self, file: File) -> str | None:
        assert file.origin
        return self._layouts.named(file.origin.layout).shared_folder_advice

    def _note_other_files(self, run: Run, parts: list[Part], decision: Decision) -> None:
        step = f"{parts[0].split} step {parts[0].step}"
        for number, other in (decision.added | decision.yielded).items():
            file = run.files[number]
            name = os.path.relpath(run.files[other].path, os.path.dirname(file.path))
            if number in decision.added:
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
        if decision.outcome == Outcome.OTHER_SPLIT:
            file = run.files[parts[0].file]
            attempts.note(
                run,
                f"{step} in {os.path.dirname(file.path)} was overwritten with other prompts, which "
                f"is not taken for a resume: {self._shared_folder_advice(file)}",
            )

    def _new_step(self, run: Run, parts: list[Part]) -> Step:
        first = parts[0]
        is_new_work = first.split == "train" and first.cause != Cause.REREAD
        if is_new_work and attempts.is_fresh_start(run, first.step):
            attempts.resume(run, first.step, Sign.EMPTIED_FOLDER)
        return Step(
            id=run.index.new_id(Step),
            run=run.record.id,
            split=first.split,
            step=first.step,
            attempt=run.record.attempt,
        )

    def _apply(
        self,
        run: Run,
        step: Step,
        parts: list[Part],
        known: SampleTable,
        arrived: SampleTable,
        decision: Decision,
    ) -> None:
        files = [run.files[number] for number in {part.file for part in parts}]
        is_rewrite = decision.outcome in (Outcome.REWRITE, Outcome.RESUME)
        is_first = not step.version
        if decision.outcome == Outcome.RESUME:
            attempts.resume(run, step.step, Sign.REWRITE, min(part.stamp for part in parts))
        if is_rewrite:
            step.replaced_dump_at = step.dumped_at
            attempts.join(run, step)
            run.index.add_replaced(step, step.attempt, known.take(np.flatnonzero(decision.dropped)))
        run.index.add_replaced(step, 0, arrived.take(np.flatnonzero(decision.earlier)))
        if is_rewrite or is_first:
            step.found_at = min(part.stamp.found_at for part in parts)
            step.started_at = min(part.read_at for part in parts)
        if decision.new.any() or is_first:
            step.stamp = max(part.stamp for part in parts)
            step.gained_at = max(part.read_at for part in parts)
            step.dumped_at = min(step.stamp.mtime_ns / 1e9, step.gained_at)
        gaining = set(arrived.numbers["file"][decision.new | decision.reread].tolist())
        for part in parts:
            if part.file in gaining or not run.files[part.file].dumped_at:
                run.files[part.file].dumped_at = part.stamp.mtime_ns / 1e9

        change = _merged(
            run, known, arrived, decision, recount=is_rewrite and step.split == "train"
        )
        reading = files[0].reading
        reread = step.version > 0 and (step.reading != reading or bool(decision.reread.any()))
        if not step.dropped:
            step.reading = reading
        step.priority = _priority(files[0])
        if len(set(change.after.numbers["file"].tolist())) > 1 and not run.record.splits_steps:
            run.record.splits_steps = not all(file.has_many_steps for file in files)
            run.save(run.record)
        shares_steps = any(file.origin and file.origin.shares_steps for file in files)
        step.can_grow = shares_steps or run.record.splits_steps or _can_grow(files[0])
        if decision.new.any() and self._config.repeated_rows != RepeatedRows.ADD:
            # A file of one step can be opened for appending, or have a time in its name.
            is_addition = step.settled and not is_rewrite
            if shares_steps and not files[0].has_many_steps:
                # What one scan has found may be a copy, whose times say nothing.
                is_later = step.stamp.found_at > step.found_at
                step.may_be_redone |= (is_addition and is_later) or step.superseded
            elif files[0].has_many_steps or (is_addition and step.split == "train"):
                step.may_be_redone |= may_be_redone(change.after)
        counting.store(
            run, step, change._replace(rewritten=is_rewrite, reread=reread), self._config
        )
        if step.superseded:
            attempts.note_return(run, files[0], self._config)
        elif step.split == "train" and (is_rewrite or is_first):
            attempts.note_progress(run, step, self._config)


def _is_worth_merging(run: Run, address: Address) -> bool:
    """A merge costs as much as the whole step, so it waits until the step would grow by half."""
    step = run.steps[address[0]].get(address[1])
    return not step or 2 * sum(part.count for part in run.waiting[address]) >= step.samples


def _can_be_put_off(run: Run, address: Address, scan: ScanState) -> bool:
    """Whether the step has just gained a few rows from a backlog, which may hold more of it."""
    is_gaining = not scan.final and run.waiting[address][-1].read_at >= scan.at
    return is_gaining and scan.unread_since < math.inf and not _is_worth_merging(run, address)


def _merged(
    run: Run, known: SampleTable, arrived: SampleTable, decision: Decision, recount: bool
) -> counting.Change:
    """A resume redoes its step, so with `recount` even a row that came out the same is new work."""
    if not len(known) and (decision.new | decision.reread).all():
        return counting.Change(known, arrived, decision.same_as, decision.new)
    recognised = np.flatnonzero(decision.same_as >= 0)
    rows = np.arange(len(known))
    rows[decision.same_as[recognised]] = len(known) + recognised
    kept, joining = (
        np.flatnonzero(~decision.dropped),
        np.flatnonzero(decision.new | decision.reread),
    )
    rows = np.concatenate([rows[kept], len(known) + joining])
    was_at = np.concatenate([kept, np.full(len(joining), -1)])
    counted = np.concatenate([(rows[: len(kept)] >= len(known)) & recount, decision.new[joining]])

    both = SampleTable.joined([known, arrived])
    files, generations = both.numbers["file"][rows], both.numbers["generation"][rows]
    in_order = sorted(set(files.tolist()), key=lambda number: run.files[number].key)
    ranks = np.argsort(in_order)[np.searchsorted(sorted(in_order), files)]
    current = np.array([run.files[number].generation for number in in_order])
    # Unless rows are lost, the order is that of the files, as it would be in a new index.
    if (generations == current[ranks]).all():
        place = both.numbers["leaf"][rows], both.numbers["offset"][rows], ranks
        order = np.lexsort(place)
        rows, was_at, counted = rows[order], was_at[order], counted[order]
    is_everything = len(rows) == len(both) and (rows == np.arange(len(both))).all()
    return counting.Change(known, both if is_everything else both.take(rows), was_at, counted)


def _priority(file: File) -> int:
    return format_of(file.path).priority


def _can_grow(file: File) -> bool:
    return format_of(file.path).can_grow
