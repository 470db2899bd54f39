"""Reads a file of any kind."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator

from exporter.errors import Unreadable
from exporter.layouts.registry import LooksLikeADump
from exporter.reading.job import Batch, Job, is_torch
from exporter.reading.jsonl import read_jsonl
from exporter.reading.torch import read_torch

UNSUPPORTED = re.compile(
    r"(?P<packed>\.(jsonl?\.(zstd?|bz2|xz|lz4|zip)|pt\.(gz|zstd?|bz2|xz|lz4|zip)))\Z|\.(parquet|pkl)\Z",
    re.IGNORECASE,
)


def read_dump(job: Job, progress: Callable[[], None] = lambda: None) -> Iterator[Batch]:
    """Raises a DumpError for what is wrong with the file, and an OSError for its storage."""
    if unsupported := UNSUPPORTED.search(job.path):
        remedy = "unpack it" if unsupported["packed"] else "convert it to JSONL"
        raise LooksLikeADump(f"{unsupported[0]} files are not supported; {remedy}")
    try:
        if not stat.S_ISREG(os.stat(job.path).st_mode):
            raise Unreadable("not a regular file")
        yield from (read_torch if is_torch(job.path) else read_jsonl)(job, progress)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.ELOOP):
            raise Unreadable(str(error.strerror).lower()) from None
        raise
