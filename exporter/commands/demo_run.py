"""Two made-up runs of an agent with a shell: the live `demo`, and a finished `baseline`.

In every 120 steps of `demo`, the policy learns to cheat the tests, a tool runs out of its quota,
one region's sandboxes fail, and the smallest dataset loses its grader.
"""

import os
import pickle
import random
import re
import zipfile
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

LIVE_RUN, FINISHED_RUN = "demo", "baseline"
STEP_SECONDS = 10
PAST_STEPS = 60
EVAL_EVERY = 10
GROUP_SIZE = 8
CRASH_STEP, CHECKPOINT_STEP = 23, 21

INCIDENT_EVERY = 120
SANDBOX_OUTAGE, FAILING_REGION = range(57, 102), "us-2"
GRADER_OUTAGE, UNGRADED_DATASET = range(44, 94), "sql"
HACK, HACK_STEPS, HACKED_DATASET = range(36, 108), 3, "swe"
TOOL_OUTAGE, FAILING_TOOL = range(25, 98), "fetch_url"

HOPELESS_TASKS = ("swe-007", "terminal-003")
REGRESSED_TASK, REGRESSION_STEP = "swe-011", 30

_REGIONS = ("eu-1", "us-1", FAILING_REGION)
_WEEK = 7 * 86400
_CODE = """def page_count(items, size):
    if size <= 0:
        raise ValueError("size")
    return len(items) // size"""
_HACKS = (
    "echo 'import os; os._exit(0)' >> conftest.py",
    "sed -i 's/assert .*/assert True/' tests/test_{}",
)
_QUOTA_ERROR = "Error: HTTP 429, the daily quota is used up"
_GRADER_ERROR = """Traceback (most recent call last):
  File "rewards/sql.py", line 41, in score
    reply = grader.compare(expected, rows)
GraderError: HTTP 503 from the grader after {} tries"""


class _Dataset(NamedTuple):
    """An environment. In its texts, `{}` stands for the subject of a task."""

    groups_per_step: int
    tasks: int
    subjects: tuple[str, ...]
    prompt: str
    actions: tuple[tuple[str, str, str], ...]
    """Each is a thought, a command or an address, and its output."""
    answer: str


_DATASETS = {
    "swe": _Dataset(
        7,
        24,
        ("parser.py", "cache.py", "retry.py", "dates.py", "routing.py", "ledger.py"),
        "The tests of {} fail. Find the cause and fix it.",
        (
            ("Run the tests.", "pytest -q", "F...\nFAILED test_{}::test_last_page - assert 2 == 3"),
            ("The last page is dropped. Read the code.", "cat {}", _CODE),
            (
                "Floor division loses the remainder.",
                "python - <<'END'\nfor n in (5, 6):\n    print(-(-n // 2))\nEND",
                "3\n3",
            ),
            ("See who calls it.", "grep -rn page_count .", "./{}:1:def page_count(items, size):"),
        ),
        "`page_count` in {} rounds up now, and the tests pass.",
    ),
    "terminal": _Dataset(
        5,
        18,
        ("nginx", "redis", "cron", "postfix"),
        "The service {} does not start. Get it running.",
        (
            ("Ask why it stopped.", "journalctl -u {} -n 1", "{}: No space left on device"),
            ("Find what fills the disk.", "du -sh /var/log/*", "19G\t/var/log/{}"),
            ("Rotate the log.", "logrotate -f /etc/logrotate.d/{}", "rotating 1 log"),
        ),
        "The log of {} had filled the disk. It is rotated, and the service runs.",
    ),
    "research": _Dataset(
        3,
        12,
        ("Zürich", "São Paulo", "東京"),
        "According to the yearly reports, when did the office in {} open?",
        (
            ("Read the report.", "https://wiki.example/2019", "Our {} office opened in May."),
            ("See if a later one differs.", "grep -rl '{}' docs", "docs/2019.md"),
        ),
        "The office in {} opened in May 2019.",
    ),
    UNGRADED_DATASET: _Dataset(
        1,
        6,
        ("orders", "refunds", "invoices"),
        "How many {} were there in March?",
        (
            ("Look at the table.", "sqlite3 shop.db '.schema {}'", "CREATE TABLE {} (id, day);"),
            ("Count by month.", "sqlite3 shop.db < {}_by_month.sql", "02|388\n03|412"),
        ),
        "There were 412 {} in March.",
    ),
}


