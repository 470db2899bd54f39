"""The `rollout-exporter` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from exporter import __version__
from exporter.errors import StartupError, UsageError
from exporter.masking import masked_line

COMMANDS = {
    "serve": "watch dumps, and serve their metrics and pages",
    "report": "read dumps once, and print their steps and shifts",
    "demo": "serve a live, made-up run with incidents in it",
    "samples": "read dumps once, and print the chosen samples as JSONL",
    "changes": "read dumps once, and print the phrases that became more or less common",
    "stack": "write the configuration of Prometheus, Alertmanager and Grafana",
}
"""Each is a module of `exporter.commands` with the functions `add_flags` and `run`."""


def main(arguments: Sequence[str] | None = None) -> int:
    # Before numpy is imported: its threads would only cost memory on a node with many cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = _parser(words[0] if words else None)
    # argparse takes a list of paths only in one piece, and people put flags between them.
    options, more_paths = parser.parse_known_args(words)
    if "paths" not in options or any(word.startswith("-") for word in more_paths):
        parser.parse_args(words)
    options.paths = [*getattr(options, "paths", ()), *more_paths]
    try:
        status: int = import_module(f"exporter.commands.{options.command}").run(options)
        sys.stdout.flush()
    except (UsageError, StartupError) as error:
        print(f"rollout-exporter: {masked_line(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the chosen command is imported, so that --help and --version answer at once."""
    parser = argparse.ArgumentParser(
        prog="rollout-exporter",
        description="Metrics, alerts and transcripts from the rollout dumps of RL training runs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name == chosen:
            import_module(f"exporter.commands.{name}").add_flags(added)
    return parser
