"""The entries of `signals:` in the config file, and the declarations that they stand for."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import re2  # type: ignore[import-untyped,unused-ignore]
from msgspec import Meta

from exporter.masking import masked
from exporter.signals import functions, values
from exporter.signals.conversation import Conversation, Part, Piece
from exporter.signals.passages import text_flag, within
from exporter.signals.registry import BUILT_IN, Signals
from exporter.signals.signal import Bad, Fill, Kind, Rows, Severity, Signal
from exporter.signals.table import FLAG, NUMBER, Coded, Values

MOST_SIGNALS, MOST_FUNCTIONS = 32, 8
LONGEST_PATTERN = 2000
PATTERN_WINDOW = 250_000
USUAL_SAMPLES, USUAL_TIMEOUT = 32, 60

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
# These mean something else to `sort`.
COLUMNS = (
    *("sample_index", "sample_occurrence", "group_index", "stop_detail", "response_length"),
    *("characters", "dataset", "task", "preview"),
)
_SOURCES = ("path", "pattern", "python")
_ONLY_WITH = {
    "part": ("pattern",),
    "kind": ("path", "python"),
    **dict.fromkeys(("sample", "timeout", "version"), ("python",)),
}
JUDGING = ("bad", "severity", "least_shift", "above", "below")

Text = Annotated[str, Meta(min_length=1)]
Level = Annotated[float, Meta(ge=-1e100, le=1e100)]


class SignalEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A signal of the user's own, or a change to a built-in one. See docs/signals.md."""

    name: Text
    path: Text | None = None
    pattern: Text | None = None
    python: Text | None = None
    part: Part | None = msgspec.field(name="in", default=None)
    kind: Kind | None = None
    sample: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    timeout: Annotated[float, Meta(gt=0, le=3600)] | None = None
    version: int | str | None = None

    bad: Bad | None = None
    severity: Severity | None = None
    least_shift: Annotated[float, Meta(gt=0, le=1000)] | None = None
    above: Level | None = None
    below: Level | None = None

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise ValueError(f"the signal `{self.name}` {fault}")

    @property
    def source(self) -> str | None:
        return next((key for key in _SOURCES if getattr(self, key)), None)

    @property
    def reading(self) -> "SignalEntry":
        """Without what can change while the values stay the same."""
        return msgspec.structs.replace(self, **dict.fromkeys(JUDGING))

    def beside(self, folder: str) -> Self:
        """As it stands in a config file in this folder."""
        if not self.python:
            return self
        python, code = functions.located(self.python, folder)
        return msgspec.structs.replace(self, python=python, version=f"{self.version} {code}")

    def _fault(self) -> str | None:
        built_in = BUILT_IN.get(self.name)
        if sum(getattr(self, key) is not None for key in _SOURCES) > 1:
            return "may have only one of `path`, `pattern` and `python`"
        for field, sources in _ONLY_WITH.items():
            if getattr(self, field) is not None and self.source not in sources:
                key = "in" if field == "part" else field
                return f"has `{key}`, which goes only with `{'` or `'.join(sources)}`"
        if self.source is None and built_in is None:
            return "is not built in, so it needs a `path`, a `pattern` or a `python` function"
        if self.source and (built_in or self.name in COLUMNS):
            return "is built in; give yours another name"
        if self.source and not _NAME.fullmatch(self.name):
            return "needs a name of at most 64 letters, digits and underscores"
        if self.path and "" in self.path.split("."):
            return "needs a `path` of keys with dots between them, such as metadata.score"
        if self.python and not functions.NAME.fullmatch(self.python):
            return "needs `python` as module:function or file.py:function"
        kind = "flag" if self.pattern else built_in.kind if built_in else self.kind
        return self._fault_of_levels(kind) or (self.pattern and _fault_of_pattern(self.pattern))

    def _fault_of_levels(self, kind: Kind | None) -> str | None:
        levels = [level for level in (self.above, self.below) if level is not None]
        if levels and (kind == "category" or self.name.endswith(".*")):
            return "has no one mean to be `above` or `below` a level"
        if kind == "flag" and not all(0 <= level <= 1 for level in levels):
            return "is a flag, so its level is a share from 0 to 1"
        if len(levels) == 2 and levels[0] <= levels[1]:
            return "would always be reported, since `above` is not more than `below`"
        return None


