"""Opens the committed dashboards in the Node checker, and follows their links."""

import json
import subprocess
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

from tests.support.tools import REPO, require

CHECKER = Path(__file__).parent / "checker"
UIDS = ("rollout-runs", "rollout-run", "rollout-step", "rollout-sample")


def load(uid):
    return json.loads((REPO / "grafana" / "dashboards" / f"{uid}.json").read_text())


def panels_of(dashboard):
    return [panel for entry in dashboard["panels"] for panel in entry.get("panels", [entry])]


def with_mistake(uid, right, wrong):
    """The dashboard with one piece of its JSON text replaced."""
    text = json.dumps(load(uid))
    assert right in text
    return json.loads(text.replace(right, wrong))


def address(uid, **variables):
    query = {f"var-{name}": value for name, value in variables.items()}
    return f"/d/{uid}?{urlencode(query, doseq=True)}"


def node_command(script):
    if not (CHECKER.parent / "node_modules").is_dir():
        pytest.skip("run `npm ci --prefix tests/grafana --ignore-scripts`")
    return [require("node"), CHECKER / script]


class Panel:
    """A panel's one frame, after its transformations and overrides."""

    def __init__(self, rendered):
        assert "error" not in rendered, rendered["error"]
        (fields,) = rendered["frames"]
        self.fields = {field["name"]: field for field in fields}

    def __getitem__(self, name):
        return self.fields[name]["values"]

    def rows(self, *names):
        return list(zip(*(self[name] for name in names), strict=True))

    def cell(self, name, aspect="values", /, **where):
        """The `values`, `texts`, `colours` or `links` entry of the one row that matches."""
        rows = range(len(self[name]))
        (row,) = (n for n in rows if all(self[key][n] == value for key, value in where.items()))
        return self.fields[name][aspect][row]

    def link(self, name, /, **where):
        return self.cell(name, "links", **where)


class Page:
    """A dashboard as the checker has opened it."""

    def __init__(self, dashboard, rendered):
        assert "error" not in rendered, rendered["error"]
        self.dashboard = dashboard
        self.panels = rendered["panels"]
        self.links = rendered["links"]
        self.variables = {name: state["value"] for name, state in rendered["variables"].items()}
        self.options = {name: state.get("options") for name, state in rendered["variables"].items()}

    def __getitem__(self, title):
        return Panel(self.panels[title])

    def errors(self):
        return {title: panel["error"] for title, panel in self.panels.items() if "error" in panel}

    def all_links(self):
        frames = [frame for panel in self.panels.values() for frame in panel["frames"]]
        cells = {link for frame in frames for field in frame for link in field["links"] if link}
        return cells | set(self.links.values())


class Browser:
    """`with Browser(datasources) as browser:` keeps one checker process for many pages."""

    def __init__(self, datasources):
        self.datasources = datasources
        self.process = subprocess.Popen(
            node_command("render.js"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def open(self, url, *, dashboard=None, datasources=None):
        dashboard = dashboard or load(urlsplit(url).path.removeprefix("/d/"))
        sources = datasources or self.datasources
        request = {"dashboard": dashboard, "url": url, "datasources": sources}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return Page(dashboard, json.loads(self.process.stdout.readline()))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()
