"""The steps that a page draws, pooled into few enough columns for a chart."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from exporter.detect.shift import Shift
from exporter.ledger.records import Step
from exporter.queries import runs, wording
from exporter.queries.context import QueryContext
from exporter.queries.links import Links
from exporter.queries.parameters import StepsQuery, step_range
from exporter.signals.summarise import MOST_DATASETS
from exporter.signals.summary import Summary, pool
from exporter.web.charts import Mark, Span, StepAxis, round_up
from exporter.web.pages.navigation import changed

T = TypeVar("T")

USUAL_STEPS = 100
MOST_COLUMNS = 125
_RESUME_MARGIN = 25


NO_RANGE = dict.fromkeys(("step", "from_step", "to_step", "last"))


class Column(NamedTuple):
    """The numbers of one step, or of several that are pooled."""

    span: Span
    newest: Step
    stats: Summary
    """Of the chosen dataset, if there is one."""
    whole: Summary


class Timeline:
    """The current steps of one run that a query asks for; without `from_step`, the last 100."""

    most_datasets = MOST_DATASETS

    def __init__(self, context: QueryContext, page: str, asked: StepsQuery) -> None:
        self._context, self._page, self._asked = context, page, asked
        self._run = asked.run or ""
        first, last = step_range(asked)
        newest = asked.last or (USUAL_STEPS if asked.from_step is None else None)
        self.steps = self._steps(first, last, highest=newest)
        self.size = column_size(step.step for step in self.steps)
        """How many step numbers a column covers."""
        self.columns = list(
            map(self._column, in_columns(self.steps, attrgetter("step"), self.size).values())
        )
        self.axis = StepAxis([column.span for column in self.columns])
        self.whole = pool([column.whole for column in self.columns])
        self.total, self.datasets = self.whole.of_dataset(asked.dataset), self.whole.datasets

    def each(self, value_of: Callable[[Summary], T]) -> list[T]:
        return [value_of(column.stats) for column in self.columns]

    def link(self, span: Span, **filters: Any) -> str | None:
        """To the samples of a step, or to a closer view of several steps."""
        asked, links = self._asked, self._context.links
        filters = {"dataset": asked.dataset} | filters
        if span.first == span.last:
            return links.to("step", run=asked.run, split=asked.split, step=span.first, **filters)
        return self.show(from_step=span.first, to_step=span.last, dataset=filters["dataset"])

    def show(self, **changes: object) -> str | None:
        """This page with other steps."""
        return changed(self._context.links, self._page, self._asked, **NO_RANGE | changes)

    def earlier(self) -> str | None:
        before = self._steps(last=self.steps[0].step - 1, highest=1) if self.steps[0].step else []
        return self.show(to_step=before[0].step, last=self._width()) if before else None

    def later(self) -> str | None:
        """The last page has no end, so that it follows the run."""
        count = self._width() or USUAL_STEPS
        after = self._steps(self.steps[-1].step + 1, lowest=count + 1)
        end = after[count - 1].step if len(after) > count else None
        return self.show(to_step=end, last=self._width()) if after else None

    def marks(self, *signals: str, dataset: str | None = None) -> list[Mark]:
        """The shifts of these signals, the most severe last; then the resumes and the notes."""
        asked, links = self._asked, self._context.links
        dataset = dataset or asked.dataset
        shifts = [
            Mark(
                shift.start_step,
                math.inf if shift.end_step is None else shift.end_step - 1,
                shift.severity,
                wording.describe_shift(shift),
                around_shift(links, self._run, asked.split, shift),
            )
            for shift in runs.shifts_of(self._context, self._run, asked.split)
            if shift.signal in signals and dataset in (None, shift.dataset or dataset)
            if shift.end_step is None or shift.end_step > self.steps[0].step
        ]
        resumes = [
            Mark(
                resume.step,
                math.inf,
                "resume",
                f"attempt {resume.attempt} resumed at step {resume.step}",
                around_resume(links, self._run, resume.step),
            )
            for resume in self._context.resumes(self._run)
            if resume.step >= self.steps[0].step
        ]
        notes = [
            Mark(note.step, note.step, "note", f"step {note.step}: {note.text}", "#notes")
            for note in self._context.snapshots.notebook.notes(self._run)
            if note.split == asked.split
        ]
        shifts.sort(key=lambda mark: (mark.kind == "critical", mark.kind))
        return shifts + resumes + notes

    def _width(self) -> int | None:
        asked = self._asked
        return len(self.steps) if asked.from_step is not None else asked.last

    def _steps(self, first: int | None = None, last: int | None = None, **ends: Any) -> list[Step]:
        return self._context.steps(
            self._run, self._asked.split, first, last, superseded=False, **ends
        )

    def _column(self, steps: list[Step]) -> Column:
        span = Span(steps[0].step, steps[-1].step, None, not steps[-1].settled)
        whole = self._context.pools.of(steps)
        own = whole.of_dataset(self._asked.dataset)
        return Column(span._replace(url=self.link(span)), steps[-1], own, whole)


def around_shift(links: Links, run: str, split: str, shift: Shift) -> str | None:
    """The run's page, with the shift and as many steps on each side as its baseline has."""
    margin = max(shift.start_step - shift.baseline_from, 1)
    end = None if shift.end_step is None else shift.end_step + margin
    return links.to(
        "run",
        run=run,
        split=split,
        from_step=shift.baseline_from,
        to_step=end,
        dataset=shift.dataset,
    )


def around_resume(links: Links, run: str, step: int) -> str | None:
    first, last = max(step - _RESUME_MARGIN, 0), step + _RESUME_MARGIN
    return links.to("run", run=run, split="train", from_step=first, to_step=last)


def column_size(numbers: Iterable[int]) -> int:
    """Columns start at round step numbers, so that they stay in place while a run goes on."""
    distinct = set(numbers)
    if len(distinct) <= MOST_COLUMNS:
        return 1
    return int(round_up((max(distinct) - min(distinct)) / (MOST_COLUMNS - 1)))


def in_columns(
    items: Sequence[T], step_of: Callable[[T], int], size: int | None = None
) -> dict[int, list[T]]:
    """`items` are in the order of their steps."""
    width = size or column_size(map(step_of, items))
    return {nth: list(some) for nth, some in groupby(items, lambda item: step_of(item) // width)}


def weighted_mean(weighted: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None]
    total = sum(weight for _, weight in known)
    return sum(value * (weight / total) for value, weight in known) if known else None
