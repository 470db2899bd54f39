"""Small dumps for tests, written without torch."""

import json
import os
import pickle
import time
import zipfile
from pathlib import Path


def sample(index, reason="env_done", *, turns=2, group=None, **fields):
    """A row that reads the same from a .pt and from JSONL."""
    return {
        "index": index,
        "group_index": index // 4 if group is None else group,
        "status": "completed",
        "reward": float(index % 2),
        "prompt": f"task {index}",
        "response": f"answer {index}",
        "response_length": 5,
        "metadata": {"stop_reason": reason, "rollout_turns": turns},
        **fields,
    }


def samples(count, reason="env_done", **fields):
    return [sample(index, reason, **fields) for index in range(count)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def stamped(path):
    """The kernel's clock ticks too slowly to order files that a test writes one after another."""
    os.utime(path, ns=(time.time_ns(),) * 2)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return stamped(path)


def append(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content)
    stamped(path)


def write_jsonl(path, rows):
    return write(path, lines(rows))


def write_torch(path, value):
    """The zip that `torch.save` writes for a value without tensors."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("dump/data.pkl"), pickle.dumps(value, protocol=2))
        archive.writestr(zipfile.ZipInfo("dump/version"), "3\n")
    return stamped(path)


def write_pt(path, rows):
    return write_torch(path, {"rollout_id": 0, "samples": rows})


def expected_steps():
    """What torch.load and numpy make of the sample dumps."""
    path = Path(__file__).parents[1] / "data" / "expected.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def name_of(step):
    return f"{step['run']}-{step['split']}-{step['step']}"
