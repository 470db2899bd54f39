"""The dashboards against the running exporter and a real Prometheus."""

import gzip
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from exporter.colours import colour_of
from tests.grafana.browser import UIDS, address, panels_of, with_mistake
from tests.grafana.faults import faults_of, query_faults
from tests.grafana.stack import (
    FULL_PAGES,
    INCIDENT,
    INFINITY,
    NOTE,
    ODD_REASON,
    QUOTED,
    STEP_SECONDS,
    STEPS,
)
from tests.support.tools import REPO

RED = "#F2495C"
BY_DATASET, BY_RUN = "By dataset: ${measure:text}", "By run: ${measure:text}"
FAILED = list(range(0, 128, 4))


@pytest.fixture(scope="module")
def browser(stack):
    return stack.browser


@pytest.fixture(scope="module")
def pages(browser):
    return {uid: browser.open(url) for uid, url in FULL_PAGES.items()}


@pytest.fixture(scope="module")
def known_metrics(stack):
    scraped = stack.prometheus.get("/api/v1/label/__name__/values").json()["data"]
    # Only a user's own category has this one, and these runs have none.
    return {*scraped, "rollout_step_signal_ratio"}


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


@pytest.mark.parametrize("uid", UIDS)
def test_the_last_releases_dashboards_still_work(browser, pages, known_metrics, uid):
    archive = Path(__file__).with_name("released-dashboards.json.gz")
    released = json.loads(gzip.decompress(archive.read_bytes()))[uid]
    page = browser.open(FULL_PAGES[uid], dashboard=released)
    assert query_faults(page, known_metrics) == []
    assert page.variables.keys() <= pages[uid].variables.keys()


@pytest.mark.parametrize(
    ("uid", "right", "wrong", "fault"),
    [
        ("rollout-run", "turns_max", "turns_most", "unknown metric rollout_step_turns_most"),
        ("rollout-run", "(step, reason)", "(step, cause)", "Stop reasons: no field reason"),
        ("rollout-run", '"sortBy"', '"sortRows"', 'unknown transformation "sortRows"'),
        ("rollout-run", "var-reason=", "var-why=", "rollout-step: it has no variable why"),
        ("rollout-run", "var-step=${__value", "var-step=${__valu", "unknown variable ${__valu"),
        ("rollout-step", "&var-first_token=", "", "first_token keeps its last value"),
        ("rollout-step", '[\\"sample_occurrence\\"]', '[\\"leaf\\"]', "Samples: no field leaf"),
        ("rollout-step", '"selector": "turns"', '"selector": "turn"', 'has no column "turn"'),
        ("rollout-step", '"custom.hideFrom.viz"', '"custom.hideFrom"', "no option custom.hideFrom"),
        ("rollout-step", '"key": "limit"', '"key": "most"', "has no parameter most"),
        ("rollout-sample", "/api/v1/siblings", "/api/v1/cousins", "answered 404"),
    ],
)
def test_a_planted_mistake_is_found(browser, known_metrics, uid, right, wrong, fault):
    page = browser.open(FULL_PAGES[uid], dashboard=with_mistake(uid, right, wrong))
    assert [found for found in faults_of(page, known_metrics) if fault in found]


def test_every_chart_of_a_run_has_numeric_ascending_steps(pages):
    page = pages["rollout-run"]
    charts = [panel["title"] for panel in panels_of(page.dashboard) if panel["type"] == "trend"]
    assert {"Stop reasons", BY_RUN} < set(charts)
    # Its run has no signal that moved, and the scrape has room for only some steps of the others.
    assert page["Signals that moved"]["step"] == [0]
    assert page["Chosen signal"]["step"] == STEPS[-len(page["Chosen signal"]["step"]) :]
    for title in set(charts) - {"Signals that moved", "Chosen signal"}:
        assert page[title]["step"] == STEPS, title
        assert page[title].cell("step", "texts", step=1000) == "1000", title
        assert {field["type"] for field in page[title].fields.values()} == {"number"}, title


@pytest.mark.parametrize(
    ("title", "series", "at_steps_9_and_10", "at_step_1000"),
    [
        ("Stop reasons", "env_done", 119 / 128, 87 / 128),
        ("Stop reasons", "env_error", 0, 0.25),
        ("Statuses", "failed", 0, 0.25),
        ("Turns", "min", 1, 1),
        ("Turns", "mean", 1080 / 128, 318 / 128),
        ("Turns", "p50", 8, 2),
        *(("Turns", name, 9, 3) for name in ("p90", "p95", "p99", "max")),
        ("Response length", "mean", 5, 5),
        ("Reward", "mean", 0.5, 64 / 96),
        ("Recorded", "turns", 127 / 128, 127 / 128),
        ("Unscored", "share", 0, 0.25),
        (BY_RUN, INCIDENT, 0.5, 64 / 96),
        ("Samples", "samples", 128, 128),
    ],
)
def test_the_charts_show_the_dumps_values(pages, title, series, at_steps_9_and_10, at_step_1000):
    shown = [pages["rollout-run"][title].cell(series, step=step) for step in (9, 10, 1000)]
    assert shown == pytest.approx([at_steps_9_and_10, at_steps_9_and_10, at_step_1000])


