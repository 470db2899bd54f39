"""Gives samples the values that reading their dump cannot: newest step first, apart from ingest.

They come from a function of the user's, or from the train dumps, which are written later.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from exporter.errors import DumpError, UsageError
from exporter.formats.format import Progress
from exporter.ingest.pool import WorkerCrashed, WorkerPool
from exporter.ledger import filled
from exporter.ledger.records import Filled, Step
from exporter.ledger.run import Run
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import open_if_kept
from exporter.queries.scan import episodes_of
from exporter.queries.search import exported
from exporter.signals import functions
from exporter.signals.functions import Fault
from exporter.signals.own import column_of
from exporter.signals.signal import Signal
from exporter.transcripts.content import Wanted, read_sample
from exporter.transcripts.train_dumps import train_dumps_beside
from exporter.transcripts.trajectory import Episode

log = logging.getLogger(__name__)

IMPORT_SECONDS = 120
NAP_SECONDS, TRAIN_DUMP_SECONDS = 1, 10
# After so many steps in a row without a value, older steps wait until a new one gives some.
MOST_FAILURES = 3
AWAITED_STEPS = 2
# Judging starts over from the lowest step that changed, so it hears of older ones all at once.
NEAR_STEPS = 100


def is_due(step: Step, signal: Signal) -> bool:
    done = step.filled.get(signal.name)
    is_done = done is not None and done.state == _state(step, signal)
    return step.settled and bool(step.samples) and not (step.dropped or is_done)


def _state(step: Step, signal: Signal) -> str:
    assert signal.fill
    return f"{signal.fill.definition} {signal.fill.samples} {step.revision} {step.samples}"


def check_function(signal: Signal) -> None:
    """Raises a UsageError if the signal has a function that cannot be imported."""
    if not (signal.fill and (function := signal.fill.function)):
        return
    try:
        with closing(WorkerPool(IMPORT_SECONDS, 1)) as pool:
            (fault,) = pool.stream(functions.call, function, [])
    except (TimeoutError, WorkerCrashed) as error:
        fault = Fault(str(error).replace("reading", "importing it"))
    if fault:
        raise UsageError(f"the signal `{signal.name}` cannot use {function}: {fault}")


class Filler:
    """Of one signal, so that a function which hangs holds up no other."""

    def __init__(self, context: QueryContext, signal: Signal) -> None:
        assert signal.fill
        self._context, self._signal, self._fill = context, signal, signal.fill
        self._pool = WorkerPool(self._fill.timeout, 1)
        self._stopping = threading.Event()
        self._failures: dict[int, int] = {}
        self._retry_at: dict[int, float] = {}
        self._lowest_untold: dict[tuple[int, str], Step] = {}
        self._seen: dict[int, object] = {}
        self._backlog: dict[int, list[Step]] = {}

    def start(self) -> None:
        threading.Thread(target=self._work, name=f"fill {self._signal.name}", daemon=True).start()

    def close(self) -> None:
        self._stopping.set()
        self._pool.close()

    def turn(self) -> bool:
        """Fills one step of each run, and says whether there was any."""
        catalog = self._context.catalog
        with catalog.lock:
            views = self._context.snapshots.runs
            due = [
                (run, self._next(run)) for run in catalog.runs.values() if run.record.id in views
            ]
        for run, step in due:
            if step:
                self._fill_step(run, step)
            else:
                self._tell_of_old_steps(run)
        return any(step for _, step in due)

    def _work(self) -> None:
        last_fault = None
        while not self._stopping.is_set():
            try:
                more = self.turn()
            except Exception as error:
                if repr(error) != last_fault and not self._stopping.is_set():
                    log.warning("the signal %s is not filled in: %r", self._signal.name, error)
                more, last_fault = False, repr(error)
            self._stopping.wait(0 if more else NAP_SECONDS)

    def _next(self, run: Run) -> Step | None:
        own, now = run.record.id, self._context.catalog.clock()
        is_function = self._fill.function is not None
        if not (is_function or self._context.layouts.named(run.record.layout).has_companions):
            return None
        splits = [run.current_steps("train"), run.current_steps("eval") if is_function else ()]

        def is_wanted(step: Step) -> bool:
            return is_due(step, self._signal) and self._retry_at.get(step.id, 0) <= now

        newest = (step for steps in splits for step in reversed(steps[-AWAITED_STEPS - 1 :]))
        if step := next(filter(is_wanted, newest), None):
            return step
        if self._failures.get(own, 0) >= MOST_FAILURES:
            return None
        backlog, view = self._backlog.setdefault(own, []), self._context.snapshots.runs[own]
        if not backlog and self._seen.get(own) is not view:
            self._seen[own] = view
            backlog += sorted(filter(is_wanted, (*splits[0], *splits[1])), key=lambda s: s.step)
        while backlog and not is_wanted(backlog[-1]):
            backlog.pop()
        return backlog.pop() if backlog else None

    def _fill_step(self, run: Run, step: Step) -> None:
        name, own, catalog = self._signal.name, run.record.id, self._context.catalog
        self._retry_at[step.id] = catalog.clock() + TRAIN_DUMP_SECONDS
        opened = open_if_kept(self._context, run.record.name, step.split, step.step)
        if opened is None:
            return
        # Hashes are as good as chance, and choose the same samples every time.
        table = opened.samples.table
        asked = filled.was_asked(table, name, self._fill.definition)
        by_chance = np.argsort(table.numbers["digest"], kind="stable")
        chosen = np.sort(by_chance[~asked[by_chance]][: max(self._fill.samples - asked.sum(), 0)])
        ask = self._ask_function if self._fill.function else self._ask_train_dumps
        answers = ask(opened, chosen.tolist())
        faults = [each for each in answers.values() if isinstance(each, Fault)]
        if self._fill.function is None and len(answers) < len(chosen):
            if any(step is each for each in run.current_steps("train")[-AWAITED_STEPS:]):
                return
            if not answers:
                self._failures[own] = self._failures.get(own, 0) + 1
                self._retry_at[step.id] = float("inf")
                return
        if len(chosen) and not answers and not all(map(run.is_lost, step.sources)):
            return  # Its dumps cannot be read for the moment.
        if answers:
            has_failed = len(faults) == len(answers)
            self._failures[own] = self._failures.get(own, 0) + 1 if has_failed else 0
        if faults and self._failures[own] <= 1:
            log.warning("the signal %s failed at step %d: %s", name, step.step, faults[0])
        if not self._stopping.is_set():
            self._store(opened, answers, faults[0].cause if faults else None)
        del self._retry_at[step.id]

    def _ask_function(self, step: OpenStep, rows: list[int]) -> dict[int, Any]:
        lines, answers = exported(self._context, step, rows), list[Any]()
        try:
            calls = self._pool.stream(functions.call, self._fill.function, list(lines.values()))
            with closing(calls):
                if (fault := next(calls)) is None:
                    for answer in calls:
                        answers.append(answer)
        except TimeoutError:
            fault = Fault(f"it gave no answer in {self._fill.timeout:g} s")
        except WorkerCrashed as error:
            fault = Fault(str(error))
        return dict(zip(lines, answers + [fault] * (len(lines) - len(answers)), strict=True))

    def _ask_train_dumps(self, step: OpenStep, rows: list[int]) -> dict[int, Any]:
        if not rows or not train_dumps_beside(step.leaf(rows[0]).path, step.record.step):
            return {}
        episodes = [episodes_of(step, [row])[0] for row in rows]
        gaps = self._pool.stream(_of_train_rows, self._fill.train_value, episodes)
        return {row: gap for row, gap in zip(rows, gaps, strict=True) if gap is not None}

    def _store(self, opened: OpenStep, answers: dict[int, Any], fault: str | None) -> None:
        """The step may have changed meanwhile, so its samples are found again by their content."""
        catalog, was = self._context.catalog, opened.record
        name, definition = self._signal.name, self._fill.definition
        with catalog.change():
            run = catalog.runs[was.run]
            if (step := run.steps[was.split].get(was.step)) is None or step.dropped:
                return
            samples = run.samples(step)
            values = filled.known_values(samples.table, name, definition)
            is_same = (step.revision, step.samples) == (was.revision, was.samples)
            for row, answer in answers.items():
                rows = [row] if is_same else samples.rows_with_id(opened.samples.id_of(row))
                values |= dict.fromkeys(map(int, rows), None if type(answer) is Fault else answer)
            kind = None if self._signal.takes_any_kind else self._signal.kind
            column = column_of([values.get(row) for row in range(len(samples))], kind)
            filled.store(run, step, samples.table, name, column, dict.fromkeys(values, definition))
            step.filled = step.filled | {name: Filled(_state(was, self._signal), fault)}
            if step.step >= run.known_steps(step.split)[-NEAR_STEPS:][0].step:
                run.save(step)
            else:
                run.index.save(step)
                key = was.run, was.split
                lowest = self._lowest_untold.get(key, step)
                self._lowest_untold[key] = min(lowest, step, key=lambda each: each.step)

    def _tell_of_old_steps(self, run: Run) -> None:
        for key in [key for key in self._lowest_untold if key[0] == run.record.id]:
            lowest = self._lowest_untold.pop(key)
            with self._context.catalog.change():
                if step := run.steps[lowest.split].get(lowest.step):
                    run.save(step)


def _of_train_rows(value: str, episodes: list[Episode], progress: Progress) -> Iterator[Any]:
    """Runs in a worker."""
    for episode in episodes:
        try:
            (reading,) = read_sample(episode, Wanted(conversation=False), progress)
        except (DumpError, OSError):
            yield None
        else:
            yield getattr(reading.train, value)
