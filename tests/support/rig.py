"""The whole exporter in this process, stepped by hand with a clock of its own."""

import asyncio
import pickle
import time

import httpx

from exporter.config import Config
from exporter.errors import Fault
from exporter.ingest.dump import for_ledger, read_dump
from exporter.ingest.intake import Reader
from exporter.ingest.pool import WorkerCrashed
from exporter.ledger.roots import parse_roots
from exporter.metrics.exposition import Exposition
from exporter.service import Service
from exporter.web.access import Gate
from exporter.web.app import make_app
from tests.support.servers import Scrape

URL = "http://exporter.test"


class InProcess:
    """Stands in for the workers of requests, since starting one takes longer than most tests."""

    def stream(self, function, *arguments):
        results = function(*pickle.loads(pickle.dumps(arguments)), progress=lambda: None)
        return (pickle.loads(pickle.dumps(result)) for result in results)


class _Crash(BaseException):
    """A worker that dies or fails takes along what it has not sent."""


class Rig:
    """Watches `dumps`, in which `run` is the folder of the run called "run"."""

    def __init__(self, folder):
        self.dumps, self.state = folder / "dumps", folder / "state"
        self.run = self.dumps / "run"
        self.dumps.mkdir(parents=True, exist_ok=True)
        self.elapsed = 0.0
        self.reads = []
        self.read = read_dump
        self.fills = True
        self.service = None

    def now(self):
        return time.time() + self.elapsed

    def start(self, *paths, **config):
        """Start, or restart with the same state."""
        self.stop()
        self.config = Config(**config)
        roots = parse_roots(
            map(str, paths or [self.dumps] * (not self.config.runs)), self.config.runs
        )
        self.service = Service(roots, self.config, self.state, self.now, Reader(self._read))
        snapshots = self.service.snapshots
        self.exposition = Exposition(snapshots, self.config, URL)
        self.exposition.prepare()
        snapshots.on_change = self.exposition.prepare
        self.context = self.service.queries(URL)
        self.context.workers = InProcess()
        self._app = None
        return self

    def stop(self):
        if self.service:
            self.service.close()
            self.service = None

    def scan(self):
        if not self.service:
            self.start()
        for watcher in self.service.watchers:
            more = watcher.turn()
            while more:
                more = watcher.turn(scan=False)
        if self.fills and self.service.fill_everything():
            return self.scan()
        return self

    def wait(self, seconds):
        self.elapsed += seconds
        # Whether a file's time is too fresh to trust is judged by the real clock.
        if self.service and any(f.recheck for f in self.service.catalog.files.values()):
            time.sleep(0.02)
        return self.scan()

    def settle(self):
        return self.scan().wait(self.config.settle + 1)

    def get(self, path, **params):
        return self.send("GET", path, params=params or None)

    def send(self, method, path, **options):
        self._app = self._app or make_app(self.context, self.exposition, Gate(token=None), False)

        async def request():
            transport = httpx.ASGITransport(self._app)
            async with httpx.AsyncClient(transport=transport, base_url=URL) as client:
                return await client.request(method, path, **options)

        return asyncio.run(request())

    def api(self, route, **params):
        return self.get(f"/api/v1/{route}", **{"run": "run", **params})

    def rows(self, route, **params):
        response = self.api(route, **params)
        assert response.status_code == 200, response.text
        return response.json()["rows"]

    def steps(self, **params):
        return {row["step"]: row for row in self.rows("steps", **params)}

    def column(self, key, **params):
        return {step: row[key] for step, row in self.steps(**params).items()}

    def runs(self):
        return sorted({row["run"] for row in self.rows("runs")})

    def scrape(self):
        return Scrape(self.exposition.scrape().content.decode())

    def metric(self, name, /, **labels):
        return self.scrape().value(name, **labels)

    def counters(self, **labels):
        return self.scrape().by(
            "reason", "rollout_stop_reason_total", **{"split": "train", **labels}
        )

    def _read(self, jobs):
        def batches():
            for job in jobs:
                self.reads.append(job.path)
                try:
                    yield from ((job, batch) for batch in self.read(job))
                except (WorkerCrashed, Fault) as crash:
                    raise _Crash from crash

        try:
            yield from for_ledger(batches())
        except _Crash as crash:
            raise crash.__cause__ from None
