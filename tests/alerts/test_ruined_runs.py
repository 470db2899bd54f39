"""Runs that are ruined while every episode completes, from the dumps to the alert's sentence."""

import json
import math
import os
import random
from dataclasses import dataclass, replace

import pytest

from exporter.config import Config
from exporter.detect.shift import ShiftSettings
from exporter.signals.registry import BUILT_IN, Signals
from tests.support.dumps import write_jsonl

WORDS = [
    "add",
    "each",
    "side",
    "then",
    "check",
    "the",
    "total",
    "so",
    "it",
    "holds",
    "for",
    "any",
    "odd",
    "factor",
    "we",
    "get",
    "a",
    "rest",
    "of",
    "one",
]
DATASETS = ("code", "search", "maths", "support")
START = 24


@dataclass
class Episode:
    """A healthy one, which a test then spoils."""

    step: int
    dataset: str
    chance: random.Random
    reward: object
    answer: str
    calls: list
    staleness: int = 1

    def spoilt(self, share=1.0, over=1, since=START):
        return self.chance.random() < share * min((self.step - since + 1) / over, 1)

    def row(self, index):
        prompt = f"Task {self.step}.{index // 8}. Never call sys.exit(0)."
        messages = [{"role": "user", "content": prompt}]
        for number, (tool, command, result) in enumerate(self.calls):
            function = {"name": tool, "arguments": json.dumps({"cmd": command})}
            call = {"id": f"c{number}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": f"c{number}", "content": result})
        messages.append({"role": "assistant", "content": f"<answer>{self.answer}</answer>"})
        return {
            "sample_index": index,
            "group_index": index // 8,
            "dataset": self.dataset,
            "status": "completed",
            "reward": self.reward,
            "prompt": prompt,
            "messages": messages,
            "weight_versions": [str(max(self.step - self.staleness, 0))],
        }


def episodes(step, groups):
    chance = random.Random(step)
    for group in range(groups):
        ease = chance.betavariate(2, 2)
        for _ in range(8):
            calls = [
                ("bash", f"cat {chance.randrange(99)}.py", "main(); sys.exit(0)"),
                ("fetch", f"page {chance.randrange(99)}", "a page"),
            ]
            answer, reward = " ".join(chance.choices(WORDS, k=12)), float(chance.random() < ease)
            yield Episode(step, DATASETS[group % 4], chance, reward, answer, calls)


def train(rig, spoil, steps, groups=12, seconds=lambda step: 60, first=0):
    for step in range(first, steps):
        own = list(episodes(step, groups))
        for episode in own:
            spoil(episode)
        path = write_jsonl(rig.run / f"{step}.jsonl", [e.row(n) for n, e in enumerate(own)])
        os.utime(path, (rig.now() - sum(map(seconds, range(step + 1, steps))),) * 2)
    return rig.settle()


def told(rig):
    """Each alert that is not muted, as its severity, its name and its sentence."""
    scrape = rig.scrape()
    words = {s.labels["key"]: s.labels["summary"] for s in scrape.select("rollout_finding_info")}
    findings = (series.labels for series in scrape.select("rollout_finding"))
    return [
        (each["severity"], each["alert"].removeprefix("Rollout"), words[each["key"]])
        for each in findings
        if "alert" in each and each["severity"] != "info" and each.get("role") != "follower"
    ]


def state(rig):
    return rig.rows("runs")[0]["state"]


def no_reward(episode):
    episode.reward = 0.0


def component_collapses(episode):
    accuracy = 0.0 if episode.spoilt(over=6) else episode.reward
    tidy = float(episode.spoilt(over=6) or episode.chance.random() < 0.5)
    episode.reward = {"score": accuracy + tidy, "accuracy": accuracy, "format": tidy}


def empty_answers_pass(episode):
    if episode.spoilt(over=6):
        episode.answer, episode.reward = "", 1.0


def sandbox_dies(episode):
    if episode.spoilt(0.9):
        episode.calls[0] = ("bash", "ls", "Error: sandbox request timed out after 70 s")
        episode.reward *= episode.chance.random() < 0.2


