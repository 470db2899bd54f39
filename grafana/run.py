"""Run: what changed, and at which step?"""

from grafana.findings import findings, findings_table, ranked, verdicts
from grafana.parts import Json, links
from grafana.parts.columns import (
    LEVEL_COLOURS,
    Column,
    ending,
    number,
    seconds,
    share,
    text,
    verdict,
    whole,
)
from grafana.parts.layout import Line, dashboard
from grafana.parts.panels import (
    ENDING_COLOURS,
    NOTE_MARK,
    SHIFT_MARK,
    STATISTIC_COLOURS,
    stat,
    table,
    trend,
)
from grafana.parts.queries import THIS_RUN, THIS_SPLIT, labelled, promql
from grafana.parts.transforms import MERGE, convert, pivot, range_by, sort_by
from grafana.parts.variables import MEASURE, ONE_RUN, OTHER_RUNS, SIGNAL
from grafana.run_history import history_rows

_QUANTILES = {"p50": "0.5", "p90": "0.9", "p95": "0.95", "p99": "0.99"}
_CLICKED_STEP = links.cell_number("step")
_FILTERS_OF_SIGNAL = {
    "unscored": {"scored": "false"},
    "flat_groups": {"flat": "true"},
    "reward": {"sort": "reward"},
    "turns": {"sort": "-turns"},
    "length": {"sort": "-response_length"},
}


def build() -> Json:
    return dashboard(
        "rollout-run",
        "Run",
        "One run by training step. A click on a point opens that step.",
        variables=[*ONE_RUN, SIGNAL, MEASURE, OTHER_RUNS],
        links=[links.to_runs(), links.to_page("run")],
        refresh="30s",
        lines=[
            Line(3, _progress(), widths=[4, 5, 5, 5, 5]),
            Line(6, [_findings()]),
            Line(7, [_reward(), _stop_reasons(), _signals_with_findings()]),
            Line(6, [_datasets(), _attempts()], widths=[19, 5]),
            Line(6, [_chosen_signal(), _statuses(), _unscored(), _flat_groups()]),
            Line(6, [_turns(), _response_length(), _recorded(), _samples()], widths=[7, 7, 6, 4]),
        ],
        folded=history_rows(),
    )


def _of_split(metric: str, *matchers: str) -> str:
    return f"{metric}{{{', '.join((THIS_SPLIT, *matchers))}}}"


def _progress() -> list[Json]:
    def figure(title: str, description: str, expression: str, shown: Column) -> Json:
        return stat(title, description, promql(f"max({expression})"), shown)

    return [
        stat(
            "State",
            "The exporter's verdict on this split. Only active is green.",
            promql(f"max by (verdict) ({verdicts(_of_split('rollout_run_state'))})"),
            verdict("verdict", "state"),
        ),
        figure(
            "Step",
            "The highest step that no resume has superseded. A click opens it.",
            _of_split("rollout_current_step"),
            whole("Value").linked(links.to_step("${__value.numeric}")),
        ),
        figure(
            "Since last dump",
            "The time since the trainer last wrote to this split.",
            f"time() - {_of_split('rollout_last_dump_timestamp_seconds')}",
            seconds("Value"),
        ),
        figure(
            "Recent pace",
            "The median time between dumps over the last three steps.",
            _of_split("rollout_recent_step_duration_seconds"),
            seconds("Value"),
        ),
        figure(
            "Usual pace",
            "The time between dumps that the stall and slowdown alerts compare with.",
            _of_split("rollout_usual_step_duration_seconds"),
            seconds("Value"),
        ),
    ]


def _findings() -> Json:
    return findings_table(
        "What is happening",
        "One row for each incident of train and eval, and for whatever else the exporter has to "
        "say about this run. A click on the step opens the samples behind it.",
        findings(f'{THIS_RUN}, role!="follower"'),
        empty="Nothing is reported. State says whether the run is being judged.",
        with_run=False,
    )


