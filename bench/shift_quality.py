"""False alarms and detection, on real curves and made-up runs: `python -m bench.shift_quality`.

Prints Markdown tables, and exits with 1 if a target is missed.
"""

import argparse
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf
from statistics import fmean

import numpy as np

from bench import shift_cases as cases
from bench import shift_trials as trials
from bench.shift_baselines import BASELINES
from bench.shift_cases import Incident
from bench.shift_curves import CURVES, Curve, load_curves
from bench.shift_model import Model
from bench.shift_trials import DETECTOR, METHODS, RUN_STEPS, TRIALS_PER_RUN
from exporter.detect.shift import Shift

PARTS = ("real", "simulated", "signals", "variations")
NOTIFICATIONS = ("critical", "warning", "creep")
# A labelled fall of reward to under this share of what it was is a collapse, and must be found.
COLLAPSE = 0.25


class Benchmark:
    """Prints one table for each call, and keeps the targets that were missed."""

    def __init__(self, seed: int, scale: float) -> None:
        self._seed, self._scale = seed, scale
        self.missed: list[str] = []

    def real_healthy(self, curves: list[Curve]) -> None:
        results = [trials.real_run(c, cases.ADDED_INCIDENTS, self._random(c.name)) for c in curves]
        held_back = [n for n, curve in enumerate(curves) if curve.held_back]
        everything = range(len(curves))

        columns = ("steps", "critical", "warnings", "critical in 10,000", "warnings in 10,000")
        _heading("False incidents in real healthy runs", (*columns, "shifts in them"))
        for case, chosen in (("all", everything), ("held back", held_back)):
            steps = sum(len(curves[n].steps) for n in chosen)
            counts = sum((trials.notifications(*results[n][:2]) for n in chosen), Counter[str]())
            found = counts["critical"], counts["warning"] + counts["creep"]
            rates = [10_000 * number / steps for number in found]
            _row(f"{case} ({len(chosen)} runs)", f"{steps:,}", *found, *rates, counts["shifts"])
            if chosen is everything:
                self._at_most("real runs, critical", rates[0], cases.MOST_REAL_CRITICAL)
                self._at_most("real runs, warnings", rates[1], cases.MOST_REAL_WARNINGS)

        _heading(
            "Incidents added to them", ("within steps", "trials", "found", "in held-back runs")
        )
        for case, incident in cases.ADDED_INCIDENTS.items():
            by_run = [found_by_case[case] for *_, found_by_case in results]
            self._added(case, incident.within, by_run, held_back, incident.target)
        by_run = [
            list(trials.small_dataset_trials(curve, 10, 500, self._random(curve.name)))
            for curve in curves
        ]
        self._added("a dataset of 3% ends in errors", 10, by_run, held_back, 0.95)

    def real_incidents(self, curves: list[Curve]) -> None:
        columns = ("labelled incident", "from step", "obvious by", "found at", "as")
        _heading("Real runs with an incident (one group a step)", columns)
        for curve in curves:
            shifts, *_ = trials.real_run(curve, {}, self._random(curve.name))
            for label in curve.incidents:
                before, after = float(label["before"]), float(label["after"])
                shift = _matching(shifts, label, curve)
                _row(
                    curve.name,
                    f"{label['signal']} {before:.4g} to {after:.4g}",
                    label["first_step"],
                    label["obvious_by_step"],
                    curve.steps[shift.detected_step].step if shift else "not found",
                    f"{shift.severity} {shift.kind}" if shift else "",
                )
                if not shift and label["signal"] == "reward" and after < COLLAPSE * before:
                    self.missed.append(f"{curve.name}: the collapse was not found")

    def healthy(
        self,
        models: dict[str, Model],
        runs: int,
        target: float | None = None,
        most_warnings: float = inf,
    ) -> None:
        runs = max(round(runs * self._scale), 1)
        steps, title = runs * RUN_STEPS, "Incidents in 10,000 simulated healthy steps"
        columns = ("critical", "warning jumps", "creeps", *BASELINES)
        _heading(f"{title} ({steps:,} steps a row)", columns)
        critical: dict[int, list[float]] = {}
        for case, model in models.items():
            counts = trials.false_alarms(model, runs, self._random(case))
            own = (10_000 * counts[kind] / steps for kind in NOTIFICATIONS)
            _row(case, *own, *(f"{10_000 * counts[method] / steps:,.0f}" for method in BASELINES))
            warnings = counts["warning"] + counts["creep"] * model.text
            self._at_most(f"{case}, warnings", 10_000 * warnings / steps, most_warnings)
            critical.setdefault(model.datasets, []).append(10_000 * counts["critical"] / steps)
        for datasets, rates in critical.items() if target is not None else ():
            self._at_most(f"datasets: {datasets}, critical", fmean(rates), target or 0)

    def incidents(self, incidents: dict[str, Incident], count: int) -> None:
        count = self._trials(count)
        _heading(f"Simulated incidents found ({count:,} trials a row)", ("within steps", *METHODS))
        for case, incident in incidents.items():
            counts = trials.detections(incident, count, self._random(case))
            found = (f"{counts[m] / count:.1%}" if m in counts else "" for m in METHODS)
            _row(case, incident.within, *found)
            self._at_least(case, counts[DETECTOR] / count, incident.target)

    def lasting(self, incidents: dict[str, Incident], count: int) -> None:
        count = self._trials(count)
        rows = {c: trials.lasting(it, count, self._random(c)) for c, it in incidents.items()}
        virtues = next(iter(rows.values()))
        _heading(f"An incident of 50 steps that then clears ({count:,} trials a row)", virtues)
        for case, counts in rows.items():
            _row(case, *(f"{counts[virtue] / count:.1%}" for virtue in virtues))

    def _added(
        self,
        case: str,
        within: int,
        by_run: list[list[bool]],
        held_back: list[int],
        target: float | None,
    ) -> None:
        found = [each for run in by_run for each in run]
        unseen = [each for number in held_back for each in by_run[number]]
        shares = [sum(some) / len(some) if some else None for some in (found, unseen)]
        _row(case, within, len(found), *("" if s is None else f"{s:.1%}" for s in shares))
        self._at_least(f"real runs, {case}", shares[0] or 0, target)

    def _at_most(self, case: str, rate: float, target: float) -> None:
        if rate > target:
            self.missed.append(f"{case}: {rate:.1f} in 10,000 steps, above {target}")

    def _at_least(self, case: str, share: float, target: float | None) -> None:
        if target is not None and share < target:
            self.missed.append(f"{case}: {share:.1%}, below {target:.0%}")

    def _trials(self, count: int) -> int:
        return max(round(count * self._scale / TRIALS_PER_RUN), 1) * TRIALS_PER_RUN

    def _random(self, case: str) -> np.random.Generator:
        # A stream per case, so that adding a case moves no other figure.
        return np.random.default_rng([self._seed, zlib.crc32(case.encode())])


