"""The dashboards against the running exporter and a real Prometheus."""

import json
from urllib.parse import urlsplit

import pytest
import yaml

from exporter.colours import colour_of
from tests.grafana.browser import UIDS, address, panels_of, with_mistake
from tests.grafana.faults import faults_of
from tests.grafana.stack import INCIDENT, INFINITY, ODD_REASON, STEP_SECONDS, STEPS, running_stack
from tests.support.tools import REPO

FULL_PAGES = {
    "rollout-runs": address("rollout-runs"),
    "rollout-run": address("rollout-run", run=INCIDENT),
    "rollout-step": address("rollout-step", run=INCIDENT, step=1000),
    "rollout-sample": address(
        "rollout-sample", run="miles-agent", step=549, sample_index=35147, occurrence=1
    ),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("dashboards")) as stack:
        yield stack


@pytest.fixture(scope="module")
def browser(stack):
    return stack.browser


@pytest.fixture(scope="module")
def pages(browser):
    return {uid: browser.open(url) for uid, url in FULL_PAGES.items()}


@pytest.fixture(scope="module")
def known_metrics(stack):
    return set(stack.prometheus.get("/api/v1/label/__name__/values").json()["data"])


@pytest.fixture(scope="module")
def provisioned(stack):
    """The data sources of the compose stack, which has one exporter."""
    path = REPO / "grafana" / "provisioning" / "datasources" / "rollout.yml"
    urls = {"prometheus": stack.prometheus.url, INFINITY: stack.exporter.url}
    sources = yaml.safe_load(path.read_text())["datasources"]
    return [source | {"url": urls[source["type"]]} for source in sources]


def expected_rows(run, step):
    lines = (REPO / "tests" / "data" / "expected.jsonl").read_text().splitlines()
    steps = {(row["run"], row["split"], row["step"]): row["rows"] for row in map(json.loads, lines)}
    return steps[run, "train", step]


def visit(stack, link):
    """An exporter's page, which must be where the link points."""
    assert link.startswith(f"{stack.exporter.url}/")
    return stack.exporter.get(link).raise_for_status().text


@pytest.mark.parametrize("uid", UIDS)
def test_every_query_answers_with_the_fields_that_its_panel_uses(pages, known_metrics, uid):
    assert faults_of(pages[uid], known_metrics) == []


@pytest.mark.parametrize(
    ("uid", "right", "wrong", "fault"),
    [
        ("rollout-run", "turns_max", "turns_most", "unknown metric rollout_step_turns_most"),
        ("rollout-run", "(step, reason)", "(step, cause)", "Stop reasons: no field reason"),
        ("rollout-run", '"sortBy"', '"sortRows"', 'unknown transformation "sortRows"'),
        ("rollout-run", "var-reason=", "var-cause=", "rollout-step: it has no variable cause"),
        ("rollout-run", "var-step=${__value", "var-step=${__valu", "unknown variable ${__valu"),
        ("rollout-step", "&var-first_token=", "", "first_token keeps its last value"),
        ("rollout-step", '[\\"sample_occurrence\\"]', '[\\"leaf\\"]', "Samples: no field leaf"),
        ("rollout-step", '"selector": "turns"', '"selector": "turn"', 'has no column "turn"'),
        ("rollout-sample", "/api/v1/siblings", "/api/v1/cousins", "answered 404"),
    ],
)
def test_a_planted_mistake_is_found(browser, known_metrics, uid, right, wrong, fault):
    page = browser.open(FULL_PAGES[uid], dashboard=with_mistake(uid, right, wrong))
    assert [found for found in faults_of(page, known_metrics) if fault in found]


def test_every_chart_of_a_run_has_numeric_ascending_steps(pages):
    page = pages["rollout-run"]
    charts = [panel["title"] for panel in panels_of(page.dashboard) if panel["type"] == "trend"]
    assert {"Stop reasons", "Whole run: turns"} < set(charts)
    for title in charts:
        assert page[title]["step"] == STEPS, title
        assert page[title].cell("step", "texts", step=1000) == "1000", title
        assert {field["type"] for field in page[title].fields.values()} == {"number"}, title


