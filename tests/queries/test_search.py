"""The filters, /search and /export."""

import asyncio
import gzip
import json

import pytest

from exporter.ingest.pool import WorkerCrashed
from exporter.queries import scan, search
from exporter.web.access import Gate
from exporter.web.app import make_app
from tests.support.dumps import lines, sample, samples, write, write_jsonl, write_pt

NEEDLE = 'Zürich "東京" 😀\tC:\\tmp/x'


def mixed():
    def row(n, reason="env_done", **fields):
        row = sample(n, reason, dataset="ab"[n >= 4], prompt=f"task {n // 4}", **fields)
        row["metadata"] |= {"host": f"h{n % 3}", "ok": n > 0, "heat": n / 2, "box": {"id": n}}
        return row

    return [
        row(0, "env_error: HTTP 429 after 3 s", reward=None, status="failed"),
        row(1, "env_error: HTTP 429 after 15 s", reward=-1),
        row(2, "env_error: HTTP 503", reward=0.5, response="a needle here"),
        row(3, reward=1, remove_sample=True),
        *(row(n, reward=0) for n in range(4, 8)),
    ]


def exported(rig, **params):
    response = rig.api("export", **params)
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.content.splitlines()]


def places(rows):
    return [(row["step"], row["sample_index"]) for row in rows]


def every_page(rig, **params):
    pages = [rig.api("search", **params).json()]
    while cursor := pages[-1]["next"]:
        pages.append(rig.api("search", **params, cursor=cursor).json())
    return pages


def history(rig, steps=5):
    for step in range(steps):
        rows = [sample(n, response="needle" if n % 4 < step else "hay") for n in range(8)]
        write_jsonl(rig.run / f"{step}.jsonl", rows)
    rig.settle()
    return [(s, n) for s in reversed(range(steps)) for n in range(8) if n % 4 < s]


def test_three_routes_share_the_filters(rig):
    write_pt(rig.run / "0.pt", mixed())
    task = rig.settle().rows("samples", step=0)[4]["task"]
    for filters, expected in [
        ({"reason": " env_error "}, [0, 1, 2]),
        ({"status": "failed"}, [0]),
        ({"dataset": "b"}, [4, 5, 6, 7]),
        ({"task": task}, [4, 5, 6, 7]),
        ({"meta": "host = h1"}, [1, 4, 7]),
        ({"meta": ["metadata.host=h0", "ok=true"]}, [3, 6]),
        ({"meta": "heat=1.5"}, [3]),
        ({"meta": "box.id=5"}, [5]),
        ({"meta": "absent=1"}, []),
        ({"detail": "429"}, [0, 1]),
        ({"cause": "env_error: HTTP 429 after <n> s"}, [0, 1]),
        ({"reward_min": ".5"}, [2, 3]),
        ({"reward_min": -1, "reward_max": "-0.5"}, [1]),
        ({"scored": "false"}, [0]),
        ({"trained": "false"}, [3]),
        ({"flat": "true"}, [4, 5, 6, 7]),
        ({"q": " needle "}, [2]),
        ({"q": "Needle"}, []),
        ({"q": "HTTP", "reward_max": 0}, [1]),
    ]:
        listed = rig.rows("samples", step=0, **filters), rig.rows("search", **filters)
        for rows in (*listed, exported(rig, **filters)):
            assert [row["sample_index"] for row in rows] == expected, filters


def test_a_metadata_key_and_its_value_may_hold_an_equals_sign(rig):
    rows = samples(4)
    for row, value in zip(rows, ("x=1", "x=2", "x=1", "x=2"), strict=True):
        row["metadata"]["pass@k=8"] = value
    write_jsonl(rig.run / "0.jsonl", rows)
    assert places(rig.settle().rows("search", meta="pass@k=8=x=2")) == [(0, 1), (0, 3)]


@pytest.mark.parametrize("form", ["escaped", "raw", "gzip", "pt"])
def test_text_is_found_however_it_is_stored(rig, form):
    rows = samples(4)
    rows[1]["response"] = f"{'x' * 9000} {NEEDLE} {'y' * 200}"
    rows[3]["metadata"]["messages"] = [{"role": "tool", "content": NEEDLE}]
    raw = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    {
        "escaped": lambda: write_jsonl(rig.run / "0.jsonl", rows),
        "raw": lambda: write(rig.run / "0.jsonl", raw),
        "gzip": lambda: write(rig.run / "0.jsonl.gz", gzip.compress(lines(rows))),
        "pt": lambda: write_pt(rig.run / "0.pt", rows),
    }[form]()
    long, short = rig.settle().rows("search", q=NEEDLE)
    assert long["match"] == f"…{'x' * 79} {NEEDLE} {'y' * 79}…"
    assert (short["sample_index"], short["match"]) == (3, NEEDLE)
    assert rig.rows("search", q="u00fc") == rig.rows("search", q=".*") == []


def test_the_first_page_counts_the_hits_of_every_step(rig):
    expected = history(rig)
    answer = rig.api("search", q="needle", limit=3).json()
    assert places(answer["rows"]) == expected[:3]
    assert [(h["step"], h["hits"], h["searched"]) for h in answer["hits"]] == [
        (step, 2 * step, 8) for step in (4, 3, 2, 1, 0)
    ]
    assert answer["total"] == 20
    counted = rig.api("search", q="needle", limit=0, from_step=1, to_step=2).json()
    assert (counted["rows"], counted["total"], counted["next"]) == ([], 6, None)


