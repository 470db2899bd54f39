"""What the index stores. A field may be added with a default; other changes need a migration.

The facts are the rows. Each is stored once, with the file and the moment in which it first turned
up. A step's record holds a few more facts, and otherwise what is derived from them.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum, StrEnum
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from exporter.ledger.batch import Origin
from exporter.signals.summary import Summary
from exporter.storage.store import Signature
from exporter.text import counted
from exporter.trainers.places import Split

N = TypeVar("N", int, NDArray[np.int64])

Counts = dict[str, dict[str, int]]
"""By signal (stop_reason, status), then by label."""

_GENERATIONS = 1 << 31


def version_of(file: N, generation: N) -> N:
    """A number for one generation of one file. Later generations have higher ones."""
    return file * _GENERATIONS + generation


def file_of(version: N) -> N:
    return version // _GENERATIONS


class Moment(NamedTuple):
    """When a row was written. Its time is that of its file when it was read, so often later."""

    time: float = 0.0
    version: int = 0
    offset: int = 0

    def is_before(self, other: "Moment") -> bool:
        return self.offset < other.offset if self.version == other.version else self < other


class Cut(NamedTuple):
    """Parts the rows that were written before a restart from those after it."""

    time: float
    offsets: dict[int, int]
    """Where it lies in the versions that show that. For all others the time decides."""

    def precedes(self, moment: Moment) -> bool:
        offset = self.offsets.get(moment.version)
        return moment.time >= self.time if offset is None else moment.offset >= offset


# Older formats kept no times. Their rows get these, which lie before any file's.
WAS_REPLACED, WAS_SUPERSEDED, WAS_CURRENT = -3.0, -2.0, -1.0
MIGRATED = (Cut(WAS_SUPERSEDED, {}), Cut(WAS_CURRENT, {}))


class Sign(StrEnum):
    """What shows that a step was begun again. The surest come first."""

    REWRITE = "rewrite"
    REPEATED_INDICES = "repeated_indices"
    RETURN = "return"
    """A log came back to a complete step."""
    COUNTED_ANEW = "counted_anew"
    """After a pause, the step gained many rows with lower indices than it had."""
    ADDED_FILES = "added_files"
    EMPTIED_FOLDER = "emptied_folder"
    FILE_TIMES = "file_times"


class Restart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A place at which one writer may have begun a step again."""

    sign: Sign
    writer: str
    before: Moment
    """Of the last row that would be replaced."""
    at: Moment
    since: float
    """When the first writer of the new launch wrote."""
    position: int = 0
    """Among the writer's rows of the step. 0 if the sign leaves no doubt about the rows."""
    rows: int = 0
    """How many follow in one go, where the sign rests on that."""
    steps_back: int = 0
    in_log: bool = False


class Repeats(IntEnum):
    """Where the rows of a step share their slots."""

    NONE = 0
    ACROSS_FILES = 1
    IN_A_FILE = 2


