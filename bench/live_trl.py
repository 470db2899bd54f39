"""Trains a tiny random model with the real TRL, on the CPU, while the exporter watches.

Midway the grader starts to give every answer 0. The exporter's numbers must equal those that TRL
logs itself, and Prometheus, with the shipped rules, must be silent before and alert after.
"""

import http.client
import json
import math
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import datasets
import tokenizers
import transformers
import trl

from bench.harness import Served

RULES = Path(__file__).parents[1] / "prometheus" / "rules.yml"
RUN = "tiny"
STEPS, FIRST_BROKEN_STEP = 30, 21
PROMPTS_A_STEP, GROUP_SIZE = 16, 4
ALERT = "RolloutRewardShift"
PATIENCE_SECONDS = 90

Chat = list[dict[str, str]]


class Grader:
    """Two reward functions, which TRL sums. The second applies to some prompts only."""

    def __init__(self, before_breaking: Callable[[], None]) -> None:
        self._before_breaking = before_breaking
        self.answers: dict[int, list[str]] = {}

    def starts_even(self, completions: list[Chat], trainer_state: Any, **_: Any) -> list[float]:
        step = trainer_state.global_step + 1
        self.answers[step] = answers = [chat[0]["content"] for chat in completions]
        if step == FIRST_BROKEN_STEP:
            self._before_breaking()
        is_sound = step < FIRST_BROKEN_STEP
        return [float(is_sound and answer.startswith(tuple("02468"))) for answer in answers]

    def is_short(self, prompts: list[Chat], completions: list[Chat], **_: Any) -> list[Any]:
        return [
            0.125 * (len(answer[0]["content"]) < 6) if "7" in prompt[0]["content"] else None
            for prompt, answer in zip(prompts, completions, strict=True)
        ]


def train(folder: Path, grader: Grader) -> dict[int, dict[str, float]]:
    """Returns what TRL logged for each step."""
    vocabulary = {token: n for n, token in enumerate(["<pad>", "<end>", *"0123456789"])}
    digits = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    digits.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=digits, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    transformers.set_seed(0)
    shape = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    prompts = [[{"role": "user", "content": str(n)}] for n in range(STEPS * PROMPTS_A_STEP)]
    rewards: list[object] = [grader.starts_even, grader.is_short]
    trainer = trl.GRPOTrainer(
        model=transformers.LlamaForCausalLM(shape),
        processing_class=tokenizer,
        reward_funcs=rewards,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        args=trl.GRPOConfig(
            output_dir=str(folder),
            log_completions=True,
            logging_steps=1,
            max_steps=STEPS,
            per_device_train_batch_size=PROMPTS_A_STEP * GROUP_SIZE,
            num_generations=GROUP_SIZE,
            max_completion_length=8,
            num_completions_to_print=1,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
    )
    trainer.train()
    return {entry["step"]: entry for entry in trainer.state.log_history if "reward" in entry}


@contextmanager
def prometheus(folder: Path, target: int) -> Iterator[Callable[[str], list[Any]]]:
    """Gives a function that answers a query with the labels of its series."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"job_name": "rollout-exporter", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    pace = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = folder / "prometheus.yml"
    config.write_text(
        json.dumps({"global": pace, "rule_files": [str(RULES)], "scrape_configs": [job]})
    )

    def query(expression: str) -> list[Any]:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
            return [row["metric"] for row in json.load(connection.getresponse())["data"]["result"]]

    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"]
    flags += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    with subprocess.Popen(["prometheus", *flags]) as process:
        try:
            yield query
        finally:
            process.terminate()


def wait_until(what: str, is_true: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionError, json.JSONDecodeError):
            if is_true():
                return
        time.sleep(0.2)
    raise SystemExit(f"FAILED: waited {PATIENCE_SECONDS} s until {what}")


def differences(exporter: Served, logged: dict[int, Any], grader: Grader) -> Iterator[str]:
    steps = {row["step"]: row for row in exporter.rows(f"steps?run={RUN}")}
    if not sorted(steps) == sorted(logged) == list(range(1, STEPS + 1)):
        yield f"the exporter has steps {sorted(steps)}, and TRL logged {sorted(logged)}"
        return
    for step, row in steps.items():
        for key, theirs in (
            ("samples", PROMPTS_A_STEP * GROUP_SIZE),
            ("attempt", 1),
            ("reward_mean", logged[step]["reward"]),
            ("flat_group_ratio", logged[step]["frac_reward_zero_std"]),
        ):
            if not math.isclose(row[key], theirs, abs_tol=1e-6):
                yield f"step {step}: {key} is {row[key]}, not {theirs}"
        messages = exporter.rows(f"messages?run={RUN}&step={step}&sample_index={step}")
        if (messages[-1]["content"] or "") != grader.answers[step][step]:
            yield f"step {step}: sample {step} does not have the answer that was graded"
    counted = sum(exporter.metric("rollout_stop_reason_total").values())
    if counted != STEPS * PROMPTS_A_STEP * GROUP_SIZE:
        yield f"the counters hold {counted:.0f} samples"
    shifts = [row for row in exporter.rows(f"shifts?run={RUN}") if row["signal"] == "reward"]
    if [(row["start_step"], row["severity"]) for row in shifts] != [
        (FIRST_BROKEN_STEP, "critical")
    ]:
        yield f"the reward shifts are {shifts}"


def check(folder: Path) -> list[str]:
    (runs := folder / "runs").mkdir()
    with (
        Served(runs, folder / "state", "--settle=1") as exporter,
        prometheus(folder, exporter.port) as query,
    ):
        early: list[Any] = []

        def wait_for_prometheus(step: int) -> None:
            counted = f"sum(rollout_stop_reason_total) == {step * PROMPTS_A_STEP * GROUP_SIZE}"
            wait_until(f"Prometheus has counted step {step}", lambda: query(counted))
            time.sleep(3)  # For the rules to be evaluated.

        def before_breaking() -> None:
            wait_for_prometheus(FIRST_BROKEN_STEP - 1)
            early.extend(query('ALERTS{severity="critical"}'))

        grader = Grader(before_breaking)
        with (folder / "trl.log").open("w") as log, redirect_stdout(log):
            logged = train(runs / RUN, grader)
        wait_for_prometheus(STEPS)
        firing = f'ALERTS{{alertname="{ALERT}", alertstate="firing", severity="critical"}}'
        wait_until(f"{ALERT} fires", lambda: query(firing))
        before, after = (logged[FIRST_BROKEN_STEP + n]["reward"] for n in (-1, 0))
        print(f"TRL {version('trl')}: {STEPS} steps of {PROMPTS_A_STEP * GROUP_SIZE} samples")
        print(f"reward fell from {before:.3f} to {after:.3f} at step {FIRST_BROKEN_STEP}")
        print(
            "firing:",
            *sorted(labels["alertname"] for labels in query('ALERTS{alertstate="firing"}')),
        )
        too_early = [f"{labels['alertname']} came before the fault" for labels in early]
        return [*too_early, *differences(exporter, logged, grader)]


def main() -> int:
    if not shutil.which("prometheus"):
        raise SystemExit("prometheus is not installed; `make tools` installs it on Debian")
    with tempfile.TemporaryDirectory(prefix="live-trl-") as folder:
        faults = check(Path(folder))
    for fault in faults:
        print(f"FAILED: {fault}")
    if not faults:
        print("samples, mean reward, flat groups and text equal TRL's own in every step")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
