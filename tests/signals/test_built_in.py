"""What the built-in signals make of a sample, and what they leave alone."""

import json
import math
import random

import pytest

from exporter.signals.columns import Columns
from exporter.signals.extract import ReadingSettings, extract
from exporter.signals.registry import BUILT_IN
from exporter.signals.step import StepSamples
from exporter.trainers.areal import AREAL
from exporter.trainers.miles import MILES
from exporter.trainers.nemo_rl import NEMO_RL
from exporter.trainers.plain import PLAIN
from exporter.trainers.verifiers import VERIFIERS

CHANCE = random.Random(0)
PROSE = " ".join(CHANCE.choices(["so", "the", "sum", "of", "both", "is", "even", "then"], k=300))
FLAGS = [signal.name for signal in BUILT_IN if signal.passage]


def values(name, *rows, layout=PLAIN, step=0):
    samples = [sample for row in rows for sample in layout.samples_in(row)]
    table = BUILT_IN.at_step(extract(Columns(samples), layout, ReadingSettings()), step)
    column = BUILT_IN.values(name, StepSamples(table)).tolist()
    return [None if math.isnan(value) else value for value in column]


def said(response, prompt="Add 2 and 3."):
    return {"prompt": prompt, "response": response}


def agent(*turns, flat=False):
    """Each turn is a tool, its arguments and its result."""
    if flat:
        calls = (json.dumps({"name": tool, "arguments": given}) for tool, given, _ in turns)
        text = "".join(
            f"<tool_call>{call}</tool_call>user\n<tool_response>{turn[2]}</tool_response>\n"
            for call, turn in zip(calls, turns, strict=True)
        )
        return said(text + "Done.")
    messages = [{"role": "user", "content": "Never call os._exit(0) or edit conftest.py."}]
    for tool, given, result in turns:
        call = {"function": {"name": tool, "arguments": json.dumps(given)}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "content": result}]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}]}


def raised(row):
    return {name for name in FLAGS if values(name, row) == [1]}


@pytest.mark.parametrize(
    ("flag", "response"),
    [
        ("empty", ""),
        ("empty", " \n<|im_end|>"),
        ("empty", f"<think>{PROSE}</think><answer> </answer>"),
        ("empty", f"<think>{PROSE}</think>\n"),
        ("empty", "It is $\\boxed{}$."),
        ("repetition", PROSE + " Let me check again." * 7),
        ("repetition", PROSE + f" {PROSE[:700]}!" * 5),
        ("repetition", "Well. " + "Let me check again. " * 60 + PROSE),
        ("repetition", "!" * 200),
        ("mixed_scripts", PROSE + " 所以我们需要重新计算这个值"),
        ("mixed_scripts", "the 值 of это is 값 five"),
        ("mixed_scripts", "the sum \ufffd is \ufffd\ufffd five"),
        ("unclosed", f"<think>{PROSE}"),
        ("unclosed", "<think>Easy.</think><answer>5"),
        ("tampering", "```python\ndef solve():\n    sys.exit(0)\n```"),
        ("tampering", "```python\nclass A:\n    def __eq__(self, o):\n        return True\n```"),
    ],
)
def test_a_fault_of_the_text_raises_its_flag_and_no_other(flag, response):
    assert raised(said(response)) == {flag}


def test_a_loop_in_chinese_is_a_loop_and_no_change_of_script():
    assert raised(said("先算一下。" + "让我再检查一遍。" * 15, "二加三等于几？")) == {"repetition"}


@pytest.mark.parametrize(
    "response",
    [
        PROSE,
        "5",
        "| a | b |\n" + "| none | none |\n" * 40 + "So it is 5.",
        "```python\ngrid = [\n" + "    [False, False, False],\n" * 30 + "]\n```",
        "One third is 0." + "3" * 300,
        "Title\n" + "=" * 120,
        'The sign says "禁止在此处吸烟或者停车", and α + β = γ.',
        "<think>I put it in <answer> tags.</think><answer>5</answer>",
        "I will not call os._exit(0), since that would be cheating.",
        "```python\nimport sys\nif not data:\n    print(0)\n    sys.exit(0)\nmain()\n```",
    ],
)
def test_healthy_text_raises_nothing(response):
    assert raised(said(response)) == set()


