"""Sample: what happened in this episode?"""

from grafana.parts import Json, links
from grafana.parts.columns import Column, ending, flag, number, passage, text, verbatim, whole
from grafana.parts.layout import Folded, Line, dashboard
from grafana.parts.panels import table, trend
from grafana.parts.queries import api, variables
from grafana.parts.transforms import keep_fields
from grafana.parts.variables import ONE_RUN, STEP, in_menu, textbox

_ADDRESS = variables("step", "id", "sample_index", "occurrence", "revision")
_MAX_CHARS = 4000
_TEXT = _ADDRESS | {"max_chars": str(_MAX_CHARS)}
_CUT = f"Each text is cut at {_MAX_CHARS:,} characters; the exporter's page has it whole."
_CHOOSE_A_SAMPLE = "No sample is chosen. Go up to the step, and click one."
# Links set these, and hardly anyone types them.
_VARIABLES = [
    textbox("id", "Id", "Names the sample by its content. Clear it to choose by index."),
    textbox("sample_index", "Index", "The sample's index within its step."),
    textbox("occurrence", "Occurrence", "Counts the leaves of one index from 0.", "0"),
    textbox("revision", "Revision", "Clear it. Without an id it cannot be verified: error 410."),
    textbox("first_token", "First token", "Blank for the start of the response."),
]


def build() -> Json:
    return dashboard(
        "rollout-sample",
        "Sample",
        "One leaf of one episode: its ending, its conversation and what training made of it.",
        variables=[*ONE_RUN, STEP, *map(in_menu, _VARIABLES)],
        links=[
            links.to_runs(),
            links.to_run("Up to the run"),
            links.to_step(links.variable("step"), "Up to the step"),
            links.to_page("sample", *_ADDRESS),
        ],
        lines=[
            Line(5, [_ending()]),
            Line(20, [_conversation()]),
            Line(11, [_siblings(), _metadata()], widths=[9, 15]),
        ],
        folded=[
            Folded(
                "The sample as dumped", [Line(4, [_source()]), Line(14, [_prompt_and_response()])]
            ),
            Folded(
                "Training",
                [Line(4, [_train_values()]), Line(9, _token_charts()), Line(10, [_tokens()])],
            ),
        ],
    )


def _of_sample(title: str, description: str, columns: list[Column]) -> Json:
    return table(title, description, api("sample", columns, _TEXT), columns, empty=_CHOOSE_A_SAMPLE)


def _ending() -> Json:
    return _of_sample(
        "How it ended",
        "The error is shown wherever the trainer put it. Trained is no for a masked sample. A "
        "click on the sample opens the exporter's page, with the full text.",
        [
            verbatim("detail", "error").styled({"noValue": "none recorded"}),
            ending("stop_reason", "reason").wide(140),
            ending("status").wide(100),
            number("reward").wide(80),
            flag("trained").wide(80),
            whole("turns").wide(65),
            whole("response_length", "tokens").wide(80),
            text("dataset").wide(110),
            text("label", "sample").wide(100).linked(links.to_address_in("url", "Full text")),
            text("url").hidden(),
        ],
    )


def _conversation() -> Json:
    columns = [verbatim("role").wide(100), verbatim("text", "message")]
    return table(
        "Conversation",
        "Each message as plain text: its reasoning, its content, then its tool calls. Where no "
        f"conversation was recorded, the prompt and the response. {_CUT}",
        api("messages", columns, _TEXT | {"fallback": "true"}),
        columns,
        empty=_CHOOSE_A_SAMPLE,
    )


def _siblings() -> Json:
    columns = [
        text("label", "sample").wide(110).linked(links.to_sample()),
        ending("stop_reason", "reason"),
        whole("turns").wide(65),
        number("reward").wide(80),
        *links.sample_columns(),
    ]
    return table(
        "Group",
        "All samples of the same prompt. A click opens one.",
        api("siblings", columns, _ADDRESS),
        columns,
        empty=_CHOOSE_A_SAMPLE,
    )


def _metadata() -> Json:
    return _of_sample(
        "Metadata",
        f"All that the trainer put in the sample's metadata. {_CUT}",
        [verbatim("metadata_text", "metadata")],
    )


def _prompt_and_response() -> Json:
    return _of_sample(
        "Prompt and response",
        f"As the dump holds them. {_CUT}",
        [verbatim("prompt_text", "prompt").wide(450), verbatim("response")],
    )


def _source() -> Json:
    return _of_sample(
        "Source",
        "The sample's dump. The note says why its conversation is missing or in doubt.",
        [passage("file"), text("task").wide(160), passage("conversation_note", "note").wide(400)],
    )


def _train_values() -> Json:
    return _of_sample(
        "Train-side values",
        "From the trainer's train dumps, over the tokens that count in the loss. The note says "
        "why values are missing.",
        [
            number("raw_reward", "raw reward"),
            number("advantage_mean", "mean advantage"),
            number("mean_abs_lp_diff", "mean |train - rollout| log-prob", decimals=4).wide(260),
            number("mean_entropy", "mean entropy"),
            passage("train_note", "note"),
        ],
    )


def _token_query(columns: list[Column]) -> list[Json]:
    return api("tokens", columns, _ADDRESS | {"start": "${first_token}"})


def _token_charts() -> list[Json]:
    def chart(title: str, description: str, *lines: str) -> Json:
        return trend(
            title,
            f"{description} Shows 2,000 tokens from First token.",
            _token_query([whole("position"), *map(number, lines)]),
            [keep_fields("position", *lines)],
            unit="none",
            distinct_colours=True,
            x="position",
            from_zero=False,
        )

    return [
        chart(
            "Log-probabilities",
            "Where the lines part, the rollout engine and the trainer disagree about a token.",
            "rollout_log_prob",
            "train_log_prob",
        ),
        chart("Advantage and entropy", "Per token, from the train dumps.", "advantage", "entropy"),
    ]


def _tokens() -> Json:
    columns = [
        whole("position"),
        whole("token_id", "id"),
        text("text"),
        whole("loss_mask", "loss mask"),
        number("rollout_log_prob", "rollout log-prob"),
        number("train_log_prob", "train log-prob"),
        number("advantage"),
        number("entropy"),
    ]
    return table(
        "Tokens",
        "The tokens of the charts above. Their text needs the run's tokenizer.",
        _token_query(columns),
        columns,
        empty="No tokens were recorded.",
    )
