"""A sample: its error and how it ended, and then everything that was recorded of it."""

from bisect import bisect
from functools import partial
from http import HTTPStatus
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import msgspec
import numpy as np
from starlette.exceptions import HTTPException

from exporter.detect.shift import CORE_SIGNALS
from exporter.errors import Gone
from exporter.queries import runs
from exporter.queries.causes import fold
from exporter.queries.context import QueryContext
from exporter.queries.parameters import FilterQuery, Natural, Positive, TokensQuery
from exporter.queries.rows import SampleRow
from exporter.queries.samples import group_of, sample_rows
from exporter.queries.transcript import read_transcript
from exporter.signals.conversation import Part
from exporter.transcripts.matching import MATCH, Wanted
from exporter.transcripts.tokens import USUAL_WINDOW, Token
from exporter.web.pages.marks import marked_in, match_among, passages_at
from exporter.web.pages.navigation import ListQuery, beside, changed, list_of, row_in, with_more

SIBLINGS_EACH_SIDE = 32
# Of a long text, so many lines stay in view at each end, and at most so many characters.
_SHOWN_LINES, _SHOWN_CHARACTERS = 16, 1500
_SURPRISE_LEVELS = (0.1, 0.5, 1.2, 2.5)


class SamplePageQuery(TokensQuery, frozen=True):
    """Also names the list that the sample was opened from."""

    list: str | None = None
    """`step` or `search`, then a question mark and that page's filters, sort and page."""
    nth: Positive | None = None
    of: Positive | None = None
    """Its place in that list, and the length of the list."""
    move: Literal["previous", "next"] | None = None
    """Redirects to a neighbour in that list."""
    via: Natural | None = None
    """The sibling that holds the place in that list, by its place in the group."""
    q: tuple[str, ...] = ()
    in_: tuple[Part, ...] = msgspec.field(default=(), name="in")
    regex: bool = False
    case: bool = True
    """These four are the search whose match is marked."""

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.q, self.in_, self.regex, self.case)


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
    searched = FilterQuery(q=asked.q, in_=asked.in_, regex=asked.regex, case=asked.case)
    siblings = sample_rows(
        context.links, step, group[first : nth + SIBLINGS_EACH_SIDE + 1], searched
    )
    at = nth - first
    in_group = Neighbours(
        siblings[at - 1].url if at else None,
        siblings[at + 1].url if at + 1 < len(siblings) else None,
        f"{nth + 1:,} of {len(group):,} in its group",
    )
    leaves = np.flatnonzero(step.samples.episodes == step.samples.episodes[position]).tolist()
    sample, normal = siblings[at], runs.normal_endings(context, step.run)
    listed = list_of(asked.list, step.run, asked.split, sample.step)
    via = nth if asked.via is None or asked.via >= len(group) else asked.via
    (in_place,) = sample_rows(context.links, step, [group[via]])
    if listed:
        kept = {
            "list": quote(asked.list or "", safe=""),
            "nth": asked.nth,
            "of": asked.of,
            "via": via,
        }
        for row in siblings:
            row.url = with_more(
                row.url, "&".join(f"{k}={v}" for k, v in kept.items() if v is not None)
            )
    if listed and asked.move:
        neighbour = beside(context, listed, in_place, 1 if asked.move == "next" else -1)
        raise HTTPException(HTTPStatus.SEE_OTHER, headers={"Location": neighbour})
    detail = None if sample.stop_detail == sample.stop_reason else sample.stop_detail
    error = sample.error or (None if sample.stop_reason in normal else detail)
    own = sorted(sample.signals.keys() - {*CORE_SIGNALS, "error"}, key=step.signals.order)
    signals = {name: sample.signals[name] for name in own}
    shown: dict[str, Any] = {
        "error": error,
        "cause": error and fold(error),
        "detail": None if detail and detail in (error or "") else detail,
        "step": step.record,
        "sample": sample,
        "siblings": siblings,
        "neighbours": _in_list(context, asked, listed, sample, in_place) if listed else in_group,
        "values": {name: value for name, value in signals.items() if value is not None},
        "leaf": leaves.index(position) + 1,
        "leaves": len(leaves),
        "file": step.leaf(position).path,
    }
    try:
        text, messages, tokens, passages = read_transcript(context, found, asked, asked.wanted)
    except Gone as gone:
        return shown | {
            "status": 410,
            "gone": str(gone),
            "text": None,
            "passages": [],
            "is_marked": True,
        }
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
        "passages": passages,
        "match_in": partial(match_among, asked.wanted),
        "is_marked": any(passage.name == MATCH for passage in passages) or bool(asked.in_),
        "passages_at": partial(passages_at, passages),
        "marked_in": marked_in,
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


def _in_list(
    context: QueryContext,
    asked: SamplePageQuery,
    listed: ListQuery,
    sample: SampleRow,
    in_place: SampleRow,
) -> Neighbours:
    """Finding a neighbour takes the whole step, so that waits until its link is followed."""
    previous, following = (
        changed(context.links, "sample", asked, id=sample.id, move=move, start=None, end=None)
        for move in ("previous", "next")
    )
    return Neighbours(
        None if asked.nth == 1 else previous,
        None if asked.nth and asked.nth == asked.of else following,
        f"{asked.nth:,} of {asked.of:,}" if asked.nth and asked.of else "",
        row_in(context.links, listed, in_place),
    )


def _shade(token: Token) -> str:
    log_prob = token.train_log_prob if token.rollout_log_prob is None else token.rollout_log_prob
    if token.loss_mask == 0 or (log_prob is None and token.loss_mask is None):
        return "masked"
    return f"surprise-{bisect(_SURPRISE_LEVELS, -(log_prob or 0))}"
