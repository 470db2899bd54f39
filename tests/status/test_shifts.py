"""How the detector's verdicts reach the metrics and the API."""

import os

import pytest

from exporter.ingest import watcher
from tests.support.dumps import append, lines, sample, write, write_jsonl, write_pt


def batch(failing=0, size=64):
    def row(n):
        broken = n % 2 == 0 and n // 2 < failing
        reason = f"env_error: box {n:07x}f1 lost after {n} s" if broken else "env_done"
        row = sample(n, reason, group=n // 8, dataset="ab"[n // 4 % 2])
        row["metadata"] |= {"zone": "west" if n % 2 else "east", "seed": n}
        return row

    return [row(n) for n in range(size)]


def history(rig, steps=range(12), failing=0, extension="pt", pace=60):
    for step in steps:
        path = (write_pt if extension == "pt" else write_jsonl)(
            rig.run / f"{step}.{extension}", batch(failing)
        )
        os.utime(path, (rig.now() - pace * (steps[-1] - step + 1),) * 2)


def firing(rig):
    return [
        (s.labels["name"], int(s.labels["start_step"]))
        for s in rig.scrape().select("rollout_finding", kind="jump")
    ]


def test_a_shift_in_the_metrics_the_api_and_the_pages(rig):
    history(rig)
    rig.scan()
    history(rig, [12], failing=24)
    scrape = rig.scan().scrape()
    labels = {
        "signal": "stop_reason",
        "name": "env_error",
        "direction": "up",
        "start_step": 12,
        "detected_step": 12,
    }
    values = [
        scrape.value(f"rollout_finding{name}", **labels) for name in ("", "_baseline", "_current")
    ]
    assert values == [1, 0, 0.375]
    assert scrape.by("signal", "rollout_ending_normal") == {"stop_reason": 1, "status": 1}
    (shift,) = rig.rows("shifts")
    assert shift.items() >= (labels | {"end_step": None, "baseline": 0, "current": 0.375}).items()
    assert "rose from 0% to 38% since step 12" in rig.get("/run", run="run").text
    assert "box &lt;id&gt; lost after &lt;n&gt; s" in rig.get(shift["url"]).text
    assert rig.rows("runs")[0]["state"] == "shifted"


def test_pages_put_a_reason_before_its_status_and_explain_the_two_once(rig):
    history(rig)
    rows = batch(failing=24)
    for row in rows[:48:2]:
        row["status"] = "failed"
    write_pt(rig.run / "12.pt", rows)
    assert {r["name"] for r in rig.scan().rows("explain", step=12)} == {"env_error", "failed"}
    assert rig.get("/step", run="run", step=12).text.count("metadata.zone") == 1
    page = rig.get("/run", run="run").text
    assert page.index("Stop reason env_error") < page.index("Status failed")


def test_a_shift_between_two_scrapes_fires_for_five_minutes_also_across_a_restart(rig):
    history(rig)
    rig.scan()
    history(rig, [12], failing=30)
    history(rig, range(13, 20), pace=1)
    assert firing(rig.scan()) == [("env_error", 12)]
    assert rig.rows("shifts")[0]["end_step"] == 13
    assert firing(rig.start().wait(280)) == [("env_error", 12)]
    rig.elapsed += 21
    assert firing(rig) == []


def test_a_paused_partial_step_does_not_page(rig):
    rows = [sample(n, turns=1 if n < 40 else 12, group=n % 8) for n in range(64)]
    for step in range(12):
        os.utime(write_jsonl(rig.run / f"{step}.jsonl", rows), (rig.now() - 600 * (12 - step),) * 2)
    rig.settle()
    # Short episodes finish first, so the step's first lines look like a collapse of turns.
    path = write_jsonl(rig.run / "12.jsonl", rows[:40])
    assert rig.settle().wait(300).steps()[12]["settled"]
    assert firing(rig) == []
    append(path, lines(rows[40:]))
    assert firing(rig.settle().wait(1000)) == rig.rows("shifts") == []


@pytest.mark.parametrize("release", ["a later step", "a usual step's time"])
def test_a_short_step_is_judged_in_the_end(rig, release):
    history(rig, extension="jsonl", pace=600)
    rig.settle()
    write_jsonl(rig.run / "12.jsonl", batch(failing=20, size=40))
    assert firing(rig.settle()) == []
    if release == "a later step":
        write_jsonl(rig.run / "13.jsonl", batch(size=1))
    assert firing(rig.wait(0 if release == "a later step" else 600)) == [("env_error", 12)]


def test_a_backlog_is_read_newest_first_and_once_and_pages_for_nothing_old(rig, monkeypatch):
    monkeypatch.setattr(watcher, "READING_SPELL", 0.05)
    for step in range(120):
        write_pt(rig.run / f"{step}.pt", batch(failing=8 * (60 <= step < 70), size=16))
    rig.start()
    while rig.service.watchers[0].turn():
        assert rig.get("/-/ready").status_code == 503
        assert rig.metric("rollout_current_step") == 119
        assert b'kind="jump"' not in rig.exposition.scrape().content
    assert rig.get("/-/ready").status_code == 200
    assert list(dict.fromkeys(rig.reads)) == [str(rig.run / f"{n}.pt") for n in range(119, -1, -1)]
    shifts = rig.scan().rows("shifts")
    assert ([(s["start_step"], s["end_step"]) for s in shifts], firing(rig)) == ([(60, 70)], [])
    rig.reads.clear()
    assert (rig.start().scan().rows("shifts"), firing(rig), rig.reads) == (shifts, [], [])


def test_late_arrivals_give_the_same_verdicts_as_steps_in_order(rig):
    order = [*range(0, 30, 2), *range(29, 0, -2)]
    for run, steps in (("run", sorted(order)), ("late", order)):
        for step in steps:
            write_pt(rig.dumps / run / f"{step}.pt", batch(failing=24 * (15 <= step < 20)))
            rig.scan()
    in_order, late = (
        [{**row, "url": ""} for row in rig.rows("shifts", run=run)] for run in ("run", "late")
    )
    assert (in_order, len(late)) == (late, 1)


def test_superseded_steps_take_their_shift_with_them(rig):
    history(rig)
    history(rig, [12, 13], failing=24)
    assert firing(rig.scan()) == [("env_error", 12)]
    write_pt(rig.run / "10.pt", [row | {"response": "redone"} for row in batch()])
    assert firing(rig.scan()) == rig.rows("shifts") == []


@pytest.mark.parametrize("how", ["finished", "retired"])
def test_a_run_retires_until_its_next_dump(rig, how):
    history(rig)
    history(rig, [12], failing=24)
    assert (rig.scan().metric("rollout_run_retired"), len(firing(rig))) == (0, 1)
    if how == "finished":
        os.utime(write(rig.run / "FINISHED", b""), (rig.now() - 30,) * 2)
    rig.wait(6 * 3600 if how == "retired" else 0)
    assert (rig.metric("rollout_run_retired"), firing(rig), rig.rows("runs")[0]["state"]) == (
        1,
        [],
        how,
    )
    history(rig, [13], failing=24, pace=0)
    assert (rig.scan().metric("rollout_run_retired"), len(firing(rig))) == (0, 1)


def test_a_slow_run_is_given_longer(rig):
    history(rig, pace=3600)
    assert rig.scan().rows("runs")[0]["state"] == "active"
    assert rig.wait(10 * 3600).metric("rollout_run_retired") == 0
    assert rig.rows("runs")[0]["state"] == "silent"
    assert rig.wait(10 * 3600).metric("rollout_run_retired") == 1
