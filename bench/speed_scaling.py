"""Whether costs follow the question, and not the length of the run or the size of the step."""

import io
import json
import os
import pickle
import random
import subprocess
import tarfile
import threading
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from bench.harness import Result, Served, against, duration, seconds, side_by_side
from bench.jsonl_dumps import short_row, write_rows, write_runs
from exporter.config import Config
from exporter.ledger.roots import Root
from exporter.service import Service

RELEASE = "355c043"
REPO = Path(__file__).parents[1]
FLAT = 1.5
PARALLEL_REQUESTS = 10
PARALLEL_MEGABYTES = 200


def workers(folder: Path) -> Iterator[Result]:
    chance, steps = random.Random(0), 48
    rows = [
        short_row(chance, n) | {"tokens": [chance.randrange(150_000) for _ in range(4000)]}
        for n in range(1024)
    ]
    content = pickle.dumps({"samples": rows}, protocol=2)
    (folder / "run").mkdir()
    for step in range(steps):
        with zipfile.ZipFile(folder / "run" / f"{step}.pt", "w") as archive:
            archive.writestr("0/data.pkl", content)
    write_runs(folder / "short", runs=1, steps=600, samples=1024)
    states, answers = count(), set()

    def first_start(dumps: Path, number: int) -> float:
        with Served(
            dumps, folder / f"{next(states)}", f"--workers={number}", "--settle=0"
        ) as served:
            elapsed = served.wait_for("/-/ready")
            steps = served.rows(f"steps?run={served.rows('runs')[0]['run']}")
            answers.add(json.dumps([row | {"url": 0} for row in steps]))
            return elapsed

    for work, name, target in (
        (f"{steps} `.pt` steps", "run", 1.6),
        ("600 steps of 1,024 rows of 200 bytes", "short", 1.7),
    ):
        answers.clear()
        one, two = side_by_side(*(partial(first_start, folder / name, n) for n in (1, 2)), rounds=3)
        assert len(answers) == 1, "the number of workers changed the result"
        yield Result(
            f"first start on {work}, two workers against one",
            f"{one / two:.2f}x the speed {against(two, one)}, same results",
            f"{target}x",
            one / two >= target,
        )


def small_steps(folder: Path) -> Iterator[Result]:
    dumps = write_runs(folder / "dumps", runs=1, steps=20_000, samples=64)
    archive = subprocess.check_output(["git", "archive", RELEASE, "exporter", "docs"], cwd=REPO)
    with tarfile.open(fileobj=io.BytesIO(archive)) as release:
        release.extractall(folder / RELEASE, filter="data")

    def start(source: Path) -> tuple[float, float]:
        """The time until it is ready, and the CPU time."""
        environment = os.environ | {"PYTHONPATH": str(source)}
        state = folder / f"state-{source.name}"
        with Served(dumps, state, "--settle=1", environment=environment) as served:
            elapsed = served.wait_for("/-/ready")
            assert list(served.metric("rollout_current_step").values()) == [19_999]
            return elapsed, served.cpu_seconds()

    sources = REPO, folder / RELEASE
    ours, theirs = (start(each)[1] for each in sources)
    yield Result(
        "first start on 20,000 steps of 64 samples",
        f"{ours / theirs:.2f} of the CPU time of the last release {against(ours, theirs)}",
        "0.5",
        ours / theirs <= 0.5,
    )
    restarts = (partial(lambda source: start(source)[0], each) for each in sources)
    ours, theirs = side_by_side(*restarts, rounds=3)
    yield Result(
        "restart on those steps",
        f"{ours / theirs:.2f} of the time of the last release {against(ours, theirs)}",
        "0.33",
        ours / theirs <= 1 / 3,
    )
    size = (folder / f"state-{REPO.name}" / "index.sqlite").stat().st_size / (20_000 * 64)
    yield Result("their index", f"{size:.0f} bytes a row", "150", size < 150)


