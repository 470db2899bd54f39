"""One open `torch.save` file."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

from exporter.containers.torch import screen
from exporter.containers.torch.archive import PICKLE, Archive
from exporter.containers.torch.digest import Digester
from exporter.containers.torch.directory import Directory, Span
from exporter.containers.torch.machine import Machine
from exporter.containers.torch.memo import Memo
from exporter.containers.torch.source import Source
from exporter.containers.torch.values import Record
from exporter.containers.torch.walk import Walk


class TorchFile:
    """Any call may raise `Incomplete`, `Unreadable`, `NotADump` or `OSError`, and nothing else.

    `progress` is called before each read from the file. Not for use by several threads at once.
    """

    header: dict[Any, Any]
    """The top dict without its samples, once `samples()` is exhausted."""

    directory: bytes
    """What `sample_at` needs, once `samples()` is exhausted."""

    def __init__(
        self, path: str | os.PathLike[str], progress: Callable[[], None] | None = None
    ) -> None:
        self._source = Source(path, progress)
        try:
            with self._source.unchanged():
                self._archive = Archive(self._source)
                self._pickle = self._archive.entry(PICKLE)
                screen.check_protocol(self._pickle)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()

    @cached_property
    def fingerprint(self) -> str | None:
        """Equal for equal content under any name. None if the file was saved without checksums."""
        return self._archive.fingerprint()

    def samples(self) -> Iterator[Record]:
        """Streams the samples. They count only if the iteration ends without an error."""
        with self._source.unchanged():
            screen.check_mentions_samples(self._pickle)
            walk = Walk(self._archive, self._pickle)
            yield from walk.records()
        self.header = walk.header
        self.directory = walk.directory.to_bytes()

    def sample_at(self, offset: int, directory: bytes) -> Record:
        """Reads one sample. Its digest tells whether it is still the one that was there."""
        memo = Memo(self._pickle, Directory.from_bytes(directory))
        span = memo.directory.sample_at(offset)
        with self._source.unchanged():
            sample = Machine(self._archive, memo, span).value()
            return Record(sample, offset, span.stop - offset, Digester().digest(sample))

    def load(self) -> Any:
        """The whole saved value, with its bulk left lazy."""
        memo = Memo(self._pickle, Directory())
        machine = Machine(self._archive, memo, Span(0, self._pickle.size, 0))
        with self._source.unchanged():
            value = machine.value()
            if not machine.stopped:
                raise machine.damage("it has no end")
        return value
