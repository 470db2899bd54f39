"""Each task's numbers in each step, kept in blocks so that a long run is decoded only once."""

import threading
import time
from collections.abc import Container, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exporter.ledger.records import Step
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import Mask, open_if_kept
from exporter.queries.leads import Floats
from exporter.queries.parameters import StepsQuery, step_range
from exporter.queries.runs import normal_endings
from exporter.signals.step import UNKNOWN, StepSamples

BLOCK_STEPS = 50
READING_SECONDS = 8.0
MOST_VISITS, MOST_TASKS = 1_000_000, 300_000

COUNTS = ("samples", "scored", "ended", "abnormal", "failed")
VISIT = np.dtype(
    [("task", "i4"), ("step", "i8"), *((name, "i4") for name in COUNTS)]
    + [(name, "f8") for name in ("reward", "lowest", "highest")]
)
"""One task in one step. `failed` counts the samples that are unscored or in error."""
Visits = NDArray[np.void]
Task = tuple[str | None, str]
"""Two datasets may use one task id, so a task is known by both."""


class Visited(NamedTuple):
    """The visits of a range, in the order of their steps."""

    visits: Visits
    tasks: list[Task]
    """By the code that a visit has."""
    from_step: int | None = None
    to_step: int | None = None
    complete: bool = True
    is_reading: bool = False
    """The time ran out, and asking again gets further."""


class _Known:
    """What has been decoded of one split of a run."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.code_of: dict[Task, int] = {}
        self.blocks: dict[int, tuple[int, Visits, bool]] = {}
        """A hash of its steps' versions, its visits, and whether every step could be opened."""

    @property
    def is_full(self) -> bool:
        visits = sum(len(block[1]) for block in self.blocks.values())
        return visits > MOST_VISITS or len(self.code_of) > MOST_TASKS


def visited(context: QueryContext, asked: StepsQuery) -> Visited:
    """From the newest step down, until the time is up or a limit is reached."""
    run, deadline = asked.run or "", time.monotonic() + READING_SECONDS
    steps = []
    if asked.run is not None:
        steps = context.steps(
            run, asked.split, *step_range(asked), superseded=False, highest=asked.last
        )
    if not steps:
        return Visited(np.zeros(0, VISIT), [])
    normal = normal_endings(context, run)
    key = run, asked.split, frozenset(normal)
    known: _Known = context.answers.task_visits.get(key) or _Known()
    found: list[Visits] = []
    first, complete, is_reading = steps[-1].step, True, False
    with known.lock:
        if known.is_full:
            known.code_of, known.blocks = {}, {}
        context.answers.task_visits.keep(key, known)
        for number, some in groupby(reversed(steps), lambda step: step.step // BLOCK_STEPS):
            block = list(some)[::-1]
            versions = hash(tuple((step.id, step.version, step.dropped) for step in block))
            if number not in known.blocks or known.blocks[number][0] != versions:
                if found and (known.is_full or time.monotonic() > deadline):
                    complete, is_reading = False, not known.is_full
                    break
                known.blocks[number] = versions, *_read(context, run, block, normal, known.code_of)
            _, visits, is_whole = known.blocks[number]
            found.append(visits)
            first, complete = block[0].step, complete and is_whole
        tasks = list(known.code_of)
    visits = np.concatenate(found[::-1])
    if asked.dataset is not None:
        visits = visits[np.array([d == asked.dataset for d, _ in tasks], bool)[visits["task"]]]
    return Visited(visits, tasks, first, steps[-1].step, complete, is_reading)


def endings(samples: StepSamples, normal: Container[str]) -> tuple[Mask, Mask]:
    """Which samples record an ending, and which an abnormal one, as in `runs.abnormal_ratio`."""
    column = samples.statuses if samples.stop_reasons.names == [UNKNOWN] else samples.stop_reasons
    abnormal = column.is_in({n for n in column.names if n != UNKNOWN and n not in normal})
    return ~column.is_in({UNKNOWN}) | (UNKNOWN in normal), abnormal


def extreme(pick: np.ufunc, codes: NDArray[np.integer], values: Floats, size: int) -> Floats:
    """For each code, the lowest or highest of its values. NaN if it has none."""
    extremes = np.full(size, np.nan)
    pick.at(extremes, codes, values)
    return extremes


def _read(
    context: QueryContext,
    run: str,
    block: Sequence[Step],
    normal: Container[str],
    code_of: dict[Task, int],
) -> tuple[Visits, bool]:
    opened = (open_if_kept(context, run, record.split, record.step) for record in block)
    visits = [_visits(step, normal, code_of) for step in opened if step]
    return np.concatenate([np.zeros(0, VISIT), *visits]), len(visits) == len(block)


def _visits(step: OpenStep, normal: Container[str], code_of: dict[Task, int]) -> Visits:
    """New tasks join `code_of`."""
    samples = step.samples
    names, datasets = samples.table.column("task"), samples.table.column("dataset")
    at = np.flatnonzero(~names.is_none)
    pairs = datasets.codes[at].astype(np.int64) * len(names.names) + names.codes[at]
    distinct, members = np.unique(pairs, return_inverse=True)
    visits = np.zeros(len(distinct), VISIT)
    visits["step"] = step.record.step
    visits["task"] = [
        code_of.setdefault((datasets.names[dataset], names.names[name]), len(code_of))
        for dataset, name in (divmod(pair, len(names.names)) for pair in distinct.tolist())
    ]
    rewards, reasons = samples.rewards[at], samples.stop_reasons
    ended, abnormal = (mask[at] for mask in endings(samples, normal))
    in_error = ~samples.table.column("error").is_none
    in_error |= reasons.is_in({name for name in reasons.names if "error" in name.lower()})
    weights = (None, ~np.isnan(rewards), ended, abnormal, in_error[at] | np.isnan(rewards))
    for name, weight in zip((*COUNTS, "reward"), (*weights, np.nan_to_num(rewards)), strict=True):
        visits[name] = np.bincount(members, weight, len(distinct))
    visits["lowest"] = extreme(np.fmin, members, rewards, len(distinct))
    visits["highest"] = extreme(np.fmax, members, rewards, len(distinct))
    return visits
