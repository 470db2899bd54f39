"""What a user installs works away from the checkout, and without torch."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.servers import Exporter
from tests.support.tools import REPO, RUNS, require


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_and_serve(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", REPO)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        require("git")
        package = f"git+file://{REPO}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode == 1

    command = python.with_name("rollout-exporter")
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": "", "TMPDIR": str(tmp_path)}}
    with Exporter(tmp_path / "demo", command=(command, "demo"), **away) as demo:
        shift = next(s for s in demo.rows("shifts", run="demo") if s["name"] == "env_error")
        assert "us-2" in demo.get(shift["url"]).text
        assert 'id="rolloutstopreasonshift"' in demo.get("/runbook").text
    assert not list(tmp_path.glob("rollout-exporter-demo-*"))
    with Exporter(tmp_path / "serve", RUNS, command=(command, "serve"), **away) as served:
        page = served.get("/sample", run="miles-agent", step=549, sample_index=35147, occurrence=1)
        assert "final answer of 549/35147/1" in page.text
    shutil.rmtree(tmp_path / "venv")
