"""Dumps in a bucket of a real S3 server."""

import gzip
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from bench import s3_server
from exporter import storage
from exporter.storage import bucket as buckets
from tests.support.dumps import lines, sample, samples, write_pt
from tests.support.rig import Rig
from tests.support.servers import COMMAND, Exporter, eventually
from tests.support.tools import REPO

PREFIXES = count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not s3_server.WEED:
        pytest.skip("SeaweedFS is not installed; `make tools` installs it with micromamba")
    with s3_server.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port:
        yield port


class Prefix:
    def __init__(self, server, relay):
        self.key, self.relay = f"runs{next(PREFIXES)}", relay
        self.url, self.client = f"s3://probe/{self.key}", s3_server.uploader(server, "probe")

    def put(self, name, content):
        self.client.put(f"{self.key}/{name}", content)

    def upload(self, folder):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.put(path.relative_to(folder), path.read_bytes())


@pytest.fixture
def bucket(server, monkeypatch):
    with s3_server.Relay(server) as relay:
        for name, value in s3_server.environment(relay.server_port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(buckets._RETRIES, "max_retries", 0)
        storage._bucket.cache_clear()
        yield Prefix(server, relay)


def error(status, code):
    body = f"<Error><Code>{code}</Code><AWSAccessKeyId>{s3_server.KEY_ID}</AWSAccessKeyId></Error>"
    return status, body.encode()


def without_links(rows):
    return [{k: v for k, v in r.items() if not k.endswith(("url", "_at", "file"))} for r in rows]


@pytest.mark.parametrize("folder", ["runs", "trainers"])
def test_every_trainer_reads_as_it_does_from_a_disk(bucket, rig, tmp_path, folder):
    bucket.upload(REPO / "tests/data" / folder)
    rig.start(bucket.url).settle().settle()
    local = Rig(tmp_path / "local").start(REPO / "tests/data" / folder).settle().settle()
    try:
        assert rig.runs() == local.runs()
        for run in local.rows("runs"):
            at = {"run": run["run"], "split": run["split"]}
            assert without_links(rig.rows("steps", **at)) == without_links(
                local.rows("steps", **at)
            )
            step = max(local.steps(**at).values(), key=lambda step: step["samples"])["step"]
            at |= {"step": step, "id": local.rows("samples", **at, step=step)[-1]["id"]}
            for route in ("sample", "messages", "tokens"):
                theirs = without_links(local.rows(route, **at))
                assert without_links(rig.rows(route, **at)) == theirs, (route, at)
    finally:
        local.stop()


def test_a_log_that_is_uploaded_again_longer_is_growth(bucket, rig):
    rows = [sample(n % 8, step=n // 8, response=f"{n}") for n in range(40)]
    rig.start(bucket.url)
    for end in (12, 20, 40):
        bucket.put("run/log.jsonl", lines(rows[:end]))
        assert rig.settle().counters() == {"env_done": end}
    assert (rig.metric("rollout_attempt"), set(rig.column("revision").values())) == (1, {1})
    assert rig.rows("sample", step=4, sample_index=7)[0]["file"] == f"{bucket.url}/run/log.jsonl"


def test_a_replaced_object_is_a_resume_even_within_the_second(bucket, rig):
    for step in range(3):
        bucket.put(f"run/{step}.jsonl.gz", gzip.compress(lines(samples(4, "aaaa"))))
    rig.start(bucket.url).settle()
    bucket.put("run/1.jsonl.gz", gzip.compress(lines(samples(4, "bbbb"))))
    assert rig.settle().column("superseded") == {0: False, 1: False, 2: True}


@pytest.mark.parametrize("path", ["run/0.jsonl", "run/", ""])
def test_an_object_an_empty_one_and_a_marker(bucket, rig, path):
    bucket.put("run/0.jsonl", lines(samples(4)))
    bucket.put("run/1.jsonl", b"")
    bucket.put("run/FINISHED", b"")
    rig.start(f"{bucket.url}/{path}").settle().settle()
    assert rig.column("samples") == ({0: 4} if path.endswith("jsonl") else {0: 4, 1: 0})
    assert rig.rows("runs")[0]["state"] == "finished"


def test_an_object_that_changes_during_a_read_is_read_again(bucket, rig, tmp_path):
    def content(reason):
        return lines(sample(n, reason, response="x" * 3000) for n in range(400))

    def replace_once(request):
        if sum("0.jsonl" in each for each in bucket.relay.requests) == 2:
            bucket.put("run/0.jsonl", content("bbbb"))

    bucket.put("run/0.jsonl", content("aaaa"))
    bucket.relay.interfere = replace_once
    assert rig.start(bucket.url).scan().counters() == {}
    assert rig.settle().counters() == {"bbbb": 400}


def test_one_sample_of_a_large_dump_is_fetched_by_range(bucket, rig, tmp_path):
    rows = [sample(n, response=os.urandom(10_000).hex()) for n in range(400)]
    bucket.put("run/0.pt", write_pt(tmp_path / "0.pt", rows).read_bytes())
    bucket.put("run/1.jsonl", lines(rows))
    bucket.put("run/2.jsonl", lines(rows[:1]))
    rig.start(bucket.url).settle()
    for step in (0, 1):
        bucket.relay.fetched = 0
        assert (
            rig.rows("sample", step=step, sample_index=300)[0]["response"][:99]
            == rows[300]["response"][:99]
        )
        assert bucket.relay.fetched < 1 << 20


def test_a_paged_listing_is_counted_and_an_idle_run_reads_no_object(bucket, rig):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: bucket.put(f"run/a{n:04}.txt", b""), range(1100)))
    bucket.put("run/step_0.jsonl", lines(samples(4)))
    assert rig.start(bucket.url).settle().counters() == {"env_done": 4}
    before = rig.metric("rollout_exporter_listing_requests_total")
    bucket.relay.requests.clear()
    rig.wait(60).wait(60)
    assert ["list-type=2" in request for request in bucket.relay.requests] == [True] * 4
    assert rig.metric("rollout_exporter_listing_requests_total") == before + 4


@pytest.mark.parametrize("spoiled", ["list-type", "1.jsonl"], ids=["listings", "reads"])
@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (error(503, "SlowDown"), "the storage failed (503 Service Unavailable, SlowDown)"),
        (
            error(400, "ExpiredToken"),
            "the credentials were refused (400 Bad Request, ExpiredToken)",
        ),
        (error(403, "InvalidAccessKeyId"), "the credentials were refused (403 Forbidden"),
    ],
)
def test_a_fault_is_named_and_loses_nothing(bucket, rig, caplog, spoiled, answer, named):
    bucket.put("run/0.jsonl", lines(samples(4)))
    rig.start(bucket.url).settle()
    bucket.put("run/1.jsonl", lines(samples(4)))
    bucket.relay.interfere = lambda request: answer if spoiled in request else None
    assert rig.settle().wait(301).rows("runs")[0]["state"] == "unreachable"
    assert caplog.text.count(named) == 1
    bucket.relay.interfere = lambda request: None
    assert rig.wait(301).settle().counters() == {"env_done": 8}
    assert rig.rows("runs")[0]["state"] != "unreachable"
    rig.stop()
    stored = caplog.text.encode() + (rig.state / "index.sqlite").read_bytes()
    assert [word for word in (s3_server.KEY_ID, s3_server.SECRET) if word.encode() in stored] == []


