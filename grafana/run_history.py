"""The folded rows of Run. They read the API, which has every step where Prometheus has the last."""

from grafana.parts import Json, links
from grafana.parts.columns import flag, number, passage, severity, share, text, whole
from grafana.parts.layout import Folded, Line
from grafana.parts.panels import ENDING_COLOURS, STATISTIC_COLOURS, table, trend
from grafana.parts.queries import api
from grafana.parts.transforms import keep_fields, keep_rows, pivot, sort_by

_CLICKED_STEP = links.cell_number("step")
_ABNORMAL = ("abnormal endings", "abnormal_ratio", "percentunit")
_REWARD = ("reward", "reward_mean", "none")
_TURNS = ("turns", "turns_mean", "short")
_UNSCORED = ("unscored", "unscored_ratio", "percentunit")
_LENGTH = ("response length", "length_mean", "short")


def history_rows() -> list[Folded]:
    by_dataset = [_by_dataset(*measure) for measure in (_ABNORMAL, _REWARD, _UNSCORED)]
    by_run = [_by_run(*measure) for measure in (_REWARD, _ABNORMAL, _TURNS, _LENGTH)]
    whole_run = [
        Line(7, [_shifts()]),
        Line(9, [_endings("stop_reason"), _endings("status")]),
        Line(8, _statistics()),
    ]
    return [
        Folded("What changed in the text (needs the Infinity plugin)", [Line(10, [_changes()])]),
        Folded("Datasets by step (needs the Infinity plugin)", [Line(9, by_dataset)]),
        Folded(
            "Comparison with other runs (needs the Infinity plugin)",
            [Line(8, by_run[:2]), Line(8, by_run[2:])],
        ),
        Folded("Whole run (needs the Infinity plugin)", whole_run),
    ]


def _by_dataset(subject: str, key: str, unit: str) -> Json:
    return trend(
        f"By dataset: {subject}",
        "A line for each dataset, over the last 500 steps. A click opens that dataset's samples.",
        api("datasets", [whole("step"), text("dataset"), number(key)], {"last": "500"}),
        pivot("step", "dataset", key, gaps="null"),
        unit=unit,
        link=links.to_step(_CLICKED_STEP, dataset=links.SERIES_NAME),
        from_zero=key != "reward_mean",
        distinct_colours=True,
    )


def _by_run(subject: str, key: str, unit: str) -> Json:
    here = {name: links.variable(name) for name in ("split", "instance")}
    return trend(
        f"By run: {subject}",
        "This run and those chosen under Compare with, over all their steps. A click opens that "
        "run's step.",
        api("compare?${compare:customqueryparam:run}", [whole("step"), text("run"), number(key)]),
        pivot("step", "run", key, gaps="null"),
        unit=unit,
        link=links.to_step(_CLICKED_STEP, run=links.SERIES_NAME, **here),
        from_zero=key != "reward_mean",
        distinct_colours=True,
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


def _shifts() -> Json:
    to_samples = links.to_selection(links.cell_number("detected_step"), "Open these samples")
    columns = [
        severity(),
        passage("summary", "what happened"),
        whole("incident").wide(90),
        whole("detected_step", "open step").wide(110).linked(to_samples),
        *links.selection_columns(),
    ]
    return table(
        "Whole run: shifts",
        "Every shift of this split, newest first. Shifts of one event share an incident number.",
        api("shifts", columns),
        columns,
        transforms=[sort_by("detected_step", descending=True)],
        empty="No shift has been found in this split.",
    )


def _endings(signal: str) -> Json:
    label = signal.removeprefix("stop_")
    return trend(
        f"Whole run: {signal.replace('_', ' ')}",
        f"Each {label}'s share of every step in the exporter's index, under its exact name.",
        api("ratios", [whole("step"), text("name"), number("ratio")], {"signal": signal}),
        pivot("step", "name", "ratio", gaps="zero"),
        unit="percentunit",
        link=links.to_step(_CLICKED_STEP, **{label: links.SERIES_NAME}),
        colours=ENDING_COLOURS,
    )


def _statistics() -> list[Json]:
    def chart(subject: str, sources: dict[str, str], *, from_zero: bool = True) -> Json:
        lines = [number(name).read_from(source) for name, source in sources.items()]
        return trend(
            f"Whole run: {subject}",
            f"The {subject} of every step that no resume has superseded.",
            api("steps", [whole("step"), flag("superseded"), *lines]),
            [keep_rows("superseded", "equal", value=False), keep_fields("step", *sources)],
            unit="short",
            link=links.to_step(_CLICKED_STEP),
            colours=STATISTIC_COLOURS,
            from_zero=from_zero,
        )

    statistics = ("min", "mean", "max", "p50", "p90", "p95", "p99")
    return [
        chart("reward", {"mean": "reward_mean"}, from_zero=False),
        chart("turns", {name: f"turns.{name}" for name in statistics}),
        chart("response length", {name: f"response_tokens.{name}" for name in statistics}),
    ]
