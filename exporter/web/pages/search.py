"""Questions across steps: where else samples occur, and how each task has gone."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import yaml
from markupsafe import Markup, escape
from msgspec.structs import replace

from exporter.errors import Gone
from exporter.queries import runs, transcript
from exporter.queries.changes import changes
from exporter.queries.context import QueryContext
from exporter.queries.parameters import (
    ChangesQuery,
    RunQuery,
    SamplesQuery,
    TaskQuery,
    TasksQuery,
    TextQuery,
)
from exporter.queries.rows import SearchResult, StepHits, TaskStepRow
from exporter.queries.samples import samples
from exporter.queries.search import search
from exporter.queries.tasks import task, tasks
from exporter.signals.step import UNKNOWN
from exporter.signals.summary import Summary, added
from exporter.transcripts.matching import Wanted
from exporter.web.charts import BLUE, Series, Span, StepAxis
from exporter.web.pages import timeline
from exporter.web.pages.common import palette_of
from exporter.web.pages.navigation import (
    PAGE_SIZE,
    Hits,
    Limit,
    SearchPageQuery,
    changed,
    filters_in,
    in_list,
)

_CHARACTERS_BEFORE_MATCH = 24
_LONGEST_PROMPT = 20_000
_PATIENCE_SECONDS = 8
_COUNTING_SECONDS = 2


class TasksPageQuery(TasksQuery, frozen=True):
    """Chooses one page of the table of tasks."""

    limit: Limit = PAGE_SIZE


def search_page(context: QueryContext, asked: SearchPageQuery) -> dict[str, Any] | None:
    is_asked = filters_in(asked) or {asked.step, asked.from_step, asked.to_step} != {None}
    shown = {
        "known": _known(context, asked) if asked.run else Summary(),
        "result": None,
        "entry": _config_entry(asked.wanted) if asked.q else None,
    }
    if asked.run is None:
        return shown | {"result": search(context, asked) if filters_in(asked) else None}
    if not is_asked:
        return shown
    began, result = time.monotonic(), _until_found(context, asked)
    hits = Hits(
        context, asked, min(_COUNTING_SECONDS, began + _PATIENCE_SECONDS - time.monotonic())
    )
    counted = hits.counted
    rank: int | None = 0
    if asked.cursor:
        number, _, position = map(int, asked.cursor.split("."))
        rank = hits.rank(number, position)
    first = None if rank is None else rank + 1
    in_list(result.rows, asked, first, None if counted.next else counted.total)
    columns = timeline.in_columns(counted.hits[::-1], attrgetter("step")).values()
    parts = [(sum(s.hits for s in own), sum(s.searched for s in own)) for own in columns]
    link = partial(_samples_of, context, asked)
    return shown | {
        "result": result,
        "counted": counted,
        "first": first,
        "newer": hits.cursor((rank or 0) - asked.limit),
        "unread": counted.unread or result.unread,
        "hits": _axis(columns, link).bars(parts, BLUE) if counted.total else None,
        "pooled": max(map(len, columns), default=1),
        "is_complete": result.caught_up and not (counted.next or counted.unread or result.unread),
        "hit_steps": [step.step for step in counted.hits if step.hits],
    }


def changes_page(context: QueryContext, asked: ChangesQuery) -> dict[str, Any] | None:
    if asked.run is None:
        return None
    views = context.snapshots.runs.values()
    others = sorted(v.name for v in views if asked.split in v.splits and v.name != asked.run)
    return {"changes": changes(context, asked), "known": _known(context, asked), "others": others}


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


def marked(excerpt: str, span: tuple[int, int] | None) -> Markup:
    """The text around a match, starting close enough to it that a narrow cell still shows it."""
    if not span:
        return escape(excerpt)
    start = max(span[0] - _CHARACTERS_BEFORE_MATCH, 0)
    before = ("…" if start else "") + excerpt[start : span[0]]
    return Markup("{}<mark>{}</mark>{}").format(before, excerpt[slice(*span)], excerpt[span[1] :])


def _config_entry(wanted: Wanted) -> str:
    """The signals that flag what a search finds: one for each part, by default the response."""
    words = re.findall("[a-z]{2,}", re.sub(r"\\.|<id>", " ", wanted.texts[0].lower()))
    name, parts = (
        "_".join(["has", *words[:3]] if words else ["has_text"]),
        wanted.parts or ["response"],
    )
    pattern = wanted.pattern.replace(r"[\s\pZ]+", r"\s+")
    entries = [
        {"name": name + f"_in_{part}" * (len(parts) > 1), "pattern": pattern, "in": part}
        for part in parts
    ]
    return yaml.safe_dump({"signals": entries}, sort_keys=False, allow_unicode=True, width=1000)


def _known(context: QueryContext, asked: RunQuery) -> Summary:
    """The endings and datasets to offer in a form."""
    return context.pools.of(context.steps(asked.run or "", asked.split, superseded=False))


def _until_found(context: QueryContext, asked: SearchPageQuery) -> SearchResult:
    """One search stops after a second or two. A person would rather wait than get an empty page."""
    deadline, result = time.monotonic() + _PATIENCE_SECONDS, search(context, asked)
    while not result.rows and result.next and time.monotonic() < deadline:
        more = search(context, replace(asked, cursor=result.next))
        result = replace(more, unread=result.unread + more.unread)
    return result


def _prompt(context: QueryContext, own: SearchPageQuery, step: int) -> str | None:
    """A task's name is often only a hash, so its page shows what it asks."""
    of_step = SamplesQuery(own.run, own.split, step, dataset=own.dataset, task=own.task, limit=1)
    with suppress(Gone):
        for row in samples(context, of_step).rows:
            one = TextQuery(own.run, own.split, step, id=row.id, max_chars=_LONGEST_PROMPT)
            return transcript.sample(context, one).rows[0].prompt_text
    return None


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
