"""What the index stores. A field may be added with a default; other changes need a migration."""

from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from exporter.ledger.batch import Origin
from exporter.signals.summary import Summary
from exporter.storage import Signature
from exporter.text import counted
from exporter.trainers.places import Split

Counts = dict[str, dict[str, int]]
"""By signal (stop_reason, status), then by label."""


class Sign(StrEnum):
    """What showed that a run had resumed."""

    REWRITE = "rewrite"
    REPEATED_INDICES = "repeated_indices"
    EMPTIED_FOLDER = "emptied_folder"


class Resume(msgspec.Struct, frozen=True):
    """The start of an attempt."""

    attempt: int
    step: int
    """The lowest train step that the attempt has written."""
    sign: Sign = Sign.REWRITE


class RunRecord(msgspec.Struct, kw_only=True):
    """A run, apart from its files and steps."""

    id: int
    key: str
    """The real path of its folder, or its name if the config joins folders into it."""
    name: str
    alias: str | None
    """The NAME= that its name was made with."""
    folder: str
    layout: str
    trainer: str
    policy: str = ""
    priority: int = 0
    """The highest among the formats of its files."""
    splits_steps: bool = False
    """Some step has come from several files, so a whole file need not be a whole step."""
    attempt: int = 1
    resumes: list[Resume] = []
    notes: list[str] = []
    """What was assumed where the run's files could not decide."""
    labels: dict[str, list[str]] = {}
    counters: dict[Split, Counts] = {}
    dataset_counters: dict[Split, dict[str, Counts]] = {}
    first_seen_at: float = 0.0
    """When the exporter found the run; 0 if that was not recorded."""
    reading: str = ""
    """Names the reading settings that the exporter last watched the run with."""
    reading_changed: tuple[float, float] = (0.0, 0.0)
    """When those settings took over from others, and the time of the last dump until then."""
    reread_through: dict[Split, int] = {}
    """The highest step that was indexed at the last upgrade or change of the reading settings."""
    quiet_before: float = 0.0
    """When the reading that found it took over. Older dumps alone raise no alert."""
    withdrawn_at: float = 0.0
    """When a new reading last took a file from it."""
    verdicts: dict[str, Any] = {}
    """JSON data that `status.judging` keeps across restarts."""
    held_shifts: dict[str, float] = {}
    """Until when each shift that was detected live stays in the metrics."""


class Condition(StrEnum):
    """What came of the last look at a file."""

    READ = "read"
    EMPTY = "empty"
    TORN = "torn"
    """Read, but for an unfinished last line."""
    INCOMPLETE = "incomplete"
    UNREADABLE = "unreadable"
    IGNORED = "ignored"
    GONE = "gone"

    @property
    def is_pending(self) -> bool:
        return self in (Condition.EMPTY, Condition.TORN, Condition.INCOMPLETE)


class File(msgspec.Struct, kw_only=True, gc=False, omit_defaults=True):
    """A file that is, or was, worth a look."""

    id: int
    key: str
    """The same for every path to the file, and for its compressed copy."""
    path: str
    scope: str = ""
    """The config entry that joins it into a run."""
    root: str = ""
    run: int | None = None
    origin: Origin | None = None
    signature: Signature | None = None
    recheck: bool = False
    """The file may hold more than has been read, even if its signature stays the same."""
    reading: str = ""
    """Names the reading settings that its rows were read with."""
    tried_with: str = ""
    """Names those that it was last looked at with."""
    generation: int = 0
    """How many times it has been read from the start."""
    rereading: bool = False
    """A read from the start has not reached the end yet."""
    half_read: bool = False
    """Its last read was interrupted, so its parts wait."""
    last_steps: dict[Split, int] = {}
    last_split: Split = "train"
    condition: Condition = Condition.READ
    note: str | None = None
    changed_at: float = 0.0
    """When it was first seen with this signature."""
    dumped_at: float = 0.0
    """Its own time when it last brought new samples."""
    yields_to: list[int] = []
    """The files that were used in its place, for rows that it has too."""
    was_counted: bool = False
    """A new reading has withdrawn its rows, and they are not in their new place yet."""
    indexed_rows: int = 0
    held_rows: int = 0
    """How many of the indexed rows its latest generation holds."""
    bad_rows: int = 0
    """The most that any generation has had."""
    bad_rows_now: int = 0
    first_bad_rows: list[str] = []

    @property
    def has_many_steps(self) -> bool:
        return self.origin is not None and self.origin.step is None

    @property
    def loss(self) -> str | None:
        """Says how many indexed rows it no longer holds, unless they have turned up elsewhere."""
        lost = self.indexed_rows - self.held_rows
        if not lost or self.condition == Condition.GONE:
            return None
        return (
            f"it has lost {counted(lost, 'indexed row')}, which stay counted; rows that it gained "
            "and lost between two reads are missing"
        )

    @property
    def is_troubled(self) -> bool:
        return bool(self.note or self.bad_rows or self.loss or self.yields_to)


