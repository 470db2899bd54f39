"""Step: which samples, and what do they have in common?"""

from grafana.parts import Json, links
from grafana.parts.columns import ending, flag, number, passage, share, text, whole
from grafana.parts.layout import Line, dashboard
from grafana.parts.panels import REASON_COLOUR, scatter, table
from grafana.parts.queries import api, variables
from grafana.parts.transforms import keep_rows, sort_by
from grafana.parts.variables import ONE_RUN, STEP, in_menu, textbox

_THIS_STEP = links.variable("step")
_STEP = variables("step")
_SELECTION = variables("step", *links.STEP_FILTERS) | {"limit": "10000"}
# A filter that leaves samples out stays in sight, so that nobody takes a part for the whole.
_FILTERS = [
    textbox("reason", "Reason", "Only samples with this stop reason."),
    textbox("status", "Status", "Only samples with this status."),
    textbox("dataset", "Dataset", "Only samples of this dataset."),
    textbox("meta", "Metadata", "Only samples with this key=value in their metadata."),
    textbox("cause", "Cause", "Only samples with this error, as Leads words it."),
    textbox("task", "Task", "Only samples of this task."),
    textbox("group", "Group", "Only samples of this group."),
    textbox("scored", "Scored", "false for only the samples without a reward."),
    textbox("flat", "Flat", "true for only the groups whose rewards are all equal."),
    textbox("reward_max", "Reward up to", "Only samples with at most this reward."),
    textbox("where", "Where", "Only samples with this signal, such as tampering or tool_calls>4."),
    textbox("q", "Text", "Only samples with this text."),
    in_menu(textbox("in", "Text in", "prompt, response, tool_calls or tool_results.")),
    in_menu(textbox("regex", "Regex", "true if Text is a regular expression.")),
    in_menu(textbox("sort", "Sort", "A column or a signal, such as reward or -turns.")),
]


def build() -> Json:
    return dashboard(
        "rollout-step",
        "Step",
        "The samples of one training step. A click on a sample opens it.",
        variables=[*ONE_RUN, STEP, *_FILTERS],
        links=[
            links.to_runs(),
            links.to_run("Up to the run"),
            links.to_step(_THIS_STEP, "Clear filters"),
            links.to_page("step", "step", *links.STEP_FILTERS),
        ],
        lines=[
            Line(4, [_summary()]),
            Line(8, [_leads()]),
            Line(13, [_samples()]),
            Line(
                8,
                [
                    _endings("stop_reason", "Stop reasons"),
                    _endings("status", "Statuses"),
                    _datasets(),
                ],
                widths=[7, 7, 10],
            ),
            Line(11, [_reward_against_length(), _groups()], widths=[12, 12]),
        ],
    )


def _summary() -> Json:
    columns = [
        whole("step").linked(links.to_step(links.cell_number("step"))),
        whole("samples"),
        number("reward_mean", "mean reward"),
        share("unscored_ratio", "unscored"),
        whole("masked"),
        number("median_turns", "median turns", decimals=1).read_from("turns.p50"),
        share("reason_recorded", "reason recorded").read_from("recorded.stop_reason").wide(145),
        share("turns_recorded", "turns recorded").read_from("recorded.turns").wide(135),
        flag("settled"),
        flag("superseded"),
        whole("attempt"),
    ]
    return table(
        "Step",
        "The whole step, whatever the filters. Until it has settled a step may still grow; a "
        "superseded one was left behind by a resume. Masked samples were not trained on.",
        api("steps", columns, _STEP),
        columns,
        empty="No such step. Clear Step to open the newest.",
    )


