"""Files the rows of a slice under their steps."""

import logging

import numpy as np

from exporter.errors import Unreadable
from exporter.index.records import File, Part
from exporter.reading.job import MOST_SAMPLES, TOO_MANY_SAMPLES, Batch, Segment
from exporter.runs import sources
from exporter.runs.run import Run
from exporter.samples.table import MISSING

log = logging.getLogger(__name__)


class Arrival:
    """`now` is when the rows were first seen, and `scan` the scan that saw them."""

    def __init__(self, run: Run, file: File, piece: Batch, scan: int, now: float) -> None:
        self._run, self._file, self._piece = run, file, piece
        self._scan, self._now = scan, now
        self._segments: dict[int, tuple[Part, list[Segment]]] = {}
        self._indices: dict[int, set[int]] = {}

    def apply(self) -> None:
        if self._piece.from_start:
            self._file.generation += 1
            self._file.last_steps = {}
            for part in [p for p in self._run.waiting.values() if p.file == self._file.id]:
                self._run.drop(part)
        for segment in self._piece.segments:
            part = self._part_for(segment)
            self._segments.setdefault(part.id, (part, []))[1].append(segment)
            self._file.last_steps[segment.split] = segment.step
            self._file.last_split = segment.split
        for part, segments in self._segments.values():
            if part.state != "beaten":
                self._append(part, segments)

    def _part_for(self, segment: Segment) -> Part:
        file = self._file
        here = self._run.parts.get((segment.split, segment.step), [])
        mine = [part for part in here if (part.file, part.generation) == (file.id, file.generation)]
        if not mine:
            return self._new_part(segment, take=0)
        last = mine[-1]
        if not last.closed and self._starts_over(last, segment):
            log.info("%s: %s step %d starts over", file.path, segment.split, segment.step)
            self._close_from(segment)
        return self._new_part(segment, last.take + 1) if last.closed else last

    def _starts_over(self, part: Part, segment: Segment) -> bool:
        """Steps of an asynchronous trainer overlap too, but then the late rows are new samples."""
        if part.state == "beaten":
            return False
        file, indices = self._file, self._piece.table.numbers["index"]
        before = (file.last_steps.get(split, -1) for split in (segment.split, file.last_split))
        returns = (
            max(before) > segment.step if segment.split == "eval" else next(before) > segment.step
        )
        earlier = self._segments.get(part.id, (part, []))[1]
        if returns and part.left_at is None:
            part.left_at = part.count + sum(each.stop - each.start for each in earlier)
        if part.left_at is None:
            return False
        if indices[segment.start] == MISSING:
            return returns
        if part.id not in self._indices:
            stored = self._run.index.rows(part).numbers["index"]
            known = np.concatenate([stored, *(indices[each.start : each.stop] for each in earlier)])
            self._indices[part.id] = set(known[: part.left_at].tolist())
        returning = indices[segment.start : segment.stop].tolist()
        return 2 * sum(index in self._indices[part.id] for index in returning) >= len(returning)

    def _close_from(self, segment: Segment) -> None:
        for (split, step), parts in self._run.parts.items():
            if step >= segment.step and segment.split in ("train", split):
                for part in parts:
                    if part.file == self._file.id and not part.closed:
                        part.closed = True
                        self._run.index.save(part)

    def _new_part(self, segment: Segment, take: int) -> Part:
        run, file = self._run, self._file
        part = Part(
            id=run.index.new_id(Part),
            file=file.id,
            generation=file.generation,
            split=segment.split,
            step=segment.step,
            settings=file.settings,
            take=take,
            refresh=file.refreshing,
            scan=self._scan,
        )
        for old in [p for p in run.parts_at(part) if p.file == file.id and p.state == "beaten"]:
            run.drop(old)
        run.add_part(part)
        run.index.save(part)
        if (live := sources.incumbent(run, part)) is None:
            if not sources.awaits_torch(run, file):
                sources.go_live(run, part)
        elif sources.is_beaten(file, holder := run.files[live.file]):
            run.set_state(part, "beaten")
            if file.is_torch == holder.is_torch and file.note is None:
                file.note = sources.describe_rivalry(part, file, holder)
        return part

    def _append(self, part: Part, segments: list[Segment]) -> None:
        table = self._piece.table
        if len(segments) == 1:
            rows = table.take(slice(segments[0].start, segments[0].stop))
        else:
            rows = table.take(np.concatenate([np.arange(s.start, s.stop) for s in segments]))
        if part.count + len(rows) > MOST_SAMPLES:
            raise Unreadable(TOO_MANY_SAMPLES)
        self._run.index.append_rows(part, rows)

        mtime_ns = self._piece.signature.mtime_ns
        position = int(rows.numbers["offset"][-1]) if self._file.has_many_steps else 0
        part.stamp = (self._scan, mtime_ns, position)
        part.gained_at = self._now
        part.dumped_at = min(mtime_ns / 1e9, self._now)
        self._run.note_gain(part)
        if part.state == "live":
            self._run.mark_stale(self._run.steps[part.split][part.step])
