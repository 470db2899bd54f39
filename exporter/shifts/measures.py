"""How large and how sure a move is: of an ending's share, and of turns."""

from math import copysign, log, sqrt
from typing import Protocol

from exporter.shifts.readings import Pool

# A healthy run wanders as the model learns, which pooling more steps does not average out. A short
# baseline may also hide noise: the second figure allows for that, and fades as the baseline grows.
# They are standard deviations: of the logit for shares, of log(1 + turns) for turns.
SHARE_WANDER, UNSEEN_SHARE_NOISE = 0.12, 0.3
TURNS_WANDER, UNSEEN_TURNS_NOISE = 0.03, 0.1


class Measure(Protocol):
    watches_falls: bool

    def size(self, baseline: float, level: float) -> float:
        """The move in least shifts; negative for a fall."""

    def score(self, before: Pool, after: Pool) -> float:
        """The move in standard errors; negative for a fall."""


class ShareMeasure:
    """A binomial likelihood ratio, divided by how much noisier than coin flips the run is."""

    watches_falls = False  # One ending's fall is another's rise.

    def __init__(self, least_shift: float) -> None:
        self._least_shift = least_shift

    def size(self, baseline: float, level: float) -> float:
        return _rounded((level - baseline) / self._least_shift)

    def score(self, before: Pool, after: Pool) -> float:
        hits = before.mean * before.samples + after.mean * after.samples
        common = hits / (before.samples + after.samples)
        if not 0 < common < 1:
            return 0.0
        deviance = max(_deviance(before, common) + _deviance(after, common), 0)
        return copysign(sqrt(deviance / _dispersion(before, after)), after.mean - before.mean)


class TurnsMeasure:
    """A difference of mean log(1 + turns), since turn counts have long tails."""

    watches_falls = True

    def __init__(self, least_shift: float) -> None:
        self._least_shift = least_shift

    def size(self, baseline: float, level: float) -> float:
        return _rounded((level - baseline) / (self._least_shift * max(baseline, 1)))

    def score(self, before: Pool, after: Pool) -> float:
        # The later steps' own spread counts, or one odd group in a uniform run would be a shift.
        between_groups = max(before.variance / before.samples, after.variance / after.samples)
        noise = _with_step_noise(between_groups, before.variance_between_steps(), before, after)
        wander = TURNS_WANDER**2 + UNSEEN_TURNS_NOISE**2 / before.steps
        return (after.mean - before.mean) / sqrt(noise / _compared_samples(before, after) + wander)


def _rounded(size: float) -> float:
    # From 10% to 15% is a whole least shift of 5 points, whatever floating point makes of it.
    return round(size, 9)


def _deviance(pool: Pool, expected: float) -> float:
    pairs = ((pool.mean, expected), (1 - pool.mean, 1 - expected))
    return 2 * pool.samples * sum([seen * log(seen / due) for seen, due in pairs if seen > 0])


def _dispersion(before: Pool, after: Pool) -> float:
    """The variance of a count, in units of what independent samples would give."""
    readings = [*before.readings, *after.readings]
    if_independent = sum([r.tested * (1 - r.tested / r.samples) for r in readings])
    # A rare ending has shown little of its habits, so one group that ended as one is added.
    group = max([r.group_size for r in after.readings])
    between_groups = max(
        (before.variance + after.variance + group**2) / (if_independent + group), 1
    )

    coin = before.mean * (1 - before.mean)
    between_steps = before.variance_between_steps() / coin if coin else 0.0
    noise = _with_step_noise(between_groups, between_steps, before, after)
    wander = coin * (SHARE_WANDER**2 + UNSEEN_SHARE_NOISE**2 / before.steps)
    return noise + wander * _compared_samples(before, after)


def _with_step_noise(
    between_groups: float, between_steps: float, before: Pool, after: Pool
) -> float:
    """Add the noise that a step's samples share, which a larger step does not average out."""
    growth = (after.samples / after.steps) / (before.samples / before.steps)
    return between_groups + max(between_steps - between_groups, 0) * max(growth, 1)


def _compared_samples(before: Pool, after: Pool) -> float:
    """The size of one pool whose mean is as uncertain as the difference of these two."""
    return 1 / (1 / before.samples + 1 / after.samples)
