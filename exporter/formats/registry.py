"""Chooses the format of a file by its name."""

import re
from functools import lru_cache

from exporter.formats.format import Format
from exporter.formats.inspect_log import INSPECT_LOG
from exporter.formats.lines import COMPRESSIONS
from exporter.formats.parquet import PARQUET
from exporter.formats.torch.rows import TORCH
from exporter.formats.whole import JSON, JSONL

_BY_EXTENSION = {
    extension: each
    for each in (JSONL, JSON, PARQUET, TORCH, INSPECT_LOG)
    for extension in each.extensions
}

UNSUPPORTED = re.compile(
    r"(?P<packed>\.(jsonl?\.(bz2|xz|lz4|zip)|(pt|parquet)\.(gz|zstd?|bz2|xz|lz4|zip)))\Z|\.pkl\Z",
    re.IGNORECASE,
)
"""Names that a dump could have, in a format that is not read."""


@lru_cache(maxsize=256)
def format_of(path: str) -> Format:
    """A file with an unknown extension, such as `.log`, is taken for JSONL."""
    return _BY_EXTENSION.get(_extension(plain_name(path)), JSONL)


def plain_name(name: str) -> str:
    """The name without `.gz` or `.zst`. A compressed copy counts as the same file."""
    extension = _extension(name)
    if extension in COMPRESSIONS and not UNSUPPORTED.search(name):
        return name[: -len(extension)]
    return name


def _extension(name: str) -> str:
    return name[name.rfind(".") :].lower()
