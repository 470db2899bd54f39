"""The pages, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.dumps import sample, samples, write_jsonl, write_pt
from tests.support.servers import Exporter, eventually
from tests.support.tools import RUNS, require

MARKUP = (
    "</pre></title></svg>\"'><script>document.title = 'ran'</script>"
    "<img src=/planted onerror=\"document.title = 'ran'\"><link rel=stylesheet href=/planted>"
)
ODD_RUN = "a b&c=d #<i>"


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    dumps = shutil.copytree(RUNS, folder / "dumps")
    call = {"function": {"name": MARKUP, "arguments": {MARKUP: MARKUP}}}
    message = {"role": MARKUP, "content": MARKUP, "reasoning_content": MARKUP, "tool_calls": [call]}
    metadata = {"rollout_stop_reason": MARKUP, MARKUP: MARKUP, "messages": [message]}
    texts = dict.fromkeys(("prompt", "response", "status", "dataset"), MARKUP)
    write_pt(
        dumps / ODD_RUN / "0.pt",
        [sample(0, metadata=metadata, tokens=[1], decoded_tokens=[MARKUP], **texts)],
    )
    turns = [{"role": "assistant", "content": f"\n  turn {n} " + "x" * 400} for n in range(500)]
    write_jsonl(dumps / "long" / "0.jsonl", [sample(0, messages=turns), *samples(250)[1:]])
    with Exporter(folder / "exporter", dumps) as exporter:
        yield exporter


@pytest.fixture(scope="module")
def browser():
    program = require("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, exporter):
    # Without the policy, so that escaping is tested by itself.
    with browser.new_context(base_url=exporter.url, bypass_csp=True) as context:
        yield context.new_page()


def test_from_the_runs_to_a_leaf_and_on_to_the_next(page):
    page.goto("/")
    page.get_by_role("link", name="miles-agent", exact=True).first.click()
    page.locator(".chart a[href*='step=549'][href*='reason=completed']").click()
    page.locator("table.samples").get_by_role("link", name="35147 #2").click()
    expect(page.locator("h1")).to_contain_text("35147 #2")
    expect(page.locator(".message.assistant").nth(2)).to_contain_text("final answer of 549/35147/1")
    assert (
        page.locator(".message.tool pre").first.inner_text()
        == "def f():\n    return 1 < 2  # <b>1 failed</b>"
    )
    page.locator("a[rel=next]").click()
    expect(page.locator("h1")).to_contain_text("35147 #3")
    expect(page.locator(".conversation").first).to_contain_text("final answer of 549/35147/2")
    page.locator(".siblings").get_by_role("link", name="35147", exact=True).click()
    expect(page.locator("#response")).to_contain_text("final answer of 549/35147/0")
    expect(page.locator(".message.tool")).to_have_count(0)


def test_a_point_of_the_scatter_opens_its_leaf(page):
    page.goto("/step?run=miles-agent&step=549")
    page.locator(".dot", has_text="35147 #3").click()
    expect(page.locator("h1")).to_contain_text("35147 #3")


def test_markup_neither_runs_nor_loads_anything(page, exporter):
    requested = []
    page.on("request", lambda request: requested.append(request.url.removeprefix(exporter.url)))
    page.goto("/")
    for link in (
        page.get_by_role("link", name=ODD_RUN),
        page.locator(".chart .box").first,
        page.locator("table.samples a.strong"),
        None,
    ):
        expect(page.locator("main :is(script, img, link, i)")).to_have_count(0)
        assert page.title().endswith("rollout-exporter")
        if link:
            link.click()
            page.wait_for_load_state()
    assert page.locator(".message .content").first.inner_text() == MARKUP
    paths = {url.partition("?")[0] for url in requested}
    assert paths == {"/", "/run", "/step", "/sample", "/static/style.css", "/static/icon.svg"}


def test_the_policy_stops_markup_and_allows_the_pages(browser, exporter):
    with browser.new_context(base_url=exporter.url) as context:
        page, complaints = context.new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        for path in ("/", "/runbook", "/run", "/step", "/sample"):
            page.goto(f"{path}?run=miles-agent&step=549&sample_index=35147")
        assert complaints == []
        page.evaluate("html => document.body.insertAdjacentHTML('beforeend', html)", MARKUP)
        eventually(lambda: page.wait_for_timeout(10) or len(complaints) >= 2)
        assert page.title() != "ran"


def test_the_table_filters_sorts_and_pages(page):
    page.goto("/step?run=long&step=0")
    first = page.locator("table.samples tbody tr").first.get_by_role("link").first
    page.get_by_role("link", name="Next →").click()
    expect(first).to_have_text("100")
    for _ in range(2):
        page.locator("table.samples th a").first.click()
        page.wait_for_load_state()
    expect(first).to_have_text("249")
    page.get_by_label("group", exact=True).fill("3")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("table.samples tbody tr")).to_have_count(4)
    expect(first).to_have_text("15")


def test_a_long_transcript_and_an_empty_step(page):
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto("/sample?run=long&step=0&sample_index=0")
    page.get_by_role("link", name="go to the last").click()
    expect(page.locator("#message-499")).to_be_in_viewport()
    assert page.locator("#message-499 pre").text_content().startswith("\n  turn 499")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    page.goto("/step?run=miles-agent&step=548")
    expect(page.locator("main")).to_contain_text("This step has no samples")
