"""Says when parts may join their step, and when a step has settled. Only this looks at a clock."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from exporter.config import Config
from exporter.errors import Unreadable
from exporter.formats.registry import format_of
from exporter.ledger import counting
from exporter.ledger.admitting import Admitter, priority_of
from exporter.ledger.batch import EVERYTHING, MOST_SAMPLES, TOO_MANY_SAMPLES, Piece
from exporter.ledger.pieces import loose_rows
from exporter.ledger.records import File, Part, Stamp, Step
from exporter.ledger.run import Address, Run
from exporter.signals.table import NO_SAMPLES
from exporter.trainers.places import SPLITS

# A rewrite is awaited until it is whole, but rows that never stop coming must show some time.
LONGEST_WAIT_IN_SETTLES = 6


class ScanState(NamedTuple):
    """How much of what was on disk at the time `at` is in the index."""

    at: float
    is_read: Callable[[File], bool]
    unread_since: float = math.inf
    """When the oldest change that is still to be read was found."""
    final: bool = False
    """No more rows will come."""


def add_part(run: Run, file: File, piece: Piece, stamp: Stamp, now: float) -> Part:
    part = Part(
        id=run.index.new_id(Part),
        run=run.record.id,
        file=file.id,
        generation=file.generation,
        split=piece.split,
        step=piece.step,
        count=piece.rows,
        stamp=stamp._replace(offset=piece.end) if file.is_log else stamp,
        read_at=now,
        written_at=file.written_at,
        known_to=file.known_to,
    )
    run.index.add_part(part, piece.packed)
    run.add_part(part)
    # The check costs as much as the step has files, and a short file cannot exceed the limit.
    if max(piece.end, piece.rows) > MOST_SAMPLES:
        step, own = run.steps[piece.split].get(piece.step), (file.id, file.generation)
        held = (
            s.rows for s in (step.sources if step and not file.known_to else ()) if s[:2] == own
        )
        waiting = (p.count for p in run.waiting[piece.split, piece.step] if p.file == file.id)
        if sum(held) + sum(waiting) > MOST_SAMPLES:
            raise Unreadable(TOO_MANY_SAMPLES)
    return part


def withdraw(run: Run, file: File, now: float, known_to: int = EVERYTHING) -> bool:
    """Has the file's rows withdrawn, unless its waiting parts bring them again. True if it has any.

    Rows that a log has lost stay, since they cannot be read again.
    """
    assert file.origin
    own, number = {(p.split, p.step) for p in run.parts_of(file)}, file.origin.step
    steps = (by[number] for by in run.steps.values() if number in by)
    found = False
    for step in run.all_steps() if number is None else steps:
        generations = {source.generation for source in step.sources if source.file == file.id}
        if number is None:
            generations &= {file.generation}
        elif not step.sources and step.split == (file.origin.split or "train"):
            generations = {file.generation}
        found |= bool(generations)
        for generation in () if (step.split, step.step) in own else generations:
            piece = Piece(step.split, step.step, 0, 0, loose_rows(NO_SAMPLES))
            part = add_part(run, file, piece, Stamp(), now)
            part.generation, part.known_to, part.only_withdraws = generation, known_to, True
    return found


def discard_parts(run: Run, file: File) -> list[Part]:
    parts = [part for part in run.parts_of(file) if not part.only_withdraws]
    for part in parts:
        run.drop_parts((part.split, part.step), [part])
    return parts


class Gatekeeper:
    """Admits the parts that are ready, and settles the steps that are complete."""

    def __init__(self, config: Config) -> None:
        self._settle, self.admitter = config.settle, Admitter(config)

    def admit_if_new(self, run: Run, address: Address, scan: ScanState) -> None:
        """While files are being read, which spares most parts being stored."""
        is_new = address in run.waiting and not run.recorded(address)
        if is_new and self._is_ready(run, address, scan._replace(final=False)):
            self.admitter.admit(run, address, may_overwrite=False)
            if (step := run.recorded(address)) and not step.settled:
                self._settle_if_complete(run, step, scan)

    def advance(self, run: Run, scan: ScanState, until: float) -> bool:
        """Does what is due, or stops at the monotonic time `until`. True if it stopped."""
        put_off = {address for address in run.waiting if _can_be_put_off(run, address, scan)}
        has_stopped = False
        due = run.waiting.keys() - put_off
        for address in sorted(due, key=lambda each: (_is_only_reread(run, each), each[1])):
            if has_stopped := time.monotonic() > until:
                break
            if not self._is_ready(run, address, scan):
                continue
            is_whole = scan.final or self._is_whole(run, address, scan)
            is_due = is_whole or address not in run.awaited_rewrites
            if is_due and not self.admitter.admit(run, address, is_whole):
                run.awaited_rewrites.add(address)
        self.admitter.rederive(run)
        for step in list(run.unsettled.values()):
            address = step.split, step.step
            if address not in put_off and not (has_stopped and address in run.waiting):
                self._settle_if_complete(run, step, scan)
        return has_stopped

    def _settle_if_complete(self, run: Run, step: Step, scan: ScanState) -> None:
        is_over = scan.at - step.gained_at >= self._settle
        is_over = is_over or run.is_overtaken(step.split, step.step, step.stamp)
        files = (run.files[source.file] for source in step.sources)
        if scan.final or not step.can_grow or (is_over and all(map(scan.is_read, files))):
            counting.settle(run, step)

    def _is_ready(self, run: Run, address: Address, scan: ScanState) -> bool:
        """Whether the parts may join their step at all."""
        parts, step = run.waiting[address], run.recorded(address)
        files = [run.files[part.file] for part in parts]
        if not all(file.root for file in files):
            return False
        if any(file.half_read for file in files):
            # A log that is being read is like one that is being written.
            are_new = step is None and all(p.is_sound and not p.known_to for p in parts)
            is_passed = files[-1].is_log and run.is_overtaken(*address, parts[-1].stamp)
            if not (are_new and is_passed):
                return False
        has_all = min(part.stamp.found_at for part in parts) < scan.unread_since
        if step:
            # Rows that a file has lost may be in another one that the same scan has found.
            return has_all or not any(map(run.is_lost, step.sources))
        if scan.final or max(priority_of(run, part) for part in parts) >= run.record.priority:
            return True
        # In a run with .pt dumps, a JSONL waits for its .pt or for a later step.
        later = (steps[-1].step for split in SPLITS if (steps := run.current_steps(split)))
        return has_all and any(n > address[1] for n in (*later, *(n for _, n in run.waiting)))

    def _is_whole(self, run: Run, address: Address, scan: ScanState) -> bool:
        """Whether all rows of a rewrite have come."""
        parts = run.waiting[address]
        files = [run.files[part.file] for part in parts]
        if not (run.record.splits_steps or any(format_of(file.path).can_grow for file in files)):
            return True
        stamp = max(part.stamp for part in parts)
        if max(priority_of(run, part) for part in parts) < run.record.priority:
            return any(run.is_overtaken(split, address[1], stamp) for split in SPLITS)
        times = [part.read_at for part in parts]
        return scan.at - min(times) >= LONGEST_WAIT_IN_SETTLES * self._settle or (
            all(map(scan.is_read, files))
            and (scan.at - max(times) >= self._settle or run.is_overtaken(*address, stamp))
        )


def has_new_rows_waiting(run: Run) -> bool:
    return not all(_is_only_reread(run, address) for address in run.waiting)


def _is_only_reread(run: Run, address: Address) -> bool:
    """Nothing waits for old rows that are read in a new way."""
    return all(part.known_to for part in run.waiting[address])


def _can_be_put_off(run: Run, address: Address, scan: ScanState) -> bool:
    """Admitting costs as much as the whole step, so in a backlog it waits for as much again."""
    step, parts = run.recorded(address), run.waiting[address]
    is_gaining = not scan.final and parts[-1].read_at >= scan.at and scan.unread_since < math.inf
    return bool(is_gaining and step and sum(part.count for part in parts) < step.samples)
