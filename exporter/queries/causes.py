"""Groups error texts into causes: texts that differ only in ids and numbers are one cause."""

import re

import numpy as np
from numpy.typing import NDArray

from exporter.signals.table import Coded, SampleTable

LONGEST_CAUSE = 300

TRACEBACK = "Traceback (most recent call last)"
_WORD = re.compile(
    r"(?<![0-9a-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[a-z]*[0-9])[0-9a-z]{5,})",
    re.IGNORECASE,
)
_HEX = re.compile(r"(0x)?[0-9a-f-]+", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)*")
_CODE_OR_NUMBER = re.compile(
    r"""(?P<code>
        (?i:(?:http(?:/[0-9.]+|\ ?error)?|status|code|exit(?:ed(?:\ with)?)?|errno|signal|\brc)
            [\ :=_'"(\[-]{0,5})[0-9]{1,3}(?![0-9]|\.[0-9])
        | \b[45][0-9]{2}(?=,?\ [A-Z][a-z]+\ [A-Z]|\ Forbidden|\ Unauthorized|,\ message=)
    ) | [0-9]+(?:\.[0-9]+)*""",
    re.VERBOSE,
)


def error_texts(table: SampleTable, positions: NDArray[np.intp]) -> Coded:
    """The error of each of these samples, or its stop detail if it has none."""
    errors, details = table.column("error"), table.column("stop_detail")
    has_error = ~errors.is_none[positions]
    codes = np.where(
        has_error, errors.codes[positions], len(errors.names) + details.codes[positions]
    )
    used, recoded = np.unique(codes, return_inverse=True)
    names = [*errors.names, *details.names]
    return Coded(recoded.astype(np.int32), [names[code] for code in used.tolist()])


def causes_of(texts: Coded) -> Coded:
    return texts.renamed([text and fold(text) for text in texts.names])


def fold(text: str) -> str:
    """Status and exit codes are kept. Of a traceback, only the exception at its end is."""
    before, found, frames = text.partition(TRACEBACK)
    if found and "\n" in frames.strip():
        text = f"{before} {_exception_in(frames)}"
    words = _WORD.sub(_fold_id, " ".join(text.split()))
    folded = _CODE_OR_NUMBER.sub(lambda match: match["code"] or "<n>", words)
    if len(folded) <= LONGEST_CAUSE:
        return folded
    return f"{folded[: LONGEST_CAUSE // 2]}…{folded[1 - LONGEST_CAUSE // 2 :]}"


def _exception_in(frames: str) -> str:
    """The lines after the last frame, which is indented, or else the last line."""
    lines = frames.strip().splitlines()
    last_frame = max((n for n, line in enumerate(lines) if line.startswith("  File ")), default=-2)
    after = [line for line in lines[last_frame + 1 :] if not line.startswith(" ")]
    return " ".join(after) or lines[-1]


def _fold_id(match: re.Match[str]) -> str:
    """A word with one number in it, such as bfloat16, is a name and no id."""
    word = match[0]
    numbers = len(_NUMBER.findall(word))
    if word.isdigit():
        return "<id>" if len(word) >= 8 else word
    return "<id>" if numbers > 1 or (numbers and _HEX.fullmatch(word)) else word
