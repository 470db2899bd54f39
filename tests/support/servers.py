"""The installed command and real Prometheus, as processes on loopback."""

import json
import socket
import subprocess
import sys
import time
from functools import lru_cache
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.tools import require

COMMAND = str(Path(sys.executable).parent / "rollout-exporter")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(check, timeout=60):
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
        except (httpx.TransportError, httpx.HTTPStatusError) as error:
            result, last = None, error
        else:
            last = result
        if result:
            return result
        assert time.monotonic() < deadline, f"not true within {timeout} s; last result: {last!r}"
        time.sleep(0.05)


@lru_cache(maxsize=20_000)
def _parsed(line):
    """Most lines are the same in many scrapes, and the parser is slow."""
    return [sample for family in text_string_to_metric_families(line) for sample in family.samples]


class Scrape:
    """A parsed /metrics body."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for line in text.split("\n") if line[:1] != "#" for s in _parsed(line)]

    def select(self, metric, /, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [s for s in self.samples if s.name == metric and wanted <= s.labels.items()]

    def value(self, metric, /, **labels):
        """The value of the one matching series, or None."""
        found = self.select(metric, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, label, metric, /, **labels):
        return {s.labels[label]: s.value for s in self.select(metric, **labels)}


class Server:
    """A process that logs to a file in `folder` and is stopped when its `with` block ends."""

    def __init__(self, folder, command, port, **popen):
        folder.mkdir(parents=True, exist_ok=True)
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}"
        self.log_path = folder / "log"
        self.client = httpx.Client(base_url=self.url, timeout=30, trust_env=False)
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command], stdout=log, stderr=log, **popen
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def get(self, path, **params):
        return self.client.get(path, params=params or None)

    def wait_for(self, path):
        def answers():
            assert self.process.poll() is None, self.log
            return self.get(path).status_code == 200

        try:
            eventually(answers)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        self.client.close()
        self.process.terminate()
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()

    def __enter__(self):
        return self.wait_for("/-/ready")

    def __exit__(self, *exception):
        self.stop()


class Exporter(Server):
    """`with Exporter(folder, dumps, "--flag") as exporter:` runs `serve` until it is ready."""

    def __init__(self, folder, *arguments, port=None, command=(COMMAND, "serve"), **popen):
        port = port or free_port()
        flags = ["--web.listen-address", f"127.0.0.1:{port}", "--state-dir", folder / "state"]
        flags += ["--settle", "0.3", "--rescan-interval", "0.3"]
        super().__init__(folder, [*command, *flags, *arguments], port, **popen)

    def rows(self, route, **params):
        return self.get(f"/api/v1/{route}", **params).raise_for_status().json()["rows"]

    def scrape(self):
        return Scrape(self.get("/metrics").raise_for_status().text)


class Prometheus(Server):
    """Scrapes `targets` as job `rollout-exporter`. `config` adds top-level keys."""

    def __init__(self, folder, targets, **config):
        program, port = require("prometheus"), free_port()
        job = {"job_name": "rollout-exporter", "static_configs": [{"targets": list(targets)}]}
        pace = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        folder.mkdir(parents=True, exist_ok=True)
        config_file = folder / "prometheus.yml"
        config_file.write_text(json.dumps({"global": pace, "scrape_configs": [job], **config}))
        command = [
            program,
            f"--config.file={config_file}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        super().__init__(folder, command, port)

    def query(self, expression):
        """An instant query, as a list of (labels, value)."""
        answer = self.get("/api/v1/query", query=expression).raise_for_status().json()
        return [(row["metric"], float(row["value"][1])) for row in answer["data"]["result"]]
