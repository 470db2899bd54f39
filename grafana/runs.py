"""Runs: is anything wrong, and where?"""

from grafana.alerts import FIRING, firing_alerts
from grafana.parts import Json, links
from grafana.parts.columns import COLOURED_TEXT, Column, seconds, state, text, whole
from grafana.parts.layout import Line, dashboard
from grafana.parts.panels import shares_by_run, table
from grafana.parts.queries import promql
from grafana.parts.transforms import MERGE, sort_by
from grafana.parts.variables import ANY_SPLIT, PROMETHEUS_SOURCE

_YES, _NO = {"text": "yes", "color": "green"}, {"text": "no", "color": "red"}


def build() -> Json:
    return dashboard(
        "rollout-runs",
        "Runs",
        "Every run, the firing alerts and the health of the exporters.",
        variables=[PROMETHEUS_SOURCE, ANY_SPLIT],
        links=[],
        refresh="30s",
        lines=[
            Line(6, [firing_alerts()]),
            Line(9, [_runs()]),
            Line(10, [_latest("stop reasons", "stop_reason"), _latest("statuses", "status")]),
            Line(7, [_exporters(), _paths()], widths=[10, 14]),
        ],
    )


def _red_above_zero(column: Column) -> Column:
    steps = [{"value": None, "color": "text"}, {"value": 1, "color": "red"}]
    thresholds = {"mode": "absolute", "steps": steps}
    return column.styled(
        COLOURED_TEXT | {"color": {"mode": "thresholds"}, "thresholds": thresholds}
    )


def _runs() -> Json:
    run = {name: links.cell(name) for name in ("run", "split", "instance")}
    return table(
        "Runs",
        "Recent pace is the median of the last three steps. Retired runs come last: they have "
        "finished or have long been silent, and raise no alerts.",
        promql(
            "max by (instance, run, split) (rollout_current_step)",
            "time() - max by (instance, run, split) (rollout_last_dump_timestamp_seconds)",
            "max by (instance, run, split) (rollout_recent_step_duration_seconds)",
            "max by (instance, run, split) (rollout_usual_step_duration_seconds)",
            f'count by (instance, run, split) (ALERTS{{{FIRING}, split!=""}})',
            "max by (instance, run) (rollout_attempt)",
            "max by (instance, run) (rollout_run_retired)",
            "max by (instance, run, trainer) (rollout_run_info)",
        ),
        [
            text("run").wide(280).linked(links.to_run(**run)),
            text("split"),
            whole("Value #A", "step").linked(links.to_step(links.cell_number("Value #A"), **run)),
            seconds("Value #B", "since last dump"),
            seconds("Value #C", "recent pace"),
            seconds("Value #D", "usual pace"),
            _red_above_zero(whole("Value #E", "alerts")),
            whole("Value #F", "attempt"),
            state("Value #G", "state", one={"text": "retired"}, zero={"text": "watched"}),
            text("trainer"),
            text("instance", "exporter"),
        ],
        # The last sort counts most. None is by age: rows would move under the pointer.
        transforms=[MERGE, sort_by("split", descending=True), sort_by("run"), sort_by("Value #G")],
        empty="No runs. See Exporters and Watched paths below.",
    )


def _latest(endings: str, signal: str) -> Json:
    label = signal.removeprefix("stop_")
    return shares_by_run(
        f"Latest {endings} ($split)",
        f"The {endings} of each run's newest settled step. A click opens the run.",
        promql(f'max by (run, {label}) (rollout_latest_{signal}_ratio{{split="$split"}})'),
        label,
        links.to_run(run=links.cell("run"), split=links.variable("split")),
    )


def _exporters() -> Json:
    seen_earlier = "last_over_time(rollout_exporter_build_info[$__range])"
    return table(
        "Exporters",
        "An exporter is ready once it has read what was on disk when it started.",
        promql(
            'max by (instance) (up{job="rollout-exporter"}'
            f" or (up and on (job, instance) {seen_earlier}))",
            "max by (instance) (rollout_exporter_ready)",
            "max by (instance) (rollout_exporter_index_writable)",
            "max by (instance, version) (rollout_exporter_build_info)",
        ),
        [
            text("instance", "exporter"),
            state("Value #A", "up", one=_YES, zero=_NO),
            state("Value #B", "ready", one=_YES, zero={"text": "reading", "color": "orange"}),
            state("Value #C", "index writable", one=_YES, zero=_NO),
            text("version"),
        ],
        transforms=[MERGE, sort_by("instance")],
        empty="Prometheus scrapes no exporter.",
    )


def _paths() -> Json:
    def per_path(expression: str) -> str:
        return f"max by (instance, path) ({expression})"

    return table(
        "Watched paths",
        "A last good scan that keeps ageing points to the storage, not to training. The exporter's "
        "log names each unreadable file and bad row.",
        promql(
            f"time() - {per_path('rollout_exporter_last_scan_timestamp_seconds > 0')}",
            per_path("rollout_exporter_pending_files"),
            per_path("rollout_exporter_unreadable_files"),
            per_path("rollout_exporter_bad_rows_total"),
            per_path(
                "rollout_exporter_ingest_seconds_sum / (rollout_exporter_ingest_seconds_count > 0)"
            ),
        ),
        [
            text("path").wide(260),
            seconds("Value #A", "last good scan"),
            whole("Value #B", "pending"),
            _red_above_zero(whole("Value #C", "unreadable")),
            _red_above_zero(whole("Value #D", "bad rows")),
            seconds("Value #E", "mean read"),
            text("instance", "exporter"),
        ],
        transforms=[MERGE, sort_by("path")],
        empty="No exporter is answering.",
    )
