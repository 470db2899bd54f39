"""All runs and files. The index is the truth; this is its image in memory, under one lock."""

import itertools
import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from xxhash import xxh3_64_hexdigest

from exporter.config import Config
from exporter.index.records import NEVER, File, Part, RunRecord, Step
from exporter.index.store import Index
from exporter.reading.job import Origin
from exporter.runs.roots import Root, name_run
from exporter.runs.run import Run

log = logging.getLogger(__name__)

FIRST_SCAN = 1
MOST_RUNS = 10_000


class Catalog:
    def __init__(
        self, index: Index, config: Config, roots: Sequence[Root], clock: Callable[[], float]
    ) -> None:
        self.index, self.config, self.roots, self.clock = index, config, roots, clock
        self.settings = xxh3_64_hexdigest(msgspec.json.encode(_chosen(config)))
        self.lock = threading.RLock()
        self.later_scans = itertools.count(FIRST_SCAN + 1)
        self.runs: dict[int, Run] = {}
        self.files: dict[str, File] = {}
        self._by_key: dict[str, Run] = {}
        self._by_name: dict[str, Run] = {}
        self._by_home: dict[str, Run] = {}
        try:
            self._load()
        except KeyError as error:
            raise sqlite3.DatabaseError(f"a record names the missing record {error}") from None
        with self.change():
            self._pick_up_where_left()
            self._adopt_joined_runs()
            self._apply_aliases()
            for run in self.runs.values():
                if any(file.tried_with != self.settings for file in run.files.values()):
                    run.record.reread_through = {
                        split: max(steps) for split, steps in run.steps.items() if steps
                    }
                    run.save(run.record)

    @contextmanager
    def change(self) -> Iterator[None]:
        """All or nothing. After a failure, records from before it must be looked up again."""
        with self.lock:
            try:
                with self.index.transaction():
                    yield
            except Exception:
                self._load()
                raise

    def run_named(self, name: str) -> Run | None:
        run = self._by_name.get(name)
        return run if run and run.roots else None

    def runs_under(self, root: Root) -> list[Run]:
        return [run for run in self.runs.values() if root.path in run.roots]

    def file_at(self, root: Root, key: str, path: str) -> File:
        file = self.files.get(key)
        if file is None:
            file = self.files[key] = File(
                id=self.index.new_id(File), key=key, path=path, scope=root.scope
            )
        file.path, file.root = path, root.path
        if file.run is not None and root.path not in (run := self.runs[file.run]).roots:
            run.roots.add(root.path)
            run.changed = True
        self.index.save(file)
        return file

    def forget(self, file: File) -> None:
        del self.files[file.key]
        self.index.delete(file)

    def has_room_for(self, origin: Origin) -> bool:
        return len(self.runs) < MOST_RUNS or origin.real_folder in self._by_key

    def run_of(self, root: Root, file: File, origin: Origin) -> Run:
        """A file stays in the run that it was first found to be of."""
        key = _run_key(root, file, origin)
        # Where the run's folder is a guess, the first guess holds for the files beside it too.
        beside = self._by_home.get(origin.home) if key == origin.real_folder else None
        run = beside or self._by_key.get(key) if file.run is None else self.runs[file.run]
        if run is None:
            record = RunRecord(
                id=self.index.new_id(RunRecord),
                key=key,
                name=name_run(root, origin.folder, self._by_name),
                alias=root.name,
                folder=origin.folder,
                layout=origin.layout,
                trainer=origin.trainer,
                first_seen_at=self.clock(),
            )
            run = self._add(record)
            run.save(record)
            log.info("found the run %s in %s", record.name, record.folder)
        file.run, file.origin = run.record.id, origin
        run.files[file.id] = file
        if root.path not in run.roots and root.name not in (None, run.record.alias):
            log.warning(
                "%s is part of the run %s, so its NAME is not used", root.path, run.record.name
            )
        run.roots.add(root.path)
        if origin.home and key == origin.real_folder:
            self._by_home.setdefault(origin.home, run)
        return run

    def _add(self, record: RunRecord) -> Run:
        run = Run(record, self.index)
        self.runs[record.id] = self._by_key[record.key] = self._by_name[record.name] = run
        return run

    def _load(self) -> None:
        finished = {number: run.finished_at for number, run in self.runs.items()}
        self.runs, self.files, self._by_key, self._by_name, self._by_home = {}, {}, {}, {}, {}
        for record in self.index.records(RunRecord):
            self._add(record).finished_at = finished.get(record.id)
        innermost_first = sorted(self.roots, key=lambda root: -len(root.path))
        run_of_file = {}
        for file in self.index.records(File):
            root = next((root for root in innermost_first if root.contains(file.path)), None)
            file.root = root.path if root and root.scope == file.scope else ""
            self.files[file.key] = file
            if file.run is not None:
                run = run_of_file[file.id] = self.runs[file.run]
                run.files[file.id] = file
                if file.origin and file.origin.home and run.record.key.startswith("/"):
                    self._by_home.setdefault(file.origin.home, run)
                if file.root:
                    run.roots.add(file.root)
        for part in self.index.records(Part):
            run_of_file[part.file].add_part(part)
        for step in self.index.records(Step):
            self.runs[step.run].add_step(step)

    def _pick_up_where_left(self) -> None:
        """Scans are numbered anew. What the last process left unjudged joins the first scan."""
        for run in self.runs.values():
            rewrites = (p for p in run.waiting.values() if p.step in run.steps[p.split])
            unjudged = min((part.scan for part in rewrites), default=None)
            for step in run.all_steps():
                scan = FIRST_SCAN if unjudged is not None and step.scan >= unjudged else 0
                if step.scan != scan:
                    step.scan = scan
                    self.index.save(step)
            for parts in run.parts.values():
                for part in parts:
                    part.scan, part.stamp = FIRST_SCAN, NEVER
            for part in run.waiting.values():
                self.index.save(part)

    def _adopt_joined_runs(self) -> None:
        """A known run that the config now joins keeps its history; of several, the first does."""
        for root, run in itertools.product([r for r in self.roots if r.joined], self.runs.values()):
            files = [f for f in run.files.values() if not f.scope and root.contains(f.path)]
            splits = {(file.origin and file.origin.split) or "train" for file in files}
            key = f"name:{root.name}"
            if not files or (root.split and splits != {root.split}):
                continue
            if self._by_key.setdefault(key, run) is not run:
                continue
            run.record.key = key
            run.roots.add(root.path)
            run.save(run.record)
            for file in files:
                del self.files[file.key]
                file.key, file.scope, file.root = root.scope + file.key, root.scope, root.path
                self.files[file.key] = file
                self.index.save(file)

    def _apply_aliases(self) -> None:
        for run in self.runs.values():
            record = run.record
            named = [root for root in self.roots if root.name and root.path in run.roots]
            if named and record.alias not in (root.name for root in named):
                del self._by_name[record.name]
                record.name, record.alias = (
                    name_run(named[0], record.folder, self._by_name),
                    named[0].name,
                )
                self._by_name[record.name] = run
                run.save(record)


def _chosen(config: Config) -> dict[str, object]:
    """A setting that is added in a later release must not make indexed dumps look misread."""
    first = ("stop_reason_fallback", "reward_keys", "layouts")
    settings = msgspec.structs.asdict(config.reading)
    return {key: value for key, value in settings.items() if value or key in first}


def _run_key(root: Root, file: File, origin: Origin) -> str:
    is_named_file = root.name and file.path in (root.path, f"{root.path}.gz")
    if root.joined:
        return f"name:{root.name}"
    return f"file:{root.name}:{origin.real_folder}" if is_named_file else origin.real_folder