def _matching(shifts: Sequence[Shift], label: dict[str, str | float], curve: Curve) -> Shift | None:
    """The first like the label that is found after it begins, and starts before it is obvious."""
    return next(
        (
            shift
            for shift in shifts
            if shift.signal.startswith(str(label["signal"]))
            and shift.direction == label["direction"]
            and curve.steps[shift.detected_step].step >= int(label["first_step"])
            and curve.steps[shift.start_step].step <= int(label["obvious_by_step"])
        ),
        None,
    )


def _heading(title: str, columns: Iterable[str]) -> None:
    names = ["case", *columns]
    print(f"\n{title}\n")
    _row(*names)
    print("|---" * len(names) + "|")


def _row(*cells: object) -> None:
    shown = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(shown), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.shift_quality", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="more or fewer simulated trials")
    options = parser.parse_args()
    parts, benchmark = options.only or PARTS, Benchmark(options.seed, options.scale)

    if "real" in parts:
        if not CURVES.is_dir():
            parser.error(f"the real curves are not in {CURVES}; `--only simulated` needs none")
        curves = load_curves()
        benchmark.real_healthy([curve for curve in curves if curve.label == "healthy"])
        benchmark.real_incidents([curve for curve in curves if curve.label == "incident"])
    if "simulated" in parts:
        benchmark.healthy(cases.HEALTHY, 5, cases.MOST_SIMULATED_CRITICAL)
        benchmark.healthy(
            cases.HEALTHY_DATASETS, 20, cases.MOST_SIMULATED_CRITICAL, cases.MOST_DATASET_WARNINGS
        )
        benchmark.incidents(cases.INCIDENTS, 1000)
        benchmark.incidents(cases.SMALL_DATASET_FAILS, 200)
    if "signals" in parts:
        benchmark.incidents(cases.TEXT_INCIDENTS, 300)
        critical = cases.MOST_REAL_CRITICAL
        benchmark.healthy(cases.HEALTHY_TEXT, 20, critical, cases.MOST_REAL_WARNINGS)
        benchmark.healthy(cases.HEALTHY_TEXT_DATASETS, 10, critical, cases.MOST_DATASET_WARNINGS)
    if "variations" in parts:
        benchmark.healthy(cases.HEALTHY_VARIATIONS, 3)
        benchmark.incidents(cases.INCIDENT_VARIATIONS, 100)
        benchmark.lasting(cases.INCIDENTS, 50)
    for miss in benchmark.missed:
        print(f"missed: {miss}", file=sys.stderr)
    return 1 if benchmark.missed else 0


if __name__ == "__main__":
    sys.exit(main())
