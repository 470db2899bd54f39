"""The Dockerfile's commands, run without an engine in a folder that stands in for the image."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from tests.stack.compose import resolve
from tests.support.servers import Server, eventually, free_port
from tests.support.tools import REPO, RUNS

INSTRUCTIONS = re.findall(
    r"^([A-Z]+) (.*)", (REPO / "Dockerfile").read_text().replace("\\\n", ""), re.M
)
LAST = dict(INSTRUCTIONS)
IMAGE_PATHS = re.compile(r"/(?:usr/local|var/lib)/rollout-exporter")


@dataclass
class Image:
    root: Path

    def rebase(self, text):
        return IMAGE_PATHS.sub(lambda path: f"{self.root}{path[0]}", text)

    def environment(self):
        path = self.rebase(LAST["ENV"].removeprefix("PATH=")).replace("$PATH", os.defpath)
        # Like the image's user, this one has no home folder that it could write to.
        return {"PATH": path, "HOME": os.devnull}

    def on_port(self, port, command):
        address = f"127.0.0.1:{port}"
        return [re.sub(r"[\d.]+:27519", address, self.rebase(word)) for word in command]

    @contextmanager
    def start(self, folder, command, **variables):
        port = free_port()
        environment = self.environment() | variables
        server = Server(folder, self.on_port(port, command), port, env=environment, cwd=self.root)
        try:
            yield server.wait_for("/-/healthy")
        finally:
            server.stop()

    def is_healthy(self, server):
        check = json.loads(LAST["HEALTHCHECK"].partition("CMD")[2])
        command = self.on_port(server.address.split(":")[1], check)
        return subprocess.run(command, env=self.environment(), capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    source = tmp_path_factory.mktemp("src")
    allowed = re.findall(r"^!(.*)", (REPO / ".dockerignore").read_text(), re.M)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    # Compiling every dependency would double the test's time.
    environment = os.environ | {"PATH": path, "PIP_COMPILE": "false"}
    for keyword, arguments in INSTRUCTIONS:
        if keyword == "COPY" and not arguments.startswith("--from"):
            *names, target = arguments.split()
            assert set(names) <= set(allowed)
            for name in names:
                copy(REPO / name, source / target)
        elif keyword == "RUN":
            command = ["sh", "-c", image.rebase(arguments)]
            subprocess.run(command, cwd=source, env=environment, check=True)
    shutil.rmtree(source)
    return image


def copy(path, folder):
    if path.is_dir():
        shutil.copytree(path, folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder)


def compose_command(**settings):
    service = resolve(**settings)["services"]["exporter"]
    command = [word.replace("$$", "$") for word in service["entrypoint"] + service["command"]]
    return command, service["environment"]


def start_service(image, folder, **settings):
    command, environment = compose_command(**settings)
    return image.start(folder, command, **environment)


def runs_of(server):
    return server.get("/api/v1/runs").json()["rows"]


def test_the_image_has_the_extras_and_only_locked_packages_and_no_torch(image):
    (folder,) = image.root.glob("usr/local/*/lib/*/site-packages")
    installed = {canonicalize_name(d.name): d.version for d in distributions(path=[str(folder)])}
    locked = dict(re.findall(r"^(\S+)==(\S+)", (REPO / "requirements.lock").read_text(), re.M))
    unlocked = dict(installed.items() - locked.items())
    assert unlocked.keys() - {"pip", "setuptools"} == {"rollout-exporter"}, "run `make lock`"
    assert {"apprise", "pyarrow", "tokenizers"} < installed.keys()
    assert "torch" not in installed


def test_the_image_starts_the_demo_and_its_health_check_tells(image, tmp_path):
    with image.start(tmp_path, json.loads(LAST["ENTRYPOINT"]) + json.loads(LAST["CMD"])) as server:
        assert eventually(lambda: runs_of(server))
        assert "RolloutStopReasonShift" in server.get("/runbook").text
        assert image.is_healthy(server)
    assert not image.is_healthy(server)


def test_compose_starts_the_demo(image, tmp_path):
    with start_service(image, tmp_path) as server:
        runs = eventually(lambda: runs_of(server))
        assert all(run["url"].startswith("http://localhost:27519/") for run in runs)


def test_compose_watches_real_dumps(image, tmp_path):
    dumps = shutil.copytree(RUNS / "miles-agent", tmp_path / "my run")
    settings = {"DUMPS": str(dumps), "EXPORTER_URL": "https://rollouts.example"}
    with start_service(image, tmp_path, **settings) as server:
        runs = runs_of(server.wait_for("/-/ready"))
        # Outside the container, nobody is the exporter's own user.
        server.client.headers["Host"] = "rollouts.example"
        assert server.get("/api/v1/runs").status_code == 401
        server.get(re.search(r"at https://rollouts.example(\S+)", server.log)[1])
        assert runs_of(server)
    password = (image.root / "var/lib/rollout-exporter/grafana-password").read_text()
    assert f"as admin, with the password {password}" in server.log
    assert {(run["run"], run["current_step"]) for run in runs} == {("my run", 549), ("my run", 547)}
    assert all(run["url"].startswith("https://rollouts.example/") for run in runs)
    assert list(image.root.glob(f"var/lib/rollout-exporter/{os.getuid()}/*"))


def test_compose_refuses_dumps_that_its_user_cannot_read(tmp_path):
    dumps = tmp_path / "private"
    dumps.mkdir(mode=0)
    command, environment = compose_command(DUMPS=str(dumps))
    # Root can read anything, so it runs the command as the image's user.
    user = 10001 if os.getuid() == 0 else None
    ended = subprocess.run(
        command, env=environment | {"PATH": os.defpath}, user=user, capture_output=True, text=True
    )
    dumps.rmdir()
    assert ended.returncode == 1
    assert f"cannot read {dumps}. Set EXPORTER_USER" in ended.stderr
