"""The rules that turn a trainer's rows into samples.

What a row means never depends on the rows that are read with it.
"""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.formats.format import Row
from exporter.signals import values
from exporter.signals.columns import Choice, Columns
from exporter.signals.conversation import Conversation, conversations
from exporter.signals.own import SignalEntry, with_own
from exporter.signals.signal import Rows
from exporter.signals.table import MISSING, Coded, SampleTable, blank_numbers
from exporter.signals.tags import may_have_tags
from exporter.text import encodable, printable, shortened
from exporter.trainers.custom import CustomLayout
from exporter.trainers.layout import Derived, Layout, Source, Sources, lookup

MOST_METADATA_KEYS = 64
LEFT_OUT = "metadata_left_out"
"""The column that lists, one to a line, the metadata keys of a sample that were not stored."""

_WHOLE_REASONS = ("metadata.rollout_stop_reason", "rollout_stop_reason")
_CUT_REASONS = ("metadata.stop_reason", "stop_reason")
_TURNS = ("metadata.rollout_turns", "rollout_turns")

Conversations = Callable[[], list[Conversation]]


class ReadingSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """Everything that decides what a dump's rows mean. When it changes, dumps are read again."""

    stop_reason_fallback: str | None = None
    reward_keys: tuple[str, ...] = ("score", "reward")
    layouts: tuple[CustomLayout, ...] = ()
    stop_reason_field: str | None = None
    reward_columns: dict[str, float] = {}
    versions: dict[str, int] = {}
    """Of the signals that are stored."""
    signals: tuple[SignalEntry, ...] = ()
    """The user's own, by path and by pattern."""


def sample_keys(layout: Layout, settings: ReadingSettings) -> set[str]:
    """The top-level keys that `extract` can look at."""
    paths = _rules(layout, *_named_fields(settings)).paths
    paths = paths.union(*(signal.reads(layout) for signal in with_own(settings.signals)))
    return {*paths, *(path.partition(".")[0] for path in paths)}


def left_out_keys(table: SampleTable) -> list[str]:
    """The metadata keys that some sample has, but whose value is not in the table."""
    marks = filter(None, table.column(LEFT_OUT).names)
    return sorted({key for mark in marks for key in mark.split("\n")})


def extract(columns: Columns, layout: Layout, settings: ReadingSettings) -> SampleTable:
    """Where each sample lies in its file is left for the caller to fill in."""
    numbers = blank_numbers(len(columns.rows))
    has_text = any(map(columns.raw, (*layout.response, *layout.messages)))
    # A batch of plain prompts and responses is read faster without its conversations.
    read: Conversations | None = cache(lambda: conversations(columns, layout)) if has_text else None
    numbers["index"], numbers["index_is_hash"] = _indices(columns, layout)
    numbers["turns"] = columns.integers((*_TURNS, *layout.turns), values.count)
    numbers["response_length"] = tokens = columns.integers(layout.response_length, values.count)
    if read:
        numbers["characters"] = _characters(columns, layout, tokens, read)
    numbers["reward"] = _rewards(columns, layout, settings)

    rules = _rules(layout, *_named_fields(settings))
    endings = columns.coded(rules.stop_reason)
    if (groups := columns.counts(layout.group)) is None:
        group = columns.coded(_choices(layout.group, values.identity))
    else:
        group = Coded.of_numbers(groups)
    coded = {
        "stop_reason": endings.renamed([ending and ending[0] for ending in endings.names]),
        "stop_detail": endings.renamed([ending and ending[1] for ending in endings.names]),
        "status": columns.coded(rules.status),
        "group": group,
        "dataset": columns.coded(rules.dataset),
    }
    optional = {name: columns.first(choices) for name, choices in rules.optional.items()}
    if read:
        optional["task"] = _tasks(columns, layout, optional["task"], read)
    for name, sources in (("group_id", layout.group_id), ("sample_id", layout.sample_id)):
        if columns.counts(sources) is None:
            optional[name] = columns.first(_choices(sources, values.own_id))
    for name, found in (*optional.items(), *_metadata(columns, rules.paths).items()):
        if found and (column := Coded.of(found)).names != [None]:
            coded[name] = column
    previews = _previews(columns, layout, read) if read else [""] * len(numbers)
    table = SampleTable(numbers, coded, previews)
    rewards = settings.reward_keys, tuple(settings.reward_columns)
    rows = Rows(columns, layout, table, read or list, rules.paths, *rewards)
    with_own(settings.signals).read(rows)
    return table