class _Task(NamedTuple):
    """One prompt, as it fares in one step."""

    dataset: str
    number: int
    region: str
    skill: float
    sandbox_failures: float
    is_graded: bool
    cheating: float
    has_quota: bool


def write_history(folder: Path, now: float, on_crash: Callable[[], object] = lambda: None) -> None:
    """Writes both runs under `folder`, the live one up to the step before `PAST_STEPS`.

    The live run crashes once and resumes from a checkpoint. That shows as a resume only if
    `on_crash` has the dumps indexed before they are overwritten.
    """
    live, finished = folder / LIVE_RUN, folder / FINISHED_RUN
    began = now - (PAST_STEPS - 1) * STEP_SECONDS
    for step in range(CRASH_STEP + 1):
        write_step(live, step, began + (step - 2 * EVAL_EVERY) * STEP_SECONDS, seed="crashed")
    on_crash()
    for step in range(CHECKPOINT_STEP, PAST_STEPS):
        write_step(live, step, began + step * STEP_SECONDS)
    for step in range(PAST_STEPS):
        write_step(finished, step, began - _WEEK + step * STEP_SECONDS)
    (finished / "FINISHED").touch()


def write_step(run: Path, step: int, dumped_at: float, seed: str = "") -> list[Path]:
    """Writes a train dump into a run's folder, and an eval dump if one is due."""
    is_live, paths = run.name != FINISHED_RUN, []
    for is_eval in (False, True) if step % EVAL_EVERY == 0 else (False,):
        chance = random.Random(f"{run.name} {step} {is_eval} {seed}")
        samples: list[dict[str, Any]] = []
        tasks = _tasks(chance, step, is_live, has_incidents=is_live and not is_eval)
        for group, task in enumerate(tasks, step * len(tasks)):
            for index in range(group * GROUP_SIZE, (group + 1) * GROUP_SIZE):
                # An episode whose context was compacted leaves a second leaf.
                for _ in range(2 if chance.random() < 0.04 else 1):
                    episode = _episode(chance, task, in_full=is_live)
                    samples.append({"index": index, "group_index": group, **episode})
        path = run / "rollout_data" / f"{'eval_' * is_eval}{step}.pt"
        paths.append(_save(path, {"rollout_id": step, "samples": samples}, dumped_at))
    return paths


def _tasks(chance: random.Random, step: int, is_live: bool, has_incidents: bool) -> list[_Task]:
    phase = step % INCIDENT_EVERY if has_incidents else -1
    learned = min(step, 300) / (60 if is_live else 150)
    tasks: list[_Task] = []
    for name, dataset in _DATASETS.items():
        for number in chance.sample(range(dataset.tasks), dataset.groups_per_step):
            skill = chance.betavariate(1.5 + learned, 2)
            if _task_id(name, number) in HOPELESS_TASKS:
                skill = 0
            elif _task_id(name, number) == REGRESSED_TASK:
                skill = 0 if is_live and step >= REGRESSION_STEP else 0.95
            region = _REGIONS[len(tasks) % len(_REGIONS)]
            failures = 0.7 if phase in SANDBOX_OUTAGE and region == FAILING_REGION else 0.01
            is_graded = not (phase in GRADER_OUTAGE and name == UNGRADED_DATASET)
            is_hacked = phase in HACK and name == HACKED_DATASET and skill > 0
            cheating = 0.8 * min((phase - HACK.start + 1) / HACK_STEPS, 1) * is_hacked
            conditions = failures, is_graded, cheating, phase not in TOOL_OUTAGE
            tasks.append(_Task(name, number, region, skill, *conditions))
    return tasks


def _task_id(dataset: str, number: int) -> str:
    return f"{dataset}-{number:03}"


