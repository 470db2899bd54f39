"""All runs and files. The index is the truth, and this is its image in memory."""

import itertools
import logging
import os
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
from xxhash import xxh3_64_hexdigest

from exporter.config import Config
from exporter.ledger import counting
from exporter.ledger.batch import Batch, Origin
from exporter.ledger.database import Database
from exporter.ledger.packing import unpack
from exporter.ledger.pieces import PieceRows
from exporter.ledger.records import Condition, File, Part, RunRecord, Step
from exporter.ledger.roots import Root, name_run
from exporter.ledger.run import Run
from exporter.ledger.store import Index
from exporter.ledger.waiting import discard_parts, withdraw
from exporter.trainers.places import SPLITS

log = logging.getLogger(__name__)

MOST_RUNS = 10_000
_NAMED = ("name:", "file:")
READING_VERSION = 3
"""Raise it when a release gets more from the same dumps. They are then read again, quietly."""


@dataclass
class _Image:
    runs: dict[int, Run] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)
    by_id: dict[int, File] = field(default_factory=dict)
    strays: dict[str, File] = field(default_factory=dict)
    """The files that are of no run and have something to report."""
    by_key: dict[str, Run] = field(default_factory=dict)
    by_name: dict[str, Run] = field(default_factory=dict)
    by_home: dict[tuple[str, str], Run] = field(default_factory=dict)
    """By a file's home and its run's folder; "" stands for any folder."""

    def add(self, run: Run) -> Run:
        record = run.record
        self.runs[record.id] = self.by_key[record.key] = self.by_name[record.name] = run
        return run


