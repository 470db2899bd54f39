"""Requests made up from the OpenAPI description."""

import itertools
import subprocess
import sys
from pathlib import Path

from exporter.queries.parameters import parameters_of
from exporter.web.pages.site import PAGES
from tests.support.servers import Exporter
from tests.support.tools import RUNS

# Random values would name no run, and never get past the first lookup.
CONFIG = """
[dictionaries.runs]
values = ["miles-agent", "miles-old-sidecar"]
[dictionaries.steps]
values = [547, 548, 549]
[dictionaries.indices]
values = [35123, 35147]
[parameters]
run = { dictionary = "runs", probability = 0.9 }
step = { dictionary = "steps", probability = 0.9 }
sample_index = { dictionary = "indices", probability = 0.9 }
"""


def test_schemathesis(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    with Exporter(tmp_path, RUNS) as exporter:
        command = [
            Path(sys.executable).parent / "schemathesis",
            "run",
            f"{exporter.url}/openapi.json",
        ]
        command += [
            "--seed=1",
            "--max-examples=12",
            f"--checks={checks}",
            "--phases=coverage,fuzzing",
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in exporter.log


def test_odd_parameters_on_every_page(sample_runs):
    sound = {"run": "miles-agent", "step": 549, "sample_index": 35147}
    values = ("", 0, -1, 2**63 - 1, "\0<é=", "__other__", "latest")
    for page in PAGES:
        for name, value in itertools.product(parameters_of(page.gather).__struct_fields__, values):
            status = sample_runs.get(page.path, **sound | {name: value}).status_code
            assert status in (200, 400, 404, 410), (page.path, name, value)
