import os
import signal

import jinja2
import pytest
from hypothesis import HealthCheck, settings

from tests.support.rig import Rig
from tests.support.tools import RUNS

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("repeatable")

# A shell's background job ignores Ctrl-C, and the servers that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI a skip is a failure: a missing tool must not turn a check off in silence."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"skipped with CI=true: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _templates_compiled_once():
    """Every rig has a site of its own, and compiling its pages takes longer than most tests."""
    compiled, compile_anew = {}, jinja2.Environment.compile

    def compile_once(environment, source, *names):
        if source not in compiled:
            compiled[source] = compile_anew(environment, source, *names)
        return compiled[source]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jinja2.Environment, "compile", compile_once)
        yield


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.stop()


@pytest.fixture(scope="session")
def sample_runs(tmp_path_factory):
    """The sample dumps, read and settled. Tests must leave it as it is."""
    rig = Rig(tmp_path_factory.mktemp("sample-runs"))
    yield rig.start(RUNS).settle()
    rig.stop()