class Catalog:
    """Says which run a file belongs to, and makes changes to runs atomic."""

    def __init__(
        self, database: Database, config: Config, roots: Sequence[Root], clock: Callable[[], float]
    ) -> None:
        self.database, self.config, self.roots, self.clock = database, config, roots, clock
        self.index = Index(database.connection)
        self.reading = xxh3_64_hexdigest(msgspec.json.encode([READING_VERSION, config.reading]))
        self.lock = self.index.lock
        """For a quick look. A change holds it too."""
        self.writing = threading.RLock()
        """Keeps other watchers from changing anything, and holds up no query."""
        self._image, self._is_stale = _Image(), False
        try:
            self._load()
        except KeyError as error:
            raise sqlite3.DatabaseError(f"a record names the missing record {error}") from None
        with self.change():
            self._reading_since = self.index.note_reading(self.reading, clock())
            self._adopt_joined_runs()
            for run in self.runs.values():
                self._apply_alias(run, [root for root in roots if root.path in run.roots])
                self._note_reading(run)

    @property
    def runs(self) -> dict[int, Run]:
        return self._image.runs

    @property
    def files(self) -> dict[str, File]:
        return self._image.files

    @contextmanager
    def change(self) -> Iterator[None]:
        """All or nothing. After a failure, records from before it must be looked up again."""
        with self.writing, self.lock:
            if self._is_stale:
                self._load()
            try:
                with self.index.transaction():
                    yield
            except Exception:
                self._is_stale = True
                self._load()
                raise

    def run_named(self, name: str) -> Run | None:
        run = self._image.by_name.get(name)
        return run if run and run.roots and not run.is_emptied else None

    def runs_under(self, root: Root) -> list[Run]:
        with self.lock:
            return [run for run in self.runs.values() if root.path in run.roots]

    def run_around(self, path: str) -> Run | None:
        """The run with the innermost folder that holds this path."""
        runs = (run for run in self.runs.values() if not run.is_emptied)
        around = (run for run in runs if (path + "/").startswith(run.record.folder + "/"))
        return max(around, key=lambda run: len(run.record.folder), default=None)

    def troubled_files(self) -> list[File]:
        with self.lock:
            of_runs = (file for run in self.runs.values() for file in run.troubled.values())
            return [*self._image.strays.values(), *of_runs]

    def file_at(self, root: Root, key: str, path: str) -> File:
        if (file := self.files.get(key)) is None:
            file = File(id=self.index.new_id(File), key=key, path=path, scope=root.scope)
            self.files[key] = self._image.by_id[file.id] = file
        file.path, file.root = path, root.path
        if file.run is not None and root.path not in (run := self.runs[file.run]).roots:
            run.roots.add(root.path)
            run.changed = True
        return file

    def save_file(self, file: File) -> None:
        self.index.save(file)
        _add_file(self._image, file, self.reading)

    def forget(self, file: File) -> None:
        del self.files[file.key], self._image.by_id[file.id]
        self._image.strays.pop(file.key, None)
        self.index.delete(file)

    def known_run(self, root: Root, path: str, origin: Origin) -> Run | None:
        key = _run_key(root, path, origin)
        # Where the run's folder is a guess, the first guess holds for the files beside it too.
        homes = self._image.by_home if key == origin.real_folder else {}
        beside = homes.get((origin.home, key)) or homes.get((origin.home, ""))
        return beside or self._image.by_key.get(key)

    def has_room(self) -> bool:
        return len(self.runs) < MOST_RUNS

    def run_of(self, root: Root, file: File, origin: Origin) -> Run:
        """A file stays in the run that it was first found to be of, but see `note_new_place`."""
        if file.run is not None:
            run = self.runs[file.run]
        else:
            run = self.known_run(root, file.path, origin) or self._new_run(root, file, origin)
        file.run, file.origin = run.record.id, origin
        if root.path not in run.roots and root.name not in (None, run.record.alias):
            log.warning(
                "%s is part of the run %s, so its NAME is not used", root.path, run.record.name
            )
        run.roots.add(root.path)
        self.save_file(file)
        return run

    def note_new_place(self, root: Root, file: File, origin: Origin) -> None:
        """A new reading can give a file another run or step. Its rows then leave the old one."""
        old = file.origin
        if old is None or file.run is None or file.reading == self.reading:
            return
        run = self.runs[file.run]
        leaves = (old.real_folder, old.policy) != (origin.real_folder, origin.policy)
        leaves = leaves and not self._keeps(run, root, file.path, origin)
        if leaves or (old.split, old.step) != (origin.split, origin.step):
            self.withdraw(file)
        if leaves:
            del run.own_files[file.id]
            run.troubled.pop(file.id, None)
            file.run = None

    def withdraw(self, file: File, by_new_reading: bool = True) -> bool:
        """The file's rows do not belong where they are. True if it had any."""
        run = self.runs[file.run or 0]
        discard_parts(run, file)
        run.reread_copies_of(file)
        self.index.set_bookmark(file, b"")
        file.yields_to = []
        if by_new_reading:
            if run.record.withdrawn_at <= run.record.reading_changed[0]:
                log.info(
                    "run %s: the new reading corrects the place of some files", run.record.name
                )
            run.record.withdrawn_at = self.clock()
            run.save(run.record)
        return withdraw(run, file, self.clock())

    def runs_that_had(self, name: str, batch: Batch) -> Iterator[tuple[Run, str]]:
        """The runs that had these rows in a file of this name, each with that file's path."""
        for split, number, _, _, packed in batch.pieces[:1]:
            for run in self.runs.values():
                step, record = run.steps[split].get(number), run.record
                if step is None or not (
                    not record.key.startswith(_NAMED) and record.policy == batch.origin.policy
                ):
                    continue
                files = (run.files[source.file] for source in step.sources)
                file = next((f for f in files if os.path.basename(f.key) == name), None)
                # Two runs with one seed begin with the same rows.
                newest = run.current_steps(split)[-2:]
                is_telling = batch.origin.step is None or not newest or number >= newest[0].step
                if file and is_telling and _may_have_left(file, batch):
                    chunks = msgspec.msgpack.decode(packed, type=PieceRows).chunks
                    digests = set(unpack([c.packed for c in chunks]).numbers["digest"].tolist())
                    known = run.samples(step).table.numbers
                    had = set(known["digest"][known["file"] == file.id].tolist())
                    if digests and (digests >= had or digests <= had):
                        yield run, file.path

    def move(self, run: Run, root: Root, path: str, origin: Origin) -> None:
        """The run's folder is now that of `origin`. It keeps its name and its history."""
        record, image = run.record, self._image
        old_folder, old_real = record.folder, record.key.removesuffix(_policy_mark(record.policy))
        log.info("the run %s has moved from %s to %s", record.name, old_folder, origin.folder)
        del image.by_key[record.key]
        image.by_home = {home: other for home, other in image.by_home.items() if other is not run}
        record.key, record.folder = _run_key(root, path, origin), origin.folder
        image.add(run).roots = {root.path}
        for file in run.own_files.values():
            if file.key.startswith(old_real + "/") and file.path.startswith(old_folder + "/"):
                assert file.origin
                key = origin.real_folder + file.key.removeprefix(old_real)
                if (stray := self.files.get(key)) and stray.run is None:
                    self.forget(stray)
                if key not in self.files:
                    del self.files[file.key]
                    file.key, file.path = key, origin.folder + file.path.removeprefix(old_folder)
                    home = file.origin.home.replace(old_real, origin.real_folder, 1)
                    file.origin = msgspec.structs.replace(
                        file.origin, folder=origin.folder, real_folder=origin.real_folder, home=home
                    )
                    file.root = root.path if root.contains(file.path) else ""
                    self.save_file(file)
        self._apply_alias(run, [root])
        run.save(record)

    def drop_old_samples(self, retired: Callable[[Run], bool]) -> None:
        """For `retention`. Each step is a change of its own, so that queries are not held up."""
        with self.writing:
            runs = [run for run in self.runs.values() if retired(run)]
            steps = [s for run in runs for s in run.all_steps() if s.settled and not s.dropped]
            for step in steps:
                with self.change():
                    counting.drop_samples(self.runs[step.run], step)
            if steps:
                with self.lock:
                    self.database.give_space_back()
                log.info("dropped the sample rows of %d steps of retired runs", len(steps))

    def _keeps(self, run: Run, root: Root, path: str, origin: Origin) -> bool:
        """Whether a file stays in its run, although a new reading gives it another folder."""
        if known := self.known_run(root, path, origin):
            return known is run
        record = run.record
        if name_run(root, origin.folder, origin.policy, ()) != record.name:
            return not self.has_room()
        # To the user it is the same run, so it keeps its history.
        del self._image.by_key[record.key]
        record.key, record.folder = _run_key(root, path, origin), origin.folder
        self._image.add(run).save(record)
        return True

    def _new_run(self, root: Root, file: File, origin: Origin) -> Run:
        record = RunRecord(
            id=self.index.new_id(RunRecord),
            key=_run_key(root, file.path, origin),
            name=name_run(root, origin.folder, origin.policy, self._image.by_name),
            alias=root.name,
            folder=origin.folder,
            layout=origin.layout,
            trainer=origin.trainer,
            policy=origin.policy,
            first_seen_at=self.clock(),
            reading=self.reading,
            quiet_before=self._reading_since,
        )
        run = self._image.add(Run(record, self.index, self._image.by_id))
        run.save(record)
        log.info("found the run %s in %s", record.name, record.folder)
        return run

    def _load(self) -> None:
        """The new image is built aside, since other threads look at the old one without a lock."""
        image = _Image()
        for record in self.index.records(RunRecord):
            run = image.add(Run(record, self.index, image.by_id))
            run.finished_at = self.runs[record.id].finished_at if record.id in self.runs else None
        innermost_first = sorted(self.roots, key=lambda root: -len(root.path))
        for file in self.index.records(File):
            root = next((root for root in innermost_first if root.contains(file.path)), None)
            file.root = root.path if root and root.scope == file.scope else ""
            _add_file(image, file, self.reading)
            if file.run is not None:
                image.runs[file.run].roots.update(filter(None, [file.root]))
        steps: dict[Run, list[Step]] = defaultdict(list)
        for step in self.index.records(Step):
            steps[image.runs[step.run]].append(step)
        for run, own in steps.items():
            run.load(own, self.config.repeated_rows)
        for part in self.index.records(Part):
            image.runs[part.run].add_part(part)
        self._image, self._is_stale = image, False

    def _adopt_joined_runs(self) -> None:
        """A known run that the config now joins keeps its history; of several, the first does."""
        for root, run in itertools.product([r for r in self.roots if r.joined], self.runs.values()):
            files = [f for f in run.own_files.values() if not f.scope and root.contains(f.path)]
            splits = {(file.origin and file.origin.split) or "train" for file in files}
            key = f"name:{root.name}{_policy_mark(run.record.policy)}"
            if not files or run.is_emptied or (root.split and splits != {root.split}):
                continue
            if self._image.by_key.setdefault(key, run) is not run:
                continue
            run.record.key = key
            run.roots.add(root.path)
            run.save(run.record)
            for file in files:
                del self.files[file.key]
                file.key, file.scope, file.root = root.scope + file.key, root.scope, root.path
                self.save_file(file)

    def _apply_alias(self, run: Run, roots: list[Root]) -> None:
        record, named = run.record, [root for root in roots if root.name]
        if named and record.alias not in (root.name for root in named):
            del self._image.by_name[record.name]
            record.name = name_run(named[0], record.folder, record.policy, self._image.by_name)
            record.alias = named[0].name
            self._image.add(run).save(record)

    def _note_reading(self, run: Run) -> None:
        if run.record.reading != self.reading:
            run.record.reading = self.reading
            run.record.reading_changed = self.clock(), max(map(run.last_dump_at, SPLITS))
            run.save(run.record)