@pytest.mark.parametrize(
    ("titles", "series", "at_steps_9_and_10", "at_step_1000"),
    [
        (["Stop reasons", "Whole run: stop reason"], "env_error", 0, 0.25),
        (["Stop reasons", "Whole run: stop reason"], "env_done", 119 / 128, 87 / 128),
        (["Stop reason counts"], "env_error", 0, 32),
        (["Statuses", "Whole run: status"], "failed", 0, 0.25),
        (["Turns", "Whole run: turns"], "min", 1, 1),
        (["Turns", "Whole run: turns"], "mean", 1080 / 128, 318 / 128),
        (["Turns", "Whole run: turns"], "p50", 8, 2),
        *((["Turns", "Whole run: turns"], name, 9, 3) for name in ("p90", "p95", "p99", "max")),
        (["Response length", "Whole run: response length"], "mean", 5, 5),
        (["Reward", "Whole run: reward"], "mean", 0.5, 64 / 96),
        (["Recorded"], "reward", 1, 0.75),
        (["Samples"], "samples", 128, 128),
    ],
)
def test_the_charts_show_the_dumps_values(pages, titles, series, at_steps_9_and_10, at_step_1000):
    for title in titles:
        shown = [pages["rollout-run"][title].cell(series, step=step) for step in (9, 10, 1000)]
        assert shown == pytest.approx([at_steps_9_and_10, at_steps_9_and_10, at_step_1000])


def test_links_lead_from_the_runs_to_one_leaf_and_its_own_conversation(stack, browser, pages):
    run = browser.open(pages["rollout-runs"]["Runs"].link("run", run="miles-agent", split="train"))
    step = browser.open(run["Stop reasons"].link("completed", step=549))
    rows = expected_rows("miles-agent", 549)
    assert step["Samples"].rows("sample_index", "sample_occurrence") == [
        (row["sample_index"], row["sample_occurrence"])
        for row in rows
        if row["stop_reason"] == "completed"
    ]

    leaf = {"sample_index": 35147, "sample_occurrence": 1}
    link = step["Samples"].link("sample_index", **leaf)
    assert step["Reward against length"].link("reward", **leaf) == link
    sample = browser.open(link)
    assert sample.variables["revision"] == "1"
    assert sample["How it ended"].rows("label", "status", "turns") == [("35147 #2", "truncated", 3)]
    assert sample["Conversation"]["content"][-1] == "final answer of 549/35147/1"
    (expected,) = (row for row in rows if leaf.items() <= row.items())
    difference = sample["Train-side values"]["mean_abs_lp_diff"]
    assert difference == pytest.approx([expected["mean_abs_lp_diff"]], abs=1e-5)
    assert len(sample["Log-probabilities"]["train_log_prob"]) == expected["response_length"]
    for full_text in (sample["How it ended"].link("label"), sample.links["Exporter's page"]):
        assert "final answer of 549/35147/1" in visit(stack, full_text)


def test_siblings_are_in_order_and_each_opens_itself(browser, pages):
    group = pages["rollout-sample"]["Group"]
    leaves = group.rows("sample_index", "sample_occurrence")
    assert leaves == sorted(leaves)
    assert {(35147, 0), (35147, 1), (35147, 2)} < set(leaves)
    for label, (index, occurrence) in zip(group["label"], leaves, strict=True):
        sibling = browser.open(group.link("label", label=label))
        response = sibling["Prompt and response"]["response"]
        assert response == [f"final answer of 549/{index}/{occurrence}"]


def test_the_occurrence_defaults_to_the_first_leaf(browser):
    page = browser.open(address("rollout-sample", run="miles-agent", step=549, sample_index=35147))
    assert page.variables["occurrence"] == "0"
    assert page["Prompt and response"]["response"] == ["final answer of 549/35147/0"]
    assert page.panels["Conversation"]["frames"] == []


def test_first_token_moves_the_token_window(browser, pages):
    positions = pages["rollout-sample"]["Log-probabilities"]["position"]
    later = browser.open(f"{FULL_PAGES['rollout-sample']}&var-first_token={positions[5]}")
    assert later["Log-probabilities"]["position"] == later["Tokens"]["position"] == positions[5:]


