"""Searching dumps against `grep -F`, and how the costs of explanations and changes grow."""

import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from bench.changed_runs import EDIT, real_text
from bench.harness import Result, Served, against, seconds, side_by_side
from bench.jsonl_dumps import long_row, short_row, write_rows
from exporter.config import Config
from exporter.ledger.roots import Root
from exporter.queries.explain import explain
from exporter.queries.parameters import ExplainQuery
from exporter.service import Service

STEPS, SAMPLES = 40, 512
NEEDLES = ("sandbox quota exceeded", "配额已用完")
SEARCH_TARGET = 5
EXPLAIN_TARGET = 10
CHANGES_SECONDS, CHANGES_MEGABYTES = 3, 300


def search(folder: Path) -> Iterator[Result]:
    """Through HTTP, following the cursor to the end. One sample of each step has each needle."""
    chance = random.Random(0)
    rows = [long_row(chance, index, with_tokens=index % 2 == 0) for index in range(SAMPLES)]
    for row, needle in zip(rows[100::200], NEEDLES, strict=False):
        row["response"] += needle
    run = folder / "dumps" / "run"
    files = [
        write_rows(run / f"{step}.jsonl", (row | {"seed": step} for row in rows))
        for step in range(STEPS)
    ]
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    with Served(run.parent, folder / "state", "--settle=0.1") as served:
        served.wait_for("/-/ready")
        for needle in NEEDLES:
            ours, theirs = side_by_side(
                partial(seconds, partial(_search_all, served, needle)),
                partial(seconds, partial(_grep, files, needle)),
            )
            yield Result(
                f"`/search` for {'ASCII' if needle.isascii() else 'escaped non-ASCII'} text "
                f"in {megabytes:.0f} MB of JSONL",
                f"{ours / theirs:.1f}x the time of `grep -F` {against(ours, theirs)}",
                f"at most {SEARCH_TARGET}x",
                ours / theirs <= SEARCH_TARGET,
            )


def _search_all(served: Served, needle: str) -> None:
    cursor, found = "", 0
    while cursor is not None:
        query = urlencode({"run": "run", "q": needle, "cursor": cursor})
        answer = json.loads(served.get(f"/api/v1/search?{query}") or b"")
        cursor, found = answer["next"], found + len(answer["rows"])
    assert found == STEPS, f"{found} of {STEPS} samples were found"


def _grep(files: list[Path], needle: str) -> None:
    """grep is told the one spelling that the files have."""
    command = ["grep", "-F", json.dumps(needle)[1:-1], *map(str, files)]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    assert output.count(b"\n") == STEPS


def explanation(folder: Path) -> Iterator[Result]:
    """Every sample has an error text and a trace id of its own, and every group its own task."""
    chance, sizes = random.Random(0), (10_000, 100_000)

    def row(index: int) -> dict[str, Any]:
        made, host = short_row(chance, index), chance.randrange(300)
        made["metadata"] |= {"host": f"host-{host}", "trace_id": chance.randbytes(8).hex()}
        if host < 20:
            made["metadata"]["stop_reason"] = f"env_error: no answer after {chance.random()} s"
        return made | {"prompt": f"task {index // 8}"}

    for size in sizes:
        for step in range(2):
            write_rows(folder / str(size) / f"{step}.jsonl", map(row, range(size)))
    with (
        tempfile.TemporaryDirectory() as state,
        Service([Root(str(folder))], Config(), Path(state)) as service,
    ):
        service.read_everything()

        def cpu_seconds(size: int) -> float:
            began = time.process_time()
            asked = ExplainQuery(str(size), step=1, name="env_error")
            assert explain(service.queries(None), asked).total > 10
            return time.process_time() - began

        small, large = side_by_side(*(partial(cpu_seconds, size) for size in sizes))
    yield Result(
        "`/explain` at ten times the samples (100,000)",
        f"{large / small:.1f}x {against(large, small)}",
        f"at most {EXPLAIN_TARGET}x",
        large / small <= EXPLAIN_TARGET,
    )


def changes(folder: Path) -> Iterator[Result]:
    """Real text, with a phrase planted in the later steps. The server starts on a ready index."""
    chance = random.Random(0)
    pieces = [text for modules in real_text().values() for module in modules for text in module]

    def row(step: int, index: int) -> dict[str, Any]:
        text = "\n".join(chance.choices(pieces, k=60))[:17_300]
        planted = f" {EDIT}" * (step >= STEPS // 2 and chance.random() < 0.15)
        return short_row(chance, index) | {
            "prompt": f"{step} {index // 8}",
            "response": text + planted,
        }

    for samples in (SAMPLES, 10 * SAMPLES):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            run, state = Path(own, "run"), Path(own, "state")
            for step in range(STEPS):
                write_rows(run / f"{step}.jsonl", (row(step, index) for index in range(samples)))
            with Service([Root(str(run))], Config(), state) as service:
                service.read_everything()
                service.lookout.look_at_everything()
            with Served(run, state) as served:
                served.wait_for("/-/ready")
                began, spent = time.perf_counter(), served.cpu_seconds()
                rows = served.rows(f"changes?run=run&from_step={STEPS // 2}")
                elapsed, megabytes = time.perf_counter() - began, served.peak_megabytes()
                spent = served.cpu_seconds() - spent
        assert rows[0]["phrase"] == EDIT, rows[:1]
        yield Result(
            f"`/changes`, 20 steps against 20, of {samples:,} samples of 18 KB",
            f"{elapsed:.1f} s ({spent:.1f} s of CPU), {megabytes:.0f} MB",
            f"at most {CHANGES_SECONDS} s and {CHANGES_MEGABYTES} MB",
            elapsed <= CHANGES_SECONDS and megabytes <= CHANGES_MEGABYTES,
        )
