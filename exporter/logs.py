"""The log: one line for each event and no secret, whatever a dump or a file name holds."""

import logging
from typing import Any

from exporter.masking import masked, masked_line

LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return masked_line(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:  # noqa: N802
        return masked(super().formatException(ei))


def log_to(
    handler: logging.Handler, level: str, pattern: str = "%(asctime)s %(levelname)-7s %(message)s"
) -> None:
    handler.setFormatter(_OneLine(pattern, "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=max(LEVELS[level], logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("exporter").setLevel(LEVELS[level])