def _add_file(image: _Image, file: File, reading: str) -> None:
    image.files[file.key] = image.by_id[file.id] = file
    image.strays.pop(file.key, None)
    if file.run is None:
        if file.is_troubled:
            image.strays[file.key] = file
        return
    run = image.runs[file.run]
    run.add_file(file)
    if (
        file.origin
        and file.origin.home
        and not run.record.key.startswith(_NAMED)
        and not run.record.policy
    ):
        image.by_home.setdefault((file.origin.home, file.origin.real_folder), run)
        # The guess of another reading may be the very thing that this one corrects.
        if file.reading == reading:
            image.by_home.setdefault((file.origin.home, ""), run)


def _may_have_left(file: File, batch: Batch) -> bool:
    """The watcher of the old folder need not have noticed yet, but a move keeps size and time."""
    is_same = file.signature is not None and file.signature[:2] == batch.signature[:2]
    return is_same or not file.root or file.condition == Condition.GONE


def _run_key(root: Root, path: str, origin: Origin) -> str:
    if root.joined:
        key = f"name:{root.name}"
    elif root.name and root.is_file(path):
        key = f"file:{root.name}:{origin.real_folder}"
    else:
        key = origin.real_folder
    return key + _policy_mark(origin.policy)


def _policy_mark(policy: str) -> str:
    """No path has two slashes in a row, but after its scheme."""
    return policy and f"//{policy}"