def _leads() -> Json:
    only_these = links.to_selection(_THIS_STEP, "Show these samples")
    columns = [
        text("signal").wide(110),
        ending("name").wide(120),
        text("dataset", "within").wide(100),
        passage("field").wide(210),
        passage("value").linked(only_these),
        whole("count", "cases").wide(80),
        passage("comparison", "how common").wide(310),
        *links.selection_columns(),
    ]
    return table(
        "Leads",
        "For the chosen Reason, or else for each shift that covers this step: its error texts, and "
        "the signals, phrases, datasets, tasks and metadata values that go with it. The "
        "numbers pool the shift's steps. "
        "A click on a value filters the samples to it.",
        api("explain", columns, variables("step", "dataset") | {"name": "${reason}"}),
        columns,
        empty="No shift covers this step, or nothing stands out in it.",
    )


def _samples() -> Json:
    leaf = links.to_sample()
    columns = [
        text("label", "sample").wide(100).linked(leaf),
        ending("stop_reason", "reason").wide(140),
        ending("status").wide(100),
        number("reward").wide(80),
        whole("turns").wide(65),
        whole("response_length", "tokens").wide(80),
        text("dataset").wide(110),
        passage("detail", "error"),
        text("preview").wide(280).linked(leaf),
        *links.sample_columns(),
    ]
    return table(
        "Samples",
        "The first 10,000 samples that pass the filters. A sample such as 7 #2 is the second leaf "
        "of episode 7. A click on the sample or its preview opens it.",
        api("samples", columns, _SELECTION),
        columns,
        empty="No sample passes the filters. Clear filters, at the top, shows them all.",
    )


def _endings(signal: str, title: str) -> Json:
    label = signal.removeprefix("stop_")
    only_these = links.to_step(_THIS_STEP, "Show these samples", **{label: links.cell("name")})
    columns = [
        ending("name", label).linked(only_these),
        whole("count").wide(70),
        share("ratio", "share").as_bar(),
    ]
    return table(
        title,
        f"The whole step, whatever the filters. A click on a {label} filters the samples to it.",
        api("ratios", columns, _STEP | {"signal": signal}),
        columns,
        transforms=[keep_rows("count", "greater", value=0), sort_by("count", descending=True)],
        empty="No samples.",
    )


def _datasets() -> Json:
    only_these = links.to_step(_THIS_STEP, "Show these samples", dataset=links.cell("dataset"))
    columns = [
        text("dataset").linked(only_these),
        whole("samples").wide(90),
        share("abnormal_ratio", "abnormal").wide(100),
        share("unscored_ratio", "unscored").wide(100),
        number("reward_mean", "reward").wide(80),
    ]
    return table(
        "Datasets",
        "The whole step, whatever the filters. A click on a dataset filters the samples to it.",
        api("datasets", columns, _STEP),
        columns,
        transforms=[sort_by("samples", descending=True)],
        empty="This step names no dataset.",
    )


def _reward_against_length() -> Json:
    x = whole("response_length", "response tokens")
    # If every sample has the same reward, the axis would otherwise reach 100.
    axis = {"custom.axisSoftMin": 0, "custom.axisSoftMax": 1, "decimals": 2}
    y = number("reward").styled(axis).linked(links.to_sample() | {"oneClick": True})
    rest = [text("label", "sample"), text("stop_reason", "reason"), *links.sample_columns()]
    return scatter(
        "Reward against length",
        "One point for each sample of the table that has a reward and a length, coloured by stop "
        "reason. A click opens the sample.",
        api("samples", [x, y, REASON_COLOUR, *rest], _SELECTION),
        x,
        y,
        *rest,
    )


def _groups() -> Json:
    # Group numbers can start over in each dataset.
    chosen = {"group": links.cell_number("group_index"), "dataset": links.cell("dataset")}
    members = links.to_step(_THIS_STEP, "Show this group", **chosen)
    columns = [
        whole("group_index", "group").wide(80).linked(members),
        text("task"),
        whole("samples").wide(90),
        number("reward_mean", "mean reward").wide(120),
        number("reward_std", "deviation").wide(100),
        flag("flat").wide(60),
        text("dataset").hidden(),
    ]
    return table(
        "Groups",
        "The samples of one prompt form a group. In a flat group all rewards are equal. A click "
        "filters the samples to the group.",
        api("groups", columns, _STEP),
        columns,
        empty="This step records no groups.",
    )
