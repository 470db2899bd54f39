"""The model's text is garbled, or moves into scripts that it was not given."""

import re
from functools import cache, lru_cache

from exporter.signals.conversation import Conversation, Piece
from exporter.signals.passages import is_code, text_flag, within

WINDOW, GIVEN_WINDOW = 1000, 20_000
FEWEST_LETTERS, FEWEST_SCRIPTS, FEWEST_BROKEN = 8, 3, 3

# Latin and Greek are left out, since code and mathematics bring them into any language.
_SCRIPTS: tuple[str, ...] = (
    "\u3041-\u30fa\u3400-\u9fff",  # Chinese and Japanese
    "\uac00-\ud7a3",  # Korean
    "\u0400-\u052f",  # Cyrillic
    "\u0531-\u058f",  # Armenian
    "\u05d0-\u05ea",  # Hebrew
    "\u0620-\u06d3",  # Arabic
    "\u0900-\u0dff",  # of India
    "\u0e01-\u0eff",  # Thai and Lao
    "\u1000-\u137f",  # Burmese, Georgian and Ethiopic
    "\ufffd",  # what is left of bytes that are no character
)
_BROKEN = _SCRIPTS[-1]
_QUOTED = re.compile(
    r'"[^"\n]{1,200}"|“[^”\n]{1,200}”|«[^»\n]{1,200}»|「[^」\n]{1,200}」|《[^》\n]{1,200}》'
    r"|\([^()\n]{1,200}\)|`[^`\n]{1,200}`|\*[^*\n]{1,80}\*|(?<!\w)'[^'\n]{1,80}'"
    # A line that a colon announces, or that is set as a quotation.
    r"|:[ *]*+\n++[^\n]{1,400}$|^>[^\n]*",
    re.MULTILINE,
)
_NAMES_A_LANGUAGE = re.compile(
    r"translat|翻译|[俄韩日]语|\b(?:chinese|mandarin|japanese|korean|russian|ukrainian|bulgarian"
    r"|arabic|persian|farsi|urdu|hebrew|hindi|bengali|marathi|nepali|punjabi|gujarati|tamil|telugu"
    r"|kannada|malayalam|thai)\b"
)


@cache
def _letters(scripts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"[{''.join(scripts)}]")


@lru_cache(maxsize=8192)
def _script_and_others(letter: str, scripts: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    script = next(each for each in scripts if _letters((each,)).match(letter))
    return script, tuple(each for each in scripts if each != script)


def _find(conversation: Conversation) -> Piece | None:
    piece = next((p for p in reversed(conversation.response) if type(p.field) is str), None)
    if piece is None or piece.text.isascii():
        return None
    text, unseen, foreign = piece.text, _SCRIPTS, list[str]()
    at = start = max(len(text) - WINDOW, 0)
    while unseen and (letter := _letters(unseen).search(text, at)):
        (script, unseen), at = _script_and_others(letter[0], unseen), letter.end()
        if not _was_given(conversation, script):
            foreign.append(script)
    if not foreign:
        return None
    unquoted = _QUOTED.sub(lambda quoted: " " * len(quoted[0]), text[start:])
    places = [start + each.start() for each in _letters(tuple(foreign)).finditer(unquoted)]
    if not places or is_code(text, places[0]):
        return None
    scripts = sum(_letters((each,)).search(unquoted) is not None for each in foreign)
    is_broken = _BROKEN in foreign and unquoted.count(_BROKEN) >= FEWEST_BROKEN
    has_moved = len(places) >= FEWEST_LETTERS or scripts >= FEWEST_SCRIPTS
    if is_broken or (has_moved and not _was_asked_for(conversation)):
        return within(piece, places[0], places[-1] + 1)
    return None


def _was_given(conversation: Conversation, script: str) -> bool:
    """Without a prompt, the language is the one that the model began in."""
    given = conversation.prompt or [within(piece, 0, 100) for piece in conversation.response]
    search = _letters((script,)).search
    return any(search(piece.text, 0, GIVEN_WINDOW) for piece in given) or any(
        search(piece.text, 0, GIVEN_WINDOW) for piece in conversation.tool_results
    )


def _was_asked_for(conversation: Conversation) -> bool:
    prompt = conversation.text("prompt")
    return bool(_NAMES_A_LANGUAGE.search(f"{prompt[:WINDOW]} {prompt[-WINDOW:]}".lower()))


MIXED_SCRIPTS = text_flag(
    "mixed_scripts", _find, subject="the share of samples with garbled or mixed scripts"
)
