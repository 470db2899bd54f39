"""`.json` files: one document, or lines."""

import json

import pytest

from bench.zstd_chunks import seekable_zstd
from exporter.errors import Incomplete, Unreadable
from exporter.trainers.custom import CustomLayout
from tests.support.dumps import append, lines, sample, samples, write
from tests.support.formats import Follower, document, followed

ROW = sample(3, response="é" * 20_000, kl=float("inf"))
TEXT = document(ROW)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("0.json", TEXT),
        ("0.json", json.dumps(ROW).encode()),
        ("0.JSON", b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n") + b"\r\n"),
        ("0.json.zst", seekable_zstd(TEXT)),
    ],
    ids=["indented", "one line", "from Windows", "compressed"],
)
def test_a_document_is_one_row(tmp_path, name, content):
    assert followed(write(tmp_path / name, content)).fetch() == {0: ROW}


def test_documents_of_a_described_layout_add_up_to_a_step(rig):
    for index in range(5):
        write(rig.run / "7" / f"episode-{index}.json", document(sample(index)))
    rig.start(layouts=(CustomLayout(name="own", path="{run}/{step}/episode-*.json"),))
    assert (rig.settle().column("samples"), rig.counters()) == ({7: 5}, {"env_done": 5})
    assert rig.rows("sample", step=7, sample_index=4)[0]["response"] == "answer 4"


def test_a_document_cut_anywhere_is_incomplete(tmp_path):
    text = document(sample(0))
    for size in range(len(text)):
        with pytest.raises(Incomplete):
            followed(write(tmp_path / "0.json", text[:size]))


def test_a_damaged_document_names_the_line(tmp_path):
    with pytest.raises(Unreadable, match=r"the document is not JSON: .* at line 5, column 3"):
        followed(write(tmp_path / "0.json", TEXT.replace(b'"completed",', b'"completed"')))


def test_several_documents_get_a_command_that_converts_them(tmp_path):
    with pytest.raises(Unreadable, match="indented JSON, not one object per line"):
        followed(write(tmp_path / "0.json", document(sample(0)) * 2))


def test_a_document_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("exporter.formats.whole.LONGEST_ROW", 100_000)
    with pytest.raises(Unreadable, match="the document is longer than"):
        followed(write(tmp_path / "0.json", TEXT))


def test_lines_in_a_json_file_can_grow(tmp_path):
    follower = Follower(write(tmp_path / "0.json", lines(samples(2))))
    assert follower.read() == [0, 1]
    append(follower.path, lines([sample(2)]))
    assert (follower.read(), follower.from_start) == ([2], False)
