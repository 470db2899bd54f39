"""What the benchmarks share: timing, a served exporter, and the form of a result."""

import gc
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from exporter.config import Config
from exporter.ingest.dump import read_dump
from exporter.ledger.batch import Job
from exporter.ledger.roots import Root
from exporter.service import Service

ROUNDS = 7
MEMORY_TARGET = 150


class Result(NamedTuple):
    work: str
    figure: str
    target: str = ""
    met: bool = True


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    began = time.perf_counter()
    kept = work()
    elapsed = time.perf_counter() - began
    del kept  # Only now: freeing what a peer has built is not part of its time.
    return elapsed


def side_by_side(*measures: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    """The median of each, taken in turns so that a busy moment hits all alike."""
    times = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def ingest_seconds(path: Path, samples: int) -> float:
    """From the file to committed rows and statistics, through a worker that is already running."""
    with (
        tempfile.TemporaryDirectory() as state,
        Service([Root(str(path))], Config(), Path(state)) as service,
    ):
        warm_up = Path(state) / "0.jsonl"
        warm_up.write_text('{"sample_index": 0}\n')
        list(service.pool.stream(read_dump, Job(str(warm_up), Config().reading)))
        elapsed = seconds(service.read_everything)
        indexed = sum(s.samples for run in service.catalog.runs.values() for s in run.all_steps())
    assert indexed == samples, f"{indexed} of {samples} samples were indexed"
    return elapsed


def duration(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def against(ours: float, theirs: float) -> str:
    return f"({duration(ours)} against {duration(theirs)})"


class Served:
    """The installed command on loopback."""

    def __init__(
        self, dumps: Path | str, state: Path, *flags: str, environment: dict[str, str] | None = None
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [str(Path(sys.executable).with_name("rollout-exporter")), "serve", str(dumps)]
        command += [f"--state-dir={state}", f"--web.listen-address=127.0.0.1:{self.port}"]
        self._began = time.perf_counter()
        self.process = subprocess.Popen([*command, "--log.level=error", *flags], env=environment)

    def get(self, path: str, **headers: str) -> bytes | None:
        """None unless the answer is a 200."""
        status, body = self.request(path, **headers)
        return body if status == 200 else None

    def request(self, path: str, **headers: str) -> tuple[int, bytes]:
        """The status is 0 if nothing listens."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(
                "GET", path, headers={k.replace("_", "-"): v for k, v in headers.items()}
            )
            response = connection.getresponse()
            return response.status, response.read()
        except ConnectionError:
            return 0, b""
        finally:
            connection.close()

    def rows(self, path: str) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = json.loads(self.get(f"/api/v1/{path}") or b"")["rows"]
        return rows

    def metric(self, name: str) -> dict[str, float]:
        """By the text of the labels."""
        lines = (self.get("/metrics") or b"").decode().splitlines()
        series = (line.rpartition(" ") for line in lines if line.startswith(name + "{"))
        return {labels.removeprefix(name): float(value) for labels, _, value in series}

    def wait_for(self, path: str) -> float:
        """Seconds since the start."""
        while self.get(path) is None:
            assert self.process.poll() is None, "the exporter has ended"
            time.sleep(0.02)
        return time.perf_counter() - self._began

    def peak_megabytes(self) -> float:
        """The highest resident size that the server or any of its workers has had."""
        sizes = (text.partition("VmHWM:")[2].split()[0] for text in self._of_each_process("status"))
        return max(map(int, sizes)) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        """Of the server and its workers so far."""
        fields = (text.rpartition(")")[2].split()[11:15] for text in self._of_each_process("stat"))
        return sum(int(ticks) for times in fields for ticks in times) / os.sysconf("SC_CLK_TCK")

    def _of_each_process(self, name: str) -> list[str]:
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        pids = [str(self.process.pid), *(pid for task in tasks for pid in task.read_text().split())]
        return [Path(f"/proc/{pid}/{name}").read_text() for pid in pids]

    def __enter__(self) -> Self:
        self.wait_for("/-/healthy")
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        self.process.wait()
