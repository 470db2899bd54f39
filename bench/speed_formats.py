"""What each file format costs: to follow, to open a sample in, to search, and in memory."""

import gzip
import random
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from bench.harness import Result, Served, against, duration, seconds, side_by_side
from bench.jsonl_dumps import long_row, short_row, write_rows
from bench.zstd_chunks import seekable_zstd
from exporter.ingest.dump import read_dump
from exporter.ledger.batch import Job
from exporter.signals.extract import ReadingSettings
from exporter.signals.table import SampleTable
from exporter.trainers.plain import PLAIN
from exporter.transcripts.leaf import Leaves
from exporter.transcripts.matching import Wanted, values_in

LONG_ROWS = 8192
APPENDED = 64


def gzip_append(folder: Path) -> Iterator[Result]:
    lines = _long_rows(folder).read_bytes().splitlines(keepends=True)
    for work, is_flush in (("a new member", False), ("a flush of the open stream", True)):
        path = folder / f"{int(is_flush)}.jsonl.gz"
        log = _GzipLog(path, is_flush)
        whole = log.append_and_read(lines)
        (append,) = side_by_side(partial(log.append_and_read, lines[:APPENDED]))
        log.file.close()
        share = APPENDED / len(lines)
        yield Result(
            f"{APPENDED} rows appended to a .gz of {len(lines):,} rows of 18 KB, by {work}",
            f"1/{whole / append:.0f} of reading the whole file {against(append, whole)}",
            f"1/{1 / share / 4:.0f}",
            append / whole <= 4 * share,
        )


class _GzipLog:
    """A writer, and a reader that follows it."""

    def __init__(self, path: Path, stays_open: bool) -> None:
        self.file = gzip.GzipFile(path, "wb", compresslevel=1)
        self._job, self._stays_open = Job(str(path), ReadingSettings()), stays_open

    def append_and_read(self, lines: list[bytes]) -> float:
        if self.file.closed:
            self.file = gzip.GzipFile(self._job.path, "ab", compresslevel=1)
        self.file.writelines(lines)
        (self.file.flush if self._stays_open else self.file.close)()
        return seconds(partial(self._read, len(lines)))

    def _read(self, expected: int) -> None:
        batches = list(read_dump(self._job))
        assert sum(len(batch.table) for batch in batches) == expected
        self._job = replace(self._job, origin=batches[-1].origin, bookmark=batches[-1].bookmark)


def zstd_sample(folder: Path) -> Iterator[Result]:
    plain = _long_rows(folder)
    text, last = plain.read_bytes(), _leaves(plain).numbers[-1:]

    def fetch(path: Path) -> None:
        ((_, row),) = Leaves(str(path), PLAIN, b"", last).fetch(lambda: None)
        assert isinstance(row, dict)

    sealed, single = folder / "sealed.zst", folder / "single.zst"
    sealed.write_bytes(seekable_zstd(text))
    single.write_bytes(seekable_zstd(text, len(text)))
    ours, whole = side_by_side(*(partial(seconds, partial(fetch, p)) for p in (sealed, single)))
    yield Result(
        f"the last sample of {len(text) / 1e6:.0f} MB in zstd frames of 4 MiB",
        f"1/{whole / ours:.0f} of the same in one frame {against(ours, whole)}",
        "1/10",
        whole / ours >= 10,
    )


def find_text(folder: Path) -> Iterator[Result]:
    chance = random.Random(0)
    short = write_rows(folder / "1.jsonl", (short_row(chance, n) for n in range(200_000)))
    for rows, path in (("18 KB", _long_rows(folder)), ("200-byte", short)):
        with path.open("a") as file:
            file.write('{"sample_index": -1, "response": "CUDA error: \\"\\u663e\\u5b58\\""}\n')
        leaves = _leaves(path)
        for text, stored in (("CUDA error", "CUDA error"), ('"显存"', '\\"\\u663e\\u5b58\\"')):
            grep = partial(subprocess.check_output, ["grep", "-F", stored, path])
            ours, theirs = side_by_side(
                partial(seconds, partial(_find, leaves, text)), partial(seconds, grep)
            )
            yield Result(
                f"finding {text} in JSONL, {rows} rows, {path.stat().st_size / 1e6:.0f} MB",
                f"{ours / theirs:.1f}x the time of grep -F {against(ours, theirs)}",
                "5x",
                ours / theirs <= 5,
            )


def small_file(folder: Path) -> Iterator[Result]:
    chance, settings = random.Random(0), ReadingSettings()
    paths = [
        write_rows(folder / f"{step}.jsonl", (short_row(chance, n) for n in range(64)))
        for step in range(200)
    ]
    (total,) = side_by_side(
        partial(seconds, lambda: [list(read_dump(Job(str(path), settings))) for path in paths])
    )
    each = total / len(paths)
    yield Result(
        "a JSONL file of 64 short rows, read into a table", duration(each), "1 ms", each < 1e-3
    )


def parquet_memory(folder: Path) -> Iterator[Result]:
    chance, peaks = random.Random(0), []
    for count in (LONG_ROWS // 2, LONG_ROWS * 5):
        rows = [
            short_row(chance, n) | {"response": chance.randbytes(9000).hex()} for n in range(count)
        ]
        path = folder / "0.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=count)
        with Served(path, folder / f"state-{count}") as served:
            served.wait_for("/-/ready")
            assert list(served.metric("rollout_step_samples").values()) == [count]
            peaks.append(served.peak_megabytes())
    yield Result(
        f"peak memory, Parquet in one row group of {path.stat().st_size / 1e6:.0f} MB",
        f"{peaks[1]:.0f} MB, and {peaks[0]:.0f} MB for a tenth of the rows",
        "1.5x",
        peaks[1] <= 1.5 * peaks[0],
    )


def _long_rows(folder: Path) -> Path:
    chance = random.Random(0)
    return write_rows(folder / "0.jsonl", (long_row(chance, n, False) for n in range(LONG_ROWS)))


def _leaves(path: Path) -> Leaves:
    tables = [batch.table for batch in read_dump(Job(str(path), ReadingSettings()))]
    return Leaves(str(path), PLAIN, b"", SampleTable.joined(tables).numbers)


def _find(leaves: Leaves, text: str) -> None:
    wanted = Wanted((text,))
    rows = (row for _, row in leaves.fetch(lambda: None, wanted.words) if isinstance(row, dict))
    assert sum(bool(wanted.first_in(values_in(row))) for row in rows) == 1
