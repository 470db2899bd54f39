"""A sample: its error and how it ended, and then everything that was recorded of it."""

from bisect import bisect
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import numpy as np
from msgspec.structs import replace

from exporter.colours import Palette
from exporter.errors import Gone
from exporter.queries import runs
from exporter.queries.causes import fold
from exporter.queries.context import QueryContext
from exporter.queries.parameters import TokensQuery, parse
from exporter.queries.rows import SampleRow
from exporter.queries.samples import group_of, sample_rows, selection
from exporter.queries.search import cursor_at, search
from exporter.queries.transcript import read_transcript
from exporter.transcripts.tokens import USUAL_WINDOW, Token
from exporter.web.pages.navigation import SearchPageQuery, StepPageQuery, changed, with_way_back

SIBLINGS_EACH_SIDE = 32
# Of a long text, so many lines stay in view at each end, and at most so many characters.
_SHOWN_LINES, _SHOWN_CHARACTERS = 16, 1500
_SURPRISE_LEVELS = (0.1, 0.5, 1.2, 2.5)


class SamplePageQuery(TokensQuery, frozen=True):
    """Also names the list that the sample was opened from."""

    list: str | None = None
    """`step` or `search`, then a question mark and that page's filters, sort and page."""


class Neighbours(NamedTuple):
    """A sample's place in the list that it was opened from, or else in its group."""

    previous: str | None
    following: str | None
    place: str
    back: str | None = None


def sample_page(context: QueryContext, asked: SamplePageQuery) -> dict[str, Any] | None:
    if (found := context.sample(asked)) is None:
        return None
    step, position = found
    group = group_of(step.samples, position).tolist()
    nth = group.index(position)
    first = max(nth - SIBLINGS_EACH_SIDE, 0)
    siblings = sample_rows(context.links, step, group[first : nth + SIBLINGS_EACH_SIDE + 1])
    at = nth - first
    in_group = Neighbours(
        siblings[at - 1].url if at else None,
        siblings[at + 1].url if at + 1 < len(siblings) else None,
        f"{nth + 1:,} of {len(group):,} in its group",
    )
    leaves = np.flatnonzero(step.samples.episodes == step.samples.episodes[position]).tolist()
    endings = [name for row in siblings for name in (row.stop_reason, row.status)]
    sample, normal = siblings[at], runs.normal_endings(context, step.run)
    detail = None if sample.stop_detail == sample.stop_reason else sample.stop_detail
    error = sample.error or (None if sample.stop_reason in normal else detail)
    shown: dict[str, Any] = {
        "colours": Palette(endings, normal),
        "error": error,
        "cause": error and fold(error),
        "detail": None if detail and detail in (error or "") else detail,
        "step": step.record,
        "sample": sample,
        "siblings": siblings,
        "neighbours": _in_list(context, asked, sample) or in_group,
        "leaf": leaves.index(position) + 1,
        "leaves": len(leaves),
        "file": step.leaf(position).path,
    }
    try:
        text, messages, tokens = read_transcript(context, found, asked)
    except Gone as gone:
        return shown | {"status": 410, "gone": str(gone), "text": None}
    metadata = text.metadata
    if isinstance(metadata, dict):
        elsewhere = {"messages"} if messages else set()
        # A row without metadata gives its own fields as that too.
        elsewhere |= {key for key, value in text.fields.items() if metadata.get(key) == value}
        metadata = {key: value for key, value in metadata.items() if key not in elsewhere}
    elif metadata is not None:
        metadata = {"metadata": metadata}
    return shown | {
        "gone": None,
        "text": text,
        "messages": messages,
        "metadata": metadata,
        "tokens": tokens,
        "window": USUAL_WINDOW,
        "shade": _shade,
    }


def folded(text: str) -> tuple[str, str, str]:
    """The start, the middle and the end of a long text. A short one has only a start."""
    head = "".join(text[:_SHOWN_CHARACTERS].splitlines(keepends=True)[:_SHOWN_LINES])
    tail = "".join(text[-_SHOWN_CHARACTERS:].splitlines(keepends=True)[-_SHOWN_LINES:])
    middle = text[len(head) : len(text) - len(tail)]
    is_long = len(middle) > _SHOWN_CHARACTERS or middle.count("\n") > _SHOWN_LINES
    return (head, middle, tail) if is_long else (text, "", "")


def _in_list(context: QueryContext, asked: SamplePageQuery, sample: SampleRow) -> Neighbours | None:
    """None if the sample was opened from no list, or is no longer in it."""
    page, _, query = (asked.list or "").partition("?")
    if page not in ("step", "search"):
        return None
    pairs = [*parse_qsl(query), ("run", asked.run or ""), ("split", asked.split)]
    in_step = parse([*pairs, ("step", str(sample.step))], StepPageQuery)
    step = context.step(in_step)
    assert step
    position = step.samples.row_of(sample.sample_index, sample.sample_occurrence)
    chosen = selection(context, step, in_step)
    if position is None or position not in chosen:
        return None
    nth = int(np.flatnonzero(chosen == position)[0])
    before = sample_rows(context.links, step, chosen[max(nth - 1, 0) : nth])
    after = sample_rows(context.links, step, chosen[nth + 1 : nth + 2])
    place, row = (
        f"{nth + 1:,} of {len(chosen):,}",
        f"{sample.step}-{sample.sample_index}-{sample.sample_occurrence}",
    )
    further = None
    if page == "step":
        with_way_back(before + after, in_step)
        # Stepping from sample to sample may have gone past the page that was left.
        offset = max(nth - (nth - in_step.offset) % in_step.limit, 0)
        back = f"{changed(context.links, page, in_step, offset=offset or None)}#row-{row}"
    else:
        searched = parse(pairs, SearchPageQuery)
        if not after:
            rest = search(context, replace(searched, cursor=cursor_at(step, position + 1), limit=1))
            after = list(rest.rows)
            further = rest.next and changed(context.links, page, searched, cursor=rest.next)
        with_way_back(before + after, searched)
        back = f"{changed(context.links, page, searched, cursor=searched.cursor)}#row-{row}"
        place += f" in step {sample.step}"
    return Neighbours(
        before[0].url if before else None, after[0].url if after else further, place, back
    )


def _shade(token: Token) -> str:
    log_prob = token.train_log_prob if token.rollout_log_prob is None else token.rollout_log_prob
    if token.loss_mask == 0 or (log_prob is None and token.loss_mask is None):
        return "masked"
    return f"surprise-{bisect(_SURPRISE_LEVELS, -(log_prob or 0))}"