@pytest.mark.parametrize(("measure", "value"), [("unscored_ratio", 0.25), ("length_mean", 5)])
def test_the_measure_chooses_what_is_drawn_by_dataset_and_by_run(browser, measure, value):
    page = browser.open(address("rollout-run", run=INCIDENT, measure=measure))
    assert page[BY_DATASET].cell("math", step=1000) == value
    assert page[BY_RUN].cell(INCIDENT, step=1000) == value


def test_a_note_is_marked_on_the_charts_and_listed(pages):
    run = pages["rollout-run"]
    for title in ("Reward", "Stop reasons"):
        assert [step for step, mark in run[title].rows("step", "has a note") if mark] == [20]
    assert run["Notes"].rows("step", "text") == [(20, NOTE)]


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
    link = step["Samples"].link("label", **leaf)
    assert step["Reward against length"].link("reward", **leaf) == link
    sample = browser.open(link)
    assert sample.variables["id"] == step["Samples"].cell("id", **leaf)
    assert sample["How it ended"].rows("label", "status", "turns") == [("35147 #2", "truncated", 3)]
    assert sample["Conversation"]["text"][-1] == "final answer of 549/35147/1"
    (expected,) = (row for row in rows if leaf.items() <= row.items())
    difference = sample["Train-side values"]["mean_abs_lp_diff"]
    assert difference == pytest.approx([expected["mean_abs_lp_diff"]], abs=1e-5)
    assert len(sample["Log-probabilities"]["train_log_prob"]) == expected["response_length"]
    for full_text in (sample["How it ended"].link("label"), sample.links["Exporter's page"]):
        assert "final answer of 549/35147/1" in visit(stack, full_text)


def test_siblings_are_in_order_and_each_opens_itself(browser, pages):
    group = pages["rollout-sample"]["Group"]
    leaves = group.rows("sample_index", "sample_occurrence")
    # The other samples with this group number are of another dataset.
    assert leaves == [(35147, 0), (35147, 1), (35147, 2)]
    for label, (index, occurrence) in zip(group["label"], leaves, strict=True):
        sibling = browser.open(group.link("label", label=label))
        response = sibling["Prompt and response"]["response"]
        assert response == [f"final answer of 549/{index}/{occurrence}"]


def test_the_occurrence_defaults_to_the_first_leaf(browser):
    page = browser.open(address("rollout-sample", run="miles-agent", step=549, sample_index=35147))
    assert page.variables["occurrence"] == "0"
    assert page["Prompt and response"]["response"] == ["final answer of 549/35147/0"]


def test_a_sample_without_a_conversation_shows_its_error_prompt_and_response(browser, pages):
    page = browser.open(pages["rollout-step"]["Samples"].link("label", sample_index=4))
    assert next(iter(page["How it ended"].fields.values()))["values"] == [
        "env_error: sandbox 4 died"
    ]
    said = "answer 4, but I cannot reach the box"
    assert page["Conversation"].rows("role", "text")[-1] == ("response", said)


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


def test_a_run_with_quotes_in_its_name_opens(browser, pages):
    run = browser.open(pages["rollout-runs"]["Runs"].link("run", run=QUOTED))
    assert run.errors() == {}
    step = browser.open(run["Samples"].link("samples", step=7))
    assert step["Samples"]["sample_index"] == [0]
    assert step.variables["run"] == QUOTED


def test_every_link_within_a_run_keeps_its_name(pages):
    links = pages["rollout-run"].all_links() | pages["rollout-step"].all_links()
    links -= {link for link in links if "var-run=007&" in link}  # From the comparison.
    encoded = "run=team%20a%2Fr%26d%20%231%20%2B%20100%25&"
    assert {urlsplit(link).path for link in links if encoded not in link} == {"/d/rollout-runs"}


