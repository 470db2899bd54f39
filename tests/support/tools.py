"""System tools and optional files that some tests need."""

import shutil
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
RUNS = REPO / "tests" / "data" / "runs"


def require(*names):
    """The path of the first of these programs on PATH. Without one the test skips (fails in CI)."""
    for name in names:
        if found := shutil.which(name):
            return found
    pytest.skip(f"{names[0]} is not installed; `make tools` installs it on Debian")