def _by_step(
    title: str,
    description: str,
    expression: str,
    label: str,
    unit: str,
    signal: str = "",
    sort: str = "",
    empty: str = "not recorded",
) -> Json:
    """A line for each value of `label`, and bands at the notes and the shifts of `signal`."""
    is_ending = label in ("reason", "status")
    filters = {label: links.SERIES_NAME} if is_ending else _FILTERS_OF_SIGNAL.get(signal, {})
    filters = {"sort": sort} if sort else filters
    if signal:
        shifts = _of_split("rollout_finding", f'signal="{signal}"', 'kind!=""', 'severity!="info"')
        starts = (
            f'label_replace(last_over_time({shifts}[$__range]), "step", "$1", "start_step", "(.*)")'
        )
        for name, steps in ((SHIFT_MARK, starts), (NOTE_MARK, _of_split("rollout_note"))):
            plotted = f"group by (step) ({steps}) and on (step) {_of_split('rollout_step_samples')}"
            expression = f"({expression}) or {labelled(plotted, label, name)}"
    # Left with no step field, the panel would show an error about that instead of an empty plot.
    placeholder = labelled(labelled("vector(NaN)", "step", "0"), label, empty)
    return trend(
        title,
        description,
        promql(f"max by (step, {label}) ({expression}) or on () {placeholder}"),
        pivot("step", label, "Value", gaps="null"),
        unit=unit,
        link=links.to_step(_CLICKED_STEP, **filters),
        colours=ENDING_COLOURS if is_ending else STATISTIC_COLOURS,
        from_zero=signal != "reward" and not sort,
        has_marks=bool(signal),
    )


def _statistics(**expressions: str) -> str:
    """One query for them all, since Grafana skips the pivot when a panel has two."""
    return " or ".join(labelled(value, "statistic", name) for name, value in expressions.items())


def _quantiles(metric: str) -> dict[str, str]:
    return {name: _of_split(metric, f'quantile="{value}"') for name, value in _QUANTILES.items()}


def _stop_reasons() -> Json:
    return _by_step(
        "Stop reasons",
        "Each reason's share of the step's samples; unknown means that none was recorded. "
        "A click opens the samples behind a point.",
        _of_split("rollout_step_stop_reason_ratio"),
        "reason",
        "percentunit",
        "stop_reason",
    )


def _statuses() -> Json:
    return _by_step(
        "Statuses",
        "The trainer's own verdict on each sample, as a share of the step.",
        _of_split("rollout_step_status_ratio"),
        "status",
        "percentunit",
        "status",
    )


def _reward() -> Json:
    mean = _statistics(mean=_of_split("rollout_step_reward_mean"))
    description = "The mean over the samples that were scored."
    return _by_step("Reward", description, mean, "statistic", "none", "reward")


def _signals_with_findings() -> Json:
    found = _of_split("rollout_finding", 'severity!="info"')
    means = _of_split("rollout_step_signal_mean")
    return _by_step(
        "Signals that moved",
        "Each signal that has had a finding in the time range: a flag's share, or a number's mean. "
        "A click opens the step with the highest values first.",
        f"{means} and on (signal) last_over_time({found}[$__range])",
        "signal",
        "short",
        sort=f"-{links.SERIES_NAME}",
        empty="none has moved",
    )


def _chosen_signal() -> Json:
    chosen = "signal=${signal:doublequote}"
    mean = labelled(_of_split("rollout_step_signal_mean", chosen), "value", "mean")
    return _by_step(
        "Chosen signal",
        "The one under Signal: a flag's share, a number's mean, or the share of each value of a "
        "category. A click opens the step with the highest values first.",
        f"{mean} or {_of_split('rollout_step_signal_ratio', chosen)}",
        "value",
        "short",
        sort=f"-{links.variable('signal')}",
    )


def _unscored() -> Json:
    scored = _of_split("rollout_step_recorded_ratio", 'field="reward"')
    return _by_step(
        "Unscored",
        "The share of samples without a reward. It rises when a grader fails.",
        _statistics(share=f"1 - {scored}"),
        "statistic",
        "percentunit",
        "unscored",
    )


def _flat_groups() -> Json:
    return _by_step(
        "Flat groups",
        "The share of groups whose rewards are all equal, so that they teach the model nothing.",
        _statistics(share=_of_split("rollout_step_flat_group_ratio")),
        "statistic",
        "percentunit",
        "flat_groups",
    )


