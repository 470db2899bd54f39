"""gzip that is open, appended to, cut off or damaged."""

import gzip
import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.errors import Incomplete, Unreadable
from exporter.formats.lines import open_lines
from exporter.storage import open_file
from tests.support.dumps import append, lines, sample, samples, write
from tests.support.formats import Follower, followed


def noisy(indices):
    chance = random.Random(str(indices))
    return lines(sample(n, response=chance.randbytes(500).hex()) for n in indices)


def flushed(*texts, close=False):
    packer = zlib.compressobj(wbits=31)
    data = b"".join(packer.compress(text) + packer.flush(zlib.Z_SYNC_FLUSH) for text in texts)
    return data + (packer.flush() if close else b"")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.jsonl.gz"


@pytest.fixture
def inflated(monkeypatch):
    """The size of each piece of text that is decompressed."""
    sizes, crc32 = [], zlib.crc32
    monkeypatch.setattr(
        zlib, "crc32", lambda text, crc=0: sizes.append(len(text)) or crc32(text, crc)
    )
    return sizes


def test_a_flushed_file_that_is_still_open_gives_its_rows_so_far(rig):
    rig.run.mkdir()
    with gzip.open(rig.run / "0.jsonl.gz", "wb") as file:
        for count in (4, 8):
            file.write(lines(samples(count)[-4:]))
            file.flush()
            assert rig.scan().column("samples") == {0: count}
            assert rig.rows("sample", step=0, sample_index=3)[0]["response"] == "answer 3"
    assert rig.settle().counters() == {"env_done": 8}


@pytest.mark.parametrize("at", [-6, -30, -3000])
def test_nothing_of_a_file_with_a_flipped_bit_is_counted(rig, caplog, monkeypatch, at):
    monkeypatch.setattr("exporter.ingest.dump.SLICE_ROWS", 1)
    monkeypatch.setattr("exporter.formats.lines.READ_SIZE", 10_000)
    monkeypatch.setattr("exporter.formats.gzip.MOST_HELD_BACK", 10_000)
    packed = bytearray(gzip.compress(noisy(range(1000))))
    packed[at] ^= 4
    write(rig.run / "0.jsonl.gz", packed)
    write(rig.run / "1.jsonl", lines(samples(2)))
    assert (rig.settle().counters(), rig.column("samples")) == ({"env_done": 2}, {1: 2})
    assert "0.jsonl.gz: not read: damaged gzip data" in caplog.text
    packed[at] ^= 4
    write(rig.run / "0.jsonl.gz", packed)
    assert rig.settle().counters() == {"env_done": 1002}


def test_looking_at_the_first_rows_decompresses_nothing_twice(path, inflated):
    write(path, gzip.compress(text := noisy(range(1000))))
    inflated.clear()
    followed(path)
    assert sum(inflated) == len(text)


def test_a_new_member_costs_only_its_own_text(path, inflated):
    follower = followed(write(path, gzip.compress(noisy(range(1000)))))
    for start in (1000, 1002):
        append(path, gzip.compress(text := noisy(range(start, start + 2))))
        inflated.clear()
        assert (follower.read(), sum(inflated)) == ([start, start + 1], len(text))
    assert follower.fetch([1003])[0]["index"] == 1003


def test_a_flush_costs_only_its_own_text_and_the_checksum_still_holds(path, inflated):
    follower = Follower(path)
    with gzip.open(path, "wb") as file:
        for indices in (range(1000), range(1000, 1002), range(1002, 1004)):
            file.write(text := noisy(indices))
            file.flush()
            inflated.clear()
            assert follower.read() == list(indices)
            assert follower.from_start or sum(inflated) == len(text)
    closed = path.read_bytes()
    write(path, closed[:-8] + bytes(4) + closed[-4:])
    with pytest.raises(Unreadable, match="checksum"):
        follower.read()
    write(path, closed)
    assert (follower.read(), follower.from_start, follower.last.torn) == ([], False, False)


def test_text_after_the_last_flush_waits_for_the_next(path):
    whole = flushed(noisy(range(3)), noisy(range(3, 90)))
    follower = Follower(write(path, whole[:-2000]))
    assert (follower.read(), follower.last.torn) == ([0, 1, 2], True)
    write(path, whole)
    assert (follower.read(), follower.last.torn) == (list(range(3, 90)), False)


