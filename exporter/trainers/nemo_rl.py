"""NeMo-RL: `exp_<number>/{train,val}_data_step<step>.jsonl`."""

from itertools import groupby
from typing import Any

from exporter.formats.format import Row
from exporter.trainers.layout import Layout, Redo, assistant_messages, before_first_reply, items_of
from exporter.trainers.places import locate_by


def _unwrapped(row: Row) -> list[Row]:
    """Each row is written as a batch of one. Its conversation is added as `messages`."""
    sample = {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in row.items()}
    content, mask = items_of(sample.get("content")), sample.get("token_loss_mask")
    if isinstance(mask, list):
        sample["response_length"] = mask.count(1)
        sample["turns"] = sum(weight == 1 for weight, _ in groupby(mask))
    if all(isinstance(message, dict) for message in content):
        sample["messages"] = content
        sample.setdefault("turns", assistant_messages(content or None))
    elif any(content):
        turns = sample["turns"] if isinstance(mask, list) else len(content)
        sample["messages"] = _with_roles(content, turns)
    return [sample]


def _with_roles(texts: list[Any], turns: int) -> list[Row]:
    """Train rows name no roles. After the prompt, the environment answers each of the replies."""
    first_reply = max(len(texts) - 2 * turns, 1) if turns else 1
    roles = ["user"] * first_reply + ["assistant", "environment"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _prompt(row: Row) -> list[Any]:
    return before_first_reply(row.get("messages"))


def _tokens_of_prompt(row: Row) -> Any:
    """The newer dump has no text."""
    return None if row.get("messages") else row.get("prompt_ids")


def _replies(row: Row) -> list[Any]:
    messages = items_of(row.get("messages"))
    return [m for m in messages if isinstance(m, dict) and m.get("role") == "assistant"]


NEMO_RL = Layout(
    name="nemo-rl",
    trainer="nemo-rl",
    redo=Redo.OVERWRITES,
    recognises=lambda row: (
        "idx" in row and isinstance(row.get("content", row.get("token_ids")), list)
    ),
    locate=locate_by(r"(?P<run>.*)/(?P<split>train|val)_data_step(?P<step>[0-9]{1,15})\.[^/]*"),
    known_by_path=True,
    leaves=_unwrapped,
    also_reads=("content", "token_loss_mask", "prompt_ids"),
    adjacent_groups=True,
    stop_reason_advice="NeMo-RL records none; shifts of reward and length are found without it",
    index=("idx",),
    sample_id=("sample_id",),
    group=(_prompt, "prompt_ids"),
    task=(*Layout.task, _tokens_of_prompt),
    trained=("sample_loss_mask",),
    turns=("turns",),
    reward=("filtered_rewards", "rewards"),
    dataset=("agent_ref.name", "agent_ref"),
    prompt=(_prompt,),
    response=(_replies,),
    messages=("messages",),
)
