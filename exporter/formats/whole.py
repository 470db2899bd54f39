"""JSON that is written whole and not line by line: an array of rows, or one indented object.

Each row is located as a line is, and so is fetched and searched like one.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from exporter.errors import Incomplete
from exporter.formats.format import (
    FIRST_ROWS,
    LOCATION,
    LONGEST_ROW,
    OVERLONG,
    Chunk,
    Empty,
    Format,
    Progress,
    Row,
    Unfinished,
    Wanted,
    WrongForm,
)
from exporter.formats.json_text import (
    LENIENT,
    BadLine,
    RowDecoder,
    content_of,
    is_indented,
    misformat,
)
from exporter.formats.jsonl import JsonlFile
from exporter.formats.lines import BUFFER_SIZE, READ_SIZE

ROWS_AT_ONCE = 256
_OPENS = re.compile(rb"\[\s*[{\]]")
_ITEM = re.compile(r"[^\s,]")


class JsonFile(JsonlFile):
    """Lines, unless its start shows otherwise. Then it has no bookmark, and is always read anew."""

    def __init__(self, path: str, progress: Progress, may_be_document: bool = False) -> None:
        super().__init__(path, progress)
        self._may_be_document = may_be_document
        self._whole: Callable[[RowDecoder, int], Iterator[Chunk]] | None = None

    def bookmark(self) -> dict[str, Any]:
        return {} if self._whole else super().bookmark()

    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        start = content_of(self._reader.text_at(0, BUFFER_SIZE))
        if _OPENS.match(start):
            self.unit, self._whole = "item", self._array
        elif self._may_be_document and (start == b"{" or is_indented(start)):
            self._whole = self._document
        if not self._whole:
            yield from super().first_rows(wanted)
        elif (first := next(self._whole(RowDecoder(), FIRST_ROWS), None)) and first.rows:
            yield from first.rows
        else:
            raise Empty("it is empty")

    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        if self._whole:
            return self._whole(RowDecoder(wanted.keys), ROWS_AT_ONCE)
        return super().read(wanted, at_rest)

    def _document(self, decoder: RowDecoder, most: int) -> Iterator[Chunk]:
        pieces = [head := self._reader.text_at(0, BUFFER_SIZE)]
        while pieces[-1] and len(pieces) * BUFFER_SIZE <= LONGEST_ROW + BUFFER_SIZE:
            pieces.append(self._stream.read(BUFFER_SIZE))
        if len(text := b"".join(pieces)) > LONGEST_ROW:
            raise WrongForm(f"the document is {OVERLONG}", head)
        if not (chunk := _chunk_of([(1, (0, text))], decoder)).rows:
            # Only the outermost braces are not indented.
            if not text.rstrip().endswith(b"\n}"):
                raise Unfinished("the document is not finished")
            is_several = b"{" in text.partition(b"\n}")[2]
            cause = misformat(head, self.path) if is_several else None
            raise WrongForm(cause or f"the document is {chunk.faults[0][1]}", head)
        yield chunk

    def _array(self, decoder: RowDecoder, most: int) -> Iterator[Chunk]:
        items = enumerate(self._items(), 1)
        while some := list(islice(items, most)):
            yield _chunk_of(some, decoder)

    def _items(self) -> Iterator[tuple[int, bytes]]:
        """In Latin-1 a character is a byte, and JSON's own characters are the same as in UTF-8."""
        base, size = self._reader.text_at(0, BUFFER_SIZE).index(b"[") + 1, READ_SIZE
        while True:
            data = self._reader.text_at(base, size)
            text, at = data.decode("latin-1"), 0
            try:
                while not text.startswith("]", start := _next_item(text, at)):
                    if (end := LENIENT.raw_decode(text, start)[1]) == size:
                        break  # A number may go on.
                    yield base + start, data[start : (at := end)]
                else:
                    return
            except RecursionError:
                raise WrongForm("an item of the array is nested too deeply") from None
            except ValueError:
                if len(data) < size and data.rstrip().endswith(b"]"):
                    raise WrongForm(f"the array is not JSON after byte {base + at:,}") from None
                if len(data) < size:
                    raise Incomplete("the array is not finished") from None
            base, size = base + at, READ_SIZE if at else 2 * size
            if size > 2 * LONGEST_ROW:
                raise WrongForm(f"an item of the array is not JSON, or is {OVERLONG}")


def _next_item(text: str, at: int) -> int:
    return found.start() if (found := _ITEM.search(text, at)) else len(text)


def _chunk_of(items: list[tuple[int, tuple[int, bytes]]], decoder: RowDecoder) -> Chunk:
    rows, numbers, places, faults = [], [], [], []
    for number, (offset, text) in items:
        try:
            rows.append(decoder.row(text))
            numbers.append(number)
            places.append((offset, len(text), xxh3_64_intdigest(content_of(text)), 0))
        except BadLine as fault:
            faults.append((number, str(fault)))
    return Chunk(rows, np.array(numbers, np.int64), np.array(places, LOCATION), faults)


JSONL = Format("jsonl", (".jsonl", ".ndjson"), JsonFile, can_grow=True)
JSON = Format("json", (".json",), partial(JsonFile, may_be_document=True), can_grow=True)
