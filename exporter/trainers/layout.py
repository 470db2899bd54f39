"""How one trainer lays out its dumps: where the files are, and which field means what."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from exporter.errors import NotADump
from exporter.formats.format import Format, Row
from exporter.formats.json_text import BadLine, decode
from exporter.trainers.places import Place, Split, usual_place

Source = str | Callable[[Row], Any]
"""A dotted path into a row, or a function of the row."""

Sources = tuple[Source, ...]
"""The first of these that gives a usable value wins."""

ADD_A_STOP_REASON = (
    "write a `stop_reason` field, or name another with --stop-reason.fallback (such as `status`)"
)


class LooksLikeADump(NotADump):
    """The file is not read, and its owner may have expected it to be."""


@dataclass(frozen=True, eq=False)
class Derived:
    """A function of a row that gives None unless the row has one of `paths`.

    It is not called for a batch that has none of them, which saves most of the time for short rows.
    """

    function: Callable[[Row], Any]
    paths: tuple[str, ...]

    def __call__(self, row: Row) -> Any:
        return self.function(row)


def derived_from(*paths: str) -> Callable[[Callable[[Row], Any]], Derived]:
    return lambda function: Derived(function, paths)


@dataclass(frozen=True)
class Candidate:
    """A file that may be a dump."""

    path: PurePath
    format: Format
    rows: Iterable[Row]
    """Its first rows, decoded as they are asked for. They can be iterated again."""
    header: Row
    """What a torch file holds beside its samples. It is empty until they have been read."""
    rows_of: Callable[[PurePath], list[Row]]
    """The first rows of another file. Raises a DumpError or an OSError."""

    @property
    def first_row(self) -> Row:
        return next(iter(self.rows), {})


class Folders(NamedTuple):
    """Folders that hold no dumps."""

    pattern: str
    """A regular expression for `<parent's name>/<name>`."""
    beside: str | None = None
    """Only where the parent also has a folder of this name."""


class Logged(NamedTuple):
    """The rows of one log call, as hashes of their prompts and of all their text."""

    step: int
    tasks: list[int]
    samples: list[int]
    splits: list[Split | None] = []  # noqa: RUF012


class Redo(Enum):
    """What a trainer does to its files when it does a step again."""

    OVERWRITES = auto()
    APPENDS = auto()
    ADDS_FILES = auto()
    UNKNOWN = auto()
    """It may overwrite or append."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """Everything that is particular to one kind of dump. General code holds no trainer's rules."""

    name: str
    """Stored in the index, so it never changes."""
    trainer: str
    described: Any = None
    """The entry of the config file, for a layout that comes from there."""
    recognises: Callable[[Row], bool]
    locate: Callable[[PurePath], Place | None] = usual_place
    """None for a path that this trainer does not write."""
    refine: Callable[[Place, Candidate], Place] | None = None
    """Corrects the place by what the file holds. It may raise NotADump."""
    misplaced: Callable[[Candidate], str | None] | None = None
    """For its rows at a path that `locate` refuses: why plain JSONL would misread them, if so."""
    known_by_path: bool = False
    """Whether a path that `locate` accepts is this trainer's, even if the file is empty or torn."""
    refusal: str | None = None
    """For a layout that is recognised but not read: why not, and what to do."""

    dump_files: str | None = None
    """A regular expression for `<folder's name>/<name>` of dumps that no usual name gives away."""
    other_files: str | None = None
    """The same for this trainer's files that hold no samples. They are never opened."""
    other_folders: tuple[Folders, ...] = ()
    hidden_folder: str | None = None
    """A folder with dumps whose name starts with a dot."""
    is_companion: Callable[[PurePath, Row], bool] | None = None
    """Whether a file with this first row or header is the trainer's, but holds no samples."""
    shares_steps: bool = False
    """Whether several files add up to one step."""
    redo: Redo = Redo.UNKNOWN
    slot: Literal["index", "task"] = "index"
    """What a redone step has once more. Where ids are new in each launch, that is its tasks."""
    repeats_batches: bool = False
    """Whether the files of neighbouring steps can hold one batch, which then counts once."""
    has_companions: bool = False
    """Whether the trainer keeps conversations, train dumps and a tokenizer beside its dumps."""

    leaves: Callable[[Row], list[Row]] | None = None
    """The samples in a row, where that is not the row itself."""
    beside: Callable[[PurePath, Row], Row] | None = None
    """Adds to a sample what its file's path, or the files around that, say of it."""
    splits_of: Callable[[Logged, Logged | None, PurePath], list[Split | None]] | None = None
    """For a trainer that logs one buffer: each row's split, given the call before. None repeats."""
    also_reads: tuple[str, ...] = ()
    """What the functions here look at, unless they are `Derived`. Other keys are not decoded."""
    reads_every_key: bool = False
    """For rows whose keys are named by the user."""
    adjacent_groups: bool = False
    """Whether equal values of `group` make one group only as long as their rows are adjacent."""

    normal_endings: tuple[str, ...] = ()
    """The stop reasons of a healthy episode, beside those that are normal for every trainer."""
    note: Callable[[Row], str | None] | None = None
    """What the user should know about a file that has this row."""
    stop_reason_advice: str = ADD_A_STOP_REASON
    shared_folder_advice: str | None = None
    """What to do if train and eval dumps overwrite each other, where the trainer allows that."""

    step: Sources = ()
    step_fallback: Sources = ()
    """If set, a train row without a step takes that of the train row before it, or else this."""
    file_before: Callable[[PurePath], PurePath | None] | None = None
    """For a log in several files: the one that holds the rows before this one's, if it exists."""
    split: Sources = ()
    index: Sources = ()
    sample_id: Sources = ()
    """The trainer's own name for the sample, which is shown as written."""
    group: Sources = ()
    group_id: Sources = ()
    """The trainer's own name for the group, likewise."""
    task: Sources = ("task_id", "metadata.task_id", "metadata.instance_id")
    """What names a task across steps. Without it, a hash of the prompt does."""
    stop_reason: Sources = ()
    """The trainer's own field, which comes after the ones that any trainer may set."""
    status: Sources = ("status",)
    error: Sources = ("metadata.error", "error", "metadata.exception", "metadata.traceback")
    trained: Sources = ()
    turns: Sources = ()
    """The trainer's own count, which comes after `rollout_turns`."""
    reward: Sources = ("reward",)
    reward_parts: Callable[[Row], dict[str, Any]] | None = None
    """The terms of the reward by name, in place of `reward`, for a trainer that writes no total."""
    response_length: Sources = ("response_length",)
    dataset: Sources = ("dataset", "data_source", "metadata.dataset", "metadata.data_source")
    prompt: Sources = ("prompt",)
    response: Sources = ("response",)
    messages: Sources = ("metadata.messages", "messages")

    def samples_in(self, row: Row) -> list[Row]:
        return self.leaves(row) if self.leaves else [row]


