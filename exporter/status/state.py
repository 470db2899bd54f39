"""The one verdict on a run, which metrics, alerts, pages, `report` and notifications all show.

It is a list of findings, the worst first. Each alert about a run is one of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from exporter.config import AlertSettings
from exporter.detect.shift import STEP_TIME, Shift
from exporter.ledger.labels import OTHER
from exporter.ledger.roots import PathFault
from exporter.signals.registry import BUILT_IN
from exporter.signals.step import UNKNOWN
from exporter.status.acknowledging import reviewed, with_acknowledgements
from exporter.status.finding import LEVELS, Finding, Level, State
from exporter.status.snapshots import RunSnapshot, SnapshotStore, SplitSnapshot, endings_of
from exporter.trainers.places import Split

SILENT_SECONDS_WITHOUT_PACE = 3600
# Hard datasets often end badly, so only one that hardly ever works is reported for its level.
BROKEN_DATASET_RATIO = 0.9
BROKEN_DATASET_SAMPLES = 64


@dataclass(frozen=True, slots=True)
class RunState:
    """The verdict on a run, or on one of its splits."""

    findings: tuple[Finding, ...]
    """The worst first. There is always one."""

    @property
    def worst(self) -> Finding:
        return self.findings[0]

    @property
    def state(self) -> State:
        return self.worst.state

    @property
    def severity(self) -> Level:
        return self.worst.level

    @property
    def rank(self) -> tuple[bool, int]:
        """Sorts what needs attention first, and runs that are over last."""
        return self.state in (State.FINISHED, State.RETIRED), LEVELS.index(self.severity)

    def of_split(self, split: Split) -> "RunState":
        return RunState(tuple(f for f in self.findings if f.split in (None, split)))


def state_of(
    store: SnapshotStore, run: RunSnapshot, split: Split | None = None, now: float | None = None
) -> RunState:
    """Of one split, or without one of the whole run."""
    now = store.clock() if now is None else now
    if run.is_retired(now):
        over = State.FINISHED if run.is_finished else State.RETIRED
        return RunState((Finding(over, "info", since=run.last_dump_at),))
    acknowledgements = store.notebook.acknowledgements(run.name, now)
    findings = with_acknowledgements(run, _findings(store, run, now), acknowledgements)
    order = list(State)
    findings.sort(
        key=lambda f: (
            LEVELS.index(f.level),
            bool(f.acknowledgement),
            order.index(f.state),
            not f.leads,
        )
    )
    whole = RunState(tuple(replace(finding, run=run.name) for finding in findings))
    return whole.of_split(split) if split in run.splits else whole


def review_acknowledgements(store: SnapshotStore) -> None:
    """Forgets those that are spent, as far as their runs can be seen."""
    now = store.clock()
    # A full disk must not stop ingest. The next step tries again.
    with suppress(OSError), store.notebook.changing() as contents:
        kept = []
        for each in store.notebook.acknowledgements(None, now):
            run = store.named(each.run)
            can_see = run and not any(blind_spots(store, run, now))
            kept.append(
                reviewed(each, run, _findings(store, run, now)) if run and can_see else each
            )
        contents.acknowledgements = tuple(filter(None, kept))


def _findings(store: SnapshotStore, run: RunSnapshot, now: float) -> list[Finding]:
    findings = list(blind_spots(store, run, now))
    # Silence is the trainer's only if the exporter could have seen a dump.
    can_see = not findings
    if run.unreadable_files:
        findings.append(Finding(State.UNREADABLE, "warning", current=run.unreadable_files))
    for signal, cause in run.signal_faults:
        findings.append(Finding(State.UNRECORDED, "warning", signal=signal, cause=cause))
    if run.skipped_rows:
        skipped = Finding(State.UNREADABLE, "warning", name="rows", current=run.skipped_rows)
        findings.append(replace(skipped, is_quiet=True))
    # The rest of its PATH can be seen, so if this lasts, its silence pages.
    if run.missing_since is not None and can_see:
        missing = Finding(State.UNREACHABLE, "warning", since=run.missing_since)
        findings.append(replace(missing, fault=PathFault.MISSING))
    for name in run.splits:
        findings += _split_findings(run.config.alerts, run, name, now, can_see)
    return findings


def path_finding(store: SnapshotStore, path: str, now: float) -> Finding | None:
    """A fault is a warning at once, and critical when it has kept scans from succeeding."""
    health = store.health[path]
    overdue = now - health.last_scan_at > store.config.alerts.unreachable_seconds
    if not (overdue or health.fault):
        return None
    runs = [run for run in store.runs.values() if path in run.roots]
    # A folder may be cleared away once its runs are over.
    is_over = runs and all(run.is_retired(now) for run in runs)
    severity: Level = "critical" if overdue else "info" if is_over else "warning"
    return Finding(
        State.UNREACHABLE, severity, since=health.last_scan_at, path=path, fault=health.fault
    )


def precedence(shift: Shift) -> tuple[int, int, object, bool, str, str]:
    """Sorts the shifts of one incident so that the one which speaks for it comes first."""
    return (
        LEVELS.index(shift.severity),
        shift.detected_step,
        BUILT_IN.order(shift.signal),
        shift.dataset is None,
        shift.name,
        shift.dataset or "",
    )


def by_incident(shifts: Iterable[Shift]) -> list[list[Shift]]:
    """In the order of the shifts, each with the one that speaks for it first."""
    members: dict[int, list[Shift]] = {}
    for shift in shifts:
        members.setdefault(shift.incident, []).append(shift)
    return [sorted(own, key=precedence) for own in members.values()]


def blind_spots(store: SnapshotStore, run: RunSnapshot, now: float) -> Iterator[Finding]:
    """Why the exporter may not know the run's newest dumps."""
    yield from filter(None, (path_finding(store, path, now) for path in run.roots))
    if not store.index_writable:
        yield Finding(State.STALE, "critical")
    if not run.caught_up:
        yield Finding(State.UNREAD, "info")


