"""Random histories of a dump folder, against a model that is too simple to be wrong."""

import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.support.dumps import append, lines, sample, write_jsonl, write_pt
from tests.support.rig import Rig

STEPS = st.integers(0, 5)
SIZES = st.integers(1, 3)


class Model:
    """Sees the folder only when told that it has settled."""

    def __init__(self):
        self.steps, self.revisions = {}, {}
        self.superseded, self.counters, self.attempt = set(), Counter(), 1

    def observe(self, on_disk):
        lowest_rewrite = None
        for step in sorted(on_disk.keys() & self.steps.keys()):
            old, new = self.steps[step], on_disk[step]
            if new[: len(old)] == old:
                self._take(step, new, new[len(old) :])
                continue
            if step not in self.superseded:
                self.attempt += 1
                self.superseded |= {higher for higher in self.steps if higher > step}
            lowest_rewrite = step if lowest_rewrite is None else lowest_rewrite
            self.superseded.discard(step)
            self.revisions[step] += 1
            self._take(step, new, new)
        old_attempt = (
            set() if lowest_rewrite is None else {s for s in self.superseded if s > lowest_rewrite}
        )
        for step in on_disk.keys() - self.steps.keys():
            self.revisions[step] = 1
            self._take(step, on_disk[step], on_disk[step])
            if any(lower < step for lower in old_attempt):
                self.superseded.add(step)

    def _take(self, step, rows, new_work):
        self.steps[step] = list(rows)
        self.counters.update(row["metadata"]["stop_reason"] for row in new_work)


class DumpFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.rig, self.model = Rig(self.folder), Model()
        self.disk, self.torn, self.made = {}, {}, 0

    @initialize(extension=st.sampled_from(["jsonl", "pt"]))
    def choose(self, extension):
        self.extension = extension

    def teardown(self):
        try:
            self.settle(restart=False)
        finally:
            self.rig.stop()
            shutil.rmtree(self.folder)

    def path(self, step):
        return self.rig.run / f"{step}.{self.extension}"

    def fresh(self, size):
        self.made += size
        return [
            sample(n, "abc"[n % 3], response=f"é{n}") for n in range(self.made - size, self.made)
        ]

    def put(self, step, rows):
        self.disk[step] = rows
        self.torn.pop(step, None)
        (write_pt if self.extension == "pt" else write_jsonl)(self.path(step), rows)

    @rule(step=STEPS, size=SIZES)
    def grow(self, step, size):
        if self.extension == "pt" or step not in self.disk:
            self.put(step, self.disk.get(step, []) + self.fresh(size))
        else:
            rows = self.torn.pop(step, []) + self.fresh(size)
            whole = lines(self.disk[step] + rows)
            append(self.path(step), whole[self.path(step).stat().st_size :])
            self.disk[step] = self.disk[step] + rows

    @precondition(lambda self: self.extension == "jsonl")
    @rule(step=STEPS, length=st.integers(1, 100))
    def tear(self, step, length):
        if self.disk.get(step) and step not in self.torn:
            self.torn[step] = self.fresh(1)
            append(self.path(step), lines(self.torn[step])[:length])

    @rule(step=STEPS, kept=SIZES)
    def truncate(self, step, kept):
        if step in self.disk:
            self.put(step, self.disk[step][:kept])

    @rule(step=STEPS, size=SIZES)
    def rewrite(self, step, size):
        self.put(step, self.fresh(size))

    @rule(first=STEPS, length=SIZES)
    def resume(self, first, length):
        for step in range(first, first + length):
            self.put(step, self.fresh(2))

    @rule(step=STEPS)
    def touch(self, step):
        if step in self.disk:
            os.utime(self.path(step))

    @rule(step=STEPS)
    def delete(self, step):
        if self.disk.pop(step, None) is not None:
            self.torn.pop(step, None)
            self.path(step).unlink()

    @rule()
    def stop(self):
        self.rig.stop()

    @rule(restart=st.booleans())
    def settle(self, restart):
        rig, model = self.rig, self.model
        if restart:
            rig.scan().stop()
        rig.settle()
        model.observe(self.disk)
        if not model.steps:
            return
        assert rig.counters() == model.counters
        assert rig.metric("rollout_attempt") == model.attempt
        shown = {n: (s["samples"], s["revision"], s["superseded"]) for n, s in rig.steps().items()}
        assert shown == {
            n: (len(r), model.revisions[n], n in model.superseded) for n, r in model.steps.items()
        }
        for step, rows in self.disk.items():
            text = rig.rows("sample", step=step, sample_index=rows[-1]["index"])
            assert text[0]["response"] == rows[-1]["response"]


TestDumpFolder = DumpFolder.TestCase
TestDumpFolder.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 40)), stateful_step_count=40
)
