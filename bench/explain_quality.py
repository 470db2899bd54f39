"""`python -m bench.explain_quality [TRIALS]` prints how often /explain blames the right values.

Each trial resumes a healthy run with a new incident, which is indexed, judged and explained.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.jsonl_dumps import write_rows
from exporter.config import Config
from exporter.ledger.roots import Root
from exporter.queries.explain import explain
from exporter.queries.parameters import ExplainQuery
from exporter.service import Service

TRIALS = 100
HEALTHY_STEPS = 12
GROUP_SIZE = 8
HOSTS, DATASETS, TASKS, REPOSITORIES = 48, 10, 400, 150
DEAD_HOSTS = frozenset(f"host-{number}" for number in range(7))
USUAL_RATE, RISEN_RATE = 0.02, 0.2


class Case(NamedTuple):
    """One kind of incident."""

    dead_hosts: bool
    """Otherwise the failure rate rises everywhere."""
    steps: int
    groups: int = 32
    correlation: float = 0
    """Of the failures within a group."""
    host_per_group: bool = False

    def __str__(self) -> str:
        what = "7 of 48 hosts are dead" if self.dead_hosts else "20% fail, whatever their fields"
        return (
            f"{what}; {self.steps} x {self.groups * GROUP_SIZE} samples"
            + (f", correlated {self.correlation} within a group" if self.correlation else "")
            + (", one host for each group" if self.host_per_group else "")
        )


CASES = (
    Case(False, steps=1, groups=64),
    Case(False, steps=1, correlation=0.3),
    Case(False, steps=5, correlation=0.65),
    Case(False, steps=5, correlation=0.65, host_per_group=True),
    Case(True, steps=1, groups=64),
    Case(True, steps=1),
    Case(True, steps=3),
    Case(True, steps=3, correlation=0.65),
    Case(True, steps=20, host_per_group=True),
)


def step_rows(chance: np.random.Generator, case: Case, failing: bool) -> Iterator[dict[str, Any]]:
    rate = RISEN_RATE if failing and not case.dead_hosts else USUAL_RATE
    for group, task in enumerate(chance.choice(TASKS, case.groups, replace=False).tolist()):
        own_rate = rate
        if case.correlation:
            weight = 1 / case.correlation - 1
            own_rate = chance.beta(rate * weight, (1 - rate) * weight)
        hosts = chance.integers(HOSTS, size=GROUP_SIZE).tolist()
        for member, draw in enumerate(chance.random(GROUP_SIZE).tolist()):
            host = f"host-{hosts[0 if case.host_per_group else member]}"
            failed = draw < own_rate or (failing and case.dead_hosts and host in DEAD_HOSTS)
            yield {
                "sample_index": group * GROUP_SIZE + member,
                "group_index": group,
                "dataset": f"set-{task % DATASETS}",
                "prompt": f"task {task}",
                "metadata": {
                    "stop_reason": "env_error" if failed else "env_done",
                    "host": host,
                    "gpu": int(draw * 1e9) % 8,
                    "repository": f"repository-{task % REPOSITORIES}",
                    "trace_id": draw.hex(),
                },
            }


def leads_of(case: Case, trials: int) -> Iterator[set[str]]:
    """The values that each trial's explanation names."""
    chance, last = np.random.default_rng(CASES.index(case)), HEALTHY_STEPS + case.steps - 1
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        run = Path(folder, "run")
        for step in range(HEALTHY_STEPS):
            write_rows(run / f"{step}.jsonl", step_rows(chance, case, failing=False))
        with Service([Root(str(run))], Config(), Path(folder, "state")) as service:
            context = service.queries(None)
            for trial in range(trials):
                for step in range(HEALTHY_STEPS, last + 1):
                    write_rows(run / f"{step}.jsonl", step_rows(chance, case, failing=True))
                service.read_everything()
                incident = context.steps("run", "train", HEALTHY_STEPS, superseded=False)
                assert [step.revision for step in incident] == [trial + 1] * case.steps
                rows = explain(context, ExplainQuery("run", step=last, name="env_error")).rows
                yield {row.value for row in rows if row.field != "stop_detail"}


def main(trials: int) -> int:
    print(f"| case, {trials} trials each | result | target |\n|---|---|---|")
    missed = False
    for case in CASES:
        leads = list(leads_of(case, trials))
        false = (
            sum(bool(named - DEAD_HOSTS if case.dead_hosts else named) for named in leads) / trials
        )
        if case.dead_hosts:
            found = sum(len(named & DEAD_HOSTS) for named in leads) / trials / len(DEAD_HOSTS)
            every = sum(named >= DEAD_HOSTS for named in leads) / trials
            result = f"{found:.1%} named, all seven in {every:.0%}; another value in {false:.0%}"
            target, met = "95% named", found >= 0.95
        else:
            result, target, met = f"a lead in {false:.0%}", "at most 5%", false <= 0.05
        print(f"| {case} | {result} | {target}{'' if met else ' **missed**'} |", flush=True)
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else TRIALS))
