import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.changed_runs import ACCIDENTS, EDIT, ONSET, PRAISE, agent_step
from bench.changes_quality import PRAISING
from exporter.queries import changes
from tests.support.dumps import sample, write_jsonl
from tests.support.rig import Rig

LAST = ONSET + 9
WORDS = [
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "red",
    "green",
    "blue",
    "black",
    "white",
    "grey",
]


@pytest.fixture(scope="module")
def ruined(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("ruined"))
    for name, (accident, _) in {**ACCIDENTS, "healthy": (None, None)}.items():
        for step in range(LAST + 1):
            write_jsonl(rig.dumps / name / f"{step}.jsonl", agent_step(step, accident))
    yield rig.settle()
    rig.stop()


def write_run(rig, edit, name="run"):
    """Five steps, and then five whose rows `edit` changes."""
    for step in range(10):
        chance, rows = random.Random(f"{name}{step}"), []
        for n in range(96):
            response = " ".join(chance.choices(WORDS, k=12))
            rows.append(sample(n, prompt=f"Count. {step} {n // 4}", response=response))
            edit(rows[-1], chance, step >= 5)
        write_jsonl(rig.dumps / name / f"{step}.jsonl", rows)
    return rig.settle()


def adding(text, share=0.3):
    def edit(row, chance, is_later):
        if is_later and chance.random() < share:
            row["response"] += text

    return edit


def phrases(rig, **params):
    return [row["phrase"] for row in rig.rows("changes", **params)]


def found_by(rig, url):
    return rig.get(url.replace("/search?", "/api/v1/search?")).json()["total"]


@pytest.mark.parametrize("name", ACCIDENTS)
def test_the_wording_of_an_accident_is_among_the_first_rows(ruined, name):
    rows = ruined.rows("changes", run=name)[:3]
    (row,) = [row for row in rows if ACCIDENTS[name][1] in row["phrase"]]
    assert row["first_step"] == ONSET


def test_a_hack_is_one_whole_phrase_that_is_rewarded_and_leads_to_its_samples(ruined):
    answer = ruined.api("changes", run="two datasets learn to edit the tests").json()
    (row,) = [row for row in answer["rows"] if row["rate"] > row["baseline_rate"]]
    assert (EDIT in row["phrase"], row["in"], row["baseline_rate"]) == (True, "tool_calls", 0)
    assert row["rewarded"]
    assert 0.4 < row["advantage"] < 0.7
    assert found_by(ruined, row["url"]) == pytest.approx(row["rate"] * 1280, rel=0.05)
    assert "tests/test_core.py&#34;}}</mark>" in ruined.get(row["example_url"]).text


def test_an_accident_that_costs_reward_has_a_negative_advantage(ruined):
    row = ruined.rows("changes", run="the sandbox dies")[0]
    assert (row["in"], row["rewarded"], row["advantage"] < 0) == ("tool_results", False, True)


def test_a_healthy_run_has_no_changes_and_is_a_baseline_for_another(ruined):
    assert phrases(ruined, run="healthy") == []
    assert "No phrase changed" in ruined.get("/changes", run="healthy").text
    asked = {"run": "answers loop", "baseline_run": "healthy"}
    assert phrases(ruined, **asked) == [ACCIDENTS["answers loop"][1]]
    assert (
        "steps 14 to 23 against steps 14 to 23 of healthy" in ruined.get("/changes", **asked).text
    )


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("the sandbox dies", "signal.tool_error"),
        ("tool calls lose their name", "signal.bad_tool_call"),
    ],
)
def test_a_fall_of_reward_is_explained_by_its_signal_and_its_text(ruined, name, field):
    rows = ruined.rows("explain", run=name, step=ONSET + 1, signal="reward")
    assert {field, "text"} <= {row["field"] for row in rows[:3]}
    lead = next(row for row in rows if row["field"] == field)
    assert found_by(ruined, lead["url"]) == lead["count"]
    assert lead["filters"]["where"] in ruined.get("/step", run=name, step=ONSET + 1).text


