"""The folded rows of Run. They read the API, which has every step where Prometheus has the last."""

from grafana.parts import Json, links
from grafana.parts.columns import flag, number, passage, severity, share, text, whole
from grafana.parts.layout import Folded, Line
from grafana.parts.panels import table, trend
from grafana.parts.queries import api
from grafana.parts.transforms import keep_rows, pivot, sort_by
from grafana.parts.variables import MEASURES

_CLICKED_STEP = links.cell_number("step")
_MEASURES = [number(key) for key in MEASURES.values()]


def history_rows() -> list[Folded]:
    """The phrases have a row of their own, since they are the one costly query."""
    whole_run = [
        Line(6, [_by_dataset(), _by_run()]),
        Line(6, [_incidents(), _notes()], widths=[15, 9]),
    ]
    return [
        Folded("Whole run: datasets, runs, incidents and notes (needs Infinity)", whole_run),
        Folded("What changed in the text (needs Infinity)", [Line(6, [_changes()])]),
    ]


def _by_measure(by: str, description: str, route: str, given: dict[str, str], link: Json) -> Json:
    return trend(
        f"By {by}: ${{measure:text}}",
        description,
        api(route, [whole("step"), text(by), *_MEASURES], given),
        pivot("step", by, "${measure}", gaps="null"),
        unit="short",
        link=link,
        from_zero=False,
        distinct_colours=True,
    )


def _by_dataset() -> Json:
    return _by_measure(
        "dataset",
        "What is chosen under Measure, over the last 500 steps. A click opens that dataset's "
        "samples.",
        "datasets",
        {"last": "500"},
        links.to_step(_CLICKED_STEP, dataset=links.SERIES_NAME),
    )


def _by_run() -> Json:
    here = {name: links.variable(name) for name in ("split", "instance")}
    return _by_measure(
        "run",
        "What is chosen under Measure, over all the steps of this run and of those under Compare "
        "with. A click opens that run's step.",
        "compare?${compare:customqueryparam:run}",
        {},
        links.to_step(_CLICKED_STEP, run=links.SERIES_NAME, **here),
    )


def _changes() -> Json:
    columns = [
        passage("phrase").linked(links.to_address_in("url", "Show its samples")),
        text("in").wide(120),
        share("baseline_rate", "before").wide(80),
        share("rate", "now").wide(80),
        number("advantage", decimals=2).wide(105),
        flag("rewarded").wide(95),
        whole("first_step", "since step").wide(105),
        passage("example").linked(links.to_address_in("example_url", "Open this sample")),
        text("url").hidden(),
        text("example_url").hidden(),
    ]
    return table(
        "Phrases",
        "The phrases that became more or less common in the latest ten steps, against the earlier "
        "ones. The advantage is how much more their samples earn than their siblings. In a large "
        "run the numbers are estimates, from whole groups drawn at random.",
        api("changes", columns),
        columns,
        empty="No phrase changed by more than chance.",
    )


def _incidents() -> Json:
    to_samples = links.to_selection(links.cell_number("detected_step"), "Open these samples")
    columns = [
        severity(),
        passage("summary", "what happened"),
        whole("detected_step", "open step").wide(110).linked(to_samples),
        *links.selection_columns(),
    ]
    return table(
        "All incidents",
        "Every incident of this split, newest first, with those that have ended.",
        api("shifts", [*columns, flag("leads")]),
        columns,
        transforms=[
            keep_rows("leads", "equal", value=True),
            sort_by("detected_step", descending=True),
        ],
        empty="No shift has been found in this split.",
    )


def _notes() -> Json:
    columns = [whole("step").wide(80).linked(links.to_step(_CLICKED_STEP)), passage("text", "note")]
    return table(
        "Notes",
        "What people have written on the exporter's page. The charts above mark their steps.",
        api("notes", columns),
        columns,
        transforms=[sort_by("step", descending=True)],
        empty="No notes.",
    )
