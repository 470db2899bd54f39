"""What counts as a number or a name in a dump. Each function gives None for anything else."""

import math
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from exporter.containers.torch import LazyText
from exporter.formats.jsonl import KEPT_CHARACTERS
from exporter.layouts.layout import child
from exporter.text import encodable, shortened

LONGEST_NAME = 256
LONGEST_DETAIL = 4096
PREVIEW_LENGTH = KEPT_CHARACTERS
_LONGEST_NUMBER = 40
_INT64 = 2**63


def text(value: Any) -> str | None:
    if isinstance(value, LazyText):
        return value.head
    return value if isinstance(value, str) else None


def name(value: Any) -> str | None:
    trimmed = (text(value) or "").strip()
    return encodable(shortened(trimmed, LONGEST_NAME)) or None


def status(value: Any) -> str | None:
    named = name(value)
    # `str()` of the trainers' enum gives `Status.COMPLETED`.
    return named.lower().removeprefix("status.") or None if named else None


def whole_reason(value: Any) -> tuple[str, str] | None:
    """A stop reason and its detail."""
    reason = name(value)
    return (reason, _detail(value)) if reason else None


def cut_reason(value: Any) -> tuple[str, str] | None:
    reason = name((text(value) or "").partition(":")[0])
    return (reason, _detail(value)) if reason else None


def status_as_reason(value: Any) -> tuple[str, str] | None:
    return cut_reason(status(value))


def _detail(value: Any) -> str:
    return encodable(shortened((text(value) or "").strip(), LONGEST_DETAIL))


def number(value: Any) -> float | None:
    if not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def integer(value: Any) -> int | None:
    """3, 3.0 and "3", but not True."""
    if isinstance(value, str) and len(value) <= _LONGEST_NUMBER:
        digits = value.strip()
        value = int(digits) if digits.removeprefix("-").isdecimal() else number(digits)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and -_INT64 < value < _INT64 else None


def count(value: Any) -> int | None:
    result = integer(value)
    return result if result is not None and result >= 0 else None


def reward(value: Any, keys: Sequence[str]) -> float | None:
    if not isinstance(value, dict):
        return number(value)
    return next((score for key in keys if (score := number(value.get(key))) is not None), None)


def identity(value: Any) -> int | str | None:
    """An index or a group. One that is no number is hashed, since it can be a whole prompt."""
    if (whole := integer(value)) is not None:
        return whole
    if isinstance(value, LazyText):
        value = value.load()
    if isinstance(value, bool | float) or not isinstance(value, str | int | list) or not value:
        return None
    return xxh3_64_hexdigest(str(value).encode(errors="surrogatepass"))


def preview(value: Any) -> str | None:
    """The start of a response, or of the last message in it that has text."""
    if isinstance(value, list):
        contents = (child(message, "content") for message in reversed(value))
        value = next(filter(None, contents), None)
        if isinstance(value, list):
            value = next(filter(None, (child(part, "text") for part in value)), None)
    start = text(value)
    return None if start is None else start[:PREVIEW_LENGTH]
