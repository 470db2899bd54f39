"""`--notify`: sends each finding, and its end, to a chat or a pager through Apprise.

What has been announced and what is still to be sent are kept in one file for each receiver, so
that neither a restart nor a receiver that is down repeats or loses a message.
"""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from exporter.masking import masked_line, masked_link
from exporter.queries.context import QueryContext
from exporter.queries.links import Links
from exporter.queries.reasons import reason_for
from exporter.queries.wording import describe, describe_shift, link_to
from exporter.receivers import Message, Receiver
from exporter.status.finding import LEVELS, Finding, Level, State
from exporter.status.snapshots import SnapshotStore
from exporter.status.state import RunState, blind_spots, path_finding, precedence, state_of
from exporter.text import printable
from exporter.trainers.places import Split

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
SECONDS_FOR_REASONS, TEXT_SECONDS = 4.0, 3.0
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 60.0
# Longer than Apprise waits for a receiver, so that a message under way is recorded as sent.
SECONDS_TO_STOP = 10.0
# As in the Prometheus rules: time for a fault to pass, and for a trainer to make its folder.
INDEX_PATIENCE_SECONDS, FOLDER_PATIENCE_SECONDS = 300, 600
# For a recipient that refuses what the others of its receiver have taken.
GIVE_UP_SECONDS = 6 * 3600

# What a chat takes for a mention, a link or emphasis. An underscore inside a word is none of them.
_MARKUP = re.compile(r"[@#<>\[\]`*~|]|:(?=//)|(?<![^\W_])_|_(?![^\W_])")
_TO_FULL_WIDTH = 0xFEE0


class _Subject(NamedTuple):
    """What a pair of messages is about: an incident, a level, a stall, a PATH, or the index."""

    run: str | None = None
    split: Split | None = None
    incident: int | None = None
    path: str | None = None
    level: str | None = None
    severity: str = "critical"
    other: str | None = None
    """What tells a run's remaining warnings apart."""


class _Announced(msgspec.Struct):
    """A finding whose start has been sent, or is in the outbox."""

    subject: _Subject
    summary: str
    link: str | None
    has_ended: bool = False
    key: str = ""


class _Ledger(msgspec.Struct):
    """The content of a receiver's file."""

    announced: list[_Announced] = []
    outbox: list[Message] = []