def _split_findings(
    settings: AlertSettings, run: RunSnapshot, name: Split, now: float, can_see: bool
) -> list[Finding]:
    split = run.splits[name]
    silence = _silence(settings, run, name, now)
    findings = [silence] if silence and can_see else []
    if not (silence and _is_of_the_past(settings, run, name, silence)):
        findings += (_with_phrase(split, finding) for finding in _shift_findings(split, now))
        findings += _takeover(split, findings)
        findings += level_findings(split, findings)
        if not split.verdict.is_quiet:
            findings += _high_levels(settings, split)
        if name == "train":
            findings += _slowdown(settings, split, now)
        findings.append(_coverage(split, is_alone=list(run.splits) == ["eval"]))
    else:
        findings += (replace(finding, is_quiet=True) for finding in level_findings(split))
    return [replace(f, split=name, step=_step_to_open(f, split)) for f in findings]


def _is_of_the_past(
    settings: AlertSettings, run: RunSnapshot, name: Split, silence: Finding
) -> bool:
    """Whether a silent split's numbers no longer say how the run is doing.

    They stand through a stall until the run retires, or each incident would page again after it.
    """
    if silence.baseline is None or silence.severity != "info":
        return False
    train, steps = run.splits.get("train"), [step.step for step in run.splits[name].window]
    if name == "train" or train is None or len(steps) < 2:
        return True
    if _silence(settings, run, "train", run.first_seen_at):
        return True  # The run had stopped before the exporter first saw it.
    # Eval waits for train, so it has stopped only if train has gone on without it.
    return (train.current_step or 0) - steps[-1] > settings.silent_steps * (steps[-1] - steps[-2])


def _step_to_open(finding: Finding, split: SplitSnapshot) -> int | None:
    if finding.shift:
        return finding.shift.detected_step
    return split.latest.step if split.latest else split.current_step


def _silence(settings: AlertSettings, run: RunSnapshot, name: Split, now: float) -> Finding | None:
    split = run.splits[name]
    since, usual = split.last_dump_at, split.pace.usual
    if usual is None:
        overdue = name == "train" and now - since > SILENT_SECONDS_WITHOUT_PACE
        return Finding(State.SILENT, "info", since=since) if overdue else None
    silent_at = since + max(settings.silent_seconds, settings.silent_steps * usual)
    if now <= silent_at:
        return None
    severity: Level = "critical" if now >= silent_at + settings.stall_wait_seconds else "warning"
    if name == "eval" or silent_at <= run.first_seen_at:
        severity = "info"
    state = State.SILENT if name == "train" else State.STALE
    return Finding(state, severity, baseline=usual, since=since)


def _shift_findings(split: SplitSnapshot, now: float) -> Iterator[Finding]:
    firing = [shift for shift in split.verdict.firing(now) if shift.signal != STEP_TIME]
    for incident in dict.fromkeys(shift.incident for shift in firing):
        members = [
            s for s in (*split.shifts, *firing) if s.incident == incident and not s.retroactive
        ]
        reported = [shift for shift in firing if shift.incident == incident]
        # The lead is chosen among ended shifts too. Were it replaced because it recovered a step
        # before the others, its successor would be announced as if it were a new incident.
        severities = {shift.severity for shift in reported}
        lead = min((s for s in members if s.severity in severities), key=precedence)
        others = sorted((shift for shift in reported if shift != lead), key=precedence)
        followers = tuple(shift for shift in others if shift.end_step is None)
        yield replace(_shift_finding(lead), leads=True, followers=followers)
        yield from map(_shift_finding, others)
    yield from (_shift_finding(s) for s in split.shifts if s.retroactive and s.end_step is None)
    for shift in split.verdict.lasting:
        yield replace(
            _shift_finding(shift), state=State.DEGRADED, severity="warning", is_quiet=True
        )