def test_the_runs_table_has_one_row_for_each_run_and_split(stack, pages):
    runs = pages["rollout-runs"]["Runs"]
    listed = stack.exporter.rows("runs") + stack.second_exporter.rows("runs")
    assert sorted(runs.rows("run", "split", "Value #A", "Value #F", "trainer")) == sorted(
        (row["run"], row["split"], row["current_step"], row["attempt"], row["trainer"])
        for row in listed
    )
    assert runs["run"][:2] == ["mixed", INCIDENT], "what is critical comes first"
    assert sorted(runs.rows("run", "split", "verdict")) == sorted(
        (row["run"], row["split"], f"{row['state']} {row['severity']}") for row in listed
    )
    incident = {"run": INCIDENT, "split": "train"}
    assert runs.cell("Value #D", **incident) == pytest.approx(STEP_SECONDS, abs=1)
    assert runs.cell("verdict", "texts", **incident) == "shifted"
    assert runs.cell("verdict", "colours", **incident) == RED
    assert pages["rollout-runs"]["Latest stop reasons ($split)"].cell(
        "env_error", run=INCIDENT
    ) == pytest.approx(0.25)
    assert pages["rollout-runs"]["Exporters"].fields["Value #A"]["texts"] == ["yes", "yes"]


def test_an_incident_is_one_row_of_runs_which_opens_its_samples(browser, pages):
    attention = pages["rollout-runs"]["Needs attention"]
    sentence = "stop reason env_error rose from 0% to 25% since train step 1000"
    sentence += "; mean turns fell from 8.5 to 2.5"
    critical = [row for row in attention.rows("run", "severity", "summary") if row[0] == INCIDENT]
    assert critical[0] == (INCIDENT, "critical", sentence)
    assert not [row for row in critical if "status failed" in row[2]]
    step = browser.open(attention.link("step", summary=sentence))
    assert step["Samples"]["sample_index"] == FAILED


def test_an_exporter_that_is_down_needs_attention(browser):
    # The same query, with the exporters that are up taken for ones that are down.
    dashboard = with_mistake("rollout-runs", "))) == 0", "))) == 1")
    rows = browser.open(FULL_PAGES["rollout-runs"], dashboard=dashboard)["Needs attention"]
    down = [severity for severity, text in rows.rows("severity", "summary") if "is down" in text]
    assert down == ["critical", "critical"]


@pytest.mark.parametrize(
    ("title", "column"), [("What is happening", "step"), ("All incidents", "detected_step")]
)
def test_an_incident_is_one_row_of_its_run_too(stack, browser, pages, title, column):
    shifts = stack.exporter.rows("shifts", run=INCIDENT)
    assert {"stop_reason", "status", "unscored", "turns"} <= {shift["signal"] for shift in shifts}
    rows = pages["rollout-run"][title]
    (sentence,) = (text for text in rows["summary"] if " rose " in text or " fell " in text)
    assert sentence.startswith("stop reason env_error rose from 0% to 25%")
    assert browser.open(rows.link(column, summary=sentence))["Samples"]["sample_index"] == FAILED


def test_a_shift_is_marked_on_the_chart_of_its_signal_alone(pages):
    run = pages["rollout-run"]
    marked = {
        title: [step for step, mark in run[title].rows("step", "shift begins") if mark]
        for title, panel in run.panels.items()
        if any(field["name"] == "shift begins" for field in panel["frames"][0])
    }
    assert marked == {title: [1000] for title in ("Stop reasons", "Statuses", "Unscored", "Turns")}


def test_datasets_are_listed_and_open_their_newest_samples(browser, pages):
    datasets = pages["rollout-run"]["Datasets, over the last 10 steps"]
    assert datasets.rows("dataset", "Value #A") == [("code", 0.75), ("math", 0.25)]
    assert datasets.cell("reason", dataset="math") == "env_error"
    assert datasets.cell("Value #D", dataset="math") == pytest.approx(0.25 * 3 / 10)
    step = browser.open(datasets.link("dataset", dataset="math"))
    assert step["Samples"].rows("step", "sample_index") == [(1002, n) for n in range(96, 128)]


def test_a_shift_of_one_dataset_names_it_and_opens_only_its_samples(browser, pages):
    attention = pages["rollout-runs"]["Needs attention"]
    assert "timeout in dataset math rose from 0% to 100% since train step 12" in attention.cell(
        "summary", run="mixed"
    )
    step = browser.open(attention.link("step", run="mixed"))
    assert (step.variables["dataset"], step.variables["reason"]) == ("math", "timeout")
    datasets = browser.open(attention.link("run", run="mixed"))["Datasets, over the last 10 steps"]
    assert datasets.fields["verdict"]["texts"] == ["stop_reason", "–"]
    assert datasets["dataset"] == ["math", "code"]


def test_several_runs_are_compared_by_step(browser):
    chosen = {"compare": [INCIDENT, QUOTED], "measure": "turns_mean"}
    turns = browser.open(address("rollout-run", run="resumed", **chosen))[BY_RUN]
    assert turns.fields.keys() == {"step", "resumed", INCIDENT, QUOTED}
    assert turns.cell(INCIDENT, step=1000) == pytest.approx(318 / 128)
    assert turns.cell("resumed", step=1000) is None
    assert browser.open(turns.link(QUOTED, step=7)).variables["run"] == QUOTED


