"""The rules that turn a trainer's rows into samples."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.layouts.custom import CustomLayout
from exporter.layouts.layout import Layout, Source
from exporter.samples import values
from exporter.samples.columns import Columns
from exporter.samples.table import MISSING, Coded, SampleTable, blank_numbers
from exporter.text import encodable

MOST_METADATA_KEYS = 32
MOST_METADATA_VALUES = 64
LONGEST_METADATA_VALUE = 80

_WHOLE_REASONS = ("metadata.rollout_stop_reason", "rollout_stop_reason")
_CUT_REASONS = ("metadata.stop_reason", "stop_reason")
_TURNS = ("metadata.rollout_turns", "rollout_turns")


class ReadingSettings(msgspec.Struct, frozen=True):
    """Everything that decides what a dump's rows mean. When it changes, dumps are read again."""

    stop_reason_fallback: str | None = None
    reward_keys: tuple[str, ...] = ("score", "reward")
    layouts: tuple[CustomLayout, ...] = ()
    stop_reason_field: str | None = None
    reward_columns: dict[str, float] = {}


def sample_keys(layout: Layout, settings: ReadingSettings) -> set[str]:
    """The top-level keys that `extract` can look at."""
    paths = _paths_read(layout, settings)
    return {*layout.also_reads, *paths, *(path.partition(".")[0] for path in paths)}


def previewed_key(layout: Layout, settings: ReadingSettings) -> str | None:
    """The top-level key of the response, if nothing but its preview is made from it."""
    other_keys = sample_keys(replace(layout, response=()), settings)
    key = next(iter(layout.response), None)
    return key if isinstance(key, str) and "." not in key and key not in other_keys else None


def extract(columns: Columns, layout: Layout, settings: ReadingSettings) -> SampleTable:
    """Where each sample lies in its file is left for the caller to fill in."""
    numbers = blank_numbers(len(columns.rows))
    numbers["index"], numbers["index_is_hash"] = _indices(columns, layout)
    numbers["turns"] = columns.integers((*_TURNS, *layout.turns), values.count)
    numbers["response_length"] = columns.integers(layout.response_length, values.count)
    numbers["reward"] = _rewards(columns, layout, settings)

    endings = Coded.of(columns.first(_reason_rules(layout, settings)))
    groups = columns.of_one_type(layout.group, int)
    if not groups or None in (values.integer(min(groups)), values.integer(max(groups))):
        groups = columns.each(layout.group, values.identity)
    coded = {
        "stop_reason": endings.renamed([ending and ending[0] for ending in endings.names]),
        "stop_detail": endings.renamed([ending and ending[1] for ending in endings.names]),
        "status": Coded.of(columns.each(layout.status, values.status)),
        "group": Coded.of(groups),
        "dataset": Coded.of(columns.each(layout.dataset, values.name)),
        **dict(_metadata_columns(columns, _paths_read(layout, settings))),
    }
    return SampleTable(numbers, coded, _previews(columns, layout))


def _paths_read(layout: Layout, settings: ReadingSettings) -> set[str]:
    sources = (
        *(source for source, _ in _reason_rules(layout, settings)),
        *(*_TURNS, *layout.turns, *layout.index, *layout.group, *layout.status, *layout.reward),
        *(*layout.response_length, *layout.dataset, *layout.response),
    )
    return {source for source in sources if isinstance(source, str)}


def _reason_rules(
    layout: Layout, settings: ReadingSettings
) -> list[tuple[Source, Callable[[Any], tuple[str, str] | None]]]:
    rules: list[tuple[Source, Callable[[Any], tuple[str, str] | None]]] = [
        *((source, values.whole_reason) for source in _WHOLE_REASONS),
        *((source, values.cut_reason) for source in (*_CUT_REASONS, *layout.stop_reason)),
    ]
    if settings.stop_reason_fallback == "status":
        # The status as it is exported, which several layouts work out from other fields.
        return rules + [(source, values.status_as_reason) for source in layout.status]
    if settings.stop_reason_fallback:
        rules.append((settings.stop_reason_fallback, values.cut_reason))
    return rules


def _indices(columns: Columns, layout: Layout) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    indices = columns.integers(layout.index, values.integer)
    hashed = np.zeros(len(indices), bool)
    if (missing := np.flatnonzero(indices == MISSING).tolist()) and layout.index:
        identities = columns.each(layout.index, values.identity)
        for row in missing:
            if isinstance(identity := identities[row], str):
                indices[row], hashed[row] = int(identity, 16) >> 1, True
    return indices, hashed


def _rewards(columns: Columns, layout: Layout, settings: ReadingSettings) -> NDArray[np.float64]:
    if floats := columns.of_one_type(layout.reward, float):
        rewards = np.array(floats, np.float64)
        if np.isfinite(rewards).all():
            return rewards
    accept = partial(values.reward, keys=settings.reward_keys)
    return np.array(columns.each(layout.reward, accept), np.float64)


def _previews(columns: Columns, layout: Layout) -> list[str]:
    if texts := columns.of_one_type(layout.response, str):
        previews = [text[: values.PREVIEW_LENGTH] for text in texts]
    else:
        previews = [preview or "" for preview in columns.each(layout.response, values.preview)]
    try:
        "".join(previews).encode()
    except UnicodeEncodeError:
        return list(map(encodable, previews))
    return previews


def _metadata_columns(columns: Columns, already_read: set[str]) -> Iterator[tuple[str, Coded]]:
    """Metadata with few distinct values, among which a shift may be concentrated."""
    if "metadata" not in columns.keys:
        return
    metadata, kept = columns.nested("metadata"), 0
    keys = sorted(key for key in metadata.keys if type(key) is str)
    for key in keys[: 8 * MOST_METADATA_KEYS]:
        if f"metadata.{key}" in already_read or len(key) > LONGEST_METADATA_VALUE:
            continue
        found = metadata.of_one_type((key,), str, int, bool, type(None))
        if found is None or len(set(found)) > MOST_METADATA_VALUES:
            continue
        column = Coded.of(found)
        if all(map(_is_short, column.names)):
            names = [None if name is None else encodable(str(name)) for name in column.names]
            yield encodable(f"metadata.{key}"), column.renamed(names)
            if (kept := kept + 1) == MOST_METADATA_KEYS:
                return


def _is_short(value: str | int | None) -> bool:
    if isinstance(value, str):
        return len(value) <= LONGEST_METADATA_VALUE
    return value is None or value.bit_length() < 64
