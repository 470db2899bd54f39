"""Searching dumps against `grep -F`, and how the cost of an explanation grows."""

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
