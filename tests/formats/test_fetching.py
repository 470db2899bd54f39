"""Many samples of a file are fetched, or searched for a text, alike in every format."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.errors import Gone
from exporter.formats.registry import format_of, plain_name
from exporter.trainers.custom import CustomLayout
from tests.support.dumps import lines, sample, samples, write, write_pt
from tests.support.formats import WRITERS, followed

ODD = 'Trace\nback "问题" é 😀 a/b <c> \\d'
ROWS = [
    sample(n, response=f"{'y' * 5000 * (n == 21)}answer {ODD * (n % 7 == 0)}") for n in range(30)
]


@pytest.fixture(params=WRITERS)
def follower(request, tmp_path):
    save = WRITERS[request.param]
    follower = followed(save(tmp_path / f"0{request.param}", ROWS))
    follower.save = lambda rows: save(follower.path, rows)
    return follower


def test_samples_come_in_the_order_of_the_file_with_the_position_asked(follower):
    fetched = follower.fetch([29, 0, 13, 13])
    assert list(fetched.items()) == [(1, ROWS[0]), (2, ROWS[13]), (3, ROWS[13]), (0, ROWS[29])]
    assert follower.fetch([]) == {}


@pytest.mark.parametrize("text", [ODD, "e\nb", '"', "问", "😀", "a/b", "\\d"])
def test_a_text_is_found_however_it_is_stored(follower, text):
    found = follower.find(text)
    assert list(found) == [0, 7, 14, 21, 28]
    assert all(text in excerpt and len(excerpt) < 200 for excerpt in found.values())


def test_only_decoded_strings_and_keys_match(follower):
    assert [follower.find(text) for text in ("trace", "u95ee", "nback", '": "')] == [{}] * 4
    assert len(follower.find("rollout_turns")) == 30


def test_a_rewritten_file_is_named_even_if_nothing_matches(follower):
    follower.save(samples(30, "timeout"))
    found = follower.find("问")
    assert list(found) == list(range(30))
    assert all("has changed" in str(gone) for gone in found.values())


def test_a_deleted_file_is_named(follower):
    follower.path.unlink()
    assert {str(gone) for gone in follower.fetch().values()} == {
        f"the text is gone: {follower.path} has been deleted"
    }


def test_a_cut_file_keeps_the_samples_that_are_left(tmp_path):
    follower = followed(write(tmp_path / "0.jsonl", lines(ROWS)))
    write(follower.path, lines(ROWS[:8]))
    found = follower.find("问")
    assert [at for at, hit in found.items() if not isinstance(hit, Gone)] == [0, 7]
    assert len(found) == 24


SPELLINGS = [
    lambda text: json.dumps(text),
    lambda text: json.dumps(text, ensure_ascii=False).replace("\u2028", "\\u2028"),
    lambda text: (
        json.dumps(text)
        .replace("/", "\\/")
        .replace("\\u00e9", "\\u00E9")
        .replace("\\u95ee", "\\u95EE")
        .replace("\\ud83d\\ude00", "\\uD83D\\uDE00")
    ),
    lambda text: (
        json.dumps(text, ensure_ascii=False).replace("<", "\\u003c").replace("😀", "\\ud83d\\ude00")
    ),
]
TEXTS = st.text('ab \n"\\/<é问😀\u2028\x7f', max_size=8)


@given(st.lists(st.tuples(TEXTS, st.sampled_from(SPELLINGS)), min_size=1), TEXTS.filter(bool))
def test_the_search_of_the_bytes_misses_nothing(tmp_path_factory, stored, text):
    rows = "".join(f'{{"stop_reason": 1, "r": {spell(value)}}}\n' for value, spell in stored)
    follower = followed(write(tmp_path_factory.mktemp("find") / "0.jsonl", rows.encode()))
    expected = [at for at, (value, _) in enumerate(stored) if text in value or text == "a"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("exporter.formats.jsonl.FETCHED_AT_ONCE", 100)
        assert set(follower.find(text)) >= set(expected)


def test_only_the_leaf_that_has_the_text_is_found(tmp_path):
    def trace(text):
        nodes = [{"message": {"role": "assistant", "content": text}, "sampled": True}]
        return {"nodes": nodes, "rewards": {"r": 1}, "ok": True, "stop_condition": "done"}

    path = tmp_path / "rollouts/step_1/train/all/traces.jsonl"
    write(path, lines([{"id": "e", "ok": True, "traces": [trace("one"), trace("two")]}] * 2))
    assert followed(path).find("two") == {1: "two", 3: "two"}


def test_a_change_to_the_bulk_alone_is_noticed_if_the_index_has_its_digest(tmp_path):
    follower = followed(write_pt(tmp_path / "0.pt", [sample(0, tokens=[1] * 5000)]))
    write_pt(follower.path, [sample(0, tokens=[1] * 4999 + [2])])
    assert isinstance(follower.fetch()[0], Gone)
    follower.table.numbers["bulk_digest"] = 0
    assert follower.fetch()[0]["index"] == 0


def test_a_sample_that_contains_itself_is_searched_once(tmp_path):
    row = sample(0)
    row["metadata"]["loop"] = [row["metadata"], ("needle",)]
    follower = followed(write_pt(tmp_path / "0.pt", [row]))
    assert (follower.find("needle"), follower.find("absent")) == ({0: "needle"}, {})


def test_samples_of_a_described_layout_reach_a_worker(tmp_path):
    layout = CustomLayout(name="own", path="{run}/{step}.log", response="out")
    follower = followed(write(tmp_path / "3.log", lines([{"out": "x"}])), layouts=(layout,))
    leaves = pickle.loads(pickle.dumps(follower.leaves()))
    assert (leaves.layout.response, list(leaves.fetch(print))) == (("out",), [(0, {"out": "x"})])


@pytest.mark.parametrize(
    ("name", "plain", "kind"),
    [
        ("1.JSONL.GZ", "1.JSONL", "jsonl"),
        ("1.jsonl.zst", "1.jsonl", "jsonl"),
        ("log.jsonl.1.gz", "log.jsonl.1", "jsonl"),
        ("e.json.zstd", "e.json", "json"),
        ("a.pt/log", "a.pt/log", "jsonl"),
        ("1.PTH", "1.PTH", "torch"),
        ("1.pt.gz", "1.pt.gz", "jsonl"),
    ],
)
def test_a_name_gives_the_format_and_the_plain_name(name, plain, kind):
    assert (plain_name(name), format_of(name).name) == (plain, kind)