def test_an_outage_is_no_deletion(bucket, rig, caplog):
    bucket.put("run/0.jsonl", lines(samples(4)))
    rig.start(bucket.url).settle()
    bucket.relay.__exit__()
    assert rig.wait(1).rows("runs")[0]["state"] == "unreachable"
    assert "no answer from it" in caplog.text
    assert (rig.counters(), rig.api("sample", step=0, sample_index=0).status_code) == (
        {"env_done": 4},
        503,
    )


def report(*arguments):
    return subprocess.run([COMMAND, "report", *arguments], capture_output=True, text=True)


def test_the_commands(bucket, tmp_path):
    bucket.put("run/0.jsonl", lines(samples(4)))
    (run,) = json.loads(report("--format=json", f"math={bucket.url}/run").stdout)["runs"]
    assert run["run"] == "math"
    for url in ("s3://no-such-bucket/runs", f"{bucket.url}-typo"):
        missing = report(url)
        assert (missing.returncode, f"{url} does not exist" in missing.stderr) == (1, True)
    assert "no s3://, gs:// or az:// URL" in report("https://example.invalid/runs").stderr
    with Exporter(tmp_path, bucket.url) as exporter:
        bucket.put("run/1.jsonl", lines(samples(4)))
        eventually(lambda: exporter.scrape().value("rollout_stop_reason_total") == 8)
