"""Draws the dashboards in Chromium. `python -m tests.grafana.preview FOLDER` saves the demo's."""

import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from tests.grafana.browser import CHECKER, address, load, node_command, panels_of
from tests.grafana.stack import INFINITY, datasource
from tests.support.servers import COMMAND, Exporter, Prometheus, eventually
from tests.support.tools import REPO, require

WIDTH = 1440
_ICONS = "http://127.0.0.1/icons/"
_PAGE = f"""<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="preview.css">
<body style="margin: 0"><main style="padding: 16px"></main>
<script>
  grafanaBootData = {{settings: {{featureToggles: {{}}}}, user: {{}}, navTree: [], assets: {{}}}};
  process = {{env: {{}}}};
  __grafana_public_path__ = "{_ICONS}";
</script>
<script src="preview.js"></script>"""


@contextmanager
def open_screen(folder, datasources):
    """Yields `draw(url)`, which returns Chromium's page with that dashboard on it."""
    _, source = node_command("preview.jsx")
    flags = ["--bundle", "--jsx=automatic", "--log-level=error", f"--outdir={folder}"]
    flags += ["--loader:.woff2=dataurl", "--loader:.woff=empty", "--external:monaco-editor"]
    flags += ["--define:global=window", '--define:process.env.NODE_ENV="production"']
    subprocess.run([CHECKER.parent / "node_modules/.bin/esbuild", source, *flags], check=True)
    (folder / "preview.html").write_text(_PAGE)

    def draw(url, dashboard=None):
        dashboard = dashboard or load(urlsplit(url).path.removeprefix("/d/"))
        # Tall enough for every panel, since Scenes draws only those in view.
        places = [panel["gridPos"] for panel in panels_of(dashboard)]
        bottom = max(place["y"] + place["h"] for place in places)
        page.set_viewport_size({"width": WIDTH, "height": 160 + 38 * bottom})
        errors.clear()
        page.evaluate("(given) => draw(...given)", [dashboard, urlsplit(url).query, datasources])
        eventually(lambda: errors or page.evaluate("isDrawn()"))
        assert not errors, errors[0]
        return page

    program = require("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, ignore_default_args=["--hide-scrollbars"]
        )
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))
        # Scenes catches the failure of a panel, and only logs it.
        page.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
        page.route(re.compile("^http"), _answer)
        page.goto((folder / "preview.html").as_uri(), timeout=0)
        yield draw


def _answer(route):
    """In place of Grafana's server, which has the icons and relays the queries."""
    is_icon = route.request.url.startswith(_ICONS)
    content = {"body": "<svg/>"} if is_icon else {"response": route.fetch()}
    route.fulfill(headers={"Access-Control-Allow-Origin": "*"}, **content)


def demo_addresses(exporter):
    """The way from the overview to one sample of the demo's first incident."""
    shift = next(s for s in exporter.rows("shifts", run="demo") if s["name"] == "env_error")
    step = {"run": "demo", "step": shift["detected_step"]}
    failed = max(exporter.rows("samples", **step, reason="env_error"), key=lambda s: s["turns"])
    return {
        "runs": address("rollout-runs"),
        "run": address("rollout-run", run="demo", compare="baseline"),
        "step": address("rollout-step", **step, reason="env_error"),
        "sample": address("rollout-sample", **step, id=failed["id"]),
    }


def main(output):
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        exporter = running.enter_context(Exporter(folder / "demo", command=(COMMAND, "demo")))
        rules = [str(REPO / "prometheus" / "rules.yml")]
        prometheus = Prometheus(folder / "prometheus", [exporter.address], rule_files=rules)
        running.enter_context(prometheus)
        eventually(lambda: prometheus.query('ALERTS{alertstate="firing"}'))
        sources = [
            datasource("Prometheus", "prometheus", prometheus),
            datasource("Rollout API", INFINITY, exporter),
        ]
        draw = running.enter_context(open_screen(folder, sources))
        for name, url in demo_addresses(exporter).items():
            page = draw(url)
            page.wait_for_timeout(2000)  # Tables make room for their scroll bars a moment later.
            page.screenshot(path=output / f"{name}.png")
            print(output / f"{name}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
