"""`report`: read the dumps once, through the same path as `serve`, and keep nothing."""

import logging
import os
import signal
import sqlite3
import sys
import tempfile
from argparse import Namespace
from logging.handlers import BufferingHandler
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from exporter.commands.report_table import RunReport, print_report
from exporter.commands.settings import config_from
from exporter.errors import StartupError
from exporter.logs import log_to
from exporter.queries import runs
from exporter.queries.library import Library
from exporter.queries.links import Links
from exporter.queries.parameters import Nothing, OfSteps
from exporter.runs.roots import parse_roots
from exporter.service import Service
from exporter.text import encodable, printable


def run(options: Namespace) -> int:
    config = config_from(options)
    roots = parse_roots(options.paths, config.runs)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    # Held back until the end, where they are seen, and where they do not break the progress bar.
    warnings = BufferingHandler(sys.maxsize)
    log_to(warnings, "warn" if options.log_level == "info" else options.log_level, "%(message)s")
    logging.getLogger("exporter.runs.board").disabled = True  # Its advice is part of the report.

    with (
        tempfile.TemporaryDirectory(prefix="rollout-exporter-") as state,
        Service(roots, config, Path(state)) as service,
    ):
        _read(service)
        reports = _reports(Library(service.catalog, service.board, Links(None)))
        failed = any(health.unreadable_files for health in service.board.health.values())
        failed |= any(w.survey.failures or w.survey.missing for w in service.watchers)
        files = [
            file for file in service.catalog.files.values() if file.note or file.first_bad_rows
        ]

    if options.format == "json":
        problems = [
            {
                "file": encodable(file.path),
                "condition": file.condition,
                "bad_rows": file.bad_rows,
                "cause": encodable(file.note or file.first_bad_rows[0]),
            }
            for file in sorted(files, key=lambda file: file.path)
        ]
        sys.stdout.buffer.write(
            msgspec.json.encode({"runs": reports, "problems": problems}) + b"\n"
        )
        for report in reports:
            if report.advice:
                print(
                    printable(f"run {report.run} records no stop reason: {report.advice}"),
                    file=sys.stderr,
                )
    else:
        print_report(reports)
    sys.stdout.flush()
    for record in warnings.buffer:
        print(warnings.format(record), file=sys.stderr)
    if not (reports or files):
        where = ", ".join(root.path for root in roots if os.path.exists(root.path))
        print(printable(f"no dumps were found{where and ' in '}{where}"), file=sys.stderr)
    return int(failed or not reports)


def _read(service: Service) -> None:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not sys.stderr.isatty()
    ) as progress:
        bar = progress.add_task("Reading dumps", total=None)
        try:
            service.read_everything(
                lambda done, total: progress.update(bar, completed=done, total=total)
            )
        except sqlite3.Error as error:
            raise StartupError(
                f"cannot write a temporary index: {error}; set TMPDIR to a folder with room"
            ) from None


def _reports(library: Library) -> list[RunReport]:
    reports = []
    for row in runs.runs(library, Nothing()).rows:
        asked, view = OfSteps(row.run, row.split), library.board.named(row.run)
        assert view
        steps, shifts = runs.steps(library, asked).rows, runs.shifts(library, asked).rows
        advice = runs.stop_reason_advice(library, view, steps)
        reports.append(RunReport(row.run, row.split, row.trainer, steps, shifts, advice))
    return reports
