"""Which file answers for a step."""

import os

from exporter.index.records import File, Part, Step
from exporter.runs.run import Run


def incumbent(run: Run, part: Part) -> Part | None:
    """The live part that `part` would have to replace."""
    file = run.files[part.file]
    for other in run.parts_at(part):
        rival = run.files[other.file]
        if other.state == "live" and (rival is file or not _side_by_side(file, rival)):
            return other
    return None


def _side_by_side(file: File, other: File) -> bool:
    return file.shares_steps and other.shares_steps and file.is_torch == other.is_torch


def is_beaten(file: File, holder: File) -> bool:
    """A .pt beats JSONL. Between equals the first stays, for as long as it exists."""
    if file.is_torch != holder.is_torch:
        return holder.is_torch
    same_kind = file.has_many_steps == holder.has_many_steps
    return holder is not file and not (same_kind and holder.condition == "gone")


def awaits_torch(run: Run, file: File) -> bool:
    return run.record.has_torch and not file.is_torch


def go_live(run: Run, part: Part) -> None:
    """Let a part answer for its step, or for its share of it, where no other does."""
    step = run.steps[part.split].get(part.step)
    if step is None:
        step = Step(
            id=run.index.new_id(Step),
            run=run.record.id,
            split=part.split,
            step=part.step,
            attempt=run.record.attempt,
            scan=part.scan,
        )
        run.add_step(step)
    part.attempt = step.attempt
    run.set_state(part, "live")
    if run.files[part.file].is_torch:
        for other in run.parts_at(part):
            if other.state == "waiting" and not run.files[other.file].is_torch:
                run.set_state(other, "beaten")
    run.mark_stale(step)


def describe_rivalry(part: Part, file: File, holder: File) -> str:
    other = os.path.relpath(holder.path, os.path.dirname(file.path))
    return (
        f"{part.split} step {part.step} is read from {other}, not from here; "
        "if both files belong to it, describe them under `layouts` in the config file"
    )
