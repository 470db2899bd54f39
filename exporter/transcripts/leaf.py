"""Samples, read back from where the index says that they lie, and searched for a text."""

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
from exporter.formats.torch.values import LazyList, LazyText, Placeholder, plain
from exporter.signals.table import NUMBERS
from exporter.text import encodable
from exporter.trainers.layout import Layout, Sources, first_present

EXCERPT_MARGIN = 80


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
        order, done = np.argsort(self.numbers["offset"], kind="stable"), 0
        if not len(order):
            return
        # Taking whole records is ten times faster than taking them field by field.
        numbers = self.numbers.take(order)
        # One row can hold a whole step, and is decoded once for all its samples.
        places = numbers[["offset", "digest"]]
        starts = [0, *(np.flatnonzero(places[1:] != places[:-1]) + 1).tolist(), len(numbers)]
        beside, containing = self.layout.beside, None if self.layout.beside else containing
        try:
            with format_of(self.path).open(self.path, progress) as file:
                for at, row in file.fetch(numbers.take(starts[:-1]), self.bookmark, containing):
                    samples = [] if row is None else self.layout.samples_in(row)
                    for own in range(starts[at], starts[at + 1]):
                        leaf, done = int(numbers["leaf"][own]), own + 1
                        if leaf >= len(samples):
                            yield int(order[own]), self.gone()
                        else:
                            sample = samples[leaf]
                            yield (
                                int(order[own]),
                                beside(PurePath(self.path), sample) if beside else sample,
                            )
        except (FileNotFoundError, NotADirectoryError, DumpError) as error:
            gone = self.gone(is_deleted=isinstance(error, OSError))
            yield from ((position, gone) for position in order[done:].tolist())

    def find(self, text: str, progress: Progress) -> Iterator[tuple[int, str | Gone]]:
        """An excerpt of each sample that contains the text, or Gone for each that is not there."""
        for position, row in self.fetch(progress, containing=text):
            try:
                found = row if isinstance(row, Gone) else excerpt(row, text)
            except DumpError:
                found = self.gone()
            if found is not None:
                yield position, found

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


def excerpt(sample: Row, text: str) -> str | None:
    """The surroundings of the text's first occurrence in a string or key of the sample.

    A field whose whole value is that number counts too, since ids are often numbers.
    """
    is_number = text.removeprefix("-").replace(".", "", 1).isdecimal()
    # A long list at the top has a number or a token for each token, and is slow to load.
    waiting = [part for part in _parts_of(sample) if not isinstance(part, LazyList)]
    # The values of a torch file can be shared, and can contain themselves.
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            if (at := value.find(text)) >= 0:
                start, stop = max(at - EXCERPT_MARGIN, 0), at + len(text) + EXCERPT_MARGIN
                return encodable("…" * (start > 0) + value[start:stop] + "…" * (stop < len(value)))
        elif not isinstance(value, int | float | None) and id(value) not in seen:
            seen[id(value)] = value
            waiting += _parts_of(value)
        elif is_number and isinstance(value, int | float) and str(plain(value)) == text:
            return text
    return None


def _parts_of(value: Any) -> list[Any]:
    """Last first."""
    match value:
        case dict():
            return [part for key in reversed(value) for part in (value[key], key)]
        case list() | tuple() if not set(map(type, value)) <= {int, float}:
            return list(reversed(value))
        case LazyText() | LazyList():
            return [value.load()]
        case Placeholder():
            return [value.state, value.args]
    return []


def shown(row: Row, sources: Sources) -> Any:
    """A field in a form that JSON can hold."""
    return plain(first_present(row, sources))
