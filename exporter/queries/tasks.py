"""Follows tasks across steps: which never succeed, which have regressed, and each one's history."""

from collections.abc import Container, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import Mask, open_if_kept
from exporter.queries.leads import Floats
from exporter.queries.parameters import StepsQuery, TaskQuery, TasksQuery, Trend, step_range
from exporter.queries.rows import TaskRow, TaskRows, TaskStepRow
from exporter.queries.runs import normal_endings
from exporter.queries.samples import finite, ordered, ranks_of
from exporter.signals.groups import mean_of
from exporter.signals.step import UNKNOWN, StepSamples
from exporter.signals.table import Coded

T = TypeVar("T")

MOST_STEPS = 2000
MOST_SAMPLES = 500_000
LEAST_SAMPLES_TO_COMPARE = 4

_SUMS = ("samples", "scored", "reward", "ended", "abnormal")
_VISIT = np.dtype(
    [("task", "i4"), ("step", "i8"), *((name, "f8") for name in (*_SUMS, "lowest", "highest"))]
)
"""One task in one step."""


class Span:
    """The newest steps of a range, as many as one answer may read."""

    def __init__(self, context: QueryContext, asked: StepsQuery) -> None:
        self._context, self._run, self._split = context, asked.run or "", asked.split
        found = []
        if asked.run is not None:
            highest = min(asked.last or MOST_STEPS + 1, MOST_STEPS + 1)
            first, last = step_range(asked)
            found = context.steps(
                self._run, asked.split, first, last, superseded=False, highest=highest
            )
        sizes = np.cumsum([step.samples for step in reversed(found)])
        count = max(min(int(np.count_nonzero(sizes <= MOST_SAMPLES)), MOST_STEPS), 1)
        self._numbers = [step.step for step in found[-count:]]
        self._complete = len(self._numbers) == len(found)

    def __iter__(self) -> Iterator[OpenStep]:
        """In ascending order."""
        for number in self._numbers:
            if step := open_if_kept(self._context, self._run, self._split, number):
                yield step
            else:
                self._complete = False

    def answer(self, rows: list[T], total: int) -> TaskRows[T]:
        first, last = min(self._numbers, default=None), max(self._numbers, default=None)
        return TaskRows(rows, total, from_step=first, to_step=last, complete=self._complete)


def task(context: QueryContext, asked: TaskQuery) -> TaskRows[TaskStepRow]:
    if asked.task is None:
        return TaskRows([], 0)
    span, normal, rows = Span(context, asked), normal_endings(context, asked.run), []
    for step in span:
        samples, datasets = step.samples, step.samples.table.column("dataset")
        own = _wanted(samples, asked) & samples.table.column("task").is_in({asked.task})
        for code in np.unique(datasets.codes[own]).tolist():
            at = np.flatnonzero(own & (datasets.codes == code))
            ended, abnormal = (int(mask[at].sum()) for mask in _endings(samples, normal))
            rewards, dataset = samples.rewards[at], datasets.names[code]
            place = {"run": asked.run, "split": asked.split, "step": step.record.step}
            rows.append(
                TaskStepRow(
                    step=step.record.step,
                    dataset=dataset,
                    samples=len(at),
                    scored=int(np.count_nonzero(~np.isnan(rewards))),
                    reward_mean=mean_of(rewards[~np.isnan(rewards)]),
                    abnormal_ratio=abnormal / ended if ended else None,
                    stop_reasons=samples.stop_reasons.take(at).counts(),
                    url=context.links.to("step", **place, dataset=dataset, task=asked.task),
                )
            )
    return span.answer(rows, len(rows))


def tasks(context: QueryContext, asked: TasksQuery) -> TaskRows[TaskRow]:
    span, normal = Span(context, asked), normal_endings(context, asked.run)
    code_of: dict[tuple[str | None, str], int] = {}
    visits = [_visits(step, asked, normal, code_of) for step in span]
    if not code_of:
        return span.answer([], 0)
    keys = list(code_of)
    datasets = Coded.of([dataset for dataset, _ in keys])
    columns, trends = _by_task(np.concatenate(visits), datasets, asked.success)

    chosen = np.argsort(-columns["samples"], kind="stable")
    if asked.trend:
        chosen = chosen[trends[asked.trend][chosen]]
    match asked.sort.removeprefix("-"):
        case "task":
            rank, known = ranks_of(Coded.of([name for _, name in keys]))
        case "dataset":
            rank, known = ranks_of(datasets)
        case column:
            rank, known = columns[column], np.isfinite(columns[column])
    chosen = ordered(chosen, rank, known, asked.sort.startswith("-"))

    def row(code: int) -> TaskRow:
        dataset, name = keys[code]
        return TaskRow(
            task=name,
            dataset=dataset,
            steps=int(columns["steps"][code]),
            samples=int(columns["samples"][code]),
            reward_mean=finite(columns["reward_mean"][code]),
            abnormal_ratio=finite(columns["abnormal_ratio"][code]),
            first_step=int(columns["first_step"][code]),
            last_step=int(columns["last_step"][code]),
            reward_change=finite(columns["reward_change"][code]),
            trend=next((trend for trend, has_it in trends.items() if has_it[code]), None),
            url=context.links.to(
                "task", run=asked.run, split=asked.split, dataset=dataset, task=name
            ),
        )

    page = chosen[asked.offset :][: asked.limit].tolist()
    return span.answer(list(map(row, page)), len(chosen))


