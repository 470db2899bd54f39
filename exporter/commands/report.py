"""`report`: read the dumps once, through the same path as `serve`, and keep nothing."""

import logging
import os
import signal
import sqlite3
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from logging.handlers import BufferingHandler
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from exporter.commands.report_table import RunReport, print_report
from exporter.commands.settings import add_paths, add_reading_flags, config_from
from exporter.errors import StartupError
from exporter.logs import log_to
from exporter.queries import runs
from exporter.queries.context import QueryContext
from exporter.queries.parameters import Query, StepsQuery
from exporter.runs.roots import parse_roots
from exporter.service import Service
from exporter.text import encodable, printable


def add_flags(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_reading_flags(parser)
    parser.add_argument("--format", choices=("table", "json"), default="table")


def run(options: Namespace) -> int:
    config = config_from(options)
    roots = parse_roots(options.paths, config.runs)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    # Held back until the end, where they are seen, and where they do not break the progress bar.
    warnings = BufferingHandler(sys.maxsize)
    log_to(warnings, "warn" if options.log_level == "info" else options.log_level, "%(message)s")
    logging.getLogger(
        "exporter.runs.snapshots"
    ).disabled = True  # Its advice is part of the report.

    with (
        tempfile.TemporaryDirectory(prefix="rollout-exporter-") as state,
        Service(roots, config, Path(state)) as service,
    ):
        _read(service)
        context = service.queries(None)
        reports, files = _reports(context), sorted(context.problems())
        failed = any(h.unreadable_files or h.fault for h in service.snapshots.health.values())

    if options.format == "json":
        problems = [
            {
                "file": encodable(file.file),
                "condition": file.condition,
                "bad_rows": file.bad_rows,
                "cause": encodable(file.cause),
            }
            for file in files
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


def _reports(context: QueryContext) -> list[RunReport]:
    reports = []
    for row in runs.runs(context, Query()).rows:
        asked, view = StepsQuery(row.run, row.split), context.snapshots.named(row.run)
        assert view
        steps, shifts = runs.steps(context, asked).rows, runs.shifts(context, asked).rows
        advice = runs.stop_reason_advice(context, view, steps)
        reports.append(RunReport(row.run, row.split, row.trainer, steps, shifts, advice))
    return reports
