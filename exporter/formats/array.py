"""A JSON array of rows. Each is located as a line is, and so is fetched and searched like one."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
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
    Row,
    Wanted,
    WrongForm,
)
from exporter.formats.json_text import BadLine, RowDecoder, content_of
from exporter.formats.jsonl import JsonlFile
from exporter.formats.lines import BUFFER_SIZE, READ_SIZE

ROWS_AT_ONCE = 256
_OPENS = re.compile(rb"\[\s*[{\]]")
_ITEM = re.compile(r"[^\s,]")
_end_of_value = json.JSONDecoder(strict=False).raw_decode


def _next_item(text: str, at: int) -> int:
    return found.start() if (found := _ITEM.search(text, at)) else len(text)


class ArrayFile(JsonlFile):
    """An array, or else lines. An array is written whole, so it is always read anew."""

    @cached_property
    def _is_array(self) -> bool:
        return _OPENS.match(content_of(self._reader.text_at(0, BUFFER_SIZE))) is not None

    def bookmark(self) -> dict[str, Any]:
        return {} if self._is_array else super().bookmark()

    def resume(self, bookmark: bytes) -> bool:
        # Only lines go on, and another look at the start of a gzip file would lose the place in it.
        if resumes := super().resume(bookmark):
            self._is_array = False
        return resumes

    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        if not self._is_array:
            yield from super().first_rows(wanted)
        elif rows := self._chunk_of(list(islice(self._items(), FIRST_ROWS)), 0, RowDecoder()).rows:
            yield from rows
        else:
            raise Empty("it is empty")

    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        if not self._is_array:
            yield from super().read(wanted, at_rest)
            return
        self.unit, items, done = "item", self._items(), 0
        while some := list(islice(items, ROWS_AT_ONCE)):
            yield self._chunk_of(some, done, RowDecoder(wanted.keys))
            done += len(some)

    def _items(self) -> Iterator[tuple[int, bytes]]:
        """In Latin-1 a character is a byte, and JSON's own characters are the same as in UTF-8."""
        base, size = self._reader.text_at(0, BUFFER_SIZE).index(b"[") + 1, READ_SIZE
        while True:
            data = self._reader.text_at(base, size)
            text, at = data.decode("latin-1"), 0
            try:
                while not text.startswith("]", start := _next_item(text, at)):
                    if (end := _end_of_value(text, start)[1]) == size:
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

    @staticmethod
    def _chunk_of(items: list[tuple[int, bytes]], before: int, decoder: RowDecoder) -> Chunk:
        rows, numbers, places, faults = [], [], [], []
        for number, (offset, text) in enumerate(items, before + 1):
            try:
                rows.append(decoder.row(text))
                numbers.append(number)
                places.append((offset, len(text), xxh3_64_intdigest(text), 0))
            except BadLine as fault:
                faults.append((number, str(fault)))
        return Chunk(rows, np.array(numbers, np.int64), np.array(places, LOCATION), faults)


JSONL = Format("jsonl", (".jsonl", ".ndjson"), ArrayFile, can_grow=True)
