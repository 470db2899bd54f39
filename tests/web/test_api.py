import pytest

from tests.support.dumps import expected_steps, name_of, sample, samples, write_jsonl, write_pt

ROUTES = (
    "steps",
    "ratios",
    "shifts",
    "samples",
    "groups",
    "siblings",
    "explain",
    "sample",
    "messages",
    "tokens",
)
LEAF = {"run": "miles-agent", "step": 549, "sample_index": 35147}


@pytest.mark.parametrize("expected", expected_steps(), ids=name_of)
def test_every_sample_of_the_sample_dumps(sample_runs, expected):
    at = {key: expected[key] for key in ("run", "split", "step")}
    listed = sample_runs.rows("samples", **at)
    assert len(listed) == len(expected["rows"])
    for row, wanted in zip(listed, expected["rows"], strict=True):
        key = {"sample_index": wanted["sample_index"], "occurrence": wanted["sample_occurrence"]}
        (full,) = sample_runs.rows("sample", **at, **key)
        messages = sample_runs.rows("messages", **at, **key)
        assert full.items() >= row.items()
        full["last_message"] = messages[-1]["content"] if messages else None
        assert {name: full[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)


def test_a_link_opens_its_own_leaf_however_the_list_was_made(rig):
    rows = [
        sample(7, "a", reward=0),
        sample(8, "b", reward=0.5),
        sample(7, "b", reward=1, response="second"),
    ]
    write_pt(rig.run / "0.pt", rows)
    rig.scan()
    for narrowed in ({"sort": "-reward"}, {"reason": "b", "offset": 1}):
        first = rig.rows("samples", step=0, **narrowed)[0]
        assert (first["sample_index"], first["sample_occurrence"], first["label"]) == (7, 1, "7 #2")
        assert "second" in rig.get(first["url"]).text
    assert "occurrence" not in rig.rows("samples", step=0)[0]["url"]
    assert rig.rows("sample", step=0, sample_index=7)[0]["reward"] == 0


def test_filters_sorting_and_paging(rig):
    rewards = (0.5, None, 1, 0, 1, None, 0.25, 2)
    write_pt(
        rig.run / "0.pt",
        [
            sample(n, "ba"[n % 2], reward=r, status="failed" if n > 5 else "completed")
            for n, r in enumerate(rewards)
        ],
    )
    rig.scan()

    def indices(**params):
        return [row["sample_index"] for row in rig.rows("samples", step=0, **params)]

    assert indices(sort="reward") == [3, 6, 0, 2, 4, 7, 1, 5]
    assert indices(sort="-reward") == [7, 2, 4, 0, 6, 3, 1, 5]
    assert indices(sort="stop_reason", limit=3, offset=3) == [7, 0, 2]
    assert indices(reason="a", status="failed", group=1) == [7]
    assert indices(reason="absent") == indices(group=5) == indices(offset=8) == []
    assert rig.api("samples", step=0, reason="a", limit=1).json()["total"] == 4


def test_groups_and_ratios(rig):
    write_pt(
        rig.run / "0.pt",
        [
            sample(n, group=g, reward=r)
            for n, (g, r) in enumerate([(5, 1), (2, 0), (5, 1), (2, 1), (9, None)])
        ],
    )
    write_pt(rig.run / "1.pt", samples(2, "timeout"))
    assert [tuple(row.values())[:5] for row in rig.scan().rows("groups", step=0)] == [
        (2, 2, 0.5, 0.5, False),
        (5, 2, 1, 0, True),
        (9, 1, None, None, False),
    ]
    assert [tuple(row.values()) for row in rig.rows("ratios")] == [
        (0, "env_done", 5, 1),
        (0, "timeout", 0, 0),
        (1, "env_done", 0, 0),
        (1, "timeout", 2, 1),
    ]
    write_pt(rig.run / "0.pt", samples(1))
    assert [row["step"] for row in rig.scan().rows("ratios")] == [0]
    assert [tuple(row.values()) for row in rig.rows("ratios", step=1)] == [(1, "timeout", 2, 1)]
    assert [(row["step"], row["superseded"]) for row in rig.rows("steps", step=1)] == [(1, True)]


def test_siblings_are_ordered_by_index_and_occurrence(sample_runs):
    labels = [row["label"] for row in sample_runs.rows("siblings", **LEAF)]
    assert labels[:4] == ["35147", "35147 #2", "35147 #3", "35148"]


@pytest.mark.parametrize("route", ROUTES)
def test_blank_variables_select_nothing(sample_runs, route):
    blank = dict.fromkeys(
        ("run", "split", "step", "sample_index", "occurrence", "reason", "limit"), ""
    )
    assert sample_runs.api(route, **blank).json() == {"rows": [], "total": 0}


@pytest.mark.parametrize(
    ("changed", "status", "cause"),
    [
        ({"step": "x"}, 400, "step=x: expected a whole number"),
        ({"step": "9" * 30}, 400, "expected a whole number"),
        ({"occurrence": -1}, 400, "occurrence=-1: expected a whole number >= 0"),
        ({"step": "null"}, 400, "expected a whole number"),
        ({"split": "test"}, 400, "expected one of eval, train"),
        ({"run": "../../etc/passwd"}, 404, "there is no run"),
        ({"run": "miles-agent/../miles-agent"}, 404, "there is no run"),
        ({"step": 5}, 404, "has no train step 5"),
        ({"occurrence": 3}, 404, "has no sample 35147 #4"),
        ({"revision": 2}, 410, "has been replaced"),
    ],
)
def test_errors(sample_runs, changed, status, cause):
    response = sample_runs.api("sample", **LEAF | changed)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert cause in response.json()["error"]
    assert sample_runs.get("/sample", **LEAF | changed).status_code == status


def test_the_page_size_has_a_limit(sample_runs):
    assert "<= 10000" in sample_runs.api("samples", **LEAF, limit=10_001).json()["error"]


@pytest.mark.parametrize(
    "path", ["/static/../app.py", "/static/%2e%2e/app.py", "/api/v1/nothing", "/run/"]
)
def test_there_is_nothing_else(sample_runs, path):
    assert sample_runs.get(path).status_code == 404


@pytest.mark.parametrize(("write", "name"), [(write_pt, "0.pt"), (write_jsonl, "0.jsonl")])
def test_a_changed_file_never_yields_another_text(rig, write, name):
    rows = [sample(n, response=f"{n}" * 9000, reward=1) for n in range(3)]
    write(rig.run / name, rows)
    rig.settle()
    write(rig.run / name, [rows[0], rows[1] | {"response": "1" * 4500 + "x" + "1" * 4499}, rows[2]])
    assert [rig.api("sample", step=0, sample_index=n).status_code for n in range(2)] == [200, 410]
    write(rig.run / name, [rows[0], rows[2], rows[1]])
    assert [rig.api("sample", step=0, sample_index=n).status_code for n in (1, 2)] == [410, 410]


def test_awkward_values_are_valid_json(rig):
    odd = {"nan": float("nan"), "half": "\ud800", "big": 10**40, "deep": [[float("inf")]]}
    write_jsonl(
        rig.run / "0.jsonl",
        [sample(0, "\ud800", reward=1e308, response="\udc00", metadata=odd)] * 2,
    )
    rig.settle()
    (row,) = rig.rows("sample", step=0, sample_index=0, max_chars=3)
    assert (row["response"], row["prompt"], row["metadata"]["nan"]) == ("\ufffd", "ta…", None)
    assert rig.steps()[0]["reward_mean"] is None
    for page in ("/run", "/step", "/sample"):
        assert rig.get(page, run="run", step=0, sample_index=0).status_code == 200
