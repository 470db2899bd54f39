"""Which pages there are, and how they are rendered."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from exporter import __version__
from exporter.colours import colour_of
from exporter.queries import wording
from exporter.queries.context import QueryContext
from exporter.queries.links import Links
from exporter.queries.parameters import Query
from exporter.text import counted, encodable, shortened
from exporter.transcripts.messages import tool_call
from exporter.web.failures import Failure
from exporter.web.pages.run import run_page
from exporter.web.pages.runbook import runbook_page
from exporter.web.pages.runs import runs_page
from exporter.web.pages.sample import sample_page
from exporter.web.pages.step import step_page


class Page(NamedTuple):
    path: str
    template: str
    gather: Callable[[QueryContext, Any], dict[str, Any] | None]
    """None if too little was asked for to show anything."""
    reads_dumps: bool = False
    is_private: bool = True


PAGES = (
    Page("/", "runs.html", runs_page),
    Page("/run", "run.html", run_page),
    Page("/step", "step.html", step_page),
    Page("/sample", "sample.html", sample_page, reads_dumps=True),
    Page("/runbook", "runbook.html", runbook_page, is_private=False),
)


class Site:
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
        self._templates.globals |= {
            "to": self._context.links.to,
            "words": wording,
            "version": __version__,
        }
        self._templates.filters |= {
            "percent": wording.percent,
            "number": wording.number,
            "exact": wording.exact,
            "counted": counted,
            "shortened": shortened,
            "colour": colour_of,
            "tool_call": tool_call,
            "indented_json": partial(json.dumps, indent=2, ensure_ascii=False),
            "ago": lambda moment: f"{wording.duration(context.snapshots.clock() - moment)} ago",
            "moment": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)),
        }

    def render(self, page: Page, asked: Query) -> tuple[str, int]:
        shown = page.gather(self._context, asked)
        if shown is None:
            return self.render(PAGES[0], asked)
        html = self._templates.get_template(page.template).render(shown, asked=asked)
        return encodable(html), shown.get("status", 200)

    def error(self, failure: Failure, parameters: Mapping[str, str], path: str = "") -> str:
        known = {name: parameters.get(name) or None for name in ("run", "split", "step")}
        title = (
            "Replaced"
            if "replaced" in failure.cause and failure.status == 410
            else HTTPStatus(failure.status).phrase
        )
        return self._templates.get_template("error.html").render(
            known, title=title, failure=failure
        )
