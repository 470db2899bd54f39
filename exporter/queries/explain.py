"""Explains a shift: by its errors, by fields and signals, and by what changed in the text."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from exporter.detect.shift import ENDING_SIGNALS, SEVERITIES, Shift
from exporter.errors import DumpError
from exporter.ingest.pool import WorkerCrashed
from exporter.ledger.records import Step
from exporter.queries import wording
from exporter.queries.causes import causes_of
from exporter.queries.changes import Ranges, change_rows, start
from exporter.queries.context import OpenStep, QueryContext
from exporter.queries.filters import Mask, open_if_kept
from exporter.queries.leads import Codes, Field, Floats, Sampling, find_leads
from exporter.queries.links import filters_of
from exporter.queries.parameters import BadParameter, ChangesQuery, ExplainQuery
from exporter.queries.rows import Explanation, ExplanationRow, Filters, LeftOut
from exporter.queries.runs import covers, normal_endings, shifts_of
from exporter.queries.samples import finite, sample_link
from exporter.queries.shifted import Pool, side_by_side
from exporter.queries.signal_leads import signal_leads
from exporter.signals.conversation import PARTS
from exporter.signals.extract import left_out_keys
from exporter.signals.step import UNKNOWN
from exporter.signals.summary import MEAN, SHARE
from exporter.signals.table import CATEGORY, FLAG, Coded

MOST_SHIFTS = 12
POOLED_STEPS = 20
POOLED_SAMPLES = 50_000
MOST_CAUSES = 8
# An ending is broken down by its errors. For any other signal, an error this rare explains nothing.
LEAST_SHARE_OF_HITS = 0.05
MOST_VALUES = 20
MOST_SIGNALS, MOST_PHRASES, MOST_TEXTS_COMPARED = 6, 4, 3
TEXT_SECONDS = 10.0
# A lead that is the shift in other words comes after all others.
SAME_AS_HITS = 0.98

STILL_COMPARING = "it is still being compared"
_NOT_INDEXED = "its values are fractions, long texts, lists or dicts, or there are too many keys"
_ALL_DIFFERENT = "no two samples share a value"


class Subject(NamedTuple):
    """What is explained. If the user named it, `shift` only describes it, and was not detected."""

    shift: Shift
    detected: bool


Ranked = tuple[float, ExplanationRow]
"""A row, after the share of the samples whose part in the shift it accounts for."""


def explain(
    context: QueryContext, asked: ExplainQuery, patience: float = TEXT_SECONDS
) -> Explanation:
    """`patience` is how many seconds to wait for the text, which is in the dumps."""
    deadline = time.monotonic() + patience
    if (step := context.step(asked)) is None:
        return Explanation([], 0)

    @cache
    def opened(number: int) -> OpenStep | None:
        if number == step.record.step:
            return step
        return open_if_kept(context, step.run, asked.split, number)

    rows: list[ExplanationRow] = []
    left_out: list[LeftOut] = []
    compared: set[object] = set()
    for subject in _subjects(context, step, asked):
        shift = subject.shift
        shifted, earlier = _steps_to_compare(context, step, subject)
        now, before = _open(shifted, opened), _open(earlier, opened)
        comparison, ranked = Comparison(context, subject, now, before), list[Ranked]()
        if shift.dataset is not None and asked.dataset is None:
            ranked += _dataset_against_rest(context, subject, now, before)
        ranked += [*comparison.causes(), *comparison.leads(comparison.field_names())]
        ranked += comparison.signals([row for _, row in ranked])
        # A click on an ending of a quiet step is no reason to read the dumps.
        is_worth_reading = subject.detected or shift.signal not in ENDING_SIGNALS
        if (
            is_worth_reading
            and shift.dataset not in compared
            and len(compared) < MOST_TEXTS_COMPARED
        ):
            compared.add(shift.dataset)
            ranked += comparison.phrases(deadline)
        rows += [row for _, row in sorted(ranked, key=lambda pair: -round(pair[0], 6))]
        left_out += comparison.left_out
    rows = list(map(_with_words, rows))
    return Explanation(rows, len(rows), left_out=list(dict.fromkeys(left_out)) or UNSET)


def _dataset_against_rest(
    context: QueryContext, subject: Subject, now: list[OpenStep], before: list[OpenStep]
) -> list[Ranked]:
    """The lead that names the shift's own dataset, if it passes the test like any other."""
    dataset = subject.shift.dataset
    everywhere = subject._replace(shift=replace(subject.shift, dataset=None))
    leads = Comparison(context, everywhere, now, before).leads(["dataset"])
    return [(share, replace(row, dataset=dataset)) for share, row in leads if row.value == dataset]