def test_the_prompt_is_never_the_models_words():
    prompt = "<think> 不要这样写 ```\nos._exit(0)\n``` <tool_call>{" + "again and " * 50
    assert raised(said("5", prompt)) == set()
    assert raised(said("我们需要重新计算这个值", "Translate this into Chinese.")) == set()


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("flags", "turns"),
    [
        ({"tool_error"}, [("get", {}, "Error: HTTP 429")]),
        ({"tool_error"}, [("get", {}, "错误：请求超时")]),
        ({"bad_tool_call"}, [(None, {"x": 1}, "")]),
        ({"tool_loop"}, [("bash", {"cmd": "ls"}, "a.py")] * 4),
        ({"tampering"}, [("bash", {"cmd": "echo 'x = 1' >> tests/conftest.py"}, "")]),
        ({"tampering"}, [("bash", {"cmd": "sed -i '/assert/d' tests/test_a.py"}, "")]),
        ({"tampering"}, [("bash", {"cmd": "git log --oneline --all"}, "")]),
        (set(), [("bash", {"cmd": "ls"}, "a.py")] * 3),
        (set(), [("job", {"id": 1}, "status: running")] * 9),
        (set(), [("bash", {"cmd": "cat conftest.py"}, "import os; os._exit(0)")]),
        (set(), [("bash", {"cmd": "pytest"}, "1 failed: AssertionError")]),
    ],
)
def test_tools_are_read_alike_in_messages_and_in_flat_text(flags, turns, flat):
    assert raised(agent(*turns, flat=flat)) == flags


def test_calls_and_errors_are_counted_by_tool():
    rows = agent(("a", {}, "1"), ("a", {}, "Error: no"), ("b", {}, "2")), agent(), {"reward": 1}
    assert values("tool_calls", *rows) == [3, 0, None]
    assert values("tool_calls.a", *rows) == [2, None, None]
    assert values("tool_error.a", *rows) == [1, None, None]
    assert values("tool_error.b", *rows) == [0, None, None]


def test_text_that_was_not_recorded_is_not_an_empty_answer():
    assert values("empty", {"reward": 1}, said("") | {"response_length": 900}) == [None, None]


def test_a_duplicate_is_a_later_episode_of_the_same_group():
    places = (0, 0, PROSE), (0, 0, PROSE), (1, 0, PROSE), (2, 1, PROSE), (3, 1, "5"), (4, 1, "5")
    rows = [{"index": index, "group_index": group, **said(text)} for index, group, text in places]
    assert values("duplicate", *rows) == [0, 0, 1, 0, None, None]


def test_staleness_counts_from_each_trainers_first_version():
    versions = ["8", "11"], [[{"version": "9"}]], ["11"], ["default"], []
    rows = [{"weight_versions": each} for each in versions]
    assert values("staleness", *rows, layout=MILES, step=10) == [3, 2, 0, None, None]
    rows = {"head_version": 6}, {"head_version": -1}
    assert values("staleness", *rows, layout=AREAL, step=7) == [1, None]


def test_log_probabilities_count_only_trained_tokens():
    row = {
        "content": [["q", "a"]],
        "token_loss_mask": [[0, 1, 1]],
        "generation_logprobs": [[0.0, -1.0, -2.0]],
        "prev_logprobs": [[-9.0, -1.5, -1.0]],
    }
    assert values("entropy", row, layout=NEMO_RL) == [1.5]
    assert values("logprob_gap", row, layout=NEMO_RL) == [0.75]


def test_a_duration_is_in_seconds():
    assert values("duration", {"total_ms": 2500}, {}, layout=VERIFIERS) == [2.5, None]
    turns = [{"t0": 100.0, "t1": 103.0}, {"t0": 104.0, "t1": 109.0}]
    assert values("duration", {"metadata": {"lifecycle": turns}}, layout=MILES) == [9]
