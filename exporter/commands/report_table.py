"""The report, for people."""

import io
import sys
from collections.abc import Iterator

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from exporter.colours import colour_of
from exporter.queries import wording
from exporter.queries.rows import ShiftRow, StepRow
from exporter.queries.runs import covers
from exporter.status.state import LEVELS, Level, State
from exporter.text import counted, printable, shortened

ENDINGS_SHOWN = 4
LONGEST_ENDING = 40
WIDTH_OF_A_PIPE = 400
STYLES = {"critical": "bold red", "warning": "yellow", "info": "", "ok": "green"}


class FindingReport(msgspec.Struct):
    """One line of the verdict."""

    state: State
    severity: Level
    summary: str


class RunReport(msgspec.Struct):
    """One split of a run. These are also the keys of `--format json`."""

    run: str
    split: str
    trainer: str
    steps: list[StepRow]
    shifts: list[ShiftRow]
    advice: str | None
    """What would supply a stop reason, if none is recorded."""
    state: State
    severity: Level
    findings: list[FindingReport]
    """The reason for the state, and then any other trouble that is not a shift."""
    notes: list[str]
    """What was assumed where the run's files could not decide."""


def print_report(reports: list[RunReport]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() else WIDTH_OF_A_PIPE
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for report in reports:
        samples = sum(step.samples for step in report.steps)
        size = f"{counted(len(report.steps), 'step')}, {counted(samples, 'sample')}"
        console.print(
            Text.assemble(
                (printable(report.run), "bold"), f"  {report.split}, {report.trainer}: {size}"
            )
        )
        console.print(_table(report))
        for label, style, line in _remarks(report):
            console.print(Text.assemble((f"{label}: ", style), printable(line)))
        console.print()


def _remarks(report: RunReport) -> Iterator[tuple[str, str, str]]:
    """The lines under the table, each with its label and style. The verdict comes last."""
    for shift in sorted(report.shifts, key=lambda shift: shift.incident):
        line = f"{wording.describe_shift(shift)} ({shift.severity}, incident {shift.incident})"
        yield "Shift", STYLES[shift.severity], line
    for line in _gaps(report):
        yield "Not recorded", "yellow", line
    for note in report.notes:
        yield "Note", "yellow", note
    for position, finding in enumerate(report.findings):
        line = f"{finding.state} ({finding.severity}): {finding.summary}"
        yield "Also" if position else "State", STYLES[finding.severity], line


def _table(report: RunReport) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
        header_style="dim",
    )
    for heading in ("step", "samples", "stop reasons", "statuses", "turns p50/p90/max", "reward"):
        is_text = heading in ("stop reasons", "statuses")
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for step in report.steps:
        turns = step.turns if step.recorded.get("turns") else None
        severities = [shift.severity for shift in report.shifts if covers(shift, step.step)]
        worst = min(severities, key=LEVELS.index, default="info")
        table.add_row(
            Text(
                f"{'(superseded) ' * step.superseded}{step.step}",
                "" if step.superseded else STYLES[worst],
            ),
            f"{step.samples:,}",
            _endings(step, "stop_reason", step.stop_reasons),
            _endings(step, "status", step.statuses),
            "/".join(map(wording.number, (turns.p50, turns.p90, turns.max))) if turns else "–",
            wording.number(step.reward_mean),
            style="dim" if step.superseded else None,
        )
    return table


def _endings(step: StepRow, signal: str, counts: dict[str, int]) -> Text:
    if not step.samples:
        return Text("–")
    if not step.recorded[signal]:
        return Text("unknown (not recorded)", "dim")
    shown = [
        Text.assemble(
            (printable(shortened(name, LONGEST_ENDING)), colour_of(name)),
            f" {wording.percent(count / step.samples)}",
        )
        for name, count in list(counts.items())[:ENDINGS_SHOWN]
    ]
    if len(counts) > ENDINGS_SHOWN:
        shown.append(Text(f"{len(counts) - ENDINGS_SHOWN:,} more", "dim"))
    return Text(", ").join(shown)


def _gaps(report: RunReport) -> list[str]:
    lines = []
    for field, share in wording.recorded_shares(report.steps).items():
        if share < 1:
            lacking = f"{wording.percent(1 - share)} of" if share else "all"
            line = f"{wording.FIELD_NAMES[field]}, for {lacking} samples"
            lines.append(
                f"{line}: {report.advice}" if field == "stop_reason" and report.advice else line
            )
    return lines
