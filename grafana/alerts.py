"""The table of firing alerts, shown for all runs and for one."""

from grafana.parts import Json, links
from grafana.parts.columns import COLOURED_TEXT, ending, text, value_mappings
from grafana.parts.panels import table
from grafana.parts.queries import promql
from grafana.parts.transforms import sort_by

FIRING = 'alertname=~"Rollout.+", alertstate="firing"'
_SEVERITY_COLOURS = {"critical": {"color": "red"}, "warning": {"color": "orange"}}


def firing_alerts(*matchers: str) -> Json:
    run = links.to_run(**{name: links.cell(name) for name in ("run", "split", "instance")})
    selector = ", ".join((FIRING, *matchers))
    return table(
        "Firing alerts",
        "What the rules in Prometheus report now, whether or not Alertmanager has silenced it.",
        promql(
            f"count by (severity, alertname, instance, run, split, name) (ALERTS{{{selector}}})"
        ),
        [
            text("severity").styled(
                COLOURED_TEXT | {"mappings": value_mappings(_SEVERITY_COLOURS)}
            ),
            text("alertname", "alert").wide(240),
            text("run").linked(run),
            text("split"),
            ending("name", "about"),
            text("instance", "exporter"),
        ],
        transforms=[sort_by("severity")],
        empty="No alert is firing, or the rules are not loaded.",
    )
