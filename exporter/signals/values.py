"""What counts as a number or a name in a dump. Each function gives None for anything else."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from xxhash import xxh3_64_hexdigest

from exporter.formats.torch.values import LazyArray, LazyText
from exporter.masking import error_type, masked
from exporter.text import encodable, shortened

LONGEST_NAME = 256
LONGEST_DETAIL = 4096
PREVIEW_LENGTH = 120
LONGEST_METADATA_VALUE = 80
_DETAIL_START = 1024
_LONGEST_LOADED = 16 << 20
_LONGEST_NUMBER = 120
_MOST_PIECES = 4096
_LONGEST_PIECE = 256
_ERROR_TYPES = ("type", "error", "exception_type", "error_type")
_ERROR_TEXTS = ("error_chain_str", "message", "error_message", "exception_message", "traceback")
_INT64 = 2**63
# What `str()` makes of a tensor, an array or a list of one item, as with `json.dump(default=str)`.
_PRINTED = re.compile(
    r"(?:(?:tensor|array|np\.\w+)\()?\[*\s*([^\s\[\](),]+)\s*\]*(?:(?:,\s*\w+=.*)?\))?", re.S
)
_TRUTH = {"true": True, "false": False}
_NUMBERED = re.compile(r"[A-Za-z][A-Za-z_ ]*[-=:]? ?([0-9]{1,18})")


def text(value: Any) -> str | None:
    if isinstance(value, LazyText):
        return value.head
    return value if isinstance(value, str) else None


def whole_text(value: Any) -> str | None:
    """Loads a long text, unless it is so long that only its start is worth the memory."""
    if isinstance(value, LazyText) and value.size <= _LONGEST_LOADED:
        return value.load()
    return text(value)


def name(value: Any) -> str | None:
    """Text that may become a label. It is masked first, since a key cut short is hard to tell."""
    return _label((text(value) or "").strip()[: 4 * LONGEST_NAME])


@lru_cache(maxsize=256)
def _label(trimmed: str) -> str | None:
    return _short(masked(trimmed))


def _short(trimmed: str) -> str | None:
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


def error_as_reason(value: Any) -> tuple[str, str] | None:
    detail = _detail(value)
    return (name(error_type(detail)) or "", detail) if detail else None


def status_as_reason(value: Any) -> tuple[str, str] | None:
    return cut_reason(status(value))


def numbered_reason(value: Any) -> tuple[str, str] | None:
    """An integer enum leaves only its number in a dump."""
    return (str(value), str(value)) if type(value) is int and abs(value) < _INT64 else None


def _detail(value: Any) -> str:
    """A long text loses its middle, since a traceback names its cause in the last line."""
    detail = (whole_text(value) or "").strip()
    if len(detail) > LONGEST_DETAIL:
        detail = f"{detail[:_DETAIL_START]}…{detail[_DETAIL_START + 1 - LONGEST_DETAIL :]}"
    return encodable(detail)


def error(value: Any) -> str | None:
    """`Type: text` of an error given as text, as a dict, or as a list whose last one counts."""
    if isinstance(value, list | tuple):
        value = value[-1] if value else None
    if not isinstance(value, dict):
        return _detail(value) or None
    kind = next(filter(None, (_detail(value.get(key)) for key in _ERROR_TYPES)), "")
    said = next(filter(None, (_detail(value.get(key)) for key in _ERROR_TEXTS)), "")
    return (
        _detail(f"{kind}: {said}" if said and not said.startswith(kind) else said or kind) or None
    )


def flag(value: Any) -> bool | None:
    amount = number(value)
    return None if amount is None else amount != 0


def _scalar(value: Any) -> Any:
    """The item of a list or an array that has just one, such as `tensor([0.5])`, also as text."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, LazyArray) and math.prod(value.shape) == 1:
        return value.load().item()
    is_short = type(value) is str and len(value) <= _LONGEST_NUMBER
    if is_short and (printed := _PRINTED.fullmatch(value.strip())):
        return _TRUTH.get(printed[1].lower(), printed[1])
    return value


def is_blank(value: Any) -> bool:
    """Whether it is one of the ways to write that there is no value."""
    if isinstance(value := _scalar(value), str):
        return value.strip().lower().lstrip("-") in ("", "none", "null", "nan", "inf", "infinity")
    return (
        value is None
        or (isinstance(value, float) and not math.isfinite(value))
        or (isinstance(value, list | dict) and not value)
    )


def number(value: Any) -> float | None:
    if not isinstance(value := _scalar(value), int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def integer(value: Any) -> int | None:
    """3, 3.0 and "3", but not True."""
    if isinstance(value := _scalar(value), str) and len(value) <= _LONGEST_NUMBER:
        digits = value.strip()
        value = int(digits) if digits.removeprefix("-").isdecimal() else number(digits)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and -_INT64 < value < _INT64 else None


def count(value: Any) -> int | None:
    result = integer(value)
    return result if result is not None and result >= 0 else None


def step(value: Any) -> int | None:
    """A count, also after a word, as in `global_step_17`."""
    named = _NUMBERED.fullmatch(value.strip()) if type(value) is str else None
    return count(named[1] if named else value)


def reward(value: Any, keys: Sequence[str]) -> float | None:
    if not isinstance(value, dict):
        return number(value)
    return next((score for key in keys if (score := number(value.get(key))) is not None), None)


def identity(value: Any) -> int | str | None:
    """An index or a group. One that is no number is hashed, since it can be a whole prompt."""
    whole = integer(value)
    return digest(value) if whole is None else whole


def digest(value: Any) -> str | None:
    """A hash of a text or of messages, which is the same in every file format."""
    if isinstance(value, LazyText):
        # The torch reader has hashed it in the same way.
        return f"{value.hashed:016x}" if value.hashed else digest(whole_text(value))
    if isinstance(value, list | tuple):
        value = "\0".join(_pieces_of(value))
    elif type(value) is int:
        value = f"{value:x}"
    if not value or type(value) is not str:
        return None
    return xxh3_64_hexdigest(value.encode(errors="surrogatepass"))


def _pieces_of(value: Sequence[Any]) -> Iterator[str]:
    """Stops early, since a small pickle can hold a list that holds itself."""
    pending = list(value[:_MOST_PIECES])
    for item in pending:
        if isinstance(item, dict | list | tuple):
            inner = item.values() if isinstance(item, dict) else item
            pending += islice(inner, _MOST_PIECES - len(pending))
        elif isinstance(item, LazyText) or type(item) is int:
            yield digest(item) or ""
        elif type(item) is str:
            yield item if len(item) <= _LONGEST_PIECE else digest(item) or ""
        elif type(item) is float:
            yield repr(item)


def task_id(value: Any) -> str | None:
    """As written if it is short, and otherwise hashed like a prompt."""
    return category(value) or digest(value)


def own_id(value: Any) -> str | None:
    """An id as written, unless it is a number, which is shown as the index or group anyway."""
    return _short((text(value) or "").strip()) if integer(value) is None else None


def category(value: Any) -> str | None:
    """A metadata value that samples can share: short text, a whole number or a boolean."""
    if type(value) is str:
        return encodable(value) if len(value) <= LONGEST_METADATA_VALUE else None
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int) and abs(value) < _INT64 else None
