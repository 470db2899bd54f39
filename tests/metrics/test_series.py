import gzip
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from exporter.metrics.families import FAMILIES
from tests.support.dumps import (
    append,
    expected_steps,
    lines,
    name_of,
    sample,
    samples,
    write_jsonl,
    write_pt,
)
from tests.support.tools import REPO, RUNS, require

GOLDEN = Path(__file__).with_name("golden.prom")
OPENMETRICS = "application/openmetrics-text;version=1.0.0"


@pytest.mark.parametrize("expected", expected_steps(), ids=name_of)
def test_the_sample_dumps(sample_runs, expected):
    scrape, size = sample_runs.scrape(), expected["samples"]
    at = {key: expected[key] for key in ("run", "split", "step")}
    assert scrape.value("rollout_step_samples", **at) == size
    assert scrape.by("reason", "rollout_step_stop_reason_total", **at) == expected["stop_reasons"]
    for label, metric, key in (
        ("reason", "stop_reason", "stop_reasons"),
        ("status", "status", "statuses"),
    ):
        ratios = scrape.by(label, f"rollout_step_{metric}_ratio", **at)
        assert {k: v for k, v in ratios.items() if v} == {
            k: n / size for k, n in expected[key].items()
        }
    turns = {
        f"p{float(q) * 100:.0f}": v
        for q, v in scrape.by("quantile", "rollout_step_turns", **at).items()
    }
    turns |= {
        k: v
        for k in ("min", "mean", "max")
        if (v := scrape.value(f"rollout_step_turns_{k}", **at)) is not None
    }
    assert turns == (expected["turns"] or {})


@pytest.fixture
def golden_rig(rig):
    shutil.copytree(RUNS / "miles-agent", rig.dumps / "miles-agent")
    for step in range(7):
        write_pt(
            rig.run / f"{step}.pt",
            samples(32, "env_done" if step < 6 else 'a "b"\\\nc', turns=2 if step < 6 else 9),
        )
    parts = {"score": 1, "format": 0.5}
    write_jsonl(
        rig.dumps / "text" / "0.jsonl", samples(2, response_length=None, reward=parts, dataset="a")
    )
    rig.elapsed = 1_700_000_300 - rig.now()
    for age, path in enumerate(sorted(rig.dumps.rglob("*.*"))):
        os.utime(path, (1_700_000_000 + 10 * age,) * 2)
    rig.start(steps_window=2).settle()
    rig.send("POST", "/api/v1/notes", json={"run": "run", "text": "private"}).raise_for_status()
    return rig


