"""What `stack` writes: the files in `stack_files`, with the user's addresses filled in.

Those files are links to the ones that docker-compose.yml mounts, so there is one copy of each.
"""

import configparser
import io
import json
import re
import shlex
import shutil
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import urlsplit

import yaml

from exporter.errors import UsageError
from exporter.web.token import TOKEN_FILE, new_secret, read_secret, token_of_environment

ALERTMANAGER_FILE = "prometheus/alertmanager.yml"
_PROMETHEUS_FILE = "prometheus/prometheus.yml"
_RULES_FILE = "prometheus/rules.yml"
GRAFANA_FILE = "grafana/grafana.ini"
_DATA_SOURCES_FILE = "grafana/provisioning/datasources/rollout.yml"
_PROVIDERS_FILE = "grafana/provisioning/dashboards/rollout.yml"
_PASSWORD_FILE = "grafana-password"
_SECRETS_FILE = "kubernetes/secrets.yaml"
_DASHBOARDS = "grafana/dashboards"

_SHIPPED = Path(__file__).parent / "stack_files"
_LOOPBACK = "127.0.0.1"
_EXPORTER_PORT, _GRAFANA_PORT = 27519, 3000


@dataclass(frozen=True)
class Stack:
    """The text of each file by its relative path, and how to start what they configure."""

    files: dict[str, str]
    instructions: str
    private: set[str]
    """The files that hold the token or the password."""


