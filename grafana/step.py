"""Step: which samples, and what do they have in common?"""

from grafana.parts import Json, links
from grafana.parts.columns import ending, flag, number, passage, share, text, whole
from grafana.parts.layout import Line, dashboard
from grafana.parts.panels import REASON_COLOUR, scatter, table
from grafana.parts.queries import api
from grafana.parts.transforms import keep_rows, sort_by
from grafana.parts.variables import ONE_RUN, STEP, textbox

_THIS_STEP = links.variable("step")
_FILTERS = ("reason", "status", "group")
_SELECTION = {name: f"${{{name}}}" for name in ("step", *_FILTERS)} | {"limit": "10000"}


def build() -> Json:
    return dashboard(
        "rollout-step",
        "Step",
        "The samples of one training step. A click on a sample opens it.",
        variables=[
            *ONE_RUN,
            STEP,
            textbox("reason", "Reason", "Only samples with this stop reason. Blank for all."),
            textbox("status", "Status", "Only samples with this status. Blank for all."),
            textbox("group", "Group", "Only samples of this group. Blank for all."),
        ],
        links=[
            links.to_runs(),
            links.to_run("Up to the run"),
            links.to_step(_THIS_STEP, "Clear filters"),
            links.to_page("step", "step", *_FILTERS),
        ],
        lines=[
            Line(4, [_summary()]),
            Line(
                8,
                [
                    _breakdown("stop_reason", "Stop reasons"),
                    _breakdown("status", "Statuses"),
                    _why(),
                ],
                widths=[6, 6, 12],
            ),
            Line(13, [_samples()]),
            Line(11, [_reward_against_length(), _groups()], widths=[14, 10]),
        ],
    )


def _summary() -> Json:
    columns = [
        whole("step").linked(links.to_step(links.cell_number("step"))),
        whole("samples"),
        number("reward_mean", "mean reward"),
        number("median_turns", "median turns", decimals=1).read_from("turns.p50"),
        share("reason_recorded", "reason recorded").read_from("recorded.stop_reason"),
        share("turns_recorded", "turns recorded").read_from("recorded.turns"),
        flag("settled"),
        flag("superseded"),
        whole("attempt"),
        whole("revision"),
    ]
    return table(
        "Step",
        "The chosen step, or all steps while Step is blank. Until it has settled a step may still "
        "grow; a superseded one was left behind by a resume.",
        api("steps", columns, step="${step}"),
        columns,
        transforms=[sort_by("step", descending=True)],
        empty="No such step. Clear Step to list them all.",
    )


def _breakdown(signal: str, title: str) -> Json:
    label = signal.removeprefix("stop_")
    only_these = links.to_step(_THIS_STEP, "Show these samples", **{label: links.cell("name")})
    bar = {
        "custom.cellOptions": {"type": "gauge", "mode": "basic", "valueDisplayMode": "text"},
        "color": {"mode": "fixed", "fixedColor": "blue"},
        "min": 0,
        "max": 1,
    }
    columns = [
        ending("name", label).linked(only_these),
        whole("count").wide(70),
        share("ratio", "share").styled(bar),
    ]
    return table(
        title,
        f"The whole step, whatever the filters. A click on a {label} filters the samples to it.",
        api("ratios", [whole("step"), *columns], signal=signal, step="${step}"),
        columns,
        transforms=[
            # While step is blank, the answer holds the whole run.
            keep_rows("step", "regex", value="^${step}$"),
            sort_by("count", descending=True),
        ],
        empty="Choose a step above. An empty step has no breakdown.",
    )


def _why() -> Json:
    columns = [
        ending("name", "shift"),
        text("field"),
        passage("value").wide(280),
        whole("count"),
        share("rate"),
        share("baseline_rate", "before"),
    ]
    return table(
        "Where the shift is concentrated",
        "For each shift that covers this step: the detail texts, datasets, metadata values and "
        "groups that account for the rise, with their rate now and before the shift.",
        api("explain", columns, step="${step}"),
        columns,
        empty="No rise of a reason or status covers this step.",
    )


def _samples() -> Json:
    leaf = links.to_sample()
    columns = [
        whole("sample_index").wide(120).linked(leaf),
        whole("sample_occurrence").wide(160).linked(leaf),
        whole("group_index", "group").wide(80),
        ending("stop_reason", "reason").wide(150),
        text("stop_detail", "detail").styled({"custom.inspect": True}),
        ending("status").wide(100),
        whole("turns").wide(70),
        number("reward").wide(80),
        whole("response_length", "tokens").wide(80),
        text("dataset").wide(110),
        text("preview").linked(leaf),
        whole("revision").hidden(),
    ]
    return table(
        "Samples",
        "The first 10,000 samples that match the filters, in file order. Leaves of one episode "
        "share an index and differ in occurrence. A click on either, or on the preview, opens "
        "the leaf.",
        api("samples", columns, **_SELECTION),
        columns,
        empty="No samples. Choose a step above, or clear the filters.",
    )


def _reward_against_length() -> Json:
    x = whole("response_length", "response tokens")
    y = number("reward").linked(links.to_sample() | {"oneClick": True})
    rest = [
        text("label", "sample"),
        text("stop_reason", "reason"),
        *(whole(name).hidden() for name in ("sample_index", "sample_occurrence", "revision")),
    ]
    return scatter(
        "Reward against length",
        "One point for each sample of the table that has a reward and a length, coloured by stop "
        "reason. A click opens the leaf.",
        api("samples", [x, y, REASON_COLOUR, *rest], **_SELECTION),
        x,
        y,
        *rest,
    )


def _groups() -> Json:
    members = links.to_step(_THIS_STEP, "Show this group", group=links.cell_number("group_index"))
    columns = [
        whole("group_index", "group").linked(members),
        whole("samples"),
        number("reward_mean", "mean reward"),
        number("reward_std", "deviation"),
        flag("flat"),
    ]
    return table(
        "Groups",
        "The samples of one prompt form a group. In a flat group all rewards are equal. A click "
        "filters the samples to the group.",
        api("groups", columns, step="${step}"),
        columns,
        empty="No groups. Choose a step above; some trainers record none.",
    )