class Cause(StrEnum):
    """Why some rows of a file were read."""

    APPENDED = "appended"
    CHANGED = "changed"
    """The file is new, or no longer began with what had been read."""
    CHANGED_AND_REREAD = "changed_and_reread"
    REREAD = "reread"
    """Only the reading settings, or the exporter's version, have changed."""


class Stamp(NamedTuple):
    """Orders gains of rows."""

    found_at: float = 0.0
    """When a scan found the change; the same for all that one scan finds."""
    mtime_ns: int = 0
    offset: int = 0
    """Of the last row, in a file of many steps."""


class Part(msgspec.Struct, kw_only=True, gc=False):
    """Rows of one step that were read from one file, and are not merged into the step yet."""

    id: int
    file: int
    split: Split
    step: int
    count: int
    cause: Cause
    stamp: Stamp
    read_at: float


class Source(NamedTuple):
    """Where some of a step's rows lie."""

    file: int
    generation: int
    rows: int
    first_offset: int
    last_offset: int


class Step(msgspec.Struct, kw_only=True, gc=False, omit_defaults=True):
    """A step, apart from its samples and its summary."""

    id: int
    run: int
    split: Split
    step: int
    attempt: int
    revision: int = 1
    """Rises when samples leave the step or change their addresses."""
    version: int = 0
    """Rises whenever its summary is computed."""
    settled: bool = False
    superseded: bool = False
    superseded_in: int = 0
    """The attempt that superseded it."""
    dropped: bool = False
    """Retention has left only what is needed to know its rows again."""
    withdrawn: bool = False
    """Its rows belonged elsewhere. The record stays so that its revision is not used again."""
    is_history: bool = False
    """A new reading made it of old rows."""
    samples: int = 0
    sources: list[Source] = []
    priority: int = 0
    """Of the format of its files."""
    can_grow: bool = False
    """Whether it comes from files that are appended to, or from many files."""
    reading: str = ""
    """Names the reading settings that its rows were read with."""
    dumped_at: float = 0.0
    replaced_dump_at: float | None = None
    """When the rows that its last rewrite replaced were dumped."""
    found_at: float = 0.0
    """When a scan found the first rows of this attempt."""
    started_at: float = 0.0
    """When those rows were read."""
    gained_at: float = 0.0
    """When its latest rows were read."""
    stamp: Stamp = Stamp()
    may_be_redone: bool = False
    """A log has repeated its indices or come back to it, and that is yet to be judged."""
    uncounted: dict[str, Counts] = {}
    """What the run's counters gain when it settles, by dataset; "" stands for the whole run."""


class StoredSummary(msgspec.Struct, frozen=True):
    """The numbers of a step, which outlive its samples."""

    stats: Summary = Summary()
    labelled: Counts = {}
    """The step's own counters. A sample keeps the label that it was first counted under."""


Record = RunRecord | File | Part | Step
