"""What the pages say, read from their HTML."""

import html
import re
import shutil
from urllib.parse import parse_qs, urlsplit

import pytest

from exporter.colours import KNOWN_COLOURS, Palette
from exporter.web.pages.site import PAGES
from tests.support.dumps import append, lines, sample, samples, write, write_jsonl, write_pt


def page(rig, path, status=200, **params):
    response = rig.get(path, **params)
    assert response.status_code == status, response.text
    return response.text


def text_of(markup):
    return " ".join(html.unescape(re.sub("<[^>]+>", "", markup)).split())


def part(markup, name):
    """A card, by its id."""
    return re.search(f'<section class="card" id="{name}">.*?</section>', markup, re.DOTALL)[0]


def link(markup, label, to=""):
    return html.unescape(re.search(f'href="({to}[^"]*)"[^>]*>{label}</a>', markup)[1])


def badge(markup):
    return re.search('class="badge ([^"]*)"', markup)[1]


def write_steps(folder, numbers, reason="env_done", name="{}.pt"):
    for step in numbers:
        write_pt(folder / name.format(step), samples(64, reason))


def write_long_run(rig, count, size=2, reason_of=lambda step: "env_done"):
    rows = [
        sample(index, reason_of(step), step=step) for step in range(count) for index in range(size)
    ]
    write_jsonl(rig.run / "rollouts.jsonl", rows)
    return rig.settle()


def test_the_list_puts_trouble_first_and_counts_unreadable_files_at_the_top(rig):
    for name in ("a-healthy", "b-unreadable", "c-failing"):
        write_steps(rig.dumps / name, range(12))
    write_steps(rig.dumps / "c-failing", (12, 13), "env_error")
    write(rig.dumps / "b-unreadable" / "12.jsonl", "{}\n".encode("utf-16"))
    shown = text_of(page(rig.settle(), "/"))
    order = ["1 file cannot be read", "shifted c-failing", "unreadable b-", "active a-healthy"]
    assert sorted(order, key=shown.index) == order
    assert "Stop reason env_error rose from 0% to 100% since train step 12" in shown
    assert "`" not in shown


def test_the_badge_is_green_only_for_a_judged_run_that_is_going_on(rig):
    write_steps(rig.run, range(2))
    assert badge(page(rig.settle(), "/run", run="run")) == "unjudged info"
    write_steps(rig.run, range(2, 12))
    assert badge(page(rig.settle(), "/run", run="run")) == "active ok"
    stalled = page(rig.wait(51 * 60), "/run", run="run")
    assert badge(stalled) == "silent critical"
    anchor = link(stalled, "Runbook").partition("#")[2]
    assert f'id="{anchor}"' in page(rig, "/runbook")


def test_a_vanished_path_is_said_at_once(rig):
    write_steps(rig.run, range(12))
    rig.settle()
    shutil.rmtree(rig.dumps)
    rig.scan()
    for shown in (page(rig, "/"), page(rig, "/run", run="run")):
        assert badge(shown).startswith("unreachable")
        assert f"{rig.dumps} does not exist" in text_of(shown)


def test_train_shows_that_eval_has_shifted(rig):
    write_steps(rig.run, range(14))
    write_steps(rig.run, range(12), name="eval_{}.pt")
    write_steps(rig.run, (12, 13), "env_error", "eval_{}.pt")
    shown = page(rig.settle(), "/run", run="run")
    assert "Eval is shifted. Stop reason env_error rose" in text_of(shown)
    assert badge(page(rig, link(shown, "Open eval"))) == "shifted critical"


def test_a_run_says_what_was_assumed_about_its_files(rig):
    def step(number, writer):
        return [sample(n, step=number, response=f"{writer} {number} {n}") for n in range(8)]

    write_jsonl(rig.run / "log.jsonl", step(0, "a") + step(1, "a")[:2] + step(0, "b"))
    shown = page(rig.settle(), "/run", run="run")
    assert "its rows are added up" in text_of(shown)
    assert "`" not in shown


