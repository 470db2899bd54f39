"""docker-compose.yml as Compose itself resolves it, which needs no engine."""

import os
import subprocess
import tempfile

import yaml

from tests.support.tools import REPO, require

_SETTINGS = {"DUMPS", "DUMPS_GROUP", "EXPORTER_URL", "EXPORTER_USER"}


def resolve(env_file="", **settings):
    """`env_file` is the text of the .env file. Nothing comes from the caller's own."""
    shell = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        print(env_file, file=file)
        flags = ["--file", REPO / "docker-compose.yml", "--env-file", file.name]
        command = [require("docker-compose"), *flags, "config"]
        return yaml.safe_load(subprocess.check_output(command, env=shell | settings))


def mounts(service):
    """(source, target, read-only) for each volume, which Compose 1 may print as text."""
    for volume in service["volumes"]:
        if isinstance(volume, str):
            source, target, mode = volume.rsplit(":", 2)
            yield source, target, mode == "ro"
        else:
            yield volume["source"], volume["target"], volume.get("read_only", False)


def published(service):
    """(host address, container port) for each port."""
    for port in service["ports"]:
        if isinstance(port, str):
            *host, _, target = port.removesuffix("/tcp").split(":")
            yield "".join(host), int(target)
        else:
            yield port.get("host_ip"), port["target"]