def test_the_golden_scrape(golden_rig):
    """UPDATE_GOLDEN=1 rewrites it."""
    text = golden_rig.scrape().text.replace(str(golden_rig.dumps), "/dumps")
    text = re.sub(
        r"(?m)^(rollout_exporter_(last_scan|ingest|config_last_reload_success_)\S*) .*",
        r"\1 0",
        text,
    )
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()
    of_categories = {name for name in FAMILIES if name.endswith("_signal_ratio")}
    assert (
        set(re.findall(r"(?m)^# TYPE (\w+?)(?:_total)? ", text)) == FAMILIES.keys() - of_categories
    )
    check = subprocess.run(
        [require("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, "")


def test_openmetrics_and_gzip_hold_the_same_series(golden_rig):
    plain = golden_rig.scrape().samples
    assert len({(s.name, tuple(sorted(s.labels.items()))) for s in plain}) == len(plain)
    for _ in range(2):
        body = golden_rig.exposition.scrape(OPENMETRICS, "gzip")
        assert body.headers["Content-Type"].startswith("application/openmetrics-text")
        assert body.headers["Content-Encoding"] == "gzip"
        families = text_string_to_metric_families(gzip.decompress(body.content).decode())
        assert [s[:3] for family in families for s in family.samples] == [s[:3] for s in plain]


def test_every_metric_is_documented():
    manual = (REPO / "docs" / "metrics.md").read_text()
    names = (name + "_total" * (family.type == "counter") for name, family in FAMILIES.items())
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(("write", "extension"), [(write_pt, "pt"), (write_jsonl, "jsonl")])
def test_an_empty_step_is_a_step(rig, write, extension):
    for step, size in enumerate((8, 0, 8)):
        write(rig.run / f"{step}.{extension}", samples(size))
    scrape = rig.settle().settle().scrape()
    assert scrape.by("step", "rollout_step_samples") == {"0": 8, "1": 0, "2": 8}
    assert rig.counters() == {"env_done": 16}
    assert {s.name for s in scrape.samples if s.labels.get("step") == "1"} == {
        "rollout_step_samples",
        "rollout_step_attempt",
    }
    for page in ("/", "/run", "/step"):
        assert rig.get(page, run="run", step=1).status_code == 200


def test_a_missing_reason_is_unknown_and_never_a_zero(rig, caplog):
    for step in range(3):
        write_jsonl(rig.run / f"{step}.jsonl", samples(4, metadata=None))
        scrape = rig.settle().scrape()
    assert scrape.by("reason", "rollout_latest_stop_reason_ratio") == {"unknown": 1}
    assert scrape.value("rollout_step_recorded_ratio", step=0, field="stop_reason") == 0
    assert caplog.text.count("--stop-reason.fallback") == 1


def test_a_reason_seen_in_the_window_is_an_explicit_zero_elsewhere(rig):
    write_pt(rig.run / "0.pt", samples(4, "timeout"))
    write_pt(rig.run / "1.pt", samples(4))
    scrape = rig.start(steps_window=2).scan().scrape()
    assert scrape.by("step", "rollout_step_stop_reason_ratio", reason="timeout") == {"0": 1, "1": 0}
    assert scrape.value("rollout_latest_stop_reason_ratio", reason="timeout") == 0
    write_pt(rig.run / "2.pt", samples(4))
    scrape = rig.scan().scrape()
    assert scrape.by("step", "rollout_step_samples") == {"1": 4, "2": 4}
    assert scrape.select("rollout_step_stop_reason_ratio", reason="timeout") == []
    assert rig.counters() == {"timeout": 4, "env_done": 8}


def test_only_the_most_recently_active_runs_have_step_series(rig):
    for age, name in enumerate("abc"):
        os.utime(write_pt(rig.dumps / name / "0.pt", samples(2)), (rig.now() - 100 - age,) * 2)
    assert rig.start(max_runs=2).scan().scrape().by("run", "rollout_step_samples").keys() == {
        "a",
        "b",
    }
    write_pt(rig.dumps / "c" / "1.pt", samples(2))
    scrape = rig.scan().scrape()
    assert scrape.by("run", "rollout_step_samples").keys() == {"a", "c"}
    assert scrape.by("run", "rollout_stop_reason_total") == {"a": 2, "b": 2, "c": 4}


@pytest.mark.parametrize(
    ("steps", "size", "repeats"),
    [(1, 10_000, 1), (35, 1, 1), (35, 8, 8)],
    ids=["flood", "drip", "by group"],
)
def test_one_off_texts_leave_room_for_a_frequent_reason(rig, steps, size, repeats):
    for step in range(steps):
        noise = [sample(n, f"error {step}-{n // repeats}", group=n // 8) for n in range(size)]
        write_jsonl(
            rig.run / f"{step}.jsonl", noise + [sample(size + n, group=9999) for n in range(56)]
        )
        before = rig.settle().counters()
    write_jsonl(
        rig.run / "99.jsonl", [sample(n, "sandbox_oom" if n < 30 else f"e{n}") for n in range(100)]
    )
    scrape, after = rig.settle().scrape(), rig.counters()
    assert scrape.value("rollout_step_stop_reason_ratio", step=99, reason="sandbox_oom") == 0.3
    assert (
        len({s.labels["reason"] for s in scrape.samples if "reason" in s.labels} - {"__other__"})
        <= 32
    )
    for step in (0, steps - 1, 99):
        assert sum(
            scrape.by("reason", "rollout_step_stop_reason_ratio", step=step).values()
        ) == pytest.approx(1)
    assert all(after[label] >= count for label, count in before.items())
    assert sum(after.values()) == steps * (size + 56) + 100
    assert len(rig.steps()[99]["stop_reasons"]) == 71
    assert rig.api("samples", step=99, reason="__other__").json()["total"] == 70


def test_texts_that_each_fill_one_group_leave_room_for_a_frequent_reason(rig):
    for step in range(40):
        write_pt(
            rig.run / f"{step}.pt",
            [sample(n, "env_done" if n > 3 else f"box {step}") for n in range(8)],
        )
    rig.scan()
    write_pt(rig.run / "40.pt", samples(8, "sandbox_oom"))
    assert rig.scan().counters()["sandbox_oom"] == 8


def test_a_reason_that_gets_its_label_late_leaves_its_past_where_it_was(rig):
    write_pt(rig.run / "0.pt", [sample(n, f"r{n}") for n in range(40)])
    assert rig.scan().counters() == {"__other__": 40}
    write_pt(rig.run / "1.pt", samples(10, "r0"))
    assert rig.scan().start().scan().counters() == {"__other__": 40, "r0": 10}
    assert rig.scrape().by("reason", "rollout_step_stop_reason_total", step=0) == {"__other__": 40}


def test_datasets_have_counters_and_the_numbers_of_their_last_ten_steps(rig):
    for step in range(12):
        a = [sample(n, "oom" if step < 2 else "env_done", dataset="a") for n in range(4)]
        b = [sample(4, "timeout", dataset="b", turns=9, reward=None if step % 2 else -3.0)]
        b += [sample(n, dataset="b", turns=1, reward=2.0) for n in (5, 6, 7)]
        write_pt(
            rig.run / f"{step}.pt", [*a, *b, sample(8, dataset="c", metadata=None, reward=None)]
        )
    scrape = rig.scan().scrape()

    def recent(name, by="dataset", **labels):
        return pytest.approx(scrape.by(by, f"rollout_dataset_recent_{name}", **labels))

    counters = scrape.by("reason", "rollout_dataset_stop_reason_total", dataset="a")
    assert counters == {"oom": 8, "env_done": 40}
    assert scrape.by("dataset", "rollout_dataset_status_total") == {"a": 48, "b": 48, "c": 12}
    assert recent("samples") == {"a": 40, "b": 40, "c": 10}
    assert recent("stop_reason_ratio", "reason", dataset="a") == {"oom": 0, "env_done": 1}
    assert recent("stop_reason_ratio", reason="timeout") == {"b": 0.25}
    assert recent("reward_mean") == {"a": 0.5, "b": (30 * 2 - 5 * 3) / 35}
    assert recent("turns_mean") == {"a": 2, "b": 3}


def test_the_datasets_beyond_the_cap_are_added_together(rig):
    for step in range(3):
        write_pt(rig.run / f"{step}.pt", [sample(n, dataset=f"d{n % 50}") for n in range(200)])
    scrape = rig.start(max_reason_labels=8).scan().scrape()
    for name in ("rollout_dataset_recent_samples", "rollout_dataset_status_total"):
        counts = scrape.by("dataset", name)
        assert (len(counts) <= 9, "__other__" in counts, sum(counts.values())) == (True, True, 600)


def test_the_latest_ratios_show_a_growing_step_once_it_is_far_beyond_its_usual_size(rig):
    for step in range(10):
        os.utime(
            write_jsonl(rig.run / f"{step}.jsonl", samples(16)),
            (rig.now() - 600 * (10 - step),) * 2,
        )
    rig.settle()
    shown = []
    for first in range(0, 96, 8):
        append(rig.run / "10.jsonl", lines(sample(first + n, "outage") for n in range(8)))
        shown.append(rig.wait(3).metric("rollout_latest_stop_reason_ratio", reason="outage"))
    assert (shown[:2], shown[-1], rig.steps()[10]["settled"]) == ([0, 0], 1, False)


def test_a_backlog_is_not_encoded_at_each_of_its_turns(rig):
    write_pt(rig.run / "0.pt", samples(1))
    store = rig.scan().service.snapshots
    (run,) = store.runs.values()

    def exported_after_publishing(steps, caught_up):
        train = run.splits["train"]
        window = tuple(replace(train.window[0], step=step) for step in steps)
        store.runs = {
            run.id: replace(
                run, splits={"train": replace(train, window=window)}, caught_up=caught_up
            )
        }
        rig.exposition.prepare()
        return max(map(int, rig.scrape().by("step", "rollout_step_samples")))

    assert exported_after_publishing(range(100), caught_up=False) == 0
    rig.elapsed += 10
    assert exported_after_publishing(range(100, 200), caught_up=False) == 199
    assert exported_after_publishing(range(200, 300), caught_up=True) == 299


def test_the_pace_is_the_last_the_recent_and_the_usual_time_between_dumps(rig):
    for step, age in enumerate((1000, 940, 880, 820, 760, 560, 260)):
        os.utime(write_pt(rig.run / f"{step}.pt", samples(1)), (int(rig.now()) - age,) * 2)
    paces = [
        rig.scan().metric(f"rollout_{kind}_step_duration_seconds")
        for kind in ("last", "recent", "usual")
    ]
    assert paces == pytest.approx([300, 200, 60], abs=1)


def test_a_name_that_is_not_utf8_breaks_nothing(rig):
    write_pt(rig.dumps / os.fsdecode(b"caf\xe9") / "0.pt", samples(1))
    assert rig.scan().start().scan().scrape().by("run", "rollout_attempt") == {"caf\ufffd": 1}
    assert rig.get("/sample", run="caf\ufffd", step=0, sample_index=0).status_code == 200