def test_a_link_to_a_rewritten_step_shows_no_other_sample(browser):
    old = address("rollout-sample", run="resumed", step=2, sample_index=0, revision=1)
    page = browser.open(old)
    assert page.errors().keys() == page.panels.keys()
    assert all("answered 410" in error for error in page.errors().values())


def test_awkward_names_survive_the_way_down_and_back_up(stack, browser, pages):
    run = browser.open(pages["rollout-runs"]["Runs"].link("run", run=INCIDENT, split="train"))
    step = browser.open(run["Stop reasons"].link(ODD_REASON, step=1000))
    assert step["Samples"].rows("sample_index", "stop_reason") == [(1, ODD_REASON)]
    sample = browser.open(step["Samples"].link("preview"))
    assert sample["Prompt and response"]["response"] == ["answer 1"]
    for page in (run, step, sample):
        assert "r&amp;d #1 + 100%" in visit(stack, page.links["Exporter's page"])

    whole_step = browser.open(sample.links["Up to the step"])
    assert len(whole_step["Samples"]["sample_index"]) == 128
    assert browser.open(whole_step.links["Up to the run"]).variables == run.variables
    assert urlsplit(run.links["All runs"]).path == "/d/rollout-runs"


def test_every_link_within_a_run_keeps_its_name(pages):
    links = pages["rollout-run"].all_links() | pages["rollout-step"].all_links()
    encoded = "run=team%20a%2Fr%26d%20%231%20%2B%20100%25&"
    assert {urlsplit(link).path for link in links if encoded not in link} == {"/d/rollout-runs"}


def test_the_runs_table_has_one_row_for_each_run_and_split(stack, pages):
    runs = pages["rollout-runs"]["Runs"]
    listed = stack.exporter.rows("runs") + stack.second_exporter.rows("runs")
    assert sorted(runs.rows("run", "split", "Value #A", "Value #F", "trainer")) == sorted(
        (row["run"], row["split"], row["current_step"], row["attempt"], row["trainer"])
        for row in listed
    )
    assert runs["run"] == sorted(runs["run"])
    incident = {"run": INCIDENT, "split": "train"}
    assert runs.cell("Value #D", **incident) == pytest.approx(STEP_SECONDS, abs=1)
    assert runs.cell("Value #E", **incident) >= 1
    assert pages["rollout-runs"]["Latest stop reasons ($split)"].cell(
        "env_error", run=INCIDENT
    ) == pytest.approx(0.25)
    assert pages["rollout-runs"]["Exporters"].fields["Value #A"]["texts"] == ["yes", "yes"]


def test_shifts_are_listed_and_open_the_samples_behind_them(browser, pages):
    shifts = pages["rollout-run"]["Shifts"]
    assert shifts.cell("Value #C", "texts", name="env_error") == "active"
    assert shifts.cell("Value #B", name="env_error") == pytest.approx(0.25)
    assert pages["rollout-run"]["Whole run: shifts"].cell("start_step", name="env_error") == 1000
    for name in ("env_error", "failed"):
        step = browser.open(shifts.link("detected_step", name=name))
        assert step["Samples"]["sample_index"] == list(range(0, 128, 4))
    turns = shifts.fields["detected_step"]["links"][shifts["signal"].index("turns")]
    assert len(browser.open(turns)["Samples"]["sample_index"]) == 128


def test_a_resume_is_listed_and_superseded_steps_are_not_plotted(browser):
    run = browser.open(address("rollout-run", run="resumed"))
    assert run["Resumes"].rows("Value", "step (min)", "step (max)") == [(2, 2, 2), (1, 0, 1)]
    for title in ("Stop reasons", "Whole run: stop reason", "Whole run: reward"):
        assert run[title]["step"] == [0, 1, 2], title


def test_a_step_shows_its_breakdown_and_filters_by_it(browser, pages):
    step = pages["rollout-step"]
    assert step["Step"].rows("step", "samples") == [(1000, 128)]
    assert step["Step"].cell("settled", "texts") == "yes"
    counts = [("env_done", 87), ("env_error", 32), ("max_turns", 8), (ODD_REASON, 1)]
    assert step["Stop reasons"].rows("name", "count") == counts
    assert any("sandbox" in value for value in step["Where the shift is concentrated"]["value"])
    assert len(step["Reward against length"]["reward"]) == 96

    failed = browser.open(step["Statuses"].link("name", name="failed"))
    assert set(failed["Samples"]["status"]) == {"failed"}
    assert len(browser.open(failed.links["Clear filters"])["Samples"]["status"]) == 128
    group = browser.open(step["Groups"].link("group_index", group_index=2))
    assert group["Samples"]["sample_index"] == [8, 9, 10, 11]