def child(value: Any, key: str) -> Any:
    """One step along a dotted path: a dict's entry or a list's item, or None."""
    if isinstance(value, dict):
        return value.get(key)
    if isinstance(value, list | tuple) and key.removeprefix("-").isdecimal():
        return value[int(key)] if -len(value) <= int(key) < len(value) else None
    return None


def lookup(row: Row, source: Source) -> Any:
    if not isinstance(source, str):
        return source(row)
    if source in row:
        return row[source]
    value: Any = row
    for key in source.split("."):
        value = child(value, key)
    return value


def rows_of_columns(columns: Row, counted: str) -> list[Row]:
    """From an object of equally long lists. Each row gets its `position`."""
    size = len(items_of(columns.get(counted)))
    lists = {key: cells for key, cells in columns.items() if len(items_of(cells)) == size}
    return [{key: cells[n] for key, cells in lists.items()} | {"position": n} for n in range(size)]


def from_json(value: Any) -> Any:
    """Some trainers write JSON as text inside JSON. Other text stays as it is."""
    try:
        return decode(value.encode(errors="replace")) if isinstance(value, str) else value
    except BadLine:
        return value


def first_present(row: Row, sources: Sources) -> Any:
    return next((value for s in sources if (value := lookup(row, s)) is not None), None)


def items_of(value: Any) -> list[Any]:
    """A list as it is, and anything else as an empty list."""
    return value if isinstance(value, list) else []


def assistant_messages(messages: Any) -> int | None:
    if not isinstance(messages, list):
        return None
    return sum(child(message, "role") == "assistant" for message in messages)


def before_first_reply(messages: Any) -> list[Any]:
    return list(takewhile(lambda m: child(m, "role") != "assistant", items_of(messages)))


def prompt_and_completion(row: Row) -> list[Any] | None:
    """The conversation of a row whose `prompt` or `completion` is a list of messages."""
    prompt, completion = row.get("prompt"), row.get("completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return None
    return _as_messages(prompt, "user") + _as_messages(completion, "assistant")


def _as_messages(value: Any, role: str) -> list[Any]:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": value}] if value else []
