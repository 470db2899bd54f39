"""Decodes JSON rows, says what is wrong with text that is none, and finds text in them."""

import codecs
import json
import re
import shlex
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, TypedDict

import msgspec

from exporter.formats import gzip, zstd
from exporter.formats.format import Row

LENIENT = json.JSONDecoder(strict=False)
_REFUSED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_UNPACKERS = {"gz": "zcat", "zst": "zstdcat", "zstd": "zstdcat"}

# Runs of characters that a writer stores in one way throughout. Left out are those that only some
# writers escape, such as `/` and `<`, those that must be escaped, and the colon that a page puts
# between an argument's name and its value.
_UNIFORM_RUN = re.compile(
    r"[0-9A-Za-z !#$%()*,\-.;?@\[\]^_{|}~]+|[\xa1-\u2027\u202a-\ud7ff\ue000-\ufffc]+"
    r"|[\U00010000-\U0010ffff]+"
)


class BadLine(Exception):
    """The message says why the line is no row."""


class RowDecoder:
    """Builds only the top-level `keys` of a row, or all of them."""

    def __init__(self, keys: Collection[str] | None = None) -> None:
        self._decode = _decoder_of(None if keys is None else frozenset(keys))

    def all_or_none(self, lines: list[bytes]) -> list[Row] | None:
        """The quick way through lines that are all strict JSON objects."""
        try:
            return list(map(self._decode, lines))
        except _REFUSED:
            return None

    def row(self, line: bytes) -> Row:
        try:
            row: Row = self._decode(line)
        except _REFUSED:
            row = _decode_leniently(line)
        if not isinstance(row, dict):
            raise BadLine("not a JSON object")
        return row

    def is_row(self, line: bytes) -> bool:
        try:
            self.row(line)
        except BadLine:
            return False
        return True


@lru_cache
def _decoder_of(keys: frozenset[str] | None) -> Callable[[bytes], Row]:
    if keys is None:
        return msgspec.json.Decoder(Row).decode
    fields = dict.fromkeys(keys, Any)
    make_shape: Any = TypedDict
    return msgspec.json.Decoder(make_shape("Row", fields, total=False)).decode


def decode(text: bytes | memoryview) -> Any:
    """Any JSON value. Raises BadLine."""
    try:
        return msgspec.json.decode(text)
    except _REFUSED:
        return _decode_leniently(bytes(text))


def content_of(line: bytes) -> bytes:
    """A line without what editors add around it."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _decode_leniently(line: bytes) -> Any:
    """Python writes NaN, Infinity and lone surrogates, which are not JSON."""
    try:
        return LENIENT.decode(line.removeprefix(codecs.BOM_UTF8).decode(errors="replace"))
    except json.JSONDecodeError as error:
        line_number = f"line {error.lineno}, " if b"\n" in line.strip() else ""
        cause = error.msg.removesuffix(" at")
        raise BadLine(f"not JSON: {cause} at {line_number}column {error.colno}") from None
    except RecursionError:
        raise BadLine("nested too deeply") from None
    except ValueError:
        raise BadLine("a number has too many digits") from None


def misformat(head: bytes, path: str) -> str | None:
    """If a file that starts with `head` is JSON in another form: which, and how to convert it."""
    source = f"{_UNPACKERS.get(path.rpartition('.')[2].lower(), 'cat')} {shlex.quote(path)}"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return f"UTF-32, not UTF-8; convert it with: {source} | iconv -f UTF-32 -t UTF-8"
    for start, encoding in (
        ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "UTF-16"),
        ((b"{\0", b"[\0"), "UTF-16LE"),
        ((b"\0{\0", b"\0[\0"), "UTF-16BE"),
    ):
        if head.startswith(start):
            return f"UTF-16, not UTF-8; convert it with: {source} | iconv -f {encoding} -t UTF-8"
    if head.startswith(gzip.MAGIC):
        return "gzip data; add .gz to its name"
    if head.startswith(zstd.MAGIC):
        return "zstd data; add .zst to its name"
    text = content_of(head)
    if is_indented(text):
        return f"indented JSON, not one object per line; convert it with: {source} | jq -c ."
    if b"\n" not in text and _goes_on_after_an_object(text):
        return f"objects with no line feed between them; convert it with: {source} | jq -c ."
    return None


def _goes_on_after_an_object(line: bytes) -> bool:
    text = line.decode(errors="replace")
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return text[end:].lstrip().startswith("{")


def is_indented(text: bytes) -> bool:
    """Whether the text starts with an object that continues on the next line."""
    first = text[: text.find(b"\n") + 1]
    is_open = first.startswith(b"{") and first.rstrip().endswith((b"{", b"[", b","))
    return is_open and text[len(first) :].lstrip().startswith(b'"')


def spellings(text: str) -> list[set[bytes]]:
    """For each of some parts of the text, longest first, the ways in which JSON may store it.

    JSON that contains the text has one spelling of each part.
    """
    parts, runs = [], {run.strip(" ") for run in _UNIFORM_RUN.findall(text)} - {""}
    for run in sorted(runs, key=lambda run: -len(run.encode())):
        escaped = json.dumps(run)[1:-1].encode()
        upper = escaped if run.isascii() else escaped.upper().replace(b"\\U", b"\\u")
        # The arguments of a tool call are JSON inside a JSON string.
        parts.append({run.encode(), escaped, upper, escaped.replace(b"\\", b"\\\\")})
    return parts
