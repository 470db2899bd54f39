import pytest

from exporter.queries import visits
from tests.support.dumps import sample, write_jsonl


def write_run(rig, low=0, high=1):
    """Six steps, each with a group of four for each task."""
    outcomes = {
        "easy": lambda step, n: True,
        "mixed": lambda step, n: n % 2,
        "never": lambda step, n: False,
        "regressed": lambda step, n: step < 4,
    }
    for step in range(6):
        rows = []
        for name, succeeds in outcomes.items():
            for n in range(4):
                reason = "timeout" if name == "never" and n == 0 else "env_done"
                row = sample(len(rows), reason, dataset="a", prompt=name)
                # A small reward for the right format is no success.
                row["reward"] = high if succeeds(step, n) else low + n * (high - low) / 100
                row["metadata"]["task_id"] = name
                rows.append(row)
        write_jsonl(rig.run / f"{step}.jsonl", rows)
    return rig.settle()


def names(rig, **params):
    return [row["task"] for row in rig.rows("tasks", **params)]


@pytest.mark.parametrize("scale", [(0, 1), (-1, 1), (-90, -10)])
def test_tasks_that_never_succeed_or_have_regressed_on_any_reward_scale(rig, scale):
    write_run(rig, *scale)
    assert names(rig, trend="never_succeeded") == ["never"]
    assert names(rig, trend="regressed") == ["regressed"]
    assert names(rig, trend="regressed", to_step=3) == []
    assert len(names(rig, trend="never_succeeded", success=scale[1] + 1)) == 4


def test_the_numbers_and_order_of_tasks(rig):
    assert names(write_run(rig)) == ["never", "mixed", "regressed", "easy"]
    assert names(rig, sort="-task", offset=1, limit=2) == ["never", "mixed"]
    assert names(rig, sort="reward_change")[0] == "regressed"
    assert names(rig, dataset="b") == []
    (row,) = rig.rows("tasks", sort="-abnormal_ratio", limit=1, from_step=1)
    expected = {"task": "never", "dataset": "a", "steps": 5, "samples": 20, "reward_mean": 0.015}
    expected |= {"abnormal_ratio": 0.25, "first_step": 1, "last_step": 5, "reward_change": 0}
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_the_history_of_a_task_links_to_its_samples(rig):
    rows = write_run(rig).rows("task", task="regressed")
    assert [round(row["reward_mean"]) for row in rows] == [1, 1, 1, 1, 0, 0]
    assert rig.rows("task", task="never")[0]["stop_reasons"] == {"timeout": 1, "env_done": 3}
    listed = rig.get(rows[0]["url"].replace("/step?", "/api/v1/samples?")).json()["rows"]
    assert [row["sample_index"] for row in listed] == [12, 13, 14, 15]


def test_a_prompt_is_one_task_across_steps_but_not_across_datasets(rig):
    for step in range(2):
        rows = [sample(n, group=n, dataset="ab"[n], prompt="same", reward=None) for n in range(2)]
        write_jsonl(rig.run / f"{step}.jsonl", rows)
    rows = rig.settle().rows("tasks", sort="dataset")
    assert [(r["dataset"], r["steps"], r["reward_mean"], r["trend"]) for r in rows] == [
        ("a", 2, None, None),
        ("b", 2, None, None),
    ]


def test_a_long_run_is_read_further_with_each_request(rig, monkeypatch):
    monkeypatch.setattr(visits, "BLOCK_STEPS", 2)
    monkeypatch.setattr(visits, "READING_SECONDS", 0)
    answer = write_run(rig).api("tasks").json()
    assert (answer["from_step"], answer["complete"], answer["reading"]) == (4, False, True)
    assert "ask again" in rig.api("task-ids").json()["error"]
    monkeypatch.setattr(visits, "READING_SECONDS", 60)
    answer = rig.api("tasks").json()
    assert (answer["from_step"], answer["to_step"], answer["complete"]) == (0, 5, True)


def test_a_change_is_found_wherever_it_lies_and_whatever_one_reward_is(rig):
    outcomes = {
        "early": lambda step, n: step < 1,
        "late": lambda step, n: step < 29,
        "for a while": lambda step, n: 12 <= step < 20,
        "hacked": lambda step, n: step >= 26,
        "easy": lambda step, n: 100 if (step, n) == (3, 0) else 1,
        "even": lambda step, n: (step + n) % 3 == 0,
        "ungraded": lambda step, n: None,
        "crashing": lambda step, n: 0,
    }
    for step in range(30):
        rows = []
        for name, outcome in outcomes.items():
            for n in range(4):
                reward = None if (won := outcome(step, n)) is None else float(won)
                talk = [
                    {"role": "system", "content": "Be brief."},
                    {"role": "user", "content": name},
                ]
                rows.append(sample(len(rows), prompt=talk, reward=reward, response=f"{step}"))
                rows[-1]["metadata"] |= {"error": "no image"} if name == "crashing" else {}
        write_jsonl(rig.run / f"{step}.jsonl", rows)
    rows = rig.settle().rows("tasks")
    assert {row["prompt"]: (row["trend"], row["change_step"]) for row in rows} == {
        "early": ("regressed", 1),
        "late": ("regressed", 29),
        "for a while": ("regressed", 20),
        "hacked": ("newly_solved", 26),
        "easy": ("always_solved", None),
        "even": (None, None),
        "ungraded": ("broken", None),
        "crashing": ("broken", None),
    }
    broken = {row["task"] for row in rows if row["trend"] == "broken"}
    assert set(rig.api("task-ids", trend="broken", limit=1).text.splitlines()) == broken
    assert "<bdi>hacked</bdi>" in rig.get("/tasks", run="run", trend="newly_solved").text
