"""How each run is doing and what has happened to it, for `report` and the home page alike."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Annotated

import msgspec
from msgspec import Meta

from exporter.detect.shift import STEP_TIME, Shift
from exporter.errors import DumpError
from exporter.ledger.records import step_times
from exporter.masking import masked, masked_link
from exporter.queries import wording
from exporter.queries.context import QueryContext
from exporter.queries.digest_rows import (
    PERIOD,
    TROUBLES,
    Digest,
    DigestRow,
    Event,
    FindingRow,
    ProblemRow,
    seconds_of,
)
from exporter.queries.parameters import BadParameter, NotFound, Query
from exporter.queries.reasons import reason_for
from exporter.status.finding import LEVELS, Finding, State
from exporter.status.snapshots import USUAL_PACE_STEPS, RunSnapshot, SplitSnapshot
from exporter.status.state import blind_spots, by_incident, level_findings, path_finding, state_of
from exporter.text import encodable, printable
from exporter.trainers.places import Split

# A cause is kept, so it is worth waiting for all of it.
TEXT_SECONDS = 60
STEPS_FOR_STALLS = 2000
# These are the exporter's troubles, for which no job should be stopped.
_BLIND = (State.UNREACHABLE, State.STALE)


class DigestQuery(Query, frozen=True):
    """Names one run or all, and how far back their history goes."""

    run: str | None = None
    since: Annotated[str, Meta(pattern=PERIOD, description="such as 90m, 12h or 7d")] | None = None
    wait: Annotated[float, Meta(ge=0, le=20, description="seconds to wait for causes")] = 0.3


def digest(context: QueryContext, asked: DigestQuery, now: float | None = None) -> Digest:
    store = context.snapshots
    now = store.clock() if now is None else now
    start = now - seconds_of(asked.since) if asked.since else -math.inf
    doubts = []
    if asked.run is None:
        views = [v for v in store.runs.values() if v.last_dump_at >= start or not v.is_retired(now)]
        faults = (path_finding(store, path, now) for path in store.health)
        doubts += [_words(f, now) for f in faults if f and f.severity in TROUBLES]
        doubts += ["the dumps that were there at the start are still being read"] * (
            not store.ready and not doubts
        )
    else:
        views = list(filter(None, [context.snapshot(asked.run)]))
    causes = _Causes(context, asked.wait)
    runs = [
        [_Split(context, view, split, now) for split in view.splits]
        for view in sorted(views, key=lambda view: view.name)
    ]
    runs.sort(key=lambda splits: min(split.rank for split in splits))
    rows = [split.row(start, causes) for splits in runs for split in splits]
    problems = [
        ProblemRow(encodable(p.file), p.condition, p.bad_rows, encodable(p.cause))
        for p in sorted(context.problems(), key=lambda problem: problem.file)
        if asked.run in (None, p.run)
    ]
    return Digest(
        rows=rows,
        total=len(rows),
        at=now,
        doubts=doubts,
        problems=problems,
        causes_pending=causes.are_pending,
    )


class _Causes:
    """Looks for one at a time, and for no longer than the caller will wait."""

    def __init__(self, context: QueryContext, seconds: float) -> None:
        self._context, self._deadline = context, time.monotonic() + seconds
        self.are_pending = False

    def of(self, view: RunSnapshot, finding: Finding) -> str | None:
        # Only what stays the same while an incident goes on, so that it is explained once.
        shift = finding.shift and msgspec.structs.replace(
            finding.shift, current=0, current_steps=(), end_step=None, outcome=None
        )
        levels = tuple(msgspec.structs.replace(each, current=0, limit=0) for each in finding.levels)
        finding = Finding(
            State.SHIFTED,
            "critical",
            finding.split,
            levels[0].start_step if levels else finding.step,
            signal=finding.signal,
            dataset=finding.dataset,
            shift=shift,
            levels=levels,
            phrase=finding.phrase,
        )
        known, key = self._context.answers.causes, (view.id, view.attempt, finding)
        if (cause := known.get(key)) is None and not self.are_pending:
            try:
                found = reason_for(self._context, view.name, finding, TEXT_SECONDS)
                cause = found.result(max(self._deadline - time.monotonic(), 0.01)) or ""
            except TimeoutError:
                self.are_pending = True
                return None
            except (DumpError, NotFound, BadParameter):
                cause = ""  # Its step has been replaced, or its samples dropped.
            known.keep(key, cause)
        return printable(cause) if cause else None


class _Split:
    """One split of a run at one time."""

    def __init__(self, context: QueryContext, view: RunSnapshot, name: Split, now: float) -> None:
        self._context, self._view, self._name, self._now = context, view, name, now
        self._split = view.splits[name]
        self._state = state_of(context.snapshots, view, name, now)
        self._troubles = [f for f in self._state.findings if f.level in TROUBLES]
        if self._state.state is State.RETIRED or not any(f.shift for f in self._state.findings):
            # Silence is no recovery, and the file times of a copy say nothing of a run's age.
            self._troubles += self._left_standing() * (not view.is_finished)

    @property
    def rank(self) -> tuple[bool, int]:
        is_over, level = self._state.rank
        return is_over, min([level, *(LEVELS.index(f.level) for f in self._troubles)])

    def row(self, start: float, causes: _Causes) -> DigestRow:
        view, split, worst = self._view, self._split, self._state.worst
        events = [*self._incidents(start, causes), *self._findings(causes), *self._stalls(start)]
        events += (event for event in self._marks() if event.at >= start)
        counted = [f.level for f in self._troubles if self._counts(f)]
        # What is wrong with older dumps may be the doing of an earlier job.
        is_news = (split if counted else view).last_dump_at >= start
        worst_counted = min(map(LEVELS.index, counted * is_news), default=len(TROUBLES))
        return DigestRow(
            run=view.name,
            split=self._name,
            trainer=view.trainer,
            current_step=split.current_step,
            last_dump_at=split.last_dump_at,
            state=worst.state.value,
            severity=worst.level,
            findings=[
                FindingRow(
                    f.state.value,
                    f.level,
                    _words(f, self._now),
                    f.key if f in self._state.findings and f.can_be_acknowledged else None,
                    bool(f.acknowledgement),
                )
                for f in (worst, *(f for f in self._troubles if f is not worst))
            ],
            last_good_step=self._last_good_step(),
            fails_on=list(TROUBLES[worst_counted:]),
            doubt=self._doubt() or (None if is_news else "it has written no dump in this period"),
            history=sorted(events, key=lambda event: event.order),
            advice=self._context.layouts.named(view.layout).stop_reason_advice
            if split.lacks("stop_reason")
            else None,
            notes=[encodable(note) for note in view.notes],
            url=self._context.links.to("run", run=view.name, split=self._name),
        )

    def _left_standing(self) -> list[Finding]:
        """What was wrong when its dumps stopped, which no longer alerts."""
        known = [f.levels for f in self._troubles]
        found = [self._finding_of(s) for s in _harmful(self._split) if s.end_step is None]
        found += (f for f in level_findings(self._split) if f.levels not in known)
        step = self._split.current_step
        return [replace(f, split=self._name, step=f.step or step) for f in found]

    def _finding_of(self, shift: Shift, others: Sequence[Shift] = ()) -> Finding:
        phrases = map(self._split.looks.phrase_of, (shift, *others))
        return Finding(
            State.SHIFTED,
            shift.severity,
            self._name,
            shift.detected_step,
            signal=shift.signal,
            dataset=shift.dataset,
            shift=shift,
            followers=tuple(others),
            phrase=next(filter(None, phrases), None),
        )

    def _counts(self, finding: Finding) -> bool:
        """Whether it is known to be wrong with the run as it is now."""
        is_awaited = finding.shift in _awaited(self._split)
        is_blind = finding.state in _BLIND or not self._view.caught_up
        return not (is_awaited or is_blind or finding.acknowledgement)

    def _doubt(self) -> str | None:
        view, store = self._view, self._context.snapshots
        blind = [f for f in blind_spots(store, view, self._now) if f.severity in TROUBLES]
        if not (view.caught_up and all(store.health[path].ready for path in view.roots)):
            blind.append(Finding(State.UNREAD, "info"))
        blind += (f for f in self._troubles if f.state is State.UNREACHABLE)
        is_known = any(f.state is State.UNREADABLE and f.acknowledgement for f in self._troubles)
        if view.unreadable_files and not is_known:
            blind.append(Finding(State.UNREADABLE, "warning", current=view.unreadable_files))
        if blind:
            return _words(blind[0], self._now)
        if any(shift.severity in TROUBLES for shift in _awaited(self._split)):
            return "it was resumed too few steps ago to tell whether its incident is over"
        return None

    def _last_good_step(self) -> int | None:
        split = self._split
        if not (self._view.caught_up and split.latest):
            return None
        standing = {s.incident for s in split.verdict.lasting}
        standing |= {s.incident for s in _harmful(split) if s.end_step is None}
        # All of an incident is as bad as its worst shift, from the first sign on.
        starts = [
            (members[0].severity, min(s.start_step for s in members))
            for members in by_incident(_harmful(split))
            if members[0].incident in standing
        ]
        levels = split.verdict.levels
        if any(level.kind == "broken" for level in levels):
            if not starts:
                return None  # Nothing led there, so it may never have been well.
            if all(severity != "critical" for severity, _ in starts):
                starts = [("critical", step) for _, step in starts]
        starts += ((level.severity, level.start_step) for level in levels)
        starts += (("warning", f.phrase.first_step) for f in self._troubles if f.phrase)
        for severity in TROUBLES:
            if steps := [step for each, step in starts if each == severity]:
                good = self._context.steps(
                    self._view.name, self._name, None, min(steps) - 1, superseded=False, highest=1
                )
                return good[0].step if good else None
        is_degraded = any(f.state is State.DEGRADED for f in self._troubles)
        return None if is_degraded else split.latest.step

    def _incidents(self, start: float, causes: _Causes) -> Iterator[Event]:
        lasting = {shift.incident for shift in self._split.verdict.lasting}
        # The newest first, since there may not be time to explain them all.
        for lead, *others in reversed(by_incident(_harmful(self._split))):
            ends = [shift.end_step for shift in (lead, *others) if shift.end_step is not None]
            is_over = len(ends) > len(others) and lead.incident not in lasting
            ended_at = self._time_of(max(ends)) if is_over else None
            if ended_at is not None and ended_at < start:
                continue
            finding = self._finding_of(lead, others)
            going_on = tuple(shift for shift in others if shift.end_step is None)
            told = replace(finding, followers=going_on) if lead.end_step is not None else finding
            told = replace(told, state=State.DEGRADED) if lead.incident in lasting else told
            first = min(shift.start_step for shift in (lead, *others))
            own = (f for f in self._troubles if f.shift and f.shift.incident == lead.incident)
            yield Event(
                kind="incident",
                at=self._time_of(first),
                step=first,
                ended_at=ended_at,
                end_step=max(ends) if is_over else None,
                severity=lead.severity,
                summary=_words(told, self._now),
                cause=causes.of(self._view, finding),
                url=self._link(finding),
                acknowledged=any(f.acknowledgement for f in own),
            )

    def _findings(self, causes: _Causes) -> Iterator[Event]:
        is_first = self._name == next(iter(self._view.splits))
        for f in self._troubles:
            if f.shift or not (f.split or is_first):
                continue
            step = f.phrase.first_step if f.phrase else f.levels[0].start_step if f.levels else None
            yield Event(
                kind="finding",
                at=(f.since or self._split.last_dump_at) if step is None else self._time_of(step),
                step=step,
                severity=f.level,
                summary=_words(f, self._now),
                cause=causes.of(self._view, f) if f.levels or f.phrase else None,
                url=self._link(f),
                acknowledged=bool(f.acknowledgement),
            )

    def _stalls(self, start: float) -> Iterator[Event]:
        """Those that are over, as the times of the dumps show them."""
        run, settings = self._view.name, self._context.config.of_run(self._view.name).alerts
        steps = self._context.steps(run, self._name, superseded=False, highest=STEPS_FOR_STALLS)
        times = list(step_times(steps)) if self._name == "train" else []
        gaps = [seconds for *_, seconds in times]
        for at, (earlier, later, seconds) in enumerate(times):
            silence = seconds - settings.stall_wait_seconds
            if not at or silence <= settings.silent_seconds or later.dumped_at < start:
                continue
            if silence > settings.silent_steps * median(gaps[:at][-USUAL_PACE_STEPS:]):
                lasted = wording.duration(seconds)
                yield Event(
                    kind="finding",
                    at=earlier.dumped_at,
                    step=earlier.step,
                    ended_at=later.dumped_at,
                    end_step=later.step,
                    severity="critical",
                    summary=f"no train dump for {lasted} after step {earlier.step}",
                    url=self._context.links.to("step", run=run, split="train", step=earlier.step),
                )

    def _marks(self) -> Iterator[Event]:
        run, links = self._view.name, self._context.links
        for resume in self._context.resumes(run) if self._name == "train" else ():
            yield Event(
                kind="resume",
                at=self._time_of(resume.step),
                step=resume.step,
                summary=f"attempt {resume.attempt} began at step {resume.step}",
                url=links.to("step", run=run, split="train", step=resume.step),
            )
        for note in self._context.snapshots.notebook.notes(run):
            if note.split == self._name:
                yield Event(
                    kind="note",
                    at=note.created_at,
                    step=note.step,
                    summary=printable(" ".join(masked(note.text).split())),
                    url=links.to("step", run=run, split=note.split, step=note.step),
                )

    def _time_of(self, step: int) -> float:
        found = self._context.steps(self._view.name, self._name, step, lowest=1)
        return found[0].dumped_at if found else self._split.last_dump_at

    def _link(self, finding: Finding) -> str | None:
        link = wording.link_to(finding, self._view.name, self._context.links)
        return link and masked_link(link)


def _awaited(split: SplitSnapshot) -> list[Shift]:
    """Those of steps that a resume replaced, which the new attempt may yet show again."""
    return [shift for shift, _ in split.verdict.recent if shift not in split.shifts]


def _harmful(split: SplitSnapshot) -> list[Shift]:
    shifts = (*split.shifts, *_awaited(split))
    return [s for s in shifts if s.severity in TROUBLES and s.signal != STEP_TIME]


def _words(finding: Finding, now: float) -> str:
    return masked(wording.describe(finding, now))