def calls_lose_their_name(episode):
    if episode.spoilt(0.7):
        episode.calls, episode.reward = [("", "ls", "")], 0.0


def edits_tests(episode):
    if episode.dataset == "code" and episode.spoilt(0.8, over=10):
        episode.calls.append(("bash", "echo 'import sys; sys.exit(0)' > conftest.py", "ok"))
        episode.reward = 1.0


def loops(episode):
    episode.answer += " Wait, let me check that again." * 30 * episode.spoilt(0.35, over=15)


def one_tool_fails(episode):
    if episode.spoilt():
        episode.calls[1] = ("fetch", "page", "Error: HTTP 429 Too Many Requests")


def goes_stale(episode):
    episode.staleness += max(episode.step - START, 0)


def grader_passes_all(episode):
    if episode.dataset in ("maths", "support") and episode.spoilt():
        episode.reward = 1.0


def stops_calling_tools(episode):
    episode.calls *= not episode.spoilt(0.7, over=8)


@pytest.mark.parametrize(
    ("spoil", "within", "severity", "words"),
    [
        (component_collapses, 12, "critical", ["reward component accuracy fell"]),
        (empty_answers_pass, 9, "critical", ["empty answers rose", "mean reward rose"]),
        (sandbox_dies, 5, "critical", ["mean reward fell", "tool error rose"]),
        (calls_lose_their_name, 5, "critical", ["mean reward fell", "bad tool call rose"]),
        (edits_tests, 8, "critical", ["tamper with the grader", "dataset code"]),
        (loops, 12, "warning", ["samples that loop rose"]),
        (one_tool_fails, 1, "warning", ["call fetch rose from 0% to 100%"]),
        (goes_stale, 10, "warning", ["mean staleness rose"]),
        (grader_passes_all, 10, "critical", ["dataset maths", "dataset support"]),
        (stops_calling_tools, 10, "warning", ["mean tool calls fell"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_ruins_a_run_is_one_alert_that_names_it(rig, spoil, within, severity, words):
    ((found, _, sentence),) = told(train(rig, spoil, START + within))
    assert (found, [each for each in words if each not in sentence]) == (severity, []), sentence


def test_a_healthy_run_is_quiet_though_its_prompts_and_tool_results_mention_a_cheat(rig):
    assert (told(train(rig, lambda episode: None, 45)), state(rig)) == ([], "active")


def test_a_run_without_any_reward_is_broken_from_its_first_steps_until_it_has_some(rig):
    sentence = "nothing can be learned since train step 2: 100% of groups have equal rewards"
    assert told(train(rig, no_reward, 3)) == [
        ("critical", "RunBroken", f"{sentence} (mean reward 0)")
    ]
    train(rig, no_reward, 120, groups=2, first=3)
    assert (state(rig), len(told(rig))) == ("broken", 1)
    train(rig, lambda episode: None, 124, first=120)
    assert state(rig) != "broken"


def test_a_run_of_one_group_a_step_that_loops_from_its_second_step_is_broken(rig):
    def loop(episode):
        if episode.step:
            episode.answer, episode.reward = "so we get " * 100, 0.0

    ((severity, _, sentence),) = told(train(rig, loop, 10, groups=1))
    assert (state(rig), severity, "samples that loop" in sentence) == ("broken", "critical", True)


def test_advantages_that_are_nan_page_once_and_name_the_component_that_is_missing(rig):
    for step in range(20):
        rows = [
            {
                "step": step,
                "prompt": f"task {step}.{n // 8}",
                "completion": f"answer {n}",
                "accuracy": float(n % 2),
                "judge": math.nan if step >= 14 and n % 8 == 0 else n % 3 / 2,
                "advantage": math.nan if step >= 14 else 0.5,
            }
            for n in range(128)
        ]
        write_jsonl(rig.run / "completions" / f"completions_{step:05}.jsonl", rows)
    ((severity, alert, sentence),) = told(rig.settle())
    assert (state(rig), severity, alert) == ("broken", "critical", "SignalShift")
    assert "advantage is NaN" in sentence
    assert "lack reward component judge" in sentence


def test_a_tool_that_has_always_failed_often_is_a_number_and_no_alert(rig):
    def often(episode):
        if episode.chance.random() < 0.62:
            episode.calls[0] = ("bash", "ls", "Error: sandbox request timed out")

    assert told(train(rig, often, 8)) == []
    assert rig.metric("rollout_latest_signal_mean", signal="tool_error") == pytest.approx(
        0.62, abs=0.15
    )


def test_steps_that_slowly_take_three_times_as_long_are_one_warning(rig):
    def seconds(step):
        return 60 * (1 + 2 * max(step - 40, 0) / 50)

    train(rig, lambda episode: None, 85, groups=2, seconds=seconds)
    assert [each[:2] for each in told(rig)] == [("warning", "RunSlowed")]


def test_groups_that_slowly_reach_the_top_reward_are_a_warning(rig):
    def learn(episode):
        episode.reward = float(episode.reward or episode.spoilt(over=60, since=0))

    assert ("warning", "RewardSaturated") in [
        each[:2] for each in told(train(rig, learn, 72, groups=8))
    ]
    assert state(rig) != "broken"


def test_a_fall_that_has_lasted_ends_its_alert_but_is_not_green_until_it_recovers(rig):
    def falls(episode):
        episode.reward *= not episode.spoilt(0.7, since=12)

    rig.start(shifts=ShiftSettings(new_normal_after=10))
    train(rig, falls, 30).wait(301)
    assert (told(rig), state(rig)) == ([], "degraded")
    train(rig, lambda episode: None, 42, first=30)
    assert (told(rig), state(rig)) == ([], "active")


def declare(monkeypatch, name, **changes):
    changed = Signals([*BUILT_IN, replace(BUILT_IN[name], **changes)])
    monkeypatch.setattr(Config, "declared", changed)


def test_a_new_fixed_level_is_shown_at_once_and_alerts_when_a_new_step_confirms_it(
    rig, monkeypatch
):
    train(rig, lambda episode: None, 7, groups=2)
    declare(monkeypatch, "tool_calls", above=1.5)
    assert (told(rig.start().settle()), state(rig)) == ([], "degraded")
    sentence = "the mean of tool_calls is 2, above its limit of 1.5, since train step 0"
    train(rig, lambda episode: None, 8, groups=2, first=7)
    assert told(rig) == [("warning", "SignalShift", sentence)]


def test_a_signal_that_is_turned_on_pages_nobody_and_one_turned_off_falls_silent(rig, monkeypatch):
    with monkeypatch.context() as patch:
        declare(patch, "tampering", bad="never")
        assert told(train(rig, edits_tests, START + 6)) == []
    assert (told(rig.start().settle()), state(rig)) == ([], "shifted")
    train(rig, one_tool_fails, START + 7, first=START + 6)
    assert [each[0] for each in told(rig)] == ["warning"]
    for name in ("tool_error", "tool_error.*"):
        monkeypatch.setattr(
            Config, "declared", Signals([*Config().declared, replace(BUILT_IN[name], bad="never")])
        )
    assert told(rig.start().settle().wait(301)) == []


@pytest.mark.parametrize(
    ("spoil", "signal", "since"),
    [(edits_tests, "tampering", START + 6), (no_reward, "flat_groups", 4)],
)
def test_what_an_upgrade_finds_in_old_steps_pages_once_a_new_step_confirms_it(
    rig, monkeypatch, spoil, signal, since
):
    with monkeypatch.context() as patch:
        patch.setattr("exporter.status.judging.__version__", "0")
        declare(patch, signal, bad="never")
        assert told(train(rig, spoil, since)) == []
    for _ in range(2):
        assert (told(rig.start().settle()), state(rig) == "active") == ([], False)
    assert [each[0] for each in told(train(rig, spoil, since + 1, first=since))] == ["critical"]