def _turns() -> Json:
    others = {name: _of_split(f"rollout_step_turns_{name}") for name in ("min", "mean", "max")}
    # A step that recorded no turns would otherwise be drawn at 1.
    recorded = _of_split("rollout_step_recorded_ratio", 'field="turns"')
    lines = _statistics(**_quantiles("rollout_step_turns"), **others)
    return _by_step(
        "Turns",
        "Turns per sample. Where only some samples record their turns, the others count as 1, "
        "and Recorded says how many those are.",
        f"({lines}) and on (step) {recorded} > 0",
        "statistic",
        "short",
        "turns",
    )


def _response_length() -> Json:
    metric = "rollout_step_response_tokens"
    mean = f"{_of_split(f'{metric}_sum')} / ({_of_split(f'{metric}_count')} > 0)"
    characters = _of_split("rollout_step_response_characters_mean")
    in_tokens = _statistics(**_quantiles(metric), mean=mean)
    return _by_step(
        "Response length",
        "Tokens per response. Where the dumps count no tokens, the mean number of characters.",
        f"({in_tokens}) or on (step) {labelled(characters, 'statistic', 'mean characters')}",
        "statistic",
        "short",
        "length",
    )


def _datasets() -> Json:
    def recent(name: str, *matchers: str) -> str:
        return _of_split(f"rollout_dataset_recent_{name}", *matchers)

    samples = f"max by (dataset) ({recent('samples')})"
    normal = _of_split("rollout_ending_normal", 'signal="stop_reason"')
    reasons = recent("stop_reason_ratio", 'reason!="unknown"')
    abnormal = (
        f'{reasons} > 0 unless on (reason) label_replace({normal}, "reason", "$1", "name", "(.*)")'
    )
    shifts = verdicts(_of_split("rollout_finding", 'state="shifted"', 'dataset!=""'), "signal")
    worst = f"max by (dataset, verdict) (bottomk by (dataset) (1, {ranked(shifts)}))"
    calm = labelled(f"0 * {samples} + {len(LEVEL_COLOURS)}", "verdict", "– info")
    newest = links.to_step("", "Open its newest samples", dataset=links.cell("dataset"))
    return table(
        "Datasets, over the last 10 steps",
        "Each dataset's part in the mix, and how it is doing. Those with a shift of their own, "
        "apart from the whole run's, come first. A click opens its newest samples.",
        promql(
            f"{samples} / scalar(sum({samples}))",
            f"max by (dataset) ({recent('reward_mean')})",
            f"max by (dataset) ({recent('turns_mean')})",
            f"topk by (dataset) (1, max by (dataset, reason) ({abnormal}))",
            f"{worst} or on (dataset) {calm}",
        ),
        [
            text("dataset").linked(newest),
            verdict("verdict", "shift in").wide(170),
            share("Value #A", "share of samples").as_bar().wide(160),
            number("Value #B", "mean reward").wide(120),
            number("Value #C", "mean turns", decimals=1).wide(120),
            ending("reason", "commonest abnormal ending").wide(230),
            share("Value #D", "its share").as_bar("orange").wide(160),
        ],
        transforms=[MERGE, sort_by("Value #A", descending=True), sort_by("Value #E")],
        empty="The recent steps name no dataset.",
    )


def _recorded() -> Json:
    return _by_step(
        "Recorded",
        "The share of samples that recorded each field. At 0%, the other panels know nothing "
        "about that field.",
        _of_split("rollout_step_recorded_ratio", 'field!="reward"'),
        "field",
        "percentunit",
    )


def _samples() -> Json:
    return _by_step(
        "Samples",
        "Samples in each step's dump. The newest step may still be growing.",
        _statistics(samples=_of_split("rollout_step_samples")),
        "statistic",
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
            whole("step (min)", "from").linked(links.to_step(links.cell_number("step (min)"))),
            whole("step (max)", "to"),
        ],
        transforms=[
            convert("step", "number"),
            range_by("Value", "step"),
            sort_by("Value", descending=True),
        ],
        empty="No steps.",
    )
