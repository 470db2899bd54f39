"""Which series a step, a run and the exporter itself have."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from exporter import __version__
from exporter.layouts.places import Split
from exporter.metrics.families import Fragments, Series
from exporter.runs.snapshots import RunSnapshot, SnapshotStore, SplitSnapshot, StepSnapshot
from exporter.samples.stats import Spread
from exporter.shifts import Shift
from exporter.text import encodable


class Seen(NamedTuple):
    """The labels within a window. A step that lacks one has an explicit 0 for it."""

    reasons: tuple[str, ...]
    statuses: tuple[str, ...]

    @classmethod
    def within(cls, split: SplitSnapshot) -> "Seen":
        steps = [step.stats for step in (*split.window, split.latest_settled) if step]
        return cls(
            tuple(sorted({name for stats in steps for name in stats.stop_reasons})),
            tuple(sorted({name for stats in steps for name in stats.statuses})),
        )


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
    if tokens := stats.response_tokens:
        count, total = stats.response_tokens_count, stats.response_tokens_sum
        _add_summary(series, "rollout_step_response_tokens", tokens, count, total)
    series.add("rollout_step_reward_mean", stats.reward_mean)
    series.add("rollout_step_flat_group_ratio", stats.flat_group_ratio)
    for field, ratio in stats.recorded.items():
        series.add("rollout_step_recorded_ratio", ratio, field=field)
    return series.encode()


def run_series(run: RunSnapshot, url: str, normal_endings: Collection[str]) -> Fragments:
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
        series.common["split"] = name
        seen = Seen.within(split)
        for signal, label, in_window in (
            ("stop_reason", "reason", seen.reasons),
            ("status", "status", seen.statuses),
        ):
            counters = split.counters.get(signal, {})
            for ending, count in sorted(counters.items()):
                series.add(f"rollout_{signal}", count, "", **{label: ending})
            shifted = (shift.name for shift in split.shifts if shift.signal == signal)
            for ending in sorted({*counters, *in_window, *shifted}.intersection(normal_endings)):
                series.add("rollout_ending_normal", 1, signal=signal, name=ending)
        if split.latest_settled:
            _add_ratios(series, "rollout_latest", split.latest_settled, seen)
        series.add("rollout_current_step", split.current_step)
        series.add("rollout_last_dump_timestamp_seconds", split.last_dump_at)
        series.add("rollout_last_step_duration_seconds", split.pace.last)
        series.add("rollout_recent_step_duration_seconds", split.pace.recent)
        series.add("rollout_usual_step_duration_seconds", split.pace.usual)
    return series.encode()


def alerting_series(run: str, retired: bool, firing: Iterable[tuple[Split, Shift]]) -> Fragments:
    """The series that change with the clock alone."""
    series = Series(run=run)
    series.add("rollout_run_retired", int(retired))
    for split, shift in firing:
        series.common.update(
            split=split,
            signal=shift.signal,
            name=shift.name,
            direction=shift.direction,
            start_step=str(shift.start_step),
            detected_step=str(shift.detected_step),
        )
        unit = "turns" if shift.signal == "turns" else "ratio"
        series.add("rollout_shift_active", 1)
        series.add(f"rollout_shift_baseline_{unit}", shift.baseline)
        series.add(f"rollout_shift_current_{unit}", shift.current)
    return series.encode()


def health_series(snapshots: SnapshotStore) -> Fragments:
    series = Series()
    series.add("rollout_exporter_build_info", 1, version=__version__)
    series.add("rollout_exporter_ready", int(snapshots.ready))
    series.add("rollout_exporter_index_writable", int(snapshots.index_writable))
    for path, health in snapshots.health.items():
        series.common["path"] = encodable(path)
        series.add("rollout_exporter_pending_files", health.pending_files)
        series.add("rollout_exporter_unreadable_files", health.unreadable_files)
        series.add("rollout_exporter_bad_rows", health.bad_rows)
        series.add("rollout_exporter_last_scan_timestamp_seconds", health.last_scan_at)
        series.add("rollout_exporter_ingest_seconds", health.reads, "_count")
        series.add("rollout_exporter_ingest_seconds", health.read_seconds, "_sum")
    return series.encode()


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
