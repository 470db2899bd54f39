"""Says what a file is, from its path and its first rows: which layout, run, split and step."""

from dataclasses import replace
from itertools import islice
from pathlib import PurePath

from exporter import storage
from exporter.errors import DumpError, NotADump, Unreadable
from exporter.formats.format import NoRows, Row, Unfinished, WrongForm
from exporter.trainers.layout import Candidate, Layout, LooksLikeADump, first_present
from exporter.trainers.miles import MILES
from exporter.trainers.places import HIGHEST_STEP, Place, last_number_in_name, usual_place
from exporter.trainers.plain import (
    PLAIN,
    has_ambiguous_fields,
    has_scored_text,
    is_metrics_log,
    is_plain_dump,
)
from exporter.trainers.registry import BUILT_IN, ROW_LAYOUTS, TORCH_LAYOUTS, Layouts

_SAMPLE_WORDS = (b'"reward"', b'"score"', b'"sample_index"', b'stop_reason"')
_DESCRIBE = "describe it under `layouts` in the config file"


def identify(layouts: Layouts, file: Candidate) -> tuple[Layout, Place]:
    """Raises NotADump, or LooksLikeADump if the user should hear of it."""
    layout = layout_of(layouts, file)
    place = layout.locate(file.path) or usual_place(file.path)
    if layout.refine:
        place = layout.refine(place, file)
    if file.format.is_one_step:
        return layout, _place_of_one_step(place, file)
    if place.step is None and not any(_names_step(layout, row) for row in file.rows):
        if (number := last_number_in_name(file.path.name)) is None:
            raise LooksLikeADump(
                "it holds samples, but neither its name nor a `step` field gives the step; "
                f"add one, or {_DESCRIBE}"
            )
        place = place._replace(step=number)
    return layout, place


def layout_of(layouts: Layouts, file: Candidate) -> Layout:
    """Takes no more rows than it needs. A torch file's header may not be known yet."""
    by_path = layouts.by_path(file.path)
    # Before any row is decoded, which takes a library for some formats and fails for others.
    if by_path and by_path.refusal:
        raise LooksLikeADump(by_path.refusal)
    first_row = file.first_row
    if by_path and by_path.described:
        return by_path
    if _is_companion(file.path, first_row) or (
        file.header and _is_companion(file.path, file.header)
    ):
        raise NotADump("a trainer keeps it beside its dumps")
    if file.format.is_one_step:
        rows = list(file.rows)
        return next((each for each in TORCH_LAYOUTS if any(map(each.recognises, rows))), MILES)
    for row in file.rows:
        for layout in ROW_LAYOUTS:
            if layout.recognises(row) and layout.locate(file.path):
                return layout
    for layout in ROW_LAYOUTS:
        if layout.misplaced and layout.recognises(first_row) and (why := layout.misplaced(file)):
            raise LooksLikeADump(why)
    if is_plain_dump(file):
        return PLAIN
    raise _why_no_dump(layouts, file)


def identify_empty(layouts: Layouts, file: Candidate) -> tuple[Layout, Place]:
    """An empty step belongs to the same run as the steps beside it."""
    layout = layouts.by_path(file.path) or _layout_of_neighbours(layouts, file)
    return layout, layout.locate(file.path) or usual_place(file.path)


def may_be_empty_step(layouts: Layouts, path: PurePath) -> bool:
    layout = layouts.by_path(path)
    place = (layout and layout.locate(path)) or usual_place(path)
    return place.step is not None and not _is_companion(path, {})


def refusal(
    layouts: Layouts, path: PurePath, error: WrongForm | Unfinished | NoRows, was_read: bool
) -> DumpError:
    """What to report of a file without rows. That depends on how much it looks like a dump."""
    cause, expected = str(error), _is_expected(layouts, path)
    if not layouts.by_path(path) and _is_companion(path, {}):
        return NotADump(cause)
    if isinstance(error, NoRows):
        return (NotADump if usual_place(path).step is None else LooksLikeADump)(cause)
    if isinstance(error, Unfinished):
        return error if expected or was_read else NotADump(cause)
    if not error.head:
        return (Unreadable if expected or was_read else NotADump)(cause)
    has_samples = any(word in error.head.replace(b"\0", b"") for word in _SAMPLE_WORDS)
    is_jsonl = ".jsonl" in path.name.lower()
    if was_read or (has_samples and (expected or is_jsonl)) or (expected and is_jsonl):
        return Unreadable(cause)
    return (LooksLikeADump if has_samples else NotADump)(cause)


def _is_companion(path: PurePath, row: Row) -> bool:
    return any(each.is_companion(path, row) for each in BUILT_IN if each.is_companion)


def _names_step(layout: Layout, row: Row) -> bool:
    sources = (*layout.step, *layout.step_fallback)
    return any(first_present(each, sources) is not None for each in layout.samples_in(row) or [row])


def _why_no_dump(layouts: Layouts, file: Candidate) -> NotADump:
    rows = list(file.rows)
    advice = f"if it is a dump, {_DESCRIBE}"
    has_steps = any(has_ambiguous_fields(row) and _names_step(PLAIN, row) for row in rows)
    if has_steps or (_is_expected(layouts, file.path) and is_metrics_log(file)):
        return LooksLikeADump(f"it has rewards, but is taken for a metrics log; {advice}")
    if (
        _is_expected(layouts, file.path)
        or any(map(has_scored_text, rows))
        or any(layout.recognises(row) for layout in ROW_LAYOUTS for row in rows)
    ):
        return LooksLikeADump(f"its path and fields fit no known layout; {advice}")
    return NotADump("its rows hold no sample field")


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
    named = (
        each.path for each in storage.entries(file.path.parent) if ".jsonl" in each.name.lower()
    )
    filled = (path for path in named if (found := storage.signature(path)) and found.size)
    for neighbour in map(PurePath, islice(filled, 3)):
        try:
            return layout_of(layouts, replace(file, path=neighbour, rows=file.rows_of(neighbour)))
        except (DumpError, PermissionError):
            continue
    return PLAIN