class Sketch(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """All that a run's history needs to know of the rows of one step."""

    first: Moment = Moment()
    lasts: list[Moment] = []
    """Of each version that brought rows."""
    restarts: list[Restart] = []
    size: int = 0
    """The most rows of any one writer."""
    repeats: Repeats = Repeats.NONE
    """Apart from the restarts."""
    first_whole_at: float = 0.0
    """When the last of its files was first written; 0 unless they are this step's own and few."""


class Resume(msgspec.Struct, frozen=True):
    """The start of an attempt."""

    attempt: int
    step: int
    """The lowest train step that the attempt has written."""
    sign: Sign = Sign.REWRITE


class Opening(msgspec.Struct, frozen=True):
    """What an older format had concluded of a run."""

    attempt: int = 1
    resumes: list[Resume] = []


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
    opening: Opening = Opening()
    written_at: float = 0.0
    """The latest time of any of its rows."""
    notes: list[str] = []
    """Why rows were left out."""
    labels: dict[str, list[str]] = {}
    counters: dict[Split, Counts] = {}
    dataset_counters: dict[Split, dict[str, Counts]] = {}
    first_seen_at: float = 0.0
    """When the exporter found the run; 0 if that was not recorded."""
    reading: str = ""
    """Names the reading settings that the exporter last watched the run with."""
    reading_changed: tuple[float, float] = (0.0, 0.0)
    """When those settings took over from others, and the time of the last dump until then."""
    quiet_before: float = 0.0
    """When the reading that found it took over. Older dumps alone raise no alert."""
    withdrawn_at: float = 0.0
    """When a new reading last took a file from it."""
    verdicts: dict[str, Any] = {}
    """What format 2 kept of the shifts that had been reported."""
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
    """Rises when it no longer begins with what was read."""
    known_to: int = 0
    """While it is read in a new way: the offset up to which its rows are old work."""
    half_read: bool = False
    """Its last read was interrupted, so its parts wait."""
    condition: Condition = Condition.READ
    note: str | None = None
    changed_at: float = 0.0
    """When it was first seen with this signature."""
    written_at: float = 0.0
    """The time of its latest rows."""
    repeated_at: float = 0.0
    """Its time when it last held the batch of another step, if it ever did."""
    yields_to: list[int] = []
    """The files that were used in its place, for rows that it has too."""
    indexed_rows: int = 0
    held_rows: int = 0
    """How many of the indexed rows its latest generation holds."""
    bad_rows: int = 0
    """The most that any generation has had."""
    bad_rows_now: int = 0
    bad_rows_lately: float = 0.0
    """Among about its last thousand good rows."""
    first_bad_rows: list[str] = []

    @property
    def is_log(self) -> bool:
        """Whether its rows name their steps."""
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


class Stamp(NamedTuple):
    """Orders gains of rows as the exporter saw them, for settling."""

    found_at: float = 0.0
    """When a scan found the change; the same for all that one scan finds."""
    mtime_ns: int = 0
    offset: int = 0
    """Of the last row, in a log."""


class Part(msgspec.Struct, kw_only=True, gc=False):
    """Rows of one step that were read from one file, and wait to be admitted."""

    id: int
    run: int
    file: int
    generation: int
    split: Split
    step: int
    count: int
    stamp: Stamp
    read_at: float
    written_at: float
    known_to: int = 0
    """That of its file. The step's rows below it that no part brings again are withdrawn."""
    is_sound: bool = False
    """That of its batch."""
    only_withdraws: bool = False
    """It does not say, as an empty dump does, that the step exists."""


class Source(NamedTuple):
    """Where some of a step's samples lie."""

    file: int
    generation: int
    rows: int


class Filled(NamedTuple):
    """A signal whose values were added to a step's rows."""

    state: str
    """Changes with the signal's definition and with the step's samples."""
    fault: str | None
    """Why some samples got no value."""


class Step(msgspec.Struct, kw_only=True, gc=False, omit_defaults=True):
    """A step, apart from its rows and its summary."""

    id: int
    run: int
    split: Split
    step: int

    # What was seen.
    found_at: float = 0.0
    """When a scan first found it."""
    follows: tuple[Sign, float] | None = None
    """How it took the place of work that was written at this time, and that left it no rows."""
    seen_at: float = 0.0
    """The latest time of a file that has shown its rows, known ones included."""
    migrated_attempt: int = 1
    is_history: bool = False
    """A new reading made it of old rows."""
    priority: int = 0
    """Of the format of its files."""
    can_grow: bool = False
    """Whether it comes from files that are appended to, or from many files."""
    reading: str = ""
    """Names the reading settings that its rows were read with."""
    dumped_at: float = 0.0
    replaced_dump_at: float | None = None
    """When the rows that its last rewrite replaced were dumped."""
    started_at: float = 0.0
    """When the first of its samples were read."""
    gained_at: float = 0.0
    """When its latest rows were read."""
    stamp: Stamp = Stamp()

    # What is derived from its rows and from those of the other steps.
    sketch: Sketch = Sketch()
    attempt: int = 1
    superseded: bool = False
    cuts: list[Cut] = []
    """Its samples are its rows after all of these."""
    samples: int = 0
    sources: list[Source] = []
    withdrawn: bool = False
    """All its rows belong elsewhere, or are no samples."""

    # What has been shown and counted.
    revision: int = 1
    """Rises when samples leave the step or change their addresses."""
    version: int = 0
    """Rises whenever its summary is computed."""
    settled: bool = False
    uncounted: dict[str, Counts] = {}
    """What the run's counters gain when it settles, by dataset; "" stands for the whole run."""
    dropped: bool = False
    """Retention has left only what is needed to know its rows again."""
    filled: dict[str, Filled] = {}


def step_times(steps: Iterable[Step]) -> Iterator[tuple[Step, Step, float]]:
    """Neighbours, and the seconds between their dumps. The gap across a resume is no step's."""
    for earlier, later in pairwise(steps):
        if later.attempt == earlier.attempt and later.dumped_at > earlier.dumped_at:
            yield earlier, later, later.dumped_at - earlier.dumped_at


class StoredSummary(msgspec.Struct, frozen=True, array_like=True):
    """The numbers of a step, which outlive its samples."""

    stats: Summary = Summary()
    labelled: Counts = {}
    """The step's own counters. A sample keeps the label that it was first counted under."""


Record = RunRecord | File | Part | Step
