"""Files far beyond the stated limits, read by the command under a cap on memory."""

import gzip
import json
import resource
import subprocess

from tests.support.dumps import lines, samples, write
from tests.support.servers import COMMAND

CAP = 1 << 30


def capped_report(path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))

    command = [COMMAND, "report", path, "--format=json"]
    return json.loads(subprocess.run(command, capture_output=True, preexec_fn=cap).stdout)


def test_a_line_larger_than_memory(tmp_path):
    rows = gzip.compress(lines(samples(2)))
    endless = gzip.compress(b"x" * (CAP // 100)) * 110
    answer = capped_report(
        write(tmp_path / "0.jsonl.gz", rows + endless + gzip.compress(b"\n") + rows)
    )
    assert answer["runs"][0]["steps"][0]["samples"] == 4
    assert answer["problems"][0]["cause"] == "line 3: longer than 64 MiB, which is the limit"


def test_a_step_of_a_hundred_million_samples(tmp_path):
    rows = gzip.compress(b'{"sample_index":0}\n' * 100_000) * 1000
    (problem,) = capped_report(write(tmp_path / "0.jsonl.gz", rows))["problems"]
    assert (problem["condition"], "more than 1,000,000 samples" in problem["cause"]) == (
        "unreadable",
        True,
    )
