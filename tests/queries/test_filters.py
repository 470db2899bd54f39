"""Repeated filters mean "any of", and no answer is empty because the question was incomplete."""

import json

import pytest

from tests.support.dumps import sample, write_jsonl
from tests.support.rig import Rig
from tests.web.test_pages import link, page, text_of

REASONS = ("env_done", "timeout: slow", "oom: 9 GB", "max_turns", None, None)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("filters"))
    rows = [
        sample(n, reason, group=n, dataset=f"d{n % 3}", task_id=n // 2)
        for n, reason in enumerate(REASONS)
    ]
    for n, row in enumerate(rows):
        row["metadata"] |= {"host": f"h{n}", "odd": n % 2 == 1, "load": n + 0.5}
    rows[4]["status"] = "truncated"
    write_jsonl(rig.run / "0.jsonl", rows)
    write_jsonl(rig.dumps / "tested" / "eval_0.jsonl", rows)
    yield rig.settle()
    rig.stop()


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("reason=timeout&reason=oom", [1, 2]),
        ("reason=timeout&reason=oom&dataset=d2", [2]),
        ("status=truncated&status=aborted", [4]),
        ("dataset=d0&dataset=d1", [0, 1, 3, 4]),
        ("task=0&task=2", [0, 1, 4, 5]),
        ("group=0&group=03", [0, 3]),
        ("detail=slow&detail=GB", [1, 2]),
        ("q=answer+1&q=answer+5", [1, 5]),
        ("meta=host=h1&meta=host=h2", [1, 2]),
        ("meta=load=1.5&meta=load=2.5&meta=odd=true", [1]),
        ("q=3.5", [3]),
        ("abnormal=true", [1, 2, 3, 4]),
        ("abnormal=false", [0, 5]),
    ],
)
def test_every_list_selects_the_same_samples(rig, filters, expected):
    query = f"?run=run&step=0&{filters}"
    for route in ("samples", "search"):
        rows = rig.get(f"/api/v1/{route}{query}").json()["rows"]
        assert [row["sample_index"] for row in rows] == expected
    for path in ("/step", "/search"):
        shown = page(rig, path + query)
        assert shown.count('<tr id="row-') == len(expected)
        download = rig.get(link(shown, "Download")).text.splitlines()
        assert [json.loads(line)["sample_index"] for line in download] == expected
        assert page(rig, link(shown, "Overview") if path == "/search" else "/")


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        ("search?run=run&q=(&regex=true", 400, "missing )"),
        ("export?run=&reason=oom", 400, "`run` is missing"),
        ("samples?run=run&reason=oom", 400, "`step` is missing"),
        ("search?run=run&from_step=5&to_step=2", 400, "from_step=5 is above"),
        ("steps?run=run&from_step=5&to_step=2", 400, "from_step=5 is above"),
        ("search?run=run&reward_min=1&reward_max=0", 400, "reward_min=1.0 is above"),
        ("steps?run=run&dataset=d0&dataset=d1", 400, "only one is accepted"),
        ("search?run=run&run=tested&q=x", 400, "only one is accepted"),
        ("search?run=tested&q=answer", 404, "has only `split=eval`"),
    ],
)
def test_a_question_that_cannot_have_an_answer_gets_the_cause(rig, query, status, cause):
    answer = rig.get(f"/api/v1/{query}")
    assert (answer.status_code, cause in answer.json()["error"]) == (status, True)


def test_a_task_that_two_datasets_have_is_a_choice(rig):
    shown = page(rig, "/task", run="run", task=0)
    assert "2 datasets each have a task of this name" in shown
    assert "Prompt" not in shown
    assert "Prompt task 1" in text_of(page(rig, link(shown, "<bdi>d1</bdi>")))


def test_reasons_that_only_failures_record_are_a_share_of_all_samples(tmp_path):
    rig = Rig(tmp_path)
    write_jsonl(rig.run / "0.jsonl", [sample(n, None if n else "oom", task_id=1) for n in range(4)])
    rig.start(normal_endings=("unknown", "completed")).settle()
    assert rig.column("abnormal_ratio") == {0: 0.25}
    assert rig.rows("tasks")[0]["abnormal_ratio"] == 0.25
    rig.stop()
