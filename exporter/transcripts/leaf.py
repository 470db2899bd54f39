"""Samples, read back from where the index says that they lie."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.errors import DumpError, Gone
from exporter.formats.format import Progress, Row
from exporter.formats.registry import format_of
from exporter.formats.torch.values import plain
from exporter.signals.table import NUMBERS
from exporter.trainers.layout import Layout, Sources, first_present


@dataclass(frozen=True)
class Leaves:
    """Samples of one file. Results name a sample by its position in `numbers`."""

    path: str
    layout: Layout
    bookmark: bytes
    numbers: NDArray[np.void]
    """Their rows of `SampleTable.numbers`, in any order."""

    def fetch(
        self, progress: Progress, containing: str | None = None
    ) -> Generator[tuple[int, Row | Gone], None, None]:
        """Whole samples in the order of the file, or Gone for each that it no longer holds.

        Lazy values can be loaded until the next sample is taken. Samples that cannot contain the
        text may be left out.
        """
        numbers, done = self.numbers, 0
        if not len(numbers):
            return
        offsets, digests = (np.ascontiguousarray(numbers[name]) for name in ("offset", "digest"))
        order = offsets.argsort(kind="stable")
        # One row can hold a whole step, and is decoded once for all its samples.
        is_next_row = np.diff(offsets[order]).astype(bool) | np.diff(digests[order]).astype(bool)
        starts = np.flatnonzero(np.concatenate([[True], is_next_row, [True]]))
        rows = numbers.take(order[starts[:-1]])
        beside, containing = self.layout.beside, None if self.layout.beside else containing
        try:
            with format_of(self.path).open(self.path, progress) as file:
                for at, row in file.fetch(rows, self.bookmark, containing):
                    samples = [] if row is None else self.layout.samples_in(row)
                    for own in range(starts[at], starts[at + 1]):
                        position, done = order.item(own), own + 1
                        if (leaf := numbers["leaf"].item(position)) >= len(samples):
                            yield position, self.gone()
                        elif beside:
                            yield position, beside(PurePath(self.path), samples[leaf])
                        else:
                            yield position, samples[leaf]
        except (FileNotFoundError, NotADirectoryError, DumpError) as error:
            gone = self.gone(is_deleted=isinstance(error, OSError))
            yield from ((position, gone) for position in order[done:].tolist())

    def gone(self, is_deleted: bool = False) -> Gone:
        what = "been deleted" if is_deleted else "changed since this sample was indexed"
        return Gone(f"the text is gone: {self.path} has {what}")


@dataclass(frozen=True)
class Leaf:
    """Where one sample lies."""

    path: str
    layout: Layout
    bookmark: bytes
    offset: int
    length: int
    number: int
    """Among the samples of its row."""
    digest: int
    bulk_digest: int = 0

    @contextmanager
    def open(self) -> Iterator[Row]:
        """Raises Gone unless the file still holds this very sample. Lazy values load inside."""
        numbers = np.zeros(1, NUMBERS)
        place = self.offset, self.length, self.number, self.digest, self.bulk_digest
        numbers[["offset", "length", "leaf", "digest", "bulk_digest"]] = place
        leaves = Leaves(self.path, self.layout, self.bookmark, numbers)
        with closing(leaves.fetch(lambda: None)) as results:
            _, row = next(results)
            if isinstance(row, Gone):
                raise row
            try:
                yield row
            except DumpError:
                raise leaves.gone() from None


def shown(row: Row, sources: Sources) -> Any:
    """A field in a form that JSON can hold."""
    return plain(first_present(row, sources))
