"""How large and how sure a move is: of an ending's share, and of turns."""

from math import copysign, log, sqrt
from typing import Protocol

from exporter.shifts.readings import Pool

# Steps differ by more than their prompts explain. No baseline is credited with less noise than the
# first figure, and a short one cannot rule out the second, which fades as it grows. They are
# standard deviations: of the logit for shares, of log(1 + turns) for turns.
SHARE_NOISE, UNKNOWN_SHARE_NOISE = 0.1, 0.3
TURNS_NOISE, UNKNOWN_TURNS_NOISE = 0.03, 0.1


class Measure(Protocol):
    def size(self, baseline: float, level: float) -> float:
        """The move in least shifts; negative for a fall."""

    def score(self, before: Pool, after: Pool) -> float:
        """The move in standard errors; negative for a fall."""


class ShareMeasure:
    """A binomial likelihood ratio, divided by how much noisier than coin flips the run is."""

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

    def __init__(self, least_shift: float) -> None:
        self._least_shift = least_shift

    def size(self, baseline: float, level: float) -> float:
        return _rounded((level - baseline) / (self._least_shift * max(baseline, 1)))

    def score(self, before: Pool, after: Pool) -> float:
        # The later steps' own spread counts, or one odd group in a uniform run would be a shift.
        between_groups = max(before.variance / before.samples, after.variance / after.samples)
        least_noise = TURNS_NOISE**2 + UNKNOWN_TURNS_NOISE**2 / before.steps
        variance = _with_step_noise(
            between_groups, before.variance_between_steps(), least_noise, before, after
        )
        error = sqrt(variance * (1 / before.samples + 1 / after.samples))
        return (after.mean - before.mean) / error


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
    least_noise = coin * (SHARE_NOISE**2 + UNKNOWN_SHARE_NOISE**2 / before.steps)
    return _with_step_noise(between_groups, between_steps, least_noise, before, after)


def _with_step_noise(
    between_groups: float, between_steps: float, least_noise: float, before: Pool, after: Pool
) -> float:
    """Add the noise that a step's samples share, which a larger step does not average out."""
    usual_size, size = before.samples / before.steps, after.samples / after.steps
    shared = max(between_steps - between_groups, least_noise * usual_size)
    return between_groups + shared * max(size / usual_size, 1)
