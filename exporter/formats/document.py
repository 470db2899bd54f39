"""A `.json` file: one indented object, which is its only row, or else an array or lines."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from exporter.formats.array import ArrayFile
from exporter.formats.format import (
    LOCATION,
    LONGEST_ROW,
    OVERLONG,
    Chunk,
    Format,
    Row,
    Unfinished,
    Wanted,
    WrongForm,
)
from exporter.formats.json_text import BadLine, RowDecoder, content_of, is_indented, misformat
from exporter.formats.lines import BUFFER_SIZE


class JsonFile(ArrayFile):
    """A document is fetched like one long line. It is small, so it is always read anew."""

    @cached_property
    def _text(self) -> bytes | None:
        """None for a file of lines."""
        pieces = [self._reader.text_at(0, BUFFER_SIZE)]
        if (start := content_of(pieces[0])) != b"{" and not is_indented(start):
            return None
        while pieces[-1] and len(pieces) * BUFFER_SIZE <= LONGEST_ROW + BUFFER_SIZE:
            pieces.append(self._stream.read(BUFFER_SIZE))
        return b"".join(pieces)

    @cached_property
    def _row(self) -> Row:
        text = self._text or b""
        head = text[:BUFFER_SIZE]
        if len(text) > LONGEST_ROW:
            raise WrongForm(f"the document is {OVERLONG}", head)
        try:
            return RowDecoder().row(text)
        except BadLine as fault:
            # Only the outermost braces are not indented.
            if not text.rstrip().endswith(b"\n}"):
                raise Unfinished("the document is not finished") from None
            is_several = b"{" in text.partition(b"\n}")[2]
            cause = misformat(head, self.path) if is_several else None
            raise WrongForm(cause or f"the document is {fault}", head) from None

    def bookmark(self) -> dict[str, Any]:
        return super().bookmark() if self._text is None else {}

    def first_rows(self, wanted: Wanted) -> Iterator[Row]:
        yield from super().first_rows(wanted) if self._text is None else [self._row]

    def read(self, wanted: Wanted, at_rest: bool) -> Iterator[Chunk]:
        if self._text is None:
            yield from super().read(wanted, at_rest)
        else:
            location = 0, len(self._text), xxh3_64_intdigest(content_of(self._text)), 0
            yield Chunk([self._row], np.ones(1, np.int64), np.array([location], LOCATION))


JSON = Format("json", (".json",), JsonFile, can_grow=True)
