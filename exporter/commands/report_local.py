"""Makes the digest from the dumps, through the same path as `serve`, and keeps nothing."""

import logging
import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any, cast

import msgspec
from rich.console import Console

from exporter.commands.once import read_once
from exporter.commands.report_digest import say
from exporter.commands.settings import config_from
from exporter.errors import StartupError
from exporter.ledger.roots import parse_roots
from exporter.logs import log_to
from exporter.queries import runs
from exporter.queries.context import Problem, by_kind
from exporter.queries.digest import DigestQuery, digest
from exporter.queries.digest_rows import Digest, DigestRow
from exporter.queries.parameters import NotFound, StepsQuery
from exporter.text import counted, printable
from exporter.trainers.places import Split

SECONDS_FOR_CAUSES = 600


@contextmanager
def reading(
    options: Namespace,
) -> Iterator[tuple[Digest, Callable[[str, DigestRow], list[Any]], bool]]:
    """With what lists a run's steps or shifts, and whether there were dumps and all were read."""
    config = config_from(options)
    roots = parse_roots(options.paths, config.runs)
    # Held back until the end, where they are seen, and where they do not break the progress bar.
    held = BufferingHandler(sys.maxsize)
    log_to(held, "warn" if options.log_level == "info" else options.log_level, "%(message)s")
    # Its advice is given below, whatever the level of the log.
    logging.getLogger("exporter.status.snapshots").disabled = True

    # Runs are judged as of when their files are listed, however long the reading takes.
    listed_at = time.time()
    with read_once(roots, config) as service:
        context, health = service.queries(None), service.snapshots.health

        def listing(route: str, row: DigestRow) -> list[Any]:
            query = runs.steps if route == "steps" else runs.shifts
            listed = query(context, StepsQuery(row.run, cast(Split, row.split)))
            return list(msgspec.to_builtins(listed.rows))

        with Console(stderr=True).status("Looking for causes"):
            service.lookout.look_at_everything()
            asked = DigestQuery(options.run, options.since, SECONDS_FOR_CAUSES)
            try:
                found = digest(context, asked, listed_at)
            except NotFound as error:
                raise StartupError(str(error)) from None
        is_whole = not any(each.unreadable_files or each.fault for each in health.values())
        yield found, listing, is_whole and bool(service.snapshots.runs)

        problems = sorted(context.problems(), key=lambda problem: problem.file)
        remarks = [
            f"run {r.run} records no stop reason: {r.advice}" for r in found.rows if r.advice
        ]
        remarks += (f"run {row.run}: {note}" for row in found.rows for note in row.notes)
        remarks += _warnings([held.format(record) for record in held.buffer], problems)
        if not (service.snapshots.runs or problems):
            where = ", ".join(path for path, each in health.items() if not each.fault)
            remarks.append(f"no dumps were found{where and ' in '}{where}")
        for remark in dict.fromkeys(remarks):
            say(remark)


def _warnings(logged: list[str], problems: list[Problem]) -> list[str]:
    """Each kind of problem is named once, whether or not the log has mentioned it."""
    mentioned = {line[: colon.start()] for line in logged for colon in re.finditer(": ", line)}
    lines = list(logged)
    for first, *others in by_kind(problems):
        if others:
            files = {printable(each.file) for each in (first, *others)}
            lines = [line for line in lines if line.partition(": ")[0] not in files]
            lines.append(f"{first.file} and {counted(len(others), 'more file')}: {first.cause}")
        elif printable(first.file) not in mentioned:
            lines.append(f"{first.file}: {first.cause}")
    return lines