def flat_costs(folder: Path) -> Iterator[Result]:
    def compare(work: str, small: Callable[[], float], large: Callable[[], float]) -> Result:
        before, after = side_by_side(small, large, rounds=21)
        figure = f"{after / before:.2f}x the time {against(after, before)}"
        return Result(work, figure, f"{FLAT}x", after / before <= FLAT)

    def fetch(served: Served, path: str) -> float:
        began = time.perf_counter()
        assert served.get(path)
        return time.perf_counter() - began

    def serve(stack: ExitStack, steps: int, samples: int) -> Served:
        place = folder / f"{steps}-{samples}"
        dumps = write_runs(place / "dumps", runs=1, steps=steps, samples=samples)
        served = stack.enter_context(Served(dumps, place / "state", "--settle=0"))
        served.wait_for("/-/ready")
        return served

    for work, sizes, path in (
        ("the run page, at 10,000 steps against 1,000", ((1000, 64), (10_000, 64)), "/run?"),
        (
            "the page of the whole run, likewise",
            ((1000, 64), (10_000, 64)),
            "/run?from_step=0&",
        ),
        ("a scrape, likewise", ((1000, 64), (10_000, 64)), "/metrics?"),
        (
            "one sample's page, in a step of 200,000 samples against 20,000",
            ((1, 20_000), (1, 200_000)),
            "/sample?step=0&sample_index=12345&",
        ),
    ):
        with ExitStack() as stack:
            servers = [serve(stack, *size) for size in sizes]
            yield compare(work, *(partial(fetch, each, f"{path}run=run-0") for each in servers))

    def late_row(service: Service, path: Path, indices: Iterator[int]) -> float:
        with path.open("a") as file:
            print(json.dumps(short_row(random.Random(0), next(indices))), file=file)
        time.sleep(0.03)
        elapsed = seconds(partial(service.watchers[0].turn, scan=False, hints=[str(path)]))
        assert not service.watchers[0].queue.tasks
        return elapsed

    with ExitStack() as stack:
        measures = []
        for steps in (1000, 10_000):
            place = folder / f"{steps}-64"
            roots, config = [Root(str(place / "dumps"))], Config(settle=0)
            service = stack.enter_context(Service(roots, config, place / "state"))
            service.watchers[0].turn()
            late = place / "dumps" / "run-0" / f"{steps - 11}.jsonl"
            measures.append(partial(late_row, service, late, count(64)))
        yield compare("a row that comes ten steps late, at 10,000 steps against 1,000", *measures)


def files_in_a_step(folder: Path) -> Iterator[Result]:
    chance, sizes, states = random.Random(0), (1000, 10_000), count()
    for files in sizes:
        for rank in range(files):
            rows = (short_row(chance, 8 * rank + n) for n in range(8))
            write_rows(folder / str(files) / f"0_rank{rank}.jsonl", rows)

    def ingest(files: int) -> float:
        roots, state = [Root(str(folder / str(files)))], folder / f"state-{next(states)}"
        before = time.process_time()
        with Service(roots, Config(), state) as service:
            service.read_everything()
            (run,) = service.catalog.runs.values()
            assert run.steps["train"][0].samples == 8 * files
        return time.process_time() - before

    few, many = side_by_side(*(partial(ingest, files) for files in sizes))
    yield Result(
        "a step of 10,000 files against one of 1,000, CPU time of the server",
        f"{many / few:.1f}x the time {against(many, few)}",
        "10x",
        many / few <= 10,
    )


def parallel_requests(folder: Path) -> Iterator[Result]:
    def under_load(work: str, served: Served, paths: list[str], done: Callable[[], Any]) -> Result:
        statuses: Counter[int] = Counter()
        slowest, stopping = [0.0], threading.Event()

        def client(first: int) -> None:
            for turn in count(first):
                began = time.perf_counter()
                statuses[served.request(f"{paths[turn % len(paths)]}run=run-0")[0]] += 1
                slowest.append(time.perf_counter() - began)
                if stopping.wait(0.2):
                    return

        clients = [threading.Thread(target=client, args=[n]) for n in range(PARALLEL_REQUESTS)]
        for each in clients:
            each.start()
        try:
            done()
        finally:
            stopping.set()
            for each in clients:
                each.join()
        peak, failed = served.peak_megabytes(), statuses.total() - statuses[200]
        return Result(
            f"ten parallel requests {work}",
            f"{failed} of {statuses.total()} failed; the slowest took {duration(max(slowest))}; "
            f"{peak:.0f} MB",
            f"none; {PARALLEL_MEGABYTES} MB",
            not failed and peak <= PARALLEL_MEGABYTES,
        )

    dumps = write_runs(folder / "long", runs=1, steps=20_000, samples=64)
    with Served(dumps, folder / "state-long") as served:
        served.wait_for("/api/v1/samples?run=run-0&step=19999")
        paths = ["/run?", "/step?step=19999&", "/api/v1/steps?from_step=19900&", "/api/v1/shifts?"]
        paths += ["/sample?step=19999&sample_index=1&", "/?"]
        ready = partial(served.wait_for, "/-/ready")
        yield under_load("during the ingest of 20,000 steps", served, paths, ready)

    dumps = write_runs(folder / "wide", runs=1, steps=1, samples=200_000)
    with Served(dumps, folder / "state-wide", "--settle=0") as served:
        served.wait_for("/-/ready")
        paths = ["/step?", "/api/v1/samples?sort=-reward&", "/api/v1/explain?name=max_turns&"]
        paths = [
            f"{path}step=0&" for path in (*paths, "/sample?sample_index=9&", "/api/v1/groups?")
        ]
        yield under_load("on a step of 200,000 samples", served, paths, partial(time.sleep, 15))
