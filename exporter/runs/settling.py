"""Decides when rows have stopped coming, and acts on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from exporter.config import Config
from exporter.index.records import File, Part
from exporter.layouts.places import SPLITS
from exporter.runs import rewrites, sources, tally
from exporter.runs.run import Run


@dataclass(frozen=True)
class Look:
    """What a watcher can vouch for."""

    at: float
    is_read: Callable[[File], bool]
    """Whether the index has everything that the file held at that time."""
    unfinished_scan: float
    """The earliest scan with files still to be read; infinite if there is none."""
    final: bool = False
    """No more rows will come."""


def settle(run: Run, look: Look, config: Config) -> None:
    if run.waiting:
        _judge_waiting(run, look, config)
    for step in list(run.unfinished.values()):
        if step.stale:
            tally.summarise(run, step, config)
        if step.settled or all(_is_quiet(run, p, look, config) for p in run.live_parts(step)):
            step.settled = True
            tally.count(run, step)
            del run.unfinished[step.id]


def _is_quiet(run: Run, part: Part, look: Look, config: Config, early: bool = True) -> bool:
    file = run.files[part.file]
    if file.is_torch or look.final:
        return True
    if not look.is_read(file):
        return False
    return look.at - part.gained_at >= config.settle or (
        early and run.is_overtaken(part.split, part)
    )


def _judge_waiting(run: Run, look: Look, config: Config) -> None:
    def order(part: Part) -> tuple[int, bool, bool, int]:
        file = run.files[part.file]
        if file.has_many_steps:
            return -1, False, False, part.id
        return part.step, part.split == "eval", not file.is_torch, part.id

    highest = max(
        *(part.step for part in run.waiting.values()),
        *(step.step for step in run.all_steps() if not step.superseded),
        -1,
    )
    half_written = (f.origin for f in run.files.values() if f.is_torch and f.condition == "pending")
    blocked_above = min(
        (o.step or 0 for o in half_written if o and o.split != "eval"), default=math.inf
    )
    rewritten, blocked = [], False
    for part in sorted(run.waiting.values(), key=order):
        if part.state != "waiting" or not run.files[part.file].root:
            continue
        live, file = sources.incumbent(run, part), run.files[part.file]
        if live is None:
            if look.final or (part.step < highest and part.scan < look.unfinished_scan):
                sources.go_live(run, part)
        elif sources.is_beaten(file, run.files[live.file]):
            run.set_state(part, "beaten")
        elif (
            blocked
            or part.step > blocked_above
            or not _can_be_judged(run, part, live, look, config)
        ):
            # A lower step may yet turn out to be the resume that the higher ones belong to.
            blocked = blocked or part.split == "train"
        else:
            step = run.steps[part.split][part.step]
            if step.stale:
                tally.summarise(run, step, config)
            if rewrites.judge(run, part, live) and part.split == "train":
                rewritten.append(part)
    rewrites.place_new_steps(run, rewritten)


def _can_be_judged(run: Run, part: Part, live: Part, look: Look, config: Config) -> bool:
    file = run.files[part.file]
    if look.final:
        return True
    if part.scan >= look.unfinished_scan:
        return False
    if look.is_read(file) and _holds_nothing_new(run, part, live):
        return True
    if sources.awaits_torch(run, file) and not any(run.is_overtaken(s, part) for s in SPLITS):
        return False
    # A file that is being copied over holds the first of its old rows, whatever other files do.
    early = part.count >= live.count or not rewrites.begins_with(run, live, part)
    return _is_quiet(run, part, look, config, early and part.take >= live.take)


def _holds_nothing_new(run: Run, part: Part, live: Part) -> bool:
    if part.refresh and part.generation != live.generation:
        return True
    comparable = rewrites.is_read_again(part, live) and part.count == live.count
    return comparable and rewrites.begins_with(run, part, live)
