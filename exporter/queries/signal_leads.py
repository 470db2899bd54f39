"""Tests every signal as a lead: whether it moved with a shift, or has come to go with its hits."""

import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from exporter.phrases.chance import LEAST_UNITS, Samples, Shuffles
from exporter.queries.filters import Mask
from exporter.queries.leads import Floats

FALSE_LEAD_RATE = 0.01
LEAST_SHARE = 0.02
"""Of the samples: a lead must account for at least this much, or for a fifth of the shift."""
_QUANTILES = (0.02, 0.05, *(n / 10 for n in range(1, 10)), 0.95, 0.98)


class SignalLead(NamedTuple):
    """The samples that have a flag, or whose number is beyond a level."""

    name: str
    value: str
    """`true` or `false` for a flag, and for a number its level, such as `>30`."""
    has: Mask
    known: Mask
    strength: float
    """The share of the later samples whose hits it accounts for."""


def signal_leads(
    samples: Samples,
    hits: Mask,
    columns: Mapping[str, Floats],
    flags: Container[str],
    is_shift: bool,
) -> Iterator[SignalLead]:
    """Unless `is_shift`, what has always gone with the hits is a lead too."""
    now = samples.is_now
    shuffles = Shuffles(samples, samples.datasets)
    rise = hits[now].mean() - _share(hits, ~now)
    least = min(LEAST_SHARE, max(rise / 5, 1e-3))
    for name, values in columns.items():
        known = np.isfinite(values)
        if not known[now].any() or values[known].min() == values[known].max():
            continue
        is_flag = name in flags
        levels = [0.5] if is_flag else _levels(values[known])
        needed = math.sqrt(2 * math.log(4 * len(columns) * len(levels) / FALSE_LEAD_RATE))
        may_move = shuffles.is_enough and known[~now].any()
        may_move = may_move and (is_flag or not _is_drifting(samples, values, known))
        best: SignalLead | None = None
        for level in levels:
            above = values > level
            gap_now, gap_before = (_gap(hits, above, known & side) for side in (now, ~now))
            move = _share(above, known & now) - _share(above, known & ~now) if may_move else 0
            joined = gap_now - gap_before * is_shift
            moved = move * _gap(hits, above, known)
            is_up = move > 0 if moved > 0 else gap_now > 0
            has = above if is_up else known & ~above
            gathered = _share(has, now) * abs(joined) if joined * gap_now > gap_now**2 / 2 else 0
            strength = max(moved * _share(known, now), gathered)
            if strength < (best.strength if best else least):
                continue
            if len(np.unique(samples.groups[has & now])) >= LEAST_UNITS and (
                (moved >= least and shuffles.score(_filled(has, known)) > needed)
                or (gathered >= least and _association(samples, hits, has, known & now) > needed)
            ):
                value = str(is_up).lower() if is_flag else f"{'>' if is_up else '<='}{level:g}"
                best = SignalLead(name, value, has, known, strength)
        if best:
            yield best


def _levels(values: Floats) -> list[float]:
    """Round numbers that divide the values, some of them in each wide gap."""
    marks = np.unique(
        [values.min(), *np.quantile(values, _QUANTILES, method="lower"), values.max()]
    )
    is_whole = (values == np.round(values)).all()
    levels = marks[:-1] if is_whole else marks[:-1] / 2 + marks[1:] / 2
    return sorted({float(f"{level:.{6 if is_whole else 3}g}") for level in levels})


def _is_drifting(samples: Samples, values: Floats, known: Mask) -> bool:
    """A counter or a clock differs between any two ranges, and so does what varies by step."""
    before = known & ~samples.is_now
    nth = np.unique(samples.steps[before], return_inverse=True)[1]
    with np.errstate(all="ignore"):
        means = np.bincount(nth, values[before]) / np.bincount(nth)
        moves = np.diff(means)
        is_steady = np.count_nonzero(moves) > 1 and ((moves >= 0).all() or (moves <= 0).all())
        distance = abs(values[known & samples.is_now].mean() - means.mean())
        return bool(is_steady or distance < 3 * means.std())


def _association(samples: Samples, hits: Mask, has: Mask, among: Mask) -> float:
    """Within each step and dataset, in standard deviations that count each task once."""
    cells = samples.steps[among] * (samples.datasets.max() + 1) + samples.datasets[among]
    cells = np.unique(cells, return_inverse=True)[1]
    hit, own = (
        x - (np.bincount(cells, x) / np.bincount(cells))[cells] for x in (hits[among], has[among])
    )
    by_task = np.bincount(samples.tasks[among], hit * own)
    return float(by_task.sum() / max(np.sqrt((by_task**2).sum()), 1e-9))


def _filled(has: Mask, known: Mask) -> Floats:
    return np.where(known, has, has[known].mean())


def _gap(hits: Mask, has: Mask, among: Mask) -> float:
    """How much commoner hits are with it than without."""
    if not ((among & has).any() and (among & ~has).any()):
        return 0
    return _share(hits, among & has) - _share(hits, among & ~has)


def _share(has: Mask, among: Mask) -> float:
    return int(np.count_nonzero(has & among)) / max(int(np.count_nonzero(among)), 1)
