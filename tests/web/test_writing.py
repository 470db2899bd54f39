"""Acknowledging and taking notes, in headless Chromium at a phone's width."""

from playwright.sync_api import expect, sync_playwright

from tests.alerts.runs import HEALTHY, HOUR, TIMEOUTS, history
from tests.support.servers import Exporter
from tests.support.tools import require

RUN = "team a/r&d"
NOTE = "drained <b>hosts</b> \"'><script>document.title = 'ran'</script> é " + "x" * 80


def test_acknowledge_and_take_a_note(tmp_path):
    history(tmp_path / "runs" / RUN, [*HEALTHY, TIMEOUTS], pace=HOUR)
    with Exporter(tmp_path, tmp_path / "runs") as exporter, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 844})
        page.goto(exporter.rows("runs")[0]["url"])

        page.get_by_label("For how long").select_option("4h")
        page.get_by_role("button", name="Acknowledge").click()
        expect(page.locator("#findings")).to_contain_text("Acknowledged")
        expect(page.locator("#findings")).to_contain_text("timeout")
        (known,) = exporter.rows("acknowledgements")
        assert round(known["until"] - known["created_at"]) == 4 * HOUR

        page.locator("#new-note").get_by_label("Step").fill("7")
        page.get_by_label("The note", exact=True).fill(NOTE)
        page.get_by_role("button", name="Add note").click()
        expect(page.locator(".writing.note bdi")).to_have_text(NOTE)
        assert [(row["step"], row["text"]) for row in exporter.rows("notes")] == [(7, NOTE)]
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        page.get_by_role("button", name="Delete the note at step 7").click()
        expect(page.locator(".writing.note")).to_have_count(0)
        page.get_by_role("button", name="Take back").click()
        expect(page.get_by_role("button", name="Acknowledge")).to_be_visible()
        assert exporter.rows("notes") == exporter.rows("acknowledgements") == []
