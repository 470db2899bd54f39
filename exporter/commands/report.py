"""`report`: a digest of the runs and a gate, from their dumps or from a running exporter.

What only reading dumps or drawing tables needs is imported late, so that a gate answers at once.
"""

import io
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

import msgspec

from exporter.commands.report_digest import lines_of, say
from exporter.commands.report_remote import Remote
from exporter.commands.settings import add_paths, add_reading_flags, not_empty
from exporter.errors import UsageError
from exporter.queries.digest_rows import PERIOD, Digest, DigestRow, seconds_of

CANNOT_TELL, FAILED = 1, 3
SECONDS_FOR_CAUSES, SECONDS_FOR_A_GATES_CAUSES = 10, 0.15

Listing = Callable[[str, DigestRow], list[Any]]
"""Gives the rows of /steps or /shifts."""


def add_flags(parser: ArgumentParser) -> None:
    add_paths(parser)
    add = parser.add_argument
    add("--url", type=not_empty, help="ask the exporter at this address, and read no dumps")
    add("--run", type=not_empty, metavar="NAME", help="only this run")
    add("--since", type=_period, metavar="12h", help="leave out what was over before then")
    add("--steps", action="store_true", help="also print a table by step")
    add("--format", choices=("table", "json"), default="table", help="default: text for people")
    add(
        "--fail-on",
        choices=("critical", "warning"),
        help=f"exit with {FAILED} if a run has such a finding or a worse one, "
        f"and with {CANNOT_TELL} if that cannot be told",
    )
    add(
        "--fail-on-shift",
        dest="fail_on",
        action="store_const",
        const="critical",
        help="the same as --fail-on critical",
    )
    add(
        "--web.token-file",
        dest="token_file",
        type=not_empty,
        metavar="FILE",
        help="the token for --url, if you did not start it; default: $ROLLOUT_EXPORTER_TOKEN",
    )
    add_reading_flags(parser)


def _period(text: str) -> str:
    if not re.fullmatch(PERIOD, text):
        raise ArgumentTypeError(f"expected a period such as 90m, 12h or 7d, not {text!r}")
    return text


def run(options: Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.url is None:
        from exporter.commands.report_local import reading

        with reading(options) as (digest, listing, is_whole):
            _print(options, digest, listing)
        return _gate(options, digest) or (0 if is_whole else CANNOT_TELL)
    reads = options.config_file, options.stop_reason_field, options.stop_reason_fallback
    if options.paths or any(reads):
        raise UsageError("--url reads no dumps, so it takes no PATH, config file or stop reason")
    remote = Remote(options.url, options.token_file)
    wait = SECONDS_FOR_A_GATES_CAUSES if options.fail_on else SECONDS_FOR_CAUSES
    digest = remote.digest(options.run, options.since, wait)
    _print(options, digest, remote.listing)
    if not (digest.rows or options.fail_on):
        say("there is no run to show")
    return _gate(options, digest)


def _print(options: Namespace, digest: Digest, listing: Listing) -> None:
    def by_step(row: DigestRow) -> dict[str, list[Any]]:
        return {route: listing(route, row) for route in ("steps", "shifts")}

    if options.format == "json":
        has_steps = options.steps or options.url is None
        runs = [
            msgspec.structs.asdict(row) | (by_step(row) if has_steps else {}) for row in digest.rows
        ]
        answer = {"runs": runs, "problems": digest.problems}
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
    else:
        if options.steps:
            from exporter.commands.report_table import Steps, print_steps

            start = digest.at - seconds_of(options.since) if options.since else 0
            tables = [(row, msgspec.convert(by_step(row), Steps)) for row in digest.rows]
            for _, table in tables:
                table.steps = [step for step in table.steps if step.dumped_at >= start]
            print_steps(tables)
        for line in lines_of(digest, options.since, colour=sys.stdout.isatty()):
            print(line)
    sys.stdout.flush()


def _gate(options: Namespace, digest: Digest) -> int:
    """Says why on stderr, so that it is there whatever the format."""
    if not options.fail_on:
        return 0
    rows = digest.rows
    if options.url and not options.run:
        # An exporter keeps the runs of long ago, and how they ended stops nothing now.
        rows = [row for row in rows if not row.is_over] or rows
    failed = [row for row in rows if options.fail_on in row.fails_on]
    doubts = [*digest.doubts, *(f"{row.run}: {row.doubt}" for row in rows if row.doubt)]
    for row in failed:
        good = "is not known" if row.last_good_step is None else f"is {row.last_good_step}"
        say(f"failed: {row.run} ({row.fails_on[0]}); its last good {row.split} step {good}")
    for doubt in dict.fromkeys(doubts if rows or doubts else ["there is no run to judge"]):
        say(f"cannot tell: {doubt}")
    return FAILED if failed else CANNOT_TELL if doubts or not rows else 0
