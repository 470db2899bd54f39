import pytest

from tests.grafana.stack import running_stack


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("dashboards")) as stack:
        yield stack
