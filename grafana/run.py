"""Run: what changed, and at which step?"""

from grafana.alerts import firing_alerts
from grafana.parts import Json, links
from grafana.parts.columns import Column, ending, flag, number, seconds, state, text, whole
from grafana.parts.layout import Folded, Line, dashboard
from grafana.parts.panels import ENDING_COLOURS, fixed_colours, stat, table, trend
from grafana.parts.queries import THIS_RUN, THIS_SPLIT, api, labelled, promql
from grafana.parts.transforms import (
    MERGE,
    convert,
    keep_fields,
    keep_rows,
    pivot,
    range_by,
    sort_by,
)
from grafana.parts.variables import ONE_RUN

_QUANTILES = {"p50": "0.5", "p90": "0.9", "p95": "0.95", "p99": "0.99"}
_STATISTIC_COLOURS = fixed_colours(
    {
        "min": "#8b929e",
        "p50": "#4c8dd9",
        "mean": "#3fb0d4",
        "p90": "#8a7bea",
        "p95": "#c75fd1",
        "p99": "#e05a9c",
        "max": "#a89f91",
    }
)
_CLICKED_STEP = links.cell_number("step")
_SHIFT_VALUES = "Baseline and current are shares from 0 to 1, or numbers of turns."


def build() -> Json:
    return dashboard(
        "rollout-run",
        "Run",
        "One run by training step. A click on a point opens that step.",
        variables=ONE_RUN,
        links=[links.to_runs(), links.to_page("run")],
        refresh="30s",
        lines=[
            Line(3, _progress()),
            Line(6, [_recent_shifts(), firing_alerts(THIS_RUN)], widths=[13, 11]),
            Line(10, _stop_reasons(), widths=[14, 10]),
            Line(9, [_statuses(), _turns()]),
            Line(8, [_response_length(), _reward(), _flat_groups()]),
            Line(7, [_recorded(), _samples(), _attempts()]),
        ],
        folded=Folded(
            "Whole run (needs the Infinity plugin)",
            [
                Line(9, [_all_ratios("stop_reason"), _all_ratios("status")]),
                Line(8, _all_statistics()),
                Line(7, [_all_shifts()]),
            ],
        ),
    )


def _of_split(metric: str, *matchers: str) -> str:
    return f"{metric}{{{', '.join((THIS_SPLIT, *matchers))}}}"


def _progress() -> list[Json]:
    def figure(title: str, description: str, expression: str, shown: Column) -> Json:
        return stat(title, description, promql(f"max({expression})"), shown)

    return [
        figure(
            "Step",
            "The highest step that no resume has superseded. A click opens it.",
            _of_split("rollout_current_step"),
            whole("step").linked(links.to_step("${__value.numeric}")),
        ),
        figure(
            "Since last dump",
            "The time since the trainer last wrote to this split.",
            f"time() - {_of_split('rollout_last_dump_timestamp_seconds')}",
            seconds("age"),
        ),
        figure(
            "Recent pace",
            "The median time between dumps over the last three steps.",
            _of_split("rollout_recent_step_duration_seconds"),
            seconds("pace"),
        ),
        figure(
            "Usual pace",
            "The time between dumps that the stall and slowdown alerts compare with.",
            _of_split("rollout_usual_step_duration_seconds"),
            seconds("pace"),
        ),
    ]


def _by_step(
    title: str, description: str, expression: str, label: str, unit: str, *, from_zero: bool = True
) -> Json:
    """A line for each value of `label`. Reasons and statuses carry their name into the link."""
    is_ending = label in ("reason", "status")
    # Left with no step field, the panel would show an error about that instead of an empty plot.
    placeholder = labelled(labelled("vector(NaN)", "step", "0"), label, "no data")
    return trend(
        title,
        description,
        promql(f"max by (step, {label}) ({expression}) or on () {placeholder}"),
        pivot("step", label, "Value", gaps="zero" if is_ending else "null"),
        unit=unit,
        link=links.to_step(_CLICKED_STEP, **({label: links.SERIES_NAME} if is_ending else {})),
        colours=ENDING_COLOURS if is_ending else _STATISTIC_COLOURS if label == "statistic" else (),
        from_zero=from_zero,
    )


def _statistics(**expressions: str) -> str:
    """One query for them all, since Grafana skips the pivot when a panel has two."""
    return " or ".join(labelled(value, "statistic", name) for name, value in expressions.items())


def _quantiles(metric: str) -> dict[str, str]:
    return {name: _of_split(metric, f'quantile="{value}"') for name, value in _QUANTILES.items()}


def _stop_reasons() -> list[Json]:
    return [
        _by_step(
            "Stop reasons",
            "Each reason's share of the step's samples; unknown means that none was recorded. "
            "A click opens the samples behind a point.",
            _of_split("rollout_step_stop_reason_ratio"),
            "reason",
            "percentunit",
        ),
        _by_step(
            "Stop reason counts",
            "The number of samples that ended for each reason.",
            _of_split("rollout_step_stop_reason_total"),
            "reason",
            "short",
        ),
    ]


def _statuses() -> Json:
    return _by_step(
        "Statuses",
        "The trainer's own verdict on each sample, as a share of the step.",
        _of_split("rollout_step_status_ratio"),
        "status",
        "percentunit",
    )


def _turns() -> Json:
    others = {name: _of_split(f"rollout_step_turns_{name}") for name in ("min", "mean", "max")}
    return _by_step(
        "Turns",
        "Turns per sample. A sample with no count is taken as 1: if the lines lie flat at 1, "
        "look at Recorded.",
        _statistics(**_quantiles("rollout_step_turns"), **others),
        "statistic",
        "short",
    )