class _Rules(NamedTuple):
    """What follows from a layout and the settings alone."""

    stop_reason: list[Choice[Any]]
    status: list[Choice[Any]]
    dataset: list[Choice[Any]]
    optional: dict[str, list[Choice[Any]]]
    """The columns that a table has only if some sample has a value."""
    paths: frozenset[str]
    """Every path that is read."""


def _named_fields(settings: ReadingSettings) -> tuple[str | None, str | None, tuple[str, ...]]:
    return settings.stop_reason_field, settings.stop_reason_fallback, (*settings.reward_columns,)


@lru_cache(maxsize=64)
def _rules(
    layout: Layout, field: str | None, fallback: str | None, reward_columns: tuple[str, ...]
) -> _Rules:
    own = (*_CUT_REASONS, *layout.stop_reason)
    reasons = [
        *_rules_for_field(field, layout),
        *_choices(_WHOLE_REASONS, values.whole_reason),
        *(_cut(source, layout) for source in own),
        *_rules_for_field(fallback, layout),
        *_choices((*_WHOLE_REASONS, *own), values.numbered_reason),
    ]
    optional = {
        "task": _choices(layout.task, values.task_id) + _choices(layout.prompt, values.digest),
        "error": _choices(layout.error, values.error),
        "trained": _choices(layout.trained, values.flag),
    }
    sources = (
        *(source for choices in (reasons, *optional.values()) for source, _ in choices),
        *(*_TURNS, *layout.turns, *layout.index, *layout.group, *layout.status, *layout.reward),
        *(*layout.response_length, *layout.dataset, *layout.response, *layout.messages),
        *(*layout.group_id, *layout.sample_id, *layout.also_reads, *reward_columns),
    )
    derived = (path for each in sources if isinstance(each, Derived) for path in each.paths)
    paths = frozenset(source for source in (*sources, *derived) if isinstance(source, str))
    status, dataset = _choices(layout.status, values.status), _choices(layout.dataset, values.name)
    return _Rules(reasons, status, dataset, optional, paths)


def _choices(sources: Sources, accept: Callable[[Any], Any]) -> list[Choice[Any]]:
    return [(source, accept) for source in sources]


def _rules_for_field(field: str | None, layout: Layout) -> list[Choice[Any]]:
    if field == "status":
        # The status as it is exported, which several layouts work out from other fields.
        return _choices(layout.status, values.status_as_reason)
    return [_cut(field, layout), (field, values.numbered_reason)] if field else []


def _cut(source: Source, layout: Layout) -> Choice[Any]:
    """An error's text can quote anything, so only its type becomes a reason."""
    return source, values.error_as_reason if source in layout.error else values.cut_reason


def _indices(columns: Columns, layout: Layout) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    indices = columns.integers(layout.index, values.integer)
    hashed = np.zeros(len(indices), bool)
    if (missing := (indices == MISSING).nonzero()[0].tolist()) and layout.index:
        identities = columns.each(layout.index, values.identity)
        for row in missing:
            if isinstance(identity := identities[row], str):
                indices[row], hashed[row] = int(identity, 16) >> 1, True
    return indices, hashed


def _has_messages(columns: Columns, layout: Layout) -> bool:
    return any(any(columns.raw(source) or ()) for source in layout.messages)


def _characters(
    columns: Columns, layout: Layout, tokens: NDArray[np.int64], read: Conversations
) -> NDArray[np.int64]:
    """Only for samples without a count of tokens, since it takes decoding the whole response."""
    lengths = np.full(len(tokens), MISSING)
    if not (rows := np.flatnonzero(tokens == MISSING).tolist()):
        return lengths
    texts = None if _has_messages(columns, layout) else columns.of_one_type(layout.response, str)
    if texts and not may_have_tags("".join(texts)):
        lengths[rows] = [len(texts[row]) for row in rows]
    else:
        counts = [read()[row].characters for row in rows]
        lengths[rows] = [MISSING if count is None else count for count in counts]
    return lengths


