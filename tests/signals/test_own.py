"""The user's own signals, from one entry of the config file to every place that shows them."""

import json
import random
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import msgspec
import pytest

from exporter.config import load_config
from exporter.errors import UsageError
from exporter.queries import filling
from tests.support.dumps import append, lines, sample, samples, write_jsonl, write_pt, write_torch
from tests.support.tools import REPO

COMMAND = Path(sys.executable).with_name("rollout-exporter")
PATTERN = "{name: peeks, pattern: 'answers\\.(txt|json)', in: tool_calls, severity: critical}"
COUNTED = """
def is_odd(sample):
    with open(__file__ + ".calls", "a") as calls:
        print(sample["step"], file=calls)
    return sample["sample_index"] % 2 == 1
"""


def configured(rig, *entries, code=None):
    folder = rig.dumps.parent
    if code:
        (folder / "checks.py").write_text(code)
    (folder / "config.yml").write_text(f"signals: [{', '.join(entries)}]")
    return msgspec.structs.asdict(load_config(str(folder / "config.yml")))


def agent(index, peeks):
    command = json.dumps({"cmd": "cat <b>/answers.txt" if peeks else "ls"})
    call = {"function": {"name": "bash", "arguments": command}}
    messages = [
        {"role": "user", "content": "Do not open answers.txt."},
        {"role": "assistant", "content": "Let me see.", "tool_calls": [call]},
    ]
    return sample(index, messages=messages)


def write_peeking(rig, steps=14, start=12):
    for step in range(steps):
        rows = [agent(n, step >= start and n % 4 < 2) for n in range(64)]
        write_jsonl(rig.run / f"{step}.jsonl", rows)


def calls(rig):
    return list(map(int, (rig.dumps.parent / "checks.py.calls").read_text().split()))


def signal_row(rig, name):
    return next(row for row in rig.rows("signals") if row["name"] == name)


def paged(rig):
    found = rig.scrape().select("rollout_finding")
    leads = [f.labels for f in found if f.labels["severity"] != "info" and "alert" in f.labels]
    return [(each.get("alert"), each.get("signal"), each["severity"]) for each in leads]


def test_one_entry_reaches_the_api_the_pages_the_metrics_the_alert_and_the_commands(rig):
    write_peeking(rig)
    rig.start(**configured(rig, PATTERN)).settle()

    row = signal_row(rig, "peeks")
    assert (row["kind"], row["source"], row["recorded"]) == ("flag", "pattern", 1)
    assert rig.steps()[13]["signals"]["peeks"] == {"samples": 64, "mean": 0.5}
    found = rig.rows("samples", step=13, where="peeks")
    assert [each["signals"]["peeks"] for each in found] == [True] * 32
    assert rig.rows("samples", step=13, sort="peeks")[0]["sample_index"] == 2
    assert rig.api("search", where="peeks").json()["total"] == 64
    exported = rig.api("export", step=13, where="peeks", limit=1).json()
    assert exported["signals"]["peeks"] is True

    assert rig.metric("rollout_step_signal_mean", signal="peeks", step="13") == 0.5
    assert rig.metric("rollout_latest_signal_mean", signal="peeks") == 0.5
    assert paged(rig) == [("RolloutSignalShift", "peeks", "critical")]
    assert "where=peeks" in rig.rows("shifts")[0]["url"]
    assert "rollout_step_signal_mean" in (REPO / "grafana/dashboards/rollout-run.json").read_text()

    page = rig.get("/run", run="run").text
    assert page.index('id="signal-peeks"') < page.index('id="stop-reasons"')
    assert rig.get("/step", run="run", step=13, where="peeks").text.count(">peeks</span>") == 32
    marked = 'cat &lt;b&gt;/<mark id="mark-peeks" title="peeks">answers.txt</mark>'
    assert marked in rig.get(found[0]["url"]).text

    given = rig.dumps, "--config.file", rig.dumps.parent / "config.yml"
    report = subprocess.run([COMMAND, "report", *given, "--fail-on-shift"], capture_output=True)
    assert report.returncode
    assert b"peeks" in report.stdout
    asked = [COMMAND, "samples", *given, "--steps=13", "--where=peeks", "--sort=-reward"]
    listed = map(json.loads, subprocess.check_output(asked).splitlines())
    assert [each["reward"] for each in listed] == [1] * 16 + [0] * 16


