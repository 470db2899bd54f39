"""The config changes while `serve` runs, and can differ by run."""

import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from exporter.config import Override
from exporter.signals.own import SignalEntry
from tests.alerts.alertmanager import webhook
from tests.alerts.runs import HEALTHY, HOUR, MINUTE, TIMEOUTS, dump, history, rows
from tests.support.dumps import write
from tests.support.servers import Exporter, eventually

SUCCESSFUL = "rollout_exporter_config_last_reload_successful"
SUCCEEDED_AT = "rollout_exporter_config_last_reload_success_timestamp_seconds"


def states(exporter):
    return {row["run"]: row["state"] for row in exporter.rows("runs")}


def test_a_good_file_takes_effect_and_a_bad_one_changes_nothing(tmp_path):
    runs, config = tmp_path / "runs", write(tmp_path / "config.yml", b"")
    history(runs / "failing", [*HEALTHY, TIMEOUTS], pace=HOUR, silence=MINUTE)
    history(runs / "long", [rows("length", range(37))] * 10, pace=HOUR)
    history(tmp_path / "elsewhere", HEALTHY, pace=HOUR)
    with webhook() as (url, received):
        notify = ["--notify", f"json://{urlsplit(url).netloc}/", "--notify.severity=critical"]
        with Exporter(tmp_path, runs, "--config.file", config, *notify) as exporter:
            eventually(lambda: received)
            assert states(exporter) == {"failing": "shifted", "long": "degraded"}
            started_at = exporter.scrape().value(SUCCEEDED_AT)
            keys = exporter.scrape().by("key", "rollout_finding", run="failing", role="lead")

            config.write_text(
                "overrides: [{run: 'lo*', alerts: {high_ratio: 0.6}}]\n"
                "runs: [{name: added, path: elsewhere}]\n"
                "signals: [{name: many_turns, path: metadata.turns}]"
            )
            exporter.process.send_signal(signal.SIGHUP)
            reloaded = {"failing": "shifted", "long": "active", "added": "active"}
            eventually(lambda: states(exporter) == reloaded)
            assert "many_turns" in [row["name"] for row in exporter.rows("signals", run="long")]
            succeeded_at = exporter.scrape().value(SUCCEEDED_AT)
            assert succeeded_at > started_at

            for text, cause in (
                ("setle: 1", "did you mean `settle`?"),
                ("signals: [{name: a, python: 'no_such_module:f'}]", "no_such_module"),
            ):
                config.write_text(text)
                answer = exporter.client.post("/-/reload")
                assert answer.status_code == 500
                assert cause in answer.text
                assert cause in exporter.log
            scrape = exporter.scrape()
            assert (scrape.value(SUCCESSFUL), scrape.value(SUCCEEDED_AT)) == (0, succeeded_at)
            assert states(exporter) == reloaded

            config.write_text("shifts: {least_shift: 0.1}")
            with ThreadPoolExecutor() as pool:
                reloading = pool.submit(exporter.client.post, "/-/reload")
                while not reloading.done():
                    assert len(exporter.rows("steps", run="long")) == 10
            assert reloading.result().status_code == 200
            dump(runs / "long", 10, rows("length", range(37)))
            eventually(lambda: len(exporter.rows("steps", run="long")) == 11)
            eventually(lambda: states(exporter) == {"failing": "shifted", "long": "degraded"})
            scrape = exporter.scrape()
            assert scrape.value(SUCCESSFUL) == 1
            assert scrape.by("key", "rollout_finding", run="failing", role="lead") == keys
    assert [body["title"] for body in received] == ["Critical: failing"]
    assert "Traceback" not in exporter.log


def test_thresholds_and_signals_differ_by_run(rig):
    for name in ("plain", "lenient", "strict"):
        history(rig.dumps / name, [*HEALTHY, *[rows("timeout", range(20))] * 2])
    rig.start(
        signals=(SignalEntry("depth", path="reward", bad="never"),),
        overrides=(
            Override(run="lenient", shifts={"least_shift": 0.6}),
            Override(run="str*", signals=({"name": "depth", "above": -1},)),
        ),
    ).scan()
    found = rig.scrape().select("rollout_finding", split="train")
    assert {
        (f.labels["run"], f.labels["signal"]) for f in found if f.labels["severity"] != "info"
    } == {
        ("plain", "stop_reason"),
        ("strict", "stop_reason"),
        ("strict", "depth"),
    }
    limits = {row["name"]: row["above"] for row in rig.rows("signals", run="strict")}
    assert limits["depth"] == -1
