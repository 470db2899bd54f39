"""Finds the resumes that nobody watched and that overwrote files, by the order of their times."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import attrgetter

from exporter.ledger.records import Moment, Restart, Sign, Step
from exporter.ledger.restarts import SHORTEST_RESTART_SECONDS

# File times that are out of order at more steps than both of these are those of a copy.
FEW_STEPS, DISORDER_OF_A_COPY = 2, 0.1
SHORTEST_STEP_SECONDS = 1

_TIME = attrgetter("sketch.first_whole_at")


def is_newer_than(step: Step, above: Step) -> bool:
    """A step that was seen to come after the one above it is merely late."""
    ours, theirs = _TIME(step), _TIME(above)
    was_unwatched = step.found_at <= above.found_at or ours < above.found_at
    return bool(theirs > 0 and ours - theirs >= SHORTEST_RESTART_SECONDS and was_unwatched)


def restarts_by_file_times(
    steps: Sequence[Step], places: Iterable[int], notes: dict[Sign, str]
) -> Iterator[tuple[Restart, Step]]:
    """`places` must hold the position of each step that is newer than the one above it."""
    drops = [at for at in places if at + 1 < len(steps) and is_newer_than(*steps[at : at + 2])]
    for at in drops if len(drops) <= max(FEW_STEPS, DISORDER_OF_A_COPY * len(steps)) else ():
        upwards = map(steps.__getitem__, range(at + 1, len(steps)))
        left_over = list(takewhile(partial(is_newer_than, steps[at]), upwards))
        end = max(map(_TIME, left_over))
        redone = _written_since(steps, at, end + SHORTEST_RESTART_SECONDS)
        if any(map(_was_found_with_two_takes, redone)) or _is_copied(steps, at, redone):
            continue
        if len(redone) > 1:
            first, since = Moment(min(map(_TIME, redone)), 1 << 62), end + SHORTEST_RESTART_SECONDS
            yield Restart(Sign.FILE_TIMES, "", Moment(end), first, since), redone[-1]
        elif len(left_over) == len(steps) - at - 1 > 1 and not steps[at].sketch.restarts:
            notes[Sign.FILE_TIMES] = (
                f"the file of train step {steps[at].step} is newer than those above it; that "
                "is taken for a resume once the next step is written again too"
            )


def _written_since(steps: Sequence[Step], at: int, since: float) -> list[Step]:
    downwards = map(steps.__getitem__, range(at, -1, -1))
    return list(takewhile(lambda step: _TIME(step) >= since, downwards))


def _was_found_with_two_takes(step: Step) -> bool:
    """Then its writer appends, and the rows tell more than the times do."""
    return any(each.position and each.at.time <= _TIME(step) for each in step.sketch.restarts)


def _is_copied(steps: Sequence[Step], at: int, redone: list[Step]) -> bool:
    """A script has packed all old files in one go, or has gone through them by name."""
    times = list(map(_TIME, redone))
    if len(redone) == at + 1 and max(times) - min(times) < SHORTEST_STEP_SECONDS * at:
        return True
    if len(str(steps[at].step)) == len(str(steps[at + 1].step)):
        return False
    by_name = list(map(_TIME, sorted(steps, key=lambda step: str(step.step))))
    return by_name == sorted(by_name)