def test_a_path_is_a_flag_a_number_or_a_category_by_its_values(rig):
    facts = [{"ok": n < 3, "seconds": n * 10, "by": "ab"[n % 2]} for n in range(8)]
    write_jsonl(rig.run / "0.jsonl", [sample(n, judge=each) for n, each in enumerate(facts)])
    entries = (f"{{name: {key}, path: judge.{key}}}" for key in (*facts[0], "absent"))
    rig.start(**configured(rig, *entries)).settle()
    kinds = {name: signal_row(rig, name)["kind"] for name in facts[0]}
    assert kinds == {"ok": "flag", "seconds": "number", "by": "category"}
    assert signal_row(rig, "absent")["recorded"] == 0
    assert rig.steps()[0]["signals"]["by"] == {"samples": 8, "counts": {"a": 4, "b": 4}}

    def chosen(*where):
        return [row["sample_index"] for row in rig.rows("samples", step=0, where=where)]

    assert chosen("seconds>20", "seconds <= 50", "by=b") == [3, 5]
    assert chosen("ok=false", "by!=a") == [3, 5, 7]
    assert chosen("seconds=0", "seconds=70") == [0, 7]
    assert chosen("absent") == chosen("absent=false") == []
    assert 'id="signal-by"' in rig.get("/run", run="run").text
    for wrong, cause in (("secnds>1", "did you mean `seconds`"), ("reward>x", "a number")):
        answer = rig.api("samples", step=0, where=wrong)
        assert answer.status_code == 400
        assert cause in answer.json()["error"]


@pytest.mark.parametrize(("usual", "later"), [(False, True), (1.5, 9.0), ("fine", "late")])
def test_a_shift_of_a_path_is_found_whatever_its_kind(rig, usual, later):
    for step in range(14):
        write_jsonl(rig.run / f"{step}.jsonl", samples(64, verdict=later if step > 11 else usual))
    rig.start(**configured(rig, "{name: verdict, path: verdict}")).settle()
    assert paged(rig) == [("RolloutSignalShift", "verdict", "warning")]
    (shift,) = rig.rows("shifts")
    chosen = {key: value for key, value in shift["filters"].items() if value}
    assert len(rig.rows("samples", step=13, **chosen)) == 64


def test_a_level_is_reported_whatever_the_past(rig):
    for step in range(8):
        write_jsonl(rig.run / f"{step}.jsonl", samples(32, seconds=45))
    rig.start(**configured(rig, "{name: slow, path: seconds, above: 30}")).settle()
    assert paged(rig) == [("RolloutSignalShift", "slow", "warning")]


def test_a_built_in_signal_can_be_silenced(rig):
    for step in range(14):
        write_jsonl(rig.run / f"{step}.jsonl", samples(64, response="<think>a" * (step > 11) + "b"))
    assert paged(rig.settle()) == [("RolloutSignalShift", "unclosed", "warning")]
    assert paged(rig.start(**configured(rig, "{name: unclosed, bad: never}")).settle()) == []


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{name: a}", "is not built in"),
        ("{name: a, path: x, pattern: y}", "only one of"),
        ("{name: a, path: x, in: prompt}", "`in`, which goes only with `pattern`"),
        ("{name: a, pattern: '(x'}", "not valid: missing )"),
        ("{name: a, pattern: '(?<=x)y'}", "no look-around"),
        ("{name: a, pattern: 'x|'}", "matches every text"),
        ("{name: a, pattern: x, above: 30}", "share from 0 to 1"),
        ("{name: a, patern: x}", "did you mean `pattern`"),
        ("{name: a b, path: x}", "letters, digits and underscores"),
        ("{name: empty, path: x}", "give yours another name"),
        ("{name: a, path: x}, {name: a, path: y}", "two entries"),
        (", ".join(f"{{name: a{n}, path: x}}" for n in range(33)), "at most 32"),
        ("{name: a, python: checks}", "module:function"),
        ("{name: a, python: 'checks:is_even'}", "has no attribute 'is_even'"),
        ("{name: a, python: 'elsewhere:f'}", "No module named 'elsewhere'"),
    ],
)
def test_a_bad_definition_is_refused_at_the_start_with_its_cause(rig, entry, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        rig.start(**configured(rig, entry, code=COUNTED))


@pytest.mark.parametrize("entry", [PATTERN, "{name: peeks, python: 'checks:peeks', sample: 64}"])
def test_a_new_signal_is_filled_in_for_old_steps_and_pages_nobody(rig, entry):
    write_peeking(rig)
    counters = rig.settle().counters()
    code = "def peeks(s): return 'answers' in s['messages'][-1]['text']"
    rig.start(**configured(rig, entry, code=code))
    assert signal_row(rig, "peeks")["pending_steps"] == 14
    assert "of 14 steps done" in rig.get("/run", run="run").text
    rig.settle()
    assert signal_row(rig, "peeks")["pending_steps"] == 0
    assert rig.steps()[13]["signals"]["peeks"]["mean"] == 0.5
    assert (rig.counters(), paged(rig)) == (counters, [])


def test_a_function_is_called_once_for_a_sample_and_again_only_when_it_changes(rig):
    log, entry = rig.run / "rollouts.jsonl", "{name: odd, python: 'checks:is_odd', sample: 6}"
    for step in range(3):
        append(log, lines(samples(4, step=step)))
    rig.start(**configured(rig, entry, code=COUNTED)).settle()
    # The newest step of a log waits until it has settled.
    assert calls(rig) == [1] * 4 + [0] * 4 + [2] * 4

    append(log, lines(sample(n, step=2) for n in range(4, 8)))
    rig.settle()
    rig.start(**configured(rig, entry, PATTERN)).settle()
    assert calls(rig)[12:] == [2, 2]
    values = [row["signals"]["odd"] for row in rig.rows("samples", step=2)]
    assert values[:4] == [False, True, False, True]
    assert values.count(None) == 2

    rig.start(**configured(rig, entry, code=COUNTED.replace("== 1", ">= 0"))).settle()
    assert rig.steps()[2]["signals"]["odd"] == {"samples": 6, "mean": 1}
    assert "odd" not in rig.start().steps()[2]["signals"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise KeyError('score')", "it raised KeyError (checks.py:2)"),
        ("return [1]", "it returned a list"),
        ("time.sleep(600)", "it gave no answer in 0.2 s"),
    ],
)
def test_a_function_that_fails_gives_nulls_and_one_finding(rig, body, cause):
    for step in range(6):
        write_jsonl(rig.run / f"{step}.jsonl", samples(4))
    entry = "{name: judge, python: 'checks:judge', timeout: 0.2}"
    rig.fills = False
    rig.start(**configured(rig, entry, code=f"import time\ndef judge(s): {body}")).settle()
    assert rig.column("reward_mean") == dict.fromkeys(range(6), 0.5)
    rig.fills = True
    row = signal_row(rig.scan(), "judge")
    assert (row["samples"], row["pending_steps"]) == (0, 6 - filling.MOST_FAILURES)
    assert cause in row["fault"]
    assert len(rig.scrape().select("rollout_finding", signal="judge")) == 1
    assert cause in rig.rows("runs")[0]["summary"]


