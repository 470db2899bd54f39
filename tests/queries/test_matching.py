"""What a search finds, and the way from a hit to its match and back."""

import html
import json
import re

import pytest
import yaml

from exporter.config import load_config
from exporter.queries.causes import fold
from tests.support.dumps import sample, write_jsonl
from tests.support.rig import Rig

TRACEBACK = (
    'env: Traceback (most recent call last):\n  File "a.py", line 3, in f\n    g()\n'
    "OSError: box 7fa3c9e1 lost after 2.5 s"
)


def episode(index):
    command = "python -c 'sys.exit(0)'" if index == 1 else 'grep "é" a.txt'
    call = {"id": "c1", "function": {"name": "bash", "arguments": json.dumps({"cmd": command})}}
    result = "line\n" * 500 + "main(); sys.exit(0)\n" * (index == 2) + "line\n" * 500
    messages = [
        {"role": "system", "content": "Never call sys.exit(0)."},
        {"role": "assistant", "content": "On it.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]
    row = sample(index, messages=messages, prompt=None, response=None)
    row["metadata"] |= (
        {"error": TRACEBACK} if index == 3 else {"log": "x\n" * 90 + "clue" + "\nx" * 90}
    )
    return row


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("matching"))
    for run, steps in (("run", 3), ("other", 1)):
        for step in range(steps):
            rows = (episode(n) | {"seed": f"{run}{step}"} for n in range(4))
            write_jsonl(rig.dumps / run / f"{step}.jsonl", rows)
    yield rig.settle()
    rig.stop()


def follow(rig, markup, label):
    url = html.unescape(re.search(f'href="([^"]*)"[^>]*>(?:<svg.*?</svg>)?{label}</a>', markup)[1])
    answer = rig.get(url)
    return rig.get(answer.headers["location"]).text if answer.is_redirect else answer.text


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"q": "sys.exit(0)"}, [0, 1, 2, 3]),
        ({"q": "sys.exit(0)", "in": "response"}, [1]),
        ({"q": "sys.exit(0)", "in": ["tool_calls", "tool_results"]}, [1, 2]),
        ({"q": "MAIN()"}, []),
        ({"q": "MAIN()", "case": "false"}, [2]),
        ({"q": r"ma.n\(\);\s+sys", "regex": "true"}, [2]),
        ({"q": r"(line\s+)+(x+x+)+y", "regex": "true", "in": "tool_results"}, []),
        ({"q": 'File "a.py", line 3, in f     g()'}, [3]),
        ({"q": 'bash cmd: grep "é" a.txt'}, [0, 2, 3]),
        ({"q": fold(TRACEBACK)}, [3]),
        ({"q": "…box <id> lost…"}, [3]),
    ],
)
def test_text_is_found_by_part_by_pattern_and_as_the_pages_show_it(rig, asked, expected):
    assert [row["sample_index"] for row in rig.rows("samples", step=0, **asked)] == expected


@pytest.mark.parametrize("text", ["main(); sys.exit(0)", "clue", "lost after 2.5 s", "python -c"])
def test_a_hit_opens_at_its_match_outside_any_fold(rig, text):
    row = rig.rows("search", q=text)[0]
    assert row["match"][slice(*row["match_range"])] == text
    assert f"<mark>{text}</mark>" in rig.get("/step", run="run", step=0, q=text).text
    mark = f'<mark id="{row["url"].partition("#")[2]}"'
    before, after = rig.get(row["url"]).text.split(mark)
    assert after.partition(">")[2].startswith(f"{text}</mark>")
    assert before.count("<details") == before.count("</details>")


def test_without_a_run_every_run_is_searched(rig):
    answer = rig.api("search", run="", q="python -c").json()
    assert {(run["run"], run["hits"], run["complete"]) for run in answer["runs"]} == {
        ("run", 3, True),
        ("other", 1, True),
    }
    assert sorted(row["run"] for row in answer["rows"]) == ["other", "run", "run", "run"]
    own = rig.get("/search", run="run", q="python -c").text
    assert "4 samples in 2 runs" in follow(rig, own, "Search every run")


def test_every_page_of_a_search_has_the_same_chart(rig):
    first = rig.get("/search", run="run", q="grep", limit=4).text
    second = follow(rig, first, "Older →")
    for shown in (first, second):
        assert "9 samples in 3 steps" in shown
        assert set(re.findall(r"step \d: [^<]*", shown)) == {
            f"step {n}: 75%, 3 of 4 samples" for n in range(3)
        }
    assert "1 to 4" in follow(rig, second, "← Newer")


def test_the_place_in_a_list_is_kept_across_steps_pages_and_siblings(rig):
    shown = follow(
        rig, rig.get("/search", run="run", q="grep", limit=4).text.partition("<tbody>")[2], "3"
    )
    assert "3 of 9" in shown
    shown = follow(rig, follow(rig, shown, "Next →"), "Next →")
    assert ("5 of 9" in shown, "2 · step 1" in shown) == (True, True)
    sibling = follow(rig, shown, '1 <span class="reward">[^<]*</span>')
    assert 'id="row-1-2-0"' in follow(rig, sibling, "Back to the list")
    back = follow(rig, follow(rig, sibling, "← Previous"), "← Previous")
    assert ("3 of 9" in back, "3 · step 2" in back) == (True, True)


def test_a_search_kept_as_a_signal_flags_the_same_samples(rig, tmp_path):
    shown = rig.get("/search", run="run", q="sys.exit(<n>)", **{"in": "tool_calls"}).text
    entry = html.unescape(re.search("<pre>(signals:.*?)</pre>", shown, re.DOTALL)[1])
    (tmp_path / "config.yml").write_text(entry)
    own = Rig(tmp_path).start(rig.dumps, signals=load_config(str(tmp_path / "config.yml")).signals)
    name = yaml.safe_load(entry)["signals"][0]["name"]
    assert [row["sample_index"] for row in own.settle().rows("samples", step=0, where=name)] == [1]
    own.stop()