def plain(options: Namespace) -> Stack:
    """For programs that the user starts by hand. All but the exporter listen on loopback."""
    folder: Path = options.folder
    exporters = options.exporter_url or [f"http://{_LOOPBACK}:{_EXPORTER_PORT}"]
    prometheus = f"{_LOOPBACK}:{options.prometheus_port}"
    alertmanager = f"{_LOOPBACK}:{options.alertmanager_port}"
    token = _token(folder)
    password = read_secret(folder / _PASSWORD_FILE) or new_secret()

    scraping = yaml.safe_load(_shipped(_PROMETHEUS_FILE))
    scraping["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager]}]
    scraping["scrape_configs"][0]["static_configs"] = [_target(url) for url in exporters]
    sources = yaml.safe_load(_shipped(_DATA_SOURCES_FILE))
    sources["datasources"][0]["url"] = f"http://{prometheus}"
    sources["datasources"][1:] = _api_sources(exporters, token)
    providers = yaml.safe_load(_shipped(_PROVIDERS_FILE))
    # Grafana expands variables in these files, and reads $$ as a dollar sign.
    providers["providers"][0]["options"]["path"] = str(folder / _DASHBOARDS).replace("$", "$$")
    files = {
        TOKEN_FILE: f"{token}\n",
        _PASSWORD_FILE: f"{password}\n",
        _PROMETHEUS_FILE: _yaml(scraping),
        _RULES_FILE: _rules(options.grafana_url),
        ALERTMANAGER_FILE: _routing(options.webhook_url),
        GRAFANA_FILE: _grafana_settings(folder, options.grafana_url, password),
        _DATA_SOURCES_FILE: _yaml(sources),
        _PROVIDERS_FILE: _yaml(providers),
        **{f"{_DASHBOARDS}/{name}": text for name, text in _dashboards().items()},
    }

    debian_name = "prometheus-alertmanager"
    commands = [
        *(_serve_command(url, folder / TOKEN_FILE) for url in exporters),
        [
            "prometheus",
            f"--config.file={folder / _PROMETHEUS_FILE}",
            f"--storage.tsdb.path={folder / 'data/prometheus'}",
            "--storage.tsdb.retention.time=30d",
            f"--web.listen-address={prometheus}",
            f"--web.external-url=http://{prometheus}",
        ],
        [
            debian_name if shutil.which(debian_name) else "alertmanager",
            f"--config.file={folder / ALERTMANAGER_FILE}",
            f"--storage.path={folder / 'data/alertmanager'}",
            f"--web.listen-address={alertmanager}",
            f"--web.external-url=http://{alertmanager}",
            "--cluster.listen-address=",
        ],
        ["grafana", "server", "--homepath=GRAFANA_HOME", f"--config={folder / GRAFANA_FILE}"],
    ]
    introduction = (
        "Start each of these. DUMPS is your dump folder, and GRAFANA_HOME is where Grafana is\n"
        "unpacked. Grafana is optional, since the exporter has pages of its own."
    )
    sign_in = f"Sign in to Grafana as admin, with the password in {folder / _PASSWORD_FILE}."
    private = {TOKEN_FILE, _PASSWORD_FILE, GRAFANA_FILE, _DATA_SOURCES_FILE}
    return Stack(files, f"{_instructions(introduction, commands)}\n\n{sign_in}", private)


def kubernetes(options: Namespace) -> Stack:
    """For a cluster with the Prometheus Operator, whose Grafana loads labelled ConfigMaps."""
    if len(options.exporter_url) > 1:
        raise UsageError("--format kubernetes describes one exporter; give --exporter-url once")
    service = f"rollout-exporter.{options.namespace}.svc:{_EXPORTER_PORT}"
    user, group = map(int, options.user.split(":"))
    values = {
        "image": options.image,
        "claim": options.dumps_claim,
        "user": user,
        "group": group,
        "instance": service,
        "exporter_url": options.exporter_url[0] if options.exporter_url else f"http://{service}",
    }
    quoted = {name: json.dumps(value) for name, value in values.items()}
    exporter = list(yaml.safe_load_all(Template(_shipped("kubernetes.yaml")).substitute(quoted)))
    rules = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "rollout-exporter"},
        "spec": yaml.safe_load(_rules(options.grafana_url)),
    }
    token = _token(options.folder)
    sources = _yaml({"apiVersion": 1, "datasources": _api_sources([f"http://{service}"], token)})
    secrets = [
        _secret("rollout-exporter", {"token": token}, {}),
        _secret("rollout-api", {"rollout-api.yml": sources}, {"grafana_datasource": "1"}),
    ]
    grafana = [
        # Without the indentation, because `kubectl apply` takes objects of at most 256 KiB.
        _config_map(name, json.dumps(json.loads(text)))
        for name, text in _dashboards().items()
    ]

    labels = dict(label.split("=") for label in options.label)
    labels["app.kubernetes.io/name"] = "rollout-exporter"
    files = {ALERTMANAGER_FILE: _routing(options.webhook_url), TOKEN_FILE: f"{token}\n"}
    kinds = {"exporter": exporter, "rules": [rules], "grafana": grafana, "secrets": secrets}
    for name, objects in kinds.items():
        for metadata in (each["metadata"] for each in objects):
            metadata["namespace"] = options.namespace
            metadata["labels"] = metadata.get("labels", {}) | labels
        files[f"kubernetes/{name}.yaml"] = "---\n".join(map(_yaml, objects))
    introduction = (
        f"The cluster needs the image {options.image}, the claim {options.dumps_claim}, "
        "the Prometheus Operator,\nand the Infinity plugin in its Grafana. "
        f"Merge {ALERTMANAGER_FILE} into its Alertmanager's\nconfiguration, and run:"
    )
    command = ["kubectl", "apply", "-f", str(options.folder / "kubernetes")]
    sign_in = f"The exporter's pages ask for the token in {options.folder / TOKEN_FILE}."
    instructions = f"{_instructions(introduction, [command])}\n\n{sign_in}"
    return Stack(files, instructions, {TOKEN_FILE, _SECRETS_FILE})


def _token(folder: Path) -> str:
    """It stays the same when the stack is written again."""
    token = token_of_environment()
    return token.value if token else read_secret(folder / TOKEN_FILE) or new_secret()


