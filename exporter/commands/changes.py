"""`changes`: read the dumps once, and print what /api/v1/changes would."""

import io
import logging
import sys
from argparse import ArgumentParser, Namespace

import msgspec
from msgspec.structs import replace
from rich import box
from rich.console import Console
from rich.table import Column, Table

from exporter.commands.once import read_once
from exporter.commands.report_table import WIDTH_OF_A_PIPE
from exporter.commands.settings import add_paths, add_reading_flags, config_from
from exporter.errors import UsageError
from exporter.ledger.roots import parse_roots
from exporter.logs import log_to
from exporter.queries import wording
from exporter.queries.changes import changes
from exporter.queries.context import QueryContext
from exporter.queries.parameters import BadParameter, ChangesQuery, parse
from exporter.queries.rows import Changes
from exporter.signals.conversation import PARTS
from exporter.text import printable
from exporter.trainers.places import SPLITS


def add_flags(parser: ArgumentParser) -> None:
    add_paths(parser)
    add = parser.add_argument
    add("--run", metavar="NAME", help="only this run; default: every run that is found")
    add("--split", choices=SPLITS, help="default: train, or eval if there is no train")
    add("--steps", metavar="A:B", help="steps A to B, both included; default: the latest 10")
    add("--baseline", metavar="A:B", help="the steps to set them against; default: all before")
    add("--baseline-run", metavar="NAME", help="take the baseline from this run")
    add("--dataset", help="only samples of this dataset")
    add("--in", dest="parts", choices=PARTS, action="append", help="default: all but the prompt")
    add("--format", choices=("table", "json"), default="table", help="json: a line for each run")
    add_reading_flags(parser)


def run(options: Namespace) -> int:
    config, asked = config_from(options), _query(options)
    roots = parse_roots(options.paths, config.runs)
    level = "warn" if options.log_level == "info" else options.log_level
    log_to(logging.StreamHandler(), level, "%(message)s")
    # Its advice on stop reasons has no bearing on the text.
    logging.getLogger("exporter.status.snapshots").disabled = True
    with read_once(roots, config) as service:
        context = service.queries(None)
        for each in _for_each_run(context, asked, options.split is None):
            try:
                found = changes(context, each)
            except BadParameter as error:
                raise UsageError(str(error)) from None
            if options.format == "json":
                line = {"run": each.run, "split": each.split} | msgspec.to_builtins(found)
                sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
            else:
                _print(each, found)
        failed = any(h.unreadable_files or h.fault for h in service.snapshots.health.values())
    if not context.snapshots.runs:
        where = ", ".join(root.path for root in roots)
        print(printable(f"no dumps were found in {where}"), file=sys.stderr)
    return int(failed or not context.snapshots.runs)


def _query(options: Namespace) -> ChangesQuery:
    pairs = [
        (name, getattr(options, name) or "") for name in ("run", "split", "dataset", "baseline_run")
    ]
    pairs += [("in", part) for part in options.parts or ()]
    for flag, names in (
        ("steps", ("from_step", "to_step")),
        ("baseline", ("baseline_from", "baseline_to")),
    ):
        first, colon, last = (getattr(options, flag) or "").partition(":")
        own = list(zip(names, (first or "0" * bool(colon), last if colon else first), strict=True))
        try:
            parse(own, ChangesQuery)
        except BadParameter as error:
            raise UsageError(f"--{flag} {str(error).partition('=')[2]}") from None
        pairs += own
    return parse(pairs, ChangesQuery)


def _for_each_run(
    context: QueryContext, asked: ChangesQuery, any_split: bool
) -> list[ChangesQuery]:
    views = {view.name: view for view in context.snapshots.runs.values()}
    for name in (asked.run, asked.baseline_run):
        if views and name is not None and name not in views:
            raise UsageError(f"there is no run {name}; the runs are {', '.join(sorted(views))}")
    return [
        replace(
            asked,
            run=name,
            split="eval" if any_split and "train" not in view.splits else asked.split,
        )
        for name, view in sorted(views.items())
        if name == asked.run or (asked.run is None and name != asked.baseline_run)
    ]


def _print(asked: ChangesQuery, found: Changes) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() else WIDTH_OF_A_PIPE
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    now, before = found.steps, found.baseline
    sides = f": {wording.describe_sides(now, before)}" if now and before else ""
    console.print(printable(f"{asked.run}{sides}"), style="bold")
    numbers = (Column(name, justify="right") for name in ("before", "now", "advantage", "since"))
    table = Table(
        *numbers, "in", Column("phrase", overflow="fold"), box=box.SIMPLE_HEAD, show_edge=False
    )
    for row in found.rows:
        table.add_row(
            *map(wording.percent, (row.baseline_rate, row.rate)),
            wording.signed(row.advantage) + ("*" if row.rewarded else " "),
            str(row.first_step),
            row.in_,
            printable(row.phrase),
            style="yellow" if row.rewarded else None,
        )
    if found.rows:
        console.print(table)
    elif now and now.samples:
        console.print("No phrase changed by more than chance.")
    if any(row.rewarded for row in found.rows):
        console.print(
            "* Samples that have it earn more than their siblings, so training teaches it."
        )
    for note in found.notes:
        console.print(printable(f"{note[0].upper()}{note[1:]}."), style="dim")
    console.print()