@pytest.mark.parametrize(("limit", "piece"), [(1, 1000), (4, 3), (4, 8), (100, 3)])
def test_the_cursor_gives_every_hit_once(rig, monkeypatch, limit, piece):
    monkeypatch.setattr(search, "SEARCH_SECONDS", 0)
    monkeypatch.setattr(scan, "PIECE_SAMPLES", piece)
    expected = history(rig)
    pages = every_page(rig, q="needle", limit=limit)
    assert places(row for page in pages for row in page["rows"]) == expected
    assert max(sum(step["searched"] for step in page["hits"]) for page in pages) <= 2 * piece
    assert places(exported(rig, q="needle")) == expected
    assert places(exported(rig, q="needle", limit=limit)) == expected[:limit]
    assert len(exported(rig, limit=limit)) == min(limit, 40)


def test_a_piece_is_bounded_in_bytes_and_holds_at_least_one_sample(rig, monkeypatch):
    monkeypatch.setattr(search, "SEARCH_SECONDS", 0)
    monkeypatch.setattr(scan, "PIECE_BYTES", 10)
    history(rig, steps=2)
    pages = every_page(rig, q="needle", limit=0)
    assert [page["total"] for page in pages] == [1, 0, 0, 0] * 2 + [0] * 8


def test_a_cursor_into_a_rewritten_step_starts_that_step_again(rig):
    history(rig)
    cursor = rig.api("search", q="needle", limit=3).json()["next"]
    write_jsonl(rig.run / "4.jsonl", samples(2, response="another needle"))
    assert places(rig.settle().rows("search", q="needle", cursor=cursor))[:2] == [(4, 0), (4, 1)]


def test_one_file_of_many_steps_is_searched_newest_first(rig):
    write_jsonl(rig.run / "log.jsonl", [sample(n, step=s) for s in range(3) for n in range(2)])
    assert places(rig.settle().rows("search", q="answer 1")) == [(2, 1), (1, 1), (0, 1)]
    assert places(exported(rig, to_step=1)) == [(1, 0), (1, 1), (0, 0), (0, 1)]


def test_dumps_that_cannot_be_read_are_named(rig):
    history(rig, steps=4)
    (rig.run / "3.jsonl").unlink()
    write_jsonl(rig.run / "1.jsonl", samples(8, response="something else"))
    answer = rig.api("search", q="needle").json()
    assert {row["step"] for row in answer["rows"]} == {2}
    deleted, changed = answer["unread"]
    assert (deleted["file"], deleted["samples"]) == (str(rig.run / "3.jsonl"), 8)
    assert "deleted" in deleted["cause"]
    assert (changed["from_step"], "changed" in changed["cause"]) == (1, True)
    assert rig.api("samples", step=3, q="needle").status_code == 410

    assert [row["step"] for row in exported(rig, q="needle") if "unread" in row] == [3, 1]
    gone = exported(rig, step=3)
    assert [(row["reward"], row["response"]) for row in gone[:2]] == [(0, None), (1, None)]
    assert "deleted" in gone[0]["unread"]


def test_an_export_holds_whole_samples(sample_runs):
    at = {"run": "miles-agent", "step": 549}
    response = sample_runs.api("export", **at, colour="red")
    assert "miles-agent-train-549.jsonl" in response.headers["content-disposition"]
    assert response.headers["ignored-parameters"] == "colour"
    rows = exported(sample_runs, **at)
    for row, listed in zip(rows, sample_runs.rows("samples", **at), strict=True):
        (full,) = sample_runs.rows("sample", **at, id=row["id"])
        assert row.items() >= (listed | at).items()
        assert all(row[key] == full[key] for key in ("prompt", "response", "metadata", "fields"))
    assert sample_runs.api("export", run="absent").status_code == 404
    assert sample_runs.api("export", run="").content == b""


def test_an_export_of_awkward_values_is_valid_json(rig):
    odd = {"nan": float("nan"), "half": "\ud800", "big": 10**40}
    write_jsonl(rig.run / "0.jsonl", [sample(0, response="a\n\udc00", metadata=odd)])
    (row,) = exported(rig.settle(), q="a\n")
    assert (row["response"], row["metadata"]["nan"]) == ("a\n\ufffd", None)


def test_a_worker_that_dies_gives_a_503(rig, monkeypatch):
    def crash(*_):
        raise WorkerCrashed("the worker process ended with status -9")

    history(rig, steps=1)
    monkeypatch.setattr(rig.context.workers, "stream", crash)
    for route in ("search", "export"):
        response = rig.api(route, q="needle")
        assert (response.status_code, "status -9" in response.text) == (503, True)


def test_an_export_that_fails_midway_is_left_unfinished(rig, monkeypatch, caplog):
    monkeypatch.setattr(scan, "PIECE_SAMPLES", 8)
    history(rig, steps=2)
    stream = rig.context.workers.stream

    def hang(*_):
        raise TimeoutError("reading made no progress")

    def once(*call):
        rig.context.workers.stream = hang
        return stream(*call)

    rig.context.workers.stream = once
    app, sent = make_app(rig.context, rig.exposition, Gate(token=None), False), []
    scope = {"type": "http", "method": "GET", "path": "/api/v1/export", "headers": []}

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope | {"query_string": b"run=run"}, asyncio.Event().wait, send))
    assert (sent[-1]["more_body"], sent[-1]["body"].count(b"\n")) == (True, 8)
    assert "an export was cut short: reading made no progress" in caplog.text


def test_steps_that_retention_dropped_are_named(rig):
    history(rig, steps=3)
    rig.start(retention=86400).wait(900 * 86400)
    (dropped,) = rig.api("search", q="needle").json()["unread"]
    assert (dropped["from_step"], dropped["to_step"], dropped["samples"]) == (0, 2, 24)
    assert ["`retention`" in row["unread"] for row in exported(rig)] == [True]
    assert rig.api("tasks").json()["complete"] is False
