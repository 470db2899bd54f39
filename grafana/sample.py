"""Sample: what happened in this episode?"""

from grafana.parts import Json, links
from grafana.parts.columns import Column, ending, flag, number, passage, text, whole
from grafana.parts.layout import Folded, Line, dashboard
from grafana.parts.panels import table, trend
from grafana.parts.queries import api
from grafana.parts.transforms import keep_fields
from grafana.parts.variables import ONE_RUN, STEP, textbox

_ADDRESS = {name: f"${{{name}}}" for name in ("step", "sample_index", "occurrence", "revision")}
_MAX_CHARS = 4000
_CUT = f"Each text is cut at {_MAX_CHARS:,} characters; the exporter's page has it whole."
_CHOOSE_A_SAMPLE = "No sample. Enter a step and an index, or open one from its step."


def build() -> Json:
    return dashboard(
        "rollout-sample",
        "Sample",
        "One leaf of one episode: its ending, its conversation and what training made of it.",
        variables=[
            *ONE_RUN,
            STEP,
            textbox("sample_index", "Index", "The sample's index within its step."),
            textbox("occurrence", "Occurrence", "Counts the leaves of one index from 0.", "0"),
            textbox(
                "revision",
                "Revision",
                "Set by links, so that a rewritten step gives error 410 and not another sample. "
                "Blank for whatever the step holds now.",
            ),
            textbox("first_token", "First token", "Blank for the start of the response."),
        ],
        links=[
            links.to_runs(),
            links.to_run("Up to the run"),
            links.to_step(links.variable("step"), "Up to the step"),
            links.to_page("sample", *_ADDRESS),
        ],
        lines=[
            Line(5, [_ending()]),
            Line(16, [_conversation(), _siblings()], widths=[17, 7]),
            Line(10, [_prompt_and_response()]),
            Line(4, [_train_values()]),
            Line(9, _token_charts()),
        ],
        folded=Folded("Tokens and metadata", [Line(12, [_tokens(), _source()], widths=[14, 10])]),
    )


def _of_sample(title: str, description: str, columns: list[Column]) -> Json:
    targets = api("sample", columns, **_ADDRESS, max_chars=str(_MAX_CHARS))
    return table(title, description, targets, columns, empty=_CHOOSE_A_SAMPLE)


def _ending() -> Json:
    return _of_sample(
        "How it ended",
        "The detail is the stop reason's uncut text. A click on the sample opens the exporter's "
        "page, with the full text.",
        [
            text("label", "sample").wide(120).linked(links.to_address_in("url", "Full text")),
            ending("stop_reason", "reason").wide(160),
            passage("stop_detail", "detail"),
            ending("status").wide(110),
            whole("turns").wide(70),
            flag("turns_recorded", "turns recorded").wide(130),
            number("reward").wide(90),
            whole("response_length", "tokens").wide(80),
            whole("group_index", "group").wide(80),
            text("dataset").wide(120),
            text("url").hidden(),
        ],
    )


def _conversation() -> Json:
    columns = [
        whole("position", "#").wide(50),
        text("role").wide(90),
        passage("content"),
        passage("reasoning"),
        passage("tool_calls_text", "tool calls"),
    ]
    return table(
        "Conversation",
        f"This leaf's own messages, as plain text. {_CUT}",
        api("messages", columns, **_ADDRESS, max_chars=str(_MAX_CHARS)),
        columns,
        empty="No conversation. The prompt and response are below.",
    )


def _siblings() -> Json:
    columns = [
        text("label", "sample").linked(links.to_sample()),
        ending("stop_reason", "reason"),
        whole("turns").wide(60),
        number("reward").wide(80),
        *(whole(name).hidden() for name in ("sample_index", "sample_occurrence", "revision")),
    ]
    return table(
        "Group",
        "All samples of the same prompt, by index and then occurrence. A click opens one.",
        api("siblings", columns, **_ADDRESS),
        columns,
        empty=_CHOOSE_A_SAMPLE,
    )


def _prompt_and_response() -> Json:
    return _of_sample(
        "Prompt and response",
        f"As the dump holds them. The note says why a conversation is missing or in doubt. {_CUT}",
        [
            passage("prompt_text", "prompt"),
            passage("response"),
            passage("conversation_note", "note").wide(240),
        ],
    )


def _train_values() -> Json:
    return _of_sample(
        "Train-side values",
        "From the trainer's train dumps, over the tokens that count in the loss. The note says "
        "why values are missing.",
        [
            number("raw_reward", "raw reward"),
            number("advantage_mean", "mean advantage"),
            number("mean_abs_lp_diff", "mean |train - rollout| log-prob", decimals=4),
            number("mean_entropy", "mean entropy"),
            passage("train_note", "note"),
        ],
    )


def _token_query(columns: list[Column]) -> list[Json]:
    return api("tokens", columns, **_ADDRESS, start="${first_token}")


def _token_charts() -> list[Json]:
    def chart(title: str, description: str, *lines: str) -> Json:
        return trend(
            title,
            f"{description} Shows 2,000 tokens from First token.",
            _token_query([whole("position"), *map(number, lines)]),
            [keep_fields("position", *lines)],
            unit="none",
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


def _source() -> Json:
    return _of_sample(
        "Metadata",
        "The sample's metadata as JSON, and the dump that it was read from.",
        [passage("metadata"), passage("file").wide(240)],
    )
