"""Questions across steps: where else samples occur, and how each task has gone."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from markupsafe import Markup, escape
from msgspec.structs import replace

from exporter.errors import Gone
from exporter.queries import runs, transcript
from exporter.queries.context import QueryContext
from exporter.queries.parameters import (
    SamplesQuery,
    StepsQuery,
    TaskQuery,
    TasksQuery,
    TextQuery,
    step_range,
)
from exporter.queries.rows import SearchResult, StepHits, TaskStepRow
from exporter.queries.samples import samples
from exporter.queries.search import search
from exporter.queries.tasks import task, tasks
from exporter.signals.step import UNKNOWN
from exporter.signals.summary import Summary, added
from exporter.web.charts import BLUE, Chart, Series, Span, StepAxis
from exporter.web.pages import timeline
from exporter.web.pages.common import palette_of
from exporter.web.pages.navigation import (
    PAGE_SIZE,
    Limit,
    SearchPageQuery,
    changed,
    filters_in,
    in_list,
)

_CHARACTERS_BEFORE_MATCH = 24
_LONGEST_PROMPT = 20_000
_PATIENCE_SECONDS = 8


class TasksPageQuery(TasksQuery, frozen=True):
    """Chooses one page of the table of tasks."""

    limit: Limit = PAGE_SIZE


def search_page(context: QueryContext, asked: SearchPageQuery) -> dict[str, Any] | None:
    if asked.run is None:
        return None
    known = _known(context, asked)
    is_asked = filters_in(asked) or {asked.step, asked.from_step, asked.to_step} != {None}
    shown = {"known": known, "result": None}
    if not is_asked:
        return shown
    result = _until_found(context, asked)
    in_list(result.rows, asked)
    older = None if asked.cursor else _unsearched(context, asked, result.hits)
    last_is_whole = all(step.searched == step.samples for step in result.hits[-1:])
    return shown | {
        "result": result,
        "hits": _hits_by_step(context, asked, result.hits[::-1]) if result.total else None,
        "older": older,
        "is_complete": not (asked.cursor or result.unread)
        and result.caught_up
        and (not result.next or (older is None and last_is_whole)),
        "hit_steps": [step.step for step in result.hits if step.hits],
    }


def tasks_page(context: QueryContext, asked: TasksPageQuery) -> dict[str, Any] | None:
    if asked.run is None:
        return None
    return {"tasks": tasks(context, asked), "known": _known(context, asked)}


def task_page(context: QueryContext, asked: TaskQuery) -> dict[str, Any] | None:
    if asked.run is None or asked.task is None:
        return None
    history = task(context, asked)
    shown = {"history": history}
    if not history.rows:
        return shown
    columns = timeline.in_columns(history.rows, attrgetter("step")).values()
    counts = [added(row.stop_reasons for row in column) for column in columns]
    rewards = [
        timeline.weighted_mean((row.reward_mean, row.scored) for row in column)
        for column in columns
    ]
    own = SearchPageQuery(
        asked.run,
        asked.split,
        dataset=(asked.dataset,) if asked.dataset else (),
        task=(asked.task,),
    )

    def link(span: Span, reason: str | None = None) -> str | None:
        return _samples_of(context, replace(own, reason=(reason,) if reason else ()), span)

    axis = _axis(columns, link)
    normal, endings = runs.normal_endings(context, asked.run), added(counts)
    colours = palette_of(context, asked.run)
    return shown | {
        "colours": colours,
        "prompt": _prompt(context, own, history.rows[-1].step),
        "reasons": axis.stacked(counts, link, colours, normal)
        if set(endings) - {UNKNOWN}
        else None,
        "reward": axis.lines([Series("mean", BLUE, rewards)]),
    }


def marked(excerpt: str, wanted: Sequence[str]) -> Markup:
    """The text around a match, starting close enough to it that a narrow cell still shows it."""
    found = re.search("|".join(map(re.escape, wanted)), excerpt)
    if not found:
        return escape(excerpt)
    start = max(found.start() - _CHARACTERS_BEFORE_MATCH, 0)
    before = ("…" if start else "") + excerpt[start : found.start()]
    return Markup("{}<mark>{}</mark>{}").format(before, found[0], excerpt[found.end() :])


def _known(context: QueryContext, asked: StepsQuery | SearchPageQuery) -> Summary:
    """The endings and datasets to offer in a form."""
    return context.pools.of(context.steps(asked.run or "", asked.split, superseded=False))


def _until_found(context: QueryContext, asked: SearchPageQuery) -> SearchResult:
    """One search stops after a second or two. A person would rather wait than get an empty page."""
    deadline, result = time.monotonic() + _PATIENCE_SECONDS, search(context, asked)
    while not result.rows and result.next and time.monotonic() < deadline:
        more = search(context, replace(asked, cursor=result.next))
        if result.hits and more.hits and result.hits[-1].step == more.hits[0].step:
            more.hits[0].searched += result.hits.pop().searched
        result = replace(more, hits=result.hits + more.hits, unread=result.unread + more.unread)
    return result


def _unsearched(context: QueryContext, asked: SearchPageQuery, hits: list[StepHits]) -> int | None:
    """The highest step of the range that the search ran out of time for."""
    if not hits:
        return None
    lowest, first = hits[-1], step_range(asked)[0]
    if lowest.searched < lowest.samples:
        return lowest.step if len(hits) > 1 else None
    older = context.steps(
        asked.run or "", asked.split, first, lowest.step - 1, superseded=False, highest=1
    )
    return older[0].step if older else None


def _prompt(context: QueryContext, own: SearchPageQuery, step: int) -> str | None:
    """A task's name is often only a hash, so its page shows what it asks."""
    of_step = SamplesQuery(own.run, own.split, step, dataset=own.dataset, task=own.task, limit=1)
    with suppress(Gone):
        for row in samples(context, of_step).rows:
            one = TextQuery(own.run, own.split, step, id=row.id, max_chars=_LONGEST_PROMPT)
            return transcript.sample(context, one).rows[0].prompt_text
    return None


def _hits_by_step(context: QueryContext, asked: SearchPageQuery, hits: list[StepHits]) -> Chart:
    columns = timeline.in_columns(hits, attrgetter("step")).values()
    axis = _axis(columns, partial(_samples_of, context, asked))
    return axis.bars([sum(step.hits for step in column) for column in columns], BLUE)


def _axis(
    columns: Iterable[Sequence[StepHits | TaskStepRow]], link: Callable[[Span], str | None]
) -> StepAxis:
    spans = [Span(column[0].step, column[-1].step, None) for column in columns]
    return StepAxis([span._replace(url=link(span)) for span in spans])


def _samples_of(context: QueryContext, asked: SearchPageQuery, span: Span) -> str | None:
    if span.first < span.last:
        return changed(context.links, "search", asked, from_step=span.first, to_step=span.last)
    place = {"run": asked.run, "split": asked.split, "step": span.first}
    return f"{context.links.to('step', **place, **filters_in(asked))}#samples"
