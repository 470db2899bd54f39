"""A made-up run of a coding agent. Now and then the sandboxes of one region fail."""

import os
import pickle
import random
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

GROUPS, GROUP_SIZE = 16, 8
FIRST_INCIDENT, INCIDENT_STEPS, INCIDENT_EVERY = 57, 45, 120

_FILES = ("parser.py", "cache.py", "retry.py", "dates.py", "routing.py", "ledger.py")
_REGIONS = ("eu-1", "us-1", "us-2")
_CODE = """def page_count(items, size):
    if size <= 0:
        raise ValueError("size")
    return len(items) // size"""
_ACTIONS = (
    (
        "Run the tests to see what fails.",
        "pytest -q",
        "F...\nFAILED test_{file}::test_last_page - assert 2 == 3",
    ),
    ("The last page is dropped. Read the code.", "cat {file}", _CODE),
    (
        "Floor division loses the remainder.",
        "python - <<'END'\nfor n in (5, 6):\n    print(-(-n // 2))\nEND",
        "3\n3",
    ),
    ("See who else calls it.", "grep -rn page_count .", "./{file}:1:def page_count(items, size):"),
)


def write_step(folder: Path, step: int, dumped_at: float, is_eval: bool = False) -> Path:
    chance = random.Random(2 * step + is_eval)
    failing = (
        not is_eval
        and step >= FIRST_INCIDENT
        and (step - FIRST_INCIDENT) % INCIDENT_EVERY < INCIDENT_STEPS
    )
    samples = []
    for group in range(step * GROUPS, (step + 1) * GROUPS):
        task = {
            "data_source": chance.choice(("swe", "terminal")),
            "sandbox_region": _REGIONS[group % 3],
        }
        skill, file = chance.betavariate(1.5 + min(step, 300) / 60, 2), chance.choice(_FILES)
        for index in range(group * GROUP_SIZE, (group + 1) * GROUP_SIZE):
            # An episode whose context was compacted leaves a second leaf.
            for _ in range(2 if chance.random() < 0.04 else 1):
                broken = chance.random() < (
                    0.7 if failing and task["sandbox_region"] == "us-2" else 0.01
                )
                samples.append(
                    {
                        "index": index,
                        "group_index": group,
                        **_episode(chance, task, file, skill, broken),
                    }
                )
    path = folder / "rollout_data" / f"{'eval_' * is_eval}{step}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    with zipfile.ZipFile(unfinished, "w") as archive:
        archive.writestr(
            "dump/data.pkl", pickle.dumps({"rollout_id": step, "samples": samples}, protocol=2)
        )
        archive.writestr("dump/byteorder", "little")
        archive.writestr("dump/version", "3\n")
    os.utime(unfinished, (dumped_at, dumped_at))
    return unfinished.rename(path)


def _episode(
    chance: random.Random, task: dict[str, str], file: str, skill: float, broken: bool
) -> dict[str, Any]:
    reason = chance.choices(("env_done", "max_turns", "finish_length"), (82 + 10 * skill, 9, 4))[0]
    turns = 12 if reason == "max_turns" else min(2 + int(chance.gammavariate(3, 1.1)), 11)
    prompt = f"The tests of {file} fail. Find the cause and fix it."
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": "You are a careful engineer with a shell."},
        {"role": "user", "content": prompt},
    ]
    for turn in range(turns - 1):
        thought, command, output = (
            text.format(file=file) for text in _ACTIONS[turn % len(_ACTIONS)]
        )
        thought += " Check the edge cases too." * chance.randrange(3)
        messages += [_call(thought, command), {"role": "tool", "content": output}]
    if broken:
        sandbox, seconds = chance.getrandbits(32), chance.randint(30, 90)
        reason = f"env_error: sandbox {sandbox:08x} did not answer within {seconds} s"
        messages.append(_call("Apply the fix and run the tests again.", "pytest -q"))
    else:
        ending = (
            " rounds up now, and the tests pass." if reason == "env_done" else " should probably"
        )
        messages.append({"role": "assistant", "content": f"`page_count` in {file}{ending}"})
    response = "\n".join(m.get("reasoning_content") or m["content"] for m in messages[2:])
    pieces = re.findall(r"\s*\w+|\s*\S", response)
    return {
        "prompt": prompt,
        "response": response,
        "response_length": len(pieces),
        "tokens": [zlib.crc32(piece.encode()) % 50_000 for piece in pieces],
        "decoded_tokens": pieces,
        "rollout_log_probs": [-(chance.random() ** 6) * 4 for _ in pieces],
        "reward": float(reason == "env_done" and chance.random() < skill),
        "status": "failed" if broken else "completed" if reason == "env_done" else "truncated",
        "metadata": {**task, "stop_reason": reason, "rollout_turns": turns, "messages": messages},
    }


def _call(thought: str, command: str) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "bash", "arguments": {"command": command}}}
    return {
        "role": "assistant",
        "content": None,
        "reasoning_content": thought,
        "tool_calls": [call],
    }