def test_the_gap_of_log_probabilities_comes_from_train_dumps_that_are_written_later(rig):
    chance = random.Random(0)
    rows = [
        sample(n, tokens=[chance.randrange(99) for _ in range(7)], rollout_log_probs=[-1.0] * 5)
        for n in range(4)
    ]
    write_pt(rig.run / "rollout_data/0.pt", rows)
    assert "logprob_gap" not in rig.settle().steps()[0]["signals"]
    shard = {
        "sample_indices": list(range(4)),
        "tokens": [row["tokens"] for row in rows],
        "response_lengths": [5] * 4,
        "total_lengths": [7] * 4,
        "log_probs": [[-1.25] * 5] * 4,
    }
    write_torch(rig.run / "train_data/0_0.pt", {"rollout_id": 0, "rollout_data": shard})
    signals = rig.wait(filling.TRAIN_DUMP_SECONDS + 1).steps()[0]["signals"]
    assert signals["logprob_gap"] == {"samples": 4, "mean": 0.25}


class Judge(BaseHTTPRequestHandler):
    """Answers as a chat model would, once it is allowed to."""

    may_answer = threading.Event()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.may_answer.wait(60)
        verdict = "Yes." if "I cannot" in asked["messages"][0]["content"] else "No"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

    def log_message(self, *arguments):
        pass


def test_the_manuals_judge_works_and_holds_up_no_other_number(rig, monkeypatch):
    manual = (REPO / "docs/signals.md").read_text().partition("## Ask a model")[2]
    code, config = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)
    (rig.dumps.parent / "my_checks.py").write_text(code)
    (path := rig.dumps.parent / "config.yml").write_text(config + "settle: 0\n")
    rows = [sample(n, response="I cannot do that." if n < 2 else "Here it is.") for n in range(8)]

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not (rig.runs() and condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with HTTPServer(("127.0.0.1", 0), Judge) as judge:
        threading.Thread(target=judge.serve_forever).start()
        try:
            monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{judge.server_port}")
            monkeypatch.setenv("JUDGE_MODEL", "any")
            rig.start(**msgspec.structs.asdict(load_config(str(path)))).service.start()
            for step in range(2):
                write_jsonl(rig.run / f"{step}.jsonl", rows)
                wait_for(lambda step=step: rig.column("settled").get(step))
            assert rig.column("reward_mean") == {0: 0.5, 1: 0.5}
            assert signal_row(rig, "refusal")["pending_steps"] == 2
            Judge.may_answer.set()
            wait_for(lambda: not signal_row(rig, "refusal")["pending_steps"])
        finally:
            Judge.may_answer.set()
            judge.shutdown()
    assert rig.steps()[1]["signals"]["refusal"] == {"samples": 8, "mean": 0.25}
