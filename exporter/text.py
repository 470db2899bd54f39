"""Makes text from dumps and file names safe to encode and to print."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def encodable(text: str) -> str:
    """One lone surrogate would fail a whole scrape or response."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str) -> str:
    """One line that cannot steer a terminal or forge a log entry."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def kind_of(cause: str) -> str:
    """What is left of a message without its paths and numbers."""
    return re.sub(r"'[^']*/[^']*'|\S*/\S*|\S*[0-9]\S*", "", cause)
