"""Runs, and what is known of each step by step."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import TypeVar

from exporter.detect.shift import Shift
from exporter.ledger.records import Step, StoredSummary
from exporter.queries import wording
from exporter.queries.context import QueryContext
from exporter.queries.links import Links, filters_of
from exporter.queries.parameters import (
    LATEST,
    CompareQuery,
    Pairs,
    Query,
    RatiosQuery,
    RunQuery,
    StepsQuery,
    parse,
    step_range,
)
from exporter.queries.rows import (
    CurveRow,
    DatasetRow,
    RatioRow,
    ResumeRow,
    Rows,
    RunRow,
    ShiftRow,
    SignalInStep,
    StepRow,
    all_of,
)
from exporter.signals.registry import Signals
from exporter.signals.step import UNKNOWN
from exporter.signals.summary import Spread, Summary
from exporter.status.state import by_incident, state_of
from exporter.trainers.places import Split

P = TypeVar("P", bound=Query)

# Reasons can be free text, and a row of 0 for each in every step would swamp a chart.
MOST_NAMES_WITH_ZEROS = 32


def runs(context: QueryContext, _: Query) -> Rows[RunRow]:
    now, rows = context.snapshots.clock(), []
    for view in sorted(context.snapshots.runs.values(), key=lambda view: view.name):
        whole = state_of(context.snapshots, view, now=now)
        for name, split in view.splits.items():
            state = whole.of_split(name)
            shift = next((finding.shift for finding in state.findings if finding.shift), None)
            leads = any(f.leads and f.shift == shift for f in state.findings)
            rows.append(
                RunRow(
                    run=view.name,
                    split=name,
                    trainer=view.trainer,
                    current_step=split.current_step,
                    attempt=view.attempt,
                    last_dump_at=split.last_dump_at,
                    state=state.state.value,
                    url=context.links.to("run", run=view.name, split=name),
                    severity=state.severity,
                    summary=wording.describe(state.worst, now),
                    summary_url=wording.link_to(state.worst, view.name, context.links),
                    shift=_shift_row(context.links, view.name, name, shift, leads)
                    if shift
                    else None,
                )
            )
    return all_of(rows)


def parse_with_latest(context: QueryContext, pairs: Pairs, shape: type[P]) -> P:
    """Like `parse`, but `step=latest` stands for the current step, or for none if there is none."""
    given = [(name, text.strip() if name == "step" else text) for name, text in pairs]
    if ("step", LATEST) in given:
        given = [pair for pair in given if pair != ("step", LATEST)]
        # Dashboards send `latest` together with a variable, which wins unless it is blank.
        if "step" in shape.__struct_fields__ and not any(n == "step" and text for n, text in given):
            asked = parse(given, RunQuery)
            newest = asked.run and context.steps(
                asked.run, asked.split, superseded=False, highest=1
            )
            given += [("step", str(newest[0].step))] if newest else []
    return parse(given, shape)


def resumes(context: QueryContext, asked: RunQuery) -> Rows[ResumeRow]:
    return all_of(
        [
            ResumeRow(
                attempt=resume.attempt,
                step=resume.step,
                url=context.links.to("step", run=asked.run, split="train", step=resume.step),
            )
            for resume in (context.resumes(asked.run) if asked.run else ())
        ]
    )


def steps(context: QueryContext, asked: StepsQuery) -> Rows[StepRow]:
    return all_of(list(step_rows(context, asked)))


def step_rows(context: QueryContext, asked: StepsQuery) -> Iterator[StepRow]:
    normal, declared = normal_endings(context, asked.run), context.config.declared
    for step, summary in _summaries(context, asked, superseded=True):
        stats = summary.stats.of_dataset(asked.dataset)
        yield StepRow(
            step=step.step,
            attempt=step.attempt,
            revision=step.revision,
            settled=step.settled,
            superseded=step.superseded,
            samples=stats.samples,
            stop_reasons=stats.stop_reasons,
            statuses=stats.statuses,
            turns=stats.turns,
            reward_mean=stats.reward_mean,
            response_tokens=stats.response_tokens,
            flat_group_ratio=stats.flat_group_ratio,
            recorded=stats.recorded,
            dumped_at=step.dumped_at,
            url=context.links.to(
                "step", run=asked.run, split=step.split, step=step.step, dataset=asked.dataset
            ),
            response_characters=stats.response_characters,
            abnormal_ratio=abnormal_ratio(stats, normal),
            unscored_ratio=unscored_ratio(stats),
            episodes=stats.episodes,
            episode_stop_reasons=stats.episode_stop_reasons,
            masked=stats.masked,
            datasets={name: own.samples for name, own in stats.datasets.items()},
            signals=_signals_in(stats, declared),
        )


def _signals_in(stats: Summary, declared: Signals) -> dict[str, SignalInStep]:
    found = {}
    for name in declared.among(stats.sums):
        if sums := stats.of(name):
            found[name] = SignalInStep(sums.samples, stats.mean(name))
        elif declared[name].sparse:
            found[name] = SignalInStep(stats.samples, 0.0 if stats.samples else None)
        elif name == "length":
            sums = next(iter(stats.sums[name].values()))
            found[name] = SignalInStep(sums.samples, sums.mean)
        elif samples := stats.recording(name):
            found[name] = SignalInStep(samples, counts=stats.counts(name))
    return found


def ratios(context: QueryContext, asked: RatiosQuery) -> Rows[RatioRow]:
    counts: dict[int, dict[str, int]] = {}
    totals: Counter[str] = Counter()
    for step, summary in _summaries(context, asked, superseded=asked.step is not None):
        stats = summary.stats.of_dataset(asked.dataset)
        counted = {
            "stop_reason": stats.stop_reasons,
            "status": stats.statuses,
            "episode_stop_reason": stats.episode_stop_reasons,
        }[asked.signal]
        if counted:
            counts[step.step] = counted
            totals.update(counted)
    zeros = {name: 0 for name, _ in totals.most_common(MOST_NAMES_WITH_ZEROS)}
    return all_of(
        [
            RatioRow(number, name, count, count / size)
            for number, counted in counts.items()
            for size in [sum(counted.values())]
            for name, count in (zeros | counted).items()
        ]
    )


def datasets(context: QueryContext, asked: StepsQuery) -> Rows[DatasetRow]:
    normal = normal_endings(context, asked.run)
    return all_of(
        [
            DatasetRow(
                step=step.step,
                dataset=name,
                samples=stats.samples,
                share=stats.samples / summary.stats.samples,
                abnormal_ratio=abnormal_ratio(stats, normal),
                reward_mean=stats.reward_mean,
                unscored_ratio=unscored_ratio(stats),
                flat_group_ratio=stats.flat_group_ratio,
                turns_mean=_turns_mean(stats),
                length_mean=_length_mean(stats),
                masked=stats.masked,
                url=context.links.to(
                    "step", run=asked.run, split=asked.split, step=step.step, dataset=name
                ),
            )
            for step, summary in _summaries(context, asked, superseded=asked.step is not None)
            for name, stats in summary.stats.datasets.items()
            if asked.dataset in (None, name)
        ]
    )


def compare(context: QueryContext, asked: CompareQuery) -> Rows[CurveRow]:
    """A run that does not exist is skipped, so that one stale name does not blank a chart."""
    rows = []
    for run in filter(context.snapshots.named, dict.fromkeys(asked.run)):
        normal = normal_endings(context, run)
        own = StepsQuery(run, asked.split, from_step=asked.from_step, to_step=asked.to_step)
        for step, summary in _summaries(context, own, superseded=False):
            stats = summary.stats.of_dataset(asked.dataset)
            rows.append(
                CurveRow(
                    run=run,
                    step=step.step,
                    reward_mean=stats.reward_mean,
                    abnormal_ratio=abnormal_ratio(stats, normal),
                    turns_mean=_turns_mean(stats),
                    length_mean=_length_mean(stats),
                    unscored_ratio=unscored_ratio(stats),
                )
            )
    return all_of(rows)


def normal_endings(context: QueryContext, run: str | None) -> frozenset[str]:
    """Those of the config and those of the run's trainer."""
    view = context.snapshot(run) if run else None
    own = (split.verdict.normal_endings for split in (view.splits.values() if view else ()))
    return frozenset((view or context).config.normal_endings).union(*own)


