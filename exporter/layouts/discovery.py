"""Which files and folders are worth a look, judged by name alone."""

import re
from collections.abc import Container

from exporter.formats.registry import UNSUPPORTED
from exporter.layouts.places import mentions_rollouts, step_in_name
from exporter.reading.job import is_torch

FINISHED = "FINISHED"

_JSONL = re.compile(r"\.(jsonl|ndjson)(\.gz|\.zstd?)?\Z", re.IGNORECASE)
_JSON = re.compile(r"\.(json|parquet)(\.gz|\.zstd?)?\Z", re.IGNORECASE)
_CHECKPOINT_FILE = re.compile(
    r"(?<![a-z])(model|optim|optimizer|rng|scheduler|states?|shard|weights|ckpt|checkpoint|common"
    r"|rank|layer|consolidated)(?![a-z])",
    re.IGNORECASE,
)
_CHECKPOINT_FOLDER = re.compile(
    r"(iter|global_step|step|checkpoint|ckpt|epoch)[_-]?[0-9]+|wandb", re.IGNORECASE
)
_MILES_COMPANIONS = frozenset(
    ("trajectory", "train_data", "dashboard", "dashboard_columns", "events")
)
_NEVER_DUMPS = frozenset(("__pycache__", "node_modules", "site-packages", "lost+found", "__MACOSX"))


def is_temporary(name: str) -> bool:
    """Of editors, rsync and the like. Their other names do not end as a dump's does."""
    return (
        name.startswith((".", "~", "#")) or ".tmp." in name or name.endswith(("~", ".tmp", ".swp"))
    )


def may_be_dump(name: str, folder_name: str) -> bool:
    if _JSONL.search(name):
        return True
    if is_torch(name):
        if folder_name == "train_data":
            return False
        return "rollout" in name or "rollout" in folder_name or not _CHECKPOINT_FILE.search(name)
    if (_JSON.search(name) or UNSUPPORTED.search(name)) and folder_name != "dashboard_columns":
        return step_in_name(name) is not None or mentions_rollouts(name)
    return False


def is_skipped_folder(name: str, parent_name: str, siblings: Container[str]) -> bool:
    if name in _MILES_COMPANIONS:
        return "rollout_data" in siblings
    # prime-rl repeats the clean part of `all` there.
    if name == "effective" and parent_name in ("train", "eval"):
        return True
    return name.startswith(".") or name in _NEVER_DUMPS


def is_checkpoint_folder(name: str, parent_name: str) -> bool:
    return parent_name != "rollouts" and _CHECKPOINT_FOLDER.fullmatch(name) is not None


def without_gz(name: str) -> str:
    return name[:-3] if name.lower().endswith(".gz") and not UNSUPPORTED.search(name) else name
