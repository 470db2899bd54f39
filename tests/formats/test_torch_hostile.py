"""Pickles that try to run code, or to take unbounded time or memory."""

import argparse
import codecs
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from bench.materialise import materialise
from exporter.errors import Unreadable
from exporter.formats.torch import limits, memo
from exporter.formats.torch.file import TorchFile
from exporter.formats.torch.values import plain
from tests.support.dumps import samples, write_pt
from tests.support.tensors import Tensor, write_pickle, write_with_tensors


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.pt"


def dump_of(opcodes):
    """A dump whose one sample is {"a": what `opcodes` make}."""
    return b"\x80\2}X\7\0\0\0samples]}X\1\0\0\0a" + opcodes + b"sas."


def read_all_ways(path):
    with TorchFile(path) as file:
        records = list(file.samples())
        for record in records:
            assert file.sample_at(record.offset, file.directory).digest == record.digest
        json.dumps(plain(records[-1].fields), allow_nan=False)
        return [materialise(record.fields) for record in records]


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_that_a_file_names_is_called(path, tmp_path, protocol):
    marker = tmp_path / "ran"
    calls = [
        Call(os.system, f"touch {marker}"),
        Call(subprocess.call, ["touch", str(marker)]),
        Call(eval, f"open({str(marker)!r}, 'w')"),
    ]
    write_pickle(path, pickle.dumps({"samples": [{"calls": calls}]}, protocol))
    (read,) = read_all_ways(path)
    assert [call.name.rpartition(".")[2] for call in read["calls"]] == ["system", "call", "eval"]
    assert not marker.exists()


def test_nothing_that_a_file_names_is_imported(path, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def run(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    (read,) = read_all_ways(write_pickle(path, dump_of(b"cplanted\nrun\n)R")))
    assert read["a"].name == "planted.run"
    assert "planted" not in sys.modules


def test_values_that_contain_themselves(path):
    inner = []
    loop = {"inner": inner, "tuple": (inner,)}
    inner += [loop, loop["tuple"]]
    dump = {"samples": [{"loop": loop}, *samples(20), {"inner": inner}, loop]}
    dump["samples"].append({"top": dump, "list": dump["samples"]})
    read = read_all_ways(write_pickle(path, pickle.dumps(dump, 2)))
    assert read[21]["inner"][0]["inner"] is read[21]["inner"]


@pytest.mark.parametrize("kind", [list, tuple])
def test_exponential_sharing_costs_no_more_than_its_size(path, kind):
    value = "leaf"
    for _ in range(60):
        value = kind([value, value])
    first, second = read_all_ways(write_pt(path, [{"a": value}, {"b": value}]))
    assert first["a"][0] is first["a"][1]
    assert len(second["b"]) == 2


def test_a_key_that_would_take_forever_to_hash_is_not_hashed(path):
    doublings = b"".join(b"q%ch%c\x86" % (level, level) for level in range(60))
    (read,) = read_all_ways(write_pickle(path, dump_of(b"})" + doublings + b"Ns")))
    assert [key.name for key in read["a"]] == ["key"]


@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        (b"(" * 1000, "nested more than 200"),
        (b")" + b"\x85" * 1000, "nested more than 200"),
        (b"})" + b"\x85" * 100_000 + b"Ns", "nested more than 200"),
        (b"]" * 1000 + b"a" * 999, "nested more than 200"),
        (b"\x8b\0\x10\0\0" + b"\1" * 4096, "integer is longer"),
        (b"c" + b"m" * 1000 + b"\nname\n", "class name"),
        (b"X\xff\xff\xff\xff", "ends in the middle"),
        (b"\x8e" + b"\xff" * 8, "ends in the middle"),
        (b"X\1\0\0\0\xff", "utf-8"),
        (b"Nr\xff\xff\xff\x7f", "not consecutive"),
        (b"]q\0(" + b"X\0\0\0\0r\xff\xff\xff\x7f" * 200 + b"e", "not consecutive"),
        (b"h\5", "before making it"),
        (b"NNa", "takes none"),
        (b"(\x86", "lacks its operands"),
        (b"Nt", "lacks its mark"),
        (b"NNR", "no tuple"),
        (b"\x82\1", "no opcode"),
        (b"ctorch._utils\n_rebuild_tensor_v2\n)R", "no storage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(path, opcodes, cause):
    with pytest.raises(Unreadable, match=cause):
        read_all_ways(write_pickle(path, dump_of(opcodes)))


def test_lazy_values_cannot_be_wrapped_in_one_another_without_end(path):
    text = "\0" * 5000
    for _ in range(2):
        text = Call(
            np.str_("").__reduce__()[0], np.dtype("U1"), Call(codecs.encode, text, "latin1")
        )
    with pytest.raises(Unreadable, match="encodes a numpy string"):
        read_all_ways(write_pt(path, [{"a": text}]))


def test_nesting_up_to_the_limit_reads(path):
    value = 1
    for _ in range(limits.NESTING - 5):
        value = [value, 1]
    assert read_all_ways(write_pt(path, [{"a": value}, {"b": value}]))[1] == {"b": value}


def test_nesting_across_samples_counts_too(path):
    rows = [{"previous": None}]
    for _ in range(limits.NESTING + 1):
        rows.append({"previous": rows[-1]})
    with TorchFile(write_pt(path, rows)) as file, pytest.raises(Unreadable, match="nested"):
        list(file.samples())


def test_a_tensor_expanded_beyond_the_limit_is_not_loaded(path):
    expanded = Tensor(np.arange(1), 0, [1 << 40], [0])
    with pytest.raises(Unreadable, match="over the limit"):
        read_all_ways(write_with_tensors(path, {"samples": [{"a": expanded}]}))


@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_the_memory_limit_is_for_one_sample_and_not_for_the_file(path, monkeypatch, kind):
    monkeypatch.setattr(limits, "SAMPLE_WEIGHT", 1_000_000)
    monkeypatch.setattr(memo, "KEPT_WEIGHT", 50_000)
    rows = [None] + [{"n": n, "turns": [f"{turn:4000}" for turn in range(150)]} for n in range(20)]
    assert read_all_ways(write_pt(path, [row and kind(**row) for row in rows])) == rows
    with pytest.raises(Unreadable, match="one sample"):
        read_all_ways(write_pt(path, [{"all": rows}]))


def test_references_that_would_take_quadratic_time_are_refused(path, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_WEIGHT", 1_000_000)
    monkeypatch.setattr(memo.Memo, "is_full", lambda _: True)
    shared = [{} for _ in range(1000)]
    write_pt(path, [{"shared": shared} for _ in range(1000)])
    with TorchFile(path) as file, pytest.raises(Unreadable, match="linear time"):
        list(file.samples())


UNDER_A_CAP = """
import resource, sys
from exporter.formats.torch.file import TorchFile
from exporter.errors import Unreadable

resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
for path in sys.argv[1:]:
    try:
        with TorchFile(path) as file:
            list(file.samples())
    except Unreadable as error:
        print(error)
"""


def test_memory_bombs_are_refused_under_a_cap(tmp_path):
    encode = b"c_codecs\nencode\nq\0X\0\x10\0\0" + b"a" * 4096 + b"X\6\0\0\0latin1\x86q\1"
    bombs = [b"(" + b"}" * 20_000_000, b"(" + encode + b"h\0h\1R" * 500_000]
    paths = [write_pickle(tmp_path / f"{n}.pt", dump_of(bomb)) for n, bomb in enumerate(bombs)]
    result = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, *paths],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert (result.stdout.count("would take over 256 MiB"), result.stderr) == (2, "")
