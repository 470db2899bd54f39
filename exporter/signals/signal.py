"""The declaration of a signal, from which its column, summaries, metrics and alerts all follow."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from exporter.signals.columns import Columns
from exporter.signals.conversation import Conversation, Piece
from exporter.signals.step import StepSamples
from exporter.signals.table import Coded, SampleTable, Values
from exporter.trainers.layout import Layout

Kind = Literal["flag", "number", "category"]
Scale = Literal["share", "size", "relative", "range"]
Bad = Literal["up", "down", "both", "never"]
Role = Literal["cause", "outcome", "symptom"]
Severity = Literal["critical", "warning", "info"]

LONGEST_NAME = 80
MOST_UNSEEN_TOKENS = 4


@dataclass(frozen=True)
class Rows:
    """Some rows of a dump, one for each sample, as a signal reads them."""

    columns: Columns
    layout: Layout
    table: SampleTable
    """What has been read of them so far."""
    conversations: Callable[[], list[Conversation]]
    """Empty if no row has text."""
    paths: frozenset[str]
    """The paths that the columns of every table were read from."""
    reward_keys: tuple[str, ...]
    reward_columns: tuple[str, ...]

    @cached_property
    def written(self) -> list[Conversation | None]:
        """None where what the model wrote is not recorded, and empty if that is so of all rows."""
        if not (conversations := self.conversations()):
            return []
        tokens = self.table.numbers["response_length"].tolist()
        # Some trainers keep only the tokens, and leave the text blank.
        found = [
            each if each.has_response and (each.response or count <= MOST_UNSEEN_TOKENS) else None
            for each, count in zip(conversations, tokens, strict=True)
        ]
        return found if any(found) else []


class Fill(NamedTuple):
    """How some samples of each step are given a value after their dump was read."""

    function: str | None
    """The user's, as `module:function`."""
    samples: int
    timeout: float
    version: str = ""
    train_value: str | None = None
    """In place of a function: what to take from a sample's row in the train dumps."""

    @property
    def definition(self) -> str:
        """Values that were stored under another one are worked out again."""
        return f"{(self.function or '').rpartition('/')[2]} {self.version}"


@dataclass(frozen=True, kw_only=True)
class Signal:
    """Gives each sample a flag, a number or a category, or nothing where it cannot be known."""

    name: str
    """One that ends in `.*` declares a family, such as `reward.*`, whose names are in the data."""
    kind: Kind
    subject: str
    """What a sentence says rose or fell. `{}` stands for the rest of a name in a family."""
    takes_any_kind: bool = False
    """Its values decide the kind: see `as_recorded`."""
    source: str = "built_in"
    """Or `path`, `pattern` or `python`."""
    unit: str = ""
    version: int = 1
    """Raise it when `read` gives other values, and the dumps are read again."""

    read: Callable[[Rows], Mapping[str, Any]] | None = None
    """Gives the stored columns by signal name, and none that no row records. A column is `Values`,
    or `Coded` for a category. Signals that share their work may give each other's."""
    reads: Callable[[Layout], Iterable[str]] = lambda layout: ()
    """The paths that `read` looks at. Other keys of a row may not be decoded."""
    derive: Callable[[StepSamples], Values | Coded] | None = None
    """For one that follows from a step's columns. If it has `read` too, that stores them."""
    at_step: Callable[[Values, int], Values] | None = None
    """Finishes what `read` gave, once the samples' step is known."""
    passage: Callable[[Conversation], Piece | None] | None = None
    """The text that raises this flag."""
    fill: Fill | None = None
    is_estimate: bool = False
    """Only some samples of a step may be given a value."""
    sparse: bool = False
    """A step that lacks this flag had no sample with it."""
    expected: bool = False
    """Samples should have this number, so a rise of those that lack it is a shift too."""

    scale: Scale = "share"
    """What `least_shift` is a share of: all samples; the baseline's mean, which for a `size` is
    compared in logarithms; or the range of the values in a step."""
    least_shift: float = 0.05
    floor: float = 0.0
    """A baseline's mean counts as at least this, so that a move from next to nothing is small."""
    bad: Bad = "up"
    severity: Severity = "warning"
    """Of a jump. A creep is at most a warning."""
    role: Role = "symptom"
    """A cause speaks for its incident before an outcome, and that before a symptom."""
    rank: int = 5
    """Among those of one role, the lowest speaks."""
    above: float | None = None
    below: float | None = None
    """Levels of a step's mean that are reported, whatever the past."""
    ruins: bool = False
    """A run in which nearly all samples have this flag can learn nothing."""
    betrays_hack: bool = False
    """If this rises with a jump of reward, the grader is being cheated or has died."""
    grows_with_reward: bool = False
    """A gradual change while reward rises is how models learn."""

    @property
    def family(self) -> str | None:
        """`reward` for `reward.*`."""
        return self.name[:-2] if self.name.endswith(".*") else None

    def as_recorded(self, names: Collection[str]) -> "Signal":
        """`names` are what a summary holds of it."""
        if not (names and (self.takes_any_kind or self.family)):
            return self
        is_number = "mean" in names or (self.expected and "missing" in names)
        kind: Kind = "number" if is_number else "flag" if "share" in names else "category"
        return self if kind == self.kind else self.of_kind(kind)

    def of_kind(self, kind: Kind) -> "Signal":
        name = self.name.replace("*", "{}")
        if kind == "number":
            return replace(self, kind=kind, subject=f"mean {name}", scale="range", least_shift=0.1)
        subject = f"the share of samples with {name}" if kind == "flag" else name
        # A least shift that the user has set stays.
        least = Signal.least_shift if self.least_shift == 0.1 else self.least_shift
        return replace(self, kind=kind, subject=subject, scale="share", least_shift=least)


def is_name(key: Any) -> bool:
    """Whether a key of a row can name a signal of a family."""
    return type(key) is str and 0 < len(key) <= LONGEST_NAME
