"""`report --url`, as a gate and in the manual's Slurm job."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.alerts.runs import HEALTHY, TIMEOUTS, dump, history, rows
from tests.commands.test_report import report
from tests.support.dumps import write
from tests.support.servers import COMMAND, Exporter, eventually, free_port
from tests.support.tools import REPO


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gate")


@pytest.fixture(scope="module")
def exporter(folder):
    for name, last in {"good": rows(), "job": rows(), "short": rows(turns=2)}.items():
        history(folder / "dumps" / name, [*HEALTHY, last], silence=30)
    history(folder / "dumps" / "ruined", [*HEALTHY, TIMEOUTS], silence=30)
    with Exporter(folder, folder / "dumps") as exporter:
        yield exporter


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--run=good --fail-on=warning", 0, ""),
        ("--run=short --fail-on=critical", 0, ""),
        ("--run=short --fail-on=warning", 3, "failed: short (warning)"),
        ("--fail-on=critical", 3, "failed: ruined (critical); its last good train step is 9"),
        ("--run=absent --fail-on=critical", 1, "there is no run `absent`"),
        ("--run=ruined --since=5s --fail-on=critical", 1, "it has written no dump in this period"),
        ("--run=ruined", 0, ""),
    ],
)
def test_the_gate(exporter, flags, status, said):
    result = report("--url", exporter.url, *flags.split())
    assert (result.returncode, said in result.stderr) == (status, True), result.stderr


def test_the_digest_has_the_worst_run_first_and_one_line_for_a_healthy_one(exporter):
    lines = report("--url", exporter.url).stdout.splitlines()
    assert lines[0].startswith("2 of 4 runs need attention")
    assert lines[2] == "ruined: shifted (critical) at train step 10; last good step 9"
    assert f"  {exporter.url}/step?run=ruined&split=train&step=10&reason=timeout" in lines
    assert lines[-2:] == [f"{n}: ok, no shift in train up to step 10" for n in ("good", "job")]
    flags = "--url", exporter.url, "--run=ruined", "--steps"
    assert "timeout 60%" in report(*flags).stdout
    (run,) = json.loads(report(*flags, "--format=json").stdout)["runs"]
    assert (len(run["steps"]), run["last_good_step"]) == (11, 9)


def test_a_gate_imports_nothing_slow(exporter):
    command = [sys.executable, "-Ximporttime", COMMAND, "report", "--url", exporter.url]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert {"msgspec", "numpy", "rich", "starlette", "yaml"} & set(imported) == {"msgspec"}


def test_no_exporter_is_no_pass():
    result = report(f"--url=http://me:hunter2@127.0.0.1:{free_port()}", "--fail-on=critical")
    assert (result.returncode, "cannot reach" in result.stderr) == (1, True)
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize("status", [200, 302])
def test_another_server_is_no_pass_and_gets_only_a_token_that_was_given(tmp_path, status):
    sent = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            sent.append(self.headers["Authorization"])
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b'{"rows": []}')

    with HTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        token = write(tmp_path / "rollout-exporter" / str(server.server_port) / "token", b"ours\n")
        gate = f"--url=http://127.0.0.1:{server.server_port}", "--fail-on=critical"
        for more in ([], ["--web.token-file", token]):
            result = report(*gate, *more, env=os.environ | {"XDG_STATE_HOME": str(tmp_path)})
            assert result.returncode == 1
        server.shutdown()
    assert sent == [None, "Bearer ours"]


def test_the_manuals_slurm_job_stops_itself_and_is_not_stopped_again(exporter, folder):
    script = (REPO / "docs" / "report.md").read_text().split("```bash\n")[1].partition("```")[0]
    script = script.replace("http://node-a:27519", exporter.url)
    stand_ins = {
        "srun": "until [ -e cancelled -o -e done ]; do /bin/sleep 0.1; done",
        "sleep": "echo >> polls; /bin/sleep 0.1",
        "scancel": 'echo "$@" > cancelled',
    }
    for name, line in stand_ins.items():
        write(folder / "bin" / name, f"#!/bin/sh\n{line}\n".encode()).chmod(0o755)
    path = f"{folder / 'bin'}:{Path(COMMAND).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7"}

    def is_cancelled(name, step, content, attempt):
        log, polls = (write(folder / name / file, b"") for file in ("log", "polls"))
        with log.open("w") as out:
            options = {"cwd": log.parent, "env": environment, "stdout": out, "stderr": out}
            process = subprocess.Popen(["bash", "-c", script], **options)
        try:
            eventually(lambda: "no dump in this period" in log.read_text())
            dump(folder / "dumps" / "job", step, content)
            shown = {"run": "job", "current_step": step, "attempt": attempt}.items()
            eventually(lambda: any(shown <= row.items() for row in exporter.rows("runs")))
            enough = polls.stat().st_size + 5
            eventually(lambda: polls.stat().st_size > enough or cancelled.exists())
        finally:
            write(log.parent / "done", b"")
            process.wait(20)
        return (log.parent / "cancelled").exists()

    cancelled = folder / "first" / "cancelled"
    assert is_cancelled("first", 11, TIMEOUTS, attempt=1)
    assert "last good step 10" in (folder / "first" / "log").read_text()
    assert cancelled.read_text() == "7\n"
    cancelled = folder / "second" / "cancelled"
    assert not is_cancelled("second", 10, rows(turns=9), attempt=2)
