"""`samples`: read the dumps once, and print what /api/v1/export would."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import ClassVar

from msgspec.structs import replace

from exporter.commands.once import read_once
from exporter.commands.settings import add_paths, add_reading_flags, config_from
from exporter.errors import UsageError
from exporter.ledger.roots import parse_roots
from exporter.logs import log_to
from exporter.queries.conditions import conditions, require_signal
from exporter.queries.context import QueryContext
from exporter.queries.parameters import BadParameter, ExportQuery, parse
from exporter.queries.search import UnreadDumps, export
from exporter.signals.conversation import PARTS
from exporter.signals.own import COLUMNS
from exporter.text import counted, printable
from exporter.trainers.places import SPLITS, Split

# For each parameter of /export: its flag, the name of its value, and its help.
_FLAGS = {
    "run": ("--run", "NAME", "only this run; default: every run that is found"),
    "reason": ("--reason", "REASON", "only samples with this stop reason"),
    "status": ("--status", "STATUS", "only samples with this status"),
    "dataset": ("--dataset", "DATASET", "only samples of this dataset"),
    "task": ("--task", "TASK", "only samples of this task"),
    "meta": ("--meta", "KEY=VALUE", "only samples with this metadata"),
    "detail": ("--detail", "TEXT", "only samples with this text in their error or stop detail"),
    "where": ("--where", "SIGNAL", "only samples with this flag, or with NAME>4 or NAME=VALUE"),
    "reward_min": ("--reward-min", "NUMBER", "only samples with at least this reward"),
    "reward_max": ("--reward-max", "NUMBER", "only samples with at most this reward"),
    "q": ("--grep", "TEXT", "only samples with this text anywhere"),
    "in": ("--in", "PART", f"look for that text only in {', '.join(PARTS)}"),
    "limit": ("--limit", "COUNT", "at most this many samples of each run"),
}


class _Query(ExportQuery, frozen=True):
    NEEDS: ClassVar[tuple[str, ...]] = ()


def add_flags(parser: ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument(
        "--split", choices=SPLITS, help="default: train, or eval if there is no train"
    )
    parser.add_argument("--steps", metavar="A:B", help="steps A to B, both included; or A:, :B, A")
    for name, (flag, value, text) in _FLAGS.items():
        parser.add_argument(flag, dest=name, metavar=value, help=text, action="append", default=[])
    parser.add_argument(
        "--abnormal", action="store_true", help="only samples that ended abnormally"
    )
    parser.add_argument(
        "--sort", metavar="NAME", help="order each step by a signal; --sort=-NAME for highest first"
    )
    parser.add_argument("--regex", action="store_true", help="--grep is a regular expression (RE2)")
    parser.add_argument("--ignore-case", action="store_true", help="--grep matches either case")
    add_reading_flags(parser)
    parser.epilog = "A filter that is repeated selects the samples that have any of its values, "
    parser.epilog += "but each --where must hold."


def run(options: Namespace) -> int:
    config, asked = config_from(options), _query(options)
    try:
        conditions(config.declared, asked.where)
        if options.sort:
            name = options.sort.removeprefix("-")
            require_signal(config.declared, name, f"sort={options.sort}", COLUMNS)
    except BadParameter as error:
        raise UsageError(f"--{str(error).replace('=', ' ', 1)}") from None
    asked = replace(asked, sort=options.sort)
    roots = parse_roots(options.paths, config.runs)
    level = "warn" if options.log_level == "info" else options.log_level
    log_to(logging.StreamHandler(), level, "%(message)s")
    unread = UnreadDumps()
    with read_once(roots, config) as service:
        context = service.queries(None)
        for each in _for_each_run(context, asked, options.split is None):
            for piece in export(context, each, unread):
                sys.stdout.buffer.writelines(piece)
        failed = any(h.unreadable_files or h.fault for h in service.snapshots.health.values())
    faults = [f"{dump.cause} ({counted(dump.samples, 'sample')})" for dump in unread.rows()]
    if not context.snapshots.runs:
        faults.append(f"no dumps were found in {', '.join(root.path for root in roots)}")
    for fault in faults:
        print(printable(fault), file=sys.stderr)
    return int(failed or bool(faults))


def _query(options: Namespace) -> ExportQuery:
    first, colon, last = (options.steps or "").partition(":")
    pairs = [("from_step", first), ("to_step", last if colon else first)]
    pairs += [("split", options.split or ""), ("abnormal", "true" * options.abnormal)]
    pairs += [("regex", "true" * options.regex), ("case", "false" * options.ignore_case)]
    pairs += [(name, text) for name in _FLAGS for text in getattr(options, name)]
    try:
        return parse(pairs, _Query)
    except BadParameter as error:
        name, _, complaint = str(error).partition("=")
        raise UsageError(
            f"{_FLAGS[name][0] if name in _FLAGS else '--steps'} {complaint}"
        ) from None


def _for_each_run(
    context: QueryContext, asked: ExportQuery, any_split: bool
) -> Iterator[ExportQuery]:
    views = {view.name: view for view in context.snapshots.runs.values()}
    if views and asked.run is not None and asked.run not in views:
        raise UsageError(f"there is no run {asked.run}; the runs are {', '.join(sorted(views))}")
    for name in sorted(views):
        if asked.run in (None, name):
            only_eval = any_split and "train" not in views[name].splits
            split: Split = "eval" if only_eval else asked.split
            if split in views[name].splits:
                yield replace(asked, run=name, split=split)
