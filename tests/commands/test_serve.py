"""The installed command, as a process."""

import os
import pickle
import signal
import socket
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.support.dumps import append, lines, sample, samples, write_jsonl, write_pt
from tests.support.servers import COMMAND, Exporter, Prometheus, eventually
from tests.support.tools import RUNS


def children_of(process):
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def test_dumps_written_now_are_read_back_by_promql(tmp_path):
    run = tmp_path / "dumps" / "run"
    with (
        Exporter(tmp_path / "exporter", run.parent) as exporter,
        Prometheus(tmp_path / "prometheus", [exporter.address]) as prometheus,
    ):

        def shows(expression, label, expected):
            eventually(
                lambda: (
                    {m[label]: v for m, v in prometheus.query(expression)}
                    == pytest.approx(expected)
                )
            )

        write_pt(
            run / "rollout_data" / "9.pt",
            [
                sample(n, "timeout" if n < 2 else "env_done", turns=2 if n else 40)
                for n in range(10)
            ],
        )
        growing = write_jsonl(run.parent / "other" / "0.jsonl", samples(3))
        shows(
            'rollout_step_stop_reason_ratio{run="run", step="9"}',
            "reason",
            {"timeout": 0.2, "env_done": 0.8},
        )
        shows('rollout_step_turns{run="run", quantile="0.9"}', "step", {"9": 5.8})
        write_pt(run / "rollout_data" / "10.pt", samples(4))
        append(growing, lines([sample(3)]))
        shows("sum by (run) (rollout_stop_reason_total)", "run", {"run": 14, "other": 4})
        shows(
            'rollout_step_stop_reason_ratio{run="run", reason="timeout"}',
            "step",
            {"9": 0.2, "10": 0},
        )


def test_a_pickle_that_names_os_system_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path}/ran",)

    path = write_pt(
        tmp_path / "run" / "0.pt", [sample(0, metadata={"x": Payload()}, response=Payload())]
    )
    with Exporter(tmp_path / "exporter", path) as exporter:
        (row,) = exporter.rows("sample", run="run", step=0, sample_index=0)
    assert "system" in str(row["metadata"]["x"])
    assert not (tmp_path / "ran").exists()
    with zipfile.ZipFile(path) as archive:
        pickle.loads(archive.read("dump/data.pkl"))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_worker_is_left_behind(tmp_path, how):
    with Exporter(tmp_path, RUNS) as exporter:
        workers = children_of(exporter.process)
        assert workers
        if how != signal.SIGKILL:
            os.kill(workers[0], signal.SIGSTOP)
        exporter.process.send_signal(how)
        assert (
            exporter.process.wait(20)
            == {signal.SIGTERM: 0, signal.SIGINT: 130, signal.SIGKILL: -9}[how]
        )
        eventually(lambda: not any(map(is_running, workers)))
        assert "Traceback" not in exporter.log


def test_scrapes_and_sigterm_work_while_reading_is_blocked(tmp_path):
    with Exporter(tmp_path / "exporter", tmp_path / "run", "--workers=1") as exporter:
        os.kill(children_of(exporter.process)[0], signal.SIGSTOP)
        write_pt(tmp_path / "run" / "0.pt", samples(1))
        eventually(lambda: exporter.scrape().value("rollout_exporter_pending_files"))
        assert exporter.get("/-/healthy").status_code == 200
        assert exporter.stop() == 0


def test_a_huge_line_and_a_large_dump_in_little_memory(tmp_path):
    write_jsonl(tmp_path / "dumps" / "line" / "0.jsonl", [sample(0, response="x" * (20 << 20))] * 3)
    (tmp_path / "dumps" / "large").mkdir()
    with (
        zipfile.ZipFile(tmp_path / "dumps" / "large" / "0.pt", "w") as archive,
        archive.open("d/data.pkl", "w", force_zip64=True) as entry,
    ):
        pickler = pickle.Pickler(entry, protocol=2)
        pickler.fast = True  # So that one string in memory is written 200 times.
        pickler.dump({"samples": samples(200, routed="y" * (1 << 20))})
    with Exporter(tmp_path / "exporter", tmp_path / "dumps") as exporter:
        assert exporter.scrape().by("run", "rollout_step_samples") == {"line": 3, "large": 200}
        for pid in (exporter.process.pid, *children_of(exporter.process)):
            assert peak_megabytes(pid) < 150


def test_a_busy_port_and_a_state_folder_in_use(tmp_path):
    def refusal(address, state):
        command = [COMMAND, "serve", RUNS, "--web.listen-address", address, "--state-dir", state]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "the port is in use" in refusal(
            f"127.0.0.1:{taken.getsockname()[1]}", tmp_path / "state"
        )
    with Exporter(tmp_path, RUNS) as exporter:
        assert "another exporter is using it" in refusal("127.0.0.1:0", tmp_path / "state")
        assert exporter.rows("runs")
