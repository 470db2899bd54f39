"""Chooses the format of a file by its name."""

from exporter.formats.format import Format

JSONL = Format("jsonl", can_grow=True)
TORCH = Format("torch", can_grow=False, priority=1)


def format_of(path: str) -> Format:
    return TORCH if path.lower().endswith((".pt", ".pth")) else JSONL
