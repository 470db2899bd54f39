"""Reads and writes notes and acknowledgements."""

import re
import secrets
from datetime import datetime
from typing import Annotated

import msgspec

from exporter.queries import wording
from exporter.queries.context import QueryContext
from exporter.queries.digest_rows import SECONDS
from exporter.queries.parameters import BadParameter, NotFound, Query
from exporter.queries.rows import Rows, all_of
from exporter.status.acknowledging import marks_for
from exporter.status.notebook import Acknowledgement, Note
from exporter.status.snapshots import RunSnapshot
from exporter.status.state import state_of
from exporter.trainers.places import Split

LONGEST_NOTE = 2000
MOST_NOTES_OF_A_RUN = 1000
_FARTHEST_SECONDS = 366 * 86400


class NotesQuery(Query, frozen=True):
    """Without a run or a split, all of them."""

    run: str | None = None
    split: Split | None = None


class AcknowledgementsQuery(Query, frozen=True):
    """Without a run, all of them."""

    run: str | None = None


class NewNote(msgspec.Struct, forbid_unknown_fields=True):
    """A note of at most 2,000 characters, by default at the current step."""

    run: str
    text: str
    step: Annotated[int, msgspec.Meta(ge=0, lt=2**53)] | None = None
    split: Split | None = None


class NamedNote(msgspec.Struct):
    """The note to delete."""

    id: str


class NamedFinding(msgspec.Struct, forbid_unknown_fields=True):
    """A finding, by the `key` of its alert."""

    run: str
    key: str


class NewAcknowledgement(NamedFinding):
    """`until` is Unix seconds, a time such as 2026-01-31T09:00Z, or a span such as 8h."""

    until: float | str | None = None


class NoteRow(Note, frozen=True, kw_only=True):
    """A note, and the page of its step."""

    url: str | None


class AcknowledgementRow(msgspec.Struct):
    """Without `until` it lasts as long as its incident does."""

    run: str
    key: str
    summary: str
    until: float | None
    created_at: float


def notes(context: QueryContext, asked: NotesQuery) -> Rows[NoteRow]:
    found = context.snapshots.notebook.notes(asked.run)
    return all_of([_note_row(context, note) for note in found if asked.split in (None, note.split)])


def add_note(context: QueryContext, asked: NewNote) -> NoteRow:
    view, text = _run(context, asked.run), asked.text.strip()
    if not 0 < len(text) <= LONGEST_NOTE:
        raise BadParameter(f"a note has 1 to {LONGEST_NOTE:,} characters, not {len(text):,}")
    split = asked.split or max(view.splits)
    if split not in view.splits:
        raise NotFound(f"the run {view.name} has no {split} steps")
    note = Note(
        id=secrets.token_hex(8),
        run=view.name,
        split=split,
        step=(view.splits[split].current_step or 0) if asked.step is None else asked.step,
        text=text,
        created_at=context.snapshots.clock(),
    )
    with context.snapshots.notebook.changing() as contents:
        if sum(each.run == note.run for each in contents.notes) >= MOST_NOTES_OF_A_RUN:
            raise BadParameter(f"a run has at most {MOST_NOTES_OF_A_RUN:,} notes; delete some")
        contents.notes += (note,)
    return _note_row(context, note)


def delete_note(context: QueryContext, asked: NamedNote) -> NoteRow:
    with context.snapshots.notebook.changing() as contents:
        if not (note := next((each for each in contents.notes if each.id == asked.id), None)):
            raise NotFound("there is no note with this id")
        contents.notes = tuple(each for each in contents.notes if each is not note)
    return _note_row(context, note)


def acknowledgements(
    context: QueryContext, asked: AcknowledgementsQuery
) -> Rows[AcknowledgementRow]:
    store = context.snapshots
    found = store.notebook.acknowledgements(asked.run, store.clock())
    return all_of([_acknowledgement_row(each) for each in found])


def acknowledge(context: QueryContext, asked: NewAcknowledgement) -> AcknowledgementRow:
    store, view = context.snapshots, _run(context, asked.run)
    now = store.clock()
    until = None if asked.until is None else _moment(asked.until, now)
    with store.notebook.changing() as contents:
        findings = state_of(store, view, now=now).findings
        if not (finding := next((each for each in findings if each.key == asked.key), None)):
            raise NotFound(f"the run {view.name} has no finding with this key now")
        if not finding.can_be_acknowledged:
            raise BadParameter("only a run's own warning or critical finding can be acknowledged")
        marks, summary = marks_for(finding, findings), wording.describe(finding, now)
        new = Acknowledgement(
            run=view.name, key=asked.key, summary=summary, until=until, created_at=now, marks=marks
        )
        others = store.notebook.acknowledgements(None, now)
        contents.acknowledgements = (
            *(
                each
                for each in others
                if each.run != new.run or each.subjects.keys().isdisjoint(new.subjects)
            ),
            new,
        )
    return _acknowledgement_row(new)


def take_back(context: QueryContext, asked: NamedFinding) -> AcknowledgementRow:
    """By its own key, or by that of any finding that it covers."""
    store = context.snapshots
    with store.notebook.changing() as contents:
        view = store.named(asked.run)
        findings = state_of(store, view).findings if view else ()
        found = [f.acknowledgement for f in findings if f.key == asked.key and f.acknowledgement]
        found += (a for a in contents.acknowledgements if (a.run, a.key) == (asked.run, asked.key))
        if not found:
            raise NotFound(f"the run {asked.run} has no acknowledgement with this key")
        contents.acknowledgements = tuple(a for a in contents.acknowledgements if a not in found)
    return _acknowledgement_row(found[0])


def _run(context: QueryContext, name: str) -> RunSnapshot:
    if not (view := context.snapshots.named(name)):
        raise NotFound(f"there is no run named {name}")
    return view


def _moment(given: float | str, now: float) -> float:
    if not isinstance(given, str):
        moment = given
    elif span := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])", given):
        moment = now + float(span[1]) * SECONDS[span[2]]
    else:
        try:
            moment = msgspec.convert(
                datetime.fromisoformat(given), Annotated[datetime, msgspec.Meta(tz=True)]
            ).timestamp()
        except ValueError:
            raise BadParameter(
                "`until` must be a span such as 8h, a time with its zone such as "
                "2026-01-31T09:00Z, or a number of Unix seconds"
            ) from None
    if not now < moment <= now + _FARTHEST_SECONDS:
        raise BadParameter("`until` must be within the coming year; leave it out for no end")
    return moment


def _note_row(context: QueryContext, note: Note) -> NoteRow:
    url = context.links.to("step", run=note.run, split=note.split, step=note.step)
    return NoteRow(**msgspec.structs.asdict(note), url=url)


def _acknowledgement_row(kept: Acknowledgement) -> AcknowledgementRow:
    return msgspec.convert(kept, AcknowledgementRow, from_attributes=True)
