from argparse import Namespace

import msgspec
import pytest

from exporter.commands.settings import config_from
from exporter.config import Config, load_config
from exporter.detect.shift import ShiftSettings
from exporter.errors import UsageError
from tests.support.dumps import write
from tests.support.tools import REPO


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("setle: 3", "unknown key `setle`; did you mean `settle`?"),
        ("settle: soon", "settle: expected `float`, got `str`"),
        ("settle: .nan", "settle: expected `float` >= 0"),
        ("steps_window: 0", "steps_window: expected `int` >= 1"),
        ("shifts: {least_shift: 5}", "shifts.least_shift: expected `float` < 1"),
        ("runs: [{name: a}]", "runs[0]: the key `path` is missing"),
        ("runs: [{name: a, path: b, split: dev}]", "runs[0].split: invalid enum value 'dev'"),
        ("layouts: [{name: a, path: '{epoch}.jsonl'}]", "layouts[0]: `path` has {epoch}"),
        ("overrides: [{run: a, shifts: {least_shift: 5}}]", "overrides[0]: least_shift: expected"),
        ("overrides: [{run: a, alerts: {hihg_ratio: 1}}]", "did you mean `high_ratio`?"),
        ("overrides: [{run: a, signals: [{name: b, pattern: c}]}]", "the top-level `signals`"),
        ("overrides: [{run: a, signals: [{name: b, bad: up}]}]", "`b` is not built in"),
        ("overrides: [{run: a, alerts: {unreachable_seconds: 9}}]", "cannot differ by run"),
        ("settle: 1\nsettle: 2", "`settle` is given again on line 2"),
        ("settle: [", "not valid YAML"),
        ("settle: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("1: 2", "a key is not text"),
        ("- a", "got `array`"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    path = write(tmp_path / "config.yml", text.encode())
    with pytest.raises(UsageError) as raised:
        load_config(str(path))
    assert str(raised.value).startswith(f"{path}: ")
    assert message in str(raised.value)


def test_flags_win_and_paths_are_relative_to_the_file(tmp_path):
    path = write(
        tmp_path / "config.yml", b"settle: 3e0\nsteps_window: 7\nruns: [{name: a, path: dumps}]"
    )
    config = config_from(Namespace(config_file=str(path), settle=0))
    assert (config.settle, config.steps_window, config.runs[0].path) == (0, 7, f"{tmp_path}/dumps")
    with pytest.raises(UsageError, match="--rescan-interval 0: expected"):
        config_from(Namespace(config_file=None, rescan_interval=0))


def test_an_empty_file_is_the_defaults(tmp_path):
    assert load_config(str(write(tmp_path / "config.yml", b"# nothing yet"))) == Config()


def test_every_key_is_documented():
    manual = "".join(path.read_text() for path in (REPO / "docs").glob("*.md"))
    keys = [
        field.name for shape in (Config, ShiftSettings) for field in msgspec.structs.fields(shape)
    ]
    assert [key for key in keys if key not in manual] == []