def _shipped(name: str) -> str:
    return (_SHIPPED / name).read_text(encoding="utf-8")


def _dashboards() -> dict[str, str]:
    paths = sorted((_SHIPPED / _DASHBOARDS).iterdir())
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def _rules(grafana_url: str | None) -> str:
    """Edited as text, like the routing, to keep the comments for whoever changes a threshold."""
    url = json.dumps(grafana_url or "")
    return _shipped(_RULES_FILE).replace("url: http://localhost:3000", f"url: {url}")


def _routing(webhook_url: str | None) -> str:
    text = _shipped(ALERTMANAGER_FILE)
    if webhook_url is None:
        return text
    integration = f"    webhook_configs:\n      - url: {json.dumps(webhook_url)}\n"
    return re.sub(r"(?m)^  - name: (page|warn)\n", lambda line: line[0] + integration, text)


def _target(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    labels = {"__scheme__": parts.scheme, "__metrics_path__": f"{parts.path}/metrics"}
    return {"targets": [parts.netloc], "labels": labels | {"instance": _instance(url)}}


def _instance(url: str) -> str:
    """With the path, since one proxy may serve several exporters."""
    return url.partition("://")[2]


def _api_sources(urls: list[str], token: str) -> list[dict[str, Any]]:
    """The dashboards choose among several data sources by the instance label in their names."""
    shipped = yaml.safe_load(_shipped(_DATA_SOURCES_FILE))["datasources"][1]
    shipped["secureJsonData"]["bearerToken"] = token
    sources = [
        shipped | {"url": url, "jsonData": shipped["jsonData"] | {"allowedHosts": [url]}}
        for url in urls
    ]
    if len(sources) > 1:
        for source in sources:
            source["name"] += f" {_instance(source['url'])}"
            del source["uid"]
    return sources


def _grafana_settings(folder: Path, url: str | None, password: str) -> str:
    def path(name: str) -> str:
        # Without the quotes, a # or ; in the path would start a comment.
        return f'"""{folder / name}"""'

    settings = configparser.ConfigParser(interpolation=None)
    settings.read_string(_shipped(GRAFANA_FILE))
    settings["security"]["admin_password"] = f'"""{password}"""'
    settings["dashboards"]["default_home_dashboard_path"] = path(f"{_DASHBOARDS}/rollout-runs.json")
    settings["paths"] = {
        "provisioning": path("grafana/provisioning"),
        **{name: path(f"data/grafana/{name}") for name in ("data", "logs", "plugins")},
    }
    url = url or f"http://localhost:{_GRAFANA_PORT}"
    port = urlsplit(url).port or _GRAFANA_PORT
    settings["server"] = {"http_addr": _LOOPBACK, "http_port": str(port), "root_url": f"{url}/"}
    text = io.StringIO()
    settings.write(text)
    return text.getvalue()


def _serve_command(url: str, token_file: Path) -> list[str]:
    parts = urlsplit(url)
    host = {"localhost": _LOOPBACK, _LOOPBACK: _LOOPBACK, "::1": "[::1]"}.get(parts.hostname or "")
    return [
        *("rollout-exporter", "serve", "DUMPS"),
        f"--web.listen-address={host or '0.0.0.0'}:{parts.port or _EXPORTER_PORT}",
        f"--web.external-url={url}",
        f"--web.token-file={token_file}",
    ]


def _config_map(file_name: str, text: str) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": Path(file_name).stem, "labels": {"grafana_dashboard": "1"}},
        "data": {file_name: text},
    }


def _secret(name: str, content: dict[str, str], labels: dict[str, str]) -> dict[str, Any]:
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": content}


class _Dumper(yaml.SafeDumper):
    """Writes YAML that is easy to edit: no anchors, and text of several lines as a block."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _yaml(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=100)


def _instructions(introduction: str, commands: list[list[str]]) -> str:
    return "\n\n".join([introduction, *(f"    {shlex.join(command)}" for command in commands)])
