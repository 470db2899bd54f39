"""A sample: how it ended, and then everything that was recorded of it."""

from bisect import bisect
from typing import Any

from exporter.errors import Gone
from exporter.queries.context import QueryContext
from exporter.queries.parameters import TokensQuery
from exporter.queries.samples import group_of, sample_rows
from exporter.queries.transcript import locate
from exporter.transcripts.tokens import USUAL_WINDOW, Token

SIBLINGS_EACH_SIDE = 32
_SURPRISE_LEVELS = (0.1, 0.5, 1.2, 2.5)


def sample_page(context: QueryContext, asked: TokensQuery) -> dict[str, Any] | None:
    if (located := locate(context, asked)) is None:
        return None
    group = group_of(located.step.samples, located.position).tolist()
    at = group.index(located.position)
    first = max(at - SIBLINGS_EACH_SIDE, 0)
    siblings = sample_rows(context.links, located.step, group[first : at + SIBLINGS_EACH_SIDE + 1])
    at -= first
    shown: dict[str, Any] = {
        "step": located.step.record,
        "sample": siblings[at],
        "siblings": siblings,
        "previous": siblings[at - 1] if at else None,
        "following": siblings[at + 1] if at + 1 < len(siblings) else None,
        "leaves": int((located.step.samples.indices == asked.sample_index).sum()),
        "file": located.leaf.path,
    }
    try:
        with located.leaf.open() as row:
            conversation, train = located.conversation(row), located.train(row)
            text, tokens = (
                located.text(context, row, conversation, train),
                located.tokens(row, train, asked),
            )
    except Gone as gone:
        return shown | {"status": 410, "gone": str(gone), "text": None}
    metadata = text.metadata
    if isinstance(metadata, dict) and conversation.messages:
        metadata = {key: value for key, value in metadata.items() if key != "messages"}
    return shown | {
        "gone": None,
        "text": text,
        "messages": conversation.messages,
        "metadata": metadata,
        "tokens": tokens,
        "window": USUAL_WINDOW,
        "shade": _shade,
    }


def _shade(token: Token) -> str:
    log_prob = token.train_log_prob if token.rollout_log_prob is None else token.rollout_log_prob
    if token.loss_mask == 0 or (log_prob is None and token.loss_mask is None):
        return "masked"
    return f"surprise-{bisect(_SURPRISE_LEVELS, -(log_prob or 0))}"
