"""The one reader: a format gives rows, a layout says what they mean, and they become a table."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import pairwise, tee
from pathlib import PurePath

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter import storage
from exporter.errors import DumpError, NotADump, Unreadable
from exporter.formats.format import (
    LOCATION,
    Chunk,
    Empty,
    NoRows,
    Progress,
    Row,
    RowFile,
    Unfinished,
    Wanted,
    WrongForm,
)
from exporter.formats.registry import UNSUPPORTED, format_of
from exporter.ingest.logged import sort_logged
from exporter.ledger.batch import (
    EVERYTHING,
    MOST_SAMPLES,
    TOO_MANY_SAMPLES,
    Batch,
    Job,
    Origin,
    Real,
    Segment,
)
from exporter.ledger.pieces import facts_of, in_pieces
from exporter.ledger.restarts import FileFacts
from exporter.signals import values
from exporter.signals.columns import Columns
from exporter.signals.extract import ReadingSettings, extract, sample_keys
from exporter.signals.table import MISSING, Coded, SampleTable
from exporter.signals.usable import unusable
from exporter.storage.store import is_recent
from exporter.trainers.identify import (
    identify,
    identify_empty,
    layout_of,
    may_be_empty_step,
    refusal,
)
from exporter.trainers.layout import Candidate, Layout, Logged, LooksLikeADump
from exporter.trainers.places import HIGHEST_STEP, Split, split_named
from exporter.trainers.registry import Layouts
from exporter.transcripts.trajectory import Completer

SLICE_ROWS = 16_384
SLICE_BYTES = 64 << 20

_TRAIN, _EVAL, _NEITHER = 0, 1, -1


def read_dumps(jobs: Iterable[Job], progress: Progress) -> Iterator[Batch]:
    real = cache(storage.real)  # These files are read within moments, and mostly share a folder.
    return for_ledger((job, batch) for job in jobs for batch in read_dump(job, progress, real))


def for_ledger(batches: Iterable[tuple[Job, Batch]]) -> Iterator[Batch]:
    """Small files are gathered, since many steps are summarised almost as quickly as one."""
    gathered: list[tuple[Batch, FileFacts]] = []
    rows = 0
    try:
        for job, batch in batches:
            layout = _rules_for(job.settings).layouts.named(batch.origin.layout)
            gathered.append((batch, facts_of(job.path, batch.origin, layout)))
            if (rows := rows + len(batch.table)) >= SLICE_ROWS or not batch.is_last:
                ready, gathered, rows = gathered, [], 0
                yield from in_pieces(ready)
    except Exception:
        # The error must come after the files that were read before it, to be blamed on its own.
        yield from in_pieces(gathered)
        raise
    yield from in_pieces(gathered)


def read_dump(
    job: Job, progress: Progress = lambda: None, real: Real = storage.real
) -> Iterator[Batch]:
    """Raises a DumpError for what is wrong with the file, and an OSError for its storage."""
    if unsupported := UNSUPPORTED.search(job.path):
        remedy = "unpack it" if unsupported["packed"] else "convert it to JSONL"
        raise LooksLikeADump(f"{unsupported[0]} files are not supported; {remedy}")
    rules = _rules_for(job.settings)
    try:
        known_to = _known_to(job, progress) if job.anew else 0
        with format_of(job.path).open(job.path, progress) as file:
            unsure = is_recent(file.source.signature.ctime_ns)
            for batch in _batches(job, file, rules, real):
                batch.known_to, batch.is_sound = known_to, file.is_sound_so_far
                batch.unsure = batch.is_last and (unsure or file.unsure)
                yield batch
    except (WrongForm, Unfinished, NoRows) as error:
        raise refusal(rules.layouts, PurePath(job.path), error, job.origin is not None) from None
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.ELOOP):
            raise Unreadable(str(error.strerror).lower()) from None
        raise


def _known_to(job: Job, progress: Progress) -> int:
    """How far the file still holds what was read from it."""
    with format_of(job.path).open(job.path, progress) as file:
        if not (job.bookmark and file.resume(job.bookmark)):
            return 0
    return int(msgspec.msgpack.decode(job.bookmark).get("offset", EVERYTHING))


class Rules:
    """What follows from the settings. It is the same for every file, so it is worked out once."""

    def __init__(self, settings: ReadingSettings) -> None:
        self.settings, self.layouts = settings, Layouts(settings.layouts)
        self._keys: dict[str, tuple[frozenset[str], Wanted]] = {}
        keys = (self.keys(layout)[0] for layout in self.layouts.of_torch)
        self.before_layout = Wanted(frozenset[str]().union(*keys))

    def keys(self, layout: Layout) -> tuple[frozenset[str], Wanted]:
        """The keys of which a sample has at least one, and all that are to be decoded."""
        if layout.name not in self._keys:
            of_samples = frozenset(sample_keys(layout, self.settings))
            placing = (*layout.step, *layout.step_fallback, *layout.split)
            paths = [path for path in placing if isinstance(path, str)]
            keys = of_samples.union(paths, (path.partition(".")[0] for path in paths))
            wanted = Wanted() if layout.reads_every_key else Wanted(keys)
            self._keys[layout.name] = of_samples, wanted
        return self._keys[layout.name]

    def rows_of(self, path: PurePath) -> list[Row]:
        with format_of(str(path)).open(str(path), lambda: None) as file:
            return list(file.first_rows(self.before_layout))


def _rules_for(settings: ReadingSettings) -> Rules:
    return _decoded_rules(msgspec.json.encode(settings))


@lru_cache(maxsize=4)
def _decoded_rules(settings: bytes) -> Rules:
    return Rules(msgspec.json.decode(settings, type=ReadingSettings))


def _batches(job: Job, file: RowFile, rules: Rules, real: Real) -> Iterator[Batch]:
    origin: Origin | None
    candidate = None
    if job.origin and job.bookmark and not job.anew and file.resume(job.bookmark):
        layout, origin, from_start = rules.layouts.named(job.origin.layout), job.origin, False
        carried = msgspec.msgpack.decode(job.bookmark, type=Carried)
    else:
        layout, origin, candidate = _recognise(job, file, rules, real)
        earlier = msgspec.msgpack.decode(job.bookmark or b"\x80", type=Carried)
        # What a file held before it was overwritten can tell what it holds now.
        is_one_call = origin is not None and origin.step is not None
        from_start, carried = True, Carried(logged=earlier.logged if is_one_call else None)
    samples = Samples(job, layout, origin, rules.keys(layout)[0], carried, file.progress)

    def cut(origin: Origin) -> Batch:
        batch = Batch(origin, file.source.signature, b"", from_start)
        samples.move_into(batch, file.unit)
        carried.logged = sort_logged(batch, layout, job.path, carried.logged)
        batch.bookmark = msgspec.msgpack.encode(file.bookmark() | msgspec.to_builtins(carried))
        if from_start and not batch.segments and origin.step is not None:
            batch.segments = [Segment(origin.split or "train", origin.step, 0, len(batch.table))]
        return batch

    for chunk in file.read(rules.keys(layout)[1], job.at_rest):
        samples.add(chunk)
        del chunk  # Its rows can be large, and would stay while the next ones are read.
        if origin and samples.fill_a_batch:
            yield cut(origin)
            from_start = False
    if candidate:
        origin = Origin.of(job, *identify(rules.layouts, candidate), real)
    assert origin
    last = cut(origin)
    last.is_last, last.torn = True, file.torn
    yield last


def _recognise(
    job: Job, opened: RowFile, rules: Rules, real: Real
) -> tuple[Layout, Origin, None] | tuple[Layout, None, Candidate]:
    """A file whose header, which comes last, may name its step stays a candidate until then."""
    layouts, rows = rules.layouts, _Repeatable(opened.first_rows(rules.before_layout))
    file = Candidate(PurePath(job.path), format_of(job.path), rows, opened.header, rules.rows_of)
    if file.format.is_one_step:
        return layout_of(layouts, file), None, file
    try:
        layout, place = identify(layouts, file)
    except Empty:
        if not may_be_empty_step(layouts, file.path):
            raise NotADump("it is empty") from None
        if not job.at_rest:
            raise
        if job.origin:
            return layouts.named(job.origin.layout), job.origin, None
        layout, place = identify_empty(layouts, file)
    return layout, Origin.of(job, layout, place, real), None


class _Repeatable(Iterable[Row]):
    """Takes each row from an iterator when it is first needed."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Row]:
        self._rows, copy = tee(self._rows)
        return copy


