"""What a user installs works away from the checkout, and without torch."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.alerts.alertmanager import webhook
from tests.support.dumps import samples, write_jsonl
from tests.support.servers import Exporter, Server, eventually, free_port
from tests.support.tools import REPO, RUNS, require


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(package, folder):
    """Returns the environment of a shell in which the command is installed."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode == 1
    return os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}", "PYTHONPATH": ""}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, REPO)
    yield install(*folder.glob("*.whl"), folder / "venv")
    shutil.rmtree(folder)


def test_an_install_from_git_has_the_pages_the_rules_and_the_dashboards(tmp_path):
    require("git")
    source, target = f"git+file://{REPO}", tmp_path / "installed"
    run(sys.executable, "-m", "pip", "install", "--no-deps", f"--target={target}", source)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    command = (target / "bin" / "rollout-exporter",)
    run(*command, "stack", "cluster", "--format=kubernetes", **away)
    assert '"uid": "rollout-run"' in (tmp_path / "cluster/kubernetes/grafana.yaml").read_text()
    with Exporter(tmp_path / "serve", RUNS, command=(*command, "serve"), **away) as served:
        assert 'id="rolloutstopreasonshift"' in served.get("/runbook").text
    where = run(sys.executable, "-c", "import exporter; print(exporter.__file__)", **away)
    assert where.startswith(str(target))


def test_demo_serve_and_stack(wheel, tmp_path):
    away = {"cwd": tmp_path, "env": wheel | {"TMPDIR": str(tmp_path)}}
    with Exporter(tmp_path / "demo", command=("rollout-exporter", "demo"), **away) as demo:
        shift = next(s for s in demo.rows("shifts", run="demo") if s["name"] == "env_error")
        assert "baseline" in demo.get("/").text  # With no sign-in.
        assert "us-2" in demo.get(shift["url"]).text
        assert 'id="rolloutstopreasonshift"' in demo.get("/runbook").text
    assert not list(tmp_path.glob("rollout-exporter-demo-*"))
    with Exporter(
        tmp_path / "serve", RUNS, command=("rollout-exporter", "serve"), **away
    ) as served:
        page = served.get("/sample", run="miles-agent", step=549, sample_index=35147, occurrence=1)
        assert "final answer of 549/35147/1" in page.text
    run("rollout-exporter", "stack", "cluster", "--format=kubernetes", **away)
    assert '"uid": "rollout-run"' in (tmp_path / "cluster/kubernetes/grafana.yaml").read_text()


def test_the_commands_that_stack_prints_bring_an_incident_to_a_webhook(wheel, tmp_path):
    require("prometheus")
    require("prometheus-alertmanager", "alertmanager")
    away = {"cwd": tmp_path, "env": wheel | {"XDG_STATE_HOME": str(tmp_path)}}
    ports = [free_port() for _ in range(3)]
    dumps = tmp_path / "DUMPS" / "my run"
    for step in range(11):
        write_jsonl(dumps / f"{step}.jsonl", samples(80, "timeout" if step == 10 else "env_done"))
    with ExitStack() as running:
        webhook_url, received = running.enter_context(webhook())
        printed = run(
            *("rollout-exporter", "stack", "my stack", f"--webhook-url={webhook_url}"),
            f"--exporter-url=http://127.0.0.1:{ports[0]}",
            f"--prometheus-port={ports[1]}",
            f"--alertmanager-port={ports[2]}",
            **away,
        )
        # Only the waits differ from what was written.
        for name in ("prometheus.yml", "alertmanager.yml"):
            path = tmp_path / "my stack" / "prometheus" / name
            waits = r"((?:scrape|evaluation|group)_(?:interval|wait)): \w+"
            path.write_text(re.sub(waits, r"\1: 1s", path.read_text()))
        *commands, grafana = map(shlex.split, re.findall(r"^    (.*)", printed, re.M))
        assert grafana[0] == "grafana"
        commands[0].append("--settle=0.3")
        exporter, _, _ = (
            running.enter_context(Server(tmp_path / str(port), command, port, **away))
            for command, port in zip(commands, ports, strict=True)
        )

        notification = eventually(lambda: received)[0]
        assert notification["receiver"] == "page"
        (notes,) = (alert["annotations"] for alert in notification["alerts"])
        assert notes["summary"].startswith("my run: stop reason timeout rose from 0% to 100%")
        assert "answer 79" in exporter.get(notes["samples_url"]).text
        assert not notes.get("dashboard_url")
