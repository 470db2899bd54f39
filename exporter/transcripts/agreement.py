"""Whether a row of a conversation file can be that of a sample, by what both of them hold."""

import math
from collections.abc import Sequence

from exporter.containers.torch import plain
from exporter.formats.format import Row
from exporter.samples import values
from exporter.transcripts.leaf import Leaf
from exporter.transcripts.messages import messages_of

COMPARED_CHARACTERS = 200


def facts_of(leaf: Leaf) -> Row:
    with leaf.open() as sample:
        keys = ("group_index", "status", "reward", "prompt", "response")
        return {key: plain(sample.get(key)) for key in keys}


def agrees(row: Row, sample: Row) -> bool:
    ours, theirs = (
        values.reward(each.get("reward"), ("score", "reward")) for each in (row, sample)
    )
    # The dump may hold as float32 what the row has as text.
    if ours is not None and theirs is not None and not math.isclose(ours, theirs, rel_tol=1e-6):
        return False
    pairs = [
        (values.integer(row.get("group_index")), values.integer(sample["group_index"])),
        (values.status(row.get("status")), values.status(sample["status"])),
    ]
    if type(row.get("prompt")) is type(sample["prompt"]):
        pairs.append((row.get("prompt"), sample["prompt"]))
    return all(one == other for one, other in pairs if one is not None and other is not None)


def reply_is_in_response(row: Row, sample: Row) -> bool | None:
    """None if there is nothing to compare."""
    replies = [m for m in reversed(messages_of(row.get("messages"))) if m.role == "assistant"]
    texts = (*(reply.content for reply in replies), *(reply.reasoning for reply in replies))
    last = next(filter(None, ("".join((text or "").split()) for text in texts)), None)
    if not last or not isinstance(sample["response"], str) or not sample["response"]:
        return None
    return last[:COMPARED_CHARACTERS] in "".join(sample["response"].split())


def owners(rows: Sequence[Row], samples: Sequence[Row]) -> list[list[int]] | None:
    """The samples that each row can belong to, given that rows are in the order of samples."""
    fits = []
    for row in rows:
        agreeing = [n for n, sample in enumerate(samples) if agrees(row, sample)]
        echoes = {n: reply_is_in_response(row, samples[n]) for n in agreeing}
        fits.append(
            [n for n in agreeing if echoes[n] is not False] if any(echoes.values()) else agreeing
        )
    earliest = _ascending_choice(fits)
    latest = _ascending_choice([[-n for n in reversed(fit)] for fit in reversed(fits)])
    if earliest is None or latest is None:
        return None
    bounds = zip(fits, earliest, reversed(latest), strict=True)
    return [[n for n in fit if first <= n <= -last] for fit, first, last in bounds]


def _ascending_choice(fits: list[list[int]]) -> list[int] | None:
    chosen: list[int] = []
    for fit in fits:
        choice = next((n for n in fit if not chosen or n > chosen[-1]), None)
        if choice is None:
            return None
        chosen.append(choice)
    return chosen
