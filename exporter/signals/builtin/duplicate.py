"""An earlier episode of the sample's group has the same text."""

import numpy as np
from xxhash import xxh3_64_intdigest

from exporter.signals.conversation import Conversation
from exporter.signals.signal import Rows, Signal
from exporter.signals.step import StepSamples
from exporter.signals.table import FLAG, Coded, Values, codes_of

# Shorter answers are equal by nature.
SHORTEST = 40
# Sampled texts that have parted hardly ever come to the same length and the same end.
WINDOW = 1000
_COLUMN = "response_digest"


def _digest(conversation: Conversation | None) -> int | None:
    if conversation is None or len(text := conversation.text("response")) < SHORTEST:
        return None
    if len(text) > 2 * WINDOW:
        text = f"{text[:WINDOW]}{len(text)}{text[-WINDOW:]}"
    encoding = "ascii" if text.isascii() else "utf-16"
    return xxh3_64_intdigest(text.encode(encoding, "surrogatepass")) >> 32


def _read(rows: Rows) -> dict[str, Values]:
    """A group's rows may arrive apart, so they are compared once their step is together."""
    if any(digests := list(map(_digest, rows.written))):
        rows.table.coded[_COLUMN] = Coded.of(digests)
    return {}


def _derive(step: StepSamples) -> Values:
    if (digests := step.table.coded.get(_COLUMN)) is None:
        return np.full(len(step), np.nan, FLAG)
    alike = codes_of(step.group_codes, digests.codes)
    firsts = np.unique(alike, return_index=True)[1][alike]
    is_known = (step.group_codes >= 0) & ~digests.is_none
    return np.where(is_known, step.indices[firsts] != step.indices, np.nan).astype(FLAG)


DUPLICATE = Signal(
    name="duplicate",
    kind="flag",
    subject="the share of samples that repeat another of their group",
    read=_read,
    derive=_derive,
    least_shift=0.3,
    grows_with_reward=True,
)
