"""The kinds of panel that the dashboards use."""

import json
from collections.abc import Sequence

from exporter.colours import KNOWN_COLOURS
from grafana.parts import Json, links
from grafana.parts.columns import CELL_STYLE, Column, override, text, value_mappings, whole
from grafana.parts.transforms import constant, convert, keep_fields, keep_rows, pivot, sort_by

# Without a version, Grafana takes a panel for an old one and migrates the scatter's options away.
_PLUGIN_VERSION = "13.2.3"
_LEGEND = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}
_COLOUR_BY_NAME = {"mode": "palette-classic-by-name"}
_COLOUR_BY_PLACE = {"mode": "palette-classic"}
_OTHER_REASON_COLOUR = "#4c8dd9"
# A wrapped cell otherwise drops leading spaces, and centres short text in a tall row.
_VERBATIM = {"whiteSpace": "pre-wrap", "alignItems": "flex-start"}
# Unlike a table, a chart takes this option as a whole.
_NOT_IN_CHART = {"custom.hideFrom": {"viz": True, "legend": True, "tooltip": True}}

SHIFT_MARK, NOTE_MARK = "shift begins", "has a note"
"""A series of such a name is drawn as a band across a trend, since trends take no annotations."""
_MARK_COLOURS = {SHIFT_MARK: "#a0a6b1", NOTE_MARK: "#3b82d6"}
_MARK_STYLE: Json = {
    "links": [links.to_step(links.cell_number("step")) | {"oneClick": True}],
    "unit": "bool_yes_no",
    "min": 0,
    "max": 1,
    "custom.axisPlacement": "hidden",
    "custom.drawStyle": "bars",
    "custom.fillOpacity": 35,
    "custom.lineWidth": 0,
    "custom.showPoints": "never",
}


def fixed_colours(colours: dict[str, str]) -> list[Json]:
    return [
        override(name, {"color": {"mode": "fixed", "fixedColor": colour}})
        for name, colour in colours.items()
    ]


ENDING_COLOURS = fixed_colours(KNOWN_COLOURS)
STATISTIC_COLOURS = fixed_colours(
    {
        **dict.fromkeys(("mean", "mean characters", "share", "samples"), "#3fb0d4"),
        **dict.fromkeys(("min", "max", "not recorded"), "#6e7582"),
        "p50": "#4c8dd9",
        "p90": "#8a7bea",
        "p95": "#c75fd1",
        "p99": "#e05a9c",
    }
)


def stat(title: str, description: str, targets: list[Json], value: Column) -> Json:
    defaults = {
        key: setting
        for key, setting in value.style.items()
        if key in ("unit", "decimals", "noValue", "mappings", "links")
    }
    options = {
        "reduceOptions": {"calcs": ["lastNotNull"], "values": False, "fields": f"/^{value.name}$/"},
        "colorMode": "value" if "mappings" in defaults else "none",
        "graphMode": "none",
        "textMode": "value",
    }
    return _panel("stat", title, description, targets, [], defaults, [], options)


def table(
    title: str,
    description: str,
    targets: list[Json],
    columns: Sequence[Column],
    *,
    empty: str,
    transforms: Sequence[Json] = (),
) -> Json:
    custom = {"align": "left", "cellOptions": {"type": "auto"}, "minWidth": 80}
    if any("custom.styleField" in column.style for column in columns):
        transforms = [*transforms, *constant(CELL_STYLE, json.dumps(_VERBATIM))]
        columns = [*columns, text(CELL_STYLE).hidden()]
    return _panel(
        "table",
        title,
        description,
        targets,
        [*transforms, keep_fields(*(column.name for column in columns))],
        {"unit": "string", "noValue": empty, "custom": custom},
        [override(column.name, column.style) for column in columns],
        {"showHeader": True, "cellHeight": "sm"},
    )


