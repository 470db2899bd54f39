"""Secrets in dumps stay out of labels, alerts, notifications and the log. All here are made up."""

from urllib.parse import urlsplit

import pytest

from exporter.masking import error_type, masked
from exporter.signals import values
from tests.alerts.alertmanager import webhook
from tests.alerts.runs import HEALTHY, MINUTE, dump, history, rows
from tests.support.dumps import write_jsonl
from tests.support.servers import Exporter, eventually

SECRET = "Zq7wX2vB9nM4kL8jH3gF"


@pytest.mark.parametrize(
    "text",
    [
        "Invalid API key sk-proj-{}",
        "bad hf_{}",
        "ghp_{} is revoked",
        "GET https://api.test/v1?model=a&api_key={}&n=1",
        "https://blob.test/a?X-Amz-Signature={}",
        "postgres://judge:{}@db.test/x",
        "https://{}@git.test/x",
        "https://judge:{}…",
        "https://hooks.slack.com/services/T1/B2/{}",
        "Authorization: Bearer {}",
        "{{'Authorization': 'Token {}'}}",
        '{{"x-api-key": "{}"}}',
        "WANDB_API_KEY={}",
        "Incorrect API key provided: {}.",
        "token '{}' has expired",
        "rejected {0}{0}",
    ],
)
def test_a_secret_is_masked_once_and_for_all(text):
    shown = masked(text.format(SECRET))
    assert ("Zq7" in shown, "H3gF" in shown, "***" in shown) == (False, False, True)
    assert masked(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        *("max_tokens=4096", "eos_token=151643", "token limit exceeded", "KeyError: 'answer'"),
        *("Invalid API key", "password: too short", "basic arithmetic", "task-0a1b2c3d"),
        *("hf_gsm8k_train", "e2b_timeout_500", "sk-learn", "http://judge.test:8000/v1?model=a"),
        "qwen3-235b-a22b_grpo_swe-terminal-mix_lr1e-6_bs512",
        "da39a3ee5e6b4b0d3255bfef95601890afd80709",
        "OpenMathInstruct2WithVerifiedSolutionsOnly",
    ],
)
def test_other_text_stays(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("ModelError('no such key') -> AuthenticationError()", "ModelError"),
        ("openai.RateLimitError: slow down", "openai.RateLimitError"),
        ("Connection refused: sandbox 7", "Connection refused"),
        ("timeout", "timeout"),
        ('Traceback (most recent call last):\n  File "a", line 1\nKeyError: 3', "KeyError"),
        ("the judge raised a ValueError on 'the private words'", "ValueError"),
        ("could not grade the private words", "error"),
    ],
)
def test_an_error_has_a_type(error, kind):
    assert error_type(error) == kind


def test_no_label_notification_or_log_line_has_a_key_but_the_transcript_does(tmp_path):
    dumps, step = tmp_path / "dumps", rows(f"Invalid API key sk-{SECRET}", range(40))
    for row in step[40:60]:
        row["metadata"]["rollout_stop_reason"] = f"502 from https://judge.test/?api_key={SECRET}"
        row |= {"status": f"denied sk-{SECRET}", "dataset": f"s3://me:{SECRET}@bucket"}
    history(dumps / "run", HEALTHY, silence=MINUTE)
    result = {"completion": [], "reward": 0, "error": f"the private words and {SECRET}"}
    write_jsonl(dumps / "eval" / "results.jsonl", [result])
    with webhook() as (url, received):
        with Exporter(tmp_path, dumps, f"--notify=json://{urlsplit(url).netloc}") as exporter:
            dump(dumps / "run", 10, step)
            eventually(lambda: any("Invalid API key" in body["message"] for body in received))
            scrape = eventually(lambda: (s := exporter.scrape()).select("rollout_finding") and s)
            chosen = exporter.rows("samples", run="run", step=10, reason="Invalid API key ***")
        shown = f"{scrape.text} {received} {exporter.log}"
    assert (SECRET.lower() in shown.lower(), "private words" in shown) == (False, False)
    assert scrape.by("reason", "rollout_stop_reason_total", run="eval") == {"error": 1}
    assert (len(chosen), SECRET in chosen[0]["stop_detail"]) == (40, True)


def test_an_error_that_is_named_as_the_reason_gives_only_its_type(rig):
    history(rig.run, [rows(error="GraderError('the private words')")])
    assert rig.start(stop_reason_field="error").scan().counters() == {"GraderError": 80}


def test_names_that_an_index_holds_unmasked_are_masked_and_added_up(rig, monkeypatch):
    monkeypatch.setattr(values, "masked", lambda text: text)
    step = (
        rows(f"bad key sk-{SECRET}1", range(24))[:40]
        + rows(f"bad key sk-{SECRET}2", range(64))[40:]
    )
    history(rig.run, [*HEALTHY, step])
    scrape = rig.scan().scrape()
    assert SECRET not in scrape.text
    assert scrape.value("rollout_stop_reason_total", reason="bad key ***") == 48
    assert scrape.value("rollout_latest_stop_reason_ratio", reason="bad key ***") == 0.6
    links = {series.labels["link"] for series in scrape.select("rollout_finding_info")}
    assert {rig.get(link).status_code for link in links} == {200}
