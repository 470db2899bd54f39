"""The pages, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from exporter.commands import demo_run
from exporter.web.pages.site import PAGES
from tests.support.dumps import sample, samples, write_jsonl, write_pt
from tests.support.rig import Rig
from tests.support.servers import Exporter, eventually
from tests.support.tools import RUNS, require

MARKUP = (
    "</pre></title></svg>\"'><script>document.title = 'ran'</script>"
    "<img src=/planted onerror=\"document.title = 'ran'\"><link rel=stylesheet href=/planted>"
)
ODD_RUN = "a b&c=d #<i>"
LONG_NAME = "qwen3-235b-a22b_grpo_swe-terminal-mix_lr1e-6_bs512_kl0.001_ctx128k_2026-12-18"
PHONE = {"width": 390, "height": 844}
LINES = "".join(f"line {n}\n" for n in range(3000)) + "the true end"

# Well above the five seconds after which a page fetches itself.
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("browser"))
    demo_run.write_history(rig.dumps, rig.now(), on_crash=lambda: rig.scan().stop())
    dumps = shutil.copytree(RUNS, rig.dumps, dirs_exist_ok=True)
    call = {"function": {"name": MARKUP, "arguments": {MARKUP: MARKUP}}}
    message = {"role": MARKUP, "content": MARKUP, "reasoning_content": MARKUP, "tool_calls": [call]}
    metadata = {"rollout_stop_reason": MARKUP, MARKUP: MARKUP, "messages": [message]}
    metadata |= {"error": MARKUP, "task_id": MARKUP}
    texts = dict.fromkeys(("prompt", "response", "status", "dataset"), MARKUP)
    write_pt(
        dumps / ODD_RUN / "0.pt",
        [sample(0, metadata=metadata, tokens=[1], decoded_tokens=[MARKUP], **texts)],
    )
    turns = [{"role": "assistant", "content": f"\n  turn {n} " + "x" * 400} for n in range(500)]
    long = [
        sample(0, messages=turns),
        sample(1, messages=[{"role": "tool", "content": LINES}]),
        sample(2, response=LINES, tokens=list(range(5000)), response_length=5000),
    ]
    write_jsonl(dumps / "long" / "0.jsonl", long + samples(250)[3:])
    for step in range(12):
        write_pt(dumps / LONG_NAME / f"{step}.pt", samples(64))
    return dumps


@pytest.fixture(scope="module")
def exporter(dumps):
    with Exporter(dumps.parent, dumps) as exporter:
        yield exporter


@pytest.fixture(scope="module")
def browser():
    program = require("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def tab(browser, exporter):
    """One for all tests, since each new one starts a process."""
    # Without the policy, so that escaping is tested by itself.
    with browser.new_context(base_url=exporter.url, bypass_csp=True) as context:
        yield context.new_page()


@pytest.fixture
def page(tab):
    tab.context.set_offline(False)
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    tab.goto("about:blank")


def click(scope, name):
    # Finding a link by its role is slow among the thousands that charts have.
    scope.locator(f"a:text-is('{name}'), a:has(> bdi:text-is('{name}'))").first.click()
    getattr(scope, "page", scope).wait_for_load_state()


def open_demo(page, tab=None):
    page.goto("/run?run=demo")
    if tab:
        click(page.locator(".tabs"), tab)


def look_again(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def rows_of(page):
    return page.locator("table.samples tbody tr")


def test_a_page_turns_red_by_itself_and_keeps_what_the_user_did(page, dumps):
    # So low that the table fills it, as it does for a reader of a longer run.
    page.set_viewport_size({"width": 1280, "height": 320})
    page.goto(f"/run?run={LONG_NAME}")
    badge, table = page.locator("h1 .badge"), page.locator("#step-table")
    expect(badge).to_have_class("badge active ok")
    page.locator("#go-to").fill("7")
    page.locator("#step-5").evaluate("row => row.scrollIntoView({block: 'center'})")
    page.evaluate("document.activeElement.blur(); window.loadedOnce = true")
    top, as_of = page.locator("#step-5").bounding_box()["y"], page.locator(".as-of").inner_text()

    for step in (12, 13):
        write_pt(dumps / LONG_NAME / f"{step}.pt", samples(64, "env_error"))
    expect(badge).to_have_class("badge shifted critical")
    expect(page.locator("#findings")).to_contain_text("env_error rose from 0% to 100%")
    expect(page).to_have_title(re.compile("^SHIFTED"))
    expect(table.locator("tbody tr")).to_have_count(14)
    expect(page.locator("#go-to")).to_have_value("7")
    assert page.locator(".as-of").inner_text() != as_of
    assert page.evaluate("window.loadedOnce")
    assert abs(page.locator("#step-5").bounding_box()["y"] - top) < 80


def test_an_open_section_stays_with_its_incident_when_another_arrives(page, dumps):
    def write(steps, reason, **fields):
        for step in steps:
            write_jsonl(dumps / "twice" / f"{step}.jsonl", samples(64, reason, **fields))

    write(range(12), "env_done")
    write((12, 13), "oom", status="failed")
    write(range(14, 34), "env_done")
    eventually(lambda: "related shift" in page.request.get("/run?run=twice").text())
    page.goto("/run?run=twice")
    page.locator("details.also summary", has_text="related shift").click()
    write((34, 35), "timeout", status="aborted")
    eventually(lambda: "<bdi>Status aborted" in page.request.get("/run?run=twice").text())
    look_again(page)
    expect(page.locator("details.also", has_text="related shift")).to_have_count(2)
    expect(page.locator("details.also[open]")).to_contain_text("failed")


def test_a_page_that_cannot_be_refreshed_says_so_and_recovers(page):
    page.goto("/step?run=demo&step=58")
    page.get_by_text("More filters").click()
    page.get_by_label("reason", exact=True).select_option("max_turns")
    page.context.set_offline(True)
    look_again(page)
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    page.context.set_offline(False)
    look_again(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("reward from")).to_be_visible()
    expect(page.get_by_label("reason", exact=True)).to_have_value("max_turns")


def test_which_environment_is_it(browser, exporter):
    with browser.new_context(base_url=exporter.url, java_script_enabled=False) as context:
        page = context.new_page()
        open_demo(page)
        hot = page.locator("#heat-map .heat-8")
        assert {title.split(",")[0] for title in hot.all_text_contents()} == {"sql"}
        hot.last.click()
        expect(page.locator("h1")).to_contain_text("dataset sql")
        expect(rows_of(page).filter(has_not_text="GraderError: HTTP 503")).to_have_count(0)

        open_demo(page)
        page.locator("#choose-dataset").select_option("sql")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#reward .caveat")).to_contain_text("(100% at worst)")


def test_a_lead_opens_its_samples(page):
    open_demo(page)
    click(page.locator(".notice", has_text="Stop reason env_error"), "Open step 57")
    page.locator("#explanation").get_by_role("link", name="sandbox_region us-2").click()
    expect(rows_of(page).first).to_be_visible()
    expect(rows_of(page).filter(has_not_text="no reply from us-2")).to_have_count(0)


def test_where_else_did_this_error_occur(page):
    page.goto("/step?run=demo&step=50&dataset=sql")
    rows_of(page).locator("a.strong").first.click()
    expect(page.locator("main > section").first).to_contain_text("GraderError")
    click(page, "Where else did this occur?")
    expect(page.locator("#hits-by-step .box").last).to_contain_text("step 59: ")
    expect(rows_of(page).filter(has_not_text="GraderError: HTTP 503")).to_have_count(0)

    open_demo(page, "Search")
    page.get_by_label("text", exact=True).fill(" no reply from us-2 ")
    page.get_by_label("from step").fill("59")
    page.get_by_role("button", name="Search").click()
    expect(rows_of(page).first.locator("mark")).to_have_text("no reply from us-2")


def test_does_this_prompt_always_fail(page):
    open_demo(page, "Tasks")
    click(page, "Never succeeded")
    for task in demo_run.HOPELESS_TASKS:
        expect(page.get_by_role("link", name=task)).to_be_visible()
    expect(page.get_by_role("link", name=demo_run.REGRESSED_TASK)).to_have_count(0)
    click(page, "Regressed")
    click(page, demo_run.REGRESSED_TASK)
    expect(page.locator(".prompt summary")).to_contain_text("Find the cause and fix it")
    rewards = page.locator("table.history td:nth-child(4)")
    expect(rewards.first).to_have_text("0")
    assert float(rewards.last.inner_text()) > 0.5


def test_a_form_keeps_several_values_of_a_filter(page):
    page.goto("/step?run=demo&step=58&reason=env_error&reason=max_turns")
    count = rows_of(page).count()
    page.get_by_label("abnormal").select_option("true")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#chips a:not(.clear)")).to_have_count(3)
    expect(rows_of(page)).to_have_count(count)
    page.locator("#chips a", has_text="max_turns").click()
    expect(rows_of(page).filter(has_not_text="env_error")).to_have_count(0)


def test_is_it_worse_than_last_week(page):
    open_demo(page, "Compare")
    expect(page.locator("#mean-reward .legend li")).to_have_text(["demo", "baseline"])
    page.locator("#choose-reason").select_option("env_error")
    page.get_by_label("from step").fill("57")
    page.get_by_role("button", name="Compare").click()
    cells = page.locator("#mean-table tr", has_text="env_error").locator(".number")
    expect(cells).to_have_count(2)
    now, before = (float(text.rstrip("%")) for text in cells.all_inner_texts())
    assert now > 15 > 3 > before

    page.goto("/")
    for name in ("demo", "baseline", "long"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare the ticked runs").click()
    expect(page.locator("#mean-reward .legend li")).to_have_count(3)


def test_what_did_we_train_on_and_can_i_have_it_in_a_notebook(page):
    open_demo(page, "Datasets")
    expect(page.locator("#dataset-mix .legend")).to_contain_text("sql")
    expect(page.locator("#episodes")).to_contain_text("in 7,680 episodes")
    page.locator("#dataset-table tr", has_text="sql").locator("a[href*='trained=false']").click()
    expect(rows_of(page).first).to_contain_text("masked")
    page.locator("#hits-by-step .box").last.click()
    with page.expect_download() as download:
        click(page, "Download")
    lines = [json.loads(line) for line in download.value.path().read_text().splitlines()]
    assert len(lines) == rows_of(page).count() >= demo_run.GROUP_SIZE
    assert {(row["step"], row["dataset"], row["trained"]) for row in lines} == {(59, "sql", False)}
    assert all(row["response"] for row in lines)


def test_one_click_reaches_a_resume_a_step_and_the_latest(page):
    open_demo(page)
    click(page.locator("#history li", has_text="Attempt 2"), "Steps")
    expect(page.locator("#step-table tbody tr").first).to_have_id("step-46")
    assert "at step 21" in page.locator("#stop-reasons circle.resume").text_content()
    page.get_by_label("Go to step").fill(" 12 ")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Step 12")
    click(page, "Latest")
    expect(page.locator("h1")).to_have_text("Step 59")


def test_from_a_sample_on_to_the_next_of_its_list_and_back(page):
    page.goto("/step?run=long&step=0&reward_min=1&sort=-sample_index&limit=10&offset=10")
    click(rows_of(page), "213")
    click(page, "Next →")
    expect(page.locator("h1")).to_have_text("Sample 211")
    click(page, "Back to the list")
    expect(rows_of(page).first).to_contain_text("229")
    expect(page.locator("tr:target")).to_contain_text("211")
    click(rows_of(page), "211")
    click(page, "Next →")
    click(page, "Back to the list")
    expect(rows_of(page).first).to_contain_text("209")


def test_the_next_hit_of_a_search_may_be_in_another_step(page):
    page.goto("/search?run=demo&dataset=sql&scored=false")
    page.locator("tr[id^=row-59-] a.strong").last.click()
    click(page, "Next →")
    expect(page.get_by_label("Breadcrumb")).to_contain_text("Step 58")
    click(page, "Back to the list")
    expect(page.locator("#chips")).to_contain_text("scored false")


@pytest.mark.parametrize("width", [390, 1440])
def test_no_point_of_the_scatter_covers_another(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.goto("/step?run=demo&step=57#plot")
    covered = page.locator(".dot").evaluate_all(
        """dots => dots.map(dot => {
            const box = dot.getBoundingClientRect();
            return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) !== dot;
        })"""
    )
    assert len(covered) >= 128
    assert not any(covered)


def test_every_page_fits_a_phone_with_its_axes(page):
    page.set_viewport_size(PHONE)
    for path in (
        "/",
        f"/run?run={LONG_NAME}",
        "/run?run=miles-old-sidecar",
        "/datasets?run=demo",
        f"/compare?run=demo&run={LONG_NAME}",
        "/task?run=demo&task=swe-011",
        "/search?run=demo&reason=env_error&limit=5",
        "/step?run=demo&step=57&limit=5",
    ):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], path
        edges = page.locator(".chart :is(text, .box), .badge, .rates").evaluate_all(
            "all => all.map(e => e.getBoundingClientRect()).flatMap(box => [box.left, box.right])"
        )
        assert 0 <= min(edges) < max(edges) <= PHONE["width"], path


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
    expect(page.locator(".siblings .reward")).to_have_count(3)
    click(page.locator(".siblings"), "35147 #3")
    expect(page.locator("h1")).to_contain_text("35147 #3")
    expect(page.locator(".conversation").first).to_contain_text("final answer of 549/35147/2")
    click(page.locator(".siblings"), "35147")
    expect(page.locator("#response")).to_contain_text("final answer of 549/35147/0")
    expect(page.locator(".message.tool")).to_have_count(0)
    # A look at the siblings keeps the place in the list.
    page.locator("a[rel=next]").click()
    expect(page.locator("h1")).to_contain_text("35148")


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
        page.get_by_role("link", name="Where else did this occur?"),
        page.get_by_role("link", name="Datasets"),
        page.get_by_role("link", name="Compare"),
        page.locator(".tabs").get_by_role("link", name="Changes"),
        page.get_by_role("link", name="Tasks"),
        page.locator("table.tasks .name a"),
        page.locator("table.history a.strong"),
        page.locator("table.samples a.strong"),
        None,
    ):
        expect(page.locator("main :is(script, img, link, i)")).to_have_count(0)
        assert page.title().endswith("rollout-exporter")
        if link:
            link.click()
            page.wait_for_load_state()
    assert page.locator(".message .content").first.inner_text() == MARKUP
    page.get_by_role("link", name="Where else did this occur?").click()
    page.get_by_label("text", exact=True).fill(MARKUP)
    page.get_by_role("button", name="Search").click()
    expect(page.locator("mark")).to_have_text(MARKUP)
    expect(page.get_by_label("text", exact=True)).to_have_value(MARKUP)
    expect(page.locator("main :is(script, img, link, i)")).to_have_count(0)
    paths = {url.partition("?")[0] for url in requested if not url.startswith("/static/")}
    assert paths == {each.path for each in PAGES} - {"/runbook"}


def test_the_policy_stops_markup_and_allows_the_pages(browser, exporter):
    with browser.new_context(base_url=exporter.url) as context:
        page, complaints = context.new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        for each in PAGES:
            page.goto(f"{each.path}?run=miles-agent&step=549&sample_index=35147")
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


def test_one_click_reaches_the_true_end(page):
    page.set_viewport_size(PHONE)
    for index, text in enumerate(("#message-499 pre", "#message-0 pre", "#response pre")):
        page.goto(f"/sample?run=long&step=0&sample_index={index}")
        click(page, "Go to the last line")
        expect(page.locator(text).last).to_be_in_viewport()
        box = page.locator(text).last.bounding_box()
        assert 100 < box["y"] + box["height"] < PHONE["height"]
        whole = "".join(page.locator(text).all_text_contents())
        assert whole == LINES if index else whole.startswith("\n  turn 499")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    click(page, "Last token")
    expect(page.locator(".tokens span").last).to_have_text("4999")
    expect(page.locator(".tokens span").last).to_be_in_viewport()
