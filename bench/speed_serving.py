"""What a running exporter costs: memory, scrapes, rescans, restarts and delay."""

import os
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from bench.harness import MEMORY_TARGET, Result, Served, against, duration, seconds, side_by_side
from bench.jsonl_dumps import short_row, write_rows, write_runs
from exporter.config import Config
from exporter.ledger.roots import Root
from exporter.service import Service

SCRAPES = 300


class _Recorded:
    def __init__(self, text: str) -> None:
        self.families = list(text_string_to_metric_families(text))

    def collect(self) -> Iterable[Metric]:
        return self.families


def scrapes(folder: Path) -> Iterator[Result]:
    dumps, chance = write_runs(folder / "dumps", runs=20, steps=100, samples=256), random.Random(0)
    stopping = threading.Event()
    step_text = write_rows(folder / "step", (short_row(chance, n) for n in range(256))).read_bytes()

    def keep_writing() -> None:
        written = 0
        while not stopping.wait(0.05):
            (dumps / f"run-{written % 20}" / f"{100 + written // 20}.jsonl").write_bytes(step_text)
            written += 1

    with Served(dumps, folder / "state", "--settle=1") as served:
        served.wait_for("/-/ready")
        writer = threading.Thread(target=keep_writing)
        writer.start()
        times = []
        for _ in range(SCRAPES):
            began = time.perf_counter()
            assert served.get("/metrics", Accept_Encoding="gzip")
            times.append(time.perf_counter() - began)
            time.sleep(0.1)
        stopping.set()
        writer.join()
        assert min(served.metric("rollout_current_step").values()) > 110
        recorded = _Recorded((served.get("/metrics") or b"").decode())
        peak = served.peak_megabytes()
    (theirs,) = side_by_side(partial(seconds, partial(generate_latest, recorded)))
    ours = float(np.percentile(times, 99))
    series = sum(len(family.samples) for family in recorded.families)
    yield Result(
        f"gzipped scrape of 20 runs x 100 steps ({series:,} series), 20 new steps a second",
        f"p99 1/{theirs / ours:.1f} of prometheus-client's encoding {against(ours, theirs)}",
        "1/5",
        theirs / ours >= 5,
    )
    yield Result(
        "peak memory in the same run",
        f"{peak:.0f} MB",
        f"{MEMORY_TARGET} MB",
        peak <= MEMORY_TARGET,
    )


def restart(folder: Path) -> Iterator[Result]:
    dumps, starts = write_runs(folder / "dumps", runs=1, steps=10_000, samples=64), []
    for _ in range(2):
        with Served(dumps, folder / "state", "--settle=1") as served:
            ready = served.wait_for("/-/ready")
            starts.append(
                (ready, sum(served.metric("rollout_exporter_ingest_seconds_count").values()))
            )
    (first, _), (second, reads) = starts
    yield Result(
        "restart on 10,000 indexed steps",
        f"{reads:.0f} dumps read; ready in {duration(second)}, against {duration(first)} at first",
        "none read",
        reads == 0,
    )


def rescan(folder: Path) -> Iterator[Result]:
    dumps = write_runs(folder / "dumps", runs=1, steps=1000, samples=1)
    for number in range(100_000):
        checkpoint = dumps / "run-0" / "checkpoints" / f"iter_{number // 100:07}"
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / f"__{number % 100}_0.distcp").touch()

    def bare_pass() -> None:
        with os.scandir(dumps / "run-0") as entries:
            for entry in entries:
                entry.stat()

    def many(work: Callable[[], object]) -> float:
        return seconds(lambda: [work() for _ in range(60)]) / 60

    with Service([Root(str(dumps))], Config(), folder / "state") as service:
        service.read_everything()
        ours, theirs = side_by_side(
            partial(many, service.watchers[0].turn), partial(many, bare_pass)
        )
    yield Result(
        "idle rescan of 1,000 dumps beside 100,000 checkpoint files",
        f"{ours / theirs:.1f}x a scandir and stat of the dumps {against(ours, theirs)}",
        "2x",
        ours / theirs <= 2,
    )


def delay(folder: Path) -> Iterator[Result]:
    dumps, chance, delays = (
        write_runs(folder / "dumps", runs=1, steps=1, samples=64),
        random.Random(0),
        [],
    )
    with Served(dumps, folder / "state", "--settle=1") as served:
        served.wait_for("/-/ready")
        for step in range(1, 41):
            time.sleep(chance.uniform(0.1, 0.4))
            write_rows(dumps / "run-0" / f"{step}.jsonl", (short_row(chance, n) for n in range(64)))
            began = time.perf_counter()
            while f'step="{step}"}} 64.0'.encode() not in (served.get("/metrics") or b""):
                time.sleep(0.005)
            delays.append(time.perf_counter() - began)
    yield Result(
        "file closed to visible in /metrics",
        f"median {duration(statistics.median(delays))}, worst of 40 {duration(max(delays))}",
        "1 s",
        max(delays) < 1,
    )


def growth(folder: Path) -> Iterator[Result]:
    def first_start(runs: int, steps: int, samples: int) -> tuple[float, float]:
        place = folder / f"{runs}-{steps}-{samples}"
        with Served(
            write_runs(place / "dumps", runs, steps, samples), place / "state", "--settle=0"
        ) as served:
            return served.wait_for("/-/ready"), served.peak_megabytes()

    time_before, memory_before = first_start(10, 100, 256)
    for grown, size in (
        ("steps", (10, 1000, 256)),
        ("samples", (10, 100, 2560)),
        ("runs", (100, 100, 256)),
    ):
        time_after, memory_after = first_start(*size)
        yield Result(
            f"10 runs x 100 steps x 256 samples, with ten times the {grown}",
            f"{time_after / time_before:.1f}x the time ({duration(time_after)}), "
            f"{memory_after / memory_before:.1f}x the memory ({memory_after:.0f} MB)",
            "10x",
            max(time_after / time_before, memory_after / memory_before) <= 10,
        )
