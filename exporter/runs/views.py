"""What is known about a run at one moment. Nothing here changes, so readers need no lock."""

from dataclasses import dataclass

from exporter.index.records import Counts
from exporter.layouts.places import Split
from exporter.runs.pace import Pace
from exporter.samples.stats import Stats
from exporter.shifts import Shift


@dataclass(frozen=True, slots=True, eq=False)
class StepView:
    step: int
    attempt: int
    stats: Stats
    """With the reasons and statuses that have no label folded into one."""
    stop_reason_counters: dict[str, int]


@dataclass(frozen=True, slots=True, eq=False)
class SplitView:
    window: tuple[StepView, ...]
    latest_settled: StepView | None
    counters: Counts
    current_step: int | None
    last_dump_at: float
    pace: Pace
    shifts: tuple[Shift, ...]
    held_until: tuple[float, ...]
    """For each shift, until when it is exported even if it has ended."""

    def firing(self, now: float) -> list[Shift]:
        held = zip(self.shifts, self.held_until, strict=True)
        return [shift for shift, until in held if shift.end_step is None or now < until]


@dataclass(frozen=True, slots=True, eq=False)
class RunView:
    id: int
    name: str
    trainer: str
    layout: str
    root: str
    folder: str
    attempt: int
    splits: dict[Split, SplitView]
    last_dump_at: float
    retires_at: float
    """0 for a run that is marked as finished."""

    def is_retired(self, now: float) -> bool:
        return now >= self.retires_at

    def firing(self, split: Split, now: float) -> list[Shift]:
        return [] if self.is_retired(now) else self.splits[split].firing(now)


@dataclass(frozen=True, slots=True)
class Health:
    """Of one watched PATH."""

    last_scan_at: float
    ready: bool = False
    pending_files: int = 0
    unreadable_files: int = 0
    bad_rows: int = 0
    reads: int = 0
    read_seconds: float = 0.0
