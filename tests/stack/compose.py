"""docker-compose.yml as Compose itself resolves it, which needs no engine."""

import os
import subprocess

import yaml

from tests.support.tools import REPO, require

# Blank means the default, whatever the caller's shell or .env file says.
_DEFAULTS = {"DUMPS": "", "EXPORTER_URL": "", "EXPORTER_USER": ""}


def resolve(**settings):
    command = [require("docker-compose"), "-f", REPO / "docker-compose.yml", "config"]
    return yaml.safe_load(subprocess.check_output(command, env=os.environ | _DEFAULTS | settings))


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
