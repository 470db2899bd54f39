import pytest

from tests.support.dumps import expected_steps, name_of, sample, samples, write_jsonl, write_pt

ROUTES = (
    "steps",
    "ratios",
    "shifts",
    "datasets",
    "compare",
    "resumes",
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


def test_siblings_are_ordered_by_index_and_occurrence(rig):
    write_pt(rig.run / "0.pt", [sample(n, prompt=f"task {n // 4}") for n in (1, 0, 4, 1, 2)])
    labels = [row["label"] for row in rig.scan().rows("siblings", step=0, sample_index=2)]
    assert labels == ["0", "1", "1 #2", "2"]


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
        ({"revision": 1}, 410, "cannot be verified"),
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


def two_datasets(rig, steps=4):
    for step in range(steps):
        rows = [sample(n, dataset="a") for n in range(6)]
        rows += [sample(8, reason, dataset="b", reward=None) for reason in ("env_done", "oom")]
        write_pt(
            rig.run / f"{step}.pt", [row | {"remove_sample": row["index"] == 0} for row in rows]
        )
    return rig.settle()


def test_steps_and_ratios_of_a_range_and_a_dataset(rig, monkeypatch):
    two_datasets(rig)
    decoded, summaries = [], rig.service.catalog.index.summaries
    monkeypatch.setattr(
        rig.service.catalog.index,
        "summaries",
        lambda steps: decoded.extend(steps) or summaries(steps),
    )
    assert rig.column("samples", from_step=1, to_step="002", dataset="b") == {1: 2, 2: 2}
    assert [step.step for step in decoded] == [1, 2]
    assert rig.column("samples", last=1, dataset="absent") == {3: 0}
    row = rig.steps(step=0)[0]
    assert (row["episodes"], row["masked"], row["datasets"]) == (7, 1, {"a": 6, "b": 2})
    assert (row["abnormal_ratio"], row["unscored_ratio"]) == (0.125, 0.25)

    def ratios(**params):
        return {row["name"]: row["ratio"] for row in rig.rows("ratios", from_step=3, **params)}

    assert ratios(dataset="b") == {"env_done": 0.5, "oom": 0.5}
    assert ratios(signal="episode_stop_reason") == {"env_done": 6 / 7, "oom": 1 / 7}


def test_the_numbers_of_each_dataset_and_of_several_runs(rig):
    write_pt(rig.dumps / "other" / "7.pt", samples(2, "oom"))
    keys = ("step", "dataset", "share", "abnormal_ratio", "reward_mean")
    assert [tuple(map(row.get, keys)) for row in two_datasets(rig).rows("datasets", last=1)] == [
        (3, "a", 0.75, 0, 0.5),
        (3, "b", 0.25, 0.5, None),
    ]
    rows = rig.rows("compare", run=["other", "", "absent", "run", "other"], from_step=3)
    assert [tuple(row.values()) for row in rows] == [
        ("other", 7, 0.5, 1, 0, 2, 5),
        ("run", 3, 0.5, 0.125, 0.25, 2, 5),
    ]


def test_latest_is_the_current_step_also_after_a_resume(rig):
    assert two_datasets(rig).rows("samples", step="latest")[0]["step"] == 3
    assert rig.rows("samples", step=["latest", "1", ""])[0]["step"] == 1
    assert rig.rows("samples", step="latest", split="eval") == []
    write_pt(rig.run / "1.pt", samples(3, response="again"))
    assert rig.settle().column("samples", step="latest") == {1: 3}
    assert [(row["attempt"], row["step"]) for row in rig.rows("resumes")] == [(2, 1)]


def test_unknown_parameters_are_listed(sample_runs):
    assert "ignored" not in sample_runs.api("sample", **LEAF).json()
    answer = sample_runs.api("sample", **LEAF, reson="oom", blank="").json()
    assert (answer["total"], answer["ignored"]) == (1, ["reson"])


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("meta", "host", "key=value"),
        ("reward_min", "nan", "a number"),
        ("reward_max", "1e999", "a number"),
        ("trained", "maybe", "true or false"),
        ("cursor", "7", "the `next` of an earlier answer"),
        ("from_step", "1.5", "a whole number"),
    ],
)
def test_a_wrong_filter_says_what_it_expects(sample_runs, name, value, expected):
    response = sample_runs.api("search", **LEAF, **{name: value})
    assert response.status_code == 400
    assert response.json()["error"] == f"{name}={value}: expected {expected}"


def test_a_link_carries_the_id_and_opens_that_sample_or_none(rig):
    rows = [sample(n) | {"index": f"episode-{n}", "group_index": "group-a"} for n in range(3)]
    write_pt(rig.run / "0.pt", rows)
    second = rig.settle().rows("samples", step=0)[1]
    assert (second["sample_id"], second["group_id"]) == ("episode-1", "group-a")
    assert rig.rows("groups", step=0)[0]["group_id"] == "group-a"

    def opened(row):
        return rig.get(row["url"].replace("/sample?", "/api/v1/sample?"))

    write_jsonl(rig.dumps / "log" / "0.jsonl", rows)
    first, second, _ = rig.settle().rows("samples", run="log", step=0)
    write_jsonl(rig.dumps / "log" / "0.jsonl", [rows[1], rows[0] | {"response": "new"}])
    rig.settle()
    assert opened(second).json()["rows"][0]["response"] == "answer 1"
    assert opened(first).status_code == 410


def test_a_run_carries_its_verdict_and_its_worst_shift(rig):
    for step in range(13):
        rows = [sample(n, "oom" if step == 12 and n % 2 else "env_done") for n in range(64)]
        write_pt(rig.run / f"{step}.pt", rows)
    (run,) = rig.settle().rows("runs")
    (shift,) = rig.rows("shifts")
    assert (run["state"], run["severity"], run["shift"]) == ("shifted", "critical", shift)
    assert shift["summary"] == "stop reason oom rose from 0% to 50% since step 12"
    filters = {name: value for name, value in shift["filters"].items() if value}
    assert rig.api("samples", step=shift["detected_step"], **filters).json()["total"] == 32
