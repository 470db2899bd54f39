"""The digest as plain lines, which survive being pasted into a chat. Secrets are masked."""

import os
import re
import sys
import time
from collections.abc import Iterator
from itertools import groupby

from exporter.masking import masked_line, masked_link
from exporter.queries.digest_rows import Digest, DigestRow, Event, clock_time
from exporter.text import counted, printable

_COLOURS = {"critical": "1;31", "warning": "1;33", None: "1"}
"""The worst comes first."""
# How chats mention people. Other markup stays, so that a quoted command can be copied.
_MENTION = re.compile(r"(?<!\w)@(?=\w)|<(?=!)")


def say(line: str) -> None:
    print(masked_line(line), file=sys.stderr)


def lines_of(digest: Digest, since: str | None, colour: bool) -> Iterator[str]:
    runs = [list(rows) for _, rows in groupby(digest.rows, lambda row: row.run)]
    worst = [min(rows, key=lambda row: list(_COLOURS).index(row.trouble)) for rows in runs]
    if not (runs or digest.doubts or since):
        return
    troubled = digest.troubled
    title = counted(len(runs), "run")
    if troubled:
        title = f"{troubled} of {title} {'needs' if troubled == 1 else 'need'} attention"
    now = time.strftime("%a %d %b %H:%M %Z", time.localtime(digest.at))
    yield f"{title}, {'in the ' + since + ' to' if since else 'as of'} {now}"
    yield from (f"Incomplete: {masked_line(doubt)}" for doubt in digest.doubts)
    was_long = True
    for rows, row in zip(runs, worst, strict=True):
        events = sorted((e for each in rows for e in each.history), key=lambda event: event.order)
        if events or was_long:
            yield ""
        was_long = bool(events)
        name, state = masked_line(row.run), _state(row)
        is_coloured = colour and not os.environ.get("NO_COLOR")
        yield (f"\x1b[{_COLOURS[row.trouble]}m{name}\x1b[0m" if is_coloured else name) + state
        for event in events:
            yield from _event_lines(event, digest.at)
    if digest.causes_pending:
        yield from ("", "Some causes are still being looked for.")


def _state(row: DigestRow) -> str:
    if not row.trouble:
        return printable(f": {'ok, ' * (row.severity == 'ok')}{row.findings[0].summary}")
    good = row.last_good_step
    return f": {row.state} ({row.trouble}) at {row.split} step {row.current_step}; " + (
        "no good step is known" if good is None else f"last good step {good}"
    )


def _event_lines(event: Event, now: float) -> Iterator[str]:
    when = clock_time(event.at, now)
    if event.ended_at is not None:
        when += f" to {clock_time(event.ended_at, event.at)}"
    yield _quoted(f"- {when} {event.label}: {event.summary}")
    if event.cause:
        yield _quoted(f"  Why: {event.cause}")
    if event.url and event.kind in ("incident", "finding"):
        yield printable(f"  {masked_link(event.url)}")


def _quoted(text: str) -> str:
    return _MENTION.sub(lambda match: "＠" if match[0] == "@" else "＜", masked_line(text))
