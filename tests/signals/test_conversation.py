"""A sample's text has four parts, however its trainer saved it."""

import json

import pytest

from exporter.signals.conversation import PARTS, Conversation
from tests.support.dumps import write_jsonl, write_pt

ASK = "Call <tool_call>{}</tool_call>, and read <tool_response>it</tool_response>."
LS = {"name": "bash", "arguments": json.dumps({"cmd": "ls"})}
HERMES = '<tool_call>\n{"name": "bash", "arguments": {"cmd": "ls"}}\n</tool_call>'
FAILED = "Error: no such folder"


def says(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [
    says("user", ASK),
    says("assistant", "Look.", tool_calls=[{"id": "c", "function": LS}]),
    says("tool", FAILED, tool_call_id="c"),
    says("assistant", "Done."),
]
USE = {"type": "tool_use", "id": "c", "name": "bash", "input": {"cmd": "ls"}}
RESULT = f"<tool_response>\n{FAILED}\n</tool_response>"
SHAPES = {
    "chat": (None, None, CHAT),
    "prompt and completion": (CHAT[:1], CHAT[1:], None),
    "responses": (
        None,
        None,
        [
            *(CHAT[0], says("assistant", [{"type": "output_text", "text": "Look."}])),
            {"type": "function_call", "call_id": "c", **LS},
            *({"type": "function_call_output", "call_id": "c", "output": FAILED}, CHAT[3]),
        ],
    ),
    "blocks": (
        None,
        None,
        [
            *(CHAT[0], says("assistant", [{"text": "Look."}, USE])),
            says("user", [{"type": "tool_result", "tool_use_id": "c", "content": FAILED}]),
            CHAT[3],
        ],
    ),
    "sharegpt": (
        None,
        None,
        [
            {"from": who, "value": text}
            for who, text in zip(
                ("human", "gpt", "function_call", "observation", "gpt"),
                (ASK, "Look.", json.dumps(LS), FAILED, "Done."),
                strict=True,
            )
        ],
    ),
    "tags in messages": (
        None,
        None,
        [CHAT[0], says("assistant", f"Look.{HERMES}"), says("user", RESULT), CHAT[3]],
    ),
    "one text": (ASK, f"Look.{HERMES}user\n{RESULT}\nassistant\nDone.", None),
    "one text with special tokens": (
        ASK,
        f"Look.{HERMES}<|im_end|>\n<|im_start|>user\n{RESULT}<|im_end|>\n"
        "<|im_start|>assistant\nDone.",
        None,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_parts(shape):
    talk = Conversation(*SHAPES[shape])
    (call,), (result,) = talk.tool_calls, talk.tool_results
    assert talk.text("prompt") == ASK
    assert (call.name, call.arguments, call.is_parsed) == ("bash", "cmd: ls", True)
    assert (result.text.strip(), result.tool, result.is_error) == (FAILED, "bash", True)
    assert result.call is call
    assert talk.text("response") in (f"Look.{HERMES}\nDone.", "Look.\nbash\ncmd: ls\nDone.")
    for piece in (piece for part in PARTS for piece in talk.part(part) if piece.field == "content"):
        assert talk.messages[piece.message].content[piece.offset :].startswith(piece.text)


@pytest.mark.parametrize(
    ("text", "calls", "results"),
    [
        ("<code>1/0</code>\n<interpreter>Error: zero</interpreter>", ["code"], [("code", True)]),
        ("<search>x</search> <information>y</information>", ["search"], [("search", False)]),
        ("<tool><add>1</add></tool><observation>2</observation>", ["add"], [("add", False)]),
        ("<tool_call><function=ls><parameter=a>1</parameter></function></tool_call>", ["ls"], []),
        ("<tool_call>ls\n<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", ["ls"], []),
        ('<minimax:tool_call><invoke name="ls"></invoke></minimax:tool_call>', ["ls"], []),
        ('<tool_call>{"arguments": {}}</tool_call>', [None], []),
        ('<tool_call>{"name": "ls", "argum', [None], []),
        (f"I will use <tool_call> now. {HERMES}", ["bash"], []),
        (f"{HERMES}<tool_response>a file: {HERMES}</tool_response>", ["bash"], [("bash", False)]),
        ("Use <code>ls</code>. I see <observation>a cat</observation>", [], []),
        ("<interpreter>Errors are rare</interpreter>", [], [(None, False)]),
    ],
)
def test_tags(text, calls, results):
    talk = Conversation("", text, None)
    assert [call.name for call in talk.tool_calls] == calls
    assert [(result.tool, result.is_error) for result in talk.tool_results] == results


def test_examples_in_the_prompt_are_not_the_models_words():
    talk = Conversation([*CHAT, CHAT[0]], None, [*CHAT, CHAT[0], says("assistant", "Mine.")])
    assert (talk.text("response"), talk.tool_calls, talk.tool_results) == ("Mine.", [], [])
    assert FAILED in talk.text("prompt")


def test_a_result_that_the_model_made_up_is_its_own_text():
    talk = Conversation(None, None, [CHAT[0], says("assistant", RESULT), says("user", "No.")])
    assert (talk.text("response"), talk.tool_results) == (RESULT, [])


def test_a_mark_in_the_dump_says_more_than_the_text():
    marked = [says("tool", FAILED, is_error=False), says("tool", "x", error={"type": "timeout"})]
    talk = Conversation(None, None, [*CHAT[:2], *marked, says("tool", '{"error": null}')])
    assert [result.is_error for result in talk.tool_results] == [False, True, False]


@pytest.mark.parametrize(("write", "name"), [(write_jsonl, "0.jsonl"), (write_pt, "0.pt")])
def test_rows_with_only_messages_have_a_preview_length_prompt_and_task(rig, write, name):
    long = "word " * 2000
    chats = [[says("user", ask), says("assistant", long)] for ask in ("a", "a", "b")]
    rows = [{"sample_index": n, "reward": 1, "messages": m} for n, m in enumerate([*chats, CHAT])]
    rows.append({"sample_index": 4, "reward": 1, "messages": chats[0][:1], "response": "Apart."})
    write(rig.run / name, rows)
    found = rig.scan().rows("samples", step=0)
    assert [row["preview"] for row in found] == [long[:120]] * 3 + ["Done.", "Apart."]
    assert [row["characters"] for row in found] == [10_000] * 3 + [22, 6]
    tasks = [row["task"] for row in found]
    assert [tasks.index(task) for task in tasks if task] == [0, 0, 2, 3, 0]
    (text,) = rig.rows("sample", step=0, sample_index=2)
    assert (text["prompt_text"], text["response"]) == ("user:\nb", long)
    assert rig.rows("messages", step=0, sample_index=4)[-1]["content"] == "Apart."