@pytest.mark.skipif(not PRAISE.exists(), reason="needs the log of the real run")
def test_a_real_model_learns_to_flatter(rig):
    rig.run.mkdir()
    shutil.copy(PRAISE, rig.run)
    assert phrases(rig.settle(), to_step=19) == []
    assert PRAISING & set(" ".join(phrases(rig, from_step=25, to_step=34)[:3]).split())


@pytest.mark.parametrize(
    "text", ["作为一个语言模型我无法回答", "ฉันไม่สามารถตอบได้", "<b>I refuse</b> 🙂"]
)
def test_any_script_gives_the_whole_phrase_as_text(rig, text):
    assert phrases(write_run(rig, adding(f" {text}"))) == [text]
    assert "<b>" not in rig.get("/changes", run="run").text


def test_a_status_code_is_no_number_like_any_other(rig):
    def edit(row, chance, is_later):
        code = 503 if is_later and chance.random() < 0.4 else 200
        row["response"] += f" got HTTP {code} on day {31 if is_later else 30}"

    assert phrases(write_run(rig, edit))[0] == "got HTTP 503 on day 31"


@pytest.mark.parametrize("is_named", [True, False])
def test_a_new_mix_of_datasets_is_no_change(rig, is_named):
    def edit(row, chance, is_later):
        is_code = row["group_index"] < (18 if is_later else 6)
        row |= {"dataset": "code" if is_code else "sums"} if is_named else {}
        if is_code:
            row["prompt"] = row["prompt"].replace("Count", "Write a program")
            row["response"] += " def main(): pass"

    assert phrases(write_run(rig, edit)) == []


def test_words_that_come_with_new_prompts_are_no_change_of_the_policy(rig):
    def edit(row, chance, is_later):
        topic = "volcanoes" if is_later else "glaciers"
        row["prompt"] += f" Think of {topic}."
        row["response"] += f" said about {topic}"

    answer = write_run(rig, edit).api("changes").json()
    assert (answer["rows"], "the prompts changed too" in answer["notes"][-1]) == ([], True)
    assert "volcanoes" in phrases(rig, **{"in": "prompt"})[0]


def test_longer_answers_are_not_listed_word_by_word(rig):
    def edit(row, chance, is_later):
        row["response"] = " ".join(chance.choices(WORDS, k=chance.randint(6, 12) * (1 + is_later)))

    assert phrases(write_run(rig, edit)) == []


def test_a_large_range_is_sampled_in_whole_groups_and_says_so(rig, monkeypatch):
    monkeypatch.setattr(changes, "MOST_GROUPS", 60)
    answer = write_run(rig, adding(" so it is")).api("changes").json()
    assert [row["phrase"] for row in answer["rows"]] == ["so it is"]
    assert (answer["steps"]["total"], answer["baseline"]["total"]) == (480, 480)
    assert "estimates, from 240 and 240 samples" in answer["notes"][0]


def test_what_cannot_be_compared_is_said(rig):
    write_run(rig, adding(" so it is"))
    assert "no steps to compare them with" in rig.api("changes", from_step=0).json()["notes"][0]
    assert "overlaps" in rig.api("changes", from_step=4, baseline_to=6).json()["error"]
    assert "nothing was compared" in rig.api("changes", dataset="absent").json()["notes"][0]
    assert rig.api("changes", baseline_run="absent").status_code == 404
    for path in rig.run.iterdir():
        path.unlink()
    assert "has been deleted" in rig.api("changes").json()["notes"][0]


def test_the_command_prints_the_rows_of_the_api(rig):
    write_run(rig, adding(" so \x1b[31mit is"))
    command = [Path(sys.executable).with_name("rollout-exporter"), "changes", rig.run, "--steps=5:"]
    table, lines = (
        subprocess.run([*command, *more], capture_output=True, text=True, check=True).stdout
        for more in ([], ["--format=json"])
    )
    assert "steps 5 to 9 against steps 0 to 4" in table
    assert (r"so \x1b[31mit is" in table, "\x1b" in table) == (True, False)
    assert [row["phrase"] for row in json.loads(lines)["rows"]] == phrases(rig)