def level_findings(split: SplitSnapshot, others: Sequence[Finding] = ()) -> list[Finding]:
    verdict, findings = split.verdict, []
    if broken := tuple(level for level in verdict.levels if level.kind == "broken"):
        findings.append(Finding(State.BROKEN, "critical", levels=broken, follows=_paged(others)))
    findings += (
        Finding(State.DEGRADED, level.severity, signal=level.signal, levels=(level,))
        for level in verdict.levels
        if level.kind != "broken"
    )
    return [
        replace(f, current=f.levels[0].current, is_quiet=f.levels[0].key in verdict.unconfirmed)
        for f in findings
    ]


def _paged(findings: Sequence[Finding]) -> int | None:
    """The latest incident that has paged."""
    leads = (f.shift for f in findings if f.leads and f.severity == "critical")
    return max((shift.incident for shift in leads if shift), default=None)


def _with_phrase(split: SplitSnapshot, finding: Finding) -> Finding:
    shifts = filter(None, (finding.shift, *finding.followers))
    return replace(finding, phrase=next(filter(None, map(split.looks.phrase_of, shifts)), None))


def _takeover(split: SplitSnapshot, others: Sequence[Finding]) -> list[Finding]:
    return [
        Finding(
            State.DEGRADED,
            "warning",
            signal="text",
            current=phrase.rate,
            phrase=phrase,
            follows=_paged(others),
        )
        for phrase in split.looks.learned[:1]
        if phrase.has_taken_over
    ]


def _shift_finding(shift: Shift) -> Finding:
    if shift.severity == "info" and not shift.retroactive:
        state = State.ACTIVE
    else:
        state = State.SHIFTED if shift.end_step is None else State.RECOVERED
    return Finding(
        state,
        shift.severity,
        signal=shift.signal,
        name=shift.name,
        dataset=shift.dataset,
        baseline=shift.baseline,
        current=shift.current,
        shift=shift,
    )


def _high_levels(settings: AlertSettings, split: SplitSnapshot) -> Iterator[Finding]:
    """The mean ignores one bad step, and the latest step ends the finding as soon as it is good."""
    if split.latest is None:
        return
    latest, harmless = split.latest.stats, {UNKNOWN, *split.verdict.normal_endings}
    steps = [s.stats for s in split.window if s.stats.samples and s.step <= split.latest.step]
    for signal, counts in endings_of(latest).items():
        for name, count in counts.items():
            if name in harmless:
                continue
            high = Finding(State.DEGRADED, "warning", signal=signal, name=name)
            if count > latest.samples * settings.high_ratio / 2:
                ratios = (endings_of(s)[signal].get(name, 0) / s.samples for s in steps or [latest])
                if (mean := fmean(ratios)) > settings.high_ratio:
                    yield replace(high, current=mean)
                    continue
            for dataset, recent in split.datasets.items():
                ratio = endings_of(recent)[signal].get(name, 0) / recent.samples
                is_broken = recent.samples >= BROKEN_DATASET_SAMPLES and ratio > max(
                    BROKEN_DATASET_RATIO, settings.high_ratio
                )
                if is_broken and dataset != OTHER:
                    yield replace(high, current=ratio, dataset=dataset)


def _slowdown(settings: AlertSettings, split: SplitSnapshot, now: float) -> Iterator[Finding]:
    """One finding, whether the steps became slow at once or by degrees."""
    paces = [
        (shift.baseline, shift.current)
        for shift in split.verdict.firing(now)
        if shift.signal == STEP_TIME and shift.severity != "info" and shift.end_step is None
    ]
    for usual, recent in (*paces, (split.pace.usual, split.pace.recent)):
        if recent and usual and recent > max(settings.slow_factor * usual, settings.slow_seconds):
            yield Finding(State.SLOWED, "warning", baseline=usual, current=recent)
            return


def _coverage(split: SplitSnapshot, is_alone: bool) -> Finding:
    """What the absence of other findings is worth."""
    fields = ("stop_reason", "status", "reward")
    unrecorded = tuple(filter(split.lacks, fields))
    if unrecorded == fields:
        return Finding(State.UNRECORDED, "info", unrecorded=unrecorded)
    if not split.verdict.judged:
        # An eval with no training beside it is usually all there will be.
        needed = None if is_alone and len(split.summaries) == 1 else split.verdict.steps_needed
        return Finding(State.UNJUDGED, "info", current=needed)
    return Finding(State.ACTIVE, "ok", unrecorded=unrecorded, history=split.shifts)
