"""What the index stores. A field may be added with a default; any other change is a new format."""

from typing import Any

import msgspec

from exporter.layouts.places import Split
from exporter.reading.job import Origin, Signature, is_torch
from exporter.samples.stats import Stats
from exporter.shifts import Evidence

Counts = dict[str, dict[str, int]]
"""By signal (stop_reason, status), then by label."""

Stamp = tuple[int, int, int]
"""Orders gains of rows: the scan, the file's time, and the offset in a file of many steps."""

NEVER: Stamp = (0, 0, 0)


class Resume(msgspec.Struct, frozen=True):
    """The start of an attempt."""

    attempt: int
    step: int
    """The first train step that the attempt wrote."""


class RunRecord(msgspec.Struct, kw_only=True):
    id: int
    key: str
    """The real path of its folder, or its name if the config joins folders into it."""
    name: str
    alias: str | None
    """The NAME= that its name was made with."""
    folder: str
    layout: str
    trainer: str
    has_torch: bool = False
    attempt: int = 1
    labels: dict[str, list[str]] = {}
    counters: dict[Split, Counts] = {}
    dataset_counters: dict[Split, dict[str, Counts]] = {}
    resumes: list[Resume] = []
    first_seen_at: float = 0.0
    """When the exporter found the run; 0 if that was not recorded."""
    reread_through: dict[Split, int] = {}
    """The highest step that was indexed at the last upgrade or change of the reading settings."""
    verdicts: dict[str, Any] = {}
    """JSON data that `runs.verdicts` keeps across restarts."""
    held_shifts: dict[str, float] = {}
    """Until when each shift that was detected live stays in the metrics."""


class File(msgspec.Struct, kw_only=True, gc=False):
    id: int
    key: str
    """The same for every path to the file, and for its gzipped copy."""
    path: str
    scope: str = ""
    """The config entry that joins it into a run."""
    root: str = ""
    run: int | None = None
    origin: Origin | None = None
    signature: Signature | None = None
    recheck: bool = False
    """The file may hold more than has been read, even if its signature stays the same."""
    settings: str = ""
    """What its rows were read with,"""
    tried_with: str = ""
    """and what it was last looked at with."""
    generation: int = 0
    """How many times it has been read from the start."""
    refreshing: bool = False
    """This generation began only because the settings changed."""
    last_steps: dict[Split, int] = {}
    last_split: Split = "train"
    condition: str = "read"
    """read, pending, unreadable, ignored or gone."""
    note: str | None = None
    changed_at: float = 0.0
    bad_rows: int = 0
    first_bad_rows: list[str] = []

    @property
    def is_torch(self) -> bool:
        return is_torch(self.path)

    @property
    def has_many_steps(self) -> bool:
        return self.origin is not None and self.origin.step is None

    @property
    def shares_steps(self) -> bool:
        return self.origin is not None and self.origin.shares_steps


class Part(msgspec.Struct, kw_only=True, gc=False):
    """The rows that one file holds for one step."""

    id: int
    file: int
    generation: int
    split: Split
    step: int
    settings: str
    state: str = "waiting"
    """live: in the step's numbers; waiting: to be judged; beaten: another file answers instead."""
    take: int = 0
    """How often its file had started this step before."""
    closed: bool = False
    """Its file has started over at or below it, so further rows of this step are a new take."""
    left_at: int | None = None
    """How many rows it had when its file first came back to it from a higher step."""
    refresh: bool = False
    attempt: int = 1
    count: int = 0
    labelled: int = 0
    """How many rows are in the step's counters,"""
    counted: int = 0
    """and how many in the run's, or due there when the step settles."""
    scan: int = 0
    stamp: Stamp = NEVER
    gained_at: float = 0.0
    dumped_at: float = 0.0


class Step(msgspec.Struct, kw_only=True, gc=False):
    id: int
    run: int
    split: Split
    step: int
    attempt: int
    revision: int = 1
    settled: bool = False
    superseded: bool = False
    samples: int = 0
    dumped_at: float = 0.0
    started_at: float = 0.0
    """When its first rows were seen."""
    gained_at: float = 0.0
    """When its latest rows were seen."""
    can_grow: bool = False
    """Whether it comes from files that are appended to, or from many files."""
    reading: str = ""
    """Names the reading settings that its rows were read with."""
    replaced_dump_at: float | None = None
    """When the rows that its last rewrite replaced were dumped."""
    scan: int = 0
    """The scan that found it."""
    version: int = msgspec.field(default=0, name="edition")
    """Rises whenever its summary is computed."""
    stale: bool = True
    uncounted: Counts | None = None


class Summary(msgspec.Struct, frozen=True):
    stats: Stats = Stats()
    labelled: Counts = {}
    """A sample keeps the label that it was first counted under."""
    evidence: Evidence = Evidence()


Record = RunRecord | File | Part | Step
