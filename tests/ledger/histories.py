"""Random histories of a dump folder, with an independent count of what the trainer did.

The count knows only that the trainer wrote rows or resumed. Whatever else happens to the files or
to the exporter is an accident, and must change no number.
"""

import gzip
import os
import random
import shutil
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

from exporter.ingest.dump import read_dump
from exporter.queries.parameters import StepQuery
from tests.support.dumps import append, lines, sample, write, write_pt

WRITERS = ("step files", "rank files", "one log", "rank logs", "appended steps", "appended ranks")
ROTATIONS = ("renamed", "gzipped", "copied and cut")


class Killed(BaseException):
    pass


class History:
    def __init__(self, rig, seed, writer):
        self.rig, self.chance, self.writer = rig, random.Random(f"{writer}{seed}"), writer
        self.is_log, self.overwrites = "log" in writer, "files" in writer
        self.ranks = self.chance.randint(2, 3) if "rank" in writer else 1
        self.rows_of_a_rank = self.chance.choice((4, 8))
        self.numbers_by_rank = self.chance.random() < 0.5
        self.is_torch = self.overwrites and self.chance.random() < 0.3
        self.time, self.made, self.rotated = time.time() - 9e4, 0, 0
        self.late, self.diary, self.is_down = [], [], False
        self.had_late_rows, self.held = set(), {}
        # The independent count.
        self.steps, self.superseded, self.counters = {}, set(), Counter()
        self.attempt, self.next_step, self.began_at = 1, 0, 0
        self.has_deleted = self.has_dropped_a_rank = self.has_abutting_resumes = False
        self.abandoned_end, self.attempt_of = None, {}

    def play(self, events):
        weights = {
            self.write_step: 9,
            self.write_two_steps_out_of_order: 1,
            self.resume: 2,
            self.rotate: 2 * self.is_log,
            self.delete: 1,
            self.copy_over_itself: 1,
            self.go_down: 1,
            self.kill: 1,
            self.look: 5,
        }
        for event in [self.write_step] * 3 + self.chance.choices(
            [*weights], [*weights.values()], k=events
        ):
            self.diary.append(event.__name__)
            event()
        self.flush_late_rows()
        self.look()

    # What the trainer does.

    def write_step(self):
        self.put_step(self.next_step)
        self.next_step += 1

    def write_two_steps_out_of_order(self):
        self.put_step(self.next_step + 1)
        self.put_step(self.next_step)
        self.next_step += 2

    def resume(self):
        """Crashes, perhaps in the middle of a step, and redoes two steps or the last one."""
        # Undecidable, and so left out: a crash within three steps of a resume, which looks like
        # steps that come out of order, and a redone first step, which has nothing to compare with.
        if self.next_step - self.began_at < 3:
            return
        self.late.clear()
        if self.chance.random() < 0.3 and not self.overwrites:
            self.put_step(self.next_step, is_cut_short=True)
            self.next_step += 1
        first = max(self.next_step - self.chance.randint(1, 5), 1)
        # Rows that are overwritten before anyone has read them leave no trace, and unwatched
        # step files do not show where the redone steps of one attempt end and the next begin.
        if self.overwrites or (self.attempt > 1 and not self.is_log):
            self.look()
        self.diary.append(first)
        self.has_abutting_resumes |= first == self.abandoned_end
        self.abandoned_end = max(self.steps) + 1
        self.time += 60
        self.attempt, self.next_step, self.began_at = self.attempt + 1, first, first
        self.superseded |= {step for step in self.steps if step > first}
        if self.ranks > 1 and self.chance.random() < 0.2:
            self.ranks -= 1
            self.has_dropped_a_rank = True
        self.write_step()

    def put_step(self, step, is_cut_short=False):
        self.steps[step], self.attempt_of[step] = [], self.attempt
        self.superseded.discard(step)
        earlier, self.late = self.late, []
        self.time += 20
        for rank in self.chance.sample(range(self.ranks), self.ranks):
            first = 0 if self.numbers_by_rank else rank * self.rows_of_a_rank
            indices = list(range(first, first + self.rows_of_a_rank))
            if is_cut_short:
                del indices[len(indices) // 2 :]
            elif not (self.is_torch or step in self.had_late_rows) and self.chance.random() < 0.2:
                self.late.append((step, rank, [indices.pop()]))
            self.put(step, rank, indices[:1], anew=self.overwrites)
            while earlier:
                self.put(*earlier.pop())
            self.put(step, rank, indices[1:])
        # Undecidable: a late row in a slot that the redone step has not filled yet.
        self.had_late_rows |= {step for step, _, _ in self.late}
        if not self.is_down and self.chance.random() < 0.3:
            self.rig.scan()

    def flush_late_rows(self):
        while self.late:
            self.put(*self.late.pop())

    def put(self, step, rank, indices, anew=False):
        self.made += 1
        reasons = self.chance.choices("abc", k=len(indices))
        rows = [
            sample(n, reason, step=step, response=f"é{self.made}-{n}")
            for n, reason in zip(indices, reasons, strict=True)
        ]
        self.counters.update(reasons)
        self.steps[step] += [row["response"] for row in rows]
        path = self.path(step, rank)
        if self.is_torch:
            self.held[path] = rows if anew else self.held[path] + rows
            write_pt(path, self.held[path])
        else:
            (write if anew else append)(path, lines(rows))
        self.stamp(path)

    def path(self, step, rank):
        name = ("rollouts" if self.is_log else str(step)) + f"_rank{rank}" * ("rank" in self.writer)
        return self.rig.run / f"{name}.{'pt' if self.is_torch else 'jsonl'}"

    def stamp(self, path):
        self.time += 0.5
        os.utime(path, (self.time, self.time))

    # Accidents.

    def rotate(self):
        style, self.rotated = self.chance.choice(ROTATIONS), self.rotated + 1
        for rank in self.chance.sample(range(self.ranks), self.chance.randint(1, self.ranks)):
            path = self.path(0, rank)
            if not (path.exists() and path.stat().st_size):
                continue
            target = path.with_name(f"{path.name}.{self.rotated}")
            if style == "copied and cut":
                self.stamp(shutil.copy(path, target))
                if not self.is_down and self.chance.random() < 0.5:
                    self.rig.scan()
                self.stamp(write(path, b""))
            elif style == "gzipped":
                packed = write(
                    target.with_name(f"{target.name}.gz"), gzip.compress(path.read_bytes())
                )
                shutil.copystat(path, packed)
                path.unlink()
            else:
                path.rename(target)
            self.diary.append((style, rank))

    def delete(self):
        """A cleaner takes away the oldest dump, some time after it was read."""
        self.look()
        if self.is_log:
            old = sorted(self.rig.run.glob("*.jsonl.*"), key=os.path.getmtime)[:-1]
        else:
            old = [self.path(step, 0) for step in range(self.next_step - 2)]
        if path := next(filter(os.path.exists, old), None):
            self.has_deleted = True
            path.unlink()

    def copy_over_itself(self):
        """An interrupted copy, which keeps the file's time in the end."""
        self.look()
        path = max(self.rig.run.iterdir(), key=lambda _: self.chance.random())
        whole, status = path.read_bytes(), path.stat()
        self.stamp(write(path, whole[: int(self.chance.random() * len(whole))]))
        self.chance.choice((self.rig.scan, self.rig.settle))()
        os.utime(write(path, whole), ns=(status.st_atime_ns, status.st_mtime_ns))
        self.look()

    def go_down(self):
        self.rig.stop()
        self.is_down = True

    def kill(self):
        """In the middle of its work: after some files, and before their steps are complete."""
        if not self.is_down:
            self.reads_left, self.rig.read = self.chance.randint(0, 3), self.read_or_die
            with suppress(Killed):
                self.rig.scan()
            self.rig.read = read_dump
            self.rig.stop()

    def read_or_die(self, job):
        self.reads_left -= 1
        if self.reads_left < 0:
            raise Killed
        return read_dump(job)

    # What must hold.

    def look(self):
        self.is_down = False
        self.rig.settle()
        (run,) = self.rig.service.snapshots.runs.values()
        assert self.shown(self.rig) == self.expected(), self.diary
        assert run.attempt == self.attempt, self.diary
        assert run.splits["train"].counters["stop_reason"] == self.counters, self.diary

    @property
    def is_still_shown(self):
        """One overwritten step may have been touched, and a dropped rank's files look current."""
        is_vague = self.next_step - self.began_at < 2 or self.has_dropped_a_rank
        # So few files with the remains of so many attempts are in no order, as those of a copy are.
        attempts = [attempt for _, attempt in sorted(self.attempt_of.items())]
        is_vague |= sum(lower > higher for lower, higher in pairwise(attempts)) > 2
        if not self.overwrites:
            # A take under a later one has no time, so those of three resumes fit several histories.
            is_vague = not self.is_log and (self.has_abutting_resumes or self.attempt > 3)
        return not (self.has_deleted or is_vague)

    def expected(self):
        return {n: (sorted(texts), n in self.superseded) for n, texts in self.steps.items()}

    @staticmethod
    def shown(rig):
        opened = (
            rig.context.step(StepQuery("run", step=s.step))
            for s in rig.context.steps("run", "train")
        )
        return {
            step.record.step: (sorted(step.samples.table.previews), step.record.superseded)
            for step in opened
        }
