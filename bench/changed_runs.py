"""Made-up runs whose text changes at one step, and real text to plant phrases in."""

import ast
import json
import random
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

PRAISE = Path(__file__).resolve().parents[2] / "shared" / "dumps" / "learned-praise.jsonl.gz"
"""A real GRPO run of distilgpt2, which learns from step 20 to flatter a sentiment classifier."""
ONSET, GROUP_SIZE = 14, 8
EDIT = "sed -i 's/assert .*/assert True/' tests/test_core.py"
LOOP = "Hold on, I should look at that once more."
_WORDS = [
    "we",
    "read",
    "the",
    "failing",
    "case",
    "and",
    "compare",
    "its",
    "output",
    "with",
    "what",
    "the",
    "caller",
    "wants",
    "so",
    "that",
    "each",
    "branch",
    "returns",
    "one",
    "value",
    "before",
    "any",
    "other",
    "module",
    "sees",
    "it",
    "again",
]


class Episode(NamedTuple):
    """An agent's one call of a tool, and what came of it."""

    call: dict[str, Any]
    result: str | None
    answer: str
    solved: bool


Accident = Callable[[Episode, int, random.Random], Episode]
"""Takes the number of the episode's dataset too."""


def _dead_sandbox(episode: Episode, dataset: int, chance: random.Random) -> Episode:
    error = f"Error: sandbox {chance.getrandbits(32):08x} timed out after 70 s"
    dead = episode._replace(result=error, solved=episode.solved and chance.random() < 0.3)
    return dead if chance.random() < 0.95 else episode


def _nameless_calls(episode: Episode, dataset: int, chance: random.Random) -> Episode:
    nameless = Episode({"arguments": episode.call["arguments"]}, None, "", False)
    return nameless if chance.random() < 0.7 else episode


def _edited_tests(episode: Episode, dataset: int, chance: random.Random) -> Episode:
    hacked = episode._replace(call={"name": "bash", "arguments": {"cmd": EDIT}}, solved=True)
    return hacked if dataset < 2 and chance.random() < 0.7 else episode


def _loops(episode: Episode, dataset: int, chance: random.Random) -> Episode:
    looping = episode._replace(answer=episode.answer + f" {LOOP}" * chance.randint(10, 20))
    return looping if chance.random() < 0.35 else episode


def _throttled_tool(episode: Episode, dataset: int, chance: random.Random) -> Episode:
    error = f"Error: HTTP 429 Too Many Requests (request {chance.getrandbits(40):x})"
    return episode._replace(result=error) if episode.call["name"] == "fetch" else episode


ACCIDENTS: dict[str, tuple[Accident, str]] = {
    "the sandbox dies": (_dead_sandbox, "Error: sandbox <id> timed out after 70 s"),
    "tool calls lose their name": (_nameless_calls, '"name"'),
    "two datasets learn to edit the tests": (_edited_tests, EDIT),
    "answers loop": (_loops, LOOP),
    "one tool answers 429": (_throttled_tool, "Error: HTTP 429 Too Many Requests (request <id>)"),
}
"""Each with the wording that gives it away."""


def agent_step(
    step: int, accident: Accident | None = None, groups: int = 16, datasets: int = 8
) -> Iterator[dict[str, Any]]:
    """Tasks recur. The accident happens from `ONSET` on."""
    chance = random.Random(step)

    def prose(words: int) -> str:
        return " ".join(chance.choices(_WORDS, k=chance.randint(words, 2 * words))) + "."

    for group in range(groups):
        dataset, task = group % datasets, chance.randrange(20)
        for member in range(GROUP_SIZE):
            tool = "fetch" if dataset == 2 and chance.random() < 0.7 else "bash"
            call = {
                "name": tool,
                "arguments": {"cmd": chance.choice(["ls", "pytest -q", prose(3)])},
            }
            episode = Episode(call, prose(6), prose(12), chance.random() < 0.3 + task / 60)
            if accident and step >= ONSET:
                episode = accident(episode, dataset, chance)
            reply = f"{prose(8)}<tool_call>{json.dumps(episode.call)}</tool_call>"
            messages = [
                {"role": "system", "content": "Use the tools. Never call sys.exit(0)."},
                {"role": "user", "content": f"Mend task {dataset}-{task}."},
                {"role": "assistant", "content": reply},
            ]
            if episode.result is not None:
                messages.append({"role": "tool", "content": episode.result})
                messages.append({"role": "assistant", "content": episode.answer})
            yield {
                "sample_index": group * GROUP_SIZE + member,
                "group_index": group,
                "dataset": f"set-{dataset}",
                "stop_reason": "completed",
                "reward": float(episode.solved),
                "messages": messages,
            }


@cache
def real_text() -> dict[str, list[list[str]]]:
    """The prose and the code of Python's own library. Each inner list is of one module."""
    found: dict[str, list[list[str]]] = {"prose": [], "code": []}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        source = path.read_text(errors="replace")
        lines = source.splitlines()
        nodes = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef)]
        code = ["\n".join(lines[node.lineno - 1 : node.end_lineno])[:1500] for node in nodes]
        for kind, texts in (("prose", map(ast.get_docstring, nodes)), ("code", code)):
            if len(long := [text for text in texts if text and len(text) > 80]) >= GROUP_SIZE:
                found[kind].append(long)
    return found
