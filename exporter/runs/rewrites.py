"""Judges rows that a changed file holds for a known step: the same, more, or a resume."""

import logging
import math
from collections.abc import Iterable

import numpy as np

from exporter.index.records import Part, Resume, Step
from exporter.runs import sources
from exporter.runs.run import Run

log = logging.getLogger(__name__)


def judge(run: Run, part: Part, live: Part) -> bool:
    """Put `part` in the place of `live`. True if that was new work, and not the old rows again."""
    step = run.steps[part.split][part.step]
    if _is_earlier_take(run, part, live):
        run.drop(part)
        return False
    rewritten = False
    if run.files[part.file].is_torch != run.files[live.file].is_torch:
        rewritten = step.superseded or _has_other_rewrite(run, live)
        if not rewritten:
            _take_over(run, step, part)
    elif part.refresh and part.generation != live.generation:
        _keep_history(part, live)
        part.counted = part.count if live.settings != part.settings else live.counted
    elif is_read_again(part, live) and begins_with(run, part, live):
        _keep_history(part, live)
    else:
        rewritten = True
    if rewritten:
        _rewrite(run, step, part, live)
    if rewritten or live.settings != part.settings:
        for other in run.parts_at(part):
            other.labelled = 0
            run.index.save(other)
    run.drop(live)
    sources.go_live(run, part)
    return rewritten


def is_read_again(part: Part, live: Part) -> bool:
    """If not, the file has started the step over further down, which is new work in any case."""
    return (part.file, part.generation) != (live.file, live.generation)


def begins_with(run: Run, part: Part, other: Part) -> bool:
    if part.count < other.count:
        return False
    digests, first = (run.index.rows(each).numbers["digest"] for each in (part, other))
    return bool(np.array_equal(digests[: len(first)], first))


def place_new_steps(run: Run, rewritten: Iterable[Part]) -> None:
    """New steps seen with a rewrite are its work, unless a superseded step lies below them."""
    lowest = {part.scan: part for part in sorted(rewritten, key=lambda part: -part.step)}
    for scan, part in lowest.items():
        above = [step for step in run.all_steps() if step.step > part.step]
        new = {s.id: s for s in above if s.scan == scan and not _same_reading(run, s, part)}
        old = (s.step for s in above if s.superseded and s.split == "train" and s.id not in new)
        barrier = min(old, default=math.inf)
        for step in new.values():
            if step.step >= barrier:
                step.superseded = True
                run.save(step)
            elif step.superseded:
                _join_attempt(run, step)


def _is_earlier_take(run: Run, part: Part, live: Part) -> bool:
    """A file of many steps that is read again still holds the takes that were replaced."""
    later = (p for p in run.parts_at(part) if p.file == part.file and p.take > part.take)
    return is_read_again(part, live) and any(
        p.state == "waiting" and begins_with(run, p, live) for p in later
    )


def _has_other_rewrite(run: Run, live: Part) -> bool:
    """Whether the JSONL that a .pt replaces had itself been rewritten, and was waiting for it."""
    waiting = (p for p in run.parts_at(live) if p.state == "waiting" and p.file == live.file)
    return any(not part.refresh and not begins_with(run, part, live) for part in waiting)


def _take_over(run: Run, step: Step, part: Part) -> None:
    """A .pt tells more about the same samples, so they are not counted again."""
    step.revision += 1
    if step.settled:
        part.counted = part.count
    else:
        step.uncounted = None


def _keep_history(part: Part, live: Part) -> None:
    part.labelled, part.counted = live.labelled, live.counted
    if part.count == live.count or part.refresh:
        part.dumped_at, part.gained_at = live.dumped_at, live.gained_at


def _rewrite(run: Run, step: Step, part: Part, live: Part) -> None:
    # If the step is of a later attempt than this part, another of its files has told of the resume.
    if step.split == "train" and not step.superseded and step.attempt == live.attempt:
        _resume(run, part)
    step.revision, step.replaced_dump_at = step.revision + 1, live.dumped_at
    _join_attempt(run, step, with_parts=False)


def _resume(run: Run, part: Part) -> None:
    run.record.attempt += 1
    run.record.resumes.append(Resume(run.record.attempt, part.step))
    run.save(run.record)
    log.info(
        "run %s resumed at step %d: attempt %d", run.record.name, part.step, run.record.attempt
    )
    for step in run.all_steps():
        if step.step <= part.step or step.superseded:
            continue
        same = _same_reading(run, step, part)
        if same.id > part.id if same else step.scan > part.scan:
            _join_attempt(run, step)
        else:
            step.superseded = True
            run.save(step)


def _same_reading(run: Run, step: Step, part: Part) -> Part | None:
    """The step's part from the same file as `part`, where position tells which came first."""
    reading = (part.file, part.generation)
    return next((p for p in run.live_parts(step) if (p.file, p.generation) == reading), None)


def _join_attempt(run: Run, step: Step, with_parts: bool = True) -> None:
    step.attempt, step.superseded = run.record.attempt, False
    run.save(step)
    for part in run.parts_at(step) if with_parts else ():
        part.attempt = step.attempt
        run.index.save(part)
