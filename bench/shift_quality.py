"""False shifts and detection, beside three baselines: `python -m bench.shift_quality`.

Prints Markdown tables, and exits with 1 if a target is missed.
"""

import argparse
import sys
import zlib
from collections.abc import Iterable

import numpy as np

from bench import shift_cases as cases
from bench.shift_cases import Incident
from bench.shift_model import Model
from bench.shift_trials import DETECTOR, METHODS, RUN_STEPS, detections, episodes, false_alarms


class Benchmark:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.missed: list[str] = []

    def healthy(self, models: dict[str, Model], runs: int, target: float | None = None) -> None:
        steps = runs * RUN_STEPS
        _heading(f"False alarms per 10,000 healthy steps ({steps:,} steps a row)", METHODS)
        for case, model in models.items():
            counts = false_alarms(model, runs, self._random(case))
            own, *others = (counts[method] * 10_000 / steps for method in METHODS)
            _row(case, f"{own:.1f}", *(f"{rate:,.0f}" for rate in others))
            if target is not None and own > target:
                self.missed.append(f"{case}: {own:.1f} false shifts, above {target}")

    def incidents(self, incidents: dict[str, Incident], trials: int) -> None:
        _heading(f"Found in time ({trials:,} trials a row)", ("within steps", "target", *METHODS))
        for case, incident in incidents.items():
            counts = detections(incident, trials, self._random(case))
            found = (f"{counts[m] / trials:.1%}" if m in counts else "" for m in METHODS)
            target = incident.target
            _row(case, str(incident.within), f"{target:.0%}" if target else "", *found)
            if target is not None and counts[DETECTOR] / trials < target:
                self.missed.append(f"{case}: {counts[DETECTOR] / trials:.1%}, below {target:.0%}")

    def lasting(self, incidents: dict[str, Incident], trials: int) -> None:
        rows = {case: episodes(it, trials, self._random(case)) for case, it in incidents.items()}
        virtues = next(iter(rows.values()))
        _heading(f"An incident of 50 steps that then clears ({trials:,} trials a row)", virtues)
        for case, counts in rows.items():
            _row(case, *(f"{counts[virtue] / trials:.1%}" for virtue in virtues))

    def _random(self, case: str) -> np.random.Generator:
        # A stream per case, so that adding a case moves no other figure.
        return np.random.default_rng([self._seed, zlib.crc32(case.encode())])


def _heading(title: str, columns: Iterable[str]) -> None:
    names = ["case", *columns]
    print(f"\n{title}\n")
    _row(*names)
    print("|---" * len(names) + "|")


def _row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.shift_quality", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=100, help="healthy runs of 1,000 steps a case")
    parser.add_argument("--trials", type=int, default=2000, help="incidents a case")
    parser.add_argument("--targets-only", action="store_true", help="leave out the variations")
    options = parser.parse_args()

    benchmark = Benchmark(options.seed)
    benchmark.healthy(cases.HEALTHY, options.runs, cases.MOST_FALSE_SHIFTS)
    benchmark.incidents(cases.INCIDENTS, options.trials)
    if not options.targets_only:
        runs, trials = max(options.runs // 2, 1), max(options.trials // 5, 1)
        benchmark.healthy(cases.HEALTHY_VARIATIONS, runs)
        benchmark.incidents(cases.INCIDENT_VARIATIONS, trials)
        benchmark.lasting(cases.INCIDENTS, trials)
    for miss in benchmark.missed:
        print(f"missed: {miss}", file=sys.stderr)
    return 1 if benchmark.missed else 0


if __name__ == "__main__":
    sys.exit(main())
