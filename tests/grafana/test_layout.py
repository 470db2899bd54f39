"""The dashboards as Chromium draws them, 1440 pixels wide."""

from contextlib import suppress

import pytest

from tests.grafana.browser import UIDS, address, load, panels_of, with_mistake
from tests.grafana.preview import open_screen
from tests.grafana.stack import CODE, FULL_PAGES, QUOTED
from tests.support.servers import eventually

MEASURE = """() => [...document.querySelectorAll("section:has(h2)")].map((panel) => {
  const overflows = (element) => element.scrollWidth > element.clientWidth + 1;
  const isClipped = (element) => [element, ...element.querySelectorAll("*")].some(overflows);
  const title = panel.querySelector("h2");
  const headings = [...panel.querySelectorAll("[role=columnheader]")];
  return {
    title: title.textContent,
    headings: headings.map((heading) => heading.textContent),
    clipped: [title, ...headings].filter(isClipped).map((heading) => heading.textContent),
    scrolls: [...panel.querySelectorAll("[role=grid]")].some(overflows),
    isDrawn: panel.querySelector("[role=gridcell], canvas") !== null,
  };
})"""


@pytest.fixture(scope="module")
def draw(stack, tmp_path_factory):
    with open_screen(tmp_path_factory.mktemp("preview"), stack.browser.datasources) as draw:
        yield draw


def hidden_headings(panel):
    for override in panel["fieldConfig"]["overrides"]:
        style = {each["id"]: each["value"] for each in override["properties"]}
        if any(key.startswith("custom.hideFrom") for key in style):
            yield style["displayName"]


def layout_faults(page, dashboard):
    drawn = {panel["title"]: panel for panel in page.evaluate(MEASURE)}
    for panel in panels_of(dashboard):
        title = panel["title"].replace("$split", "train").replace("${measure:text}", "reward")
        seen = drawn.get(title)
        if not seen or (panel["type"] in ("table", "trend", "xychart") and not seen["isDrawn"]):
            yield f"{title} is not drawn"
            continue
        if seen["scrolls"]:
            yield f"{title} scrolls sideways"
        yield from (f"{title} clips {heading}" for heading in seen["clipped"])
        shown = set(hidden_headings(panel)) & set(seen["headings"])
        yield from (f"{title} shows the hidden {heading}" for heading in sorted(shown))


@pytest.mark.parametrize("uid", UIDS)
def test_every_panel_is_drawn_and_fits(draw, uid):
    page = draw(FULL_PAGES[uid])
    # Tables make room for their scroll bars a moment after they are drawn.
    with suppress(AssertionError):
        eventually(lambda: not any(layout_faults(page, load(uid))), timeout=30)
    assert list(layout_faults(page, load(uid))) == []


def test_planted_layout_mistakes_are_found(draw):
    dashboard = with_mistake("rollout-sample", '"custom.hideFrom.viz"', '"custom.hideFrom"')
    ending, _, group, *_ = dashboard["panels"]
    for panel, pixels in ((ending, 50), (group, 400)):
        widths = [{"id": "custom.width", "value": pixels}]
        panel["fieldConfig"]["overrides"].append(
            {"matcher": {"id": "byName", "options": "reward"}, "properties": widths}
        )
    dashboard["panels"] = [ending, group]
    page = draw(FULL_PAGES["rollout-sample"], dashboard)
    planted = {
        "How it ended shows the hidden url",
        "How it ended clips reward",
        "Group scrolls sideways",
    }
    eventually(lambda: planted <= set(layout_faults(page, dashboard)))


def test_the_conversation_is_wide_and_keeps_its_indentation(draw):
    dashboard = load("rollout-sample")
    dashboard["panels"] = [p for p in dashboard["panels"] if p["title"] == "Conversation"]
    url = address("rollout-sample", run=QUOTED, step=7, sample_index=0)
    page = draw(url, dashboard)
    cell = page.get_by_role("gridcell").filter(has_text="def f")
    assert cell.inner_text() == CODE
    assert cell.bounding_box()["width"] > 1200
