"""zstd, with a seek table and without."""

import pytest
import zstandard

from bench.zstd_chunks import seekable_zstd
from exporter.errors import Incomplete, Unreadable
from tests.support.dumps import append, lines, samples, write
from tests.support.formats import followed

TEXT = lines(samples(300))
SEALED = seekable_zstd(TEXT, 1000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.jsonl.zst"


@pytest.mark.parametrize(
    "packed",
    [
        SEALED,
        seekable_zstd(TEXT, 1000, checksums=True),
        zstandard.compress(TEXT),
        zstandard.compress(TEXT[:99]) + zstandard.compress(TEXT[99:]),
        seekable_zstd(TEXT[:5000], 1000) + seekable_zstd(TEXT[5000:], 1000),
    ],
    ids=["seek table", "table with checksums", "one frame", "two frames", "two files joined"],
)
def test_it_has_the_offsets_and_digests_of_the_plain_file(path, packed):
    plain = followed(write(path.with_suffix(""), TEXT))
    follower = followed(write(path, packed))
    assert follower.table.numbers.tobytes() == plain.table.numbers.tobytes()
    assert follower.fetch([299, 7]) == {0: samples(300)[299], 1: samples(300)[7]}


def test_a_sealed_chunk_goes_on_from_the_bookmark_of_the_plain_one(path):
    follower = followed(write(path.with_suffix(""), lines(samples(298))))
    follower.path = write(path, SEALED)
    assert (follower.read(), follower.from_start) == ([298, 299], False)


def test_sealing_counts_nothing_twice(rig):
    plain = write(rig.run / "0.jsonl", TEXT)
    rig.settle()
    write(rig.run / "0.jsonl.zst", SEALED)
    rig.settle()
    plain.unlink()
    assert (rig.settle().counters(), rig.column("revision")) == ({"env_done": 300}, {0: 1})
    assert rig.rows("sample", step=0, sample_index=299)[0]["response"] == "answer 299"


def test_a_late_sample_is_opened_without_the_frames_before_it(path):
    follower = followed(write(path, SEALED))
    half = len(SEALED) // 2
    write(path, bytes(half) + SEALED[half:])
    assert follower.fetch([299]) == {0: samples(300)[299]}


def test_an_appended_frame_is_growth(path):
    follower = followed(write(path, zstandard.compress(lines(samples(2)))))
    append(path, zstandard.compress(lines(samples(3)[2:])))
    assert (follower.read(), follower.from_start) == ([2], False)


@pytest.mark.parametrize(
    ("packed", "error", "message"),
    [
        (zstandard.compress(TEXT)[:-9], Incomplete, "cut off"),
        (SEALED[:-3], Incomplete, "cut off"),
        (SEALED[:900] + b"\xff" * 9 + SEALED[909:], Unreadable, "damaged zstd data"),
        (SEALED[:-13] + b"\1\0\0\0" + SEALED[-9:], Unreadable, "seek table does not match"),
        (TEXT, Unreadable, "damaged zstd data"),
        (zstandard.FRAME_HEADER + b"\0\xa0" + bytes(9), Unreadable, "window is larger than 128"),
    ],
    ids=["cut frame", "cut table", "damaged", "wrong table", "not compressed", "huge window"],
)
def test_a_file_that_is_not_sound_says_why(path, packed, error, message):
    with pytest.raises(error, match=message):
        followed(write(path, packed))


@pytest.mark.parametrize("pack", [zstandard.compress, seekable_zstd])
def test_a_file_that_expands_beyond_the_limit_is_refused(path, monkeypatch, pack):
    monkeypatch.setattr("exporter.formats.format.FREE_EXPANSION", 1 << 20)
    with pytest.raises(Unreadable, match="expands to more than 2,000 times its size"):
        followed(write(path, pack(lines(samples(1)) + b" " * (8 << 20))))


def test_zstd_data_under_a_plain_name_is_named(path):
    with pytest.raises(Unreadable, match=r"add \.zst to its name"):
        followed(write(path.with_suffix(""), SEALED))