def check_together(entries: Sequence[SignalEntry]) -> None:
    names = [entry.name for entry in entries]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two entries of `signals` are named `{repeated}`")
    if sum(entry.source is not None for entry in entries) > MOST_SIGNALS:
        raise ValueError(f"`signals` may define at most {MOST_SIGNALS} signals")
    if sum(entry.python is not None for entry in entries) > MOST_FUNCTIONS:
        raise ValueError(f"`signals` may have at most {MOST_FUNCTIONS} `python` functions")


@lru_cache(maxsize=8)
def with_own(entries: tuple[SignalEntry, ...]) -> Signals:
    return Signals([*BUILT_IN, *map(_declaration, entries)])


def column_of(written: Sequence[Any], kind: Kind | None) -> Values | Coded | None:
    """Booleans make a flag, numbers a number, and other text a category. None if none is known."""
    numbers = [] if kind == "category" else list(map(values.number, written))
    if known := [
        each for each, number in zip(written, numbers, strict=False) if number is not None
    ]:
        if kind == "flag" or (kind is None and all(type(each) is bool for each in known)):
            return np.array([number and 1 for number in numbers], FLAG)
        return np.array(numbers, NUMBER)
    if kind not in (None, "category"):
        return None
    names = [None if kind is None and values.is_blank(v) else values.category(v) for v in written]
    return Coded.of([masked(name) if name else None for name in names]) if any(names) else None


def _declaration(entry: SignalEntry) -> Signal:
    name = entry.name
    if entry.source is None:
        signal = BUILT_IN[name]
        if signal.name != name:
            subject = BUILT_IN.subject(name)
            signal = replace(signal, name=name, subject=subject, read=None, takes_any_kind=True)
    elif entry.pattern:
        find = partial(_find, _compiled(entry.pattern), entry.part or "response")
        signal = text_flag(name, find, subject=f"the share of samples with {name}", rank=4)
    else:
        signal = Signal(name=name, kind="number", subject=name, takes_any_kind=not entry.kind)
        signal = signal.of_kind(entry.kind or "number")
    if path := entry.path:
        signal = replace(signal, read=partial(_read_path, entry), reads=lambda layout: (path,))
    if entry.python:
        samples, seconds = entry.sample or USUAL_SAMPLES, entry.timeout or USUAL_TIMEOUT
        fill = Fill(entry.python, samples, seconds, f"{entry.kind} {entry.version}")
        signal = replace(signal, fill=fill, is_estimate=True)
    changes = {key: value for key in JUDGING if (value := getattr(entry, key)) is not None}
    if entry.below is not None and entry.above is None and entry.source:
        changes.setdefault("bad", "down")
    return replace(signal, source=entry.source or signal.source, **changes)


def _read_path(entry: SignalEntry, rows: Rows) -> dict[str, Values | Coded]:
    column = column_of(rows.columns.raw(entry.path or "") or (), entry.kind)
    return {} if column is None else {entry.name: column}


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    return re2.compile(pattern.encode(errors="replace"), options)


def _fault_of_pattern(pattern: str) -> str | None:
    if len(pattern) > LONGEST_PATTERN:
        return f"has a `pattern` of more than {LONGEST_PATTERN:,} characters"
    try:
        compiled = _compiled(pattern)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        hint = "; RE2 has no look-around or back-references" * bool(
            re.search(r"\(\?<?[=!]|\\[1-9]", pattern)
        )
        return f"has a `pattern` that is not valid: {cause}{hint}"
    is_met_by_all = all(compiled.search(text) for text in (b"", b"a 1\n\0"))
    return "has a `pattern` that matches every text" if is_met_by_all else None


def _find(pattern: Any, part: Part, conversation: Conversation) -> Piece | None:
    left = PATTERN_WINDOW
    for piece in reversed(conversation.part(part)):
        skipped = max(len(piece.text) - left, 0)
        text = piece.text[skipped:].encode(errors="replace")
        if match := pattern.search(text):
            start, stop = (skipped + len(text[:at].decode(errors="ignore")) for at in match.span())
            return within(piece, start, stop)
        if (left := left - len(piece.text)) <= 0:
            break
    return None
