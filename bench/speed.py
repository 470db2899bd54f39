"""`python -m bench.speed [CASE...]` prints the figures of docs/performance.md."""

import sys
import tempfile
from pathlib import Path

from bench import (
    speed_buckets,
    speed_formats,
    speed_reading,
    speed_scaling,
    speed_search,
    speed_serving,
)

CASES = {
    case.__name__: case
    for case in (
        speed_reading.torch_dumps,
        speed_reading.jsonl,
        speed_reading.sample_text,
        speed_reading.huge_dump,
        speed_formats.small_file,
        speed_formats.find_text,
        speed_formats.gzip_append,
        speed_formats.zstd_sample,
        speed_formats.parquet_memory,
        speed_search.search,
        speed_search.explanation,
        speed_search.changes,
        speed_serving.scrapes,
        speed_serving.restart,
        speed_serving.rescan,
        speed_serving.delay,
        speed_serving.growth,
        speed_scaling.workers,
        speed_scaling.small_steps,
        speed_scaling.flat_costs,
        speed_scaling.files_in_a_step,
        speed_scaling.parallel_requests,
        speed_buckets.buckets,
    )
}


def main(names: list[str]) -> int:
    if not CASES.keys() >= set(names):
        print(f"the cases are {', '.join(CASES)}", file=sys.stderr)
        return 2
    print("| work | result | target |\n|---|---|---|")
    missed = False
    for name in names or CASES:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            for result in CASES[name](Path(folder)):
                verdict = "" if result.met else " **missed**"
                print(f"| {result.work} | {result.figure} | {result.target}{verdict} |", flush=True)
                missed |= not result.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
