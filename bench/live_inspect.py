"""Runs an eval with the real Inspect and its mock model, while the exporter watches.

The exporter must show the eval while it runs, and end with Inspect's own numbers.
"""

import math
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import match
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolError, tool

from bench.harness import Served

TASKS, EPOCHS = 20, 2


def _half() -> Any:
    async def execute(number: int) -> str:
        """Halves an even number.

        Args:
            number: The number.
        """
        await anyio.sleep(0.3)
        if number % 2:
            raise ToolError("that number is odd")
        return str(number // 2)

    return execute


def _reply(messages: list[Any], *_: Any) -> Any:
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text or "no idea")
    else:
        output = ModelOutput.for_tool_call("mockllm", "half", {"number": int(messages[0].text)})
    # Without a usage of its own, the mock would download a tokenizer.
    output.usage = ModelUsage(input_tokens=1, output_tokens=2, total_tokens=3)
    return output


def check(folder: Path) -> list[str]:
    (logs := folder / "logs").mkdir()
    seen: set[float] = set()
    with Served(logs, folder / "state", "--settle=1") as exporter:

        async def look(state: Any, _: Any) -> Any:
            seen.update(exporter.metric("rollout_step_samples").values())
            return state

        task = inspect_ai.Task(
            dataset=[Sample(input=str(n), target=str(n // 2)) for n in range(TASKS)],
            solver=[
                use_tools(tool(name="half")(_half)()),
                generate(),
                inspect_ai.solver.solver(name="look")(lambda: look)(),
            ],
            scorer=match(),
            epochs=EPOCHS,
        )
        model = get_model("mockllm/model", custom_outputs=_reply)
        options = {"max_samples": 1, "log_buffer": 4, "display": "none"}
        (log,) = inspect_ai.eval(task, model=model, log_dir=str(logs), **options)
        time.sleep(4)
        (run,) = exporter.rows("runs")
        (step,) = exporter.rows(f"steps?run={run['run'].replace('+', '%2B')}&split=eval")
        counted = sum(exporter.metric("rollout_stop_reason_total").values())
    print(f"Inspect {version('inspect-ai')}; seen while it ran: {sorted(map(int, seen))} samples")
    pairs = {
        "samples": (step["samples"], log.results.completed_samples),
        "the counter": (counted, TASKS * EPOCHS),
        "reward": (step["reward_mean"], log.results.scores[0].metrics["accuracy"].value),
        "failed calls": (step["signals"]["tool_error"]["mean"], 0.5),
        "length": (step["response_tokens"]["mean"], 4),
        "growth was seen": (len(seen) > 2, True),
    }
    return [f"{name}: {a}, not {b}" for name, (a, b) in pairs.items() if not math.isclose(a, b)]


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="live-inspect-") as folder:
        faults = check(Path(folder))
    print(
        *(f"FAILED: {fault}" for fault in faults)
        if faults
        else ["the numbers equal Inspect's own"],
        sep="\n",
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