class Notifier:
    """Keeps one receiver informed. With a context, a message also says why the alert fired."""

    def __init__(
        self,
        receiver: Receiver,
        store: SnapshotStore,
        links: Links,
        state_folder: Path,
        context: QueryContext | None = None,
        least: Level = "warning",
    ) -> None:
        self._severities = LEVELS[: LEVELS.index(least) + 1]
        self._receiver, self._store, self._links = receiver, store, links
        self._context = context
        self._path = state_folder / f"notified-{receiver.digest}.json"
        self._ledger = _load(self._path)
        self._saved: bytes | None = msgspec.json.encode(self._ledger)
        self._retry_at, self._retry_seconds = 0.0, 0.0
        self._tried: list[Message] = []
        self._found_at: dict[_Subject, float] = {}

    def run(self, stopping: threading.Event) -> None:
        while not stopping.wait(CHECK_SECONDS):
            try:
                self.check(stopping)
            except Exception:
                log.exception("a fault in the exporter's notifications, please report it")
                stopping.wait(LONGEST_RETRY_SECONDS)

    def check(self, stopping: threading.Event | None = None) -> None:
        """Queues what has begun or ended since the last call, and sends what is queued."""
        now = self._store.clock()
        found = {s: f for s, f in self._findings(now) if f.severity in self._severities}
        self._found_at = {subject: self._found_at.get(subject, now) for subject in found}
        known = {entry.subject for entry in self._ledger.announced}
        self._queue(
            {
                s: f
                for s, f in found.items()
                if s in known or now - self._found_at[s] >= _patience(f)
            },
            now,
        )
        self._save()
        self._send(now, stopping or threading.Event())

    def _findings(self, now: float) -> Iterator[tuple[_Subject, Finding]]:
        store = self._store
        for path in store.health:
            if finding := path_finding(store, path, now):
                yield _Subject(path=printable(path), severity=finding.severity), finding
        if not store.index_writable:
            yield _Subject(), Finding(State.STALE, "critical")
        for run in store.runs.values():
            yield from _pages(run.name, state_of(store, run, now=now)).items()

    def _queue(self, findings: dict[_Subject, Finding], now: float) -> None:
        ledger = self._ledger
        known = {entry.subject: entry for entry in ledger.announced}
        # Ends come first, so that the last word on a failing run is never an end.
        for subject, gone in list(known.items()):
            title = "Alert ended"
            if subject in findings:
                if not findings[subject].acknowledgement:
                    continue
                title, ending = "Acknowledged", gone.summary
            elif subject._replace(severity="critical") in findings:
                # In a chat the critical message says it all, but a pager has a warning to close.
                ending = "it has become critical" if self._receiver.keeps_alerts_open else ""
            elif (cause := self._ending(gone, now)) is None:
                continue
            else:
                ending = cause
            del known[subject]
            if ending and not gone.has_ended:
                ledger.outbox.append(_message(gone, ending, ending=title))
        deadline = time.monotonic() + SECONDS_FOR_REASONS
        for subject, finding in findings.items():
            is_over = finding.state is State.RECOVERED and not any(
                shift.severity == finding.severity for shift in finding.followers
            )
            if finding.acknowledgement or (
                subject not in known and is_over and finding.severity == "warning"
            ):
                continue
            entry = known.get(subject)
            if entry is None or (entry.has_ended and not is_over):
                link = link_to(finding, subject.run or "", self._links)
                # Other exporters may share the pager, and have a run of this name.
                unique = ascii((self._links.base, str(self._path), *subject)).encode()
                key = f"rollout-exporter-{hashlib.sha256(unique).hexdigest()[:16]}"
                entry = known[subject] = _Announced(subject, describe(finding, now), link, key=key)
                reason = self._reason(subject, finding, deadline)
                ledger.outbox.append(_message(entry, entry.summary, reason=reason))
            if is_over and not entry.has_ended:
                entry.has_ended = True
                ledger.outbox.append(_message(entry, describe(finding, now), ending="Alert ended"))
        ledger.announced = list(known.values())

    def _reason(self, subject: _Subject, finding: Finding, deadline: float) -> str | None:
        if self._context and subject.run and (finding.shift or finding.levels):
            # Whatever goes wrong here, the alert is sent.
            with suppress(Exception):
                found = reason_for(self._context, subject.run, finding, TEXT_SECONDS)
                return found.result(max(deadline - time.monotonic(), 0))
        return None

    def _ending(self, entry: _Announced, now: float) -> str | None:
        """Why a finding is no longer there, or None if the exporter cannot tell yet."""
        store, subject = self._store, entry.subject
        if subject.run is None:
            return self._ending_of_fault(subject.path, now)
        run = store.named(subject.run)
        if run is None or subject.split not in (None, *run.splits):
            return f"no longer watched (it was: {entry.summary})" if store.ready else None
        if not run.is_retired(now) and any(blind_spots(store, run, now)):
            return None
        state = state_of(store, run, subject.split, now)
        # The run may have been judged only a moment ago, after its findings were collected.
        if subject in _pages(run.name, state):
            return None
        if subject.level or subject.other or subject.split is None:
            holds = any(_subject(run.name, finding) == subject for finding in state.findings)
            return None if holds else f"{describe(state.worst, now)} (it was: {entry.summary})"
        split = run.splits[subject.split]
        if subject.incident is None and not run.is_retired(now):
            is_silent = any(finding.state is State.SILENT for finding in state.findings)
            return None if is_silent else f"train dumps have resumed, at step {split.current_step}"
        shifts = [shift for shift in split.shifts if shift.incident == subject.incident]
        told = [shift for shift in shifts if shift.severity == subject.severity]
        if told and all(shift.end_step is not None for shift in told):
            return describe_shift(min(told, key=precedence), subject.split)
        if subject.incident is not None and not shifts:
            return f"the steps that showed it have been replaced (it was: {entry.summary})"
        return f"{describe(state.worst, now)} (it was: {entry.summary})"

    def _ending_of_fault(self, shown_path: str | None, now: float) -> str | None:
        store = self._store
        if shown_path is None:
            works = store.ready and store.index_writable
            return "the index can be written again" if works else None
        path = next((path for path in store.health if printable(path) == shown_path), None)
        if path is None:
            return f"{shown_path} is no longer watched"
        if finding := path_finding(store, path, now):
            return f"the runs under {path} are over" if finding.severity == "info" else None
        return f"{path} can be read again" if store.health[path].ready else None

    def _send(self, now: float, stopping: threading.Event) -> None:
        """Tries each new message at once, and the others when their wait is over.

        A message waits only for an earlier one about the same thing that has reached nobody.
        """
        outbox, is_due = self._ledger.outbox, now >= self._retry_at
        if is_due:
            self._tried = []
        for message in list(outbox):
            if stopping.is_set():
                return
            earlier = [each for each in outbox[: outbox.index(message)] if each.key == message.key]
            if message in self._tried or not all(each.reached for each in earlier):
                continue
            # Whoever missed the start of an alert must not get it after its end.
            for outdated in earlier:
                outbox.remove(outdated)
            reached = len(message.reached)
            is_sent = self._receiver.send(message)
            if is_sent or len(message.reached) > reached:
                message.reached_at = now
                log.info("notified %s: %s", self._receiver.name, message.title)
            if is_sent or (message.reached and now - message.reached_at > GIVE_UP_SECONDS):
                outbox.remove(message)
            else:
                self._tried.append(message)
            self._save()
        if not outbox:
            self._retry_at, self._retry_seconds = 0.0, 0.0
        elif is_due:
            self._back_off()

    def _back_off(self) -> None:
        if not self._retry_seconds:
            log.warning(
                "cannot notify %s, or some of its recipients, and will keep trying; "
                "`apprise -vv -b test URL` shows the cause",
                self._receiver.name,
            )
        doubled = max(2 * self._retry_seconds, FIRST_RETRY_SECONDS)
        self._retry_seconds = min(doubled, LONGEST_RETRY_SECONDS)
        self._retry_at = self._store.clock() + self._retry_seconds

    def _save(self) -> None:
        """A full disk must not stop a page, so a failure only risks a repeat after a restart."""
        content = msgspec.json.encode(self._ledger)
        if content == self._saved:
            return
        unfinished = self._path.with_suffix(".tmp")
        try:
            unfinished.write_bytes(content)
            unfinished.replace(self._path)
        except OSError as error:
            if self._saved is not None:
                log.warning("cannot write %s: %s", self._path, error.strerror)
            self._saved = None
        else:
            self._saved = content


