"""The `rollout-exporter` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from exporter import __version__
from exporter.errors import StartupError, UsageError
from exporter.logs import LEVELS
from exporter.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    # Before numpy is imported: its threads would only cost memory on a node with many cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    parser = _parser()
    options, more_paths = parser.parse_known_args(arguments)
    if options.command == "demo" or any(word.startswith("-") for word in more_paths):
        parser.parse_args(arguments)
    options.paths = [*getattr(options, "paths", ()), *more_paths]
    try:
        status: int = import_module(f"exporter.commands.{options.command}").run(options)
        sys.stdout.flush()
    except (UsageError, StartupError) as error:
        print(f"rollout-exporter: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rollout-exporter",
        description="Metrics, alerts and transcripts from the rollout dumps of RL training runs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
        )
        _add_common_flags(added)
        return added

    serve = command("serve", "watch dumps, and serve their metrics and pages")
    report = command("report", "read dumps once, and print their steps and shifts")
    demo = command("demo", "serve a live, made-up run with an incident in it")
    for each in (serve, report):
        each.add_argument(
            "paths",
            nargs="*",
            metavar="[NAME=]PATH",
            help="a run's folder, its dump folder, one dump file, or a parent of many runs",
        )
    for each in (serve, demo):
        _add_serving_flags(each)
    report.add_argument("--format", choices=("table", "json"), default="table")
    return parser


def _not_empty(text: str) -> str:
    """An unset shell variable must not turn the passwords off."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config.file",
        dest="config_file",
        type=_not_empty,
        metavar="FILE",
        help="settings in YAML; flags win over it",
    )
    add(
        "--stop-reason.fallback",
        dest="stop_reason_fallback",
        metavar="FIELD",
        help="a dotted path, such as status, to take where a sample records no stop reason",
    )
    add("--log.level", dest="log_level", choices=LEVELS, default="info", help="default: info")


def _add_serving_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--web.listen-address",
        dest="address",
        metavar="HOST:PORT",
        default="127.0.0.1:27519",
        help="default: %(default)s",
    )
    add(
        "--web.external-url",
        dest="external_url",
        metavar="URL",
        help="how browsers reach this exporter; links start with it",
    )
    add(
        "--web.config.file",
        dest="web_config_file",
        type=_not_empty,
        metavar="FILE",
        help="TLS certificate and users, in YAML",
    )
    add(
        "--web.metrics-only",
        dest="metrics_only",
        action="store_true",
        help="serve no API and no transcripts",
    )
    add(
        "--state-dir",
        type=_not_empty,
        metavar="DIR",
        help="where the index is kept; default: a folder for each port in your state folder",
    )
    add("--rescan-interval", type=float, metavar="SECONDS", help="time between scans; default: 10")
    add(
        "--settle",
        type=float,
        metavar="SECONDS",
        help="a step that gains no row for this long is complete; default: 10",
    )
    add(
        "--steps.window",
        dest="steps_window",
        type=int,
        metavar="STEPS",
        help="how many of a run's newest steps have series; default: 100",
    )
