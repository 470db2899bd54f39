"""Says what a file is, from its path and its first rows: which layout, run, split and step."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath

from exporter.errors import DumpError, NotADump, Unreadable
from exporter.formats.format import Format, NoRows, Row, Unfinished, WrongForm
from exporter.layouts.layout import Layout, first_present
from exporter.layouts.places import HIGHEST_STEP, Place, last_number_in_name, usual_place
from exporter.layouts.plain import PLAIN
from exporter.layouts.registry import Layouts, LooksLikeADump

_SAMPLE_WORDS = (b'"reward"', b'"score"', b'"sample_index"', b'stop_reason"')


@dataclass(frozen=True)
class Candidate:
    """A file that may be a dump."""

    path: PurePath
    format: Format
    rows: Iterable[Row]
    """Its first rows, decoded as they are asked for. They can be iterated again."""
    header: Row
    """What a torch file holds beside its samples. `layout_of` is called before that is known."""
    rows_of: Callable[[PurePath], list[Row]]
    """The first rows of another file. Raises a DumpError or an OSError."""


def identify(layouts: Layouts, file: Candidate) -> tuple[Layout, Place]:
    """Raises NotADump, or LooksLikeADump if the user should hear of it."""
    layout = layout_of(layouts, file)
    place = layout.locate(file.path) or usual_place(file.path)
    if file.format.is_one_step:
        return layout, _place_of_one_step(place, file)
    if place.step is None and all(first_present(row, layout.step) is None for row in file.rows):
        if (number := last_number_in_name(file.path.name)) is None:
            raise LooksLikeADump(
                "it holds samples, but neither its name nor a `step` field gives the step"
            )
        place = place._replace(step=number)
    return layout, place


def layout_of(layouts: Layouts, file: Candidate) -> Layout:
    if file.format.is_one_step:
        return layouts.for_torch(file.path, list(file.rows))
    return layouts.for_jsonl(file.path, file.rows)


def identify_empty(layouts: Layouts, file: Candidate) -> tuple[Layout, Place]:
    """An empty step belongs to the same run as the steps beside it."""
    layout = layouts.by_path(file.path) or _layout_of_neighbours(layouts, file)
    return layout, layout.locate(file.path) or usual_place(file.path)


def may_be_empty_step(layouts: Layouts, path: PurePath) -> bool:
    is_other = "trajectory" in path.parts[-2:] or path.name.startswith("aggregated_results")
    return _is_expected(layouts, path) and not is_other


def refusal(
    layouts: Layouts, path: PurePath, error: WrongForm | Unfinished | NoRows, was_read: bool
) -> DumpError:
    """What to report of a file without rows. That depends on how much it looks like a dump."""
    cause, expected = str(error), _is_expected(layouts, path)
    if isinstance(error, NoRows):
        return (NotADump if usual_place(path).step is None else LooksLikeADump)(cause)
    if isinstance(error, Unfinished):
        return error if expected or was_read else NotADump(cause)
    if not error.head:
        return (Unreadable if expected or was_read else NotADump)(cause)
    has_samples = any(word in error.head.replace(b"\0", b"") for word in _SAMPLE_WORDS)
    is_jsonl = ".jsonl" in path.name.lower()
    if (has_samples and (expected or is_jsonl)) or (expected and is_jsonl):
        return Unreadable(cause)
    return (LooksLikeADump if has_samples else NotADump)(cause)


def _is_expected(layouts: Layouts, path: PurePath) -> bool:
    return usual_place(path).step is not None or layouts.by_path(path) is not None


def _place_of_one_step(place: Place, file: Candidate) -> Place:
    steps = (place.step, _count(file.header.get("rollout_id")), last_number_in_name(file.path.name))
    step = next((step for step in steps if step is not None and step <= HIGHEST_STEP), None)
    if step is None:
        raise LooksLikeADump(
            "it holds samples, but neither its name nor `rollout_id` gives the step"
        )
    folder = place.folder
    if place.step is None and folder.name and folder.name.lstrip("0") == str(step).lstrip("0"):
        place = usual_place(folder.with_suffix(".pt"))._replace(split=place.split)
    return place._replace(step=step)


def _count(value: object) -> int | None:
    digits = str(value).strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None


def _layout_of_neighbours(layouts: Layouts, file: Candidate) -> Layout:
    with os.scandir(file.path.parent) as entries:
        steps = (
            e for e in entries if ".jsonl" in e.name.lower() and e.is_file() and e.stat().st_size
        )
        neighbours = [PurePath(entry.path) for entry in islice(steps, 3)]
    for neighbour in neighbours:
        try:
            return layouts.for_jsonl(neighbour, file.rows_of(neighbour))
        except (DumpError, PermissionError):
            continue
    return PLAIN
