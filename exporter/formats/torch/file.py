"""One open `torch.save` file, and the walk through its samples."""

import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

from exporter import storage
from exporter.errors import NotADump, Unreadable
from exporter.formats.torch import limits
from exporter.formats.torch import opcodes as op
from exporter.formats.torch.archive import PICKLE, Archive, Entry, Source
from exporter.formats.torch.digest import Digester
from exporter.formats.torch.machine import Machine
from exporter.formats.torch.memo import Directory, Memo, Span
from exporter.formats.torch.objects import as_row
from exporter.formats.torch.values import Placeholder, Record
from exporter.storage.store import OpenFile

SAMPLES = "samples"
# The key with the end of its length before it, in four bytes or in one.
_PICKLED_KEYS = (b"\0samples", b"\7samples")

# Pickle is postfix: a value is known to be a sample, and not the first part of one, only when
# enough others lie on top of it. A filled dict can still become part of a short tuple, and anything
# else the start of a whole chain of them. If a part is ever let go too early, the opcode that
# needs it fails: the outcome is a refusal and never a wrong sample.
_ABOVE_A_DICT = 12
_ABOVE_ANYTHING = 3 * limits.NESTING


class TorchFile:
    """Any call may raise `Incomplete`, `Unreadable`, `NotADump` or `OSError`, and nothing else.

    `progress` is called before each read from the file. Not for use by several threads at once.
    """

    header: dict[Any, Any]
    """The top dict without its samples, once `samples()` is exhausted."""

    directory: bytes
    """What `sample_at` needs, once `samples()` is exhausted."""

    def __init__(
        self, file: storage.AnyPath | OpenFile, progress: Callable[[], None] | None = None
    ) -> None:
        self._source = Source(
            file if isinstance(file, OpenFile) else storage.open_file(file), progress
        )
        self._last_memo: Memo | None = None
        self._last_directory = b""
        try:
            with self._source.unchanged():
                self._archive = Archive(self._source)
                self._pickle = self._archive.entry(PICKLE)
                _check_protocol(self._pickle)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.file.close()

    @cached_property
    def fingerprint(self) -> str | None:
        """Equal for equal content under any name. None if the file was saved without checksums."""
        return self._archive.fingerprint()

    def samples(self) -> Iterator[Record]:
        """Streams the samples. They count only if the iteration ends without an error."""
        with self._source.unchanged():
            _check_mentions_samples(self._pickle)
            walk = _Walk(self._archive, self._pickle)
            yield from walk.records()
        self.header = walk.header
        self.directory = walk.directory.to_bytes()

    def sample_at(self, offset: int, directory: bytes) -> Record:
        """Reads one sample. Its digest tells whether it is still the one that was there."""
        if self._last_memo is None or self._last_directory != directory:
            self._last_memo = Memo(self._pickle, Directory.from_bytes(directory))
            self._last_directory = directory
        memo = self._last_memo
        memo.start_again()
        span = memo.directory.sample_at(offset)
        with self._source.unchanged():
            return _record(Machine(self._archive, memo, span).value(), span, Digester())

    def load(self) -> Any:
        """The whole saved value, with its bulk left lazy."""
        memo = Memo(self._pickle, Directory())
        machine = Machine(self._archive, memo, Span(0, self._pickle.size, 0), drops=False)
        with self._source.unchanged():
            value = machine.value()
            if not machine.stopped:
                raise machine.damage("it has no end")
        return value


