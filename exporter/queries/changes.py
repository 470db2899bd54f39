"""What changed in the text between two ranges of steps, or two runs."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from exporter.formats.format import Progress, Row
from exporter.ledger.records import Step
from exporter.phrases.chance import LEAST_UNITS, Samples
from exporter.phrases.compare import Comparison, Phrase, compare
from exporter.phrases.tokens import BREAK
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import DumpFilters, Positions, open_if_kept
from exporter.queries.links import filters_for_phrase
from exporter.queries.parameters import BadParameter, ChangesQuery
from exporter.queries.rows import ChangeRow, Changes, Side
from exporter.queries.samples import sample_link
from exporter.queries.scan import Request, Stretch, Unread, conversation_of, read_file, requests_for
from exporter.signals.conversation import Conversation, Part, ToolCall
from exporter.signals.table import Coded, occurrences_of
from exporter.text import counted, encodable
from exporter.transcripts.trajectory import Beside

WRITTEN: tuple[Part, ...] = ("response", "tool_calls", "tool_results")
"""The parts that are compared unless others are asked for. A new prompt is no new behaviour."""
LATEST_STEPS = 10
# What is read of each side.
MOST_STEPS, MOST_BYTES, MOST_GROUPS, MOST_SAMPLES = 40, 10_000_000, 400, 4000
LEAST_GROUPS, LARGEST_GROUP = 24, 64
LONGEST_PROMPT = 2000
READING_SECONDS = 5.0


class Ranges(NamedTuple):
    """The steps of the two sides, in ascending order."""

    now: Sequence[Step]
    before: Sequence[Step]


class Compared(NamedTuple):
    """A comparison, before it has links."""

    phrases: list[tuple[Phrase, OpenStep]]
    """Each with its example, as a step of one sample."""
    now: Side | None
    before: Side | None
    notes: list[str]
    prompts_differ: bool = False
    is_whole: bool = True
    """False if the dumps gave less than was asked of them."""


def changes(context: QueryContext, asked: ChangesQuery) -> Changes:
    if asked.run is None:
        return Changes([], 0)
    found = start(context, asked, ranges_of(context, asked)).result()
    rows = change_rows(context, asked, found)
    return Changes(rows, len(rows), steps=found.now, baseline=found.before, notes=found.notes)


def ranges_of(context: QueryContext, asked: ChangesQuery) -> Ranges:
    """By default the latest steps, against those before them, or the same ones of another run."""
    steps = partial(context.steps, split=asked.split, superseded=False)
    now = steps(asked.run or "", first=asked.from_step, last=asked.to_step)
    other = asked.baseline_run if asked.baseline_run != asked.run else None
    if asked.from_step is None:
        if other is None and asked.baseline_to is not None:
            now = [step for step in now if step.step > asked.baseline_to]
        is_halved = other is None and asked.baseline_to is None
        now = now[-min(LATEST_STEPS, max(len(now) // (1 + is_halved), 1)) :]
    first, last = asked.baseline_from, asked.baseline_to
    if not now:
        return Ranges([], [])
    if other is not None:
        if first is None and last is None:
            same = steps(other, first=now[0].step, last=now[-1].step)
            return Ranges(now, same or steps(other, highest=len(now)))
        return Ranges(now, steps(other, first=first, last=last))
    if last is None and (first or 0) <= now[0].step:
        last = now[0].step - 1
    before = steps(asked.run or "", first=first, last=last) if last is None or last >= 0 else []
    if {step.step for step in now} & {step.step for step in before}:
        raise BadParameter(
            f"the baseline overlaps steps {now[0].step} to {now[-1].step}, which it is set against"
        )
    return Ranges(now, before)


def start(context: QueryContext, asked: ChangesQuery, ranges: Ranges) -> Future[Compared]:
    """Only the runs, the split, the dataset and the parts of `asked` count."""
    versions = tuple(hash(tuple((step.id, step.version) for step in side)) for side in ranges)
    view = context.snapshot(asked.run or "")
    return context.answers.get(
        (asked.run, asked.dataset, asked.in_, versions),
        view.root if view else "",
        partial(compared, context, asked, ranges),
        lambda found: found.is_whole,
    )


def change_rows(context: QueryContext, asked: ChangesQuery, found: Compared) -> list[ChangeRow]:
    rows = []
    for phrase, example in found.phrases:
        side = found.now if phrase.score > 0 else found.before
        assert side
        filters = filters_for_phrase(phrase.text, phrase.part, asked.dataset)
        rows.append(
            ChangeRow(
                phrase=phrase.text,
                in_=phrase.part,
                rate=phrase.rate,
                baseline_rate=phrase.baseline_rate,
                advantage=phrase.advantage,
                rewarded=phrase.is_rewarded,
                first_step=phrase.first_step,
                score=round(abs(phrase.score), 1),
                example=phrase.example,
                example_url=sample_link(context.links, example, 0, filters),
                filters=filters,
                url=context.links.samples(
                    side.run, asked.split, side.from_step, side.to_step, filters
                ),
            )
        )
    return rows


def compared(context: QueryContext, asked: ChangesQuery, ranges: Ranges) -> Compared:
    runs = asked.run or "", asked.baseline_run or asked.run or ""
    if not all(ranges):
        lacking = "to compare them with" if ranges.now else "in this range"
        return Compared([], None, None, [f"there are no steps {lacking}"])
    (now, in_now), (before, in_before) = (
        _draw(context, run, asked.dataset, steps) for run, steps in zip(runs, ranges, strict=True)
    )
    stretches = [*now, *before]
    result, unread, cut = Comparison([]), None, 0
    if now and before:
        requests, places = requests_for(stretches, with_text=True)
        samples = _samples(stretches, len(now))
        firsts = np.cumsum([0, *(len(each.positions) for each in stretches)])
        rows = [firsts[owners] + positions for owners, positions in places]
        ((result, unread, cut),) = context.workers.stream(
            read_and_compare, requests, rows, samples, asked.in_ or WRITTEN, runs[0] == runs[1]
        )
    phrases = []
    for phrase in result.phrases:
        nth = int(np.searchsorted(firsts, phrase.example_sample, "right")) - 1
        phrases.append((phrase, stretches[nth].step.only([phrase.example_sample - firsts[nth]])))
    sides = [
        Side(run, steps[0].step, steps[-1].step, count, total)
        for run, steps, count, total in zip(
            runs,
            ranges,
            (result.samples, result.baseline_samples),
            (in_now, in_before),
            strict=True,
        )
    ]
    notes = list(_notes(result, [now, before], sides, unread, cut))
    return Compared(phrases, sides[0], sides[1], notes, result.prompts_differ, unread is None)


def _notes(
    result: Comparison, drawn: list[list[Stretch]], sides: list[Side], unread: str | None, cut: int
) -> Iterator[str]:
    counts = [sum(len(stretch.positions) for stretch in side) for side in drawn]
    if unread:
        yield f"some samples were left out: {unread}"
    if not result.samples:
        yield (
            f"nothing was compared: each side needs {LEAST_UNITS} groups with text, "
            "of datasets that the other side has too"
        )
        return
    if any(count < side.total for count, side in zip(counts, sides, strict=True)):
        yield (
            f"the numbers are estimates, from {counts[0]:,} and {counts[1]:,} samples "
            "in whole groups drawn at random"
        )
    if not unread and (apart := sum(counts) - result.samples - result.baseline_samples):
        yield f"{counted(apart, 'sample')} had no like dataset or prompt on the other side"
    if cut:
        yield f"of {counted(cut, 'long text')}, only the start and the end were read"
    if result.prompts_differ:
        yield "the prompts changed too, and the phrases may follow from that; `in=prompt` shows how"


def _draw(
    context: QueryContext, run: str, dataset: str | None, records: Sequence[Step]
) -> tuple[list[Stretch], int]:
    """Whole groups from evenly spread steps, and how many samples they stand for."""
    spread = np.unique(np.linspace(0, len(records) - 1, MOST_STEPS).round().astype(int)).tolist()
    stretches, wanted_samples, opened_samples = [], 0, 0
    limits, used = np.array([MOST_GROUPS, MOST_SAMPLES, MOST_BYTES]), np.zeros(3)
    for nth, record in enumerate((records[at] for at in spread), 1):
        if (step := open_if_kept(context, run, record.split, record.step)) is None:
            continue
        samples, numbers = step.samples, step.samples.table.numbers
        at = np.arange(len(samples))
        if dataset is not None:
            at = at[samples.table.column("dataset").is_in({dataset})]
        wanted_samples, opened_samples = wanted_samples + len(at), opened_samples + len(samples)
        groups = np.unique(samples.groups_or_episodes[at], return_inverse=True)[1]
        kept = occurrences_of(groups) < LARGEST_GROUP
        at, groups = at[kept], groups[kept]
        sizes = np.maximum(numbers["length"][at], numbers["characters"][at])
        counts = np.bincount(groups)
        order = np.random.default_rng(record.step).permutation(len(counts))
        # By the mean size, or else long groups would be drawn less often than short ones.
        cost = np.array([1, counts.mean(), sizes.sum() / len(counts)]) if len(at) else np.ones(3)
        room = int(((limits * nth / len(spread) - used) / cost).min())
        drawn = order[: max(room, int(LEAST_GROUPS * nth / len(spread) - used[0]), 0)]
        used += cost * len(drawn)
        if len(drawn):
            some = step.only(chosen := at[np.isin(groups, drawn)])
            stretches.append(Stretch(some, np.arange(len(chosen)), DumpFilters(), 0, len(chosen)))
    total = sum(record.samples for record in records)
    return stretches, round(total * wanted_samples / opened_samples) if opened_samples else 0


def _samples(stretches: list[Stretch], later: int) -> Samples:
    steps = [stretch.step for stretch in stretches]
    nth = np.repeat(np.arange(len(steps)), [len(step.samples) for step in steps])
    own = np.concatenate([step.samples.groups_or_episodes for step in steps])
    tasks, datasets = (
        Coded.joined([step.samples.table.column(name) for step in steps])
        for name in ("task", "dataset")
    )
    return Samples.of(
        int(np.count_nonzero(nth < later)),
        np.array([step.record.step for step in steps])[nth],
        nth * (own.max() + 1) + own,
        tasks,
        datasets,
        np.concatenate([step.samples.rewards for step in steps]),
    )


def read_and_compare(
    requests: list[Request],
    rows: list[Positions],
    samples: Samples,
    parts: Sequence[Part],
    is_one_run: bool,
    progress: Progress,
) -> Iterator[tuple[Comparison, str | None, int]]:
    """Runs in a worker. Also gives why some samples were not read, and how many texts were cut."""
    read: dict[int, dict[Part, str]] = {}
    deadline, unread, cut = time.monotonic() + READING_SECONDS, None, 0
    # One limit for all samples, so that neither side loses more of its text than the other.
    room = 2 * MOST_BYTES // len(samples.steps)
    size = sum(int(request.leaves.numbers["length"].sum()) for request in requests)
    longest = room * (8 if size <= 2.5 * MOST_BYTES else 1)

    def take(request: Request, row: Row, beside: Beside) -> dict[Part, str]:
        nonlocal cut
        talk = conversation_of(request.leaves.layout, row, beside)
        texts = {part: _text(talk, part) for part in parts if part != "prompt"}
        if (length := sum(map(len, texts.values()))) > longest:
            cut += 1
            texts = {part: _ends(t, len(t) * longest // length + 200) for part, t in texts.items()}
        return texts | {"prompt": _ends(_text(talk, "prompt"), LONGEST_PROMPT)}

    # In no order, so that both sides have their share if the time runs out.
    for nth in np.random.default_rng(0).permutation(len(requests)).tolist():
        if time.monotonic() > deadline:
            unread = f"reading them would have taken over {READING_SECONDS:g} s"
            break
        for at, texts in read_file(requests[nth], progress, partial(take, requests[nth])):
            if isinstance(texts, Unread):
                unread = texts.cause
            else:
                read[int(rows[nth][at])] = texts
    kept = np.array(sorted(read), np.intp)
    by_part = {part: [read[row][part] for row in kept.tolist()] for part in ("prompt", *parts)}
    some = Samples(**{name: column[kept] for name, column in vars(samples).items()})
    progress()
    result = compare(some, by_part, parts, is_one_run)
    phrases = [
        each._replace(example_sample=int(kept[each.example_sample])) for each in result.phrases
    ]
    yield result._replace(phrases=phrases), unread, cut


def _ends(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length // 2] + BREAK + text[-(length // 2) :]


def _text(talk: Conversation, part: Part) -> str:
    """The response comes without its tool calls, so that no phrase is listed twice."""
    texts = []
    for piece in talk.part(part):
        text = piece.text
        if part == "response":
            if isinstance(piece, ToolCall):
                continue
            for call in reversed(talk.tool_calls):
                start = call.offset - piece.offset
                if (call.message, call.field) == (piece.message, piece.field) and 0 <= start < len(
                    text
                ):
                    text = text[:start] + BREAK + text[start + len(call.text) :]
        texts.append(text)
    return encodable(BREAK.join(texts))
