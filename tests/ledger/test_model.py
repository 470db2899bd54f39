"""Random histories of a dump folder, against a model that is too simple to be wrong.

The model knows what the trainer did: it wrote rows, or it resumed. Everything else that happens to
the files is an accident, and must change no number.
"""

import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from exporter.errors import Gone
from exporter.queries import transcript
from exporter.queries.parameters import NotFound, TextQuery
from tests.support.dumps import append, lines, sample, write, write_pt
from tests.support.rig import Rig

ROWS = 4
PICK = st.integers(0, 11)


class DumpFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.rig = Rig(self.folder)
        self.run = self.rig.run
        self.files = {}
        """By name, the rows that each file should hold."""
        self.steps, self.superseded, self.counters = {}, set(), Counter()
        self.attempt, self.next_step, self.made, self.links = 1, 0, 0, {}

    @initialize(kind=st.sampled_from(["jsonl", "pt", "log"]), ranks=st.integers(1, 3))
    def begin(self, kind, ranks):
        self.kind, self.ranks = kind, ranks
        for _ in range(2):
            self.write_step()
        self.settle(restart=False)

    def teardown(self):
        try:
            if self.steps:
                self.settle(restart=False)
        finally:
            self.rig.stop()
            shutil.rmtree(self.folder)

    # What the trainer does.

    @rule()
    def write_step(self):
        self.put_step(self.next_step)
        self.next_step += 1

    @rule(reversed_ranks=st.booleans())
    def write_two_steps_out_of_order(self, reversed_ranks):
        for step in (self.next_step + 1, self.next_step):
            self.put_step(step, reversed_ranks)
        self.next_step += 2

    @rule(pick=PICK)
    def write_a_straggler(self, pick):
        step = self.next_step - 1 - pick % 2
        if step in self.steps and (self.kind == "log" or self.name(step, 0) in self.files):
            rows = self.fresh(step, [100 + self.made])
            self.steps[step] += rows
            self.add(self.name(step, 0), rows)

    @rule(back=st.integers(1, 3), ranks=st.integers(1, 3), watched=st.booleans())
    def resume(self, back, ranks, watched):
        self.settle(restart=False)
        first = self.next_step - back
        # Step 0 has no step before it to show that repeated indices are unusual.
        if first < 1 or (self.attempt > 1 and first <= self.resumed_at + 1):
            return
        if not watched:
            self.rig.stop()
        self.attempt, self.resumed_at, self.ranks = self.attempt + 1, first, min(ranks, self.ranks)
        self.superseded |= {step for step in self.steps if step > first}
        self.next_step = first
        self.write_step()
        self.settle(restart=False)

    def put_step(self, step, reversed_ranks=False):
        self.steps[step] = []
        self.superseded.discard(step)
        for rank in range(self.ranks)[:: -1 if reversed_ranks else 1]:
            rows = self.fresh(step, range(rank * ROWS, (rank + 1) * ROWS))
            self.steps[step] += rows
            if self.kind != "log":
                self.files.pop(self.name(step, rank), None)
            self.add(self.name(step, rank), rows)

    def name(self, step, rank):
        return f"log_rank{rank}.jsonl" if self.kind == "log" else f"{step}_rank{rank}.{self.kind}"

    def fresh(self, step, indices):
        self.made += 1
        rows = [
            sample(n, "abc"[(n + self.made) % 3], step=step, response=f"é{self.made}-{n}")
            for n in indices
        ]
        self.counters.update(row["metadata"]["stop_reason"] for row in rows)
        return rows

    def add(self, name, rows):
        known = self.files.get(name)
        self.files[name] = (known or []) + rows
        if known is None or self.kind == "pt":
            self.put(name, self.files[name])
        else:
            append(self.run / name, lines(rows))

    def put(self, name, rows):
        if self.kind == "pt":
            write_pt(self.run / name, rows)
        else:
            write(self.run / name, lines(rows))

    # Accidents.

    def some_file(self, pick):
        self.settle(restart=False)
        names = sorted(name for name, rows in self.files.items() if rows)
        return names[pick % len(names)] if names else None

    @rule(pick=PICK, kept=st.floats(0, 1), waits=st.booleans())
    def cut_short_and_restore(self, pick, kept, waits):
        if name := self.some_file(pick):
            whole = (self.run / name).read_bytes()
            write(self.run / name, whole[: int(kept * len(whole))])
            self.rig.settle() if waits else self.rig.scan()
            self.every_link_opens_its_own_sample_or_none()
            write(self.run / name, whole)

    @precondition(lambda self: self.kind != "pt")
    @rule(pick=PICK, start=PICK, length=st.integers(1, 3))
    def trim(self, pick, start, length):
        if (name := self.some_file(pick)) and len(rows := self.files[name]) > length:
            start %= len(rows) - length + 1
            self.files[name] = rows[:start] + rows[start + length :]
            self.put(name, self.files[name])

    @precondition(lambda self: self.kind == "log")
    @rule(rank=st.integers(0, 2), by_copy=st.booleans())
    def rotate(self, rank, by_copy):
        if self.files.get(name := self.name(0, rank)):
            self.made += 1
            rotated = f"{name}.{self.made}"
            self.files[rotated], self.files[name] = self.files[name], []
            (shutil.copy2 if by_copy else os.rename)(self.run / name, self.run / rotated)
            self.put(name, [])

    @precondition(lambda self: self.kind != "log")
    @rule(pick=PICK)
    def reorder_rows(self, pick):
        if name := self.some_file(pick):
            self.files[name].reverse()
            self.put(name, self.files[name])

    @rule(pick=PICK)
    def touch(self, pick):
        if name := self.some_file(pick):
            os.utime(self.run / name)

    @precondition(lambda self: self.kind != "log")
    @rule(pick=PICK)
    def delete_an_old_dump(self, pick):
        name = self.some_file(pick)
        if name and self.files[name][0]["step"] < self.next_step - 1:
            del self.files[name]
            (self.run / name).unlink()

    @rule(leaves_link=st.booleans())
    def move(self, leaves_link):
        self.settle(restart=False)
        self.made += 1
        old, self.run = self.run, self.rig.dumps / f"moved{self.made}"
        old.rename(self.run)
        if leaves_link:
            old.symlink_to(self.run)
        self.settle(restart=False)

    @rule()
    def stop(self):
        self.rig.stop()

    # What must hold.

    @rule(restart=st.booleans())
    def settle(self, restart):
        rig = self.rig
        if restart:
            rig.scan().stop()
        rig.settle()
        (run,) = rig.service.snapshots.runs.values()
        assert (run.name, run.attempt) == ("run", self.attempt)
        assert run.splits["train"].counters["stop_reason"] == self.counters
        shown = {s.step: (s.samples, s.superseded) for s in rig.context.steps("run", "train")}
        assert shown == {n: (len(rows), n in self.superseded) for n, rows in self.steps.items()}
        on_disk = {row["response"] for rows in self.files.values() for row in rows}
        for step in (max(self.steps), self.made % len(self.steps)):
            row = self.steps[step][-1]
            if row["response"] in on_disk:
                found = self.open(TextQuery("run", step=step, sample_index=row["index"]))
                assert found.response == row["response"]
                self.links[step, row["index"], found.revision, found.id] = row["response"]

    def open(self, asked):
        return transcript.sample(self.rig.context, asked).rows[0]

    @invariant()
    def every_link_opens_its_own_sample_or_none(self):
        if not self.rig.service:
            return
        for (step, index, revision, sample_id), response in self.links.items():
            link = TextQuery("run", step=step, sample_index=index, revision=revision, id=sample_id)
            try:
                assert self.open(link).response == response
            except (Gone, NotFound) as error:
                assert isinstance(error, Gone)  # noqa: PT017


TestDumpFolder = DumpFolder.TestCase
TestDumpFolder.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 25)),
    stateful_step_count=15,
    # Shrinking a history takes minutes, and these are short.
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
