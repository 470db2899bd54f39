"""Files as people and their tools save them."""

import gzip
import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.formats import lines as line_reader
from exporter.formats.lines import LineReader, open_lines
from exporter.storage import open_file
from tests.support.dumps import append, lines, sample, write
from tests.support.tools import require

ROWS = [sample(n, "é\u2028" + "ab"[n % 2], turns=n, response=f"x\u2028\x85{n}") for n in range(6)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


def retyped(kind):
    numbers = ("index", "group_index", "reward", "response_length")
    return lines(
        row
        | {key: kind(row[key]) for key in numbers}
        | {"metadata": row["metadata"] | {"rollout_turns": kind(n)}}
        for n, row in enumerate(ROWS)
    )


FORMS = {
    "byte-order mark": ("0.jsonl", b"\xef\xbb\xbf" + CLEAN),
    "two files joined, each with its mark": ("0.jsonl", CLEAN.replace(b"\n{", b"\n\xef\xbb\xbf{")),
    "CRLF": ("0.jsonl", CLEAN.replace(b"\n", b"\r\n")),
    "blank lines": ("0.jsonl", b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n")),
    "no final newline": ("0.jsonl", CLEAN[:-1]),
    "numbers as strings": ("0.jsonl", retyped(str)),
    "numbers as floats": ("0.jsonl", retyped(float)),
    "null metadata": ("0.jsonl", lines(row | row["metadata"] | {"metadata": None} for row in ROWS)),
    "NaN elsewhere": ("0.jsonl", lines(row | {"kl": [float("nan"), float("inf")]} for row in ROWS)),
    "upper case": ("STEP_000.JSONL", CLEAN.replace(b"completed", b"COMPLETED")),
    "gzip": ("0.jsonl.gz", gzip.compress(CLEAN)),
    "gzip of two members": ("0.JSONL.GZ", gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:])),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_reads_like_the_clean_file(rig, caplog, form):
    name, content = FORMS[form]
    write(rig.run / "0.jsonl", CLEAN)
    write(rig.dumps / "ü & 试 验" / name, content)
    rig.settle()

    def shown(run):
        rows = rig.rows("steps", run=run) + rig.rows("samples", run=run, step=0)
        return [row | {"url": None, "dumped_at": None, "id": None} for row in rows]

    assert shown("ü & 试 验") == shown("run")
    texts = [
        rig.rows("sample", run="ü & 试 验", step=0, sample_index=n)[0]["response"] for n in range(6)
    ]
    assert (texts, caplog.text) == ([row["response"] for row in ROWS], "")


@pytest.mark.parametrize(
    ("name", "content", "called", "tool"),
    [
        ("0.jsonl", CLEAN.decode().encode("utf-16"), "UTF-16", "iconv"),
        ("0.jsonl", CLEAN.decode().encode("utf-16-be"), "UTF-16", "iconv"),
        ("log.jsonl", CLEAN.decode().encode("utf-16-le"), "UTF-16", "iconv"),
        ("0.jsonl", CLEAN.replace(b"\n", b"\r"), "objects with no line feed", "jq"),
        (
            "0.jsonl",
            "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
            "indented JSON",
            "jq",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_form_is_named_with_a_command_that_converts_it(
    rig, caplog, name, content, called, tool
):
    require(tool)
    write(rig.dumps / "it's here" / name, content)
    assert rig.settle().metric("rollout_exporter_unreadable_files") == 1
    (message,) = caplog.messages
    assert f"not read: {called}" in message
    write(
        rig.run / "0.jsonl",
        subprocess.check_output(message.partition("convert it with: ")[2], shell=True),
    )
    assert rig.settle().column("samples") == {0: 6}


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("piece", ["a b", "问题", "问 题\n", '\\ "', "😀 "])
def test_the_preview_of_a_long_response(rig, piece, ensure_ascii):
    rows = [sample(n, response="x" * n + piece * 2000) for n in range(12)]
    rows[5]["response"] = [{"role": "assistant", "content": "short"}]
    text = "".join(json.dumps(row, ensure_ascii=ensure_ascii) + "\n" for row in rows)
    write(rig.run / "0.jsonl", text.encode())
    previews = [row["preview"] for row in rig.scan().rows("samples", step=0)]
    assert previews.pop(5) == rows.pop(5)["response"][0]["content"]
    for preview, row in zip(previews, rows, strict=True):
        assert preview == row["response"][:120]


def test_damaged_gzip_data_is_unreadable(rig, caplog):
    packed = gzip.compress(CLEAN)
    write(rig.run / "0.jsonl.gz", packed[:30] + bytes(20) + packed[50:])
    assert (rig.settle().metric("rollout_exporter_unreadable_files"), rig.runs()) == (1, [])
    assert "damaged gzip data" in caplog.text


def test_a_line_beyond_the_limit_is_stepped_over(rig, caplog, monkeypatch):
    monkeypatch.setattr(line_reader, "LONGEST_ROW", 2 << 20)
    long = lines([sample(9, response="x" * (5 << 20))])
    path = write(rig.run / "0.jsonl", CLEAN + long[: 3 << 20])
    assert rig.settle().metric("rollout_exporter_bad_rows_total") == 0
    append(path, long[3 << 20 :] + lines([sample(10)]))
    assert rig.settle().rows("sample", step=0, sample_index=10)[0]["response"] == "answer 10"
    assert (rig.column("samples"), rig.column("revision")) == ({0: 7}, {0: 1})
    assert "skipped line 7: longer than" in caplog.text


@given(st.lists(st.binary(max_size=40).map(lambda b: b.replace(b"\0", b"\n")), max_size=8))
def test_resuming_after_any_appends_gives_each_line_once(tmp_path_factory, pieces):
    path, cursor, seen = tmp_path_factory.mktemp("lines") / "0.jsonl", line_reader.Cursor(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_reader, "BLOCK", 4)
        patch.setattr("exporter.formats.checksums.BLOCK", 4)
        patch.setattr(line_reader, "READ_SIZE", 7)
        for piece in (*pieces, b"\n"):
            append(path, piece)
            with open_lines(open_file(path)) as stream:
                reader = LineReader(stream, lambda: None)
                assert reader.resume(cursor)
                for batch in reader.batches(lambda line: False):
                    assert (batch.offset, batch.first_number) == (
                        len(b"".join(seen)),
                        len(seen) + 1,
                    )
                    seen += batch.lines
                cursor = reader.cursor
        content = path.read_bytes()
        assert seen == [line + b"\n" for line in content.split(b"\n")[:-1]]
        middle = len(content) // 2
        path.write_bytes(content[:middle] + b"\0" + content[middle + 1 :])
        with open_lines(open_file(path)) as stream:
            assert not LineReader(stream, lambda: None).resume(cursor)
