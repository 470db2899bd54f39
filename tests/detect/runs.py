"""Noisy runs of ten datasets, into which a test writes an incident."""

import numpy as np

from bench.shift_steps import summary_of
from exporter.detect.detector import Detector
from exporter.detect.shift import NORMAL_ENDINGS, ShiftSettings
from exporter.status.state import precedence
from tests.detect.steps import column

DATASETS = ["small", *(f"set{n}" for n in range(1, 10))]
MIX = [0.03] + [0.97 / 9] * 9


class Batch:
    """One healthy step in groups of 8, as arrays. Later datasets are easier and longer."""

    def __init__(self, number, random, groups=32, mix=MIX):
        self.number, self.random, self.size = number, random, groups * 8
        self.group = np.arange(self.size) // 8
        codes = random.choice(len(mix), groups, p=mix)[self.group]
        self.dataset = np.array(DATASETS, object)[codes]
        self.reason = np.full(self.size, "env_done", object)
        self.status = np.full(self.size, "completed", object)
        self.reward = self.prompts(0.2 + 0.06 * codes[::8]).astype(float)
        by_prompt = random.normal(0.05 * codes[::8], 0.3)[self.group]
        self.turns = np.rint(8 * random.lognormal(by_prompt, 0.2)).astype(int)
        self.tokens = (self.turns * random.lognormal(5, 0.2, self.size)).astype(int)
        self.end(self.prompts(0.03), "max_tokens", "truncated")

    def prompts(self, share):
        """Selects that share of the samples, with a correlation of 1/3 within a group."""
        chances = self.random.beta(2 * share, 2 * (1 - share), self.size // 8)
        return self.random.random(self.size) < chances[self.group]

    def samples(self, share):
        return self.random.random(self.size) < share

    def end(self, rows, reason, status="failed"):
        self.reason[rows], self.status[rows], self.reward[rows] = reason, status, 0

    def summary(self):
        return summary_of(
            groups=self.group,
            indices=np.arange(self.size),
            stop_reasons=column(self.reason),
            statuses=column(self.status),
            turns=self.turns,
            rewards=self.reward,
            tokens=self.tokens,
            datasets=column(self.dataset),
        )

    def rows(self):
        return [
            {
                "index": n,
                "group_index": int(self.group[n]),
                "status": self.status[n],
                "reward": None if np.isnan(self.reward[n]) else float(self.reward[n]),
                "prompt": f"task {self.number}.{self.group[n]}",
                "response": f"answer {n}",
                "response_length": int(self.tokens[n]),
                "dataset": str(self.dataset[n]),
                "metadata": {"stop_reason": self.reason[n], "rollout_turns": int(self.turns[n])},
            }
            for n in range(self.size)
        ]


def batches(steps, change=lambda batch: None, seed=0, groups=32, mix=lambda number: MIX):
    random = np.random.default_rng(seed)
    for number in range(steps):
        batch = Batch(number, random, groups, mix(number))
        change(batch)
        yield batch


def since(first, change, until=10**9):
    return lambda batch: change(batch) if first <= batch.number < until else None


def together(*changes):
    return lambda batch: [change(batch) for change in changes]


def shifts_of(*arguments, normal_endings=NORMAL_ENDINGS, **options):
    detector = Detector(ShiftSettings(), "train", normal_endings)
    for batch in batches(*arguments, **options):
        detector.observe(batch.number, batch.summary())
    return detector.shifts()


def leads(shifts):
    """The shift that speaks for each incident that anyone would be told of."""
    news = sorted((s for s in shifts if s.severity != "info"), key=precedence)
    return [next(s for s in news if s.incident == n) for n in sorted({s.incident for s in news})]


def told(shifts):
    return [(s.severity, s.kind, s.signal, s.name, s.dataset) for s in leads(shifts)]
