"""Files that are unfinished, damaged, changing, or no torch zip at all."""

import os
import pickle
import struct
import zipfile

import numpy as np
import pytest

from bench.materialise import materialise
from exporter.errors import DumpError, Incomplete, NotADump, Unreadable
from exporter.formats.torch import limits
from exporter.formats.torch.file import TorchFile
from tests.support.dumps import sample, samples, write, write_pt
from tests.support.tensors import Tensor, write_pickle, write_with_tensors

DUMP = pickle.dumps({"samples": samples(3)}, 2)
LEGACY = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.pt"


def read(path):
    with TorchFile(path) as file:
        return [materialise(record.fields) for record in file.samples()]


def test_every_prefix_of_a_file_is_incomplete(path):
    # The text holds the magic of the zip's end record, with room for one after it.
    write_pt(path, [sample(0, response="PK\5\6" + "x" * 30)])
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(Incomplete):
            TorchFile(path)


def test_a_file_of_zeros_is_still_to_be_filled(path):
    with pytest.raises(Incomplete):
        TorchFile(write(path, bytes(4096)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(LEGACY, "legacy format"), (DUMP, "plain pickle"), (b"version https://git-lfs", "not a zip")],
)
def test_other_formats_are_named(path, content, cause):
    with pytest.raises(Unreadable, match=cause):
        TorchFile(write(path, content))


@pytest.mark.parametrize("protocol", [0, 1])
def test_the_oldest_protocols_are_named(path, protocol):
    with pytest.raises(Unreadable, match="protocol 2 to 5"):
        TorchFile(write_pickle(path, pickle.dumps({"samples": []}, protocol)))


@pytest.mark.parametrize("names", [[], ["notes/readme.txt"]])
def test_another_zip_is_not_a_dump(path, names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, "text")
    with pytest.raises(NotADump, match=r"without data\.pkl"):
        TorchFile(path)


def test_a_missing_file_is_an_os_error(path):
    with pytest.raises(FileNotFoundError):
        TorchFile(path)


def test_a_compressed_entry_is_refused_unopened(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("dump/data.pkl", DUMP)
    with pytest.raises(Unreadable, match="compressed"):
        TorchFile(path)


def test_a_file_saved_without_checksums_reads_but_has_no_fingerprint(path):
    content = write_pickle(path, DUMP).read_bytes()
    write(path, content.replace(content[14:18], bytes(4)))
    with TorchFile(path) as file:
        assert (file.fingerprint, len(list(file.samples()))) == (None, 3)


def test_damage_that_hides_the_samples_is_not_taken_for_another_kind_of_file(path):
    write(path, write_pickle(path, DUMP).read_bytes().replace(b"samples", b"sampleX"))
    with pytest.raises(Unreadable, match="checksum"):
        read(path)


def test_entries_beyond_4_gib_are_found(path):
    with path.open("wb") as stream:
        stream.write(b"PK\3\4")
        stream.seek(5 << 30)  # A hole, which takes no room.
        with zipfile.ZipFile(stream, "w") as archive:
            archive.comment = b"a comment"
            archive.writestr("dump/data.pkl", DUMP)
    assert read(path) == samples(3)


def test_a_pickle_of_over_4_gib_is_walked_and_its_last_sample_found(path):
    hole = 5 << 30
    before = b"\x80\4}\x8c\7samples](}\x8c\1a\x8e" + struct.pack("<Q", hole)
    after = b"s}\x8c\1aK\7ses."
    size, name = len(before) + hole + len(after), b"d/data.pkl"
    local = struct.pack("<4s22xHH", b"PK\3\4", len(name), 0) + name
    extra = struct.pack("<HHQQ", 1, 16, size, size)
    sizes = b"\xff" * 8 + struct.pack("<HH14x", len(name), len(extra))
    member = b"PK\1\2" + bytes(16) + sizes + name + extra
    end = struct.pack("<4sQ28xQQ", b"PK\6\6", 44, len(member), len(local) + size)
    end += struct.pack("<4s4xQ4x", b"PK\6\7", len(local) + size + len(member))
    with path.open("wb") as stream:
        stream.write(local + before)
        stream.seek(hole, os.SEEK_CUR)
        stream.write(after + member + end + b"PK\5\6" + b"\xff" * 16 + bytes(2))
    with TorchFile(path) as file:
        first, last = file.samples()
        assert file.sample_at(last.offset, file.directory).fields == {"a": 7}
        with pytest.raises(Unreadable, match="over the limit"):
            first.fields["a"].load()


def test_an_oversized_zip_directory_is_refused(path, monkeypatch):
    monkeypatch.setattr(limits, "ZIP_DIRECTORY_BYTES", 20)
    with pytest.raises(Unreadable, match="zip directory is over"):
        TorchFile(write_pickle(path, DUMP))


def test_a_tensor_that_reaches_beyond_its_storage_is_refused(path):
    with TorchFile(write_with_tensors(path, Tensor(np.arange(4), 2, [3], [1]))) as file:
        tensor = file.load()
        with pytest.raises(Unreadable, match="data/0 ends"):
            tensor.load()


def large_rows(filler):
    return [sample(index, response=f"{index:{filler}>50000}") for index in range(60)]


def test_truncation_during_the_walk_is_incomplete(path):
    with TorchFile(write_pt(path, large_rows("a"))) as file:
        records = file.samples()
        first = next(records)
        os.truncate(path, 100)
        with pytest.raises(Incomplete, match="shrank"):
            list(records)
        with pytest.raises(Incomplete, match="shrank"):
            first.fields["response"].load()


@pytest.mark.parametrize("rewrite", [large_rows("b"), [sample(0, response="a" * 4_000_000)]])
def test_a_rewrite_during_the_walk_is_incomplete_and_no_mixture(path, rewrite):
    os.utime(write_pt(path, large_rows("a")), (0, 0))
    with TorchFile(path) as file:
        records = file.samples()
        next(records)
        write_pt(path, rewrite)
        with pytest.raises(Incomplete, match="changed"):
            list(records)


def test_reads_that_come_back_in_parts_are_completed(path, monkeypatch):
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, offset: pread(fd, min(size, 7), offset))
    assert read(write_pickle(path, DUMP)) == samples(3)


def test_no_damaged_byte_raises_anything_but_a_dump_error(path):
    row = {"tokens": list(range(240, 270)), "score": np.float32(1), "tensor": np.arange(2)}
    content = write_with_tensors(path, {"samples": [row, dict(row)]}).read_bytes()
    refused = 0
    with path.open("r+b", buffering=0) as stream:
        for offset, byte in enumerate(content):
            for damaged in (byte ^ 1, 0xFF):
                os.pwrite(stream.fileno(), bytes([damaged]), offset)
                try:
                    read(path)
                except DumpError:
                    refused += 1
            os.pwrite(stream.fileno(), bytes([byte]), offset)
    assert refused > len(content) / 2