@contextmanager
def notifying(
    receivers: Sequence[Receiver],
    least: Level,
    context: QueryContext,
    links: Links,
    state_folder: Path,
) -> Iterator[None]:
    """Runs a thread for each receiver, so that one which hangs delays no other."""
    stopping = threading.Event()
    notifiers = [
        Notifier(each, context.snapshots, links, state_folder, context, least) for each in receivers
    ]
    threads = [threading.Thread(target=n.run, args=[stopping], daemon=True) for n in notifiers]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join(SECONDS_TO_STOP)


def _pages(run: str, state: RunState) -> dict[_Subject, Finding]:
    """A run's own alerts, but for those that the lead of their incident speaks for."""
    alerts = [f for f in state.findings if f.alert and f.can_be_acknowledged]
    return {
        _subject(run, f): f
        for f in alerts
        if f.leads or f.is_lone_ruin or not f.incident_among(alerts)
    }


def _subject(run: str, finding: Finding) -> _Subject:
    subject = _Subject(run, finding.split, severity=finding.severity)
    if finding.shift:
        return subject._replace(incident=finding.shift.incident)
    if finding.levels:
        return subject._replace(level=finding.levels[0].key)
    if finding.state is State.SILENT:
        return subject
    named = finding.state.value, finding.signal, finding.name, finding.dataset
    return subject._replace(other=ascii(named))


def _patience(finding: Finding) -> float:
    if finding.state is State.STALE:
        return INDEX_PATIENCE_SECONDS
    return FOLDER_PATIENCE_SECONDS if finding.alert == "RolloutPathFault" else 0


def _load(path: Path) -> _Ledger:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Ledger)
    except FileNotFoundError:
        return _Ledger()
    except (OSError, msgspec.DecodeError) as error:
        log.warning("cannot use %s (%s), so active alerts will be sent again", path, error)
        return _Ledger()


def _message(
    entry: _Announced, sentence: str, ending: str | None = None, reason: str | None = None
) -> Message:
    about = entry.subject.run or "rollout-exporter"
    title = _inert(f"{ending or entry.subject.severity.capitalize()}: {about}")
    link = entry.link and masked_link(entry.link)
    body = "\n".join(
        filter(None, (_inert(f"{about}: {sentence}"), reason and _inert(f"Why: {reason}"), link))
    )
    return Message(
        title, body, bool(ending), entry.key, is_warning=entry.subject.severity == "warning"
    )


def _inert(text: str) -> str:
    """Each service has its own escapes, or none, so markup is replaced by full-width lookalikes."""
    return _MARKUP.sub(lambda match: chr(ord(match[0]) + _TO_FULL_WIDTH), masked_line(text))