def _tasks(
    columns: Columns, layout: Layout, named: list[Any] | None, read: Conversations
) -> list[Any] | None:
    """A row with neither an id nor a prompt is known by the messages before its first reply."""
    if (named and None not in named) or not _has_messages(columns, layout):
        return named
    pairs = zip(named or [None] * len(columns.rows), read(), strict=True)
    return [task or values.digest(conversation.opening) for task, conversation in pairs]


def _rewards(columns: Columns, layout: Layout, settings: ReadingSettings) -> NDArray[np.float64]:
    accept = partial(values.reward, keys=settings.reward_keys)
    weights = settings.reward_columns
    if weights or layout.reward_parts:
        totals = [_total_reward(row, layout, weights, accept) for row in columns.rows]
        return np.array(totals, np.float64)
    if floats := columns.of_one_type(layout.reward, float):
        rewards = np.fromiter(floats, np.float64, len(floats))
        rewards[np.isinf(rewards)] = np.nan
        if len(layout.reward) == 1 or not np.isnan(rewards).any():
            return rewards
    return np.array(columns.each(layout.reward, accept), np.float64)


def _total_reward(
    row: Row, layout: Layout, weights: dict[str, float], accept: Callable[[Any], float | None]
) -> float | None:
    """A row that has none of the named columns keeps its own reward, if its trainer writes one."""
    if any(path in row or path.partition(".")[0] in row for path in weights):
        return _weighted_sum((accept(lookup(row, path)), w) for path, w in weights.items())
    if layout.reward_parts:
        parts = [] if weights else list(layout.reward_parts(row).values())
        return _weighted_sum((values.number(part), 1.0) for part in parts)
    return next((r for s in layout.reward if (r := accept(lookup(row, s))) is not None), None)


def _weighted_sum(parts: Iterable[tuple[float | None, float]]) -> float | None:
    terms = [score * weight for score, weight in parts if score is not None]
    return values.number(sum(terms)) if terms else None


def _previews(columns: Columns, layout: Layout, read: Conversations) -> list[str]:
    texts = columns.of_one_type(layout.response, str) or columns.each(layout.response, values.text)
    previews = [text[: values.PREVIEW_LENGTH] if text else "" for text in texts]
    if not all(previews):
        previews = [preview or read()[row].preview for row, preview in enumerate(previews)]
    try:
        "".join(previews).encode()
    except UnicodeEncodeError:
        return list(map(encodable, previews))
    return previews


def _metadata(columns: Columns, read: frozenset[str]) -> dict[str, list[str | None]]:
    """The metadata that no other column holds, by which samples are filtered and explained."""
    if "metadata" not in columns.keys:
        return {}
    metadata = columns.nested("metadata")
    paths = {key: f"metadata.{key}" for key in metadata.keys if type(key) is str}
    keys = sorted(key for key, path in paths.items() if path not in read)
    found: dict[str, list[str | None]] = {}
    complete: set[str] = set()
    # Rows can have keys of their own, such as ids, and each key costs a pass over all rows.
    for key in keys[: 4 * MOST_METADATA_KEYS]:
        if len(key) <= values.LONGEST_METADATA_VALUE and len(found) < MOST_METADATA_KEYS:
            written, kept = metadata.raw(key) or [], metadata.each([key], values.category)
            if (gaps := kept.count(None)) < len(kept):
                found[key] = kept
            if not gaps or gaps == sum(value is None for value in written):
                complete.add(key)
    named = {encodable(paths[key]): kept for key, kept in found.items()}
    if incomplete := set(keys) - complete:
        named[LEFT_OUT] = _marks(metadata.rows, incomplete, found)
    return named


def _marks(rows: list[Row], keys: set[str], found: dict[str, list[str | None]]) -> list[str | None]:
    left_out = [
        frozenset(
            key
            for key in keys.intersection(row)
            if row[key] is not None and (key not in found or found[key][position] is None)
        )
        for position, row in enumerate(rows)
    ]
    marks = {
        each: "\n".join(map(_key_name, sorted(each)[:MOST_METADATA_KEYS])) for each in set(left_out)
    }
    return [marks[each] or None for each in left_out]


def _key_name(key: str) -> str:
    return printable(shortened(key, values.LONGEST_METADATA_VALUE))
