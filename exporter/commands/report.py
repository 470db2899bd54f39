"""`report`: read the dumps once, through the same path as `serve`, and keep nothing."""

import logging
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from logging.handlers import BufferingHandler

import msgspec

from exporter.commands.once import read_once
from exporter.commands.report_table import FindingReport, RunReport, print_report
from exporter.commands.settings import add_paths, add_reading_flags, config_from
from exporter.ledger.roots import parse_roots
from exporter.logs import log_to
from exporter.queries import runs
from exporter.queries.context import Problem, QueryContext, by_kind
from exporter.queries.parameters import StepsQuery
from exporter.queries.wording import describe_with_text
from exporter.status.state import State, level_findings, state_of
from exporter.text import counted, encodable, printable

SHIFT_STATUS = 3


def add_flags(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_reading_flags(parser)
    parser.add_argument("--format", choices=("table", "json"), default="table")
    parser.add_argument(
        "--fail-on-shift",
        action="store_true",
        help=f"exit with {SHIFT_STATUS} if a run with no FINISHED file has a critical finding",
    )


def run(options: Namespace) -> int:
    config = config_from(options)
    roots = parse_roots(options.paths, config.runs)
    # Held back until the end, where they are seen, and where they do not break the progress bar.
    held = BufferingHandler(sys.maxsize)
    log_to(held, "warn" if options.log_level == "info" else options.log_level, "%(message)s")
    # Its advice is part of the report.
    logging.getLogger("exporter.status.snapshots").disabled = True

    # Runs are judged as of when their files are listed, however long the reading takes.
    listed_at = time.time()
    with read_once(roots, config) as service:
        service.lookout.look_at_everything()
        context = service.queries(None)
        reports = _reports(context, listed_at)
        problems = sorted(context.problems(), key=lambda problem: problem.file)
        there = [path for path, health in service.snapshots.health.items() if not health.fault]
        failed = any(h.unreadable_files or h.fault for h in service.snapshots.health.values())

    if options.format == "json":
        _print_json(reports, problems)
    else:
        print_report(reports)
    sys.stdout.flush()
    _print_warnings([held.format(record) for record in held.buffer], problems)
    if not (reports or problems):
        where = ", ".join(there)
        print(printable(f"no dumps were found{where and ' in '}{where}"), file=sys.stderr)
    if options.fail_on_shift and any(map(_has_critical_shift, reports)):
        return SHIFT_STATUS
    return int(failed or not reports)


def _reports(context: QueryContext, now: float) -> list[RunReport]:
    reports = []
    for run in sorted(context.snapshots.runs.values(), key=lambda run: run.name):
        for split in run.splits:
            asked, state = StepsQuery(run.name, split), state_of(context.snapshots, run, split, now)
            steps = runs.steps(context, asked).rows
            findings = [
                FindingReport(f.state, f.level, describe_with_text(f, now))
                for f in state.findings
                if f is state.worst
                or (
                    f.level in ("critical", "warning")
                    and (f.is_quiet or not f.shift or (f.leads and f.phrase))
                )
            ]
            if state.state is State.RETIRED:
                own = (replace(f, split=split) for f in level_findings(run.splits[split]))
                findings += (
                    FindingReport(f.state, f.level, describe_with_text(f, now)) for f in own
                )
            report = RunReport(
                run=run.name,
                split=split,
                trainer=run.trainer,
                steps=steps,
                shifts=runs.shifts(context, asked).rows,
                advice=runs.stop_reason_advice(context, run, steps),
                state=state.state,
                severity=state.severity,
                findings=findings,
                notes=[encodable(note) for note in run.notes],
            )
            reports.append(report)
    return reports


def _has_critical_shift(report: RunReport) -> bool:
    """Silence is no excuse here: the file times of a copied run say nothing about its age."""
    shifts = (shift.severity for shift in report.shifts if shift.end_step is None)
    levels = (f.severity for f in report.findings if f.state in (State.BROKEN, State.DEGRADED))
    return report.state is not State.FINISHED and "critical" in (*shifts, *levels)


def _print_json(reports: list[RunReport], problems: list[Problem]) -> None:
    files = [
        {
            "file": encodable(problem.file),
            "condition": problem.condition,
            "bad_rows": problem.bad_rows,
            "cause": encodable(problem.cause),
        }
        for problem in problems
    ]
    sys.stdout.buffer.write(msgspec.json.encode({"runs": reports, "problems": files}) + b"\n")
    for report in reports:
        if report.advice:
            advice = f"run {report.run} records no stop reason: {report.advice}"
            print(printable(advice), file=sys.stderr)


def _print_warnings(logged: list[str], problems: list[Problem]) -> None:
    """Each kind of problem is named once, whether or not the log has mentioned it."""
    mentioned = {line[: colon.start()] for line in logged for colon in re.finditer(": ", line)}
    lines = list(logged)
    for first, *others in by_kind(problems):
        if others:
            files = {printable(each.file) for each in (first, *others)}
            lines = [line for line in lines if line.partition(": ")[0] not in files]
            more = counted(len(others), "more file")
            lines.append(printable(f"{first.file} and {more}: {first.cause}"))
        elif printable(first.file) not in mentioned:
            lines.append(printable(f"{first.file}: {first.cause}"))
    for line in lines:
        print(line, file=sys.stderr)
