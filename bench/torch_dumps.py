"""Seeded dumps with realistic content, written by `torch.save`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

VOCABULARY = 150_000
GROUP_SIZE = 8
LAYERS, EXPERTS_PER_TOKEN, EXPERTS = 48, 8, 128

WORDS = " the| of| file| test| return| self| error| function| value| import|ing|ed|def| subprocess"
SIGNS = "\n\n|    |):\n|.|,|(|)|\n| |0|1|=| if| not| assert|Exception| →|问题|答案| naïve|é| ✅"
PIECES = f"{WORDS}|{SIGNS}".split("|")
REASONS = ("env_done",) * 12 + ("max_turns", "max_turns", "finish_length", "env_error")

Sample = dict[str, Any]


def make_plain(path: Path, samples: int = 1024, tokens: int = 8192) -> Path:
    """A miles step of per-token lists and text. `tokens` is the mean length of a sample."""
    return _save(path, samples, tokens, _miles_fields)


def make_routed(path: Path, samples: int = 64, tokens: int = 4608) -> Path:
    """The same with the experts that each token was routed to, 1.5 KB a token."""

    def fields(random: np.random.Generator, sample: Sample) -> Sample:
        shape = len(sample["tokens"]) - 1, LAYERS, EXPERTS_PER_TOKEN
        experts = random.integers(EXPERTS, size=shape, dtype=np.int32)
        return _miles_fields(random, sample) | {"rollout_routed_experts": experts}

    return _save(path, samples, tokens, fields)


def make_agent(path: Path, samples: int = 512, tokens: int = 8192, messages: int = 80) -> Path:
    """The same with each sample's conversation in its metadata. Every second reply calls a tool."""

    def fields(random: np.random.Generator, sample: Sample) -> Sample:
        found = _miles_fields(random, sample)
        words = max(1, sample["response_length"] // messages)
        found["metadata"]["messages"] = [_message(random, n, words) for n in range(messages)]
        return found

    return _save(path, samples, tokens, fields)


def make_relax(path: Path, samples: int = 512, tokens: int = 8192) -> Path:
    """A Relax step, which also has a string for each token of the response."""
    return _save(path, samples, tokens, _relax_fields)


def _save(
    path: Path, samples: int, tokens: int, fields: Callable[[np.random.Generator, Sample], Sample]
) -> Path:
    random = np.random.default_rng(0)
    rows = []
    for index in range(samples):
        if index % GROUP_SIZE == 0:
            prompt_ids = _token_ids(random, max(1, tokens // 16))
            prompt = "".join(_pieces(random, len(prompt_ids)))
        length = max(1, round((tokens - len(prompt_ids)) * random.uniform(0.5, 1.5)))
        sample = _common_fields(random, index, prompt, prompt_ids, length)
        rows.append(sample | fields(random, sample))
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"rollout_id": 0, "metadata": {}, "samples": rows}, path)
    return path


def _common_fields(
    random: np.random.Generator, index: int, prompt: str, prompt_ids: list[int], length: int
) -> Sample:
    return {
        "group_index": index // GROUP_SIZE,
        "index": index,
        "prompt": prompt,
        "tokens": prompt_ids + _token_ids(random, length),
        "multimodal_inputs": None,
        "response": "".join(_pieces(random, length)),
        "response_length": length,
        "label": str(random.integers(1000)),
        "reward": float(random.random() < 0.4),
        "loss_mask": (np.arange(length) % 700 < 500).astype(int).tolist(),
        "weight_versions": [f"v{index // 512}" for _ in range(random.integers(1, 12))],
        "rollout_log_probs": (-random.exponential(0.4, length).astype(np.float32)).tolist(),
        "rollout_routed_experts": None,
        "remove_sample": False,
        "status": "truncated" if random.random() < 0.1 else "completed",
        "train_metadata": None,
    }


def _miles_fields(random: np.random.Generator, sample: Sample) -> Sample:
    metadata = {"exit_status": _reason(random), "round_number": len(sample["weight_versions"])}
    return {"metadata": metadata | _task_metadata(random, sample)}


def _relax_fields(random: np.random.Generator, sample: Sample) -> Sample:
    metadata = {"stop_reason": _reason(random), "rollout_turns": len(sample["weight_versions"])}
    # A tokenizer returns a new string for each token, and pickle memoises every one of them.
    decoded = [piece.encode().decode() for piece in _pieces(random, sample["response_length"])]
    return {
        "metadata": metadata | _task_metadata(random, sample),
        "abort_count": 0,
        "decoded_tokens": decoded,
    }


def _task_metadata(random: np.random.Generator, sample: Sample) -> Sample:
    return {
        "data_source": "terminal",
        "task": {"id": f"task-{sample['group_index']}", "tags": ["shell", "python"]},
        "timing": {"generate": random.uniform(5, 90), "tools": random.uniform(0, 30)},
    }


def _message(random: np.random.Generator, position: int, words: int) -> Sample:
    text = "".join(_pieces(random, int(random.integers(1, 2 * words + 1))))
    if position % 4 == 1:
        function = {"name": "bash", "arguments": "".join(_pieces(random, 12))}
        call = {"id": f"call_{position}", "type": "function", "function": function}
        return {"role": "assistant", "content": text, "tool_calls": [call]}
    if position % 4 == 2:
        return {"role": "tool", "content": text, "tool_call_id": f"call_{position - 1}"}
    return {"role": "assistant" if position % 2 else "user", "content": text}


def _reason(random: np.random.Generator) -> str:
    return REASONS[random.integers(len(REASONS))]


def _token_ids(random: np.random.Generator, count: int) -> list[int]:
    """Skewed toward low ids as text is, so that pickle's three integer widths alternate."""
    ids: list[int] = (VOCABULARY * random.random(count) ** 4).astype(int).tolist()
    return ids


def _pieces(random: np.random.Generator, count: int) -> list[str]:
    return [PIECES[choice] for choice in random.integers(len(PIECES), size=count).tolist()]