class _Walk:
    """Walks `{..., "samples": [...]}` and hands out each sample as soon as it is whole."""

    def __init__(self, archive: Archive, pickle: Entry) -> None:
        self.directory = Directory()
        self.header: dict[Any, Any] = {}
        self._memo = Memo(pickle, self.directory)
        self._machine = Machine(archive, self._memo, Span(0, pickle.size, 0))
        self._digester = Digester()

    def records(self) -> Iterator[Record]:
        machine, stack = self._machine, self._machine.stack
        samples: list[Any] | None = None
        start = first_id = 0
        while not machine.stopped:
            opcode = machine.peek()
            if not self.directory and self._at_samples():
                samples = stack[-1]
            if self._is_at_depth(samples, 1):
                start, first_id = machine.offset, machine.next_id
            if opcode == op.MARK and self._is_at_depth(samples, 1):
                yield from self._batch()
            elif opcode == op.APPEND and self._is_at_depth(samples, 2):
                yield self._record(stack.pop(), Span(start, machine.offset, first_id))
                machine.offset += 1
            elif opcode == op.MARK and len(stack) == 1 and not machine.marks:
                machine.open_mark()
            else:
                machine.run(len(machine.marks))
        self._finish(samples)

    def _is_at_depth(self, samples: list[Any] | None, depth: int) -> bool:
        stack = self._machine.stack
        return samples is not None and len(stack) >= depth and stack[-depth] is samples

    def _at_samples(self) -> bool:
        """Whether the stack is the top dict, whole pairs, the key and a list not yet filled."""
        stack = self._machine.stack
        return (
            len(stack) >= 3
            and len(stack) % 2 == 1
            and isinstance(stack[0], dict | Placeholder)
            and type(stack[-1]) is list
            and not stack[-1]
            and type(stack[-2]) is str
            and stack[-2] == SAMPLES
        )

    def _batch(self) -> Iterator[Record]:
        machine, stack, marks = self._machine, self._machine.stack, self._machine.marks
        machine.open_mark()
        bottom, level = len(stack), len(marks)
        # Value n of the batch lies between bounds n and n + 1, each an offset and a memo id.
        bounds = [(machine.offset, machine.next_id)]
        while (opcode := machine.peek()) != op.APPENDS:
            # Large samples cannot wait for so many others: the start of the next has to do.
            if self._memo.sample_is_large() and _starts_next_sample(opcode, stack[-1]):
                while len(stack) > bottom:
                    yield self._release(bottom, bounds)
            machine.run(level)
            held = len(stack) - bottom
            if held < 0 or len(marks) != level or machine.stopped:
                raise machine.damage("the list of samples has no end")
            if held:
                bounds[held:] = [(machine.offset, machine.next_id)]
            is_sure = held > _ABOVE_A_DICT and _is_filled(stack[-_ABOVE_A_DICT - 1])
            for _ in range(held - (_ABOVE_A_DICT if is_sure else _ABOVE_ANYTHING)):
                yield self._release(bottom, bounds)
        while len(stack) > bottom:
            yield self._release(bottom, bounds)
        marks.pop()
        machine.offset += 1

    def _release(self, bottom: int, bounds: list[tuple[int, int]]) -> Record:
        (start, first_id), (stop, next_id) = bounds.pop(0), bounds[0]
        record = self._record(self._machine.stack.pop(bottom), Span(start, stop, first_id))
        if self._memo.is_full():
            self._machine.forget_below(next_id)
            self._digester = Digester()
        return record

    def _record(self, sample: Any, span: Span) -> Record:
        self.directory.add(span)
        self._memo.sample_weight = 0
        return _record(sample, span, self._digester)

    def _finish(self, samples: list[Any] | None) -> None:
        top = self._machine.value()
        if type(top) is not dict or SAMPLES not in top:
            raise NotADump(f'no "{SAMPLES}" at the top of the file')
        if type(top[SAMPLES]) is not list:
            raise NotADump(f'"{SAMPLES}" is not a list')
        if top[SAMPLES] is not samples or samples:
            raise Unreadable(
                f'the list of "{SAMPLES}" cannot be told from another list in the file'
            )
        self.header = {key: value for key, value in top.items() if key != SAMPLES}


def _is_filled(value: Any) -> bool:
    """Whether it is a dict with items, or an object with attributes."""
    return bool(value if type(value) is dict else type(value) is Placeholder and value.state)


def _starts_next_sample(opcode: int, last: Any) -> bool:
    """A dict starts empty, and an object with a reference to its class."""
    return _is_filled(last) and (
        opcode == op.EMPTY_DICT if type(last) is dict else opcode in op.GETS
    )


def _record(sample: Any, span: Span, digester: Digester) -> Record:
    digest, bulk_digest = digester.digests(sample)
    record = Record(as_row(sample), span.start, span.stop - span.start, digest)
    record.bulk_digest = bulk_digest
    return record


def _check_protocol(pickle: Entry) -> None:
    opcode, version = pickle.read(0, 2)
    if opcode != op.PROTO or not 2 <= version <= 5:
        raise Unreadable(f"{pickle.name} is not a pickle of protocol 2 to 5 (torch.save uses 2)")


def _check_mentions_samples(pickle: Entry) -> None:
    """A dump passes on its first chunk, and a checkpoint fails at the speed of a search."""
    crc, carried = 0, b""
    for chunk in pickle.chunks(0, pickle.size):
        text = carried + chunk
        if any(key in text for key in _PICKLED_KEYS):
            return
        crc, carried = zlib.crc32(chunk, crc), text[-len(_PICKLED_KEYS[0]) :]
    if pickle.crc not in (0, crc):
        raise Unreadable(f"{pickle.name} is damaged: it does not match its checksum")
    raise NotADump('no "samples" at the top of the file')