def _wanted(samples: StepSamples, asked: StepsQuery) -> Mask:
    if asked.dataset is None:
        return np.ones(len(samples), bool)
    return samples.table.column("dataset").is_in({asked.dataset})


def _endings(samples: StepSamples, normal: Container[str]) -> tuple[Mask, Mask]:
    """Which samples record an ending, and which an abnormal one, as in `runs.abnormal_ratio`."""
    endings = samples.statuses if samples.stop_reasons.names == [UNKNOWN] else samples.stop_reasons
    abnormal = endings.is_in({n for n in endings.names if n != UNKNOWN and n not in normal})
    return ~endings.is_in({UNKNOWN}) | (UNKNOWN in normal), abnormal


def _visits(
    step: OpenStep,
    asked: StepsQuery,
    normal: Container[str],
    code_of: dict[tuple[str | None, str], int],
) -> NDArray[np.void]:
    """Two datasets may use one task id, so a task is known by both. New ones join `code_of`."""
    samples = step.samples
    names, datasets = samples.table.column("task"), samples.table.column("dataset")
    at = np.flatnonzero(_wanted(samples, asked) & ~names.is_in({None}))
    pairs = datasets.codes[at].astype(np.int64) * len(names.names) + names.codes[at]
    distinct, members = np.unique(pairs, return_inverse=True)
    visits = np.zeros(len(distinct), _VISIT)
    visits["step"] = step.record.step
    visits["task"] = [
        code_of.setdefault((datasets.names[dataset], names.names[name]), len(code_of))
        for dataset, name in (divmod(pair, len(names.names)) for pair in distinct.tolist())
    ]
    rewards = samples.rewards[at]
    ended, abnormal = (mask[at] for mask in _endings(samples, normal))
    weights = (None, ~np.isnan(rewards), np.nan_to_num(rewards), ended, abnormal)
    for name, weight in zip(_SUMS, weights, strict=True):
        visits[name] = np.bincount(members, weight, len(distinct))
    visits["lowest"] = _extreme(np.fmin, members, rewards, len(distinct))
    visits["highest"] = _extreme(np.fmax, members, rewards, len(distinct))
    return visits


def _by_task(
    visits: NDArray[np.void], datasets: Coded, success: float | None
) -> tuple[dict[str, NDArray[Any]], dict[Trend, Mask]]:
    """The columns of TaskRow, and which tasks have each trend."""
    visits = visits[np.argsort(visits["task"], kind="stable")]
    codes, steps = visits["task"], np.bincount(visits["task"])
    ends = np.cumsum(steps)
    is_recent = ends[codes] - np.arange(len(visits)) <= np.ceil(steps / 3)[codes]
    total = {name: np.bincount(codes, visits[name]) for name in _SUMS}
    with np.errstate(all="ignore"):
        (scored, reward), (scored_before, reward_before) = (
            [np.bincount(codes, visits[name] * part) for name in ("scored", "reward")]
            for part in (is_recent, ~is_recent)
        )
        change = reward / scored - reward_before / scored_before
        columns = {
            "steps": steps,
            "samples": total["samples"],
            "reward_mean": total["reward"] / total["scored"],
            "abnormal_ratio": total["abnormal"] / total["ended"],
            "first_step": visits["step"][ends - steps],
            "last_step": visits["step"][ends - 1],
            "reward_change": change,
        }
        # Rewards have any scale, so success is measured against the range of the task's dataset.
        low, high = (
            _extreme(pick, datasets.codes[codes], visits[name], len(datasets.names))[datasets.codes]
            for pick, name in ((np.fmin, "lowest"), (np.fmax, "highest"))
        )
        best = _extreme(np.fmax, codes, visits["highest"], len(steps))
        failed = best <= np.where(low < high, low / 2 + high / 2, 0)
        regressed = (change < 0) & (change <= (low - high) / 2)
    return columns, {
        "never_succeeded": failed if success is None else best < success,
        "regressed": regressed & (np.minimum(scored, scored_before) >= LEAST_SAMPLES_TO_COMPARE),
    }


def _extreme(pick: np.ufunc, codes: NDArray[Any], values: Floats, size: int) -> Floats:
    """For each code, the lowest or highest of its values. NaN if it has none."""
    extremes = np.full(size, np.nan)
    pick.at(extremes, codes, values)
    return extremes
