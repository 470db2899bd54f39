import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.alerts.runs import HEALTHY, HOUR, TIMEOUTS, history, rows
from tests.support.dumps import (
    expected_steps,
    name_of,
    sample,
    samples,
    write,
    write_jsonl,
    write_pt,
)
from tests.support.servers import COMMAND
from tests.support.tools import RUNS


def report(*arguments, **options):
    return subprocess.run(
        [COMMAND, "report", *map(str, arguments)], capture_output=True, text=True, **options
    )


@pytest.fixture(scope="module")
def reported():
    result = report(RUNS, "--format", "json")
    assert result.returncode == 0, result.stderr
    runs = json.loads(result.stdout)["runs"]
    return {(run["run"], run["split"], step["step"]): step for run in runs for step in run["steps"]}


@pytest.mark.parametrize("expected", expected_steps(), ids=name_of)
def test_the_sample_dumps(reported, expected):
    step = reported[expected["run"], expected["split"], expected["step"]]
    keys = ("samples", "stop_reasons", "statuses", "turns")
    assert [step[key] for key in keys] == [expected[key] for key in keys]
    assert (step["settled"], len(reported)) == (True, len(expected_steps()))


def test_the_table_has_the_shifts_and_what_is_not_recorded(tmp_path):
    for step in range(10):
        write_pt(
            tmp_path / "dumps" / "a" / f"{step}.pt",
            samples(32, "env_done" if step < 9 else "[red]\x1b[2Joom"),
        )
    write_jsonl(tmp_path / "dumps" / "b" / "0.jsonl", samples(4, metadata=None))
    (tmp_path / "home").mkdir()
    home = dict.fromkeys(("HOME", "XDG_STATE_HOME", "TMPDIR"), str(tmp_path / "home"))
    result = report(tmp_path / "dumps", "--steps", env=os.environ | home)
    assert (result.returncode, os.listdir(tmp_path / "home")) == (0, [])
    assert "reason [red]\\x1b[2Joom rose from 0% to 100% since train step 9" in result.stdout
    assert "Not recorded: stop reason, for all samples" in result.stdout
    assert result.stderr.startswith("run b records no stop reason: write a `stop_reason` field")
    assert "\x1b" not in result.stdout
    with_fallback = report(
        tmp_path / "dumps" / "b", "--steps", "--stop-reason.fallback=status"
    ).stdout
    assert (with_fallback.count("completed 100%"), "fallback" in with_fallback) == (2, False)


def test_fail_on_shift_exits_3_until_the_shift_is_over_or_the_run_is_finished(tmp_path):
    def status(*flags):
        return report(tmp_path, *flags).returncode

    history(tmp_path, [*HEALTHY, rows(turns=2)])
    assert status("--fail-on-shift") == 0, "a warning is not enough"
    history(tmp_path, [*HEALTHY, TIMEOUTS], silence=48 * HOUR)
    assert (status(), status("--fail-on-shift")) == (0, 3)
    write(tmp_path / "FINISHED", b"")
    assert status("--fail-on-shift") == 0
    history(tmp_path / "recovered", [*HEALTHY, TIMEOUTS, *HEALTHY])
    assert status("--fail-on-shift") == 0


def test_a_pasted_digest_mentions_nobody(tmp_path):
    history(tmp_path / "run", [*HEALTHY, *[rows("<!here> @channel", range(48))] * 2])
    assert "stop reason ＜!here> ＠channel rose" in report(tmp_path / "run").stdout


def test_the_verdict_and_every_problem_file_are_shown(tmp_path):
    history(tmp_path, [rows("env_error", range(72))] * 10)
    write(tmp_path / "rollout_data" / "10.pt", b"not a dump")
    write(tmp_path / "rollout_data" / "11.jsonl.bz2", b"")
    result = report(tmp_path, "--log.level=error")
    assert [line.partition(" warning: ")[2] for line in result.stdout.splitlines()[-2:]] == [
        "stop reason env_error ends 90% of samples in recent train steps",
        "1 dump cannot be read, so some samples are not counted",
    ]
    assert [result.stderr.count(name) for name in ("10.pt: ", "11.jsonl.bz2: ")] == [1, 1]
    result = report(tmp_path, "--format=json")
    (run,) = json.loads(result.stdout)["runs"]
    assert (run["state"], run["severity"], len(run["findings"])) == ("degraded", "warning", 2)
    assert [result.stderr.count(name) for name in ("10.pt: ", "11.jsonl.bz2: ")] == [1, 1]


def test_an_unreadable_dump_is_named_and_fails_the_report(tmp_path):
    write_jsonl(tmp_path / "0.jsonl", [sample(0), {}])
    write(tmp_path / "1.pt", write_pt(tmp_path / "2.pt", samples(1)).read_bytes()[:-9])
    result = report(tmp_path, "--format=json")
    answer = json.loads(result.stdout)
    assert (result.returncode, [step["step"] for step in answer["runs"][0]["steps"]]) == (1, [0, 2])
    assert [(os.path.basename(p["file"]), p["condition"]) for p in answer["problems"]] == [
        ("0.jsonl", "read"),
        ("1.pt", "unreadable"),
    ]
    assert "0.jsonl: skipped line 2" in result.stderr
    assert "1.pt: not read" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["."], 1, "no dumps were found"),
        (["absent"], 1, "absent does not exist"),
        ([".", "--config.file="], 2, "it is empty"),
        ([".", "--since=yesterday"], 2, "such as 90m, 12h or 7d"),
        ([".", "--url=http://127.0.0.1:1"], 2, "takes no PATH"),
        (["--url=node-a:27519"], 2, "expected an address"),
        ([], 2, "name a PATH"),
        ([".", "--format=xml"], 2, "invalid choice"),
        ([".", "--config.file=absent.yml"], 2, "absent.yml: No such file"),
    ],
)
def test_exit_statuses(tmp_path, arguments, status, cause):
    result = report(*arguments, cwd=tmp_path)
    assert (result.returncode, cause in result.stderr) == (status, True), result.stderr


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command, environment = [COMMAND, "report", RUNS], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        # A terminal that nobody reads fills up, and stops the command.
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            shown = b""
            while more := terminal.read(65536):
                shown += more
    assert b"Reading dumps" in shown
