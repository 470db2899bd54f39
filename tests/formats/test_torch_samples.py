"""Streaming, digests, fingerprints and reading one sample alone."""

import argparse
import collections
import dataclasses
import os
import pickle
import tracemalloc

import numpy as np
import pytest

from bench.materialise import materialise
from exporter.errors import NotADump, Unreadable
from exporter.formats.torch import limits, memo
from exporter.formats.torch.file import TorchFile
from exporter.formats.torch.values import LazyList
from tests.support.dumps import sample, samples, write_pt, write_torch
from tests.support.tensors import Tensor, write_pickle, write_with_tensors

MEGABYTE = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.pt"


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from the disk."""
    sizes, pread = [], os.pread

    def counted(descriptor, size, offset):
        sizes.append(size)
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", counted)
    return sizes


def walk(path):
    with TorchFile(path) as file:
        return list(file.samples()), file.directory


def digests(path, rows):
    return [record.digest for record in walk(write_pt(path, rows))[0]]


def fingerprint(path):
    with TorchFile(path) as file:
        return file.fingerprint


@pytest.mark.parametrize("count", [0, 1, 2, 999, 1000, 1001, 2001])
@pytest.mark.parametrize("dumps", [pickle.dumps, pickle._dumps])
def test_samples_come_in_order_across_pickle_batches(path, count, dumps):
    rows = [{"index": index, "status": "completed"} for index in range(count)]
    write_pickle(path, dumps({"rollout_id": 7, "metadata": {}, "samples": rows, "end": 1}, 2))
    with TorchFile(path) as file:
        assert [record.fields for record in file.samples()] == rows
        assert file.header == {"rollout_id": 7, "metadata": {}, "end": 1}


def test_samples_that_are_no_dicts_are_handed_out_as_they_are(path):
    chain = {"a": {"b": {"c": {"d": {"e": {"f": {"g": {"h": {"i": 1}}}}}}}}}
    rows = [None, 3, {}, ({"a": 1}, {"b": 2}), (1, 2, 3, 4), chain, [1], "text"] * 5
    assert [record.fields for record in walk(write_pt(path, rows))[0]] == rows


def test_the_top_may_be_a_dict_subclass(path):
    write_torch(path, collections.OrderedDict(samples=samples(3)))
    assert len(walk(path)[0]) == 3


def test_an_empty_list_of_that_name_in_the_header_does_not_mislead(path):
    write_torch(path, {"metadata": {"samples": []}, "samples": samples(3)})
    assert len(walk(path)[0]) == 3


@pytest.mark.parametrize(
    "value",
    [
        {"model": {"weight": np.zeros(4)}, "step": 3},
        {"samples": 128},
        {"config": {"samples": [1, 2]}, "step": 3},
        {"config": {"samples": [1, 2], "seed": 0}},
        [{"samples": [1, 2]}],
        "samples",
    ],
)
def test_other_saved_values_are_not_dumps(path, value):
    with pytest.raises(NotADump, match="samples"):
        walk(write_with_tensors(path, value))


def test_a_list_mistaken_for_the_samples_ends_in_a_refusal(path):
    write_torch(path, {"config": {"samples": [1, 2]}, "samples": samples(3)})
    with pytest.raises(Unreadable, match="cannot be told"):
        walk(path)


def test_a_checkpoint_is_dismissed_without_running_its_pickle(path):
    with pytest.raises(NotADump):
        walk(write_pickle(path, b"\x80\2}" + b"\xff" * 100))


def test_digests_depend_on_values_and_not_on_place_or_sharing(path):
    text, metadata = "é" * 5000, {"stop_reason": "env_done", "log": [{"a": 1}]}
    rows = [sample(n, prompt=text, metadata=metadata, tokens=[*range(300)]) for n in range(3)]
    copies = [pickle.loads(pickle.dumps(row)) for row in rows]
    assert digests(path, [sample(9), *copies])[1:] == digests(path, rows)


def test_digests_tell_samples_apart(path):
    variants = [
        {},
        {"reward": 1},
        {"reward": True},
        {"reward": 1.0},
        {"response": "other"},
        {"response": "a" * 600_000},
        {"response": "a" * 300_000 + "b" + "a" * 299_999},
        {"metadata": {"deep": [{"er": 1}]}},
        {"metadata": {"deep": [{"er": 2}]}},
        {"metadata": {"deep": [{"re": 2}]}},
        {"tokens": [1] * 100},
        {"tokens": [2] * 100},
        {"tokens": [1] * 5000},
        {"tokens": [1] * 5001},
        {"error": ValueError("a")},
        {"error": ValueError("b")},
    ]
    found = digests(path, [sample(0, **variant) for variant in variants])
    assert len(set(found)) == len(variants)
    assert all(0 <= digest < 1 << 64 for digest in found)


def test_a_change_to_shared_text_shows_in_the_digest_of_a_later_sample(path):
    records, directory = walk(write_pt(path, samples(4, prompt="first")))
    with TorchFile(write_pt(path, samples(4, prompt="other"))) as file:
        assert file.sample_at(records[3].offset, directory).digest != records[3].digest


@pytest.mark.parametrize("directory", [None, b"", b"x\x9cc\0\0\0\1\0\1"])
def test_a_wrong_offset_or_directory_is_refused(path, directory):
    records, right = walk(write_pt(path, samples(4)))
    with TorchFile(path) as file, pytest.raises(Unreadable, match=r"no sample starts|directory"):
        file.sample_at(records[1].offset + 1, right if directory is None else directory)


def test_the_fingerprint_follows_content_and_not_the_name(path):
    first, second = (pickle.dumps({"samples": samples(2, reason)}, 2) for reason in "ab")
    known = fingerprint(write_pickle(path, first, stem="0"))
    assert fingerprint(write_pickle(path, first, stem="0.tmp")) == known
    assert fingerprint(write_pickle(path, second, stem="0")) != known


def test_the_fingerprint_covers_tensors(path):
    assert len({fingerprint(write_with_tensors(path, np.array([n]))) for n in (1, 2)}) == 2


def test_arrays_are_stepped_over_unread(path, reads):
    rows = [sample(n, experts=np.full(4 * MEGABYTE, n, np.int8)) for n in range(4)]
    assert len(walk(write_pt(path, rows))[0]) == 4
    assert sum(reads) < 3 * MEGABYTE


def test_one_sample_is_read_without_the_rest(path, reads):
    # Each sample refers to the one before it: following all references would read every sample.
    labels = [f"label {n}" for n in range(501)]
    rows = [sample(n, old=labels[n], new=labels[n + 1], response=f"{n:20000}") for n in range(500)]
    records, directory = walk(write_pt(path, rows))
    reads.clear()
    with TorchFile(path) as file:
        assert materialise(file.sample_at(records[490].offset, directory).fields) == rows[490]
    assert sum(reads) < path.stat().st_size / 50
    assert len(directory) < 4 * len(rows)


def test_many_samples_of_one_open_file_look_up_what_they_share_once(path, reads):
    records, directory = walk(write_pt(path, samples(200)))
    with TorchFile(path) as file:
        reads.clear()
        for record in records[1:]:
            assert file.sample_at(record.offset, directory) == record
    assert len(reads) < 2 * len(records)


def test_progress_is_reported_all_through_a_long_text(path):
    beats = []
    write_pt(path, [sample(0, response="a" * 8 * MEGABYTE)])
    with TorchFile(path, progress=lambda: beats.append(None)) as file:
        next(file.samples())
    assert len(beats) >= 8


def test_memory_stays_flat_while_shared_values_still_resolve(path, monkeypatch):
    monkeypatch.setattr(memo, "KEPT_WEIGHT", MEGABYTE // 2)
    shared = {"task": ["shared by all"]}
    write_pt(path, [{"response": f"{n:4000}", "metadata": shared} for n in range(2500)])
    tracemalloc.start()
    try:
        with TorchFile(path) as file:
            matching = sum(record.fields["metadata"] == shared for record in file.samples())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert matching == 2500
    assert peak < path.stat().st_size / 4


@dataclasses.dataclass
class Sample:
    index: int
    reward: float
    metadata: object


@dataclasses.dataclass(slots=True)
class Details:
    stop_reason: str


def fixed_samples():
    """Every way in which a value enters the digest."""
    wrapped = collections.UserDict(stop_reason="timeout", log=collections.UserList([1, [2]]))
    loop = []
    loop.append([loop])
    return [
        sample(0, tokens=list(range(240, 2000)), loss_mask=[1] * 30, pieces=list("ab" * 200)),
        sample(1, response="é" * 5000, image=bytes(5000), experts=np.zeros((9, 900), np.int32)),
        sample(2, metadata=wrapped, error=ValueError("boom"), loop=loop, pair=(1.5, None)),
        sample(3, messages=[{"role": "user", "content": str(n)} for n in range(1200)]),
        argparse.Namespace(index=4, reward=0.5),
    ]


def test_digests_are_those_that_released_indexes_hold(path):
    assert digests(path, fixed_samples()) == [
        0x8CE3D3DBEE77CEDB,
        0xDAD24C53FA8FBAB2,
        0xAB360BB95E55F3DF,
        0xA9EADD04F5D6B059,
        0x7AFC28312EE72945,
    ]


def test_a_list_that_is_too_heavy_to_keep_has_the_digest_and_the_items_of_a_kept_one(
    path, monkeypatch
):
    top = [[(-n / 7, n + k, f"t{n}") for k in range(5)] for n in range(6000)]
    rows = [sample(0, top=top, late=top[5500][0][2]), *samples(15), sample(1, top=top)]
    kept = digests(path, rows)
    monkeypatch.setattr(limits, "SAMPLE_WEIGHT", 8 * MEGABYTE)
    with TorchFile(path) as file:
        records = list(file.samples())
        assert [record.digest for record in records] == kept
    with TorchFile(path) as file:
        last = file.sample_at(records[-1].offset, walk(path)[1])
        assert (last.digest, records[0].fields["late"]) == (kept[-1], "t5500")
        assert isinstance(last.fields["top"], LazyList)
        assert last.fields["top"].load() == top


def test_objects_that_stand_for_a_sample_or_its_metadata_become_dicts(path):
    nested = collections.UserDict(agent=collections.UserDict(steps=collections.UserList([1])))
    rows = [Sample(0, 0.5, Details("timeout")), Sample(1, 1.0, nested)] * 2
    assert [record.fields for record in walk(write_pt(path, rows))[0]] == [
        {"index": 0, "reward": 0.5, "metadata": {"stop_reason": "timeout"}},
        {"index": 1, "reward": 1.0, "metadata": {"agent": {"steps": [1]}}},
    ] * 2


def changed(array, position):
    copy = array.copy()
    copy[position] += 1
    return copy


@pytest.mark.parametrize(
    ("write", "convert", "size", "position"),
    [
        (write_with_tensors, np.asarray, 200_000, 123_456),
        (write_torch, np.asarray, 10, 5),
        (write_torch, np.asarray, 9000, 4567),
        (write_torch, np.asarray, 200_000, -1),
        (write_torch, np.ndarray.tolist, 200_000, 123_456),
    ],
    ids=["tensor", "small array", "array", "end of a large array", "list"],
)
def test_the_bulk_digest_follows_the_bulk_and_not_the_rest_of_the_file(
    path, write, convert, size, position
):
    def last(*arrays):
        rows = [sample(0, metadata={"bulk": [convert(array)]}) for array in arrays]
        record = walk(write(path, {"samples": rows}))[0][-1]
        return record.digest, record.bulk_digest

    array = np.arange(size) % 200
    digest, bulk_digest = last(array)
    assert last(array + 1, array) == (digest, bulk_digest)
    other = last(changed(array, position))
    assert (other[0], other[1] in (0, bulk_digest)) == (digest, False)
    assert 0 < bulk_digest < 1 << 32


def test_a_view_of_a_shared_storage_counts_by_its_own_items(path):
    def first(storage):
        rows = [{"t": Tensor(storage, 0, [4], [1]), "u": Tensor(storage, 0, [2], [2])}]
        return walk(write_with_tensors(path, {"samples": rows}))[0][0].bulk_digest

    assert first(np.arange(4)) == first(np.arange(8)) != first(changed(np.arange(8), 3))


def test_a_sample_without_bulk_has_no_bulk_digest(path):
    (record,), _ = walk(write_pt(path, [sample(0, tokens=[1] * 30, response="a" * 9000)]))
    assert (len(record), record.bulk_digest) == (4, 0)


@pytest.mark.parametrize("mask", [[1] * 900, [0] * 900, [0] * 900 + [1], [0.0] * 90 + [1.0]])
def test_a_lazy_mask_tells_whether_any_token_is_trained(path, mask):
    with TorchFile(write_pt(path, [sample(0, loss_mask=mask)])) as file:
        assert next(file.samples()).fields["loss_mask"].any() == any(mask)