def test_each_lead_filters_the_samples(browser, pages):
    leads = pages["rollout-step"]["Leads"]
    assert "node 0" in leads["value"]
    assert any("sandbox" in value for value in leads["value"])
    assert "text" in leads["field"]
    links = leads.fields["value"]["links"]
    for name, field, link in zip(leads["name"], leads["field"], links, strict=True):
        # A signal's lead selects its samples whatever their ending.
        if name == "env_error" and not field.startswith("signal."):
            step = browser.open(link)
            assert step.variables["meta"] or step.variables["cause"] or step.variables["q"]
            assert step["Samples"]["sample_index"] == FAILED


def test_a_phrase_that_changed_opens_its_samples(stack, pages):
    phrases = pages["rollout-run"]["Phrases"]
    assert (phrases["in"][0], phrases["first_step"][0]) == ("response", 1000)
    assert "I cannot reach the box</mark>" in visit(stack, phrases.fields["phrase"]["links"][0])


def test_the_leads_follow_the_chosen_reason(browser, pages):
    assert len(set(pages["rollout-step"]["Leads"]["name"])) > 1
    chosen = browser.open(f"{FULL_PAGES['rollout-step']}&var-reason=env_error")
    assert set(chosen["Leads"]["name"]) == {"env_error"}


def test_a_resume_is_listed_and_superseded_steps_are_not_plotted(browser):
    run = browser.open(address("rollout-run", run="resumed"))
    assert run["Resumes"].rows("Value", "step (min)", "step (max)") == [(2, 2, 2), (1, 0, 1)]
    assert run["Stop reasons"]["step"] == [0, 1, 2]
    assert [step for step, mean in run[BY_RUN].rows("step", "resumed") if mean] == [0, 1, 2]


def test_a_step_shows_its_breakdown_and_filters_by_it(browser, pages):
    step = pages["rollout-step"]
    assert step["Step"].rows("step", "samples") == [(1000, 128)]
    assert step["Step"].cell("settled", "texts") == "yes"
    counts = [("env_done", 87), ("env_error", 32), ("max_turns", 8), (ODD_REASON, 1)]
    assert step["Stop reasons"].rows("name", "count") == counts
    assert len(step["Reward against length"]["reward"]) == 96

    failed = browser.open(step["Statuses"].link("name", name="failed"))
    assert set(failed["Samples"]["status"]) == {"failed"}
    assert len(browser.open(failed.links["Clear filters"])["Samples"]["status"]) == 128
    group = browser.open(step["Groups"].link("group_index", group_index=2))
    assert group["Samples"]["sample_index"] == [8, 9, 10, 11]
    assert group.variables["dataset"] == "code"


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
    charts = [runs["Latest stop reasons ($split)"], run["Stop reasons"]]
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


@pytest.mark.parametrize("chosen", [{}, {"step": ""}])
def test_without_a_step_the_newest_opens(stack, browser, chosen):
    page = browser.open(address("rollout-step", run=INCIDENT, **chosen))
    assert page["Step"]["step"] == [1002]
    assert "Step 1002" in visit(stack, page.links["Exporter's page"])
    assert sum(page["Stop reasons"]["count"]) == 128
    assert browser.open(page["Samples"].link("label", sample_index=0)).variables["step"] == "1002"


def test_what_was_not_recorded_is_not_shown_as_zero(browser, pages):
    run = browser.open(pages["rollout-runs"]["Runs"].link("run", run="007"))
    assert (run.variables["run"], run.variables["split"]) == ("007", "eval")
    assert run["Reward"].rows("not recorded") == run["Turns"].rows("not recorded") == [(None,)]
    assert run["Recorded"].rows("stop_reason", "turns") == [(0, 0)]
    assert run["State"].cell("verdict", "texts") == "unrecorded"
    step = browser.open(run["Stop reasons"].link("unknown", step=3))
    assert step["Samples"].cell("reward", "texts") == "–"
    assert step["Reward against length"]["reward"] == []
    assert not [link for link in step.all_links() if "NaN" in link]


def test_the_api_follows_the_exporter_that_has_the_run(browser):
    page = browser.open(address("rollout-step", run="elsewhere", step=5))
    assert page["Samples"]["sample_index"] == [0, 1, 2]


def test_without_the_plugin_only_the_folded_rows_are_lost(browser):
    prometheus = [source for source in browser.datasources if source["type"] == "prometheus"]
    assert browser.open(FULL_PAGES["rollout-runs"], datasources=prometheus).errors() == {}
    run = browser.open(FULL_PAGES["rollout-run"], datasources=prometheus)
    folded = [entry for entry in run.dashboard["panels"] if entry.get("collapsed")]
    assert run.errors().keys() == {panel["title"] for row in folded for panel in row["panels"]}