class Carried(msgspec.Struct, omit_defaults=True):
    """What some layouts need to know of the rows before. It is kept in the bookmark."""

    last_step: int | None = None
    last_group: int | str | None = None
    groups: int = 0
    newest: dict[Split, int] = {}
    """The step of the last row of each split."""
    last_split: Split = "train"
    logged: Logged | None = None


class Samples:
    """Gathers chunks of rows into a table, and notes which step each sample is of."""

    def __init__(
        self,
        job: Job,
        layout: Layout,
        origin: Origin | None,
        sample_keys: frozenset[str],
        carried: Carried,
        progress: Progress,
    ) -> None:
        self._job, self._layout, self._origin = job, layout, origin
        self._sample_keys, self._carried, self._progress = sample_keys, carried, progress
        self._completer = Completer(job.path, layout) if layout.has_companions else None
        self._note: str | None = None
        self._tables: list[SampleTable] = []
        self._segments: list[Segment] = []
        self._faults: list[tuple[int, str]] = []
        self._count = self._bytes = 0

    @property
    def fill_a_batch(self) -> bool:
        # A file that is one step is best summarised whole, in the worker.
        rows = self._count + len(self._faults)
        if self._origin and self._origin.step is None:
            return rows >= SLICE_ROWS or self._bytes >= SLICE_BYTES
        return rows >= 16 * SLICE_ROWS or self._bytes >= SLICE_BYTES * (
            4 if rows < SLICE_ROWS else 1
        )

    def move_into(self, batch: Batch, unit: str) -> None:
        batch.table, batch.segments = SampleTable.joined(self._tables), self._segments
        batch.bad_rows = [f"{unit} {number}: {cause}" for number, cause in sorted(self._faults)]
        batch.note = self._note
        self._tables, self._segments, self._faults = [], [], []
        self._count = self._bytes = 0

    def add(self, chunk: Chunk) -> None:
        rows, numbers, locations, faults = chunk
        self._faults += faults
        self._bytes += int(locations["length"].sum())
        leaves: list[int] | int = 0
        if self._layout.leaves or (self._origin and any(map(self._sample_keys.isdisjoint, rows))):
            rows, row_of, leaves = self._samples_in(chunk)
            numbers, locations = numbers[row_of], locations[row_of]
        if not rows:
            return
        if beside := self._layout.beside:
            rows = [beside(PurePath(self._job.path), row) for row in rows]
        columns = Columns(self._completer.completed(rows) if self._completer else rows)
        table = extract(columns, self._layout, self._job.settings)
        for name in LOCATION.names or ():
            table.numbers[name] = locations[name]
        table.numbers["leaf"] = leaves
        if self._layout.note:
            self._note = self._note or self._layout.note(rows[0])
        self._note = self._note or unusable(columns, table, self._layout)
        if self._layout.adjacent_groups:
            table.coded["group"] = self._adjacent(table.coded["group"])
        if self._origin:
            table = self._file_under_steps(table, columns, numbers, self._origin)
        self._tables.append(table)
        self._count += len(table)
        if self._count > MOST_SAMPLES and not self._origin:
            raise Unreadable(TOO_MANY_SAMPLES)

    def _samples_in(self, chunk: Chunk) -> tuple[list[Row], list[int], list[int]]:
        """With the position of each sample's row, and its own among the samples of that row."""
        samples, row_of, leaves = [], [], []
        for position, row in enumerate(chunk.rows):
            if self._sample_keys.isdisjoint(row):
                self._faults.append((int(chunk.numbers[position]), "it holds no sample field"))
                continue
            for leaf, sample in enumerate(self._layout.samples_in(row)):
                samples.append(sample)
                row_of.append(position)
                leaves.append(leaf)
        return samples, row_of, leaves

    def _adjacent(self, groups: Coded) -> Coded:
        """Numbers the runs of equal values."""
        carried, numbered = self._carried, list[int | None]()
        for group in map(groups.names.__getitem__, groups.codes.tolist()):
            carried.groups += group is not None and group != carried.last_group
            carried.last_group = group
            numbered.append(None if group is None else carried.groups - 1)
        return Coded.of(numbered)

    def _file_under_steps(
        self, table: SampleTable, columns: Columns, numbers: NDArray[np.int64], origin: Origin
    ) -> SampleTable:
        """Returns the samples that have a place."""
        splits = self._splits(columns, origin)
        steps = self._steps(columns, splits, origin)
        if np.count_nonzero(
            unplaced := (steps < 0) | (steps > HIGHEST_STEP) | (splits == _NEITHER)
        ):
            for row in np.flatnonzero(unplaced).tolist():
                cause = "it has no valid step"
                if splits[row] == _NEITHER:
                    cause = "its split is neither train nor eval"
                self._faults.append((int(numbers[row]), cause))
            placed = np.flatnonzero(~unplaced)
            table, steps, splits = table.take(placed), steps[placed], splits[placed]
        places = steps * 2 + splits
        changes = ((places[1:] != places[:-1]).nonzero()[0] + 1).tolist()
        for start, stop in pairwise([0, *changes, len(table)] if len(table) else ()):
            split: Split = "eval" if splits[start] == _EVAL else "train"
            segment = Segment(split, int(steps[start]), self._count + start, self._count + stop)
            table.numbers["steps_back"][start] = self._steps_back(split, segment.step)
            if self._segments and self._segments[-1][:2] == segment[:2]:
                segment = segment._replace(start=self._segments.pop().start)
            self._segments.append(segment)
        return table

    def _steps_back(self, split: Split, step: int) -> int:
        """An eval follows the train steps; a train step need not wait for an eval."""
        carried = self._carried
        splits = {split, carried.last_split} if split == "eval" else {split}
        before = max(carried.newest.get(each, 0) for each in splits)
        carried.newest[split], carried.last_split = step, split
        return min(max(before - step, 0), 255)

    def _steps(
        self, columns: Columns, splits: NDArray[np.int64], origin: Origin
    ) -> NDArray[np.int64]:
        layout = self._layout
        if origin.step is not None:
            if len(set(columns.of_one_type(layout.step, int) or ())) > 1:
                self._note = (
                    f"its rows name several steps, but all are taken as step {origin.step}, "
                    "which its path names; rename it if that is wrong"
                )
            return np.full(len(splits), origin.step)
        steps = columns.integers(layout.step, values.step)
        if layout.step_fallback:
            carried, fallbacks = self._carried, columns.integers(layout.step_fallback, values.step)
            for row, is_train in enumerate((splits == _TRAIN).tolist()):
                if steps[row] == MISSING:
                    if is_train and carried.last_step is None:
                        carried.last_step = self._step_before_file
                    last = carried.last_step if is_train else None
                    steps[row] = fallbacks[row] if last is None else last
                elif is_train:
                    carried.last_step = int(steps[row])
        return steps

    @cached_property
    def _step_before_file(self) -> int | None:
        """The last train step of the log's earlier files, which may not be indexed yet."""
        layout, path = self._layout, PurePath(self._job.path)
        assert self._origin
        with suppress(DumpError, PermissionError):
            while layout.file_before and (earlier := layout.file_before(path)):
                path = earlier
                with format_of(str(path)).open(str(path), self._progress) as file:
                    for samples in filter(None, map(layout.samples_in, file.rows_backwards())):
                        columns = Columns(samples)
                        steps = columns.integers(layout.step, values.step)
                        is_train = self._splits(columns, self._origin) == _TRAIN
                        if len(steps := steps[is_train & (steps != MISSING)]):
                            return int(steps[-1])
        return None

    def _splits(self, columns: Columns, origin: Origin) -> NDArray[np.int64]:
        usual, sources = origin.split or "train", self._layout.split
        code_of = {"train": _TRAIN, "eval": _EVAL, None: _NEITHER}
        is_fixed = self._job.split or (origin.split and origin.step is not None)
        if is_fixed or not any(columns.raw(source) for source in sources):
            return np.full(len(columns.rows), code_of[usual])
        names = columns.each(sources, values.name)
        codes = {name: code_of[split_named(name or usual)] for name in set(names)}
        return np.array([codes[name] for name in names])
