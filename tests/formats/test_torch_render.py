"""Showing what was read."""

import json
import math

import numpy as np
import pytest

from bench.materialise import materialise
from exporter.formats.torch import values
from exporter.formats.torch.file import TorchFile
from exporter.formats.torch.values import Placeholder, plain
from tests.support.dumps import write_torch


@pytest.mark.parametrize(
    ("saved", "shown"),
    [
        ({"a": (1, 2.5, None, True)}, {"a": [1, 2.5, None, True]}),
        ([math.nan, -math.inf, np.float32("nan")], [None, None, None]),
        (
            {1: "a", "1": "b", None: "c", (1, 2): "d"},
            {"1": "a", "1 (2)": "b", "None": "c", "(1, 2)": "d"},
        ),
        ({"\ud800": "a\udfffé😀"}, {"\ufffd": "a\ufffdé😀"}),
        (1 << 70, "1180591620717411303424"),
        ("é" * 5000, "é" * 5000),
        (list(range(100)), list(range(100))),
        (np.array([[1.0, math.nan]]), [[1.0, None]]),
        (np.zeros((100, 8), np.int32), "<int32 array of shape [100, 8]>"),
        (np.zeros((1 << 40, 0), np.int8), "<int8 array of shape [1099511627776, 0]>"),
        ([b"ab", bytes(5000)], ["<2 bytes>", "<bytes>"]),
        (range(3), "<builtins.xrange(0, 3, 1)>"),
        (math.sqrt, "<math.sqrt>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_is_safe_for_json(tmp_path, saved, shown):
    with TorchFile(write_torch(tmp_path / "0.pt", saved)) as file:
        rendered = plain(file.load())
    assert rendered == shown
    json.dumps(rendered, allow_nan=False, ensure_ascii=False).encode()


def test_plain_marks_a_cycle_but_repeats_what_is_only_shared():
    shared = [1]
    value = {"first": shared, "second": shared}
    value["self"] = value
    assert plain(value) == {"first": [1], "second": [1], "self": "<cycle>"}


def test_plain_says_where_it_leaves_things_out(monkeypatch):
    monkeypatch.setattr(values, "SHOWN_VALUES", 4)
    monkeypatch.setattr(values, "SHOWN_CHARACTERS", 5)
    monkeypatch.setattr(values, "SHOWN_DEPTH", 2)
    assert plain([1, 2, 3, 4, 5]) == [1, 2, 3, "<left out>"]
    assert plain(dict.fromkeys("abcde", 0)) == {"a": 0, "b": 0, "c": 0, "<left out>": "<left out>"}
    assert plain(["too long", "more"]) == ["too long", "<left out>"]
    assert plain([[[1]]]) == [["<left out>"]]


def test_materialise_reaches_into_placeholders_and_leaves_the_original(tmp_path):
    with TorchFile(write_torch(tmp_path / "0.pt", [ValueError("e" * 5000)])) as file:
        lazy = file.load()
        (error,) = materialise(lazy)
    assert isinstance(error, Placeholder)
    assert error.args == ("e" * 5000,)
    assert not isinstance(lazy[0].args[0], str)