def abnormal_ratio(stats: Summary, normal: Container[str]) -> float | None:
    """Among the samples that record a stop reason, or a status if none does."""
    for counts in (stats.stop_reasons, stats.statuses):
        if counts.keys() - {UNKNOWN}:
            return share_of((n for n in counts if n != UNKNOWN and n not in normal), counts, normal)
    return None


def share_of(names: Iterable[str], counts: dict[str, int], normal: Container[str]) -> float | None:
    """Some agents record an ending only on failure. With `unknown` as normal, all samples count."""
    known = sum(counts.values()) - (0 if UNKNOWN in normal else counts.get(UNKNOWN, 0))
    return sum(counts.get(name, 0) for name in names) / known if known else None


def shifts(context: QueryContext, asked: RunQuery) -> Rows[ShiftRow]:
    if asked.run is None:
        return all_of([])
    found = shifts_of(context, asked.run, asked.split)
    leads = {own[0].incident: own[0] for own in by_incident(found)}
    place = context.links, asked.run, asked.split
    return all_of([_shift_row(*place, shift, shift is leads[shift.incident]) for shift in found])


def _shift_row(links: Links, run: str, split: Split, shift: Shift, leads: bool) -> ShiftRow:
    return ShiftRow(
        signal=shift.signal,
        name=shift.name,
        direction=shift.direction,
        start_step=shift.start_step,
        detected_step=shift.detected_step,
        end_step=shift.end_step,
        baseline=shift.baseline,
        current=shift.current,
        current_steps=shift.current_steps,
        outcome=shift.outcome,
        url=links.shift(run, split, shift),
        kind=shift.kind,
        dataset=shift.dataset,
        severity=shift.severity,
        incident=shift.incident,
        leads=leads,
        unit=shift.unit,
        retroactive=shift.retroactive,
        summary=wording.describe_shift(shift),
        filters=filters_of(shift),
    )


def shifts_of(context: QueryContext, run: str, split: Split) -> tuple[Shift, ...]:
    view = context.snapshot(run)
    return view.splits[split].shifts if view and split in view.splits else ()


def covers(shift: Shift | ShiftRow, step: int) -> bool:
    return shift.start_step <= step and (shift.end_step is None or step < shift.end_step)


def _summaries(
    context: QueryContext, asked: StepsQuery, superseded: bool
) -> Iterator[tuple[Step, StoredSummary]]:
    if asked.run is None:
        return
    found = context.steps(
        asked.run, asked.split, *step_range(asked), superseded=superseded, highest=asked.last
    )
    yield from zip(found, context.catalog.index.summaries(found), strict=True)


def unscored_ratio(stats: Summary) -> float | None:
    return 1 - stats.recorded["reward"] if stats.samples else None


def _length_mean(stats: Summary) -> float | None:
    length = stats.response_tokens or stats.response_characters
    return length.mean if length else None


def _turns_mean(stats: Summary) -> float | None:
    return turns.mean if (turns := turns_of(stats)) else None


def turns_of(stats: Summary) -> Spread | None:
    """Where no sample records its turns, the default of one turn says nothing."""
    return stats.turns if stats.count("turns") else None
