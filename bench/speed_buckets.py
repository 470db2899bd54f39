"""Dumps in a bucket of a real S3 server, beside the same dumps on the disk."""

import os
import random
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from bench import s3_server
from bench.harness import Result, Served, against, side_by_side
from bench.jsonl_dumps import long_row, write_rows, write_runs
from bench.torch_dumps import make_plain, make_routed


def buckets(folder: Path) -> Iterator[Result]:
    chance, states = random.Random(0), count()
    write_runs(folder / "short", runs=1, steps=2000, samples=64)
    rows = [long_row(chance, index, with_tokens=False) for index in range(256)]
    for step in range(40):
        write_rows(folder / "long" / f"{step}.jsonl", rows)
    (folder / "torch").mkdir()
    first = make_plain(folder / "torch" / "0.pt", 256)
    for step in range(1, 12):
        os.link(first, first.with_stem(str(step)))
    (folder / "huge").mkdir()
    make_routed(folder / "huge" / "0.pt", samples=140)

    with s3_server.seaweedfs(folder / "server") as port, s3_server.Relay(port) as relay:
        client = s3_server.uploader(port, "dumps")

        def upload(name: str) -> str:
            for path in filter(Path.is_file, (folder / name).rglob("*")):
                client.put(str(path.relative_to(folder)), path)
            return f"s3://dumps/{name}"

        def serve(dumps: Path | str, port: int) -> Served:
            environment = os.environ | s3_server.environment(port)
            state = folder / f"state-{next(states)}"
            return Served(dumps, state, "--settle=0", environment=environment)

        def first_start(dumps: Path | str) -> float:
            with serve(dumps, port) as served:
                return served.wait_for("/-/ready")

        for work, name in (
            ("2,000 steps of 64 short rows", "short"),
            ("40 steps of 256 rows of 18 KB", "long"),
            ("12 `.pt` steps of 256 samples x 8k tokens", "torch"),
        ):
            places = upload(name), folder / name
            ours, local = side_by_side(*(partial(first_start, each) for each in places), rounds=3)
            figure = f"{ours / local:.1f}x the time from the disk {against(ours, local)}"
            yield Result(f"first start from S3 on {work}", figure, "2x", ours / local <= 2)

        with serve(upload("huge"), relay.server_port) as served:
            served.wait_for("/-/ready")
            index, relay.fetched = served.rows("samples?run=huge&step=0")[100]["sample_index"], 0
            assert served.rows(f"sample?run=huge&step=0&sample_index={index}")[0]["response"]
        size = (folder / "huge" / "0.pt").stat().st_size
        yield Result(
            f"one sample's text out of {size / 1e9:.1f} GB in S3",
            f"{relay.fetched / 1e6:.1f} MB fetched",
            "2 MB",
            relay.fetched < 2e6,
        )