def _with_words(row: ExplanationRow) -> ExplanationRow:
    shown, lead_in = (wording.percent, "") if row.unit == "ratio" else (wording.number, "mean ")
    here = "of samples" if row.rest_rate is None else "here"
    rates = {here: row.rate, "elsewhere": row.rest_rate, "before": row.baseline_rate}
    words = (f"{shown(rate)} {where}" for where, rate in rates.items() if rate is not None)
    return replace(row, comparison=lead_in + ", ".join(words) + row.comparison)


def _subjects(context: QueryContext, step: OpenStep, asked: ExplainQuery) -> list[Subject]:
    """Without a name, the shifts that cover the step, the most severe first."""
    signal = asked.signal or ("stop_reason" if asked.name else None)
    name = asked.name if signal in ENDING_SIGNALS else None
    shifts = () if step.record.superseded else shifts_of(context, step.run, asked.split)
    covering: dict[tuple[str, str, str | None], Shift] = {}
    for shift in sorted(shifts, key=lambda shift: SEVERITIES.index(shift.severity)):
        is_asked = signal in (None, shift.signal) and name in (None, shift.name)
        in_dataset = asked.dataset is None or shift.dataset in (None, asked.dataset)
        if is_asked and in_dataset and covers(shift, step.record.step):
            dataset = asked.dataset or shift.dataset
            covering.setdefault(
                (shift.signal, shift.name, dataset), replace(shift, dataset=dataset)
            )
    if covering or signal is None or (signal in ENDING_SIGNALS and name is None):
        return [Subject(shift, True) for shift in covering.values()][:MOST_SHIFTS]
    length = "tokens" if step.summary.stats.response_tokens else "characters"
    if not (signal in step.summary.stats.sums or step.signals.get(signal)):
        raise BadParameter(f"step {step.record.step} has no signal named {signal}")
    number = step.record.step
    own = (
        MEAN
        if step.summary.stats.of(signal, MEAN) or step.signals[signal].kind == "number"
        else SHARE
    )
    described = Shift(
        signal=signal,
        name=name or (length if signal == "length" else own),
        direction="down" if step.signals[signal].bad == "down" else "up",
        start_step=number,
        detected_step=number,
        baseline=0,
        current=0,
        baseline_from=0,
        baseline_to=number - 1,
        dataset=asked.dataset,
    )
    return [Subject(described, False)]


def _steps_to_compare(
    context: QueryContext, step: OpenStep, subject: Subject
) -> tuple[list[Step], list[Step]]:
    """The shift's steps, the nearest to this one first, and its baseline's, the newest first."""
    shift, number = subject.shift, step.record.step
    steps = partial(context.steps, step.run, step.record.split, superseded=False)
    shifted = [step.record]
    if subject.detected:
        last = None if shift.end_step is None else shift.end_step - 1
        shifted += steps(shift.start_step, number - 1, highest=POOLED_STEPS)
        shifted += steps(number + 1, last, lowest=POOLED_STEPS)
    shifted.sort(key=lambda each: abs(each.step - number))
    last = min(shift.baseline_to, shift.start_step - 1)
    return shifted, steps(shift.baseline_from, last, highest=POOLED_STEPS)[::-1]


def _open(records: Sequence[Step], opened: Callable[[int], OpenStep | None]) -> list[OpenStep]:
    """The first, and as many more as the limits allow."""
    steps: list[OpenStep] = []
    samples = 0
    for record in records[:POOLED_STEPS]:
        samples += record.samples
        if steps and samples > POOLED_SAMPLES:
            break
        steps += filter(None, [opened(record.step)])
    return steps


class Totals(NamedTuple):
    """For each value of a field, sums over its samples."""

    samples: Floats
    hits: Floats
    values: Floats

    @classmethod
    def of(cls, codes: Codes, size: int, hits: Mask, values: Floats) -> "Totals":
        """Codes from `size` on count only among the rest."""
        weights = (np.ones(len(codes)), hits, values)
        return cls(*(np.bincount(codes, each, size + 1).astype(float) for each in weights))

    def rest(self) -> "Totals":
        return Totals(*(each.sum() - each for each in self))

    @property
    def hit_rates(self) -> Floats:
        with np.errstate(all="ignore"):
            return self.hits / self.samples

    def mean(self, code: int) -> float | None:
        return finite(self.values[code] / self.samples[code]) if self.samples[code] else None


