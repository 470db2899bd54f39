"""Every shape of message shows what was recorded."""

import json

import pytest

from exporter.transcripts.messages import as_text, rows_of

LS = {"name": "bash", "arguments": '{"command": "ls"}'}
LS_TEXT = "bash\n  command: ls"


@pytest.mark.parametrize(
    ("item", "role", "shown"),
    [
        ({"type": "function_call", "call_id": "c", **LS}, "assistant", LS_TEXT),
        ({"role": "assistant", "content": None, "function_call": LS}, "assistant", LS_TEXT),
        ({"from": "function_call", "value": json.dumps(LS)}, "assistant", LS_TEXT),
        ({"type": "function_call_output", "call_id": "c", "output": "a.py"}, "tool", "a.py"),
        ({"type": "reasoning", "summary": [{"text": "hm"}]}, "assistant", "hm"),
        ({"role": "assistant", "content": None, "refusal": "No."}, "assistant", "[refusal] No."),
        ({"role": "assistant", "content": [{"refusal": "No."}]}, "assistant", "[refusal] No."),
        ({"from": "human", "value": "Hello"}, "user", "Hello"),
        ({"from": "gpt", "value": "Hi"}, "assistant", "Hi"),
        ({"from": "critic", "value": "Wrong"}, "critic", "Wrong"),
        ({"role": "assistant", "content": "", "tool_calls": None}, "assistant", ""),
        ({"role": "tool", "content": [], "tool_call_id": "c"}, "tool", ""),
    ],
)
def test_known_shapes(item, role, shown):
    (message,) = rows_of([item])
    assert message.role == role
    assert (message.content or message.reasoning or message.tool_calls_text or "") == shown


@pytest.mark.parametrize(
    "item",
    [
        {"speaker": "judge", "utterance": "Wrong"},
        {"role": "model", "parts": [{"text": "Hi"}]},
        {"role": "assistant", "content": None, "audio": {"transcript": "Hi"}},
        {"type": "web_search_call", "id": "w"},
    ],
)
def test_an_unknown_shape_is_shown_as_json(item):
    assert json.loads(rows_of([item])[0].content) == item


def test_a_call_of_an_unknown_shape_is_shown_as_json():
    (message,) = rows_of([{"role": "assistant", "tool_calls": [{"shell": "ls"}]}])
    assert '"shell": "ls"' in message.tool_calls_text


def results(*items):
    calls = [{"id": f"call-{name}", "function": {"name": name}} for name in ("read", "edit")]
    messages = rows_of([{"role": "assistant", "tool_calls": calls}, *items])
    return [(message.tool_name, message.tool_call_id) for message in messages[1:]]


def test_a_result_names_its_tool_and_call():
    read, edit = ("read", "call-read"), ("edit", "call-edit")
    by_id = [{"role": "tool", "tool_call_id": call} for call in ("call-edit", "call-read", "lost")]
    assert results(*by_id) == [edit, read, (None, "lost")]
    assert results(*[{"role": "tool", "content": "ok"}] * 3) == [read, edit, (None, None)]
    assert results({"role": "tool", "name": "grep"}) == [("grep", None)]
    assert results({"role": "user", "name": "ann", "content": "Go on"}) == [(None, None)]


def test_content_blocks_give_calls_and_results():
    use = {"type": "tool_use", "id": "t", "name": "bash", "input": {"command": "ls"}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"text": "a.py"}]}
    call, one, two = rows_of(
        [
            {"role": "assistant", "content": [{"type": "text", "text": "Look."}, use]},
            {"role": "user", "content": [result]},
            {"role": "user", "content": [result, {"text": "Go on"}]},
        ]
    )
    assert (call.content, call.tool_calls_text) == ("Look.", LS_TEXT)
    assert (one.content, one.tool_name, one.tool_call_id) == ("a.py", "bash", "t")
    assert two.content == "[result of t]\na.py\nGo on"


def test_a_prompt_of_messages_is_text_and_other_data_is_json():
    assert as_text([{"from": "human", "value": "Hello"}]) == "user:\nHello"
    assert json.loads(as_text([{"question": 1}])) == [{"question": 1}]
