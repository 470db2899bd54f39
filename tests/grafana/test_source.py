"""What can be told from the dashboards' JSON alone."""

import json
import re
import subprocess
from itertools import combinations

import pytest

from grafana import generate
from tests.grafana.browser import UIDS, load, node_command, panels_of, with_mistake

each_dashboard = pytest.mark.parametrize("uid", UIDS)

TYPE_MISTAKES = {
    "xFeild": ("rollout-run", '"xField"', '"xFeild"'),
    "allways": ("rollout-run", '"always"', '"allways"'),
    "percentunits": ("rollout-runs", '"percentunit"', '"percentunits"'),
    "wrapped": ("rollout-sample", '"custom.wrapText"', '"custom.wrapped"'),
    "textfield": ("rollout-step", '"textbox"', '"textfield"'),
}


@pytest.fixture(scope="module")
def type_errors():
    dashboards = {uid: load(uid) for uid in UIDS}
    dashboards |= {word: with_mistake(*mistake) for word, mistake in TYPE_MISTAKES.items()}
    command = node_command("typecheck.js")
    return json.loads(subprocess.check_output(command, input=json.dumps(dashboards), text=True))


def test_the_committed_json_is_what_the_source_generates():
    committed = {path.name: path.read_text() for path in generate.FOLDER.iterdir()}
    assert committed == generate.files(), "run `python -m grafana.generate`"
    assert committed.keys() == {f"{uid}.json" for uid in UIDS}


def test_the_dashboards_fit_grafanas_schema_and_planted_mistakes_do_not(type_errors):
    assert {uid: type_errors[uid] for uid in UIDS} == {uid: [] for uid in UIDS}
    for word in TYPE_MISTAKES:
        assert any(word in error for error in type_errors[word]), word


@each_dashboard
def test_every_panel_has_a_unit_a_description_and_a_title_of_its_own(uid):
    panels = panels_of(load(uid))
    assert len({panel["title"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert panel["description"], panel["title"]


@each_dashboard
def test_panels_fill_the_grid_without_overlap(uid):
    def cells(panel):
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}

    areas = [cells(panel) for panel in panels_of(load(uid))]
    assert not any(one & other for one, other in combinations(areas, 2))
    covered = set().union(*areas)
    assert covered == {(column, row) for _, row in covered for column in range(24)}


def test_run_fits_two_screens_with_every_row_open():
    places = [panel["gridPos"] for panel in panels_of(load("rollout-run"))]
    assert max(place["y"] + place["h"] for place in places) * 38 <= 2 * 1080


@each_dashboard
def test_no_text_is_rendered_as_markup(uid):
    dashboard = load(uid)
    cell_types = set(re.findall(r'cellOptions"[^{]*\{"type": "([\w-]+)"', json.dumps(dashboard)))
    assert {"auto"} <= cell_types <= {"auto", "color-text", "gauge"}
    for panel in panels_of(dashboard):
        assert panel["type"] in {"barchart", "stat", "table", "trend", "xychart"}
        # A description is markdown, and a variable can hold a reason that a dump supplied.
        assert "$" not in panel["description"]


@each_dashboard
def test_no_dashboard_holds_a_base_address(uid):
    assert "://" not in json.dumps(load(uid))
