"""Which series a step, a run and the exporter itself have."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from exporter import __version__
from exporter.ledger.records import Counts
from exporter.ledger.roots import PathFault
from exporter.metrics.families import Fragments, Series
from exporter.metrics.signals import SignalKey, add_signals, most_telling
from exporter.queries.links import Links
from exporter.queries.wording import describe, link_to
from exporter.signals.summary import Spread
from exporter.status.finding import Finding, Level, State
from exporter.status.snapshots import (
    RunSnapshot,
    SnapshotStore,
    SplitSnapshot,
    StepSnapshot,
    endings_of,
)
from exporter.status.state import path_finding, state_of
from exporter.text import encodable
from exporter.trainers.places import Split

_ENDING_LABELS = {"stop_reason": "reason", "status": "status"}

# Signals may add so many series for each other series of a step. The latest step has more.
SIGNAL_SERIES, LATEST_SIGNALS = 0.35, 100
_SERIES_OF_A_STEP, _SERIES_OF_TOKENS = 18, 5


class Seen(NamedTuple):
    """The labels within a window. A step that lacks one has an explicit 0 for it."""

    reasons: tuple[str, ...]
    statuses: tuple[str, ...]
    signals: tuple[SignalKey, ...]
    """Those that have a series for each step and dataset."""

    @classmethod
    def within(cls, split: SplitSnapshot) -> "Seen":
        steps = [step.stats for step in (*split.window, split.latest) if step]
        reasons = sorted({name for stats in steps for name in stats.stop_reasons})
        statuses = sorted({name for stats in steps for name in stats.statuses})
        has_tokens = any(stats.response_tokens for stats in steps)
        others = (
            _SERIES_OF_A_STEP + 2 * len(reasons) + len(statuses) + _SERIES_OF_TOKENS * has_tokens
        )
        signals = most_telling(steps)[: int(others * SIGNAL_SERIES)]
        return cls(tuple(reasons), tuple(statuses), tuple(sorted(signals)))


def step_series(run: str, split: Split, step: StepSnapshot, seen: Seen) -> Fragments:
    series, stats = Series(run=run, split=split, step=str(step.step)), step.stats
    series.add("rollout_step_samples", stats.samples)
    series.add("rollout_step_attempt", step.attempt)
    for reason, count in sorted(step.stop_reason_counters.items()):
        series.add("rollout_step_stop_reason", count, reason=reason)
    _add_ratios(series, "rollout_step", step, seen)
    if turns := stats.turns:
        _add_summary(series, "rollout_step_turns", turns, stats.samples, stats.turns_sum)
        series.add("rollout_step_turns_min", turns.min)
        series.add("rollout_step_turns_mean", turns.mean)
        series.add("rollout_step_turns_max", turns.max)
    if (tokens := stats.response_tokens) and (sums := stats.of("length", "tokens")):
        _add_summary(series, "rollout_step_response_tokens", tokens, sums.samples, sums.total)
    if characters := stats.response_characters:
        series.add("rollout_step_response_characters_mean", characters.mean)
    series.add("rollout_step_reward_mean", stats.reward_mean)
    series.add("rollout_step_flat_group_ratio", stats.flat_group_ratio)
    for field, ratio in stats.recorded.items():
        series.add("rollout_step_recorded_ratio", ratio, field=field)
    add_signals(series, "rollout_step", stats, seen.signals)
    return series.encode()


def run_series(run: RunSnapshot, url: str) -> Fragments:
    series = Series(run=run.name)
    series.add(
        "rollout_run_info",
        1,
        trainer=run.trainer,
        path=encodable(run.root),
        folder=encodable(run.folder),
        url=url,
    )
    series.add("rollout_attempt", run.attempt)
    for name, split in run.splits.items():
        series.common = {"run": run.name, "split": name}
        seen = Seen.within(split)
        _add_counters(series, "rollout", split.counters)
        for signal, in_window in (("stop_reason", seen.reasons), ("status", seen.statuses)):
            shifted = (shift.name for shift in split.shifts if shift.signal == signal)
            shown = {*split.counters.get(signal, {}), *in_window, *shifted}
            for ending in sorted(shown & split.verdict.normal_endings):
                series.add("rollout_ending_normal", 1, signal=signal, name=ending)
        if split.latest:
            _add_ratios(series, "rollout_latest", split.latest, seen)
            latest = split.latest.stats
            add_signals(series, "rollout_latest", latest, most_telling([latest])[:LATEST_SIGNALS])
        series.add("rollout_current_step", split.current_step)
        series.add("rollout_last_dump_timestamp_seconds", split.last_dump_at)
        series.add("rollout_last_step_duration_seconds", split.pace.last)
        series.add("rollout_recent_step_duration_seconds", split.pace.recent)
        series.add("rollout_usual_step_duration_seconds", split.pace.usual)
        _add_datasets(series, split, seen)
    return series.encode()


class Statement(NamedTuple):
    """A finding with its sentence and its link."""

    finding: Finding
    summary: str
    link: str | None


class Standing(NamedTuple):
    """All that is exported of a run and that can change with the clock alone."""

    run: str
    retired: bool
    states: tuple[tuple[Split, State, Level], ...]
    statements: tuple[Statement, ...]
    noted: frozenset[tuple[Split, int]]

    @classmethod
    def of(cls, store: SnapshotStore, run: RunSnapshot, links: Links, now: float) -> "Standing":
        whole, retired = state_of(store, run, now=now), run.is_retired(now)
        splits = {split: whole.of_split(split) for split in run.splits}
        # A PATH's findings are exported once, and not for each of its runs.
        findings = (
            f for f in whole.findings if not retired and f.path is None and f.severity != "ok"
        )
        return cls(
            run.name,
            retired,
            tuple((split, state.state, state.severity) for split, state in splits.items()),
            tuple(Statement(f, describe(f, now), link_to(f, run.name, links)) for f in findings),
            frozenset((note.split, note.step) for note in store.notebook.notes(run.name)),
        )


def standing_series(standing: Standing) -> Fragments:
    series = Series(run=standing.run)
    series.add("rollout_run_retired", int(standing.retired))
    for split, state, severity in standing.states:
        series.add("rollout_run_state", 1, split=split, state=state.value, severity=severity)
    # Never the text: anyone may read the metrics.
    for split, step in sorted(standing.noted):
        series.add("rollout_note", 1, split=split, step=str(step))
    for statement in standing.statements:
        _add_finding(series, statement)
    return series.encode()


def path_findings(store: SnapshotStore, links: Links, now: float) -> tuple[Statement, ...]:
    findings = filter(None, (path_finding(store, path, now) for path in store.health))
    return tuple(Statement(f, describe(f, now), link_to(f, "", links)) for f in findings)


def path_finding_series(statements: Iterable[Statement]) -> Fragments:
    series = Series()
    for statement in statements:
        _add_finding(series, statement)
    return series.encode()


@dataclass
class LastReload:
    """How the config was last read. The start counts as a success."""

    succeeded_at: float
    is_successful: bool = True


def health_series(store: SnapshotStore, reload: LastReload) -> Fragments:
    series = Series()
    series.add("rollout_exporter_config_last_reload_successful", int(reload.is_successful))
    series.add("rollout_exporter_config_last_reload_success_timestamp_seconds", reload.succeeded_at)
    series.add("rollout_exporter_build_info", 1, version=__version__)
    series.add("rollout_exporter_ready", int(store.ready))
    series.add("rollout_exporter_index_writable", int(store.index_writable))
    for path, health in store.health.items():
        series.common["path"] = encodable(path)
        for fault in PathFault:
            series.add("rollout_exporter_path_fault", int(health.fault is fault), fault=fault.value)
        series.add("rollout_exporter_pending_files", health.pending_files)
        series.add("rollout_exporter_unreadable_files", health.unreadable_files)
        series.add("rollout_exporter_listing_requests", health.listings)
        series.add("rollout_exporter_bad_rows", health.bad_rows)
        series.add("rollout_exporter_last_scan_timestamp_seconds", health.last_scan_at)
        series.add("rollout_exporter_ingest_seconds", health.reads, "_count")
        series.add("rollout_exporter_ingest_seconds", health.read_seconds, "_sum")
    return series.encode()


def _add_finding(series: Series, statement: Statement) -> None:
    finding = statement.finding
    key, identity = finding.key, finding.identity
    if finding.acknowledgement:
        # The rules go by this label, so the alert ends whatever Alertmanager's config is.
        identity |= {"alert": None, "acknowledged": "true"}
    labels = {name: value for name, value in identity.items() if value}
    labels |= {"state": finding.state.value, "key": key}
    series.add("rollout_finding", 1, **labels)
    series.add("rollout_finding_baseline", finding.baseline, **labels)
    series.add("rollout_finding_current", finding.current, **labels)
    series.add(
        "rollout_finding_info", 1, key=key, summary=statement.summary, link=statement.link or ""
    )


def _add_counters(series: Series, prefix: str, counters: Counts, **labels: str) -> None:
    for signal, label in _ENDING_LABELS.items():
        for ending, count in sorted(counters.get(signal, {}).items()):
            series.add(f"{prefix}_{signal}", count, "", **labels, **{label: ending})


def _add_datasets(series: Series, split: SplitSnapshot, seen: Seen) -> None:
    for dataset, counters in sorted(split.dataset_counters.items()):
        _add_counters(series, "rollout_dataset", counters, dataset=dataset)
    for dataset, recent in split.datasets.items():
        series.add("rollout_dataset_recent_samples", recent.samples, dataset=dataset)
        series.add("rollout_dataset_recent_reward_mean", recent.reward_mean, dataset=dataset)
        series.add("rollout_dataset_recent_turns_mean", recent.mean("turns"), dataset=dataset)
        add_signals(series, "rollout_dataset_recent", recent, seen.signals, dataset=dataset)
        for signal, label in _ENDING_LABELS.items():
            counts, ever = endings_of(recent)[signal], split.dataset_counters.get(dataset, {})
            for ending in sorted({*counts, *ever.get(signal, ())}):
                ratio, labels = counts.get(ending, 0) / recent.samples, {label: ending}
                family = f"rollout_dataset_recent_{signal}_ratio"
                series.add(family, ratio, "", dataset=dataset, **labels)


def _add_ratios(series: Series, prefix: str, step: StepSnapshot, seen: Seen) -> None:
    stats = step.stats
    if not stats.samples:
        return
    for reason in seen.reasons:
        series.add(
            f"{prefix}_stop_reason_ratio",
            stats.stop_reasons.get(reason, 0) / stats.samples,
            reason=reason,
        )
    for status in seen.statuses:
        series.add(
            f"{prefix}_status_ratio", stats.statuses.get(status, 0) / stats.samples, status=status
        )


def _add_summary(series: Series, family: str, spread: Spread, count: int, total: float) -> None:
    quantiles = {"0.5": spread.p50, "0.9": spread.p90, "0.95": spread.p95, "0.99": spread.p99}
    for quantile, value in quantiles.items():
        series.add(family, value, quantile=quantile)
    series.add(family, count, "_count")
    series.add(family, total, "_sum")
