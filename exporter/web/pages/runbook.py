"""The runbook, served here so that an alert's link to it works on a cluster with no internet."""

from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from markupsafe import Markup

from exporter.queries.context import QueryContext
from exporter.queries.parameters import Query


def runbook_page(context: QueryContext, asked: Query) -> dict[str, Any]:
    return {"runbook": _rendered()}


@cache
def _rendered() -> Markup:
    from markdown_it import MarkdownIt  # Rarely needed, and slow to import.

    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse((Path(__file__).parents[1] / "runbook.md").read_text(encoding="utf-8"))
    for token, inside in pairwise(tokens):
        if token.type == "heading_open":
            token.attrSet("id", "-".join(inside.content.lower().split()))
    return Markup(markdown.renderer.render(tokens, markdown.options, {}))
