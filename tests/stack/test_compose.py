"""The compose file and the configuration that it mounts."""

import configparser
import os
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tests.stack.compose import mounts, published, resolve
from tests.support.tools import REPO, require


@pytest.fixture(scope="module")
def stack():
    return resolve()


def read_yaml(path):
    return yaml.safe_load((REPO / path).read_text())


def on_host(service, path):
    """The file of the checkout that a container sees at `path`."""
    (found,) = (
        Path(source, Path(path).relative_to(target))
        for source, target, _ in mounts(service)
        if Path(path).is_relative_to(target)
    )
    return found


@pytest.mark.parametrize(
    ("name", "check"),
    [("prometheus", ["promtool", "check", "config"]), ("alertmanager", ["amtool", "check-config"])],
)
def test_the_mounted_configuration_is_valid(stack, name, check):
    service = stack["services"][name]
    flags = dict(flag.split("=", 1) for flag in service["command"])
    config = on_host(service, flags["--config.file"])
    subprocess.run([require(check[0]), *check[1:], config], check=True)


def test_every_service_is_pinned_checked_kept_and_on_loopback(stack):
    assert stack["services"].keys() == {"exporter", "prometheus", "alertmanager", "grafana"}
    dockerfile = (REPO / "Dockerfile").read_text()
    for name, service in stack["services"].items():
        built = "build" in service
        images = re.findall(r"^FROM (\S+)", dockerfile, re.M) if built else [service["image"]]
        assert all(re.search(r":v?\d+\.\d+\.\d+", image) for image in images), name
        assert "\nHEALTHCHECK " in dockerfile if built else service["healthcheck"]["test"], name
        assert [host for host, _ in published(service)] == ["127.0.0.1"], name
        (writable,) = (source for source, _, read_only in mounts(service) if not read_only)
        assert writable in stack["volumes"], name


def test_every_address_names_a_service_and_its_port(stack):
    prometheus = read_yaml("prometheus/prometheus.yml")
    peers = [*prometheus["scrape_configs"], *prometheus["alerting"]["alertmanagers"]]
    addresses = {target for peer in peers for target in peer["static_configs"][0]["targets"]}
    sources = read_yaml("grafana/provisioning/datasources/rollout.yml")["datasources"]
    addresses |= {urlsplit(source["url"]).netloc for source in sources}
    assert addresses == {
        f"{name}:{port}"
        for name, service in stack["services"].items()
        for _, port in published(service)
        if name != "grafana"
    }


def test_grafana_finds_its_provisioning_and_dashboards(stack):
    grafana = stack["services"]["grafana"]
    assert on_host(grafana, "/etc/grafana/provisioning/datasources/rollout.yml").is_file()
    providers = on_host(grafana, "/etc/grafana/provisioning/dashboards/rollout.yml")
    (provider,) = read_yaml(providers)["providers"]
    assert on_host(grafana, provider["options"]["path"]) == REPO / "grafana" / "dashboards"
    home = grafana_settings(stack)["dashboards"]["default_home_dashboard_path"]
    assert on_host(grafana, home).is_file()


def grafana_settings(stack):
    settings = configparser.ConfigParser()
    settings.read(on_host(stack["services"]["grafana"], "/etc/grafana/grafana.ini"))
    return settings


def test_grafana_has_no_visitors_and_waits_for_the_secrets_that_the_exporter_makes(stack):
    settings, grafana = grafana_settings(stack), stack["services"]["grafana"]
    assert settings["auth.anonymous"]["enabled"] == "false"
    assert grafana["depends_on"]["exporter"]["condition"] == "service_healthy"
    _, source = read_yaml("grafana/provisioning/datasources/rollout.yml")["datasources"]
    exporter = stack["services"]["exporter"]
    for value in (settings["security"]["admin_password"], source["secureJsonData"]["bearerToken"]):
        path = Path(re.fullmatch(r"\$__file\{(.*)\}", value)[1])
        made = f"/var/lib/rollout-exporter/{path.name}"
        assert (on_host(grafana, path), made in exporter["command"][0]) == (
            on_host(exporter, made),
            True,
        )


def test_the_exporter_is_not_root(stack):
    (in_image,) = re.findall(r"^USER (\S+)", (REPO / "Dockerfile").read_text(), re.M)
    assert stack["services"]["exporter"]["user"] == in_image
    assert int(in_image.split(":")[0]) > 0


def test_dumps_are_mounted_read_only_under_their_own_path():
    exporter = resolve(DUMPS="/data/my runs")["services"]["exporter"]
    assert ("/data/my runs", "/data/my runs", True) in mounts(exporter)


def test_the_manuals_line_for_the_env_file_gives_the_callers_ids(tmp_path):
    (line,) = re.findall(r"^    (echo .*\.env)$", (REPO / "docs" / "deploy.md").read_text(), re.M)
    subprocess.run(line, shell=True, cwd=tmp_path, check=True)
    exporter = resolve((tmp_path / ".env").read_text(), DUMPS_GROUP="2000")["services"]["exporter"]
    assert exporter["user"] == f"{os.getuid()}:{os.getgid()}"
    assert exporter["group_add"] == ["2000"]
