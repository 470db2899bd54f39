"""Which files and folders are worth a look, judged by name alone.

The scanner asks about every new name, so the layouts' patterns are joined into one of each kind.
"""

import re
from collections.abc import Container, Iterable

from exporter.formats.registry import UNSUPPORTED, format_of
from exporter.formats.torch.rows import TORCH
from exporter.trainers.places import ROTATED, mentions_rollouts, step_in_name
from exporter.trainers.registry import BUILT_IN

FINISHED = "FINISHED"

_PACKED = r"(\.gz|\.zstd?)?\Z"
_LINES = re.compile(rf"\.(jsonl|ndjson)(?P<rotated>{ROTATED})?{_PACKED}", re.IGNORECASE)
_OTHER_ROWS = re.compile(rf"\.(json|parquet){_PACKED}", re.IGNORECASE)
_CHECKPOINT_FILE = re.compile(
    r"(?<![a-z])(model|optim|optimizer|rng|scheduler|states?|weights|ckpt|checkpoint|common"
    r"|layer|consolidated)(?![a-z])",
    re.IGNORECASE,
)
_PART = re.compile(r"(?<![a-z])(rank|shard)(?![a-z])", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(
    r"(iter|global_step|step|checkpoint|ckpt|epoch)[_-]?[0-9]+|wandb", re.IGNORECASE
)
_NEVER_DUMPS = frozenset(("__pycache__", "node_modules", "site-packages", "lost+found", "__MACOSX"))


def _any_of(patterns: Iterable[str | None]) -> re.Pattern[str]:
    return re.compile("|".join(dict.fromkeys(filter(None, patterns))), re.IGNORECASE | re.DOTALL)


_DUMP_FILES = _any_of(layout.dump_files for layout in BUILT_IN)
_OTHER_FILES = _any_of(layout.other_files for layout in BUILT_IN)
_FOLDERS = [folders for layout in BUILT_IN for folders in layout.other_folders]
_OTHER_FOLDERS = {
    beside: _any_of(folders.pattern for folders in _FOLDERS if folders.beside == beside)
    for beside in {folders.beside for folders in _FOLDERS}
}
_HIDDEN_FOLDERS = {layout.hidden_folder for layout in BUILT_IN}


def is_temporary(name: str) -> bool:
    """Of editors, rsync and the like. Their other names do not end as a dump's does."""
    return (
        name.startswith((".", "~", "#")) or ".tmp." in name or name.endswith(("~", ".tmp", ".swp"))
    )


def may_be_dump(name: str, folder_name: str) -> bool:
    both = f"{folder_name}/{name}"
    is_named_so = _has_usual_name(name, folder_name) or _DUMP_FILES.fullmatch(both) is not None
    return is_named_so and not _OTHER_FILES.fullmatch(both)


def _has_usual_name(name: str, folder_name: str) -> bool:
    if lines := _LINES.search(name):
        # Only a log is rotated. `12.jsonl.1` is somebody's copy of a step.
        return not lines["rotated"] or step_in_name(name) is None
    if _OTHER_ROWS.search(name) or UNSUPPORTED.search(name):
        return step_in_name(name) is not None or mentions_rollouts(name)
    if format_of(name) is not TORCH:
        return False
    if "rollout" in name or "rollout" in folder_name:
        return True
    # `10_rank3.pt` is a dump, but `rank3.pt` and `model_10_rank3.pt` are parts of checkpoints.
    return not _CHECKPOINT_FILE.search(name) and (
        not _PART.search(name) or step_in_name(name) is not None
    )


def is_skipped_folder(name: str, parent_name: str, siblings: Container[str]) -> bool:
    if name in _NEVER_DUMPS or (name.startswith(".") and name not in _HIDDEN_FOLDERS):
        return True
    return any(
        (beside is None or beside in siblings) and pattern.fullmatch(f"{parent_name}/{name}")
        for beside, pattern in _OTHER_FOLDERS.items()
    )


def is_checkpoint_folder(name: str, parent_name: str) -> bool:
    return _CHECKPOINT_FOLDER.fullmatch(name) is not None and not mentions_rollouts(parent_name)
