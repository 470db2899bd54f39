"""What tells one state of a file from another."""

import os
import time
from typing import NamedTuple


class Signature(NamedTuple):
    """Changes whenever the file may have."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Signature":
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def is_recent(ctime_ns: int) -> bool:
    """File times are coarse: a second write within the same tick would leave them as they are."""
    tick_ns = 20_000_000 if ctime_ns % 1_000_000_000 else 2_000_000_000
    return abs(time.time_ns() - ctime_ns) < tick_ns