def test_a_run_with_only_eval_steps_opens_on_eval(rig):
    write_steps(rig.run, [5], name="eval_{}.pt")
    rig.settle()
    for path in ("/run", "/datasets", "/compare", "/step"):
        assert re.search("split=eval&amp;(from_)?step=5", page(rig, path, run="run")), path


def test_a_chart_says_what_is_not_recorded_and_what_to_do(rig):
    rows = [{"index": n, "response": "x", "reward": 1.0 if n < 3 else None} for n in range(6)]
    for row in rows[:2]:
        row["rollout_turns"] = 20
    write_pt(rig.run / "0.pt", rows)
    shown = page(rig.settle(), "/run", run="run")
    cards = ("signals", "reward", "stop-reasons")
    turns, reward, reasons = (text_of(part(shown, name)) for name in cards)
    assert "67% of samples record no turns, and count as 1 turn. Write the number" in turns
    assert "50% of samples record no reward, and are left out of the mean" in reward
    assert re.search("Not recorded. .*--stop-reason.fallback", reasons)
    assert "`" not in shown
    for path in ("/step", "/compare"):
        assert "67% of samples record no turns" in text_of(page(rig, path, run="run"))


def test_a_run_leads_with_what_is_wrong_and_says_it_once(rig):
    for step in range(14):
        status = "failed" if step >= 12 else "completed"
        rows = [
            sample(
                n, turns=2 + step % 2, status=status, dataset="ab"[n // 32], reward=n % 2 + n // 32
            )
            for n in range(64)
        ]
        write_jsonl(rig.run / f"{step}.jsonl", rows)
    shown = page(rig.settle(), "/run", run="run")
    order = [f'id="{name}"' for name in ("findings", "reward", "signal-status", "signals")]
    assert sorted(order, key=shown.index) == order
    assert "a always 0.5 b always 1.5" in text_of(part(shown, "reward"))
    assert shown.count("<bdi>Status failed</bdi>") == 1
    assert 'id="signal-turns"' in part(shown, "signals")
    enlarged = page(rig, "/run", run="run", enlarge="turns")
    assert "step 13: p50 3, p90 3" in part(enlarged, "signal-turns")


def test_a_chart_with_one_value_folds_away(rig):
    write_steps(rig.run, range(3))
    shown = page(rig.settle(), "/run", run="run")
    assert re.search("The same in all these steps: status completed", text_of(shown))
    assert 'aria-label="status"' not in shown
    assert '<details class="folded">' in part(shown, "stop-reasons")
    assert "always env_done" in text_of(part(shown, "stop-reasons"))
    write_steps(rig.run, [3], "timeout")
    assert "<details" not in part(page(rig.settle(), "/run", run="run"), "stop-reasons")


def test_siblings_show_their_rewards(rig):
    rewards = (0.25, 1, None, -2)
    write_jsonl(rig.run / "0.jsonl", [sample(n, reward=each) for n, each in enumerate(rewards)])
    shown = page(rig.settle(), "/sample", run="run", step=0, sample_index=0)
    assert re.findall('<span class="reward">(.*?)<', shown) == ["0.25", "1", "–", "-2"]


def test_a_growing_step_looks_unfinished(rig):
    write_jsonl(rig.run / "0.jsonl", samples(8))
    rig.settle()
    append(rig.run / "1.jsonl", lines(samples(3)))
    chart = part(page(rig.scan(), "/run", run="run"), "stop-reasons")
    assert re.findall('<rect class="(box[^"]*)"', chart) == ["box", "box growing"]
    assert "Samples are still arriving" in page(rig, "/step", run="run", step=1)
    assert "growing" not in part(page(rig.settle(), "/run", run="run"), "stop-reasons")


def test_no_two_names_share_a_colour():
    names = [*(f"reason_{n}" for n in range(300)), *KNOWN_COLOURS]
    colours = Palette(names, normal={"reason_0"})
    assert len({colours[name] for name in names}) == len(names)
    assert colours.items() >= KNOWN_COLOURS.items()


def test_a_legend_has_a_colour_for_each_reason(rig):
    write_pt(rig.run / "0.pt", [sample(n, f"reason_{n % 14}") for n in range(56)])
    rig.settle()
    for path, size in (("/run", 11), ("/step", 14)):
        legends = re.findall('<ul class="legend">.*?</ul>', page(rig, path, run="run"), re.DOTALL)
        legend = next(each for each in legends if "reason_" in each)
        assert len(set(re.findall('fill="(#.{6})"', legend))) == size


def test_thinning_keeps_rare_endings(rig):
    rows = [sample(n, "sandbox_oom" if n in (1234, 2999) else "env_done") for n in range(3000)]
    write_jsonl(rig.run / "0.jsonl", rows)
    plot = part(page(rig.settle(), "/step", run="run", step=0), "reward-against-length")
    assert sorted(re.findall("<title>([0-9]+): sandbox_oom", plot)) == ["1234", "2999"]
    assert "of 3,000 samples. Those with rare endings come first" in plot


def test_earlier_and_later_walk_through_the_run_and_then_follow_it(rig):
    write_long_run(rig, 25)

    def steps(shown):
        numbers = re.findall('<tr id="step-([0-9]+)"', shown)
        return int(numbers[-1]), int(numbers[0])

    middle = page(rig, link(page(rig, "/run", run="run", last=10), "← Earlier"))
    assert steps(middle) == steps(page(rig, "/run", run="run", to_step=14, last=10)) == (5, 14)
    assert steps(page(rig, link(middle, "← Earlier"))) == (0, 4)
    assert "to_step" not in link(middle, "Later →")
    assert steps(page(rig, link(middle, "Later →"))) == (15, 24)


def test_an_old_incident_is_one_click_away(rig):
    write_long_run(rig, 170, 32, lambda step: "env_error" if 30 <= step < 34 else "env_done")
    latest = page(rig, "/run", run="run")
    assert "step 30: " not in latest
    incident = page(rig, link(part(latest, "history"), "Steps"))
    assert "step 30: env_error 100%" in incident
    assert 'class="shifted critical"' in part(incident, "stop-reasons")


def test_a_sample_shows_its_error_first_and_all_its_fields(rig):
    call = {"type": "function_call", "call_id": "c7", "name": "grep", "arguments": "{}"}
    messages = [call, {"type": "function_call_output", "call_id": "c7", "output": "nothing"}]
    row = sample(0, messages=messages, error="OSError: disk full", seed=42, session=None)
    write_jsonl(rig.run / "0.jsonl", [row])
    shown = text_of(page(rig.settle(), "/sample", run="run", step=0, sample_index=0))
    order = ["OSError: disk full", "Stop reason", "tool 2 grep c7 nothing", "seed 42", "session"]
    assert sorted(order, key=shown.index) == order


def test_the_trainers_own_ids_are_shown_as_written(rig):
    write_jsonl(rig.run / "0.jsonl", [sample(0, group="g-7f3a") | {"index": "ep-91c2"}])
    listed = page(rig.settle(), "/step", run="run", step=0)
    for shown in (listed, page(rig, link(listed, "0", "/sample"))):
        assert "g-7f3a" in text_of(shown)
        assert "ep-91c2" in text_of(shown)


@pytest.mark.parametrize("scale", [1.7e308, 5e-324])
def test_rewards_of_any_size_can_be_drawn(rig, scale):
    for step in (0, 2**62):
        rows = [sample(n, reward=scale * ((n - 4) / 4), dataset=f"d{n % 2}") for n in range(8)]
        write_jsonl(rig.run / f"{step}.jsonl", [row | {"step": step} for row in rows])
    rig.settle()
    for path in ("/run", "/datasets", "/compare", "/step"):
        shown = page(rig, path, run="run", heat="reward")
        assert '<svg class="chart"' in shown
        assert not re.search('="-?(nan|inf)', shown)


def test_every_link_to_a_sample_carries_its_id(rig):
    write_pt(rig.run / "0.pt", [sample(n, tokens=list(range(30))) for n in range(4)])
    rig.settle()
    for path in ("/step", "/search", "/sample"):
        shown = page(rig, path, run="run", step=0, sample_index=1)
        urls = [html.unescape(url) for url in re.findall('href="(/sample[^"]*)"', shown)]
        assert len(urls) >= 4
        assert all("id" in parse_qs(urlsplit(url).query) for url in urls)


def test_next_leads_to_the_link_of_the_next_sample_and_at_the_end_to_the_list(rig):
    write_jsonl(rig.run / "0.jsonl", samples(6))
    listed = page(rig.settle(), "/step", run="run", step=0, reward_max=0, sort="-sample_index")
    moved = rig.get(link(page(rig, link(listed, "2", "/sample")), "Next →"))
    assert (moved.status_code, moved.headers["location"]) == (303, link(listed, "0", "/sample"))
    last = page(rig, link(listed, "0", "/sample"))
    assert "3 of 3" in last
    assert 'rel="next"' not in last

    hit = page(rig, link(page(rig, "/search", run="run", reward_max=0), "4", "/sample"))
    assert "3 of 3" in hit
    assert 'rel="next"' not in hit
    assert "sample_index=2&" in rig.get(link(hit, "← Previous")).headers["location"]


def test_a_search_goes_on_to_its_first_hit_and_says_if_there_may_be_more(rig, monkeypatch):
    write_long_run(rig, 300, reason_of=lambda step: "oom" if step in (3, 150) else "env_done")
    asked = {"run": "run", "reason": "oom"}
    monkeypatch.setattr("exporter.queries.search.SEARCH_SECONDS", 60)
    whole = text_of(page(rig, "/search", **asked))
    assert "4 samples in 2 steps searched steps 0 to 299; the earliest hit is in step 3" in whole
    monkeypatch.setattr("exporter.queries.search.SEARCH_SECONDS", 0)
    monkeypatch.setattr("exporter.web.pages.search._PATIENCE_SECONDS", 60)
    monkeypatch.setattr("exporter.web.pages.search._COUNTING_SECONDS", 0)
    monkeypatch.setattr("exporter.queries.scan.PIECE_STEPS", 20)
    first = page(rig, "/search", **asked, reward_min=0)
    assert "At least 2 samples in 1 step" in text_of(first)
    assert "earliest" not in first
    for _ in range(10):
        first = page(rig, link(first, "Search further")) if "Search further" in first else first
    assert "4 samples in 2 steps searched steps 0 to 299; the earliest" in text_of(first)


def test_a_search_says_which_dumps_it_could_not_read(rig):
    for step in range(2):
        write_jsonl(rig.run / f"{step}.jsonl", samples(4))
    rig.settle()
    (rig.run / "0.jsonl").unlink()
    shown = text_of(page(rig, "/search", run="run", q="answer 2"))
    assert "4 samples could not be searched" in shown
    assert "0.jsonl" in shown
    assert "1 sample in 1 step" in shown


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("/step?run=miles-agent&step=9999", 404),
        ("/step?run=miles-agent&step=x", 400),
        ("/step?run=miles-agent&step=549&revision=9", 410),
        ("/sample?run=miles-agent&step=9999&sample_index=1", 404),
        ("/sample?run=miles-agent&step=549&sample_index=1", 404),
        ("/run?run=miles-agent&split=test", 400),
        ("/run?run=absent", 404),
        ("/compare?run=miles-agent&run=absent", 404),
    ],
)
def test_every_link_of_an_error_page_leads_to_a_page_that_works(sample_runs, url, status):
    shown = page(sample_runs, url, status)
    assert "`" not in shown
    ways_on = re.findall('<a class="button" href="([^"]*)"', shown)
    assert ways_on
    for way in ways_on:
        page(sample_runs, html.unescape(way))


def test_every_page_of_every_sample_run_renders(sample_runs):
    for row in sample_runs.rows("runs"):
        place = {"run": row["run"], "split": row["split"]}
        for each in PAGES:
            for extra in ({}, {"dataset": "absent", "task": "absent", "from_step": 0}):
                page(sample_runs, each.path, **place, **extra)
    assert "This step has no samples" in page(sample_runs, "/step", run="miles-agent", step=548)
