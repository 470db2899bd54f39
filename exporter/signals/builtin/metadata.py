"""Each numeric or boolean metadata key. Nobody has said what it means, so it never alerts."""

import numpy as np

from exporter.signals import values
from exporter.signals.signal import Rows, Signal, is_name
from exporter.signals.table import FLAG, NUMBER, Values
from exporter.text import encodable

MOST_KEYS = 32


def _read(rows: Rows) -> dict[str, Values]:
    if "metadata" not in rows.columns.keys:
        return {}
    metadata = rows.columns.nested("metadata")
    found: dict[str, Values] = {}
    # Rows can have keys of their own, such as ids, and each key costs a pass over all rows.
    for key in sorted(filter(is_name, metadata.keys))[: 8 * MOST_KEYS]:
        if f"metadata.{key}" in rows.paths or len(found) == MOST_KEYS:
            continue
        if types := metadata.types(key) & {bool, int, float}:
            written = metadata.raw(key) or ()
            numbers = [None if type(each) is str else values.number(each) for each in written]
            if numbers.count(None) < len(numbers):
                kind = FLAG if types == {bool} else NUMBER
                found[f"meta.{encodable(key)}"] = np.array(numbers, kind)
    return found


METADATA = Signal(
    name="meta.*",
    kind="number",
    subject="metadata {}",
    read=_read,
    scale="range",
    bad="never",
    rank=9,
)
