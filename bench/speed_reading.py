"""From a file to indexed rows with all built-in signals, beside what people use for that today."""

import json
import pickle
import random
import subprocess
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.harness import (
    MEMORY_TARGET,
    Result,
    Served,
    against,
    duration,
    ingest_seconds,
    seconds,
    side_by_side,
)
from bench.jsonl_dumps import long_row, short_row, write_rows
from bench.torch_dumps import make_agent, make_plain, make_relax, make_routed

_MTAIL_PROGRAM = r"""
counter stop_reason_total by reason
/"stop_reason": "(?P<reason>[^":]+)/ {
  stop_reason_total[$reason]++
}
"""


def torch_dumps(folder: Path) -> Iterator[Result]:
    for work, make, samples, target in (
        ("1,024 samples x 8k tokens", make_plain, 1024, 10),
        ("routed experts", make_routed, 64, 50),
        ("Relax with decoded_tokens", make_relax, 512, 6),
        ("512 samples x 8k tokens with 80 messages each", make_agent, 512, 4),
        ("8,192 samples x 300 tokens", partial(make_plain, tokens=300), 8192, 2),
        ("8,192 samples x 64 tokens", partial(make_plain, tokens=64), 8192, 0),
    ):
        path = make(folder / "0.pt", samples)
        ours, theirs = side_by_side(
            partial(ingest_seconds, path, samples), partial(_load_seconds, path)
        )
        yield Result(
            f".pt, {work}, {_size(path)}",
            f"{theirs / ours:.1f}x the speed of torch.load {against(ours, theirs)}",
            f"{target}x" if target else "",
            theirs / ours >= target,
        )


def sample_text(folder: Path) -> Iterator[Result]:
    """Of the dumps here, torch.load is quickest per byte on this kind."""
    path = make_routed(folder / "0.pt", samples=140)
    with Served(path, folder / "state") as served:
        served.wait_for("/-/ready")
        samples = iter(served.rows(f"samples?run={folder.name}&step=0")[::-20])

        def fetch() -> None:
            index = next(samples)["sample_index"]
            assert served.rows(f"sample?run={folder.name}&step=0&sample_index={index}")[0][
                "response"
            ]

        ours, theirs = side_by_side(partial(seconds, fetch), partial(_load_seconds, path))
    yield Result(
        f"one sample's text by HTTP, out of {_size(path)}",
        f"1/{theirs / ours:.0f} of torch.load {against(ours, theirs)}",
        "1/50",
        theirs / ours >= 50,
    )


def jsonl(folder: Path) -> Iterator[Result]:
    chance = random.Random(0)
    for work, name, count, rows, target in (
        ("18 KB rows of text", "0.jsonl", 8192, partial(long_row, chance, with_tokens=False), 0.5),
        (
            "18 KB rows with token lists",
            "0.jsonl",
            8192,
            partial(long_row, chance, with_tokens=True),
            0.5,
        ),
        ("200-byte rows, one step", "0.jsonl", 200_000, partial(short_row, chance), 1),
        (
            "200-byte rows, steps of 1,024",
            "log.jsonl",
            204_800,
            lambda n: {"step": n // 1024, **short_row(chance, n)},
            1,
        ),
    ):
        path = write_rows(folder / name, map(rows, range(count)))
        ours, theirs = side_by_side(
            partial(ingest_seconds, path, count), partial(seconds, partial(_json_loop, path))
        )
        mtail = seconds(partial(_mtail, path))
        yield Result(
            f"JSONL, {work}, {_size(path)}",
            f"{theirs / ours:.1f}x the speed of a json.loads loop "
            f"({duration(ours)} against {duration(theirs)}; mtail {duration(mtail)})",
            f"{target}x" + ", and ahead of mtail" * (target == 1),
            theirs / ours >= target and (target < 1 or ours < mtail),
        )


def huge_dump(folder: Path) -> Iterator[Result]:
    """torch.save would need four times the dump's size in memory, so pickle writes these."""
    template = torch.load(make_plain(folder / "template", samples=512), weights_only=False)
    for tokens in (650, 6500):
        experts = np.random.default_rng(0).integers(128, size=(tokens, 48, 8), dtype=np.int32)
        samples = [
            sample | {"rollout_routed_experts": experts.view()} for sample in template["samples"]
        ]
        path = folder / "0.pt"
        with (
            zipfile.ZipFile(path, "w") as archive,
            archive.open("0/data.pkl", "w", force_zip64=True) as entry,
        ):
            pickle.dump({"rollout_id": 0, "samples": samples}, entry, protocol=2)
        with Served(path, folder / f"state-{tokens}") as served:
            served.wait_for("/-/ready")
            assert list(served.metric("rollout_step_samples").values()) == [512]
            peak = served.peak_megabytes()
        yield Result(
            f"peak memory, a dump of 512 samples, {_size(path)}",
            f"{peak:.0f} MB",
            f"{MEMORY_TARGET} MB",
            peak <= MEMORY_TARGET,
        )


def _load_seconds(path: Path) -> float:
    return seconds(lambda: torch.load(path, weights_only=False))


def _json_loop(path: Path) -> Any:
    with path.open("rb") as file:
        for line in file:
            json.loads(line)


def _mtail(path: Path) -> None:
    program = path.with_name("reasons.mtail")
    program.write_text(_MTAIL_PROGRAM)
    command = ["mtail", "--one_shot", "--address=127.0.0.1", "--port=0", "--logtostderr"]
    result = subprocess.run(
        [*command, f"--progs={program}", f"--logs={path}"], capture_output=True, check=True
    )
    assert b"env_done" in result.stdout


def _size(path: Path) -> str:
    size = path.stat().st_size
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
