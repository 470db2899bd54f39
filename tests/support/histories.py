"""Steps of 64 rows that differ by who wrote them, and what the exporter has made of them."""

from tests.support.dumps import lines, sample

SIZE = 64


def rows(step, indices=range(SIZE), by="first", **fields):
    return [sample(n, step=step, response=f"{by} {step}/{n}", **fields) for n in indices]


def log(steps, indices=range(SIZE), by="first"):
    return b"".join(lines(rows(step, indices, by)) for step in steps)


def state(rig, **labels):
    """The attempt, the samples of each step that is not superseded, and the counter."""
    steps = {n: row["samples"] for n, row in rig.steps(**labels).items() if not row["superseded"]}
    return rig.metric("rollout_attempt", **labels), steps, sum(rig.counters(**labels).values())


def full(steps):
    return dict.fromkeys(steps, SIZE)
