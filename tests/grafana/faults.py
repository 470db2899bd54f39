"""What is wrong with a page that has data for every panel."""

import re
from urllib.parse import parse_qs, urlsplit

from tests.grafana.browser import UIDS, load, panels_of


def faults_of(page, known_metrics):
    unknown_options = [
        f"{title}: its panel type has no option {name}"
        for title, panel in page.panels.items()
        for name in panel.get("unknownOptions", [])
    ]
    return [*query_faults(page, known_metrics), *unknown_options, *_link_faults(page)]


def query_faults(page, known_metrics):
    return [*_unknown_metrics(page, known_metrics), *_panel_faults(page)]


def _unknown_metrics(page, known_metrics):
    """One misspelt metric among several that `or` joins would leave the answer plausible."""
    targets = [target for panel in panels_of(page.dashboard) for target in panel["targets"]]
    queries = [target.get("expr", "") for target in targets]
    queries += [variable["query"] for variable in page.dashboard["templating"]["list"]]
    named = set(re.findall(r"\brollout_\w+", " ".join(queries)))
    return [f"unknown metric {name}" for name in sorted(named - known_metrics)]


def _panel_faults(page):
    for title, panel in page.panels.items():
        if "error" in panel:
            yield f"{title}: {panel['error']}"
            continue
        yield from (f"{title}: query {name} is empty" for name in panel["emptyQueries"])
        yield from (f"{title}: no field {name}" for name in panel["missingFields"])
        if len(panel["frames"]) != 1:
            yield f"{title}: {len(panel['frames'])} frames"
        for field in (field for frame in panel["frames"] for field in frame):
            if field["name"] in ("no data", "not recorded") or not field["values"]:
                yield f"{title}: nothing to show"


def _link_faults(page):
    variables = {uid: load(uid)["templating"]["list"] for uid in UIDS}
    faults = set()
    for link in page.all_links():
        url = urlsplit(link)
        if url.netloc:
            continue
        uid = url.path.removeprefix("/d/")
        given = parse_qs(url.query, keep_blank_values=True)
        names = {key.removeprefix("var-") for key in given.keys() - {"from", "to", "timezone"}}
        known = {variable["name"] for variable in variables[uid]}
        typed = {variable["name"] for variable in variables[uid] if variable["type"] == "textbox"}
        faults |= {f"link to {uid}: it has no variable {name}" for name in names - known}
        faults |= {f"link to {uid}: {name} keeps its last value" for name in typed - names}
        faults |= {f"link to {uid}: {key} is NaN" for key in given if given[key] == ["NaN"]}
    return sorted(faults)