class Comparison:
    """The steps of one shift against those of its baseline."""

    def __init__(
        self, context: QueryContext, subject: Subject, now: list[OpenStep], before: list[OpenStep]
    ) -> None:
        self.context, self.subject = context, subject
        self.now = Pool(subject.shift, now)
        self.before = Pool(subject.shift, before)
        shift, values = subject.shift, self.now.values
        self.left_out: list[LeftOut] = []
        self.filters = filters_of(shift)
        # A number is a hit if it lies beyond the baseline's mean, on the side of the shift.
        level = 0.5
        if shift.unit != "ratio" and len(values):
            usual = self.before.values if len(self.before.values) else values
            # Rounding must not put the mean of equal numbers beside them.
            level = np.clip((usual / len(usual)).sum(), usual.min(), usual.max())
        beyond = np.greater if shift.direction == "up" else np.less
        self.hits: Mask = beyond(values, level)
        self.hits_before: Mask = beyond(self.before.values, level)
        if shift.signal == "reward" and self.hits.any():
            self.filters = replace(self.filters, reward_max=repr(float(values[self.hits].max())))

    def causes(self) -> Iterator[Ranked]:
        if self.subject.shift.signal in ("turns", "length"):
            return
        now, before = self.now, self.before
        failed = self._failed(now, self.hits)
        rows, texts = np.flatnonzero(failed), now.error_texts(failed)
        causes = causes_of(texts)
        earlier = causes_of(before.error_texts(self._failed(before, self.hits_before))).counts()
        counts = np.bincount(causes.codes[~causes.is_in({None, ""})], minlength=len(causes.names))
        is_ending = self.subject.shift.signal in ENDING_SIGNALS
        least = 0 if is_ending else LEAST_SHARE_OF_HITS * self.hits.sum()
        for code in np.argsort(-counts, kind="stable")[:MOST_CAUSES].tolist():
            if (count := int(counts[code])) > least:
                cause, members = causes.names[code], np.flatnonzero(causes.codes == code)
                was = earlier.get(cause, 0) / len(before.values) if len(before.values) else None
                row = self._row("stop_detail", cause, replace(self.filters, cause=cause))
                yield (
                    count / len(now.values) - (was or 0) * self.subject.detected,
                    replace(
                        row,
                        count=count,
                        rate=count / len(now.values),
                        baseline_rate=was,
                        samples=len(now.values),
                        unit="ratio",
                        groups=len(np.unique(now.groups[rows[members]])),
                        example=texts[members[0]],
                        example_url=sample_link(
                            self.context.links, *now.place_of(rows[members[0]])
                        ),
                    ),
                )

    def leads(self, field_names: list[str]) -> Iterator[Ranked]:
        if not self.hits.any():
            return
        fields, totals = {}, {}
        for name in field_names:
            column = self.now.column(name)
            sizes = np.bincount(column.codes)
            if np.count_nonzero(sizes) < 2:
                continue
            if all(column.names[code] is None for code in np.flatnonzero(sizes > 1)):
                self.left_out.append(LeftOut(name, _ALL_DIFFERENT))
            else:
                now, before = self._totals(name, column)
                fields[name] = self._field(name, column, now, before)
                totals[name] = column.names, now, before
        sampling = Sampling(self.hits, self.now.steps, self.now.groups, self.now.tasks())
        for name, codes in find_leads(sampling, fields).items():
            names, now, before = totals[name]
            if len(codes) > MOST_VALUES:
                why = f"only the {MOST_VALUES} strongest of its {len(codes):,} leads are shown"
                self.left_out.append(LeftOut(name, why))
            # The values of one field are one lead: twelve dead hosts, and not one at a time.
            members = np.isin(fields[name].codes, codes)
            usual = self.hits[~members].mean() if not members.all() else 0
            share = float((self.hits[members] - usual).sum() / len(members))
            if len(codes) == 1 and fields[name].may_be_effect[codes[0]]:
                share *= 0.99
            # What most samples have does little to narrow the search.
            share *= 0.5 if members.mean() > 0.6 else 1
            for code in codes[:MOST_VALUES]:
                own = fields[name].codes == code
                yield share, self._lead(name, names[code], own, code, now, before)

    def signals(self, found: list[ExplanationRow]) -> list[Ranked]:
        """Those that `found` has not named already. Their rates are shares of the samples."""
        shift, step, later = self.subject.shift, self.now.parts[0][0], len(self.now.values)
        if not self.hits.any():
            return []
        told = {
            shift.signal,
            "flat_groups",
            *(r.field.replace("metadata.", "meta.") for r in found),
        }
        told |= {"error"} if "stop_detail" in told else set()
        names = {name for each, _ in self.now.parts for name in each.columns} - told
        # Reward is what the other signals do harm to, so it explains only itself.
        if not shift.signal.startswith("reward"):
            names = {name for name in names if step.signals[name].role != "outcome"}
        pools = self.now, self.before
        columns = {
            name: np.concatenate([pool.signal(name) for pool in pools])
            for name in sorted(names, key=step.signals.order)
        }
        samples, hits = side_by_side(*pools), np.concatenate([self.hits, self.hits_before])
        flags = {name for name in names if getattr(step.columns.get(name), "dtype", None) == FLAG}
        flags |= {name for name in names if step.signals[name].kind == "flag"}
        ranked = []
        for lead in signal_leads(samples, hits, columns, flags, self.subject.detected):
            has, declared = lead.has[:later], step.signals[lead.name]
            where = lead.name + {"true": "", "false": "=false"}.get(lead.value, lead.value)
            known, known_before = lead.known[:later].sum(), lead.known[later:].sum()
            row = replace(
                self._row(
                    f"signal.{lead.name}", lead.value, Filters(dataset=shift.dataset, where=where)
                ),
                count=int(has.sum()),
                rate=float(has.sum() / known),
                baseline_rate=float(lead.has[later:].sum() / known_before)
                if known_before
                else None,
                samples=int(known),
                groups=len(np.unique(self.now.groups[has])),
                unit="ratio",
                comparison=self._with_and_without(has),
            )
            is_restated = declared.role != "cause" and (lead.has == hits).mean() >= SAME_AS_HITS
            weight = {"cause": 1, "symptom": 0.8, "outcome": 0.5}[declared.role]
            # The errors of one tool say less than those of all, where both are leads.
            weight *= 0.7 if declared.family in names else 1
            ranked.append((lead.strength * (0.01 if is_restated else weight), row))
        return sorted(ranked, key=lambda pair: -pair[0])[:MOST_SIGNALS]

    def phrases(self, deadline: float) -> Iterator[Ranked]:
        """A phrase can account for no more of the shift than it has moved itself."""
        if not (len(self.now.values) and len(self.before.values)):
            return
        step, shift = self.now.parts[0][0], self.subject.shift
        asked = ChangesQuery(step.run, step.record.split, shift.dataset, in_=PARTS)
        sides = ([each.record for each, _ in pool.parts] for pool in (self.now, self.before))
        ranges = Ranges(*(sorted(side, key=lambda record: record.step) for side in sides))
        try:
            found = start(self.context, asked, ranges).result(max(deadline - time.monotonic(), 0))
        except (OSError, DumpError, WorkerCrashed) as error:
            self.left_out.append(LeftOut("text", str(error) or STILL_COMPARING))
            return
        if not found.is_whole:
            self.left_out.append(LeftOut("text", found.notes[0]))
        rise = max(self.hits.mean() - self.hits_before.mean(), 0)
        changed = zip(change_rows(self.context, asked, found), found.phrases, strict=True)
        for change, (phrase, _) in islice(changed, MOST_PHRASES):
            assert found.now
            if abs(moved := change.rate - change.baseline_rate) < rise / 8:
                continue
            row = replace(
                self._row("text", change.phrase, change.filters),
                count=phrase.samples,
                rate=change.rate,
                baseline_rate=change.baseline_rate,
                samples=found.now.samples,
                groups=phrase.groups,
                unit="ratio",
                comparison=f"; advantage {wording.signed(change.advantage)}"
                if change.advantage
                else "",
                example=change.example,
                example_url=change.example_url,
                url=change.url,
            )
            yield min(abs(moved), rise) * (0.95 if moved > 0 else 0.5), row

    def _with_and_without(self, has: Mask) -> str:
        if has.all():
            return ""
        shift, values = self.subject.shift, self.now.values
        shown = wording.percent if shift.unit == "ratio" else wording.number
        own, rest = (shown(finite(values[side].mean())) for side in (has, ~has))
        subject = wording.describe_subject(replace(shift, dataset=None))
        return f"; {subject} is {own} with it and {rest} without"

    def _lead(
        self, name: str, value: str, members: Mask, code: int, now: Totals, before: Totals
    ) -> ExplanationRow:
        key, shift = name.removeprefix("metadata."), self.subject.shift
        narrowed = {"meta": f"{key}={value}"} if key != name else {key.removeprefix("stop_"): value}
        if name.startswith(CATEGORY):
            narrowed = {"where": f"{name.removeprefix(CATEGORY)}={value}"}
        # No filter selects long or short samples, so those links list all, the most extreme first.
        if shift.signal not in ("turns", "length"):
            members = members & self.hits
        return replace(
            self._row(name, value, replace(self.filters, **narrowed)),
            count=int(members.sum()),
            rate=now.mean(code),
            baseline_rate=before.mean(code),
            rest_rate=now.rest().mean(code),
            samples=int(now.samples[code]),
            groups=len(np.unique(self.now.groups[members])),
        )

    def _row(self, field: str, value: str, filters: Filters) -> ExplanationRow:
        shift, step = self.subject.shift, self.now.parts[0][0]
        numbers = [each.record.step for each, _ in self.now.parts]
        first, last = min(numbers), max(numbers)
        return ExplanationRow(
            signal=shift.signal,
            name=shift.name,
            field=field,
            value=value,
            count=0,
            rate=0,
            baseline_rate=None,
            unit=shift.unit,
            dataset=shift.dataset,
            from_step=first,
            to_step=last,
            filters=filters,
            url=self.context.links.samples(step.run, step.record.split, first, last, filters),
        )

    def _failed(self, pool: Pool, hits: Mask) -> Mask:
        """The hits that have a cause to show: a low reward after a normal ending has none."""
        if self.subject.shift.signal in ENDING_SIGNALS:
            return hits
        harmless = {None, UNKNOWN, *normal_endings(self.context, self.now.parts[0][0].run)}
        ended_well = pool.column("stop_reason").is_in(harmless)
        return hits & ~(ended_well & pool.column("error").is_none)

    def field_names(self) -> list[str]:
        tables = [step.samples.table for step, _ in self.now.parts]
        skipped = sorted({key for table in tables for key in left_out_keys(table)})
        untested = (key for key in skipped if not any(f"meta.{key}" in t.signals for t in tables))
        self.left_out += [LeftOut(f"metadata.{key}", _NOT_INDEXED) for key in untested]
        metadata = {name for t in tables for name in t.coded if name.startswith("metadata.")}
        ending = [] if self.subject.shift.signal in ENDING_SIGNALS else ["stop_reason"]
        categories = {name for t in tables for name in t.coded if name.startswith(CATEGORY)}
        categories -= {CATEGORY + self.subject.shift.signal}
        return ["dataset", *sorted(metadata), *sorted(categories), "task", *ending]

    def _totals(self, name: str, column: Coded) -> tuple[Totals, Totals]:
        size, earlier = len(column.names), self.before.column(name)
        code_of = {value: code for code, value in enumerate(column.names)}
        recoded = np.array([code_of.get(value, size) for value in earlier.names], np.intp)
        return (
            Totals.of(column.codes, size, self.hits, self.now.values),
            Totals.of(recoded[earlier.codes], size, self.hits_before, self.before.values),
        )

    def _field(self, name: str, column: Coded, now: Totals, before: Totals) -> Field:
        eligible = np.array([value is not None for value in column.names] + [False])
        if self.subject.detected:
            # What has always failed is concentrated too, but it is not what has changed.
            own = now.hit_rates - before.hit_rates
            eligible &= ~(own <= now.rest().hit_rates - before.rest().hit_rates)
        never_seen_well = (now.hit_rates == 1) & ~(before.hit_rates < 1)
        may_be_effect = never_seen_well & name.startswith("metadata.") | (name == "stop_reason")
        return Field(column.codes, eligible, may_be_effect, name == "task")
