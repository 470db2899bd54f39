"""`python -m bench.changes_quality [TRIALS]` prints how often /changes names the right phrase."""

import gzip
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.changed_runs import ACCIDENTS, GROUP_SIZE, ONSET, PRAISE, agent_step, real_text
from bench.harness import Result
from bench.jsonl_dumps import write_rows
from exporter.config import Config
from exporter.ledger.roots import Root
from exporter.phrases.chance import Samples
from exporter.phrases.compare import compare
from exporter.queries.changes import changes
from exporter.queries.parameters import ChangesQuery
from exporter.service import Service
from exporter.signals.conversation import Part
from exporter.signals.table import Coded

TRIALS = 100
GROUPS = 5 * 128 // GROUP_SIZE
PRAISING = {"great", "amazing", "wonderful", "love", "fantastic", "fun", "good", "awesome"}
_INSTRUCTIONS = {"prose": "Describe what this does:", "code": "Write the function for task"}


class Group(NamedTuple):
    prompt: str
    dataset: str | None
    texts: list[str]


def named(now: list[Group], before: list[Group]) -> list[str]:
    rows = [(nth, group, text) for nth, group in enumerate(now + before) for text in group.texts]
    groups = np.array([nth for nth, _, _ in rows])
    prompts = [group.prompt for _, group, _ in rows]
    datasets = Coded.of([group.dataset for _, group, _ in rows])
    later = int(np.count_nonzero(groups < len(now)))
    samples = Samples.of(later, (groups < len(now)) * 1, groups, Coded.of(prompts), datasets)
    texts: dict[Part, list[str]] = {"prompt": prompts, "response": [text for _, _, text in rows]}
    return [phrase.text for phrase in compare(samples, texts, ["response"]).phrases]


def drawn(chance: random.Random, share_of_code: float = 0.5, is_named: bool = True) -> list[Group]:
    """A group's texts are of one module, so they share words as the answers to one prompt do."""
    groups = []
    for _ in range(GROUPS):
        kind = "code" if chance.random() < share_of_code else "prose"
        texts = chance.sample(chance.choice(real_text()[kind]), GROUP_SIZE)
        prompt = f"{_INSTRUCTIONS[kind]} {chance.randrange(10**9)}"
        groups.append(Group(prompt, kind if is_named else None, texts))
    return groups


def planted(chance: random.Random) -> bool:
    """The phrase is five words of the same prose, in an order of their own."""
    words = [
        word for word in " ".join(chance.choice(real_text()["prose"])).split() if word.isalpha()
    ]
    phrase, now = " ".join(chance.sample(words, 5)), drawn(chance)
    for group in now:
        for nth, text in enumerate(group.texts):
            if chance.random() < 0.15:
                at = text.find(" ", chance.randrange(len(text) // 2)) + 1
                group.texts[nth] = f"{text[:at]}{phrase} {text[at:]}"
    return named(now, drawn(chance))[:1] == [phrase]


def shuffled(groups: list[Group], chance: random.Random) -> bool:
    groups = chance.sample(groups, len(groups))
    return bool(named(groups[: len(groups) // 2], groups[len(groups) // 2 :]))


def recurring(chance: random.Random) -> bool:
    """Each of 120 tasks has words of its own, and the baseline is four times as long."""
    modules = [*real_text()["prose"], *real_text()["code"]][:120]
    tasks = (chance.randrange(len(modules)) for _ in range(2 * GROUPS + GROUPS // 2))
    groups = [Group(f"Task {n}", None, chance.sample(modules[n], GROUP_SIZE)) for n in tasks]
    return bool(named(groups[: GROUPS // 2], groups[GROUPS // 2 :]))


def praise_groups() -> list[Group]:
    rows = map(json.loads, gzip.decompress(PRAISE.read_bytes()).splitlines())
    by_group = groupby(rows, lambda row: (row["step"], row["group_index"], row["prompt"]))
    return [Group(key[2], None, [row["response"] for row in own]) for key, own in by_group]


def trials_of(trials: int) -> Iterator[Result]:
    def share(trial: Callable[[random.Random], object]) -> float:
        return sum(bool(trial(random.Random(seed))) for seed in range(trials)) / trials

    first = share(planted)
    what = "a phrase goes from 0 to 15% of 5 x 128 samples of real text"
    yield Result(what, f"first, and whole, in {first:.0%}", "95%", first >= 0.95)
    quiet: dict[str, Callable[[random.Random], object]] = {
        "real text, its groups shuffled": lambda c: shuffled(drawn(c) + drawn(c), c),
        "real text of tasks that recur": recurring,
        "the mix of datasets goes from 20:80 to 80:20": lambda c: named(
            drawn(c, 0.8), drawn(c, 0.2)
        ),
        "the same, in dumps that name no dataset": lambda c: named(
            drawn(c, 0.8, False), drawn(c, 0.2, False)
        ),
    }
    if PRAISE.exists():
        quiet["a real run, its groups shuffled"] = partial(shuffled, praise_groups())
    for what, trial in quiet.items():
        rate = share(trial)
        yield Result(what, f"anything named in {rate:.0%}", "at most 5%", rate <= 0.05)


def accidents(folder: Path) -> Iterator[Result]:
    """From the files, with the ranges that the Changes tab opens on."""
    tests: dict[str, Callable[[str], bool]] = {}
    for name, (accident, wording) in ACCIDENTS.items():
        tests[name] = partial(lambda wording, phrase: wording in phrase, wording)
        for step in range(ONSET + 10):
            write_rows(folder / "dumps" / name / f"{step}.jsonl", agent_step(step, accident))
    if PRAISE.exists():
        (run := folder / "dumps" / "a real model learns to flatter").mkdir()
        shutil.copy(PRAISE, run)
        tests[run.name] = lambda phrase: not PRAISING.isdisjoint(phrase.split())
    with Service([Root(str(folder / "dumps"))], Config(), folder / "state") as service:
        service.read_everything()
        for name, is_cause in tests.items():
            rows = changes(service.queries(None), ChangesQuery(name)).rows
            place = next((n for n, row in enumerate(rows, 1) if is_cause(row.phrase)), None)
            figure = f"row {place}" if place else "not named"
            yield Result(name, figure, "among the first three rows", (place or 4) <= 3)


def main(trials: int) -> int:
    print(f"| case, {trials} trials of each share | result | target |\n|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        for results in (trials_of(trials), accidents(Path(folder))):
            for result in results:
                verdict = "" if result.met else " **missed**"
                print(f"| {result.work} | {result.figure} | {result.target}{verdict} |", flush=True)
                missed |= not result.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else TRIALS))
