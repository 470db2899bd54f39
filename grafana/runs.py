"""Runs: is anything wrong, and where?"""

from grafana.findings import findings, findings_table, ranked, verdicts
from grafana.parts import Json, links
from grafana.parts.columns import (
    COLOURED_TEXT,
    Column,
    passage,
    seconds,
    severity,
    state,
    text,
    verdict,
    whole,
)
from grafana.parts.layout import Line, dashboard
from grafana.parts.panels import shares_by_run, table
from grafana.parts.queries import labelled, promql
from grafana.parts.transforms import MERGE, sort_by
from grafana.parts.variables import ANY_SPLIT, PROMETHEUS_SOURCE

# Under another job name, an exporter is known by having answered earlier in the time range.
_UP = (
    '(up{job="rollout-exporter"}'
    " or (up and on (job, instance) last_over_time(rollout_exporter_build_info[$__range])))"
)
_YES, _NO = {"text": "yes", "color": "green"}, {"text": "no", "color": "red"}


def build() -> Json:
    return dashboard(
        "rollout-runs",
        "Runs",
        "What needs attention, every run, and the health of the exporters.",
        variables=[PROMETHEUS_SOURCE, ANY_SPLIT],
        links=[],
        refresh="30s",
        lines=[
            Line(6, [_needs_attention()]),
            Line(8, [_runs()]),
            Line(8, [_latest_stop_reasons(), _firing_alerts()], widths=[11, 13]),
            Line(6, [_exporters(), _paths()], widths=[9, 15]),
        ],
    )


def _red_above_zero(column: Column) -> Column:
    steps = [{"value": None, "color": "text"}, {"value": 1, "color": "red"}]
    thresholds = {"mode": "absolute", "steps": steps}
    return column.styled(
        COLOURED_TEXT | {"color": {"mode": "thresholds"}, "thresholds": thresholds}
    )


def _needs_attention() -> Json:
    trouble = findings('severity=~"critical|warning", role!="follower", state!="recovered"')
    # An exporter that is down reports no findings, which must not look like good news.
    sentence = "the exporter at $1 is down, so its runs are not being watched"
    down = labelled(f"{_UP} == 0", "severity", "critical")
    down = f'label_replace({down}, "summary", "{sentence}", "instance", "(.*)")'
    return findings_table(
        "Needs attention",
        "One row for each incident, stall or fault, in the words of its alert. A click on the "
        "step opens the samples behind it.",
        f"({trouble}) or {down}",
        empty="Nothing is reported. Runs that are not being judged say so below.",
        with_run=True,
    )


def _runs() -> Json:
    run = {name: links.cell(name) for name in ("run", "split", "instance")}
    # Runs that are over come last.
    over = "10 * max by (instance, run) (rollout_run_retired)"
    order = f"{ranked('rollout_run_state')} + on (instance, run) group_left () {over}"
    return table(
        "Runs",
        "The state is the exporter's verdict, and only active is green. Recent pace is the median "
        "time of the last three steps. Finished and retired runs raise no alerts.",
        promql(
            "max by (instance, run, split) (rollout_current_step)",
            "time() - max by (instance, run, split) (rollout_last_dump_timestamp_seconds)",
            "max by (instance, run, split) (rollout_recent_step_duration_seconds)",
            "max by (instance, run, split) (rollout_usual_step_duration_seconds)",
            f"max by (instance, run, split, verdict) ({verdicts(order)})",
            "max by (instance, run) (rollout_attempt)",
            "max by (instance, run, trainer) (rollout_run_info)",
        ),
        [
            verdict("verdict", "state").wide(110),
            passage("run").linked(links.to_run(**run)),
            text("split").wide(70),
            whole("Value #A", "step")
            .wide(80)
            .linked(links.to_step(links.cell_number("Value #A"), **run)),
            seconds("Value #B", "since last dump").wide(140),
            seconds("Value #C", "recent pace").wide(120),
            seconds("Value #D", "usual pace").wide(120),
            whole("Value #F", "attempt").wide(90),
            text("trainer").wide(110),
            text("instance", "exporter").wide(200),
        ],
        # The last sort counts most. None is by age: rows would move under the pointer.
        transforms=[MERGE, sort_by("split", descending=True), sort_by("run"), sort_by("Value #E")],
        empty="No runs. See Exporters and Watched paths below.",
    )


def _latest_stop_reasons() -> Json:
    return shares_by_run(
        "Latest stop reasons ($split)",
        "The stop reasons of each run's newest settled step. A click opens the run.",
        promql('max by (run, reason) (rollout_latest_stop_reason_ratio{split="$split"})'),
        "reason",
        links.to_run(run=links.cell("run"), split=links.variable("split")),
    )


def _firing_alerts() -> Json:
    firing = 'ALERTS{alertname=~"Rollout.+", alertstate="firing"}'
    return table(
        "Firing alerts",
        "What the rules in Prometheus report now, whether or not Alertmanager has muted it.",
        promql(f"min by (severity, alertname, run, split) ({ranked(firing)})"),
        [severity(), text("alertname", "alert").wide(250), passage("run"), text("split").wide(70)],
        transforms=[sort_by("Value")],
        empty="No alert is firing, or the rules are not loaded.",
    )


def _exporters() -> Json:
    reading = {"text": "reading", "color": "orange"}
    return table(
        "Exporters",
        "An exporter is ready once it has read what was on disk when it started.",
        promql(
            f"max by (instance) ({_UP})",
            "max by (instance) (rollout_exporter_ready)",
            "max by (instance) (rollout_exporter_index_writable)",
            "max by (instance, version) (rollout_exporter_build_info)",
        ),
        [
            passage("instance", "exporter"),
            state("Value #A", "up", one=_YES, zero=_NO).wide(55),
            state("Value #B", "ready", one=_YES, zero=reading).wide(80),
            state("Value #C", "index writable", one=_YES, zero=_NO).wide(125),
            text("version").wide(80),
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
            passage("path"),
            seconds("Value #A", "last good scan").wide(130),
            whole("Value #B", "pending").wide(85),
            _red_above_zero(whole("Value #C", "unreadable")).wide(105),
            _red_above_zero(whole("Value #D", "bad rows")).wide(95),
            seconds("Value #E", "mean read").wide(105),
            text("instance", "exporter").wide(140),
        ],
        transforms=[MERGE, sort_by("path")],
        empty="No exporter is answering.",
    )
