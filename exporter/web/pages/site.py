"""Which pages there are, and how they are rendered."""

import json
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from msgspec.structs import replace

from exporter import __version__
from exporter.queries import wording
from exporter.queries.context import QueryContext
from exporter.queries.digest import DigestQuery
from exporter.queries.links import Links, filters_for_phrase, filters_of
from exporter.queries.notes import LONGEST_NOTE
from exporter.queries.parameters import LATEST, Query, RunQuery
from exporter.signals.conversation import PARTS
from exporter.signals.messages import call_of
from exporter.status.finding import alert_of
from exporter.status.state import state_of
from exporter.text import counted, encodable, shortened
from exporter.web.failures import Failure
from exporter.web.pages import navigation, signals, timeline
from exporter.web.pages.common import palette_of
from exporter.web.pages.compare import compare_page
from exporter.web.pages.run import datasets_page, run_page
from exporter.web.pages.runbook import runbook_page
from exporter.web.pages.runs import runs_page
from exporter.web.pages.sample import folded, sample_page
from exporter.web.pages.search import changes_page, marked, search_page, task_page, tasks_page
from exporter.web.pages.step import step_page


class Page(NamedTuple):
    """A route, its template, and the function that gathers what the template shows."""

    path: str
    template: str
    gather: Callable[[QueryContext, Any], dict[str, Any] | None]
    """None if too little was asked for to show anything."""
    reads_dumps: bool = False
    is_private: bool = True


PAGES = (
    Page("/", "runs.html", runs_page),
    Page("/run", "run.html", run_page),
    Page("/datasets", "datasets.html", datasets_page),
    Page("/compare", "compare.html", compare_page),
    Page("/search", "search.html", search_page),
    Page("/changes", "changes.html", changes_page),
    Page("/tasks", "tasks.html", tasks_page),
    Page("/task", "task.html", task_page, reads_dumps=True),
    Page("/step", "step.html", step_page),
    Page("/sample", "sample.html", sample_page, reads_dumps=True),
    Page("/runbook", "runbook.html", runbook_page, is_private=False),
)


class Site:
    """Renders the pages, and the page for a request that failed."""

    def __init__(self, context: QueryContext, prefix: str) -> None:
        # Links between pages name no host, so that they work through an SSH tunnel too.
        self._context = context.with_links(Links(prefix))
        self._templates = Environment(
            loader=PackageLoader("exporter.web"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        links, clock = self._context.links, context.snapshots.clock
        self._templates.globals |= {
            "links": links,
            "to": links.to,
            "around_shift": partial(timeline.around_shift, links),
            "around_resume": partial(timeline.around_resume, links),
            "alert_of": alert_of,
            "chosen": navigation.chosen,
            "filters_of": filters_of,
            "filters_for_phrase": filters_for_phrase,
            "filters_in": navigation.filters_in,
            "text_parts": PARTS,
            "signal_columns": signals.signal_columns,
            "raised": partial(signals.raised, context.config.declared),
            "notes_of": context.snapshots.notebook.notes,
            "longest_note": LONGEST_NOTE,
            "words": wording,
            "version": __version__,
        }
        self._templates.filters |= {
            "percent": wording.percent,
            "number": wording.number,
            "signed": wording.signed,
            "signal_value": signals.signal_value,
            "exact": wording.exact,
            "counted": counted,
            "shortened": shortened,
            "sentence": _sentence,
            "folded": folded,
            "marked": marked,
            "gist": _gist,
            "tool_call": call_of,
            "json": _json,
            "ago": lambda moment: f"{wording.duration(clock() - moment)} ago",
            "moment": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)),
        }

    def render(self, page: Page, asked: Query) -> tuple[str, int]:
        context = self._context
        now = context.snapshots.clock()
        if isinstance(asked, RunQuery) and (view := context.snapshots.named(asked.run or "")):
            asked = replace(asked, split=asked.split if "train" in view.splits else "eval")
        shown = page.gather(context, asked)
        if shown is None:
            return self.render(PAGES[0], DigestQuery())
        asked = shown.get("asked", asked)
        view = context.snapshots.named(asked.run or "") if isinstance(asked, RunQuery) else None
        common = {
            "asked": asked,
            "page": page.path.removeprefix("/"),
            "here": partial(navigation.changed, context.links, page.path.removeprefix("/"), asked),
            "now": now,
            "view": view,
            "verdict": view and state_of(context.snapshots, view, now=now),
            "layout": view and context.layouts.named(view.layout),
            "colours": palette_of(context, view.name if view else None),
        }
        html = self._templates.get_template(page.template).render(common | shown)
        return encodable(html), shown.get("status", 200)

    def error(self, failure: Failure, parameters: Mapping[str, str], path: str = "") -> str:
        return encodable(
            self._templates.get_template("error.html").render(
                failure=failure, ways_on=self._ways_on(failure, parameters, path)
            )
        )

    def sign_in(self, failure: Failure) -> str:
        return encodable(self._templates.get_template("sign_in.html").render(failure=failure))

    def _ways_on(
        self, failure: Failure, parameters: Mapping[str, str], path: str
    ) -> dict[str, str | None]:
        """Links to try next. They rest on the snapshots, since the index may be what failed."""
        ways: dict[str, tuple[str, dict[str, str]]] = {}
        if view := self._context.snapshots.named(parameters.get("run", "")):
            split = next((s for s in view.splits if s == parameters.get("split")), max(view.splits))
            run, step = {"run": view.name, "split": split}, parameters.get("step", "").strip()
            lacks_step = failure.status == 404 and "has no sample" not in failure.cause
            if re.fullmatch("[0-9]{1,18}", step) and not lacks_step:
                label = f"Step {step}" + (" as it is now" if failure.status == 410 else "")
                ways[label] = "step", run | {"step": step}
            else:
                ways["The latest step"] = "step", run | {"step": LATEST}
            ways["The run"] = "run", run
        ways["All runs"] = "", {}
        given = {name: text for name, text in parameters.items() if text}
        return {
            label: self._context.links.to(page, **own)
            for label, (page, own) in ways.items()
            if f"/{page}" != path or not given.items() <= own.items()
        }


def _sentence(text: str, stop: str = ".") -> Markup:
    """A message of the exporter as a sentence, with what it has in backticks set as code."""
    # A name such as `sort=x` or `0.jsonl` must keep its case.
    if re.match("[a-z]+[ ,]", text):
        text = text[0].upper() + text[1:]
    escaped = str(escape(text.removesuffix(".") + stop))
    return Markup(re.sub("`([^`]*)`", r"<code>\1</code>", escaped))


def _gist(error: str) -> str:
    """A traceback says what went wrong in its last line."""
    return error.strip().splitlines()[-1] if "Traceback (most recent call last)" in error else error


def _json(value: Any) -> str:
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 100 else json.dumps(value, indent=2, ensure_ascii=False)
