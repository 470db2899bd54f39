"""The flags that several commands share, and the config file with those laid over it."""

import argparse
from argparse import Namespace
from typing import TYPE_CHECKING

import msgspec

from exporter.errors import UsageError
from exporter.logs import LEVELS

if TYPE_CHECKING:
    from exporter.config import Config

_FLAGS = {
    "stop_reason_fallback": "--stop-reason.fallback",
    "stop_reason_field": "--stop-reason.field",
    "rescan_interval": "--rescan-interval",
    "workers": "--workers",
    "settle": "--settle",
    "steps_window": "--steps.window",
}


def config_from(options: Namespace) -> "Config":
    # It brings numpy with it, which `report --url` has no time for.
    from exporter.config import Config, load_config

    config = load_config(options.config_file) if options.config_file else Config()
    for key, flag in _FLAGS.items():
        if (value := getattr(options, key, None)) is None:
            continue
        try:
            checked = getattr(msgspec.convert({key: value}, Config), key)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"{flag} {value}: {str(error).partition(' - at ')[0].lower()}"
            ) from None
        config = msgspec.structs.replace(config, **{key: checked})
    return config


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="[NAME=]PATH",
        help="a run's folder, its dump folder, one dump file, or a parent of many runs",
    )


def not_empty(text: str) -> str:
    """An unset shell variable must not turn the passwords off."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config.file",
        dest="config_file",
        type=not_empty,
        metavar="FILE",
        help="settings in YAML; flags win over it",
    )
    add(
        "--stop-reason.fallback",
        dest="stop_reason_fallback",
        metavar="FIELD",
        help="a dotted path, such as status, to take where a sample records no stop reason",
    )
    add(
        "--stop-reason.field",
        dest="stop_reason_field",
        metavar="FIELD",
        help="a dotted path to take as the stop reason, before the trainer's own field",
    )
    add(
        "--workers", type=int, metavar="N", help="files read at once; default: a core each, up to 4"
    )
    add("--log.level", dest="log_level", choices=LEVELS, default="info", help="default: info")


def add_serving_flags(parser: argparse.ArgumentParser) -> None:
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
        type=not_empty,
        metavar="FILE",
        help="TLS certificate and users, in YAML",
    )
    add(
        "--web.token-file",
        dest="token_file",
        type=not_empty,
        metavar="FILE",
        help="the token that other users need; made if missing; "
        "default: $ROLLOUT_EXPORTER_TOKEN, or the file `token` in the state folder",
    )
    add(
        "--web.open",
        dest="is_open",
        action="store_true",
        help="let everyone who reaches the port read the transcripts",
    )
    add(
        "--web.metrics-only",
        dest="metrics_only",
        action="store_true",
        help="serve no API and no transcripts",
    )
    add(
        "--state-dir",
        type=not_empty,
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
