"""The log: one line for each event, whatever a dump or a file name holds."""

import logging

from exporter.text import printable

LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


def log_to(
    handler: logging.Handler, level: str, pattern: str = "%(asctime)s %(levelname)-7s %(message)s"
) -> None:
    handler.setFormatter(_OneLine(pattern, "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=max(LEVELS[level], logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("exporter").setLevel(LEVELS[level])
