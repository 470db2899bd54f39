"""How long a run's steps take, and when its silence means that it is over."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from exporter.index.records import Step

RECENT_STEPS = 3
USUAL_STEPS = 50
SILENT_STEPS_TO_RETIRE = 20


class Pace(NamedTuple):
    last: float | None = None
    recent: float | None = None
    usual: float | None = None


def pace_of(settled: Sequence[Step]) -> Pace:
    """From the times between dumps. The gap across a resume is downtime, not a step."""
    durations = [
        later.dumped_at - earlier.dumped_at
        for earlier, later in pairwise(settled[-USUAL_STEPS - 1 :])
        if later.attempt == earlier.attempt and later.dumped_at > earlier.dumped_at
    ]
    if not durations:
        return Pace()
    return Pace(durations[-1], median(durations[-RECENT_STEPS:]), median(durations))


def retires_at(
    last_dump_at: float, finished_at: float | None, usual: float | None, after: float
) -> float:
    if finished_at is not None and finished_at >= last_dump_at:
        return 0.0
    return last_dump_at + max(after, SILENT_STEPS_TO_RETIRE * (usual or 0))
