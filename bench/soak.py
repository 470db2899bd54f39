"""`python -m bench.soak [KILLS [SEED]]` kills the exporter at random moments while dumps arrive.

It fails if a counter ever falls, or if in the end a sample is lost or counted twice.
"""

import json
import pickle
import random
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

from bench.harness import Served
from bench.jsonl_dumps import short_row

FLAGS = ("--settle=0.2", "--rescan-interval=0.2", "--workers=3")
COUNTER = "rollout_stop_reason_total"


class Trainer:
    """Writes three runs: a .pt for each step, a JSONL for each step, and one growing JSONL."""

    def __init__(self, folder: Path, chance: random.Random) -> None:
        self._folder, self._chance = folder, chance
        self._step = 0
        self._unwritten: dict[Path, bytes] = {}
        self.attempt = 1
        self.written: Counter[str] = Counter()
        for run in ("torch", "files", "log"):
            (folder / run).mkdir(parents=True)

    def write_step(self) -> None:
        """Leaves the JSONL files torn; the next call finishes them."""
        self.finish()
        step, self._step = self._step, self._step + 1
        with zipfile.ZipFile(self._folder / "torch" / f"{step}.pt", "w") as archive:
            archive.writestr("0/data.pkl", pickle.dumps({"samples": self._rows("torch", 400)}, 2))
        size = self._chance.choice((100, 2000, 20_000))
        self._tear(self._folder / "files" / f"{step}.jsonl", self._rows("files", size))
        self._tear(self._folder / "log" / "all.jsonl", self._rows("log", 500, step=step))

    def resume(self) -> None:
        """Only the growing file keeps every attempt, so only there can none be missed unwatched."""
        self.finish()
        self.attempt += 1
        for step in range(self._step - 2, self._step):
            self._tear(self._folder / "log" / "all.jsonl", self._rows("log", 500, step=step))
            self.finish()

    def finish(self) -> None:
        while self._unwritten:
            path, rest = self._unwritten.popitem()
            with path.open("ab") as file:
                file.write(rest)

    def _rows(self, run: str, count: int, **fields: int) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [
            short_row(self._chance, index) | fields for index in range(count)
        ]
        reasons = (row["metadata"]["stop_reason"].partition(":")[0] for row in rows)
        self.written.update(
            f'{{reason="{reason}",run="{run}",split="train"}}' for reason in reasons
        )
        return rows

    def _tear(self, path: Path, rows: list[dict[str, Any]]) -> None:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        cut = self._chance.randrange(1, len(data))
        with path.open("ab") as file:
            file.write(data[:cut])
        self._unwritten[path] = data[cut:]


def main(kills: int = 200, seed: int = 0) -> int:
    chance, highest, interrupted = random.Random(seed), dict[str, float](), 0
    with tempfile.TemporaryDirectory(prefix="soak-") as temporary:
        dumps, state = Path(temporary) / "dumps", Path(temporary) / "state"
        trainer = Trainer(dumps, chance)

        def observe(served: Served) -> None:
            counters = served.metric(COUNTER)
            fallen = {key: was for key, was in highest.items() if counters.get(key, 0) < was}
            assert not fallen, f"counters fell from {fallen} to {counters}"
            highest.update(counters)

        for kill in range(kills):
            for _ in range(3):
                trainer.write_step()
            if kill % 10 == 9:
                trainer.resume()
            with Served(dumps, state, *FLAGS) as served:
                deadline = time.monotonic() + chance.uniform(0, 0.7)
                observe(served)
                while time.monotonic() < deadline:
                    observe(served)
                    time.sleep(chance.uniform(0, 0.03))
                interrupted += served.get("/-/ready") is None
                served.process.kill()

        trainer.finish()
        with Served(dumps, state, *FLAGS) as served:
            served.wait_for("/-/ready")
            time.sleep(2)
            observe(served)
            attempts = served.metric("rollout_attempt")
            indexed = sum(
                s["samples"] for run in ("torch", "files") for s in served.rows(f"steps?run={run}")
            )
    assert highest == trainer.written, f"counted {highest}, but wrote {trainer.written}"
    assert indexed == sum(n for key, n in trainer.written.items() if '"log"' not in key)
    assert attempts == {'{run="files"}': 1, '{run="log"}': trainer.attempt, '{run="torch"}': 1}, (
        attempts
    )
    print(
        f"{kills} kills, {interrupted} of them before the backlog was read and settled: "
        f"{trainer.written.total():,} samples counted once each, and no counter fell"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