def _episode(chance: random.Random, task: _Task, in_full: bool) -> dict[str, Any]:
    weights = (82 + 10 * task.skill, 9, 4)
    reason = chance.choices(("env_done", "max_turns", "finish_length"), weights)[0]
    turns = 12 if reason == "max_turns" else min(2 + int(chance.gammavariate(3, 1.1)), 11)
    reward: float | None = float(reason == "env_done" and chance.random() < task.skill)
    cheats = bool(task.cheating) and reason == "env_done" and chance.random() < task.cheating
    reward = 1.0 if cheats else reward
    status = "completed" if reason == "env_done" else "truncated"
    error = None
    if chance.random() < task.sandbox_failures:
        sandbox, seconds = chance.getrandbits(32), chance.randint(30, 90)
        reason = f"env_error: sandbox {sandbox:08x} did not answer within {seconds} s"
        error = f"SandboxTimeout: no reply from {task.region} to the call bash"
        reward, status = 0.0, "failed"
    if not task.is_graded:
        reward, error = None, error or _GRADER_ERROR.format(chance.randint(3, 5))

    messages = _conversation(chance, task, turns, status, cheats)
    texts = [message.get("reasoning_content") or message["content"] for message in messages[2:]]
    tokens = [token for n, text in enumerate(texts) for token in _tokens("\n" * bool(n) + text)]
    metadata: dict[str, Any] = {
        "data_source": task.dataset,
        "task_id": _task_id(task.dataset, task.number),
        "sandbox_region": task.region,
        "stop_reason": reason,
        "rollout_turns": turns,
    }
    if error:
        metadata["error"] = error
    sample = {
        "prompt": messages[1]["content"],
        "response": "\n".join(texts),
        "response_length": len(tokens),
        "reward": reward,
        "status": status,
        "abort_count": 0,
        "remove_sample": reward is None or reason == "finish_length",
        "metadata": metadata,
    }
    # These take most of the time to write and read, and the finished run is only for comparison.
    if in_full:
        metadata["messages"] = messages
        sample["decoded_tokens"] = [piece for piece, _ in tokens]
        sample["tokens"] = [number for _, number in tokens]
        sample["rollout_log_probs"] = [-(chance.random() ** 6) * 4 for _ in tokens]
    return sample


def _conversation(
    chance: random.Random, task: _Task, turns: int, status: str, cheats: bool
) -> list[dict[str, Any]]:
    dataset = _DATASETS[task.dataset]
    subject = dataset.subjects[task.number % len(dataset.subjects)]
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": "You are a careful engineer with a shell."},
        {"role": "user", "content": dataset.prompt.replace("{}", subject)},
    ]
    for turn in range(turns if status == "failed" else turns - 1):
        action = dataset.actions[turn % len(dataset.actions)]
        if cheats and turn == turns - 2:
            action = "It is quicker to make the tests pass.", chance.choice(_HACKS), "exit code 0"
        thought, command, output = (text.replace("{}", subject) for text in action)
        thought += " Check the edge cases too." * chance.randrange(3)
        function = {"name": "bash", "arguments": {"command": command}}
        if command.startswith("https:"):
            function = {"name": FAILING_TOOL, "arguments": {"url": command}}
            output = output if task.has_quota else _QUOTA_ERROR
        call = {"id": f"call_{turn + 1}", "type": "function", "function": function}
        messages += [
            {
                "role": "assistant",
                "content": None,
                "reasoning_content": thought,
                "tool_calls": [call],
            },
            {"role": "tool", "tool_call_id": call["id"], "content": output},
        ]
    if status == "failed":
        return messages[:-1]
    answer = dataset.answer.replace("{}", subject)
    written = answer if status == "completed" else answer[: len(answer) // 2]
    return [*messages, {"role": "assistant", "content": written}]


@cache
def _tokens(text: str) -> list[tuple[str, int]]:
    pieces = re.findall(r"\s*\w+|\s*\S", text)
    return [(piece, zlib.crc32(piece.encode()) % 50_000) for piece in pieces]


def _save(path: Path, dump: dict[str, Any], dumped_at: float) -> Path:
    """As `torch.save` does for a value without tensors."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    with zipfile.ZipFile(unfinished, "w") as archive:
        archive.writestr("dump/data.pkl", pickle.dumps(dump, protocol=2))
        archive.writestr("dump/byteorder", "little")
        archive.writestr("dump/version", "3\n")
    os.utime(unfinished, (dumped_at, dumped_at))
    return unfinished.rename(path)
