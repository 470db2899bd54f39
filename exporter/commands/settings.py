"""The config file with the flags laid over it."""

from argparse import Namespace

import msgspec

from exporter.config import Config, load_config
from exporter.errors import UsageError

_FLAGS = {
    "stop_reason_fallback": "--stop-reason.fallback",
    "rescan_interval": "--rescan-interval",
    "settle": "--settle",
    "steps_window": "--steps.window",
}


def config_from(options: Namespace) -> Config:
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