def test_an_alert_links_to_the_failing_samples(stack, browser):
    alerts = stack.prometheus.get("/api/v1/alerts").json()["data"]["alerts"]
    links = {
        value
        for alert in alerts
        if alert["labels"].get("name") == "env_error"
        for value in alert["annotations"].values()
        if "/d/rollout-step" in value
    }
    assert links
    for link in links:
        step = browser.open(link)
        assert step.variables["run"] == INCIDENT
        assert step["Samples"]["stop_reason"] == ["env_error"] * 32


@pytest.mark.parametrize("reason", ["env_done", "env_error", "max_turns"])
def test_a_reason_has_the_colour_of_the_exporters_pages_everywhere(pages, reason):
    runs, run, step = (pages[uid] for uid in UIDS[:3])
    charts = [
        runs["Latest stop reasons ($split)"],
        run["Stop reasons"],
        run["Stop reason counts"],
        run["Whole run: stop reason"],
    ]
    colours = {colour for chart in charts for colour in chart.fields[reason]["colours"]}
    colours.add(step["Stop reasons"].cell("name", "colours", name=reason))
    for table, field in (("Samples", "stop_reason"), ("Reward against length", "colour")):
        shown = zip(step[table]["stop_reason"], step[table].fields[field]["colours"], strict=True)
        colours |= {colour for name, colour in shown if name == reason}
    assert colours == {colour_of(reason)}


@pytest.mark.parametrize("uid", UIDS)
def test_a_dashboard_opens_with_no_variables_and_with_blank_ones(browser, provisioned, uid):
    fresh = browser.open(address(uid), datasources=provisioned)
    assert fresh.errors() == {}
    blanks = dict.fromkeys(fresh.variables.keys() - {"prometheus", "api"}, "")
    assert browser.open(address(uid, **blanks), datasources=provisioned).errors() == {}


def test_variables_offer_what_exists(stack, pages):
    run = pages["rollout-run"]
    assert {INCIDENT, "007", "elsewhere", "miles-agent"} < set(run.options["run"])
    assert run.options["split"] == ["train", "eval"]
    assert run.options["instance"] == [stack.exporter.address]
    assert run.options["exporter_url"] == [stack.exporter.url]


def test_a_blank_step_lists_the_steps_to_choose_from(browser):
    page = browser.open(address("rollout-step", run=INCIDENT))
    assert page["Step"]["step"] == STEPS[::-1]
    assert page["Stop reasons"]["name"] == []
    assert browser.open(page["Step"].link("step", step=0))["Step"]["step"] == [0]


def test_what_was_not_recorded_is_not_shown_as_zero(browser, pages):
    run = browser.open(pages["rollout-runs"]["Runs"].link("run", run="007"))
    assert (run.variables["run"], run.variables["split"]) == ("007", "eval")
    assert run["Reward"].rows("no data") == [(None,)]
    assert run["Recorded"].rows("stop_reason", "reward") == [(0, 0)]
    step = browser.open(run["Stop reasons"].link("unknown", step=3))
    assert step["Samples"].cell("reward", "texts") == "–"
    assert step["Reward against length"]["reward"] == []
    assert not [link for link in step.all_links() if "NaN" in link]


def test_the_api_follows_the_exporter_that_has_the_run(browser):
    page = browser.open(address("rollout-step", run="elsewhere", step=5))
    assert page["Samples"]["sample_index"] == [0, 1, 2]


def test_without_the_plugin_only_the_folded_row_is_lost(browser):
    prometheus = [source for source in browser.datasources if source["type"] == "prometheus"]
    assert browser.open(FULL_PAGES["rollout-runs"], datasources=prometheus).errors() == {}
    run = browser.open(FULL_PAGES["rollout-run"], datasources=prometheus)
    folded = run.dashboard["panels"][-1]
    assert folded["collapsed"]
    assert run.errors().keys() == {panel["title"] for panel in folded["panels"]}