def _response_length() -> Json:
    metric = "rollout_step_response_tokens"
    mean = f"{_of_split(f'{metric}_sum')} / ({_of_split(f'{metric}_count')} > 0)"
    expression = _statistics(**_quantiles(metric), mean=mean)
    return _by_step("Response length", "Tokens per response.", expression, "statistic", "short")


def _reward() -> Json:
    return _by_step(
        "Reward",
        "The mean over the samples that were scored.",
        _statistics(mean=_of_split("rollout_step_reward_mean")),
        "statistic",
        "none",
        from_zero=False,
    )


def _flat_groups() -> Json:
    return _by_step(
        "Flat groups",
        "The share of groups whose rewards are all equal, so that no episode stands out.",
        labelled(_of_split("rollout_step_flat_group_ratio"), "series", "flat"),
        "series",
        "percentunit",
    )


def _recorded() -> Json:
    return _by_step(
        "Recorded",
        "The share of samples that recorded each field. At 0%, the other panels know nothing "
        "about that field.",
        _of_split("rollout_step_recorded_ratio"),
        "field",
        "percentunit",
    )


def _samples() -> Json:
    return _by_step(
        "Samples",
        "Samples in each step's dump. The newest step may still be growing.",
        labelled(_of_split("rollout_step_samples"), "series", "samples"),
        "series",
        "short",
    )


def _attempts() -> Json:
    return table(
        "Resumes",
        "The plotted steps by attempt. Each attempt after the first began with a resume from a "
        "checkpoint.",
        promql(f"max by (step) ({_of_split('rollout_step_attempt')})"),
        [
            whole("Value", "attempt"),
            whole("step (min)", "from step").linked(links.to_step(links.cell_number("step (min)"))),
            whole("step (max)", "to step"),
        ],
        transforms=[
            convert("step", "number"),
            range_by("Value", "step"),
            sort_by("Value", descending=True),
        ],
        empty="No steps.",
    )


def _shift_columns(baseline: str, current: str, **filters: str) -> list[Column]:
    detected = links.to_step(links.cell_number("detected_step"), **filters)
    return [
        text("signal"),
        ending("name"),
        text("direction"),
        number(baseline, "baseline"),
        number(current, "current"),
        whole("start_step", "since"),
        whole("detected_step", "detected").linked(detected),
    ]


def _recent_shifts() -> Json:
    by_shift = "max by (signal, name, direction, start_step, detected_step)"

    def level(which: str) -> str:
        ratio, turns = (_of_split(f"rollout_shift_{which}_{unit}") for unit in ("ratio", "turns"))
        return (
            f"{by_shift} (last_over_time({ratio}[$__range]) or last_over_time({turns}[$__range]))"
        )

    # The link filters by reason or by status, so the name is copied to the matching label.
    baseline = f'label_join({level("baseline")}, "filter", "=", "signal", "name")'
    for label, signal in (("reason", "stop_reason"), ("status", "status")):
        baseline = f'label_replace({baseline}, "{label}", "$1", "filter", "{signal}=(.*)")'
    filters = {label: links.cell(label) for label in ("reason", "status")}
    active = {"text": "active", "color": "red"}
    return table(
        "Shifts",
        f"Shifts that were active within the time range, newest first. {_SHIFT_VALUES}",
        promql(baseline, level("current"), f"{by_shift} ({_of_split('rollout_shift_active')})"),
        [
            state("Value #C", "state", one=active, zero={"text": "ended"}, missing="ended"),
            *_shift_columns("Value #A", "Value #B", **filters),
            *(text(label).hidden() for label in filters),
        ],
        transforms=[
            MERGE,
            convert("start_step", "number"),
            convert("detected_step", "number"),
            sort_by("detected_step", descending=True),
        ],
        empty="No shift in this time range.",
    )


def _all_ratios(signal: str) -> Json:
    label = signal.removeprefix("stop_")
    return trend(
        f"Whole run: {signal.replace('_', ' ')}",
        f"Each {label}'s share of every step in the exporter's index, under its exact name.",
        api("ratios", [whole("step"), text("name"), number("ratio")], signal=signal),
        pivot("step", "name", "ratio", gaps="zero"),
        unit="percentunit",
        link=links.to_step(_CLICKED_STEP, **{label: links.SERIES_NAME}),
        colours=ENDING_COLOURS,
    )


def _all_statistics() -> list[Json]:
    def chart(subject: str, sources: dict[str, str], *, from_zero: bool = True) -> Json:
        lines = [number(name).read_from(source) for name, source in sources.items()]
        return trend(
            f"Whole run: {subject}",
            f"The {subject} of every step that no resume has superseded.",
            api("steps", [whole("step"), flag("superseded"), *lines]),
            [keep_rows("superseded", "equal", value=False), keep_fields("step", *sources)],
            unit="short",
            link=links.to_step(_CLICKED_STEP),
            colours=_STATISTIC_COLOURS,
            from_zero=from_zero,
        )

    statistics = ("min", "mean", "max", *_QUANTILES)
    return [
        chart("turns", {name: f"turns.{name}" for name in statistics}),
        chart("response length", {name: f"response_tokens.{name}" for name in statistics}),
        chart("reward", {"mean": "reward_mean"}, from_zero=False),
    ]


def _all_shifts() -> Json:
    columns = [*_shift_columns("baseline", "current"), whole("end_step", "ended"), text("outcome")]
    return table(
        "Whole run: shifts",
        f"Every shift, including those from before the exporter started. {_SHIFT_VALUES}",
        api("shifts", columns),
        columns,
        transforms=[sort_by("detected_step", descending=True)],
        empty="No shift in this run.",
    )
