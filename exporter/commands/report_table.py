"""The table by step of `report --steps`."""

import sys
from collections.abc import Iterable

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from exporter.colours import colour_of
from exporter.masking import masked, masked_line
from exporter.queries import wording
from exporter.queries.digest_rows import DigestRow
from exporter.queries.rows import ShiftRow, StepRow
from exporter.queries.runs import covers
from exporter.status.finding import LEVELS
from exporter.text import counted, printable, shortened

ENDINGS_SHOWN = 4
LONGEST_ENDING = 40
WIDTH_OF_A_PIPE = 400
STYLES = {"critical": "bold red", "warning": "yellow", "info": "", "ok": "green"}


class Steps(msgspec.Struct):
    """The rows of /steps and /shifts for one split of a run."""

    steps: list[StepRow]
    shifts: list[ShiftRow]


def print_steps(reports: Iterable[tuple[DigestRow, Steps]]) -> None:
    width = None if sys.stdout.isatty() else WIDTH_OF_A_PIPE
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for row, report in reports:
        samples = sum(step.samples for step in report.steps)
        size = f"{counted(len(report.steps), 'step')}, {counted(samples, 'sample')}"
        title = masked_line(row.run)
        console.print(Text.assemble((title, "bold"), f"  {row.split}, {row.trainer}: {size}"))
        console.print(_table(report))
        for field, share in wording.recorded_shares(report.steps).items():
            if share < 1:
                lacking = f"{wording.percent(1 - share)} of" if share else "all"
                console.print(f"Not recorded: {wording.FIELD_NAMES[field]}, for {lacking} samples")
        console.print()


def _table(report: Steps) -> Table:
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
            (printable(shortened(masked(name), LONGEST_ENDING)), colour_of(name)),
            f" {wording.percent(count / step.samples)}",
        )
        for name, count in list(counts.items())[:ENDINGS_SHOWN]
    ]
    if len(counts) > ENDINGS_SHOWN:
        shown.append(Text(f"{len(counts) - ENDINGS_SHOWN:,} more", "dim"))
    return Text(", ").join(shown)
