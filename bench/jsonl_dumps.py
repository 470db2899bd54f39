"""Seeded JSONL dumps."""

import json
import random
from pathlib import Path
from typing import Any

_REASONS = ("env_done",) * 15 + (
    "max_turns",
    "max_turns",
    "finish_length",
    "env_error: timeout",
    "format_error",
)
_PIECES = (
    " the",
    " file",
    " test",
    " return",
    " self",
    "\n",
    "    ",
    "(",
    ")",
    '"',
    " 0",
    "问题",
    " é",
    " value",
)


def short_row(chance: random.Random, index: int) -> dict[str, Any]:
    """About 200 bytes."""
    reason = chance.choice(_REASONS)
    return {
        "sample_index": index,
        "group_index": index // 8,
        "status": "completed" if reason == "env_done" else chance.choice(("truncated", "failed")),
        "reward": float(chance.random() < 0.4),
        "response_length": chance.randrange(100, 8000),
        "metadata": {
            "stop_reason": reason,
            "rollout_turns": chance.randrange(1, 12),
            "data_source": chance.choice(("swe", "terminal")),
        },
    }


def long_row(chance: random.Random, index: int, with_tokens: bool) -> dict[str, Any]:
    """About 18 KB: all text, or half text and half per-token numbers."""
    row = short_row(chance, index)
    row["prompt"] = "".join(chance.choices(_PIECES, k=400))
    row["response"] = "".join(chance.choices(_PIECES, k=1500 if with_tokens else 3300))
    if with_tokens:
        row["tokens"] = [int(150_000 * chance.random() ** 4) for _ in range(1000)]
        row["loss_mask"] = [1] * 900
    return row


def write_rows(path: Path, rows: Any) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_runs(folder: Path, runs: int, steps: int, samples: int) -> Path:
    chance = random.Random(0)
    for run in range(runs):
        for step in range(steps):
            rows = (short_row(chance, index) for index in range(samples))
            write_rows(folder / f"run-{run}" / f"{step}.jsonl", rows)
    return folder
