"""Short runs whose dumps have chosen ages."""

import os
import time

from tests.support.dumps import sample, write_pt

MINUTE, HOUR = 60, 3600


def rows(reason="env_done", at=(), status="completed", turns=8, **fields):
    """80 samples of two datasets, of which those `at` these indices end in this way."""
    common = [{"turns": turns, "dataset": "ab"[n // 4 % 2], **fields} for n in range(80)]
    return [
        sample(n, reason, status=status, **own) if n in at else sample(n, **own)
        for n, own in enumerate(common)
    ]


HEALTHY = [rows()] * 10
TIMEOUTS = rows("timeout", range(48))


def dump(folder, step, content, age=0, prefix=""):
    path = write_pt(folder / "rollout_data" / f"{prefix}{step}.pt", content)
    os.utime(path, (time.time() - age,) * 2)


def history(folder, steps, pace=MINUTE, silence=0, prefix=""):
    for step, content in enumerate(steps):
        dump(folder, step, content, silence + pace * (len(steps) - 1 - step), prefix)
