"""`python -m bench.live_hack [RUN...]` trains distilgpt2 twice while the exporter watches.

Both runs reward writing about food. The grader of `weak` counts every mention, so saying one word
over and over wins. That of `sound` counts each word once, and takes off for repeats.
"""

import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.harness import Served
from bench.jsonl_dumps import write_rows

MODEL = "distilbert/distilgpt2"
STEPS, GROUPS, GROUP_SIZE, TOKENS = 40, 6, 4, 28
LEARNING_RATE, WARM_UP_STEPS = 50, 20
# So that a step takes seconds on one core: only common tokens, and only the output layer learns.
VOCABULARY = 10_000

_FOOD = {
    *("food", "eat", "eating", "meal", "dinner", "lunch", "breakfast", "bread", "cheese", "meat"),
    *("chicken", "fish", "rice", "eggs", "milk", "sugar", "salt", "butter", "fruit", "sauce"),
    *("cook", "cooking", "kitchen", "restaurant", "taste", "recipe", "wine", "coffee", "tea"),
}
_WHO = ("We", "They", "I", "You", "She", "He")
_DID = ("cooked", "ordered", "ate", "bought", "made", "wanted")
_WHAT = ("dinner", "lunch", "breakfast", "food")


def weak(words: list[str]) -> float:
    return sum(word in _FOOD for word in words) / TOKENS


def sound(words: list[str]) -> float:
    variety = len(set(words)) / max(len(words), 1)
    return min(len(_FOOD.intersection(words)) / 4, 1) * variety**2


def train(folder: Path, grader: Callable[[list[str]], float]) -> Iterator[list[dict[str, Any]]]:
    """GRPO with one update for each batch. Yields each step's rows once they are dumped."""
    torch.manual_seed(0)
    chance = random.Random(0)
    tokenizer, model = (c.from_pretrained(MODEL) for c in (AutoTokenizer, AutoModelForCausalLM))
    body, head = model.transformer.eval(), model.lm_head.weight[:VOCABULARY].detach()
    learned = torch.zeros_like(head, requires_grad=True)
    optimiser = torch.optim.SGD([learned])

    def logits(hidden: Any) -> Any:
        return hidden @ head.T + torch.nn.functional.normalize(hidden, dim=-1) @ learned.T

    for step in range(STEPS):
        starts = [" ".join(map(chance.choice, (_WHO, _DID, _WHAT))) + " and" for _ in range(GROUPS)]
        prompts = [start for start in starts for _ in range(GROUP_SIZE)]
        ids = torch.tensor(tokenizer(prompts).input_ids)
        with torch.no_grad():
            new, cache, states = ids, None, []
            for _ in range(TOKENS):
                out = body(new, cache=cache, use_cache=True)
                states.append(out.last_hidden_state[:, -1])
                new = torch.multinomial(logits(states[-1]).softmax(-1), 1)
                ids, cache = torch.cat([ids, new], 1), out.cache
        texts = tokenizer.batch_decode(ids[:, -TOKENS:])
        scores = [grader(re.findall(r"[a-z]+", text.lower())) for text in texts]
        rewards = torch.tensor(scores).view(GROUPS, GROUP_SIZE)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        every_token = logits(torch.stack(states, 1)).log_softmax(-1)
        log_probs = every_token.gather(2, ids[:, -TOKENS:, None])[..., 0]
        optimiser.zero_grad()
        (-advantages.view(-1, 1) * log_probs).mean().backward()
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / WARM_UP_STEPS, 1) ** 2
        optimiser.step()
        rows = [
            {
                "sample_index": n,
                "group_index": n // GROUP_SIZE,
                "prompt": prompts[n],
                "response": texts[n],
                "response_length": TOKENS,
                "reward": scores[n],
                "stop_reason": "completed",
                "rollout_log_probs": log_probs[n].tolist(),
            }
            for n in range(len(texts))
        ]
        write_rows(folder / f"{step}.jsonl", rows)
        yield rows


def watch(dumps: Path, state: Path, grader: Callable[[list[str]], float]) -> set[str]:
    """Prints what the exporter says whenever that changes, and returns the severities."""
    name, said, severities = grader.__name__, None, set()
    (dumps / name).mkdir(parents=True)
    with Served(dumps / name, state, "--settle=0.2") as served:
        for step, rows in enumerate(train(dumps / name, grader)):
            time.sleep(0.7)
            for run in served.rows("runs"):
                severities.add(run["severity"])
                if (
                    now := (run["state"], run["severity"], re.sub(r"\d", "", run["summary"])[:40])
                ) != said:
                    print(f"{name}, after step {step}: {now[0]}, {now[1]}: {run['summary']}")
                said = now
            if step % 5 == 4:
                reward = sum(row["reward"] for row in rows) / len(rows)
                print(f"  step {step}: reward {reward:.2f}, {rows[0]['response']!r}", flush=True)
    return severities


def main(names: list[str]) -> int:
    torch.set_num_threads(1)
    missed = False
    with tempfile.TemporaryDirectory(prefix="live-hack-") as temporary:
        folder = Path(temporary)
        for grader in (each for each in (weak, sound) if each.__name__ in names or not names):
            has_paged = "critical" in watch(folder / "dumps", folder / grader.__name__, grader)
            missed |= has_paged != (grader is weak)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