def trend(
    title: str,
    description: str,
    targets: list[Json],
    transforms: Sequence[Json],
    *,
    unit: str,
    x: str = "step",
    link: Json | None = None,
    colours: Sequence[Json] = (),
    from_zero: bool = True,
    has_marks: bool = False,
    distinct_colours: bool = False,
) -> Json:
    """Lines over a numeric field. A step label is text, which would sort as 1, 10, 100, 11."""
    # Defaults reach the x field too, so what suits only the lines is set on every field but x.
    lines: Json = {"min": 0} if from_zero else {}
    if unit == "percentunit":
        # A share that is always 0 would otherwise get an axis up to 10,000%.
        lines["custom.axisSoftMax"] = 0.1
    if link:
        lines["links"] = [link | {"oneClick": True}]
    # Steps are on nearly every x axis, and a label takes a quarter of a small chart's height.
    label = {} if x == "step" else {"custom.axisLabel": x}
    overrides = [override(x, {"unit": "none", "decimals": 0} | label)]
    if lines:
        overrides.append(override(f"/^(?!({x}|{SHIFT_MARK}|{NOTE_MARK})$).*/", lines, "byRegexp"))
    if has_marks:
        overrides.append(override(f"/^({SHIFT_MARK}|{NOTE_MARK})$/", _MARK_STYLE, "byRegexp"))
        overrides += fixed_colours(_MARK_COLOURS)
    custom = {"drawStyle": "line", "lineWidth": 1, "showPoints": "always", "pointSize": 3}
    return _panel(
        "trend",
        title,
        description,
        targets,
        [*transforms, convert(x, "number"), sort_by(x)],
        {
            "unit": unit,
            "color": _COLOUR_BY_PLACE if distinct_colours else _COLOUR_BY_NAME,
            "custom": custom,
        },
        [*overrides, *colours],
        {"xField": x, "legend": _LEGEND, "tooltip": {"mode": "multi", "sort": "desc"}},
    )


def shares_by_run(title: str, description: str, targets: list[Json], by: str, link: Json) -> Json:
    """One bar for each run, divided by the label `by`."""
    return _panel(
        "barchart",
        title,
        description,
        targets,
        [*pivot("run", by, "Value", gaps="zero"), sort_by("run")],
        {
            "unit": "percentunit",
            "min": 0,
            "max": 1,
            "color": _COLOUR_BY_NAME,
            "noValue": "No run has a settled step in this split.",
            "links": [link | {"oneClick": True}],
            "custom": {"fillOpacity": 90, "lineWidth": 0},
        },
        [override("run", {"unit": "string"}), *ENDING_COLOURS],
        {
            "xField": "run",
            "orientation": "horizontal",
            "stacking": "normal",
            "showValue": "auto",
            "legend": _LEGEND,
            "tooltip": {"mode": "multi", "sort": "desc", "hideZeros": True},
        },
    )


# The scatter takes its colours only from a numeric field: the reason's place among the known ones.
REASON_COLOUR = text("colour").read_from("stop_reason")


def scatter(
    title: str, description: str, targets: list[Json], x: Column, y: Column, *rest: Column
) -> Json:
    """One point a row, coloured by REASON_COLOUR, which `targets` must ask for."""
    colours = {
        str(place): {"text": reason, "color": colour}
        for place, (reason, colour) in enumerate(KNOWN_COLOURS.items())
    }
    mappings = value_mappings(colours, {"text": "another reason", "color": _OTHER_REASON_COLOUR})
    colour = whole(REASON_COLOUR.name).styled({"mappings": mappings})
    axes = {"x": x, "y": y, "color": colour}
    return _panel(
        "xychart",
        title,
        description,
        targets,
        [
            # The chart would draw a missing value at zero.
            keep_rows(x.name, "isNotNull"),
            keep_rows(y.name, "isNotNull"),
            convert(colour.name, "enum", enumConfig={"text": list(KNOWN_COLOURS)}),
            convert(colour.name, "number"),
        ],
        {"unit": "none", "custom": {"show": "points", "pointSize": {"fixed": 8}}},
        [override(column.name, _in_chart(column.style)) for column in (*axes.values(), *rest)],
        {
            "mapping": "auto",
            "series": [
                {
                    axis: {"matcher": {"id": "byName", "options": column.name}}
                    for axis, column in axes.items()
                }
            ],
            "legend": _LEGEND | {"showLegend": False},
            "tooltip": {"mode": "single", "sort": "none"},
        },
    )


def _in_chart(style: Json) -> Json:
    kept = {key: value for key, value in style.items() if key != "custom.hideFrom.viz"}
    return kept if kept == style else kept | _NOT_IN_CHART


def _panel(
    kind: str,
    title: str,
    description: str,
    targets: list[Json],
    transforms: list[Json],
    defaults: Json,
    overrides: list[Json],
    options: Json,
) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": description,
        "pluginVersion": _PLUGIN_VERSION,
        "datasource": targets[0]["datasource"],
        "targets": targets,
        "transformations": transforms,
        "fieldConfig": {"defaults": defaults, "overrides": overrides},
        "options": options,
    }
