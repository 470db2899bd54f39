"""The exporter's verdict, which Runs shows for all runs and Run for one."""

from grafana.parts import Json, links
from grafana.parts.columns import LEVEL_COLOURS, passage, severity, text
from grafana.parts.panels import table
from grafana.parts.queries import labelled, promql
from grafana.parts.transforms import sort_by


def verdicts(series: str, word: str = "state") -> str:
    """Adds the label that `columns.verdict` reads, made of the label `word` and the severity."""
    return f'label_join({series}, "verdict", " ", "{word}", "severity")'


def ranked(series: str) -> str:
    """The same series with values that sort the worst severity first."""
    ranks = (
        labelled(f"vector({rank})", "severity", level) for rank, level in enumerate(LEVEL_COLOURS)
    )
    return f"0 * ({series}) + on (severity) group_left () ({' or '.join(ranks)})"


def findings(matchers: str) -> str:
    """The findings with their sentences. One that is over is shown as info, as on the pages."""
    series = (
        f'label_replace(rollout_finding{{{matchers}}}, "severity", "info", "state", "recovered")'
    )
    # For five minutes after Prometheus restarts, a finding also has the sentence it had before.
    newest = "topk by (instance, key) (1, timestamp(rollout_finding_info))"
    return f"{series} * on (instance, key) group_left (summary, link) {newest}"


def findings_table(
    title: str, description: str, series: str, *, empty: str, with_run: bool
) -> Json:
    """Each row opens the samples that the exporter's own link for that finding opens."""
    series = f'label_replace({series}, "step", "$1", "link", ".*[?&]step=([0-9]+).*")'
    for name in links.FILTERS:
        found = f"(?:.*[?&]{name}=([^&]*))?.*"
        series = f'label_replace({series}, "to_{name}", "var-{name}=$1", "link", "{found}")'
    parts = ", ".join(f'"to_{name}"' for name in links.FILTERS)
    series = f'label_join({series}, "filters", "&", {parts})'

    by = "severity, instance, run, split, role, summary, step, filters"
    run = {name: links.cell(name) for name in ("run", "split", "instance")}
    to_samples = links.to_encoded_selection(links.cell("step"), "filters", **run)
    run_column = passage("run").wide(240).linked(links.to_run(**run))
    return table(
        title,
        description,
        promql(f"max by ({by}) ({ranked(series)})"),
        [
            severity(),
            run_column if with_run else text("run").hidden(),
            passage("summary", "what happened"),
            text("step", "open step").wide(110).linked(to_samples),
            *(text(name).hidden() for name in ("split", "instance", "filters")),
        ],
        transforms=[sort_by("role", descending=True), sort_by("run"), sort_by("Value")],
        empty=empty,
    )
