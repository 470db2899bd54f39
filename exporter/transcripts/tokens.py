"""A window of a sample's per-token values."""

import os
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from exporter import storage
from exporter.formats.format import Row
from exporter.formats.torch.values import LazyList
from exporter.signals import values
from exporter.storage.store import Signature
from exporter.text import encodable
from exporter.transcripts.train import TrainRow
from exporter.transcripts.train_dumps import Vector, vector

USUAL_WINDOW = 2000
WIDEST_WINDOW = 20_000


class Token(msgspec.Struct, gc=False):
    """One position of a sample. The prompt's tokens have no values."""

    position: int
    token_id: int | None
    text: str | None
    loss_mask: int | None
    rollout_log_prob: float | None
    train_log_prob: float | None
    advantage: float | None
    entropy: float | None


class TokenWindow(NamedTuple):
    """Some consecutive tokens, how many the sample has, and why they have no text."""

    rows: list[Token]
    total: int
    note: str | None = None


class _NoTokenizer(Exception):
    """There is a tokenizer file, but it cannot be used."""


def token_window(
    sample: Row, train: TrainRow, dump: str, start: int | None, end: int | None
) -> TokenWindow:
    """Positions count from the start of the prompt. The usual window begins with the response."""
    ids = vector(sample.get("tokens"))
    if ids is None:
        return TokenWindow([], 0)
    length = values.count(sample.get("response_length"))
    first = max(len(ids) - length, 0) if length is not None else 0
    if start is None:
        start = first if end is None or end > first else 0
        # A window that cannot hold all that was asked for keeps the end that was named.
        start = max(start, min(end or 0, len(ids)) - WIDEST_WINDOW)
    end = min(start + USUAL_WINDOW if end is None else end, start + WIDEST_WINDOW, len(ids))

    def column(train_name: str, own_name: str | None = None) -> list[float | None]:
        numbers = train.columns.get(train_name)
        if numbers is None and own_name:
            numbers = vector(sample.get(own_name))
        return _aligned(numbers, len(ids), start, end)

    token_ids = [values.integer(number) for number in ids[start:end].tolist()]
    try:
        tokenizer, note = _tokenizer_beside(dump), None
    except _NoTokenizer as error:
        tokenizer, note = None, encodable(str(error))
    rows = map(
        Token,
        range(start, end),
        token_ids,
        _texts(sample, token_ids, tokenizer, len(ids), start),
        map(values.integer, column("loss_masks", "loss_mask")),
        column("rollout_log_probs", "rollout_log_probs"),
        column("log_probs"),
        column("advantages"),
        column("entropy"),
    )
    return TokenWindow(list(rows), len(ids), note)


def _aligned(numbers: Vector | None, total: int, start: int, end: int) -> list[float | None]:
    """Per-token values end where the tokens end."""
    first = total if numbers is None or len(numbers) > total else total - len(numbers)
    return [
        None if numbers is None or at < first else values.number(float(numbers[at - first]))
        for at in range(start, end)
    ]


def _texts(
    sample: Row, ids: list[int | None], tokenizer: Any, total: int, start: int
) -> list[str | None]:
    if tokenizer:
        texts = {token_id: _decoded(tokenizer, token_id) for token_id in set(ids)}
        return [texts[token_id] for token_id in ids]
    decoded = sample.get("decoded_tokens")
    decoded = decoded.load() if isinstance(decoded, LazyList) else decoded
    if not isinstance(decoded, list) or len(decoded) > total:
        return [None] * len(ids)
    padded = ([None] * (total - len(decoded)) + decoded)[start : start + len(ids)]
    return [encodable(text) if isinstance(text, str) else None for text in padded]


def _decoded(tokenizer: Any, token_id: int | None) -> str | None:
    if (
        token_id is None
        or not 0 <= token_id < 2**32
        or not (piece := tokenizer.id_to_token(token_id))
    ):
        return None
    text: str = tokenizer.decode([token_id], skip_special_tokens=False)
    # SentencePiece drops the space at the start of a text, and each token is decoded as one.
    spaces = len(piece) - len(piece.lstrip("\u2581"))
    return " " * spaces + text.lstrip(" \u2581") if spaces else text


def _tokenizer_beside(dump: str) -> Any:
    path = os.path.join(os.path.dirname(os.path.dirname(dump)), "tokenizer", "tokenizer.json")
    return _load_tokenizer(path, version) if (version := storage.signature(path)) else None


@lru_cache(maxsize=1)
def _load_tokenizer(path: str, _version: Signature) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise _NoTokenizer("Install the tokenizers extra to see the text of tokens.") from None
    with storage.open_file(path) as file:
        content = file.readall()
    try:
        tokenizer = Tokenizer.from_str(content.decode())
        # From version 1 on, only a compiled tokenizer decodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing more specific.
        raise _NoTokenizer(f"{path} is not a usable tokenizer: {error}") from None