def test_too_much_text_after_the_last_flush_is_incomplete(path, monkeypatch):
    monkeypatch.setattr("exporter.formats.gzip.MOST_HELD_BACK", 1000)
    with pytest.raises(Incomplete, match="cut off"):
        followed(write(path, flushed(noisy(range(3)), noisy(range(3, 90)))[:-2000]))


def test_a_writer_that_was_killed_may_append_a_new_member(path):
    first, second = flushed(noisy(range(2))), flushed(noisy(range(2, 4)), noisy([4]))
    follower = followed(write(path, first))
    append(path, second)
    assert follower.read() == [2, 3, 4]
    assert Follower(path).read() == [0, 1, 2, 3, 4]


def test_a_file_that_is_written_anew_is_read_from_the_start(path):
    follower = followed(write(path, flushed(noisy(range(3)))))
    write(path, flushed(noisy(range(5, 8)), noisy(range(8, 10))))
    assert (follower.read(), follower.from_start) == ([5, 6, 7, 8, 9], True)


def test_the_bytes_of_a_flush_inside_the_data_are_no_flush(path):
    text = b"a\0\0\xff\xff\x1f\x8b\x08b\n" * 9
    packed = gzip.compress(text, compresslevel=0)
    with open_lines(open_file(write(path, packed + bytes(512)))) as stream:
        assert stream.read() == text


TEXTS = lines(samples(3)), lines(samples(6)[3:])
CLOSED = {
    "one member": gzip.compress(b"".join(TEXTS), mtime=0),
    "two members": b"".join(gzip.compress(text, mtime=0) for text in TEXTS),
    "flushed": flushed(*TEXTS, close=True),
}


def text_of(path, data):
    with open_lines(open_file(write(path, data))) as stream:
        return stream.read(), stream.raw.torn


@pytest.mark.parametrize("kind", CLOSED)
def test_no_flipped_bit_gives_wrong_text_or_passes_for_a_sound_file(path, kind):
    packed, outcomes = CLOSED[kind], []
    for bit in range(8 * len(packed)):
        damaged = bytearray(packed)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            text, torn = text_of(path, damaged)
            assert text == b"".join(TEXTS) or (torn and text == TEXTS[0]), bit
            outcomes.append("cut off" if torn else "harmless")
        except Incomplete:
            outcomes.append("cut off")
        except Unreadable:
            outcomes.append("damaged")
    # Only a flag that makes the rest of the file part of a header cannot be told from a cut.
    assert outcomes.count("cut off") <= 4, outcomes.count("cut off")


@pytest.mark.parametrize("kind", CLOSED)
def test_a_file_cut_anywhere_gives_only_whole_pieces(path, kind):
    texts = set()
    for size in range(1, len(CLOSED[kind])):
        try:
            texts.add(text_of(path, CLOSED[kind][:size])[0])
        except Incomplete:
            texts.add(b"")
    assert {b""} <= texts <= {b"", TEXTS[0], b"".join(TEXTS)}


@given(st.lists(st.tuples(st.integers(1, 700), st.sampled_from(["flush", "close", "wait"]))))
def test_any_series_of_writes_gives_each_row_once(tmp_path_factory, writes):
    path = write(
        tmp_path_factory.mktemp("gz") / "0.jsonl.gz", flushed(lines(samples(1)), close=True)
    )
    follower, rest, packer = followed(path), lines(samples(40)[1:]), zlib.compressobj(wbits=31)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("exporter.formats.gzip.READ_SIZE", 61)
        for size, then in [*writes[:10], (len(rest), "close")]:
            append(path, packer.compress(rest[:size]))
            rest = rest[size:]
            if then != "wait":
                append(path, packer.flush(zlib.Z_FINISH if then == "close" else zlib.Z_SYNC_FLUSH))
                packer = zlib.compressobj(wbits=31) if then == "close" else packer
            follower.read()
            assert (follower.from_start, follower.bad_rows) == (False, [])
    assert follower.table.numbers["index"].tolist() == list(range(40))
    assert list(follower.fetch().values()) == samples(40)
